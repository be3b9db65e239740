//! T5.

use std::sync::Arc;

use candle_core::{Result, Tensor};
use candle_nn::{Init, VarBuilder};
use candle_zero::Param;

use super::attention::{CrossAttention, SelfAttention, Span};
use super::ends::{Embed, FinalNorm, Head, load_table};
use super::feed_forward::FeedForward;
use super::layer::{Layer, LayerCache, Pass, run_stack};
use super::norm::Norm;
use super::projection::{Part, Projection};
use super::relative_bias::RelativeBias;
use super::t5_config::T5Config;
use super::tokens::{Cuts, Place, Tokens};
use crate::network::{Architecture, Decoder, Network};
use crate::{Activations, Batch, Load};

struct Stack {
    bias: RelativeBias,
    layers: Vec<Arc<Layer>>,
    norm: Norm,
}

struct T5 {
    config: T5Config,
    embedding: Param,
    encoder: Stack,
    decoder: Stack,
    head: Head,
    cuts: Cuts,
}

/// The encoder's output, with what it was made from.
struct Memory {
    hidden: Tensor,
    tokens: Tokens,
}

impl Architecture for T5Config {
    fn activations(&self, load: &Load) -> Option<Activations> {
        Some(super::activations::of_t5(self, load))
    }

    fn build(&self, vb: VarBuilder<'static>) -> Result<Box<dyn Network>> {
        let table = |name, is_shared| {
            load_table(&vb.pp(name), (self.vocab_size, self.width), self.init_factor, is_shared).map(Param::in_tiles)
        };
        // Of several tied names, a safetensors file keeps any one.
        let names = ["shared", "encoder.embed_tokens", "decoder.embed_tokens"];
        let embedding =
            table(names.into_iter().find(|name| vb.pp(name).contains_tensor("weight")).unwrap_or(names[0]), true)?;
        let (encoder, decoder) = (self.stack(&vb.pp("encoder"), false)?, self.stack(&vb.pp("decoder"), true)?);
        // transformers 5 calls every T5 tied, and marks one that has a head of its own by not scaling its output.
        let has_own_head = !self.tied || (!self.scales_output && vb.contains_tensor("lm_head.weight"));
        let head = Head {
            logit_scale: if self.scales_output { (self.width as f32).sqrt().recip() } else { 1.0 },
            ..Head::new(if has_own_head { table("lm_head", false)? } else { embedding.clone() })
        };
        Ok(Box::new(T5 { config: self.clone(), embedding, encoder, decoder, head, cuts: Cuts::honoured()? }))
    }
}

impl T5Config {
    /// The spread that keeps a sum of `terms` products near 1.
    fn std(&self, terms: usize) -> f64 {
        self.init_factor / (terms as f64).sqrt()
    }

    fn stack(&self, vb: &VarBuilder, is_decoder: bool) -> Result<Stack> {
        let table = Param::load(
            &vb.pp("block.0.layer.0.SelfAttention.relative_attention_bias"),
            (self.buckets, self.heads.query),
            "weight",
            Init::Randn { mean: 0.0, stdev: self.std(self.width) },
        )?;
        let count = if is_decoder { self.decoder_layers } else { self.encoder_layers };
        let layer = |index| self.layer(&vb.pp("block").pp(index).pp("layer"), is_decoder).map(Arc::new);
        Ok(Stack {
            // Stored with the first layer, but used by all.
            bias: RelativeBias::new(table.in_root(), self.max_distance, !is_decoder, vb.device())?,
            layers: (0..count).map(layer).collect::<Result<_>>()?,
            norm: Norm::load(&vb.pp("final_layer_norm"), self.width, self.eps)?,
        })
    }

    fn layer(&self, vb: &VarBuilder, is_decoder: bool) -> Result<Layer> {
        let Self { width, mlp_width, heads, .. } = *self;
        let norm = |index: usize| Norm::load(&vb.pp(index).pp("layer_norm"), width, self.eps);
        let inner = heads.query_width();
        // T5 does not scale its scores; its queries start small instead.
        let part =
            |name| Part { name, outputs: inner, std: self.std(if name == "q" { width * heads.dim } else { width }) };
        let out = |vb: &VarBuilder| {
            Projection::load(vb, inner, &[Part { name: "o", outputs: width, std: self.std(inner) }], false)
        };

        let own = vb.pp("0.SelfAttention");
        let attention = SelfAttention {
            norm: norm(0)?,
            qkv: Projection::load(&own, width, &["q", "k", "v"].map(part), false)?,
            head_norms: Vec::new(),
            out: out(&own)?,
            heads,
            causal: is_decoder,
            window: None,
        };
        let cross_attention = is_decoder.then(|| {
            let cross = vb.pp("1.EncDecAttention");
            let q = Projection::load(&cross, width, &[part("q")], false)?;
            let kv = Projection::load(&cross, width, &["k", "v"].map(part), false)?;
            Result::Ok(CrossAttention { norm: norm(1)?, q, kv, out: out(&cross)?, heads })
        });
        let cross_attention = cross_attention.transpose()?;

        let last = 1 + usize::from(is_decoder);
        let dense = vb.pp(last).pp("DenseReluDense");
        let up_names: &[&str] = if self.gated { &["wi_0", "wi_1"] } else { &["wi"] };
        let up: Vec<Part> =
            up_names.iter().map(|name| Part { name, outputs: mlp_width, std: self.std(width) }).collect();
        let feed_forward = FeedForward {
            norm: norm(last)?,
            up: Projection::load(&dense, width, &up, false)?,
            down: Projection::load(
                &dense,
                mlp_width,
                &[Part { name: "wo", outputs: width, std: self.std(mlp_width) }],
                false,
            )?,
            activation: self.activation,
            gated: self.gated,
            inner_dropout: self.dropout,
            output_dropout: self.dropout,
        };
        Ok(Layer { attention, cross_attention, feed_forward })
    }
}

