//! Fine-tunes a LLaMA with the `Trainer`, on two CPU ranks at stage 3.
//!
//! `cargo run --release --example finetune_llama -- [MODEL] [DATA] [OUTPUT_DIR]`

use candle_core::Result;
use candle_zero::Group;
use candle_zero_train::{TrainConfig, Trainer};

fn main() -> Result<()> {
    let mut arguments = std::env::args().skip(1);
    let [model, data, output] = ["HuggingFaceTB/SmolLM2-135M-Instruct", "data/pirate.jsonl", "pirate-llama"]
        .map(|default| arguments.next().unwrap_or(default.to_owned()));

    let mut config = TrainConfig::new(model, data, &output);
    config.ranks = 2;
    config.batch_size = 4;
    config.epochs = 1.0;
    config.zero.optimizer.learning_rate = 2e-4;

    let trainer = Trainer::new(config)?;
    Group::threads(trainer.config().ranks, |group| {
        trainer.run(group, |metrics| println!("step {}: loss {:.4?}", metrics.step, metrics.loss))
    })?;
    println!("saved the model to {output}");
    Ok(())
}
