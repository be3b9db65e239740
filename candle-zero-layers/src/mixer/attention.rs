//! Attention over the sequence itself.

use candle_core::{Result, Tensor};
use candle_zero::Param;
use candle_zero_kernels::{self as kernels, Qkv};

use super::attended::{Attended, Heads, after_cached};
use crate::{Branch, Cost, Form, Linear, Norm, Rope, Run, Size, empty_like, in_f32};

/// Self-attention. Start from [`new`](Self::new), and set what differs.
pub struct Attention {
    /// Gives the queries, the keys and the values, in this order.
    pub qkv: Linear,
    /// Reads all heads' outputs.
    pub out: Linear,
    /// Their number and size.
    pub heads: Heads,
    /// RMS norms of the queries and of the keys, or neither. One that is as wide as a head is for each head in turn.
    pub norms: [Norm; 2],
    /// It follows the norms.
    pub rope: Option<Rope>,
    /// Whether a token sees no later one.
    pub is_causal: bool,
    /// A query sees only the keys that are fewer than so many positions from its own.
    pub window: Option<usize>,
    /// For each head, one more score in its softmax, which has no value.
    pub sinks: Option<Param>,
}

impl Attention {
    /// Causal, over whole samples, with no norms, rope or sinks.
    pub fn new(qkv: Linear, out: Linear, heads: Heads) -> Self {
        Self { qkv, out, heads, norms: Default::default(), rope: None, is_causal: true, window: None, sinks: None }
    }

    fn has_norms(&self) -> bool {
        self.norms.iter().any(|norm| norm.width().is_some())
    }

    fn queries_and_keys(&self, qkv: &Tensor) -> Result<Tensor> {
        qkv.narrow(1, 0, self.heads.query_width() + self.heads.key_width())
    }

    fn apart(&self, both: &Tensor) -> Result<[Tensor; 2]> {
        let queries = self.heads.query_width();
        Ok([both.narrow(1, 0, queries)?, both.narrow(1, queries, self.heads.key_width())?])
    }

    /// The queries and keys as attention reads them, which are those of `qkv` itself unless there are norms.
    fn normed(&self, qkv: &Tensor) -> Result<Tensor> {
        let raw = self.queries_and_keys(qkv)?;
        if !self.has_norms() {
            return Ok(raw);
        }
        let normed = empty_like(qkv, raw.dim(0)?, raw.dim(1)?)?;
        let mut parts = self.norms.iter().zip(self.apart(&raw)?).zip(self.apart(&normed)?);
        parts.try_for_each(|((norm, x), y)| norm.forward_heads(&x, &y)).map(|()| normed)
    }
}

impl Branch for Attention {
    /// With the projection's result, if norms have read it.
    type Saved = (Option<Tensor>, Attended);

    fn input_form(&self) -> Form {
        self.qkv.input_form()
    }

    fn params(&self) -> Vec<&Param> {
        let norms = self.norms.iter().flat_map(Norm::params);
        self.qkv.params().chain(norms).chain(&self.sinks).chain(self.out.params()).collect()
    }

    fn begin(&self, x: &Tensor, run: &mut Run) -> Result<Self::Saved> {
        let qkv = self.qkv.forward(x, &run.keys)?;
        let both = self.normed(&qkv)?;
        if let Some(rope) = &self.rope {
            rope.turn_both(&both, &self.heads, run.tokens, kernels::rope)?;
        }
        let [q, k] = self.apart(&both)?;
        let [k, v] = after_cached([k, self.heads.views(&qkv, &qkv)?.v], run)?;
        let (causal, window, bias) = (self.is_causal, self.window, run.side.bias.clone());
        let sinks = self.sinks.as_ref().map(|sinks| in_f32(sinks)?.unsqueeze(1)).transpose()?;
        let attention = kernels::Attention { causal, window, bias, sinks, ..self.heads.attend(run, run.tokens)? };
        drop(both);
        Ok((Some(qkv).filter(|_| self.has_norms()), Attended::new(attention, Qkv { q, k, v }, run.tokens, run)?))
    }

    fn finish(&self, (_, attended): &mut Self::Saved, residual: Option<&Tensor>, run: &Run) -> Result<Tensor> {
        attended.finish(&self.out, residual, run)
    }

    fn keep(&self, (_, attended): Self::Saved) -> Vec<Tensor> {
        attended.into_kept()
    }

    fn backward(&self, (raw, attended): Self::Saved, x: &Tensor, dy: &Tensor, run: &mut Run) -> Result<Tensor> {
        let d_qkv = empty_like(dy, dy.dim(0)?, self.qkv.outputs())?;
        match (&self.sinks, attended.backward(&self.out, dy, &self.heads.views(&d_qkv, &d_qkv)?, run)?) {
            (Some(sinks), Some(grad)) => sinks.gradient()?.map_or(Ok(()), |target| target.store(&grad))?,
            (_, d_bias) => run.side.bias = d_bias,
        }
        if let Some(rope) = &self.rope {
            rope.turn_both(&self.queries_and_keys(&d_qkv)?, &self.heads, run.tokens, kernels::rope_backward)?;
        }
        if let Some(raw) = raw {
            let mut parts = self.norms.iter().zip(self.apart(&raw)?).zip(self.apart(&d_qkv)?);
            parts.try_for_each(|((norm, x), grad)| norm.backward_heads(&x, &grad))?;
        }
        self.qkv.backward(x, &d_qkv, &run.keys)
    }

    fn cost(&self, size: &Size) -> Cost {
        let normed =
            u64::from(self.has_norms()) * size.tokens * (self.heads.query_width() + self.heads.key_width()) as u64;
        // A causal mask leaves half of the keys.
        let cost = self.heads.cost(size, size.tokens, size.row_tokens * (2 - u64::from(self.is_causal)) / 2);
        let operations = self.qkv.operations(size.tokens) + self.out.operations(size.tokens);
        Cost { saved: cost.saved + normed, operations, ..cost }
    }
}
