use candle_core::{DType, Device, Result, Tensor};
use candle_zero_kernels::noise;

use crate::support::*;

/// Each token's amplitude is its key.
fn rows(keys: std::ops::Range<u32>, width: usize, dtype: DType, device: &Device) -> Result<Tensor> {
    let amplitudes = Tensor::from_iter(keys.clone().map(|key| key as f32), device)?;
    noise(&Tensor::from_iter(keys, device)?, &amplitudes, width, dtype)
}

#[test]
fn is_uniform_within_each_tokens_amplitude() -> Result<()> {
    const WIDTH: usize = 1 << 16;
    let all = values(&rows(1..4, WIDTH, DType::F32, &Device::Cpu)?)?;
    for (row, amplitude) in all.chunks(WIDTH).zip(1..) {
        let mut eighths = [0usize; 8];
        row.iter().for_each(|&value| eighths[((f64::from(value) / f64::from(amplitude) + 1.0) * 4.0) as usize] += 1);
        // Five standard deviations are 423.
        assert!(eighths.iter().all(|count| count.abs_diff(WIDTH / 8) < 423), "{eighths:?}");
    }
    let alike = all.iter().zip(&all[WIDTH..]).filter(|(own, next)| own.signum() == next.signum()).count();
    assert!(alike.abs_diff(WIDTH) < 905, "{alike}");
    Ok(())
}

#[test]
fn follows_the_key_on_every_device() -> Result<()> {
    for backend in backends()? {
        for width in [1, 57, 520] {
            let expected = rows(3..20, width, DType::F32, &Device::Cpu)?.narrow(0, 2, 7)?;
            let got = rows(5..12, width, backend.dtype, &backend.device)?;
            assert_close(&format!("{backend:?}, {width}"), &got, &expected, backend.tolerance())?;
        }
    }
    Ok(())
}
