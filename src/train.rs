//! `candle-zero train`.

use std::path::PathBuf;

use candle_core::{Error, Result};
use candle_zero_train::{Summary, TrainConfig, Trainer};
use clap::Args;
use indicatif::{HumanBytes, HumanCount};
use serde::Serialize;
use serde_json::{Value, json};

use crate::console::{Progress, print_result};
use crate::failure::Failure;
use crate::flags::{Compute, StepFlags, Type, count};
use crate::launch::Launch;

#[derive(Args, Serialize)]
pub struct Flags {
    /// A folder or a Hub id
    #[arg(long, alias = "model-name-or-path", value_name = "DIR_OR_HUB_ID")]
    model: String,
    /// JSON Lines with input_ids, messages, a prompt and a response, or text
    #[arg(long, value_name = "FILE")]
    data: PathBuf,
    /// Gets the trained model and metrics.jsonl; it must not hold a model already
    #[arg(long, value_name = "DIR")]
    output_dir: PathBuf,
    /// Start from random weights; the folder needs only config.json
    #[arg(long)]
    from_scratch: bool,
    /// [default: 3]
    #[arg(long, value_name = "N")]
    num_train_epochs: Option<f64>,
    /// Train for this many steps, in place of a number of epochs
    #[arg(long, value_name = "N", value_parser = count)]
    max_steps: Option<usize>,
    /// The type of the saved weights [default: the one trained in]
    #[arg(long, ignore_case = true)]
    save_dtype: Option<Type>,
    /// Check everything and print the resolved settings and a memory estimate; train nothing
    #[arg(long)]
    #[serde(skip)]
    dry_run: bool,
    /// Print the dry run as JSON
    #[arg(long, requires = "dry_run")]
    #[serde(skip)]
    json: bool,

    /// Take the rows in file order
    #[arg(long, help_heading = "Data")]
    no_shuffle: bool,
    /// Cut rows to this many tokens [default: the model's limit]
    #[arg(long, value_name = "TOKENS", value_parser = count, help_heading = "Data")]
    max_length: Option<usize>,
    /// Fill each row with samples up to --max-length; they do not see each other
    #[arg(long, help_heading = "Data")]
    packing: bool,
    /// The column of the prompts, if it has no usual name
    #[arg(long, value_name = "NAME", help_heading = "Data")]
    prompt_column: Option<String>,
    /// The column of the responses, if it has no usual name
    #[arg(long, value_name = "NAME", help_heading = "Data")]
    response_column: Option<String>,
    /// Rows to evaluate on after the last step
    #[arg(long, value_name = "FILE", help_heading = "Data")]
    eval_data: Option<PathBuf>,
    /// Evaluate every so many steps too
    #[arg(long, value_name = "N", value_parser = count, help_heading = "Data")]
    eval_steps: Option<usize>,
    /// Evaluate before the first step too
    #[arg(long, help_heading = "Data")]
    eval_on_start: bool,

    #[command(flatten)]
    #[serde(flatten)]
    compute: Compute,
    #[command(flatten)]
    #[serde(flatten)]
    step: StepFlags,
}

impl Flags {
    fn config(&self, launch: Launch) -> TrainConfig {
        if self.max_steps.is_some() && self.num_train_epochs.is_some() {
            tracing::warn!("--num-train-epochs has no effect: --max-steps sets the length of the run");
        }
        let mut config = TrainConfig::new(&self.model, &self.data, &self.output_dir);
        config.zero = self.step.zero_config(self.compute.dtype(launch.device), launch.ranks);
        config.model_options = self.compute.model_options(self.step.dropout);
        config.data_options.max_length = self.max_length;
        config.data_options.prompt_column = self.prompt_column.clone();
        config.data_options.response_column = self.response_column.clone();
        config.from_scratch = self.from_scratch;
        config.ranks = launch.ranks;
        config.batch_size = self.step.per_device_train_batch_size.unwrap_or(config.batch_size);
        config.accumulation = self.step.gradient_accumulation_steps.unwrap_or(config.accumulation);
        config.epochs = self.num_train_epochs.unwrap_or(config.epochs);
        config.max_steps = self.max_steps.map(|steps| steps as u64);
        config.shuffle = !self.no_shuffle;
        config.packing = self.packing;
        config.decay = self.step.decay();
        config.warmup_steps = self.step.warmup_steps;
        config.eval_data = self.eval_data.clone();
        config.eval_steps = self.eval_steps.map(|steps| steps as u64);
        config.eval_on_start = self.eval_on_start;
        config.profile = self.step.profile.clone();
        config.save_dtype = self.save_dtype.map(Into::into);
        config
    }
}

