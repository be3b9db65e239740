use candle_core::{DType, Device, Result, Tensor};
use candle_zero_kernels::{rms_norm, rms_norm_backward, twin};

use crate::support::*;

const EPS: f32 = 1e-2;

#[test]
fn matches_its_twin() -> Result<()> {
    // Among these: rows that are too wide for one CUDA block, aligned or not, and more rows than blocks.
    let cases = [(1, 3, 0), (7, 57, 3), (5, 64, 1), (130, 576, 8), (3, 1501, 0), (3, 8208, 0), (9001, 16, 0)];
    for backend in backends()? {
        for (tokens, width, offset) in cases {
            let place = |seed| backend.place_at(&random((tokens, width), seed)?, offset);
            let (x, dy, residual) = (place(1)?, place(2)?, place(3)?);
            let weight = backend.place_at(&random(width, 4)?, offset)?;
            let inputs = [&tracked(&x)?, &tracked(&weight)?];
            let expected = twin::rms_norm(inputs[0], inputs[1], EPS)?;
            let [dx, d_weight] = gradients(&expected, &dy, inputs)?;

            let (what, tolerance) = (format!("{backend:?}, {tokens} x {width}"), backend.tolerance());
            let (y, rstd) = rms_norm(&x, &weight, EPS)?;
            assert_close(&what, &y, &expected, tolerance)?;
            assert_close(&what, &rms_norm_backward(&dy, &x, &weight, &rstd, None, None)?, &dx, tolerance)?;
            for (sums, accumulate) in [(backend.clone(), false), (backend.clone(), true), (backend.f32(), true)] {
                let out = Output::new(&sums, width, offset, accumulate)?;
                let with_residual = rms_norm_backward(&dy, &x, &weight, &rstd, Some(&residual), Some(&out.target))?;
                assert_close(&what, &with_residual, &(&dx + on_host(&residual)?)?, tolerance)?;
                out.assert_got(&format!("{what}: weight"), &d_weight, sums.tolerance())?;
            }
        }
    }
    Ok(())
}

#[test]
fn around_one_it_matches_its_twin_with_one_added_to_the_weight() -> Result<()> {
    use candle_zero_kernels::{shifted_rms_norm, shifted_rms_norm_backward};
    for backend in backends()? {
        for (tokens, width) in [(7, 57), (70, 256), (3, 1501)] {
            let (x, dy) = (backend.random((tokens, width), 1)?, backend.random((tokens, width), 2)?);
            let weight = backend.random(width, 3)?;
            let inputs = [&tracked(&x)?, &tracked(&weight)?];
            let expected = twin::rms_norm(inputs[0], &inputs[1].affine(1.0, 1.0)?, EPS)?;
            let [dx, d_weight] = gradients(&expected, &dy, inputs)?;
            let (what, out) =
                (format!("{backend:?}, {tokens} x {width}"), Output::new(&backend.f32(), width, 0, false)?);
            let (y, rstd) = shifted_rms_norm(&x, &weight, EPS, 1.0, None)?;
            assert_close(&what, &y, &expected, backend.tolerance())?;
            let (onto, _) = shifted_rms_norm(&x, &weight, EPS, 1.0, Some(&dy))?;
            assert_close(&what, &onto, &(&expected + on_host(&dy)?)?, backend.tolerance())?;
            let actual = shifted_rms_norm_backward([&dy, &x, &weight, &rstd], 1.0, None, Some(&out.target))?;
            assert_close(&what, &actual, &dx, backend.tolerance())?;
            out.assert_got(&what, &d_weight, backend.f32().tolerance())?;
        }
    }
    Ok(())
}

#[test]
fn weight_gradient_has_the_same_bits_each_time() -> Result<()> {
    for backend in backends()? {
        let (x, dy, weight) =
            (backend.random((3000, 128), 1)?, backend.random((3000, 128), 2)?, backend.random(128, 3)?);
        let (_, rstd) = rms_norm(&x, &weight, EPS)?;
        let run = || {
            let out = Output::new(&backend.f32(), 128, 0, false)?;
            rms_norm_backward(&dy, &x, &weight, &rstd, None, Some(&out.target))?;
            values(&out.target.tensor)
        };
        assert_eq!(run()?, run()?);
    }
    Ok(())
}

#[test]
fn no_tokens_give_a_zero_gradient() -> Result<()> {
    for backend in backends()? {
        let (x, weight) = (backend.random((0, 8), 1)?, backend.random(8, 2)?);
        let (y, rstd) = rms_norm(&x, &weight, EPS)?;
        for accumulate in [false, true] {
            let out = Output::new(&backend, 8, 1, accumulate)?;
            assert_eq!(rms_norm_backward(&y, &x, &weight, &rstd, None, Some(&out.target))?.dims(), [0, 8]);
            out.assert_got("no tokens", &Tensor::zeros(8, DType::F32, &Device::Cpu)?, 0.0)?;
        }
    }
    Ok(())
}

#[test]
fn refuses_a_wrong_weight_and_bf16_on_the_cpu() -> Result<()> {
    let (x, weight) = (random((2, 8), 1)?, random(8, 2)?);
    assert_refused(rms_norm(&x, &random(7, 2)?, EPS), "weight must have shape [8]");
    assert_refused(rms_norm(&x.to_dtype(DType::BF16)?, &weight.to_dtype(DType::BF16)?, EPS), "use f32 on the CPU");
    Ok(())
}
