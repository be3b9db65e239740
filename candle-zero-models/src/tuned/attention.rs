//! `x + out(attention(norm(x)))`, over the sequence itself or over an encoder's output.

use std::sync::{Arc, Mutex, PoisonError};

use candle_core::{Result, Tensor};
use candle_zero::Param;
use candle_zero_kernels::{self as kernels, Attention, Qkv, Rotation};

use super::attended::{Attended, Kept};
use super::norm::{Norm, NormSaved, Normed};
use super::projection::Projection;
use super::tokens::{Noise, Place, Tokens, dropped};
use crate::keys::Keys;

#[derive(Clone, Copy)]
pub(crate) struct Heads {
    pub query: usize,
    pub key_value: usize,
    pub dim: usize,
    pub scale: f32,
    /// On the probabilities.
    pub dropout: f32,
    pub output_dropout: f32,
}

impl Heads {
    /// As many heads as the key `count` says, which divide `width` between them, without dropout.
    pub fn of_width(width: usize, keys: Keys, count: &str) -> Result<Self> {
        let heads = keys.size(count)?;
        if !width.is_multiple_of(heads) {
            return Err(keys.refuse(count, &format!("it must divide the model's width of {width}")));
        }
        let (dim, scale) = (width / heads, ((width / heads) as f32).sqrt().recip());
        Ok(Self { query: heads, key_value: heads, dim, scale, dropout: 0.0, output_dropout: 0.0 })
    }

    pub fn query_width(&self) -> usize {
        self.query * self.dim
    }

    pub fn key_width(&self) -> usize {
        self.key_value * self.dim
    }

    /// Views of `q`, and of `k` and `v` as the last columns of `kv`.
    fn views(&self, q: &Tensor, kv: &Tensor) -> Result<Qkv> {
        let (width, end) = (self.key_width(), kv.dim(1)?);
        let (k, v) = (kv.narrow(1, end - 2 * width, width)?, kv.narrow(1, end - width, width)?);
        Ok(Qkv { q: q.narrow(1, 0, self.query_width())?, k, v })
    }

    fn attend(&self, span: &Span, dropout: Option<kernels::Dropout>) -> Attention {
        Attention {
            heads: self.query,
            first_head: 0,
            kv_heads: self.key_value,
            head_dim: self.dim,
            scale: self.scale,
            queries: span.queries.segments.clone(),
            keys: span.keys.segments.clone(),
            causal: false,
            window: None,
            bias: None,
            dropout,
        }
    }
}

/// The keys and values of the tokens that a generation has seen, side by side.
#[derive(Clone, Default)]
pub(super) struct KvCache(Arc<Mutex<Option<Tensor>>>);

impl KvCache {
    fn update(&self, change: impl FnOnce(Option<Tensor>) -> Result<Tensor>) -> Result<Tensor> {
        let mut slot = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        let changed = change(slot.take())?;
        Ok(slot.insert(changed).clone())
    }
}

/// What one run of a layer's attention is over.
#[derive(Clone)]
pub(super) struct Span {
    pub queries: Tokens,
    pub keys: Tokens,
    pub rotation: Option<Rotation>,
    pub cache: Option<KvCache>,
}

pub(super) struct SelfAttention {
    pub norm: Norm,
    pub qkv: Projection,
    /// Norms of each query head and each key head, or none.
    pub head_norms: Vec<Norm>,
    pub out: Projection,
    pub heads: Heads,
    pub causal: bool,
    pub window: Option<usize>,
}

pub(super) struct SelfAttentionSaved {
    normed: Normed,
    head_norms: Vec<NormSaved>,
    pub attended: Attended,
}

impl SelfAttention {
    pub fn params(&self) -> impl Iterator<Item = &Param> {
        let norms = [&self.norm].into_iter().chain(&self.head_norms).flat_map(Norm::params);
        norms.chain(self.qkv.params()).chain(self.out.params())
    }

    fn queries_and_keys(&self, qkv: &Tensor) -> Result<Tensor> {
        qkv.narrow(1, 0, self.heads.query_width() + self.heads.key_width())
    }

    /// Replaces the query heads (0) or the key heads (1) of `qkv`, which `change` sees one to a row.
    fn change_heads(&self, qkv: &Tensor, which: usize, change: impl FnOnce(&Tensor) -> Result<Tensor>) -> Result<()> {
        let (start, width) = [(0, self.heads.query_width()), (self.heads.query_width(), self.heads.key_width())][which];
        let heads = qkv.narrow(1, start, width)?.force_contiguous()?.reshape(((), self.heads.dim))?;
        qkv.slice_set(&change(&heads)?.reshape(((), width))?, 1, start)
    }

