//! The keys that all families in LLaMA's line have.

use candle_core::Result;
use candle_zero_layers::Heads;

use super::{IS_A_PART, Keys};
use crate::networks::Output;
use crate::{ModelOptions, Task};

#[derive(Clone, Copy)]
pub(crate) struct DecoderConfig {
    pub vocab_size: usize,
    pub width: usize,
    pub mlp_width: usize,
    pub layers: usize,
    pub heads: Heads,
    pub eps: f64,
    pub tied: bool,
    pub padding_id: Option<u32>,
    pub init_std: f64,
    /// Whether it is the text model of a multimodal one.
    pub is_a_part: bool,
    pub output: Output,
}

impl DecoderConfig {
    pub fn new(keys: Keys, options: &ModelOptions) -> Result<Self> {
        let (vocab_size, width, query) =
            (keys.size("vocab_size")?, keys.size("hidden_size")?, keys.size("num_attention_heads")?);
        let key_value = keys.size_or("num_key_value_heads", query)?;
        if query % key_value != 0 {
            return Err(keys.refuse("num_key_value_heads", "it must divide num_attention_heads"));
        }
        let dim = keys.size_or("head_dim", width / query)?;
        if dim % 2 != 0 {
            return Err(keys.refuse("head_dim", &format!("rope needs an even head size, and this model's is {dim}")));
        }
        let dropout = keys.rate("attention_dropout", 0.0, options.dropout)?;
        Ok(Self {
            vocab_size,
            width,
            mlp_width: keys.size("intermediate_size")?,
            layers: keys.size("num_hidden_layers")?,
            heads: Heads { dropout, ..Heads::new(query, key_value, dim) },
            eps: keys.or("rms_norm_eps", 1e-6)?,
            tied: keys.or("tie_word_embeddings", false)?,
            padding_id: keys.padding_id(vocab_size)?,
            init_std: keys.or("initializer_range", 0.02)?,
            is_a_part: keys.or(IS_A_PART, false)?,
            output: match Task::of(keys.0) {
                Ok(Task::Regression) => Output::Score { padding_id: keys.padding_id(vocab_size)? },
                _ => Output::NextTokens,
            },
        })
    }

    /// For each layer, whether it has a window: as `layer_types` says, or else as is `usual` for its number.
    pub fn sliding_layers(&self, keys: Keys, usual: impl Fn(usize) -> bool) -> Result<Vec<bool>> {
        layers_of_kind(keys, self.layers, "sliding_attention", usual)
    }
}

/// For each of so many `layers`, whether it is of the family's other `kind` than `full_attention`: as `layer_types` says,
/// or else as is `usual` for its number.
pub(crate) fn layers_of_kind(
    keys: Keys,
    layers: usize,
    kind: &str,
    usual: impl Fn(usize) -> bool,
) -> Result<Vec<bool>> {
    let Some(kinds) = keys.optional::<Vec<String>>("layer_types")? else { return Ok((0..layers).map(usual).collect()) };
    if kinds.len() != layers || kinds.iter().any(|own| own != kind && own != "full_attention") {
        return Err(keys.refuse("layer_types", &format!("it needs full_attention or {kind} for each layer")));
    }
    Ok(kinds.iter().map(|own| own == kind).collect())
}
