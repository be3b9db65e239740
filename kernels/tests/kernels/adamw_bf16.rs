use candle_core::{DType, Result, Tensor};
use candle_zero_kernels::{AdamWStep, adamw, adamw_bf16};

use crate::support::*;

const STEP: AdamWStep =
    AdamWStep { learning_rate: 0.01, beta1: 0.9, beta2: 0.999, eps: 1e-8, weight_decay: 0.1, step: 3, grad_scale: 0.5 };

fn state(backend: &Backend, count: usize) -> Result<[Tensor; 3]> {
    let narrow = Backend { dtype: DType::BF16, ..backend.clone() };
    Ok([backend.f32().random(count, 1)?, narrow.random(count, 2)?, narrow.place(&random(count, 3)?.abs()?)?])
}

#[test]
fn it_is_adamw_with_moments_that_any_cut_rounds_alike() -> Result<()> {
    const COUNT: usize = 70_001;
    for backend in backends()? {
        let ([whole, cut], grad) = ([state(&backend, COUNT)?, state(&backend, COUNT)?], backend.random(COUNT, 4)?);
        let plain = whole.each_ref().map(|own| on_host(own).unwrap());
        adamw(&plain[0], &plain[1], &plain[2], &on_host(&grad)?, None, &STEP)?;
        adamw_bf16(&whole[0], [&whole[1], &whole[2]], &grad, (7, 0), &STEP)?;
        for (first, len) in [(0, 333), (333, COUNT - 333)] {
            let [master, mean, square] = cut.each_ref().map(|own| own.narrow(0, first, len).unwrap());
            adamw_bf16(&master, [&mean, &square], &grad.narrow(0, first, len)?, (7, first), &STEP)?;
        }
        for (index, tolerance) in [1e-6, 4e-3, 4e-3].into_iter().enumerate() {
            assert_close(&format!("{backend:?}, array {index}"), &whole[index], &plain[index], tolerance)?;
            assert_eq!(values(&whole[index])?, values(&cut[index])?, "{backend:?}, array {index}");
        }
    }
    Ok(())
}

/// To the nearest, it would stay as it is.
#[test]
fn a_second_moment_decays_by_less_than_its_last_place() -> Result<()> {
    for backend in backends()? {
        let ([master, first, second], zeros) = (state(&backend, 4000)?, backend.place(&(random(4000, 1)? * 0.0)?)?);
        let before = on_host(&second)?.sum_all()?;
        (1..=300)
            .try_for_each(|step| adamw_bf16(&master, [&first, &second], &zeros, (7, 0), &AdamWStep { step, ..STEP }))?;
        assert_close(&format!("{backend:?}"), &on_host(&second)?.sum_all()?, &(before * 0.999f64.powi(300))?, 3e-3)?;
    }
    Ok(())
}
