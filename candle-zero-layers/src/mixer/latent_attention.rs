//! DeepSeek's attention, whose queries, keys and values are expanded from narrow latent vectors.

use candle_core::{Result, Tensor};
use candle_zero::Param;
use candle_zero_kernels::{self as kernels, Lookup, Qkv, Target};

use super::attended::{Attended, Heads, after_cached};
use crate::{Branch, Cost, Linear, Norm, NormSaved, Rope, Run, Size, copy_of, empty_like, side_by_side};

/// Causal self-attention. A query or a key ends in the part that rope turns, which all heads of a key have in common.
pub struct LatentAttention {
    /// The way to the queries' latent vector, if they have one.
    pub q_down: Option<(Linear, Norm)>,
    /// Gives the queries.
    pub q: Linear,
    /// Gives the latent vector of the keys and values, and then the keys' common part.
    pub kv_down: Linear,
    /// Of that latent vector.
    pub kv_norm: Norm,
    /// From it, each head's own part of the key and then its value.
    pub kv: Linear,
    /// Reads all heads' outputs.
    pub out: Linear,
    /// Their number and sizes.
    pub heads: Heads,
    /// Of the last elements of a head.
    pub rope: Rope,
}

pub struct LatentSaved {
    of_q: Option<(Tensor, NormSaved)>,
    of_kv: (Tensor, NormSaved),
    attended: Attended,
}

/// The columns before `first`, and those from it on.
fn split(matrix: &Tensor, first: usize) -> Result<[Tensor; 2]> {
    Ok([matrix.narrow(1, 0, first)?, matrix.narrow(1, first, matrix.dim(1)? - first)?])
}

impl LatentAttention {
    /// The elements of a head that do not turn.
    fn own_dim(&self) -> usize {
        self.heads.dim - self.rope.width()
    }

    /// Gives each head its token's row.
    fn for_each_head(&self, tokens: usize, run: &Run) -> Result<Lookup> {
        let rows = || Vec::from_iter((0..tokens * self.heads.query).map(|head| (head / self.heads.query) as u32));
        run.tokens.derived(self.heads.query, || Lookup::new(&rows(), run.tokens.device()))
    }
}

impl Branch for LatentAttention {
    type Saved = LatentSaved;

    fn params(&self) -> Vec<&Param> {
        let of_q = self.q_down.iter().flat_map(|(down, norm)| down.params().chain(norm.params()));
        let linears = [&self.q, &self.kv_down, &self.kv, &self.out].into_iter().flat_map(Linear::params);
        of_q.chain(linears).chain(self.kv_norm.params()).collect()
    }

    fn begin(&self, x: &Tensor, run: &mut Run) -> Result<LatentSaved> {
        let (tokens, Heads { query: heads, dim, .. }) = (x.dim(0)?, self.heads);
        let of_q = self.q_down.as_ref().map(|(down, norm)| norm.forward(&down.forward(x, &run.keys)?)).transpose()?;
        let q = self.q.forward(of_q.as_ref().map_or(x, |(latent, _)| latent), &run.keys)?;
        self.rope.forward(&split(&q, self.own_dim())?[1], dim, run.tokens)?;

        let down = self.kv_down.forward(x, &run.keys)?;
        let [latent, common] = split(&down, down.dim(1)? - self.rope.width())?.each_ref().map(copy_of);
        let (of_kv, common) = (self.kv_norm.forward(&latent?)?, common?);
        self.rope.forward(&common, self.rope.width(), run.tokens)?;
        let [own, v] = split(&self.kv.forward(&of_kv.0, &run.keys)?.reshape((tokens * heads, ()))?, self.own_dim())?;
        let k = side_by_side(&[&own, &kernels::embedding(&common, &self.for_each_head(tokens, run)?)?])?;
        let [k, v] = after_cached([k.reshape((tokens, ()))?, copy_of(&v)?.reshape((tokens, ()))?], run)?;
        let attention = kernels::Attention { causal: true, ..self.heads.attend(run, run.tokens)? };
        Ok(LatentSaved { of_q, of_kv, attended: Attended::new(attention, Qkv { q, k, v }, run.tokens, run)? })
    }

    fn finish(&self, saved: &mut LatentSaved, residual: Option<&Tensor>, run: &Run) -> Result<Tensor> {
        saved.attended.finish(&self.out, residual, run)
    }

    fn keep(&self, saved: LatentSaved) -> Vec<Tensor> {
        saved.attended.into_kept()
    }

    fn backward(&self, saved: LatentSaved, x: &Tensor, dy: &Tensor, run: &mut Run) -> Result<Tensor> {
        let (tokens, Heads { query: heads, dim, value_dim, .. }) = (x.dim(0)?, self.heads);
        let new = |width| empty_like(x, tokens, width);
        let grads = Qkv { q: new(heads * dim)?, k: new(heads * dim)?, v: new(heads * value_dim)? };
        saved.attended.backward(&self.out, dy, &grads, run)?;

        let [d_own, d_each] = split(&grads.k.reshape(((), dim))?, self.own_dim())?;
        let d_common = Target { tensor: new(self.rope.width())?, accumulate: false };
        kernels::embedding_backward(&copy_of(&d_each)?, &self.for_each_head(tokens, run)?, None, &d_common)?;
        self.rope.backward(&d_common.tensor, self.rope.width(), run.tokens)?;
        let d_kv = side_by_side(&[&d_own, &grads.v.reshape(((), value_dim))?])?.reshape((tokens, ()))?;
        let d_latent =
            self.kv_norm.backward(saved.of_kv.1, &self.kv.backward(&saved.of_kv.0, &d_kv, &run.keys)?, None)?;
        let dx = self.kv_down.backward(x, &side_by_side(&[&d_latent, &d_common.tensor])?, &run.keys)?;

        self.rope.backward(&split(&grads.q, self.own_dim())?[1], dim, run.tokens)?;
        let Some(((down, norm), (latent, of_norm))) = self.q_down.as_ref().zip(saved.of_q) else {
            return self.q.backward_onto(x, &grads.q, dx, &run.keys);
        };
        let d_down = norm.backward(of_norm, &self.q.backward(&latent, &grads.q, &run.keys)?, None)?;
        down.backward_onto(x, &d_down, dx, &run.keys)
    }

    fn cost(&self, size: &Size) -> Cost {
        let (cost, q_down) =
            (self.heads.cost(size, size.tokens, size.row_tokens / 2), self.q_down.as_ref().map(|own| &own.0));
        let latents = 2 * size.tokens * (q_down.map_or(0, Linear::outputs) + self.kv_down.outputs()) as u64;
        let linears = [&self.q, &self.kv_down, &self.kv, &self.out].into_iter().chain(q_down);
        Cost {
            saved: cost.saved + latents,
            operations: linears.map(|linear| linear.operations(size.tokens)).sum(),
            ..cost
        }
    }
}
