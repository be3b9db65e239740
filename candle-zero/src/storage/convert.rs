//! Changing a tensor's type with our own kernel: the driver takes seconds to compile candle's on a new machine.

use candle_core::{DType, Result, Tensor};
use candle_zero_kernels::{self as kernels, Target};

/// A new tensor with the contiguous `values`, times `factor` if there is one: one f32 on their device.
pub(crate) fn converted(values: &Tensor, factor: Option<&Tensor>, dtype: DType) -> Result<Tensor> {
    let tensor = kernels::empty(values.shape(), dtype, values.device())?;
    kernels::store(values, factor, &Target { tensor: tensor.clone(), accumulate: false })?;
    Ok(tensor)
}
