//! The training step of one rank.

use std::collections::HashMap;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use candle_core::{DType, Device, Result, Tensor, bail};
use candle_nn::VarBuilder;
use candle_zero_kernels::profile::{self, Kind};
use candle_zero_kernels::{self as kernels, AdamWStep, Target};

use crate::dropout::Stream;
use crate::export::Content;
use crate::flat::Flat;
use crate::runtime::Runtime;
use crate::units::{Backward, Units};
use crate::{
    AdamW, Blueprint, Group, Stage, Weights, ZeroConfig, blueprint, chain, export, loading, names, nested,
    optimizer_file,
};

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
    /// The scheduled rate.
    pub learning_rate: f64,
    /// False if the weights stayed as they were, since there were no targets or the gradient was not finite.
    pub updated: bool,
}

/// What this rank's backwards have added since the last step.
#[derive(Default)]
struct Tally {
    micro_batches: usize,
    targets: usize,
    loss_sum: Option<Tensor>,
}

/// Trains a model whose state is sharded over the ranks of a [`Group`].
///
/// Every rank makes the same calls in the same order, and runs the same units between them.
pub struct Engine {
    runtime: Arc<Runtime>,
    tally: Tally,
    steps: u64,
    /// How often each tensor has been updated, for Adam's bias correction.
    updates: Vec<u64>,
}

impl Engine {
    /// An engine with no model yet. On the CPU, bf16 is replaced by f32, with a notice.
    pub fn new(mut config: ZeroConfig, group: Group) -> Result<Self> {
        let notices = config.adapt(group.device().is_cpu(), group.size())?;
        notices.iter().filter(|_| group.rank() == 0).for_each(|notice| tracing::warn!("{notice}"));
        #[cfg(feature = "cuda")]
        if let Some(bytes) = config.memory_limit.filter(|_| group.device().is_cuda()) {
            kernels::cuda::limit_memory(group.device(), bytes)?;
        }
        Stream::start(config.seed, group.rank());
        Ok(Self { runtime: Runtime::new(config, group)?, tally: Tally::default(), steps: 0, updates: Vec::new() })
    }

