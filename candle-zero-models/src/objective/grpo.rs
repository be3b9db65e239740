//! Group relative policy optimization, with one update for each sampled batch.

use candle_core::{Device, Result, Tensor};

use super::only;
use crate::{Batch, Loss, Measures, Objective, Prediction};

/// What GRPO's loss is the mean over.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum GrpoMean {
    /// All tokens of the step's completions, as in DAPO.
    Tokens,
    /// So many tokens for each completion, however long it is, as in Dr. GRPO.
    FixedLength(usize),
    /// Each completion's tokens, and then the completions, as in the first paper.
    Completions,
}

/// Each sample is a completion, whose [value](crate::Guidance::values) is its advantage.
#[derive(Clone, Copy, Debug)]
pub struct Grpo {
    /// The weight of the divergence from the reference, which is not read at 0.
    pub beta: f64,
    /// What the sum is divided by.
    pub mean: GrpoMean,
}

impl Objective for Grpo {
    fn loss(&self, predictions: &[Prediction], batch: &Batch) -> Result<Loss> {
        let (words, samples, mut measures) = (only(predictions)?, batch.samples().len(), Measures::default());
        let sum = words.loss_of_log_probabilities(|completions| {
            let mut sums = Vec::new();
            for (index, (own, &advantage)) in completions.iter().zip(batch.guidance().values_of(samples)?).enumerate() {
                let mut terms = Tensor::full(-advantage, own.shape(), &Device::Cpu)?;
                if self.beta != 0.0 {
                    let gap = (batch.guidance().reference(index)? - own)?;
                    let divergence = ((gap.exp()? - gap)? - 1.0)?;
                    measures.add("kl", divergence.to_vec1()?);
                    terms = (terms + divergence * self.beta)?;
                }
                // The ratio to the sampling policy is 1, so nothing is clipped, but it has a gradient.
                let terms = ((own - own.detach())?.exp()? * terms)?;
                sums.push(if self.mean == GrpoMean::Completions { terms.mean_all() } else { terms.sum_all() }?);
            }
            Tensor::stack(&sums, 0)?.sum_all()
        })?;
        let targets = match self.mean {
            GrpoMean::Tokens => words.targets(),
            GrpoMean::FixedLength(length) => samples * length,
            GrpoMean::Completions => samples,
        };
        Ok(Loss::new(sum, targets).with_measures(measures))
    }
}
