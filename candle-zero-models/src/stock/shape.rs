//! What all stock decoders need of a configuration.

use candle_core::Result;
use candle_zero_layers::RopeScaling;
use candle_zero_nn::Activation;
use candle_zero_transformers::training::Rates;

use crate::ModelOptions;
use crate::config::{DecoderConfig, Keys, RopeConfig};

#[derive(Clone, Copy)]
pub(super) struct Shape {
    pub config: DecoderConfig,
    pub positions: usize,
    pub activation: Activation,
    pub rates: Rates,
}

impl Shape {
    pub fn new(family: &str, keys: Keys, options: &ModelOptions) -> Result<Self> {
        let config @ DecoderConfig { heads, width, .. } = DecoderConfig::new(keys, options)?;
        if matches!(family, "llama" | "qwen2" | "phi3") && heads.query_width() != width {
            return Err(keys.refuse("head_dim", "this stock model needs heads that add up to hidden_size"));
        }
        if family != "phi3" {
            RopeConfig::new(keys, heads.dim)?.whole(heads.dim)?;
        }
        let rates = Rates {
            attention: heads.dropout,
            residual: if family == "phi3" { keys.rate("resid_pdrop", 0.0, options.dropout)? } else { 0.0 },
        };
        let activation = match family.starts_with("gemma") {
            true => keys.or("hidden_activation", Activation::GeluPytorchTanh)?,
            false => keys.or("hidden_act", Activation::Silu)?,
        };
        Ok(Self { config, positions: keys.size("max_position_embeddings")?, activation, rates })
    }

    /// Refuses a `layer_types` that differs from the layers that `slides`, the only arrangement that the model has.
    pub fn check_layer_types(&self, keys: Keys, slides: impl Fn(usize) -> bool) -> Result<()> {
        if !self.config.sliding_layers(keys, &slides)?.into_iter().eq((0..self.config.layers).map(slides)) {
            return Err(keys.refuse("layer_types", "the stock model cannot arrange its windows so"));
        }
        Ok(())
    }

    /// Each layer's: `window` where `layer_types` says so, or else where that is `usual` for its number.
    pub fn windows(
        &self,
        keys: Keys,
        window: Option<usize>,
        usual: impl Fn(usize) -> bool,
    ) -> Result<Vec<Option<usize>>> {
        Ok(self.config.sliding_layers(keys, usual)?.into_iter().map(|slides| window.filter(|_| slides)).collect())
    }

    /// For a model that has no rope scaling.
    pub fn plain_rope<'a>(&self, keys: Keys<'a>) -> Result<RopeConfig<'a>> {
        unscaled(RopeConfig::new(keys, self.config.heads.dim)?)
    }
}

pub(super) fn unscaled(rope: RopeConfig) -> Result<RopeConfig> {
    if rope.scaling == RopeScaling::None { Ok(rope) } else { Err(rope.refuse("this stock model has no rope scaling")) }
}
