//! `auto` for a user's own model, whose activations the planner measures.
#![cfg(target_os = "linux")]

use candle_core::{Device, Module, Result, Tensor};
use candle_nn::VarBuilder;
use candle_zero::{Group, Unit, Weights};
use candle_zero_nn::{Linear, linear_no_bias};
use candle_zero_train::{Pass, RowsLoss, TrainConfig, Trainable, Trainer, host_peak_bytes};
use tempfile::TempDir;

use crate::heap::alone;
use crate::support::*;

/// Each of its 24 blocks keeps some 400 kB for a row, and has next to no weights.
struct Deep;

struct Block(Linear, Linear);

impl Module for Block {
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        x + self.1.forward(&self.0.forward(x)?.relu()?)?
    }
}

impl Trainable for Deep {
    type Model = Vec<Unit<Block>>;

    fn weights(&self) -> Result<Weights> {
        Ok(Weights::random())
    }

    fn build(&self, vb: VarBuilder<'static>) -> Result<Self::Model> {
        let block =
            |vb: VarBuilder| Ok(Block(linear_no_bias(2, 256, vb.pp("up"))?, linear_no_bias(256, 2, vb.pp("down"))?));
        (0..24).map(|at| Unit::new(vb.pp("blocks").pp(at), block)).collect()
    }

    fn rows(&self) -> usize {
        32
    }

    fn loss(&self, blocks: &mut Self::Model, pass: &Pass) -> Result<RowsLoss> {
        let values = pass.rows().iter().flat_map(|row| (0..400).map(move |at| 1e-3 * ((row * 400 + at) as f32).sin()));
        let x = Tensor::from_iter(values, &Device::Cpu)?.reshape(((), 2))?;
        let y = blocks.iter().try_fold(x, |x, block| block.forward(&x))?;
        Ok(RowsLoss::new(y.sqr()?.sum_all()?, pass.rows().len()))
    }
}

/// The first loss and the process's peak, with so many megabytes to spare.
fn train(spare: u64) -> Result<(f64, u64)> {
    let output = TempDir::new()?;
    let mut config = TrainConfig::for_own_model("deep", output.path());
    (config.auto, config.batch_size, config.max_steps, config.ranks) = (true, 16, Some(1), 2);
    config.zero.memory_limit = host_peak_bytes().map(|peak| peak + (spare << 20));
    let trainer = Trainer::for_own_model(config, Deep)?;
    let summary = Group::threads(2, |group| trainer.run(group, |_| {}))?.remove(0);
    Ok((summary.last.unwrap().loss.unwrap(), host_peak_bytes().unwrap()))
}

#[test]
fn it_recomputes_only_where_the_memory_is_short() {
    alone(|| {
        let before = host_peak_bytes().unwrap();
        let [(short_loss, short), (ample_loss, ample)] = [200, 4000].map(|spare| train(spare).unwrap());
        assert!(short < before + (200 << 20) && ample > before + (250 << 20), "{before}, {short}, {ample}");
        assert_close(short_loss, ample_loss, 1e-6, "the loss");
    });
}

#[test]
fn it_says_when_nothing_fits() {
    alone(|| assert!(train(8).unwrap_err().to_string().contains("lower `batch_size`")));
}
