//! Prints each op's time and rate: at the shapes of a 1B LLaMA in bf16 with the `cuda` feature, and otherwise at those
//! of a 135M LLaMA in f32 on the CPU. An argument keeps only the ops whose names contain it.
//!
//! ```text
//! cargo run --release --example op_speed --features cuda -- matmul
//! ```

use std::time::{Duration, Instant};

use candle_core::{DType, Device, Result, Shape, Tensor};
use candle_zero_kernels::*;

struct Bench {
    device: Device,
    dtype: DType,
    filter: String,
    tokens: usize,
    width: usize,
    qkv_width: usize,
    mlp_width: usize,
    vocabulary: usize,
    head_chunks: &'static [usize],
    shard_sizes: [usize; 2],
}

/// What an op must do at the least.
enum Work {
    Bytes(usize),
    Flops(usize),
}

fn main() -> Result<()> {
    let filter = std::env::args().nth(1).unwrap_or_default();
    #[cfg(feature = "cuda")]
    let bench = Bench {
        device: cuda::open(0)?,
        dtype: DType::BF16,
        filter,
        tokens: 16384,
        width: 2048,
        qkv_width: 3072,
        mlp_width: 8192,
        vocabulary: 128_256,
        head_chunks: &[2048, 4096, 8192],
        shard_sizes: [60_821_504, 262_668_288],
    };
    #[cfg(not(feature = "cuda"))]
    let bench = Bench {
        device: Device::Cpu,
        dtype: DType::F32,
        filter,
        tokens: 512,
        width: 576,
        qkv_width: 960,
        mlp_width: 1536,
        vocabulary: 49152,
        head_chunks: &[256, 512],
        shard_sizes: [3_540_096, 28_311_552],
    };
    bench.layer_ops()?;
    bench.embeddings()?;
    bench.updates()?;
    bench.products()?;
    bench.head()
}

impl Bench {
    /// Runs `op` back to back, long enough for the clocks to settle, and prints the median of five rounds.
    fn time<T>(&self, name: &str, work: Work, mut op: impl FnMut() -> Result<T>) -> Result<()> {
        const ROUND: Duration = Duration::from_millis(40);
        if !name.contains(&self.filter) {
            return Ok(());
        }
        let mut round = |repeats: u32| -> Result<Duration> {
            self.device.synchronize()?;
            let start = Instant::now();
            (0..repeats).try_for_each(|_| op().map(drop))?;
            self.device.synchronize()?;
            Ok(start.elapsed() / repeats)
        };
        round(1)?;
        let repeats = ROUND.div_duration_f64(round(1)?).ceil() as u32;
        let mut times = (0..5).map(|_| round(repeats)).collect::<Result<Vec<_>>>()?;
        times.sort();
        let seconds = times[2].as_secs_f64();
        let (amount, unit) = match work {
            Work::Bytes(bytes) => (bytes, "GB/s"),
            Work::Flops(flops) => (flops, "GFLOP/s"),
        };
        println!("{name:<52} {:>9.3} ms {:>9.1} {unit}", seconds * 1e3, amount as f64 / seconds / 1e9);
        Ok(())
    }

    /// Zeros would flatter a GPU, which draws less power on them.
    fn random(&self, shape: impl Into<Shape>, dtype: DType, std: f32) -> Result<Tensor> {
        let drawn = empty(shape, DType::F32, &self.device)?;
        fill_random(&drawn, Distribution::Normal { mean: 0.0, std }, drawn.elem_count() as u64, 0)?;
        let out = self.target(drawn.shape(), dtype, false)?;
        store(&drawn, None, &out)?;
        Ok(out.tensor)
    }

    fn matrix(&self, rows: usize, columns: usize) -> Result<Tensor> {
        self.random((rows, columns), self.dtype, 1.0)
    }

    fn target(&self, shape: impl Into<Shape>, dtype: DType, accumulate: bool) -> Result<Target> {
        let tensor = empty(shape, dtype, &self.device)?;
        fill(&tensor, 0.0)?;
        Ok(Target { tensor, accumulate })
    }

    fn ids(&self) -> Vec<u32> {
        (0..self.tokens as u64).map(|token| (mix(0, token) % self.vocabulary as u64) as u32).collect()
    }

    /// One pass over this many columns of all the tokens.
    fn columns(&self, count: usize) -> Work {
        Work::Bytes(self.tokens * count * self.dtype.size_in_bytes())
    }

    fn layer_ops(&self) -> Result<()> {
        let &Self { tokens, width, mlp_width, .. } = self;
        let [x, dy, residual] = [self.matrix(tokens, width)?, self.matrix(tokens, width)?, self.matrix(tokens, width)?];
        let (weight, weight_grad) = (self.random(width, self.dtype, 1.0)?, self.target(width, DType::F32, false)?);
        let (_, rstd) = rms_norm(&x, &weight, 1e-5)?;
        self.time("rms_norm", self.columns(2 * width), || rms_norm(&x, &weight, 1e-5))?;
        self.time("rms_norm_backward", self.columns(4 * width), || {
            rms_norm_backward(&dy, &x, &weight, &rstd, Some(&residual), Some(&weight_grad))
        })?;

        let mask = Dropout { rate: 0.1, token_keys: Tensor::new(self.ids(), &self.device)?, place: 0 };
        self.time("dropout", self.columns(3 * width), || dropout(&x, &mask, Some(&residual)))?;

        let (turned, qkv) = ((width + self.qkv_width) / 2, self.matrix(tokens, self.qkv_width)?);
        let rotation = Rotation::new(&self.ids(), &[0.01; 32], &self.device)?;
        self.time("rope", self.columns(2 * turned), || rope(&qkv.narrow(1, 0, turned)?, &rotation))?;

        let (gate_up, dy) = (self.matrix(tokens, 2 * mlp_width)?, self.matrix(tokens, mlp_width)?);
        for activation in [Activation::Silu, Activation::Gelu, Activation::GeluTanh] {
            let name = format!("activate, gated {activation:?}");
            self.time(&name, self.columns(3 * mlp_width), || activate(&gate_up, activation, true))?;
            let name = format!("activate_backward, gated {activation:?}");
            self.time(&name, self.columns(6 * mlp_width), || activate_backward(&gate_up, &dy, activation, true))?;
        }
        Ok(())
    }

