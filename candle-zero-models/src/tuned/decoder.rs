//! The LLaMA family.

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
use super::tokens::{Cuts, Tokens};
use crate::network::{Architecture, Decoder, Network};
use crate::{Activations, Batch, Load};

struct Llama {
    config: DecoderConfig,
    embedding: Param,
    layers: Vec<Arc<Layer>>,
    norm: Norm,
    head: Head,
    cuts: Cuts,
}

impl Architecture for DecoderConfig {
    fn activations(&self, load: &Load) -> Option<Activations> {
        Some(super::activations::of_decoder(self, load))
    }

    fn build(&self, vb: VarBuilder<'static>) -> Result<Box<dyn Network>> {
        let table = |name| load_table(&vb.pp(name), (self.vocab_size, self.width), self.init_std, self.tied);
        // Of two tied names, a safetensors file keeps either one.
        let only_head =
            self.tied && !vb.contains_tensor("model.embed_tokens.weight") && vb.contains_tensor("lm_head.weight");
        let embedding = table(if only_head { "lm_head" } else { "model.embed_tokens" })?;
        let layer = |(index, &window)| self.layer(&vb.pp("model.layers").pp(index), window).map(Arc::new);
        let layers = self.windows.iter().enumerate().map(layer).collect::<Result<_>>()?;
        let norm = Norm::load(&vb.pp("model.norm"), self.width, self.eps)?;
        let head = Head { weight: if self.tied { embedding.clone() } else { table("lm_head")? }, logit_scale: 1.0 };
        Ok(Box::new(Llama { config: self.clone(), embedding, layers, norm, head, cuts: Cuts::honoured()? }))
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
                dropout: 0.0,
            },
        })
    }
}

impl Llama {
    /// The normed last hidden states of `tokens`, whose `rows` each follow `past` cached tokens.
    fn hidden(&self, rows: &[&[u32]], tokens: &Tokens, past: usize, caches: &[LayerCache]) -> Result<Tensor> {
        let positions = tokens.share.select(rows.iter().flat_map(|row| past as u32..(past + row.len()) as u32));
        let span = Span {
            queries: tokens.clone(),
            keys: tokens.with_past(past)?,
            rotation: Some(Rotation::new(&positions, &self.config.inverse_frequencies, self.cuts.device())?),
            cache: None,
        };
        let (ids, padding_id) = (tokens.ids.clone(), self.config.padding_id);
        let embed = Embed { table: self.embedding.clone(), ids, padding_id, dropout: None };
        let pass = Pass { span, cross_span: None, caches, side_inputs: &[] };
        let x = run_stack(&self.layers, super::run(embed, &[])?, &pass)?;
        super::run(FinalNorm { norm: self.norm.clone(), dropout: None }, &[&x])
    }
}

impl Network for Llama {
    fn loss_sum(&self, batch: &Batch) -> Result<Tensor> {
        let rows: Vec<&[u32]> = batch.samples.iter().map(|sample| &sample.input_ids[..]).collect();
        let tokens = Tokens::new(&rows, batch.dropout_keys.as_deref(), 0, &self.cuts)?;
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
    model: &'a Llama,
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
