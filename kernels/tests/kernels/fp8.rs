//! Products in FP8 against a definition in plain candle, which has an E4M3 type of its own.

use candle_core::{DType, Device, Result, Tensor};
use candle_zero_kernels::fp8::{self, Matrices, Records};
use candle_zero_kernels::{self as kernels, Activation, AdamWStep, Dispatch, Router, Target};

use crate::support::*;

/// The CPU, and a GPU in bf16.
fn fp8_backends() -> Result<Vec<Backend>> {
    Ok(backends()?.into_iter().filter(|own| own.dtype == fp8::compute_type(&own.device)).collect())
}

/// Tensor cores add 128 terms with fewer bits than f32 has.
fn tolerance(backend: &Backend, out: DType) -> f64 {
    if out == DType::F32 && backend.device.is_cuda() { 5e-4 } else { 1.5 * backend.tolerance() }
}

fn rounded(values: &Tensor) -> Result<Tensor> {
    values.to_dtype(DType::F8E4M3)?.to_dtype(DType::F32)
}

fn power_of_two(least: f64) -> f32 {
    least.log2().ceil().max(-126.0).exp2() as f32
}

/// The codes of each row, and a column of the scales that `scale` makes of their largest values.
fn scaled(x: &Tensor, scale: fn(f32) -> f32) -> Result<(Tensor, Tensor)> {
    let x = on_host(x)?;
    let scales = Tensor::from_iter(values(&x.abs()?.max(1)?)?.into_iter().map(scale), &Device::Cpu)?.unsqueeze(1)?;
    Ok((rounded(&x.broadcast_mul(&scales.recip()?)?)?, scales))
}

fn in_rows(x: &Tensor) -> Result<(Tensor, Tensor)> {
    scaled(x, |largest| (largest / 448.0).max(f32::MIN_POSITIVE))
}

fn as_rows(x: &Tensor) -> Result<Tensor> {
    in_rows(x).and_then(|(codes, scales)| codes.broadcast_mul(&scales))
}

/// Each 128 of the flattened values with a scale of their own, and then each element's scale.
fn in_blocks(all: &Tensor) -> Result<[Tensor; 2]> {
    let count = all.elem_count();
    let blocks = on_host(all)?.flatten_all()?.pad_with_zeros(0, 0, count.next_multiple_of(128) - count)?;
    let (codes, scales) = scaled(&blocks.reshape(((), 128))?, |largest| power_of_two(f64::from(largest) / 448.0))?;
    let shaped = |own: Tensor| own.flatten_all()?.narrow(0, 0, count)?.reshape(all.shape());
    Ok([shaped(codes.broadcast_mul(&scales)?)?, shaped(scales.broadcast_as(codes.shape())?)?])
}

/// A matrix's values once each 128 x 128 of them have the largest of their `scales`.
fn in_tiles(matrix: &Tensor, scales: &Tensor) -> Result<Tensor> {
    let runs = |len: usize| (0..len).step_by(128).map(move |first| (first, 128.min(len - first)));
    let band = |(row, height)| {
        let tile = |(column, width)| {
            let part = |all: &Tensor| all.narrow(0, row, height)?.narrow(1, column, width);
            let scale = part(scales)?.max_all()?.maximum(f32::MIN_POSITIVE)?;
            rounded(&part(matrix)?.broadcast_div(&scale)?)?.broadcast_mul(&scale)
        };
        Tensor::cat(&runs(matrix.dim(1)?).map(tile).collect::<Result<Vec<_>>>()?, 1)
    };
    Tensor::cat(&runs(matrix.dim(0)?).map(band).collect::<Result<Vec<_>>>()?, 0)?.contiguous()
}

