//! `candle-zero train`.

use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering};

use candle_core::Result;
use candle_zero_train::{Monitor, ObjectiveKind, Summary, TrainConfig, Trainer};
use clap::Args;
use indicatif::HumanCount;
use serde::Serialize;

use crate::console::{Progress, print_result};
use crate::failure::Failure;
use crate::flags::{Given, RunFlags};
use crate::launch::Launch;
use crate::trackers::{self, Trackers};
use crate::{push, resolved, signals};

#[derive(Args, Serialize)]
pub struct Flags {
    /// A folder or a Hub id
    #[arg(long, alias = "model-name-or-path", value_name = "DIR_OR_HUB_ID")]
    model: String,
    /// Files (JSON, CSV, TSV, xlsx, Parquet, Arrow, text), folders, zip archives or datasets of the Hub; each may end in :subset=NAME,split=NAME,revision=NAME,weight=X
    #[arg(long, value_name = "FILE", required = true, num_args = 1..)]
    #[serde(skip)]
    data: Vec<PathBuf>,
    /// Gets the trained model and metrics.jsonl; it must not hold a model already
    #[arg(long, value_name = "DIR")]
    output_dir: PathBuf,
    /// Check everything and print the resolved settings and a memory estimate; train nothing
    #[arg(long)]
    #[serde(skip)]
    dry_run: bool,
    /// Print the dry run as JSON
    #[arg(long, requires = "dry_run")]
    #[serde(skip)]
    json: bool,
    /// Also send the settings and metrics to MLflow, at MLFLOW_TRACKING_URI, or to Weights & Biases; TensorBoard's events are always written
    #[arg(long, ignore_case = true, value_name = "TRACKER", value_parser = trackers::NAMES, num_args = 1.., value_delimiter = ',')]
    #[serde(skip)]
    report_to: Vec<String>,
    /// The run's name there [default: the output folder's]
    #[arg(long, value_name = "TEXT")]
    #[serde(skip)]
    run_name: Option<String>,
    #[command(flatten)]
    #[serde(flatten)]
    run: RunFlags,
    /// Upload the model and its card at the end, by default to a private repository
    #[arg(long, help_heading = "The Hub")]
    #[serde(skip)]
    push_to_hub: bool,
    #[command(flatten)]
    #[serde(skip)]
    hub: push::Destination,
}

pub fn run(flags: Flags, given: &Given) -> std::result::Result<(), Failure> {
    let launch = Launch::new(flags.run.compute.device, flags.run.step.ranks).map_err(Failure::BadInput)?;
    let trackers = Trackers::check(&flags.report_to, flags.run_name.as_deref()).map_err(Failure::BadInput)?;
    if !flags.push_to_hub && (flags.hub.hub_model_id.is_some() || flags.hub.hub_private_repo.is_some()) {
        tracing::warn!("--hub-model-id and --hub-private-repo have no effect without --push-to-hub");
    }
    let upload = (flags.push_to_hub && launch.is_in_charge()).then(|| flags.hub.open(&flags.output_dir));
    let upload = upload.transpose().map_err(Failure::BadInput)?;
    let launch = launch.with_timeout(flags.run.step.ddp_timeout);
    if !flags.dry_run {
        launch.meet().map_err(Failure::WhileRunning)?;
    }
    let mut config = TrainConfig::new(&flags.model, "", &flags.output_dir);
    (config.data, config.shuffle) = (flags.data.clone(), !flags.run.no_shuffle);
    let deepspeed = flags.run.step.apply(&mut config, &flags.run.compute, launch, given).map_err(Failure::BadInput)?;
    flags.run.step.note_idle_links(&mut config, false);
    launch.check_readable(config.data.iter().chain(&config.eval_data)).map_err(Failure::BadInput)?;
    let trainer = Trainer::new(config).map_err(Failure::BadInput)?;
    let settings = resolved::settings(&flags, given, launch, &trainer, deepspeed);
    if flags.dry_run {
        return resolved::print_dry_run(settings, &trainer, flags.json).map_err(Failure::WhileRunning);
    }
    upload.iter().try_for_each(|own| own.prepare()).map_err(Failure::BadInput)?;
    let has_launcher = launch.launcher_id.is_some() && !signals::is_started_rank();
    signals::catch(trainer.stop_flag(), has_launcher).map_err(|error| Failure::WhileRunning(error.into()))?;
    announce(launch, &trainer);
    let has_stopped = AtomicBool::new(false);
    let train = |group: candle_zero::Group| {
        let mut progress =
            (group.rank() == 0).then(|| Progress::new(trainer.total_steps(), trainer.config().metric_for_best_model));
        let mut monitor = Monitor::new(&trainer, settings.clone());
        let mut tracking = (group.rank() == 0).then(|| trackers.start(trainer.config(), &settings)).transpose()?;
        let summary = trainer.run(group, |metrics| {
            tracking.iter().for_each(|own| own.record(metrics));
            monitor.record(metrics);
            progress.iter_mut().for_each(|progress| progress.show(metrics));
        })?;
        tracking.iter_mut().for_each(|own| own.has_finished = Some(summary.is_finished));
        if progress.is_some() && summary.is_finished {
            monitor.write_card(&summary);
        }
        has_stopped.store(!summary.is_finished, Ordering::Relaxed);
        // The work is saved, so a terminal that has closed is no failure.
        _ = progress.map(drop).map(|()| print_summary(&summary, &trainer));
        Ok(())
    };
    launch.run(train)?;
    if has_stopped.into_inner() {
        return Err(Failure::Stopped);
    }
    let advice = || format!("the model is in {}, from where `candle-zero push` uploads it", flags.output_dir.display());
    upload.iter().try_for_each(push::send).map_err(|error| Failure::WhileRunning(error.context(advice())))
}

