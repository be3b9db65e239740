//! Mamba-2's gated norm.

use candle::{Module, Result, Tensor};

use crate::models::mamba2::Mamba2Block;

/// Divides each group of the channels in `[rows, channels]` by its own root mean square.
pub(crate) fn norm_by_group(block: &Mamba2Block, xs: &Tensor) -> Result<Tensor> {
    if block.ngroups == 1 {
        return block.norm.forward(xs);
    }
    let width = block.d_inner / block.ngroups;
    let ones = Tensor::ones(width, xs.dtype(), xs.device())?;
    let groups = candle_nn::ops::rms_norm(&xs.reshape(((), width))?, &ones, block.norm.eps() as f32)?;
    groups.reshape(xs.shape())?.broadcast_mul(block.norm.weight())
}
