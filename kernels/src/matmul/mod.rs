//! Matrix products that write into views.

mod cpu;
#[cfg(feature = "cuda")]
mod cuda;
#[cfg(any(feature = "cuda", test))]
mod split;
mod strip;
mod tile;

use candle_core::{DType, Result, Tensor, bail};

use crate::check::{self, Rows};
use crate::{Target, empty};

/// `out (+)= a·b`, summed in f32. `a` is `[m, k]` and `b` is `[k, n]`, each a row view or the transpose of one. `out` is
/// a row view in their type or f32.
pub fn matmul_into(a: &Tensor, b: &Tensor, out: &Target) -> Result<()> {
    scaled_matmul_into(1.0, a, b, out)
}

/// [`matmul_into`] of `factor * a·b`, which is scaled before it is rounded. The CPU takes no factor but 1.
pub(crate) fn scaled_matmul_into(factor: f32, a: &Tensor, b: &Tensor, out: &Target) -> Result<()> {
    multiply("matmul_into", factor, a, b, out.accumulate.then_some(Addend::Output), &out.tensor)
}

/// `a·b + residual` in one GEMM, with operands as for [`matmul_into`].
pub fn matmul(a: &Tensor, b: &Tensor, residual: Option<&Tensor>) -> Result<Tensor> {
    const OP: &str = "matmul";
    let out = empty((a.dim(0)?, b.dim(1)?), a.dtype(), a.device())?;
    if let Some(residual) = residual {
        check::like(OP, "residual", residual, out.dims(), a)?;
    }
    multiply(OP, 1.0, a, b, residual.map(Addend::Residual), &out)?;
    Ok(out)
}

/// What the product is added to.
#[derive(Clone, Copy)]
enum Addend<'a> {
    Output,
    /// Laid out as the output is.
    Residual(&'a Tensor),
}

/// How an operand lies in memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
struct Operand {
    /// The rows in memory, which are the operand's columns if it is transposed.
    rows: Rows,
    transposed: bool,
}

impl Operand {
    fn new(op: &str, name: &str, tensor: &Tensor) -> Result<Self> {
        match tensor.stride() {
            &[1, step] if step != 1 && !tensor.is_contiguous() => {
                Ok(Self { rows: check::rows(op, name, &tensor.t()?)?, transposed: true })
            }
            _ => Ok(Self { rows: check::rows(op, name, tensor)?, transposed: false }),
        }
    }
}

/// The layouts of a product whose three dimensions are not zero.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
struct Product {
    a: Operand,
    b: Operand,
    out: Rows,
}

fn multiply(op: &str, factor: f32, a: &Tensor, b: &Tensor, addend: Option<Addend>, out: &Tensor) -> Result<()> {
    let _span = crate::profile::op("matmul");
    check::compute_type(op, a)?;
    check::typed(op, "b", b, &[a.dtype()], a)?;
    check::typed(op, "out", out, &[a.dtype(), DType::F32], a)?;
    let product =
        Product { a: Operand::new(op, "a", a)?, b: Operand::new(op, "b", b)?, out: check::rows(op, "out", out)? };
    let ((m, k), n) = (a.dims2()?, b.dim(1)?);
    if b.dim(0)? != k || out.dims() != [m, n] {
        bail!("{op}: cannot multiply {:?} by {:?} into {:?}", a.dims(), b.dims(), out.dims())
    }
    check::apart(op, "out", out, [a, b])?;
    if m * n == 0 {
        return Ok(());
    }
    if k == 0 {
        return match addend {
            Some(Addend::Output) => Ok(()),
            Some(Addend::Residual(residual)) => crate::copy(residual, out),
            None if out.is_contiguous() => crate::fill(out, 0.0),
            None => (0..m).try_for_each(|row| crate::fill(&out.get(row)?, 0.0)),
        };
    }
    #[cfg(feature = "cuda")]
    if let Some(gpu) = crate::cuda::Gpu::of(a.device())? {
        return cuda::multiply(&gpu, product, factor, a, b, addend, out);
    }
    if factor != 1.0 {
        bail!("{op}: the CPU cannot scale a product")
    }
    cpu::multiply(product, a, b, addend, out)
}