pub fn run(flags: Flags) -> std::result::Result<(), Failure> {
    let launch = Launch::new(flags.compute.device, flags.step.ranks).map_err(Failure::BadInput)?;
    let mut files = [&flags.data].into_iter().chain(&flags.eval_data);
    if let Some(stream) = files.find(|file| launch.has_processes() && file.exists() && !file.is_file()) {
        let message =
            format!("{} is not a regular file, but each GPU rank must read it: save it first", stream.display());
        return Err(Failure::BadInput(Error::Msg(message)));
    }
    let trainer = Trainer::new(flags.config(launch)).map_err(Failure::BadInput)?;
    if flags.dry_run {
        return print_dry_run(&flags, launch, &trainer).map_err(Failure::WhileRunning);
    }
    announce(launch, &trainer);
    let train = |group: candle_zero::Group| {
        let mut progress = (group.rank() == 0).then(|| Progress::new(trainer.total_steps()));
        let summary = trainer.run(group, |metrics| progress.iter_mut().for_each(|progress| progress.show(metrics)))?;
        progress.map(drop).map_or(Ok(()), |()| print_summary(&summary, trainer.config()))
    };
    launch.run(train).map_err(Failure::WhileRunning)
}

fn announce(launch: Launch, trainer: &Trainer) {
    let (config, blueprint) = (trainer.config(), trainer.blueprint());
    tracing::info!(
        "training {} of {} parameters ({}, {}) at stage {} on {} {} rank(s): {} steps of {} rows, from {} rows",
        HumanCount(blueprint.trainable_parameters() as u64),
        HumanCount(blueprint.parameters() as u64),
        trainer.implementation().name(),
        config.zero.dtype.as_str(),
        config.zero.stage as u8,
        launch.ranks,
        format!("{:?}", launch.device).to_uppercase(),
        trainer.total_steps(),
        config.global_batch(),
        trainer.rows(),
    );
}

fn print_summary(Summary { first_eval_loss, last, .. }: &Summary, config: &TrainConfig) -> Result<()> {
    if let Some(loss) = last.eval_loss {
        let before = first_eval_loss.map(|first| format!(" (before training: {first:.6})")).unwrap_or_default();
        print_result(format_args!("eval loss {loss:.6}{before}"))?;
    }
    print_result(format_args!("saved the model to {} after {} steps", config.output_dir.display(), last.step))
}

fn print_dry_run(flags: &Flags, launch: Launch, trainer: &Trainer) -> Result<()> {
    let (config, blueprint) = (trainer.config(), trainer.blueprint());
    let bytes = blueprint.state_bytes(launch.ranks);
    let resolved = json!({
        "device": launch.device,
        "ranks": launch.ranks,
        "stage": config.zero.stage as u8,
        "prefetch": config.zero.prefetch,
        "dtype": config.zero.dtype.as_str(),
        "save_dtype": config.save_dtype.unwrap_or(config.zero.dtype).as_str(),
        "implementation": trainer.implementation().name(),
        "per_device_train_batch_size": config.batch_size,
        "gradient_accumulation_steps": config.accumulation,
        "num_train_epochs": config.max_steps.is_none().then_some(config.epochs),
        "max_steps": trainer.total_steps(),
        "global_batch": config.global_batch(),
        "rows": trainer.rows(),
        "parameters": blueprint.parameters(),
        "trainable_parameters": blueprint.trainable_parameters(),
    });
    let sections = [serde_json::to_value(flags).map_err(Error::wrap)?, resolved];
    let mut settings: serde_json::Map<_, _> =
        sections.iter().filter_map(Value::as_object).flat_map(Clone::clone).collect();
    let memory = [
        ("weights", bytes.weights),
        ("gradients", bytes.gradients),
        ("optimizer", bytes.optimizer),
        ("total", bytes.total()),
    ];
    if flags.json {
        settings.insert("state_bytes_per_rank".to_owned(), memory.into_iter().collect());
        return print_result(Value::Object(settings));
    }
    for (name, value) in settings.iter().filter(|(_, value)| !value.is_null()) {
        print_result(format_args!("{name:30}{}", value.as_str().map_or(value.to_string(), str::to_owned)))?;
    }
    print_result("\nmemory of each rank, without activations")?;
    memory.iter().try_for_each(|(kind, bytes)| print_result(format_args!("{kind:30}{}", HumanBytes(*bytes as u64))))
}
