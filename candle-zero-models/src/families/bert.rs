//! BERT, and the encoders that have its layers: RoBERTa, XLM-R and DistilBERT.
//!
//! They norm after each sublayer. Here that norm starts the next sublayer, so that the layers are those of the other
//! families; a layer's last norm therefore lies in the unit of the layer after it.

use std::sync::Arc;

use candle_core::Result;
use candle_nn::VarBuilder;
use candle_zero::may_be_new;
use candle_zero_layers::{
    Activation, Attention, Embedding, FeedForward, Heads, Layer, Linear, Norm, Part, Sublayer, TokenSplit, Transform,
};

use super::encoder_heads::EncoderParts;
use super::{Family, Read};
use crate::config::Keys;
use crate::networks::{Architecture, Encoder, Network, Positions, Predictor};
use crate::{ModelOptions, Task};

pub(super) const BERT: Family = Family {
    model_type: "bert",
    defaults: r#"{"pad_token_id": 0, "tie_word_embeddings": true}"#,
    tuned: Some(|keys, options| read(keys, options, Kind::Bert)),
    embedding: "bert.embeddings.word_embeddings",
    head: "cls.predictions.decoder",
    can_be_untied: false,
    lora_targets: &["query", "value"],
};

pub(super) const ROBERTA: Family = Family {
    model_type: "roberta",
    defaults: r#"{"pad_token_id": 1, "tie_word_embeddings": true}"#,
    tuned: Some(|keys, options| read(keys, options, Kind::Roberta)),
    embedding: "roberta.embeddings.word_embeddings",
    head: "lm_head.decoder",
    ..BERT
};

pub(super) const XLM_ROBERTA: Family = Family { model_type: "xlm-roberta", ..ROBERTA };

pub(super) const DISTILBERT: Family = Family {
    model_type: "distilbert",
    tuned: Some(distilbert),
    embedding: "distilbert.embeddings.word_embeddings",
    head: "vocab_projector",
    // PEFT has no default for it.
    lora_targets: &["q_lin", "v_lin"],
    ..BERT
};

#[derive(Clone, Copy, PartialEq)]
enum Kind {
    Bert,
    Roberta,
    Distilled,
}

struct Bert {
    kind: Kind,
    parts: EncoderParts,
    mlp_width: usize,
    layers: usize,
    positions: usize,
    token_types: Option<usize>,
    heads: Heads,
    hidden_dropout: f32,
    classifier_dropout: f32,
    activation: Activation,
    eps: f32,
}

fn read(keys: Keys, options: &ModelOptions, kind: Kind) -> Read {
    keys.refuse_if_set(&["is_decoder", "add_cross_attention", "pruned_heads"])?;
    if keys.or("position_embedding_type", "absolute".to_owned())? != "absolute" {
        return Err(keys.refuse("position_embedding_type", "only absolute positions can be trained"));
    }
    let (parts, hidden_dropout) =
        (EncoderParts::new(keys, "hidden_size")?, keys.rate("hidden_dropout_prob", 0.1, options.dropout)?);
    let dropout = keys.rate("attention_probs_dropout_prob", 0.1, options.dropout)?;
    let model = Bert {
        kind,
        parts,
        mlp_width: keys.size("intermediate_size")?,
        layers: keys.size("num_hidden_layers")?,
        positions: keys.size_or("max_position_embeddings", 512)?,
        token_types: Some(keys.size_or("type_vocab_size", 2)?),
        heads: Heads { dropout, ..keys.heads("num_attention_heads", parts.width)? },
        hidden_dropout,
        classifier_dropout: keys.rate("classifier_dropout", hidden_dropout, options.dropout)?,
        activation: keys.activation("hidden_act", "gelu")?,
        eps: keys.or("layer_norm_eps", 1e-12)?,
    };
    if kind == Kind::Roberta && (parts.padding_id.is_none() || model.max_length() == Some(0)) {
        return Err(keys.refuse("pad_token_id", "positions count on from it, within max_position_embeddings"));
    }
    Ok(Arc::new(model))
}

