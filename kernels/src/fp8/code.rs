//! E4M3 on the CPU, without branches, so that loops over it vectorise. `cuda/fp8.cuh` rounds alike.

use crate::dropout::{GOLDEN, scramble};

/// The difference between the biases of f32's and E4M3's exponents, in f32's bits.
const REBIAS: u32 = (127 - 7) << 23;
const NAN: u32 = 0x7f;

#[inline(always)]
pub(super) fn power_of_two(biased_exponent: u32) -> f32 {
    f32::from_bits(biased_exponent << 23)
}

/// To the nearest, with ties to even. What is too large becomes 448.
#[inline(always)]
pub(super) fn encode(value: f32) -> u8 {
    let (sign, size) = ((value.to_bits() >> 24) & 0x80, value.abs().to_bits());
    // Beside 2¹⁴, f32's last place is that of the subnormal codes, so the addition rounds.
    let subnormal = (value.abs() + 16384.0).to_bits().wrapping_sub(16384f32.to_bits());
    let normal = size.wrapping_sub(REBIAS).wrapping_add(0x7ffff + ((size >> 20) & 1)) >> 20;
    let rounded = if size < REBIAS + (1 << 23) { subnormal } else { normal.min(NAN - 1) };
    (if value.is_nan() { NAN } else { sign | rounded }) as u8
}

#[inline(always)]
pub(super) fn decode(code: u8) -> f32 {
    let (sign, size) = (u32::from(code & 0x80) << 24, u32::from(code & 0x7f));
    let finite = if size < 8 { (size as i32 as f32 / 512.0).to_bits() } else { (size << 20) + REBIAS };
    f32::from_bits(if size == NAN { f32::NAN.to_bits() } else { sign | finite })
}

/// The weight at `place` in its block, taken up or down to four leading bits with the odds that keep its mean.
///
/// The threshold starts as a hash of the place and of the bits that stay. So it needs no more of the layout than the block,
/// and weights that differ in their last bits almost always round alike. Each `turn` moves it by the golden ratio, so that
/// the errors of a few steps in a row nearly cancel.
#[inline(always)]
pub(super) fn dithered(value: f32, place: usize, turn: u32) -> f32 {
    let bits = value.to_bits();
    let threshold = scramble((bits >> 20) << 7 | place as u32).wrapping_add(turn.wrapping_mul(GOLDEN)) >> 12;
    if turn == 0 || !value.is_finite() { value } else { f32::from_bits((bits + threshold) & !0xf_ffff) }
}

/// Writes the codes of `values`, and returns their scale's biased exponent. Beside an infinity all become NaN, where
/// saturating would hide it.
#[inline(always)]
pub(super) fn encode_all(values: &[f32], codes: &mut [u8]) -> u32 {
    let largest = values.iter().fold(0, |largest, value| value.abs().to_bits().max(largest));
    // The addition carries into the exponent just if the significand is over 448's.
    let exponent = ((largest + 0x1f_ffff) >> 23).max(9) - 8;
    let inverse = if largest < f32::INFINITY.to_bits() { power_of_two(254 - exponent) } else { f32::NAN };
    codes.iter_mut().zip(values).for_each(|(code, value)| *code = encode(value * inverse));
    exponent
}

#[cfg(test)]
mod tests {
    use candle_core::{DType, Device, Result, Tensor};

    use super::*;

    #[test]
    fn every_bf16_up_to_448_rounds_as_in_candle() -> Result<()> {
        let values = (0..=u32::from(u16::MAX)).map(|bits| f32::from_bits(bits << 16)).filter(|own| own.abs() <= 448.0);
        let values: Vec<f32> = values.collect();
        let rounded = Tensor::new(&*values, &Device::Cpu)?.to_dtype(DType::F8E4M3)?.to_dtype(DType::F32)?;
        assert_eq!(Vec::from_iter(values.iter().map(|&value| decode(encode(value)))), rounded.to_vec1::<f32>()?);
        Ok(())
    }
}
