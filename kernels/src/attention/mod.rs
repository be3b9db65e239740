//! Attention over samples of any lengths, in memory that is linear in the length.
//!
//! The forward pass keeps one number for each query and head, the log-sum-exp of its scores, from which the backward
//! pass rebuilds the probabilities a tile at a time.

mod cpu;
#[cfg(feature = "cuda")]
mod cuda;
mod decode;
mod matrix;
mod segments;
#[cfg(feature = "cuda")]
mod tiles;
pub(crate) mod twin;

use std::ops::Range;

use candle_core::{DType, Result, Tensor, bail};

pub use self::decode::{Span, Spans};
pub use self::segments::Segments;
use crate::{Dropout, check};

const OP: &str = "attention";

/// Softmax attention within each sample of a batch. A query that sees no key gives zeros.
///
/// Query `i` of a sample sits at position `i + key_len - query_len`, so the last query is level with the last key.
#[derive(Clone, Debug)]
pub struct Attention {
    /// The number of query heads.
    pub heads: usize,
    /// Where these query heads start among all of a layer's. It keys their dropout, and nothing else.
    pub first_head: usize,
    /// The number of key and value heads. Each serves `heads / kv_heads` adjacent query heads.
    pub kv_heads: usize,
    /// The width of one head of the queries and of the keys.
    pub head_dim: usize,
    /// That of the values and of the output.
    pub value_dim: usize,
    /// The positive factor of the dot products.
    pub scale: f32,
    /// How the queries divide into samples.
    pub queries: Segments,
    /// How the keys and values divide into equally many samples.
    pub keys: Segments,
    /// Whether a query sees only the keys up to its own position.
    pub causal: bool,
    /// A query sees only the keys that are fewer than `window` positions from its own.
    pub window: Option<usize>,
    /// f32 `[heads, 2R + 1]`. Entry `clamp(key position - query position, -R, R) + R` is added to the scaled score.
    pub bias: Option<Tensor>,
    /// Dropout of the probabilities. The token keys are the queries'.
    pub dropout: Option<Dropout>,
    /// A scaled score `s` becomes `cap · tanh(s / cap)`. Not with a bias.
    pub cap: Option<f32>,
    /// f32 `[heads, 1]`: one more score in each query's softmax, which has no value. Not with a bias.
    pub sinks: Option<Tensor>,
}

/// Queries, keys and values, or their gradients: row views that may be columns of one buffer.
#[derive(Clone, Debug)]
pub struct Qkv {
    /// `[query tokens, heads * head_dim]`.
    pub q: Tensor,
    /// `[key tokens, kv_heads * head_dim]`.
    pub k: Tensor,
    /// `[key tokens, kv_heads * value_dim]`.
    pub v: Tensor,
}

impl Attention {
    /// Each query sees all keys of its sample, and its scores are divided by the root of `head_dim`.
    pub fn new(heads: usize, kv_heads: usize, head_dim: usize, queries: Segments, keys: Segments) -> Self {
        let (first_head, causal, window, bias, dropout, cap, sinks) = Default::default();
        let (value_dim, scale) = (head_dim, (head_dim as f32).sqrt().recip());
        Self {
            heads,
            first_head,
            kv_heads,
            head_dim,
            value_dim,
            scale,
            queries,
            keys,
            causal,
            window,
            bias,
            dropout,
            cap,
            sinks,
        }
    }

    /// Returns the output, `[query tokens, heads * value_dim]`, and the log-sum-exp that [`Self::backward`] needs.
    pub fn forward(&self, qkv: &Qkv) -> Result<(Tensor, Tensor)> {
        let _span = crate::profile::op("attention");
        self.check(qkv)?;
        #[cfg(feature = "cuda")]
        if let Some(gpu) = crate::cuda::Gpu::of(qkv.q.device())? {
            return cuda::forward(&gpu, self, qkv);
        }
        cpu::forward(self, qkv)
    }

    /// Overwrites `grads` with the gradients of `qkv`, and returns that of the bias or of the sinks, if there are any.
    pub fn backward(
        &self,
        qkv: &Qkv,
        output: &Tensor,
        lse: &Tensor,
        d_output: &Tensor,
        grads: &Qkv,
    ) -> Result<Option<Tensor>> {
        let _span = crate::profile::op("attention_backward");
        self.check(qkv)?;
        check_row_view("the output", output, &self.output_dims(), &qkv.q)?;
        for (name, tensor, like) in [
            ("the output's gradient", d_output, output),
            ("the gradient of q", &grads.q, &qkv.q),
            ("the gradient of k", &grads.k, &qkv.k),
            ("the gradient of v", &grads.v, &qkv.v),
        ] {
            check_row_view(name, tensor, like.dims(), like)?;
        }
        check_f32("the log-sum-exp", lse, &[self.heads, self.queries.tokens()], &qkv.q)?;
        for grad in [&grads.q, &grads.k, &grads.v] {
            check::apart(OP, "a gradient", grad, [&qkv.q, &qkv.k, &qkv.v, output, lse, d_output])?;
        }
        let saved = Saved { qkv, output, lse, d_output };
        #[cfg(feature = "cuda")]
        if let Some(gpu) = crate::cuda::Gpu::of(qkv.q.device())? {
            return cuda::backward(&gpu, self, &saved, grads);
        }
        cpu::backward(self, &saved, grads)
    }

