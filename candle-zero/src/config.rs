//! The engine's settings.

use std::path::PathBuf;

use candle_core::{DType, Result, bail};

use crate::lora::Lora;
use crate::optimizer::learning_rate::LrSchedule;
use crate::optimizer::loss_scale::LossScaling;
use crate::optimizer::{self, OptimizerConfig};

/// What is sharded. Each stage shards what the one before it does, and more.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Stage {
    /// Stage 0: nothing; plain data parallelism.
    Replicated,
    /// Stage 1: master weights and moments.
    Optimizer,
    /// Stage 2: also gradients.
    Gradients,
    /// Stage 3: also weights.
    Weights,
}

impl Stage {
    /// The stages by number.
    pub const ALL: [Stage; 4] = [Stage::Replicated, Stage::Optimizer, Stage::Gradients, Stage::Weights];
}

/// Where a rank keeps its shard of something between uses.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Placement {
    /// On the device that computes.
    #[default]
    Device,
    /// In host memory. For a CPU rank that is its device.
    Host,
    /// In [`ZeroConfig::disk_folder`]. Linux only.
    Disk,
}

/// How to train. All ranks must use the same settings, but for `disk_folder` and `memory_limit`.
///
/// A *pattern* names tensors by consecutive parts of their dotted names, with `*` for any one part:
/// `embed_tokens`, `layers.0`, `layers.*.mlp`. A pattern that names no tensor is an error.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct ZeroConfig {
    /// What is sharded.
    pub stage: Stage,
    /// Hybrid sharding: so many consecutive ranks share one copy of what is sharded, and each such group has its own.
    /// By default all ranks are one group.
    pub shard_group_size: Option<usize>,
    /// The type of weights and activations: f32, or on CUDA bf16 or f16. Master weights and moments are always f32.
    pub dtype: DType,
    /// Linear layers multiply in FP8, but for heads and routers, and their trainable weights are kept and sent in it. It
    /// needs bf16 on a Hopper GPU. The CPU rounds in the same way, and gains no speed.
    pub fp8: bool,
    /// How many units ahead of the running one are being gathered at stage 3.
    pub prefetch: usize,
    /// [`accumulate_step`](crate::Engine::accumulate_step) takes so many micro-batches through each unit while it is
    /// present. Its weights and its gradient then travel once for them all, and their saved activations exist together.
    /// `None` is 1 for an engine, and lets the trainer choose by the memory.
    pub accumulate_by_layer: Option<usize>,
    /// f32, or bf16: what a gradient is rounded to for its way to the other ranks of its shard group, and to a sum that
    /// the host holds already. Sums are in f32 either way.
    pub reduce_dtype: DType,
    /// Keep only each unit's inputs, and run its forward again for its backward.
    pub recompute: bool,
    /// Recompute only so many blocks, the first that a forward runs. This and the next two settings turn `recompute` on.
    pub recompute_layers: Option<usize>,
    /// Also keep the output of a tuned block's attention, so that its second run skips that.
    pub keep_attention: bool,
    /// The place of what recomputed blocks keep, between their forward and their backward.
    pub offload_activations: Placement,
    /// Tuned blocks run their feed-forward network and their loss on so many tokens at a time.
    pub tile_tokens: Option<usize>,
    /// A tuned model's embedding and head are gathered, applied and reduced so many rows at a time.
    pub tile_rows: Option<usize>,
    /// So many consecutive ranks run the same micro-batch of a tuned model, each on a part of its tokens.
    pub sequence_parallel: usize,
    /// So many consecutive ranks share out the experts of a tuned model: each keeps its own, and the tokens travel. The
    /// stage then shards an expert over the ranks that have it.
    pub expert_parallel: usize,
    /// The place of master weights, moments and gradient shards. Off the device, the host does the update.
    pub offload_optimizer: Placement,
    /// The place of the weights' shards. On several ranks, only stage 3 can offload them.
    pub offload_weights: Placement,
    /// The share of the parameters that the two settings above apply to: that of the units loaded last.
    pub offload_share: f64,
    /// Takes that share from the units loaded first, which is faster for an encoder with most of the work.
    pub offload_first_layers: bool,
    /// Keeps the GPU out of the update of state in host memory. It otherwise takes up to half of AdamW's, which needs that
    /// half pinned, and about 0.6 GB of the GPU's memory.
    pub host_only_update: bool,
    /// An existing folder for disk offload. The files in it have no names, and end with the engine.
    pub disk_folder: Option<PathBuf>,
    /// On CUDA, allocations that would take this process's pool past so many bytes fail. Engines that use a GPU at the
    /// same time share the limit of the first.
    pub memory_limit: Option<u64>,
    /// Clip the gradients of all ranks and tensors to this joint norm.
    pub max_grad_norm: Option<f64>,
    /// The optimizer.
    pub optimizer: OptimizerConfig,
    /// Multiplies the loss before the backward. Set it for f16, whose small gradients would vanish.
    pub loss_scaling: Option<LossScaling>,
    /// How the rate changes with the step.
    pub schedule: LrSchedule,
    /// Keys the initial values of new tensors.
    pub seed: u64,
    /// Patterns of tensors that are not trained. They have no gradient, master copy or moments.
    pub freeze: Vec<String>,
    /// Patterns of further tensors that get no weight decay.
    pub no_decay: Vec<String>,
    /// Patterns of tensors that may go without a gradient. A step in which they get none leaves them as they are.
    pub allow_unused: Vec<String>,
    /// Freezes the model, and trains adapters on it.
    pub lora: Option<Lora>,
    pub(crate) trains: bool,
}

