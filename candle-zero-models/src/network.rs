//! What every model family provides, and the model that users hold.

use candle_core::{Result, Tensor, bail};
use candle_nn::VarBuilder;

use crate::{Activations, Load, ModelSpec, Sample};

/// A family's checked configuration.
pub(crate) trait Architecture: Send + Sync {
    fn build(&self, vb: VarBuilder<'static>) -> Result<Box<dyn Network>>;

    /// `None` if candle's autograd decides what is kept.
    fn activations(&self, _load: &Load) -> Option<Activations> {
        None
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

    fn decoder(&self) -> Result<Box<dyn Decoder + '_>>;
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
}

impl Batch {
    /// A batch with dropout on. A sample's masks depend on its key alone, so derive that from the seed, the step and
    /// the sample's place in the global batch: the result is then the same on any layout.
    pub fn training(samples: impl IntoIterator<Item = (Sample, u64)>) -> Self {
        let (samples, keys) = samples.into_iter().unzip();
        Self { samples, dropout_keys: Some(keys) }
    }

    /// A batch with dropout off.
    pub fn evaluation(samples: impl IntoIterator<Item = Sample>) -> Self {
        Self { samples: samples.into_iter().collect(), dropout_keys: None }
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

/// A language model whose weights an engine holds.
pub struct Model {
    pub(crate) network: Box<dyn Network>,
    pub(crate) spec: ModelSpec,
}

impl Model {
    /// Runs the batch forward.
    pub fn loss(&self, batch: &Batch) -> Result<Loss> {
        if batch.samples.is_empty() {
            bail!("a batch needs a sample: `Engine::micro_batches` gives every rank one");
        }
        batch.samples.iter().try_for_each(|sample| self.spec.check_sample(sample))?;
        let targets = batch.samples.iter().map(|sample| self.spec.task().targets(sample)).sum();
        Ok(Loss { sum: self.network.loss_sum(batch)?, targets })
    }
}
