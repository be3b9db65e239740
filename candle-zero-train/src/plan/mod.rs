//! What a run will take, and which settings are the fastest that fit.

mod links;
mod measured;
mod memory;
mod offload_time;
mod search;
mod time;

use std::fmt;

use candle_core::{Error, Result, bail};
use candle_zero::{Blueprint, Group, Placement, StateBytes, ZeroConfig};
#[cfg(feature = "cuda")]
use candle_zero_kernels::cuda::is_out_of_memory;
use candle_zero_models::Outline;
pub use links::Links;
pub(crate) use measured::Measurement;
pub use time::StepTime;

use crate::machine::{Limits, free_gpu_bytes, gib};

/// How far an estimate may be from the truth. A choice leaves this much room, and a refusal needs this much excess.
const MARGIN: f64 = 0.05;

/// All that decides a step's memory and speed, and nothing that decides its result.
#[derive(Clone, Debug, PartialEq)]
pub struct Settings {
    /// The stage, recompute and placement, with the engine's other settings.
    pub zero: ZeroConfig,
    /// Rows in one forward pass of one rank.
    pub batch_size: usize,
    /// Forward passes of each rank in one step.
    pub accumulation: usize,
}

impl Settings {
    /// The micro-batches that go through a layer together.
    fn together(&self) -> usize {
        self.zero.group_len(self.accumulation)
    }

    /// The rows of one step on so many ranks.
    pub(crate) fn global_batch(&self, ranks: usize) -> usize {
        let readers = ranks / self.zero.sequence_parallel.clamp(1, ranks.max(1));
        self.batch_size.saturating_mul(self.accumulation).saturating_mul(readers)
    }
}

impl fmt::Display for Settings {
    /// As flags of the command.
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { zero, batch_size, accumulation } = self;
        write!(
            out,
            "--stage {} --per-device-train-batch-size {batch_size} --gradient-accumulation-steps {accumulation}",
            zero.stage as u8
        )?;
        for (flag, is_on) in [
            ("gradient-checkpointing", zero.recompute),
            ("host-only-update", zero.host_only_update),
            ("keep-attention", zero.keep_attention),
            ("offload-first-layers", zero.offload_first_layers),
        ] {
            if is_on {
                write!(out, " --{flag}")?;
            }
        }
        let sharers = Some(zero.sequence_parallel).filter(|&size| size > 1);
        for (flag, count) in [
            ("accumulate-by-layer", zero.accumulate_by_layer),
            ("prefetch", Some(zero.prefetch).filter(|&units| units != 1)),
            ("recompute-layers", zero.recompute_layers),
            ("shard-group-size", zero.shard_group_size),
            ("tile-tokens", zero.tile_tokens),
            ("sequence-parallel-size", sharers),
        ] {
            count.map_or(Ok(()), |count| write!(out, " --{flag} {count}"))?;
        }
        for (flag, place) in [
            ("activations", zero.offload_activations),
            ("optimizer", zero.offload_optimizer),
            ("param", zero.offload_weights),
        ] {
            if place != Placement::Device {
                write!(out, " --offload-{flag} {}", if place == Placement::Host { "cpu" } else { "nvme" })?;
            }
        }
        if zero.offload_share < 1.0 { write!(out, " --offload-share {}", zero.offload_share) } else { Ok(()) }
    }
}

/// The tokens of a row: its input and, for an encoder-decoder, its target.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct RowTokens {
    /// Of the longest input and the longest target.
    pub longest: (usize, usize),
    /// Their means.
    pub mean: (usize, usize),
}

impl RowTokens {
    /// Of rows with these lengths.
    pub fn of(rows: impl IntoIterator<Item = (usize, usize)>) -> Self {
        let (mut longest, mut sum, mut count) = ((0, 0), (0, 0), 0);
        for (input, target) in rows {
            (longest, sum, count) =
                ((longest.0.max(input), longest.1.max(target)), (sum.0 + input, sum.1 + target), count + 1);
        }
        Self { longest, mean: (sum.0 / count.max(1), sum.1 / count.max(1)) }
    }
}

