//! RWKV-4's recurrence: each channel's mean of the values so far, weighted by their keys and their age.
//!
//! With `w = -exp(decay)` and `u = first`, and sums that start from zero:
//!
//! ```text
//! y       = (values + exp(u + k) v) / (weights + exp(u + k))
//! values  = exp(w) values  + exp(k) v
//! weights = exp(w) weights + exp(k)
//! ```
//!
//! Keys are not bounded, so a state holds both sums divided by `exp(scale)`, and then the scale. No result depends on
//! the choice of scale, so a state's gradient is that of the two scaled sums alone.

use candle_core::{DType, Result, Tensor};
use rayon::prelude::*;

use crate::sum_rows::sum_rows;
use crate::{Runs, Target, check, cpu, host};

/// The operands of the recurrence.
#[derive(Clone, Copy, Debug)]
pub struct Wkv<'a> {
    /// `[width]`.
    pub decay: &'a Tensor,
    /// `[width]`: what a token's own key gains.
    pub first: &'a Tensor,
    /// `[tokens, width]`.
    pub k: &'a Tensor,
    /// `[tokens, width]`.
    pub v: &'a Tensor,
    /// f32 `[samples, 3, width]`: what earlier tokens have left, if there are any.
    pub state: Option<&'a Tensor>,
    /// How the tokens divide into samples.
    pub runs: &'a Runs,
}

impl Wkv<'_> {
    /// The means, and the state after each sample's last token.
    pub fn forward(&self) -> Result<(Tensor, Tensor)> {
        let _span = crate::profile::op("wkv");
        let (samples, width) = self.check("wkv")?;
        #[cfg(feature = "cuda")]
        if let Some(gpu) = crate::cuda::Gpu::of(self.k.device())? {
            return cuda::forward(&gpu, self, samples, width);
        }
        let (mut y, mut states) = (vec![0.0; self.k.elem_count()], self.first_states(samples, width)?);
        self.on_host(|channels| {
            let tasks = (channels, self.runs.split(&mut y, width), states.par_chunks_mut(3 * width));
            tasks.into_par_iter().for_each(|(channels, y, state)| {
                cpu::vectorised(
                    #[inline(always)]
                    || channels.forward(state, y),
                )
            })
        })?;
        Ok((cpu::tensor(y, self.k.shape())?, cpu::tensor(states, (samples, 3, width))?))
    }

    /// The gradients of `k`, of `v` and of the first state, from those of the means and of the last state. A state's
    /// gradient is f32 `[samples, 2, width]`. `targets` take those of `decay` and `first`, summed in a fixed order.
    pub fn backward(&self, dy: &Tensor, d_last: Option<&Tensor>, targets: [Option<&Target>; 2]) -> Result<[Tensor; 3]> {
        const OP: &str = "wkv_backward";
        let _span = crate::profile::op(OP);
        let (samples, width) = self.check(OP)?;
        check::like(OP, "dy", dy, self.k.dims(), self.k)?;
        d_last.map_or(Ok(()), |d_last| self.check_state(OP, "the state's gradient", d_last, &[samples, 2, width]))?;
        for target in targets.into_iter().flatten() {
            check::gradient(OP, "a vector's gradient", &target.tensor, &[width], self.k)?;
        }
        let [dk, dv, d_state, d_decay, d_first] = self.gradients(dy, d_last, samples, width)?;
        for (partials, target) in [d_decay, d_first].iter().zip(targets) {
            target.map_or(Ok(()), |target| sum_rows(partials, target))?;
        }
        Ok([dk, dv, d_state])
    }

    /// As [`backward`](Self::backward) returns them, and then partial sums of the gradients of `decay` and `first`.
    fn gradients(&self, dy: &Tensor, d_last: Option<&Tensor>, samples: usize, width: usize) -> Result<[Tensor; 5]> {
        #[cfg(feature = "cuda")]
        if let Some(gpu) = crate::cuda::Gpu::of(self.k.device())? {
            return cuda::backward(&gpu, self, dy, d_last, samples, width);
        }
        let (dy, mut states) = (&*host::span::<f32>(dy)?, self.first_states(samples, width)?);
        let mut d_state = d_last.map_or(Ok(vec![0.0; samples * 2 * width]), |d| host::read(d, <[f32]>::to_vec))?;
        let [mut dk, mut dv] = [(); 2].map(|()| vec![0.0; dy.len()]);
        let [mut d_decay, mut d_first] = [(); 2].map(|()| vec![0.0; samples * width]);
        self.on_host(|channels| {
            let of_tokens = (self.runs.split(&mut dk, width), self.runs.split(&mut dv, width));
            let of_states = (states.par_chunks_mut(3 * width), d_state.par_chunks_mut(2 * width));
            let of_vectors = (d_decay.par_chunks_mut(width), d_first.par_chunks_mut(width));
            (channels, of_tokens, of_states, of_vectors).into_par_iter().for_each(
                |(channels, (dk, dv), (state, d_state), (d_decay, d_first))| {
                    cpu::vectorised(
                        #[inline(always)]
                        || channels.backward(state, &dy[channels.offset..], [dk, dv, d_state, d_decay, d_first]),
                    )
                },
            )
        })?;
        let (of_tokens, of_samples) = (|d| cpu::tensor(d, self.k.shape()), |d| cpu::tensor(d, (samples, width)));
        let d_state = cpu::tensor(d_state, (samples, 2, width))?;
        Ok([of_tokens(dk)?, of_tokens(dv)?, d_state, of_samples(d_decay)?, of_samples(d_first)?])
    }

    fn check(&self, op: &str) -> Result<(usize, usize)> {
        let Self { decay, first, k, v, state, runs } = *self;
        let ((_, width), samples) = (check::with_row(op, k, decay)?, runs.check(op, "k", k)?);
        check::like(op, "v", v, k.dims(), k)?;
        check::like(op, "first", first, &[width], k)?;
        state.map_or(Ok(()), |state| self.check_state(op, "the state", state, &[samples, 3, width]))?;
        Ok((samples, width))
    }

    fn check_state(&self, op: &str, name: &str, state: &Tensor, dims: &[usize]) -> Result<()> {
        check::typed(op, name, state, &[DType::F32], self.k)?;
        check::like(op, name, state, dims, state)
    }

    fn first_states(&self, samples: usize, width: usize) -> Result<Vec<f32>> {
        let fresh = || Ok([0.0, 0.0, -1e30].map(|value| vec![value; width]).concat().repeat(samples));
        self.state.map_or_else(fresh, |state| host::read(state, <[f32]>::to_vec))
    }

    /// Calls `work` with each sample's inputs.
    fn on_host(&self, work: impl FnOnce(Vec<Channels>)) -> Result<()> {
        let w: Vec<f32> = host::span::<f32>(self.decay)?.iter().map(|decay| -decay.exp()).collect();
        let [u, k, v] = [self.first, self.k, self.v].map(host::span::<f32>);
        let (w, u, k, v) = (&w[..], &*u?, &*k?, &*v?);
        let mut end = 0;
        let of_sample = |length: &usize| {
            let offset = end;
            end += length * w.len();
            Channels { w, u, k: &k[offset..end], v: &v[offset..end], offset }
        };
        work(self.runs.lengths.iter().map(of_sample).collect());
        Ok(())
    }
}

