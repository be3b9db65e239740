//! Qwen2, which has biases of its queries, keys and values, and Qwen3, which norms each head instead.

use candle_core::Result;
use candle_zero_layers::Attention;

use super::llama::Parts;
use super::{Family, OTHER, Read};
use crate::ModelOptions;
use crate::config::Keys;

pub(super) const QWEN2: Family = Family {
    model_type: "qwen2",
    defaults: r#"{"max_position_embeddings": 32768, "sliding_window": 4096}"#,
    tuned: Some(qwen2),
    ..OTHER
};

pub(super) const QWEN3: Family = Family {
    model_type: "qwen3",
    defaults: r#"{"max_position_embeddings": 32768, "sliding_window": 4096, "head_dim": 128}"#,
    tuned: Some(qwen3),
    ..OTHER
};

fn qwen2(keys: Keys, options: &ModelOptions) -> Read {
    let parts = Parts { qkv_bias: true, ..Parts::new(keys, options)? };
    let (rope, windows) = (parts.rope(keys)?, windows(keys, &parts)?);
    parts.decoder(move |vb, at| parts.layer(vb, parts.attention(vb, Some(&rope), windows[at])?))
}

fn qwen3(keys: Keys, options: &ModelOptions) -> Read {
    let parts = Parts::new(keys, options)?.with_attention_bias(keys)?;
    let (rope, windows) = (parts.rope(keys)?, windows(keys, &parts)?);
    parts.decoder(move |vb, at| {
        let norms = parts.head_norms(vb, [parts.config.heads.dim; 2])?;
        parts.layer(vb, Attention { norms, ..parts.attention(vb, Some(&rope), windows[at])? })
    })
}

fn windows(keys: Keys, parts: &Parts) -> Result<Vec<Option<usize>>> {
    if !keys.or("use_sliding_window", false)? {
        return Ok(vec![None; parts.config.layers]);
    }
    let (window, first_sliding) = (keys.window()?, keys.or("max_window_layers", 28)?);
    let slides = parts.config.sliding_layers(keys, |layer| layer >= first_sliding)?;
    Ok(slides.into_iter().map(|slides| window.filter(|_| slides)).collect())
}