/// What a run takes.
#[derive(Clone, Copy, Debug, PartialEq, serde::Serialize)]
#[non_exhaustive]
pub struct Estimate {
    /// The peak of one rank's GPU pool, or on the CPU of the whole process.
    pub peak_bytes: u64,
    /// What NCCL takes of one rank's GPU beside the pool.
    pub nccl_bytes: u64,
    /// The host's memory, for all of its ranks.
    pub host_bytes: u64,
    /// The part of it that is pinned for copies to and from the GPUs.
    pub pinned_bytes: u64,
    /// The disk, for all of the host's ranks.
    pub disk_bytes: u64,
    /// One rank's activations at their most. `None` for a stock model that is not fused: they are then missing from the peak.
    pub activation_bytes: Option<u64>,
    /// One rank's model state.
    pub state_bytes: StateBytes,
}

/// What an objective needs beside the trained model.
#[derive(Clone)]
struct ObjectiveNeeds {
    frozen: Vec<Outline>,
    /// Whether the first of those has its logits beside the trained model's.
    has_teacher: bool,
    /// The tokens that sampling caches on a rank.
    cached_tokens: u64,
}

/// A model on a machine.
#[derive(Clone)]
pub struct Planner {
    blueprint: Blueprint,
    /// Without it, all that is known of the activations is what the trials took.
    model: Option<Outline>,
    /// Unless the training is supervised.
    objective: Option<ObjectiveNeeds>,
    trials: Vec<measured::Trial>,
    on_gpu: bool,
    ranks: usize,
    rows: RowTokens,
    limits: Limits,
    links: Links,
    /// What this process holds already: its code and libraries, and perhaps a dataset.
    process_bytes: u64,
}

impl Planner {
    /// For `ranks` ranks, all on this host unless `limits` are those of a process under a launcher.
    pub fn new(model: Outline, on_gpu: bool, ranks: usize, rows: RowTokens, limits: Limits) -> Self {
        let state = Self::of_state(model.blueprint.clone(), on_gpu, ranks, limits);
        Self { model: Some(model), rows, ..state }
    }

    /// For a model of which only the tensors are known.
    pub(crate) fn of_state(blueprint: Blueprint, on_gpu: bool, ranks: usize, limits: Limits) -> Self {
        let process_bytes = crate::memory::kibibyte_field("/proc/self/status", "VmRSS:").unwrap_or(0);
        Self {
            blueprint,
            model: None,
            objective: None,
            trials: Vec::new(),
            on_gpu,
            ranks,
            rows: RowTokens::of([]),
            limits,
            links: Links::default(),
            process_bytes,
        }
    }

    /// For an objective that needs whole samples on each rank, these `frozen` models, and a cache for sampling.
    pub(crate) fn with_objective(self, frozen: Vec<Outline>, has_teacher: bool, cached_tokens: usize) -> Self {
        Self {
            objective: Some(ObjectiveNeeds { frozen, has_teacher, cached_tokens: cached_tokens.min(1 << 32) as u64 }),
            ..self
        }
    }

    /// With other rates between the ranks than the default ones.
    pub fn with_links(self, links: Links) -> Self {
        if links.between_hosts.is_some() && self.ranks_per_host() >= self.ranks {
            tracing::warn!("--host-link-gbps has no effect: all ranks are on one host");
        }
        Self { links, ..self }
    }

    fn ranks_per_host(&self) -> usize {
        self.limits.ranks_here(self.ranks).0 as usize
    }

    /// The model's tensors.
    pub fn blueprint(&self) -> &Blueprint {
        &self.blueprint
    }

    /// Whether `auto` can choose only once the ranks run.
    pub(crate) fn needs_trials(&self) -> bool {
        self.model.is_none()
    }

