//! Attention in plain tensor ops.

use candle_core::{D, DType, Result, Tensor};

use super::{Attention, Qkv, mask_column};
use crate::dropout::{keeps, row_seed};

/// The output of [`Attention::forward`], differentiable in `qkv`, the bias and the sinks. It builds every score.
pub fn attention(attention: &Attention, qkv: &Qkv) -> Result<Tensor> {
    attention.check(qkv)?;
    let Attention { heads, kv_heads, value_dim, .. } = *attention;
    let (dtype, device) = (qkv.q.dtype(), qkv.q.device());
    let mut outputs = Vec::new();
    for sample in 0..attention.queries.samples() {
        let (queries, keys) = (attention.queries.range(sample), attention.keys.range(sample));
        let (rows, columns) = (queries.len(), keys.len());
        if rows == 0 {
            continue;
        }
        if columns == 0 {
            outputs.push(Tensor::zeros((rows, heads * value_dim), dtype, device)?);
            continue;
        }
        let by_head = |x: &Tensor, first: usize, len: usize, own_heads: usize| {
            let head_dim = x.dim(1)? / own_heads;
            let x = x.narrow(0, first, len)?.to_dtype(DType::F32)?.reshape((len, own_heads, 1, head_dim))?;
            let x = x.broadcast_as((len, own_heads, heads / own_heads, head_dim))?;
            x.reshape((len, heads, head_dim))?.transpose(0, 1)?.contiguous()
        };
        let q = by_head(&qkv.q, queries.start, rows, heads)?;
        let k = by_head(&qkv.k, keys.start, columns, kv_heads)?;
        let v = by_head(&qkv.v, keys.start, columns, kv_heads)?;

        // Key position minus query position, for every pair.
        let distances = || (0..rows).flat_map(|i| (0..columns).map(move |j| (j + rows) as i64 - (i + columns) as i64));
        let mut scores = (q.matmul(&k.t()?)? * f64::from(attention.scale))?;
        if let Some(cap) = attention.cap.map(f64::from) {
            scores = ((scores / cap)?.tanh()? * cap)?;
        }
        if let Some(bias) = &attention.bias {
            let radius = attention.radius() as i64;
            let entries = distances().map(|distance| (distance.clamp(-radius, radius) + radius) as u32);
            let bias = bias.index_select(&Tensor::from_iter(entries, device)?, 1)?;
            scores = (scores + bias.reshape((heads, rows, columns))?)?;
        }
        let window = attention.window.unwrap_or(usize::MAX) as u64;
        let seen = distances().map(|distance| (!attention.causal || distance <= 0) && distance.unsigned_abs() < window);
        let seen = Tensor::from_iter(seen.map(f32::from), device)?.reshape((rows, columns))?;
        let mut scores = scores.broadcast_add(&((&seen - 1.0)? * 1e30)?)?;
        if let Some(sinks) = &attention.sinks {
            scores = Tensor::cat(&[scores, sinks.unsqueeze(2)?.repeat((1, rows, 1))?], 2)?;
        }
        let weights = scores.broadcast_sub(&scores.detach().max_keepdim(D::Minus1)?)?.exp()?;
        // The last factor matters only to a query that sees no key.
        let mut weights =
            weights.broadcast_div(&weights.sum_keepdim(D::Minus1)?)?.narrow(2, 0, columns)?.broadcast_mul(&seen)?;
        if let Some(dropout) = &attention.dropout {
            let mut factors = Vec::with_capacity(weights.elem_count());
            let token_keys = dropout.token_keys.narrow(0, queries.start, rows)?.to_vec1::<u32>()?;
            for head in 0..heads {
                for seed in token_keys.iter().map(|&key| row_seed(key, dropout.place)) {
                    let kept = (0..columns)
                        .map(|key| keeps(seed, mask_column(attention.first_head + head, key), dropout.threshold()));
                    factors.extend(kept.map(|kept| f32::from(kept) * dropout.scale()));
                }
            }
            weights = (weights * Tensor::from_vec(factors, (heads, rows, columns), device)?)?;
        }
        outputs.push(weights.matmul(&v)?.transpose(0, 1)?.reshape((rows, heads * value_dim))?.to_dtype(dtype)?);
    }
    if outputs.is_empty() { Tensor::zeros((0, heads * value_dim), dtype, device) } else { Tensor::cat(&outputs, 0) }
}
