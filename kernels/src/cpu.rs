//! What the CPU forms share: tasks, run-time choice of instructions, and arithmetic that the compiler vectorises.
//!
//! Work is cut into tasks by its size alone and sums have a fixed order, so results do not depend on the number of
//! threads. Rayon runs a lone task on the calling thread, which keeps small inputs cheap.

use candle_core::{Device, Result, Shape, Tensor, WithDType};
use half::{bf16, f16};
use rayon::prelude::*;

/// The elements of one task: enough to pay for waking a thread.
pub(crate) const TASK: usize = 1 << 15;

/// Independent partial sums, enough to fill four AVX2 registers.
const LANES: usize = 32;

/// The rows of one task.
pub(crate) fn task_rows(width: usize) -> usize {
    TASK.div_ceil(width.max(1))
}

/// Runs `f` compiled for the widest vectors that this processor has. Only inlined code benefits, so `f` and all that
/// its loops call are `#[inline(always)]`.
#[inline(always)]
pub(crate) fn vectorised<R>(f: impl FnOnce() -> R) -> R {
    pulp::Arch::new().dispatch(f)
}

/// Calls `f(index, row)`, threaded and [`vectorised`], on each `stride` elements. The last row may be shorter.
#[inline(always)]
pub(crate) fn for_rows<T: Send>(elements: &mut [T], stride: usize, f: impl Fn(usize, &mut [T]) + Sync) {
    if elements.is_empty() {
        return;
    }
    let rows = task_rows(stride);
    elements.par_chunks_mut(rows * stride).enumerate().for_each(|(task, elements)| {
        vectorised(
            #[inline(always)]
            || {
                for (index, row) in elements.chunks_mut(stride).enumerate() {
                    f(task * rows + index, row);
                }
            },
        )
    });
}

/// Row `index` of a contiguous matrix.
#[inline(always)]
pub(crate) fn row<T>(elements: &[T], width: usize, index: usize) -> &[T] {
    &elements[index * width..][..width]
}

/// Wraps a result's elements without a copy.
pub(crate) fn tensor(elements: Vec<f32>, shape: impl Into<Shape>) -> Result<Tensor> {
    Tensor::from_vec(elements, shape.into(), &Device::Cpu)
}

/// A type that is stored, and widened to f32 for arithmetic. `half`'s own conversions branch, so do not vectorise.
pub(crate) trait Element: WithDType {
    fn widen(self) -> f32;
    fn round(value: f32) -> Self;
}

impl Element for f32 {
    #[inline(always)]
    fn widen(self) -> f32 {
        self
    }

    #[inline(always)]
    fn round(value: f32) -> Self {
        value
    }
}

impl Element for bf16 {
    #[inline(always)]
    fn widen(self) -> f32 {
        f32::from_bits(u32::from(self.to_bits()) << 16)
    }

    #[inline(always)]
    fn round(value: f32) -> Self {
        let bits = value.to_bits();
        let nearest_even = bits.wrapping_add(0x7fff).wrapping_add((bits >> 16) & 1);
        Self::from_bits(if value.is_nan() { 0x7fc0 } else { nearest_even >> 16 } as u16)
    }
}

/// The difference between the biases of f32's and f16's exponents, in f32's bits.
const F16_REBIAS: u32 = (127 - 15) << 23;

impl Element for f16 {
    #[inline(always)]
    fn widen(self) -> f32 {
        let (sign, size) = (u32::from(self.to_bits() & 0x8000) << 16, u32::from(self.to_bits() & 0x7fff));
        let subnormal = (size as i32 as f32 / (1 << 24) as f32).to_bits();
        let normal = (size << 13) + if size < 0x7c00 { F16_REBIAS } else { 2 * F16_REBIAS };
        f32::from_bits(sign | if size < 0x400 { subnormal } else { normal })
    }

    #[inline(always)]
    fn round(value: f32) -> Self {
        let (sign, size) = ((value.to_bits() >> 16) & 0x8000, value.abs().to_bits());
        // Beside 0.5, f32's last place is that of f16's subnormal numbers, so the addition rounds.
        let subnormal = (value.abs() + 0.5).to_bits().wrapping_sub(0.5f32.to_bits());
        let nearest_even = size.wrapping_sub(F16_REBIAS).wrapping_add(0xfff + ((size >> 13) & 1)) >> 13;
        let rounded = if size < F16_REBIAS + (1 << 23) { subnormal } else { nearest_even.min(0x7c00) };
        Self::from_bits((sign | if value.is_nan() { 0x7e00 } else { rounded }) as u16)
    }
}

