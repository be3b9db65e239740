//! Granite: LLaMA with constant factors of its embedding, its scores, its branches and its logits.

use candle_zero_layers::{Layer, Sublayer};

use super::llama::Parts;
use super::{Family, OTHER, Read};
use crate::ModelOptions;
use crate::config::Keys;

pub(super) const FAMILY: Family =
    Family { model_type: "granite", defaults: r#"{"max_position_embeddings": 2048}"#, tuned: Some(read), ..OTHER };

fn read(keys: Keys, options: &ModelOptions) -> Read {
    let factor = |key| keys.positive(key).map(|factor| factor.unwrap_or(1.0));
    let mut parts = Parts::new(keys, options)?.with_biases(keys)?;
    parts.embedding_scale = factor("embedding_multiplier")?;
    // In place of the inverse root of a head's size.
    parts.config.heads.scale = factor("attention_multiplier")?;
    parts.logit_scale = factor("logits_scaling")?.recip();
    let (rope, scale) = (parts.rope(keys)?, factor("residual_multiplier")?);
    parts.decoder(move |vb, _| {
        Ok(Layer::new(
            Sublayer::new(parts.norm(vb, "input_layernorm")?, parts.attention(vb, Some(&rope), None)?)
                .with_scale(scale),
            Sublayer::new(parts.norm(vb, "post_attention_layernorm")?, parts.feed_forward(vb)?).with_scale(scale),
        ))
    })
}