impl ZeroConfig {
    /// How many of so many micro-batches go together: no more than the fewest groups need.
    #[doc(hidden)]
    pub fn group_len(&self, micro_batches: usize) -> usize {
        let groups = micro_batches.div_ceil(self.accumulate_by_layer.unwrap_or(1));
        micro_batches.div_ceil(groups.max(1)).max(1)
    }

    /// The given stage in f32, with a prefetch of one unit, clipping at 1 and a constant rate.
    pub fn new(stage: Stage) -> Self {
        Self {
            stage,
            shard_group_size: None,
            dtype: DType::F32,
            fp8: false,
            prefetch: 1,
            accumulate_by_layer: None,
            reduce_dtype: DType::F32,
            recompute: false,
            recompute_layers: None,
            keep_attention: false,
            offload_activations: Placement::Device,
            tile_tokens: None,
            tile_rows: None,
            sequence_parallel: 1,
            expert_parallel: 1,
            offload_optimizer: Placement::Device,
            offload_weights: Placement::Device,
            offload_share: 1.0,
            offload_first_layers: false,
            host_only_update: false,
            disk_folder: None,
            memory_limit: None,
            max_grad_norm: Some(1.0),
            optimizer: OptimizerConfig::default(),
            loss_scaling: None,
            schedule: LrSchedule::default(),
            seed: 42,
            freeze: Vec::new(),
            no_decay: Vec::new(),
            allow_unused: Vec::new(),
            lora: None,
            trains: true,
        }
    }

    /// Everything sharded.
    pub fn stage3() -> Self {
        Self::new(Stage::Weights)
    }

    /// Stage 3 with every tensor frozen: for evaluation, generation or a reference model, with no memory spent on an
    /// optimizer. Its model needs no [`no_grad`](crate::Engine::no_grad).
    pub fn inference() -> Self {
        Self { trains: false, ..Self::stage3() }
    }

    /// How many of `ranks` ranks form a shard group.
    pub(crate) fn shard_ranks(&self, ranks: usize) -> usize {
        self.shard_group_size.filter(|_| self.stage != Stage::Replicated).map_or(ranks, |size| size.min(ranks))
    }

    /// Whether a GPU rank's host would work out the new weights first, and finish the update beside the backward.
    #[doc(hidden)]
    pub fn defers_update(&self) -> bool {
        self.offload_optimizer == Placement::Host
            && !self.uses_disk()
            && self.optimizer.algorithm.is_same_on_any_device()
    }

