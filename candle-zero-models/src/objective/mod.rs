//! What a model is trained for, apart from how it computes.

mod distillation;
mod grpo;
mod measures;
mod preference;

use candle_core::{Result, bail};
use candle_zero_layers::Prediction;

pub use self::distillation::Distillation;
pub use self::grpo::{Grpo, GrpoMean};
pub use self::measures::Measures;
pub use self::preference::{Dpo, DpoLoss, Kto, Orpo, RewardRanking};
use crate::{Batch, Loss, Task};

/// Makes a loss of a model's predictions: a sum, and the count that a step divides all such sums by.
pub trait Objective: Sync {
    /// `predictions` has one for the tokens if the [task](Task) labels those, and then one for the samples if it labels them.
    /// Every rank must ask the same of them, even if it has no label.
    fn loss(&self, predictions: &[Prediction], batch: &Batch) -> Result<Loss>;

    /// Whether the loss is a sum of one term for each token. A recurrent model can then run a long batch in segments.
    fn is_sum_over_tokens(&self) -> bool {
        false
    }
}

fn only(predictions: &[Prediction]) -> Result<&Prediction> {
    let [only] = predictions else { bail!("this objective needs a model with one head") };
    Ok(only)
}

/// The cross-entropy of the labels: supervised training.
#[derive(Clone, Copy, Debug, Default)]
pub struct CrossEntropy;

impl Objective for CrossEntropy {
    fn loss(&self, predictions: &[Prediction], batch: &Batch) -> Result<Loss> {
        let (sum, last) = match predictions {
            [only] => (None, only),
            [words, classes] => {
                let weight = batch.word_weight.unwrap_or_else(|| Task::PreTraining.word_weight(&batch.samples));
                (Some(words.cross_entropy(weight as f32, None)?), classes)
            }
            _ => bail!("a model gives one or two predictions, not {}", predictions.len()),
        };
        Ok(Loss::new(last.cross_entropy(1.0, sum.as_ref())?, last.targets()))
    }

    fn is_sum_over_tokens(&self) -> bool {
        true
    }
}

/// The square of how far a regression is from each sample's value.
#[derive(Clone, Copy, Debug, Default)]
pub struct SquaredError;

impl Objective for SquaredError {
    fn loss(&self, predictions: &[Prediction], batch: &Batch) -> Result<Loss> {
        let values: Option<Vec<f32>> = batch.samples.iter().map(|sample| sample.value).collect();
        let ([only], Some(values)) = (predictions, values) else { bail!("the squared error is for a regression") };
        Ok(Loss::new(only.squared_error(&values)?, only.targets()))
    }
}
