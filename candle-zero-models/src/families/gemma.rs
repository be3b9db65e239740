//! Gemma 2 and Gemma 3. A norm stands on both sides of each branch, and scales by one plus its weight. Gemma 2 caps its
//! scores; Gemma 3 norms its heads instead, and its layers with a window have a rope of their own.

use candle_core::Result;
use candle_nn::VarBuilder;
use candle_zero_layers::{Attention, Branch, Layer, Norm, Sublayer};

use super::llama::Parts;
use super::{Family, OTHER, Read};
use crate::ModelOptions;
use crate::config::{Keys, RopeConfig};

pub(super) const GEMMA2: Family = Family {
    model_type: "gemma2",
    defaults: r#"{"head_dim": 256, "max_position_embeddings": 8192, "tie_word_embeddings": true, "pad_token_id": 0,
        "sliding_window": 4096, "attn_logit_softcapping": 50, "final_logit_softcapping": 30}"#,
    tuned: Some(gemma2),
    ..OTHER
};

// The Hub's multimodal checkpoints leave out every size that is the default.
pub(super) const GEMMA3: Family = Family {
    model_type: "gemma3_text",
    defaults: r#"{"head_dim": 256, "max_position_embeddings": 131072, "tie_word_embeddings": true, "pad_token_id": 0,
        "rope_theta": 1000000, "sliding_window": 4096, "vocab_size": 262208, "num_attention_heads": 8,
        "num_key_value_heads": 4}"#,
    tuned: Some(gemma3),
    ..OTHER
};

/// What every Gemma has.
pub(super) fn parts(keys: Keys, options: &ModelOptions) -> Result<Parts> {
    let parts =
        Parts::activated_by(keys, options, "hidden_activation", "gelu_pytorch_tanh")?.with_attention_bias(keys)?;
    let embedding_scale = (parts.config.width as f32).sqrt();
    Ok(Parts { embedding_scale, logit_cap: keys.positive("final_logit_softcapping")?, ..parts })
}

/// Between its two norms.
pub(super) fn sublayer<B: Branch>(
    parts: &Parts,
    vb: &VarBuilder,
    before: &str,
    after: &str,
    branch: B,
) -> Result<Sublayer<B>> {
    Ok(Sublayer::new(parts.norm(vb, before)?, branch).with_norm_after(parts.norm(vb, after)?))
}

fn parts_before_4(keys: Keys, options: &ModelOptions) -> Result<Parts> {
    keys.refuse_if_set(&["use_bidirectional_attention"])?;
    let mut parts = Parts { load_norm: Norm::rms_around_one, ..parts(keys, options)? };
    parts.config.heads.scale = keys.positive("query_pre_attn_scalar")?.unwrap_or(256.0).sqrt().recip();
    Ok(parts)
}

fn layer(parts: &Parts, vb: &VarBuilder, attention: Attention) -> Result<Layer> {
    Ok(Layer::new(
        sublayer(parts, vb, "input_layernorm", "post_attention_layernorm", attention)?,
        sublayer(parts, vb, "pre_feedforward_layernorm", "post_feedforward_layernorm", parts.feed_forward(vb)?)?,
    ))
}

fn gemma2(keys: Keys, options: &ModelOptions) -> Read {
    let mut parts = parts_before_4(keys, options)?;
    parts.config.heads.cap = keys.positive("attn_logit_softcapping")?;
    let (rope, window, slides) =
        (parts.rope(keys)?, keys.window()?, parts.config.sliding_layers(keys, |at| at % 2 == 0)?);
    parts.decoder(move |vb, at| layer(&parts, vb, parts.attention(vb, Some(&rope), window.filter(|_| slides[at]))?))
}

fn gemma3(keys: Keys, options: &ModelOptions) -> Read {
    if keys.raw("attn_logit_softcapping").is_some() {
        return Err(keys.refuse("attn_logit_softcapping", "transformers does not apply it in this family"));
    }
    let parts = parts_before_4(keys, options)?;
    let pattern = keys.size_or("sliding_window_pattern", keys.size_or("_sliding_window_pattern", 6)?)?;
    let (dim, window) = (parts.config.heads.dim, keys.window()?);
    let slides = parts.config.sliding_layers(keys, |at| (at + 1) % pattern != 0)?;
    let (far, near) =
        (parts.rope(keys)?, RopeConfig::of_sliding_layers(keys, "rope_local_base_freq", dim)?.whole(dim)?);
    parts.decoder(move |vb, at| {
        let (rope, window) = if slides[at] { (&near, window) } else { (&far, None) };
        let attention = parts.attention(vb, Some(rope), window)?;
        layer(&parts, vb, Attention { norms: parts.head_norms(vb, [dim; 2])?, ..attention })
    })
}
