//! What passes through a model: its samples, and their loss.

use candle_core::Tensor;
use candle_zero_layers::ExpertLoad;

use crate::Sample;

/// The samples of one forward pass.
#[derive(Clone, Debug)]
pub struct Batch {
    pub(crate) samples: Vec<Sample>,
    /// One for each sample; `None` turns dropout off.
    pub(crate) dropout_keys: Option<Vec<u64>>,
    pub(crate) word_weight: Option<f64>,
    pub(crate) longest: usize,
    pub(crate) load: Option<ExpertLoad>,
}

impl Batch {
    /// A batch with dropout on. A sample's masks depend on its key alone, so derive that from the seed, the step and
    /// the sample's place in the global batch: the result is then the same on any layout.
    pub fn training(samples: impl IntoIterator<Item = (Sample, u64)>) -> Self {
        let (samples, keys): (Vec<_>, _) = samples.into_iter().unzip();
        Self { dropout_keys: Some(keys), ..Self::evaluation(samples) }
    }

    /// A batch with dropout off.
    pub fn evaluation(samples: impl IntoIterator<Item = Sample>) -> Self {
        Self { samples: samples.into_iter().collect(), dropout_keys: None, word_weight: None, longest: 0, load: None }
    }

    /// Its samples.
    pub fn samples(&self) -> &[Sample] {
        &self.samples
    }

    pub(crate) fn inputs(&self) -> Vec<&[u32]> {
        self.samples.iter().map(|sample| &sample.input_ids[..]).collect()
    }

    /// For a batch that is one of several in a step: [`Task::word_weight`](crate::Task::word_weight) of all their
    /// samples. By default it is that of the batch's own.
    pub fn with_word_weight(self, weight: f64) -> Self {
        Self { word_weight: Some(weight), ..self }
    }

    /// Likewise, [`ModelSpec::longest`](crate::ModelSpec::longest) of all their samples.
    pub fn with_longest(self, longest: usize) -> Self {
        Self { longest, ..self }
    }

    /// Its tokens' choices of experts count in `load`, which can also give them the balancing loss's gradient.
    pub fn counted_in(self, load: Option<ExpertLoad>) -> Self {
        Self { load, ..self }
    }
}

/// The arguments of [`Engine::backward`](candle_zero::Engine::backward).
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Loss {
    /// The loss summed over the targets: an f32 scalar.
    pub sum: Tensor,
    /// Their number. For the cross-entropy, the sum of [`Task::targets`](crate::Task::targets) over the samples.
    pub targets: usize,
}

impl Loss {
    /// With these fields.
    pub fn new(sum: Tensor, targets: usize) -> Self {
        Self { sum, targets }
    }
}