fn announce(launch: Launch, trainer: &Trainer) {
    let (config, blueprint) = (trainer.config(), trainer.planner().blueprint());
    tracing::info!(
        "training {} of {} parameters ({}, {}) at stage {} on {} {} rank(s): {} steps of {} {}, from {} rows",
        HumanCount(blueprint.trainable_parameters() as u64),
        HumanCount(blueprint.parameters() as u64),
        trainer.implementation().name(),
        config.zero.dtype.as_str(),
        config.zero.stage as u8,
        launch.ranks,
        format!("{:?}", launch.device).to_uppercase(),
        trainer.total_steps(),
        config.global_batch(),
        if config.alignment.objective == ObjectiveKind::Grpo { "completions" } else { "rows" },
        trainer.rows(),
    );
}

fn print_summary(summary: &Summary, trainer: &Trainer) -> Result<()> {
    let Summary { first_eval_loss, first_eval_scores, is_finished, steps, best, .. } = summary;
    let (folder, total) = (trainer.config().output_dir.display(), trainer.total_steps());
    if !is_finished {
        return print_result(format_args!("stopped after step {steps} of {total}: go on in {folder} with --resume"));
    }
    if *steps < total {
        print_result(format_args!("stopped early, after step {steps} of {total}: the evaluations no longer improved"))?;
    }
    // An objective has many more, which describe its rows.
    let is_shown = |name: &str| {
        trainer.config().alignment.objective == ObjectiveKind::Sft
            || ["loss", "accuracy", "rewards/accuracies", "reward"].contains(&name)
    };
    for (name, score) in summary.scores().into_iter().filter(|(name, _)| is_shown(name)) {
        let (first, digits) =
            if name == "loss" { (first_eval_loss.as_ref(), 6) } else { (first_eval_scores.get(&name), 4) };
        let before = first.map(|first| format!(" (before training: {first:.digits$})")).unwrap_or_default();
        print_result(format_args!("eval {} {score:.digits$}{before}", name.replace("rewards/accuracies", "accuracy")))?;
    }
    let saved = if trainer.config().zero.lora.is_some() { "adapter" } else { "model" };
    let which = best.as_ref().map(|best| format!(" of step {}, the best,", best.step)).unwrap_or_default();
    print_result(format_args!("saved the {saved}{which} to {folder} after {steps} steps"))
}
