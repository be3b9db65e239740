//! `candle-zero bench`.

use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use candle_core::{Error, Result, bail};
use candle_zero::{Engine, Group, Lora, LrSchedule, Placement, Weights};
use candle_zero_kernels::mix;
use candle_zero_models::{ModelSpec, Quantize, Sample, Task};
use candle_zero_train::{
    Limits, Planner, Profile, RowTokens, Settings, TrainConfig, host_peak_bytes, peak_bytes, train_step,
};
use clap::Args;
use serde_json::{Map, Value, json};

use crate::console::print_result;
use crate::failure::Failure;
use crate::flags::values::count;
use crate::flags::{Compute, DeviceKind, Given, StepFlags};
use crate::launch::Launch;

const MAX_TOKENS: usize = 1 << 28;

#[derive(Args)]
pub struct Flags {
    /// A JSON file of workloads, such as benches/peers/workloads.json
    workloads: PathBuf,
    /// The workload to run
    name: String,
    /// A JSON object that overrides fields of the workload
    #[arg(long, value_name = "JSON", default_value = "{}")]
    set: String,
    /// Timed steps; the median is reported
    #[arg(long, value_name = "N", default_value_t = 5, value_parser = count)]
    steps: usize,
    /// Steps before those
    #[arg(long, value_name = "N", default_value_t = 2)]
    warmup: u16,
    /// On several CPU ranks: time the steps again with collectives slowed to take this share of the step
    #[arg(long, value_name = "SHARE")]
    slow_collectives: Option<f64>,
    /// After the steps, time a checkpoint, which is left in this new folder
    #[arg(long, value_name = "DIR")]
    save_to: Option<PathBuf>,
    #[command(flatten)]
    compute: Compute,
    #[command(flatten)]
    step: StepFlags,
}

/// What a workload keeps in host memory.
#[derive(Clone, Copy, serde::Deserialize)]
#[serde(rename_all = "lowercase")]
enum Offload {
    None,
    Optimizer,
    All,
}

#[derive(serde::Deserialize)]
#[serde(deny_unknown_fields)]
struct Workload {
    /// Of one rank's micro-batch.
    rows: NonZeroUsize,
    seq: NonZeroUsize,
    /// An encoder-decoder's target length.
    target: Option<NonZeroUsize>,
    accumulate: NonZeroUsize,
    recompute: bool,
    offload: Offload,
    device: Option<DeviceKind>,
    /// The rank of adapters on every projection.
    lora: Option<NonZeroUsize>,
    base: Option<Quantize>,
    config: Value,
}

impl Workload {
    fn tokens_a_row(&self) -> usize {
        self.seq.get().saturating_add(self.target.map_or(0, NonZeroUsize::get))
    }

    fn read(Flags { workloads, name, set, .. }: &Flags) -> Result<Self> {
        let in_file = |error: &dyn std::fmt::Display| Error::Msg(format!("{}: {error}", workloads.display()));
        let text = std::fs::read_to_string(workloads).map_err(|error| in_file(&error))?;
        let all: Map<String, Value> =
            serde_json::from_str(text.trim_start_matches('\u{feff}')).map_err(|error| in_file(&error))?;
        let Some(Value::Object(mut fields)) = all.get(name).cloned() else {
            let names: Vec<&str> = all.keys().map(String::as_str).collect();
            return Err(in_file(&format!("no workload is called {name}; there are {}", names.join(", "))));
        };
        fields.extend(serde_json::from_str::<Map<_, _>>(set).map_err(|error| Error::Msg(format!("--set: {error}")))?);
        serde_json::from_value(fields.into()).map_err(|error| in_file(&format!("{name}: {error}")))
    }
}

struct Bench<'a> {
    flags: &'a Flags,
    workload: Workload,
    launch: Launch,
    settings: Settings,
    spec: ModelSpec,
    weights: Weights,
    planner: Planner,
    limits: Limits,
    profile: Option<PathBuf>,
    /// Of all ranks and micro-batches.
    rows: usize,
    started: Instant,
}

