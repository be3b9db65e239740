//! RWKV-4.

use std::sync::Arc;

use candle_core::{Result, bail};
use candle_nn::{Init, VarBuilder};
use candle_zero::{Param, ZeroConfig};
use candle_zero_layers::{
    Blends, ChannelMixing, Embedding, Head, Layer, Linear, Norm, Part, Sublayer, TimeMixing, TokenSplit,
};

use super::{Family, OTHER, Read};
use crate::ModelOptions;
use crate::config::Keys;
use crate::networks::{Architecture, Network, Recurrent};

pub(super) const FAMILY: Family = Family {
    model_type: "rwkv",
    tuned: Some(read),
    embedding: "rwkv.embeddings",
    head: "head",
    lora_targets: &["key", "value", "receptance", "output"],
    ..OTHER
};

/// `rescale_every` is not among these: it only keeps transformers' f16 inference from overflowing.
struct Rwkv {
    vocab_size: usize,
    width: usize,
    attention_width: usize,
    mlp_width: usize,
    layers: usize,
    eps: f32,
    tied: bool,
}

fn read(keys: Keys, options: &ModelOptions) -> Read {
    if options.dropout.is_some_and(|rate| rate > 0.0) {
        bail!("RWKV has no dropout: leave --dropout out");
    }
    let width = keys.size("hidden_size")?;
    Ok(Arc::new(Rwkv {
        vocab_size: keys.size("vocab_size")?,
        width,
        attention_width: keys.size_or("attention_hidden_size", width)?,
        mlp_width: keys.size_or("intermediate_size", 4 * width)?,
        layers: keys.size("num_hidden_layers")?,
        eps: keys.or("layer_norm_epsilon", 1e-5)?,
        tied: keys.or("tie_word_embeddings", false)?,
    }))
}

impl Rwkv {
    /// Random weights have the spread of transformers' orthogonal matrices, and its vectors' ranges in the first layer.
    fn layer(&self, vb: &VarBuilder) -> Result<Layer> {
        let Self { width, attention_width, mlp_width, eps, .. } = *self;
        let linear = |vb: &VarBuilder, name, inputs: usize, outputs| {
            Linear::load(vb, inputs, &[Part { name, outputs, std: (inputs as f64).sqrt().recip() }], false)
        };
        let blend = |vb: &VarBuilder, name, outputs| {
            let share =
                Param::load(vb, (1, 1, width), &format!("time_mix_{name}"), Init::Uniform { lo: 0.0, up: 1.0 })?;
            Result::Ok((share, linear(vb, name, width, outputs)?))
        };
        let (time, channel) = (&vb.pp("attention"), &vb.pp("feed_forward"));
        let of_time = |name| blend(time, name, attention_width);
        let time = TimeMixing {
            blends: Blends([of_time("receptance")?, of_time("key")?, of_time("value")?]),
            decay: Param::load(time, attention_width, "time_decay", Init::Uniform { lo: -5.0, up: 3.0 })?,
            first: Param::load(time, attention_width, "time_first", Init::Const(1.0))?,
            out: linear(time, "output", attention_width, width)?,
        };
        let channel = ChannelMixing {
            blends: Blends([blend(channel, "receptance", width)?, blend(channel, "key", mlp_width)?]),
            down: linear(channel, "value", mlp_width, width)?,
        };
        let norm = |name| Norm::centred(&vb.pp(name), width, eps);
        Ok(Layer::new(Sublayer::new(norm("ln1")?, time), Sublayer::new(norm("ln2")?, channel)))
    }
}

impl Architecture for Rwkv {
    fn check(&self, config: &ZeroConfig) -> Result<()> {
        if config.sequence_parallel > 1 {
            bail!(
                "RWKV cannot partition its activations: each token needs the state that the one before it leaves, so \
                 the ranks would take turns. It runs long rows in segments instead, whose size --tile-tokens sets"
            );
        }
        if config.keep_attention {
            tracing::warn!(
                "--keep-attention only turns recompute on: RWKV has no attention whose output could be kept"
            );
        }
        Ok(())
    }

    fn build(&self, vb: VarBuilder<'static>) -> Result<Box<dyn Network>> {
        let body = super::body(&vb, "rwkv", "embeddings.weight");
        let norm = |name, eps| Norm::centred(&body.pp(name), self.width, eps);
        let embedding = Embedding::load(&body.pp("embeddings"), (self.vocab_size, self.width), 1e-4, self.tied)?;
        Ok(Box::new(Recurrent {
            first_norm: norm("blocks.0.pre_ln", self.eps)?,
            layers: (0..self.layers).map(|at| self.layer(&body.pp("blocks").pp(at))).collect::<Result<_>>()?,
            // transformers does not give this one the configuration's epsilon.
            last_norm: norm("ln_out", 1e-5)?,
            head: Head::load(&vb.pp("head"), &embedding, 0.5 / (self.width as f64).sqrt(), self.tied)?,
            embedding,
            tile: candle_zero::tile_tokens()?,
            split: TokenSplit::none(vb.device()),
        }))
    }
}