    /// Whether the host itself can work out the weights of a deferred update, in less time than the whole takes.
    #[doc(hidden)]
    pub fn previews_update(&self) -> bool {
        self.defers_update() && self.optimizer.algorithm.is_fused() && self.dtype != DType::F32 && !self.fp8
    }

    /// Whether a GPU rank would take a share of its host's update.
    #[doc(hidden)]
    pub fn shares_update(&self) -> bool {
        self.defers_update() && !self.host_only_update
    }

    pub(crate) fn uses_disk(&self) -> bool {
        [self.offload_optimizer, self.offload_weights, self.offload_activations].contains(&Placement::Disk)
    }

    /// The type in which gradients are kept. They are summed in f32. Where nothing is, over ranks, micro-batches or tiles
    /// of rows, they stay in the compute type. But not in f16: a sum over many tokens would overflow there, and the
    /// layout would decide which steps are skipped.
    #[doc(hidden)]
    pub fn gradient_dtype(&self, ranks: usize, is_only_micro_batch: bool) -> DType {
        let is_whole = ranks == 1 && is_only_micro_batch && self.tile_rows.is_none();
        if is_whole && self.dtype != DType::F16 { self.dtype } else { DType::F32 }
    }

    /// The type in which a backward writes gradients that are then kept in `kept`: tiles of tokens add up in f32.
    pub(crate) fn written_dtype(&self, kept: DType) -> DType {
        if self.tile_tokens.is_some() { DType::F32 } else { kept }
    }

    /// Whether each micro-batch would have weights or gradients travel, if it ran by itself.
    #[doc(hidden)]
    pub fn moves_state(&self, ranks: usize) -> bool {
        (self.shard_ranks(ranks) > 1 && self.stage >= Stage::Gradients)
            || [self.offload_optimizer, self.offload_weights] != [Placement::Device; 2]
    }

