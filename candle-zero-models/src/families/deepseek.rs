//! DeepSeek-V3: latent attention, and after its first layers a shared expert beside those that a sigmoid router picks.

use candle_core::{DType, Result};
use candle_nn::{Init, VarBuilder};
use candle_zero::Param;
use candle_zero_layers::{Choice, Heads, LatentAttention, Norm, Rope, Router, Sum};

use super::llama::Parts;
use super::mixture::Mixture;
use super::{Family, OTHER, Read};
use crate::ModelOptions;
use crate::config::{Keys, RopeConfig};

pub(super) const FAMILY: Family = Family {
    model_type: "deepseek_v3",
    defaults: r#"{"head_dim": 64, "max_position_embeddings": 4096, "q_lora_rank": 1536, "n_group": 8, "topk_group": 4,
        "norm_topk_prob": true}"#,
    tuned: Some(read),
    // PEFT has no default for it.
    lora_targets: &["kv_b_proj", "o_proj"],
    ..OTHER
};

/// Of the two latent vectors' norms, whatever the configuration says.
const LATENT_EPS: f32 = 1e-6;

fn read(keys: Keys, options: &ModelOptions) -> Read {
    let mut parts = Parts::new(keys, options)?.with_attention_bias(keys)?;
    for (key, only) in [("scoring_func", "sigmoid"), ("topk_method", "noaux_tc")] {
        if keys.or(key, only.to_owned())? != only {
            return Err(keys.refuse(key, &format!("this family has {only}")));
        }
    }
    if keys.or("moe_layer_freq", 1)? != 1 {
        return Err(keys.refuse("moe_layer_freq", "every layer after the first dense ones has experts"));
    }
    let (plain, turned) = (parts.config.heads, keys.size_or("qk_rope_head_dim", 64)?);
    if plain.key_value != plain.query {
        return Err(keys.refuse("num_key_value_heads", "latent attention has as many as num_attention_heads"));
    }
    let (dim, rope) = (keys.size_or("qk_nope_head_dim", 128)? + turned, RopeConfig::new(keys, turned)?);
    let scale = rope.growth_of_all()?.powi(2) / (dim as f32).sqrt();
    parts.config.heads = Heads { dim, value_dim: keys.size_or("v_head_dim", 128)?, scale, ..plain };
    let rope = if keys.or("rope_interleave", true)? { rope.whole(turned)?.interleaved() } else { rope.whole(turned)? };
    let q_rank = keys.raw("q_lora_rank").map(|_| keys.size("q_lora_rank")).transpose()?;
    let (kv_rank, dense_layers) = (keys.size_or("kv_lora_rank", 512)?, keys.or("first_k_dense_replace", 3)?);

    let mut mixture = Mixture::new(keys, &parts, ["n_routed_experts", "num_experts_per_tok", "moe_intermediate_size"])?;
    mixture.choice = Choice {
        is_sigmoid: true,
        groups: keys.size_or("n_group", 1)?,
        kept_groups: keys.size_or("topk_group", 1)?,
        renormalises: keys.or("norm_topk_prob", false)?,
        factor: keys.positive("routed_scaling_factor")?.unwrap_or(2.5),
        ..mixture.choice
    };
    mixture.choice.check(mixture.routing.experts).map_err(|error| keys.refuse("n_group", &error.to_string()))?;
    let shared_width = mixture.inner * keys.size_or("n_shared_experts", 1)?;
    parts.routing = Some(mixture.routing).filter(|_| dense_layers < parts.config.layers);
    parts.decoder(move |vb, at| {
        let (attention, mlp) = (attention(&parts, &vb.pp("self_attn"), &rope, q_rank, kv_rank)?, &vb.pp("mlp"));
        if at < dense_layers {
            return parts.layer(vb, attention);
        }
        // Scores differ by less than bf16 would move this bias.
        let bias = Param::load(&mlp.pp("gate"), mixture.routing.experts, "e_score_correction_bias", Init::Const(0.0))?;
        let router = Router {
            bias: Some(bias.stored_as(DType::F32)?.frozen()),
            ..mixture.router(&parts, &mlp.pp("gate"), false)?
        };
        let shared = parts.gated_network(&mlp.pp("shared_experts"), shared_width)?;
        parts.layer_of(vb, attention, Sum(shared, mixture.experts(&parts, mlp, router)?))
    })
}

fn attention(
    parts: &Parts,
    vb: &VarBuilder,
    rope: &Rope,
    q_rank: Option<usize>,
    kv_rank: usize,
) -> Result<LatentAttention> {
    let (width, heads) = (parts.config.width, parts.config.heads);
    let linear = |inputs, name, outputs, has_bias| parts.linear(vb, inputs, &[(name, outputs)], has_bias);
    let norm = |name, rank| Norm::rms(&vb.pp(name), rank, LATENT_EPS);
    let q_down =
        q_rank.map(|rank| Result::Ok((linear(width, "q_a_proj", rank, parts.qkv_bias)?, norm("q_a_layernorm", rank)?)));
    Ok(LatentAttention {
        q_down: q_down.transpose()?,
        q: linear(q_rank.unwrap_or(width), q_rank.map_or("q_proj", |_| "q_b_proj"), heads.query_width(), false)?,
        kv_down: linear(width, "kv_a_proj_with_mqa", kv_rank + rope.width(), parts.qkv_bias)?,
        kv_norm: norm("kv_a_layernorm", kv_rank)?,
        kv: linear(kv_rank, "kv_b_proj", heads.query * (heads.dim - rope.width() + heads.value_dim), false)?,
        out: linear(heads.query * heads.value_dim, "o_proj", width, parts.out_bias)?,
        heads,
        rope: rope.clone(),
    })
}
