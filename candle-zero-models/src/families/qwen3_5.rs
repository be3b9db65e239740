//! Qwen3.5, dense or with experts. Most of its layers mix by the gated delta rule, and the others by gated attention.

use candle_core::{DType, Result};
use candle_nn::{Init, VarBuilder};
use candle_zero::Param;
use candle_zero_layers::{Branch, DeltaRule, Gated, GatedAttention, Layer, Norm, Rope, Sum};

use super::llama::Parts;
use super::mixture::Mixture;
use super::{Family, OTHER, Read};
use crate::ModelOptions;
use crate::config::{Keys, RopeConfig, layers_of_kind};

pub(super) const DENSE: Family = Family {
    model_type: "qwen3_5_text",
    defaults: r#"{"head_dim": 256, "max_position_embeddings": 32768, "partial_rotary_factor": 0.25}"#,
    tuned: Some(|keys, options| read(keys, options, false)),
    // PEFT has no default for it.
    lora_targets: &["q_proj", "v_proj", "in_proj_qkv"],
    ..OTHER
};

// No layer has a dense network, so its width is never read.
pub(super) const WITH_EXPERTS: Family = Family {
    model_type: "qwen3_5_moe_text",
    defaults: r#"{"head_dim": 256, "max_position_embeddings": 32768, "partial_rotary_factor": 0.25,
        "intermediate_size": 1}"#,
    tuned: Some(|keys, options| read(keys, options, true)),
    ..DENSE
};

#[derive(Clone, Copy)]
struct Qwen {
    parts: Parts,
    key_heads: usize,
    value_heads: usize,
    key_dim: usize,
    value_dim: usize,
    taps: usize,
    /// With the width of the shared expert.
    mixture: Option<(Mixture, usize)>,
}

fn read(keys: Keys, options: &ModelOptions, has_experts: bool) -> Read {
    let mut parts = Parts { load_norm: Norm::rms_around_one, ..Parts::new(keys, options)?.with_attention_bias(keys)? };
    if !keys.or("attn_output_gate", true)? {
        return Err(keys.refuse("attn_output_gate", "this family's attention always has the gate"));
    }
    if parts.activation != candle_zero_layers::Activation::Silu {
        return Err(keys.refuse("hidden_act", "this family's convolution has silu"));
    }
    let mixture = has_experts.then(|| {
        let plain = Mixture::new(keys, &parts, ["num_experts", "num_experts_per_tok", "moe_intermediate_size"])?;
        let own = Mixture { is_usually_stacked: true, ..plain.with_balancing(keys, options)? };
        Result::Ok((own, keys.size("shared_expert_intermediate_size")?))
    });
    let (mixture, interval) = (mixture.transpose()?, keys.size_or("full_attention_interval", 4)?);
    let is_linear = layers_of_kind(keys, parts.config.layers, "linear_attention", |at| (at + 1) % interval != 0)?;
    (parts.routing, parts.is_recurrent) = (mixture.map(|(own, _)| own.routing), is_linear.contains(&true));
    let limited = |key, default, limit| match keys.size_or(key, default)? {
        size if size > limit => Err(keys.refuse(key, &format!("the kernels take at most {limit}"))),
        size => Ok(size),
    };
    let model = Qwen {
        parts,
        key_heads: keys.size_or("linear_num_key_heads", 16)?,
        value_heads: keys.size_or("linear_num_value_heads", 32)?,
        key_dim: limited("linear_key_head_dim", 128, DeltaRule::MAX_KEY_DIM)?,
        value_dim: keys.size_or("linear_value_head_dim", 128)?,
        taps: limited("linear_conv_kernel_dim", 4, DeltaRule::MAX_TAPS)?,
        mixture,
    };
    if !model.value_heads.is_multiple_of(model.key_heads) {
        return Err(keys.refuse("linear_num_key_heads", "it must divide linear_num_value_heads"));
    }
    // On text, the three positions of its multimodal rope are the same.
    let rope = RopeConfig::new(keys, parts.config.heads.dim)?.partial()?;
    parts.decoder(move |vb, at| match is_linear[at] {
        true => model.layer(vb, model.delta_rule(&vb.pp("linear_attn"))?),
        false => model.layer(vb, model.attention(vb, &rope)?),
    })
}

impl Qwen {
    fn delta_rule(&self, vb: &VarBuilder) -> Result<DeltaRule> {
        let Self { ref parts, key_heads, value_heads, key_dim, value_dim, taps, .. } = *self;
        let (width, values) = (parts.config.width, value_heads * value_dim);
        let (channels, init) =
            (2 * key_heads * key_dim + values, Init::Randn { mean: 0.0, stdev: parts.config.init_std });
        // A decay is an exponential of these, which would magnify their rounding.
        let of_heads = |name, init| Param::load(vb, value_heads, name, init)?.stored_as(DType::F32);
        Ok(DeltaRule {
            qkv: parts.linear(vb, width, &[("in_proj_qkv", channels)], false)?,
            output_gate: parts.linear(vb, width, &[("in_proj_z", values)], false)?,
            gates: parts
                .linear(vb, width, &[("in_proj_b", value_heads), ("in_proj_a", value_heads)], false)?
                .outside_fp8(),
            convolution: Param::load(&vb.pp("conv1d"), (channels, 1, taps), "weight", init)?,
            norm: Norm::rms(&vb.pp("norm"), value_dim, parts.config.eps as f32)?,
            out: parts.linear(vb, values, &[("out_proj", width)], false)?,
            log_rate: of_heads("A_log", Init::Uniform { lo: 0.0, up: 16f64.ln() })?,
            step_bias: of_heads("dt_bias", Init::Const(1.0))?.without_decay(),
            key_heads,
            key_dim,
        })
    }

    fn attention(&self, layer: &VarBuilder, rope: &Rope) -> Result<GatedAttention> {
        let (parts, width, heads, vb) =
            (&self.parts, self.parts.config.width, self.parts.config.heads, &layer.pp("self_attn"));
        Ok(GatedAttention {
            q: parts.linear(vb, width, &[("q_proj", 2 * heads.query_width())], parts.qkv_bias)?,
            kv: parts.linear(
                vb,
                width,
                &[("k_proj", heads.key_width()), ("v_proj", heads.key_width())],
                parts.qkv_bias,
            )?,
            out: parts.linear(vb, heads.query_width(), &[("o_proj", width)], parts.out_bias)?,
            norms: parts.head_norms(layer, [heads.dim; 2])?,
            heads,
            rope: rope.clone(),
        })
    }

    fn layer(&self, vb: &VarBuilder, mixer: impl Branch) -> Result<Layer> {
        let (parts, mlp) = (&self.parts, &vb.pp("mlp"));
        let Some((mixture, shared_width)) = &self.mixture else { return parts.layer(vb, mixer) };
        let gate = parts.linear(mlp, parts.config.width, &[("shared_expert_gate", 1)], false)?;
        let shared = Gated::new(gate, parts.gated_network(&mlp.pp("shared_expert"), *shared_width)?);
        parts.layer_of(vb, mixer, Sum(shared, mixture.plain(parts, mlp)?))
    }
}
