//! `candle-zero export`.

use std::path::PathBuf;

use candle_zero_train::Export;
use clap::Args;

use crate::console::print_result;
use crate::failure::Failure;
use crate::flags::values::{DTYPES, one_of};

#[derive(Args)]
pub struct Flags {
    /// A checkpoint of `train`, such as OUTPUT_DIR/checkpoint-500, one of DeepSpeed's ZeRO, or an adapter's folder
    checkpoint: PathBuf,
    /// Gets the model; it must not hold one already
    #[arg(long, value_name = "DIR")]
    output_dir: PathBuf,
    /// The type of the weights [default: the one that the run saves in]
    #[arg(long, ignore_case = true, value_parser = one_of(DTYPES))]
    dtype: Option<candle_core::DType>,
    /// The model that the run started from, if it had frozen tensors and that model has moved; for DeepSpeed's, its config.json
    #[arg(long, value_name = "DIR_OR_HUB_ID")]
    model: Option<String>,
    /// Add a LoRA adapter to its base's weights, and write a whole model
    #[arg(long)]
    merge_adapter: bool,
}

pub fn run(flags: Flags) -> Result<(), Failure> {
    let export = Export::new(&flags.checkpoint, flags.model.as_deref(), flags.merge_adapter, &flags.output_dir)
        .map_err(Failure::BadInput)?;
    export.write(flags.dtype).map_err(Failure::WhileRunning)?;
    print_result(format_args!("exported to {}", flags.output_dir.display())).map_err(Failure::WhileRunning)
}
