//! Times one layer's attention, forward and backward, at the shapes of the benchmark's workloads.
//!
//! ```text
//! cargo run --release -p candle-zero-kernels --features cuda --example attention_speed [NAME...]
//! ```
//!
//! `benches/peers/ceilings.py` times PyTorch's kernels at the same shapes. Without the `cuda` feature, only the CPU's
//! workload runs.

use std::time::Instant;

use candle_core::{DType, Device, Result, Tensor};
use candle_zero_kernels::{Attention, Dropout, Qkv, Segments, empty};

#[derive(Clone)]
struct Workload {
    name: &'static str,
    lengths: Vec<usize>,
    heads: usize,
    kv_heads: usize,
    head_dim: usize,
    causal: bool,
    radius: Option<usize>,
    dropout: Option<f32>,
}

fn decoder(name: &'static str, lengths: Vec<usize>, heads: usize, kv_heads: usize, head_dim: usize) -> Workload {
    Workload { name, lengths, heads, kv_heads, head_dim, causal: true, radius: None, dropout: None }
}

#[cfg(feature = "cuda")]
fn gpu_workloads() -> Vec<Workload> {
    let encoder = Workload { causal: false, ..decoder("t5-3b-no-bias", vec![2048; 4], 32, 32, 128) };
    vec![
        decoder("llama-1b", vec![2048; 8], 32, 8, 64),
        decoder("llama-1b-mixed", (0..32).map(|sample| 20 + sample * 617 % 1000).collect(), 32, 8, 64),
        decoder("llama-8b", vec![4096; 8], 32, 8, 128),
        Workload { name: "t5-3b", radius: Some(128), ..encoder.clone() },
        Workload { name: "t5-3b-dropout", radius: Some(128), dropout: Some(0.1), ..encoder.clone() },
        encoder,
        decoder("llama-1b-128k", vec![131_072], 32, 8, 64),
    ]
}

/// Milliseconds a call, over 20 calls or a third of a second, after one to warm up.
fn time<R>(device: &Device, work: impl Fn() -> Result<R>) -> Result<f64> {
    let mean = |calls: usize| {
        let start = Instant::now();
        (0..calls).try_for_each(|_| work().map(drop))?;
        device.synchronize()?;
        Ok(start.elapsed().as_secs_f64() * 1e3 / calls as f64)
    };
    device.synchronize()?;
    let first: f64 = mean(1)?;
    mean(((333.0 / first) as usize).clamp(1, 20))
}

impl Workload {
    fn run(&self, device: &Device, dtype: DType) -> Result<()> {
        let Self { name, heads, kv_heads, head_dim, causal, .. } = *self;
        let segments = Segments::new(&self.lengths, device)?;
        let (tokens, width, kv_width) = (segments.tokens(), heads * head_dim, kv_heads * head_dim);
        let token_keys = Tensor::arange(0, tokens as u32, device)?;
        let attention = Attention {
            causal,
            bias: self.radius.map(|radius| Tensor::randn(0f32, 1.0, (heads, 2 * radius + 1), device)).transpose()?,
            dropout: self.dropout.map(|rate| Dropout { rate, token_keys, place: 0 }),
            ..Attention::new(heads, kv_heads, head_dim, segments.clone(), segments)
        };
        let normal = |width: usize| Tensor::randn(0f32, 1.0, (tokens, width), device)?.to_dtype(dtype);
        let split = |all: Tensor| -> Result<Qkv> {
            let part = |first, len| all.narrow(1, first, len);
            Ok(Qkv { q: part(0, width)?, k: part(width, kv_width)?, v: part(width + kv_width, kv_width)? })
        };
        let (qkv, d_output) = (split(normal(width + 2 * kv_width)?)?, normal(width)?);
        let grads = split(empty((tokens, width + 2 * kv_width), dtype, device)?)?;

        let forward = time(device, || attention.forward(&qkv))?;
        let both = time(device, || {
            let (output, lse) = attention.forward(&qkv)?;
            attention.backward(&qkv, &output, &lse, &d_output, &grads)
        })?;
        // By convention: two products forward and five backward, of which a causal mask leaves half.
        let pairs: usize = self.lengths.iter().map(|length| length * length).sum();
        let operations = (14 * pairs * width) as f64 / if causal { 2.0 } else { 1.0 };
        println!(
            "{name:16} forward {forward:8.3} ms, with backward {both:8.3} ms, {:6.2} TFLOP/s",
            operations / both / 1e9
        );
        Ok(())
    }
}

fn main() -> Result<()> {
    let names: Vec<String> = std::env::args().skip(1).collect();
    let chosen = |workload: &Workload| names.is_empty() || names.iter().any(|name| name == workload.name);
    #[cfg(feature = "cuda")]
    {
        let gpu = candle_zero_kernels::cuda::open(0)?;
        gpu_workloads().into_iter().filter(chosen).try_for_each(|workload| workload.run(&gpu, DType::BF16))?;
    }
    let on_cpu = decoder("llama-135m-cpu", vec![256; 2], 9, 3, 64);
    if chosen(&on_cpu) { on_cpu.run(&Device::Cpu, DType::F32) } else { Ok(()) }
}
