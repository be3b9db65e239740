//! Attention proper, between the projections, and what its backward needs.

use candle_core::{Result, Tensor};
use candle_zero_kernels::{Attention, Qkv};

use super::attention::Span;
use super::exchange::Exchange;

/// What [`Attended::into_kept`] gave in a layer's first run, for each of its attentions in turn; or nothing.
pub(super) type Kept<'a> = std::slice::Iter<'a, Tensor>;

pub(super) struct Attended {
    /// What the exchange has collected.
    output: Option<Tensor>,
    exchange: Option<Exchange>,
    // The rest is of all tokens and this rank's heads.
    attention: Attention,
    qkv: Qkv,
    mixed: Tensor,
    lse: Tensor,
}

impl Attended {
    pub fn new(attention: Attention, qkv: Qkv, span: &Span, kept: &mut Kept) -> Result<Self> {
        let exchange = Exchange::new(&attention, span);
        let (attention, qkv) = match &exchange {
            Some(exchange) => (exchange.narrow(attention)?, exchange.spread_inputs(qkv)?),
            None => (attention, qkv),
        };
        let (mixed, lse) = match kept.next().zip(kept.next()) {
            Some((mixed, lse)) => (mixed.clone(), lse.clone()),
            // With more ranks than heads, some have no columns.
            None if attention.heads == 0 => (qkv.q.clone(), qkv.q.clone()),
            None => attention.forward(&qkv)?,
        };
        Ok(Self { output: None, exchange, attention, qkv, mixed, lse })
    }

    /// Of this rank's tokens and all heads.
    pub fn output(&mut self) -> Result<Tensor> {
        let Some(exchange) = &self.exchange else { return Ok(self.mixed.clone()) };
        let output = self.output.take().map_or_else(|| exchange.collect_output(&self.mixed), Ok)?;
        Ok(self.output.insert(output).clone())
    }

    /// Spares ranks that share a second copy of the output, for one more all-to-all in the backward.
    pub fn forget_output(&mut self) {
        self.output = None;
    }

    /// All that a second run needs to skip the attention.
    pub fn into_kept(self) -> [Tensor; 2] {
        [self.mixed, self.lse]
    }

    /// Overwrites `grads`, and returns the bias's gradient.
    pub fn backward(self, d_output: Tensor, grads: &Qkv) -> Result<Option<Tensor>> {
        let Self { output, exchange, attention, qkv, mixed, lse } = self;
        drop(output);
        let Some(exchange) = exchange else { return attention.backward(&qkv, &mixed, &lse, &d_output, grads) };
        let d_mixed = exchange.spread_output(d_output)?;
        let like = |of: &Tensor| candle_zero_kernels::empty(of.shape(), of.dtype(), of.device());
        let own = Qkv { q: like(&qkv.q)?, k: like(&qkv.k)?, v: like(&qkv.v)? };
        let d_bias =
            if attention.heads == 0 { None } else { attention.backward(&qkv, &mixed, &lse, &d_mixed, &own)? };
        drop((qkv, mixed, d_mixed));
        exchange.collect_inputs(own, grads)?;
        d_bias.map(|own| exchange.among_all_heads(&own)).transpose()
    }
}
