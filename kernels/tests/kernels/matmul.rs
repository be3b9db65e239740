use candle_core::{DType, Device, Result, Tensor};
use candle_zero_kernels::{Target, matmul, matmul_into};

use crate::support::*;

/// A view of `margin` fewer columns on each side than its buffer has, or the transpose of one.
fn operand(backend: &Backend, (rows, columns): (usize, usize), transposed: bool, margin: usize) -> Result<Tensor> {
    if transposed {
        return operand(backend, (columns, rows), false, margin)?.t();
    }
    backend.random((rows, columns + 2 * margin), (rows * 31 + columns) as u64)?.narrow(1, margin, columns)
}

fn exact_product(a: &Tensor, b: &Tensor) -> Result<Tensor> {
    if a.elem_count() * b.elem_count() == 0 {
        return Tensor::zeros((a.dim(0)?, b.dim(1)?), DType::F32, &Device::Cpu);
    }
    on_host(a)?.to_dtype(DType::F64)?.matmul(&on_host(b)?.to_dtype(DType::F64)?)?.to_dtype(DType::F32)
}

#[test]
fn every_layout_matches_the_exact_product() -> Result<()> {
    let empty = [(0, 4, 3, 0), (3, 4, 0, 0), (3, 0, 4, 0)];
    let thin = [(1, 1, 1, 0), (1, 70, 33, 1), (33, 70, 1, 1), (9, 1, 5, 1), (9, 1, 5, 0), (2, 300, 700, 0)];
    let others = [(7, 57, 19, 3), (64, 128, 96, 0), (203, 601, 293, 8), (1100, 40, 50, 0), (20, 40, 1100, 0)];
    for backend in backends()? {
        for &(m, k, n, margin) in empty.iter().chain(&thin).chain(&others) {
            for (a_transposed, b_transposed) in [(false, false), (false, true), (true, false), (true, true)] {
                let what = format!("{backend:?}, {m} x {k} x {n}, transposed {a_transposed} and {b_transposed}");
                let a = operand(&backend, (m, k), a_transposed, margin)?;
                let b = operand(&backend, (k, n), b_transposed, margin)?;
                let expected = exact_product(&a, &b)?;
                assert_close(&what, &matmul(&a, &b, None)?, &expected, backend.tolerance())?;

                let residual = backend.place_at(&random((m, n), 3)?, margin)?;
                let sum = (&expected + on_host(&residual)?)?;
                assert_close(&what, &matmul(&a, &b, Some(&residual))?, &sum, backend.tolerance())?;
                assert_close(&what, &residual, &backend.random((m, n), 3)?, 0.0)?;

                for (sums, accumulate) in [(backend.clone(), true), (backend.f32(), false), (backend.f32(), true)] {
                    let out = Output::new(&sums, (m, n), margin, accumulate)?;
                    matmul_into(&a, &b, &out.target)?;
                    out.assert_got(&what, &expected, sums.tolerance())?;
                }
            }
        }
    }
    Ok(())
}

/// The numbers of terms around those at which cuBLASLt's split sums lose their last ones.
#[cfg(feature = "cuda")]
fn awkward_numbers_of_terms() -> impl Iterator<Item = usize> + Clone {
    let whole_stages = [11_520, 12_288, 16_128, 23_040, 32_256, 57_600];
    whole_stages.into_iter().flat_map(|terms| [0, 1, 2, 7, 8, 16].map(|more| terms + more))
}

/// With ones for factors and f32 for the result, nothing is rounded: each element counts the terms that were summed.
#[cfg(feature = "cuda")]
#[test]
fn a_long_sum_on_a_gpu_has_all_of_its_terms() -> Result<()> {
    let mut wrong = Vec::new();
    for Backend { device, dtype } in backends()?.into_iter().filter(|backend| backend.device.is_cuda()) {
        let ones = |rows, columns, transposed: bool| match transposed {
            true => Tensor::ones((columns, rows), dtype, &device)?.t(),
            false => Tensor::ones((rows, columns), dtype, &device),
        };
        for (m, n) in [(1, 8), (16, 2048), (64, 64), (128, 128), (256, 512), (768, 768), (2048, 16)] {
            for (k, layout) in awkward_numbers_of_terms().flat_map(|k| (0..4).map(move |layout| (k, layout))) {
                let out = Target { tensor: Tensor::zeros((m, n), DType::F32, &device)?, accumulate: layout % 2 == 0 };
                matmul_into(&ones(m, k, layout & 2 > 0)?, &ones(k, n, layout & 1 > 0)?, &out)?;
                let error = (out.tensor - k as f64)?.abs()?.max_all()?.to_scalar::<f32>()?;
                wrong.extend(
                    (error != 0.0).then(|| format!("{dtype:?} {m} x {k} x {n}, layout {layout}: off by {error}")),
                );
            }
        }
    }
    assert!(wrong.is_empty(), "{} sums are wrong, such as {:#?}", wrong.len(), &wrong[..wrong.len().min(12)]);
    Ok(())
}

