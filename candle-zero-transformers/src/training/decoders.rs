//! The families that keep a KV cache in each layer: Mistral, Qwen and Phi-3.

use candle::{Module, Result, Tensor};
use candle_nn::{Embedding, Linear};

use super::{mask_for, through, CausalLm};
use crate::models::{mistral, phi3, qwen2, qwen3, qwen3_moe};

/// `$trunk` is the field that has the embedding, the layers and the last norm, if the model itself has not.
macro_rules! causal_lm {
    ($model:ty $(, .$trunk:ident)?; $is_fused:expr) => {
        impl CausalLm for $model {
            fn hidden_states(&self, input_ids: &Tensor) -> Result<Tensor> {
                let xs = self$(.$trunk)?.embed_tokens.forward(input_ids)?;
                let is_fused: fn(&Self) -> bool = $is_fused;
                let mask = mask_for(&xs, is_fused(self))?;
                let xs = through(&self$(.$trunk)?.layers, xs, move |layer, xs| {
                    layer.clear_kv_cache();
                    layer.forward(xs, mask.as_ref(), 0)
                })?;
                self$(.$trunk)?.norm.forward(&xs)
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

causal_lm!(mistral::Model; |model| model.layers.iter().all(|layer| layer.self_attn.use_flash_attn));
causal_lm!(phi3::Model; |_| false);
causal_lm!(qwen2::ModelForCausalLM, .base_model; |_| false);
causal_lm!(qwen3::ModelForCausalLM, .base; |_| true);
causal_lm!(qwen3_moe::ModelForCausalLM, .base; |_| true);

impl phi3::Model {
    /// Sets `sliding_window` of `config.json`, which upstream's [`Config`](phi3::Config) has no field for.
    pub fn set_sliding_window(&mut self, window: Option<usize>) {
        self.layers.iter_mut().for_each(|layer| layer.self_attn.window = window);
    }
}
