//! Turns each decoder-only family's `config.json` into upstream's configuration, and refuses what that cannot say.

use candle_core::Result;
use candle_zero_layers::RopeScaling;
use candle_zero_nn::Activation;
use candle_zero_transformers::models::{gemma2, gemma3, llama, mistral, phi3, qwen2, qwen3, qwen3_moe};

use super::decoder::{Llama, family};
use super::shape::{Shape, unscaled};
use crate::config::{Keys, RopeConfig};
use crate::families::Read;

/// Upstream's configurations share these fields, by name only.
macro_rules! config {
    ($family:ident, $shape:ident, { $($own:tt)* }) => {
        $family::Config {
            vocab_size: $shape.config.vocab_size,
            hidden_size: $shape.config.width,
            intermediate_size: $shape.config.mlp_width,
            num_hidden_layers: $shape.config.layers,
            num_attention_heads: $shape.config.heads.query,
            num_key_value_heads: $shape.config.heads.key_value,
            max_position_embeddings: $shape.positions,
            rms_norm_eps: $shape.config.eps,
            $($own)*
        }
    };
}

fn with<M>(mut model: M, change: impl FnOnce(&mut M)) -> M {
    change(&mut model);
    model
}

fn require_tie(keys: Keys, shape: Shape, tied: bool) -> Result<()> {
    if shape.config.tied == tied {
        Ok(())
    } else {
        Err(keys.refuse("tie_word_embeddings", "the stock model has no such head"))
    }
}

pub(super) fn llama(keys: Keys, shape: Shape) -> Read {
    keys.refuse_if_set(&["attention_bias", "mlp_bias"])?;
    if !matches!(shape.activation, Activation::Silu | Activation::Swish) {
        return Err(keys.refuse("hidden_act", "the stock model has silu only"));
    }
    let rope = RopeConfig::new(keys, shape.config.heads.dim)?;
    let rope_scaling = match rope.scaling {
        RopeScaling::None => None,
        RopeScaling::Llama3 { factor, context, low, high } => Some(llama::Llama3RopeConfig {
            factor,
            low_freq_factor: low,
            high_freq_factor: high,
            original_max_position_embeddings: context as usize,
            rope_type: llama::Llama3RopeType::Llama3,
        }),
        _ => return Err(rope.refuse("this stock model has llama3 rope scaling only")),
    };
    let config = config!(llama, shape, {
        use_flash_attn: true,
        rope_theta: rope.theta as f32,
        rope_scaling,
        tie_word_embeddings: shape.config.tied,
        bos_token_id: None,
        eos_token_id: None,
    });
    family(shape, move |vb| Llama::load(vb, &config))
}

pub(super) fn mistral(keys: Keys, shape: Shape) -> Read {
    require_tie(keys, shape, false)?;
    let window = keys.window()?;
    let windows = shape.windows(keys, window, |_| true)?;
    let config = config!(mistral, shape, {
        head_dim: Some(shape.config.heads.dim),
        hidden_act: shape.activation,
        rope_theta: shape.plain_rope(keys)?.theta,
        sliding_window: window,
        use_flash_attn: true,
    });
    family(shape, move |vb| mistral::Model::new(&config, vb).map(|model| with(model, |own| own.set_windows(&windows))))
}

pub(super) fn qwen2(keys: Keys, shape: Shape) -> Read {
    let window = if keys.or("use_sliding_window", false)? { keys.window()? } else { None };
    let first_sliding = keys.or("max_window_layers", 28)?;
    let windows = shape.windows(keys, window, |layer| layer >= first_sliding)?;
    let config = config!(qwen2, shape, {
        hidden_act: shape.activation,
        rope_theta: shape.plain_rope(keys)?.theta,
        tie_word_embeddings: shape.config.tied,
        use_sliding_window: window.is_some(),
        sliding_window: window.unwrap_or(shape.positions),
        max_window_layers: first_sliding,
    });
    family(shape, move |vb| {
        qwen2::ModelForCausalLM::new(&config, vb).map(|model| with(model, |own| own.set_windows(&windows)))
    })
}

macro_rules! qwen3_config {
    ($family:ident, $keys:ident, $shape:ident, { $($own:tt)* }) => {{
        $keys.refuse_if_set(&["use_sliding_window"])?;
        $shape.check_layer_types($keys, |_| false)?;
        config!($family, $shape, {
            head_dim: $shape.config.heads.dim,
            hidden_act: $shape.activation,
            attention_bias: $keys.or("attention_bias", false)?,
            rope_theta: $shape.plain_rope($keys)?.theta,
            tie_word_embeddings: $shape.config.tied,
            use_sliding_window: false,
            sliding_window: None,
            max_window_layers: $shape.config.layers,
            $($own)*
        })
    }};
}

pub(super) fn qwen3(keys: Keys, shape: Shape) -> Read {
    let config = qwen3_config!(qwen3, keys, shape, {});
    family(shape, move |vb| qwen3::ModelForCausalLM::new(&config, vb))
}

