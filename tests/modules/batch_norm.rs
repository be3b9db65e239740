//! Batch norm trains in an engine as candle's does on the whole batch, on any layout.

use std::sync::Arc;

use candle_core::{Device, Module, Result, Tensor};
use candle_zero::{Checkpoint, Engine, Group, Lora, Placement, Stage, Unit, Weights, ZeroConfig};
use candle_zero_nn::{self as nn, BatchNormConfig, VarBuilder};

use crate::case::features;
use crate::stock_support::{invent_weights, on_ranks, plain, stage3_with_recompute};
use crate::support::*;

/// One norm is in a block, which may be recomputed, and one in the root unit.
struct Model {
    block: Unit<nn::Func<'static>>,
    norm: nn::BatchNorm,
    head: nn::Linear,
}

fn load(vb: VarBuilder<'static>) -> Result<Model> {
    let block = Unit::new(vb.pp("blocks.0"), |vb| {
        let conv = nn::conv1d_no_bias(2, 5, 2, Default::default(), vb.pp("conv"))?;
        let norm = nn::batch_norm(5, 1e-3, vb.pp("norm"))?;
        Ok(nn::func(move |xs| norm.forward_train(&xs.apply(&conv)?)?.tanh()))
    })?;
    let config = BatchNormConfig { remove_mean: false, momentum: 0.3, ..Default::default() };
    Ok(Model { block, norm: nn::batch_norm(5, config, vb.pp("norm"))?, head: nn::linear(3, 2, vb.pp("head"))? })
}

impl Model {
    fn loss_sum(&self, rows: &[usize]) -> Result<Tensor> {
        let inputs = Tensor::stack(&rows.iter().map(|&row| features(&[2, 4], row)).collect::<Vec<_>>(), 0)?;
        self.norm.forward_train(&self.block.forward(&inputs)?)?.apply(&self.head)?.sin()?.sum_all()
    }

    /// The step's gradients.
    fn step(&self, zero: &mut Engine, rows: &[usize], rows_each: usize) -> Result<Tensors> {
        for batch in zero.micro_batches(rows, rows_each) {
            zero.backward(&self.loss_sum(batch.rows())?, batch.count(batch.rows().len()))?;
        }
        let gradients = zero.gradients()?;
        zero.step().map(|_| gradients)
    }
}

fn is_running(name: &str) -> bool {
    name.contains("running_")
}

/// candle's own gradients for `rows`, and its running statistics after them.
fn by_candle(tensors: &Tensors, rows: &[usize]) -> Result<(Tensors, Tensors)> {
    let variable = |own: &Tensor| candle_core::Var::from_tensor(&own.copy().unwrap()).unwrap().into_inner();
    let variables: Tensors = tensors.iter().map(|(name, own)| (name.clone(), variable(own))).collect();
    let all = (load(plain(&variables))?.loss_sum(rows)? / rows.len() as f64)?.backward()?;
    let (running, trained): (Tensors, Tensors) = variables.into_iter().partition(|(name, _)| is_running(name));
    Ok((trained.into_iter().map(|(name, own)| (name, all.get(&own).unwrap().clone())).collect(), running))
}

#[test]
fn gradients_and_running_statistics_are_those_of_the_whole_batch() -> Result<()> {
    let tensors = invent_weights(load)?;
    let mut offloaded = stage3_with_recompute();
    (offloaded.offload_weights, offloaded.offload_optimizer) = (Placement::Host, Placement::Host);
    let layouts = [
        (1, ZeroConfig::new(Stage::Replicated)),
        (2, ZeroConfig::new(Stage::Replicated)),
        (2, ZeroConfig::new(Stage::Gradients)),
        (3, stage3_with_recompute()),
        (3, offloaded),
    ];
    // The ranks' shares differ, and of two rows, one of three ranks gets a filler.
    let batches: [&[usize]; 2] = [&[0, 1, 2, 3, 4], &[5, 6]];
    for (ranks, config) in layouts {
        let what = format!("{:?} on {ranks} ranks", config.stage);
        let steps = on_ranks(ranks, config, &tensors, load, move |zero, model| {
            let step = |rows| {
                zero.no_grad(|| model.loss_sum(&[7, 8]))?;
                let (before, gradients) = (zero.weights()?, model.step(zero, rows, 5)?);
                let in_use = model.norm.running_var().copy()?;
                Ok((before, gradients, zero.weights()?, in_use))
            };
            batches.map(step).into_iter().collect::<Result<Vec<_>>>()
        })?;
        for (rows, (before, gradients, mut after, in_use)) in steps.into_iter().flat_map(|own| batches.iter().zip(own))
        {
            let expected = by_candle(&before, rows)?;
            assert_gradients(&gradients, &expected.0, &what);
            assert_eq!(distance(&in_use, &after["norm.running_var"]), 0.0, "{what}");
            after.retain(|name, _| is_running(name));
            assert_gradients(&after, &expected.1, &what);
        }
    }
    Ok(())
}

#[test]
fn a_checkpoint_has_the_running_statistics() -> Result<()> {
    let folder = tempfile::tempdir()?;
    let (file, saved) = (folder.path().join("model.safetensors"), folder.path().join("checkpoint"));
    let start = invent_weights(load)?;
    candle_core::safetensors::save(&start, &file)?;
    let source = Arc::new(Weights::open(&[file])?);
    let trained = Group::threads(2, |group| {
        let mut zero = Engine::new(ZeroConfig::stage3(), group)?;
        zero.load(&source, load)?.step(&mut zero, &[0, 1, 2], 2)?;
        zero.save_checkpoint(&saved, "", 1 << 20)?.finish()?;
        zero.weights()
    })?;
    let mut zero = Engine::new(ZeroConfig::new(Stage::Replicated), Group::single(&Device::Cpu))?;
    zero.resume(&Checkpoint::open(&saved, zero.group())?, &source, load)?;
    assert_identical(&zero.weights()?, &trained[0], "the resumed weights");
    assert!(distance(&trained[0]["norm.running_var"], &start["norm.running_var"]) > 0.0);
    Ok(())
}

fn refusal(config: ZeroConfig, work: fn(&mut Engine, Model) -> Result<()>) -> String {
    on_ranks(2, config, &invent_weights(load).unwrap(), load, work).unwrap_err().to_string()
}

#[test]
fn a_step_of_several_micro_batches_is_refused() {
    let cut_by_the_engine = refusal(ZeroConfig::stage3(), |zero, model| model.step(zero, &[0, 1, 2], 1).map(drop));
    let cut_by_hand = refusal(ZeroConfig::stage3(), |zero, model| {
        (0..2).try_for_each(|row| zero.backward(&model.loss_sum(&[row])?, 1))
    });
    for error in [cut_by_the_engine, cut_by_hand] {
        assert!(error.contains("needs the whole batch at once"), "{error}");
    }
}

#[test]
fn statistics_that_an_adapter_would_not_save_are_refused() {
    let mut config = ZeroConfig::stage3();
    config.lora = Some(Lora::new(2, &["head"]));
    let error = refusal(config, |zero, model| model.step(zero, &[0, 1], 1).map(drop));
    assert!(error.contains("is not saved with the adapter"), "{error}");
}
