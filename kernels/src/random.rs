//! Counter-based random values. `cuda/random.cu` has the same generator.

use std::f32::consts::{FRAC_1_SQRT_2, LN_2, PI};

use candle_core::{DType, Result, Tensor};

use crate::{check, cpu, host};

/// What [`fill_random`] draws from.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Distribution {
    /// Gaussian.
    Normal {
        /// The mean.
        mean: f32,
        /// The standard deviation.
        std: f32,
    },
    /// Uniform over an interval.
    Uniform {
        /// The lower end.
        low: f32,
        /// The upper end.
        high: f32,
    },
}

const GOLDEN: u64 = 0x9e37_79b9_7f4a_7c15;

/// Derives a key: output number `value` of a SplitMix64 generator that `key` seeds.
#[inline(always)]
pub fn mix(key: u64, value: u64) -> u64 {
    scramble(scramble(key.wrapping_add(GOLDEN)).wrapping_add(value.wrapping_add(1).wrapping_mul(GOLDEN)))
}

#[inline(always)]
fn scramble(mut x: u64) -> u64 {
    x = (x ^ (x >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    x = (x ^ (x >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
    x ^ (x >> 31)
}

/// Fills a contiguous f32 view. Element `i` depends on `(key, first + i)` alone, so the shards of a tensor can be filled
/// apart, and on any device with the same values to rounding.
pub fn fill_random(out: &Tensor, distribution: Distribution, key: u64, first: usize) -> Result<()> {
    check::contiguous("fill_random", "out", out)?;
    check::typed("fill_random", "out", out, &[DType::F32], out)?;
    let (normal, shift, scale) = match distribution {
        Distribution::Normal { mean, std } => (true, mean, std),
        Distribution::Uniform { low, high } => (false, low, high - low),
    };
    #[cfg(feature = "cuda")]
    if let Some(gpu) = crate::cuda::Gpu::of(out.device())? {
        let (kernel, count) = (gpu.kernel("random", "fill_random", []), out.elem_count());
        return kernel.over(count, &[out, &normal, &shift, &scale, &key, &first, &count]);
    }
    host::write(out, |out| {
        cpu::for_rows(
            out,
            cpu::TASK,
            #[inline(always)]
            move |task, out: &mut [f32]| {
                let first = first.wrapping_add(task * cpu::TASK);
                for (index, out) in (0..out.len()).zip(out) {
                    let bits = mix(key, first.wrapping_add(index) as u64);
                    *out = shift + scale * if normal { standard_normal(bits) } else { unit_uniform(bits) };
                }
            },
        )
    })
}

/// In `[0, 1)`, from the low 24 bits.
#[inline(always)]
fn unit_uniform(bits: u64) -> f32 {
    (bits as i32 & 0xff_ffff) as f32 / (1 << 24) as f32
}

/// The Box-Muller transform, with its radius from the high 31 bits. Half a turn of the sine has a whole turn's values.
#[inline(always)]
fn standard_normal(bits: u64) -> f32 {
    let positive = ((bits >> 33) as i32 as f32 + 0.5) / (1u32 << 31) as f32;
    let angle = PI * (unit_uniform(bits) - 0.5);
    let taylor = [-1.0 / 39_916_800.0, 1.0 / 362_880.0, -1.0 / 5040.0, 1.0 / 120.0, -1.0 / 6.0, 1.0];
    (-2.0 * ln(positive)).sqrt() * angle * cpu::polynomial(angle * angle, taylor)
}

/// The logarithm of a positive normal number `m · 2ᵉ` with `m` in `[√½, √2)`, by the series of `2 artanh((m-1)/(m+1))`.
#[inline(always)]
fn ln(x: f32) -> f32 {
    let exponent = x.to_bits().wrapping_sub(FRAC_1_SQRT_2.to_bits()) as i32 >> 23;
    let mantissa = f32::from_bits(x.to_bits().wrapping_sub((exponent << 23) as u32));
    let s = (mantissa - 1.0) / (mantissa + 1.0);
    exponent as f32 * LN_2 + s * cpu::polynomial(s * s, [2.0 / 9.0, 2.0 / 7.0, 2.0 / 5.0, 2.0 / 3.0, 2.0])
}
