//! Tensor ops. Those that candle-nn fuses give the same values here, and have gradients.

pub use candle_nn::ops::*;

use candle_core::{D, ModuleT, Result, Tensor, bail};
use candle_zero::{with_backward, with_input_backward};
use candle_zero_kernels::{self as kernels, Activation, Target};

use crate::attention::Unfused;
use crate::graph::{any_tracked, fits_kernels, rows, wide};

/// Softmax over the last axis.
pub fn softmax_last_dim(xs: &Tensor) -> Result<Tensor> {
    with_backward(candle_nn::ops::softmax_last_dim(&xs.detach())?, &[xs], |y, dy| {
        let (dtype, y, dy) = (y.dtype(), y.to_dtype(wide(y.dtype()))?, dy.to_dtype(wide(y.dtype()))?);
        let mean = (&y * &dy)?.sum_keepdim(D::Minus1)?;
        Ok(vec![Some((dy.broadcast_sub(&mean)? * y)?.to_dtype(dtype)?)])
    })
}

/// `x · sigmoid(x)`.
pub fn silu(xs: &Tensor) -> Result<Tensor> {
    if !xs.track_op() || !fits_kernels(xs) || xs.rank() == 0 {
        return xs.silu();
    }
    with_silu_backward(xs.detach().silu()?, xs, false)
}

/// The [`silu`] of the first half of the last axis, times its second half.
pub fn swiglu(xs: &Tensor) -> Result<Tensor> {
    if !xs.track_op() || !fits_kernels(xs) || xs.rank() == 0 {
        return candle_nn::ops::swiglu(xs);
    }
    let dims = [&xs.dims()[..xs.rank() - 1], &[xs.dim(D::Minus1)? / 2]].concat();
    with_silu_backward(kernels::activate(&rows(&xs.detach())?, Activation::Silu, true)?.reshape(dims)?, xs, true)
}

fn with_silu_backward(y: Tensor, xs: &Tensor, is_gated: bool) -> Result<Tensor> {
    let x = xs.detach();
    with_input_backward(y, xs, move |dy| {
        let overwritten = kernels::converted(&rows(dy)?, None, dy.dtype())?;
        kernels::activate_backward(&rows(&x)?, &overwritten, Activation::Silu, is_gated)?.reshape(x.shape())
    })
}

/// Divides the last axis by its root mean square, and scales it by `alpha`.
pub fn rms_norm(xs: &Tensor, alpha: &Tensor, eps: f32) -> Result<Tensor> {
    if !fits_kernels(xs) && any_tracked(&[xs, alpha]) {
        return candle_nn::ops::rms_norm_slow(xs, alpha, eps);
    }
    let (x, weight) = (xs.detach(), alpha.detach());
    with_backward(candle_nn::ops::rms_norm(&x, &weight, eps)?, &[xs, alpha], move |_, dy| {
        let (of_weight, (_, rstd)) = (gradient_of(&weight)?, kernels::rms_norm(&rows(&x)?, &weight, eps)?);
        let dx = kernels::rms_norm_backward(&rows(dy)?, &rows(&x)?, &weight, &rstd, None, Some(&of_weight))?;
        Ok(vec![Some(dx.reshape(x.shape())?), Some(of_weight.tensor)])
    })
}

/// Gives the last axis a mean of 0 and a variance of 1, scales it by `alpha` and adds `beta`.
pub fn layer_norm(xs: &Tensor, alpha: &Tensor, beta: &Tensor, eps: f32) -> Result<Tensor> {
    if !fits_kernels(xs) && any_tracked(&[xs, alpha, beta]) {
        return candle_nn::ops::layer_norm_slow(xs, alpha, beta, eps);
    }
    let (x, weight, bias) = (xs.detach(), alpha.detach(), beta.detach());
    with_backward(candle_nn::ops::layer_norm(&x, &weight, &bias, eps)?, &[xs, alpha, beta], move |_, dy| {
        let (of_weight, of_bias, input) = (gradient_of(&weight)?, gradient_of(&bias)?, rows(&x)?);
        let ((_, moments), targets) = (kernels::layer_norm(&input, &weight, &bias, eps)?, [&of_weight, &of_bias]);
        let dx = kernels::layer_norm_backward(&rows(dy)?, &input, &weight, &moments, None, targets.map(Some))?;
        Ok(vec![Some(dx.reshape(x.shape())?), Some(of_weight.tensor), Some(of_bias.tensor)])
    })
}

