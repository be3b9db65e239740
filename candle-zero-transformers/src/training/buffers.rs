//! Tensors that a checkpoint stores and training leaves alone.

use candle::Tensor;
use candle_zero::Param;

/// Freezes a tensor that is a buffer in transformers, and keeps it gathered.
pub(crate) fn buffer(tensor: Tensor) -> Tensor {
    if let Some(param) = Param::claim(&tensor) {
        param.in_root().frozen();
    }
    tensor
}
