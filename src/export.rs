//! `candle-zero export`.

use std::path::PathBuf;

use candle_core::{DType, Error};
use candle_zero_train::{Export, Gguf, GgufType};
use clap::{Args, ValueEnum};

use crate::console::print_result;
use crate::failure::Failure;
use crate::flags::values::{DTYPES, Words, one_of};

const QUANTIZED: Words<GgufType> = &[(GgufType::Q8, &["q8_0"]), (GgufType::Q4Medium, &["q4_k_m"])];

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Format {
    Safetensors,
    Gguf,
}

#[derive(Args)]
pub struct Flags {
    /// A checkpoint of `train`, such as OUTPUT_DIR/checkpoint-500, one of DeepSpeed's ZeRO, or an adapter's folder; for GGUF also a model
    checkpoint: PathBuf,
    /// Gets the model; it must not hold one already
    #[arg(long, value_name = "DIR")]
    output_dir: PathBuf,
    /// A folder as the Hub has them, or one file for llama.cpp
    #[arg(long, ignore_case = true, default_value = "safetensors")]
    format: Format,
    /// The type of the weights [default: the one that the run saves in; f16 for GGUF]
    #[arg(long, ignore_case = true, value_parser = one_of(DTYPES))]
    dtype: Option<DType>,
    /// For GGUF: fewer bits, in place of a --dtype
    #[arg(long, ignore_case = true, value_name = "TYPE", value_parser = one_of(QUANTIZED), conflicts_with = "dtype")]
    quantize: Option<GgufType>,
    /// The model that the run started from, if it had frozen tensors and that model has moved; for DeepSpeed's, its config.json
    #[arg(long, value_name = "DIR_OR_HUB_ID")]
    model: Option<String>,
    /// Add a LoRA adapter to its base's weights, and write a whole model, as GGUF always is
    #[arg(long)]
    merge_adapter: bool,
}

pub fn run(flags: Flags) -> Result<(), Failure> {
    let (source, model, folder) = (&flags.checkpoint, flags.model.as_deref(), &flags.output_dir);
    let written = if flags.format == Format::Gguf {
        let kind = flags.quantize.unwrap_or(match flags.dtype {
            Some(DType::F32) => GgufType::F32,
            Some(DType::BF16) => GgufType::BF16,
            _ => GgufType::F16,
        });
        Gguf::new(source, model, kind, folder).map_err(Failure::BadInput)?.write().map(PathBuf::from)
    } else if flags.quantize.is_some() {
        return Err(Failure::BadInput(Error::Msg("--quantize needs --format gguf".to_owned())));
    } else {
        let export = Export::new(source, model, flags.merge_adapter, folder).map_err(Failure::BadInput)?;
        export.write(flags.dtype).map(|()| folder.clone())
    };
    written.and_then(|path| print_result(format_args!("exported to {}", path.display()))).map_err(Failure::WhileRunning)
}
