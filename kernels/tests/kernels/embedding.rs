use candle_core::{DType, Device, Result, Tensor};
use candle_zero_kernels::{Lookup, embedding, embedding_backward, mix, twin};

use crate::support::*;

#[test]
fn matches_its_twin() -> Result<()> {
    for backend in backends()? {
        // In the last, some rows have over 256 tokens, which a GPU sums in another way, and some have fewer.
        let shapes = [(1, 1, 1, 0), (40, 11, 57, 3), (9, 50, 64, 1), (700, 301, 136, 8), (1536, 6, 40, 0)];
        for (tokens, table_rows, width, offset) in shapes {
            let what = format!("{backend:?}, {tokens} tokens of {table_rows} x {width}");
            let rows: Vec<u32> = (0..tokens as u64).map(|token| (mix(1, token) % table_rows as u64) as u32).collect();
            let lookup = Lookup::new(&rows, &backend.device)?;
            let table = backend.place_at(&random((table_rows, width), 1)?, offset)?;
            let dy = backend.place_at(&random((tokens, width), 2)?, offset)?;
            let input = tracked(&table)?;
            let y = twin::embedding(&input, &rows)?;
            let [d_table] = gradients(&y, &dy, [&input])?;
            assert_close(&what, &embedding(&table, &lookup)?, &y, 0.0)?;

            for skip in [None, Some(rows[0])] {
                let counted = (0..table_rows as u32).map(|row| f32::from(Some(row) != skip));
                let expected = d_table.broadcast_mul(&Tensor::from_iter(counted, &Device::Cpu)?.unsqueeze(1)?)?;
                for (sums, accumulate) in [(backend.clone(), false), (backend.clone(), true), (backend.f32(), true)] {
                    let out = Output::new(&sums, (table_rows, width), offset, accumulate)?;
                    embedding_backward(&dy, &lookup, skip, &out.target)?;
                    out.assert_got(&format!("{what}, skipping {skip:?}"), &expected, sums.tolerance())?;
                }
            }
        }
    }
    Ok(())
}

/// A sum of ones in bf16 would stop at 256.
#[test]
fn sums_a_frequent_row_before_rounding() -> Result<()> {
    for backend in backends()? {
        let dy = backend.place(&Tensor::ones((1024, 8), DType::F32, &Device::Cpu)?)?;
        let out = Output::new(&backend, (2, 8), 0, false)?;
        embedding_backward(&dy, &Lookup::new(&[1; 1024], &backend.device)?, None, &out.target)?;
        out.assert_got("one row", &Tensor::new(&[[0f32; 8], [1024.0; 8]], &Device::Cpu)?, 0.0)?;
    }
    Ok(())
}

#[test]
fn takes_no_tokens_and_refuses_a_row_past_the_table() -> Result<()> {
    for backend in backends()? {
        let (table, out) = (backend.random((3, 8), 1)?, Output::new(&backend, (3, 8), 0, false)?);
        let none = Lookup::new(&[], &backend.device)?;
        embedding_backward(&embedding(&table, &none)?, &none, None, &out.target)?;
        out.assert_got("no tokens", &Tensor::zeros((3, 8), DType::F32, &Device::Cpu)?, 0.0)?;

        let past = Lookup::new(&[0, 3, 1], &backend.device)?;
        assert_refused(embedding(&table, &past), "id 3 is past the end");
        assert_refused(embedding_backward(&table, &past, None, &out.target), "id 3 is past the end");
    }
    Ok(())
}
