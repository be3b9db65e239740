//! Attention proper, from the projections' results on, and what its backward needs.

use candle_core::{Result, Tensor};
use candle_zero_kernels::{self as kernels, Attention, Lookup, Qkv, Target};

use super::exchange::Exchange;
use crate::{Cost, Linear, Run, Size, Tokens, copy_of, empty_like, write_rows};

/// The heads of an attention.
#[derive(Clone, Copy, Debug)]
pub struct Heads {
    /// The number of query heads.
    pub query: usize,
    /// The number of key heads and of value heads, which divides that.
    pub key_value: usize,
    /// The elements of a query or a key.
    pub dim: usize,
    /// Those of a value.
    pub value_dim: usize,
    /// The bound that `tanh` squeezes the scaled scores under.
    pub cap: Option<f32>,
    /// The factor of the scores.
    pub scale: f32,
    /// On the probabilities.
    pub dropout: f32,
}

impl Heads {
    /// With values of the same size, scores that are divided by the root of `dim`, and no cap or dropout.
    pub fn new(query: usize, key_value: usize, dim: usize) -> Self {
        Self { query, key_value, dim, value_dim: dim, cap: None, scale: (dim as f32).sqrt().recip(), dropout: 0.0 }
    }

    /// Of all queries together.
    pub fn query_width(&self) -> usize {
        self.query * self.dim
    }

    /// Of all keys together.
    pub fn key_width(&self) -> usize {
        self.key_value * self.dim
    }

    /// Views of `q`, and of `k` and `v`, which are of one size, as the last columns of `kv`.
    pub(super) fn views(&self, q: &Tensor, kv: &Tensor) -> Result<Qkv> {
        let (width, end) = (self.key_width(), kv.dim(1)?);
        let (k, v) = (kv.narrow(1, end - 2 * width, width)?, kv.narrow(1, end - width, width)?);
        Ok(Qkv { q: q.narrow(1, 0, self.query_width())?, k, v })
    }

    /// From each of the run's tokens to all `keys` of its sample.
    pub(super) fn attend(&self, run: &Run, keys: &Tokens) -> Result<Attention> {
        let plain =
            Attention::new(self.query, self.key_value, self.dim, run.tokens.segments(false)?, keys.segments(true)?);
        let Self { value_dim, scale, cap, .. } = *self;
        Ok(Attention { value_dim, scale, cap, dropout: run.keys.of_whole_batch(self.dropout)?, ..plain })
    }

    /// Without the projections' operations, if this rank holds so many `keys` and a query sees `seen`.
    pub(super) fn cost(&self, size: &Size, keys: u64, seen: u64) -> Cost {
        let (output, zero) = (size.tokens * (self.query * self.value_dim) as u64, size.workload.zero);
        let saved =
            (size.tokens * self.query as u64 + keys * self.key_value as u64) * (self.dim + self.value_dim) as u64;
        // Ranks that share hold the gradients by tokens and by heads, and after a second run the output too. On the
        // CPU each head writes its gradients apart first.
        let (is_shared, on_cpu) = (u64::from(zero.sequence_parallel > 1), u64::from(!size.workload.on_gpu));
        Cost {
            saved,
            working: size.hidden() + (1 + is_shared) * saved + on_cpu * 3 * output,
            waiting: u64::from(zero.recompute) * is_shared * output,
            kept: output,
            cached: size.tokens * (self.key_value * (self.dim + self.value_dim)) as u64,
            spared_operations: 4.0 * seen as f64 * output as f64,
            ..Cost::default()
        }
    }
}

/// In generation, each of `new` after the rows that earlier passes have left, which is then left for the next.
pub(super) fn after_cached<const N: usize>(mut new: [Tensor; N], run: &Run) -> Result<[Tensor; N]> {
    let Some(cached) = run.state() else { return Ok(new) };
    for (index, rows) in new.iter_mut().enumerate() {
        *rows = Tensor::cat(&Vec::from_iter(cached.get(index).cloned().into_iter().chain([copy_of(rows)?])), 0)?;
    }
    run.leave_state(new.to_vec());
    Ok(new)
}

pub struct Attended {
    /// What the exchange has collected.
    output: Option<Tensor>,
    exchange: Option<Exchange>,
    /// Where samples share tokens: the rows that each sample's keys and values were copied from.
    key_rows: Option<Lookup>,
    // The rest is of all tokens and this rank's heads.
    attention: Attention,
    qkv: Qkv,
    mixed: Tensor,
    lse: Tensor,
}