/// One sample's inputs on the CPU. The loops run over the channels of a token, so that they vectorise.
struct Channels<'a> {
    w: &'a [f32],
    u: &'a [f32],
    k: &'a [f32],
    v: &'a [f32],
    /// Of the sample's first element in the batch.
    offset: usize,
}

/// What a state whose scale has moved by `shift` and a token count for in a sum, and the scale that both are under.
#[inline(always)]
fn shares(scale: f32, shift: f32, exponent: f32) -> (f32, f32, f32) {
    let top = if scale + shift > exponent { scale + shift } else { exponent };
    // In this order, what the sum above loses to rounding stays in the state: a slow decay is not rounded away.
    (cpu::exp((scale - top) + shift), cpu::exp(exponent - top), top)
}

/// The first `N` rows of a matrix.
#[inline(always)]
fn rows_mut<const N: usize>(mut matrix: &mut [f32], width: usize) -> [&mut [f32]; N] {
    [(); N].map(|()| {
        let (row, rest) = std::mem::take(&mut matrix).split_at_mut(width);
        matrix = rest;
        row
    })
}

impl Channels<'_> {
    #[inline(always)]
    fn advance(&self, state: &mut [f32], token: usize) {
        let width = self.w.len();
        let ([values, weights, scale], k, v) =
            (rows_mut(state, width), cpu::row(self.k, width, token), cpu::row(self.v, width, token));
        for at in 0..width {
            let (past, own, top) = shares(scale[at], self.w[at], k[at]);
            (values[at], weights[at], scale[at]) = (past * values[at] + own * v[at], past * weights[at] + own, top);
        }
    }

    #[inline(always)]
    fn forward(&self, state: &mut [f32], y: &mut [f32]) {
        let width = self.w.len();
        for (token, y) in y.chunks_exact_mut(width).enumerate() {
            let ([values, weights, scale], k, v) =
                (rows_mut(state, width), cpu::row(self.k, width, token), cpu::row(self.v, width, token));
            for at in 0..width {
                let (past, own, _) = shares(scale[at], 0.0, self.u[at] + k[at]);
                y[at] = (past * values[at] + own * v[at]) / (past * weights[at] + own);
            }
            self.advance(state, token);
        }
    }

    /// Runs the recurrence again for the state before each token, and then goes back through them.
    #[inline(always)]
    fn backward(&self, state: &mut [f32], dy: &[f32], [dk, dv, d_state, dw, du]: [&mut [f32]; 5]) {
        let width = self.w.len();
        let mut history = Vec::with_capacity(3 * self.k.len());
        for token in 0..self.k.len() / width {
            history.extend_from_slice(state);
            self.advance(state, token);
        }
        let [d_values, d_weights] = rows_mut(d_state, width);
        for (token, state) in history.chunks_exact_mut(3 * width).enumerate().rev() {
            let [values, weights, scale] = rows_mut(state, width);
            let [k, v, dy] = [self.k, self.v, dy].map(|matrix| cpu::row(matrix, width, token));
            let (dk, dv) = (&mut dk[token * width..][..width], &mut dv[token * width..][..width]);
            for at in 0..width {
                let (past, own, _) = shares(scale[at], 0.0, self.u[at] + k[at]);
                let (kept, added, _) = shares(scale[at], self.w[at], k[at]);
                let total = past * weights[at] + own;
                let (y, grad) = ((past * values[at] + own * v[at]) / total, dy[at] / total);
                let d_bonus = grad * own * (v[at] - y);
                dk[at] = d_bonus + added * (d_values[at] * v[at] + d_weights[at]);
                dv[at] = grad * own + d_values[at] * added;
                du[at] += d_bonus;
                dw[at] += kept * (d_values[at] * values[at] + d_weights[at] * weights[at]);
                d_values[at] = d_values[at] * kept + grad * past;
                d_weights[at] = d_weights[at] * kept - grad * past * y;
            }
        }
        dw.iter_mut().zip(self.w).for_each(|(dw, w)| *dw *= w);
    }
}

