//! The flags that several commands share.

use std::path::PathBuf;

use candle_core::DType;
use candle_zero::{Decay, Placement, Stage, ZeroConfig};
use candle_zero_models::{Implementation, ModelOptions};
use candle_zero_train::{DeepSpeedReport, TrainConfig};
use clap::{Args, ValueEnum};
use serde::Serialize;

use crate::launch::Launch;
use crate::lora_flags::LoraFlags;
use crate::memory_flags::MemoryFlags;
use crate::optimizer_flags::OptimizerFlags;
use crate::schedule_flags::ScheduleFlags;

#[derive(Clone, Copy, Debug, PartialEq, ValueEnum, Serialize, serde::Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum DeviceKind {
    Cpu,
    Cuda,
}

#[derive(Clone, Copy, PartialEq, ValueEnum, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Type {
    #[value(alias = "float32", alias = "fp32")]
    F32,
    #[value(alias = "bfloat16")]
    Bf16,
    #[value(alias = "float16", alias = "fp16")]
    F16,
}

impl From<Type> for DType {
    fn from(kind: Type) -> Self {
        match kind {
            Type::F32 => DType::F32,
            Type::Bf16 => DType::BF16,
            Type::F16 => DType::F16,
        }
    }
}

#[derive(Clone, Copy, ValueEnum, Serialize)]
#[serde(rename_all = "lowercase")]
enum ImplementationName {
    Tuned,
    Stock,
}

/// Where and how a model is computed.
#[derive(Args, Serialize)]
#[command(next_help_heading = "Device")]
pub struct Compute {
    /// What computes [default: cuda if there is a GPU, else cpu]
    #[arg(long, ignore_case = true)]
    pub device: Option<DeviceKind>,
    /// The type of weights and activations [default: bf16 on CUDA, f32 on the CPU]
    #[arg(long, ignore_case = true)]
    dtype: Option<Type>,
    /// Fused blocks, or candle-transformers' own model [default: tuned where the family has it]
    #[arg(long, ignore_case = true)]
    implementation: Option<ImplementationName>,
}

impl Compute {
    pub fn dtype(&self, device: DeviceKind) -> DType {
        match (device, self.dtype) {
            (DeviceKind::Cuda, kind) => kind.unwrap_or(Type::Bf16).into(),
            (DeviceKind::Cpu, kind) => {
                if kind.is_some_and(|kind| kind != Type::F32) {
                    tracing::warn!(
                        "--dtype has no effect on the arithmetic: the CPU computes in f32, its only fast matrix product"
                    );
                }
                DType::F32
            }
        }
    }

    pub fn model_options(&self, dropout: Option<f32>) -> ModelOptions {
        let mut options = ModelOptions::default();
        options.dropout = dropout;
        options.implementation = self.implementation.map(|name| match name {
            ImplementationName::Tuned => Implementation::Tuned,
            ImplementationName::Stock => Implementation::Stock,
        });
        options
    }
}

/// A count that is at least 1.
pub fn count(text: &str) -> Result<usize, String> {
    let parsed = text.parse::<std::num::NonZeroU32>();
    parsed
        .map(|count| count.get() as usize)
        .map_err(|_| format!("it must be a whole number of at least 1 and at most {}", u32::MAX))
}

/// What one training step does.
#[derive(Args, Serialize)]
#[command(next_help_heading = "Step")]
pub struct StepFlags {
    /// A DeepSpeed configuration; flags that are given win, and fill in its "auto"
    #[arg(long, value_name = "FILE", help_heading = None)]
    deepspeed: Option<PathBuf>,
    /// Threads on the CPU, or processes on CUDA [default: the launcher's, else every visible GPU, else 1]
    #[arg(long, value_parser = count)]
    pub ranks: Option<usize>,
    /// Shard within groups of so many consecutive ranks, and replicate across them [default: all ranks]
    #[arg(long, value_name = "RANKS", value_parser = count)]
    shard_group_size: Option<usize>,
    /// Give up when a rank has waited this long for the others [default: 600]
    #[arg(long, value_name = "SECONDS", value_parser = count)]
    pub ddp_timeout: Option<usize>,
    /// What is sharded: 0 nothing, 1 optimizer state, 2 also gradients, 3 also weights [default: 3]
    #[arg(long, value_parser = clap::value_parser!(u8).range(0..=3))]
    stage: Option<u8>,
    /// Blocks that are gathered ahead of the running one at stage 3 [default: 1]
    #[arg(long, value_name = "BLOCKS")]
    prefetch: Option<usize>,
    /// Rows in one forward pass of one rank [default: 8; in bench, the workload's]
    #[arg(long, value_name = "ROWS", value_parser = count)]
    per_device_train_batch_size: Option<usize>,
    /// Forward passes of each rank in one step [default: 1; in bench, the workload's]
    #[arg(long, value_name = "N", value_parser = count)]
    gradient_accumulation_steps: Option<usize>,
    /// Replaces every dropout rate of the model's configuration
    #[arg(long, value_name = "P")]
    pub dropout: Option<f32>,
    /// Tensors not to train, by parts of their names: embed_tokens, layers.0, layers.*.mlp
    #[arg(long, value_name = "PATTERN", value_delimiter = ',')]
    freeze: Vec<String>,
    /// Keys the order of the rows, dropout and random weights
    #[arg(long, default_value_t = 42)]
    seed: u64,
    /// Write one step's timeline for Perfetto to this file, and print where its time went
    #[arg(long, value_name = "FILE")]
    pub profile: Option<PathBuf>,

