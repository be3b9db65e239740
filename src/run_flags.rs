//! The flags of a fine-tune, which `train` runs and `plan` sizes.

use std::path::PathBuf;

use candle_zero_train::TrainConfig;
use clap::Args;
use serde::Serialize;

use crate::flags::{Compute, DeviceKind, StepFlags, Type, count};
use crate::launch::Launch;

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
    pub compute: Compute,
    #[command(flatten)]
    #[serde(flatten)]
    pub step: StepFlags,
}

impl RunFlags {
    pub fn config(&self, mut config: TrainConfig, launch: Launch) -> TrainConfig {
        if self.max_steps.is_some() && self.num_train_epochs.is_some() {
            tracing::warn!("--num-train-epochs has no effect: --max-steps sets the length of the run");
        }
        config.zero = self.step.zero_config(self.compute.dtype(launch.device), launch.ranks, Default::default());
        config.model_options = self.compute.model_options(self.step.dropout);
        config.data_options.max_length = self.max_length;
        config.data_options.prompt_column = self.prompt_column.clone();
        config.data_options.response_column = self.response_column.clone();
        config.from_scratch = self.from_scratch;
        config.ranks = launch.ranks;
        config.on_gpu = launch.device == DeviceKind::Cuda;
        config.auto = self.step.auto;
        config.host_memory_limit = self.step.host_memory_limit;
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
