//! Attention whose keys and values may be an earlier layer's, as Gemma 4's are.

use candle_core::{Result, Tensor};
use candle_zero::Param;
use candle_zero_kernels::{self as kernels, Target};

use super::attended::{Attended, Heads, after_cached};
use crate::norm::FixedNorm;
use crate::{Branch, Cost, Linear, Norm, Rope, Run, Size, copy_of, empty_like, required};

/// Causal self-attention. Its [`Layer`](crate::Layer) says with which others it [shares](crate::Sharing).
pub struct SharedAttention {
    /// Gives the queries.
    pub q: Linear,
    /// Of each query.
    pub q_norm: Norm,
    /// `None` if it takes another layer's.
    pub keys: Option<OwnKeys>,
    /// Reads all heads' outputs.
    pub out: Linear,
    /// Their number and size.
    pub heads: Heads,
    /// It follows the norms.
    pub rope: Rope,
    /// A query sees only so many keys.
    pub window: Option<usize>,
}

/// How a [`SharedAttention`] makes keys and values.
pub struct OwnKeys {
    /// Gives the keys and then the values, or one matrix that both are made of.
    pub kv: Linear,
    /// Of each key.
    pub norm: Norm,
    /// Of each value's norm, which has no weight.
    pub eps: f32,
}

pub struct SharedSaved {
    /// The projections' results.
    q: Tensor,
    kv: Option<Tensor>,
    attended: Attended,
}

impl SharedAttention {
    /// The first and the last columns, which may be the same.
    fn keys_and_values(&self, kv: &Tensor) -> Result<[Tensor; 2]> {
        let width = self.heads.key_width();
        Ok([kv.narrow(1, 0, width)?, kv.narrow(1, kv.dim(1)? - width, width)?])
    }

    fn value_norm(&self, own: &OwnKeys) -> FixedNorm {
        FixedNorm { dim: self.heads.dim, scale: 1.0, eps: own.eps }
    }

    fn own_keys(&self, own: &OwnKeys, raw: &Tensor, run: &mut Run) -> Result<Tensor> {
        let kv = empty_like(raw, raw.dim(0)?, 2 * self.heads.key_width())?;
        let ([raw_k, raw_v], [k, v]) = (self.keys_and_values(raw)?, self.keys_and_values(&kv)?);
        own.norm.forward_heads(&raw_k, &k)?;
        self.rope.forward(&k, self.heads.dim, run.tokens)?;
        self.value_norm(own).forward(&raw_v, &v)?;
        let [kv] = after_cached([kv], run)?;
        run.side.shared = Some(kv.clone());
        Ok(kv)
    }

    /// From the gradient of the keys and values, that of their projection.
    fn own_keys_backward(&self, own: &OwnKeys, raw: &Tensor, d_kv: Tensor, run: &mut Run) -> Result<Tensor> {
        run.side.shared.take().map_or(Ok(()), |of_others| kernels::add(&of_others, &d_kv))?;
        let ([raw_k, raw_v], [d_k, d_v]) = (self.keys_and_values(raw)?, self.keys_and_values(&d_kv)?);
        self.rope.backward(&d_k, self.heads.dim, run.tokens)?;
        own.norm.backward_heads(&raw_k, &d_k)?;
        self.value_norm(own).backward(&raw_v, &d_v)?;
        if raw.dims() == d_kv.dims() {
            return Ok(d_kv);
        }
        let sum = Target { tensor: copy_of(&d_k)?, accumulate: true };
        sum.store_rows(&d_v).map(|()| sum.tensor)
    }
}

impl Branch for SharedAttention {
    type Saved = SharedSaved;

    fn params(&self) -> Vec<&Param> {
        let of_keys = self.keys.iter().flat_map(|own| own.kv.params().chain(own.norm.params()));
        self.q.params().chain(self.q_norm.params()).chain(of_keys).chain(self.out.params()).collect()
    }

    fn begin(&self, x: &Tensor, run: &mut Run) -> Result<SharedSaved> {
        let (raw_q, q) = (self.q.forward(x, &run.keys)?, empty_like(x, x.dim(0)?, self.heads.query_width())?);
        self.q_norm.forward_heads(&raw_q, &q)?;
        self.rope.forward(&q, self.heads.dim, run.tokens)?;
        let raw_kv = self.keys.as_ref().map(|own| own.kv.forward(x, &run.keys)).transpose()?;
        let kv = match self.keys.as_ref().zip(raw_kv.as_ref()) {
            Some((own, raw)) => self.own_keys(own, raw, run)?,
            None => required(run.side.shared.clone(), "an earlier layer's keys and values")?,
        };
        let attention = kernels::Attention { causal: true, window: self.window, ..self.heads.attend(run, run.tokens)? };
        Ok(SharedSaved {
            q: raw_q,
            kv: raw_kv,
            attended: Attended::new(attention, self.heads.views(&q, &kv)?, run.tokens, run)?,
        })
    }

    fn finish(&self, saved: &mut SharedSaved, residual: Option<&Tensor>, run: &Run) -> Result<Tensor> {
        saved.attended.finish(&self.out, residual, run)
    }

    fn keep(&self, saved: SharedSaved) -> Vec<Tensor> {
        saved.attended.into_kept()
    }

    fn backward(&self, saved: SharedSaved, x: &Tensor, dy: &Tensor, run: &mut Run) -> Result<Tensor> {
        let new = |width| empty_like(x, x.dim(0)?, width);
        let (d_q, d_kv) = (new(self.heads.query_width())?, new(2 * self.heads.key_width())?);
        saved.attended.backward(&self.out, dy, &self.heads.views(&d_q, &d_kv)?, run)?;
        self.rope.backward(&d_q, self.heads.dim, run.tokens)?;
        self.q_norm.backward_heads(&saved.q, &d_q)?;
        let dx = self.q.backward(x, &d_q, &run.keys)?;
        let Some((own, raw)) = self.keys.as_ref().zip(saved.kv) else {
            run.side.shared = Some(d_kv);
            return Ok(dx);
        };
        own.kv.backward_onto(x, &self.own_keys_backward(own, &raw, d_kv, run)?, dx, &run.keys)
    }

    fn cost(&self, size: &Size) -> Cost {
        let own = self.keys.as_ref().map(|own| &own.kv);
        let cost = self.heads.cost(size, own.map_or(0, |_| size.tokens), size.row_tokens / 2);
        let raw = size.tokens * (self.q.outputs() + own.map_or(0, Linear::outputs)) as u64;
        let operations = [&self.q, &self.out].into_iter().chain(own).map(|linear| linear.operations(size.tokens)).sum();
        Cost { saved: cost.saved + raw, operations, ..cost }
    }
}