/// The means of one whole sample, as a softmax over the tokens so far.
pub fn twin(decay: &Tensor, first: &Tensor, k: &Tensor, v: &Tensor) -> Result<Tensor> {
    let (w, tokens) = (decay.exp()?.neg()?, k.dim(0)?);
    let mean_at = |token: usize| {
        let bias =
            |earlier: usize| if earlier == token { Ok(first.clone()) } else { &w * (token - 1 - earlier) as f64 };
        let scores =
            (Tensor::stack(&(0..=token).map(bias).collect::<Result<Vec<_>>>()?, 0)? + k.narrow(0, 0, token + 1)?)?;
        let weights = scores.broadcast_sub(&scores.detach().max_keepdim(0)?)?.exp()?;
        (&weights * v.narrow(0, 0, token + 1)?)?.sum(0)? / weights.sum(0)?
    };
    Tensor::stack(&(0..tokens).map(mean_at).collect::<Result<Vec<_>>>()?, 0)
}

#[cfg(feature = "cuda")]
mod cuda {
    use super::*;
    use crate::cuda::{Argument, Gpu, Grid, address, address_or_null};
    use crate::empty;

    /// `Inputs` of `cuda/wkv.cu`.
    #[repr(C)]
    struct Inputs {
        addresses: [u64; 6],
        samples: usize,
        width: usize,
    }

    impl Argument for Inputs {}

    /// `GROUP` and `PARTS` of `cuda/wkv.cu`: the tokens that share a kept state, and the warps that share a sample.
    const GROUP: usize = 8;
    const PARTS: usize = 16;

    fn prepare(wkv: &Wkv, samples: usize, width: usize) -> Result<(Inputs, Grid)> {
        let [decay, first, k, v, starts] = [wkv.decay, wkv.first, wkv.k, wkv.v, &wkv.runs.starts].map(address);
        let addresses = [decay?, first?, k?, v?, address_or_null(wkv.state)?, starts?];
        Ok((Inputs { addresses, samples, width }, Grid::new(samples * width.div_ceil(32), 32 * PARTS)))
    }

    pub fn forward(gpu: &Gpu, wkv: &Wkv, samples: usize, width: usize) -> Result<(Tensor, Tensor)> {
        let ((inputs, grid), k) = (prepare(wkv, samples, width)?, wkv.k);
        let (y, state) =
            (empty(k.shape(), k.dtype(), k.device())?, empty((samples, 3, width), DType::F32, k.device())?);
        gpu.kernel("wkv", "wkv", [k]).launch(grid, &[&inputs, &y, &state])?;
        Ok((y, state))
    }

    pub fn backward(
        gpu: &Gpu,
        wkv: &Wkv,
        dy: &Tensor,
        d_last: Option<&Tensor>,
        samples: usize,
        width: usize,
    ) -> Result<[Tensor; 5]> {
        let ((inputs, grid), k) = (prepare(wkv, samples, width)?, wkv.k);
        let (like_k, wide) =
            (|| empty(k.shape(), k.dtype(), k.device()), |dims: &[usize]| empty(dims, DType::F32, k.device()));
        let history = wide(&[k.dim(0)? / GROUP + samples, 3, width])?;
        let partials = || wide(&[samples * PARTS, width]);
        let grads = [like_k()?, like_k()?, wide(&[samples, 2, width])?, partials()?, partials()?];
        let [dk, dv, d_state, d_decay, d_first] = &grads;
        let kernel = gpu.kernel("wkv", "wkv_backward", [k]);
        kernel.launch(grid, &[&inputs, dy, &d_last, &history, dk, dv, d_state, d_decay, d_first])?;
        Ok(grads)
    }
}
