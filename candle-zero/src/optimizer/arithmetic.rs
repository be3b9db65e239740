//! Passes over contiguous tensors that several optimizers make.

use candle_core::{DType, Result, Tensor};
use candle_zero_kernels::{self as kernels, Descent};

/// A new tensor with `values * factor`.
pub(super) fn scaled(values: &Tensor, factor: f64, dtype: DType) -> Result<Tensor> {
    kernels::converted(values, Some(&Tensor::new(&[factor as f32], values.device())?), dtype)
}

/// `target = keep * target + factor * values`, in place.
pub(super) fn blend(target: &Tensor, keep: f64, values: &Tensor, factor: f64) -> Result<()> {
    kernels::descend(target, None, values, &Descent { shrink: keep as f32, rate: -factor as f32, ..Descent::default() })
}

/// Adds `values` to the elements of the vector `sum` from `first` on.
pub(super) fn add_at(sum: &Tensor, first: usize, values: &Tensor) -> Result<()> {
    kernels::add(values, &sum.narrow(0, first, values.elem_count())?)
}

/// The sum of the squares, as one f32.
pub(super) fn squares(values: &Tensor) -> Result<Tensor> {
    let total = Tensor::zeros(1, DType::F64, values.device())?;
    kernels::add_squares(values, &total)?;
    total.to_dtype(DType::F32)
}

/// The roots of two sums of squares. The host waits for them.
pub(super) fn norms(squares: &Tensor) -> Result<[f64; 2]> {
    let squares = squares.to_vec1::<f32>()?;
    Ok([0, 1].map(|which| f64::from(squares[which]).sqrt()))
}
