//! An application that trains its own model: it starts the ranks itself, follows the progress through a callback,
//! cancels when the loss is low enough, and then uses the weights with no engine.
//!
//! ```sh
//! cargo run --release --example embedded_app
//! ```

use std::collections::HashMap;
use std::ops::ControlFlow;

use candle_core::{D, DType, Device, Module, Result, Tensor};
use candle_zero::{Engine, Group, Step, Unit, Weights, ZeroConfig};
use candle_zero_nn::{Linear, RmsNorm, VarBuilder, linear, linear_no_bias, rms_norm};

const RANKS: usize = 2;
const WIDTH: usize = 32;
/// Where training would end if nothing cancelled it.
pub const MAX_STEPS: u64 = 1000;

struct Block {
    norm: RmsNorm,
    up: Linear,
    down: Linear,
}

impl Block {
    fn new(vb: VarBuilder) -> Result<Self> {
        Ok(Self {
            norm: rms_norm(WIDTH, 1e-5, vb.pp("norm"))?,
            up: linear(WIDTH, 2 * WIDTH, vb.pp("up"))?,
            down: linear(2 * WIDTH, WIDTH, vb.pp("down"))?,
        })
    }
}

impl Module for Block {
    fn forward(&self, xs: &Tensor) -> Result<Tensor> {
        xs + xs.apply(&self.norm)?.apply(&self.up)?.silu()?.apply(&self.down)?
    }
}

/// Says whether a point lies inside a circle.
struct Classifier {
    input: Linear,
    blocks: Vec<Unit<Block>>,
    head: Linear,
}

impl Classifier {
    fn new(vb: VarBuilder) -> Result<Self> {
        Ok(Self {
            input: linear(2, WIDTH, vb.pp("input"))?,
            // A `Unit` is gathered only while it runs, and recomputed for its backward.
            blocks: (0..2).map(|index| Unit::new(vb.pp("blocks").pp(index), Block::new)).collect::<Result<_>>()?,
            head: linear_no_bias(WIDTH, 2, vb.pp("head"))?,
        })
    }

    fn features(&self, points: &[Point], device: &Device) -> Result<Tensor> {
        let xs = Tensor::from_iter(points.iter().flat_map(|point| point.place), device)?.reshape((points.len(), 2))?;
        self.blocks.iter().try_fold(self.input.forward(&xs)?, |xs, block| block.forward(&xs))
    }
}

#[derive(Clone)]
struct Point {
    place: [f32; 2],
    is_inside: bool,
}

/// Points on a spiral that fills the unit disc evenly.
fn points(count: usize) -> Vec<Point> {
    let point = |index: usize| {
        let (radius, angle) = (((index as f32 + 0.5) / count as f32).sqrt(), index as f32 * 2.399_963);
        Point { place: [radius * angle.cos(), radius * angle.sin()], is_inside: radius < 0.7 }
    };
    (0..count).map(point).collect()
}

/// Trains from random weights until `on_step` breaks. Returns the weights, and the number of steps.
fn train(data: &[Point], on_step: impl Fn(&Step) -> ControlFlow<()> + Sync) -> Result<(HashMap<String, Tensor>, u64)> {
    let mut config = ZeroConfig::stage3();
    config.recompute = true;
    config.optimizer.learning_rate = 5e-3;
    let mut results = Group::threads(RANKS, |group| {
        let mut zero = Engine::new(config.clone(), group.clone())?;
        let model = zero.load(&Weights::random(), Classifier::new)?;
        loop {
            for batch in zero.micro_batches(data, 64) {
                let labels: Vec<_> = batch.rows().iter().map(|point| Some(point.is_inside.into())).collect();
                let loss_sum = model.head.cross_entropy_sum(&model.features(batch.rows(), zero.device())?, &labels)?;
                zero.backward(&loss_sum, batch.count(labels.len()))?;
            }
            let step = zero.step()?;
            // One rank asks the application, and all must hear the answer: none may leave the others waiting.
            let is_cancelled = group.rank() == 0 && on_step(&step).is_break();
            if group.max(is_cancelled.into())? > 0.0 || step.number == MAX_STEPS {
                return Ok((zero.weights()?, step.number));
            }
        }
    })?;
    Ok(results.swap_remove(0))
}

/// How one training went.
#[derive(Debug)]
pub struct Outcome {
    /// The steps until it was cancelled.
    pub steps: u64,
    /// The share of new points that the trained model puts on the right side.
    pub accuracy: f64,
}

/// Trains a classifier and tries it. Everything that it allocates is freed when it returns.
pub fn train_and_classify() -> Result<Outcome> {
    let (weights, steps) = train(&points(128), |step| {
        let loss = step.loss.unwrap_or(f64::NAN);
        if step.number % 10 == 0 {
            println!("step {:3}  loss {loss:.3}", step.number);
        }
        if loss < 0.08 { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
    })?;

    let model = Classifier::new(VarBuilder::from_tensors(weights, DType::F32, &Device::Cpu))?;
    let unseen = points(301);
    let guesses = model.features(&unseen, &Device::Cpu)?.apply(&model.head)?.argmax(D::Minus1)?.to_vec1::<u32>()?;
    let right = unseen.iter().zip(guesses).filter(|(point, guess)| u32::from(point.is_inside) == *guess).count();
    Ok(Outcome { steps, accuracy: right as f64 / unseen.len() as f64 })
}

/// Does it twice, as a long-lived application would.
pub fn main() -> Result<()> {
    for _ in 0..2 {
        let Outcome { steps, accuracy } = train_and_classify()?;
        println!("cancelled after {steps} steps; {:.0}% of new points are classified right", 100.0 * accuracy);
    }
    Ok(())
}