    pub fn forward(
        &self,
        x: &Tensor,
        bias: Option<&Tensor>,
        span: &Span,
        noise: &Noise,
        kept: &mut Kept,
    ) -> Result<(Tensor, SelfAttentionSaved)> {
        let normed = self.norm.forward(x)?;
        let qkv = self.qkv.forward(&normed.y, noise)?;
        let mut head_norms = Vec::new();
        for (which, norm) in self.head_norms.iter().enumerate() {
            self.change_heads(&qkv, which, |heads| {
                let Normed { y, saved } = norm.forward(heads)?;
                head_norms.push(saved);
                Ok(y)
            })?;
        }
        if let Some(rotation) = &span.rotation {
            kernels::rope(&self.queries_and_keys(&qkv)?, rotation)?;
        }
        let kv = match &span.cache {
            Some(cache) => cache.update(|past| {
                let new = qkv.narrow(1, self.heads.query_width(), 2 * self.heads.key_width())?.force_contiguous()?;
                Tensor::cat(&past.into_iter().chain([new]).collect::<Vec<_>>(), 0)
            })?,
            None => qkv.clone(),
        };
        let plain = self.heads.attend(span, noise.at(Place::SelfProbabilities, self.heads.dropout));
        let attention = Attention { causal: self.causal, window: self.window, bias: bias.cloned(), ..plain };
        let views = self.heads.views(&qkv, &kv)?;
        drop((qkv, kv));
        let mut attended = Attended::new(attention, views, span, kept)?;
        let (y, _) = self.out.forward_onto(
            &attended.output()?,
            self.norm.residual(x, &normed),
            &noise.at(Place::SelfOutput, self.heads.output_dropout),
            noise,
        )?;
        Ok((y, SelfAttentionSaved { normed, head_norms, attended }))
    }

    /// The gradients of the input and of the bias.
    pub fn backward(
        &self,
        mut saved: SelfAttentionSaved,
        dy: &Tensor,
        span: &Span,
        noise: &Noise,
    ) -> Result<(Tensor, Option<Tensor>)> {
        let d_out = dropped(dy.clone(), &noise.at(Place::SelfOutput, self.heads.output_dropout))?;
        let width = self.heads.query_width() + 2 * self.heads.key_width();
        let d_qkv = kernels::empty((dy.dim(0)?, width), dy.dtype(), dy.device())?;
        let d_attended = self.out.backward(&saved.attended.output()?, &d_out, noise)?;
        let d_bias = saved.attended.backward(d_attended, &self.heads.views(&d_qkv, &d_qkv)?)?;
        if let Some(rotation) = &span.rotation {
            kernels::rope_backward(&self.queries_and_keys(&d_qkv)?, rotation)?;
        }
        for (which, (norm, saved)) in self.head_norms.iter().zip(saved.head_norms).enumerate() {
            self.change_heads(&d_qkv, which, |d_heads| norm.backward(saved, d_heads, None))?;
        }
        let d_normed = self.qkv.backward(&saved.normed.y, &d_qkv, noise)?;
        Ok((self.norm.backward(saved.normed.saved, &d_normed, Some(dy))?, d_bias))
    }
}

pub(super) struct CrossAttention {
    pub norm: Norm,
    pub q: Projection,
    pub kv: Projection,
    pub out: Projection,
    pub heads: Heads,
}

pub(super) struct CrossAttentionSaved {
    normed: Normed,
    memory: Tensor,
    pub attended: Attended,
}

impl CrossAttention {
    pub fn params(&self) -> impl Iterator<Item = &Param> {
        self.norm.params().chain(self.q.params()).chain(self.kv.params()).chain(self.out.params())
    }

    pub fn forward(
        &self,
        x: &Tensor,
        memory: &Tensor,
        span: &Span,
        noise: &Noise,
        kept: &mut Kept,
    ) -> Result<(Tensor, CrossAttentionSaved)> {
        let normed = self.norm.forward(x)?;
        let kv = match &span.cache {
            Some(cache) => cache.update(|known| known.map_or_else(|| self.kv.forward(memory, &span.keys.noise), Ok))?,
            None => self.kv.forward(memory, &span.keys.noise)?,
        };
        let attention = self.heads.attend(span, noise.at(Place::CrossProbabilities, self.heads.dropout));
        let mut attended =
            Attended::new(attention, self.heads.views(&self.q.forward(&normed.y, noise)?, &kv)?, span, kept)?;
        let (y, _) = self.out.forward_onto(
            &attended.output()?,
            x,
            &noise.at(Place::CrossOutput, self.heads.output_dropout),
            noise,
        )?;
        Ok((y, CrossAttentionSaved { normed, memory: memory.clone(), attended }))
    }

    /// The gradients of the input and of the memory.
    pub fn backward(
        &self,
        saved: CrossAttentionSaved,
        dy: &Tensor,
        span: &Span,
        noise: &Noise,
    ) -> Result<(Tensor, Tensor)> {
        let CrossAttentionSaved { normed, memory, mut attended } = saved;
        let d_out = dropped(dy.clone(), &noise.at(Place::CrossOutput, self.heads.output_dropout))?;
        let d_q = kernels::empty((dy.dim(0)?, self.heads.query_width()), dy.dtype(), dy.device())?;
        let d_kv = kernels::empty((memory.dim(0)?, 2 * self.heads.key_width()), dy.dtype(), dy.device())?;
        let d_attended = self.out.backward(&attended.output()?, &d_out, noise)?;
        attended.backward(d_attended, &self.heads.views(&d_q, &d_kv)?)?;
        let dx = self.norm.backward(normed.saved, &self.q.backward(&normed.y, &d_q, noise)?, Some(dy))?;
        Ok((dx, self.kv.backward(&memory, &d_kv, &span.keys.noise)?))
    }
}