impl Attended {
    pub(super) fn new(attention: Attention, qkv: Qkv, keys: &Tokens, run: &mut Run) -> Result<Self> {
        let (exchange, key_rows) = (Exchange::new(&attention, run.tokens, keys), keys.key_rows().cloned());
        let for_each_sample =
            |all: Tensor| key_rows.as_ref().map_or(Ok(all.clone()), |rows| kernels::embedding(&copy_of(&all)?, rows));
        let qkv = Qkv { q: qkv.q, k: for_each_sample(qkv.k)?, v: for_each_sample(qkv.v)? };
        let (attention, qkv) = match &exchange {
            Some(exchange) => (exchange.narrow(attention)?, exchange.spread_inputs(qkv)?),
            None => (attention, qkv),
        };
        let (mixed, lse) = match run.kept.next().zip(run.kept.next()) {
            Some((mixed, lse)) => (mixed.clone(), lse.clone()),
            // With more ranks than heads, some have no columns.
            None if attention.heads == 0 => (qkv.q.clone(), qkv.q.clone()),
            // No backward follows.
            None if let Some(caching) = &keys.caching => (caching.attend(&attention, &qkv, run.place)?, qkv.q.clone()),
            None => attention.forward(&qkv)?,
        };
        Ok(Self { output: None, exchange, key_rows, attention, qkv, mixed, lse })
    }

    /// Of this rank's tokens and all heads.
    pub(super) fn output(&mut self, run: &Run) -> Result<Tensor> {
        let Some(exchange) = &self.exchange else { return Ok(self.mixed.clone()) };
        let output = self.output.take().map_or_else(|| exchange.collect_output(&self.mixed), Ok)?;
        // After a first run, ranks that share are spared this copy, for one more all-to-all in the backward.
        self.output = run.is_second.then(|| output.clone());
        Ok(output)
    }

    pub(super) fn finish(&mut self, out: &Linear, residual: Option<&Tensor>, run: &Run) -> Result<Tensor> {
        Ok(out.forward_onto(&self.output(run)?, residual, &run.keys)?.0)
    }

    /// All that a second run needs to skip the attention.
    pub(super) fn into_kept(self) -> Vec<Tensor> {
        vec![self.mixed, self.lse]
    }

    /// From the gradient of `out`'s result. Overwrites `grads`, and returns the gradient of the bias or the sinks.
    pub(super) fn backward(mut self, out: &Linear, dy: &Tensor, grads: &Qkv, run: &Run) -> Result<Option<Tensor>> {
        let d_output = out.backward(&self.output(run)?, dy, &run.keys)?;
        self.backward_from(d_output, grads)
    }

    /// The same from the gradient of its own output.
    pub(super) fn backward_from(self, d_output: Tensor, grads: &Qkv) -> Result<Option<Tensor>> {
        let Self { output, exchange, key_rows, attention, qkv, mixed, lse } = self;
        drop(output);
        let like = |of: &Tensor| kernels::empty(of.shape(), of.dtype(), of.device());
        if let Some(rows) = key_rows {
            let each = Qkv { q: grads.q.clone(), k: like(&qkv.k)?, v: like(&qkv.v)? };
            let d_sinks = attention.backward(&qkv, &mixed, &lse, &d_output, &each)?;
            for (each, out) in [(&each.k, &grads.k), (&each.v, &grads.v)] {
                let sums = Target { tensor: empty_like(out, out.dim(0)?, out.dim(1)?)?, accumulate: false };
                kernels::embedding_backward(each, &rows, None, &sums).and_then(|()| write_rows(&sums.tensor, out))?;
            }
            return Ok(d_sinks);
        }
        let Some(exchange) = exchange else { return attention.backward(&qkv, &mixed, &lse, &d_output, grads) };
        let d_mixed = exchange.spread_output(d_output)?;
        let own = Qkv { q: like(&qkv.q)?, k: like(&qkv.k)?, v: like(&qkv.v)? };
        let d_bias =
            if attention.heads == 0 { None } else { attention.backward(&qkv, &mixed, &lse, &d_mixed, &own)? };
        drop((qkv, mixed, d_mixed));
        exchange.collect_inputs(own, grads)?;
        d_bias.map(|own| exchange.among_all_heads(&own)).transpose()
    }
}
