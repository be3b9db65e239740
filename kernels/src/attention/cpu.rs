//! Attention on the CPU.
//!
//! A task takes one head of one sample, a block of queries at a time against all the keys that the block sees. Tasks
//! return their results, which are gathered in a fixed order: the bits do not depend on the number of threads.

use std::ops::Range;

use candle_core::{DType, Device, Result, Tensor};
use rayon::prelude::*;

use super::matrix::Matrix;
use super::{Attention, OP, Qkv, Saved, mask_column};
use crate::cpu::{dot, exp, max_of, sum_of, tanh, vectorised};
use crate::dropout::{keeps, row_seed};
use crate::{check, empty, host};

const QUERY_BLOCK: usize = 64;
/// Below this many multiplications, handing work to other threads costs more than it saves.
const THREADED_WORK: usize = 1 << 19;

pub(super) fn forward(attention: &Attention, qkv: &Qkv) -> Result<(Tensor, Tensor)> {
    let results = run(attention, qkv, |head| head.forward())?;
    let output = empty(&attention.output_dims(), DType::F32, &Device::Cpu)?;
    let (heads, tokens) = (attention.heads, attention.queries.tokens());
    gather(attention, &output, 1, |task| &results[task].0)?;
    let by_head = (0..heads).flat_map(|head| results.iter().skip(head).step_by(heads));
    let lse: Vec<f32> = by_head.flat_map(|(_, lse)| lse).copied().collect();
    Ok((output, Tensor::from_vec(lse, (heads, tokens), &Device::Cpu)?))
}

pub(super) fn backward(attention: &Attention, saved: &Saved, grads: &Qkv) -> Result<Option<Tensor>> {
    let results = {
        let (output, d_output) = (host::span(saved.output)?, host::span(saved.d_output)?);
        let (output, d_output) = (matrix(&output, saved.output)?, matrix(&d_output, saved.d_output)?);
        let lse = host::span::<f32>(saved.lse)?;
        run(attention, saved.qkv, |head| {
            let lse = &lse[head.index * attention.queries.tokens()..][head.queries.clone()];
            let own = |all| Matrix::part(all, head.queries.clone(), columns(attention.value_dim, head.index));
            head.backward(own(output), own(d_output), lse)
        })?
    };
    gather(attention, &grads.q, 1, |task| &results[task].q)?;
    gather(attention, &grads.k, attention.group(), |task| &results[task].k)?;
    gather(attention, &grads.v, attention.group(), |task| &results[task].v)?;
    let Some(bias) = attention.bias.as_ref().or(attention.sinks.as_ref()) else { return Ok(None) };
    let mut sums = vec![0.0; bias.elem_count()];
    for (task, result) in results.iter().enumerate() {
        let own = &mut sums[task % attention.heads * result.bias.len()..];
        own.iter_mut().zip(&result.bias).for_each(|(sum, part)| *sum += part);
    }
    Tensor::from_vec(sums.into_iter().map(|sum| sum as f32).collect(), bias.shape(), &Device::Cpu).map(Some)
}

fn matrix<'a>(data: &'a [f32], tensor: &Tensor) -> Result<Matrix<'a>> {
    let rows = check::rows(OP, "an operand", tensor)?;
    Ok(Matrix::new(data, rows.count, rows.width, rows.stride))
}

fn columns(dim: usize, head: usize) -> Range<usize> {
    head * dim..(head + 1) * dim
}

/// The result of `work` for each sample and head, in that order.
fn run<R: Send>(attention: &Attention, qkv: &Qkv, work: impl Fn(&Head) -> R + Sync) -> Result<Vec<R>> {
    let (q, k, v) = (host::span(&qkv.q)?, host::span(&qkv.k)?, host::span(&qkv.v)?);
    let (q, k, v) = (matrix(&q, &qkv.q)?, matrix(&k, &qkv.k)?, matrix(&v, &qkv.v)?);
    let bias = attention.bias.as_ref().map(Tensor::to_vec2::<f32>).transpose()?;
    let sinks = attention.sinks.as_ref().map(Tensor::to_vec2::<f32>).transpose()?;
    let mut seeds = Vec::new();
    if let Some(dropout) = &attention.dropout {
        host::read(&dropout.token_keys, |keys| seeds.extend(keys.iter().map(|&key| row_seed(key, dropout.place))))?;
    }
    let task = |task: usize| {
        let (sample, index) = (task / attention.heads, task % attention.heads);
        let (queries, keys) = (attention.queries.range(sample), attention.keys.range(sample));
        let kv_head = index / attention.group();
        work(&Head {
            attention,
            index,
            key_len: keys.len(),
            q: q.part(queries.clone(), columns(attention.head_dim, index)),
            k: k.part(keys.clone(), columns(attention.head_dim, kv_head)),
            v: v.part(keys, columns(attention.value_dim, kv_head)),
            sink: sinks.as_ref().map(|sinks| sinks[index][0]),
            bias: bias.as_ref().map_or(&[], |bias| &bias[index]),
            seeds: seeds.get(queries.clone()).unwrap_or_default(),
            queries,
        })
    };
    let samples = attention.queries.samples();
    let tasks = 0..samples * attention.heads;
    if qkv.q.elem_count().saturating_mul(attention.keys.tokens()) <= THREADED_WORK * samples {
        return Ok(tasks.map(task).collect());
    }
    Ok(tasks.into_par_iter().with_max_len(1).map(task).collect())
}

