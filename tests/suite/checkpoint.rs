//! Checkpoints through the library, with a model and a loop of a user's own.

use std::fs;
use std::ops::Range;
use std::path::Path;
use std::sync::atomic::Ordering::Relaxed;

use candle_core::{DType, Device, Module, Result, Tensor};
use candle_nn::{Linear, VarBuilder};
use candle_zero::{Checkpoint, Decay, Engine, Group, LrSchedule, Placement, Stage, Unit, Weights, ZeroConfig};
use candle_zero_train::Export;
use tempfile::TempDir;

use crate::heap::{LIVE, PEAK, alone};
use crate::support::*;

const ANY_ROOM: u64 = u64::MAX;
/// Odd, so that every boundary between shards cuts a tensor.
const WIDTHS: [usize; 4] = [5, 23, 11, 3];

struct Net(Vec<Unit<Linear>>);

impl Net {
    fn of(widths: &[usize]) -> impl Fn(VarBuilder) -> Result<Self> {
        move |vb| {
            vb.get(0, "empty")?;
            let layer =
                |(at, pair): (usize, &[usize])| Unit::new(vb.pp(at), |vb| candle_nn::linear(pair[0], pair[1], vb));
            widths.windows(2).enumerate().map(layer).collect::<Result<_>>().map(Self)
        }
    }

    fn train(&self, zero: &mut Engine, width: usize, steps: Range<u64>, dropout: bool) -> Result<()> {
        for step in steps {
            let rows: Vec<f64> = (0..4).map(|row| (4 * step + row) as f64).collect();
            for batch in zero.micro_batches(&rows, 1) {
                let x = (Tensor::arange(0f32, width as f32, &Device::Cpu)?.unsqueeze(0)? + batch.rows()[0])?.sin()?;
                let y = self.0.iter().try_fold(x, |x, layer| layer.forward(&x)?.tanh())?;
                let y = if dropout { candle_zero_nn::ops::dropout(&y, 0.5)? } else { y };
                zero.backward(&y.sqr()?.sum_all()?, batch.count(1))?;
            }
            assert_eq!(zero.step()?.number, step + 1);
        }
        Ok(())
    }
}

fn config(stage: Stage) -> ZeroConfig {
    let mut config = ZeroConfig::new(stage);
    config.optimizer.learning_rate = 1e-2;
    config.schedule = LrSchedule::new(Decay::Linear, 2.0, 8).unwrap();
    config.freeze = vec!["1.bias".to_owned(), "empty".to_owned()];
    config
}

/// Trains `steps`, from `from` if that is given, and saves after the third step if `to` is. Returns the weights.
fn run_steps(
    (config, ranks): (&ZeroConfig, usize),
    steps: Range<u64>,
    from: Option<&Path>,
    to: Option<(&Path, u64)>,
    dropout: bool,
) -> Result<Tensors> {
    let train = |group: Group| {
        let mut zero = Engine::new(config.clone(), group.clone())?;
        let net = match from.map(|from| Checkpoint::open(from, &group)).transpose()? {
            Some(checkpoint) => {
                assert_eq!((checkpoint.steps(), checkpoint.state()), (3, "row 12"));
                zero.resume(&checkpoint, &checkpoint.source()?, Net::of(&WIDTHS))?
            }
            None => zero.load(&Weights::random(), Net::of(&WIDTHS))?,
        };
        net.train(&mut zero, WIDTHS[0], steps.start..steps.end.min(3), dropout)?;
        let saving = to.map(|(to, room)| zero.save_checkpoint(to, "row 12", room)).transpose()?;
        // What comes after the call must not get into the checkpoint.
        net.train(&mut zero, WIDTHS[0], 3..steps.end, dropout)?;
        if let Some((saving, (to, room))) = saving.zip(to) {
            assert!(!to.exists() && (saving.is_snapshot() == (room > 0) || config.stage == Stage::Replicated));
            saving.finish()?;
        }
        zero.weights()
    };
    Group::threads(ranks, train).map(|mut weights| weights.remove(0))
}

fn on_disk(mut config: ZeroConfig, disk: &TempDir) -> ZeroConfig {
    if cfg!(target_os = "linux") {
        (config.offload_optimizer, config.offload_weights) = (Placement::Disk, Placement::Disk);
        config.disk_folder = Some(disk.path().to_owned());
    }
    config
}

#[test]
fn a_checkpoint_opens_under_any_layout_and_without_the_offload_folder() -> Result<()> {
    let start = run_steps((&config(Stage::Weights), 1), 0..0, None, None, false)?;
    for (stage, ranks, room) in [(Stage::Weights, 4, ANY_ROOM), (Stage::Weights, 3, 0), (Stage::Replicated, 2, 0)] {
        let (folder, disk) = (TempDir::new()?, TempDir::new()?);
        let (saved, first) = (folder.path().join("saved"), config(stage));
        let first = if stage == Stage::Weights { on_disk(first, &disk) } else { first };
        let unbroken = run_steps((&first, ranks), 0..8, None, Some((&saved, room)), false)?;
        assert_identical(&run_steps((&first, ranks), 3..8, Some(&saved), None, false)?, &unbroken, "the same layout");
        disk.close()?;
        let other_disk = TempDir::new()?;
        let others = [
            (config(Stage::Optimizer), 3),
            (config(Stage::Replicated), 1),
            (on_disk(config(Stage::Weights), &other_disk), 2),
        ];
        for (config, ranks) in others {
            assert_weights(
                &run_steps((&config, ranks), 3..8, Some(&saved), None, false)?,
                &unbroken,
                &start,
                "resumed",
            );
        }
    }
    Ok(())
}

