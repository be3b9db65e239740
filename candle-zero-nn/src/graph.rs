//! What the layers and ops share.

use candle_core::{D, DType, Result, Tensor, bail};
use candle_zero::{Block, Param};

/// Whether a backward could want a gradient for any of these.
pub(crate) fn any_tracked(tensors: &[&Tensor]) -> bool {
    tensors.iter().any(|tensor| tensor.track_op())
}

/// Whether the fused kernels take this tensor's type on its device.
pub(crate) fn fits_kernels(tensor: &Tensor) -> bool {
    match tensor.dtype() {
        DType::F32 => !tensor.device().is_metal(),
        DType::BF16 | DType::F16 => tensor.device().is_cuda(),
        _ => false,
    }
}

/// The type in which to add up values of `dtype`.
pub(crate) fn wide(dtype: DType) -> DType {
    if dtype == DType::F64 { dtype } else { DType::F32 }
}

/// The contiguous `[tokens, width]` form that the kernels take.
pub(crate) fn rows(tensor: &Tensor) -> Result<Tensor> {
    let width = tensor.dim(D::Minus1)?;
    tensor.reshape((tensor.dims()[..tensor.rank() - 1].iter().product::<usize>(), width))
}

/// `dims` with another last axis.
pub(crate) fn with_width(dims: &[usize], width: usize) -> Vec<usize> {
    dims.iter().take(dims.len().saturating_sub(1)).copied().chain([width]).collect()
}

/// Runs a block that has one output.
pub(crate) fn apply_one(block: impl Block, inputs: &[&Tensor]) -> Result<Tensor> {
    let Some(output) = candle_zero::apply(block, inputs)?.pop() else { bail!("a layer lost its output") };
    Ok(output)
}

/// The gradient of a block's only output.
pub(crate) fn only_gradient(mut output_grads: Vec<Option<Tensor>>) -> Result<Tensor> {
    let Some(gradient) = output_grads.pop().flatten() else { bail!("a layer's backward ran without a gradient") };
    Ok(gradient)
}

/// Hands out a layer's tensor. candle-nn's accessors cannot fail, so a gather that does leaves the tensor released,
/// and its first use is the error.
pub(crate) fn exposed<'a>(tensor: &'a Tensor, param: Option<&Param>) -> &'a Tensor {
    param.map(Param::expose);
    tensor
}
