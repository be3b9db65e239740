//! The gated delta rule on the CPU, a token at a time.
//!
//! A task takes one head of one sample. Each element of a value has a recurrence of its own, over a vector as long as a
//! key, so a backward can keep that vector for every token.

use std::ops::Range;

use candle_core::{Result, Tensor};
use rayon::prelude::*;

use super::{DeltaRule, Gates, OP, Sizes, States};
use crate::cpu::{self, dot, vectorised};
use crate::{Qkv, Target, check, host};

pub(super) fn convert_gates(rule: &DeltaRule, gates: &Gates, dx: Option<&Tensor>) -> Result<()> {
    let (x, log_rate, bias) =
        (host::span::<f32>(rule.gates)?, host::span::<f32>(rule.log_rate)?, host::span::<f32>(rule.step_bias)?);
    let (heads, mut grads) = (bias.len(), vec![0.0; x.len()]);
    let mut convert = |strengths: &mut [f32], log_decays: &mut [f32]| {
        for (at, (strength, own)) in strengths.iter_mut().zip(log_decays).enumerate() {
            let (head, first) = (at % heads, at + at / heads * heads);
            let (logit, step, rate) = (x[first], x[first + heads] + bias[head], -log_rate[head].exp());
            let log_decay = rate * (step.max(0.0) + (-step.abs()).exp().ln_1p());
            (*strength, *own) = if dx.is_some() {
                (grads[first], grads[first + heads]) =
                    (*strength / (1.0 + logit.exp()), *own * rate / (1.0 + (-step).exp()));
                (grads[first + heads], *own * log_decay)
            } else {
                (1.0 / (1.0 + (-logit).exp()), log_decay)
            };
        }
    };
    host::write(&gates.strengths, |strengths| host::write(&gates.log_decays, |decays| convert(strengths, decays)))??;
    dx.map_or(Ok(()), |dx| host::write(dx, |dx| dx.copy_from_slice(&grads)))
}

pub(super) fn forward(rule: &DeltaRule, sizes: Sizes, gates: &Gates, [before, after]: States) -> Result<Tensor> {
    let Sizes { key_dim, value_dim, .. } = sizes;
    let before = before.map(|state| host::read(state, <[f32]>::to_vec)).transpose()?;
    let results = run(rule, sizes, gates, |task, head| {
        let own = before.as_ref().map(|all| cpu::row(all, value_dim * key_dim, task).to_vec());
        let (mut state, mut out) =
            (own.unwrap_or(vec![0.0; value_dim * key_dim]), vec![0.0; head.decays.len() * value_dim]);
        vectorised(
            #[inline(always)]
            || {
                for (element, state) in state.chunks_mut(key_dim).enumerate() {
                    for token in 0..head.decays.len() {
                        add(head.update(token, element, state), cpu::row(&head.k, key_dim, token), state);
                        out[token * value_dim + element] = dot(state, cpu::row(&head.q, key_dim, token));
                    }
                }
            },
        );
        [out, if after.is_some() { state } else { Vec::new() }]
    })?;
    let states: Vec<f32> = results.iter().flat_map(|[_, state]| state).copied().collect();
    after.map_or(Ok(()), |after| host::write(after, |after| after.copy_from_slice(&states)))?;
    joined(sizes, &results, 0, value_dim)
}

pub(super) fn backward(rule: &DeltaRule, sizes: Sizes, gates: &Gates, d_out: &Tensor, grads: &Qkv) -> Result<Gates> {
    let (d_out, stride) = (&*host::span::<f32>(d_out)?, check::rows(OP, "a gradient", d_out)?.stride);
    let results = run(rule, sizes, gates, |task, head| {
        let d_out = columns(d_out, stride, &head.tokens, task % sizes.heads, sizes.value_dim);
        vectorised(
            #[inline(always)]
            || head.backward(&d_out),
        )
    })?;
    for (which, grad) in [&grads.q, &grads.k, &grads.v].into_iter().enumerate() {
        let all = joined(sizes, &results, which, grad.dim(1)? / sizes.heads)?;
        Target { tensor: grad.clone(), accumulate: false }.store_rows(&all)?;
    }
    Ok(Gates { strengths: joined(sizes, &results, 3, 1)?, log_decays: joined(sizes, &results, 4, 1)? })
}