    /// With `auto`, the fastest settings that fit; without, `given`, unless they cannot fit.
    pub fn resolve(&self, mut given: Settings, auto: bool) -> Result<Settings> {
        let limits = &self.limits;
        if auto {
            if limits.peak.is_none() {
                bail!("--auto cannot tell how much memory a rank has: give --memory-limit");
            }
            if self.needs_trials() {
                return Ok(given);
            }
            if self.estimate(&given).activation_bytes.is_none() {
                bail!(
                    "--auto cannot choose for this stock model, whose activations it does not know: give the settings yourself"
                );
            }
            let Some(chosen) = self.fastest(&given, limits) else {
                bail!("no settings fit {limits}{}", self.last_resort(&given))
            };
            tracing::info!("--auto chose {chosen}, for a peak of about {}", gib(self.estimate(&chosen).peak_bytes));
            if self.on_gpu && self.ranks > 1 {
                tracing::info!("it took the links for {}", self.links.describe(self.ranks, self.ranks_per_host()));
            }
            return Ok(chosen);
        }
        if given.zero.shares_update() && limits.excess(&self.estimate(&given), 1.0 + MARGIN).is_some() {
            tracing::info!("the host updates alone: the GPU's share would take more memory than is spare");
            given.zero.host_only_update = true;
        }
        match limits.excess(&self.estimate_with(&given, self.rows.mean), 1.0 - MARGIN) {
            Some(excess) => bail!("this run cannot fit: {excess}. {}", self.advice(&given, limits)),
            None => Ok(self.by_layer(given, limits)),
        }
    }

    /// Fails if `settings` cannot fit what the connected ranks' GPUs have free: NCCL may have taken more than was planned,
    /// and other programs may use them too. Every rank must call it, before it loads the model.
    pub fn check_free_memory(&self, settings: &Settings, group: &Group) -> Result<()> {
        free_gpu_bytes(group)?.map_or(Ok(()), |free| self.check_fits(settings, free))
    }

    fn check_fits(&self, settings: &Settings, free: u64) -> Result<()> {
        // The estimate includes the first communicator, which has its memory by now.
        let gpu = Some(free + if self.ranks > 1 { links::COMMUNICATOR_BYTES } else { 0 });
        let estimate = self.estimate_with(settings, self.rows.mean);
        if (Limits { gpu, ..Limits::default() }).excess(&estimate, 1.0 - MARGIN).is_none() {
            return Ok(());
        }
        bail!(
            "this run cannot fit: it needs about {} of a GPU, but only {} are free. See with nvidia-smi whether other \
             programs use it. {}",
            gib(estimate.peak_bytes + estimate.nccl_bytes.saturating_sub(links::COMMUNICATOR_BYTES)),
            gib(free),
            self.advice(settings, &Limits { gpu, ..self.limits })
        )
    }

    /// Fails if a CPU run has gone past `memory_limit`. A GPU's pool cannot.
    pub fn check_peak(&self, settings: &Settings) -> Result<()> {
        match settings.zero.memory_limit.zip(crate::host_peak_bytes()) {
            Some((limit, peak)) if !self.on_gpu && peak > limit => {
                bail!(
                    "the run has taken {}, past its limit of {}. {}",
                    gib(peak),
                    gib(limit),
                    self.advice_after_failure(settings)
                )
            }
            _ => Ok(()),
        }
    }

    /// Says what to do if `error` is that the GPU's memory ran out.
    pub fn explain(&self, error: Error, settings: &Settings) -> Error {
        if !is_out_of_memory(&error) {
            return error;
        }
        Error::Msg(format!("the GPU's memory ran out. {}", self.advice_after_failure(settings)))
    }

    /// The estimate for `failed` was too low, or others use the memory too, so this aims well below it.
    fn advice_after_failure(&self, failed: &Settings) -> String {
        let peak = self.estimate(failed).peak_bytes.min(self.limits.peak.unwrap_or(u64::MAX));
        let [safe, tight] = [8, 16].map(|parts| Limits { peak: Some(peak - peak / parts), ..self.limits });
        self.advice(failed, if self.fastest(failed, &safe).is_some() { &safe } else { &tight })
    }

    /// A sentence that says what would fit.
    fn advice(&self, given: &Settings, limits: &Limits) -> String {
        match self.fastest(given, limits) {
            Some(fitting) if self.estimate(given).activation_bytes.is_none() => {
                format!("Its state, at least, would fit with: {fitting}")
            }
            Some(fitting) => format!("It would fit with: {fitting}"),
            None => format!("No settings fit{}", self.last_resort(given)),
        }
    }

    fn last_resort(&self, given: &Settings) -> &'static str {
        match given.zero.disk_folder {
            Some(_) => ": lower --max-length, or use more ranks",
            None => ": allow offload to disk with --nvme-path, lower --max-length, or use more ranks",
        }
    }
}

#[cfg(not(feature = "cuda"))]
fn is_out_of_memory(_: &Error) -> bool {
    false
}

#[cfg(test)]
mod tests;
