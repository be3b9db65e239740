//! An optimizer of your own, Adagrad, whose state the engine shards over three ranks, and would offload and save.
//!
//! `cargo run --release --example own_optimizer`

use std::sync::Arc;

use candle_core::{Module, Result, Tensor};
use candle_zero::optimizer::{Optimizer, ParamGroup, Part, Slot, TensorInfo, Update};
use candle_zero::{Engine, Group, Unit, Weights, ZeroConfig};

/// `torch.optim.Adagrad`.
#[derive(Debug)]
pub struct Adagrad {
    /// Added to the root of the summed squares.
    pub eps: f64,
}

impl Optimizer for Adagrad {
    fn name(&self) -> &str {
        "adagrad"
    }

    fn slots(&self, _: &TensorInfo) -> Vec<Slot> {
        vec![Slot::new("sum")]
    }

    fn update(&self, step: &Update, part: &Part) -> Result<()> {
        let gradient = (part.gradient()? + &part.weights * step.weight_decay)?;
        let sum = (&part.state[0] + gradient.sqr()?)?;
        let direction = (gradient / (sum.sqrt()? + self.eps)?)?;
        part.weights.slice_set(&(&part.weights - direction * step.learning_rate)?, 0, 0)?;
        part.state[0].slice_set(&sum, 0, 0)
    }
}

/// Fits a linear layer to 100 sums of its inputs.
fn train(group: Group) -> Result<()> {
    let mut config = ZeroConfig::stage3();
    config.optimizer.algorithm = Arc::new(Adagrad { eps: 1e-10 });
    config.optimizer.learning_rate = 0.3;
    config.optimizer.groups.push(ParamGroup::new("bias").with_learning_rate(0.03));
    let mut zero = Engine::new(config, group)?;
    let layer = zero.load(&Weights::random(), |vb| Unit::new(vb.pp("layer"), |vb| candle_nn::linear(8, 100, vb)))?;

    for _ in 0..100 {
        let x = Tensor::randn(0f32, 1.0, (16, 8), zero.device())?;
        let loss_sum = layer.forward(&x)?.broadcast_sub(&x.sum_keepdim(1)?)?.sqr()?.sum_all()?;
        let step = zero.backward_step(&loss_sum, 16 * 100)?;
        if zero.group().rank() == 0 && step.number % 20 == 0 {
            println!("step {}: loss {:.5?}", step.number, step.loss);
        }
    }
    Ok(())
}

fn main() -> Result<()> {
    Group::threads(3, train).map(drop)
}
