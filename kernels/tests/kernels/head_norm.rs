use candle_core::Result;
use candle_zero_kernels::{HeadNorm, twin};

use crate::support::*;

#[test]
fn each_head_of_a_view_matches_the_plain_norm() -> Result<()> {
    let cases = [(1, 1, 8, 8), (37, 3, 72, 8), (3000, 5, 128, 0), (9, 2, 512, 16), (9, 2, 520, 8), (11, 4, 6, 3)];
    for backend in backends()? {
        for (tokens, heads, dim, margin) in cases {
            let view = |seed| among_columns(&backend, &random((tokens, heads * dim), seed)?, margin);
            let (x, grad, y, weight) = (view(1)?, view(2)?, view(3)?, backend.random(dim, 4)?);
            let inputs = [&tracked(&x)?, &tracked(&weight)?];
            let expected = twin::rms_norm(&inputs[0].reshape(((), dim))?, &inputs[1].affine(1.0, 1.0)?, 0.01)?;
            let expected = expected.reshape(x.shape())?;
            let [dx, d_weight] = gradients(&expected, &grad, inputs)?;

            let (what, out) =
                (format!("{backend:?}, {tokens} x {heads} x {dim}"), Output::new(&backend.f32(), dim, 1, true)?);
            let norm = HeadNorm { weight: &weight, shift: 1.0, eps: 0.01 };
            norm.forward(&x, &y)?;
            norm.backward(&x, &grad, Some(&out.target))?;
            assert_close(&what, &y, &expected, backend.tolerance())?;
            assert_close(&what, &grad, &dx, backend.tolerance())?;
            out.assert_got(&what, &d_weight, 1e-5)?;
            assert_refused(norm.forward(&x, &x), "share its storage");
        }
    }
    Ok(())
}
