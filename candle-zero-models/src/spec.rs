//! Picks the implementation for a `config.json`.

use std::sync::Arc;

use candle_core::{Result, bail};
use candle_nn::VarBuilder;
use candle_zero::{Blueprint, Weights, ZeroConfig};
use serde_json::Value;

use crate::keys::Keys;
use crate::network::Architecture;
use crate::tuned;
use crate::{Activations, Load, Model, Sample, Task};

/// Whose code computes the model.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Implementation {
    /// Blocks with fused kernels and a hand-written backward, which do no work on padding.
    Tuned,
    /// candle-transformers' own model, with candle's backward.
    Stock,
}

impl Implementation {
    /// `tuned` or `stock`.
    pub fn name(self) -> &'static str {
        match self {
            Self::Tuned => "tuned",
            Self::Stock => "stock",
        }
    }
}

/// Choices that `config.json` does not make.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct ModelOptions {
    /// By default tuned where the family has tuned blocks, else stock.
    pub implementation: Option<Implementation>,
    /// Replaces every dropout rate of the configuration.
    pub dropout: Option<f32>,
}

/// A model's configuration, in which every key that changes the mathematics has been honoured.
#[derive(Clone)]
pub struct ModelSpec {
    architecture: Arc<dyn Architecture>,
    implementation: Implementation,
    vocab_size: usize,
    task: Task,
}

impl ModelSpec {
    /// Reads the contents of a `config.json`, as the Hub or transformers 5 spells it. Errors name the key.
    pub fn new(config: &Value, options: &ModelOptions) -> Result<Self> {
        let keys = Keys(config);
        if let Some(rate) = options.dropout.filter(|rate| !(0.0..1.0).contains(rate)) {
            bail!("dropout must be at least 0 and below 1, not {rate}");
        }
        if keys.raw("quantization_config").is_some() {
            bail!("key quantization_config is set: quantized weights cannot be trained; use the unquantized model");
        }
        if !keys.or("is_causal", true)? {
            return Err(keys.refuse("is_causal", "decoders are trained with a causal mask"));
        }
        for key in ["rms_norm_eps", "layer_norm_epsilon", "layer_norm_eps"] {
            if keys.or(key, 0.0)? < 0.0 {
                return Err(keys.refuse(key, "it must not be negative"));
            }
        }
        let family: String = keys.required("model_type")?;
        let tuned = tuned::FAMILIES.contains(&family.as_str());
        let implementation =
            options.implementation.unwrap_or(if tuned { Implementation::Tuned } else { Implementation::Stock });
        let architecture = match implementation {
            Implementation::Tuned if tuned => tuned::architecture(&family, keys, options)?,
            #[cfg(feature = "stock")]
            Implementation::Stock => crate::stock::architecture(&family, keys, options)?,
            #[cfg(not(feature = "stock"))]
            Implementation::Stock => {
                let reason = "unknown architecture for stock models in this build, which lacks the `stock` feature";
                return Err(keys.refuse("model_type", reason));
            }
            Implementation::Tuned => {
                let reason = format!("unknown architecture; the tuned families are {}", tuned::FAMILIES.join(", "));
                return Err(keys.refuse("model_type", &reason));
            }
        };
        Ok(Self { architecture, implementation, vocab_size: keys.size("vocab_size")?, task: Task::of(config)? })
    }

    /// Builds the model; to be called by [`Engine::load`](candle_zero::Engine::load).
    pub fn build(&self, vb: VarBuilder<'static>) -> Result<Model> {
        Ok(Model { network: self.architecture.build(vb)?, spec: self.clone() })
    }

    /// Checks the model against its weights without reading them, and works out its size.
    #[doc(hidden)]
    pub fn blueprint(&self, config: &ZeroConfig, weights: &Weights) -> Result<Blueprint> {
        self.architecture.check(config)?;
        let blueprint = Blueprint::of(config, weights, |vb| self.build(vb))?;
        if let Some(name) = blueprint.unread().iter().find(|name| *name == "lm_head.weight" || *name == "head.weight") {
            bail!(
                "config.json ties the head to the embedding, but the weights have {name} of their own: set \
                 tie_word_embeddings to false (and for a T5 whose output is scaled, scale_decoder_outputs to true)"
            );
        }
        Ok(blueprint)
    }

    /// The memory of one micro-batch's activations. `None` for a stock model.
    #[doc(hidden)]
    pub fn activations(&self, load: &Load) -> Option<Activations> {
        self.architecture.activations(load)
    }

    /// The implementation that was picked.
    pub fn implementation(&self) -> Implementation {
        self.implementation
    }

    /// The number of token ids.
    pub fn vocab_size(&self) -> usize {
        self.vocab_size
    }

    /// Whether a sample's labels are a target sequence of their own.
    pub fn is_encoder_decoder(&self) -> bool {
        self.task == Task::SequenceToSequence
    }

    /// What the model learns.
    pub fn task(&self) -> Task {
        self.task
    }

    /// The most tokens that a sample can have, if the model has a table of positions.
    pub fn max_length(&self) -> Option<usize> {
        self.architecture.max_length()
    }

    /// Fails unless the model can learn from this sample.
    pub(crate) fn check_sample(&self, Sample { input_ids, labels, token_types, class }: &Sample) -> Result<()> {
        self.check_input(input_ids)?;
        self.check_range(labels.iter().flatten())?;
        let labels_fit = match self.task {
            Task::SequenceToSequence => !labels.is_empty(),
            Task::Classification { .. } => labels.is_empty(),
            _ => labels.len() == input_ids.len(),
        };
        if !labels_fit {
            bail!("a sample has {} labels for {} input ids", labels.len(), input_ids.len());
        }
        if !token_types.is_empty() && token_types.len() != input_ids.len() {
            bail!("a sample has {} token types for {} input ids", token_types.len(), input_ids.len());
        }
        let types = self.architecture.token_types();
        if let Some(kind) = token_types.iter().find(|&&kind| kind as usize >= types) {
            bail!("token type {kind} is past the {types} that the model has");
        }
        match (*class, self.task.classes()) {
            (None, Some(classes)) => bail!("a sample needs one of the model's {classes} classes"),
            (Some(class), classes) if class as usize >= classes.unwrap_or(0) => {
                bail!("class {class} is past the {} that the model has, which count from 0", classes.unwrap_or(0))
            }
            _ => Ok(()),
        }
    }

    /// The most tokens that the model can write after `prompt`. Fails if it can write none.
    pub fn longest_answer(&self, prompt: &[u32]) -> Result<usize> {
        if !matches!(self.task, Task::Causal | Task::SequenceToSequence) {
            bail!("this model is an encoder, which does not write text");
        }
        self.check_input(prompt)?;
        // The last token is not read.
        Ok(self.max_length().map_or(usize::MAX, |positions| positions + 1 - prompt.len()))
    }

    /// Fails unless the model can read these tokens.
    fn check_input(&self, tokens: &[u32]) -> Result<()> {
        if tokens.is_empty() {
            bail!("the model's input has no tokens");
        }
        if let Some(limit) = self.max_length().filter(|&limit| tokens.len() > limit) {
            bail!("the model has {limit} positions, and its input {} tokens", tokens.len());
        }
        self.check_range(tokens)
    }

    fn check_range<'a>(&self, tokens: impl IntoIterator<Item = &'a u32>) -> Result<()> {
        match tokens.into_iter().find(|&&token| token as usize >= self.vocab_size) {
            Some(token) => bail!("token id {token} is past the model's vocabulary of {}", self.vocab_size),
            None => Ok(()),
        }
    }
}
