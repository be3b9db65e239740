//! Root-mean-square normalisation.

use candle_core::{D, DType, Result, Tensor, bail};
use rayon::prelude::*;

use crate::{Target, check, cpu, empty, host};

/// `x / sqrt(mean(x²) + eps) * weight` over each row, and the reciprocal roots (f32 `[tokens]`) for the backward pass.
pub fn rms_norm(x: &Tensor, weight: &Tensor, eps: f32) -> Result<(Tensor, Tensor)> {
    let _span = crate::profile::op("rms_norm");
    let (tokens, width) = check_inputs("rms_norm", x, weight)?;
    #[cfg(feature = "cuda")]
    if let Some(gpu) = crate::cuda::Gpu::of(x.device())? {
        return cuda::forward(&gpu, x, weight, eps);
    }
    let (x, weight) = (&*host::span::<f32>(x)?, &*host::span::<f32>(weight)?);
    let (mut y, mut rstd) = (vec![0.0; x.len()], vec![0.0; tokens]);
    let rows = cpu::task_rows(width);
    (x.par_chunks(rows * width), y.par_chunks_mut(rows * width), rstd.par_chunks_mut(rows)).into_par_iter().for_each(
        |(x, y, rstd)| {
            cpu::vectorised(
                #[inline(always)]
                || {
                    for ((x, y), rstd) in x.chunks(width).zip(y.chunks_mut(width)).zip(rstd) {
                        let factor = (cpu::dot(x, x) / width as f32 + eps).sqrt().recip();
                        *rstd = factor;
                        for ((y, x), weight) in y.iter_mut().zip(x).zip(weight) {
                            *y = x * factor * weight;
                        }
                    }
                },
            )
        },
    );
    Ok((cpu::tensor(y, (tokens, width))?, cpu::tensor(rstd, tokens)?))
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
    const OP: &str = "rms_norm_backward";
    let _span = crate::profile::op("rms_norm_backward");
    let (tokens, width) = check_inputs(OP, x, weight)?;
    check::like(OP, "dy", dy, x.dims(), x)?;
    check::flat(OP, "rstd", rstd, tokens, x)?;
    check::typed(OP, "rstd", rstd, &[DType::F32], x)?;
    if let Some(residual_grad) = residual_grad {
        check::like(OP, "residual_grad", residual_grad, x.dims(), x)?;
    }
    if let Some(target) = weight_grad {
        check::gradient(OP, "weight_grad", &target.tensor, &[width], x)?;
    }
    let dx = empty(x.shape(), x.dtype(), x.device())?;
    let operands = Backward { dy, x, weight, rstd, residual_grad, dx: &dx, tokens, width };
    #[cfg(feature = "cuda")]
    if let Some(gpu) = crate::cuda::Gpu::of(x.device())? {
        return cuda::backward(&gpu, &operands, weight_grad).map(|()| dx);
    }
    let sums = backward_on_cpu(&operands)?;
    if let Some(target) = weight_grad {
        crate::store(&cpu::tensor(sums, width)?, None, target)?;
    }
    Ok(dx)
}

fn check_inputs(op: &str, x: &Tensor, weight: &Tensor) -> Result<(usize, usize)> {
    check::compute_type(op, x)?;
    let (tokens, width) = check::matrix(op, "x", x)?;
    if width == 0 {
        bail!("{op}: rows of no elements have no mean")
    }
    check::like(op, "weight", weight, &[width], x)?;
    Ok((tokens, width))
}

struct Backward<'a> {
    dy: &'a Tensor,
    x: &'a Tensor,
    weight: &'a Tensor,
    rstd: &'a Tensor,
    residual_grad: Option<&'a Tensor>,
    dx: &'a Tensor,
    tokens: usize,
    width: usize,
}

/// Writes `dx` and returns the weight's gradient.
fn backward_on_cpu(&Backward { dy, x, weight, rstd, residual_grad, dx, tokens, width }: &Backward) -> Result<Vec<f32>> {
    let (dy, x) = (&*host::span::<f32>(dy)?, &*host::span::<f32>(x)?);
    let (weight, rstd) = (&*host::span::<f32>(weight)?, &*host::span::<f32>(rstd)?);
    let residual = residual_grad.map(host::span::<f32>).transpose()?;
    let residual = residual.as_deref();
    let rows = cpu::task_rows(width);
    let mut partials = vec![0.0; tokens.div_ceil(rows).max(1) * width];
    host::write(dx, |dx: &mut [f32]| {
        dx.par_chunks_mut(rows * width).zip(partials.par_chunks_mut(width)).enumerate().for_each(
            |(task, (dx, sums))| {
                cpu::vectorised(
                    #[inline(always)]
                    || {
                        for (token, dx) in (task * rows..).zip(dx.chunks_mut(width)) {
                            let (dy, x, rstd) = (cpu::row(dy, width, token), cpu::row(x, width, token), rstd[token]);
                            let residual = residual.map(|residual| cpu::row(residual, width, token));
                            backward_row(dy, x, weight, rstd, residual, dx, sums);
                        }
                    },
                )
            },
        )
    })?;
    let (sums, others) = partials.split_at_mut(width);
    for other in others.chunks(width) {
        sums.iter_mut().zip(other).for_each(|(sum, other)| *sum += other);
    }
    partials.truncate(width);
    Ok(partials)
}

