//! Uniform noise, keyed as dropout is.

use candle_core::{DType, Result, Tensor};

use crate::dropout::{column_bits, row_seed};
use crate::{check, cpu, empty, host};

/// No dropout has this place, so the noise is independent of every mask.
const PLACE: u32 = u32::MAX - 1;

/// `[tokens, width]`: each token's row is uniform within ± its f32 amplitude, and depends on its u32 key alone.
pub fn noise(token_keys: &Tensor, amplitudes: &Tensor, width: usize, dtype: DType) -> Result<Tensor> {
    const OP: &str = "noise";
    let (_span, tokens) = (crate::profile::op("noise"), token_keys.elem_count());
    let y = empty((tokens, width), dtype, token_keys.device())?;
    check::compute_type(OP, &y)?;
    for (name, operand, dtype) in [("token_keys", token_keys, DType::U32), ("amplitudes", amplitudes, DType::F32)] {
        check::typed(OP, name, operand, &[dtype], &y)?;
        check::like(OP, name, operand, &[tokens], operand)?;
    }
    #[cfg(feature = "cuda")]
    if let Some(gpu) = crate::cuda::Gpu::of(y.device())? {
        gpu.kernel("noise", OP, [&y]).over(tokens * width, &[&y, token_keys, amplitudes, &PLACE, &tokens, &width])?;
        return Ok(y);
    }
    let (keys, amplitudes) = (&*host::span::<u32>(token_keys)?, &*host::span::<f32>(amplitudes)?);
    let fill = |token: usize, row: &mut [f32]| {
        let seed = row_seed(keys[token], PLACE);
        for (value, column) in row.iter_mut().zip(0..) {
            *value = (column_bits(seed, column) as f32 - 32767.5) / 32768.0 * amplitudes[token];
        }
    };
    host::write(&y, |y| cpu::for_rows(y, width, fill)).map(|()| y)
}