impl<'a> Bench<'a> {
    fn new(flags: &'a Flags, given: &Given, mut workload: Workload, launch: Launch, started: Instant) -> Result<Self> {
        let mut run = TrainConfig::new("", "", "");
        (run.batch_size, run.accumulation) = (workload.rows.get(), workload.accumulate.get());
        [run.zero.offload_optimizer, run.zero.offload_weights] = match workload.offload {
            Offload::None => [Placement::Device; 2],
            Offload::Optimizer => [Placement::Host, Placement::Device],
            Offload::All => [Placement::Host; 2],
        };
        if let Some(rank) = workload.lora {
            // Experts are adapted only by name.
            let has_experts =
                ModelSpec::new(&workload.config, &run.model_options).is_ok_and(|own| own.routing().is_some());
            let named = ["q", "k", "v", "o", "gate", "up", "down"].map(|name| format!("{name}_proj")).to_vec();
            run.additions.lora.target_modules = if has_experts { named } else { vec![Lora::ALL_LINEAR.into()] };
            run.additions.lora.rank = Some(rank.get());
        }
        run.additions.quantize.format = workload.base;
        flags.step.apply(&mut run, &flags.compute, launch, given)?;
        run.zero.recompute |= workload.recompute && !given.has("gradient_checkpointing");
        run.adapt()?;
        let timed = flags.steps * (1 + usize::from(flags.slow_collectives.is_some()));
        let steps = usize::from(flags.warmup) + timed + usize::from(run.profile.is_some());
        run.zero.schedule = LrSchedule::new(run.decay, run.warmup_steps, steps as u64)?;
        let rows = run.global_batch();
        if rows.saturating_mul(workload.tokens_a_row()) > MAX_TOKENS {
            bail!("{}: a step can have at most {MAX_TOKENS} tokens", flags.name);
        }
        run.zero.lora = run.additions.lora.resolve(&mut workload.config)?;
        let spec = ModelSpec::new(&workload.config, &run.model_options)
            .map_err(|error| error.context(format!("the config of {}", flags.name)))?;
        if spec.is_encoder_decoder() != workload.target.is_some() {
            bail!("{}: the field target must be given for an encoder-decoder, and for no other model", flags.name);
        }
        if let Some(positions) = spec.max_length().filter(|&positions| workload.seq.get() > positions) {
            bail!("{}: seq is {}, but the model has {positions} positions", flags.name, workload.seq);
        }
        if flags.slow_collectives.is_some_and(|share| {
            !(0.01..=100.0).contains(&share) || launch.device != DeviceKind::Cpu || launch.ranks == 1
        }) {
            bail!("--slow-collectives takes a share from 0.01 to 100, and needs several CPU ranks");
        }
        if let Some(taken) = flags.save_to.as_ref().filter(|folder| folder.exists()) {
            bail!("--save-to needs a new folder, but {} exists already", taken.display());
        }
        run.profile.as_deref().map_or(Ok(()), Profile::check_path)?;
        let tokens = RowTokens::of([(workload.seq.get(), workload.target.map_or(0, NonZeroUsize::get))]);
        let limits = Limits::of_machine(&run.zero, run.on_gpu, run.ranks, run.host_memory_limit)?;
        let weights = run.additions.quantize.resolve(None)?.into_iter().fold(Weights::random(), Weights::quantized);
        let outline = spec.outline(&run.zero, &weights)?;
        let planner = Planner::new(outline, run.on_gpu, run.ranks, tokens, limits).with_links(run.links);
        let settings = planner.resolve(run.settings(), run.auto)?;
        Ok(Self {
            flags,
            workload,
            launch,
            settings,
            spec,
            weights,
            planner,
            limits,
            profile: run.profile,
            rows,
            started,
        })
    }

    fn random_sample(&self, key: u64) -> Sample {
        let tokens = |key, len: NonZeroUsize| -> Vec<u32> {
            (0..len.get() as u64).map(|at| (mix(key, at) % self.spec.vocab_size() as u64) as u32).collect()
        };
        let input_ids = tokens(key, self.workload.seq);
        let labels = self.workload.target.map_or_else(|| input_ids.clone(), |len| tokens(!key, len));
        let task = self.spec.task();
        let kinds = if let Task::TokenClassification { classes } = task { classes as u32 } else { u32::MAX };
        // About the 15% of the words that it is the custom to mask.
        let every = if task.masks_words() { 7 } else { 1 };
        let labels = labels.into_iter().enumerate().map(|(at, label)| (at % every == 0).then_some(label % kinds));
        let labels = if task.labels_samples() && !task.masks_words() { Vec::new() } else { labels.collect() };
        let class = task.classes().map(|classes| (key % classes as u64) as u32);
        Sample::new(input_ids, labels)
            .with_class(class)
            .with_value((task == Task::Regression).then_some((key % 5) as f32))
    }

    /// Training would wait for the two calls, and go on between them.
    fn time_save(&self, engine: &Engine, folder: &Path) -> Result<Value> {
        let group = engine.group();
        let room =
            self.limits.host_room(&self.planner.estimate(&self.settings), group.device().is_cuda(), group.size());
        let (peak_before, started) = (host_peak_bytes(), Instant::now());
        let saving = engine.save_checkpoint(folder, "", room)?;
        let (is_snapshot, copied) = (saving.is_snapshot(), started.elapsed());
        while !saving.is_written()? {
            std::thread::sleep(Duration::from_millis(10));
        }
        let written = started.elapsed();
        saving.finish()?;
        let total = started.elapsed();
        let growth = host_peak_bytes().zip(peak_before).map(|(after, before)| gib(after - before));
        Ok(json!({
            "snapshot": is_snapshot,
            "pause_s": (copied + total - written).as_secs_f64(),
            "total_s": total.as_secs_f64(),
            "host_growth_gib": growth.map(|own| group.max(own)).transpose()?,
        }))
    }

