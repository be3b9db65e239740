//! Generation with a KV cache, against transformers' greedy answers.

use std::sync::atomic::Ordering::Relaxed;

use candle_core::{Device, Result};
use candle_zero::{Engine, Group, Weights, ZeroConfig};
use candle_zero_models::{Batch, Draw, Implementation, Model, ModelFolder, ModelOptions, Request, Sample, Sampling};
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

fn load(name: &str, config: ZeroConfig, group: Group) -> Result<(Engine, Model)> {
    let (folder, mut engine) = (ModelFolder::open(case(name).to_str().unwrap(), true)?, Engine::new(config, group)?);
    let spec = folder.spec(&ModelOptions::default())?;
    let model = engine.load(&Weights::open(&folder.weight_files()?)?, |vb| spec.build(vb))?;
    Ok((engine, model))
}

/// Prompts that repeat and that have one token, and answers that end at different times and outgrow the windows.
fn answers(name: &str, group: Group, max_sequences: usize) -> Result<Vec<Vec<u32>>> {
    let prompts: [&[u32]; 7] = [&[5, 17, 59, 4], &[5, 17, 59, 4], &[9], &[3; 21], &[3; 21], &[8, 6], &[5, 17, 59, 4]];
    let requests = Vec::from_iter((0..).zip(prompts).map(|(key, prompt)| Request { prompt, key }));
    let own = match (group.size(), group.rank()) {
        (1, _) => &requests[..],
        (_, rank) => [&requests[..1], &requests[1..], &[]][rank],
    };
    let ((engine, model), mut sampling) =
        (load(name, ZeroConfig::inference(), group)?, Sampling::greedy(30, &[7, 11, 13]));
    // The cases' logits differ widely in their spread.
    let [cold, hot] = [0.3, 3.0].map(|temperature| {
        (sampling.draw, sampling.max_sequences) = (Draw { temperature, top_p: 0.95, top_k: 40 }, max_sequences);
        model.sample(&engine, own, &sampling)
    });
    Ok(cold?.into_iter().zip(hot?).map(|(cold, hot)| [cold, hot].concat()).collect())
}

fn decoders() -> impl Iterator<Item = &'static str> {
    ["llama_tied", "mistral", "qwen3", "gpt2", "rwkv"]
        .into_iter()
        .chain(crate::reference::LLAMA_LINE)
        .chain(crate::decoders::families())
}

#[test]
fn an_answer_depends_on_its_prompt_and_key_alone() -> Result<()> {
    for name in decoders().chain(["t5"]) {
        let expected = answers(name, Group::single(&Device::Cpu), 1)?;
        assert_ne!(expected[0], expected[1], "{name}");
        assert_eq!(answers(name, Group::single(&Device::Cpu), 99)?, expected, "{name}");
        assert_eq!(in_time(move || Group::threads(3, |group| answers(name, group, 4)))?.concat(), expected, "{name}");
    }
    Ok(())
}

#[cfg(feature = "cuda")]
#[test]
fn a_gpu_writes_the_cpus_answers_in_batches() -> Result<()> {
    let gpu = candle_zero_kernels::cuda::open(0)?;
    for name in decoders() {
        assert_eq!(answers(name, Group::single(&gpu), 99)?, answers(name, Group::single(&Device::Cpu), 1)?, "{name}");
    }
    Ok(())
}

/// The likeliest tokens of a whole forward show that nothing was lost when the cache moved.
#[test]
fn an_answer_outgrows_the_caches_first_room() -> Result<()> {
    let mut config = read_json(case("llama").join("config.json"));
    config["max_position_embeddings"] = 2000.into();
    let folder = case_with_config("llama", &config);
    let (engine, model) = load(folder.path().to_str().unwrap(), ZeroConfig::inference(), Group::single(&Device::Cpu))?;
    let requests = [&[5, 17][..], &[9]].map(|prompt| Request { prompt, key: 0 });
    for (request, answer) in requests.iter().zip(model.sample(&engine, &requests, &Sampling::greedy(1040, &[]))?) {
        let labels = request.prompt.iter().map(|_| None).chain(answer.iter().copied().map(Some)).collect();
        let batch = Batch::evaluation([Sample::new([request.prompt, &answer].concat(), labels)]);
        assert_eq!(engine.no_grad(|| model.predict(&batch)?[0].count_correct())?, 1040);
    }
    Ok(())
}

/// Pearson's test of both tokens of an answer, against the probabilities that training gives them.
#[test]
fn sampled_answers_follow_the_models_distribution() -> Result<()> {
    const ANSWERS: usize = 6000;
    let ((engine, model), prompt) = (load("llama", ZeroConfig::inference(), Group::single(&Device::Cpu))?, [5, 17, 59]);
    let (mut sampling, mut counts) = (Sampling::greedy(2, &[]), std::collections::BTreeMap::<_, f64>::new());
    sampling.draw.temperature = 0.1;
    let requests = Vec::from_iter((0..ANSWERS as u64).map(|key| Request { prompt: &prompt, key }));
    model
        .sample(&engine, &requests, &sampling)?
        .into_iter()
        .for_each(|answer| *counts.entry(answer).or_default() += 1.0);
    let sample = |answer: &Vec<u32>| {
        Sample::new([&prompt[..], answer].concat(), vec![None, None, None, Some(answer[0]), Some(answer[1])])
    };
    let batch = Batch::evaluation(counts.keys().map(sample)).at_temperature(0.1);
    let logs = engine.no_grad(|| model.predict(&batch)?[0].sample_log_probabilities())?;
    let expected = logs.iter().map(|own| ANSWERS as f64 * f64::from(own[0] + own[1]).exp());
    let mut classes = Vec::from_iter(counts.into_values().zip(expected).filter(|(_, expected)| *expected > 8.0));
    let rest = classes.iter().fold((ANSWERS as f64, ANSWERS as f64), |rest, own| (rest.0 - own.0, rest.1 - own.1));
    let freedom = classes.len() as f64;
    classes.push(rest);
    let statistic: f64 = classes.iter().map(|(count, expected)| (count - expected).powi(2) / expected).sum();
    assert!(freedom > 15.0 && statistic < freedom + 4.0 * (2.0 * freedom).sqrt(), "{statistic} for {freedom}");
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
