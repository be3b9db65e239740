//! Matrix products in FP8: on Hopper GPUs from bf16, and on the CPU as a twin that rounds in the same way from f32.
//!
//! A value is an E4M3 code times a scale. A row's scale makes its largest value just 448, so that an outlier, which weighs
//! most in every sum, is not rounded at all. The scales of weights and tiles differ only by powers of two, so there a
//! value keeps its four leading bits whatever its neighbours are, unless one of them is more than 2¹³ times as large.
//! Values lie in three ways:
//!
//! | Form | Of | A scale for each | Bytes |
//! | --- | --- | --- | --- |
//! | Rows | Activations and their gradients | Token | A u8 matrix: the codes, zeros up to a multiple of 128, and 128 bytes that start with the f32 scale |
//! | [`Records`] | Weights, as they are kept and sent | 128 elements in a row | 4,096 codes, then their 32 scales in bf16 |
//! | Tiles | The right operand, made for one product | 128 × 128 | As tensor cores read them |

mod code;
mod product;
#[cfg(feature = "cuda")]
mod product_cuda;
mod records;
mod rows;

use candle_core::{DType, Device, Result, Tensor, bail};

pub use self::product::{Matrices, sum_products};
pub use self::records::Records;
pub use self::rows::{activate, activate_backward, dequantize, quantize, rms_norm, row_bytes};

/// The elements that share a scale in [`Records`], and the side of a tile.
pub const BLOCK: usize = 128;

/// Fails, with the reason, unless `device` can multiply in FP8 while it computes in `dtype`.
pub fn check_device(device: &Device, dtype: DType) -> Result<()> {
    #[cfg(feature = "cuda")]
    if let Some(gpu) = crate::cuda::Gpu::of(device)? {
        crate::compatibility::check_has_fp8(gpu.capability())?;
    }
    if dtype != compute_type(device) {
        bail!("FP8 products need bf16 on a GPU, and f32 on the CPU, but the model computes in {}", dtype.as_str())
    }
    Ok(())
}

/// The type of what is quantized on `device`, and of the products.
pub fn compute_type(device: &Device) -> DType {
    if device.is_cpu() { DType::F32 } else { DType::BF16 }
}

/// Whether `x` holds rows in FP8.
pub fn is_quantized(x: &Tensor) -> bool {
    x.dtype() == DType::U8
}
