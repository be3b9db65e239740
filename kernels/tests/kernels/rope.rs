use candle_core::{Device, Result, Tensor};
use candle_zero_kernels::{Pairs, Rotation, rope, rope_backward, twin};

use crate::support::*;

fn inv_freq(pairs: usize) -> Vec<f32> {
    (0..pairs).map(|pair| 10_000f32.powf(-(pair as f32) / pairs as f32)).collect()
}

#[test]
fn matches_its_twin_and_leaves_other_columns_alone() -> Result<()> {
    for backend in backends()? {
        let sizes = [(1, 1, 1, 0, 0), (7, 3, 5, 3, 2), (5, 2, 8, 0, 3), (150, 4, 32, 8, 64)];
        let kinds = [(0, false, 1.0), (0, true, 1.0), (8, false, 1.3), (8, true, 0.7), (3, true, 1.0)];
        for ((tokens, heads, pairs, left, right), (unturned, is_interleaved, scale)) in
            sizes.into_iter().flat_map(|size| kinds.map(|kind| (size, kind)))
        {
            let layout = Pairs { head_dim: 2 * pairs + unturned, is_interleaved, scale };
            let (what, width) = (format!("{backend:?}, {tokens} x {heads} x {layout:?}"), heads * layout.head_dim);
            let positions: Vec<u32> = (0..tokens as u32).map(|token| (token * 977 + 3) % 131_072).collect();
            let rotation = Rotation::new(&positions, &inv_freq(pairs), &backend.device)?.with_pairs(layout);
            let shape = (tokens, left + width + right);
            let (x_buffer, dy_buffer) = (backend.random(shape, 1)?, backend.random(shape, 2)?);
            let (x, dy) = (x_buffer.narrow(1, left, width)?, dy_buffer.narrow(1, left, width)?);
            let (input, before) = (tracked(&x)?, on_host(&x_buffer)?);
            let y = twin::rope(&input, &positions, &inv_freq(pairs), layout)?;
            let [dx] = gradients(&y, &dy, [&input])?;

            rope(&x, &rotation)?;
            assert_close(&what, &x, &y, backend.tolerance())?;
            rope_backward(&dy, &rotation)?;
            assert_close(&what, &dy, &dx, backend.tolerance())?;
            for (start, len) in [(0, left), (left + width, right)] {
                assert_close(&what, &x_buffer.narrow(1, start, len)?, &before.narrow(1, start, len)?, 0.0)?;
            }
        }
    }
    Ok(())
}

/// bf16 rounds 257 to 256 and 4095 to 4096, which would be a whole radian at the highest frequency.
#[test]
fn positions_that_bf16_cannot_hold_turn_by_their_own_angles() -> Result<()> {
    let (positions, inv_freq) = ([256, 257, 4095], inv_freq(8));
    for backend in backends()? {
        let unit = [[1f32; 8], [0.0; 8]].concat().repeat(3);
        let x = backend.place(&Tensor::from_vec(unit, (3, 16), &Device::Cpu)?)?;
        rope(&x, &Rotation::new(&positions, &inv_freq, &backend.device)?)?;
        for (token, position) in positions.into_iter().enumerate() {
            let angles = inv_freq.iter().map(|frequency| f64::from(position as f32 * frequency));
            let expected = angles.clone().map(f64::cos).chain(angles.map(f64::sin));
            let expected = Tensor::from_iter(expected, &Device::Cpu)?;
            assert_close(&format!("{backend:?}, position {position}"), &x.get(token)?, &expected, backend.tolerance())?;
        }
    }
    Ok(())
}

#[test]
fn takes_no_tokens_and_refuses_another_batch() -> Result<()> {
    for backend in backends()? {
        rope(&backend.random((0, 16), 1)?, &Rotation::new(&[], &inv_freq(4), &backend.device)?)?;
        let rotation = Rotation::new(&[0, 1], &inv_freq(4), &backend.device)?;
        assert_refused(rope(&backend.random((3, 16), 1)?, &rotation), "2 tokens and heads of 8");
        assert_refused(rope(&backend.random((2, 12), 1)?, &rotation), "2 tokens and heads of 8");
    }
    Ok(())
}
