use candle_core::{Result, Tensor};
use candle_zero_kernels::{Runs, blend, blend_backward, twin};

use crate::support::*;

#[test]
fn matches_its_twin() -> Result<()> {
    for backend in backends()? {
        for (lengths, width, offset) in
            [(&[1][..], 1, 0), (&[0, 6, 1], 57, 3), (&[5, 0], 64, 1), (&[97, 0, 1, 32], 576, 8)]
        {
            let (tokens, runs) = (lengths.iter().sum(), Runs::new(lengths, &backend.device)?);
            let place = |rows: usize, seed| backend.place_at(&random((rows, width), seed)?, offset);
            let (x, carried, dy) = (place(tokens, 1)?, place(lengths.len(), 2)?, place(tokens, 3)?);
            let share = backend.place_at(&random(width, 4)?, offset)?;
            let inputs = [&tracked(&x)?, &tracked(&carried)?, &tracked(&share)?];
            let of_sample = |sample: usize| {
                let own = inputs[0].narrow(0, lengths[..sample].iter().sum(), lengths[sample])?;
                twin::blend(&own, &inputs[1].narrow(0, sample, 1)?, inputs[2])
            };
            let samples = (0..lengths.len()).filter(|&sample| lengths[sample] > 0).map(of_sample);
            let expected = Tensor::cat(&samples.collect::<Result<Vec<_>>>()?, 0)?;
            let grads = gradients(&expected, &dy, inputs)?;

            let (what, operands) = (format!("{backend:?}, {lengths:?} x {width}"), [&x, &carried]);
            assert_close(&what, &blend(operands, &runs, &share)?, &expected, backend.tolerance())?;
            let sum = |like: &Tensor| Output::new(&backend, like.shape(), offset, true);
            let outs = [sum(&x)?, sum(&carried)?, Output::new(&backend.f32(), width, offset, false)?];
            let [dx, d_carried, d_share] = outs.each_ref().map(|out| &out.target);
            blend_backward(&dy, operands, &runs, &share, [&dx.tensor, &d_carried.tensor], Some(d_share))?;
            for (out, grad) in outs.iter().zip(&grads) {
                out.assert_got(&what, grad, backend.tolerance())?;
            }
            assert_refused(blend_backward(&dy, operands, &runs, &share, [&dx.tensor; 2], None), "share its storage");
            assert_refused(blend(operands, &Runs::new(&[tokens + 1], &backend.device)?, &share), "a row for each");
        }
    }
    Ok(())
}
