//! The flags that several commands share.

use std::path::PathBuf;

use candle_core::DType;
use candle_zero::{Decay, Placement, Stage, ZeroConfig};
use candle_zero_models::{Implementation, ModelOptions};
use clap::{Args, ValueEnum};
use serde::Serialize;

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

#[derive(Clone, Copy, ValueEnum, Serialize)]
#[serde(rename_all = "lowercase")]
enum Optimizer {
    #[value(alias = "adamw_torch", alias = "adamw_torch_fused", alias = "adamw_hf")]
    Adamw,
}

#[derive(Clone, Copy, ValueEnum, Serialize)]
#[serde(rename_all = "lowercase")]
enum Scheduler {
    Constant,
    #[value(name = "constant_with_warmup")]
    #[serde(rename = "constant_with_warmup")]
    ConstantWithWarmup,
    Linear,
    Cosine,
}

#[derive(Clone, Copy, ValueEnum, Serialize)]
#[serde(rename_all = "lowercase")]
enum Place {
    None,
    Cpu,
    Nvme,
}

impl From<Place> for Placement {
    fn from(place: Place) -> Self {
        match place {
            Place::None => Placement::Device,
            Place::Cpu => Placement::Host,
            Place::Nvme => Placement::Disk,
        }
    }
}

/// The flags' word for a placement.
pub fn place_name(place: Placement) -> &'static str {
    match place {
        Placement::Device => "none",
        Placement::Host => "cpu",
        _ => "nvme",
    }
}

/// Bytes, from a number with a unit.
fn size(text: &str) -> Result<u64, String> {
    let (number, unit) = text.trim().split_at(text.trim().find(char::is_alphabetic).unwrap_or(0));
    let units = [
        ("mib", 2f64.powi(20)),
        ("gib", 2f64.powi(30)),
        ("tib", 2f64.powi(40)),
        ("mb", 1e6),
        ("gb", 1e9),
        ("tb", 1e12),
    ];
    let bytes = units.iter().find(|(name, _)| unit.eq_ignore_ascii_case(name)).zip(number.trim().parse::<f64>().ok());
    let bytes = bytes.map(|((_, factor), number)| (number * factor) as u64).filter(|&bytes| bytes > 0);
    bytes.ok_or_else(|| "it must be a number with the unit MiB, GiB, TiB, MB, GB or TB, such as 24GiB".to_owned())
}

/// Where and how a model is computed.
#[derive(Args, Serialize)]
#[command(next_help_heading = "Device")]
pub struct Compute {
    /// [default: cuda if there is a GPU, else cpu]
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
                    tracing::warn!("--dtype has no effect: the CPU computes in f32, its only fast matrix product");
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
    /// Threads on the CPU, or processes on CUDA [default: every visible GPU, else 1]
    #[arg(long, value_parser = count)]
    pub ranks: Option<usize>,
    /// What is sharded: 0 nothing, 1 optimizer state, 2 also gradients, 3 also weights [default: 3]
    #[arg(long, value_parser = clap::value_parser!(u8).range(0..=3))]
    stage: Option<u8>,
    /// Units that are gathered ahead of the running one at stage 3 [default: 1]
    #[arg(long, value_name = "UNITS")]
    prefetch: Option<usize>,
    /// Recompute: keep only each block's input, and run it again for its backward
    // Scripts written for transformers give switches a value.
    #[arg(long, num_args = 0..=1, default_value = "false", default_missing_value = "true", hide_default_value = true)]
    #[arg(action = clap::ArgAction::Set, value_parser = clap::builder::BoolishValueParser::new(), value_name = "BOOL", hide_possible_values = true)]
    pub gradient_checkpointing: bool,
    /// Rows in one forward pass of one rank [default: 8, or the workload's]
    #[arg(long, value_name = "ROWS", value_parser = count)]
    pub per_device_train_batch_size: Option<usize>,
    /// Forward passes of each rank in one step [default: 1, or the workload's]
    #[arg(long, value_name = "N", value_parser = count)]
    pub gradient_accumulation_steps: Option<usize>,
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

    /// Pick the fastest stage, recompute, offload and micro-batch that fit, with the same global batch
    #[arg(long, help_heading = "Memory")]
    pub auto: bool,
    /// What a GPU rank may allocate, or on the CPU the process may take, such as 24GiB
    #[arg(long, value_name = "SIZE", value_parser = size, help_heading = "Memory")]
    memory_limit: Option<u64>,
    /// The host memory to plan for [default: the machine's]
    #[arg(long, value_name = "SIZE", value_parser = size, help_heading = "Memory")]
    pub host_memory_limit: Option<u64>,
    /// Where master weights, moments and gradient shards are kept [default: none]
    #[arg(long, ignore_case = true, help_heading = "Memory")]
    offload_optimizer: Option<Place>,
    /// Where the weights' shards are kept [default: none]
    #[arg(long, ignore_case = true, help_heading = "Memory")]
    offload_param: Option<Place>,
    /// The share of the model that is offloaded; its first layers stay [default: 1]
    #[arg(long, value_name = "SHARE", help_heading = "Memory")]
    offload_share: Option<f64>,
    /// An existing folder for offload to disk; nothing is left in it
    #[arg(long, value_name = "DIR", help_heading = "Memory")]
    nvme_path: Option<PathBuf>,

