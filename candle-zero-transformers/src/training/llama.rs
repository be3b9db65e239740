//! LLaMA, whose rope tables live in a cache that the caller makes.

use std::sync::OnceLock;

use candle::{Module, Result, Tensor};
use candle_nn::{Embedding, Linear};

use super::{through, CausalLm};
use crate::models::llama::{Cache, Config, Llama};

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
        let xs = self.wte.forward(input_ids)?;
        let cache = self.tables.for_input(&xs)?;
        self.ln_f.forward(&through(&self.blocks, xs, move |block, xs| block.forward(xs, 0, 0, &mut cache.clone()))?)
    }

    fn head(&self) -> &Linear {
        &self.lm_head.inner
    }

    fn embedding_mut(&mut self) -> &mut Embedding {
        &mut self.wte
    }
}
