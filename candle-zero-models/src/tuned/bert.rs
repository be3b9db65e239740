//! BERT, with a head for masked words, one for a sample's class, or both.
//!
//! BERT norms after each sublayer. Here that norm starts the next sublayer, so that the layers are those of the other
//! families; a layer's last norm therefore lies in the unit of the layer after it.

use std::sync::Arc;

use candle_core::{Result, Tensor};
use candle_nn::VarBuilder;
use candle_zero::Param;

use super::attention::{SelfAttention, Span};
use super::bert_config::BertConfig;
use super::bert_heads::{BothLosses, Picked, Predictor};
use super::ends::{Embed, FinalNorm, load_table};
use super::feed_forward::FeedForward;
use super::layer::{Layer, Pass, run_stack};
use super::norm::Norm;
use super::projection::{Part, Projection};
use super::tokens::{Cuts, Place, Tokens};
use crate::network::{Architecture, Network};
use crate::{Activations, Batch, Load, Sample, Task};

struct Bert {
    config: BertConfig,
    words: Param,
    token_types: Param,
    positions: Param,
    embedding_norm: Norm,
    layers: Vec<Arc<Layer>>,
    last_norm: Norm,
    word_predictor: Option<Predictor>,
    class_predictor: Option<Predictor>,
    cuts: Cuts,
}

impl Architecture for BertConfig {
    fn activations(&self, load: &Load) -> Option<Activations> {
        Some(super::activations::of_bert(self, load))
    }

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
            load_table(&body.pp("embeddings").pp(name), (rows, self.width), self.init_std, is_shared)
        };
        let words = table("word_embeddings", self.vocab_size, predicts_words)?;
        let token_types = table("token_type_embeddings", self.token_types, true)?;
        let positions = table("position_embeddings", self.positions, true)?;
        let embedding_norm = self.norm(&body.pp("embeddings"))?;
        let (mut layers, mut last_norm) = (Vec::new(), Norm::default());
        for vb in (0..self.layers).map(|index| body.pp("encoder.layer").pp(index)) {
            last_norm.params().for_each(|param| drop(param.clone().in_unit(&vb.prefix())));
            layers.push(Arc::new(self.layer(&vb, last_norm)?));
            last_norm = self.norm(&vb.pp("output"))?;
        }
        last_norm.params().for_each(|param| drop(param.clone().in_root()));
        let classifier = if predicts_words { "cls.seq_relationship" } else { "classifier" };
        let class_predictor = |classes| Predictor::of_classes(self, &body, &vb.pp(classifier), classes);
        Ok(Box::new(Bert {
            config: self.clone(),
            word_predictor: predicts_words.then(|| Predictor::of_words(self, &vb, &words)).transpose()?,
            class_predictor: self.task.classes().map(class_predictor).transpose()?,
            words,
            token_types,
            positions,
            embedding_norm,
            layers,
            last_norm,
            cuts: Cuts::honoured()?,
        }))
    }
}

impl BertConfig {
    pub(super) fn norm(&self, vb: &VarBuilder) -> Result<Norm> {
        Norm::load_centred(&vb.pp("LayerNorm"), self.width, self.eps)
    }

    pub(super) fn dense(&self, vb: &VarBuilder, inputs: usize, outputs: usize) -> Result<Projection> {
        Projection::load(vb, inputs, &[Part { name: "dense", outputs, std: self.init_std }], true)
    }

