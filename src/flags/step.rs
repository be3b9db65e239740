//! The flags of a step that are more than one field each, and the notices for flags that have nothing to act on.

use std::path::PathBuf;

use candle_core::{DType, Error, Result};
use candle_zero::{Decay, Placement, Stage, Watchdog, ZeroConfig};
use candle_zero_train::{DeepSpeedReport, Links, TrainConfig};
use clap::Args;
use serde::Serialize;

use super::loss_scale::LossScaleFlags;
use super::optimizer::OptimizerFlags;
use super::schedule::ScheduleFlags;
use super::table::{Given, help};
use super::values::{count, rate};
use super::{Compute, DeviceKind, file};
use crate::launch::Launch;

#[derive(Args, Serialize)]
#[command(next_help_heading = "Step")]
pub struct StepFlags {
    /// A DeepSpeed configuration; flags that are given win, and fill in its "auto"
    #[arg(long, value_name = "FILE", help_heading = None)]
    deepspeed: Option<PathBuf>,
    /// Threads on the CPU, or processes on CUDA [default: the launcher's, else every visible GPU, else 1]
    #[arg(long, value_parser = count)]
    pub ranks: Option<usize>,
    #[arg(long, value_name = "SECONDS", value_parser = count)]
    #[arg(help = help("Give up when a rank has waited this long for the others", Watchdog::default().timeout().as_secs()))]
    pub ddp_timeout: Option<usize>,
    #[arg(long, value_name = "GB/S", value_parser = rate, help_heading = "Memory")]
    #[arg(help = help("For estimates: the gigabytes a second at which one rank sends within its host", Links::default().within_host / 1e9))]
    link_gbps: Option<f64>,
    /// For estimates: the same to other hosts, while all of its host's ranks send [default: 10, divided among those]
    #[arg(long, value_name = "GB/S", value_parser = rate, help_heading = "Memory")]
    host_link_gbps: Option<f64>,
    /// All ranks share each micro-batch's tokens, and take their micro-batches in turn: the global batch stays
    #[arg(long, help_heading = "Memory")]
    partition_activations: bool,
    /// Clip the gradient to this norm; 0 turns clipping off
    #[arg(long, default_value_t = ZeroConfig::stage3().max_grad_norm.unwrap_or(0.0), help_heading = "Optimizer")]
    max_grad_norm: f64,
    #[command(flatten)]
    #[serde(flatten)]
    optimizer: OptimizerFlags,
    #[command(flatten)]
    #[serde(flatten)]
    loss_scale: LossScaleFlags,
    #[command(flatten)]
    #[serde(flatten)]
    schedule: ScheduleFlags,
}

impl StepFlags {
    /// Applies these flags, the settings that were given, and the DeepSpeed file. What none of them sets stays.
    pub fn apply(
        &self,
        config: &mut TrainConfig,
        compute: &Compute,
        launch: Launch,
        given: &Given,
    ) -> Result<DeepSpeedReport> {
        given.apply(config);
        if let Some(rate) = config.alignment.objective.learning_rate().filter(|_| !given.has("learning_rate")) {
            config.zero.optimizer.learning_rate = rate;
        }
        (config.ranks, config.on_gpu) = (launch.ranks, launch.device == DeviceKind::Cuda);
        config.model_options.implementation = compute.implementation;
        config.links = self.links();
        config.warmup_steps = self.schedule.warmup();
        let zero = &mut config.zero;
        if self.partition_activations {
            // On one rank the engine is to say why the setting has no effect.
            if !given.has("sequence_parallel_size") {
                zero.sequence_parallel = launch.ranks.max(2);
            }
            config.accumulation = config.accumulation.saturating_mul(zero.sequence_parallel.min(launch.ranks));
        }
        if zero.memory_limit.is_some() {
            crate::allocator::return_freed_memory();
        }
        zero.dtype = compute.dtype(launch.device);
        zero.max_grad_norm = Some(self.max_grad_norm).filter(|&norm| norm != 0.0);
        zero.optimizer.algorithm = self.optimizer.algorithm();
        zero.loss_scaling = self.loss_scale.scaling(compute.dtype == Some(DType::F16));

        let mut report = DeepSpeedReport::default();
        if let Some(path) = &self.deepspeed {
            let (own, settings) = (serde_json::to_value(self).map_err(Error::wrap)?, given.values(config));
            let value = |name: &str| (name.to_owned(), settings.get(name).unwrap_or(&own[name]).clone());
            report = config.apply_deepspeed(path, &file::given(given.matches).into_iter().map(value).collect())?;
        }
        if !matches!(config.decay, Decay::DeepSpeed(_)) {
            config.decay = self.schedule.decay(config.zero.optimizer.learning_rate)?;
        }
        // A file that chooses the optimizer has said itself what that does not use.
        if given.has("optim") || !report.settings.contains_key("optim") {
            self.optimizer.note_idle_flags();
        }
        // Last, since a DeepSpeed file can give a flag something to do.
        note_idle_settings(config, given);
        Ok(report)
    }

