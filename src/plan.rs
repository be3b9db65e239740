//! `candle-zero plan`.

use std::path::PathBuf;

use candle_core::{Error, Result, bail};
use candle_zero::{Placement, Stage};
use candle_zero_models::{ModelSource, ModelSpec};
use candle_zero_train::{
    Dataset, Estimate, Limits, ObjectiveKind, Planner, Prepared, RowTokens, Settings, TrainConfig,
};
use clap::Args;
use indicatif::HumanBytes;
use serde_json::{Value, json};

use crate::console::print_result;
use crate::failure::Failure;
use crate::flags::values::{PLACEMENTS, count, word_of};
use crate::flags::{DeviceKind, Given, RunFlags};
use crate::launch::Launch;

/// Of a row, when neither data nor a length is given.
const ASSUMED_TOKENS: usize = 2048;

#[derive(Args)]
pub struct Flags {
    /// A folder or a Hub id; only config.json is read, and with --data the tokenizer
    #[arg(long, alias = "model-name-or-path", value_name = "DIR_OR_HUB_ID")]
    model: String,
    /// Take the rows' lengths from these files
    #[arg(long, value_name = "FILE", num_args = 1..)]
    data: Vec<PathBuf>,
    /// The tokens of an encoder-decoder's target [default: as many as its input]
    #[arg(long, value_name = "TOKENS", value_parser = count, conflicts_with = "data")]
    max_target_length: Option<usize>,
    /// Plan for hosts with so many ranks each [default: all on one, or the launcher's]
    #[arg(long, value_name = "RANKS", value_parser = count)]
    ranks_per_host: Option<usize>,
    /// Print JSON
    #[arg(long)]
    json: bool,
    /// Taken so that a `train` command can be planned as it is
    #[arg(long, hide = true)]
    output_dir: Option<PathBuf>,
    #[command(flatten)]
    run: RunFlags,
}

pub fn run(flags: Flags, given: &Given) -> std::result::Result<(), Failure> {
    let plan = Plan::new(&flags, given).map_err(Failure::BadInput)?;
    if flags.json { plan.print_json() } else { plan.print_tables() }.map_err(Failure::WhileRunning)
}

struct Plan {
    planner: Planner,
    settings: Settings,
    launch: Launch,
    rows: RowTokens,
}

fn row_tokens(flags: &Flags, config: &TrainConfig, data: Option<&Dataset>, spec: &ModelSpec) -> Result<RowTokens> {
    let has_target = spec.is_encoder_decoder();
    if flags.max_target_length.is_some() && !has_target {
        bail!("--max-target-length is for an encoder-decoder: this model's answers are part of --max-length");
    }
    if let Some(data) = data {
        return Ok(RowTokens::of((0..data.len()).map(|row| data.tokens(row..row + 1, has_target))));
    }
    let input = config.data_options.max_length.unwrap_or(ASSUMED_TOKENS);
    let input = input.min(spec.max_length().filter(|_| !config.packing).unwrap_or(input));
    Ok(RowTokens::of([(input, if has_target { flags.max_target_length.unwrap_or(input) } else { 0 })]))
}

impl Plan {
    fn new(flags: &Flags, given: &Given) -> Result<Self> {
        let (device, ranks) = (flags.run.compute.device, flags.run.step.ranks);
        // A plan for GPUs can be made where there are none.
        let as_if_gpus = |error| {
            let cpu = Launch::new(Some(DeviceKind::Cpu), ranks)?;
            if device.is_none() {
                tracing::warn!("this plans for GPUs, although {}", crate::failure::message(&error));
            }
            Result::Ok(Launch { device: DeviceKind::Cuda, ..cpu })
        };
        let launch = Launch::new(device, ranks).or_else(as_if_gpus)?;
        let mut config = TrainConfig::new(&flags.model, "", "");
        flags.run.step.apply(&mut config, &flags.run.compute, launch, given)?;
        flags.run.step.note_idle_links(&mut config, true);
        let ranks_here = flags.ranks_per_host.unwrap_or(launch.ranks);
        if ranks_here > launch.ranks {
            bail!("--ranks-per-host is {ranks_here}, but there are only {} rank(s): give --ranks", launch.ranks);
        }
        let mut limits = match config.auto {
            true => Limits::of_machine(&config.zero, config.on_gpu, ranks_here, config.host_memory_limit)?,
            false => {
                // Only a run needs a folder for its disk offload.
                config.zero.disk_folder.get_or_insert_default();
                // The plan may be for another machine, so only the given limits count.
                let mut limits = Limits::default();
                (limits.peak, limits.host) = (config.zero.memory_limit, config.host_memory_limit);
                limits
            }
        };
        limits.ranks_per_host = flags.ranks_per_host.or(limits.ranks_per_host);
        config.adapt()?;
        config.data = flags.data.clone();
        let ModelSource { folder, spec, weights, lora, .. } = config.open_model(false)?;
        config.zero.lora = lora;
        Prepared::check(&config, &spec)?;
        let load = || Dataset::load_all(&flags.data, &folder, &config.data_options);
        let (data, objective) =
            ((!flags.data.is_empty() && !config.packing).then(load).transpose()?, config.alignment.objective);
        let stored = data.as_ref().and_then(Dataset::stored_completions);
        let prepare = || Prepared::open(&config, (&spec, &weights, data.as_ref().map(|_| &folder)), stored, false);
        let prepared = (objective != ObjectiveKind::Sft).then(prepare).transpose()?;
        let rows = row_tokens(flags, &config, data.as_ref(), &spec)?;
        let (rows, longest) = match (&prepared, &data) {
            (Some(prepared), Some(data)) => candle_zero_train::row_tokens(data, prepared, &config, &spec),
            // Without data, a pair's answers are taken to share nothing.
            (Some(prepared), None) => {
                let row = rows.longest.0 * if objective.takes_pairs() { 2 } else { 1 };
                (RowTokens::of([(prepared.tokens_a_unit(row, &config), 0)]), row)
            }
            (None, _) => (rows, 0),
        };
        let outline = spec.outline(&config.zero, &weights)?;
        let planner = Planner::new(outline, config.on_gpu, launch.ranks, rows, limits).with_links(config.links);
        let planner = prepared.iter().try_fold(planner, |planner, own| own.planned(planner, &config, longest))?;
        let settings = match planner.resolve(config.settings(), config.auto) {
            Err(too_large) if !config.auto => {
                tracing::warn!("{}", crate::failure::message(&too_large));
                config.settings()
            }
            resolved => resolved?,
        };
        Ok(Self { settings, planner, launch, rows })
    }

