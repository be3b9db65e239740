//! Gradients that are not finite, and the loss scale that adapts to them.

use std::sync::Arc;

use candle_core::{Device, Tensor};
use candle_zero::optimizer::AdamW;
use candle_zero::{Decay, Group, LossScaling, LrSchedule, Stage, Step, ZeroConfig};

use super::command::keep_only_checkpoint;
use super::library::{Bare, ODD, algorithms, config, random};
use crate::reference::{check, layout};
use crate::support::*;

/// With one element, of the last shard, replaced.
fn spoilt(mut gradients: Tensors, value: f32) -> Tensors {
    let column = gradients.remove("column").unwrap().copy().unwrap();
    column.slice_set(&Tensor::new(&[[value]], &Device::Cpu).unwrap(), 0, 4).unwrap();
    gradients.into_iter().chain([("column".to_owned(), column)]).collect()
}

/// The weights after three good steps. `bad` gradients come between them, on the last rank alone.
fn with_bad_steps(config: &ZeroConfig, group: Group, bad: &[f32]) -> candle_core::Result<Tensors> {
    let is_last = group.rank() + 1 == group.size();
    let mut bare = Bare::new(config, group, ODD, &random(ODD, 0))?;
    for seed in 1..=3 {
        assert!(bare.step(&random(ODD, seed))?.updated);
        for &value in bad {
            let step = bare.step(&spoilt(random(ODD, 9), if is_last { value } else { 0.0 }))?;
            assert!(!step.updated && !step.grad_norm.unwrap().is_finite(), "{step:?}");
        }
    }
    bare.zero.weights()
}

#[track_caller]
fn assert_equal(actual: &Tensors, expected: &Tensors, config: &ZeroConfig) {
    let mut tensors = expected.iter().filter(|(_, tensor)| tensor.elem_count() > 0);
    assert!(tensors.all(|(name, tensor)| distance(&actual[name], tensor) == 0.0), "{config:?}");
}

/// Weights, moments and counts must all be untouched for the later steps to have the same bits.
#[test]
fn one_bad_element_on_one_rank_makes_all_skip_and_leaves_no_trace() {
    #[cfg(target_os = "linux")]
    let disk = crate::offload::disk();
    for (index, algorithm) in algorithms().iter().enumerate() {
        let mut config = config(Stage::ALL[3 - index % 4], algorithm);
        #[cfg(target_os = "linux")]
        if index % 3 == 0 {
            (config.offload_optimizer, config.disk_folder) =
                (candle_zero::Placement::Disk, Some(disk.path().to_owned()));
        }
        let clean = Group::threads(3, |group| with_bad_steps(&config, group, &[])).unwrap().remove(0);
        for scaling in [None, Some(LossScaling::default())] {
            config.loss_scaling = scaling;
            for weights in
                Group::threads(3, |group| with_bad_steps(&config, group, &[f32::INFINITY, f32::NAN])).unwrap()
            {
                assert_equal(&weights, &clean, &config);
            }
        }
    }
}

fn scaled(scaling: Option<LossScaling>) -> ZeroConfig {
    let mut config = config(Stage::Weights, &(Arc::new(AdamW::default()) as _));
    config.loss_scaling = scaling;
    config
}

/// `script` has a `.` for each good step and an `x` for each that overflows.
fn steps(config: &ZeroConfig, script: &str) -> candle_core::Result<Vec<Step>> {
    let ranks = Group::threads(2, |group| {
        let mut bare = Bare::new(config, group, ODD, &random(ODD, 0))?;
        let (good, bad) = (random(ODD, 1), spoilt(random(ODD, 1), f32::INFINITY));
        script.chars().map(|kind| bare.step(if kind == '.' { &good } else { &bad })).collect::<Result<Vec<_>, _>>()
    })?;
    assert_eq!(format!("{:?}", ranks[0]), format!("{:?}", ranks[1]));
    Ok(ranks[0].clone())
}

#[test]
fn the_scale_follows_its_window_hysteresis_and_minimum() {
    for (hysteresis, consecutive, script, scales) in [
        (1, false, "x..x....xxxx.", &[16, 8, 8, 8, 4, 4, 4, 8, 8, 4, 2, 2, 2][..]),
        (2, false, "x.x.x...x.x.", &[16, 16, 16, 8, 8, 4, 4, 4, 8, 8, 8, 4]),
        (2, true, "x.x.xxx.", &[16, 16, 16, 16, 16, 16, 8, 4]),
    ] {
        let mut scaling = LossScaling::default();
        (scaling.initial, scaling.window, scaling.minimum) = (16.0, 3, 2.0);
        (scaling.hysteresis, scaling.consecutive_hysteresis) = (hysteresis, consecutive);
        let steps = steps(&scaled(Some(scaling)), script).unwrap();
        assert_eq!(steps.iter().map(|step| step.loss_scale.unwrap() as i32).collect::<Vec<_>>(), scales, "{script}");
    }
    assert!(
        steps(&scaled(Some(LossScaling::fixed(3.0))), "xxx.").unwrap().iter().all(|step| step.loss_scale == Some(3.0))
    );
}

