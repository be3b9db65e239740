//! Counter-based dropout. `cuda/dropout.cuh` has the same hash.

use candle_core::{DType, Result, Tensor, bail};

use crate::{check, cpu, empty, host};

/// A dropout mask. Whether element `(t, c)` is kept depends on `(token_keys[t], place, c)` alone, so the mask is the
/// same on every device, in every batch that holds the token, and when the forward pass is run again.
#[derive(Clone, Debug)]
pub struct Dropout {
    /// The share of elements that are dropped, in `[0, 1)`. The mask rounds it to a multiple of 2⁻¹⁶.
    pub rate: f32,
    /// u32 `[tokens]`, on the device.
    pub token_keys: Tensor,
    /// Tells apart the places in a model that drop out.
    pub place: u32,
}

impl Dropout {
    /// Checks the mask for use on `tokens` rows, on the device of `beside`.
    pub(crate) fn check(&self, op: &str, tokens: usize, beside: &Tensor) -> Result<()> {
        if !(0.0..1.0).contains(&self.rate) {
            bail!("{op}: the dropout rate must be at least 0 and less than 1, but is {}", self.rate)
        }
        check::shape(op, "token_keys", &self.token_keys, &[tokens])?;
        check::contiguous(op, "token_keys", &self.token_keys)?;
        check::typed(op, "token_keys", &self.token_keys, &[DType::U32], beside)
    }

    /// An element is kept if its 16 random bits are at least this.
    pub(crate) fn threshold(&self) -> u32 {
        (self.rate * 65536.0).round() as u32
    }

    /// The factor of the elements that are kept.
    pub(crate) fn scale(&self) -> f32 {
        1.0 / (1.0 - self.rate)
    }
}

/// `mask * x / (1 - rate) + residual`. Without the residual, it is its own backward pass.
pub fn dropout(x: &Tensor, dropout: &Dropout, residual: Option<&Tensor>) -> Result<Tensor> {
    const OP: &str = "dropout";
    let _span = crate::profile::op("dropout");
    check::compute_type(OP, x)?;
    let (tokens, width) = check::matrix(OP, "x", x)?;
    dropout.check(OP, tokens, x)?;
    if let Some(residual) = residual {
        check::like(OP, "residual", residual, x.dims(), x)?;
    }
    let (place, threshold, scale) = (dropout.place, dropout.threshold(), dropout.scale());
    let y = empty(x.shape(), x.dtype(), x.device())?;
    #[cfg(feature = "cuda")]
    if let Some(gpu) = crate::cuda::Gpu::of(x.device())? {
        let (kernel, keys) = (gpu.kernel("dropout", OP, [x]), &dropout.token_keys);
        kernel.over(tokens * width, &[x, &residual, &y, keys, &place, &threshold, &scale, &tokens, &width])?;
        return Ok(y);
    }
    let (x, keys) = (&*host::span::<f32>(x)?, &*host::span::<u32>(&dropout.token_keys)?);
    let residual = residual.map(host::span::<f32>).transpose()?;
    let residual = residual.as_deref();
    host::write(&y, |y| {
        cpu::for_rows(
            y,
            width,
            #[inline(always)]
            move |token, y: &mut [f32]| {
                let seed = row_seed(keys[token], place);
                for ((y, x), column) in y.iter_mut().zip(cpu::row(x, width, token)).zip(0..width) {
                    *y = x * if keeps(seed, column as u32, threshold) { scale } else { 0.0 };
                }
                for (y, residual) in y.iter_mut().zip(residual.map_or(&[][..], |all| cpu::row(all, width, token))) {
                    *y += residual;
                }
            },
        )
    })?;
    Ok(y)
}

/// [`dropout`], with no residual.
pub fn twin(x: &Tensor, dropout: &Dropout) -> Result<Tensor> {
    let mut mask = Vec::with_capacity(x.elem_count());
    for key in dropout.token_keys.to_vec1::<u32>()? {
        let seed = row_seed(key, dropout.place);
        mask.extend((0..x.dim(1)?).map(|column| u8::from(keeps(seed, column as u32, dropout.threshold()))));
    }
    (x * Tensor::from_vec(mask, x.shape(), x.device())?.to_dtype(x.dtype())?)? / (1.0 - f64::from(dropout.rate))
}

pub(crate) const GOLDEN: u32 = 0x9e37_79b9;

/// MurmurHash3's finaliser.
#[inline(always)]
pub(crate) fn scramble(mut x: u32) -> u32 {
    x = (x ^ (x >> 16)).wrapping_mul(0x85eb_ca6b);
    x = (x ^ (x >> 13)).wrapping_mul(0xc2b2_ae35);
    x ^ (x >> 16)
}

/// The seed of one token's row of the mask.
#[inline(always)]
pub(crate) fn row_seed(token_key: u32, place: u32) -> u32 {
    scramble(scramble(token_key) ^ place.wrapping_add(1).wrapping_mul(GOLDEN))
}

/// Whether `column` of the row is kept.
#[inline(always)]
pub(crate) fn keeps(row_seed: u32, column: u32, threshold: u32) -> bool {
    column_bits(row_seed, column) >= threshold
}

/// 16 random bits. One hash serves two columns: the even one takes its low half.
#[inline(always)]
pub(crate) fn column_bits(row_seed: u32, column: u32) -> u32 {
    let bits = scramble(row_seed.wrapping_add((column >> 1).wrapping_mul(GOLDEN)));
    if column & 1 == 0 { bits & 0xffff } else { bits >> 16 }
}
