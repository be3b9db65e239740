//! SiLU of a short causal convolution of each channel, within each sample.

use candle_core::{DType, Result, Tensor, bail};

use crate::runs::{NO_SAMPLE, Runs};
use crate::sum_rows::sum_rows;
use crate::{Activation, Target, activate, activate_backward, check, cpu, empty, host};

const OP: &str = "convolve";

/// The operands.
#[derive(Clone, Copy, Debug)]
pub struct Convolution<'a> {
    /// `[tokens, channels]`.
    pub x: &'a Tensor,
    /// `[channels, taps]`. The last tap is the token's own.
    pub weight: &'a Tensor,
    /// How the tokens divide into samples.
    pub runs: &'a Runs,
}

impl Convolution<'_> {
    /// The most taps. `cuda/convolution.cu` keeps so many rows in registers.
    pub const MAX_TAPS: usize = 4;

    /// The result, in the shape of `x`.
    pub fn forward(&self) -> Result<Tensor> {
        let _span = crate::profile::op(OP);
        self.check()?;
        #[cfg(feature = "cuda")]
        if let Some(gpu) = crate::cuda::Gpu::of(self.x.device())? {
            return self.launch(&gpu, OP, None, None);
        }
        activate(&self.sums(self.x, false)?, Activation::Silu, false)
    }

    /// The gradient of `x`. It may overwrite `dy`.
    pub fn backward(&self, dy: &Tensor, weight_grad: Option<&Target>) -> Result<Tensor> {
        let _span = crate::profile::op("convolve_backward");
        let (Self { x, weight, .. }, (width, taps)) = (self, self.check()?);
        check::like(OP, "dy", dy, x.dims(), x)?;
        weight_grad
            .map_or(Ok(()), |own| check::flat(OP, "the weight's gradient", &own.tensor, weight.elem_count(), x))?;
        #[cfg(feature = "cuda")]
        if let Some(gpu) = crate::cuda::Gpu::of(x.device())? {
            return self.launch(&gpu, "convolve_backward", Some(dy), weight_grad);
        }
        let d_sums = activate_backward(&self.sums(x, false)?, dy, Activation::Silu, false)?;
        if let Some(target) = weight_grad {
            let (x, grads, opened) =
                (host::span::<f32>(x)?, host::span::<f32>(&d_sums)?, host::span(&self.runs.opened)?);
            let mut sums = vec![0.0; width * taps];
            for (token, grads) in grads.chunks(width).enumerate() {
                for (tap, other) in reach(&opened, token, taps, false) {
                    let terms = grads.iter().zip(cpu::row(&x, width, other));
                    sums[tap..].iter_mut().step_by(taps).zip(terms).for_each(|(sum, (grad, x))| *sum += grad * x);
                }
            }
            sum_rows(&cpu::tensor(sums, (1, width * taps))?, target)?;
        }
        self.sums(&d_sums, true)
    }

    fn check(&self) -> Result<(usize, usize)> {
        check::compute_type(OP, self.x)?;
        let ((_, width), taps) = (check::matrix(OP, "x", self.x)?, self.weight.dim(1)?);
        if !(1..=Self::MAX_TAPS).contains(&taps) || width == 0 {
            bail!("{OP}: it takes some channels and from 1 to {} taps, not {width} and {taps}", Self::MAX_TAPS)
        }
        check::like(OP, "the weight", self.weight, &[width, taps], self.x)?;
        self.runs.check(OP, "x", self.x).map(|_| (width, taps))
    }

    /// On the CPU: the convolution of `rows`, or if `is_transposed` its gradient.
    fn sums(&self, rows: &Tensor, is_transposed: bool) -> Result<Tensor> {
        let ((width, taps), out) = (self.weight.dims2()?, empty(rows.shape(), DType::F32, rows.device())?);
        let (weight, rows) = (self.weight.t()?.to_vec2::<f32>()?, &*host::span::<f32>(rows)?);
        let opened = &*host::span(&self.runs.opened)?;
        host::write(&out, |out| {
            cpu::for_rows(out, width, |token, sums: &mut [f32]| {
                sums.fill(0.0);
                for (tap, other) in reach(opened, token, taps, is_transposed) {
                    let terms = weight[tap].iter().zip(cpu::row(rows, width, other));
                    sums.iter_mut().zip(terms).for_each(|(sum, (weight, x))| *sum += weight * x);
                }
            })
        })?;
        Ok(out)
    }

    #[cfg(feature = "cuda")]
    fn launch(&self, gpu: &crate::cuda::Gpu, op: &str, dy: Option<&Tensor>, target: Option<&Target>) -> Result<Tensor> {
        use crate::cuda::{Grid, address, address_or_null};
        const STRIP: usize = 32;
        let (Self { x, weight, runs }, (tokens, width), taps) = (*self, self.x.dims2()?, self.weight.dim(1)?);
        let packed = width.is_multiple_of(4) && (address(x)? | address_or_null(dy)?) % 16 == 0;
        let blocks = [tokens.div_ceil(STRIP), width.div_ceil(if packed { 4 * 128 } else { 128 }), 1];
        let out = empty(x.shape(), x.dtype(), x.device())?;
        let partials = target.map(|_| empty((blocks[0], width * taps), DType::F32, x.device())).transpose()?;
        gpu.kernel("convolution", op, [x]).launch(
            Grid { blocks, threads: 128, shared_bytes: 0 },
            &[x, weight, &runs.opened, &dy, &out, &partials.as_ref(), &tokens, &width, &taps, &packed],
        )?;
        partials.zip(target).map_or(Ok(()), |(partials, target)| sum_rows(&partials, target)).map(|()| out)
    }
}

/// Each tap, with the token of the same sample that `token` reads through it, or if `is_later` that reads `token`.
fn reach(opened: &[u32], token: usize, taps: usize, is_later: bool) -> impl Iterator<Item = (usize, usize)> {
    let is_joined =
        move |&step: &usize| step == 0 || opened[if is_later { token + step } else { token + 1 - step }] == NO_SAMPLE;
    (0..taps)
        .take_while(is_joined)
        .map(move |step| (taps - 1 - step, if is_later { token + step } else { token - step }))
}

/// [`Convolution::forward`] of one sample.
pub fn twin(x: &Tensor, weight: &Tensor) -> Result<Tensor> {
    let (tokens, taps) = (x.dim(0)?, weight.dim(1)?);
    let padded = x.pad_with_zeros(0, taps - 1, 0)?;
    let term = |tap| padded.narrow(0, tap, tokens)?.broadcast_mul(&weight.narrow(1, tap, 1)?.t()?);
    crate::activation::twin(&(1..taps).try_fold(term(0)?, |sum, tap| sum + term(tap)?)?, Activation::Silu, false)
}
