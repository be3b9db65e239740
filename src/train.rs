//! `candle-zero train`.

use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering};

use candle_core::{Error, Result};
use candle_zero_train::{Monitor, ObjectiveKind, Summary, TrainConfig, Trainer};
use clap::Args;
use indicatif::HumanCount;
use serde::Serialize;

use crate::console::{Progress, print_result};
use crate::failure::Failure;
use crate::flags::{Given, RunFlags};
use crate::launch::Launch;
use crate::mlflow::{Server, Tracker};
use crate::{resolved, signals};

#[derive(Args, Serialize)]
pub struct Flags {
    /// A folder or a Hub id
    #[arg(long, alias = "model-name-or-path", value_name = "DIR_OR_HUB_ID")]
    model: String,
    /// JSON, CSV, TSV, xlsx, Parquet, Arrow or text: one file, several, a folder or a zip archive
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
    /// With mlflow, also send the settings and metrics to the server at MLFLOW_TRACKING_URI; TensorBoard's events are always written
    #[arg(long, ignore_case = true, value_name = "TRACKER", value_parser = ["mlflow", "tensorboard", "none"])]
    #[serde(skip)]
    report_to: Option<String>,
    /// The run's name there [default: the output folder's]
    #[arg(long, value_name = "TEXT")]
    #[serde(skip)]
    run_name: Option<String>,
    #[command(flatten)]
    #[serde(flatten)]
    run: RunFlags,
}

pub fn run(flags: Flags, given: &Given) -> std::result::Result<(), Failure> {
    let launch = Launch::new(flags.run.compute.device, flags.run.step.ranks).map_err(Failure::BadInput)?;
    let reports = flags.report_to.as_ref().is_some_and(|name| name.eq_ignore_ascii_case("mlflow"));
    let server = reports.then(Server::of_environment).transpose().map_err(Failure::BadInput)?;
    if flags.run_name.is_some() && !reports {
        tracing::warn!("--run-name has no effect without --report-to mlflow");
    }
    let launch = launch.with_timeout(flags.run.step.ddp_timeout);
    if !flags.dry_run {
        launch.meet().map_err(Failure::WhileRunning)?;
    }
    let mut config = TrainConfig::new(&flags.model, "", &flags.output_dir);
    (config.data, config.shuffle) = (flags.data.clone(), !flags.run.no_shuffle);
    let deepspeed = flags.run.step.apply(&mut config, &flags.run.compute, launch, given).map_err(Failure::BadInput)?;
    flags.run.step.note_idle_links(&mut config, false);
    let is_stream = |file: &&PathBuf| launch.has_processes() && file.exists() && !file.is_file() && !file.is_dir();
    if let Some(stream) = config.data.iter().chain(&config.eval_data).find(is_stream) {
        let message =
            format!("{} is not a regular file, but each rank's process must read it: save it first", stream.display());
        return Err(Failure::BadInput(Error::Msg(message)));
    }
    let trainer = Trainer::new(config).map_err(Failure::BadInput)?;
    let settings = resolved::settings(&flags, given, launch, &trainer, deepspeed);
    if flags.dry_run {
        return resolved::print_dry_run(settings, &trainer, flags.json).map_err(Failure::WhileRunning);
    }
    let has_launcher = launch.launcher_id.is_some() && !signals::is_started_rank();
    signals::catch(trainer.stop_flag(), has_launcher).map_err(|error| Failure::WhileRunning(error.into()))?;
    announce(launch, &trainer);
    let has_stopped = AtomicBool::new(false);
    let train = |group: candle_zero::Group| {
        let mut progress = (group.rank() == 0).then(|| Progress::new(trainer.total_steps()));
        let mut monitor = Monitor::new(&trainer, settings.clone());
        let track = |server| Tracker::start(server, flags.run_name.as_deref(), trainer.config(), &settings);
        let mut tracker = server.clone().filter(|_| group.rank() == 0).map(track).transpose()?;
        let summary = trainer.run(group, |metrics| {
            tracker.iter().for_each(|tracker| tracker.record(metrics));
            monitor.record(metrics);
            progress.iter_mut().for_each(|progress| progress.show(metrics));
        })?;
        tracker.iter_mut().for_each(|own| own.status = if summary.is_finished { "FINISHED" } else { "KILLED" });
        has_stopped.store(!summary.is_finished, Ordering::Relaxed);
        // The work is saved, so a terminal that has closed is no failure.
        _ = progress.map(drop).map(|()| print_summary(&summary, &trainer));
        Ok(())
    };
    launch.run(train)?;
    if has_stopped.into_inner() { Err(Failure::Stopped) } else { Ok(()) }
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
    let Summary { first_eval_loss, first_eval_scores, last, is_finished, steps, best, .. } = summary;
    let (folder, total) = (trainer.config().output_dir.display(), trainer.total_steps());
    if !is_finished {
        return print_result(format_args!("stopped after step {steps} of {total}: go on in {folder} with --resume"));
    }
    if *steps < total {
        print_result(format_args!("stopped early, after step {steps} of {total}: the evaluations no longer improved"))?;
    }
    // Those of the model that was saved.
    let (loss, accuracy) = match best {
        Some(best) => (best.eval_loss.map(f64::from), best.eval_accuracy.map(f64::from)),
        None => last.as_ref().map_or((None, None), |last| (last.eval_loss, last.eval_accuracy)),
    };
    if let Some(loss) = loss {
        let before = first_eval_loss.map(|first| format!(" (before training: {first:.6})")).unwrap_or_default();
        print_result(format_args!("eval loss {loss:.6}{before}"))?;
    }
    if let Some(share) = accuracy {
        let first = first_eval_scores.get("rewards/accuracies").or(first_eval_scores.get("accuracy"));
        let first = first.filter(|_| trainer.config().alignment.objective != ObjectiveKind::Sft);
        let before = first.map(|first| format!(" (before training: {first:.4})")).unwrap_or_default();
        print_result(format_args!("eval accuracy {share:.4}{before}"))?;
    }
    if let Some(reward) = last.as_ref().and_then(|last| last.eval_scores.get("reward")).filter(|_| best.is_none()) {
        let before = first_eval_scores.get("reward").map(|first| format!(" (before training: {first:.4})"));
        print_result(format_args!("eval reward {reward:.4}{}", before.unwrap_or_default()))?;
    }
    let saved = if trainer.config().zero.lora.is_some() { "adapter" } else { "model" };
    let which = best.map(|best| format!(" of step {}, the best,", best.step)).unwrap_or_default();
    print_result(format_args!("saved the {saved}{which} to {folder} after {steps} steps"))
}
