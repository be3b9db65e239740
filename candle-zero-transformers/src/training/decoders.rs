//! The families that keep a KV cache in each layer: Mistral, Qwen and Phi-3.

use candle::{Module, Result, Tensor};
use candle_nn::{Embedding, Linear};
use candle_zero_layers::{Attention, Layer};

use super::fused::{norm, FusedDecoder, Parts, Rates};
use super::{mask_for, through, CausalLm};
use crate::models::{mistral, phi3, qwen2, qwen3, qwen3_moe};

/// `$trunk` is the field that has the embedding, the layers and the last norm, if the model itself has not.
macro_rules! causal_lm {
    ($model:ty $(, .$trunk:ident)?; $needs_no_mask:expr; $fuse:expr) => {
        impl CausalLm for $model {
            fn hidden_states(&self, input_ids: &Tensor) -> Result<Tensor> {
                if let Some(fused) = self.fused(Rates::default()) {
                    return fused.hidden_states(input_ids);
                }
                let xs = self$(.$trunk)?.embed_tokens.forward(input_ids)?;
                let needs_no_mask: fn(&Self) -> bool = $needs_no_mask;
                let mask = mask_for(&xs, needs_no_mask(self))?;
                let xs = through(&self$(.$trunk)?.layers, xs, move |layer, xs| {
                    layer.clear_kv_cache();
                    layer.forward(xs, mask.as_ref(), 0)
                })?;
                self$(.$trunk)?.norm.forward(&xs)
            }

            fn fused(&self, rates: Rates) -> Option<FusedDecoder> {
                let (trunk, mut parts) = (&(*self)$(.$trunk)?, Parts::new(rates));
                let layers = trunk.layers.iter().map(|layer| $fuse(layer, &mut parts)).collect::<Option<_>>()?;
                Some(FusedDecoder { embedding: trunk.embed_tokens.in_engine()?, layers, norm: norm(&trunk.norm)?, parts })
            }

            fn head(&self) -> &Linear {
                &self.lm_head.inner
            }

            fn embedding_mut(&mut self) -> &mut Embedding {
                &mut self$(.$trunk)?.embed_tokens
            }
        }
    };
}

causal_lm!(mistral::Model; |model| model.layers.iter().all(|layer| layer.self_attn.use_flash_attn); mistral_layer);
causal_lm!(phi3::Model; |_| false; phi3_layer);
causal_lm!(qwen2::ModelForCausalLM, .base_model; |_| false; qwen2_layer);
causal_lm!(qwen3::ModelForCausalLM, .base; |_| true; qwen3_layer);
causal_lm!(qwen3_moe::ModelForCausalLM, .base; |_| true; |_, _| None::<Layer>);

/// The attention and the feed-forward network of a layer that has LLaMA's names.
macro_rules! branches {
    ($layer:ident, $parts:ident, $window:expr) => {{
        let (own, mlp) = (&$layer.self_attn, &$layer.mlp);
        let (qkv, heads) = ([&own.q_proj, &own.k_proj, &own.v_proj], [own.num_heads, own.num_kv_heads, own.head_dim]);
        (
            $parts.attention((&qkv, &own.o_proj), heads, &own.rotary_emb.rope, $window)?,
            $parts.feed_forward((&[&mlp.gate_proj, &mlp.up_proj], &mlp.down_proj), mlp.act_fn, true)?,
        )
    }};
}
pub(super) use branches;

fn mistral_layer(layer: &mistral::DecoderLayer, parts: &mut Parts) -> Option<Layer> {
    let (attention, mlp) = branches!(layer, parts, layer.self_attn.window);
    parts.layer([&layer.input_layernorm, &layer.post_attention_layernorm], attention, mlp)
}

fn qwen2_layer(layer: &qwen2::DecoderLayer, parts: &mut Parts) -> Option<Layer> {
    let (attention, mlp) = branches!(layer, parts, layer.self_attn.window);
    parts.layer([&layer.input_layernorm, &layer.post_attention_layernorm], attention, mlp)
}

fn qwen3_layer(layer: &qwen3::DecoderLayer, parts: &mut Parts) -> Option<Layer> {
    let (attention, mlp) = branches!(layer, parts, None);
    let norms = [norm(&layer.self_attn.q_norm)?, norm(&layer.self_attn.k_norm)?];
    parts.layer([&layer.ln1, &layer.ln2], Attention { norms, ..attention }, mlp)
}

fn phi3_layer(layer: &phi3::DecoderLayer, parts: &mut Parts) -> Option<Layer> {
    let (own, mlp) = (&layer.self_attn, &layer.mlp);
    let (heads, rope) = ([own.num_heads, own.num_kv_heads, own.head_dim], own.rotary_emb.rope.as_ref()?);
    let attention = parts.attention((&[&own.qkv_proj], &own.o_proj), heads, rope, own.window)?;
    let mlp = parts.feed_forward((&[&mlp.gate_up_proj], &mlp.down_proj), mlp.act_fn, true)?;
    parts.layer([&layer.input_layernorm, &layer.post_attention_layernorm], attention, mlp)
}

impl phi3::Model {
    /// Sets `sliding_window` of `config.json`, which upstream's [`Config`](phi3::Config) has no field for.
    pub fn set_sliding_window(&mut self, window: Option<usize>) {
        self.layers.iter_mut().for_each(|layer| layer.self_attn.window = window);
    }
}

macro_rules! set_windows {
    ($($model:ty $(, .$trunk:ident)?);*) => {$(
        impl $model {
            /// Gives each layer its window or none, in any order that `layer_types` of `config.json` may have.
            pub fn set_windows(&mut self, windows: &[Option<usize>]) {
                let layers = self$(.$trunk)?.layers.iter_mut();
                layers.zip(windows).for_each(|(layer, window)| layer.self_attn.window = *window);
            }
        }
    )*};
}

set_windows!(mistral::Model; qwen2::ModelForCausalLM, .base_model; crate::models::gemma2::Model);
