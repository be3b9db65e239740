//! Weights whose three products are in FP8.

use candle_core::{Result, Tensor};
use candle_zero::Param;
use candle_zero_kernels::{Target, fp8, matmul_into};

use super::{Form, Matrices, Weight};
use crate::empty_like;

#[derive(Debug)]
pub(super) struct Fp8 {
    matrices: Matrices,
    /// Whether the one matrix is `[inputs, outputs]`.
    transposed: bool,
}

impl Fp8 {
    /// `None` unless the engine asks for it, and the parts' rows follow each other.
    pub fn new(parts: &[Param], transposed: bool) -> Option<Self> {
        let suits = parts.iter().all(Param::is_multiplied_in_fp8) && (parts.len() == 1 || !transposed);
        let shape = (1, parts.iter().map(|part| part.dims()[0]).sum(), parts.first()?.dims()[1]);
        suits.then(|| Self { matrices: Matrices { parts: parts.to_vec(), shape }, transposed })
    }
}

impl Weight for Fp8 {
    fn params(&self) -> &[Param] {
        &self.matrices.parts
    }

    fn shape(&self) -> (usize, usize) {
        let (_, rows, columns) = self.matrices.shape;
        if self.transposed { (rows, columns) } else { (columns, rows) }
    }

    fn is_plain(&self) -> bool {
        !self.transposed
    }

    fn form(&self) -> Form {
        Form::Fp8.only_if(!self.matrices.parts[0].skips_fp8())
    }

    fn multiply(&self, x: &Tensor, y: &Target) -> Result<()> {
        if self.form() == Form::Plain {
            let matrix = self.matrices.values()?.squeeze(0)?;
            return matmul_into(x, &if self.transposed { matrix } else { matrix.t()? }, y);
        }
        self.matrices.in_fp8()?.multiply(x, !self.transposed, None, None, y)
    }

    fn multiply_onto(&self, x: &Tensor, residual: &Tensor) -> Result<Option<Tensor>> {
        if self.form() == Form::Plain {
            return Ok(None);
        }
        let y = Target { tensor: empty_like(x, x.dim(0)?, self.shape().1)?, accumulate: false };
        self.matrices.in_fp8()?.multiply(x, !self.transposed, None, Some(residual), &y).map(|()| Some(y.tensor))
    }

    fn input_gradient(&self, dy: &Tensor, dx: &Target) -> Result<()> {
        self.matrices.in_fp8()?.multiply(dy, self.transposed, None, None, dx)
    }

    fn write_gradients(&self, x: &Tensor, dy: &Tensor) -> Result<()> {
        let (rows, columns) = if self.transposed { (x, dy) } else { (dy, x) };
        self.matrices.write_gradient(x, |target| fp8::sum_products(rows, columns, None, false, target))
    }
}
