//! Qwen2, which has biases of its queries, keys and values, and Qwen3, which norms each head instead and may
//! have experts.

use candle_core::Result;
use candle_zero_layers::Attention;

use super::llama::Parts;
use super::mixture::Mixture;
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

pub(super) const QWEN3_MOE: Family = Family {
    model_type: "qwen3_moe",
    defaults: r#"{"max_position_embeddings": 32768, "sliding_window": 4096, "num_experts_per_tok": 8,
        "moe_intermediate_size": 768}"#,
    tuned: Some(qwen3_moe),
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

fn qwen3_moe(keys: Keys, options: &ModelOptions) -> Read {
    let mut parts = Parts::new(keys, options)?.with_attention_bias(keys)?;
    let plain = Mixture::new(keys, &parts, ["num_experts", "num_experts_per_tok", "moe_intermediate_size"])?;
    let (mut mixture, step) = (plain.with_balancing(keys, options)?, keys.size_or("decoder_sparse_step", 1)?);
    mixture.choice.renormalises = keys.or("norm_topk_prob", false)?;
    let dense: Vec<usize> = keys.or("mlp_only_layers", Vec::new())?;
    let is_sparse = move |at: usize| (at + 1).is_multiple_of(step) && !dense.contains(&at);
    parts.routing = Some(mixture.routing).filter(|_| (0..parts.config.layers).any(&is_sparse));
    let (rope, window) = (parts.rope(keys)?, if keys.or("use_sliding_window", false)? { keys.window()? } else { None });
    parts.decoder(move |vb, at| {
        let norms = parts.head_norms(vb, [parts.config.heads.dim; 2])?;
        let attention = Attention { norms, ..parts.attention(vb, Some(&rope), window)? };
        if is_sparse(at) {
            parts.layer_of(vb, attention, mixture.plain(&parts, &vb.pp("mlp"))?)
        } else {
            parts.layer(vb, attention)
        }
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
