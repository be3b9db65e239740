//! Ops that write rows in FP8. Each gives what its plain form gives once that is quantized, and a GPU saves the pass.

use candle_core::{DType, Result, Tensor, bail};

use super::{BLOCK, check_device, code, is_quantized};
use crate::{Activation, Dispatch, check, cpu, empty, host};

const OP: &str = "fp8::quantize";

/// The bytes of a row of `width` values.
pub fn row_bytes(width: usize) -> usize {
    width.next_multiple_of(BLOCK) + BLOCK
}

/// The number of rows of `x`, which must have been quantized from rows of `width`.
pub(super) fn count_rows(op: &str, x: &Tensor, width: usize) -> Result<usize> {
    let (rows, bytes) = check::matrix(op, "an operand in FP8", x)?;
    if !is_quantized(x) || bytes != row_bytes(width) {
        bail!("{op}: expected rows of {width} values in FP8, but got {x:?}")
    }
    Ok(rows)
}

pub(super) fn scale_of(row: &[u8]) -> f32 {
    bytemuck::pod_read_unaligned(&row[row.len() - BLOCK..][..size_of::<f32>()])
}

/// The row view `x` in FP8, or `x` itself if it is already.
pub fn quantize(x: &Tensor) -> Result<Tensor> {
    if is_quantized(x) {
        return Ok(x.clone());
    }
    let _span = crate::profile::op("fp8_quantize");
    check_device(x.device(), x.dtype())?;
    let check::Rows { count, width, stride } = check::rows(OP, "x", x)?;
    let out = empty((count, row_bytes(width)), DType::U8, x.device())?;
    #[cfg(feature = "cuda")]
    if let Some(gpu) = crate::cuda::Gpu::of(x.device())? {
        cuda::launch(&gpu, "quantize", (count, width, 0), &[x, &stride, &cuda::Rows::of(&out)?])?;
        return Ok(out);
    }
    let x = &*host::span::<f32>(x)?;
    host::write(&out, |out| {
        cpu::for_rows(
            out,
            row_bytes(width),
            #[inline(always)]
            |row, out: &mut [u8]| {
                let (codes, rest) = out.split_at_mut(row_bytes(width) - BLOCK);
                let scale = code::encode_row(&x[row * stride..][..width], codes);
                rest[..size_of::<f32>()].copy_from_slice(&scale.to_ne_bytes());
            },
        )
    })?;
    Ok(out)
}

/// On the CPU: the f32 values that rows of `width` in FP8 stand for.
pub fn dequantize(x: &Tensor, width: usize) -> Result<Tensor> {
    decoded(x, width, |_, scale, code| code * scale)
}

/// On the CPU: what `value` makes of each row's number, its scale and each of its codes.
#[inline(always)]
pub(super) fn decoded(x: &Tensor, width: usize, value: impl Fn(usize, f32, f32) -> f32 + Sync) -> Result<Tensor> {
    let out = empty((count_rows(OP, x, width)?, width), DType::F32, x.device())?;
    let x = &*host::span::<u8>(x)?;
    host::write(&out, |out| {
        cpu::for_rows(
            out,
            width,
            #[inline(always)]
            |number, out: &mut [f32]| {
                let row = cpu::row(x, row_bytes(width), number);
                let scale = scale_of(row);
                out.iter_mut().zip(row).for_each(|(out, &own)| *out = value(number, scale, code::decode(own)));
            },
        )
    })?;
    Ok(out)
}

/// [`shifted_rms_norm`](crate::shifted_rms_norm), with its first result in FP8.
pub fn rms_norm(x: &Tensor, weight: &Tensor, eps: f32, shift: f32) -> Result<(Tensor, Tensor)> {
    #[cfg(feature = "cuda")]
    if let (tokens, width) = check::with_row(OP, x, weight)?
        && let Some(gpu) = cuda::fusing([x, weight], width, width)?
    {
        let _span = crate::profile::op("fp8_rms_norm");
        let (y, moments) = (cuda::new_rows(x, tokens, width)?, empty(tokens, DType::F32, x.device())?);
        let size = (tokens, width, width);
        cuda::launch(&gpu, "rms_norm", size, &[x, weight, &cuda::Rows::of(&y)?, &moments, &eps, &shift])?;
        return Ok((y, moments));
    }
    let (y, moments) = crate::shifted_rms_norm(x, weight, eps, shift, None)?;
    Ok((quantize(&y)?, moments))
}

/// [`activate`](crate::activate), in FP8.
pub fn activate(x: &Tensor, activation: Activation, gated: bool) -> Result<Tensor> {
    #[cfg(feature = "cuda")]
    if let (tokens, width) = crate::activation::output_shape(OP, x, gated)?
        && let Some(gpu) = cuda::fusing([x], width, width)?
    {
        let (_span, y) = (crate::profile::op("fp8_activate"), cuda::new_rows(x, tokens, width)?);
        let size = (tokens, width, width);
        cuda::launch(&gpu, "activate", size, &[x, &cuda::Rows::of(&y)?, &(activation as i32), &gated])?;
        return Ok(y);
    }
    quantize(&crate::activate(x, activation, gated)?)
}

