//! The flags of a fine-tune, which `train` runs and `plan` sizes.

use candle_zero_train::TrainConfig;
use clap::Args;
use serde::Serialize;

use crate::data_flags::DataFlags;
use crate::flags::{Compute, DeviceKind, StepFlags, Type, count};
use crate::launch::Launch;
use crate::save_flags::SaveFlags;

#[derive(Args, Serialize)]
pub struct RunFlags {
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

    /// Evaluate every so many steps too
    #[arg(long, value_name = "N", value_parser = count)]
    eval_steps: Option<usize>,
    /// Evaluate before the first step too
    #[arg(long)]
    eval_on_start: bool,

    #[command(flatten)]
    #[serde(flatten)]
    pub data: DataFlags,
    #[command(flatten)]
    #[serde(flatten)]
    pub compute: Compute,
    #[command(flatten)]
    #[serde(flatten)]
    pub step: StepFlags,
    #[command(flatten)]
    #[serde(flatten)]
    save: SaveFlags,
}

impl RunFlags {
    pub fn config(&self, mut config: TrainConfig, launch: Launch) -> TrainConfig {
        if self.max_steps.is_some() && self.num_train_epochs.is_some() {
            tracing::warn!("--num-train-epochs has no effect: --max-steps sets the length of the run");
        }
        config.zero = self.step.zero_config(self.compute.dtype(launch.device), launch.ranks, Default::default());
        config.model_options = self.compute.model_options(self.step.dropout);
        self.data.apply(&mut config);
        self.save.apply(&mut config);
        config.from_scratch = self.from_scratch;
        config.ranks = launch.ranks;
        config.on_gpu = launch.device == DeviceKind::Cuda;
        config.auto = self.step.memory.auto;
        config.host_memory_limit = self.step.memory.host_memory_limit;
        config.batch_size = self.step.per_device_train_batch_size.unwrap_or(config.batch_size);
        let accumulation = self.step.gradient_accumulation_steps.unwrap_or(config.accumulation);
        config.accumulation = self.step.memory.accumulation(accumulation, launch.ranks);
        config.epochs = self.num_train_epochs.unwrap_or(config.epochs);
        config.max_steps = self.max_steps.map(|steps| steps as u64);
        config.decay = self.step.optimizer.decay();
        config.warmup_steps = self.step.optimizer.warmup_steps;
        config.eval_steps = self.eval_steps.map(|steps| steps as u64);
        config.eval_on_start = self.eval_on_start;
        config.profile = self.step.profile.clone();
        config.save_dtype = self.save_dtype.map(Into::into);
        config
    }
}
