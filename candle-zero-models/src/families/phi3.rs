//! Phi-3 and Phi-4: LLaMA with its projections joined, a rope that may turn part of a head, and longrope.

use candle_zero_layers::{Attention, Layer, Sublayer};

use super::llama::Parts;
use super::{Family, OTHER, Read};
use crate::ModelOptions;
use crate::config::{Keys, RopeConfig};

pub(super) const FAMILY: Family = Family {
    model_type: "phi3",
    defaults: r#"{"max_position_embeddings": 4096, "original_max_position_embeddings": 4096, "rms_norm_eps": 1e-5}"#,
    tuned: Some(read),
    // PEFT has no default for it.
    lora_targets: &["qkv_proj"],
    ..OTHER
};

fn read(keys: Keys, options: &ModelOptions) -> Read {
    let parts = Parts::new(keys, options)?;
    let (width, heads, dropout) =
        (parts.config.width, parts.config.heads, keys.rate("resid_pdrop", 0.0, options.dropout)?);
    let (rope, window) = (RopeConfig::new(keys, heads.dim)?.partial()?, keys.window()?);
    let parts = Parts { rope_context: rope.context(), ..parts };
    parts.decoder(move |vb, _| {
        let linear = |inputs, name, outputs| parts.linear(&vb.pp("self_attn"), inputs, &[(name, outputs)], false);
        let qkv = linear(width, "qkv_proj", heads.query_width() + 2 * heads.key_width())?;
        let plain = Attention::new(qkv, linear(heads.query_width(), "o_proj", width)?, heads);
        let feed_forward = parts.feed_forward_of(vb, &[("gate_up_proj", 2 * parts.config.mlp_width)])?;
        Ok(Layer::new(
            Sublayer::new(parts.norm(vb, "input_layernorm")?, Attention { rope: Some(rope.clone()), window, ..plain })
                .with_dropout(dropout),
            Sublayer::new(parts.norm(vb, "post_attention_layernorm")?, feed_forward).with_dropout(dropout),
        ))
    })
}
