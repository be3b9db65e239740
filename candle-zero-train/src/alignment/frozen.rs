//! Models that run beside the trained one, and never change.

use std::collections::HashMap;

use candle_core::{Result, bail};
use candle_zero::{Engine, Group, Lora, Weights, ZeroConfig};
use candle_zero_models::{Batch, Model, ModelSpec, Outline, Prediction, Sample};

/// One that has been checked, and has yet to be loaded.
#[derive(Clone)]
pub(super) struct FrozenSource {
    pub spec: ModelSpec,
    pub weights: Weights,
    pub lora: Option<Lora>,
    /// Whether it is the trained model as that starts, which must then be computed in the same way.
    pub is_reference: bool,
}

impl FrozenSource {
    /// It is sharded and offloaded as the trained model's weights are.
    fn config(&self, trained: &ZeroConfig) -> ZeroConfig {
        let mut own = ZeroConfig::inference();
        (own.stage, own.shard_group_size, own.dtype, own.prefetch) =
            (trained.stage, trained.shard_group_size, trained.dtype, trained.prefetch);
        (own.offload_weights, own.disk_folder) = (trained.offload_weights, trained.disk_folder.clone());
        (own.offload_share, own.offload_first_layers) = (trained.offload_share, trained.offload_first_layers);
        (own.memory_limit, own.seed, own.lora) = (trained.memory_limit, trained.seed, self.lora.clone());
        if self.is_reference {
            (own.fp8, own.expert_parallel) = (trained.fp8, trained.expert_parallel);
            (own.tile_tokens, own.tile_rows) = (trained.tile_tokens, trained.tile_rows);
        }
        own
    }

    pub fn outline(&self, trained: &ZeroConfig) -> Result<Outline> {
        self.spec.outline(&self.config(trained), &self.weights)
    }

    pub fn load(&self, trained: &ZeroConfig, group: &Group) -> Result<FrozenModel> {
        let mut engine = Engine::new(self.config(trained), group.clone())?;
        Ok(FrozenModel { model: engine.load(&self.weights, |vb| self.spec.build(vb))?, engine })
    }
}

pub(super) struct FrozenModel {
    pub model: Model,
    pub engine: Engine,
}

/// Outside training.
pub(super) fn predict(engine: &Engine, model: &Model, batch: &Batch) -> Result<Prediction> {
    engine.no_grad(|| Ok(model.predict(batch)?.swap_remove(0)))
}

pub(super) fn log_probabilities(engine: &Engine, model: &Model, batch: &Batch) -> Result<Vec<Vec<f32>>> {
    engine.no_grad(|| predict(engine, model, batch)?.sample_log_probabilities())
}

/// Has the ranks share out the `samples`, `each` at a time, and gives every rank all that `work` makes of them: so many
/// numbers for a sample as `count` says.
pub(super) fn on_all_ranks(
    engine: &Engine,
    samples: &[Sample],
    each: usize,
    count: impl Fn(&Sample) -> usize,
    work: impl Fn(Vec<Sample>) -> Result<Vec<Vec<f32>>>,
) -> Result<Vec<Vec<f32>>> {
    let mut all = Vec::from_iter(samples.iter().map(|sample| vec![0f32; count(sample)]));
    for own in engine.micro_batches(&Vec::from_iter(samples), each) {
        let results = work(own.rows().iter().copied().cloned().collect())?;
        all[own.first()..].iter_mut().zip(results).filter(|_| !own.is_filler()).for_each(|(place, own)| *place = own);
    }
    let sums = engine.group().sum(&Vec::from_iter(all.iter().flatten().copied().map(f64::from)))?;
    all.iter_mut().flatten().zip(sums).for_each(|(value, sum)| *value = sum as f32);
    Ok(all)
}

/// Where a reference's log-probabilities come from.
pub(super) enum Reference {
    /// The trained model without its adapters.
    Base,
    Model(FrozenModel),
    /// By [`digest`].
    Cached(HashMap<blake3::Hash, Vec<f32>>),
}

/// Of all that a sample's log-probabilities depend on. See [`ModelSpec::longest`] for the second.
pub(super) fn digest(sample: &Sample, longest: usize) -> blake3::Hash {
    let labels = sample.labels.iter().map(|label| label.unwrap_or(u32::MAX));
    let words = Vec::from_iter(sample.input_ids.iter().copied().chain(labels).chain([longest as u32]));
    blake3::hash(bytemuck::cast_slice(&words))
}

impl Reference {
    pub fn log_probabilities(
        &self,
        engine: &Engine,
        trained: &Model,
        batch: &Batch,
        longest: usize,
    ) -> Result<Vec<Vec<f32>>> {
        let cached = |all: &HashMap<_, Vec<f32>>, sample| match all.get(&digest(sample, longest)) {
            Some(own) => Ok(own.clone()),
            None => bail!("the reference's log-probabilities of a sample were not computed before the run"),
        };
        match self {
            Self::Base => engine.without_adapters(|| log_probabilities(engine, trained, batch)),
            Self::Model(FrozenModel { engine, model }) => log_probabilities(engine, model, batch),
            Self::Cached(all) => batch.samples().iter().map(|sample| cached(all, sample)).collect(),
        }
    }
}
