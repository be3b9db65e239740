//! Picks the implementation for a `config.json`.

use std::borrow::Borrow;
use std::sync::Arc;

use candle_core::{Result, bail};
use serde_json::Value;

use crate::config::{Keys, check_quantization};
use crate::families::Family;
use crate::networks::{Architecture, Routing};
use crate::task::encoder_class;
use crate::{Implementation, ModelOptions, Sample, SentenceModules, Task};

/// A model's configuration, in which every key that changes the mathematics has been honoured.
#[derive(Clone)]
pub struct ModelSpec {
    pub(crate) architecture: Arc<dyn Architecture>,
    implementation: Implementation,
    vocab_size: usize,
    task: Task,
    is_scorer: bool,
    pub(crate) sentence_modules: Option<SentenceModules>,
}

impl ModelSpec {
    /// Reads the contents of a `config.json`, as the Hub or transformers 5 spells it. Errors name the key.
    pub fn new(config: &Value, options: &ModelOptions) -> Result<Self> {
        let family = Family::of(config);
        let keys = Keys(&family.with_defaults(config));
        if let Some(rate) = options.dropout.filter(|rate| !(0.0..1.0).contains(rate)) {
            bail!("dropout must be at least 0 and below 1, not {rate}");
        }
        check_quantization(keys)?;
        if !keys.or("is_causal", true)? {
            return Err(keys.refuse("is_causal", "decoders are trained with a causal mask"));
        }
        for key in ["rms_norm_eps", "layer_norm_epsilon", "layer_norm_eps", "norm_eps"] {
            if keys.or(key, 0.0)? < 0.0 {
                return Err(keys.refuse(key, "it must not be negative"));
            }
        }
        let _model_type: String = keys.required("model_type")?;
        let usual = if family.tuned.is_some() { Implementation::Tuned } else { Implementation::Stock };
        let implementation = options.implementation.unwrap_or(usual);
        let task = Task::of(config);
        let is_scorer = matches!(task, Ok(Task::Regression)) && encoder_class(config).is_none();
        let architecture = match implementation {
            Implementation::Stock if is_scorer => {
                bail!("a stock model cannot give a score: leave --implementation out")
            }
            Implementation::Tuned if let Some(read) = family.tuned => read(keys, options)?,
            #[cfg(feature = "stock")]
            Implementation::Stock => crate::stock::architecture(family.model_type, keys, options)?,
            #[cfg(not(feature = "stock"))]
            Implementation::Stock => {
                let reason = "unknown architecture for stock models in this build, which lacks the `stock` feature";
                return Err(keys.refuse("model_type", reason));
            }
            Implementation::Tuned => {
                let reason = format!("unknown architecture; the tuned families are {}", Family::all_tuned());
                return Err(keys.refuse("model_type", &reason));
            }
        };
        if options.router_aux_loss && architecture.routing().is_none_or(|routing| routing.balancing_weight.is_none()) {
            bail!(
                "--router-aux-loss needs a balancing loss, which this model lacks: only the tuned Qwen3-MoE, Qwen3.5-MoE, \
                 Mixtral and gpt-oss have one"
            );
        }
        let (vocab_size, task) = (keys.size("vocab_size")?, task?);
        let sentence_modules = (task == Task::Embedding).then(SentenceModules::default);
        Ok(Self { architecture, implementation, vocab_size, task, is_scorer, sentence_modules })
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

    /// Whether it is a reward model: a decoder whose task is [`Task::Regression`].
    pub fn is_scorer(&self) -> bool {
        self.is_scorer
    }

    /// For an embedding model: what [its folder](crate::ModelFolder::spec) says follows the encoder.
    pub fn sentence_modules(&self) -> Option<SentenceModules> {
        self.sentence_modules
    }

    /// The most tokens that a sample can have, if the model has a table of positions.
    pub fn max_length(&self) -> Option<usize> {
        self.architecture.max_length()
    }

    /// `None` unless it is a tuned mixture of experts.
    pub fn routing(&self) -> Option<Routing> {
        self.architecture.routing()
    }

    /// Whether ranks can [share its samples' tokens](candle_zero::ZeroConfig::sequence_parallel), if it is fused.
    #[doc(hidden)]
    pub fn shares_tokens(&self) -> bool {
        self.architecture.shares_tokens() && self.task != Task::Embedding
    }

    /// Under longrope, the tokens of the longest of a step's `samples`, which chooses the angles for all of them as it
    /// does in transformers. Other models give 0, and do not read `samples`.
    pub fn longest(&self, samples: impl IntoIterator<Item = impl Borrow<Sample>>) -> usize {
        let lengths = samples.into_iter().map(|sample| sample.borrow().input_ids.len());
        if self.architecture.reads_longest() { lengths.max().unwrap_or(0) } else { 0 }
    }

    /// Fails unless the model can learn from this sample.
    pub(crate) fn check_sample(&self, Sample { input_ids, labels, token_types, class, value }: &Sample) -> Result<()> {
        self.check_input(input_ids)?;
        match (self.task, labels.iter().flatten().max()) {
            (Task::TokenClassification { classes }, Some(&class)) if class as usize >= classes => {
                bail!("class {class} is past the {classes} that the model has, which count from 0")
            }
            (Task::TokenClassification { .. }, _) => {}
            _ => self.check_range(labels.iter().flatten())?,
        }
        if value.is_some_and(f32::is_finite) != (self.task == Task::Regression) {
            bail!("a sample needs a finite value if the model is a regression, and otherwise none");
        }
        let labels_fit = match self.task {
            Task::SequenceToSequence => !labels.is_empty(),
            Task::Classification { .. } | Task::Regression | Task::Embedding => labels.is_empty(),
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

    /// Fails unless the model answers prompts.
    pub fn check_writes_text(&self) -> Result<()> {
        if !self.task.writes_text() {
            bail!(
                "this model is {}, which does not write text",
                if self.is_scorer { "a reward model" } else { "an encoder" }
            );
        }
        Ok(())
    }

    /// The most tokens that the model can write after `prompt`. Fails if it can write none.
    pub fn longest_answer(&self, prompt: &[u32]) -> Result<usize> {
        self.check_writes_text()?;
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
