//! What every model family provides, and the batches and losses that pass through it.

use candle_core::{Result, Tensor, bail};
use candle_nn::VarBuilder;
use candle_zero::{Group, ZeroConfig};

use crate::{Activations, Load, Sample};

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