fn distilbert(keys: Keys, options: &ModelOptions) -> Read {
    keys.refuse_if_set(&["pruned_heads", "sinusoidal_pos_embds"])?;
    let (parts, rate) = (EncoderParts::new(keys, "dim")?, |key, default| keys.rate(key, default, options.dropout));
    let (hidden_dropout, of_tokens) = (rate("dropout", 0.1)?, matches!(parts.task, Task::TokenClassification { .. }));
    Ok(Arc::new(Bert {
        kind: Kind::Distilled,
        parts,
        mlp_width: keys.size("hidden_dim")?,
        layers: keys.size("n_layers")?,
        positions: keys.size_or("max_position_embeddings", 512)?,
        token_types: None,
        heads: Heads { dropout: rate("attention_dropout", 0.1)?, ..keys.heads("n_heads", parts.width)? },
        hidden_dropout,
        classifier_dropout: if of_tokens { hidden_dropout } else { rate("seq_classif_dropout", 0.2)? },
        activation: keys.activation("activation", "gelu")?,
        eps: 1e-12,
    }))
}

impl Architecture for Bert {
    fn max_length(&self) -> Option<usize> {
        Some(self.positions.saturating_sub(self.padding_position().map_or(0, |padding| padding as usize + 1)))
    }

    fn token_types(&self) -> usize {
        self.token_types.unwrap_or(1)
    }

    fn build(&self, vb: VarBuilder<'static>) -> Result<Box<dyn Network>> {
        let (prefix, stack) = match self.kind {
            Kind::Bert => ("bert", "encoder.layer"),
            Kind::Roberta => ("roberta", "encoder.layer"),
            Kind::Distilled => ("distilbert", "transformer.layer"),
        };
        let body = self.parts.body(&vb, prefix, "embeddings.word_embeddings.weight");
        let (tables, EncoderParts { width, init_std, .. }) = (body.pp("embeddings"), self.parts);
        let table = |name, rows| Embedding::load(&tables.pp(name), (rows, width), init_std, true);
        let words = self.parts.words(&tables.pp("word_embeddings"))?;
        let token_types = self.token_types.map(|count| table("token_type_embeddings", count)).transpose()?;
        let padding = self.padding_position();
        let positions =
            Positions { table: table("position_embeddings", self.positions)?.with_padding(padding), padding };
        let (first_norm, mut last_norm) = ((self.norm(&tables.pp("LayerNorm"))?, self.hidden_dropout), Norm::default());
        let layers = (0..self.layers).map(|index| {
            let vb = body.pp(stack).pp(index);
            last_norm.params().for_each(|param| drop(param.clone().in_unit(&vb.prefix())));
            let layer;
            (layer, last_norm) = self.layer(&vb, last_norm.clone())?;
            Ok(layer)
        });
        let layers = layers.collect::<Result<_>>()?;
        last_norm.params().for_each(|param| drop(param.clone().in_root()));
        Ok(Box::new(Encoder {
            of_tokens: self.of_tokens(&vb, &words)?,
            of_samples: self.parts.task.labels_samples().then(|| self.of_samples(&vb, &body)).transpose()?,
            words,
            token_types,
            positions: Some(positions),
            first_norm,
            layers,
            last_norm,
            masks_words: self.parts.task.masks_words(),
            split: TokenSplit::of_engine()?,
        }))
    }
}

impl Bert {
    fn padding_position(&self) -> Option<u32> {
        self.parts.padding_id.filter(|_| self.kind == Kind::Roberta)
    }

    fn norm(&self, vb: &VarBuilder) -> Result<Norm> {
        Norm::centred(vb, self.parts.width, self.eps)
    }

