//! A model that only runs forward, sharded and offloaded as a trained one is.

use std::sync::Arc;

use candle_core::{Result, bail};
use candle_zero::{Engine, Group, ZeroConfig};
use candle_zero_models::{Model, ModelSource};

use super::{Answerer, Evaluator, Predictor};
use crate::{Dataset, Tokenizer, TrainConfig};

/// One that has been checked, and has yet to be loaded.
pub struct Inference {
    /// What it has for training is not read.
    pub config: TrainConfig,
    /// Its files.
    pub source: ModelSource,
}

impl Inference {
    /// Settings to start from.
    pub fn config(model: &str) -> TrainConfig {
        TrainConfig { zero: ZeroConfig::inference(), data: Vec::new(), ..TrainConfig::new(model, "", "") }
    }

    /// Reads no weights.
    pub fn open(mut config: TrainConfig) -> Result<Self> {
        config.adapt()?;
        let source = ModelSource::open(&config.model, &config.additions, &config.model_options, true)?;
        config.zero.lora = source.lora.clone();
        let outline = source.spec.outline(&config.zero, &source.weights)?;
        if let Some(name) = outline.blueprint.new_tensors().first() {
            bail!("{} has no {name} for this task, so its answers would be random: train it first", config.model);
        }
        Ok(Self { config, source })
    }

    /// That of the model's `answerer`, for prompts that are typed. If there is none, the attempt to open it says why.
    pub fn tokenizer(&self, answerer: &Answerer) -> Result<Arc<Tokenizer>> {
        let open = || Tokenizer::open_with(&self.source.folder, &self.config.data_options).map(Arc::new);
        let own = answerer.tokenizer.clone().map_or_else(open, Ok)?;
        own.idle_variables(&self.config.data_options).iter().for_each(|notice| tracing::warn!("{notice}"));
        Ok(own)
    }

    /// Fails unless the model writes text.
    pub fn answerer(&self) -> Result<Answerer> {
        self.source.spec.check_writes_text().and_then(|()| Answerer::new(&self.config, &self.source.folder))
    }

    /// For the settings' data, read as in training.
    pub fn evaluator(&self) -> Result<Evaluator> {
        let Self { config, source: ModelSource { folder, spec, .. } } = self.unless_scorer()?;
        Evaluator::new(Dataset::load_held_out(&config.data, folder, &config.data_options)?, config, folder, spec)
    }

    /// For the settings' data, which needs no labels.
    pub fn predictor(&self) -> Result<Predictor> {
        Predictor::new(self.unless_scorer()?)
    }

    fn unless_scorer(&self) -> Result<&Self> {
        if self.source.spec.is_scorer() {
            bail!("this is a reward model, which only `train --objective reward --eval-data FILE` evaluates");
        }
        Ok(self)
    }

    /// On one rank. Every rank must call it.
    pub fn load(&self, group: Group) -> Result<(Engine, Model)> {
        let mut engine = Engine::new(self.config.zero.clone(), group)?;
        let model = engine.load(&self.source.weights, |vb| self.source.spec.build(vb))?;
        Ok((engine, model))
    }
}
