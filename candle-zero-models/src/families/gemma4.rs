//! Gemma 4. Its layers that see all keys have wider heads, its last layers may attend to earlier ones' keys and values,
//! each layer may read an embedding of its own, and experts may run beside the dense network.

use std::collections::HashMap;

use candle_core::{DType, Result};
use candle_nn::{Init, VarBuilder};
use candle_zero::Param;
use candle_zero_layers::{
    Embedding, Experts, Heads, Layer, Norm, Normed, OwnInput, OwnInputs, OwnKeys, Rope, Router, SharedAttention,
    Sharing, Sublayer, Sum,
};
use serde_json::Value;

use super::gemma::{self, sublayer};
use super::llama::Parts;
use super::mixture::Mixture;
use super::{Family, OTHER, Read};
use crate::ModelOptions;
use crate::config::{Keys, RopeConfig};

pub(super) const FAMILY: Family = Family {
    model_type: "gemma4_text",
    defaults: r#"{"head_dim": 256, "max_position_embeddings": 131072, "tie_word_embeddings": true, "pad_token_id": 0,
        "sliding_window": 512, "vocab_size": 262144, "num_attention_heads": 8, "num_key_value_heads": 4,
        "rope_parameters": {"sliding_attention": {"rope_theta": 10000},
            "full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1000000}}}"#,
    tuned: Some(read),
    ..OTHER
};

const DEFAULT_OWN_ROWS: usize = 262_144;

/// What differs from layer to layer.
struct Kind {
    heads: Heads,
    rope: Rope,
    window: Option<usize>,
    has_values: bool,
    sharing: Option<Sharing>,
    mlp_width: usize,
}

fn read(keys: Keys, options: &ModelOptions) -> Read {
    if keys.raw("use_bidirectional_attention").is_some_and(|which| which != "vision") {
        return Err(keys.refuse("use_bidirectional_attention", "decoders are trained with a causal mask"));
    }
    let mut parts = gemma::parts(keys, options)?;
    let mixture = keys
        .or("enable_moe_block", false)?
        .then(|| Mixture::new(keys, &parts, ["num_experts", "top_k_experts", "moe_intermediate_size"]));
    let mixture = mixture.transpose()?.map(|own| Mixture { is_usually_stacked: true, ..own });
    parts.routing = mixture.map(|own| own.routing);
    let own_width = match keys.or("hidden_size_per_layer_input", 256)? {
        0 => None,
        _ => Some(keys.size_or("hidden_size_per_layer_input", 256)?),
    };
    let own_rows = keys.size_or("vocab_size_per_layer_input", DEFAULT_OWN_ROWS)?;
    if own_width.is_some() && own_rows < parts.config.vocab_size {
        return Err(keys.refuse("vocab_size_per_layer_input", "every token of the vocabulary needs a row"));
    }
    let kinds = kinds(keys, &parts)?;
    parts.decoder_with(
        move |body| own_width.map(|width| own_inputs(&parts, body, own_rows, width)).transpose(),
        move |vb, at| layer(&parts, vb, &kinds[at], mixture.as_ref(), own_width),
    )
}

fn kinds(keys: Keys, parts: &Parts) -> Result<Vec<Kind>> {
    let (count, mut slides) = (parts.config.layers, parts.config.sliding_layers(keys, |at| (at + 1) % 6 != 0)?);
    slides[count - 1] = false;
    let own_layers = count.saturating_sub(keys.or("num_kv_shared_layers", 0)?);
    let (keys_are_values, widens) = (keys.or("attention_k_eq_v", false)?, keys.or("use_double_wide_mlp", false)?);
    let listed: Option<HashMap<String, Value>> = keys.optional("per_layer_config")?;
    let giver = |kind: bool| slides[..own_layers].iter().rposition(|&own| own == kind);
    let mut kinds = Vec::<Kind>::new();
    for (at, &is_sliding) in slides.iter().enumerate() {
        let Heads { query, mut key_value, mut dim, dropout, .. } = parts.config.heads;
        if let Some(listed) = &listed {
            let own = listed.iter().find(|(layer, _)| layer.parse() == Ok(at)).map_or(&Value::Null, |(_, own)| own);
            if own
                .as_object()
                .is_some_and(|own| own.keys().any(|key| key != "head_dim" && key != "num_key_value_heads"))
            {
                return Err(keys.refuse("per_layer_config", "only head_dim and num_key_value_heads may differ"));
            }
            (dim, key_value) =
                (Keys(own).size_or("head_dim", dim)?, Keys(own).size_or("num_key_value_heads", key_value)?);
        } else if !is_sliding {
            dim = keys.size_or("global_head_dim", 512)?;
            key_value =
                if keys_are_values { keys.size_or("num_global_key_value_heads", key_value)? } else { key_value };
        }
        let set = usize::from(is_sliding);
        let sharing = match giver(is_sliding) {
            Some(giver)
                if at >= own_layers && (kinds[giver].heads.dim, kinds[giver].heads.key_value) == (dim, key_value) =>
            {
                Some(Sharing::Takes(set))
            }
            _ if at >= own_layers => {
                return Err(keys.refuse("num_kv_shared_layers", "no earlier layer is of this kind"));
            }
            giver => (giver == Some(at) && slides[own_layers..].contains(&is_sliding)).then_some(Sharing::Gives(set)),
        };
        if !query.is_multiple_of(key_value) {
            return Err(keys.refuse("num_attention_heads", &format!("layer {at} has {key_value} key heads")));
        }
        let rope = if is_sliding {
            RopeConfig::of_sliding_layers(keys, "rope_theta", dim)
        } else {
            RopeConfig::new(keys, dim)
        };
        kinds.push(Kind {
            heads: Heads { scale: 1.0, dropout, ..Heads::new(query, key_value, dim) },
            rope: rope?.whole(dim)?,
            window: keys.window()?.filter(|_| is_sliding),
            has_values: is_sliding || !keys_are_values,
            sharing,
            mlp_width: parts.config.mlp_width * if widens && at >= own_layers { 2 } else { 1 },
        });
    }
    Ok(kinds)
}

fn own_inputs(parts: &Parts, body: &VarBuilder, rows: usize, width: usize) -> Result<OwnInputs> {
    let (config, all) = (parts.config, parts.config.layers * width);
    let table = Embedding::load(&body.pp("embed_tokens_per_layer"), (rows, all), config.init_std, false)?;
    Ok(OwnInputs {
        table: table.in_tiles().with_padding(config.padding_id).with_scale((width as f32).sqrt()),
        projection: parts.linear(body, config.width, &[("per_layer_model_projection", all)], false)?,
        // The projection is divided by the root of the model's width, which only its norm's epsilon notices.
        norm: Norm::rms(&body.pp("per_layer_projection_norm"), width, (config.eps * config.width as f64) as f32)?,
    })
}

fn attention(parts: &Parts, vb: &VarBuilder, kind: &Kind) -> Result<SharedAttention> {
    let (width, eps, heads, vb) = (parts.config.width, parts.config.eps as f32, kind.heads, &vb.pp("self_attn"));
    let own_keys = || {
        let both = [("k_proj", heads.key_width()), ("v_proj", heads.key_width())];
        let kv = parts.linear(vb, width, &both[..1 + usize::from(kind.has_values)], parts.qkv_bias)?;
        Result::Ok(OwnKeys { kv, norm: Norm::rms(&vb.pp("k_norm"), heads.dim, eps)?, eps })
    };
    Ok(SharedAttention {
        q: parts.linear(vb, width, &[("q_proj", heads.query_width())], parts.qkv_bias)?,
        q_norm: Norm::rms(&vb.pp("q_norm"), heads.dim, eps)?,
        keys: (!matches!(kind.sharing, Some(Sharing::Takes(_)))).then(own_keys).transpose()?,
        out: parts.linear(vb, heads.query_width(), &[("o_proj", width)], parts.out_bias)?,
        heads,
        rope: kind.rope.clone(),
        window: kind.window,
    })
}

/// The router reads the layer's stream, through a norm of its own.
fn experts(parts: &Parts, vb: &VarBuilder, mixture: &Mixture) -> Result<Experts> {
    let (width, own) = (parts.config.width, vb.pp("router"));
    let mut router = Router {
        norm: Norm::new(Param::load(&own, width, "scale", Init::Const(1.0))?, None, parts.config.eps as f32),
        scales: Some(Param::load(&own, mixture.routing.experts, "per_expert_scale", Init::Const(1.0))?),
        ..mixture.router(parts, &own.pp("proj"), false)?
    };
    router.choice.logit_scale = (width as f32).sqrt().recip();
    Ok(Experts { norm: parts.norm(vb, "pre_feedforward_layernorm_2")?, ..mixture.experts(parts, vb, router)? })
}

fn layer(
    parts: &Parts,
    vb: &VarBuilder,
    kind: &Kind,
    mixture: Option<&Mixture>,
    own_width: Option<usize>,
) -> Result<Layer> {
    let mixer = sublayer(parts, vb, "input_layernorm", "post_attention_layernorm", attention(parts, vb, kind)?)?;
    let (dense, norm) = (parts.gated_network(&vb.pp("mlp"), kind.mlp_width)?, |name| parts.norm(vb, name));
    let mut layer = match mixture {
        None => {
            Layer::new(mixer, sublayer(parts, vb, "pre_feedforward_layernorm", "post_feedforward_layernorm", dense)?)
        }
        Some(mixture) => {
            let both = Sum(
                Normed {
                    before: norm("pre_feedforward_layernorm")?,
                    branch: dense,
                    after: norm("post_feedforward_layernorm_1")?,
                },
                Normed {
                    before: Norm::default(),
                    branch: experts(parts, vb, mixture)?,
                    after: norm("post_feedforward_layernorm_2")?,
                },
            );
            Layer::new(mixer, Sublayer::new(Norm::default(), both).with_norm_after(norm("post_feedforward_layernorm")?))
        }
    };
    if let Some(own) = own_width {
        let gate = parts.linear(vb, parts.config.width, &[("per_layer_input_gate", own)], false)?;
        let out = parts.linear(vb, own, &[("per_layer_projection", parts.config.width)], false)?;
        let last = Sublayer::new(Norm::default(), OwnInput { gate, activation: parts.activation, out });
        layer = layer.followed_by(last.with_norm_after(norm("post_per_layer_input_norm")?));
    }
    let scale = Param::load(vb, 1, "layer_scalar", Init::Const(1.0))?.stored_as(DType::F32)?;
    Ok(layer.with_sharing(kind.sharing).with_scale(scale))
}
