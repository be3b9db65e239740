//! Root-mean-square normalisation of each head of row views.

use candle_core::{Result, Tensor, bail};

use crate::{Target, check, empty, norm};

const OP: &str = "head_norm";

/// `x / sqrt(mean(x²) + eps) * (weight + shift)` over each run of a row that is as long as the weight.
#[derive(Clone, Copy, Debug)]
pub struct HeadNorm<'a> {
    /// `[head size]`.
    pub weight: &'a Tensor,
    /// Added to the weight, in f32.
    pub shift: f32,
    /// Added to the mean square.
    pub eps: f32,
}

impl HeadNorm<'_> {
    /// Writes the result to `y`.
    pub fn forward(&self, x: &Tensor, y: &Tensor) -> Result<()> {
        self.check(x, y)?;
        #[cfg(feature = "cuda")]
        if cuda::run(self, OP, x, y, None)? {
            return Ok(());
        }
        store(&self.of_rows(&self.as_rows(x)?)?.0, y)
    }

    /// Turns `grad` from the result's gradient into that of `x`.
    pub fn backward(&self, x: &Tensor, grad: &Tensor, weight_grad: Option<&Target>) -> Result<()> {
        self.check(x, grad)?;
        weight_grad
            .map_or(Ok(()), |own| check::gradient(OP, "the weight's gradient", &own.tensor, self.weight.dims(), x))?;
        #[cfg(feature = "cuda")]
        if cuda::run(self, "head_norm_backward", x, grad, weight_grad)? {
            return Ok(());
        }
        let x = self.as_rows(x)?;
        let operands = [&self.as_rows(grad)?, &x, self.weight, &self.of_rows(&x)?.1];
        store(&norm::backward("rms_norm_backward", operands, None, [weight_grad], self.shift)?, grad)
    }

    fn check(&self, x: &Tensor, y: &Tensor) -> Result<()> {
        check::compute_type(OP, x)?;
        let (width, dim) = (check::rows(OP, "x", x)?.width, self.weight.elem_count());
        if dim == 0 || !width.is_multiple_of(dim) {
            bail!("{OP}: rows of {width} are not whole heads of {dim}")
        }
        check::like(OP, "the weight", self.weight, &[dim], x)?;
        check::shape(OP, "the result", y, x.dims())?;
        check::typed(OP, "the result", y, &[x.dtype()], x)?;
        check::apart(OP, "the result", y, [x, self.weight])
    }

    /// A copy with a row for each head. The CPU, and heads that are odd or very wide, go through the plain norm.
    fn as_rows(&self, view: &Tensor) -> Result<Tensor> {
        let (tensor, dim) = (empty(view.shape(), view.dtype(), view.device())?, self.weight.elem_count());
        store(view, &tensor).and_then(|()| tensor.reshape((view.elem_count() / dim, dim)))
    }

    fn of_rows(&self, rows: &Tensor) -> Result<(Tensor, Tensor)> {
        norm::forward::<1>("rms_norm", rows, self.weight, None, self.eps, self.shift)
    }
}

fn store(source: &Tensor, out: &Tensor) -> Result<()> {
    let source = if source.dims() == out.dims() { source.clone() } else { source.reshape(out.shape())? };
    Target { tensor: out.clone(), accumulate: false }.store_rows(&source)
}

#[cfg(feature = "cuda")]
mod cuda {
    use candle_core::DType;

    use super::*;
    use crate::cuda::{Argument, Gpu, Grid, PACK, address};

    const THREADS: usize = 256;
    const PACKS: usize = 2;

    /// `Heads` of `cuda/head_norm.cu`.
    #[repr(C)]
    struct Heads([usize; 2], [u32; 4], [f32; 2]);

    impl Argument for Heads {}

    /// Says whether the kernel takes these operands.
    pub fn run(norm: &HeadNorm, op: &'static str, x: &Tensor, y: &Tensor, target: Option<&Target>) -> Result<bool> {
        let Some(gpu) = Gpu::of(x.device())? else { return Ok(false) };
        let (dim, strides) =
            (norm.weight.elem_count(), [check::rows(OP, "x", x)?.stride, check::rows(OP, "y", y)?.stride]);
        let (count, lanes) = (x.elem_count() / dim, dim.div_ceil(PACKS * PACK).next_power_of_two());
        let is_aligned = (address(x)? | address(y)? | address(norm.weight)?) % 16 == 0;
        if !is_aligned || (dim | strides[0] | strides[1]) % PACK != 0 || lanes > 32 || count > 1 << 30 {
            return Ok(false);
        }
        let _span = crate::profile::op(op);
        let heads = Heads(strides, [count, x.dim(1)? / dim, dim, lanes].map(|own| own as u32), [norm.eps, norm.shift]);
        let blocks = count.div_ceil(THREADS / lanes).min(4 * gpu.multiprocessors());
        let partials = target.map(|_| empty((blocks, dim), DType::F32, x.device())).transpose()?;
        gpu.kernel(OP, op, [x]).launch(Grid::new(blocks, THREADS), &[&heads, x, norm.weight, y, &partials.as_ref()])?;
        partials.zip(target).map_or(Ok(()), |(sums, target)| crate::sum_rows::sum_rows(&sums, target)).map(|()| true)
    }
}
