//! Attention whose output goes through a sigmoid gate, as Qwen3.5's does.

use candle_core::{Result, Tensor};
use candle_zero::Param;
use candle_zero_kernels::{self as kernels, Activation, Qkv};

use super::attended::{Attended, Heads, after_cached};
use crate::{Branch, Cost, Linear, Norm, Rope, Run, Size, copy_of, empty_like, side_by_side, write_rows};

/// Causal self-attention.
pub struct GatedAttention {
    /// Gives each head's query and then its gate.
    pub q: Linear,
    /// Gives the keys and then the values.
    pub kv: Linear,
    /// Reads all heads' gated outputs.
    pub out: Linear,
    /// Their number and size.
    pub heads: Heads,
    /// Of each query and of each key.
    pub norms: [Norm; 2],
    /// It follows the norms.
    pub rope: Rope,
}

pub struct GatedSaved {
    /// The projections' results. The first has a row for each head of each token.
    q_and_gate: Tensor,
    kv: Tensor,
    attended: Attended,
}

impl GatedAttention {
    fn halves(&self, both: &Tensor) -> Result<[Tensor; 2]> {
        let width = both.dim(1)? / 2;
        Ok([both.narrow(1, 0, width)?, both.narrow(1, width, width)?])
    }

    /// A row for each head of each token, with the gate beside the output.
    fn gate_and_output(&self, saved: &mut GatedSaved, run: &Run) -> Result<Tensor> {
        let [_, gate] = self.halves(&saved.q_and_gate)?;
        let output = saved.attended.output(run)?.reshape(gate.shape())?;
        side_by_side(&[&gate, &output])
    }
}

impl Branch for GatedAttention {
    type Saved = GatedSaved;

    fn params(&self) -> Vec<&Param> {
        let linears = [&self.q, &self.kv, &self.out].into_iter().flat_map(Linear::params);
        linears.chain(self.norms.iter().flat_map(Norm::params)).collect()
    }

    fn begin(&self, x: &Tensor, run: &mut Run) -> Result<GatedSaved> {
        let (tokens, dim) = (x.dim(0)?, self.heads.dim);
        let (q_and_gate, kv) = (self.q.forward(x, &run.keys)?.reshape(((), 2 * dim))?, self.kv.forward(x, &run.keys)?);
        let ([raw_q, _], [raw_k, v]) = (self.halves(&q_and_gate)?, self.halves(&kv)?);
        let (q, k) = (empty_like(x, tokens, self.heads.query_width())?, empty_like(x, tokens, self.heads.key_width())?);
        self.norms[0].forward_heads(&raw_q, &q.reshape(raw_q.shape())?)?;
        self.norms[1].forward_heads(&raw_k, &k)?;
        [&q, &k].into_iter().try_for_each(|heads| self.rope.forward(heads, dim, run.tokens))?;
        let [k, v] = after_cached([k, v], run)?;
        let attention = kernels::Attention { causal: true, ..self.heads.attend(run, run.tokens)? };
        Ok(GatedSaved { q_and_gate, kv, attended: Attended::new(attention, Qkv { q, k, v }, run.tokens, run)? })
    }

    fn finish(&self, saved: &mut GatedSaved, residual: Option<&Tensor>, run: &Run) -> Result<Tensor> {
        let gated = kernels::activate(&self.gate_and_output(saved, run)?, Activation::Sigmoid, true)?;
        Ok(self.out.forward_onto(&gated.reshape(((), self.heads.query_width()))?, residual, &run.keys)?.0)
    }

    fn keep(&self, saved: GatedSaved) -> Vec<Tensor> {
        saved.attended.into_kept()
    }

    fn backward(&self, mut saved: GatedSaved, x: &Tensor, dy: &Tensor, run: &mut Run) -> Result<Tensor> {
        let (tokens, dim, both) = (x.dim(0)?, self.heads.dim, self.gate_and_output(&mut saved, run)?);
        let [d_gate, d_output] = self.out.backward_through_gate(&both, Activation::Sigmoid, dy, &run.keys)?;
        drop(both);
        let (q, d_kv) = (empty_like(x, tokens, self.heads.query_width())?, empty_like(x, tokens, self.kv.outputs())?);
        let [k, v] = self.halves(&d_kv)?;
        let grads = Qkv { q, k, v };
        saved.attended.backward_from(copy_of(&d_output)?.reshape(grads.q.shape())?, &grads)?;
        [&grads.q, &grads.k].into_iter().try_for_each(|heads| self.rope.backward(heads, dim, run.tokens))?;
        let d_both = empty_like(x, d_gate.dim(0)?, 2 * dim)?;
        let [of_q, of_gate] = self.halves(&d_both)?;
        write_rows(&grads.q.reshape(of_q.shape())?, &of_q).and_then(|()| write_rows(&d_gate, &of_gate))?;
        self.norms[0].backward_heads(&self.halves(&saved.q_and_gate)?[0], &of_q)?;
        self.norms[1].backward_heads(&self.halves(&saved.kv)?[0], &grads.k)?;
        let dx = self.q.backward(x, &d_both.reshape((tokens, ()))?, &run.keys)?;
        self.kv.backward_onto(x, &d_kv, dx, &run.keys)
    }

    fn cost(&self, size: &Size) -> Cost {
        let (cost, queries) =
            (self.heads.cost(size, size.tokens, size.row_tokens / 2), size.tokens * self.heads.query_width() as u64);
        let saved = cost.saved + 2 * queries + size.tokens * self.heads.key_width() as u64;
        let operations = [&self.q, &self.kv, &self.out].map(|linear| linear.operations(size.tokens)).iter().sum();
        Cost { saved, working: cost.working + 3 * queries, operations, ..cost }
    }
}
