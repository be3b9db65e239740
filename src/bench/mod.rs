//! `candle-zero bench`.

mod workload;

use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use candle_core::{Result, bail};
use candle_zero::{Engine, Group, LrSchedule, Weights};
use candle_zero_kernels::mix;
use candle_zero_models::ModelSpec;
use candle_zero_train::{
    Aligner, Limits, Links, ObjectiveKind, Planner, Prepared, Profile, RowTokens, Settings, TrainConfig,
    host_peak_bytes, peak_bytes, train_step,
};
use clap::Args;
use serde_json::{Value, json};

use self::workload::Workload;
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
    /// Play rank 0 of so many, alone: with its memory and kernels, and collectives that take the stated links' time
    #[arg(long, value_name = "RANKS", value_parser = count, conflicts_with_all = ["ranks", "slow_collectives", "save_to"])]
    rehearse: Option<usize>,
    /// The ranks of each host in a rehearsal
    #[arg(long, value_name = "RANKS", default_value_t = 8, value_parser = count, requires = "rehearse")]
    ranks_per_host: usize,
    /// After the steps, time a checkpoint, which is left in this new folder
    #[arg(long, value_name = "DIR")]
    save_to: Option<PathBuf>,
    #[command(flatten)]
    compute: Compute,
    #[command(flatten)]
    step: StepFlags,
}

struct Bench<'a> {
    flags: &'a Flags,
    workload: Workload,
    launch: Launch,
    settings: Settings,
    /// With the run's other settings, unless the training is supervised.
    objective: Option<(Prepared, TrainConfig)>,
    spec: ModelSpec,
    weights: Weights,
    planner: Planner,
    limits: Limits,
    links: Links,
    profile: Option<PathBuf>,
    /// Of all ranks and micro-batches.
    rows: usize,
    steps: usize,
    started: Instant,
}