    #[arg(long, default_value = "adamw", ignore_case = true, help_heading = "Optimizer")]
    optim: Optimizer,
    /// The peak rate
    #[arg(long, default_value = "5e-5", help_heading = "Optimizer")]
    learning_rate: f64,
    /// Not applied to biases and norms
    #[arg(long, default_value_t = 0.0, help_heading = "Optimizer")]
    weight_decay: f64,
    #[arg(long, default_value_t = 0.9, help_heading = "Optimizer")]
    adam_beta1: f64,
    #[arg(long, default_value_t = 0.999, help_heading = "Optimizer")]
    adam_beta2: f64,
    #[arg(long, default_value = "1e-8", help_heading = "Optimizer")]
    adam_epsilon: f64,
    /// Clip the gradient to this norm; 0 turns clipping off
    #[arg(long, default_value_t = 1.0, help_heading = "Optimizer")]
    max_grad_norm: f64,
    /// What the rate does after the warm-up
    #[arg(long, default_value = "linear", ignore_case = true, help_heading = "Optimizer")]
    lr_scheduler_type: Scheduler,
    /// Steps over which the rate rises from 0; below 1, their share of all steps
    #[arg(long, default_value_t = 0.0, help_heading = "Optimizer")]
    pub warmup_steps: f64,
}

impl StepFlags {
    /// The engine's settings, but for the schedule, which needs the number of steps.
    /// `offload` is the optimizer's and the weights' placement where no flag gives it.
    pub fn zero_config(&self, dtype: DType, ranks: usize, offload: [Placement; 2]) -> ZeroConfig {
        let mut config = ZeroConfig::new(Stage::ALL[usize::from(self.stage.unwrap_or(3))]);
        config.offload_optimizer = self.offload_optimizer.map_or(offload[0], Into::into);
        config.offload_weights = self.offload_param.map_or(offload[1], Into::into);
        config.offload_share = self.offload_share.unwrap_or(config.offload_share);
        (config.disk_folder, config.memory_limit) = (self.nvme_path.clone(), self.memory_limit);
        let places = [config.offload_optimizer, config.offload_weights];
        let places_given =
            self.offload_optimizer.is_some() || self.offload_param.is_some() || self.offload_share.is_some();
        if self.auto && (places_given || self.stage.is_some() || self.gradient_checkpointing) {
            tracing::warn!("--auto replaces the given stage, recompute and offload");
        }
        if !self.auto && self.nvme_path.is_some() && !places.contains(&Placement::Disk) {
            tracing::warn!("--nvme-path has no effect: nothing is offloaded to nvme");
        }
        if self.offload_share.is_some() && places == [Placement::Device; 2] {
            tracing::warn!("--offload-share has no effect: nothing is offloaded");
        }
        if ranks == 1 && self.stage.is_some_and(|stage| stage > 0) {
            tracing::warn!("--stage has no effect: with one rank there is nothing to shard over (--ranks)");
        }
        if self.prefetch.is_some()
            && !self.auto
            && places == [Placement::Device; 2]
            && (ranks == 1 || config.stage != Stage::Weights)
        {
            tracing::warn!(
                "--prefetch has no effect: weights travel only at stage 3 on several ranks, or under offload"
            );
        }
        config.dtype = dtype;
        config.prefetch = self.prefetch.unwrap_or(config.prefetch);
        config.recompute = self.gradient_checkpointing;
        config.max_grad_norm = Some(self.max_grad_norm).filter(|&norm| norm != 0.0);
        config.seed = self.seed;
        config.freeze = self.freeze.clone();
        config.optimizer.learning_rate = self.learning_rate;
        config.optimizer.weight_decay = self.weight_decay;
        config.optimizer.beta1 = self.adam_beta1;
        config.optimizer.beta2 = self.adam_beta2;
        config.optimizer.eps = self.adam_epsilon;
        config
    }

    pub fn decay(&self) -> Decay {
        match self.lr_scheduler_type {
            Scheduler::Constant if self.warmup_steps > 0.0 => {
                tracing::warn!(
                    "the rate warms up first, although transformers' constant schedule ignores --warmup-steps"
                );
                Decay::Constant
            }
            Scheduler::Constant | Scheduler::ConstantWithWarmup => Decay::Constant,
            Scheduler::Linear => Decay::Linear,
            Scheduler::Cosine => Decay::Cosine,
        }
    }
}
