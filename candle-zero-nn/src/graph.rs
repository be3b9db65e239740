//! What the layers and ops share.

use candle_core::{DType, Tensor};
use candle_zero::Param;
pub(crate) use candle_zero_layers::rows;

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

/// Hands out a layer's tensor. candle-nn's accessors cannot fail, so a gather that does leaves the tensor released,
/// and its first use is the error.
pub(crate) fn exposed<'a>(tensor: &'a Tensor, param: Option<&Param>) -> &'a Tensor {
    param.map(Param::expose);
    tensor
}
