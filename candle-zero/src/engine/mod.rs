//! The training step of one rank.

mod accumulate;
mod all_gather;
mod comparison;
mod export;
mod micro_batch;
mod step;

use std::collections::HashMap;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use candle_core::{DType, Device, Result, Tensor, bail};
use candle_nn::VarBuilder;
use candle_zero_kernels::profile::{self, Kind};
use candle_zero_kernels::{self as kernels, Target};
use parking_lot::Mutex;

pub use self::micro_batch::MicroBatch;
pub(crate) use self::step::Progress;
pub use self::step::Step;
use crate::collectives::Group;
use crate::config::{Stage, ZeroConfig};
use crate::error;
use crate::graph::{Runtime, chain, loading};
use crate::offload::Content;
use crate::parameters::{Blueprint, blueprint};
use crate::shards::{Backward, Flat, Shards};
use crate::weights::{PART_BYTES, Weights};

/// What this rank's backwards have added since the last step.
#[derive(Default)]
pub(crate) struct Tally {
    pub micro_batches: usize,
    pub targets: usize,
    pub loss_sum: Option<Tensor>,
    pub has_taken_turns: bool,
}

/// Trains a model whose state is sharded over the ranks of a [`Group`].
///
/// Every rank makes the same calls in the same order, and runs the same units between them.
pub struct Engine {
    pub(crate) runtime: Arc<Runtime>,
    pub(crate) tally: Mutex<Tally>,
    pub(crate) progress: Progress,
    /// How often each tensor has been updated, for Adam's bias correction.
    pub(crate) updates: Vec<u64>,
}

impl Engine {
    /// An engine with no model yet. On the CPU, bf16 and f16 are replaced by f32, with a notice.
    ///
    /// Every rank must call it: the ranks compare their settings, and the error names the first that differs.
    pub fn new(mut config: ZeroConfig, group: Group) -> Result<Self> {
        let notices = config.adapt(group.device().is_cpu(), group.size())?;
        notices.iter().filter(|_| group.rank() == 0).for_each(|notice| tracing::warn!("{notice}"));
        comparison::of_settings(&config, &group)?;
        // Each rank may have chosen by its own memory.
        config.accumulate_by_layer = Some(-group.max(-(config.accumulate_by_layer.unwrap_or(1) as f64))? as usize);
        if config.fp8 {
            group.share_outcome(kernels::fp8::check_device(group.device(), config.dtype))?;
        }
        #[cfg(feature = "cuda")]
        if let Some(bytes) = config.memory_limit.filter(|_| group.device().is_cuda()) {
            kernels::cuda::limit_memory(group.device(), bytes)?;
        }
        let runtime = Runtime::new(config, group)?;
        runtime.masks.take_free_thread();
        Ok(Self { runtime, tally: Mutex::default(), progress: Progress::default(), updates: Vec::new() })
    }