#[test]
fn dropout_without_sample_keys_goes_on_where_it_was() -> Result<()> {
    let (folder, config) = (TempDir::new()?, config(Stage::Gradients));
    let saved = folder.path().join("saved");
    let unbroken = run_steps((&config, 2), 0..6, None, Some((&saved, ANY_ROOM)), true)?;
    assert_identical(&run_steps((&config, 2), 3..6, Some(&saved), None, true)?, &unbroken, "resumed");
    Ok(())
}

#[test]
fn a_resumed_model_that_leaves_a_tensor_without_a_gradient_is_refused() -> Result<()> {
    let (folder, config) = (TempDir::new()?, config(Stage::Weights));
    let saved = folder.path().join("saved");
    run_steps((&config, 1), 0..3, None, Some((&saved, ANY_ROOM)), false)?;
    let group = Group::single(&Device::Cpu);
    let (checkpoint, mut zero) = (Checkpoint::open(&saved, &group)?, Engine::new(config, group)?);
    let mut net = zero.resume(&checkpoint, &checkpoint.source()?, Net::of(&WIDTHS))?;
    net.0.pop();
    let message = net.train(&mut zero, WIDTHS[0], 3..4, false).unwrap_err().to_string();
    assert!(message.contains("got no gradient: 2."), "{message}");
    Ok(())
}

/// No master copy of the source's weights is left to overwrite the checkpoint's.
#[test]
fn resumed_weights_outlast_steps_at_rate_0() -> Result<()> {
    let (folder, disk, mut still) = (TempDir::new()?, TempDir::new()?, config(Stage::Weights));
    let saved = folder.path().join("saved");
    let then = run_steps((&still, 2), 0..3, None, Some((&saved, 0)), false)?;
    still.optimizer.learning_rate = 0.0;
    for config in [still.clone(), on_disk(still, &disk)] {
        assert_identical(&run_steps((&config, 3), 3..5, Some(&saved), None, false)?, &then, "at rate 0");
    }
    Ok(())
}

#[test]
fn a_rank_that_cannot_write_fails_all_and_leaves_nothing() -> Result<()> {
    let folder = TempDir::new()?;
    let (saved, elsewhere) = (folder.path().join("saved"), folder.path().join("not-shared/saved"));
    let errors = Group::threads(3, |group| {
        let mut zero = Engine::new(config(Stage::Weights), group.clone())?;
        zero.load(&Weights::random(), Net::of(&WIDTHS))?;
        let error = zero.save_checkpoint(if group.rank() == 2 { &elsewhere } else { &saved }, "", 0).err();
        group.sum(&[])?;
        assert_eq!(fs::read_dir(folder.path())?.count(), 0);
        drop(zero.save_checkpoint(&saved, "given up", ANY_ROOM)?);
        zero.save_checkpoint(&saved, "", ANY_ROOM)?.finish()?;
        Ok([error, zero.save_checkpoint(&saved, "", 0).err()].map(|error| error.unwrap().to_string()))
    })?;
    for [unshared, taken] in errors {
        assert!(unshared.contains("rank 2 does not see") && taken.contains("exists already"), "{unshared}; {taken}");
    }
    assert_eq!(names_in(folder.path()), ["saved"]);
    Ok(())
}

/// A tensor of 36 MB, which also spans several of every kind of chunk.
#[test]
fn saving_without_room_and_export_take_a_bounded_buffer() {
    fn extra_mib<T>(work: impl FnOnce() -> T) -> (usize, T) {
        let before = LIVE.load(Relaxed);
        PEAK.store(before, Relaxed);
        let result = work();
        ((PEAK.load(Relaxed) - before) >> 20, result)
    }
    let widths = [3001, 3003, 2];
    let test = || {
        let (folder, disk) = (TempDir::new()?, TempDir::new()?);
        let [streamed, copied, exported] = ["streamed", "copied", "exported"].map(|name| folder.path().join(name));
        let mut zero = Engine::new(config(Stage::Weights), Group::single(&Device::Cpu))?;
        zero.load(&Weights::random(), Net::of(&widths))?.train(&mut zero, widths[0], 0..1, false)?;
        let (taken, saved) = extra_mib(|| zero.save_checkpoint(&streamed, "", 100 << 20)?.finish());
        saved?;
        assert!(taken <= 12, "saving took {taken} MiB");
        let (taken, written) = extra_mib(|| Export::new(&streamed, None, false, &exported)?.write(Some(DType::F32)));
        written?;
        assert!(taken <= 20, "export took {taken} MiB");
        assert_identical(&read_tensors(exported.join("model.safetensors")), &zero.weights()?, "exported");

        let mut zero = Engine::new(on_disk(config(Stage::Weights), &disk), Group::single(&Device::Cpu))?;
        zero.resume(&Checkpoint::open(&streamed, zero.group())?, &Weights::random(), Net::of(&widths))?;
        zero.save_checkpoint(&copied, "", ANY_ROOM)?.finish()?;
        assert_eq!(read_json(copied.join("manifest.json")), read_json(streamed.join("manifest.json")));
        Result::Ok(())
    };
    alone(|| test().unwrap());
}
