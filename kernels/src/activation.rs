//! Activation functions, plain and gated.

use std::f32::consts::{FRAC_1_SQRT_2, FRAC_2_SQRT_PI};

use candle_core::{Result, Tensor, bail};
use rayon::prelude::*;

use crate::{check, cpu, empty, host};

/// An activation function. `cuda/activation.cuh` lists them in the same order.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Activation {
    /// `x · sigmoid(x)`.
    Silu,
    /// `max(x, 0)`.
    Relu,
    /// `x · Φ(x)`, with the normal distribution function by `erf`.
    Gelu,
    /// GELU with `tanh` in place of `erf`.
    GeluTanh,
    /// `max(x, 0)²`.
    ReluSquared,
    /// `1 / (1 + exp(-x))`.
    Sigmoid,
    /// `tanh(x)`.
    Tanh,
}

/// Evaluates `$body` with `$function` bound to the activation's own function, so that each gets its own loop.
macro_rules! with_function {
    ($activation:expr, $function:ident => $body:expr) => {
        with_function!(
            $activation, $function => $body,
            Silu silu, Relu relu, Gelu gelu, GeluTanh gelu_tanh, ReluSquared relu_squared, Sigmoid sigmoid, Tanh tanh
        )
    };
    ($activation:expr, $function:ident => $body:expr, $($variant:ident $name:ident),*) => {
        match $activation {
            $(Activation::$variant => {
                let $function = $name;
                $body
            })*
        }
    };
}

/// `activation(x)`, or if `gated`, `activation(gate) * up` where each row of `x` is `[gate | up]`.
pub fn activate(x: &Tensor, activation: Activation, gated: bool) -> Result<Tensor> {
    let _span = crate::profile::op("activate");
    let (tokens, width) = output_shape("activate", x, gated)?;
    let y = empty((tokens, width), x.dtype(), x.device())?;
    #[cfg(feature = "cuda")]
    if let Some(gpu) = crate::cuda::Gpu::of(x.device())? {
        let kernel = gpu.kernel("activation", "activate", [x]);
        return kernel.over(tokens * width, &[x, &y, &(activation as i32), &gated, &tokens, &width]).map(|()| y);
    }
    let x = &*host::span::<f32>(x)?;
    host::write(&y, |y| with_function!(activation, function => forward_on_cpu(x, y, width, gated, function)))?;
    Ok(y)
}

/// Returns the gradient of `x`, and overwrites `dy` with [`activate`]'s result, which therefore need not be kept for the
/// next weight's gradient.
pub fn activate_backward(x: &Tensor, dy: &Tensor, activation: Activation, gated: bool) -> Result<Tensor> {
    const OP: &str = "activate_backward";
    let _span = crate::profile::op("activate_backward");
    let (tokens, width) = output_shape(OP, x, gated)?;
    check::like(OP, "dy", dy, &[tokens, width], x)?;
    check::apart(OP, "dy", dy, [x])?;
    #[cfg(feature = "cuda")]
    if let Some(gpu) = crate::cuda::Gpu::of(x.device())? {
        let (kernel, dx) = (gpu.kernel("activation", OP, [x]), empty(x.shape(), x.dtype(), x.device())?);
        return kernel.over(tokens * width, &[x, dy, &dx, &(activation as i32), &gated, &tokens, &width]).map(|()| dx);
    }
    let (shape, x) = (x.shape(), &*host::span::<f32>(x)?);
    let mut dx = vec![0.0; x.len()];
    if !x.is_empty() {
        host::write(
            dy,
            |dy| with_function!(activation, function => backward_on_cpu(x, dy, &mut dx, width, gated, function)),
        )?;
    }
    cpu::tensor(dx, shape)
}

pub(crate) fn output_shape(op: &str, x: &Tensor, gated: bool) -> Result<(usize, usize)> {
    check::compute_type(op, x)?;
    let (tokens, width) = check::matrix(op, "x", x)?;
    if gated && width % 2 == 1 {
        bail!("{op}: a gated input is [gate | up], so its width must be even, but is {width}")
    }
    Ok((tokens, if gated { width / 2 } else { width }))
}

fn forward_on_cpu(x: &[f32], y: &mut [f32], width: usize, gated: bool, function: impl Fn(f32) -> (f32, f32) + Sync) {
    cpu::for_rows(
        y,
        width,
        #[inline(always)]
        |token, y| {
            if gated {
                let (gate, up) = cpu::row(x, 2 * width, token).split_at(width);
                for ((y, gate), up) in y.iter_mut().zip(gate).zip(up) {
                    *y = function(*gate).0 * up;
                }
            } else {
                for (y, x) in y.iter_mut().zip(cpu::row(x, width, token)) {
                    *y = function(*x).0;
                }
            }
        },
    )
}

