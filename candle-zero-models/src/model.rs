//! The model that users hold.

use candle_core::{Result, Tensor, bail};
use candle_zero::Engine;

use crate::network::Network;
use crate::{Batch, Loss, ModelSpec};

/// How a model does on a batch. Ranks that share the batch each get their part of the sums, and all of its targets.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Score {
    /// The cross-entropy summed over the targets.
    pub loss_sum: f64,
    /// As in [`Loss`].
    pub targets: usize,
    /// The samples whose class is the likeliest, if the task has classes.
    pub correct: usize,
}

/// A language model whose weights an engine holds.
pub struct Model {
    pub(crate) network: Box<dyn Network>,
    pub(crate) spec: ModelSpec,
}

impl Model {
    /// The configuration that it was built from.
    pub fn spec(&self) -> &ModelSpec {
        &self.spec
    }

    /// Runs the batch forward, in one piece.
    pub fn loss(&self, batch: &Batch) -> Result<Loss> {
        let targets = self.check(batch)?;
        Ok(Loss { sum: self.network.loss_sum(batch)?, targets })
    }

    /// The batch's loss in parts, each of which must go through [`Engine::backward`] before the next is taken. There is
    /// one, except that a recurrent model runs a long batch in segments, whose activations never exist together.
    /// Every rank must call it, and all get equally many parts.
    pub fn losses<'a>(
        &'a self,
        engine: &Engine,
        batch: &'a Batch,
    ) -> Result<impl ExactSizeIterator<Item = Result<Loss>> + use<'a>> {
        self.check(batch)?;
        let mut segments = self.network.segments(batch, engine.group())?;
        let count = segments.as_ref().map_or(1, |segments| segments.count());
        if let Some(segments) = &mut segments {
            engine.no_grad(|| (0..count - 1).try_for_each(|index| segments.advance(index)))?;
        }
        Ok((0..count).rev().map(move |index| segments.as_mut().map_or_else(|| self.loss(batch), |all| all.loss(index))))
    }

    /// Runs the batch with nothing kept for a backward. Every rank must call it.
    pub fn score(&self, engine: &Engine, batch: &Batch) -> Result<Score> {
        let targets = self.check(batch)?;
        let number = |sum: Tensor| sum.to_scalar::<f32>().map(f64::from);
        engine.no_grad(|| match self.network.segments(batch, engine.group())? {
            Some(mut segments) => {
                let loss_sum =
                    (0..segments.count()).map(|index| number(segments.loss(index)?.sum)).sum::<Result<_>>()?;
                Ok(Score { loss_sum, targets, correct: 0 })
            }
            None => {
                let (sum, correct) = self.network.loss_and_correct(batch)?;
                Ok(Score { loss_sum: number(sum)?, targets, correct })
            }
        })
    }

    /// Returns the batch's targets.
    fn check(&self, batch: &Batch) -> Result<usize> {
        if batch.samples.is_empty() {
            bail!("a batch needs a sample: `Engine::micro_batches` gives every rank one");
        }
        batch.samples.iter().try_for_each(|sample| self.spec.check_sample(sample))?;
        Ok(batch.samples.iter().map(|sample| self.spec.task().targets(sample)).sum())
    }
}
