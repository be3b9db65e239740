use candle_core::{Device, Result, Tensor};
use candle_zero_kernels::{Activation, activate, activate_backward, twin};

use crate::support::*;

/// Those that go from 0 to `x`.
const ACTIVATIONS: [Activation; 4] = [Activation::Silu, Activation::Relu, Activation::Gelu, Activation::GeluTanh];

#[test]
fn matches_its_twin() -> Result<()> {
    for backend in backends()? {
        for (tokens, width, offset) in [(1, 1, 0), (7, 57, 3), (5, 64, 1), (70, 520, 8)] {
            let all = ACTIVATIONS.into_iter().chain([Activation::ReluSquared, Activation::Sigmoid, Activation::Tanh]);
            for (activation, gated) in all.flat_map(|one| [(one, false), (one, true)]) {
                let what = format!("{backend:?}, {activation:?}, gated {gated}, {tokens} x {width}");
                let spread = if width == 1 { 1.0 } else { 6.0 };
                let x = backend.place_at(&(random((tokens, width << usize::from(gated)), 1)? * spread)?, offset)?;
                let dy = backend.place_at(&random((tokens, width), 2)?, offset)?;
                let input = tracked(&x)?;
                let y = twin::activate(&input, activation, gated)?;
                let [dx] = gradients(&y, &dy, [&input])?;

                assert_close(&what, &activate(&x, activation, gated)?, &y, backend.tolerance())?;
                assert_close(&what, &activate_backward(&x, &dy, activation, gated)?, &dx, backend.tolerance())?;
                assert_close(&format!("{what}: y in place of dy"), &dy, &y, backend.tolerance())?;
                assert_close(&format!("{what}: x"), &x, &input, 0.0)?;
            }
        }
    }
    Ok(())
}

#[test]
fn saturates_far_from_zero_and_passes_nan_on() -> Result<()> {
    for backend in backends()? {
        for activation in ACTIVATIONS {
            let x = backend.place(&Tensor::new(&[[-16384f32, -128.0, 128.0, 16384.0, f32::NAN]], &Device::Cpu)?)?;
            let dy = backend.place(&Tensor::new(&[[1f32; 5]], &Device::Cpu)?)?;
            let y = values(&activate(&x, activation, false)?)?;
            assert_eq!(y[..4], [0.0, 0.0, 128.0, 16384.0], "{backend:?}, {activation:?}");
            assert!(y[4].is_nan(), "{backend:?}, {activation:?}");
            assert_eq!(values(&activate_backward(&x, &dy, activation, false)?)?[..4], [0.0, 0.0, 1.0, 1.0]);
        }
    }
    Ok(())
}

#[test]
fn takes_empty_inputs_and_refuses_bad_ones() -> Result<()> {
    for backend in backends()? {
        for (tokens, width) in [(0, 8), (3, 0)] {
            let x = backend.random((tokens, 2 * width), 1)?;
            let y = activate(&x, Activation::Silu, true)?;
            assert_eq!(y.dims(), [tokens, width]);
            assert_eq!(activate_backward(&x, &y, Activation::Silu, true)?.dims(), x.dims());
        }
        let x = backend.random((2, 3), 1)?;
        assert_refused(activate(&x, Activation::Silu, true), "must be even");
        assert_refused(activate(&x.t()?, Activation::Silu, false), "contiguous");
        assert_refused(activate_backward(&x, &x, Activation::Silu, false), "share its storage");
    }
    Ok(())
}
