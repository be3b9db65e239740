//! Gemma 2 and Gemma 3.

use std::sync::Arc;

use candle::{DType, Module, Result, Tensor};
use candle_nn::kv_cache::KvCache;
use candle_nn::{Embedding, Linear};
use candle_zero::{Param, Unit};

use super::{mask_for, through, CausalLm};
use crate::models::{gemma2, gemma3};

/// An RMS norm that scales by one plus its weight, and gathers that weight.
#[derive(Debug)]
pub(crate) struct Norm {
    weight: Tensor,
    eps: f32,
}

impl Norm {
    pub fn new(weight: &Tensor, eps: f64) -> Unit<Self> {
        Unit::layer(Self { weight: weight.clone(), eps: eps as f32 }, Param::claim_all([weight]))
    }
}

impl Module for Norm {
    fn forward(&self, xs: &Tensor) -> Result<Tensor> {
        // In bf16, adding 1 would round a small update of the weight away.
        let scale = (self.weight.to_dtype(DType::F32)? + 1.0)?;
        candle_nn::ops::rms_norm(&xs.to_dtype(DType::F32)?.contiguous()?, &scale, self.eps)?.to_dtype(xs.dtype())
    }
}

macro_rules! causal_lm {
    ($family:ident, $empty_cache:expr) => {
        impl CausalLm for $family::Model {
            fn hidden_states(&self, input_ids: &Tensor) -> Result<Tensor> {
                let xs = (self.embed_tokens.forward(input_ids)? * (self.hidden_size as f64).sqrt())?;
                let mut attention = self.layers.iter().map(|layer| &layer.self_attn);
                let mask = mask_for(&xs, attention.all(|it| it.use_flash_attn && it.attn_logit_softcapping.is_none()))?;
                let xs = through(&self.layers, xs, move |layer, xs| {
                    layer.self_attn.kv_cache = $empty_cache(xs.dim(1)?);
                    layer.forward(xs, mask.as_ref(), 0)
                })?;
                self.norm.forward(&xs)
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
causal_lm!(gemma3, |tokens| gemma3::KvCache::Normal(KvCache::new(2, tokens)));

impl gemma3::Model {
    /// Divides the positions by `factor` in the layers that see all keys: linear `rope_scaling` in `config.json`, which
    /// upstream's [`Config`](gemma3::Config) has no field for.
    pub fn set_linear_rope_scaling(&mut self, config: &gemma3::Config, factor: f32) -> Result<()> {
        let (theta, width) = (config.rope_theta as f32, config.head_dim);
        let frequencies = (0..width).step_by(2).map(|at| 1.0 / theta.powf(at as f32 / width as f32) / factor);
        let positions = Tensor::arange(0, config.max_position_embeddings as u32, &self.device)?.to_dtype(DType::F32)?;
        let angles = positions.unsqueeze(1)?.broadcast_mul(&Tensor::from_iter(frequencies, &self.device)?)?;
        let (sin, cos) = (angles.sin()?.to_dtype(self.dtype)?, angles.cos()?.to_dtype(self.dtype)?);
        let rotary = Arc::new(gemma3::RotaryEmbedding { sin, cos });
        for layer in self.layers.iter_mut().filter(|layer| layer.sliding_window.is_none()) {
            layer.self_attn.rotary_emb = rotary.clone();
        }
        Ok(())
    }
}
