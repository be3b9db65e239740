//! `quantization_config`: the formats whose weights are read as bf16.

use candle_core::{Result, bail};
use serde_json::{Value, json};

use super::Keys;

const KEY: &str = "quantization_config";

/// Fails unless the weights are plain, or in such a format.
pub(crate) fn check_quantization(keys: Keys) -> Result<()> {
    let Some(own) = keys.raw(KEY) else { return Ok(()) };
    let has_known_blocks = [Value::Null, json!([128, 128])].contains(&own["weight_block_size"]);
    if own["quant_method"] != "mxfp4" && !(own["quant_method"] == "fp8" && has_known_blocks) {
        bail!(
            "key {KEY} is set: of quantized weights, only MXFP4 and FP8 with a scale for a tensor or for each 128 x 128 \
             can be trained; use the unquantized model"
        );
    }
    Ok(())
}

/// Makes a checked configuration that of the plain weights, and returns the format that it named.
pub(crate) fn forget_quantization(config: &mut Value) -> Option<String> {
    let of_text = config.get_mut("text_config").and_then(|text| text.as_object_mut()?.shift_remove(KEY));
    let own = config.as_object_mut()?.shift_remove(KEY).or(of_text)?;
    own["quant_method"].as_str().map(str::to_uppercase)
}