#[test]
fn a_scale_that_overflows_falls_until_it_fits_and_the_schedule_waits() {
    let mut scaling = LossScaling::default();
    (scaling.initial, scaling.hysteresis) = (2f64.powi(64), 1);
    let mut config = scaled(Some(scaling));
    config.schedule = LrSchedule::new(Decay::Linear, 0.0, 10).unwrap();
    let mut bare = Bare::new(&config, Group::single(&Device::Cpu), ODD, &random(ODD, 0)).unwrap();
    // f32 ends just below 2^128, and the loss is multiplied by the scale over 2^12.
    let large = spoilt(random(ODD, 1), 2f32.powi(102));
    let step = std::iter::repeat_with(|| bare.step(&large).unwrap()).find(|step| step.updated).unwrap();
    assert_eq!((step.number, step.loss_scale, step.learning_rate), (28, Some(2f64.powi(37)), 0.1));
    assert_close(step.grad_norm.unwrap(), 2f64.powi(102), 1e-6, "the norm is without the scale");
    bare.backward(&large).unwrap();
    assert_eq!(distance(&bare.zero.gradients().unwrap()["tall"], &large["tall"]), 0.0);
}

#[test]
fn endless_skipping_is_an_error() {
    // The default scale gives way 17 times first.
    for (scaling, allowed) in [(None, 19), (Some(LossScaling::fixed(8.0)), 19), (Some(LossScaling::default()), 36)] {
        let config = scaled(scaling);
        steps(&config, &format!("{}.{}", "x".repeat(allowed), "x".repeat(19))).unwrap();
        let error = steps(&config, &"x".repeat(allowed + 1)).unwrap_err().to_string();
        assert!(error.contains("not finite in the last 20 steps"), "{error}");
    }
}

#[test]
fn the_command_reports_each_skip_and_gives_up() {
    let (case, output) = (case("llama"), tempfile::TempDir::new().unwrap());
    let flags = "--ranks 2 --per-device-train-batch-size 1 --max-steps 100 --learning-rate 1e30";
    let Exit { code, stderr, .. } = run(&mut train_command(&case, &case.join("train.jsonl"), output.path(), flags));
    assert_eq!(stderr.matches("made no update: its gradient is not finite").count(), 19, "{stderr}");
    assert!(code == Some(1) && stderr.contains("not finite in the last 20 steps"), "{stderr}");
}

#[test]
fn a_scaled_run_follows_the_reference() {
    check("t5", &format!("{} --loss-scale 1000", layout(2, 3, true, true)));
    check("llama", &format!("{} --loss-scale dynamic --loss-scale-window 2", layout(3, 1, false, false)));
}

#[test]
fn the_scale_is_dynamic_for_f16_is_reported_and_is_resumed() {
    let (case, flags) =
        (case("llama"), "--max-steps 6 --dtype f16 --initial-scale-power 3 --loss-scale-window 2 --save-steps 3");
    let unbroken = Trained::new(&case, &case.join("train.jsonl"), flags);
    assert_eq!(unbroken.series("loss_scale"), [8.0, 8.0, 16.0, 16.0, 32.0, 32.0]);
    let folder = unbroken.folder.path();
    keep_only_checkpoint(folder, 3);
    let exit =
        run(&mut train_command(&case, &case.join("train.jsonl"), folder, &format!("{flags} --resume"))).success();
    assert!(exit.stderr.contains("checkpoint-3"), "{}", exit.stderr);
    let scales = read_lines(folder.join("metrics.jsonl")).into_iter().map(|line| line["loss_scale"].as_f64().unwrap());
    assert_eq!(scales.collect::<Vec<_>>(), unbroken.series("loss_scale"));
}

/// A T5 whose weights fit f16, but not the output of its feed-forward layers.
fn t5_that_outgrows_f16() -> tempfile::TempDir {
    let model = case_with_config("t5", &read_json(case("t5").join("config.json")));
    let mut weights = read_tensors(model.path().join("model.safetensors"));
    for (_, weight) in weights.iter_mut().filter(|(name, _)| name.contains("DenseReluDense")) {
        *weight = (&*weight * 1000.0).unwrap();
    }
    candle_core::safetensors::save(&weights, model.path().join("model.safetensors")).unwrap();
    model
}

#[test]
fn a_t5_that_outgrows_f16_trains_in_f32_on_the_cpu() {
    let model = t5_that_outgrows_f16();
    let trained = Trained::new(model.path(), &case("t5").join("train.jsonl"), "--max-steps 1 --dtype f16");
    assert!(trained.series("grad_norm")[0].is_finite() && trained.exit.stderr.contains("the CPU computes in f32"));
}

