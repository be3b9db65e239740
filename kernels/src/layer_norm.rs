//! Layer normalisation.

use candle_core::{D, Result, Tensor};
use rayon::prelude::*;

use crate::rms_norm::{Backward, check_inputs};
use crate::sum_rows::sum_rows;
use crate::{Target, check, cpu, host};

/// `(x - mean(x)) / sqrt(variance(x) + eps) * weight + bias` over each row, and for the backward pass each row's mean
/// and reciprocal root (f32 `[tokens, 2]`).
pub fn layer_norm(x: &Tensor, weight: &Tensor, bias: &Tensor, eps: f32) -> Result<(Tensor, Tensor)> {
    const OP: &str = "layer_norm";
    let _span = crate::profile::op(OP);
    let (tokens, width) = check_inputs(OP, x, weight)?;
    check::like(OP, "bias", bias, &[width], x)?;
    #[cfg(feature = "cuda")]
    if let Some(gpu) = crate::cuda::Gpu::of(x.device())? {
        return cuda::forward(&gpu, x, weight, bias, eps);
    }
    let (x, weight, bias) = (&*host::span::<f32>(x)?, &*host::span::<f32>(weight)?, &*host::span::<f32>(bias)?);
    let (mut y, mut moments) = (vec![0.0; x.len()], vec![0.0; 2 * tokens]);
    let rows = cpu::task_rows(width);
    let tasks = (x.par_chunks(rows * width), y.par_chunks_mut(rows * width), moments.par_chunks_mut(2 * rows));
    tasks.into_par_iter().for_each(|(x, y, moments)| {
        cpu::vectorised(
            #[inline(always)]
            || {
                for ((x, y), moments) in x.chunks(width).zip(y.chunks_mut(width)).zip(moments.chunks_mut(2)) {
                    let mean = mean_of(x);
                    y.iter_mut().zip(x).for_each(|(y, x)| *y = x - mean);
                    let rstd = (cpu::dot(y, y) / width as f32 + eps).sqrt().recip();
                    moments.copy_from_slice(&[mean, rstd]);
                    for ((y, weight), bias) in y.iter_mut().zip(weight).zip(bias) {
                        *y = *y * rstd * weight + bias;
                    }
                }
            },
        )
    });
    Ok((cpu::tensor(y, (tokens, width))?, cpu::tensor(moments, (tokens, 2))?))
}

/// The gradient of `x`, plus `residual_grad`. `targets` take those of the weight and of the bias, summed in a fixed
/// order.
pub fn layer_norm_backward(
    dy: &Tensor,
    x: &Tensor,
    weight: &Tensor,
    moments: &Tensor,
    residual_grad: Option<&Tensor>,
    targets: [Option<&Target>; 2],
) -> Result<Tensor> {
    const OP: &str = "layer_norm_backward";
    let _span = crate::profile::op(OP);
    let operands = Backward::checked(OP, dy, x, weight, (moments, 2), residual_grad, &targets)?;
    let partials = backward(&operands)?;
    for (partials, target) in partials.iter().zip(targets) {
        target.map_or(Ok(()), |target| sum_rows(partials, target))?;
    }
    Ok(operands.dx)
}

#[inline(always)]
fn mean_of(row: &[f32]) -> f32 {
    (cpu::sum_of(row, f64::from) / row.len() as f64) as f32
}

