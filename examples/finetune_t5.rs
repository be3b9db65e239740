//! Fine-tunes a T5 in a loop of its own, on two CPU ranks at stage 3, and asks it a question before and after.
//!
//! `cargo run --release --example finetune_t5 -- [MODEL] [DATA]`

use std::path::Path;

use candle_core::Result;
use candle_zero::{Engine, Group, Weights, ZeroConfig};
use candle_zero_models::{ModelFolder, ModelOptions};
use candle_zero_train::{DataOptions, Dataset, Tokenizer, train_step};

const EPOCHS: usize = 4;
const GLOBAL_BATCH: usize = 8;

fn main() -> Result<()> {
    let mut arguments = std::env::args().skip(1);
    let [model, data] =
        ["google/flan-t5-small", "data/pirate.jsonl"].map(|default| arguments.next().unwrap_or(default.to_owned()));

    let folder = ModelFolder::open(&model, true)?;
    let (spec, weights) = (folder.spec(&ModelOptions::default())?, Weights::open(&folder.weight_files()?)?);
    let dataset = Dataset::load(Path::new(&data), &folder, &DataOptions::default())?;
    let tokenizer = Tokenizer::open(&folder)?;
    let question = tokenizer.prompt(None, "What is the capital of France?", true)?;

    let mut config = ZeroConfig::stage3();
    config.optimizer.learning_rate = 1e-3;

    Group::threads(2, |group| {
        let say = |line: String| (group.rank() == 0).then(|| println!("{line}"));
        let mut engine = Engine::new(config.clone(), group.clone())?;
        let model = engine.load(&weights, |vb| spec.build(vb))?;
        let answer =
            |engine: &Engine| tokenizer.decode(&model.generate(engine, &question, 32, tokenizer.stop_tokens())?);

        say(format!("before: {}", answer(&engine)?));
        // A row is a sample and the key of its dropout masks, which is new each time that the sample comes up.
        let rows: Vec<(usize, u64)> = (0..dataset.len()).cycle().take(EPOCHS * dataset.len()).zip(0..).collect();
        for batch in rows.chunks(GLOBAL_BATCH) {
            let step = train_step(&mut engine, &model, batch, 4, |&(sample, key)| [(dataset.sample(sample), key)])?;
            say(format!("step {}: loss {:.4?}", step.number, step.loss));
        }
        say(format!("after: {}", answer(&engine)?));
        Ok(())
    })?;
    Ok(())
}