    /// Drops, with a notice each, the settings that cannot act on the CPU, and fails if the rest cannot run on `ranks`
    /// ranks. [`Engine::new`](crate::Engine::new) does this too.
    #[doc(hidden)]
    pub fn adapt(&mut self, on_cpu: bool, ranks: usize) -> Result<Vec<&'static str>> {
        self.check()?;
        let mut notices = Vec::new();
        if on_cpu && std::mem::replace(&mut self.dtype, DType::F32) != DType::F32 {
            notices.push("the CPU computes in f32: it has no fast 16-bit matrix product");
        }
        if self.fp8 && on_cpu {
            notices.push("the CPU only imitates FP8: it rounds as a GPU does, and is slower than without");
        } else if self.fp8 && self.dtype != DType::BF16 {
            bail!("--fp8 needs --dtype bf16 for the rest of the model, not {}", self.dtype.as_str());
        }
        let places = [&mut self.offload_optimizer, &mut self.offload_weights];
        if places.into_iter().filter(|place| on_cpu && **place == Placement::Host).map(std::mem::take).count() > 0 {
            notices.push("offload to host memory has no effect: a CPU rank's state is there already");
        }
        self.adapt_activations(on_cpu, ranks, &mut notices)?;
        if (ranks == 1 || self.stage == Stage::Replicated) && self.shard_group_size.take().is_some() {
            notices.push("the shard group size has no effect: nothing is sharded on one rank or at stage 0");
        }
        if let Some(size) = self.shard_group_size.filter(|&size| !ranks.is_multiple_of(size)) {
            bail!("the shard group size, {size}, must divide the number of ranks, {ranks} (--shard-group-size)");
        }
        self.adapt_experts(ranks, &mut notices)?;
        if self.offload_weights != Placement::Device {
            if ranks > 1 && self.stage != Stage::Weights {
                bail!("weights can be offloaded only at stage 3, where they are sharded");
            }
            if self.dtype == DType::F32 && self.offload_optimizer == Placement::Device && self.trains {
                notices.push("offloading weights frees only the frozen ones: in f32 the optimizer holds the others, so offload it too");
            }
        }
        let scatters = self.shard_ranks(ranks) > 1 && self.stage > Stage::Replicated;
        if !scatters && self.offload_optimizer == Placement::Device && self.reduce_dtype != DType::F32 {
            notices.push(
                "the type of reductions has no effect: gradients are neither sharded nor offloaded (--reduce-dtype)",
            );
        }
        if self.uses_disk() && self.disk_folder.is_none() {
            bail!("disk offload needs a folder (--nvme-path)");
        }
        Ok(notices)
    }

    fn adapt_activations(&mut self, on_cpu: bool, ranks: usize, notices: &mut Vec<&'static str>) -> Result<()> {
        if on_cpu && self.offload_activations == Placement::Host {
            self.offload_activations = Placement::Device;
            notices
                .push("offloading activations to host memory has no effect on the CPU: offload them to nvme instead");
        }
        if self.offload_activations != Placement::Device && !self.recompute {
            notices.push("offloading activations turns recompute on: the blocks' inputs are what is offloaded");
        }
        self.recompute |=
            self.recompute_layers.is_some() || self.keep_attention || self.offload_activations != Placement::Device;
        if ranks == 1 && std::mem::replace(&mut self.sequence_parallel, 1) > 1 {
            notices.push(
                "activations are not partitioned: one rank has none to share them with. Use more ranks, or recompute, \
                 tiles and activation offload",
            );
        }
        if !ranks.is_multiple_of(self.sequence_parallel) {
            bail!("the sequence-parallel size, {}, must divide the number of ranks, {ranks}", self.sequence_parallel);
        }
        Ok(())
    }

    fn adapt_experts(&mut self, ranks: usize, notices: &mut Vec<&'static str>) -> Result<()> {
        if ranks == 1 && std::mem::replace(&mut self.expert_parallel, 1) > 1 {
            notices.push("expert parallelism has no effect: one rank has none to share the experts with");
        }
        let size = self.expert_parallel;
        if !ranks.is_multiple_of(size) {
            bail!(
                "the expert-parallel size, {size}, must divide the number of ranks, {ranks} (--expert-parallel-size)"
            );
        }
        if let Some(shards) = self.shard_group_size.filter(|&shards| !shards.max(size).is_multiple_of(shards.min(size)))
        {
            bail!("one of the expert-parallel size, {size}, and the shard group size, {shards}, must divide the other");
        }
        if size > 1 && self.tile_tokens.is_some() {
            notices
                .push("experts that are shared out do not run in tiles: ranks would need different numbers of those");
        }
        Ok(())
    }

    pub(crate) fn check(&self) -> Result<()> {
        self.lora.as_ref().map_or(Ok(()), Lora::check)?;
        if self.fp8 && self.lora.as_ref().is_some_and(|lora| lora.use_dora) {
            bail!("DoRA has no products in FP8: leave out --fp8 or --use-dora");
        }
        let counts = [
            ("recompute_layers", self.recompute_layers),
            ("accumulate_by_layer", self.accumulate_by_layer),
            ("shard_group_size", self.shard_group_size),
            ("tile_tokens", self.tile_tokens),
            ("tile_rows", self.tile_rows),
            ("sequence_parallel", Some(self.sequence_parallel)),
            ("expert_parallel", Some(self.expert_parallel)),
        ];
        if let Some((name, _)) = counts.iter().find(|(_, count)| *count == Some(0)) {
            bail!("{name} must be at least 1");
        }
        if !(0.0..=1.0).contains(&self.offload_share) {
            bail!("offload_share must be from 0 to 1, not {}", self.offload_share);
        }
        if !matches!(self.reduce_dtype, DType::F32 | DType::BF16) {
            bail!("gradients are reduced in f32 or bf16, not in {} (--reduce-dtype)", self.reduce_dtype.as_str());
        }
        self.optimizer.check()?;
        self.max_grad_norm.map_or(Ok(()), |norm| optimizer::check_positive("max_grad_norm", norm))?;
        self.loss_scaling.as_ref().map_or(Ok(()), LossScaling::check)?;
        if !matches!(self.dtype, DType::F32 | DType::BF16 | DType::F16) {
            bail!("training in {} is not supported: use bf16, f16 or f32", self.dtype.as_str());
        }
        Ok(())
    }
}