fn weight_gradient(dy: &Tensor, x: &Tensor) -> Result<Tensor> {
    let ((dy, of_dy), (x, of_x)) = (in_rows(dy)?, in_rows(x)?);
    let (scales, in_f16) = ((of_dy * of_x)?, |own: Tensor| own.to_dtype(DType::F16)?.to_dtype(DType::F32));
    // Each 128 tokens share a scale, to which a token's codes are brought in f16.
    let shared = |own: &[f32]| vec![power_of_two(own.iter().copied().fold(0.0, f32::max).into()); own.len()];
    let shared = Tensor::from_iter(values(&scales)?.chunks(128).flat_map(shared), &Device::Cpu)?.unsqueeze(1)?;
    dy.t()?.matmul(&rounded(&in_f16(x.broadcast_mul(&in_f16((scales / &shared)?)?)?)?)?.broadcast_mul(&shared)?)
}

/// With rows of zeros, and if `has_outliers` a few values of 1,000 times the usual.
fn awkward(backend: &Backend, (rows, width): (usize, usize), seed: u64, has_outliers: bool) -> Result<Tensor> {
    let mut all = values(&random((rows, width), seed)?)?;
    all.chunks_mut(width).skip(1).step_by(7).for_each(|row| row.fill(0.0));
    all.iter_mut().step_by(20_011).filter(|_| has_outliers).for_each(|value| *value *= 1000.0);
    backend.place(&Tensor::from_vec(all, (rows, width), &Device::Cpu)?)
}

/// Each row on its own, so that one with an outlier hides no other.
#[track_caller]
fn assert_rows_close(what: &str, actual: &Tensor, expected: &Tensor, tolerance: f64) -> Result<()> {
    let actual = on_host(actual)?;
    (0..expected.dim(0)?).try_for_each(|row| assert_close(what, &actual.get(row)?, &expected.get(row)?, tolerance))
}

fn matrices(backend: &Backend, shape: (usize, usize, usize), has_outliers: bool) -> Result<(Matrices, Vec<Tensor>)> {
    let all = awkward(backend, (shape.0 * shape.1, shape.2), 1, has_outliers)?.reshape(shape)?;
    // They start within a record, as all but a buffer's first do.
    let bytes = Tensor::zeros(Records::bytes_of(3968 + all.elem_count()), DType::U8, &backend.device)?;
    let (records, [kept, scales]) = (Records { bytes, first: 3968 }, in_blocks(&all)?);
    records.write(&all, 0)?;
    assert_close("the records", &records.read(all.elem_count())?, &kept.flatten_all()?, 0.0)?;
    let each = (0..shape.0).map(|own| in_tiles(&kept.get(own)?, &scales.get(own)?));
    Ok((Matrices { records, shape }, each.collect::<Result<_>>()?))
}

#[test]
fn a_layers_three_products_match_the_definition() -> Result<()> {
    // The last has more results than a GPU has multiprocessors.
    let sizes = [(1, 16, 24), (131, 57, 45), (300, 384, 272), (257, 200, 520), (2500, 144, 2100)];
    for backend in &fp8_backends()? {
        for (case, (tokens, inputs, outputs)) in sizes.into_iter().enumerate() {
            let (what, has_outliers) = (format!("{backend:?} {tokens} x {inputs} x {outputs}"), case != 2);
            let (own, expected) = matrices(backend, (1, outputs, inputs), has_outliers)?;
            let x = awkward(backend, (tokens, inputs), 2, has_outliers)?;
            let dy = among_columns(backend, &awkward(backend, (tokens, outputs), 3, has_outliers)?, 8 + case % 2)?;

            let (residual, y) =
                (backend.random((tokens, outputs), 4)?, Output::new(backend, (tokens, outputs), 0, false)?);
            own.multiply(&fp8::quantize(&x)?, true, None, Some(&residual), &y.target)?;
            let product = (as_rows(&x)?.matmul(&expected[0].t()?)? + on_host(&residual)?)?;
            y.assert_got(&what, &product, tolerance(backend, backend.dtype))?;
            assert_rows_close(&what, &y.target.tensor, &product, tolerance(backend, backend.dtype))?;

            for (of_out, offset, accumulate) in
                [(backend, 8, true), (&backend.f32(), 8, false), (&backend.f32(), 3, true)]
            {
                let (dx, allowed) =
                    (Output::new(of_out, (tokens, inputs), offset, accumulate)?, tolerance(backend, of_out.dtype));
                own.multiply(&dy, false, None, None, &dx.target)?;
                dx.assert_got(&format!("{what}: dx"), &as_rows(&dy)?.matmul(&expected[0])?, allowed)?;
                let dw = Output::new(of_out, (1, outputs, inputs), offset, accumulate)?;
                fp8::sum_products(&dy, &x, None, false, &dw.target)?;
                dw.assert_got(&format!("{what}: dw"), &weight_gradient(&dy, &x)?.unsqueeze(0)?, allowed)?;
            }
            // The definition itself is near the unrounded product.
            assert_close(&what, &weight_gradient(&dy, &x)?, &on_host(&dy)?.t()?.matmul(&on_host(&x)?)?, 0.08)?;
        }
    }
    Ok(())
}