    /// Builds the model with `build`, then reads this rank's shard of the tensors that it asked for.
    ///
    /// Inside `build` the tensors have shapes but no values, so it may take views of them but not compute with them.
    /// A name stands for one tensor, so a second model, such as a frozen reference, needs an engine of its own.
    pub fn load<M>(&mut self, weights: &Weights, build: impl FnOnce(VarBuilder<'static>) -> Result<M>) -> Result<M> {
        self.load_after(|_| 0, weights, build)
    }

    /// `updates` counts each tensor's so far.
    pub(crate) fn load_after<M>(
        &mut self,
        updates: impl Fn(&str) -> u64,
        weights: &Weights,
        build: impl FnOnce(VarBuilder<'static>) -> Result<M>,
    ) -> Result<M> {
        let model = loading::declare(&self.runtime, weights, build)?;
        let Runtime { config, group, mesh, registry, .. } = &*self.runtime;
        let params = &registry.lock().params;
        comparison::of_model(params, weights, group)?;
        let blueprint = Blueprint::new(params, config)?;
        if group.rank() == 0 {
            blueprint::notices(params, config, weights)?.iter().for_each(|notice| tracing::warn!("{notice}"));
        }
        self.updates = params.iter().map(|param| updates(&param.name)).collect();
        let shards = Shards::load(&blueprint, params, weights, &self.updates, config, mesh)?;
        comparison::of_replicas(params, &shards, group)?;
        self.runtime.install(shards);
        Ok(model)
    }

    /// Whether this thread is inside [`load`](Self::load), where weights have no values yet.
    #[doc(hidden)]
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
        self.runtime.evaluate(work)
    }

    /// [`no_grad`](Self::no_grad) on the base of a [LoRA](crate::Lora) model, which can so serve as its own reference.
    /// Modules that are trained whole keep their training. It fails under DoRA, whose layers have no base of their own.
    pub fn without_adapters<T>(&self, work: impl FnOnce() -> Result<T>) -> Result<T> {
        if self.runtime.config.lora.as_ref().is_some_and(|lora| lora.use_dora) {
            bail!("a DoRA adapter cannot be switched off");
        }
        let before = self.runtime.skips_adapters.swap(true, Ordering::Relaxed);
        let result = self.no_grad(work);
        self.runtime.skips_adapters.store(before, Ordering::Relaxed);
        result
    }

    /// Between steps, [`no_grad`](Self::no_grad) on the model as it would be saved: under [`fp8`](ZeroConfig::fp8) too,
    /// with the master weights, and products in the compute type. Every rank must call it.
    pub fn without_fp8<T>(&self, work: impl FnOnce() -> Result<T>) -> Result<T> {
        let leave = |leaves: bool| {
            let mut shards = self.runtime.shards()?;
            self.runtime.skips_fp8.store(leaves, Ordering::Relaxed);
            let released = shards.release_blocks();
            shards.flats.iter_mut().for_each(|flat| flat.leave_fp8(leaves));
            released
        };
        if !self.runtime.config.fp8 || self.runtime.skips_fp8.load(Ordering::Relaxed) {
            return self.no_grad(work);
        }
        let result = leave(true).and_then(|()| self.no_grad(work));
        let back = leave(false);
        result.and_then(|result| back.map(|()| result))
    }

    /// Whether a forward finds all weights whole at one place on the device, and needs no other rank.
    #[doc(hidden)]
    pub fn keeps_weights_in_place(&self) -> Result<bool> {
        let config = &self.runtime.config;
        Ok(config.expert_parallel == 1
            && config.tile_rows.is_none()
            && self.runtime.shards()?.flats.iter().all(Flat::is_resident))
    }

    /// Adds the gradient of one micro-batch. `loss_sum` is the *sum* of the loss over its `targets` targets: the step
    /// divides by the targets of all ranks and micro-batches. With no targets, the loss is ignored.
    ///
    /// Ranks that share a micro-batch each give their part of its loss, and all of its targets.
    pub fn backward(&mut self, loss_sum: &Tensor, targets: usize) -> Result<()> {
        let _span = profile::span(Kind::Phase, "backward");
        self.run_backward(loss_sum, targets, false).map(drop)
    }

    /// [`backward`](Self::backward) for a step's last micro-batch, then [`step`](Self::step). Faster than the two
    /// calls: stages 0 and 1 can reduce beside the backward, and a lone micro-batch on one rank needs no f32 gradients.
    pub fn backward_step(&mut self, loss_sum: &Tensor, targets: usize) -> Result<Step> {
        let span = profile::span(Kind::Phase, "backward");
        self.run_backward(loss_sum, targets, true)?;
        drop(span);
        self.step()
    }

    fn run_backward(&self, loss_sum: &Tensor, targets: usize, is_last: bool) -> Result<Backward> {
        if loss_sum.elem_count() != 1 {
            bail!("the loss must be one number, but has shape {:?}: sum it", loss_sum.dims());
        }
        if !loss_sum.track_op() {
            bail!("the loss depends on no trainable tensor: it was detached, or computed inside `no_grad`");
        }
        let (is_alone, takes_turns) = (self.group().size() == 1, self.runtime.turns.micro_batches() > 1);
        let is_only = is_last && !takes_turns && self.tally.lock().micro_batches == 0;
        let config = &self.runtime.config;
        let kept_dtype = config.gradient_dtype(self.group().size(), is_only);
        let written_dtype = config.written_dtype(kept_dtype);
        let defers = written_dtype == kept_dtype && (is_alone || (!is_last && config.stage < Stage::Gradients));
        let backward = Backward { written_dtype, kept_dtype, is_last, defers, has_targets: targets > 0 };
        self.runtime.shards()?.backward = Some(backward);
        // A rank without targets still goes through every unit, since the others need it in the collectives.
        let seed = if targets > 0 { self.loss_factor() as f32 } else { 0.0 };
        let collected = chain::backward(&self.runtime, loss_sum, seed);
        self.runtime.shards()?.backward = None;
        self.runtime.masks.set_rows(None);
        collected.map_err(error::explain)?;
        if !takes_turns {
            self.runtime.shards()?.reduce_leftovers(backward)?;
        }
        if self.group().rank() == 0 {
            self.runtime.recompute.idle_setting(&self.runtime.config).inspect(|notice| tracing::warn!("{notice}"));
        }
        let mut tally = self.tally.lock();
        tally.micro_batches += 1;
        if targets > 0 {
            tally.targets += if self.runtime.mesh.sequence.rank() == 0 { targets } else { 0 };
            let accumulate = tally.loss_sum.is_some();
            let sum = tally.loss_sum.take().map_or_else(|| kernels::empty(1, DType::F32, self.device()), Ok)?;
            let loss = loss_sum.detach().flatten_all()?.to_dtype(DType::F32)?;
            kernels::store(&loss, None, &Target { tensor: sum.clone(), accumulate })?;
            tally.loss_sum = Some(sum);
        }
        Ok(backward)
    }

    /// Every tensor, whole, in f32 on the CPU of each rank. For models that fit there; [`save`](Self::save) streams.
    pub fn weights(&self) -> Result<HashMap<String, Tensor>> {
        export::to_memory(&self.runtime, Content::Weights)
    }

    /// Between a backward and the step: the unclipped gradient of the mean loss, in the form of [`weights`](Self::weights).
    pub fn gradients(&self) -> Result<HashMap<String, Tensor>> {
        self.runtime.shards()?.complete_gradients()?;
        let divisor = self.group().sum(&[self.tally.lock().targets as f64])?[0].max(1.0) * self.loss_factor();
        let sums = export::to_memory(&self.runtime, Content::Gradients)?;
        sums.into_iter().map(|(name, sum)| Ok((name, (sum / divisor)?))).collect()
    }

    /// Writes the weights into the existing `folder` as `model.safetensors`, or past 5 GB as indexed parts, under the
    /// names that they were loaded by. All ranks call it and rank 0 writes, a few megabytes at a time.
    ///
    /// Under [LoRA](crate::Lora) it writes the adapter alone, as PEFT does.
    pub fn save(&self, folder: &Path, dtype: DType) -> Result<()> {
        export::to_folder(&self.runtime, folder, dtype, PART_BYTES)
    }
}
