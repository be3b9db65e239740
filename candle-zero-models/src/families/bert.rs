//! BERT.
//!
//! It norms after each sublayer. Here that norm starts the next sublayer, so that the layers are those of the other
//! families; a layer's last norm therefore lies in the unit of the layer after it.

use std::sync::Arc;

use candle_core::Result;
use candle_nn::{Init, VarBuilder};
use candle_zero::{Param, may_be_new};
use candle_zero_layers::{
    Activation, Attention, Embedding, FeedForward, Head, Heads, Layer, Linear, Norm, Part, Sublayer, TokenSplit,
    Transform,
};

use super::{Family, Read};
use crate::config::Keys;
use crate::networks::{Architecture, Encoder, Network, Predictor};
use crate::{ModelOptions, Task};

pub(super) const FAMILY: Family = Family {
    model_type: "bert",
    defaults: r#"{"pad_token_id": 0, "tie_word_embeddings": true}"#,
    tuned: Some(read),
    embedding: "bert.embeddings.word_embeddings",
    head: "cls.predictions.decoder",
    can_be_untied: false,
    lora_targets: &["query", "value"],
};

struct Bert {
    task: Task,
    vocab_size: usize,
    width: usize,
    mlp_width: usize,
    layers: usize,
    positions: usize,
    token_types: usize,
    heads: Heads,
    hidden_dropout: f32,
    classifier_dropout: f32,
    activation: Activation,
    eps: f32,
    padding_id: Option<u32>,
    init_std: f64,
}

fn read(keys: Keys, options: &ModelOptions) -> Read {
    keys.refuse_if_set(&["is_decoder", "add_cross_attention", "pruned_heads"])?;
    if keys.or("position_embedding_type", "absolute".to_owned())? != "absolute" {
        return Err(keys.refuse("position_embedding_type", "only absolute positions can be trained"));
    }
    let (task, vocab_size, width) = (Task::of(keys.0)?, keys.size("vocab_size")?, keys.size("hidden_size")?);
    let classifies = matches!(task, Task::Classification { .. });
    if !classifies && !keys.or("tie_word_embeddings", true)? {
        return Err(keys.refuse("tie_word_embeddings", "masked words are predicted with the embedding's weights"));
    }
    let hidden_dropout = keys.rate("hidden_dropout_prob", 0.1, options.dropout)?;
    let dropout = keys.rate("attention_probs_dropout_prob", 0.1, options.dropout)?;
    let classifier_dropout = keys.rate("classifier_dropout", hidden_dropout, options.dropout)?;
    Ok(Arc::new(Bert {
        task,
        vocab_size,
        width,
        mlp_width: keys.size("intermediate_size")?,
        layers: keys.size("num_hidden_layers")?,
        positions: keys.size_or("max_position_embeddings", 512)?,
        token_types: keys.size_or("type_vocab_size", 2)?,
        heads: Heads { dropout, ..keys.heads("num_attention_heads", width)? },
        hidden_dropout,
        classifier_dropout: if classifies { classifier_dropout } else { 0.0 },
        activation: keys.activation("hidden_act", "gelu")?,
        eps: keys.or("layer_norm_eps", 1e-12)?,
        padding_id: keys.padding_id(vocab_size)?,
        init_std: keys.or("initializer_range", 0.02)?,
    }))
}

impl Architecture for Bert {
    fn max_length(&self) -> Option<usize> {
        Some(self.positions)
    }

    fn token_types(&self) -> usize {
        self.token_types
    }

