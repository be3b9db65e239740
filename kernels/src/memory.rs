//! Allocating, filling and storing.

use candle_core::{DType, Device, Result, Shape, Tensor};
use half::vec::HalfBitsVecExt;

/// Where a weight's gradient goes.
#[derive(Clone, Debug)]
pub struct Target {
    /// In f32 or the compute type. It may be a view of a flat buffer.
    pub tensor: Tensor,
    /// Whether to add to what is there. If not, the memory may be uninitialised and is wholly overwritten.
    pub accumulate: bool,
}

/// A tensor to be overwritten: uninitialised on CUDA, and lazily zeroed pages on the CPU.
pub fn empty(shape: impl Into<Shape>, dtype: DType, device: &Device) -> Result<Tensor> {
    let shape = shape.into();
    #[cfg(feature = "cuda")]
    if device.is_cuda() {
        return crate::cuda::uninitialised(shape, dtype, device);
    }
    match dtype {
        // `vec!` takes zeroed pages from the allocator only for primitive types; it would write each bf16.
        DType::BF16 => Tensor::from_vec(vec![0u16; shape.elem_count()].reinterpret_into::<half::bf16>(), shape, device),
        _ => Tensor::zeros(shape, dtype, device),
    }
}
