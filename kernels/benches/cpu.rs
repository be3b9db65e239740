//! The CPU kernels at the shapes of `llama-135m-cpu`: `cargo bench -p candle-zero-kernels`.
#![allow(missing_docs, reason = "criterion's macros make public functions")]

use candle_core::{DType, Device, Result, Tensor};
use candle_zero_kernels::*;
use criterion::{Criterion, Throughput, criterion_group, criterion_main};

const ROWS: [usize; 2] = [256, 256];
const TOKENS: usize = 512;
const WIDTH: usize = 576;
const MLP: usize = 1536;
const VOCABULARY: usize = 49152;

fn random(rows: usize, columns: usize) -> Tensor {
    let values = empty((rows, columns), DType::F32, &Device::Cpu).unwrap();
    fill_random(&values, Distribution::Normal { mean: 0.0, std: 0.1 }, rows as u64, 0).unwrap();
    values
}

fn target(tensor: Tensor) -> Target {
    Target { tensor, accumulate: false }
}

fn time<T>(criterion: &mut Criterion, name: &str, op: impl Fn() -> Result<T>) {
    criterion.bench_function(name, |bencher| bencher.iter(|| op().unwrap()));
}

/// Elements a second are FLOP/s.
fn products(criterion: &mut Criterion) {
    let (x, weight, dy) = (random(TOKENS, WIDTH), random(2 * MLP, WIDTH), random(TOKENS, 2 * MLP));
    let mut group = criterion.benchmark_group("matmul");
    group.throughput(Throughput::Elements((2 * TOKENS * WIDTH * 2 * MLP) as u64));
    for (name, a, b) in [
        ("forward", &x, &weight.t().unwrap()),
        ("input gradient", &dy, &weight),
        ("weight gradient", &dy.t().unwrap(), &x),
    ] {
        let out = target(random(a.dims()[0], b.dims()[1]));
        group.bench_function(name, |bencher| bencher.iter(|| matmul_into(a, b, &out).unwrap()));
    }
}

fn attention(criterion: &mut Criterion) {
    let segments = Segments::new(&ROWS, &Device::Cpu).unwrap();
    let (queries, keys) = (segments.clone(), segments);
    let op = Attention { causal: true, ..Attention::new(9, 3, 64, queries, keys) };
    let [qkv, grads] =
        [(); 2].map(|()| Qkv { q: random(TOKENS, WIDTH), k: random(TOKENS, WIDTH / 3), v: random(TOKENS, WIDTH / 3) });
    let ((output, lse), d_output) = (op.forward(&qkv).unwrap(), random(TOKENS, WIDTH));
    time(criterion, "attention", || op.forward(&qkv));
    time(criterion, "attention_backward", || op.backward(&qkv, &output, &lse, &d_output, &grads));
}

fn elementwise(criterion: &mut Criterion) {
    let (x, dy, weight) = (random(TOKENS, WIDTH), random(TOKENS, WIDTH), random(1, WIDTH).squeeze(0).unwrap());
    let (rstd, d_weight) = (rms_norm(&x, &weight, 1e-5).unwrap().1, target(weight.copy().unwrap()));
    time(criterion, "rms_norm", || rms_norm(&x, &weight, 1e-5));
    time(criterion, "rms_norm_backward", || rms_norm_backward(&dy, &x, &weight, &rstd, None, Some(&d_weight)));

    let rotation = Rotation::new(&(0..TOKENS as u32).collect::<Vec<_>>(), &[0.01; 32], &Device::Cpu).unwrap();
    time(criterion, "rope", || rope(&x, &rotation));

    let (up, d_hidden) = (random(TOKENS, 2 * MLP), random(TOKENS, MLP));
    time(criterion, "activate", || activate(&up, Activation::Silu, true));
    time(criterion, "activate_backward", || activate_backward(&up, &d_hidden, Activation::Silu, true));
}

fn head_and_update(criterion: &mut Criterion) {
    let (x, table, labels) = (random(TOKENS, WIDTH), random(VOCABULARY, WIDTH), [7; TOKENS]);
    let options = HeadOptions {
        logit_scale: 1.0,
        logit_cap: None,
        label_smoothing: 0.0,
        chunk_tokens: TOKENS,
        input_grad: true,
        weight_grad: true,
    };
    time(criterion, "head_loss", || head_loss(&x, &table, &labels, &options));

    let [master, first, grad] = [(); 3].map(|()| random(VOCABULARY, WIDTH).flatten_all().unwrap());
    let second = grad.sqr().unwrap();
    let step = AdamWStep {
        learning_rate: 1e-5,
        beta1: 0.9,
        beta2: 0.999,
        eps: 1e-8,
        weight_decay: 0.01,
        step: 10,
        grad_scale: 1.0,
    };
    time(criterion, "adamw", || adamw(&master, &first, &second, &grad, None, &step));
}

criterion_group! {
    name = kernels;
    config = Criterion::default().sample_size(10);
    targets = products, attention, elementwise, head_and_update
}
criterion_main!(kernels);