#[test]
fn the_experts_products_match_the_definition() -> Result<()> {
    for backend in &fp8_backends()? {
        for (tokens, inputs, outputs) in [(5, 20, 13), (900, 264, 392)] {
            // Expert 2 gets no token, and expert 0 three times its share.
            let of_tokens = Vec::from_iter((0..tokens).map(|token| [0, 1, 0, 3, 0, 4][token % 6]));
            let (order, what) =
                (Dispatch::of_experts(&of_tokens, 5, &backend.device)?, format!("{backend:?} {tokens}"));
            let ((own, expected), biases) =
                (matrices(backend, (5, outputs, inputs), true)?, backend.random((5, outputs), 4)?);
            let (x, dy) = (awkward(backend, (tokens, inputs), 2, true)?, awkward(backend, (tokens, outputs), 3, true)?);
            let (spread, d_spread) = (order.spread_in_fp8(&x)?, order.spread_in_fp8(&dy)?);
            let product = |rows: &Tensor, transposed, biases, width| {
                let out = Target { tensor: backend.poisoned((order.rows(), width))?, accumulate: false };
                own.multiply(rows, transposed, Some(&order), biases, &out)?;
                on_host(&order.combine(&out.tensor, None, None)?)
            };
            let (y, dx) = (product(&spread, true, Some(&biases), outputs)?, product(&d_spread, false, None, inputs)?);
            let (mut gradients, allowed) = (Vec::new(), tolerance(backend, backend.dtype));
            for (expert, matrix) in expected.iter().enumerate() {
                let picked = (0..).zip(&of_tokens).filter(|(_, own)| **own as usize == expert).map(|(token, _)| token);
                let picked = Tensor::from_iter::<u32>(picked, &Device::Cpu)?;
                if picked.elem_count() == 0 {
                    gradients.push(matrix.zeros_like()?);
                    continue;
                }
                let own = |all: &Tensor| on_host(all)?.index_select(&picked, 0);
                let forward =
                    as_rows(&own(&x)?)?.matmul(&matrix.t()?)?.broadcast_add(&on_host(&biases)?.get(expert)?)?;
                assert_rows_close(&what, &own(&y)?, &forward, allowed)?;
                assert_rows_close(&what, &own(&dx)?, &as_rows(&own(&dy)?)?.matmul(matrix)?, allowed)?;
                gradients.push(weight_gradient(&own(&dy)?, &own(&x)?)?);
            }
            for (rows, by_token) in [(&spread, false), (&x, true)] {
                let dw = Output::new(&backend.f32(), (5, outputs, inputs), 8, by_token)?;
                fp8::sum_products(&d_spread, rows, Some(&order), by_token, &dw.target)?;
                dw.assert_got(&what, &Tensor::stack(&gradients, 0)?, tolerance(backend, DType::F32))?;
            }
        }
    }
    Ok(())
}

