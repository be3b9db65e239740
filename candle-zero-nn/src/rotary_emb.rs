//! Rotary position embeddings, with gradients.

pub use candle_nn::rotary_emb::*;

use candle_core::{Result, Tensor};
use candle_nn::rotary_emb as fused;
use candle_zero::with_backward;

use crate::graph::any_tracked;

type Rotate = fn(&Tensor, &Tensor, &Tensor) -> Result<Tensor>;

/// A rotation's backward is the rotation by the opposite angle. Learnt angles need the plain form.
fn rotate(fused: Rotate, plain: Rotate, xs: &Tensor, cos: &Tensor, sin: &Tensor) -> Result<Tensor> {
    if any_tracked(&[cos, sin]) {
        return plain(xs, cos, sin);
    }
    let (y, cos, sin) = (fused(&xs.detach(), cos, sin)?, cos.clone(), sin.clone());
    with_backward(y, &[xs], move |_, dy| Ok(vec![Some(fused(dy, &cos, &sin.neg()?)?)]))
}

/// Rotates `[batch, heads, tokens, width]`, pairing the two halves of the last axis.
pub fn rope(xs: &Tensor, cos: &Tensor, sin: &Tensor) -> Result<Tensor> {
    rotate(fused::rope, rope_slow, xs, cos, sin)
}

/// Rotates `[batch, heads, tokens, width]`, pairing neighbours on the last axis.
pub fn rope_i(xs: &Tensor, cos: &Tensor, sin: &Tensor) -> Result<Tensor> {
    rotate(fused::rope_i, rope_i_slow, xs, cos, sin)
}

/// Rotates `[batch, tokens, heads, width]`, pairing the two halves of the last axis.
pub fn rope_thd(xs: &Tensor, cos: &Tensor, sin: &Tensor) -> Result<Tensor> {
    let plain: Rotate = |xs, cos, sin| rope_slow(&xs.transpose(1, 2)?, cos, sin)?.transpose(1, 2)?.contiguous();
    rotate(fused::rope_thd, plain, xs, cos, sin)
}