    /// The given batch and recompute under each stage and placement.
    fn alternatives(&self) -> Vec<(Settings, Estimate)> {
        use Placement::{Device, Disk, Host};
        let Self { planner, settings: given, launch, .. } = self;
        let mut all = Vec::new();
        for stage in Stage::ALL.into_iter().filter(|&stage| launch.ranks > 1 || stage == Stage::Weights) {
            for (optimizer, weights) in [(Device, Device), (Host, Device), (Host, Host), (Disk, Device), (Disk, Disk)] {
                if (launch.device == DeviceKind::Cuda || optimizer != Host)
                    && (weights == Device || stage == Stage::Weights)
                {
                    let mut settings = given.clone();
                    let zero = &mut settings.zero;
                    (zero.stage, zero.offload_optimizer, zero.offload_weights, zero.offload_share) =
                        (stage, optimizer, weights, 1.0);
                    all.push((settings.clone(), planner.estimate(&settings)));
                }
            }
        }
        all
    }

    fn print_json(&self) -> Result<()> {
        let Self { planner, settings, .. } = self;
        let describe = |settings: &Settings, estimate: Estimate| {
            let mut fields = serde_json::to_value(estimate).map_err(Error::wrap)?;
            fields["stage"] = json!(settings.zero.stage as u8);
            fields["offload_optimizer"] = json!(word_of(PLACEMENTS, &settings.zero.offload_optimizer));
            fields["offload_param"] = json!(word_of(PLACEMENTS, &settings.zero.offload_weights));
            let time = planner.time(settings);
            (fields["step_s"], fields["exposed_s"]) = (json!(time.step_s), json!(time.exposed_s));
            fields["flags"] = json!(settings.to_string());
            Result::<Value>::Ok(fields)
        };
        let mut plan = describe(settings, planner.estimate(settings))?;
        plan["parameters"] = json!(planner.blueprint().parameters());
        plan["trainable_parameters"] = json!(planner.blueprint().trainable_parameters());
        plan["alternatives"] = self.alternatives().iter().map(|(s, e)| describe(s, *e)).collect::<Result<_>>()?;
        print_result(plan)
    }

    fn print_tables(&self) -> Result<()> {
        let Self { planner, settings, launch, rows } = self;
        let (input, target) = rows.longest;
        let target = if target > 0 { format!(" and {target}") } else { String::new() };
        print_result(format_args!("{} rank(s), rows of up to {input}{target} tokens, {settings}\n", launch.ranks))?;
        print_estimate(&planner.estimate(settings))?;
        let (time, on) =
            (planner.time(settings), if launch.device == DeviceKind::Cuda { "H100s" } else { "a few cores" });
        let waiting = format!(", and waits {:.0}% of that for collectives", 100.0 * time.exposed_s / time.step_s);
        print_result(format_args!(
            "\nOn {on} a step takes about {:.2} s{}.",
            time.step_s,
            if launch.ranks > 1 { &waiting } else { "" }
        ))?;
        print_result(format_args!(
            "\n{:6}{:10}{:8}{:>12}{:>12}{:>12}",
            "stage", "optimizer", "param", "peak", "host", "disk"
        ))?;
        self.alternatives().iter().try_for_each(|(Settings { zero, .. }, estimate)| {
            let [peak, host, disk] = [estimate.peak_bytes, estimate.host_bytes, estimate.disk_bytes]
                .map(|bytes| HumanBytes(bytes).to_string());
            let (optimizer, weights) =
                (word_of(PLACEMENTS, &zero.offload_optimizer), word_of(PLACEMENTS, &zero.offload_weights));
            print_result(format_args!("{:<6}{optimizer:10}{weights:8}{peak:>12}{host:>12}{disk:>12}", zero.stage as u8))
        })
    }
}

/// One rank's memory by kind and place, and the run's totals.
pub fn print_estimate(estimate: &Estimate) -> Result<()> {
    let row = |name: &str, cells: [String; 3]| {
        print_result(format_args!("{name:24}{:>12}{:>12}{:>12}", cells[0], cells[1], cells[2]))
    };
    let human = |bytes: u64| HumanBytes(bytes).to_string();
    row("each rank", ["device", "host", "disk"].map(str::to_owned))?;
    let state = estimate.state_bytes;
    for (kind, bytes) in [("weights", state.weights), ("gradients", state.gradients), ("optimizer", state.optimizer)] {
        row(kind, [bytes.device, bytes.host, bytes.disk].map(human))?;
    }
    row("activations", [estimate.activation_bytes.map_or("unknown".to_owned(), human), String::new(), String::new()])?;
    row("peak, host, disk in all", [estimate.peak_bytes, estimate.host_bytes, estimate.disk_bytes].map(human))?;
    match estimate.nccl_bytes {
        0 => Ok(()),
        bytes => row("NCCL, beside the peak", [human(bytes), String::new(), String::new()]),
    }
}