    fn embeddings(&self) -> Result<()> {
        let &Self { tokens, width, vocabulary, .. } = self;
        let (table, dy) = (self.matrix(vocabulary, width)?, self.matrix(tokens, width)?);
        let (lookup, grad) = (Lookup::new(&self.ids(), &self.device)?, self.target(table.shape(), self.dtype, true)?);
        self.time("embedding", self.columns(2 * width), || embedding(&table, &lookup))?;
        self.time("embedding_backward", self.columns(3 * width), || embedding_backward(&dy, &lookup, None, &grad))
    }

    fn updates(&self) -> Result<()> {
        let step = AdamWStep {
            learning_rate: 1e-5,
            beta1: 0.9,
            beta2: 0.95,
            eps: 1e-8,
            weight_decay: 0.1,
            step: 9,
            grad_scale: 1.0,
        };
        let (size, total) = (self.dtype.size_in_bytes(), Tensor::new(&[0f64], &self.device)?);
        for count in self.shard_sizes {
            let (master, grad) = (self.random(count, DType::F32, 1.0)?, self.random(count, self.dtype, 1.0)?);
            let (first, second) = (self.target(count, DType::F32, true)?, self.target(count, DType::F32, true)?);
            let weights = self.target(count, self.dtype, false)?;
            let copy = (self.dtype != DType::F32).then_some(&weights.tensor);
            let bytes = |each| Work::Bytes(count * each);
            self.time(&format!("adamw, {count}"), bytes(24 + size + copy.map_or(0, |_| size)), || {
                adamw(&master, &first.tensor, &second.tensor, &grad, copy, &step)
            })?;
            self.time(&format!("add_squares, {count}"), bytes(size), || add_squares(&grad, &total))?;
            self.time(&format!("store from f32, {count}"), bytes(4 + size), || store(&master, None, &weights))?;
            self.time(&format!("store, adding to f32, {count}"), bytes(8 + size), || store(&grad, None, &first))?;
            self.time(&format!("fill, {count}"), bytes(size), || fill(&weights.tensor, 0.5))?;
            self.time(&format!("fill_random, {count}"), bytes(4), || {
                fill_random(&master, Distribution::Normal { mean: 0.0, std: 1.0 }, 0, 0)
            })?;
        }
        Ok(())
    }

    fn products(&self) -> Result<()> {
        let &Self { tokens, width, qkv_width, mlp_width, vocabulary, .. } = self;
        // Samples are not padded, so the number of tokens is usually odd.
        let others = [(tokens - 1, mlp_width, width), (self.head_chunks[1], width, vocabulary)];
        let layers = [(width, qkv_width), (width, width), (width, 2 * mlp_width), (mlp_width, width)];
        for (tokens, inputs, outputs) in
            layers.map(|(inputs, outputs)| (tokens, inputs, outputs)).into_iter().chain(others)
        {
            let (x, dy) = (self.matrix(tokens, inputs)?, self.matrix(tokens, outputs)?);
            let weight = self.random((outputs, inputs), self.dtype, 0.02)?;
            let name = |what| format!("matmul {tokens} x {inputs} x {outputs}, {what}");
            let flops = || Work::Flops(2 * tokens * inputs * outputs);
            self.time(&name("x·Wᵀ"), flops(), || matmul(&x, &weight.t()?, None))?;
            if outputs == width {
                self.time(&name("x·Wᵀ + residual"), flops(), || matmul(&x, &weight.t()?, Some(&dy)))?;
            }
            self.time(&name("dy·W"), flops(), || matmul(&dy, &weight, None))?;
            for (what, dtype, accumulate) in [("dyᵀ·x", self.dtype, false), ("dyᵀ·x added to f32", DType::F32, true)]
            {
                let grad = self.target(weight.shape(), dtype, accumulate)?;
                self.time(&name(what), flops(), || matmul_into(&dy.t()?, &x, &grad))?;
            }
        }
        Ok(())
    }

    fn head(&self) -> Result<()> {
        let &Self { tokens, width, vocabulary, .. } = self;
        let labels = self.ids();
        let run = |name: &str, work, width, vocabulary, chunk_tokens, weight_grad| {
            let (x, weight) = (self.matrix(tokens, width)?, self.random((vocabulary, width), self.dtype, 0.02)?);
            let options = HeadOptions {
                logit_scale: 1.0,
                logit_cap: None,
                label_smoothing: 0.0,
                chunk_tokens,
                input_grad: true,
                weight_grad,
            };
            self.time(name, work, || head_loss(&x, &weight, &labels, &options))
        };
        let flops = || Work::Flops(6 * tokens * width * vocabulary);
        for &chunk in self.head_chunks {
            run(&format!("head_loss, chunks of {chunk}"), flops(), width, vocabulary, chunk, true)?;
        }
        let chunk = self.head_chunks[1];
        run("head_loss, odd vocabulary", flops(), width, vocabulary + 1, chunk, true)?;
        // With so few columns, the time is that of the four passes over the logits, two of them the cross-entropy's.
        run("head_loss, width 16 and no weight gradient", self.columns(4 * vocabulary), 16, vocabulary, chunk, false)
    }
}
