//! A decoder-only transformer, and the LLaMA family's tensors as one.

use std::sync::Arc;

use candle_core::{Result, Tensor};
use candle_nn::VarBuilder;
use candle_zero::Param;
use candle_zero_kernels::Rotation;

use super::attention::{SelfAttention, Span};
use super::decoder_config::DecoderConfig;
use super::ends::{Embed, FinalNorm, Head, load_table};
use super::feed_forward::FeedForward;
use super::layer::{Layer, LayerCache, Pass, run_stack};
use super::norm::Norm;
use super::projection::{Part, Projection};
use super::tokens::{Cuts, Place, Tokens};
use crate::network::{Architecture, Decoder, Network};
use crate::{Activations, Batch, Load};

pub(super) struct DecoderOnly {
    pub embedding: Param,
    pub padding_id: Option<u32>,
    pub positions: Positions,
    pub layers: Vec<Arc<Layer>>,
    pub norm: Norm,
    pub head: Head,
    pub cuts: Cuts,
}

pub(super) enum Positions {
    /// With rope's inverse frequencies.
    Rotary(Vec<f32>),
    /// A row for each position, which is added to the embedding before that is dropped.
    Learned { table: Param, dropout: f32 },
}

impl Architecture for DecoderConfig {
    fn activations(&self, load: &Load) -> Option<Activations> {
        Some(super::activations::of_decoder(self, load))
    }

    fn build(&self, vb: VarBuilder<'static>) -> Result<Box<dyn Network>> {
        let table = |name| {
            load_table(&vb.pp(name), (self.vocab_size, self.width), self.init_std, self.tied).map(Param::in_tiles)
        };
        // Of two tied names, a safetensors file keeps either one.
        let only_head =
            self.tied && !vb.contains_tensor("model.embed_tokens.weight") && vb.contains_tensor("lm_head.weight");
        let embedding = table(if only_head { "lm_head" } else { "model.embed_tokens" })?;
        let layer = |(index, &window)| self.layer(&vb.pp("model.layers").pp(index), window).map(Arc::new);
        let layers = self.windows.iter().enumerate().map(layer).collect::<Result<_>>()?;
        let norm = Norm::load(&vb.pp("model.norm"), self.width, self.eps)?;
        let head = Head::new(if self.tied { embedding.clone() } else { table("lm_head")? });
        let (padding_id, positions) = (self.padding_id, Positions::Rotary(self.inverse_frequencies.clone()));
        Ok(Box::new(DecoderOnly { embedding, padding_id, positions, layers, norm, head, cuts: Cuts::honoured()? }))
    }
}

impl DecoderConfig {
    fn layer(&self, vb: &VarBuilder, window: Option<usize>) -> Result<Layer> {
        let Self { width, mlp_width, heads, eps, .. } = *self;
        let part = |name, outputs| Part { name, outputs, std: self.init_std };
        let (attention, mlp) = (vb.pp("self_attn"), vb.pp("mlp"));
        let qkv =
            [part("q_proj", heads.query_width()), part("k_proj", heads.key_width()), part("v_proj", heads.key_width())];
        let head_norms = ["q_norm", "k_norm"].into_iter().filter(|_| self.head_norms);
        Ok(Layer {
            attention: SelfAttention {
                norm: Norm::load(&vb.pp("input_layernorm"), width, eps)?,
                head_norms: head_norms
                    .map(|name| Norm::load(&attention.pp(name), heads.dim, eps))
                    .collect::<Result<_>>()?,
                qkv: Projection::load(&attention, width, &qkv, self.qkv_bias)?,
                out: Projection::load(&attention, heads.query_width(), &[part("o_proj", width)], self.out_bias)?,
                heads,
                causal: true,
                window,
            },
            cross_attention: None,
            feed_forward: FeedForward {
                norm: Norm::load(&vb.pp("post_attention_layernorm"), width, eps)?,
                up: Projection::load(
                    &mlp,
                    width,
                    &[part("gate_proj", mlp_width), part("up_proj", mlp_width)],
                    self.mlp_bias,
                )?,
                down: Projection::load(&mlp, mlp_width, &[part("down_proj", width)], self.mlp_bias)?,
                activation: self.activation,
                gated: true,
                inner_dropout: 0.0,
                output_dropout: 0.0,
            },
        })
    }
}

impl DecoderOnly {
    /// The normed last hidden states of `tokens`, whose `rows` each follow `past` cached tokens.
    fn hidden(&self, rows: &[&[u32]], tokens: &Tokens, past: usize, caches: &[LayerCache]) -> Result<Tensor> {
        let positions = rows.iter().flat_map(|row| past as u32..(past + row.len()) as u32);
        let (ids, padding_id) = (tokens.ids.clone(), self.padding_id);
        let mut x = super::run(Embed { table: self.embedding.clone(), ids, padding_id, dropout: None }, &[])?;
        let mut span = Span { queries: tokens.clone(), keys: tokens.with_past(past)?, rotation: None, cache: None };
        match &self.positions {
            Positions::Rotary(frequencies) => {
                span.rotation = Some(Rotation::new(&tokens.share.select(positions), frequencies, self.cuts.device())?);
            }
            Positions::Learned { table, dropout } => {
                // Only a rank whose answer is complete goes past the table, while it runs on for the others.
                let ids = tokens.lookup(positions.map(|position| position.min(table.dims()[0] as u32 - 1)))?;
                let dropout = tokens.noise.at(Place::Embedding, *dropout);
                x = super::run(Embed { table: table.clone(), ids, padding_id: None, dropout }, &[&x])?;
            }
        }
        let x = run_stack(&self.layers, x, &Pass { span, cross_span: None, caches, side_inputs: &[] })?;
        super::run(FinalNorm { norm: self.norm.clone(), dropout: None }, &[&x])
    }
}

impl Network for DecoderOnly {
    fn loss_sum(&self, batch: &Batch) -> Result<Tensor> {
        let rows: Vec<&[u32]> = batch.samples.iter().map(|sample| &sample.input_ids[..]).collect();
        let drops = matches!(self.positions, Positions::Learned { dropout, .. } if dropout > 0.0)
            || self.layers.iter().any(|layer| layer.drops());
        let tokens = Tokens::new(&rows, batch.dropout_keys.as_deref().filter(|_| drops), 0, &self.cuts)?;
        let next_tokens = batch.samples.iter().flat_map(|sample| sample.labels[1..].iter().copied().chain([None]));
        self.head.loss_sum(&self.hidden(&rows, &tokens, 0, &[])?, &tokens, next_tokens)
    }

    fn decoder(&self) -> Result<Box<dyn Decoder + '_>> {
        Ok(Box::new(Continuation {
            model: self,
            past: 0,
            caches: self.layers.iter().map(|_| LayerCache::default()).collect(),
        }))
    }
}

struct Continuation<'a> {
    model: &'a DecoderOnly,
    past: usize,
    caches: Vec<LayerCache>,
}

impl Decoder for Continuation<'_> {
    fn next_logits(&mut self, tokens: &[u32]) -> Result<Tensor> {
        let new = Tokens::new(&[tokens], None, 0, &self.model.cuts.unshared())?;
        let hidden = self.model.hidden(&[tokens], &new, self.past, &self.caches)?;
        self.past += tokens.len();
        self.model.head.last_logits(&hidden)
    }
}
