//! A blend of two matrices with a share for each column, as RWKV mixes a token with the one before it.

use candle_core::{DType, Result, Tensor};
use rayon::prelude::*;

use crate::sum_rows::sum_rows;
use crate::{Target, check, cpu, empty, host};

/// `x * share + other * (1 - share)`, where `share` is a row.
pub fn blend([x, other]: [&Tensor; 2], share: &Tensor) -> Result<Tensor> {
    let _span = crate::profile::op("blend");
    let (tokens, width) = check_inputs("blend", x, other, share)?;
    let y = empty((tokens, width), x.dtype(), x.device())?;
    #[cfg(feature = "cuda")]
    if let Some(gpu) = crate::cuda::Gpu::of(x.device())? {
        use crate::cuda::{Grid, address, kernel};
        gpu.launch(
            &KERNELS,
            &kernel("blend", [x]),
            Grid::of_packs(tokens * width),
            &[&address(x)?, &address(other)?, &address(share)?, &address(&y)?, &tokens, &width],
        )?;
        return Ok(y);
    }
    let (x, other, share) = (&*host::span::<f32>(x)?, &*host::span::<f32>(other)?, &*host::span::<f32>(share)?);
    host::write(&y, |y: &mut [f32]| {
        cpu::for_rows(
            y,
            width,
            #[inline(always)]
            |token, y| {
                let inputs = cpu::row(x, width, token).iter().zip(cpu::row(other, width, token));
                for ((y, (x, other)), share) in y.iter_mut().zip(inputs).zip(share) {
                    *y = x * share + other * (1.0 - share);
                }
            },
        )
    })?;
    Ok(y)
}

/// Adds the two inputs' gradients to `input_grads`, since several blends read the same inputs. The share's gradient is
/// summed in a fixed order.
pub fn blend_backward(
    dy: &Tensor,
    [x, other]: [&Tensor; 2],
    share: &Tensor,
    input_grads: [&Tensor; 2],
    share_grad: Option<&Target>,
) -> Result<()> {
    const OP: &str = "blend_backward";
    let _span = crate::profile::op(OP);
    let (tokens, width) = check_inputs(OP, x, other, share)?;
    check::like(OP, "dy", dy, x.dims(), x)?;
    let [dx, d_other] = input_grads;
    for (grad, sibling) in [(dx, d_other), (d_other, dx)] {
        check::like(OP, "an input's gradient", grad, x.dims(), x)?;
        check::apart(OP, "an input's gradient", grad, [sibling, dy, x, other, share])?;
    }
    share_grad.map_or(Ok(()), |target| check::gradient(OP, "share_grad", &target.tensor, &[width], x))?;
    let finish = |partials: &Tensor| share_grad.map_or(Ok(()), |target| sum_rows(partials, target));
    #[cfg(feature = "cuda")]
    if let Some(gpu) = crate::cuda::Gpu::of(x.device())? {
        use crate::cuda::{address, kernel};
        let grid = crate::sum_rows::strips(tokens, width);
        let partials = empty((grid.blocks[1], width), DType::F32, x.device())?;
        let [a, b, c, d, e, f, g] = [dy, x, other, share, dx, d_other, &partials].map(address);
        let name = kernel("blend_backward", [x]);
        gpu.launch(&KERNELS, &name, grid, &[&a?, &b?, &c?, &d?, &e?, &f?, &g?, &tokens, &width])?;
        return finish(&partials);
    }
    let rows = cpu::task_rows(width);
    let partials = empty((tokens.div_ceil(rows), width), DType::F32, x.device())?;
    let [dy, x, other, share] = [dy, x, other, share].map(host::span::<f32>);
    let (dy, x, other, share) = (&*dy?, &*x?, &*other?, &*share?);
    let run = |dx: &mut [f32], d_other: &mut [f32], partials: &mut [f32]| {
        let task = rows * width;
        let tasks = (dx.par_chunks_mut(task), d_other.par_chunks_mut(task), partials.par_chunks_mut(width));
        tasks.into_par_iter().enumerate().for_each(|(task, (dx, d_other, sums))| {
            for (token, (dx, d_other)) in (task * rows..).zip(dx.chunks_mut(width).zip(d_other.chunks_mut(width))) {
                let [dy, x, other] = [dy, x, other].map(|matrix| cpu::row(matrix, width, token));
                for column in 0..width {
                    dx[column] += dy[column] * share[column];
                    d_other[column] += dy[column] * (1.0 - share[column]);
                    sums[column] += dy[column] * (x[column] - other[column]);
                }
            }
        })
    };
    host::write(dx, |dx| host::write(d_other, |d_other| host::write(&partials, |sums| run(dx, d_other, sums))))???;
    finish(&partials)
}

fn check_inputs(op: &str, x: &Tensor, other: &Tensor, share: &Tensor) -> Result<(usize, usize)> {
    let shape = crate::rms_norm::check_inputs(op, x, share)?;
    check::like(op, "the other input", other, x.dims(), x).map(|()| shape)
}

#[cfg(feature = "cuda")]
static KERNELS: crate::cuda::Module = crate::cuda::module!("blend");

/// [`blend`].
pub fn twin(x: &Tensor, other: &Tensor, share: &Tensor) -> Result<Tensor> {
    x.broadcast_mul(share)? + other.broadcast_mul(&share.affine(-1.0, 1.0)?)?
}