    fn check(&self, qkv: &Qkv) -> Result<()> {
        let Self { heads, kv_heads, head_dim, value_dim, scale, .. } = *self;
        if heads == 0 || head_dim == 0 || value_dim == 0 || !heads.is_multiple_of(kv_heads) {
            bail!("{OP}: cannot share {kv_heads} key and value heads evenly among {heads} heads of size {head_dim}")
        }
        if !(scale > 0.0 && scale.is_finite()) {
            bail!("{OP}: the scale must be positive and finite, but is {scale}")
        }
        if let Some(cap) = self.cap.filter(|cap| !(cap.is_normal() && *cap > 0.0)) {
            bail!("{OP}: a cap must be above 0, not {cap}")
        }
        if self.bias.is_some() && (self.cap.is_some() || self.sinks.is_some()) {
            bail!("{OP}: a bias goes with neither a cap nor sinks")
        }
        if self.window == Some(0) {
            bail!("{OP}: a window needs at least one key")
        }
        let (query_samples, key_samples) = (self.queries.samples(), self.keys.samples());
        if query_samples != key_samples {
            bail!("{OP}: the queries have {query_samples} samples, but the keys have {key_samples}")
        }
        check::compute_type(OP, &qkv.q)?;
        check_row_view("q", &qkv.q, &[self.queries.tokens(), heads * head_dim], &qkv.q)?;
        check_row_view("k", &qkv.k, &[self.keys.tokens(), kv_heads * head_dim], &qkv.q)?;
        check_row_view("v", &qkv.v, &[self.keys.tokens(), kv_heads * value_dim], &qkv.q)?;
        self.sinks.iter().try_for_each(|sinks| check_f32("the sinks", sinks, &[heads, 1], &qkv.q))?;
        if let Some(bias) = &self.bias {
            check_f32("the bias, [heads, 2R + 1],", bias, &[heads, 2 * self.radius() + 1], &qkv.q)?;
        }
        self.dropout.as_ref().map_or(Ok(()), |dropout| dropout.check(OP, self.queries.tokens(), &qkv.q))
    }

    fn output_dims(&self) -> [usize; 2] {
        [self.queries.tokens(), self.heads * self.value_dim]
    }

    /// The query heads that share a key and value head.
    fn group(&self) -> usize {
        self.heads / self.kv_heads
    }

    /// The distance beyond which the bias is constant.
    fn radius(&self) -> usize {
        self.bias.as_ref().and_then(|bias| bias.dims().last()).map_or(0, |entries| entries / 2)
    }

    /// The keys, of a sample with `key_len`, that the query at `position` sees.
    fn visible(&self, position: isize, key_len: usize) -> Range<usize> {
        let window = self.window.map_or(isize::MAX / 2, |window| window.min(isize::MAX as usize / 2) as isize);
        let ends = [position + 1 - window, position + if self.causal { 1 } else { window }];
        let [start, end] = ends.map(|key| key.clamp(0, key_len as isize) as usize);
        start..end
    }
}

/// What the backward pass reads.
struct Saved<'a> {
    qkv: &'a Qkv,
    output: &'a Tensor,
    lse: &'a Tensor,
    d_output: &'a Tensor,
}

/// The column of the dropout mask that a head gives to a key of its sample. `cuda/attention.cuh` has the same rule.
#[inline(always)]
fn mask_column(head: usize, key: usize) -> u32 {
    ((head << 22) + key) as u32
}

fn check_row_view(name: &str, tensor: &Tensor, dims: &[usize], beside: &Tensor) -> Result<()> {
    check::shape(OP, name, tensor, dims)?;
    check::rows(OP, name, tensor)?;
    check::typed(OP, name, tensor, &[beside.dtype()], beside)
}

fn check_f32(name: &str, tensor: &Tensor, dims: &[usize], beside: &Tensor) -> Result<()> {
    check::shape(OP, name, tensor, dims)?;
    check::contiguous(OP, name, tensor)?;
    check::typed(OP, name, tensor, &[DType::F32], beside)
}
