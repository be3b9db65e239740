//! The flags of checkpoints.

use candle_zero_train::TrainConfig;
use clap::Args;
use serde::Serialize;

use crate::flags::count;

#[derive(Args, Serialize)]
#[command(next_help_heading = "Checkpoints")]
pub struct SaveFlags {
    /// Write OUTPUT_DIR/checkpoint-STEP every so many steps, and after the last
    #[arg(long, value_name = "N", value_parser = count)]
    save_steps: Option<usize>,
    /// Keep only the newest so many checkpoints [default: all]
    #[arg(long, value_name = "N", value_parser = count)]
    save_total_limit: Option<usize>,
    /// Go on from the newest complete checkpoint in the output folder, or start afresh if there is none
    #[arg(long)]
    resume: bool,
}

impl SaveFlags {
    pub fn apply(&self, config: &mut TrainConfig) {
        config.save_steps = self.save_steps.map(|steps| steps as u64);
        config.save_total_limit = self.save_total_limit;
        config.resume = self.resume;
    }
}