/// Writes the tasks' results, each of one head, to `out`, each head of which is the sum of `group` tasks.
fn gather<'a>(attention: &Attention, out: &Tensor, group: usize, result: impl Fn(usize) -> &'a [f32]) -> Result<()> {
    let (stride, dim) = (check::rows(OP, "a result", out)?.stride, out.dim(1)? * group / attention.heads);
    host::write_span(out, |out: &mut [f32]| {
        let mut rows = out.chunks_mut(stride);
        for first_task in (0..attention.queries.samples()).map(|sample| sample * attention.heads) {
            for (token, row) in (0..result(first_task).len() / dim).zip(&mut rows) {
                for (head, out) in (0..attention.heads).step_by(group).zip(row.chunks_exact_mut(dim)) {
                    let part = |member: usize| &result(first_task + head + member)[token * dim..][..dim];
                    out.copy_from_slice(part(0));
                    for member in 1..group {
                        out.iter_mut().zip(part(member)).for_each(|(sum, value)| *sum += value);
                    }
                }
            }
        }
    })
}

/// One head of one sample.
struct Head<'a> {
    attention: &'a Attention,
    index: usize,
    queries: Range<usize>,
    key_len: usize,
    q: Matrix<'a>,
    k: Matrix<'a>,
    v: Matrix<'a>,
    sink: Option<f32>,
    /// Empty without a bias.
    bias: &'a [f32],
    /// Each query's row of the dropout mask; empty without dropout.
    seeds: &'a [u32],
}

struct HeadGrads {
    q: Vec<f32>,
    k: Vec<f32>,
    v: Vec<f32>,
    /// Or the sink's.
    bias: Vec<f64>,
}