/// Writes `dx`, and returns partial sums of the weight's and the bias's gradients.
fn backward(operands: &Backward) -> Result<[Tensor; 2]> {
    #[cfg(feature = "cuda")]
    if let Some(gpu) = crate::cuda::Gpu::of(operands.x.device())? {
        return cuda::backward(&gpu, operands);
    }
    let &Backward { dy, x, weight, saved, residual_grad, ref dx, tokens, width } = operands;
    let (dy, x) = (&*host::span::<f32>(dy)?, &*host::span::<f32>(x)?);
    let (weight, moments) = (&*host::span::<f32>(weight)?, &*host::span::<f32>(saved)?);
    let residual = residual_grad.map(host::span::<f32>).transpose()?;
    let (residual, rows) = (residual.as_deref(), cpu::task_rows(width));
    let shape = (tokens.div_ceil(rows), width);
    let [mut of_weight, mut of_bias] = [(); 2].map(|()| vec![0.0; shape.0 * width]);
    host::write(dx, |dx: &mut [f32]| {
        let tasks = (dx.par_chunks_mut(rows * width), of_weight.par_chunks_mut(width), of_bias.par_chunks_mut(width));
        tasks.into_par_iter().enumerate().for_each(|(task, (dx, of_weight, of_bias))| {
            let mut normed = vec![0.0; width];
            cpu::vectorised(
                #[inline(always)]
                || {
                    for (token, dx) in (task * rows..).zip(dx.chunks_mut(width)) {
                        let (dy, x) = (cpu::row(dy, width, token), cpu::row(x, width, token));
                        let (mean, rstd) = (moments[2 * token], moments[2 * token + 1]);
                        for column in 0..width {
                            normed[column] = (x[column] - mean) * rstd;
                            dx[column] = dy[column] * weight[column];
                            of_weight[column] += dy[column] * normed[column];
                            of_bias[column] += dy[column];
                        }
                        let (offset, projection) = (mean_of(dx), cpu::dot(dx, &normed) / width as f32);
                        for (dx, normed) in dx.iter_mut().zip(&normed) {
                            *dx = rstd * (*dx - offset - normed * projection);
                        }
                        if let Some(residual) = residual {
                            dx.iter_mut().zip(cpu::row(residual, width, token)).for_each(|(dx, term)| *dx += term);
                        }
                    }
                },
            )
        })
    })?;
    Ok([cpu::tensor(of_weight, shape)?, cpu::tensor(of_bias, shape)?])
}

/// [`layer_norm`]'s first result.
pub fn twin(x: &Tensor, weight: &Tensor, bias: &Tensor, eps: f32) -> Result<Tensor> {
    crate::rms_norm::twin(&x.broadcast_sub(&x.mean_keepdim(D::Minus1)?)?, weight, eps)?.broadcast_add(bias)
}

#[cfg(feature = "cuda")]
mod cuda {
    use candle_core::DType;

    use super::*;
    use crate::cuda::{Gpu, Grid, Module, PACK, address, address_or_null, kernel, module};
    use crate::empty;

    static KERNELS: Module = module!("layer_norm");

    fn block_a_row(tokens: usize, width: usize) -> Grid {
        Grid::new(tokens, width.div_ceil(PACK).next_multiple_of(32).min(256))
    }

    pub fn forward(gpu: &Gpu, x: &Tensor, weight: &Tensor, bias: &Tensor, eps: f32) -> Result<(Tensor, Tensor)> {
        let (tokens, width) = x.dims2()?;
        let (y, moments) = (empty(x.shape(), x.dtype(), x.device())?, empty((tokens, 2), DType::F32, x.device())?);
        gpu.launch(
            &KERNELS,
            &kernel("layer_norm", [x]),
            block_a_row(tokens, width),
            &[&address(x)?, &address(weight)?, &address(bias)?, &address(&y)?, &address(&moments)?, &eps, &width],
        )?;
        Ok((y, moments))
    }

    pub fn backward(gpu: &Gpu, operands: &Backward) -> Result<[Tensor; 2]> {
        let &Backward { dy, x, weight, saved, residual_grad, ref dx, tokens, width } = operands;
        let (dy, input, moments) = (address(dy)?, address(x)?, address(saved)?);
        gpu.launch(
            &KERNELS,
            &kernel("layer_norm_backward", [x]),
            block_a_row(tokens, width),
            &[&dy, &input, &address(weight)?, &moments, &address_or_null(residual_grad)?, &address(dx)?, &width],
        )?;
        let grid = crate::sum_rows::strips(tokens, width);
        let partials = || empty((grid.blocks[1], width), DType::F32, x.device());
        let (of_weight, of_bias) = (partials()?, partials()?);
        gpu.launch(
            &KERNELS,
            &kernel("layer_norm_sums", [x]),
            grid,
            &[&dy, &input, &moments, &address(&of_weight)?, &address(&of_bias)?, &tokens, &width],
        )?;
        Ok([of_weight, of_bias])
    }
}
