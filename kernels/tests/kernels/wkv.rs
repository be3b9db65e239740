use candle_core::{DType, Result, Tensor, Var};
use candle_zero_kernels::{Runs, Wkv, twin};

use crate::support::*;

const WIDTH: usize = 37;

/// The rows `ranges` of a matrix, on the backend.
fn rows(backend: &Backend, matrix: &Tensor, ranges: &[std::ops::Range<u32>]) -> Result<Tensor> {
    let rows: Vec<u32> = ranges.iter().cloned().flatten().collect();
    backend.place_at(&twin::embedding(&on_host(matrix)?, &rows)?, 3)
}

/// Three samples run in two segments, in which some have no tokens. Keys of ±100 overflow a plain sum of exponentials.
/// A GPU cuts the first sample into parts of one group of tokens, and then of two.
#[test]
fn segments_that_carry_the_state_match_the_twin_on_whole_samples() -> Result<()> {
    let (samples, segments) =
        ([0..151, 151..152, 152..161], [[0..21, 151..152, 152..152], [21..151, 152..152, 152..161]]);
    for backend in backends()? {
        for (spread, rounding) in [(2.0, 1e-5), (100.0, 1e-4)] {
            let scaled = |shape: &[usize], seed, factor: f64| backend.place(&(random(shape, seed)? * factor)?);
            let (decay, first) = (scaled(&[WIDTH], 1, 3.0)?, scaled(&[WIDTH], 2, 1.0)?);
            let matrix = |seed, factor| scaled(&[161, WIDTH], seed, factor);
            let (k, v, dy) = (matrix(3, spread)?, matrix(4, 1.0)?, matrix(5, 1.0)?);
            let exact = |tensor| on_host(tensor)?.to_dtype(DType::F64);
            let inputs = [&decay, &first, &k, &v].map(|input| Var::from_tensor(&exact(input).unwrap()).unwrap());
            let of_sample = |rows: &std::ops::Range<usize>| {
                let [k, v] = [2, 3].map(|input| inputs[input].narrow(0, rows.start, rows.len()));
                twin::wkv(&inputs[0], &inputs[1], &k?, &v?)
            };
            let y = Tensor::cat(&samples.iter().map(of_sample).collect::<Result<Vec<_>>>()?, 0)?;
            let grads = (&y * exact(&dy)?)?.sum_all()?.backward()?;
            let [d_decay, d_first, dk, dv] = inputs.each_ref().map(|input| on_host(grads.get(input).unwrap()).unwrap());

            let (what, tolerance) = (format!("{backend:?}, keys to {spread}"), backend.tolerance().max(rounding));
            let expect = |got: &Tensor, whole: &Tensor, segment: usize| {
                assert_close(&what, got, &rows(&backend.f32(), whole, &segments[segment])?, tolerance)
            };
            let operands = segments.each_ref().map(|ranges| {
                let runs = Runs::new(&ranges.each_ref().map(|range| range.len()), &backend.device).unwrap();
                ([&k, &v, &dy].map(|matrix| rows(&backend, matrix, ranges).unwrap()), runs)
            });
            let [early, late] = operands.each_ref().map(|([k, v, _], runs)| Wkv {
                decay: &decay,
                first: &first,
                k,
                v,
                state: None,
                runs,
            });
            let (early_y, state) = early.forward()?;
            let late = Wkv { state: Some(&state), ..late };
            expect(&early_y, &y, 0)?;
            expect(&late.forward()?.0, &y, 1)?;

            let outs = [Output::new(&backend.f32(), WIDTH, 1, true)?, Output::new(&backend.f32(), WIDTH, 0, true)?];
            let mut d_state = None;
            for (segment, wkv) in [early, late].iter().enumerate().rev() {
                let targets = outs.each_ref().map(|out| Some(&out.target));
                let [got_dk, got_dv, before] = wkv.backward(&operands[segment].0[2], d_state.as_ref(), targets)?;
                expect(&got_dk, &dk, segment)?;
                expect(&got_dv, &dv, segment)?;
                d_state = Some(before);
            }
            outs[0].assert_got(&format!("{what}: decay"), &d_decay, rounding)?;
            outs[1].assert_got(&format!("{what}: first"), &d_first, rounding)?;
        }
    }
    Ok(())
}

#[test]
fn refuses_runs_and_states_that_do_not_fit() -> Result<()> {
    for backend in backends()? {
        let (vector, k, runs) =
            (backend.random(4, 1)?, backend.random((5, 4), 2)?, Runs::new(&[2, 3], &backend.device)?);
        let wkv = Wkv { decay: &vector, first: &vector, k: &k, v: &k, state: None, runs: &runs };
        assert_refused(Wkv { runs: &Runs::new(&[2, 4], &backend.device)?, ..wkv }.forward(), "shape [6, 4]");
        assert_refused(Wkv { state: Some(&backend.f32().random((1, 3, 4), 3)?), ..wkv }.forward(), "shape [2, 3, 4]");
        assert_refused(wkv.backward(&k, Some(&wkv.forward()?.1), [None; 2]), "shape [2, 2, 4]");
    }
    Ok(())
}
