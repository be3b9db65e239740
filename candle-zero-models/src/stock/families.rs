//! Turns each decoder-only family's `config.json` into upstream's configuration, and refuses what that cannot say.

use std::sync::Arc;

use candle_core::Result;
use candle_zero_nn::Activation;
use candle_zero_transformers::models::{gemma2, gemma3, llama, mistral, phi3, qwen2, qwen3, qwen3_moe};

use super::decoder::{Llama, family};
use super::shape::{Rope, Shape, nullable, refuse_switches};
use crate::keys::Keys;
use crate::network::Architecture;

type Built = Result<Arc<dyn Architecture>>;

/// Upstream's configurations share these fields, by name only.
macro_rules! config {
    ($family:ident, $shape:ident, { $($own:tt)* }) => {
        $family::Config {
            vocab_size: $shape.vocab_size,
            hidden_size: $shape.width,
            intermediate_size: $shape.mlp_width,
            num_hidden_layers: $shape.layers,
            num_attention_heads: $shape.heads,
            num_key_value_heads: $shape.kv_heads,
            max_position_embeddings: $shape.positions,
            rms_norm_eps: $shape.eps,
            $($own)*
        }
    };
}

fn window(keys: Keys) -> Result<Option<usize>> {
    nullable(keys, "sliding_window", |key| keys.size_or(key, 4096))
}

fn require_tie(keys: Keys, shape: Shape, tied: bool) -> Result<()> {
    if shape.tied == tied {
        Ok(())
    } else {
        Err(keys.refuse("tie_word_embeddings", "the stock model has no such head"))
    }
}

pub(super) fn llama(keys: Keys, shape: Shape) -> Built {
    refuse_switches(keys, &["attention_bias", "mlp_bias"])?;
    if !matches!(shape.activation, Activation::Silu | Activation::Swish) {
        return Err(keys.refuse("hidden_act", "the stock model has silu only"));
    }
    let Rope { theta, kind, section } = Rope::new(keys, 10_000.0, Some("llama3"))?;
    let scaling = || -> Result<_> {
        Ok(llama::Llama3RopeConfig {
            factor: section.required("factor")?,
            low_freq_factor: section.required("low_freq_factor")?,
            high_freq_factor: section.required("high_freq_factor")?,
            original_max_position_embeddings: section.size("original_max_position_embeddings")?,
            rope_type: llama::Llama3RopeType::Llama3,
        })
    };
    let config = config!(llama, shape, {
        use_flash_attn: true,
        rope_theta: theta as f32,
        rope_scaling: (kind == "llama3").then(scaling).transpose()?,
        tie_word_embeddings: shape.tied,
        bos_token_id: None,
        eos_token_id: None,
    });
    family(shape, move |vb| Llama::load(vb, &config))
}

pub(super) fn mistral(keys: Keys, shape: Shape) -> Built {
    require_tie(keys, shape, false)?;
    let window = window(keys)?;
    shape.check_layer_types(keys, |_| window.is_some())?;
    let config = config!(mistral, shape, {
        head_dim: Some(shape.head_dim),
        hidden_act: shape.activation,
        rope_theta: Rope::theta(keys)?,
        sliding_window: window,
        use_flash_attn: true,
    });
    family(shape, move |vb| mistral::Model::new(&config, vb))
}

pub(super) fn qwen2(keys: Keys, shape: Shape) -> Built {
    let window = if keys.or("use_sliding_window", false)? { window(keys)? } else { None };
    let first_sliding = keys.or("max_window_layers", 28)?;
    shape.check_layer_types(keys, |layer| window.is_some() && layer >= first_sliding)?;
    let config = config!(qwen2, shape, {
        hidden_act: shape.activation,
        rope_theta: Rope::theta(keys)?,
        tie_word_embeddings: shape.tied,
        use_sliding_window: window.is_some(),
        sliding_window: window.unwrap_or(shape.positions),
        max_window_layers: first_sliding,
    });
    family(shape, move |vb| qwen2::ModelForCausalLM::new(&config, vb))
}

macro_rules! qwen3_config {
    ($family:ident, $keys:ident, $shape:ident, { $($own:tt)* }) => {{
        refuse_switches($keys, &["use_sliding_window"])?;
        $shape.check_layer_types($keys, |_| false)?;
        config!($family, $shape, {
            head_dim: $shape.head_dim,
            hidden_act: $shape.activation,
            attention_bias: $keys.or("attention_bias", false)?,
            rope_theta: Rope::theta($keys)?,
            tie_word_embeddings: $shape.tied,
            use_sliding_window: false,
            sliding_window: None,
            max_window_layers: $shape.layers,
            $($own)*
        })
    }};
}