    /// With its last norm.
    fn layer(&self, vb: &VarBuilder, first_norm: Norm) -> Result<(Layer, Norm)> {
        let Self { parts, mlp_width, heads, hidden_dropout, .. } = *self;
        let is_distilled = self.kind == Kind::Distilled;
        let (qkv, [out, norm, up, down, last_norm]) = match is_distilled {
            true => (
                ["attention.q_lin", "attention.k_lin", "attention.v_lin"],
                ["attention.out_lin", "sa_layer_norm", "ffn.lin1", "ffn.lin2", "output_layer_norm"],
            ),
            false => (
                ["attention.self.query", "attention.self.key", "attention.self.value"],
                [
                    "attention.output.dense",
                    "attention.output.LayerNorm",
                    "intermediate.dense",
                    "output.dense",
                    "output.LayerNorm",
                ],
            ),
        };
        let width = parts.width;
        let qkv = Linear::load(vb, width, &qkv.map(|name| Part { name, outputs: width, std: parts.init_std }), true)?;
        let attention =
            Attention { is_causal: false, ..Attention::new(qkv, parts.linear(vb, out, width, width, true)?, heads) };
        let (norm, up) = (self.norm(&vb.pp(norm))?, parts.linear(vb, up, width, mlp_width, true)?);
        let mlp = FeedForward::new(up, self.activation, false, parts.linear(vb, down, mlp_width, width, true)?);
        let layer = Layer::new(
            Sublayer::new(first_norm, attention).adding_to_normed().with_dropout(if is_distilled {
                0.0
            } else {
                hidden_dropout
            }),
            Sublayer::new(norm, mlp).adding_to_normed().with_dropout(hidden_dropout),
        );
        Ok((layer, self.norm(&vb.pp(last_norm))?))
    }

    fn of_tokens(&self, vb: &VarBuilder, words: &Embedding) -> Result<Option<Predictor>> {
        let (parts, width) = (&self.parts, self.parts.width);
        if let Task::TokenClassification { .. } = parts.task {
            let transform = Transform { dropout: self.classifier_dropout, ..Transform::default() };
            return parts.of_outputs(transform, vb.pp("classifier")).map(Some);
        }
        if !parts.task.masks_words() {
            return Ok(None);
        }
        let ([dense, norm, of_bias], activation) = match self.kind {
            Kind::Bert => (
                ["cls.predictions.transform.dense", "cls.predictions.transform.LayerNorm", "cls.predictions"],
                self.activation,
            ),
            Kind::Roberta => (["lm_head.dense", "lm_head.layer_norm", "lm_head"], Activation::Gelu),
            Kind::Distilled => (["vocab_transform", "vocab_layer_norm", "vocab_projector"], self.activation),
        };
        let modules = if self.kind == Kind::Distilled { &[dense, norm, of_bias][..] } else { &[of_bias] };
        modules.iter().for_each(|module| drop(may_be_new(vb.pp(module))));
        let (dense, norm) =
            (Some((parts.linear(vb, dense, width, width, true)?, activation)), self.norm(&vb.pp(norm))?);
        parts.of_words(Transform { dense, norm, ..Transform::default() }, words, Some(&vb.pp(of_bias))).map(Some)
    }

    fn of_samples(&self, vb: &VarBuilder, body: &VarBuilder) -> Result<Predictor> {
        let (parts, pretrains) = (&self.parts, self.parts.task == Task::PreTraining);
        let (module, name, activation, head) = match self.kind {
            Kind::Bert => (
                body.pp("pooler"),
                "dense",
                Activation::Tanh,
                if pretrains { "cls.seq_relationship" } else { "classifier" },
            ),
            Kind::Roberta => (vb.pp("classifier"), "dense", Activation::Tanh, "classifier.out_proj"),
            Kind::Distilled => (vb.clone(), "pre_classifier", Activation::Relu, "classifier"),
        };
        let dense = match self.kind {
            Kind::Distilled => parts.new_dense(&module, name, true)?,
            _ => parts.linear(&may_be_new(module), name, parts.width, parts.width, true)?,
        };
        let dropout = if pretrains { 0.0 } else { self.classifier_dropout };
        let input_dropout = if self.kind == Kind::Roberta { dropout } else { 0.0 };
        parts.of_outputs(
            Transform { input_dropout, dense: Some((dense, activation)), norm: Norm::default(), dropout },
            vb.pp(head),
        )
    }
}
