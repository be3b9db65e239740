//! The text model of a multimodal checkpoint, whose configuration is the key `text_config`.

use serde_json::Value;

const TEXT: &str = "text_config";

/// A key that [`text_of`] sets, so that a new model's tensors get the names that they have in such a checkpoint.
pub(crate) const IS_A_PART: &str = "is_part_of_a_multimodal_model";

/// Each `model_type`, with that of its text model unless the configuration names another.
const MULTIMODAL: [(&str, &str); 5] = [
    ("gemma3", "gemma3_text"),
    ("gemma4", "gemma4_text"),
    ("mistral3", "mistral"),
    ("qwen3_5", "qwen3_5_text"),
    ("qwen3_5_moe", "qwen3_5_moe_text"),
];

fn usual_type(config: &Value) -> Option<&'static str> {
    MULTIMODAL
        .iter()
        .find(|(whole, _)| config["model_type"] == *whole && config[TEXT].is_object())
        .map(|(_, text)| *text)
}

pub(crate) fn is_multimodal(config: &Value) -> bool {
    usual_type(config).is_some()
}

/// The keys of the model that is trained. Those that transformers reads from the whole model are taken from there.
pub(crate) fn text_of(config: &Value) -> Value {
    let Some(usual) = usual_type(config) else { return config.clone() };
    let mut text = config[TEXT].clone();
    if text["model_type"].is_null() {
        text["model_type"] = usual.into();
    }
    for key in ["tie_word_embeddings", "quantization_config"].into_iter().filter(|key| !config[key].is_null()) {
        text[key] = config[key].clone();
    }
    text[IS_A_PART] = true.into();
    text
}

pub(crate) fn set_tied(config: &mut Value, is_tied: bool) {
    config["tie_word_embeddings"] = is_tied.into();
    if is_multimodal(config) {
        config[TEXT]["tie_word_embeddings"] = is_tied.into();
    }
}

pub(crate) fn set_vocab_size(config: &mut Value, size: usize) {
    let text = if is_multimodal(config) { &mut config[TEXT] } else { config };
    text["vocab_size"] = size.into();
    // Gemma 4 has a second table.
    if text["vocab_size_per_layer_input"].as_u64().is_some_and(|rows| rows < size as u64) {
        text["vocab_size_per_layer_input"] = size.into();
    }
}
