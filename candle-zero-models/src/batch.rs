//! What passes through a model: its samples, and their loss.

use std::sync::Arc;

use candle_core::{Device, Result, Tensor, bail};
use candle_zero_layers::{ExpertLoad, Prediction};

use crate::{Measures, Sample};

/// The samples of one forward pass.
#[derive(Clone, Debug)]
pub struct Batch {
    pub(crate) samples: Vec<Sample>,
    /// One for each sample; `None` turns dropout off.
    pub(crate) dropout_keys: Option<Vec<u64>>,
    pub(crate) word_weight: Option<f64>,
    pub(crate) longest: usize,
    pub(crate) load: Option<ExpertLoad>,
    /// The samples are taken so many at a time, and only those share their starts.
    pub(crate) sharers: usize,
    pub(crate) temperature: f32,
    pub(crate) regularization: Regularization,
    guidance: Guidance,
}

/// What supervised training can add to a model's own dropout. The default has neither.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Regularization {
    /// NEFTune: a sample's embeddings get uniform noise within ± this over the root of their number of elements.
    pub noise_alpha: f32,
    /// The share of each label's probability that is spread evenly over all outputs.
    pub label_smoothing: f32,
}

/// What an objective knows of a batch's samples besides their labels.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Guidance {
    /// For each sample, the log-probabilities that a frozen reference model gives its labels.
    pub references: Vec<Vec<f32>>,
    /// A number for each sample, such as its advantage.
    pub values: Vec<f64>,
    /// A number of the whole step: for KTO, how far the model has moved from its reference.
    pub baseline: f64,
    /// What a frozen teacher predicts.
    pub teacher: Option<Arc<Prediction>>,
}

impl Guidance {
    /// One of the [`references`](Self::references), as an f64 vector on the CPU.
    pub fn reference(&self, sample: usize) -> Result<Tensor> {
        let Some(own) = self.references.get(sample) else { bail!("the batch lacks a reference's log-probabilities") };
        Tensor::from_iter(own.iter().copied().map(f64::from), &Device::Cpu)
    }

    pub(crate) fn values_of(&self, samples: usize) -> Result<&[f64]> {
        if self.values.len() != samples {
            bail!("this objective needs a value for each of the batch's {samples} samples");
        }
        Ok(&self.values)
    }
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
        let (dropout_keys, word_weight, longest, load, regularization, guidance) = Default::default();
        let samples = samples.into_iter().collect();
        Self {
            samples,
            dropout_keys,
            word_weight,
            longest,
            load,
            sharers: 1,
            temperature: 1.0,
            regularization,
            guidance,
        }
    }

    /// The same, in which what a sample begins with in common with the one before it, such as a prompt, is computed once.
    /// Models that mix tokens by more than attention compute it for each.
    pub fn sharing_starts(samples: impl IntoIterator<Item = Sample>) -> Self {
        Self { sharers: usize::MAX, ..Self::evaluation(samples) }
    }

    /// Only the samples of each run of so many share their starts.
    pub fn in_runs_of(self, samples: usize) -> Self {
        Self { sharers: self.sharers.min(samples.max(1)), ..self }
    }

    /// With this for its objective to read.
    pub fn with_guidance(self, guidance: Guidance) -> Self {
        Self { guidance, ..self }
    }

    /// What [`with_guidance`](Self::with_guidance) has given it.
    pub fn guidance(&self) -> &Guidance {
        &self.guidance
    }

    /// The logits are divided by `temperature`.
    pub fn at_temperature(self, temperature: f32) -> Self {
        Self { temperature, ..self }
    }

    /// Noise needs a [training](Self::training) batch, and a model that [takes it](crate::Model::takes_noise).
    pub fn regularized(self, regularization: Regularization) -> Self {
        Self { regularization, ..self }
    }

    /// With this batch's temperature and smoothing.
    pub(crate) fn adjust(&self, prediction: Prediction) -> Result<Prediction> {
        prediction.with_label_smoothing(self.regularization.label_smoothing).at_temperature(self.temperature)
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
    /// What the objective reports besides.
    pub measures: Measures,
}

impl Loss {
    /// With no measures.
    pub fn new(sum: Tensor, targets: usize) -> Self {
        Self { sum, targets, measures: Measures::default() }
    }

    /// With these.
    pub fn with_measures(self, measures: Measures) -> Self {
        Self { measures, ..self }
    }
}