    fn layer(&self, vb: &VarBuilder, first_norm: Norm) -> Result<Layer> {
        let Self { width, mlp_width, heads, .. } = *self;
        let qkv = ["query", "key", "value"].map(|name| Part { name, outputs: width, std: self.init_std });
        Ok(Layer {
            attention: SelfAttention {
                norm: first_norm.feeding_residual(),
                qkv: Projection::load(&vb.pp("attention.self"), width, &qkv, true)?,
                head_norms: Vec::new(),
                out: self.dense(&vb.pp("attention.output"), width, width)?,
                heads,
                causal: false,
                window: None,
            },
            cross_attention: None,
            feed_forward: FeedForward {
                norm: self.norm(&vb.pp("attention.output"))?.feeding_residual(),
                up: self.dense(&vb.pp("intermediate"), width, mlp_width)?,
                down: self.dense(&vb.pp("output"), mlp_width, width)?,
                activation: self.activation,
                gated: false,
                inner_dropout: 0.0,
                output_dropout: heads.output_dropout,
            },
        })
    }
}

impl Bert {
    fn embedded(&self, samples: &[Sample], tokens: &Tokens) -> Result<Tensor> {
        let positions = |sample: &Sample| 0..sample.input_ids.len() as u32;
        let types = samples.iter().flat_map(|sample| {
            positions(sample).map(|position| sample.token_types.get(position as usize).copied().unwrap_or(0))
        });
        let (ids, padding_id) = (tokens.ids.clone(), self.config.padding_id);
        let mut x = super::run(Embed { table: self.words.clone(), ids, padding_id, dropout: None }, &[])?;
        let others = [
            (&self.token_types, tokens.lookup(types)?),
            (&self.positions, tokens.lookup(samples.iter().flat_map(positions))?),
        ];
        for (table, ids) in others {
            x = super::run(Embed { table: table.clone(), ids, padding_id: None, dropout: None }, &[&x])?;
        }
        let dropout = tokens.noise.at(Place::Embedding, self.config.heads.output_dropout);
        super::run(FinalNorm { norm: self.embedding_norm.clone(), dropout }, &[&x])
    }

    /// The loss, and if `counts_correct` how many of this rank's samples have their own class as the likeliest.
    fn run(&self, batch: &Batch, counts_correct: bool) -> Result<(Tensor, usize)> {
        let rows: Vec<&[u32]> = batch.samples.iter().map(|sample| &sample.input_ids[..]).collect();
        let tokens = Tokens::new(&rows, batch.dropout_keys.as_deref(), 0, &self.cuts)?;
        let span = Span { queries: tokens.clone(), keys: tokens.clone(), rotation: None, cache: None };
        let pass = Pass { span, cross_span: None, caches: &[], side_inputs: &[] };
        let x = run_stack(&self.layers, self.embedded(&batch.samples, &tokens)?, &pass)?;
        let hidden = super::run(FinalNorm { norm: self.last_norm.clone(), dropout: None }, &[&x])?;

        let (mut losses, mut correct) = (Vec::new(), 0);
        if let Some(predictor) = &self.word_predictor {
            let picked = Picked::new(batch, &tokens, |sample, position| sample.labels[position])?;
            losses.push(predictor.loss_sum(&predictor.features(&hidden, &picked)?, &picked)?);
        }
        if let Some(predictor) = &self.class_predictor {
            let picked = Picked::new(batch, &tokens, |sample, position| sample.class.filter(|_| position == 0))?;
            let features = predictor.features(&hidden, &picked)?;
            losses.push(predictor.loss_sum(&features, &picked)?);
            correct = if counts_correct { predictor.count_correct(&features, &picked)? } else { 0 };
        }
        if let [of_words, of_classes] = &losses[..] {
            let weight = batch.word_weight.unwrap_or_else(|| self.config.task.word_weight(&batch.samples));
            let both =
                BothLosses { words: self.words.clone(), word_weight: Tensor::new(weight as f32, hidden.device())? };
            return Ok((super::run(both, &[of_words, of_classes])?, correct));
        }
        Ok((super::only(vec![losses.pop()])?, correct))
    }
}

impl Network for Bert {
    fn loss_sum(&self, batch: &Batch) -> Result<Tensor> {
        Ok(self.run(batch, false)?.0)
    }

    fn loss_and_correct(&self, batch: &Batch) -> Result<(Tensor, usize)> {
        self.run(batch, true)
    }
}
