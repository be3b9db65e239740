//! A blend of each token with the one before it, with a share for each column, as RWKV mixes them.

use candle_core::{DType, Result, Tensor};
use rayon::prelude::*;

use crate::runs::NO_SAMPLE;
use crate::sum_rows::sum_rows;
use crate::{Runs, Target, check, cpu, empty, host};

/// `x * share + before * (1 - share)`, where `share` is a row. Before a sample's first token is its row of `carried`.
pub fn blend([x, carried]: [&Tensor; 2], runs: &Runs, share: &Tensor) -> Result<Tensor> {
    let _span = crate::profile::op("blend");
    let (tokens, width) = check_inputs("blend", x, carried, runs, share)?;
    let y = empty((tokens, width), x.dtype(), x.device())?;
    #[cfg(feature = "cuda")]
    if let Some(gpu) = crate::cuda::Gpu::of(x.device())? {
        let inputs = cuda::Inputs::new(x, carried, runs, share)?;
        return gpu.kernel("blend", "blend", [x]).over(tokens * width, &[&inputs, &y]).map(|()| y);
    }
    let [x, carried, share] = [x, carried, share].map(host::span::<f32>);
    let (x, carried, share, opened) = (&*x?, &*carried?, &*share?, &*host::span::<u32>(&runs.opened)?);
    host::write(&y, |y: &mut [f32]| {
        cpu::for_rows(
            y,
            width,
            #[inline(always)]
            |token, y| {
                let inputs = cpu::row(x, width, token).iter().zip(before([x, carried], opened, width, token));
                for ((y, (x, other)), share) in y.iter_mut().zip(inputs).zip(share) {
                    *y = x * share + other * (1.0 - share);
                }
            },
        )
    })?;
    Ok(y)
}

#[inline(always)]
fn before<'a>([x, carried]: [&'a [f32]; 2], opened: &[u32], width: usize, token: usize) -> &'a [f32] {
    match opened[token] {
        NO_SAMPLE => cpu::row(x, width, token - 1),
        sample => cpu::row(carried, width, sample as usize),
    }
}

/// Adds the two inputs' gradients to `input_grads`, since several blends read the same inputs. The share's gradient is
/// summed in a fixed order.
pub fn blend_backward(
    dy: &Tensor,
    [x, carried]: [&Tensor; 2],
    runs: &Runs,
    share: &Tensor,
    input_grads: [&Tensor; 2],
    share_grad: Option<&Target>,
) -> Result<()> {
    const OP: &str = "blend_backward";
    let _span = crate::profile::op(OP);
    let (tokens, width) = check_inputs(OP, x, carried, runs, share)?;
    check::like(OP, "dy", dy, x.dims(), x)?;
    let [dx, d_carried] = input_grads;
    for (grad, of, sibling) in [(dx, x, d_carried), (d_carried, carried, dx)] {
        check::apart(OP, "an input's gradient", grad, [sibling, dy, x, carried, share])?;
        check::like(OP, "an input's gradient", grad, of.dims(), x)?;
    }
    share_grad.map_or(Ok(()), |target| check::gradient(OP, "share_grad", &target.tensor, &[width], x))?;
    let finish = |partials: &Tensor| share_grad.map_or(Ok(()), |target| sum_rows(partials, target));
    #[cfg(feature = "cuda")]
    if let Some(gpu) = crate::cuda::Gpu::of(x.device())? {
        let (inputs, grid) = (cuda::Inputs::new(x, carried, runs, share)?, crate::sum_rows::strips(tokens, width));
        let partials = empty((grid.blocks[1], width), DType::F32, x.device())?;
        gpu.kernel("blend", OP, [x]).launch(grid, &[&inputs, dy, dx, d_carried, &partials])?;
        return finish(&partials);
    }
    let rows = cpu::task_rows(width);
    let partials = empty((tokens.div_ceil(rows), width), DType::F32, x.device())?;
    let [dy, x, carried, share] = [dy, x, carried, share].map(host::span::<f32>);
    let (dy, x, carried, share, opened) = (&*dy?, &*x?, &*carried?, &*share?, &*host::span::<u32>(&runs.opened)?);
    let add_gradient_of_before = |sums: &mut [f32], token: usize| {
        sums.iter_mut()
            .zip(cpu::row(dy, width, token))
            .zip(share)
            .for_each(|((sum, dy), share)| *sum += dy * (1.0 - share))
    };
    let run = |dx: &mut [f32], partials: &mut [f32]| {
        let tasks = (dx.par_chunks_mut(rows * width), partials.par_chunks_mut(width));
        tasks.into_par_iter().enumerate().for_each(|(task, (dx, sums))| {
            for (token, dx) in (task * rows..).zip(dx.chunks_mut(width)) {
                let other = before([x, carried], opened, width, token);
                let [dy, x] = [dy, x].map(|matrix| cpu::row(matrix, width, token));
                for column in 0..width {
                    dx[column] += dy[column] * share[column];
                    sums[column] += dy[column] * (x[column] - other[column]);
                }
                if opened[token + 1] == NO_SAMPLE {
                    add_gradient_of_before(dx, token + 1);
                }
            }
        })
    };
    host::write(dx, |dx| host::write(&partials, |sums| run(dx, sums)))??;
    host::write(d_carried, |d_carried: &mut [f32]| {
        for token in (0..tokens).filter(|&token| opened[token] != NO_SAMPLE) {
            add_gradient_of_before(&mut d_carried[opened[token] as usize * width..], token);
        }
    })?;
    finish(&partials)
}

fn check_inputs(op: &str, x: &Tensor, carried: &Tensor, runs: &Runs, share: &Tensor) -> Result<(usize, usize)> {
    let (tokens, width) = check::with_row(op, x, share)?;
    check::like(op, "the carried tokens", carried, &[runs.check(op, "x", x)?, width], x).map(|()| (tokens, width))
}

#[cfg(feature = "cuda")]
mod cuda {
    use super::*;
    use crate::cuda::{Argument, address};

    /// `Inputs` of `cuda/blend.cu`.
    #[repr(C)]
    pub struct Inputs {
        addresses: [u64; 4],
        tokens: usize,
        width: usize,
    }

    impl Argument for Inputs {}

    impl Inputs {
        pub fn new(x: &Tensor, carried: &Tensor, runs: &Runs, share: &Tensor) -> Result<Self> {
            let ((tokens, width), [x, carried, share, opened]) =
                (x.dims2()?, [x, carried, share, &runs.opened].map(address));
            Ok(Self { addresses: [x?, carried?, share?, opened?], tokens, width })
        }
    }
}

/// [`blend`] of one sample.
pub fn twin(x: &Tensor, carried: &Tensor, share: &Tensor) -> Result<Tensor> {
    let before = Tensor::cat(&[carried, x], 0)?.narrow(0, 0, x.dim(0)?)?;
    x.broadcast_mul(share)? + before.broadcast_mul(&share.affine(-1.0, 1.0)?)?
}
