//! Where RecurrentGemma's numbers are not the plain ones.

use candle::{DType, Device, Result, Tensor};
use candle_zero::with_backward;

const MAX_SLOPE: f64 = 1000.0;

/// A gate that keeps all of the state takes the root of 0, whose true slope is infinite.
pub(crate) fn sqrt_with_bounded_slope(xs: &Tensor) -> Result<Tensor> {
    with_backward(xs.detach().sqrt()?, &[xs], |root, dy| {
        Ok(vec![Some((dy / (root * 2.0)?.maximum(1.0 / MAX_SLOPE)?)?)])
    })
}

/// The root of the width, rounded to bf16 as it was when the model was trained.
pub(crate) fn embedding_scale(width: usize) -> Result<f64> {
    Tensor::new((width as f32).sqrt(), &Device::Cpu)?.to_dtype(DType::BF16)?.to_dtype(DType::F64)?.to_scalar()
}