impl Head<'_> {
    /// The output and the log-sum-exp.
    fn forward(&self) -> (Vec<f32>, Vec<f32>) {
        let (len, dim) = (self.queries.len(), self.attention.value_dim);
        let (mut output, mut lse) = (vec![0.0; len * dim], vec![0.0; len]);
        let mut scores = vec![0.0; QUERY_BLOCK.min(len) * self.key_len];
        for (rows, keys) in self.blocks() {
            let (q, k, v) = (self.q.rows(rows.clone()), self.k.rows(keys.clone()), self.v.rows(keys.clone()));
            q.times(k.t(), self.attention.scale, &mut scores, false);
            for (query, row) in rows.clone().zip(scores.chunks_exact_mut(keys.len())) {
                vectorised(
                    #[inline(always)]
                    || {
                        let (seen, row) = self.bias_and_mask(query, &keys, row);
                        let max = max_of(row, |score| score).max(self.sink.unwrap_or(f32::NEG_INFINITY));
                        row.iter_mut().for_each(|score| *score = exp(*score - max));
                        let sum = sum_of(row, f64::from) as f32 + self.sink.map_or(0.0, |sink| exp(sink - max));
                        let share = 1.0 / sum;
                        row.iter_mut().for_each(|weight| *weight *= share);
                        self.drop_out(query, seen.start, row);
                        lse[query] = max + sum.ln();
                    },
                );
            }
            let weights = Matrix::new(&scores, rows.len(), keys.len(), keys.len());
            weights.times(v, 1.0, &mut output[rows.start * dim..], false);
        }
        (output, lse)
    }

    fn backward(&self, output: Matrix, d_output: Matrix, lse: &[f32]) -> HeadGrads {
        let (len, dim, scale) = (self.queries.len(), self.attention.head_dim, self.attention.scale);
        let (value_dim, inverse_cap) = (self.attention.value_dim, self.attention.cap.map_or(0.0, f32::recip));
        let [q, k, v] = [len * dim, self.key_len * dim, self.key_len * value_dim].map(|len| vec![0.0; len]);
        let mut grads = HeadGrads { q, k, v, bias: vec![0.0; self.bias.len() + usize::from(self.sink.is_some())] };
        let mut scores = vec![0.0; QUERY_BLOCK.min(len) * self.key_len];
        let mut d_scores = scores.clone();
        for (rows, keys) in self.blocks() {
            let (q, k, v) = (self.q.rows(rows.clone()), self.k.rows(keys.clone()), self.v.rows(keys.clone()));
            q.times(k.t(), scale, &mut scores, false);
            d_output.rows(rows.clone()).times(v.t(), 1.0, &mut d_scores, false);
            let both = scores.chunks_exact_mut(keys.len()).zip(d_scores.chunks_exact_mut(keys.len()));
            for (query, (row, d_row)) in rows.clone().zip(both) {
                vectorised(
                    #[inline(always)]
                    || {
                        let (seen, row) = self.bias_and_mask(query, &keys, row);
                        let d_row = keep_only(d_row, &keys, &seen);
                        self.drop_out(query, seen.start, d_row);
                        let (lse, delta) = (lse[query], dot(output.row(query), d_output.row(query)));
                        for (score, grad) in row.iter_mut().zip(&mut *d_row) {
                            let tanh = *score * inverse_cap;
                            *score = exp(*score - lse);
                            *grad = *score * (*grad - delta) * (1.0 - tanh * tanh);
                        }
                        self.drop_out(query, seen.start, row);
                        match self.sink {
                            Some(sink) => grads.bias[0] -= f64::from(exp(sink - lse) * delta),
                            None => self.add_bias_grad(query, &seen, d_row, &mut grads.bias),
                        }
                    },
                );
            }
            let [weights, d_scores] = [&scores, &d_scores].map(|x| Matrix::new(x, rows.len(), keys.len(), keys.len()));
            d_scores.times(k, scale, &mut grads.q[rows.start * dim..], false);
            d_scores.t().times(q, scale, &mut grads.k[keys.start * dim..], true);
            weights.t().times(d_output.rows(rows), 1.0, &mut grads.v[keys.start * value_dim..], true);
        }
        grads
    }

    fn position(&self, query: usize) -> isize {
        (query + self.key_len) as isize - self.queries.len() as isize
    }

    fn visible(&self, query: usize) -> Range<usize> {
        self.attention.visible(self.position(query), self.key_len)
    }

    /// Blocks of the queries that see any key, each with the keys that any of them sees.
    fn blocks(&self) -> impl Iterator<Item = (Range<usize>, Range<usize>)> {
        let len = self.queries.len();
        let first = (0..len).find(|&query| !self.visible(query).is_empty()).unwrap_or(len);
        (first..len).step_by(QUERY_BLOCK).map(move |start| {
            let end = len.min(start + QUERY_BLOCK);
            (start..end, self.visible(start).start..self.visible(end - 1).end)
        })
    }

    /// Zeroes the scores of the `keys` that `query` does not see. Returns the others' keys and final scores.
    #[inline(always)]
    fn bias_and_mask<'r>(
        &self,
        query: usize,
        keys: &Range<usize>,
        row: &'r mut [f32],
    ) -> (Range<usize>, &'r mut [f32]) {
        let seen = self.visible(query);
        let row = keep_only(row, keys, &seen);
        if let Some(cap) = self.attention.cap {
            row.iter_mut().for_each(|score| *score = cap * tanh(*score / cap));
        }
        if let (Some(first), Some(last)) = (self.bias.first(), self.bias.last()) {
            let (near, entry) = self.near(query, &seen);
            row[..near.start].iter_mut().for_each(|score| *score += first);
            row[near.clone()].iter_mut().zip(&self.bias[entry..]).for_each(|(score, bias)| *score += bias);
            row[near.end..].iter_mut().for_each(|score| *score += last);
        }
        (seen, row)
    }

    #[inline(always)]
    fn add_bias_grad(&self, query: usize, seen: &Range<usize>, d_row: &[f32], sums: &mut [f64]) {
        let Some(last) = sums.len().checked_sub(1) else { return };
        let (near, entry) = self.near(query, seen);
        sums[0] += sum_of(&d_row[..near.start], f64::from);
        sums[last] += sum_of(&d_row[near.end..], f64::from);
        sums[entry..].iter_mut().zip(&d_row[near]).for_each(|(sum, &grad)| *sum += f64::from(grad));
    }

    /// The part of `seen` that is within the bias's radius, counted from `seen.start`, and its first entry.
    #[inline(always)]
    fn near(&self, query: usize, seen: &Range<usize>) -> (Range<usize>, usize) {
        let entries = self.bias.len() as isize;
        let first = self.position(query) - entries / 2 - seen.start as isize;
        let [start, end] = [first, first + entries].map(|key| key.clamp(0, seen.len() as isize) as usize);
        (start..end, (-first).clamp(0, entries) as usize)
    }

    #[inline(always)]
    fn drop_out(&self, query: usize, first_key: usize, row: &mut [f32]) {
        let Some(dropout) = &self.attention.dropout else { return };
        let (seed, threshold, scale) = (self.seeds[query], dropout.threshold(), dropout.scale());
        let head = self.attention.first_head + self.index;
        for (offset, value) in row.iter_mut().enumerate() {
            *value *= if keeps(seed, mask_column(head, first_key + offset), threshold) { scale } else { 0.0 };
        }
    }
}

/// Zeroes a row over `keys` outside `seen`, and returns the rest.
#[inline(always)]
fn keep_only<'r>(row: &'r mut [f32], keys: &Range<usize>, seen: &Range<usize>) -> &'r mut [f32] {
    let (start, end) = (seen.start - keys.start, seen.end - keys.start);
    row[..start].fill(0.0);
    row[end..].fill(0.0);
    &mut row[start..end]
}
