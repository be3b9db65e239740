//! Normalises rows: by their root mean square, or with a bias after removing their mean.

use candle_core::{D, DType, Result, Tensor};
use rayon::prelude::*;

use crate::sum_rows::sum_rows;
use crate::{Target, check, cpu, empty, host};

/// `x / sqrt(mean(x²) + eps) * weight` over each row, and the reciprocal roots (f32 `[tokens]`) for the backward pass.
pub fn rms_norm(x: &Tensor, weight: &Tensor, eps: f32) -> Result<(Tensor, Tensor)> {
    forward::<1>("rms_norm", x, weight, None, eps, 0.0)
}

/// [`rms_norm`] with `shift + weight`, plus any `residual`. The first sum is in f32, since bf16 would round a small
/// weight away.
pub fn shifted_rms_norm(
    x: &Tensor,
    weight: &Tensor,
    eps: f32,
    shift: f32,
    residual: Option<&Tensor>,
) -> Result<(Tensor, Tensor)> {
    forward::<1>("rms_norm", x, weight, residual, eps, shift)
}

/// Its backward, from the first four arguments of [`rms_norm_backward`] and the others.
pub fn shifted_rms_norm_backward(
    operands: [&Tensor; 4],
    shift: f32,
    residual_grad: Option<&Tensor>,
    weight_grad: Option<&Target>,
) -> Result<Tensor> {
    backward("rms_norm_backward", operands, residual_grad, [weight_grad], shift)
}

/// `(x - mean(x)) / sqrt(variance(x) + eps) * weight + bias` over each row, and for the backward pass each row's
/// reciprocal root and mean (f32 `[2 * tokens]`).
pub fn layer_norm(x: &Tensor, weight: &Tensor, bias: &Tensor, eps: f32) -> Result<(Tensor, Tensor)> {
    forward::<2>("layer_norm", x, weight, Some(bias), eps, 0.0)
}

/// The gradient of `x`, plus `residual_grad`. The weight's gradient is summed in a fixed order, in the same pass.
pub fn rms_norm_backward(
    dy: &Tensor,
    x: &Tensor,
    weight: &Tensor,
    rstd: &Tensor,
    residual_grad: Option<&Tensor>,
    weight_grad: Option<&Target>,
) -> Result<Tensor> {
    backward("rms_norm_backward", [dy, x, weight, rstd], residual_grad, [weight_grad], 0.0)
}

/// The same for [`layer_norm`]. `targets` take the gradients of the weight and of the bias.
pub fn layer_norm_backward(
    dy: &Tensor,
    x: &Tensor,
    weight: &Tensor,
    moments: &Tensor,
    residual_grad: Option<&Tensor>,
    targets: [Option<&Target>; 2],
) -> Result<Tensor> {
    backward("layer_norm_backward", [dy, x, weight, moments], residual_grad, targets, 0.0)
}

#[inline(always)]
fn mean_of(row: &[f32]) -> f32 {
    (cpu::sum_of(row, f64::from) / row.len() as f64) as f32
}