fn gradient_of(vector: &Tensor) -> Result<Target> {
    Ok(Target { tensor: kernels::empty(vector.shape(), vector.dtype(), vector.device())?, accumulate: false })
}

/// The maximum of each square of `size` in `[batch, channels, height, width]`, `stride` apart.
///
/// Train with this instead of `Tensor::max_pool2d`, whose gradient is too small by the square's area, and missing
/// where squares overlap.
pub fn max_pool2d(xs: &Tensor, size: usize, stride: usize) -> Result<Tensor> {
    let (_, _, height, width) = xs.dims4()?;
    if !xs.track_op() || size == 0 || stride == 0 || size > height.min(width) {
        return xs.max_pool2d_with_stride(size, stride);
    }
    [(2, height), (3, width)].into_iter().try_fold(xs.contiguous()?, |xs, (axis, len)| {
        let shifted = |by: usize| {
            let places = (0..=len - size).step_by(stride).map(|start| (start + by) as u32);
            xs.index_select(&Tensor::from_iter(places, xs.device())?, axis)
        };
        (1..size).try_fold(shifted(0)?, |best, by| best.maximum(&shifted(by)?))
    })
}

/// Resizes `[batch, channels, height, width]` by taking the nearest element.
///
/// Train with this instead of `Tensor::upsample_nearest2d` or `interpolate2d`, whose backward takes one whole factor
/// only, and drops the gradient from the input's other uses.
pub fn upsample_nearest2d(xs: &Tensor, height: usize, width: usize) -> Result<Tensor> {
    if !xs.track_op() {
        return xs.upsample_nearest2d(height, width);
    }
    let (_, _, old_height, old_width) = xs.dims4()?;
    [(2, old_height, height), (3, old_width, width)].into_iter().try_fold(xs.contiguous()?, |xs, (axis, from, to)| {
        let places = (0..to).map(|at| (at as f64 * (from as f64 / to as f64)) as u32);
        xs.index_select(&Tensor::from_iter(places, xs.device())?, axis)
    })
}

/// Scaled dot-product attention on `[batch, heads, tokens, width]`. A `softcapping` of 1 is none.
pub fn sdpa(
    q: &Tensor,
    k: &Tensor,
    v: &Tensor,
    mask: Option<&Tensor>,
    do_causal: bool,
    scale: f32,
    softcapping: f32,
) -> Result<Tensor> {
    if !any_tracked(&[q, k, v]) && !mask.is_some_and(Tensor::track_op) {
        return candle_nn::ops::sdpa(q, k, v, mask, do_causal, scale, softcapping);
    }
    let first_query = do_causal.then_some(k.dim(2)?.saturating_sub(q.dim(2)?));
    Unfused { scale, first_query, mask, softcap: (softcapping != 1.0).then_some(softcapping) }.run(q, k, v)
}

/// Zeroes each element with probability `drop_p`, and scales the others up to keep the mean.
///
/// On a thread that has an engine the mask is a function of its place in the model, so recompute sees the same one.
/// It is also the same under every layout if the first axis is the rows of a [`candle_zero::MicroBatch`], or inside
/// [`candle_zero::with_sample_keys`].
pub fn dropout(xs: &Tensor, drop_p: f32) -> Result<Tensor> {
    if !(0.0..1.0).contains(&drop_p) {
        bail!("the dropout probability must be at least 0 and below 1, not {drop_p}");
    }
    if drop_p == 0.0 {
        return Ok(xs.clone());
    }
    let mask = if fits_kernels(xs) && xs.rank() > 0 { candle_zero::next_dropout(xs, drop_p)? } else { None };
    let Some(mask) = mask else { return candle_nn::ops::dropout(xs, drop_p) };
    let masked = move |x: &Tensor| kernels::dropout(&rows(x)?, &mask, None)?.reshape(x.shape());
    with_input_backward(masked(&xs.detach())?, xs, masked)
}

/// [`dropout`] as a layer.
#[derive(Clone, Debug)]
pub struct Dropout {
    drop_p: f32,
}

impl Dropout {
    /// A layer that drops elements with this probability.
    pub fn new(drop_p: f32) -> Self {
        Self { drop_p }
    }

    /// Drops elements if `train` is set.
    pub fn forward(&self, xs: &Tensor, train: bool) -> Result<Tensor> {
        dropout(xs, if train { self.drop_p } else { 0.0 })
    }
}

impl ModuleT for Dropout {
    fn forward_t(&self, xs: &Tensor, train: bool) -> Result<Tensor> {
        self.forward(xs, train)
    }
}
