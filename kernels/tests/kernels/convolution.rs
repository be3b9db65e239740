use candle_core::{Result, Tensor};
use candle_zero_kernels::{Convolution, Runs, twin};

use crate::support::*;

/// Samples begin before, at and after the ends of a GPU's strips, and some are shorter than the taps.
#[test]
fn packed_samples_match_the_twin_on_each_alone() -> Result<()> {
    let lengths = [1, 30, 0, 2, 31, 1, 3, 70, 2];
    for backend in backends()? {
        for (width, taps) in [(8, 4), (520, 4), (7, 3), (12, 2), (5, 1)] {
            let matrix = |seed| backend.random((lengths.iter().sum::<usize>(), width), seed);
            let (x, dy, weight) = (matrix(1)?, matrix(2)?, backend.random((width, taps), 3)?);
            let (inputs, mut parts, mut first) = ([&tracked(&x)?, &tracked(&weight)?], Vec::new(), 0);
            for length in lengths.into_iter().filter(|&length| length > 0) {
                parts.push(twin::convolution(&inputs[0].narrow(0, first, length)?, inputs[1])?);
                first += length;
            }
            let expected = Tensor::cat(&parts, 0)?;
            let [dx, d_weight] = gradients(&expected, &dy, inputs)?;

            let (what, out) =
                (format!("{backend:?}, {width} x {taps}"), Output::new(&backend.f32(), (width, taps), 1, false)?);
            let op = Convolution { x: &x, weight: &weight, runs: &Runs::new(&lengths, &backend.device)? };
            assert_close(&what, &op.forward()?, &expected, backend.tolerance())?;
            assert_close(&what, &op.backward(&dy, Some(&out.target))?, &dx, backend.tolerance())?;
            out.assert_got(&what, &d_weight, 1e-5)?;
            assert_refused(Convolution { weight: &backend.random((width, 5), 3)?, ..op }.forward(), "taps");
        }
    }
    Ok(())
}
