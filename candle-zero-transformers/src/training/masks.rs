//! What a mask adds to the scores that it hides.

use candle::DType;

/// A very low value that is still finite in `dtype`.
pub(crate) fn lowest(dtype: DType) -> f32 {
    match dtype {
        DType::F16 => -65504.0,
        DType::BF16 => f32::MIN / 2.0,
        _ => f32::MIN,
    }
}