/// Stock models multiply through candle too. Its result is rounded to bf16, so only the last terms are not zero.
#[cfg(feature = "cuda")]
#[test]
fn candles_long_sum_on_a_gpu_has_its_last_terms() -> Result<()> {
    let (device, mut wrong) = (candle_zero_kernels::cuda::open(0)?, Vec::new());
    for (m, n) in [(1, 8), (16, 2048), (64, 64), (128, 128), (256, 512), (768, 768)] {
        for (k, transposed) in awkward_numbers_of_terms().flat_map(|k| [(k, false), (k, true)]) {
            let a = Tensor::ones(if transposed { (k, m) } else { (m, k) }, DType::BF16, &device)?;
            let b = Tensor::ones((32, n), DType::BF16, &device)?.pad_with_zeros(0, k - 32, 0)?;
            let product = if transposed { a.t()? } else { a }.matmul(&b)?.to_dtype(DType::F32)?;
            let error = (product - 32.0)?.abs()?.max_all()?.to_scalar::<f32>()?;
            wrong.extend((error != 0.0).then(|| format!("{m} x {k} x {n}, transposed {transposed}: off by {error}")));
        }
    }
    assert!(wrong.is_empty(), "{} sums are wrong, such as {:#?}", wrong.len(), &wrong[..wrong.len().min(12)]);
    Ok(())
}

#[test]
fn writes_only_the_columns_of_its_view() -> Result<()> {
    for backend in backends()? {
        for (m, k, n, margin) in [(5, 0, 3, 1), (7, 57, 19, 3), (130, 96, 200, 8)] {
            let (a, b) = (backend.random((m, k), 1)?, backend.random((k, n), 2)?);
            let buffer = backend.poisoned((m, n + 2 * margin))?;
            let out = Target { tensor: buffer.narrow(1, margin, n)?, accumulate: false };
            matmul_into(&a, &b, &out)?;
            assert_close(
                &format!("{backend:?}, {m} x {k} x {n}"),
                &out.tensor,
                &exact_product(&a, &b)?,
                backend.tolerance(),
            )?;
            assert_eq!(values(&buffer)?.iter().filter(|value| value.is_nan()).count(), m * 2 * margin);
        }
    }
    Ok(())
}

#[test]
fn any_number_of_threads_gives_the_same_bits() -> Result<()> {
    let cpu = &backends()?[0];
    for (m, k, n, transposed) in [(203, 400, 293, false), (203, 400, 293, true), (2, 700, 1100, false)] {
        let (a, b) = (operand(cpu, (m, k), transposed, 1)?, operand(cpu, (k, n), !transposed, 1)?);
        let run = |threads| {
            let pool = rayon::ThreadPoolBuilder::new().num_threads(threads).build().unwrap();
            values(&pool.install(|| matmul(&a, &b, None))?)
        };
        let alone = run(1)?;
        for threads in [2, 3, 16] {
            assert!(run(threads)? == alone, "{m} x {k} x {n} on {threads} threads");
        }
    }
    Ok(())
}

#[test]
fn refuses_wrong_shapes_and_an_output_that_is_an_operand() -> Result<()> {
    for backend in backends()? {
        let a = backend.random((4, 4), 1)?;
        assert_refused(matmul(&a, &backend.random((3, 4), 2)?, None), "cannot multiply [4, 4] by [3, 4]");
        assert_refused(matmul(&a, &a.get(0)?.broadcast_as((4, 4))?, None), "contiguous rows");
        assert_refused(matmul_into(&a, &a, &Target { tensor: a.t()?.t()?, accumulate: true }), "share its storage");
    }
    Ok(())
}
