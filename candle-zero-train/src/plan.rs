//! What a run will take, and which settings are the fastest that fit.

use std::fmt;

use candle_core::{Error, Result, bail};
use candle_zero::{Blueprint, Placement, Stage, StateBytes, ZeroConfig};
use candle_zero_models::{Load, ModelSpec};

use crate::machine::{Limits, gib};

/// How far an estimate may be from the truth. A choice leaves this much room, and a refusal needs this much excess.
const MARGIN: f64 = 0.05;
/// The steps in which `fastest` tries the offloaded share.
const SHARES: u32 = 20;
/// What a CPU rank takes beside its tensors: code that has not run yet, stacks, the GEMM's packing buffers.
const CPU_RANK_BYTES: u64 = 8 << 20;
/// cuBLAS's workspace, and the pool's rounding.
const GPU_BASE_BYTES: u64 = 96 << 20;
/// A process that has loaded CUDA's libraries.
const GPU_HOST_BASE_BYTES: u64 = 600 << 20;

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

impl fmt::Display for Settings {
    /// As flags of the command.
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { zero, batch_size, accumulation } = self;
        write!(
            out,
            "--stage {} --per-device-train-batch-size {batch_size} --gradient-accumulation-steps {accumulation}",
            zero.stage as u8
        )?;
        if zero.recompute {
            write!(out, " --gradient-checkpointing")?;
        }
        for (flag, place) in [("optimizer", zero.offload_optimizer), ("param", zero.offload_weights)] {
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
    /// The host's memory, for all ranks.
    pub host_bytes: u64,
    /// The disk, for all ranks.
    pub disk_bytes: u64,
    /// One rank's activations at their most. `None` for a stock model: they are then missing from the peak.
    pub activation_bytes: Option<u64>,
    /// One rank's model state.
    pub state_bytes: StateBytes,
}

/// A model on a machine.
#[derive(Clone)]
pub struct Planner {
    spec: ModelSpec,
    blueprint: Blueprint,
    on_gpu: bool,
    ranks: usize,
    rows: RowTokens,
    limits: Limits,
    /// What this process holds already: its code and libraries, and perhaps a dataset.
    process_bytes: u64,
}

impl Planner {
    /// For `ranks` ranks, all on this host.
    pub fn new(
        spec: ModelSpec,
        blueprint: Blueprint,
        on_gpu: bool,
        ranks: usize,
        rows: RowTokens,
        limits: Limits,
    ) -> Self {
        let process_bytes = crate::memory::kibibyte_field("/proc/self/status", "VmRSS:").unwrap_or(0);
        Self { spec, blueprint, on_gpu, ranks, rows, limits, process_bytes }
    }

    /// The model.
    pub fn spec(&self) -> &ModelSpec {
        &self.spec
    }

    /// Its tensors.
    pub fn blueprint(&self) -> &Blueprint {
        &self.blueprint
    }

    /// What `settings` take when a micro-batch has nothing but the longest rows.
    pub fn estimate(&self, settings: &Settings) -> Estimate {
        self.estimate_with(settings, self.rows.longest)
    }

    /// When all of a micro-batch's rows but one have `others` tokens.
    fn estimate_with(
        &self,
        Settings { zero, batch_size, accumulation }: &Settings,
        others: (usize, usize),
    ) -> Estimate {
        let tokens = |longest: usize, others: usize| {
            (longest as u64).saturating_add((others as u64).saturating_mul(*batch_size as u64 - 1)).min(1 << 32)
        };
        let (input_tokens, target_tokens) =
            (tokens(self.rows.longest.0, others.0), tokens(self.rows.longest.1, others.1));
        let known = self.spec.activations(&Load {
            input_tokens,
            target_tokens,
            dtype: zero.dtype,
            recompute: zero.recompute,
            on_gpu: self.on_gpu,
        });
        let (activations, state) =
            (known.unwrap_or_default(), self.blueprint.state_bytes(zero, self.ranks, *accumulation));

        // Activations are at their most as the backward begins, and gradients as it ends.
        let most = activations.kept + activations.head.max(activations.layer);
        let passing = (state.early_gradients + most).max(state.gradients.device + activations.last_layer);
        let device = state.weights.device + state.optimizer.device + passing;
        let (kinds, ranks) = ([state.weights, state.gradients, state.optimizer], self.ranks as u64);
        let host = kinds.iter().map(|kind| kind.host).sum::<u64>();
        let host_bytes = match self.on_gpu {
            true => ranks * (host + GPU_HOST_BASE_BYTES),
            false => self.process_bytes + ranks * (device + host + CPU_RANK_BYTES),
        };
        Estimate {
            peak_bytes: if self.on_gpu { device + GPU_BASE_BYTES } else { host_bytes },
            host_bytes,
            disk_bytes: ranks * kinds.iter().map(|kind| kind.disk).sum::<u64>(),
            activation_bytes: known.map(|_| most),
            state_bytes: state,
        }
    }

