//! A family turns a configuration into layers, and names their tensors. It knows nothing of sharding, LoRA or precision.

mod bert;
mod deepseek;
mod encoder_heads;
mod gemma;
mod gemma4;
mod glm4;
mod gpt2;
mod gpt_oss;
mod granite;
mod llama;
mod mistral;
mod mixture;
mod modernbert;
mod olmo3;
mod phi3;
mod qwen;
mod qwen3_5;
mod rwkv;
mod smollm3;
pub(crate) mod t5;

use std::sync::Arc;

use candle_core::Result;
use candle_nn::VarBuilder;
use candle_zero_layers::Embedding;
use serde_json::{Map, Value};

use crate::ModelOptions;
use crate::config::{DecoderConfig, Keys, is_multimodal, text_of};
use crate::networks::Architecture;

const ALL: [Family; 28] = [
    bert::BERT,
    deepseek::FAMILY,
    bert::DISTILBERT,
    gemma::GEMMA2,
    gemma::GEMMA3,
    gemma4::FAMILY,
    glm4::FAMILY,
    gpt2::FAMILY,
    gpt_oss::FAMILY,
    granite::FAMILY,
    llama::FAMILY,
    mistral::MINISTRAL3,
    mistral::MISTRAL,
    mistral::MIXTRAL,
    modernbert::FAMILY,
    t5::MT5,
    olmo3::FAMILY,
    phi3::FAMILY,
    qwen::QWEN2,
    qwen::QWEN3,
    qwen3_5::WITH_EXPERTS,
    qwen3_5::DENSE,
    qwen::QWEN3_MOE,
    bert::ROBERTA,
    rwkv::FAMILY,
    smollm3::FAMILY,
    t5::T5,
    bert::XLM_ROBERTA,
];

/// LLaMA's names, which most families have.
const OTHER: Family = Family {
    model_type: "",
    defaults: "{}",
    tuned: None,
    embedding: "model.embed_tokens",
    head: "lm_head",
    can_be_untied: true,
    lora_targets: &["q_proj", "v_proj"],
};

pub(crate) type Read = Result<Arc<dyn Architecture>>;

#[derive(Clone, Copy)]
pub(crate) struct Family {
    pub model_type: &'static str,
    /// A JSON object with transformers' defaults, where they are the family's own.
    defaults: &'static str,
    /// Checks a configuration that has those defaults.
    pub tuned: Option<fn(Keys, &ModelOptions) -> Read>,
    /// The modules of the two tables, as PEFT knows them.
    pub embedding: &'static str,
    pub head: &'static str,
    pub can_be_untied: bool,
    /// PEFT's default.
    pub lora_targets: &'static [&'static str],
}

impl Family {
    /// That of the text model, if it is multimodal. One that is not known has the usual names, and no layers.
    pub fn of(config: &Value) -> Self {
        let text = text_of(config);
        let family = ALL.into_iter().find(|family| text["model_type"] == family.model_type).unwrap_or(OTHER);
        if is_multimodal(config) { Self { embedding: "model.language_model.embed_tokens", ..family } } else { family }
    }

    /// For messages.
    pub fn all_tuned() -> String {
        ALL.iter().filter_map(|family| family.tuned.map(|_| family.model_type)).collect::<Vec<_>>().join(", ")
    }

    /// The keys of `config`'s text model, with a default for each key that it lacks.
    pub fn with_defaults(&self, config: &Value) -> Value {
        let mut keys: Map<String, Value> = serde_json::from_str(self.defaults).expect("a test reads them all");
        keys.extend(text_of(config).as_object().into_iter().flat_map(Clone::clone));
        keys.into()
    }
}

/// Where a model's tensors lie, but for its head: under `prefix`, unless it was saved bare, as `telltale` shows.
fn body<'a>(vb: &VarBuilder<'a>, prefix: &str, telltale: &str) -> VarBuilder<'a> {
    if vb.contains_tensor(telltale) { vb.clone() } else { vb.pp(prefix) }
}

/// The modules of a decoder's body and of its head. A multimodal checkpoint has transformers 5's names, or the older ones.
pub(crate) fn decoder_modules(vb: &VarBuilder, config: &DecoderConfig) -> [&'static str; 2] {
    let all = [
        ["model", OTHER.head],
        ["model.language_model", OTHER.head],
        ["language_model.model", "language_model.lm_head"],
    ];
    let stored = all.into_iter().find(|[body, _]| vb.pp(body).contains_tensor("norm.weight"));
    stored.unwrap_or(all[usize::from(config.is_a_part)])
}

/// A table of words under the first of its `names` that the weights have: of tied ones, a safetensors file keeps any.
fn words(names: &[VarBuilder], shape: (usize, usize), stdev: f64, is_shared: bool) -> Result<Embedding> {
    let stored = names.iter().find(|vb| is_shared && vb.contains_tensor("weight")).unwrap_or(&names[0]);
    Embedding::load(stored, shape, stdev, is_shared).map(Embedding::in_tiles)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_default_stands_for_a_key_that_is_absent_but_not_for_a_null() {
        assert!(ALL.iter().all(|family| family.with_defaults(&Value::Null).is_object()));
        let window = |config| mistral::MISTRAL.with_defaults(&config)["sliding_window"].as_u64();
        assert_eq!(
            [serde_json::json!({}), serde_json::json!({"sliding_window": null})].map(window),
            [Some(4096), None]
        );
    }
}