    fn links(&self) -> Links {
        let mut links = Links::default();
        links.within_host = self.link_gbps.map_or(links.within_host, |rate| rate * 1e9);
        links.between_hosts = self.host_link_gbps.map(|rate| rate * 1e9);
        links
    }

    /// `estimates` says whether the command reads the rates even without --auto.
    pub fn note_idle_links(&self, config: &mut TrainConfig, estimates: bool) {
        for (flag, rate) in [("link-gbps", self.link_gbps), ("host-link-gbps", self.host_link_gbps)] {
            if rate.is_some() && !((config.auto || estimates) && config.ranks > 1) {
                tracing::warn!("--{flag} has no effect: it only guides --auto, plan and --rehearse, on several ranks");
                config.links = Links::default();
            }
        }
    }
}

pub fn note_idle_settings(config: &TrainConfig, given: &Given) {
    let TrainConfig { zero, auto, ranks, .. } = config;
    let is_resident = [zero.offload_optimizer, zero.offload_weights] == [Placement::Device; 2];
    let uses_disk = [zero.offload_optimizer, zero.offload_weights, zero.offload_activations].contains(&Placement::Disk);
    let gathers = *ranks > 1 && zero.stage == Stage::Weights;
    for (name, is_idle, reason) in [
        ("num_train_epochs", config.max_steps.is_some(), "--max-steps sets the length of the run"),
        ("nvme_path", !auto && !uses_disk, "nothing is offloaded to nvme"),
        ("accumulate_by_layer", !auto && config.accumulation == 1, "a step has one micro-batch"),
        (
            "accumulate_by_layer",
            !auto && config.accumulation > 1 && zero.accumulate_by_layer > Some(1) && !zero.moves_state(*ranks),
            "it only takes memory, since nothing travels for a micro-batch",
        ),
        ("host_only_update", !auto && zero.offload_optimizer != Placement::Host, "no optimizer is in host memory"),
        ("offload_share", is_resident, "nothing is offloaded"),
        ("offload_first_layers", !auto && is_resident, "nothing is offloaded"),
        ("offload_first_layers", !auto && !is_resident && zero.offload_share == 1.0, "all layers are offloaded"),
        (
            "stage",
            *ranks == 1 && zero.stage > Stage::Replicated,
            "with one rank there is nothing to shard over (--ranks)",
        ),
        (
            "prefetch",
            !auto && is_resident && !gathers,
            "weights travel only at stage 3 on several ranks, or under offload",
        ),
    ] {
        if is_idle && given.has(name) {
            tracing::warn!("--{} has no effect: {reason}", name.replace('_', "-"));
        }
    }
    LossScaleFlags::note_idle_flags(zero.loss_scaling, given);
    let chosen = "stage offload_optimizer offload_param offload_share offload_first_layers offload_activations \
                  recompute_layers keep_attention accumulate_by_layer tile_tokens sequence_parallel_size partition_activations";
    if *auto
        && (chosen.split(' ').any(|name| given.has(name)) || (zero.recompute && given.has("gradient_checkpointing")))
    {
        tracing::warn!("--auto replaces the given stage, offload and settings for activations");
    }
}
