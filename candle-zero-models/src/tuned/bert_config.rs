//! BERT's configuration.

use candle_core::Result;
use candle_zero_kernels::Activation;

use super::attention::Heads;
use crate::keys::Keys;
use crate::{ModelOptions, Task};

#[derive(Clone)]
pub(super) struct BertConfig {
    pub task: Task,
    pub vocab_size: usize,
    pub width: usize,
    pub mlp_width: usize,
    pub layers: usize,
    pub positions: usize,
    pub token_types: usize,
    /// Their output's dropout is also that of the embedding and the feed-forward network.
    pub heads: Heads,
    pub classifier_dropout: f32,
    pub activation: Activation,
    pub eps: f32,
    pub padding_id: Option<u32>,
    pub init_std: f64,
}

impl BertConfig {
    pub fn new(keys: Keys, options: &ModelOptions) -> Result<Self> {
        keys.refuse_if_set(&["is_decoder", "add_cross_attention", "pruned_heads"])?;
        if keys.or("position_embedding_type", "absolute".to_owned())? != "absolute" {
            return Err(keys.refuse("position_embedding_type", "only absolute positions can be trained"));
        }
        let (task, vocab_size, width) = (Task::of(keys.0)?, keys.size("vocab_size")?, keys.size("hidden_size")?);
        let classifies = matches!(task, Task::Classification { .. });
        if !classifies && !keys.or("tie_word_embeddings", true)? {
            return Err(keys.refuse("tie_word_embeddings", "masked words are predicted with the embedding's weights"));
        }
        let output_dropout = keys.rate("hidden_dropout_prob", 0.1, options.dropout)?;
        let dropout = keys.rate("attention_probs_dropout_prob", 0.1, options.dropout)?;
        let classifier_dropout = keys.rate("classifier_dropout", output_dropout, options.dropout)?;
        Ok(Self {
            task,
            vocab_size,
            width,
            mlp_width: keys.size("intermediate_size")?,
            layers: keys.size("num_hidden_layers")?,
            positions: keys.size_or("max_position_embeddings", 512)?,
            token_types: keys.size_or("type_vocab_size", 2)?,
            heads: Heads { dropout, output_dropout, ..Heads::of_width(width, keys, "num_attention_heads")? },
            classifier_dropout: if classifies { classifier_dropout } else { 0.0 },
            activation: super::activation(&keys.or("hidden_act", "gelu".to_owned())?, keys, "hidden_act")?,
            eps: keys.or("layer_norm_eps", 1e-12)?,
            padding_id: if keys.0.get("pad_token_id").is_some() { keys.padding_id(vocab_size)? } else { Some(0) },
            init_std: keys.or("initializer_range", 0.02)?,
        })
    }
}
