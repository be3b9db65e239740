//! Root-mean-square normalisation.

use candle_core::{D, DType, Result, Tensor, bail};
use rayon::prelude::*;

use crate::sum_rows::sum_rows;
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
    let operands = Backward::checked(OP, dy, x, weight, (rstd, 1), residual_grad, &[weight_grad])?;
    #[cfg(feature = "cuda")]
    if let Some(gpu) = crate::cuda::Gpu::of(x.device())? {
        return cuda::backward(&gpu, &operands, weight_grad).map(|()| operands.dx);
    }
    let partials = backward_on_cpu(&operands)?;
    weight_grad.map_or(Ok(()), |target| sum_rows(&partials, target))?;
    Ok(operands.dx)
}

/// The rows and columns of `x`, which `weight` is one row for.
pub(crate) fn check_inputs(op: &str, x: &Tensor, weight: &Tensor) -> Result<(usize, usize)> {
    check::compute_type(op, x)?;
    let (tokens, width) = check::matrix(op, "x", x)?;
    if width == 0 {
        bail!("{op}: rows of no elements have no mean")
    }
    check::like(op, "weight", weight, &[width], x)?;
    Ok((tokens, width))
}

/// The operands of a norm's backward pass.
pub(crate) struct Backward<'a> {
    pub dy: &'a Tensor,
    pub x: &'a Tensor,
    pub weight: &'a Tensor,
    /// What the forward pass has kept of each row.
    pub saved: &'a Tensor,
    pub residual_grad: Option<&'a Tensor>,
    pub dx: Tensor,
    pub tokens: usize,
    pub width: usize,
}

impl<'a> Backward<'a> {
    pub fn checked(
        op: &str,
        dy: &'a Tensor,
        x: &'a Tensor,
        weight: &'a Tensor,
        (saved, saved_a_row): (&'a Tensor, usize),
        residual_grad: Option<&'a Tensor>,
        targets: &[Option<&Target>],
    ) -> Result<Self> {
        let (tokens, width) = check_inputs(op, x, weight)?;
        check::like(op, "dy", dy, x.dims(), x)?;
        check::flat(op, "what the forward pass saved", saved, tokens * saved_a_row, x)?;
        check::typed(op, "what the forward pass saved", saved, &[DType::F32], x)?;
        if let Some(residual_grad) = residual_grad {
            check::like(op, "residual_grad", residual_grad, x.dims(), x)?;
        }
        for target in targets.iter().flatten() {
            check::gradient(op, "a vector's gradient", &target.tensor, &[width], x)?;
        }
        Ok(Self { dy, x, weight, saved, residual_grad, dx: empty(x.shape(), x.dtype(), x.device())?, tokens, width })
    }
}

/// Writes `dx` and returns partial sums of the weight's gradient.
fn backward_on_cpu(operands: &Backward) -> Result<Tensor> {
    let &Backward { dy, x, weight, saved: rstd, residual_grad, ref dx, tokens, width } = operands;
    let (dy, x) = (&*host::span::<f32>(dy)?, &*host::span::<f32>(x)?);
    let (weight, rstd) = (&*host::span::<f32>(weight)?, &*host::span::<f32>(rstd)?);
    let residual = residual_grad.map(host::span::<f32>).transpose()?;
    let residual = residual.as_deref();
    let rows = cpu::task_rows(width);
    let mut partials = vec![0.0; tokens.div_ceil(rows) * width];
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
    cpu::tensor(partials, (tokens.div_ceil(rows), width))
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
        let &Backward { dy, x, weight, saved: rstd, residual_grad, ref dx, tokens, width } = operands;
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
        partials.zip(weight_grad).map_or(Ok(()), |(partials, target)| sum_rows(&partials, target))
    }
}
