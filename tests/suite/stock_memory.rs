//! What stock models and ordinary layers hold, by the bytes that the process has allocated.

use std::sync::atomic::Ordering::Relaxed;

use candle_core::{Device, Result, Tensor, Var};
use candle_zero::{Engine, Stage, ZeroConfig};
use candle_zero_nn::{self as nn, VarBuilder};
use candle_zero_transformers::models::llama::{Config, Llama};
use candle_zero_transformers::training::CausalLm;

use crate::heap::{LIVE, PEAK, alone};
use crate::stock_support::*;

#[path = "../../examples/embedded_app.rs"]
mod embedded_app;

/// How far all ranks together rose, during `work`, above what they held before it. `work` runs once before that, so
/// that the threads' scratch buffers exist.
fn rise(zero: &mut Engine, mut work: impl FnMut(&mut Engine) -> Result<()>) -> Result<usize> {
    let group = zero.group().clone();
    work(zero)?;
    group.sum(&[])?;
    let before = LIVE.load(Relaxed);
    PEAK.store(before, Relaxed);
    group.sum(&[])?;
    work(zero)?;
    group.sum(&[])?;
    let peak = PEAK.load(Relaxed);
    group.sum(&[])?;
    Ok(peak - before)
}

#[test]
fn stock_llama_holds_only_the_root_unit_and_the_prefetch_window_beyond_its_shard() {
    const RANKS: usize = 4;
    const LAYERS: usize = 24;
    alone(|| {
        let config = Config {
            hidden_size: 128,
            intermediate_size: 512,
            vocab_size: 256,
            num_hidden_layers: LAYERS,
            num_attention_heads: 4,
            num_key_value_heads: 4,
            max_position_embeddings: 8,
            ..Config::config_7b_v2(true)
        };
        let build = move |vb| Llama::load(vb, &config);
        let tensors = invent_weights(&build).unwrap();
        let bytes = |part: &str| {
            tensors.iter().filter(|(name, _)| name.contains(part)).map(|(_, t)| 4 * t.elem_count()).sum::<usize>()
        };
        let (model, block) = (bytes(""), bytes("layers.0."));
        let root = model - LAYERS * block;

        for prefetch in [0, 3] {
            let mut zero_config = stage3_with_recompute();
            zero_config.prefetch = prefetch;
            let outside = LIVE.load(Relaxed);
            let measured = on_ranks(RANKS, zero_config, &tensors, build.clone(), move |zero, llama| {
                let loss = || llama.loss_sum(&Tensor::new(&[[1u32, 2, 3, 4]], &Device::Cpu)?, &[Some(5); 4]);
                zero.group().sum(&[])?;
                let at_rest = LIVE.load(Relaxed) - outside;
                zero.group().sum(&[])?;
                // Ends with a step, which releases the last units of the forward before it.
                let step = rise(zero, |zero| zero.backward_step(&loss()?, 4).map(drop))?;
                Ok((at_rest, step))
            });
            let (at_rest, step) = measured.unwrap()[0];
            let per_rank = |bytes: usize| bytes as f64 / (RANKS * block) as f64;
            // Weights and two moments, each once over all ranks, and the root unit on each.
            let beyond_shard = per_rank(at_rest - 3 * model);
            // The gradients' shards come with the step too.
            let passing = per_rank(step - model);
            println!("prefetch {prefetch}: {beyond_shard:.2} blocks a rank at rest, {passing:.2} more in a step");
            let root_blocks = per_rank(RANKS * root);
            assert!(beyond_shard <= root_blocks + 0.5);
            // The window, and whole gradients for the root, the running block and the one that is being reduced.
            let window = (prefetch + 1) as f64;
            assert!((window - 1.0..=window + root_blocks + 2.5).contains(&passing));
        }
    });
}

const WIDTH: usize = 1024;
const BASE_BYTES: usize = 4 * WIDTH * WIDTH;

/// Two large layers, with a small one before them whose gradient has to pass through both.
fn adapted(vb: VarBuilder<'static>) -> Result<impl Fn() -> Result<Tensor> + use<>> {
    let (adapter, linear) = (nn::linear(2, WIDTH, vb.pp("adapter"))?, nn::linear(WIDTH, WIDTH, vb.pp("base.linear"))?);
    let norm = nn::layer_norm(WIDTH, 1e-3, vb.pp("base.norm"))?;
    Ok(move || score(&noise((3, 2), "rows").apply(&adapter)?.apply(&linear)?.apply(&norm)?))
}

#[test]
fn a_frozen_base_gets_no_gradient() {
    alone(|| {
        let mut tensors = invent_weights(adapted).unwrap();
        let rise_with = |freeze: &[&str]| {
            let mut config = ZeroConfig::new(Stage::Replicated);
            config.freeze = freeze.iter().map(|&pattern| pattern.to_owned()).collect();
            let ranks = on_ranks(1, config, &tensors, adapted, |zero, loss| {
                zero.backward_step(&loss()?, 1)?;
                let loss = loss()?;
                PEAK.store(LIVE.load(Relaxed), Relaxed);
                let before = LIVE.load(Relaxed);
                zero.backward(&loss, 1).map(|()| PEAK.load(Relaxed) - before)
            });
            ranks.unwrap()[0]
        };
        assert!(rise_with(&[]) >= BASE_BYTES);
        assert!(rise_with(&["base"]) < BASE_BYTES / 4);

        // Outside an engine, a frozen weight is one that is no variable.
        let adapter = Var::from_tensor(&tensors["adapter.weight"]).unwrap();
        tensors.insert("adapter.weight".to_owned(), adapter.as_tensor().clone());
        let loss = adapted(plain(&tensors)).unwrap()().unwrap();
        let rise = |_| {
            let before = LIVE.load(Relaxed);
            PEAK.store(before, Relaxed);
            assert!(loss.backward().unwrap().get(&adapter).is_some());
            PEAK.load(Relaxed) - before
        };
        // candle's GEMM takes a buffer for each thread the first time that the thread gets work. A gradient would be in
        // every run.
        assert!((0..8).map(rise).min().unwrap() < BASE_BYTES / 4);
    });
}

#[test]
fn the_embedded_application_learns_cancels_and_gives_its_memory_back() {
    alone(|| {
        // The first time also starts the process's thread pools, which stay.
        embedded_app::main().unwrap();
        let before = LIVE.load(Relaxed);
        PEAK.store(before, Relaxed);
        let outcome = embedded_app::train_and_classify().unwrap();
        let (kept, used) = (LIVE.load(Relaxed).saturating_sub(before), PEAK.load(Relaxed) - before);
        println!("{used} bytes at the peak, {kept} kept");
        assert!(outcome.steps < embedded_app::MAX_STEPS && outcome.accuracy > 0.9, "{outcome:?}");
        assert!(kept < 16 << 10 && used > 50 * kept.max(4 << 10));
    });
}