impl<'a> Bench<'a> {
    fn new(flags: &'a Flags, given: &Given, mut workload: Workload, launch: Launch, started: Instant) -> Result<Self> {
        let mut run = TrainConfig::new("", "", "");
        workload.apply(&mut run)?;
        let ranks = flags.rehearse.unwrap_or(launch.ranks);
        flags.step.apply(&mut run, &flags.compute, Launch { ranks, ..launch }, given)?;
        flags.step.note_idle_links(&mut run, flags.rehearse.is_some());
        run.zero.recompute |= workload.recompute && !given.has("gradient_checkpointing");
        run.adapt()?;
        // The slowed and the profiled steps come after the schedule's end, so that they do not change the loss.
        let scheduled = usize::from(flags.warmup) + flags.steps;
        run.zero.schedule = LrSchedule::new(run.decay, run.warmup_steps, scheduled as u64)?;
        let slowed = flags.slow_collectives.map_or(0, |_| flags.steps);
        let steps = scheduled + slowed + usize::from(run.profile.is_some() || flags.rehearse.is_some());
        let rows = run.global_batch();
        if rows.saturating_mul(workload.tokens_a_row()) > MAX_TOKENS {
            bail!("{}: a step can have at most {MAX_TOKENS} tokens", flags.name);
        }
        if run.alignment.objective != workload.objective.unwrap_or_default() {
            bail!(
                "give the objective as a field of the workload, with the tokens of its prompt: --set '{{\"objective\": \"dpo\", \"prompt\": 512}}'"
            );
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
        let mut limits = Limits::of_machine(&run.zero, run.on_gpu, launch.ranks, run.host_memory_limit)?;
        if flags.rehearse.is_some() {
            if launch.ranks > 1 || run.zero.expert_parallel > 1 || workload.objective.is_some() {
                bail!("--rehearse plays one rank of supervised training, without a launcher or expert parallelism");
            }
            // The host's other ranks are not there to take its memory.
            let per_host = flags.ranks_per_host.min(ranks);
            let for_all = |bytes: Option<u64>| bytes.map(|own| own.saturating_mul(per_host as u64));
            (limits.host, limits.pinned, limits.disk) =
                (run.host_memory_limit.or(for_all(limits.host)), for_all(limits.pinned), for_all(limits.disk));
            limits.ranks_per_host = Some(per_host);
        }
        let weights = run.additions.quantize.resolve(None)?.into_iter().fold(Weights::random(), Weights::quantized);
        let outline = spec.outline(&run.zero, &weights)?;
        let kind = run.alignment.objective;
        if (kind == ObjectiveKind::Reward) != spec.is_scorer() {
            bail!("{}: the objective reward goes with the config of a reward model, and no other does", flags.name);
        }
        Prepared::check(&run, &spec)?;
        let prepared = (kind != ObjectiveKind::Sft)
            .then(|| Prepared::open(&run, (&spec, &weights, None), None, false))
            .transpose()?;
        let of_unit = |own: &Prepared| {
            own.tokens_a_unit(Aligner::tokens_of(&workload.random_example(&spec, kind, 0).samples, &spec, &run), &run)
        };
        let tokens =
            (prepared.as_ref().map_or(workload.seq.get(), of_unit), workload.target.map_or(0, NonZeroUsize::get));
        let planner =
            Planner::new(outline, run.on_gpu, run.ranks, RowTokens::of([tokens]), limits).with_links(run.links);
        let planner =
            prepared.iter().try_fold(planner, |planner, own| own.planned(planner, &run, workload.prompt_tokens()))?;
        let settings = planner.resolve(run.settings(), run.auto)?;
        (run.zero, run.batch_size, run.accumulation) =
            (settings.zero.clone(), settings.batch_size, settings.accumulation);
        Ok(Self {
            flags,
            workload,
            launch,
            settings,
            spec,
            weights,
            planner,
            limits,
            profile: run.profile.clone(),
            links: run.links,
            objective: prepared.map(|own| (own, run)),
            rows,
            steps,
            started,
        })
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
        let (links, per_host) = (self.links, self.limits.ranks_per_host.unwrap_or(1));
        let group = match flags.rehearse {
            Some(ranks) => {
                Group::rehearsal(group.device(), ranks, move |members| links.of_group(members, ranks, per_host))?
            }
            None => group,
        };
        self.planner.check_free_memory(&self.settings, &group)?;
        let keys_of = |step: usize, rows: usize| {
            Vec::from_iter((step * rows..).take(rows).map(|row| mix(self.settings.zero.seed, row as u64)))
        };
        let examples = |step: usize, (prepared, run): &(Prepared, TrainConfig)| {
            let keys = keys_of(step, prepared.rows_a_step(run)).into_iter();
            Vec::from_iter(keys.map(|key| self.workload.random_example(&self.spec, run.alignment.objective, key)))
        };
        let start = |own| -> Result<_> {
            let (prepared, run): &(Prepared, TrainConfig) = own;
            Ok((Aligner::start(prepared, run, &group, (0..self.steps).map(|step| examples(step, own)))?, own))
        };
        let mut aligner = self.objective.as_ref().map(start).transpose()?;
        let mut engine = Engine::new(self.settings.zero.clone(), group.clone())?;
        let model = engine.load(&self.weights, |vb| self.spec.build(vb))?;

        let (mut done, mut first_step_after, mut sampling_rates) = (0, None, Vec::new());
        // Returns the step's seconds and loss.
        let mut step = || {
            let before = Instant::now();
            let step = match &mut aligner {
                Some((aligner, own)) => {
                    let (step, scores) = aligner.step(&mut engine, &model, examples(done, own), done as u64)?;
                    sampling_rates.extend(scores.get("sampled_tokens_per_s").copied());
                    step
                }
                None => {
                    let sample = |&key: &u64| [(self.workload.random_sample(&self.spec, key), key)];
                    train_step(&mut engine, &model, &keys_of(done, rows), rows_each, sample)?
                }
            };
            done += 1;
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
        let is_profiled = self.profile.is_some() || flags.rehearse.is_some();
        let profile = is_profiled.then(|| Profile::record(group.device(), step));
        let profile = profile.transpose()?.map(|(_, profile)| profile);
        let phase_seconds = |phase| profile.as_ref().map(|profile| profile.phase_seconds(phase));

        let sides = 1 + usize::from(self.workload.objective.is_some_and(ObjectiveKind::takes_pairs));
        let tokens = rows * sides * self.workload.tokens_a_row();
        let largest_gib = |bytes: Option<u64>| bytes.map(|own| group.max(gib(own))).transpose();
        let (peak, planned) = (gpu_peak(&group)?, self.planner.time(&self.settings));
        let mut result = json!({
            "workload": flags.name,
            "implementation": self.spec.implementation().name(),
            "ranks": group.size(),
            "step_s": step_s,
            "tokens_per_s": (tokens as f64 / step_s).round(),
            "sampled_tokens_per_s": sampling_rates.get(usize::from(flags.warmup) + flags.steps - 1).map(|rate| rate.round()),
            "loss": loss.filter(|_| flags.rehearse.is_none()),
            "rehearsal": flags.rehearse.is_some(),
            "flags": self.settings.to_string(),
            "planned_step_s": planned.step_s,
            "planned_exposed_share": planned.exposed_s / planned.step_s,
            "exposed_share": profile.as_ref().map(Profile::exposed_share),
            "planned_nccl_gib": gib(self.planner.estimate(&self.settings).nccl_bytes),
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
        if let Some(ranks) = flags.rehearse {
            tracing::info!(
                "this was a rehearsal: one rank ran, and took its {} peers' links for {}",
                ranks - 1,
                links.describe(ranks, per_host)
            );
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
    let launch = Launch::new(device, flags.rehearse.map(|_| 1).or(flags.step.ranks))
        .map_err(Failure::BadInput)?
        .with_timeout(flags.step.ddp_timeout);
    launch.meet().map_err(Failure::WhileRunning)?;
    let bench = Bench::new(&flags, given, workload, launch, started).map_err(Failure::BadInput)?;
    bench.launch.run(|group| bench.run(group).map_err(|error| bench.planner.explain(error, &bench.settings)))
}
