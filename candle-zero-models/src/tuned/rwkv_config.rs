//! RWKV-4's configuration, and the tensors that it stands for.

use candle_core::{Result, bail};
use candle_nn::{Init, VarBuilder};
use candle_zero::Param;

use super::norm::Norm;
use super::projection::{Part, Projection};
use super::rwkv_layer::{Layer, Mixer};
use crate::ModelOptions;
use crate::keys::Keys;

/// `rescale_every` is not among these: it only keeps transformers' f16 inference from overflowing.
pub(super) struct RwkvConfig {
    pub vocab_size: usize,
    pub width: usize,
    pub attention_width: usize,
    pub mlp_width: usize,
    pub layers: usize,
    pub eps: f32,
    pub tied: bool,
}

impl RwkvConfig {
    pub fn new(keys: Keys, options: &ModelOptions) -> Result<Self> {
        if options.dropout.is_some_and(|rate| rate > 0.0) {
            bail!("RWKV has no dropout: leave --dropout out");
        }
        let width = keys.size("hidden_size")?;
        Ok(Self {
            vocab_size: keys.size("vocab_size")?,
            width,
            attention_width: keys.size_or("attention_hidden_size", width)?,
            mlp_width: keys.size_or("intermediate_size", 4 * width)?,
            layers: keys.size("num_hidden_layers")?,
            eps: keys.or("layer_norm_epsilon", 1e-5)?,
            tied: keys.or("tie_word_embeddings", false)?,
        })
    }

    /// Random weights have the spread of transformers' orthogonal matrices, and its vectors' ranges in the first layer.
    pub fn layer(&self, vb: &VarBuilder) -> Result<Layer> {
        let Self { width, attention_width, mlp_width, eps, .. } = *self;
        let linear = |vb: &VarBuilder, name, inputs: usize, outputs| {
            Projection::load(vb, inputs, &[Part { name, outputs, std: (inputs as f64).sqrt().recip() }], false)
        };
        let branch = |vb: &VarBuilder, name, outputs| {
            let share =
                Param::load(vb, (1, 1, width), &format!("time_mix_{name}"), Init::Uniform { lo: 0.0, up: 1.0 })?;
            Result::Ok((share, linear(vb, name, width, outputs)?))
        };
        let (time, channel) = (&vb.pp("attention"), &vb.pp("feed_forward"));
        let of_time = |name| branch(time, name, attention_width);
        Ok(Layer {
            time: Mixer {
                norm: Norm::load_centred(&vb.pp("ln1"), width, eps)?,
                branches: [of_time("receptance")?, of_time("key")?, of_time("value")?],
            },
            decay: Param::load(time, attention_width, "time_decay", Init::Uniform { lo: -5.0, up: 3.0 })?,
            first: Param::load(time, attention_width, "time_first", Init::Const(1.0))?,
            time_output: linear(time, "output", attention_width, width)?,
            channel: Mixer {
                norm: Norm::load_centred(&vb.pp("ln2"), width, eps)?,
                branches: [branch(channel, "receptance", width)?, branch(channel, "key", mlp_width)?],
            },
            channel_output: linear(channel, "value", mlp_width, width)?,
        })
    }
}