#[test]
fn the_plan_has_f32_gradients_for_f16() {
    let [bf16, f16] = ["bf16", "f16"].map(|dtype| {
        let flags = format!("plan --json --device cuda --ranks 1 --dtype {dtype} --model");
        run(command().args(flags.split(' ')).arg(case("llama"))).success().json()["state_bytes"].clone()
    });
    let bytes = |state: &serde_json::Value, part: &str| state[part]["device"].as_u64().unwrap();
    assert_eq!(bytes(&f16, "weights"), bytes(&bf16, "weights"));
    assert_eq!(bytes(&f16, "gradients"), 2 * bytes(&bf16, "gradients"));
}

#[cfg(feature = "cuda")]
mod gpu {
    use std::process::Command;

    use candle_core::DType;
    use candle_zero::{Engine, NcclJob, Weights};
    use candle_zero_models::{ModelFolder, ModelOptions};

    use super::*;

    fn check_bad_steps(group: &Group) {
        for algorithm in algorithms() {
            for dtype in [DType::F32, DType::BF16, DType::F16] {
                let mut config = config(Stage::Weights, &algorithm);
                (config.dtype, config.loss_scaling) = (dtype, (dtype == DType::F16).then(LossScaling::default));
                let run = |bad| with_bad_steps(&config, group.clone(), bad).unwrap();
                assert_equal(&run(&[f32::INFINITY]), &run(&[]), &config);
            }
        }
    }

    #[test]
    fn a_bad_element_leaves_no_trace_in_f32_bf16_or_f16() {
        check_bad_steps(&Group::single(&candle_zero_kernels::cuda::open(0).unwrap()));
    }

    /// It starts itself as each rank.
    #[test]
    fn two_nccl_ranks_skip_together_in_f32_bf16_and_f16() {
        if std::env::var_os("RANK").is_some() {
            return check_bad_steps(&Group::from_env().unwrap());
        }
        let (job, name) = (NcclJob::new(2).unwrap(), std::thread::current().name().unwrap().to_owned());
        let ranks = [0, 1].map(|rank| {
            let mut command = Command::new(std::env::current_exe().unwrap());
            command.args(["--exact", &name, "--nocapture"]).envs(job.environment(rank));
            std::thread::spawn(move || run(&mut command))
        });
        for exit in ranks.map(|rank| rank.join().unwrap()) {
            assert!(exit.code == Some(0) && exit.stdout.contains("1 passed"), "{}{}", exit.stdout, exit.stderr);
        }
    }

    #[test]
    fn an_f16_scale_that_overflows_falls_and_is_resumed() {
        let (case, flags) = (case("llama"), "--device cuda --ranks 1 --dtype f16 --initial-scale-power 32");
        let (data, flags) = (case.join("train.jsonl"), format!("{flags} --max-steps 20 --save-steps 3"));
        let unbroken = Trained::new(&case, &data, &flags);
        let (scales, norms) = (unbroken.series("loss_scale"), unbroken.series("grad_norm"));
        assert_eq!(scales[..4], [32, 32, 31, 30].map(|power| 2f64.powi(power)));
        assert!(!norms[0].is_finite() && norms.iter().any(|norm| norm.is_finite()), "{norms:?}");
        assert!(unbroken.exit.stderr.contains("step 1 made no update: its gradient is not finite at a loss scale"));

        let (losses, weights) = (unbroken.series("loss"), unbroken.weights());
        keep_only_checkpoint(unbroken.folder.path(), 3);
        let exit = run(&mut train_command(&case, &data, unbroken.folder.path(), &format!("{flags} --resume")));
        let resumed = Trained::of(unbroken.folder, exit.success());
        assert!(resumed.exit.stderr.contains("checkpoint-3"), "{}", resumed.exit.stderr);
        assert_eq!((resumed.series("loss_scale"), resumed.series("loss")), (scales, losses));
        assert_identical(&resumed.weights(), &weights, "resumed");
    }

    #[test]
    fn a_t5_that_outgrows_f16_is_told_at_once_to_use_bf16() -> candle_core::Result<()> {
        let (model, data, output) = (t5_that_outgrows_f16(), case("t5").join("train.jsonl"), tempfile::TempDir::new()?);
        let flags = "--device cuda --ranks 1 --max-steps 3";
        let exit = run(&mut train_command(model.path(), &data, output.path(), &format!("{flags} --dtype f16")));
        let is_told = exit.stderr.contains("the first step failed") && exit.stderr.contains("use --dtype bf16");
        assert!(exit.code == Some(1) && is_told, "{}", exit.stderr);
        assert!(Trained::new(model.path(), &data, flags).series("grad_norm").iter().all(|norm| norm.is_finite()));

        let folder = ModelFolder::open(model.path().to_str().unwrap(), true)?;
        let (spec, mut config) = (folder.spec(&ModelOptions::default())?, ZeroConfig::inference());
        config.dtype = DType::F16;
        let mut engine = Engine::new(config, Group::from_env()?)?;
        let model = engine.load(&Weights::open(&folder.weight_files()?)?, |vb| spec.build(vb))?;
        assert!(model.generate(&engine, &[5, 6, 7], 2, &[]).unwrap_err().to_string().contains("use bf16"));
        Ok(())
    }
}
