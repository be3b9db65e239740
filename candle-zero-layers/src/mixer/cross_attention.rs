//! Attention over an encoder's output.

use candle_core::{Result, Tensor};
use candle_zero::Param;

use super::attended::{Attended, Heads};
use crate::{Branch, Cost, Linear, Run, Size, Tokens, empty_like, required};

/// Attention to a pass's [`source`](crate::Pass::source).
pub struct CrossAttention {
    /// Gives the queries.
    pub q: Linear,
    /// Gives the keys and the values, from the source.
    pub kv: Linear,
    /// Reads all heads' outputs.
    pub out: Linear,
    /// Their number and size.
    pub heads: Heads,
}

impl Branch for CrossAttention {
    /// With the source.
    type Saved = (Tensor, Attended);

    fn params(&self) -> Vec<&Param> {
        self.q.params().chain(self.kv.params()).chain(self.out.params()).collect()
    }

    fn begin(&self, x: &Tensor, run: &mut Run) -> Result<Self::Saved> {
        let (source, tokens): (Tensor, &Tokens) = required(run.side.source.clone().zip(run.source_tokens), "a source")?;
        let cached = run.state().and_then(|mut cached| cached.pop());
        let kv = cached.map_or_else(|| self.kv.forward(&source, tokens.dropout_keys()), Ok)?;
        run.leave_state(vec![kv.clone()]);
        let views = self.heads.views(&self.q.forward(x, &run.keys)?, &kv)?;
        drop(kv);
        Ok((source, Attended::new(self.heads.attend(run, tokens)?, views, tokens, run)?))
    }

    fn finish(&self, (_, attended): &mut Self::Saved, residual: Option<&Tensor>, run: &Run) -> Result<Tensor> {
        attended.finish(&self.out, residual, run)
    }

    fn keep(&self, (_, attended): Self::Saved) -> Vec<Tensor> {
        attended.into_kept()
    }

    fn backward(&self, (source, attended): Self::Saved, x: &Tensor, dy: &Tensor, run: &mut Run) -> Result<Tensor> {
        let d_q = empty_like(dy, dy.dim(0)?, self.q.outputs())?;
        let d_kv = empty_like(dy, source.dim(0)?, self.kv.outputs())?;
        attended.backward(&self.out, dy, &self.heads.views(&d_q, &d_kv)?, run)?;
        run.side.source =
            Some(self.kv.backward(&source, &d_kv, required(run.source_tokens, "a source")?.dropout_keys())?);
        self.q.backward(x, &d_q, &run.keys)
    }

    fn cost(&self, size: &Size) -> Cost {
        let row_keys = size.workload.input_tokens / size.workload.rows.max(1);
        let cost = self.heads.cost(size, size.source_tokens, row_keys);
        let of_queries = self.q.operations(size.tokens) + self.out.operations(size.tokens);
        // The source's gradient so far, and a layer's addition to it.
        let waiting = cost.waiting + 2 * size.source_tokens * size.width;
        Cost { waiting, operations: of_queries + self.kv.operations(size.source_tokens), ..cost }
    }
}
