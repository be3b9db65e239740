//! A transformer layer as one unit: self-attention, perhaps cross-attention, and a feed-forward network.

use std::sync::Arc;

use candle_core::{Result, Tensor};
use candle_zero::{Block, Needs, Param};

use super::attended::Attended;
use super::attention::{CrossAttention, CrossAttentionSaved, KvCache, SelfAttention, SelfAttentionSaved, Span};
use super::feed_forward::{FeedForward, FeedForwardSaved};
use super::projection::Projection;
use super::tokens::Noise;

pub(super) struct Layer {
    pub attention: SelfAttention,
    pub cross_attention: Option<CrossAttention>,
    pub feed_forward: FeedForward,
}

impl Layer {
    /// Whether it or one of its adapters has dropout.
    pub fn drops(&self) -> bool {
        let Self { attention: SelfAttention { qkv, out, heads, .. }, cross_attention, feed_forward } = self;
        let FeedForward { up, down, inner_dropout, output_dropout, .. } = feed_forward;
        let crossing = cross_attention.iter().flat_map(|cross| [&cross.q, &cross.kv, &cross.out]);
        heads.dropout + heads.output_dropout + inner_dropout + output_dropout > 0.0
            || [qkv, out, up, down].into_iter().chain(crossing).any(Projection::drops)
    }
}

/// A layer's caches for self-attention and cross-attention.
pub(super) type LayerCache = [KvCache; 2];

/// What all layers of a stack share in one pass.
pub(super) struct Pass<'a> {
    pub span: Span,
    pub cross_span: Option<Span>,
    /// One for each layer while generating, else empty.
    pub caches: &'a [LayerCache],
    /// Empty, the position bias, or that and the encoder's output. They are inputs of every layer's node, so that each
    /// gets its gradient from all of them.
    pub side_inputs: &'a [&'a Tensor],
}

pub(super) fn run_stack(layers: &[Arc<Layer>], mut x: Tensor, pass: &Pass) -> Result<Tensor> {
    for (index, layer) in layers.iter().enumerate() {
        let cached = |span: &Span, kind: usize| Span {
            cache: pass.caches.get(index).map(|of| of[kind].clone()),
            ..span.clone()
        };
        let call = LayerCall {
            layer: layer.clone(),
            span: cached(&pass.span, 0),
            cross_span: pass.cross_span.as_ref().map(|span| cached(span, 1)),
            noise: pass.span.queries.noise.of_layer(index),
        };
        x = super::run(call, &[&[&x], pass.side_inputs].concat())?;
    }
    Ok(x)
}

struct LayerCall {
    layer: Arc<Layer>,
    span: Span,
    cross_span: Option<Span>,
    noise: Noise,
}

impl Block for LayerCall {
    type Saved = (SelfAttentionSaved, Option<CrossAttentionSaved>, FeedForwardSaved);

    fn params(&self) -> Vec<&Param> {
        let Layer { attention, cross_attention, feed_forward } = &*self.layer;
        attention
            .params()
            .chain(cross_attention.iter().flat_map(CrossAttention::params))
            .chain(feed_forward.params())
            .collect()
    }

    fn forward(&self, inputs: &[Tensor], needs: &Needs) -> Result<(Vec<Tensor>, Self::Saved)> {
        let Layer { attention, cross_attention, feed_forward } = &*self.layer;
        let kept = &mut needs.kept.iter();
        let (x, mut attended) = attention.forward(&inputs[0], inputs.get(1), &self.span, &self.noise, kept)?;
        let (x, mut crossed) = match (cross_attention, inputs.get(2), &self.cross_span) {
            (Some(cross), Some(memory), Some(span)) => {
                cross.forward(&x, memory, span, &self.noise, kept).map(|(x, s)| (x, Some(s)))?
            }
            _ => (x, None),
        };
        // After a second run the backward follows at once.
        if needs.outputs {
            attended.attended.forget_output();
            crossed.iter_mut().for_each(|crossed| crossed.attended.forget_output());
        }
        let (y, fed) = feed_forward.forward(&x, self.span.queries.tile, &self.noise, needs.outputs)?;
        Ok((y.into_iter().collect(), (attended, crossed, fed)))
    }

    fn attention_of(&self, (attended, crossed, _): Self::Saved) -> Vec<Tensor> {
        let all = [attended.attended].into_iter().chain(crossed.map(|crossed| crossed.attended));
        all.flat_map(Attended::into_kept).collect()
    }

    fn backward(
        &self,
        (attended, crossed, fed): Self::Saved,
        output_grads: Vec<Option<Tensor>>,
    ) -> Result<Vec<Option<Tensor>>> {
        let Layer { attention, cross_attention, feed_forward } = &*self.layer;
        let dx = feed_forward.backward(fed, &super::only(output_grads)?, &self.noise)?;
        let (dx, d_memory) = match (cross_attention, crossed, &self.cross_span) {
            (Some(cross), Some(saved), Some(span)) => {
                cross.backward(saved, &dx, span, &self.noise).map(|(dx, d_memory)| (dx, Some(d_memory)))?
            }
            _ => (dx, None),
        };
        let (dx, d_bias) = attention.backward(attended, &dx, &self.span, &self.noise)?;
        Ok(vec![Some(dx), d_bias, d_memory])
    }
}
