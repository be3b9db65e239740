//! Generation with a KV cache, against transformers' greedy answers.

use std::sync::atomic::Ordering::Relaxed;

use candle_core::{Device, Result};
use candle_zero::{Engine, Group, Weights, ZeroConfig};
use candle_zero_models::{Batch, Implementation, ModelFolder, ModelOptions, Sample};
use candle_zero_train::{Dataset, evaluate, train_step};

use crate::heap::{LIVE, alone};
use crate::support::*;

/// Each rank gets its own prompt and length, so one has to keep running for the other.
pub fn check(
    name: &'static str,
    on_ranks: impl FnOnce(&(dyn Fn(Group) -> Result<()> + Sync)) -> Result<()> + Send + 'static,
) {
    let generate = move |group: Group| {
        let expected = &read_json("tests/fixtures/greedy.json")[name][group.rank()];
        let ids = |key: &str| serde_json::from_value::<Vec<u32>>(expected[key].clone()).unwrap();
        let folder = ModelFolder::open(case(name).to_str().unwrap(), true)?;
        let spec = folder.spec(&ModelOptions::default())?;
        let mut engine = Engine::new(ZeroConfig::inference(), group)?;
        let model = engine.load(&Weights::open(&folder.weight_files()?)?, |vb| spec.build(vb))?;
        let (prompt, answer) = (ids("prompt"), ids("answer"));
        assert_eq!(model.generate(&engine, &prompt, answer.len(), &[])?, answer, "{name}");
        let stop = answer[answer.len() / 2];
        let before_stop: Vec<u32> = answer.iter().copied().take_while(|&token| token != stop).collect();
        assert_eq!(model.generate(&engine, &prompt, 99, &[stop])?, before_stop, "{name}");
        Ok(())
    };
    in_time(move || on_ranks(&generate)).unwrap();
}

pub const CASES: [&str; 8] = ["llama", "llama_tied", "mistral", "qwen3", "t5", "t5_gated", "gpt2", "rwkv"];

#[test]
fn sharded_ranks_give_transformers_answers() {
    for name in CASES {
        check(name, |generate| Group::threads(2, generate).map(drop));
    }
}

/// The forward without a cache is held to PyTorch's elsewhere. The answer outgrows the cases' windows.
#[test]
fn the_cache_gives_the_likeliest_tokens_of_a_whole_forward() -> Result<()> {
    // A stock model answers with upstream's code, and predicts with fused layers.
    let stock =
        ["llama", "mistral", "qwen2", "qwen3", "phi3", "gemma3_text"].into_iter().filter(|_| cfg!(feature = "stock"));
    let tuned = crate::reference::LLAMA_LINE.into_iter().chain(crate::decoders::families()).map(|name| (name, None));
    for (name, how) in stock.map(|name| (name, Some(Implementation::Stock))).chain(tuned) {
        let (folder, mut options) = (ModelFolder::open(case(name).to_str().unwrap(), true)?, ModelOptions::default());
        options.implementation = how;
        let spec = folder.spec(&options)?;
        let mut engine = Engine::new(ZeroConfig::inference(), Group::single(&Device::Cpu))?;
        let model = engine.load(&Weights::open(&folder.weight_files()?)?, |vb| spec.build(vb))?;
        let prompt = [5, 17, 59, 4];
        let ids = [&prompt[..], &model.generate(&engine, &prompt, 30, &[])?].concat();
        let labels = ids.iter().enumerate().map(|(at, &id)| (at >= prompt.len()).then_some(id)).collect();
        let batch = Batch::evaluation([Sample::new(ids, labels)]);
        assert_eq!(engine.no_grad(|| model.predict(&batch)?[0].count_correct())?, 30, "{name}");
    }
    Ok(())
}

#[test]
fn nothing_is_kept_over_500_steps_with_evaluation_and_generation() {
    let train = |group: Group| {
        let folder = ModelFolder::open(case("t5").to_str().unwrap(), true)?;
        let (spec, data) = (
            folder.spec(&ModelOptions::default())?,
            Dataset::load(&case("t5").join("train.jsonl"), &folder, &Default::default())?,
        );
        let mut engine = Engine::new(ZeroConfig::stage3(), group.clone())?;
        let model = engine.load(&Weights::open(&folder.weight_files()?)?, |vb| spec.build(vb))?;
        let mut live = Vec::with_capacity(10);
        for step in 1..=500 {
            train_step(&mut engine, &model, &[0, 1], 1, |&row| [(data.sample(row), 0)])?;
            model.generate(&engine, &[5, 6, 7], 2, &[])?;
            if step % 50 == 0 {
                evaluate(&engine, &model, &data, 8)?;
                live.push(LIVE.load(Relaxed));
                group.sum(&[])?;
            }
        }
        Ok(live)
    };
    alone(|| {
        let live = in_time(move || Group::threads(2, train)).unwrap().remove(0);
        // 100 bytes kept by each step would show.
        assert!(live[9] < live[1] + 40_000, "{live:?}");
    });
}