/// `with_element!(dtype, T => body)` evaluates `body` with `T` as the [`Element`] of a type that has been checked.
macro_rules! with_element {
    ($dtype:expr, $element:ident => $body:expr) => {
        match $dtype {
            candle_core::DType::BF16 => {
                type $element = half::bf16;
                $body
            }
            candle_core::DType::F16 => {
                type $element = half::f16;
                $body
            }
            _ => {
                type $element = f32;
                $body
            }
        }
    };
}
pub(crate) use with_element;

#[inline(always)]
pub(crate) fn dot(a: &[f32], b: &[f32]) -> f32 {
    let ((a, a_rest), (b, b_rest)) = (a.as_chunks::<LANES>(), b.as_chunks::<LANES>());
    let mut sums = [0.0; LANES];
    for (a, b) in a.iter().zip(b) {
        for lane in 0..LANES {
            sums[lane] += a[lane] * b[lane];
        }
    }
    sums.iter().sum::<f32>() + a_rest.iter().zip(b_rest).map(|(a, b)| a * b).sum::<f32>()
}

/// The sum of `term(x)`, in f64.
#[inline(always)]
pub(crate) fn sum_of<T: Copy>(elements: &[T], term: impl Fn(T) -> f64) -> f64 {
    let (chunks, rest) = elements.as_chunks::<LANES>();
    let mut sums = [0.0; LANES];
    for chunk in chunks {
        for lane in 0..LANES {
            sums[lane] += term(chunk[lane]);
        }
    }
    sums.iter().sum::<f64>() + rest.iter().map(|&x| term(x)).sum::<f64>()
}

/// The largest `term(x)` that is not NaN.
#[inline(always)]
pub(crate) fn max_of(elements: &[f32], term: impl Fn(f32) -> f32) -> f32 {
    let larger = |a: f32, b: f32| if b > a { b } else { a };
    let (chunks, rest) = elements.as_chunks::<LANES>();
    let mut maxima = [f32::NEG_INFINITY; LANES];
    for chunk in chunks {
        for lane in 0..LANES {
            maxima[lane] = larger(maxima[lane], term(chunk[lane]));
        }
    }
    maxima.into_iter().chain(rest.iter().map(|&x| term(x))).fold(f32::NEG_INFINITY, larger)
}

/// The polynomial with these coefficients, the highest power's first.
#[inline(always)]
pub(crate) fn polynomial<const N: usize>(x: f32, coefficients: [f32; N]) -> f32 {
    let mut sum = coefficients[0];
    for coefficient in &coefficients[1..] {
        sum = sum * x + coefficient;
    }
    sum
}

/// eˣ to within two units in the last place, up to e⁸⁸. Results under 10⁻³⁰ are zero, because the subnormal numbers
/// that they would lead to are slow to multiply.
#[inline(always)]
pub(crate) fn exp(x: f32) -> f32 {
    const LOWEST: f32 = -69.0;
    // Adding 1.5 · 2²³ rounds to an integer, and leaves that integer in the low bits.
    const ROUNDER: f32 = 12_582_912.0;
    // ln 2 in two parts, of which the first has an exact product with any exponent.
    const LN_2: (f32, f32) = (355.0 / 512.0, (std::f64::consts::LN_2 - 355.0 / 512.0) as f32);
    let bounded = x.clamp(LOWEST, 88.0);
    let shifted = bounded * std::f32::consts::LOG2_E + ROUNDER;
    let exponent = shifted - ROUNDER;
    let rest = bounded - exponent * LN_2.0 - exponent * LN_2.1;
    // Taylor's series, in pairs of terms that do not wait for each other.
    let square = rest * rest;
    let middle = (0.5 + rest * (1.0 / 6.0)) + square * (1.0 / 24.0 + rest * (1.0 / 120.0));
    let series = 1.0 + (rest + square * (middle + (square * square) * (1.0 / 720.0 + rest * (1.0 / 5040.0))));
    let power = f32::from_bits(shifted.to_bits().wrapping_add(127) << 23);
    if x < LOWEST { 0.0 } else { series * power }
}

/// `tanh(x)` to within a few units in the last place.
#[inline(always)]
pub(crate) fn tanh(x: f32) -> f32 {
    // Near zero the quotient would lose its digits to the subtraction.
    let series = x * polynomial(x * x, [62.0 / 2835.0, -17.0 / 315.0, 2.0 / 15.0, -1.0 / 3.0, 1.0]);
    if x.abs() < 0.3 { series } else { 1.0 - 2.0 / (1.0 + exp(2.0 * x)) }
}