/// `N` counts a row's moments, and the vectors: it is 2 where there are a mean and a bias. Otherwise `bias` is a whole
/// matrix to add. `shift` is added to the weight.
pub(crate) fn forward<const N: usize>(
    op: &'static str,
    x: &Tensor,
    weight: &Tensor,
    bias: Option<&Tensor>,
    eps: f32,
    shift: f32,
) -> Result<(Tensor, Tensor)> {
    let _span = crate::profile::op(op);
    let (tokens, width) = check::with_row(op, x, weight)?;
    bias.map_or(Ok(()), |bias| check::like(op, "bias", bias, &x.dims()[N - 1..], x))?;
    #[cfg(feature = "cuda")]
    if let Some(gpu) = crate::cuda::Gpu::of(x.device())? {
        let (y, moments) = (empty(x.shape(), x.dtype(), x.device())?, empty(N * tokens, DType::F32, x.device())?);
        let (mut grid, packed) = cuda::tiling(width, [x, weight].into_iter().chain(bias))?;
        grid.blocks[0] = tokens.div_ceil(2);
        let kernel = gpu.kernel("norm", op, [x]);
        kernel.launch(grid, &[x, weight, &bias, &y, &moments, &eps, &shift, &tokens, &width, &packed])?;
        return Ok((y, moments));
    }
    let residual = bias.filter(|_| N == 1);
    let [x, weight, bias] = [x, weight, bias.unwrap_or(weight)].map(host::span::<f32>);
    let (x, weight, bias, rows) = (&*x?, &*weight?, &*bias?, cpu::task_rows(width));
    let (mut y, mut moments) = (vec![0.0; x.len()], vec![0.0; N * tokens]);
    let tasks = (x.par_chunks(rows * width), y.par_chunks_mut(rows * width), moments.par_chunks_mut(N * rows));
    tasks.into_par_iter().for_each(|(x, y, moments)| {
        cpu::vectorised(
            #[inline(always)]
            || {
                for ((x, y), moments) in x.chunks(width).zip(y.chunks_mut(width)).zip(moments.chunks_mut(N)) {
                    let mean = if N == 2 { mean_of(x) } else { 0.0 };
                    y.iter_mut().zip(x).for_each(|(y, x)| *y = x - mean);
                    let rstd = (cpu::dot(y, y) / width as f32 + eps).sqrt().recip();
                    moments.copy_from_slice(&[rstd, mean][..N]);
                    for ((y, weight), bias) in y.iter_mut().zip(weight).zip(bias) {
                        *y = if N == 2 { *y * rstd * weight + bias } else { *y * rstd * (weight + shift) };
                    }
                }
            },
        )
    });
    if residual.is_some() {
        y.iter_mut().zip(bias).for_each(|(y, term)| *y += term);
    }
    Ok((cpu::tensor(y, (tokens, width))?, cpu::tensor(moments, N * tokens)?))
}