pub(super) fn qwen3_moe(keys: Keys, shape: Shape) -> Read {
    if keys.or("output_router_logits", false)? {
        return Err(keys.refuse("output_router_logits", "the stock model has no load-balancing loss"));
    }
    let dense: Vec<usize> = keys.or("mlp_only_layers", Vec::new())?;
    let experts =
        keys.size(if keys.raw("num_local_experts").is_some() { "num_local_experts" } else { "num_experts" })?;
    let chosen = keys.size_or("num_experts_per_tok", 8)?;
    if chosen > experts {
        return Err(keys.refuse("num_experts_per_tok", &format!("there are only {experts} experts")));
    }
    let config = qwen3_config!(qwen3_moe, keys, shape, {
        decoder_sparse_step: keys.size_or("decoder_sparse_step", 1)?,
        moe_intermediate_size: keys.size_or("moe_intermediate_size", 768)?,
        num_experts: experts,
        num_experts_per_tok: chosen,
        norm_topk_prob: keys.or("norm_topk_prob", false)?,
    });
    family(shape, move |vb| qwen3_moe::ModelForCausalLM::with_mlp_only_layers(&config, &dense, vb))
}

pub(super) fn phi3(keys: Keys, shape: Shape) -> Read {
    // Upstream's longrope multiplies by its factors where transformers divides, and lacks the attention factor.
    let (RopeConfig { theta, width, .. }, head_dim) = (shape.plain_rope(keys)?, shape.config.heads.dim);
    let window = keys.window()?;
    let config = config!(phi3, shape, {
        hidden_act: shape.activation,
        rope_theta: theta,
        rope_scaling: None,
        original_max_position_embeddings: None,
        // Upstream rounds the width down.
        partial_rotary_factor: (width < head_dim).then_some((width as f64 + 0.5) / head_dim as f64),
        tie_word_embeddings: shape.config.tied,
        bos_token_id: None,
        eos_token_id: None,
    });
    family(shape, move |vb| {
        phi3::Model::new(&config, vb).map(|model| with(model, |own| own.set_sliding_window(window)))
    })
}

macro_rules! gemma_config {
    ($family:ident, $keys:ident, $shape:ident, { $($own:tt)* }) => {{
        require_tie($keys, $shape, true)?;
        $keys.refuse_if_set(&["use_bidirectional_attention"])?;
        config!($family, $shape, {
            head_dim: $shape.config.heads.dim,
            hidden_activation: $shape.activation,
            attention_bias: $keys.or("attention_bias", false)?,
            query_pre_attn_scalar: $keys.size_or("query_pre_attn_scalar", 256)?,
            $($own)*
        })
    }};
}

pub(super) fn gemma2(keys: Keys, shape: Shape) -> Read {
    let windows = shape.windows(keys, keys.window()?, |layer| layer % 2 == 0)?;
    let config = gemma_config!(gemma2, keys, shape, {
        rope_theta: shape.plain_rope(keys)?.theta,
        sliding_window: keys.window()?,
        attn_logit_softcapping: keys.optional("attn_logit_softcapping")?,
        final_logit_softcapping: keys.optional("final_logit_softcapping")?,
    });
    family(shape, move |vb| {
        gemma2::Model::new(true, &config, vb).map(|model| with(model, |own| own.set_windows(&windows)))
    })
}

pub(super) fn gemma3(keys: Keys, shape: Shape) -> Read {
    if keys.raw("attn_logit_softcapping").is_some() {
        return Err(keys.refuse("attn_logit_softcapping", "the stock model applies it, and transformers does not"));
    }
    let pattern = keys.size_or("sliding_window_pattern", keys.size_or("_sliding_window_pattern", 6)?)?;
    let slides = shape.config.sliding_layers(keys, |layer| (layer + 1) % pattern != 0)?;
    let (rope, head_dim) = (RopeConfig::new(keys, shape.config.heads.dim)?, shape.config.heads.dim);
    let factor = match rope.scaling {
        RopeScaling::None => None,
        RopeScaling::Linear { factor } => Some(factor),
        _ => return Err(rope.refuse("this stock model has linear rope scaling only")),
    };
    let config = gemma_config!(gemma3, keys, shape, {
        rope_theta: rope.theta,
        rope_local_base_freq: unscaled(RopeConfig::of_sliding_layers(keys, "rope_local_base_freq", head_dim)?)?.theta,
        sliding_window: keys.size_or("sliding_window", 4096)?,
        sliding_window_pattern: pattern,
        attn_logit_softcapping: None,
        final_logit_softcapping: keys.optional("final_logit_softcapping")?,
    });
    family(shape, move |vb| {
        let mut model = gemma3::Model::new(true, &config, vb)?;
        model.set_sliding_layers(&config, &slides)?;
        factor.map(|factor| model.set_linear_rope_scaling(&config, factor)).transpose()?;
        Ok(model)
    })
}
