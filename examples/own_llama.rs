//! A LLaMA in plain `candle_nn` calls, and the time of its training step on random tokens.
//!
//! `cargo run --release --features cuda --example own_llama` has the sizes of the workload `llama-1b`. On the CPU, the
//! model is tiny.

use std::time::Instant;

use candle_core::{DType, Module, Result, Tensor};
use candle_zero::{Engine, Group, Unit, Weights, ZeroConfig};
// With the two changed lines of your manifest, this crate is called `candle_nn`.
use candle_zero_nn::attention::{AttnMask, flash_attn};
use candle_zero_nn::rotary_emb::rope_thd;
use candle_zero_nn::{Linear, RmsNorm, VarBuilder, embedding, linear_no_bias, ops, rms_norm};

const HEAD: usize = 64;

#[derive(Clone, Copy)]
struct Sizes {
    words: usize,
    width: usize,
    layers: usize,
    rows: usize,
    tokens: usize,
}

struct Block {
    norms: [RmsNorm; 2],
    qkv: [Linear; 3],
    out: Linear,
    gate_and_up: Linear,
    down: Linear,
    cos: Tensor,
    sin: Tensor,
}

impl Block {
    fn load(vb: VarBuilder, width: usize, angles: &Tensor) -> Result<Self> {
        let linear = |name, inputs, outputs| linear_no_bias(inputs, outputs, vb.pp(name));
        Ok(Self {
            norms: [rms_norm(width, 1e-5, vb.pp("attention_norm"))?, rms_norm(width, 1e-5, vb.pp("mlp_norm"))?],
            qkv: [linear("q", width, width)?, linear("k", width, width / 4)?, linear("v", width, width / 4)?],
            out: linear("out", width, width)?,
            gate_and_up: linear("gate_and_up", width, 8 * width)?,
            down: linear("down", 4 * width, width)?,
            cos: angles.cos()?.to_dtype(vb.dtype())?,
            sin: angles.sin()?.to_dtype(vb.dtype())?,
        })
    }
}

impl Module for Block {
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        let ((rows, tokens, _), normed) = (x.dims3()?, self.norms[0].forward(x)?);
        let [q, k, v] = self.qkv.each_ref().map(|layer| layer.forward(&normed)?.reshape((rows, tokens, (), HEAD)));
        let (q, k) = (rope_thd(&q?, &self.cos, &self.sin)?, rope_thd(&k?, &self.cos, &self.sin)?);
        let attended = flash_attn::<f32>(&q, &k, &v?, (HEAD as f32).sqrt().recip(), AttnMask::causal(), None, None)?;
        let x = (x + self.out.forward(&attended.transpose(1, 2)?.reshape(x.shape())?)?)?;
        let wide = self.gate_and_up.forward(&self.norms[1].forward(&x)?)?;
        x + self.down.forward(&ops::swiglu(&wide)?)?
    }
}

fn main() -> Result<()> {
    let (group, mut config) = (Group::from_env()?, ZeroConfig::stage3());
    let (device, on_gpu) = (group.device().clone(), group.device().is_cuda());
    let Sizes { words, width, layers, rows, tokens } = match on_gpu {
        true => Sizes { words: 128_256, width: 2048, layers: 16, rows: 8, tokens: 2048 },
        false => Sizes { words: 500, width: 256, layers: 2, rows: 2, tokens: 64 },
    };
    config.dtype = if on_gpu { DType::BF16 } else { DType::F32 };
    let angle = |at: usize| (at / (HEAD / 2)) as f32 / 500_000f32.powf((at % (HEAD / 2) * 2) as f32 / HEAD as f32);
    let angles = Tensor::from_iter((0..tokens * HEAD / 2).map(angle), &device)?.reshape((tokens, HEAD / 2))?;

    let mut zero = Engine::new(config, group)?;
    let (table, blocks, norm, head) = zero.load(&Weights::random(), |vb| {
        let table = embedding(words, width, vb.pp("embed"))?;
        let block = |at| Unit::new(vb.pp("layers").pp(at), |vb| Block::load(vb, width, &angles));
        let (blocks, head) = ((0..layers).map(block).collect::<Result<Vec<_>>>()?, table.embeddings().clone());
        Ok((table, blocks, rms_norm(width, 1e-5, vb.pp("norm"))?, Linear::new(head, None)))
    })?;
    for step in 0..7 {
        let ids: Vec<u32> = (0..=rows * tokens).map(|at| ((at + step) * (at + 7919) % words) as u32).collect();
        let (labels, started): (Vec<_>, _) = (ids[1..].iter().copied().map(Some).collect(), Instant::now());
        let x = table.forward(&Tensor::from_slice(&ids[..labels.len()], (rows, tokens), &device)?)?;
        let hidden = norm.forward(&blocks.iter().try_fold(x, |x, block| block.forward(&x))?)?;
        let loss = zero.backward_step(&head.cross_entropy_sum(&hidden, &labels)?, labels.len())?.loss;
        device.synchronize()?;
        println!("step {step}: loss {:.3} in {:.3} s", loss.unwrap_or(f64::NAN), started.elapsed().as_secs_f64());
    }
    Ok(())
}