impl T5 {
    /// `tokens` follow `past` cached ones.
    fn run(
        &self,
        stack: &Stack,
        tokens: &Tokens,
        past: usize,
        memory: Option<&Memory>,
        caches: &[LayerCache],
    ) -> Result<Tensor> {
        let dropout = |place| tokens.noise.at(place, self.config.dropout);
        let span = |keys| Span { queries: tokens.clone(), keys, rotation: None, cache: None };
        let (table, ids) = (self.embedding.clone(), tokens.ids.clone());
        let x = super::run(Embed { table, ids, padding_id: None, dropout: dropout(Place::Embedding) }, &[])?;
        let bias = super::run(stack.bias.clone(), &[])?;
        let side_inputs: Vec<&Tensor> = [&bias].into_iter().chain(memory.map(|memory| &memory.hidden)).collect();
        let cross_span = memory.map(|memory| span(memory.tokens.clone()));
        let pass = Pass { span: span(tokens.with_past(past)?), cross_span, caches, side_inputs: &side_inputs };
        let x = run_stack(&stack.layers, x, &pass)?;
        super::run(FinalNorm { norm: stack.norm.clone(), dropout: dropout(Place::FinalNorm) }, &[&x])
    }

    fn encode(&self, rows: &[&[u32]], dropout_keys: Option<&[u64]>, cuts: &Cuts) -> Result<Memory> {
        let tokens = Tokens::new(rows, dropout_keys, 0, cuts)?;
        Ok(Memory { hidden: self.run(&self.encoder, &tokens, 0, None, &[])?, tokens })
    }
}

impl Network for T5 {
    fn loss_sum(&self, batch: &Batch) -> Result<Tensor> {
        let T5Config { start_id, pad_id, dropout, .. } = &self.config;
        let drops = *dropout > 0.0 || self.encoder.layers.iter().chain(&self.decoder.layers).any(|layer| layer.drops());
        let dropout_keys = batch.dropout_keys.as_deref().filter(|_| drops);
        let sources: Vec<&[u32]> = batch.samples.iter().map(|sample| &sample.input_ids[..]).collect();
        let shifted_right = |labels: &[Option<u32>]| -> Vec<u32> {
            [*start_id]
                .into_iter()
                .chain(labels.iter().map(|label| label.unwrap_or(*pad_id)))
                .take(labels.len())
                .collect()
        };
        let targets: Vec<Vec<u32>> = batch.samples.iter().map(|sample| shifted_right(&sample.labels)).collect();
        let tokens = Tokens::new(&targets, dropout_keys, 1, &self.cuts)?;
        let memory = self.encode(&sources, dropout_keys, &self.cuts)?;
        let hidden = self.run(&self.decoder, &tokens, 0, Some(&memory), &[])?;
        self.head.loss_sum(&hidden, &tokens, batch.samples.iter().flat_map(|sample| sample.labels.iter().copied()))
    }

    fn decoder(&self) -> Result<Box<dyn Decoder + '_>> {
        let caches = self.decoder.layers.iter().map(|_| LayerCache::default()).collect();
        Ok(Box::new(Answer { model: self, memory: None, len: 0, caches }))
    }
}

struct Answer<'a> {
    model: &'a T5,
    memory: Option<Memory>,
    len: usize,
    caches: Vec<LayerCache>,
}

impl Decoder for Answer<'_> {
    fn next_logits(&mut self, tokens: &[u32]) -> Result<Tensor> {
        let (model, cuts) = (self.model, self.model.cuts.unshared());
        let (memory, input) = match &mut self.memory {
            Some(memory) => (&*memory, tokens),
            none => {
                (&*none.insert(model.encode(&[tokens], None, &cuts)?), std::slice::from_ref(&model.config.start_id))
            }
        };
        let tokens = Tokens::new(&[input], None, 1, &cuts)?;
        let hidden = model.run(&model.decoder, &tokens, self.len, Some(memory), &self.caches)?;
        self.len += input.len();
        model.head.last_logits(&hidden)
    }
}
