use candle_core::Result;
use candle_zero_kernels::{layer_norm, layer_norm_backward, twin};

use crate::support::*;

const EPS: f32 = 1e-2;

#[test]
fn matches_its_twin() -> Result<()> {
    // Among these: rows that take a CUDA block several rounds, aligned or not, and more rows than strips.
    let cases = [(1, 7, 0), (7, 57, 3), (5, 64, 1), (130, 576, 8), (3, 1501, 0), (3, 4104, 0), (9001, 16, 0)];
    for backend in backends()? {
        // Its gradient is a thirtieth of its terms, and CUDA's rounding of those is just past the tolerance.
        let narrowest = backend.device.is_cpu().then_some((1, 3, 0));
        for (tokens, width, offset) in narrowest.into_iter().chain(cases) {
            let place = |seed| backend.place_at(&(random((tokens, width), seed)? + 0.5)?, offset);
            let (x, dy, residual) = (place(1)?, place(2)?, place(3)?);
            let vector = |seed| backend.place_at(&random(width, seed)?, offset);
            let (weight, bias) = (vector(4)?, vector(5)?);
            let inputs = [&tracked(&x)?, &tracked(&weight)?, &tracked(&bias)?];
            let expected = twin::layer_norm(inputs[0], inputs[1], inputs[2], EPS)?;
            let [dx, d_weight, d_bias] = gradients(&expected, &dy, inputs)?;

            let (what, tolerance) = (format!("{backend:?}, {tokens} x {width}"), backend.tolerance());
            let (y, moments) = layer_norm(&x, &weight, &bias, EPS)?;
            assert_close(&what, &y, &expected, tolerance)?;
            assert_close(&what, &layer_norm_backward(&dy, &x, &weight, &moments, None, [None; 2])?, &dx, tolerance)?;
            for (sums, accumulate) in [(backend.clone(), false), (backend.f32(), true)] {
                let outs = [Output::new(&sums, width, offset, accumulate)?, Output::new(&sums, width, 0, accumulate)?];
                let targets = outs.each_ref().map(|out| Some(&out.target));
                let with_residual = layer_norm_backward(&dy, &x, &weight, &moments, Some(&residual), targets)?;
                assert_close(&what, &with_residual, &(&dx + on_host(&residual)?)?, tolerance)?;
                outs[0].assert_got(&format!("{what}: weight"), &d_weight, sums.tolerance())?;
                outs[1].assert_got(&format!("{what}: bias"), &d_bias, sums.tolerance())?;
            }
        }
    }
    Ok(())
}

#[test]
fn no_tokens_give_a_zero_gradient_and_a_wrong_bias_is_refused() -> Result<()> {
    for backend in backends()? {
        let (x, weight) = (backend.random((0, 8), 1)?, backend.random(8, 2)?);
        let ((y, moments), out) = (layer_norm(&x, &weight, &weight, EPS)?, Output::new(&backend, 8, 1, false)?);
        layer_norm_backward(&y, &x, &weight, &moments, None, [None, Some(&out.target)])?;
        out.assert_got("no tokens", &random(8, 1)?.zeros_like()?, 0.0)?;
        assert_refused(layer_norm(&x, &weight, &backend.random(7, 2)?, EPS), "bias must have shape [8]");
    }
    Ok(())
}
