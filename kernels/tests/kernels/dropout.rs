use candle_core::{DType, Device, Result, Tensor};
use candle_zero_kernels::{Dropout, dropout, twin};

use crate::support::*;

fn mask(rate: f32, keys: std::ops::Range<u32>, place: u32, device: &Device) -> Result<Dropout> {
    Ok(Dropout { rate, token_keys: Tensor::from_iter(keys, device)?, place })
}

#[test]
fn matches_its_twin() -> Result<()> {
    for backend in backends()? {
        for (tokens, width, offset, rate) in [(1, 1, 0, 0.0), (7, 57, 3, 0.5), (5, 64, 1, 0.9), (70, 520, 8, 0.1)] {
            let (what, tolerance) = (format!("{backend:?}, {tokens} x {width}"), backend.tolerance());
            let place = |seed| backend.place_at(&random((tokens, width), seed)?, offset);
            let (x, dy, residual) = (place(1)?, place(2)?, place(3)?);
            let mask = mask(rate, 5..5 + tokens as u32, 2, &backend.device)?;
            let input = tracked(&x)?;
            let y = twin::dropout(&input, &mask)?;
            let [dx] = gradients(&y, &dy, [&input])?;
            assert_close(&what, &dropout(&x, &mask, Some(&residual))?, &(y + on_host(&residual)?)?, tolerance)?;
            assert_close(&what, &dropout(&dy, &mask, None)?, &dx, tolerance)?;
        }
    }
    Ok(())
}

#[test]
fn drops_independently_by_token_column_and_place() -> Result<()> {
    const SIDE: usize = 512;
    let kept = |keys, place| -> Result<Vec<bool>> {
        let ones = Tensor::ones((SIDE, SIDE), DType::F32, &Device::Cpu)?;
        Ok(values(&dropout(&ones, &mask(0.25, keys, place, &Device::Cpu)?, None)?)?.iter().map(|&y| y != 0.0).collect())
    };
    let both = |a: &[bool], b: &[bool]| a.iter().zip(b).filter(|(a, b)| **a && **b).count() as f64 / b.len() as f64;
    let first = kept(0..SIDE as u32, 0)?;
    // Five standard deviations are 0.005.
    assert!((both(&first, &first) - 0.75).abs() < 0.005);
    for other in [&first[1..], &first[2..], &first[SIDE..], &kept(0..SIDE as u32, 1)?] {
        assert!((both(&first, other) - 0.75 * 0.75).abs() < 0.005);
    }
    let shifted = kept(1..SIDE as u32 + 1, 0)?;
    assert!(first[SIDE..] == shifted[..SIDE * (SIDE - 1)], "a token's mask follows its key, not its row");
    Ok(())
}

#[test]
fn takes_no_tokens_and_refuses_bad_masks() -> Result<()> {
    for backend in backends()? {
        let device = &backend.device;
        assert_eq!(dropout(&backend.random((0, 8), 1)?, &mask(0.5, 0..0, 0, device)?, None)?.dims(), [0, 8]);
        let x = backend.random((2, 8), 1)?;
        assert_refused(dropout(&x, &mask(1.0, 0..2, 0, device)?, None), "less than 1");
        assert_refused(dropout(&x, &mask(0.5, 0..3, 0, device)?, None), "token_keys must have shape [2]");
    }
    Ok(())
}
