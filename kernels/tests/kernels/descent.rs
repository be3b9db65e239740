use candle_core::{Device, Result, Tensor};
use candle_zero_kernels::{Descent, descend};

use crate::memory::{FLAT_CASES, storages};
use crate::support::*;

const FACTORS: Descent = Descent {
    grad_scale: 0.25,
    l2: 0.125,
    direction: [0.5, 2.0],
    momentum: [0.9, 0.3],
    shrink: 0.95,
    rate: 0.1,
    signed: false,
};

#[test]
fn follows_the_formula_in_plain_ops() -> Result<()> {
    for [bf16, f16, f32] in storages()? {
        for (grads, has_moment, signed) in
            [(&f32, true, false), (&bf16, true, true), (&f32, false, true), (&bf16, false, false), (&f16, true, false)]
        {
            for (count, offset) in FLAT_CASES {
                let (w, m) = (random(count, 1)?, (random(count, 2)? * f64::from(has_moment))?);
                let (weights, moment) = (f32.place_at(&w, offset)?, f32.place_at(&m, offset)?);
                let grad = grads.place_at(&random(count, 3)?, offset)?;
                descend(&weights, has_moment.then_some(&moment), &grad, &Descent { signed, ..FACTORS })?;

                // The factors that lead to the sign are powers of two, so it does not depend on fused rounding.
                let g = ((on_host(&grad)? * 0.25)? + &w * 0.125)?;
                let d = ((&m * 0.5)? + &g * 2.0)?;
                let d = if signed { d.sign()? } else { d };
                let what = format!("{count} with gradients {grads:?}");
                assert_close(&what, &weights, &((w * 0.95)? - d * 0.1)?, 1e-6)?;
                if has_moment {
                    assert_close(&what, &moment, &((m * 0.9)? + g * 0.3)?, 1e-6)?;
                }
            }
        }
    }
    Ok(())
}

#[test]
fn the_sign_of_zero_is_zero_and_storage_is_not_shared() -> Result<()> {
    for [.., f32] in storages()? {
        let (weights, grad) =
            (f32.place(&Tensor::new(&[1f32; 3], &Device::Cpu)?)?, Tensor::new(&[-3f32, 0.0, 1e-20], &Device::Cpu)?);
        descend(&weights, None, &f32.place(&grad)?, &Descent { signed: true, ..Descent::default() })?;
        assert_eq!(values(&weights)?, [2.0, 1.0, 0.0]);
        assert_refused(descend(&weights, Some(&weights), &f32.place(&grad)?, &FACTORS), "share its storage");
    }
    Ok(())
}