    #[command(flatten)]
    #[serde(flatten)]
    pub memory: MemoryFlags,
    #[command(flatten)]
    #[serde(flatten)]
    optimizer: OptimizerFlags,
    #[command(flatten)]
    #[serde(flatten)]
    schedule: ScheduleFlags,
    #[command(flatten)]
    #[serde(flatten)]
    lora: LoraFlags,
}

impl StepFlags {
    /// The batch sizes and the offload of `config` stay where neither a flag nor the DeepSpeed file sets them.
    /// `given` names the flags that the user set.
    pub fn apply(
        &self,
        config: &mut TrainConfig,
        compute: &Compute,
        launch: Launch,
        given: &[&str],
    ) -> candle_core::Result<DeepSpeedReport> {
        (config.ranks, config.on_gpu) = (launch.ranks, launch.device == DeviceKind::Cuda);
        (config.auto, config.host_memory_limit) = (self.memory.auto, self.memory.host_memory_limit);
        config.links = self.memory.links(launch.ranks);
        config.batch_size = self.per_device_train_batch_size.unwrap_or(config.batch_size);
        let accumulation = self.gradient_accumulation_steps.unwrap_or(config.accumulation);
        config.accumulation = self.memory.accumulation(accumulation, launch.ranks);
        config.warmup_steps = self.schedule.warmup();
        config.additions.lora = self.lora.options();

        let zero = &mut config.zero;
        zero.stage = self.stage.map_or(zero.stage, |stage| Stage::ALL[usize::from(stage)]);
        (zero.dtype, zero.seed, zero.freeze) = (compute.dtype(launch.device), self.seed, self.freeze.clone());
        zero.shard_group_size = self.shard_group_size;
        zero.prefetch = self.prefetch.unwrap_or(zero.prefetch);
        self.memory.apply(zero, launch.ranks, self.stage.is_some());
        self.optimizer.apply(zero, compute.dtype == Some(Type::F16));

        let mut report = DeepSpeedReport::default();
        if let Some(file) = &self.deepspeed {
            let values = serde_json::to_value(self).map_err(candle_core::Error::wrap)?;
            let flags = given.iter().map(|&name| (name.to_owned(), values[name].clone()));
            report = config.apply_deepspeed(file, &flags.collect())?;
        }
        if !matches!(config.decay, Decay::DeepSpeed(_)) {
            config.decay = self.schedule.decay(config.zero.optimizer.learning_rate)?;
        }
        // A file that chooses the optimizer has said itself what that does not use.
        if given.contains(&"optim") || !report.settings.contains_key("optim") {
            self.optimizer.algorithm.note_idle_flags();
        }
        self.note_idle_flags(&config.zero, launch.ranks);
        Ok(report)
    }

    /// Last, since a DeepSpeed file can give a flag something to do.
    fn note_idle_flags(&self, config: &ZeroConfig, ranks: usize) {
        self.memory.note_idle_flags(config);
        self.optimizer.loss_scale.note_idle_flags(config.loss_scaling);
        let places = [config.offload_optimizer, config.offload_weights];
        if ranks == 1 && self.stage.is_some_and(|stage| stage > 0) {
            tracing::warn!("--stage has no effect: with one rank there is nothing to shard over (--ranks)");
        }
        if self.prefetch.is_some()
            && !self.memory.auto
            && places == [Placement::Device; 2]
            && (ranks == 1 || config.stage != Stage::Weights)
        {
            tracing::warn!(
                "--prefetch has no effect: weights travel only at stage 3 on several ranks, or under offload"
            );
        }
    }
}