fn backward_on_cpu(
    x: &[f32],
    dy: &mut [f32],
    dx: &mut [f32],
    width: usize,
    gated: bool,
    function: impl Fn(f32) -> (f32, f32) + Sync,
) {
    let (rows, x_width) = (cpu::task_rows(width), if gated { 2 * width } else { width });
    let tasks = (x.par_chunks(rows * x_width), dy.par_chunks_mut(rows * width), dx.par_chunks_mut(rows * x_width));
    tasks.into_par_iter().for_each(|(x, dy, dx)| {
        cpu::vectorised(
            #[inline(always)]
            || {
                if !gated {
                    for ((x, dy), dx) in x.iter().zip(dy).zip(dx) {
                        let (value, slope) = function(*x);
                        (*dx, *dy) = (*dy * slope, value);
                    }
                    return;
                }
                for ((x, dy), dx) in x.chunks(x_width).zip(dy.chunks_mut(width)).zip(dx.chunks_mut(x_width)) {
                    let ((gate, up), (d_gate, d_up)) = (x.split_at(width), dx.split_at_mut(width));
                    for ((((gate, up), dy), d_gate), d_up) in gate.iter().zip(up).zip(dy).zip(d_gate).zip(d_up) {
                        let (value, slope) = function(*gate);
                        (*d_gate, *d_up, *dy) = (*dy * up * slope, *dy * value, value * up);
                    }
                }
            },
        )
    });
}

// Each function returns its value and its slope.

#[inline(always)]
fn relu(x: f32) -> (f32, f32) {
    if x <= 0.0 { (0.0, 0.0) } else { (x, 1.0) }
}

#[inline(always)]
fn relu_squared(x: f32) -> (f32, f32) {
    let positive = relu(x).0;
    (positive * positive, 2.0 * positive)
}

#[inline(always)]
fn sigmoid(x: f32) -> (f32, f32) {
    let small = cpu::exp(-x.abs());
    let large = 1.0 / (1.0 + small);
    (if x < 0.0 { small * large } else { large }, small * large * large)
}

/// Not vectorised: it is taken of one token a sample.
#[inline(always)]
fn tanh(x: f32) -> (f32, f32) {
    let value = x.tanh();
    (value, 1.0 - value * value)
}

#[inline(always)]
fn silu(x: f32) -> (f32, f32) {
    times_sigmoid(x, x, 1.0)
}

/// `(1 + tanh(u)) / 2` is `sigmoid(2u)`.
#[inline(always)]
fn gelu_tanh(x: f32) -> (f32, f32) {
    const LINEAR: f32 = 2.0 * FRAC_2_SQRT_PI * FRAC_1_SQRT_2;
    const CUBIC: f32 = LINEAR * 0.044715;
    times_sigmoid(x, x * (LINEAR + CUBIC * x * x), LINEAR + 3.0 * CUBIC * x * x)
}

/// `x · sigmoid(inner(x))`.
#[inline(always)]
fn times_sigmoid(x: f32, inner: f32, inner_slope: f32) -> (f32, f32) {
    let (value, slope) = sigmoid(inner);
    (x * value, value + x * slope * inner_slope)
}

/// With Abramowitz and Stegun's formula 7.1.26 for `erfc`, which is within 1.5 · 10⁻⁷.
#[inline(always)]
fn gelu(x: f32) -> (f32, f32) {
    let bell = cpu::exp(-0.5 * x * x);
    let t = 1.0 / (1.0 + 0.327_591_1 * FRAC_1_SQRT_2 * x.abs());
    let tail = 0.5 * bell * t * cpu::polynomial(t, [1.061_405_4, -1.453_152, 1.421_413_8, -0.284_496_72, 0.254_829_6]);
    let below = if x < 0.0 { tail } else { 1.0 - tail };
    (x * below, below + x * bell * (0.5 * FRAC_2_SQRT_PI * FRAC_1_SQRT_2))
}

/// [`activate`].
pub fn twin(x: &Tensor, activation: Activation, gated: bool) -> Result<Tensor> {
    if gated {
        let width = x.dim(1)? / 2;
        return twin(&x.narrow(1, 0, width)?, activation, false)? * x.narrow(1, width, width)?;
    }
    let odd = match activation {
        Activation::Relu => return x.relu(),
        Activation::ReluSquared => return x.relu()?.sqr(),
        Activation::Sigmoid => return (x * 0.5)?.tanh()?.affine(0.5, 0.5),
        Activation::Tanh => return x.tanh(),
        Activation::Silu => (x * 0.5)?.tanh()?,
        Activation::Gelu => (x * 0.5f64.sqrt())?.erf()?,
        Activation::GeluTanh => ((x + ((x.sqr()? * x)? * 0.044715)?)? * std::f64::consts::FRAC_2_PI.sqrt())?.tanh()?,
    };
    x * odd.affine(0.5, 0.5)?
}