pub(super) fn qwen3(keys: Keys, shape: Shape) -> Built {
    let config = qwen3_config!(qwen3, keys, shape, {});
    family(shape, move |vb| qwen3::ModelForCausalLM::new(&config, vb))
}

pub(super) fn qwen3_moe(keys: Keys, shape: Shape) -> Built {
    if keys.or("output_router_logits", false)? {
        return Err(keys.refuse("output_router_logits", "the stock model has no load-balancing loss"));
    }
    if !keys.or("mlp_only_layers", Vec::<usize>::new())?.is_empty() {
        return Err(
            keys.refuse("mlp_only_layers", "the stock model places its dense layers by decoder_sparse_step only")
        );
    }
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
    family(shape, move |vb| qwen3_moe::ModelForCausalLM::new(&config, vb))
}

pub(super) fn phi3(keys: Keys, shape: Shape) -> Built {
    // Upstream's longrope multiplies by its factors where transformers divides, and lacks the attention factor.
    let Rope { theta, section, .. } = Rope::new(keys, 10_000.0, None)?;
    let rotated = section.or("partial_rotary_factor", keys.or("partial_rotary_factor", 1.0)?)?;
    let rotated_width = (rotated * shape.head_dim as f64) as usize;
    if !(2..=shape.head_dim).contains(&rotated_width) || !rotated_width.is_multiple_of(2) {
        return Err(keys.refuse("partial_rotary_factor", "it must give an even part of a head"));
    }
    let window = keys.raw("sliding_window").map(|_| keys.size("sliding_window")).transpose()?;
    let config = config!(phi3, shape, {
        hidden_act: shape.activation,
        rope_theta: theta,
        rope_scaling: None,
        original_max_position_embeddings: None,
        partial_rotary_factor: (rotated_width < shape.head_dim).then_some(rotated),
        tie_word_embeddings: shape.tied,
        bos_token_id: None,
        eos_token_id: None,
    });
    family(shape, move |vb| {
        let mut model = phi3::Model::new(&config, vb)?;
        model.set_sliding_window(window);
        Ok(model)
    })
}

macro_rules! gemma_config {
    ($family:ident, $keys:ident, $shape:ident, { $($own:tt)* }) => {{
        require_tie($keys, $shape, true)?;
        refuse_switches($keys, &["use_bidirectional_attention"])?;
        config!($family, $shape, {
            head_dim: $shape.head_dim,
            hidden_activation: $shape.activation,
            attention_bias: $keys.or("attention_bias", false)?,
            query_pre_attn_scalar: $keys.size_or("query_pre_attn_scalar", 256)?,
            $($own)*
        })
    }};
}

pub(super) fn gemma2(keys: Keys, shape: Shape) -> Built {
    shape.check_layer_types(keys, |layer| layer % 2 == 0)?;
    let cap = |key, default: f64| nullable(keys, key, |key| keys.or(key, default));
    let config = gemma_config!(gemma2, keys, shape, {
        rope_theta: Rope::theta(keys)?,
        sliding_window: window(keys)?,
        attn_logit_softcapping: cap("attn_logit_softcapping", 50.0)?,
        final_logit_softcapping: cap("final_logit_softcapping", 30.0)?,
    });
    family(shape, move |vb| gemma2::Model::new(true, &config, vb))
}

pub(super) fn gemma3(keys: Keys, shape: Shape) -> Built {
    if keys.raw("attn_logit_softcapping").is_some() {
        return Err(keys.refuse("attn_logit_softcapping", "the stock model applies it, and transformers does not"));
    }
    let pattern = keys.size_or("sliding_window_pattern", keys.size_or("_sliding_window_pattern", 6)?)?;
    shape.check_layer_types(keys, |layer| (layer + 1) % pattern != 0)?;
    let Rope { theta, kind, section } = Rope::new(keys, 1_000_000.0, Some("linear"))?;
    let factor: Option<f32> = (kind == "linear").then(|| section.required("factor")).transpose()?;
    let local = Keys(&keys.0["rope_parameters"]["sliding_attention"]);
    if local.or("rope_type", "default".to_owned())? != "default" {
        return Err(keys.refuse("rope_parameters", "the stock model does not scale the rope of its sliding layers"));
    }
    let config = gemma_config!(gemma3, keys, shape, {
        rope_theta: theta,
        rope_local_base_freq: local.or("rope_theta", keys.or("rope_local_base_freq", 10_000.0)?)?,
        sliding_window: keys.size_or("sliding_window", 4096)?,
        sliding_window_pattern: pattern,
        attn_logit_softcapping: None,
        final_logit_softcapping: keys.optional("final_logit_softcapping")?,
    });
    family(shape, move |vb| {
        let mut model = gemma3::Model::new(true, &config, vb)?;
        factor.map(|factor| model.set_linear_rope_scaling(&config, factor)).transpose()?;
        Ok(model)
    })
}
