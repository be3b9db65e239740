//! The router, the dispatch and the grouped products, against dense tensor ops over all experts.

use candle_core::{DType, Device, Result, Tensor};
use candle_zero_kernels::{ClampedGate, Dispatch, Router, Target, empty, twin};

use crate::support::*;

fn identity(size: usize) -> Result<Tensor> {
    Tensor::eye(size, DType::F32, &Device::Cpu)
}

/// With a matrix of ones in each expert's own column, a layer's result is the routes' dense weights.
#[test]
fn routes_and_their_gradients_match_the_twin() -> Result<()> {
    let grouped = Router { is_sigmoid: true, groups: 5, kept_groups: 2, factor: 1.7, ..Router::new(3) };
    let plain = Router { renormalises: false, logit_scale: 0.6, ..Router::new(2) };
    let cases = [(Router::new(8), 128, 301), (plain, 5, 3), (grouped, 45, 70), (Router::new(40), 40, 9)];
    for backend in backends()?.into_iter().filter(|backend| backend.dtype == DType::F32) {
        for (router, experts, tokens) in cases {
            let (logits, dy) =
                (backend.place(&(random((tokens, experts), 1)? * 3.0)?)?, backend.random((tokens, experts), 2)?);
            let bias = backend.place(&(random(experts, 3)? * if router.is_sigmoid { 0.2 } else { 0.0 })?)?;
            let (scales, slopes) = (backend.random(experts, 4)?, backend.random(experts, 5)?);
            let inputs = [&tracked(&logits)?, &tracked(&scales)?];
            let (scores, weights) = twin::route(&router, inputs[0], &on_host(&bias)?, inputs[1])?;
            let all_dy = Tensor::cat(&[on_host(&dy)?, on_host(&slopes)?.unsqueeze(0)?.repeat((tokens, 1))?], 1)?;
            let [d_logits, d_scales] = gradients(&Tensor::cat(&[&weights, &scores], 1)?, &all_dy, inputs)?;

            let (what, routes) =
                (format!("{router:?} on {backend:?}"), router.forward(&logits, Some(&bias), Some(&scales))?);
            let order = routes.dispatch()?;
            let rows = Target { tensor: backend.poisoned((order.rows(), experts))?, accumulate: false };
            let ones = order.spread(&backend.place(&Tensor::ones((tokens, 1), DType::F32, &Device::Cpu)?)?)?;
            order.multiply(&ones, &backend.place(&identity(experts)?.unsqueeze(1)?)?, None, &rows)?;
            assert_close(&what, &order.combine(&rows.tensor, Some(routes.weights()), None)?, &weights, 1e-5)?;
            assert_close(&what, &routes.score_sums()?, &scores.sum(0)?, 1e-5)?;
            assert_close(&what, order.counts(), &weights.ne(0.0)?.to_dtype(DType::F32)?.sum(0)?, 0.0)?;
            let (_, d_weights) = order.combine_backward(&dy, &rows.tensor, routes.weights())?;
            let out = Output::new(&backend, experts, 1, true)?;
            let actual = router.backward(&routes, &d_weights, Some(&slopes), Some(&scales), Some(&out.target))?;
            assert_close(&what, &actual, &d_logits, 1e-5)?;
            out.assert_got(&what, &d_scales, 1e-5)?;
        }
    }
    Ok(())
}

#[test]
fn tokens_whose_logits_are_equal_or_not_numbers_get_the_first_experts() -> Result<()> {
    for backend in backends()?.into_iter().filter(|backend| backend.dtype == DType::F32) {
        let logits = backend.place(&Tensor::new(&[[0.5; 6], [f32::NAN; 6]], &Device::Cpu)?)?;
        for router in [Router::new(2), Router { is_sigmoid: true, groups: 3, kept_groups: 1, ..Router::new(2) }] {
            let routes = router.forward(&logits, None, None)?;
            assert_eq!(values(routes.packed_dispatch()?.counts())?, [2.0, 2.0, 0.0, 0.0, 0.0, 0.0]);
            let weights = values(routes.weights())?;
            assert!(weights[..2].iter().all(|own| (own - 0.5).abs() < 1e-6) && weights[2].is_nan(), "{weights:?}");
        }
        assert_refused(Router::new(7).forward(&logits, None, None), "7 of 6");
    }
    Ok(())
}

#[derive(Clone, Copy, Debug)]
struct Layer {
    /// The tokens of each expert.
    counts: &'static [usize],
    inputs: usize,
    outputs: usize,
}