/// The gradient of `x` and the activation's result, both in FP8. `dy` may be overwritten.
pub fn activate_backward(x: &Tensor, dy: &Tensor, activation: Activation, gated: bool) -> Result<[Tensor; 2]> {
    #[cfg(feature = "cuda")]
    if let (tokens, width) = crate::activation::output_shape(OP, x, gated)?
        && let held = width + x.dim(1)?
        && let Some(gpu) = cuda::fusing([x, dy], width, held)?
    {
        let _span = crate::profile::op("fp8_activate_backward");
        check::like(OP, "dy", dy, &[tokens, width], x)?;
        let both = [cuda::new_rows(x, tokens, x.dim(1)?)?, cuda::new_rows(x, tokens, width)?];
        let (dx, y) = (&cuda::Rows::of(&both[0])?, &cuda::Rows::of(&both[1])?);
        cuda::launch(&gpu, "activate_backward", (tokens, width, held), &[x, dy, dx, y, &(activation as i32), &gated])?;
        return Ok(both);
    }
    let dx = quantize(&crate::activate_backward(x, dy, activation, gated)?)?;
    Ok([dx, quantize(dy)?])
}

impl Dispatch {
    /// [`spread`](Self::spread), in FP8.
    pub fn spread_in_fp8(&self, x: &Tensor) -> Result<Tensor> {
        #[cfg(feature = "cuda")]
        if let Some(gpu) = cuda::fusing([x], x.dim(1)?, 0)? {
            return cuda::spread(&gpu, self, x, None);
        }
        quantize(&self.spread(x)?)
    }

    /// [`combine_backward`](Self::combine_backward), with the rows' gradient in FP8.
    pub fn combine_backward_in_fp8(&self, dy: &Tensor, rows: &Tensor, weights: &Tensor) -> Result<(Tensor, Tensor)> {
        #[cfg(feature = "cuda")]
        if let Some(gpu) = cuda::fusing([dy, rows], dy.dim(1)?, 0)? {
            let dots = self.new_dots(dy, rows, weights)?;
            return Ok((cuda::spread(&gpu, self, dy, Some([weights, rows, &dots]))?, dots));
        }
        let (d_rows, dots) = self.combine_backward(dy, rows, weights)?;
        Ok((quantize(&d_rows)?, dots))
    }
}

#[cfg(feature = "cuda")]
pub(super) mod cuda {
    use super::*;
    use crate::cuda::{Argument, Gpu, Grid, PACK, address};

    /// The most values that a block holds in shared memory, so that two fit a multiprocessor.
    const MOST_HELD: usize = 54 << 10;

    /// `Fp8Rows` of `cuda/fp8.cuh`.
    #[repr(C)]
    pub struct Rows {
        pub data: u64,
        pub stride: usize,
    }

    impl Argument for Rows {}

    impl Rows {
        pub fn of(x: &Tensor) -> Result<Self> {
            Ok(Self { data: address(x)?, stride: x.dim(1)? })
        }
    }

    pub fn new_rows(beside: &Tensor, count: usize, width: usize) -> Result<Tensor> {
        empty((count, row_bytes(width)), DType::U8, beside.device())
    }

    /// The GPU, if one kernel can do it all: for whole aligned packs, of which it holds so many values at a time.
    pub fn fusing<const N: usize>(inputs: [&Tensor; N], width: usize, held: usize) -> Result<Option<Gpu>> {
        let Some(gpu) = Gpu::of(inputs[0].device())? else { return Ok(None) };
        check_device(inputs[0].device(), inputs[0].dtype())?;
        let addresses = inputs.into_iter().try_fold(0, |all, input| address(input).map(|own| all | own))?;
        Ok((addresses.is_multiple_of(16) && width.is_multiple_of(PACK) && held <= MOST_HELD).then_some(gpu))
    }

    /// A block for each row, in which a thread takes four packs. The width is the kernel's last argument.
    pub fn launch(gpu: &Gpu, name: &str, size: (usize, usize, usize), arguments: &[&dyn Argument]) -> Result<()> {
        let (rows, width, held) = size;
        let threads = width.div_ceil(4 * PACK).max(1).next_multiple_of(32).min(512);
        let grid = Grid { shared_bytes: 2 * held, ..Grid::new(rows, threads) };
        gpu.kernel("fp8_rows_sm90", name, []).launch(grid, &[arguments, &[&(width as i32)]].concat())
    }

    pub fn spread(gpu: &Gpu, order: &Dispatch, x: &Tensor, weighting: Option<[&Tensor; 3]>) -> Result<Tensor> {
        let _span = crate::profile::op("fp8_spread");
        let Dispatch { tokens, each, rows, row_of_pair, pair_of_row, .. } = order;
        let (width, pairs) = (order.check("x", x, *tokens)?, tokens * each);
        let (out, [weights, others, dots]) =
            (new_rows(x, *rows, width)?, [0, 1, 2].map(|at| weighting.map(|all| all[at])));
        let arguments: [&dyn Argument; 9] =
            [x, row_of_pair, pair_of_row, &weights, &others, &dots, &Rows::of(&out)?, &pairs, each];
        launch(gpu, "spread", (*rows, width, 0), &arguments).map(|()| out)
    }
}