/// The result of `work` for each sample and head, in that order.
fn run<R: Send>(
    rule: &DeltaRule,
    sizes: Sizes,
    gates: &Gates,
    work: impl Fn(usize, &Head) -> R + Sync,
) -> Result<Vec<R>> {
    let (Qkv { q, k, v }, starts) = (rule.qkv, rule.runs.starts.to_vec1::<u32>()?);
    let view = |tensor| Result::Ok((host::span::<f32>(tensor)?, check::rows(OP, "an operand", tensor)?.stride));
    let views = [view(q)?, view(k)?, view(v)?, view(&gates.strengths)?, view(&gates.log_decays)?];
    let views = views.each_ref().map(|(elements, stride)| (&**elements, *stride));
    let task = |task: usize| {
        let (sample, head) = (task / sizes.heads, task % sizes.heads);
        let tokens = starts[sample] as usize..starts[sample + 1] as usize;
        let own = |which: usize, head, width| columns(views[which].0, views[which].1, &tokens, head, width);
        let [q, k] = [0, 1].map(|which| own(which, head / sizes.group, sizes.key_dim));
        let (v, strengths, decays) = (own(2, head, sizes.value_dim), own(3, head, 1), own(4, head, 1));
        work(task, &Head { sizes, q, k, v, strengths, decays: decays.into_iter().map(f32::exp).collect(), tokens })
    };
    Ok((0..sizes.samples * sizes.heads).into_par_iter().map(task).collect())
}

fn columns(all: &[f32], stride: usize, tokens: &Range<usize>, head: usize, width: usize) -> Vec<f32> {
    tokens.clone().flat_map(|token| &all[token * stride + head * width..][..width]).copied().collect()
}

/// `[tokens, heads * width]`, from one of each task's results.
fn joined<const N: usize>(sizes: Sizes, results: &[[Vec<f32>; N]], which: usize, width: usize) -> Result<Tensor> {
    let mut all = Vec::with_capacity(sizes.tokens * sizes.heads * width);
    for heads in results.chunks(sizes.heads) {
        for token in 0..heads[0][which].len() / width {
            heads.iter().for_each(|head| all.extend(cpu::row(&head[which], width, token)));
        }
    }
    cpu::tensor(all, (sizes.tokens, sizes.heads * width))
}

#[inline(always)]
fn add(factor: f32, terms: &[f32], sums: &mut [f32]) {
    sums.iter_mut().zip(terms).for_each(|(sum, term)| *sum += factor * term);
}

/// A long run of strong decays would leave subnormal numbers, which are slow to multiply.
#[inline(always)]
fn decay(factor: f32, values: &mut [f32]) {
    values.iter_mut().for_each(|value| *value = if (*value * factor).abs() < 1e-30 { 0.0 } else { *value * factor });
}

struct Head {
    sizes: Sizes,
    tokens: Range<usize>,
    q: Vec<f32>,
    k: Vec<f32>,
    v: Vec<f32>,
    strengths: Vec<f32>,
    decays: Vec<f32>,
}

impl Head {
    /// Decays the state, and returns how much of the key is then added to it.
    #[inline(always)]
    fn update(&self, token: usize, element: usize, state: &mut [f32]) -> f32 {
        decay(self.decays[token], state);
        let stored = dot(state, cpu::row(&self.k, state.len(), token));
        self.strengths[token] * (self.v[token * self.sizes.value_dim + element] - stored)
    }

    /// The gradients of the queries, the keys, the values, and the logarithms of the strengths and of the decays.
    #[inline(always)]
    fn backward(&self, d_out: &[f32]) -> [Vec<f32>; 5] {
        let (Sizes { key_dim, value_dim, .. }, len) = (self.sizes, self.tokens.len());
        let [mut dq, mut dk, mut dv, mut d_strengths, mut d_decays, mut decayed, mut updates] =
            [key_dim, key_dim, value_dim, 1, 1, key_dim, 1].map(|width| vec![0.0; len * width]);
        for element in 0..value_dim {
            let (mut state, mut grad) = (vec![0.0; key_dim], vec![0.0; key_dim]);
            for (token, (kept, dq)) in decayed.chunks_mut(key_dim).zip(dq.chunks_mut(key_dim)).enumerate() {
                updates[token] = self.update(token, element, &mut state);
                kept.copy_from_slice(&state);
                add(updates[token], cpu::row(&self.k, key_dim, token), &mut state);
                add(d_out[token * value_dim + element], &state, dq);
            }
            for (token, (state, dk)) in decayed.chunks(key_dim).zip(dk.chunks_mut(key_dim)).enumerate().rev() {
                let (k, at) = (cpu::row(&self.k, key_dim, token), token * value_dim + element);
                add(d_out[at], cpu::row(&self.q, key_dim, token), &mut grad);
                let d_update = dot(&grad, k);
                dv[at] = self.strengths[token] * d_update;
                d_strengths[token] += d_update * updates[token];
                add(updates[token], &grad, dk);
                add(-dv[at], state, dk);
                add(-dv[at], k, &mut grad);
                d_decays[token] += dot(&grad, state);
                decay(self.decays[token], &mut grad);
            }
        }
        [dq, dk, dv, d_strengths, d_decays]
    }
}
