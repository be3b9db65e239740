//! DoRA: a weight whose rows have the direction of the base plus an adapter, and lengths of their own.

use candle_core::{D, DType, Result, Tensor};
use candle_zero::{Adapter, Param};
use candle_zero_kernels::{self as kernels, Target};

use super::dense::Dense;
use super::{Weight, with_columns};
use crate::factor::Factor;

/// The matrix is made anew for each product. As in PEFT, the direction's length takes no gradient.
#[derive(Debug)]
pub(super) struct Decomposed {
    base: Dense,
    /// For each of its matrices, any adapter with its lengths.
    adapters: Vec<Option<(Adapter, Param)>>,
    params: Vec<Param>,
    scale: Factor,
}

impl Decomposed {
    /// `adapters` are at least one.
    pub fn new(base: Dense, adapters: &[Adapter]) -> Self {
        let (axis, mut end) = (usize::from(base.transposed), 0);
        let own = |matrix: &Param| {
            end += matrix.dims()[axis];
            let adapter = adapters.iter().find(|adapter| adapter.outputs.end == end)?;
            Some((adapter.clone(), adapter.magnitudes.clone()?))
        };
        let of_each: Vec<_> = base.matrices.iter().map(own).collect();
        let added = of_each.iter().flatten().flat_map(|(adapter, lengths)| [&adapter.a, &adapter.b, lengths]);
        let params = base.matrices.iter().chain(added).cloned().collect();
        Self { base, adapters: of_each, params, scale: Factor::new(adapters[0].scale) }
    }

    /// `[outputs, inputs]` in f32, and a column of its rows' lengths.
    fn direction(&self, matrix: &Param, adapter: &Adapter) -> Result<(Tensor, Tensor)> {
        let sum = kernels::converted(&self.base.values(matrix)?.contiguous()?, None, DType::F32)?;
        let b = self.scale.times_as(&adapter.b.weight()?, adapter.b.weight()?.dtype())?;
        kernels::matmul_into(&b, &adapter.a.weight()?, &Target { tensor: sum.clone(), accumulate: true })?;
        let lengths = sum.sqr()?.sum_keepdim(D::Minus1)?.sqrt()?.maximum(f32::MIN_POSITIVE)?;
        Ok((sum, lengths))
    }

    /// Gives `work` each `[outputs, inputs]` matrix, with its number and its columns of `y`.
    fn for_matrices(&self, y: &Tensor, dtype: DType, work: impl Fn(usize, Tensor, Tensor) -> Result<()>) -> Result<()> {
        for (index, (matrix, columns)) in self.parts(y)?.into_iter().enumerate() {
            let values = match &self.adapters[index] {
                Some((adapter, wanted)) => {
                    let (direction, lengths) = self.direction(&matrix, adapter)?;
                    let gains = (wanted.weight()?.unsqueeze(1)? / lengths)?;
                    kernels::converted(&direction.broadcast_mul(&gains)?, None, dtype)?
                }
                None => self.base.values(&matrix)?,
            };
            work(index, values, columns)?;
        }
        Ok(())
    }

    fn parts(&self, y: &Tensor) -> Result<Vec<(Param, Tensor)>> {
        with_columns(self.base.matrices.clone(), usize::from(self.base.transposed), y)
    }
}

impl Weight for Decomposed {
    fn params(&self) -> &[Param] {
        &self.params
    }

    fn shape(&self) -> (usize, usize) {
        self.base.shape()
    }

    fn multiply(&self, x: &Tensor, y: &Target) -> Result<()> {
        self.for_matrices(&y.tensor, x.dtype(), |_, matrix, tensor| {
            kernels::matmul_into(x, &matrix.t()?, &Target { tensor, ..*y })
        })
    }

    fn input_gradient(&self, dy: &Tensor, dx: &Target) -> Result<()> {
        self.for_matrices(dy, dy.dtype(), |index, matrix, dy| {
            kernels::matmul_into(&dy, &matrix, &Target { accumulate: dx.accumulate || index > 0, ..dx.clone() })
        })
    }

    fn write_gradients(&self, x: &Tensor, dy: &Tensor) -> Result<()> {
        for ((matrix, dy), adapter) in self.parts(dy)?.into_iter().zip(&self.adapters) {
            let Some((adapter, wanted)) = adapter else {
                Dense { matrices: vec![matrix], ..self.base }.write_gradients(x, &dy)?;
                continue;
            };
            let (direction, lengths) = self.direction(&matrix, adapter)?;
            let whole = kernels::empty(direction.shape(), DType::F32, x.device())?;
            kernels::matmul_into(&dy.t()?, x, &Target { tensor: whole.clone(), accumulate: false })?;
            let whole = whole.broadcast_div(&lengths)?;
            wanted.gradient()?.map_or(Ok(()), |target| target.store(&(&whole * direction)?.sum(D::Minus1)?))?;
            let whole = self.scale.times_as(&whole.broadcast_mul(&wanted.weight()?.unsqueeze(1)?)?, x.dtype())?;
            let (a, b) = (adapter.a.weight()?, adapter.b.weight()?);
            adapter.a.gradient()?.map_or(Ok(()), |target| kernels::matmul_into(&b.t()?, &whole, &target))?;
            adapter.b.gradient()?.map_or(Ok(()), |target| kernels::matmul_into(&whole, &a.t()?, &target))?;
        }
        Ok(())
    }
}