#[test]
fn fused_kernels_write_what_quantizing_their_plain_forms_gives() -> Result<()> {
    for backend in &fp8_backends()? {
        // The last is too wide to be held.
        for (tokens, width) in [(9, 13), (40, 136), (3, 5000), (2, 60_000)] {
            let same = |what: &str, actual: &Tensor, plain: &Tensor, tolerance| {
                let actual = fp8::dequantize(&actual.to_device(&Device::Cpu)?, plain.dim(1)?)?;
                assert_close(&format!("{backend:?} {what} of {width}"), &actual, &as_rows(plain)?, tolerance)
            };
            let (x, weight) = (awkward(backend, (tokens, width), 1, true)?, backend.random(width, 2)?);
            same("rows", &fp8::quantize(&x)?, &x, 0.0)?;
            // Its sum has another order, which may change the rounding of a few.
            let (own, plain) =
                (fp8::rms_norm(&x, &weight, 1e-5, 1.0)?, kernels::shifted_rms_norm(&x, &weight, 1e-5, 1.0, None)?);
            same("the norm", &own.0, &plain.0, 2e-3)?;
            assert_close("the moments", &own.1, &plain.1, 1e-6)?;
            for (activation, gated) in [(Activation::Silu, true), (Activation::Gelu, false)] {
                let both = awkward(backend, (tokens, width << u8::from(gated)), 3, false)?;
                let (dy, y) = (backend.random((tokens, width), 4)?, backend.random((tokens, width), 4)?);
                let plain = kernels::activate_backward(&both, &y, activation, gated)?;
                let [dx, again] = fp8::activate_backward(&both, &dy, activation, gated)?;
                same("the activation", &fp8::activate(&both, activation, gated)?, &y, 0.0)?;
                same("the activation once more", &again, &y, 0.0).and(same("its gradient", &dx, &plain, 0.0))?;
            }
            let routes = Router::new(2).forward(&backend.f32().random((tokens, 3), 5)?, None, None)?;
            let order = routes.dispatch()?;
            same("the spread rows", &order.spread_in_fp8(&x)?, &order.spread(&x)?, 0.0)?;
            let rows = backend.random((order.rows(), width), 6)?;
            let own = order.combine_backward_in_fp8(&x, &rows, routes.weights())?;
            let plain = order.combine_backward(&x, &rows, routes.weights())?;
            same("the rows' gradient", &own.0, &plain.0, 0.0).and(assert_close(
                "the weights'",
                &own.1,
                &plain.1,
                1e-5,
            ))?;
        }
    }
    Ok(())
}

#[test]
fn adamw_writes_the_records_of_its_result() -> Result<()> {
    let step = AdamWStep {
        learning_rate: 0.1,
        beta1: 0.9,
        beta2: 0.99,
        eps: 1e-8,
        weight_decay: 0.1,
        step: 3,
        grad_scale: 0.5,
    };
    for backend in &fp8_backends()? {
        // The host's update gets a GPU's gradients.
        let narrow = &Backend { dtype: DType::BF16, ..backend.clone() };
        for (count, of_grad) in [(77, narrow), (9000, narrow), (4096, &backend.f32())] {
            let state = || [1, 2, 3].map(|seed| backend.f32().place(&random(count, seed)?.abs()?)).map(Result::unwrap);
            let (own, plain, grad) = (state(), state(), of_grad.random(count, 4)?);
            let before = Records::of(&backend.random(count + 384, 5)?, 0)?;
            let (around, records) = (on_host(&before.read(count + 384)?)?, Records { first: 128, ..before.clone() });
            records.adamw(own.each_ref(), &grad, &step)?;
            kernels::adamw(&plain[0], &plain[1], &plain[2], &grad, None, &step)?;
            own.iter().zip(&plain).try_for_each(|(own, plain)| assert_close("the state", own, plain, 0.0))?;
            let block = Records::of(&on_host(&plain[0])?, 3)?
                .read(count)?
                .to_dtype(backend.dtype)?
                .to_dtype(DType::F32)?
                .pad_with_zeros(0, 0, count.next_multiple_of(128) - count)?;
            assert_close("the weights", &before.read(count + 384)?, &around.slice_scatter0(&block, 128)?, 0.0)?;
        }
    }
    Ok(())
}

