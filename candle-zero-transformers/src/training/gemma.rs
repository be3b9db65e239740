//! Gemma 2 and Gemma 3.

use std::sync::Arc;

use candle::{DType, Module, Result, Tensor};
use candle_nn::kv_cache::{KvCache, RotatingKvCache};
use candle_nn::{Embedding, Linear};
use candle_zero_layers::{Attention, Heads, Layer, Rope, RopeScaling, Sublayer};

use super::decoders::branches;
use super::fused::{FusedDecoder, Parts, Rates};
use super::{mask_for, through, CausalLm};
use crate::models::{gemma2, gemma3};

macro_rules! causal_lm {
    ($family:ident, $empty_cache:expr $(, $head_norm:ident)*) => {
        impl CausalLm for $family::Model {
            fn hidden_states(&self, input_ids: &Tensor) -> Result<Tensor> {
                if let Some(fused) = self.fused(Rates::default()) {
                    return fused.hidden_states(input_ids);
                }
                let xs = (self.embed_tokens.forward(input_ids)? * (self.hidden_size as f64).sqrt())?;
                let mut attention = self.layers.iter().map(|layer| &layer.self_attn);
                let mask = mask_for(&xs, attention.all(|it| it.use_flash_attn && it.attn_logit_softcapping.is_none()))?;
                let xs = through(&self.layers, xs, move |layer, xs| {
                    layer.self_attn.kv_cache = $empty_cache(xs.dim(1)?);
                    layer.forward(xs, mask.as_ref(), 0)
                })?;
                self.norm.forward(&xs)
            }

            fn fused(&self, rates: Rates) -> Option<FusedDecoder> {
                let mut parts = Parts::new(rates);
                let layer = |layer: &candle_zero::Unit<$family::DecoderLayer>| {
                    let own = &layer.self_attn;
                    let (attention, mlp) = branches!(layer, parts, own.window);
                    let norms = vec![$(own.$head_norm.fused.clone()?),*].try_into().unwrap_or_default();
                    let heads = Heads { scale: own.scale as f32, cap: own.attn_logit_softcapping.map(|cap| cap as f32), ..attention.heads };
                    Some(Layer::new(
                        Sublayer::new(layer.input_layernorm.fused.clone()?, Attention { norms, heads, ..attention })
                            .with_norm_after(layer.post_attention_layernorm.fused.clone()?),
                        Sublayer::new(layer.pre_feedforward_layernorm.fused.clone()?, mlp)
                            .with_norm_after(layer.post_feedforward_layernorm.fused.clone()?),
                    ))
                };
                let layers = self.layers.iter().map(layer).collect::<Option<_>>()?;
                let embedding = self.embed_tokens.in_engine()?.with_scale((self.hidden_size as f32).sqrt());
                Some(FusedDecoder { embedding, layers, norm: self.norm.fused.clone()?, parts })
            }

            fn head(&self) -> &Linear {
                &self.lm_head
            }

            fn embedding_mut(&mut self) -> &mut Embedding {
                &mut self.embed_tokens
            }

            fn logit_cap(&self) -> Option<f64> {
                self.final_logit_softcapping
            }
        }
    };
}

causal_lm!(gemma2, |_| None);
// The layer's own cache would reserve the model's whole context.
causal_lm!(gemma3, |tokens| gemma3::KvCache::Normal(KvCache::new(2, tokens)), q_norm, k_norm);

impl gemma3::Model {
    /// Says which layers have the window, in any order that `layer_types` of `config.json` may have. It undoes any rope
    /// scaling. Layers of one kind then also share their tables of angles.
    pub fn set_sliding_layers(&mut self, config: &gemma3::Config, slides: &[bool]) -> Result<()> {
        let windows = [None, Some(config.sliding_window)];
        let [far, near] = windows.map(|window| gemma3::RotaryEmbedding::new(self.dtype, config, &self.device, window));
        let rotaries = [Arc::new(far?), Arc::new(near?)];
        for (layer, kind) in self.layers.iter_mut().zip(slides.iter().map(|&slides| usize::from(slides))) {
            layer.sliding_window = windows[kind];
            let own = &mut layer.self_attn;
            (own.window, own.rotary_emb) = (windows[kind], rotaries[kind].clone());
            own.kv_cache = match windows[kind] {
                Some(window) => gemma3::KvCache::Rotating(RotatingKvCache::new(2, window)),
                None => gemma3::KvCache::Normal(KvCache::new(2, config.max_position_embeddings)),
            };
        }
        Ok(())
    }

    /// Divides the positions by `factor` in the layers that see all keys: linear `rope_scaling` in `config.json`, which
    /// upstream's [`Config`](gemma3::Config) has no field for.
    pub fn set_linear_rope_scaling(&mut self, config: &gemma3::Config, factor: f32) -> Result<()> {
        let (theta, width) = (config.rope_theta as f32, config.head_dim);
        let frequencies = (0..width).step_by(2).map(|at| 1.0 / theta.powf(at as f32 / width as f32) / factor);
        let positions = Tensor::arange(0, config.max_position_embeddings as u32, &self.device)?.to_dtype(DType::F32)?;
        let angles = positions.unsqueeze(1)?.broadcast_mul(&Tensor::from_iter(frequencies, &self.device)?)?;
        let (sin, cos) = (angles.sin()?.to_dtype(self.dtype)?, angles.cos()?.to_dtype(self.dtype)?);
        let rope = Rope::new(theta, width, RopeScaling::Linear { factor });
        let rotary = Arc::new(gemma3::RotaryEmbedding { rope, sin, cos });
        for layer in self.layers.iter_mut().filter(|layer| layer.sliding_window.is_none()) {
            layer.self_attn.rotary_emb = rotary.clone();
        }
        Ok(())
    }
}
