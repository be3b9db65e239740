//! Trains on preferences with a loss of its own: DPO-Positive, which also keeps the chosen answers likely.
//!
//! `cargo run --release --example own_objective -- [MODEL] [DATA] [OUTPUT_DIR]`

use std::sync::Arc;

use candle_core::{Result, Tensor};
use candle_zero::Group;
use candle_zero_models::{Batch, Loss, Measures, Objective, Prediction};
use candle_zero_train::{ObjectiveKind, OwnLoss, TrainConfig, Trainer};

struct DpoPositive {
    beta: f64,
    penalty: f64,
}

impl Objective for DpoPositive {
    fn loss(&self, predictions: &[Prediction], batch: &Batch) -> Result<Loss> {
        let mut measures = Measures::default();
        // The closure gets each answer's log-probabilities, a chosen one's and its rejected one's in turn.
        let sum = predictions[0].loss_of_log_probabilities(|answers| {
            let gain = |at: usize| (&answers[at] - batch.guidance().reference(at)?)?.sum_all();
            let side =
                |first| Tensor::stack(&(first..answers.len()).step_by(2).map(gain).collect::<Result<Vec<_>>>()?, 0);
            let (chosen, rejected) = (side(0)?, side(1)?);
            let shortfall = chosen.neg()?.relu()?;
            measures.add("shortfall", shortfall.to_vec1()?);
            let margins = (((chosen - rejected)? - shortfall * self.penalty)? * self.beta)?;
            (margins.neg()?.exp()? + 1.0)?.log()?.sum_all()
        })?;
        // A sum and a count, never a mean: the step divides, over all ranks and micro-batches.
        Ok(Loss::new(sum, batch.samples().len() / 2).with_measures(measures))
    }
}

fn main() -> Result<()> {
    let mut arguments = std::env::args().skip(1);
    let [model, data, output] = ["HuggingFaceTB/SmolLM2-135M-Instruct", "data/pirate-pairs.jsonl", "pirate-dpop"]
        .map(|default| arguments.next().unwrap_or(default.to_owned()));

    let mut config = TrainConfig::new(model, data, &output);
    (config.batch_size, config.epochs) = (4, 1.0);
    // The rows and the reference are DPO's.
    config.alignment.objective = ObjectiveKind::Dpo;
    config.alignment.own_loss = Some(OwnLoss(Arc::new(DpoPositive { beta: 0.1, penalty: 5.0 })));
    config.zero.optimizer.learning_rate = 1e-5;

    let trainer = Trainer::new(config)?;
    Group::threads(1, |group| {
        trainer.run(group, |step| println!("step {}: loss {:.4?}, {:.3?}", step.step, step.loss, step.scores))
    })?;
    println!("saved the model to {output}");
    Ok(())
}
