//! The flags of a fine-tune, which `train` runs and `plan` sizes.

use candle_core::Result;
use candle_zero_train::{DeepSpeedReport, TrainConfig};
use clap::Args;
use serde::Serialize;

use crate::data_flags::DataFlags;
use crate::flags::{Compute, StepFlags, Type, count};
use crate::launch::Launch;
use crate::lora_flags::AdditionFlags;
use crate::save_flags::SaveFlags;

#[derive(Args, Serialize)]
pub struct RunFlags {
    /// Start from random weights; the folder needs only config.json
    #[arg(long)]
    from_scratch: bool,
    /// Passes over the data [default: 3]
    #[arg(long, value_name = "N")]
    num_train_epochs: Option<f64>,
    /// Train for this many steps, in place of a number of epochs
    #[arg(long, value_name = "N", value_parser = count)]
    max_steps: Option<usize>,
    /// The type of the saved weights [default: the one trained in; f32 for an adapter]
    #[arg(long, value_name = "DTYPE", ignore_case = true)]
    save_dtype: Option<Type>,

    /// Evaluate every so many steps, and not only after the last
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
    #[command(flatten)]
    #[serde(flatten)]
    additions: AdditionFlags,
}

impl RunFlags {
    pub fn apply(&self, config: &mut TrainConfig, launch: Launch, given: &[&str]) -> Result<DeepSpeedReport> {
        if self.max_steps.is_some() && self.num_train_epochs.is_some() {
            tracing::warn!("--num-train-epochs has no effect: --max-steps sets the length of the run");
        }
        config.model_options = self.compute.model_options(self.step.dropout);
        self.data.apply(config);
        self.save.apply(config);
        self.additions.apply(&mut config.additions);
        config.from_scratch = self.from_scratch;
        config.epochs = self.num_train_epochs.unwrap_or(config.epochs);
        config.max_steps = self.max_steps.map(|steps| steps as u64);
        config.eval_steps = self.eval_steps.map(|steps| steps as u64);
        config.eval_on_start = self.eval_on_start;
        config.profile = self.step.profile.clone();
        config.save_dtype = self.save_dtype.map(Into::into);
        self.step.apply(config, &self.compute, launch, given)
    }
}
