//! `quantization_config`: the formats whose weights can be read.

use candle_core::{Result, bail};
use candle_zero::Nf4;
use serde_json::{Value, json};

use super::Keys;

const KEY: &str = "quantization_config";

/// What a checkpoint's quantized weights become.
pub(crate) enum Quantization {
    /// bf16, from the format with this name.
    Widened(String),
    Kept(Nf4),
}

fn read(own: &Value) -> Result<Quantization> {
    let has_known_blocks = [Value::Null, json!([128, 128])].contains(&own["weight_block_size"]);
    let is_nf4 = own["load_in_4bit"] == true && own["bnb_4bit_quant_type"] == "nf4";
    let method = own["quant_method"].as_str().unwrap_or(if is_nf4 { "bitsandbytes" } else { "an unnamed format" });
    let name = match method.to_uppercase() {
        name if name == "MXFP4" || (name == "FP8" && has_known_blocks) => return Ok(Quantization::Widened(name)),
        name if name != "BITSANDBYTES" => name,
        _ if is_nf4 => return Ok(Quantization::Kept(Nf4 { double_quant: own["bnb_4bit_use_double_quant"] == true })),
        _ => format!("bitsandbytes' {}", if own["load_in_4bit"] == true { "FP4" } else { "8 bits" }),
    };
    bail!(
        "key {KEY} names {name}, which cannot be read: only bitsandbytes' NF4, MXFP4, and FP8 with a scale for a tensor \
         or for each 128 x 128 can. Use the unquantized model, with --quantize nf4 to hold it in 4 bits"
    )
}

/// Fails unless the weights are plain, or in such a format.
pub(crate) fn check_quantization(keys: Keys) -> Result<()> {
    keys.raw(KEY).map(read).transpose().map(drop)
}

/// Makes a checked configuration that of the plain weights, and returns the format that it named.
pub(crate) fn forget_quantization(config: &mut Value) -> Option<Quantization> {
    let of_text = config.get_mut("text_config").and_then(|text| text.as_object_mut()?.shift_remove(KEY));
    read(&config.as_object_mut()?.shift_remove(KEY).or(of_text)?).ok()
}