    /// Builds the model with `build`, then reads this rank's shard of the tensors that it asked for.
    ///
    /// Inside `build` the tensors have shapes but no values, so it may take views of them but not compute with them.
    pub fn load<M>(&mut self, weights: &Weights, build: impl FnOnce(VarBuilder<'static>) -> Result<M>) -> Result<M> {
        let model = loading::declare(&self.runtime, weights, build)?;
        let Runtime { config, group, registry, .. } = &*self.runtime;
        let params = &registry.lock().params;
        let blueprint = Blueprint::new(params, config)?;
        if group.rank() == 0 {
            blueprint::notices(params, config, weights)?.iter().for_each(|notice| tracing::warn!("{notice}"));
        }
        self.runtime.install(Units::load(&blueprint, params, weights, config, group)?);
        self.updates = vec![0; params.len()];
        Ok(model)
    }

    /// Whether this thread is inside [`load`](Self::load), where weights have no values yet.
    pub fn is_loading() -> bool {
        loading::current().is_some()
    }

    /// This rank's group.
    pub fn group(&self) -> &Group {
        &self.runtime.group
    }

    /// The device that the model's inputs must be on.
    pub fn device(&self) -> &Device {
        self.group().device()
    }

    /// The type that the model computes in.
    pub fn dtype(&self) -> DType {
        self.runtime.config.dtype
    }

    /// Runs `work` without keeping anything for a backward: for evaluation and generation.
    pub fn no_grad<T>(&self, work: impl FnOnce() -> T) -> T {
        self.runtime.untracked(work)
    }

    /// Adds the gradient of one micro-batch. `loss_sum` is the *sum* of the loss over its `targets` targets: the step
    /// divides by the targets of all ranks and micro-batches. With no targets, the loss is ignored.
    pub fn backward(&mut self, loss_sum: &Tensor, targets: usize) -> Result<()> {
        self.run_backward(loss_sum, targets, false)
    }

    /// [`backward`](Self::backward) for a step's last micro-batch, then [`step`](Self::step). Faster than the two
    /// calls: stages 0 and 1 can reduce beside the backward, and a lone micro-batch on one rank needs no f32 gradients.
    pub fn backward_step(&mut self, loss_sum: &Tensor, targets: usize) -> Result<Step> {
        self.run_backward(loss_sum, targets, true)?;
        self.step()
    }

    fn run_backward(&mut self, loss_sum: &Tensor, targets: usize, is_last: bool) -> Result<()> {
        if loss_sum.elem_count() != 1 {
            bail!("the loss must be one number, but has shape {:?}: sum it", loss_sum.dims());
        }
        if !loss_sum.track_op() {
            bail!("the loss depends on no trainable tensor: it was detached, or computed inside `no_grad`");
        }
        let _span = profile::span(Kind::Phase, "backward");
        let is_alone = self.group().size() == 1;
        let nothing_is_summed = is_alone && is_last && self.tally.micro_batches == 0;
        let backward = Backward {
            gradient_dtype: if nothing_is_summed { self.dtype() } else { DType::F32 },
            defers: is_alone || (!is_last && self.runtime.config.stage < Stage::Gradients),
        };
        self.runtime.units()?.backward = Some(backward);
        // A rank without targets still goes through every unit, since the others need it in the collectives.
        let collected = self.propagate(loss_sum, f32::from(targets > 0));
        self.runtime.units()?.backward = None;
        collected?;
        self.runtime.units()?.reduce_leftovers(backward)?;
        self.tally.micro_batches += 1;
        if targets > 0 {
            self.tally.targets += targets;
            let accumulate = self.tally.loss_sum.is_some();
            let sum = self.tally.loss_sum.take().map_or_else(|| kernels::empty(1, DType::F32, self.device()), Ok)?;
            let loss = loss_sum.detach().flatten_all()?.to_dtype(DType::F32)?;
            kernels::store(&loss, None, &Target { tensor: sum.clone(), accumulate })?;
            self.tally.loss_sum = Some(sum);
        }
        Ok(())
    }

    fn propagate(&self, loss: &Tensor, seed: f32) -> Result<()> {
        if chain::backward_if_pure(&self.runtime, loss, seed)? {
            return Ok(());
        }
        let seed = (loss.zeros_like()? + f64::from(seed))?;
        self.runtime.collect(&nested::backward_from([(loss.clone(), seed)])?)
    }

    /// Divides the gradients by the number of targets, clips them, updates the weights and clears the gradients.
    ///
    /// The host waits here for the backward, which is its only wait in a step, but not for the update.
    pub fn step(&mut self) -> Result<Step> {
        let _span = profile::span(Kind::Phase, "update");
        let runtime = self.runtime.clone();
        let Runtime { config, group, .. } = &*runtime;
        let (registry, mut units) = (runtime.registry.lock(), runtime.units()?);
        let tally = std::mem::take(&mut self.tally);
        if tally.micro_batches == 0 {
            bail!("`step` needs a `backward` before it");
        }
        units.complete_gradients()?;
        units.release_blocks()?;

        let squares = own_squares(&units.flats, group)?;
        let loss_sum = tally.loss_sum.map_or(Ok(0.0), |sum| sum.to_vec1::<f32>().map(|sum| sum[0].into()))?;
        let own =
            [squares, loss_sum, tally.targets as f64].into_iter().chain(units.used.iter().map(|&used| used.into()));
        let sums = group.sum(&own.collect::<Vec<f64>>())?;
        let (squares, loss_sum, targets, users) = (sums[0], sums[1], sums[2], &sums[3..]);

        let grad_norm = (targets > 0.0).then(|| squares.sqrt() / targets);
        let learning_rate = config.optimizer.learning_rate * config.schedule.factor(self.steps);
        if self.steps == 0 {
            let idle = registry
                .params
                .iter()
                .zip(users)
                .filter(|(p, users)| p.trainable && !p.may_be_unused && **users == 0.0);
            audit(&idle.map(|(param, _)| param.name.as_str()).collect::<Vec<_>>())?;
            if config.recompute && !runtime.has_recomputed.load(Ordering::Relaxed) && group.rank() == 0 {
                tracing::warn!("recompute has no effect: the model ran none of its blocks through `Unit::run`");
            }
        }
        let usable_norm = grad_norm.filter(|norm| norm.is_finite());
        if let Some(norm) = usable_norm {
            let grad_scale = config.max_grad_norm.map_or(1.0, |limit| (limit / (norm + 1e-6)).min(1.0)) / targets;
            self.updates.iter_mut().zip(users).for_each(|(count, &users)| *count += u64::from(users > 0.0));
            let AdamW { beta1, beta2, eps, weight_decay, .. } = config.optimizer;
            units.update(config.dtype, |id| {
                let (weight_decay, step) =
                    (if registry.params[id].decays { weight_decay } else { 0.0 }, self.updates[id]);
                (users[id] > 0.0).then_some(AdamWStep {
                    learning_rate,
                    beta1,
                    beta2,
                    eps,
                    weight_decay,
                    step,
                    grad_scale,
                })
            })?;
        }
        units.clear_gradients();
        self.steps += 1;
        Ok(Step {
            number: self.steps,
            targets: targets as u64,
            loss: (targets > 0.0).then(|| loss_sum / targets),
            grad_norm,
            learning_rate,
            updated: usable_norm.is_some(),
        })
    }

    /// Every tensor, whole, in f32 on the CPU of each rank. For models that fit there; [`save`](Self::save) streams.
    pub fn weights(&self) -> Result<HashMap<String, Tensor>> {
        export::to_memory(&self.runtime, Content::Weights)
    }

    /// Between a backward and the step: the unclipped gradient of the mean loss, in the form of [`weights`](Self::weights).
    pub fn gradients(&self) -> Result<HashMap<String, Tensor>> {
        self.runtime.units()?.complete_gradients()?;
        let targets = self.group().sum(&[self.tally.targets as f64])?[0].max(1.0);
        let sums = export::to_memory(&self.runtime, Content::Gradients)?;
        sums.into_iter().map(|(name, sum)| Ok((name, (sum / targets)?))).collect()
    }

    /// Writes the weights into the existing `folder` as `model.safetensors`, or past 5 GB as indexed parts, under the
    /// names that they were loaded by. All ranks call it and rank 0 writes, a few megabytes at a time.
    pub fn save(&self, folder: &Path, dtype: DType) -> Result<()> {
        export::to_folder(&self.runtime, Content::Weights, folder, "model", dtype, export::PART_BYTES)
    }

    /// Between steps: writes the moments and the step count into the existing `folder`, as [`save`](Self::save) writes
    /// weights. With weights saved in f32, that is all that an engine needs to go on where this one is.
    pub fn save_optimizer(&self, folder: &Path) -> Result<()> {
        optimizer_file::save(&self.runtime, folder, self.steps, &self.updates)
    }

    /// After [`load`](Self::load): takes up what [`save_optimizer`](Self::save_optimizer) wrote, under any layout.
    pub fn load_optimizer(&mut self, folder: &Path) -> Result<()> {
        (self.steps, self.updates) = optimizer_file::load(&self.runtime, folder)?;
        Ok(())
    }
}

/// This rank's part of the squared norm of the summed gradients. Each element counts on one rank.
fn own_squares(flats: &[Flat], group: &Group) -> Result<f64> {
    let total = Tensor::zeros(1, DType::F64, group.device())?;
    let owned = flats.iter().filter(|flat| flat.layout.partition.index == group.rank());
    let offloaded: f64 = owned.map(|flat| flat.gradient_squares(&total)).sum::<Result<_>>()?;
    Ok(offloaded + total.to_vec1::<f64>()?[0])
}

fn audit(without_gradient: &[&str]) -> Result<()> {
    if !without_gradient.is_empty() {
        bail!(
            "these trainable tensors got no gradient: {}. An op may have cut the graph, as candle-nn's fused norms, \
             softmax and rope do (candle-zero-nn's do not). If they are unused on purpose, name them in `freeze` or \
             `allow_unused`",
            names::sample_of(without_gradient)
        );
    }
    Ok(())
}