#[test]
fn the_turns_round_a_weight_to_a_near_value_without_bias() -> Result<()> {
    for backend in &fp8_backends()? {
        let weights = backend.random(1000, 1)?;
        let in_turn = |values: &Tensor, turn| on_host(&Records::of(values, turn)?.read(1000)?);
        let (exact, turns) =
            (on_host(&weights)?, (1..=40).map(|turn| in_turn(&weights, turn)).collect::<Result<Vec<_>>>()?);
        assert_close("the twin's", &turns[6], &in_turn(&exact, 7)?.to_dtype(backend.dtype)?, 0.0)?;
        assert!(values(&(&turns[6] / &exact)?)?.into_iter().all(|ratio| (ratio - 1.0).abs() < 0.067));
        // A tile of them is rounded no further.
        let (own, ones) = (
            Matrices { records: Records::of(&weights, 7)?, shape: (1, 5, 200) },
            backend.place(&Tensor::eye(5, DType::F32, &Device::Cpu)?)?,
        );
        let out = Output::new(&backend.f32(), (5, 200), 0, false)?;
        own.multiply(&ones, false, None, None, &out.target)?;
        out.assert_got(
            "a tile",
            &on_host(&Records::of(&exact, 7)?.read(1000)?)?.reshape((5, 200))?,
            tolerance(backend, DType::F32),
        )?;
        // The nearest codes are off by 0.025, and the mean of so many independent draws by 0.006.
        assert_close("the mean", &Tensor::stack(&turns, 0)?.mean(0)?, &exact, 0.003)?;
    }
    Ok(())
}

/// Saturating would hide it from the check of the gradient's norm.
#[test]
fn a_value_that_is_not_finite_spoils_its_row_and_no_other() -> Result<()> {
    for (backend, bad) in fp8_backends()?.iter().flat_map(|own| [(own, f32::INFINITY), (own, f32::NAN)]) {
        let x = backend.place(&Tensor::new(&[[1.0, bad], [1.0, 2.0]], &Device::Cpu)?)?;
        let (y, dw) = (Output::new(backend, (2, 8), 0, false)?, Output::new(backend, (1, 2, 2), 0, false)?);
        matrices(backend, (1, 2, 8), false)?.0.multiply(&x, false, None, None, &y.target)?;
        let is_finite = Vec::from_iter(values(&y.target.tensor)?.into_iter().map(f32::is_finite));
        assert_eq!(is_finite, [[false; 8], [true; 8]].concat());
        fp8::sum_products(&backend.random((2, 2), 1)?, &x, None, false, &dw.target)?;
        assert!(!values(&dw.target.tensor)?.iter().sum::<f32>().is_finite());
    }
    Ok(())
}

#[test]
fn operands_that_do_not_fit_are_refused() -> Result<()> {
    for backend in &fp8_backends()? {
        let (own, out) = (matrices(backend, (1, 8, 8), false)?.0, Output::new(backend, (2, 8), 0, false)?);
        assert_refused(own.multiply(&backend.random((2, 200), 1)?, true, None, None, &out.target), "rows of 8 values");
        assert_refused(own.records.read(5000), "reach past");
        assert_refused(Records { first: 8, ..own.records }.write(&backend.random(8, 1)?, 0), "start with a block");
        #[cfg(feature = "cuda")]
        if backend.device.is_cuda() {
            let check = || fp8::check_device(&backend.device, backend.dtype);
            assert_refused(kernels::cuda::with_portable_kernels(check), "no FP8");
        }
    }
    Ok(())
}
