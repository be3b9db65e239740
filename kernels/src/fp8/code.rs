//! E4M3 on the CPU, without branches, so that loops over it vectorise. `cuda/fp8.cuh` rounds alike.

/// The difference between the biases of f32's and E4M3's exponents, in f32's bits.
const REBIAS: u32 = (127 - 7) << 23;
const NAN: u32 = 0x7f;

#[inline(always)]
fn power_of_two(biased_exponent: u32) -> f32 {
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

/// The 7 bits that follow the leading one of every block's scale in this turn.
///
/// Each turn moves the codes by a fixed share of an octave, which is a fifth to two fifths of the gap between two. Of all
/// shares, this one lets the errors of 4 to 40 turns in a row cancel best.
pub(super) fn scale_fraction(turn: u64) -> u32 {
    (128.0 * ((turn % 144 * 5 % 144) as f64 / 144.0).exp2()).round() as u32 - 128
}

/// Writes the codes of a block of weights, and returns their scale as the bits of a bf16.
#[inline(always)]
pub(super) fn encode_block(mut values: [f32; super::BLOCK], fraction: u32, codes: &mut [u8]) -> u16 {
    let factor = f32::from_bits(1f32.to_bits() | fraction << 16).recip();
    values.iter_mut().for_each(|value| *value *= factor);
    let largest = largest(&values);
    // The addition carries into the exponent just if the significand is over 448's.
    let exponent = ((largest.to_bits() + 0x1f_ffff) >> 23).max(9) - 8;
    encode_all(&values, largest, power_of_two(254 - exponent), codes);
    (exponent << 7 | fraction) as u16
}

/// Writes the codes of a row, and returns their scale.
#[inline(always)]
pub(super) fn encode_row(values: &[f32], codes: &mut [u8]) -> f32 {
    let largest = largest(values);
    let scale = (largest / 448.0).max(f32::MIN_POSITIVE);
    encode_all(values, largest, scale.recip(), codes);
    scale
}

/// By their bits, among which a NaN's are the largest.
#[inline(always)]
fn largest(values: &[f32]) -> f32 {
    f32::from_bits(values.iter().fold(0, |largest, value| value.abs().to_bits().max(largest)))
}

/// Beside an infinity all become NaN, where saturating would hide it.
#[inline(always)]
fn encode_all(values: &[f32], largest: f32, inverse: f32, codes: &mut [u8]) {
    let inverse = if largest.is_finite() { inverse } else { f32::NAN };
    codes.iter_mut().zip(values).for_each(|(code, value)| *code = encode(value * inverse));
}

/// The least that is not below the positive `scale`.
pub(super) fn next_power_of_two(scale: f32) -> f32 {
    f32::from_bits((scale.to_bits() + 0x7f_ffff) & 0x7f80_0000)
}

/// A code's value under a scale that is larger by the inverse of `ratio`. A GPU multiplies in f16, so that must be one.
#[inline(always)]
pub(super) fn rescaled(code: f32, ratio: f32) -> f32 {
    let product = code * ratio;
    let in_f16 = product.to_bits().wrapping_add(0xfff + ((product.to_bits() >> 13) & 1)) & !0x1fff;
    decode(encode(if product.is_nan() { product } else { f32::from_bits(in_f16) }))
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
