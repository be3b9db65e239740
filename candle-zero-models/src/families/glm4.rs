//! GLM-4. It has a norm on both sides of each branch, and its rope pairs neighbours in a part of each head.

use candle_zero_layers::{Layer, Sublayer};

use super::llama::Parts;
use super::{Family, OTHER, Read};
use crate::ModelOptions;
use crate::config::{Keys, RopeConfig};

pub(super) const FAMILY: Family = Family {
    model_type: "glm4",
    defaults: r#"{"head_dim": 128, "max_position_embeddings": 131072, "num_key_value_heads": 2, "pad_token_id": 151329,
        "partial_rotary_factor": 0.5, "rms_norm_eps": 1.5625e-7}"#,
    tuned: Some(read),
    ..OTHER
};

fn read(keys: Keys, options: &ModelOptions) -> Read {
    let parts = Parts { qkv_bias: keys.or("attention_bias", true)?, ..Parts::new(keys, options)? };
    let rope = RopeConfig::new(keys, parts.config.heads.dim)?.partial()?.interleaved();
    parts.decoder(move |vb, _| {
        let attention = parts.attention(vb, Some(&rope), None)?;
        let feed_forward = parts.feed_forward_of(vb, &[("gate_up_proj", 2 * parts.config.mlp_width)])?;
        Ok(Layer::new(
            Sublayer::new(parts.norm(vb, "input_layernorm")?, attention)
                .with_norm_after(parts.norm(vb, "post_self_attn_layernorm")?),
            Sublayer::new(parts.norm(vb, "post_attention_layernorm")?, feed_forward)
                .with_norm_after(parts.norm(vb, "post_mlp_layernorm")?),
        ))
    })
}
