//! The older name of [`flash_attn`].

use candle_core::{Result, Tensor, WithDType};

use crate::attention::{AttnMask, flash_attn};

/// [`flash_attn`] with the mask as a tensor.
#[deprecated(note = "use `attention::flash_attn`")]
pub fn run_flash_attn_cpu<T: WithDType + num_traits::Float>(
    q: &Tensor,
    k: &Tensor,
    v: &Tensor,
    mask: Option<&Tensor>,
    softmax_scale: f32,
    max_bias: Option<f32>,
    softcap: Option<f32>,
) -> Result<Tensor> {
    flash_attn::<T>(q, k, v, softmax_scale, mask.cloned().map_or(AttnMask::None, AttnMask::Mask), max_bias, softcap)
}