impl Layer {
    /// `y = residual + weight · (x · matrix + bias)`, with the matrices stored either way round.
    fn matches_twin(&self, backend: &Backend, is_transposed: bool) -> Result<()> {
        let Self { counts, inputs, outputs } = *self;
        let mut chosen: Vec<u32> = (0..).zip(counts).flat_map(|(expert, &count)| vec![expert; count]).collect();
        let (tokens, experts) = (chosen.len(), counts.len());
        (1..tokens).for_each(|at| chosen.swap(at, at * 7919 % (at + 1)));
        let (x, dy) = (backend.random((tokens, inputs), 1)?, backend.random((tokens, outputs), 2)?);
        let matrices = match is_transposed {
            true => backend.random((experts, outputs, inputs), 3)?.transpose(1, 2)?,
            false => backend.random((experts, inputs, outputs), 3)?,
        };
        let (biases, weights) = (backend.random((experts, outputs), 4)?, backend.f32().random((tokens, 1), 5)?);
        let tracked = [&tracked(&x)?, &tracked(&matrices)?, &tracked(&weights)?];
        let is_own = identity(experts)?.index_select(&Tensor::new(&chosen[..], &Device::Cpu)?, 1)?.unsqueeze(2)?;
        let of_all = tracked[0].broadcast_left(experts)?.contiguous()?.matmul(tracked[1])?;
        let own = of_all.broadcast_add(&on_host(&biases)?.unsqueeze(1)?)?.broadcast_mul(&is_own)?.sum(0)?;
        let expected = (own.broadcast_mul(tracked[2])? + on_host(&dy)?)?;
        let [dx, d_matrices, d_weights] = gradients(&expected, &dy, tracked)?;
        // A weight's gradient is one sum whose terms may cancel, so its error goes by their size.
        let terms = (own * on_host(&dy)?)?.sqr()?.sum_keepdim(1)?.sqrt()?;
        let terms = d_weights.ge(0.0)?.where_cond(&terms, &terms.neg()?)?;

        let (order, tolerance) = (Dispatch::of_experts(&chosen, experts, &backend.device)?, 2.0 * backend.tolerance());
        let run = || {
            let what = format!("{self:?}, transposed {is_transposed}, on {backend:?}");
            let new =
                |width| backend.poisoned((order.rows(), width)).map(|tensor| Target { tensor, accumulate: false });
            let (rows, y, d_rows) = (order.spread(&x)?, new(outputs)?, new(inputs)?);
            order.multiply(&rows, &matrices, Some(&biases), &y)?;
            assert_close(&what, &order.combine(&y.tensor, Some(&weights), Some(&dy))?, &expected, tolerance)?;
            let (d_y, actual) = order.combine_backward(&dy, &y.tensor, &weights)?;
            assert_close(&what, &(on_host(&actual)? + &terms)?, &(&d_weights + &terms)?, tolerance)?;
            for accumulate in [false, true] {
                order.multiply(&d_y, &matrices.transpose(1, 2)?, None, &Target { accumulate, ..d_rows.clone() })?;
                let expected = (&dx * (1.0 + f64::from(accumulate)))?;
                assert_close(&what, &order.combine(&d_rows.tensor, None, None)?, &expected, tolerance)?;
                for of in [backend, &backend.f32()] {
                    let out = Output::new(of, (experts, inputs, outputs), 8, accumulate)?;
                    order.sum_products(&rows, &d_y, &out.target)?;
                    out.assert_got(&what, &d_matrices, tolerance)?;
                }
            }
            Ok(())
        };
        in_each_form(backend, run).map(drop)
    }
}

#[test]
fn grouped_products_match_dense_ones() -> Result<()> {
    let cases = [
        // Experts with no token, with exactly a tile, and with several.
        Layer { counts: &[0, 128, 1, 0, 300, 77, 0], inputs: 136, outputs: 264 },
        Layer { counts: &[0, 0, 700], inputs: 8, outputs: 16 },
        Layer { counts: &[1], inputs: 320, outputs: 8 },
        Layer { counts: &[130, 0, 5], inputs: 35, outputs: 71 },
        Layer { counts: &[4, 2], inputs: 1, outputs: 9 },
        // More tiles than a GPU has multiprocessors.
        Layer { counts: &[2; 70], inputs: 16, outputs: 520 },
    ];
    for backend in backends()? {
        cases.iter().try_for_each(|case| case.matches_twin(&backend, false).and(case.matches_twin(&backend, true)))?;
    }
    Ok(())
}

/// As on a rank whose experts nobody has chosen.
#[test]
fn no_tokens_give_gradients_of_zero() -> Result<()> {
    for backend in backends()? {
        let order = Dispatch::of_experts(&[], 3, &backend.device)?;
        let (rows, out) = (
            order.spread(&empty((0, 8), backend.dtype, &backend.device)?)?,
            Output::new(&backend, (3, 8, 8), 0, false)?,
        );
        order.sum_products(&rows, &rows, &out.target)?;
        assert_eq!(values(&out.target.tensor)?, [0.0; 192]);
        assert_eq!(order.combine(&rows, None, None)?.dims(), [0, 8]);
        assert_refused(Dispatch::of_experts(&[3], 3, &backend.device), "not one of 3");
    }
    Ok(())
}

#[test]
fn the_clamped_gate_matches_its_twin() -> Result<()> {
    let gate = ClampedGate { alpha: 1.702, limit: 1.3 };
    for backend in backends()? {
        for (tokens, width) in [(3, 9), (70, 64)] {
            let (x, dy) =
                (backend.place(&(random((tokens, 2 * width), 1)? * 2.0)?)?, backend.random((tokens, width), 2)?);
            let input = tracked(&x)?;
            let (what, expected) = (format!("{backend:?}, {tokens} x {width}"), twin::clamped_gate(&input, gate)?);
            let [dx] = gradients(&expected, &dy, [&input])?;
            assert_close(&what, &gate.forward(&x)?, &expected, backend.tolerance())?;
            assert_close(&what, &gate.backward(&x, &dy)?, &dx, backend.tolerance())?;
            assert_close(&what, &dy, &expected, backend.tolerance())?;
        }
    }
    Ok(())
}