#[inline(always)]
fn backward_row(
    dy: &[f32],
    x: &[f32],
    weight: &[f32],
    rstd: f32,
    residual: Option<&[f32]>,
    dx: &mut [f32],
    sums: &mut [f32],
) {
    for ((((dx, sum), dy), x), weight) in dx.iter_mut().zip(sums).zip(dy).zip(x).zip(weight) {
        *dx = dy * weight;
        *sum += dy * (x * rstd);
    }
    let projection = cpu::dot(dx, x) * rstd / x.len() as f32;
    for (dx, x) in dx.iter_mut().zip(x) {
        *dx = rstd * (*dx - x * rstd * projection);
    }
    for (dx, residual) in dx.iter_mut().zip(residual.unwrap_or_default()) {
        *dx += residual;
    }
}

/// [`rms_norm`]'s first result.
pub fn twin(x: &Tensor, weight: &Tensor, eps: f32) -> Result<Tensor> {
    let root = (x.sqr()?.mean_keepdim(D::Minus1)? + f64::from(eps))?.sqrt()?;
    x.broadcast_div(&root)?.broadcast_mul(weight)
}

#[cfg(feature = "cuda")]
mod cuda {
    use super::*;
    use crate::cuda::{Gpu, Grid, Module, PACK, address, address_or_null, kernel, module};

    static KERNELS: Module = module!("rms_norm");

    const MAX_THREADS: usize = 1024;

    /// How a row is spread over threads: a pack each if all is aligned, otherwise an element each.
    struct Tiling {
        packed: bool,
        threads: usize,
        tiles: usize,
    }

    impl Tiling {
        fn new(width: usize, addresses: &[u64]) -> Self {
            let packed = width.is_multiple_of(PACK) && addresses.iter().all(|address| address.is_multiple_of(16));
            let pieces = if packed { width / PACK } else { width };
            let tiles = pieces.div_ceil(MAX_THREADS);
            Self { packed, threads: pieces.div_ceil(tiles).next_multiple_of(32), tiles }
        }

        fn grid(&self, blocks: usize) -> Grid {
            Grid { blocks: [blocks, self.tiles, 1], threads: self.threads, shared_bytes: 0 }
        }
    }

    pub fn forward(gpu: &Gpu, x: &Tensor, weight: &Tensor, eps: f32) -> Result<(Tensor, Tensor)> {
        let (tokens, width) = x.dims2()?;
        let (y, rstd) = (empty(x.shape(), x.dtype(), x.device())?, empty(tokens, DType::F32, x.device())?);
        let at = [address(x)?, address(weight)?, address(&y)?];
        let tiling = Tiling::new(width, &at);
        gpu.launch(
            &KERNELS,
            &kernel("rms_norm", [x]),
            tiling.grid(tokens.div_ceil(2)),
            &[&at[0], &at[1], &at[2], &address(&rstd)?, &eps, &tokens, &width, &tiling.packed],
        )?;
        Ok((y, rstd))
    }

    pub fn backward(gpu: &Gpu, operands: &Backward, weight_grad: Option<&Target>) -> Result<()> {
        let &Backward { dy, x, weight, rstd, residual_grad, dx, tokens, width } = operands;
        let at = [address(dy)?, address(x)?, address(weight)?, address_or_null(residual_grad)?, address(dx)?];
        let tiling = Tiling::new(width, &at);
        // As many blocks as run at once, each with equally many rows and one partial sum of the weight's gradient.
        let resident = gpu.multiprocessors() * (MAX_THREADS / tiling.threads);
        let blocks = tokens.div_ceil(tokens.div_ceil(resident).max(1));
        let partials = weight_grad.map(|_| empty((blocks, width), DType::F32, x.device())).transpose()?;
        let rstd = address(rstd)?;
        let sums = address_or_null(partials.as_ref())?;
        gpu.launch(
            &KERNELS,
            &kernel("rms_norm_backward", [x]),
            tiling.grid(blocks),
            &[&at[0], &at[1], &at[2], &rstd, &at[3], &at[4], &sums, &tokens, &width, &tiling.packed],
        )?;
        let Some(target) = weight_grad else { return Ok(()) };
        gpu.launch(
            &KERNELS,
            &kernel("sum_rows", [&target.tensor]),
            Grid::new(width.div_ceil(32), MAX_THREADS),
            &[&sums, &address(&target.tensor)?, &target.accumulate, &blocks, &width],
        )
    }
}
