//! The model that users hold.

use std::sync::Arc;

use candle_core::{Result, Tensor, bail};
use candle_nn::VarBuilder;
use candle_zero::{Blueprint, Engine, Weights, ZeroConfig};
use candle_zero_layers::{Activations, Prediction, Workload};

use crate::networks::Network;
use crate::{Batch, Loss, ModelSpec, Objective};

const HEADS: [&str; 3] = ["lm_head.weight", "language_model.lm_head.weight", "head.weight"];

/// How a model does on a batch. Ranks that share the batch each get their part of the sums, and all of its targets.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Score {
    /// The task's loss summed over the targets.
    pub loss_sum: f64,
    /// As in [`Loss`].
    pub targets: usize,
    /// The targets that were counted as correct.
    pub correct: usize,
}

/// A language model whose weights an engine holds.
pub struct Model {
    pub(crate) network: Box<dyn Network>,
    pub(crate) spec: ModelSpec,
}

/// A model whose tensors have shapes and no values: all that planning needs.
#[derive(Clone)]
pub struct Outline {
    /// Its tensors.
    pub blueprint: Blueprint,
    model: Arc<Model>,
}

impl Outline {
    /// What it was built from.
    pub fn spec(&self) -> &ModelSpec {
        &self.model.spec
    }

    /// See [`Model::takes_noise`].
    pub fn takes_noise(&self) -> bool {
        self.model.takes_noise()
    }

    /// The memory of one micro-batch's activations. `None` for a stock model that is not fused.
    pub fn activations(&self, workload: Workload) -> Option<Activations> {
        self.model.network.activations(workload)
    }
}

impl ModelSpec {
    /// Builds the model; to be called by [`Engine::load`].
    pub fn build(&self, vb: VarBuilder<'static>) -> Result<Model> {
        Ok(Model { network: self.architecture.build(vb)?, spec: self.clone() })
    }

    /// Checks the model against its weights without reading them.
    #[doc(hidden)]
    pub fn outline(&self, config: &ZeroConfig, weights: &Weights) -> Result<Outline> {
        self.architecture.check(config)?;
        if self.task() == crate::Task::Embedding && config.sequence_parallel > 1 {
            bail!("an embedding model cannot partition its activations: it needs all of a text's tokens on one rank");
        }
        let (blueprint, model) = Blueprint::of(config, weights, |vb| self.build(vb))?;
        if let Some(name) = blueprint.unread().iter().find(|name| HEADS.contains(&name.as_str())) {
            bail!(
                "config.json ties the head to the embedding, but the weights have {name} of their own: set \
                 tie_word_embeddings to false (and for a T5 whose output is scaled, scale_decoder_outputs to true)"
            );
        }
        Ok(Outline { blueprint, model: Arc::new(model) })
    }
}

impl Model {
    /// The configuration that it was built from.
    pub fn spec(&self) -> &ModelSpec {
        &self.spec
    }

    /// Whether its embeddings can get [NEFTune's noise](crate::Regularization). Those of RWKV, and of stock models that
    /// are not fused, cannot.
    pub fn takes_noise(&self) -> bool {
        self.network.takes_noise()
    }

    /// For an [embedding model](crate::Task::Embedding): `[samples, width]`, pooled and not yet normalized.
    pub fn embed(&self, batch: &Batch) -> Result<Tensor> {
        let Some(modules) = self.spec.sentence_modules() else { bail!("this is no embedding model") };
        self.check(batch).and_then(|()| self.network.embed(batch, modules.pools_by_mean))
    }

    /// Runs the batch forward in one piece, up to the head. An [`Objective`] takes the result.
    pub fn predict(&self, batch: &Batch) -> Result<Vec<Prediction>> {
        let all = self.check(batch).and_then(|()| self.network.predict(batch))?;
        all.into_iter().map(|own| batch.adjust(own)).collect()
    }

    /// Runs the batch forward in one piece, for its task's loss.
    pub fn loss(&self, batch: &Batch) -> Result<Loss> {
        self.spec.task().objective().loss(&self.predict(batch)?, batch)
    }

    /// The batch's loss in parts, each of which must go through [`Engine::backward`] before the next is taken. There is
    /// one, except that a recurrent model runs a long batch in segments, whose activations never exist together.
    /// Every rank must call it, and all get equally many parts.
    pub fn losses<'a>(
        &'a self,
        engine: &Engine,
        batch: &'a Batch,
    ) -> Result<impl ExactSizeIterator<Item = Result<Loss>> + use<'a>> {
        self.losses_of(self.spec.task().objective(), engine, batch)
    }

    /// [`losses`](Self::losses) under any objective.
    pub fn losses_of<'a>(
        &'a self,
        objective: &'a dyn Objective,
        engine: &Engine,
        batch: &'a Batch,
    ) -> Result<impl ExactSizeIterator<Item = Result<Loss>> + use<'a>> {
        self.check(batch)?;
        let segments = objective.is_sum_over_tokens().then(|| self.network.segments(batch, engine.group()));
        let mut segments = segments.transpose()?.flatten();
        let count = segments.as_ref().map_or(1, |segments| segments.count());
        if let Some(segments) = &mut segments {
            engine.no_grad(|| (0..count - 1).try_for_each(|index| segments.predict(index).map(drop)))?;
        }
        Ok((0..count).rev().map(move |index| match &mut segments {
            Some(segments) => objective.loss(&[batch.adjust(segments.predict(index)?)?], batch),
            None => objective.loss(&self.predict(batch)?, batch),
        }))
    }

    /// Runs the batch with nothing kept for a backward. Every rank must call it. `count_correct` may ask anything of the
    /// last prediction, or of each of a recurrent model's segments.
    pub fn score(
        &self,
        engine: &Engine,
        batch: &Batch,
        mut count_correct: impl FnMut(&Prediction) -> Result<usize>,
    ) -> Result<Score> {
        self.check(batch)?;
        let mut score = Score::default();
        let mut add = |predictions: &[Prediction]| {
            let Loss { sum, targets, .. } = self.spec.task().objective().loss(predictions, batch)?;
            score.correct += predictions.last().map_or(Ok(0), &mut count_correct)?;
            (score.loss_sum, score.targets) =
                (score.loss_sum + f64::from(sum.to_scalar::<f32>()?), score.targets + targets);
            Result::Ok(())
        };
        engine.no_grad(|| match self.network.segments(batch, engine.group())? {
            Some(mut segments) => (0..segments.count()).try_for_each(|index| add(&[segments.predict(index)?])),
            None => add(&self.network.predict(batch)?),
        })?;
        Ok(score)
    }

    fn check(&self, batch: &Batch) -> Result<()> {
        if batch.samples.is_empty() {
            bail!("a batch needs a sample: `Engine::micro_batches` gives every rank one");
        }
        if batch.regularization.noise_alpha > 0.0 && !(self.takes_noise() && batch.dropout_keys.is_some()) {
            bail!("noise needs a training batch, and a model of fused layers that is not recurrent");
        }
        batch.samples.iter().try_for_each(|sample| self.spec.check_sample(sample))
    }
}
