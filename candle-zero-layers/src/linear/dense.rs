//! Weights that are plain matrices in the compute type.

use candle_core::{Result, Tensor};
use candle_zero::Param;
use candle_zero_kernels::{self as kernels, Target};

use super::{Weight, with_columns};

#[derive(Debug)]
pub(super) struct Dense {
    /// One for each part.
    pub matrices: Vec<Param>,
    /// Whether they are `[inputs, outputs]`.
    pub transposed: bool,
}

impl Dense {
    /// The matrices that take one GEMM each, with the columns of `y` that they make.
    fn products(&self, y: &Tensor) -> Result<Vec<(Param, Tensor)>> {
        match self.transposed {
            true => with_columns(self.matrices.clone(), 1, y),
            false => with_columns(Param::stacked(&self.matrices)?, 0, y),
        }
    }

    /// As `[outputs, inputs]`.
    pub fn values(&self, matrix: &Param) -> Result<Tensor> {
        if self.transposed { matrix.weight()?.t() } else { matrix.weight() }
    }
}

impl Weight for Dense {
    fn params(&self) -> &[Param] {
        &self.matrices
    }

    fn shape(&self) -> (usize, usize) {
        let axis = usize::from(self.transposed);
        self.matrices.iter().fold((0, 0), |(_, outputs), part| (part.dims()[1 - axis], outputs + part.dims()[axis]))
    }

    fn is_plain(&self) -> bool {
        !self.transposed
    }

    fn multiply(&self, x: &Tensor, y: &Target) -> Result<()> {
        self.products(&y.tensor)?.into_iter().try_for_each(|(matrix, tensor)| {
            kernels::matmul_into(x, &self.values(&matrix)?.t()?, &Target { tensor, ..*y })
        })
    }

    fn multiply_onto(&self, x: &Tensor, residual: &Tensor) -> Result<Option<Tensor>> {
        let [matrix] = &self.matrices[..] else { return Ok(None) };
        kernels::matmul(x, &self.values(matrix)?.t()?, Some(residual)).map(Some)
    }

    fn input_gradient(&self, dy: &Tensor, dx: &Target) -> Result<()> {
        self.products(dy)?.into_iter().enumerate().try_for_each(|(index, (matrix, dy))| {
            let target = Target { tensor: dx.tensor.clone(), accumulate: dx.accumulate || index > 0 };
            kernels::matmul_into(&dy, &self.values(&matrix)?, &target)
        })
    }

    fn write_gradients(&self, x: &Tensor, dy: &Tensor) -> Result<()> {
        self.products(dy)?.into_iter().try_for_each(|(matrix, dy)| {
            let (rows, columns) = if self.transposed { (x, &dy) } else { (&dy, x) };
            matrix.gradient()?.map_or(Ok(()), |target| kernels::matmul_into(&rows.t()?, columns, &target))
        })
    }
}
