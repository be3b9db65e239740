//! The experts' ops in plain tensor ops.

use candle_core::{D, Result, Tensor};

use super::{ClampedGate, Router};
use crate::Activation;
use crate::activation::twin as activate;

/// The scores, and `[tokens, experts]` weights that are zero for the experts which a token has not chosen.
pub fn route(router: &Router, logits: &Tensor, bias: &Tensor, scales: &Tensor) -> Result<(Tensor, Tensor)> {
    let (logits, (tokens, experts)) = ((logits * f64::from(router.logit_scale))?, logits.dims2()?);
    let scores = match router.is_sigmoid {
        true => activate(&logits, Activation::Sigmoid, false)?,
        false => logits.exp()?.broadcast_div(&logits.exp()?.sum_keepdim(1)?)?,
    };
    let is_among_best = |keys: &Tensor, count: usize| {
        keys.broadcast_ge(&keys.sort_last_dim(false)?.0.narrow(D::Minus1, count - 1, 1)?)?.to_dtype(keys.dtype())
    };
    let mut keys = scores.detach().broadcast_add(bias)?.reshape((tokens, router.groups, ()))?;
    if router.kept_groups < router.groups {
        let is_kept = is_among_best(&(is_among_best(&keys, 2)? * &keys)?.sum(2)?, router.kept_groups)?;
        keys = keys.broadcast_add(&is_kept.affine(1e9, -1e9)?.unsqueeze(2)?)?;
    }
    let mut weights = (is_among_best(&keys.reshape((tokens, experts))?, router.chosen)? * &scores)?;
    if router.renormalises {
        weights = weights.broadcast_div(&weights.sum_keepdim(1)?)?;
    }
    Ok((scores, (weights * f64::from(router.factor))?.broadcast_mul(scales)?))
}

/// [`ClampedGate::forward`].
pub fn clamped_gate(x: &Tensor, ClampedGate { alpha, limit }: ClampedGate) -> Result<Tensor> {
    let pairs = x.reshape((x.dim(0)?, (), 2))?;
    let (gate, up) = (pairs.narrow(2, 0, 1)?.minimum(limit)?, pairs.narrow(2, 1, 1)?.clamp(-limit, limit)?);
    (activate(&(&gate * f64::from(alpha))?, Activation::Sigmoid, false)? * gate * (up + 1.0)?)?.squeeze(2)
}
