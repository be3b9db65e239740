//! The flags that say how a dataset is read.

use std::path::PathBuf;

use candle_zero_train::TrainConfig;
use clap::Args;
use serde::Serialize;

use crate::flags::count;

#[derive(Args, Serialize)]
#[command(next_help_heading = "Data")]
pub struct DataFlags {
    /// Take the rows in file order
    #[arg(long)]
    no_shuffle: bool,
    /// Cut rows to this many tokens [default: the model's limit]
    #[arg(long, value_name = "TOKENS", value_parser = count)]
    max_length: Option<usize>,
    /// Fill each row with samples up to --max-length; they do not see each other
    #[arg(long)]
    packing: bool,
    /// The column of the prompts, if it has no usual name
    #[arg(long, value_name = "NAME")]
    prompt_column: Option<String>,
    /// The column of the responses, if it has no usual name
    #[arg(long, value_name = "NAME")]
    response_column: Option<String>,
    /// Rows to evaluate on after the last step
    #[arg(long, value_name = "FILE")]
    eval_data: Option<PathBuf>,
}

impl DataFlags {
    pub fn apply(&self, config: &mut TrainConfig) {
        config.data_options.max_length = self.max_length;
        config.data_options.prompt_column = self.prompt_column.clone();
        config.data_options.response_column = self.response_column.clone();
        config.shuffle = !self.no_shuffle;
        config.packing = self.packing;
        config.eval_data = self.eval_data.clone();
    }
}
