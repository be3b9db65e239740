//! What every model family provides, and the model that users hold.

use candle_core::{Result, Tensor, bail};
use candle_nn::VarBuilder;
use candle_zero::{Engine, Group, ZeroConfig};

use crate::{Activations, Load, ModelSpec, Sample};

/// A family's checked configuration.
pub(crate) trait Architecture: Send + Sync {
    fn build(&self, vb: VarBuilder<'static>) -> Result<Box<dyn Network>>;

    /// `None` if candle's autograd decides what is kept.
    fn activations(&self, _load: &Load) -> Option<Activations> {
        None
    }

    /// Fails if the family cannot run with these settings.
    fn check(&self, _config: &ZeroConfig) -> Result<()> {
        Ok(())
    }

    /// The rows of a learned table of positions.
    fn max_length(&self) -> Option<usize> {
        None
    }

    fn token_types(&self) -> usize {
        1
    }
}

/// A built model.
pub(crate) trait Network: Send + Sync {
    /// The cross-entropy, as an f32 scalar, summed over the batch's targets. It depends on every unit even if there
    /// are no targets, since all ranks must run the same units. No sample is empty.
    fn loss_sum(&self, batch: &Batch) -> Result<Tensor>;

    /// With the number of this rank's samples whose class is the likeliest, outside training.
    fn loss_and_correct(&self, batch: &Batch) -> Result<(Tensor, usize)> {
        Ok((self.loss_sum(batch)?, 0))
    }

    /// `None` unless the model is recurrent. All ranks call it, and get equally many.
    fn segments<'a>(&'a self, _batch: &'a Batch, _group: &Group) -> Result<Option<Box<dyn Segments + 'a>>> {
        Ok(None)
    }

    fn decoder(&self) -> Result<Box<dyn Decoder + '_>> {
        bail!("this model does not write text")
    }
}

/// A batch in at least one segment, each of which can run once the one before it has.
pub(crate) trait Segments {
    fn count(&self) -> usize;

    /// Runs a segment for the state that it leaves.
    fn advance(&mut self, index: usize) -> Result<()>;

    /// The same, with its loss. Its backward needs that of the segment after it to have run.
    fn loss(&mut self, index: usize) -> Result<Loss>;
}

/// The state of one answer that is being generated.
pub(crate) trait Decoder {
    /// The logits of the next token, of shape `[vocabulary]`. The first call gets the prompt, and each later one the
    /// token that was chosen.
    fn next_logits(&mut self, tokens: &[u32]) -> Result<Tensor>;
}

/// The samples of one forward pass.
#[derive(Clone, Debug)]
pub struct Batch {
    pub(crate) samples: Vec<Sample>,
    /// One for each sample; `None` turns dropout off.
    pub(crate) dropout_keys: Option<Vec<u64>>,
    pub(crate) word_weight: Option<f64>,
}

impl Batch {
    /// A batch with dropout on. A sample's masks depend on its key alone, so derive that from the seed, the step and
    /// the sample's place in the global batch: the result is then the same on any layout.
    pub fn training(samples: impl IntoIterator<Item = (Sample, u64)>) -> Self {
        let (samples, keys) = samples.into_iter().unzip();
        Self { samples, dropout_keys: Some(keys), word_weight: None }
    }

    /// A batch with dropout off.
    pub fn evaluation(samples: impl IntoIterator<Item = Sample>) -> Self {
        Self { samples: samples.into_iter().collect(), dropout_keys: None, word_weight: None }
    }

    /// For a batch that is one of several in a step: [`Task::word_weight`](crate::Task::word_weight) of all their
    /// samples. By default it is that of the batch's own.
    pub fn with_word_weight(self, weight: f64) -> Self {
        Self { word_weight: Some(weight), ..self }
    }
}

/// The arguments of [`Engine::backward`](candle_zero::Engine::backward).
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Loss {
    /// The cross-entropy summed over the targets: an f32 scalar.
    pub sum: Tensor,
    /// The sum of [`Task::targets`](crate::Task::targets) over the samples.
    pub targets: usize,
}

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