    fn run(&self, group: Group) -> Result<()> {
        let (flags, rows_each, rows) = (self.flags, self.settings.batch_size, self.rows);
        self.planner.check_free_memory(&self.settings, &group)?;
        let mut engine = Engine::new(self.settings.zero.clone(), group.clone())?;
        let model = engine.load(&self.weights, |vb| self.spec.build(vb))?;

        let (mut next_row, mut first_step_after) = (0, None);
        // Returns the step's seconds and loss.
        let mut step = || {
            let keys: Vec<u64> =
                (next_row..next_row + rows).map(|row| mix(self.settings.zero.seed, row as u64)).collect();
            next_row += rows;
            let before = Instant::now();
            let step = train_step(&mut engine, &model, &keys, rows_each, |&key| [(self.random_sample(key), key)])?;
            // The step returns while the update is still running. The host's part of it falls into the next step.
            group.device().synchronize()?;
            self.planner.check_peak(&self.settings)?;
            first_step_after.get_or_insert(self.started.elapsed().as_secs_f64());
            Ok((before.elapsed().as_secs_f64(), step.loss))
        };
        (0..flags.warmup).try_for_each(|_| step().map(drop))?;
        let (sent_before, warm_peak) = (group.bytes_sent(), gpu_peak(&group)?);
        let (step_s, loss) = median_of(flags.steps, &mut step)?;
        let bytes_sent = (group.bytes_sent() - sent_before) / flags.steps as u64;
        let slowed = flags.slow_collectives.map(|share| {
            group.slow_down(bytes_sent as f64 / (share * step_s))?;
            median_of(flags.steps, &mut step).map(|(seconds, _)| seconds)
        });
        let slowed_step_s = slowed.transpose()?;
        let profile = self.profile.as_ref().map(|_| Profile::record(group.device(), step));
        let profile = profile.transpose()?.map(|(_, profile)| profile);
        let phase_seconds = |phase| profile.as_ref().map(|profile| profile.phase_seconds(phase));

        let tokens = rows * self.workload.tokens_a_row();
        let largest_gib = |bytes: Option<u64>| bytes.map(|own| group.max(gib(own))).transpose();
        let peak = gpu_peak(&group)?;
        let mut result = json!({
            "workload": flags.name,
            "implementation": self.spec.implementation().name(),
            "ranks": group.size(),
            "step_s": step_s,
            "tokens_per_s": (tokens as f64 / step_s).round(),
            "loss": loss,
            "gpu_peak_gib": largest_gib(peak)?,
            "planned_peak_gib": gib(self.planner.estimate(&self.settings).peak_bytes),
            "gpu_growth_gib": largest_gib(peak.zip(warm_peak).map(|(peak, warm)| peak - warm))?,
            "host_peak_gib": largest_gib(host_peak_bytes())?,
            "first_step_after_s": first_step_after,
            "forward_s": phase_seconds("forward"),
            "backward_s": phase_seconds("backward"),
            "update_s": phase_seconds("update"),
            "computing_share": profile.as_ref().map(Profile::computing_share),
            "bytes_sent": bytes_sent,
            "slowed_step_s": slowed_step_s,
        });
        if let Some(folder) = &flags.save_to {
            result["save"] = self.time_save(&engine, folder)?;
        }
        if group.rank() > 0 {
            return Ok(());
        }
        if let Some((path, profile)) = self.profile.as_ref().zip(profile) {
            profile.write_trace(path)?;
            print_result(profile)?;
        }
        print_result(result)
    }
}

fn gib(bytes: u64) -> f64 {
    bytes as f64 / f64::from(1 << 30)
}

fn gpu_peak(group: &Group) -> Result<Option<u64>> {
    if group.device().is_cuda() { peak_bytes(group.device()) } else { Ok(Some(0)) }
}

/// The median seconds of `count` steps, at least one, and the last one's loss.
fn median_of(count: usize, step: &mut impl FnMut() -> Result<(f64, Option<f64>)>) -> Result<(f64, Option<f64>)> {
    let (mut seconds, losses): (Vec<f64>, Vec<_>) = (0..count).map(|_| step()).collect::<Result<_>>()?;
    seconds.sort_by(f64::total_cmp);
    Ok(((seconds[(count - 1) / 2] + seconds[count / 2]) / 2.0, losses[count - 1]))
}

pub fn run(flags: Flags, given: &Given) -> std::result::Result<(), Failure> {
    let started = Instant::now();
    let workload = Workload::read(&flags).map_err(Failure::BadInput)?;
    // A GPU's workload is never moved to the CPU unasked: one step could take hours.
    let device = flags.compute.device.or(workload.device).or(Some(DeviceKind::Cuda));
    let launch = Launch::new(device, flags.step.ranks).map_err(Failure::BadInput)?.with_timeout(flags.step.ddp_timeout);
    launch.meet().map_err(Failure::WhileRunning)?;
    let bench = Bench::new(&flags, given, workload, launch, started).map_err(Failure::BadInput)?;
    bench.launch.run(|group| bench.run(group).map_err(|error| bench.planner.explain(error, &bench.settings)))
}
