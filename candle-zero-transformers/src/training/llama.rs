//! LLaMA, whose rope tables live in a cache that the caller makes.

use std::sync::OnceLock;

use candle::{Module, Result, Tensor};
use candle_nn::{Activation, Embedding, Linear};
use candle_zero_layers::{Rope, RopeScaling};

use super::fused::{norm, FusedDecoder, Parts, Rates};
use super::{through, CausalLm};
use crate::models::llama::{Block, Cache, Config, Llama, Llama3RopeType};

/// A cache that keeps no keys, made when the model first trains.
#[derive(Clone, Debug)]
pub(crate) struct Tables {
    config: Config,
    cache: OnceLock<Cache>,
}

impl From<&Config> for Tables {
    fn from(config: &Config) -> Self {
        Self { config: config.clone(), cache: OnceLock::new() }
    }
}

impl Tables {
    fn rope(&self) -> Rope {
        let Config { hidden_size, num_attention_heads, rope_theta, rope_scaling, .. } = &self.config;
        let scaled = rope_scaling.as_ref().filter(|own| matches!(own.rope_type, Llama3RopeType::Llama3));
        let scaling = scaled.map_or(RopeScaling::None, |own| RopeScaling::Llama3 {
            factor: own.factor,
            context: own.original_max_position_embeddings as f32,
            low: own.low_freq_factor,
            high: own.high_freq_factor,
        });
        Rope::new(*rope_theta, hidden_size / num_attention_heads, scaling)
    }

    fn for_input(&self, xs: &Tensor) -> Result<Cache> {
        let mut cache = match self.cache.get() {
            Some(cache) => cache.clone(),
            None => {
                let cache = Cache::new(false, xs.dtype(), &self.config, xs.device())?;
                self.cache.get_or_init(|| cache).clone()
            }
        };
        if !self.config.use_flash_attn {
            // Made here, so that the blocks' copies of the cache share it.
            cache.mask(xs.dim(1)?, 0)?;
        }
        Ok(cache)
    }
}

impl CausalLm for Llama {
    fn hidden_states(&self, input_ids: &Tensor) -> Result<Tensor> {
        if let Some(fused) = self.fused(Rates::default()) {
            return fused.hidden_states(input_ids);
        }
        let xs = self.wte.forward(input_ids)?;
        let cache = self.tables.for_input(&xs)?;
        self.ln_f.forward(&through(&self.blocks, xs, move |block, xs| block.forward(xs, 0, 0, &mut cache.clone()))?)
    }

    fn fused(&self, rates: Rates) -> Option<FusedDecoder> {
        let (mut parts, rope) = (Parts::new(rates), self.tables.rope());
        let layer = |Block { rms_1, attn, rms_2, mlp, .. }: &Block| {
            let qkv = [&attn.q_proj, &attn.k_proj, &attn.v_proj];
            let heads = [attn.num_attention_heads, attn.num_key_value_heads, attn.head_dim];
            let attention = parts.attention((&qkv, &attn.o_proj), heads, &rope, None)?;
            let mlp = parts.feed_forward((&[&mlp.c_fc1, &mlp.c_fc2], &mlp.c_proj), Activation::Silu, true)?;
            parts.layer([rms_1, rms_2], attention, mlp)
        };
        let layers = self.blocks.iter().map(|block| &**block).map(layer).collect::<Option<_>>()?;
        Some(FusedDecoder { embedding: self.wte.in_engine()?, layers, norm: norm(&self.ln_f)?, parts })
    }

    fn head(&self) -> &Linear {
        &self.lm_head.inner
    }

    fn embedding_mut(&mut self) -> &mut Embedding {
        &mut self.wte
    }
}
