//! What the engine must know of a tensor's part in its model.

use crate::names;

/// A layer declares it through its [`Param`](crate::Param)s.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Role {
    pub decays: bool,
    /// Whether a router decides which tokens it sees, which may be none.
    pub is_routed: bool,
    /// Whether its rows stand for words or classes: an embedding or a head, and so no hidden matrix.
    pub is_table: bool,
    /// Whether it is a language model's head.
    pub gives_logits: bool,
    /// Whether it is an expert's or a router's, which LoRA's `all-linear` leaves out.
    pub is_adapted_by_name: bool,
    /// Whether it scores experts.
    pub is_router: bool,
    /// Whether a layer reads it only through [`Param::weight`](crate::Param::weight), for a product, so it can be quantized.
    pub is_multiplied: bool,
    /// Whether its few outputs steer so much that FP8 leaves it out.
    pub is_sensitive: bool,
}

/// Parts of the names of tables, beside those that contain `embed`.
const TABLES: [&str; 13] = [
    "emb",
    "wte",
    "wpe",
    "shared",
    "relative_attention_bias",
    "lm_head",
    "head",
    "classifier",
    "score",
    "qa_outputs",
    "seq_relationship",
    "predictions.decoder",
    "classification_head.out_proj",
];

impl Role {
    /// What transformers' customs make of a name. Ordinary candle code declares nothing, so this is all that is known of
    /// its tensors. Nothing else in the engine reads a meaning from a name.
    pub fn by_custom(name: &str) -> Self {
        let (lowercase, parts) = (name.to_lowercase(), || name.split('.'));
        let is_bias_or_norm = ["bias", "layernorm", "rmsnorm"].iter().any(|word| lowercase.contains(word))
            || lowercase.split('.').any(|part| part == "norm" || part.ends_with("_norm"));
        Self {
            decays: !is_bias_or_norm,
            is_routed: parts().zip(parts().skip(1)).any(|(list, at)| list == "experts" && at.parse::<usize>().is_ok()),
            is_table: name.contains("embed") || TABLES.iter().any(|part| names::matches(part, name)),
            gives_logits: name.ends_with("lm_head.weight"),
            is_adapted_by_name: false,
            is_router: parts().any(|part| ["gate", "router", "shared_expert_gate"].contains(&part)),
            is_multiplied: false,
            is_sensitive: false,
        }
    }
}
