//! T5's configuration: the original, and the gated one of v1.1 and Flan.

use candle_core::Result;
use candle_zero_kernels::Activation;

use super::attention::Heads;
use crate::ModelOptions;
use crate::keys::Keys;

#[derive(Clone)]
pub(crate) struct T5Config {
    pub vocab_size: usize,
    pub width: usize,
    pub mlp_width: usize,
    pub heads: Heads,
    pub encoder_layers: usize,
    pub decoder_layers: usize,
    pub buckets: usize,
    pub max_distance: usize,
    pub activation: Activation,
    pub gated: bool,
    pub eps: f32,
    pub dropout: f32,
    pub tied: bool,
    /// Whether the head's input is divided by the root of its width.
    pub scales_output: bool,
    pub start_id: u32,
    pub pad_id: u32,
    pub init_factor: f64,
}

impl T5Config {
    pub fn new(keys: Keys, options: &ModelOptions) -> Result<Self> {
        let projection: String = keys.or("feed_forward_proj", "relu".to_owned())?;
        let gate = projection.strip_prefix("gated-");
        // For the sake of old checkpoints, transformers reads `gated-gelu` as the tanh form.
        let implied = if projection == "gated-gelu" { "gelu_new" } else { gate.unwrap_or(&projection) };
        let activation = match keys.optional::<String>("dense_act_fn")? {
            Some(name) => super::activation(&name, keys, "dense_act_fn")?,
            None => super::activation(implied, keys, "feed_forward_proj")?,
        };
        let (buckets, max_distance) = (
            keys.size_or("relative_attention_num_buckets", 32)?,
            keys.size_or("relative_attention_max_distance", 128)?,
        );
        if buckets < 4 || max_distance <= buckets / 2 {
            let reason = "it must be at least 4, and below twice relative_attention_max_distance";
            return Err(keys.refuse("relative_attention_num_buckets", reason));
        }
        let (vocab_size, query, dim) = (keys.size("vocab_size")?, keys.size("num_heads")?, keys.size("d_kv")?);
        let token = |key: &str, default: u32| match keys.or(key, default)? {
            id if (id as usize) < vocab_size => Ok(id),
            _ => Err(keys.refuse(key, "it is past the vocabulary")),
        };
        let (pad_id, encoder_layers) = (token("pad_token_id", 0)?, keys.size("num_layers")?);
        let (dropout, tied) = (keys.rate("dropout_rate", 0.1, options.dropout)?, keys.or("tie_word_embeddings", true)?);
        Ok(Self {
            vocab_size,
            width: keys.size("d_model")?,
            mlp_width: keys.size("d_ff")?,
            heads: Heads { query, key_value: query, dim, scale: 1.0, dropout, output_dropout: dropout },
            encoder_layers,
            decoder_layers: keys.size_or("num_decoder_layers", encoder_layers)?,
            buckets,
            max_distance,
            activation,
            gated: keys.or("is_gated_act", gate.is_some())?,
            eps: keys.or("layer_norm_epsilon", 1e-6)?,
            dropout,
            tied,
            scales_output: keys.or("scale_decoder_outputs", tied)?,
            start_id: token("decoder_start_token_id", pad_id)?,
            pad_id,
            init_factor: keys.or("initializer_factor", 1.0)?,
        })
    }
}
