use candle_core::Result;
use candle_zero_kernels::{blend, blend_backward, twin};

use crate::support::*;

#[test]
fn matches_its_twin() -> Result<()> {
    for backend in backends()? {
        for (tokens, width, offset) in [(1, 1, 0), (7, 57, 3), (5, 64, 1), (130, 576, 8)] {
            let place = |seed| backend.place_at(&random((tokens, width), seed)?, offset);
            let (x, other, dy, share) =
                (place(1)?, place(2)?, place(3)?, backend.place_at(&random(width, 4)?, offset)?);
            let inputs = [&tracked(&x)?, &tracked(&other)?, &tracked(&share)?];
            let expected = twin::blend(inputs[0], inputs[1], inputs[2])?;
            let grads = gradients(&expected, &dy, inputs)?;

            let what = format!("{backend:?}, {tokens} x {width}");
            assert_close(&what, &blend([&x, &other], &share)?, &expected, backend.tolerance())?;
            let sum = || Output::new(&backend, (tokens, width), offset, true);
            let outs = [sum()?, sum()?, Output::new(&backend.f32(), width, offset, false)?];
            let [dx, d_other, d_share] = outs.each_ref().map(|out| &out.target);
            blend_backward(&dy, [&x, &other], &share, [&dx.tensor, &d_other.tensor], Some(d_share))?;
            for (out, grad) in outs.iter().zip(&grads) {
                out.assert_got(&what, grad, backend.tolerance())?;
            }
            assert_refused(blend_backward(&dy, [&x, &other], &share, [&dx.tensor; 2], None), "share its storage");
        }
    }
    Ok(())
}
