//! Attention over the sequence itself.

use candle_core::{Result, Tensor};
use candle_zero::Param;
use candle_zero_kernels as kernels;

use super::attended::{Attended, Heads};
use crate::norm::NormSaved;
use crate::{Branch, Cost, Linear, Norm, Rope, Run, Size, empty_like};

/// Self-attention. Start from [`new`](Self::new), and set what differs.
pub struct Attention {
    /// Gives the queries, the keys and the values, in this order.
    pub qkv: Linear,
    /// Reads all heads' outputs.
    pub out: Linear,
    /// Their number and size.
    pub heads: Heads,
    /// Of the queries and of the keys. One that is as wide as a head is for each head in turn.
    pub norms: [Norm; 2],
    /// It follows the norms.
    pub rope: Option<Rope>,
    /// Whether a token sees no later one.
    pub is_causal: bool,
    /// A query sees only the keys that are fewer than so many positions from its own.
    pub window: Option<usize>,
}

impl Attention {
    /// Causal, over whole samples, with no norms and no rope.
    pub fn new(qkv: Linear, out: Linear, heads: Heads) -> Self {
        Self { qkv, out, heads, norms: Default::default(), rope: None, is_causal: true, window: None }
    }

    fn queries_and_keys(&self, qkv: &Tensor) -> Result<Tensor> {
        qkv.narrow(1, 0, self.heads.query_width() + self.heads.key_width())
    }

    /// Each norm that there is, with the first of its columns and their number.
    fn normed_columns(&self) -> impl Iterator<Item = (&Norm, (usize, usize))> {
        let columns = [(0, self.heads.query_width()), (self.heads.query_width(), self.heads.key_width())];
        self.norms.iter().zip(columns).filter(|(norm, _)| norm.width().is_some())
    }
}

/// Replaces columns of `qkv`, which `change` sees in rows of the norm's width.
fn change_columns<T>(
    qkv: &Tensor,
    (norm, (start, width)): (&Norm, (usize, usize)),
    change: impl FnOnce(&Tensor) -> Result<(Tensor, T)>,
) -> Result<T> {
    let rows = qkv.narrow(1, start, width)?.force_contiguous()?.reshape(((), norm.width().unwrap_or(width)))?;
    let (changed, rest) = change(&rows)?;
    qkv.slice_set(&changed.reshape(((), width))?, 1, start).map(|()| rest)
}

impl Branch for Attention {
    type Saved = (Vec<NormSaved>, Attended);

    fn params(&self) -> Vec<&Param> {
        self.qkv.params().chain(self.norms.iter().flat_map(Norm::params)).chain(self.out.params()).collect()
    }

    fn begin(&self, x: &Tensor, run: &mut Run) -> Result<Self::Saved> {
        let qkv = self.qkv.forward(x, &run.keys)?;
        let norms = self.normed_columns().map(|of| change_columns(&qkv, of, |rows| of.0.forward(rows)));
        let norms = norms.collect::<Result<_>>()?;
        if let Some(rope) = &self.rope {
            rope.forward(&self.queries_and_keys(&qkv)?, self.heads.dim, run.tokens)?;
        }
        let mut kv = qkv.clone();
        if let Some(mut cached) = run.state() {
            cached.push(qkv.narrow(1, self.heads.query_width(), 2 * self.heads.key_width())?.force_contiguous()?);
            kv = Tensor::cat(&cached, 0)?;
            run.leave_state(vec![kv.clone()]);
        }
        let (causal, window, bias) = (self.is_causal, self.window, run.side.bias.clone());
        let attention = kernels::Attention { causal, window, bias, ..self.heads.attend(run, run.tokens)? };
        let views = self.heads.views(&qkv, &kv)?;
        drop((qkv, kv));
        Ok((norms, Attended::new(attention, views, run.tokens, run)?))
    }

    fn finish(&self, (_, attended): &mut Self::Saved, residual: Option<&Tensor>, run: &Run) -> Result<Tensor> {
        attended.finish(&self.out, residual, run)
    }

    fn keep(&self, (_, attended): Self::Saved) -> Vec<Tensor> {
        attended.into_kept()
    }

    fn backward(&self, (norms, attended): Self::Saved, x: &Tensor, dy: &Tensor, run: &mut Run) -> Result<Tensor> {
        let d_qkv = empty_like(dy, dy.dim(0)?, self.qkv.outputs())?;
        run.side.bias = attended.backward(&self.out, dy, &self.heads.views(&d_qkv, &d_qkv)?, run)?;
        if let Some(rope) = &self.rope {
            rope.backward(&self.queries_and_keys(&d_qkv)?, self.heads.dim, run.tokens)?;
        }
        for (of, saved) in self.normed_columns().zip(norms) {
            change_columns(&d_qkv, of, |d_rows| Ok((of.0.backward(saved, d_rows, None)?, ())))?;
        }
        self.qkv.backward(x, &d_qkv, &run.keys)
    }

    fn cost(&self, size: &Size) -> Cost {
        let normed = size.tokens * self.normed_columns().map(|(_, (_, width))| width as u64).sum::<u64>();
        // A causal mask leaves half of the keys.
        let cost = self.heads.cost(size, size.tokens, size.row_tokens * (2 - u64::from(self.is_causal)) / 2);
        let operations = self.qkv.operations(size.tokens) + self.out.operations(size.tokens);
        Cost { saved: cost.saved + normed, operations, ..cost }
    }
}
