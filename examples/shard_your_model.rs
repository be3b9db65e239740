//! A plain candle model and training loop, sharded over three ranks. The lines that differ are marked `ZeRO`.
//!
//! `cargo run --release --example shard_your_model`

use candle_core::{Device, Module, Result, Tensor};
use candle_nn::{Linear, VarBuilder, linear};
use candle_zero::{Engine, Group, Unit, Weights, ZeroConfig};

const WIDTH: usize = 32;

struct Block {
    up: Linear,
    down: Linear,
}

impl Block {
    fn new(vb: VarBuilder) -> Result<Self> {
        Ok(Self { up: linear(WIDTH, 4 * WIDTH, vb.pp("up"))?, down: linear(4 * WIDTH, WIDTH, vb.pp("down"))? })
    }
}

impl Module for Block {
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        x + x.apply(&self.up)?.tanh()?.apply(&self.down)? * 0.25
    }
}

struct Net {
    input: Linear,
    blocks: Vec<Unit<Block>>, // ZeRO: was Vec<Block>
    output: Linear,
}

impl Net {
    fn new(vb: VarBuilder) -> Result<Self> {
        let block = |index| Unit::new(vb.pp("blocks").pp(index), Block::new); // ZeRO: was Block::new(vb.pp(..))
        let blocks = (0..4).map(block).collect::<Result<_>>()?;
        Ok(Self { input: linear(1, WIDTH, vb.pp("input"))?, blocks, output: linear(WIDTH, 1, vb.pp("output"))? })
    }
}

impl Module for Net {
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        self.blocks.iter().try_fold(x.apply(&self.input)?, |x, block| x.apply(block))?.apply(&self.output)
    }
}

/// Learns `sin(3x)` from 100 points, which do not divide evenly over the ranks.
fn train(group: Group) -> Result<()> {
    let points: Vec<f32> = (0..100).map(|index| index as f32 / 50.0 - 1.0).collect();
    let mut config = ZeroConfig::stage3();
    config.optimizer.learning_rate = 1e-3;
    let mut zero = Engine::new(config, group.clone())?; // ZeRO: was AdamW::new(varmap.all_vars(), ..)
    let net = zero.load(&Weights::random(), Net::new)?; // ZeRO: was Net::new(VarBuilder::from_varmap(..))

    for _ in 0..200 {
        // ZeRO: this rank's part of the batch
        for batch in zero.micro_batches(&points, 34) {
            let x = Tensor::new(batch.rows(), &Device::Cpu)?.unsqueeze(1)?;
            let loss = (net.forward(&x)? - (&x * 3.0)?.sin()?)?.sqr()?.sum_all()?; // ZeRO: a sum, not a mean
            zero.backward(&loss, batch.count(batch.rows().len()))?; // ZeRO: was loss.backward()
        }
        let step = zero.step()?; // ZeRO: was optimizer.step(&grads)
        if group.rank() == 0 && step.number % 25 == 0 {
            println!("step {}: loss {:.5?}", step.number, step.loss);
        }
    }
    Ok(())
}

fn main() -> Result<()> {
    Group::threads(3, train)?; // ZeRO: was train()
    Ok(())
}