pub(crate) fn backward<const N: usize>(
    op: &'static str,
    [dy, x, weight, moments]: [&Tensor; 4],
    residual: Option<&Tensor>,
    targets: [Option<&Target>; N],
    shift: f32,
) -> Result<Tensor> {
    let _span = crate::profile::op(op);
    let (tokens, width) = check::with_row(op, x, weight)?;
    check::like(op, "dy", dy, x.dims(), x)?;
    check::flat(op, "what the forward pass saved", moments, N * tokens, x)?;
    check::typed(op, "what the forward pass saved", moments, &[DType::F32], x)?;
    residual.map_or(Ok(()), |residual| check::like(op, "residual_grad", residual, x.dims(), x))?;
    for target in targets.iter().flatten() {
        check::gradient(op, "a vector's gradient", &target.tensor, &[width], x)?;
    }
    let dx = empty(x.shape(), x.dtype(), x.device())?;
    // Each task or block leaves a row of partial sums for each vector.
    let partials_of = |tasks: usize| empty((N, tasks, width), DType::F32, x.device());
    let finish = |partials: &Tensor| {
        let sum = |vector: usize| targets[vector].map_or(Ok(()), |target| sum_rows(&partials.get(vector)?, target));
        (0..N).try_for_each(sum).map(|()| dx.clone())
    };
    #[cfg(feature = "cuda")]
    if let Some(gpu) = crate::cuda::Gpu::of(x.device())? {
        let (mut grid, packed) = cuda::tiling(width, [dy, x, weight].into_iter().chain(residual))?;
        // As many blocks as run at once, each with equally many rows.
        let resident = gpu.multiprocessors() * (cuda::MAX_THREADS / grid.threads);
        grid.blocks[0] = tokens.div_ceil(tokens.div_ceil(resident).max(1));
        let partials = targets.iter().any(Option::is_some).then(|| partials_of(grid.blocks[0])).transpose()?;
        let (kernel, sums) = (gpu.kernel("norm", op, [x]), partials.as_ref());
        kernel.launch(grid, &[dy, x, weight, moments, &residual, &dx, &sums, &shift, &tokens, &width, &packed])?;
        return sums.map_or(Ok(dx.clone()), finish);
    }
    let [dy, x, weight, moments, terms] = [dy, x, weight, moments, residual.unwrap_or(dy)].map(host::span::<f32>);
    let (dy, x, weight, moments, terms) = (&*dy?, &*x?, &*weight?, &*moments?, &*terms?);
    let rows = cpu::task_rows(width);
    let partials = partials_of(tokens.div_ceil(rows))?;
    let run = |dx: &mut [f32], partials: &mut [f32]| {
        let (of_weight, of_bias) = partials.split_at_mut(partials.len() / N);
        let of_bias = of_bias.chunks_mut(width).chain(std::iter::repeat_with(Default::default));
        let tasks: Vec<_> = dx.chunks_mut(rows * width).zip(of_weight.chunks_mut(width)).zip(of_bias).collect();
        tasks.into_par_iter().enumerate().for_each(|(task, ((dx, of_weight), of_bias))| {
            let mut normed = vec![0.0; width];
            cpu::vectorised(
                #[inline(always)]
                || {
                    for (token, dx) in (task * rows..).zip(dx.chunks_mut(width)) {
                        let [dy, x, terms] = [dy, x, terms].map(|matrix| cpu::row(matrix, width, token));
                        let (rstd, mean) = (moments[N * token], if N == 2 { moments[N * token + 1] } else { 0.0 });
                        normed.iter_mut().zip(x).for_each(|(normed, x)| *normed = (x - mean) * rstd);
                        dx.iter_mut().zip(dy).zip(weight).for_each(|((dx, dy), weight)| *dx = dy * (weight + shift));
                        of_weight.iter_mut().zip(dy).zip(&normed).for_each(|((sum, dy), normed)| *sum += dy * normed);
                        of_bias.iter_mut().zip(dy).for_each(|(sum, dy)| *sum += dy);
                        let offset = if N == 2 { mean_of(dx) } else { 0.0 };
                        let projection = cpu::dot(dx, &normed) / width as f32;
                        for ((dx, normed), term) in dx.iter_mut().zip(&normed).zip(terms) {
                            *dx = rstd * (*dx - offset - normed * projection) + residual.map_or(0.0, |_| *term);
                        }
                    }
                },
            )
        })
    };
    host::write(&dx, |dx| host::write(&partials, |sums| run(dx, sums)))??;
    finish(&partials)
}

/// [`rms_norm`]'s first result.
pub fn rms_twin(x: &Tensor, weight: &Tensor, eps: f32) -> Result<Tensor> {
    let root = (x.sqr()?.mean_keepdim(D::Minus1)? + f64::from(eps))?.sqrt()?;
    x.broadcast_div(&root)?.broadcast_mul(weight)
}

/// [`layer_norm`]'s first result.
pub fn centred_twin(x: &Tensor, weight: &Tensor, bias: &Tensor, eps: f32) -> Result<Tensor> {
    rms_twin(&x.broadcast_sub(&x.mean_keepdim(D::Minus1)?)?, weight, eps)?.broadcast_add(bias)
}

#[cfg(feature = "cuda")]
mod cuda {
    use super::*;
    use crate::cuda::{Grid, PACK, address};

    pub const MAX_THREADS: usize = 1024;

    /// How a row is spread over threads, and whether each takes a pack, which needs aligned `inputs`, or an element.
    pub fn tiling<'a>(width: usize, inputs: impl Iterator<Item = &'a Tensor>) -> Result<(Grid, bool)> {
        let addresses = inputs.map(address).collect::<Result<Vec<_>>>()?;
        let packed = width.is_multiple_of(PACK) && addresses.iter().all(|address| address.is_multiple_of(16));
        let pieces = if packed { width / PACK } else { width };
        let tiles = pieces.div_ceil(MAX_THREADS);
        let threads = pieces.div_ceil(tiles).next_multiple_of(32);
        Ok((Grid { blocks: [1, tiles, 1], threads, shared_bytes: 0 }, packed))
    }
}
