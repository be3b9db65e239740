//! Attention, with gradients.

pub use candle_nn::attention::*;

use candle_core::{DType, Device, Result, Tensor, WithDType, bail};
use candle_zero::with_backward;
use candle_zero_kernels::{self as kernels, Attention, Qkv, Segments};

use crate::graph::{any_tracked, fits_kernels, wide};
pub use crate::varlen_attention::{flash_attn_varlen_cpu, flash_attn_varlen_unfused};

/// Attention that never holds the scores, forward or backward, on `[batch, tokens, heads, width]`. Keys and values
/// may have fewer heads than the queries.
///
/// The last query sits at the last key. With `causal` a query sees no later key, and with a `window` only those that are
/// fewer than so many positions away. The kernels compute in f32, and in bf16 or f16 on CUDA: other types go
/// through f32.
pub fn fused(q: &Tensor, k: &Tensor, v: &Tensor, scale: f32, causal: bool, window: Option<usize>) -> Result<Tensor> {
    if !fits_kernels(q) && q.dtype() != DType::F32 {
        let [wide_q, k, v] = [q, k, v].map(|part| part.to_dtype(DType::F32));
        return fused(&wide_q?, &k?, &v?, scale, causal, window)?.to_dtype(q.dtype());
    }
    let ((batch, queries, heads, head_dim), (_, keys, kv_heads, _)) = (q.dims4()?, k.dims4()?);
    let segments = |length| Segments::new(&vec![length; batch], q.device());
    let (queries, keys) = (segments(queries)?, segments(keys)?);
    let attention = Attention { scale, causal, window, ..Attention::new(heads, kv_heads, head_dim, queries, keys) };
    let packed = |part: &Tensor| part.dims4().and_then(|(b, t, h, d)| part.detach().reshape((b * t, h * d)));
    let (qkv, shapes) =
        (Qkv { q: packed(q)?, k: packed(k)?, v: packed(v)? }, [q, k, v].map(|part| part.shape().clone()));
    let (output, lse) = attention.forward(&qkv)?;
    with_backward(output.reshape(q.shape())?, &[q, k, v], move |output, d_output| {
        let like = |part: &Tensor| kernels::empty(part.shape(), part.dtype(), part.device());
        let grads = Qkv { q: like(&qkv.q)?, k: like(&qkv.k)?, v: like(&qkv.v)? };
        attention.backward(&qkv, &packed(output)?, &lse, &packed(d_output)?, &grads)?;
        [grads.q, grads.k, grads.v].iter().zip(&shapes).map(|(grad, shape)| grad.reshape(shape).map(Some)).collect()
    })
}

/// What to add to the scores of `queries` tokens, the first at position `offset`, so that each sees no later key and
/// at most `window` keys, its own included. Its shape is `[1, 1, queries, offset + queries]`.
#[doc(hidden)]
pub fn causal_mask(
    queries: usize,
    offset: usize,
    window: Option<usize>,
    dtype: DType,
    device: &Device,
) -> Result<Tensor> {
    mask_over(queries, offset + queries, offset, window, device)?.to_dtype(dtype)
}

fn mask_over(queries: usize, keys: usize, offset: usize, window: Option<usize>, device: &Device) -> Result<Tensor> {
    let sees = move |query: usize, key: usize| key <= query && window.is_none_or(|window| query - key < window);
    let row = |query| (0..keys).map(move |key| if sees(query, key) { 0.0 } else { f32::NEG_INFINITY });
    Tensor::from_vec((offset..offset + queries).flat_map(row).collect(), (1, 1, queries, keys), device)
}

/// Attention in plain tensor ops, for the options that the fused kernels lack.
pub(crate) struct Unfused<'a> {
    pub scale: f32,
    /// If attention is causal, the position of the first query.
    pub first_query: Option<usize>,
    /// Added to the scores.
    pub mask: Option<&'a Tensor>,
    pub softcap: Option<f32>,
}

impl Unfused<'_> {
    /// All tensors are `[batch, heads, tokens, width]`.
    pub fn run(&self, q: &Tensor, k: &Tensor, v: &Tensor) -> Result<Tensor> {
        let ((batch, heads, queries, _), (_, kv_heads, keys, _)) = (q.dims4()?, k.dims4()?);
        let dtype = wide(q.dtype());
        let for_each_head = |part: &Tensor| {
            let dims = (batch, kv_heads, heads / kv_heads.max(1), keys, part.dim(3)?);
            part.to_dtype(dtype)?.unsqueeze(2)?.broadcast_as(dims)?.reshape((batch, heads, keys, dims.4))
        };
        let mut scores = (q.to_dtype(dtype)?.contiguous()?.matmul(&for_each_head(k)?.t()?)? * f64::from(self.scale))?;
        if let Some(cap) = self.softcap.map(f64::from) {
            scores = ((scores / cap)?.tanh()? * cap)?;
        }
        let causal = self.first_query.map(|offset| mask_over(queries, keys, offset, None, q.device())).transpose()?;
        for mask in causal.iter().chain(self.mask) {
            scores = scores.broadcast_add(&mask.to_dtype(dtype)?)?;
        }
        crate::ops::softmax_last_dim(&scores)?.matmul(&for_each_head(v)?)?.to_dtype(q.dtype())
    }
}

/// Attention from `[batch, tokens, heads, width]` to `[batch, heads, tokens, width]`.
pub fn flash_attn<T: WithDType + num_traits::Float>(
    q: &Tensor,
    k: &Tensor,
    v: &Tensor,
    softmax_scale: f32,
    attn_mask: AttnMask,
    max_bias: Option<f32>,
    softcap: Option<f32>,
) -> Result<Tensor> {
    let mask = if let AttnMask::Mask(mask) = &attn_mask { Some(mask) } else { None };
    // candle-nn's is for the CPU alone.
    if q.device().is_cpu() && !any_tracked(&[q, k, v]) && !mask.is_some_and(Tensor::track_op) {
        return candle_nn::attention::flash_attn::<T>(q, k, v, softmax_scale, attn_mask, max_bias, softcap);
    }
    if max_bias.is_some_and(|bias| bias > 0.0) {
        bail!("flash_attn has no gradient with `max_bias`: pass the ALiBi bias as an `AttnMask::Mask`");
    }
    let (first_query, softcap) =
        (attn_mask.is_causal().then(|| attn_mask.kv_offset()), softcap.filter(|cap| *cap != 0.0));
    let (queries, keys) = (q.dim(1)?, k.dim(1)?);
    if mask.is_none() && softcap.is_none() && first_query.is_none_or(|first| first + queries == keys) {
        return fused(q, k, v, softmax_scale, first_query.is_some(), None)?.transpose(1, 2);
    }
    let unfused = Unfused { scale: softmax_scale, first_query, mask, softcap };
    unfused.run(&q.transpose(1, 2)?, &k.transpose(1, 2)?, &v.transpose(1, 2)?)
}

/// Attention over samples of different lengths.
pub mod varlen {
    pub use crate::varlen_attention::flash_attn_varlen_unfused;
}

/// The CPU kernels' own module. Its entry points have gradients; the kernels below them are for inference.
pub mod cpu_flash {
    pub use candle_nn::attention::cpu_flash::*;

    pub use super::flash_attn;

    /// The kernel for samples of different lengths.
    pub mod varlen {
        pub use crate::varlen_attention::flash_attn_varlen_cpu;
    }
}
