//! An embedding model from a Hub folder, on rows of texts that belong together.

use candle_core::{Result, bail};
use candle_zero::{Engine, Step};
use candle_zero_models::Model;

use super::{HubModel, Learner, Scores, TRIES};
use crate::order::Row;
use crate::{Dataset, TrainConfig, contrastive};

/// Fails if a setting cannot go with the loss.
pub(super) fn check(config: &TrainConfig, data: &Dataset) -> Result<()> {
    if config.packing || config.alignment.own_loss.is_some() {
        bail!("an embedding model has rows and a loss of its own: leave out --packing, and any other loss");
    }
    if config.global_batch().min(data.len() / data.samples_a_row()) == 1 && data.samples_a_row() == 2 {
        bail!("a pair learns only from the others of its step: give more rows, a larger batch, or a `negative`");
    }
    Ok(())
}

pub(super) struct Embedder<'a> {
    pub subject: &'a HubModel,
    pub model: Model,
}

impl Learner for Embedder<'_> {
    fn step(&mut self, engine: &mut Engine, config: &TrainConfig, rows: &[Row], key: u64) -> Result<Step> {
        let rows = Vec::from_iter(rows.iter().map(|row| self.subject.samples_of(row, key).collect()));
        contrastive::step(engine, &self.model, &rows, config.batch_size, config.regularization)
    }

    fn evaluate(&mut self, engine: &Engine, config: &TrainConfig) -> Result<Option<Scores>> {
        self.subject.evaluate(engine, &self.model, config)
    }

    fn is_sound(&mut self, engine: &Engine, _: &TrainConfig) -> Result<bool> {
        let data = &self.subject.data;
        let samples =
            Vec::from_iter((0..data.len()).step_by(data.len().div_ceil(TRIES)).map(|index| data.sample(index)));
        let all = contrastive::embed_all(engine, &self.model, &samples, 1)?.to_vec2::<f32>()?;
        Ok(all.iter().any(|own| own.iter().all(|value| value.is_finite())))
    }
}
