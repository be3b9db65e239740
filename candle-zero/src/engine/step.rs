//! The optimizer step: from the summed gradients to new weights.

use candle_core::{DType, Result, Tensor, bail};
use candle_zero_kernels::profile::{self, Kind};

use super::Engine;
use crate::collectives::Group;
use crate::graph::{Runtime, audit};
use crate::optimizer::learning_rate::Decay;
use crate::optimizer::{Scaler, Update};
use crate::parameters::Declared;
use crate::shards::Flat;

/// What one optimizer step did. It is the same on all ranks.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct Step {
    /// The step's number, from 1.
    pub number: u64,
    /// The number of targets of all ranks and micro-batches.
    pub targets: u64,
    /// The mean loss over those targets; `None` if there were none.
    pub loss: Option<f64>,
    /// The norm of that loss's gradient, before clipping; `None` if there were no targets.
    pub grad_norm: Option<f64>,
    /// The scheduled rate, of the tensors that are in no group with a rate of its own.
    pub learning_rate: f64,
    /// The scale of the step's backwards, under [loss scaling](crate::LossScaling). The fields above are without it.
    pub loss_scale: Option<f64>,
    /// False if the weights stayed as they were, since there were no targets or the gradient was not finite.
    pub updated: bool,
    /// Whether any tensor that got a gradient had a rate above 0.
    #[doc(hidden)]
    pub has_rate: bool,
}

/// How far a run has come. It is the same on all ranks.
#[derive(Clone, Debug, Default, serde::Serialize, serde::Deserialize)]
#[serde(default)]
pub(crate) struct Progress {
    pub steps: u64,
    pub scaler: Scaler,
}

impl Engine {
    /// Divides the gradients by the number of targets, clips them, updates the weights and clears the gradients.
    ///
    /// If any rank's gradient is not finite, all ranks skip the update. The twentieth such step in a row is an error,
    /// not counting those after which the loss scale can still fall.
    ///
    /// The host waits here for the backward, which is its only wait in a step, but not for the update, unless the
    /// optimizer needs sums over whole tensors.
    pub fn step(&mut self) -> Result<Step> {
        let _span = profile::span(Kind::Phase, "update");
        let runtime = self.runtime.clone();
        let Runtime { config, group, .. } = &*runtime;
        let (mut registry, mut shards) = (runtime.registry.lock(), runtime.shards()?);
        let tally = std::mem::take(self.tally.get_mut());
        if tally.micro_batches == 0 {
            bail!("`step` needs a `backward` before it");
        }
        let ignores_setting = config.accumulate_by_layer > Some(1) && tally.micro_batches > 1 && !tally.has_taken_turns;
        if ignores_setting && self.progress.steps == 0 && group.rank() == 0 {
            tracing::warn!(
                "accumulating by layer has no effect: the micro-batches did not go through `Engine::accumulate_step`"
            );
        }
        shards.complete_gradients()?;
        shards.release_blocks()?;

        let squares = own_squares(&shards.flats, group)?;
        let loss_sum = tally.loss_sum.map_or(Ok(0.0), |sum| sum.to_vec1::<f32>().map(|sum| sum[0].into()))?;
        let own =
            [squares, loss_sum, tally.targets as f64].into_iter().chain(shards.used.iter().map(|&used| used.into()));
        let sums = group.sum(&own.collect::<Vec<f64>>())?;
        let (squares, loss_sum, targets, users) = (sums[0], sums[1], sums[2], &sums[3..]);
        if runtime.audit.is_due() {
            drop(shards);
            audit::gradients(&runtime, &registry.params, users)?;
            shards = runtime.shards()?;
        }

        let (loss_scale, loss_factor) = (self.progress.scaler.scale(config.loss_scaling), self.loss_factor());
        let grad_norm = (targets > 0.0).then(|| squares.sqrt() / (targets * loss_factor));
        let scheduled_steps = self.progress.steps.saturating_sub(self.progress.scaler.overflows);
        let factor = config.schedule.factor(scheduled_steps);
        let learning_rate = config.optimizer.learning_rate * factor;
        let usable_norm = grad_norm.filter(|norm| norm.is_finite());
        let blends = std::mem::take(&mut *runtime.blends.lock());
        if let Some(norm) = usable_norm {
            shards.blend(&blends, self.progress.steps)?;
            // A checkpoint can no longer leave them to the file that they came from.
            blends.iter().for_each(|blend| registry.params[blend.param].origin = None);
            let clipping = config.max_grad_norm.map_or(1.0, |limit| (limit / (norm + 1e-6)).min(1.0));
            let grad_scale = clipping / (targets * loss_factor);
            self.updates.iter_mut().zip(users).for_each(|(count, &users)| *count += u64::from(users > 0.0));
            shards.update(&self.updates, |id| {
                let (param @ Declared { name, .. }, optimizer) = (&registry.params[id], &config.optimizer);
                let own_rate = optimizer.grouped(name, |group| group.learning_rate);
                let own_decay = optimizer.grouped(name, |group| group.weight_decay);
                (users[id] > 0.0).then_some(Update {
                    number: self.updates[id],
                    learning_rate: own_rate.map_or(learning_rate, |rate| rate * factor),
                    weight_decay: own_decay.unwrap_or(if param.decays(config) { optimizer.weight_decay } else { 0.0 }),
                    momentum: config.schedule.momentum(scheduled_steps),
                    ungrouped_factor: own_rate.is_none().then_some(factor),
                    grad_scale,
                    compute_dtype: config.dtype,
                })
            })?;
            self.progress.scaler.note_good_step(config.loss_scaling);
            runtime.audit.pass();
        }
        // DeepSpeed's warm-ups give two steps a rate of 0, which is as many as people try a file with.
        let factor = if matches!(config.schedule.decay, Decay::DeepSpeed(_)) { 1.0 } else { factor };
        let peak_rate = |name| config.optimizer.grouped(name, |group| group.learning_rate);
        let mut used = registry.params.iter().zip(users).filter(|(param, users)| param.trainable && **users > 0.0);
        let has_rate =
            used.any(|(param, _)| peak_rate(&param.name).unwrap_or(config.optimizer.learning_rate) * factor > 0.0);
        shards.clear_gradients();
        self.progress.steps += 1;
        runtime.masks.start_step(self.progress.steps);
        if grad_norm.is_some() && usable_norm.is_none() {
            self.progress.scaler.note_overflow(config.loss_scaling)?;
        }
        Ok(Step {
            number: self.progress.steps,
            targets: targets as u64,
            loss: (targets > 0.0).then(|| loss_sum / targets),
            grad_norm,
            learning_rate,
            loss_scale: config.loss_scaling.map(|_| loss_scale),
            updated: usable_norm.is_some(),
            has_rate,
        })
    }

    /// What the backwards of the present step multiply the loss by.
    #[doc(hidden)]
    pub fn loss_factor(&self) -> f64 {
        self.progress.scaler.factor(self.runtime.config.loss_scaling)
    }
}

/// This rank's part of the squared norm of the summed gradients. Each element counts on one rank.
fn own_squares(flats: &[Flat], group: &Group) -> Result<f64> {
    let total = Tensor::zeros(1, DType::F64, group.device())?;
    let owned = flats.iter().filter(|flat| flat.is_first_copy());
    let offloaded: f64 = owned.map(|flat| flat.gradient_squares(&total)).sum::<Result<_>>()?;
    Ok(offloaded + total.to_vec1::<f64>()?[0])
}