    /// With `auto`, the fastest settings that fit; without, `given`, unless they cannot fit.
    pub fn resolve(&self, given: Settings, auto: bool) -> Result<Settings> {
        let limits = &self.limits;
        if auto {
            if self.estimate(&given).activation_bytes.is_none() {
                bail!(
                    "--auto cannot choose for a stock model, whose activations it does not know: give the settings yourself"
                );
            }
            if limits.peak.is_none() {
                bail!("--auto cannot tell how much memory a rank has: give --memory-limit");
            }
            let Some(chosen) = self.fastest(&given, limits) else {
                bail!("no settings fit {limits}{}", self.last_resort(&given))
            };
            tracing::info!("--auto chose {chosen}, for a peak of about {}", gib(self.estimate(&chosen).peak_bytes));
            return Ok(chosen);
        }
        match limits.excess(&self.estimate_with(&given, self.rows.mean), 1.0 - MARGIN) {
            Some(excess) => bail!("this run cannot fit: {excess}. {}", self.advice(&given, limits)),
            None => Ok(given),
        }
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
        if !error.to_string().contains("OUT_OF_MEMORY") {
            return error;
        }
        Error::Msg(format!("the GPU's memory ran out. {}", self.advice_after_failure(settings)))
    }

    /// The estimate for `failed` was too low, or others use the memory too, so this aims well below it.
    fn advice_after_failure(&self, failed: &Settings) -> String {
        let peak = self.estimate(failed).peak_bytes.min(self.limits.peak.unwrap_or(u64::MAX));
        self.advice(failed, &Limits { peak: Some(peak / 8 * 7), ..self.limits })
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

    /// Among all that keep the global batch.
    fn fastest(&self, given: &Settings, limits: &Limits) -> Option<Settings> {
        let rows = given.batch_size.saturating_mul(given.accumulation);
        let stages = if self.ranks == 1 { &[Stage::Weights][..] } else { &Stage::ALL };
        let away = [(Placement::Host, self.on_gpu), (Placement::Disk, given.zero.disk_folder.is_some())];
        let away: Vec<Placement> = away.into_iter().filter_map(|(place, usable)| usable.then_some(place)).collect();
        let mut placements = vec![(Placement::Device, Placement::Device, 1.0)];
        for &optimizer in &away {
            for &weights in [Placement::Device].iter().chain(&away) {
                placements.extend((1..=SHARES).map(|share| (optimizer, weights, f64::from(share) / f64::from(SHARES))));
            }
        }
        let mut candidates = Vec::new();
        for batch_size in (1..=rows.min(1 << 16)).filter(|size| rows.is_multiple_of(*size)) {
            for (&stage, recompute) in stages.iter().flat_map(|stage| [(stage, false), (stage, true)]) {
                for &(offload_optimizer, offload_weights, offload_share) in &placements {
                    let mut zero = given.zero.clone();
                    (zero.stage, zero.recompute, zero.offload_share) = (stage, recompute, offload_share);
                    (zero.offload_optimizer, zero.offload_weights) = (offload_optimizer, offload_weights);
                    if stage == Stage::Weights || offload_weights == Placement::Device {
                        candidates.push(Settings { zero, batch_size, accumulation: rows / batch_size });
                    }
                }
            }
        }
        candidates.sort_by(|a, b| self.seconds(a).total_cmp(&self.seconds(b)));
        candidates.into_iter().find(|settings| limits.excess(&self.estimate(settings), 1.0 + MARGIN).is_none())
    }

    /// A step's time, roughly, from the rates of an H100's host or of a few cores. Only the order of the results counts.
    fn seconds(&self, Settings { zero, batch_size, accumulation }: &Settings) -> f64 {
        const PEER_LINK: f64 = 100e9;
        // Operations a second, the tokens at which a micro-batch reaches half of that, and bytes a second.
        let (rate, half_speed_tokens, memory) = if self.on_gpu { (600e12, 512.0, 3e12) } else { (100e9, 32.0, 20e9) };
        let (all, trained) = (self.blueprint.parameters() as f64, self.blueprint.trainable_parameters() as f64);
        let (passes, ranks, size) = (*accumulation as f64, self.ranks as f64, zero.dtype.size_in_bytes() as f64);
        let tokens = *batch_size as f64 * (self.rows.mean.0 + self.rows.mean.1) as f64;
        let compute = (if zero.recompute { 7.6 } else { 6.0 }) * all * (tokens + half_speed_tokens) / rate
            + 8.0 * trained / memory;
        let sent = match zero.stage {
            Stage::Replicated | Stage::Optimizer if zero.offload_optimizer == Placement::Device => {
                4.0 * trained + size * all
            }
            Stage::Weights => passes * (4.0 * trained + 2.0 * size * all),
            _ => passes * 4.0 * trained + size * all,
        };
        // Bytes a second to the device, and of the update's reads and writes.
        let speeds = |place| match place {
            Placement::Device => (f64::INFINITY, f64::INFINITY),
            Placement::Host => (27e9, 110e9),
            _ => (2e9, 2e9),
        };
        let (optimizer, weights, share) =
            (speeds(zero.offload_optimizer), speeds(zero.offload_weights), zero.offload_share);
        let gradient_size = if passes * ranks == 1.0 { size } else { 4.0 };
        let copies = share * (gradient_size * trained / optimizer.0 + 2.0 * size * all / weights.0) / ranks;
        let copies_of_state = if zero.stage == Stage::Replicated { ranks } else { 1.0 };
        // Most of what overlaps is hidden; the rest makes less traffic win among equals.
        let overlapped = compute.max(copies) + 0.1 * copies;
        passes * overlapped
            + 0.3 * sent * (ranks - 1.0) / ranks / PEER_LINK
            + 28.0 * trained * copies_of_state * (share / optimizer.1 + 1.0 / (memory * ranks))
    }
}