    fn build(&self, vb: VarBuilder<'static>) -> Result<Box<dyn Network>> {
        let body = super::body(&vb, "bert", "embeddings.word_embeddings.weight");
        let predicts_words = !matches!(self.task, Task::Classification { .. });
        let table = |name, rows, is_shared| {
            Embedding::load(&body.pp("embeddings").pp(name), (rows, self.width), self.init_std, is_shared)
        };
        let words = table("word_embeddings", self.vocab_size, predicts_words)?.with_padding(self.padding_id);
        let token_types = table("token_type_embeddings", self.token_types, true)?;
        let positions = table("position_embeddings", self.positions, true)?;
        let (first_norm, mut last_norm) = ((self.norm(&body.pp("embeddings"))?, self.hidden_dropout), Norm::default());
        let layers = (0..self.layers).map(|index| {
            let vb = body.pp("encoder.layer").pp(index);
            last_norm.params().for_each(|param| drop(param.clone().in_unit(&vb.prefix())));
            let layer = self.layer(&vb, last_norm.clone())?;
            last_norm = self.norm(&vb.pp("output"))?;
            Ok(layer)
        });
        let layers = layers.collect::<Result<_>>()?;
        last_norm.params().for_each(|param| drop(param.clone().in_root()));
        let classifier = vb.pp(if predicts_words { "cls.seq_relationship" } else { "classifier" });
        Ok(Box::new(Encoder {
            of_words: predicts_words.then(|| self.of_words(vb.pp("cls.predictions"), &words)).transpose()?,
            of_classes: self.task.classes().map(|count| self.of_classes(&body, classifier, count)).transpose()?,
            words,
            token_types,
            positions,
            first_norm,
            layers,
            last_norm,
            split: TokenSplit::of_engine()?,
        }))
    }
}

impl Bert {
    fn norm(&self, vb: &VarBuilder) -> Result<Norm> {
        Norm::centred(&vb.pp("LayerNorm"), self.width, self.eps)
    }

    fn dense(&self, vb: &VarBuilder, inputs: usize, outputs: usize) -> Result<Linear> {
        Linear::load(vb, inputs, &[Part { name: "dense", outputs, std: self.init_std }], true)
    }

    fn layer(&self, vb: &VarBuilder, first_norm: Norm) -> Result<Layer> {
        let Self { width, mlp_width, heads, hidden_dropout, .. } = *self;
        let qkv = ["query", "key", "value"].map(|name| Part { name, outputs: width, std: self.init_std });
        let qkv = Linear::load(&vb.pp("attention.self"), width, &qkv, true)?;
        let attention = Attention::new(qkv, self.dense(&vb.pp("attention.output"), width, width)?, heads);
        let (norm, up) =
            (self.norm(&vb.pp("attention.output"))?, self.dense(&vb.pp("intermediate"), width, mlp_width)?);
        let mlp = FeedForward::new(up, self.activation, false, self.dense(&vb.pp("output"), mlp_width, width)?);
        let attention = Attention { is_causal: false, ..attention };
        Ok(Layer::new(
            Sublayer::new(first_norm, attention).adding_to_normed().with_dropout(hidden_dropout),
            Sublayer::new(norm, mlp).adding_to_normed().with_dropout(hidden_dropout),
        ))
    }

    fn of_words(&self, vb: VarBuilder, words: &Embedding) -> Result<Predictor> {
        let vb = may_be_new(vb);
        let (dense, norm) = (self.dense(&vb.pp("transform"), self.width, self.width)?, self.norm(&vb.pp("transform"))?);
        predictor(Transform { dense, activation: self.activation, norm, dropout: 0.0 }, words, &vb)
    }

    fn of_classes(&self, body: &VarBuilder, vb: VarBuilder, classes: usize) -> Result<Predictor> {
        let dense = self.dense(&may_be_new(body.pp("pooler")), self.width, self.width)?;
        let (vb, dropout) = (may_be_new(vb), self.classifier_dropout);
        let pooler = Transform { dense, activation: Activation::Tanh, norm: Norm::default(), dropout };
        predictor(pooler, &Embedding::load(&vb, (classes, self.width), self.init_std, true)?, &vb)
    }
}

fn predictor(transform: Transform, outputs: &Embedding, vb: &VarBuilder) -> Result<Predictor> {
    let bias = Param::load(vb, outputs.table().dims()[0], "bias", Init::Const(0.0))?.without_decay();
    Ok(Predictor { transform, head: Head { bias: Some(bias), ..Head::new(outputs.table().clone()) } })
}
