//! What the encoders' families share: their sizes, and the heads that a task gives them.

use candle_core::Result;
use candle_nn::{Init, VarBuilder};
use candle_zero::{Param, may_be_new};
use candle_zero_layers::{Embedding, Head, Linear, Part, Transform};

use crate::Task;
use crate::config::Keys;
use crate::networks::Predictor;

#[derive(Clone, Copy)]
pub(super) struct EncoderParts {
    pub task: Task,
    pub vocab_size: usize,
    pub width: usize,
    pub padding_id: Option<u32>,
    pub init_std: f64,
}

impl EncoderParts {
    /// `width` is the key that has it.
    pub fn new(keys: Keys, width: &str) -> Result<Self> {
        let (task, vocab_size) = (Task::of(keys.0)?, keys.size("vocab_size")?);
        if task.masks_words() && !keys.or("tie_word_embeddings", true)? {
            return Err(keys.refuse("tie_word_embeddings", "masked words are predicted with the embedding's weights"));
        }
        let (padding_id, init_std) = (keys.padding_id(vocab_size)?, keys.or("initializer_range", 0.02)?);
        Ok(Self { task, vocab_size, width: keys.size(width)?, padding_id, init_std })
    }

    /// The module of the body. That of an embedding model has no name, unless its weights came with a head.
    pub fn body<'a>(&self, vb: &VarBuilder<'a>, prefix: &str, telltale: &str) -> VarBuilder<'a> {
        let is_bare = self.task == Task::Embedding && !vb.pp(prefix).contains_tensor(telltale);
        if is_bare { vb.clone() } else { super::body(vb, prefix, telltale) }
    }

    pub fn words(&self, vb: &VarBuilder) -> Result<Embedding> {
        Ok(Embedding::load(vb, (self.vocab_size, self.width), self.init_std, self.task.masks_words())?
            .with_padding(self.padding_id))
    }

    pub fn linear(&self, vb: &VarBuilder, name: &str, inputs: usize, outputs: usize, has_bias: bool) -> Result<Linear> {
        Linear::load(vb, inputs, &[Part { name, outputs, std: self.init_std }], has_bias)
    }

    /// The dense layer of a head, which pretrained weights may lack.
    pub fn new_dense(&self, vb: &VarBuilder, name: &str, has_bias: bool) -> Result<Linear> {
        may_be_new(vb.pp(name));
        self.linear(vb, name, self.width, self.width, has_bias)
    }

    /// The head that is tied to `words`. `vb` has its bias, if there is one.
    pub fn of_words(&self, transform: Transform, words: &Embedding, vb: Option<&VarBuilder>) -> Result<Predictor> {
        let bias = vb.map(|vb| Param::load(vb, words.table().dims()[0], "bias", Init::Const(0.0))).transpose()?;
        let head = Head { bias: bias.map(Param::without_decay), ..Head::new(words.table().clone()) };
        Ok(Predictor { transform, head, pools_by_mean: false })
    }

    /// The head of classes or of a value that `vb` has, or else a new one.
    pub fn of_outputs(&self, transform: Transform, vb: VarBuilder) -> Result<Predictor> {
        let (vb, outputs) = (may_be_new(vb), self.task.outputs().unwrap_or(1));
        self.of_words(transform, &Embedding::load(&vb, (outputs, self.width), self.init_std, true)?, Some(&vb))
    }
}
