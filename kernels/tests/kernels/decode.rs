//! Attention against a cache, held to the twin over each sequence's own keys.

use candle_core::{DType, Device, Result, Tensor};
use candle_zero_kernels::{Attention, Qkv, Segments, Span, Spans, twin};

use crate::support::*;

/// Each sequence's prompt, as its first row and its length, and the number of its own tokens.
const SEQUENCES: [(usize, usize, usize); 6] =
    [(0, 70, 1), (0, 70, 33), (70, 0, 1), (70, 1, 150), (71, 200, 64), (0, 0, 7)];
const PROMPT_ROWS: usize = 271;
const ROWS: usize = PROMPT_ROWS + 150 * SEQUENCES.len();

fn spans() -> Vec<Span> {
    let span = |(index, (start, length, own)): (usize, (usize, usize, usize))| Span {
        prompt_start: start as u32,
        prompt_length: length as u32,
        own_start: (PROMPT_ROWS + index) as u32,
        own_length: own as u32,
    };
    SEQUENCES.into_iter().enumerate().map(span).collect()
}

fn attention(sizes: [usize; 4], extras: bool, lengths: [&[usize]; 2], device: &Device) -> Result<Attention> {
    let [heads, kv_heads, head_dim, value_dim] = sizes;
    Ok(Attention {
        heads,
        first_head: 0,
        kv_heads,
        head_dim,
        value_dim,
        scale: 6.0 / (head_dim as f32).sqrt(),
        queries: Segments::new(lengths[0], device)?,
        keys: Segments::new(lengths[1], device)?,
        causal: true,
        window: extras.then_some(45),
        bias: None,
        dropout: None,
        cap: extras.then_some(3.0),
        sinks: extras.then(|| random((heads, 1), 6)?.affine(3.0, 3.0)?.to_device(device)).transpose()?,
    })
}

#[test]
fn a_step_matches_the_twin_and_leaves_its_keys_in_the_cache() -> Result<()> {
    let all_sizes = [
        [8, 2, 64, 64],
        [2, 2, 128, 128],
        [11, 1, 256, 256],
        [4, 2, 192, 128],
        [6, 2, 24, 24],
        [3, 1, 6, 10],
        [2, 1, 512, 512],
    ];
    let (count, ones) = (SEQUENCES.len(), [1; SEQUENCES.len()]);
    let rows_of = |(index, (start, length, own)): (usize, (usize, usize, usize))| {
        Vec::from_iter((start..start + length).chain((0..own).map(|at| PROMPT_ROWS + index + at * count)))
    };
    let rows = Vec::from_iter(SEQUENCES.into_iter().enumerate().map(rows_of));
    for backend in backends()? {
        for (sizes, extras) in all_sizes.into_iter().flat_map(|sizes| [(sizes, false), (sizes, true)]) {
            let ([heads, kv_heads, head_dim, value_dim], what) = (sizes, format!("{sizes:?}, {extras} on {backend:?}"));
            let new = |width, seed| among_columns(&backend, &random((count, width), seed)?, 8);
            let qkv =
                Qkv { q: new(heads * head_dim, 1)?, k: new(kv_heads * head_dim, 2)?, v: new(kv_heads * value_dim, 3)? };
            // Rows that no sequence has written yet must never be read.
            let before = |new: &Tensor, seed| {
                let mut all = random((ROWS, new.dim(1)?), seed)?.to_vec2::<f32>()?;
                let is_written = |row: &usize| rows.iter().any(|own| own[..own.len() - 1].contains(row));
                (0..ROWS).filter(|row| !is_written(row)).for_each(|row| all[row].fill(f32::NAN));
                backend.place(&Tensor::new(all, &Device::Cpu)?)
            };
            let cache = [before(&qkv.k, 4)?, before(&qkv.v, 5)?];
            let output = attention(sizes, extras, [&ones, &ones], &backend.device)?.decode(
                &qkv,
                &cache,
                &Spans::new(&spans(), ROWS, &backend.device)?,
            )?;

            let picked = |all: &Tensor, rows: Vec<usize>| {
                on_host(all)?.index_select(&Tensor::from_iter(rows.into_iter().map(|row| row as u32), &Device::Cpu)?, 0)
            };
            for (all, new) in cache.iter().zip([&qkv.k, &qkv.v]) {
                assert_close(&what, &picked(all, rows.iter().map(|own| own[own.len() - 1]).collect())?, new, 0.0)?;
            }
            let whole =
                Qkv { q: on_host(&qkv.q)?, k: picked(&cache[0], rows.concat())?, v: picked(&cache[1], rows.concat())? };
            let lengths = Vec::from_iter(rows.iter().map(Vec::len));
            let expected = twin::attention(&attention(sizes, extras, [&ones, &lengths], &Device::Cpu)?, &whole)?;
            let tolerance = backend.tolerance() * if backend.dtype == DType::F32 { 1.0 } else { 2.0 };
            assert_close(&what, &output, &expected, tolerance)?;
        }
    }
    Ok(())
}

#[test]
fn a_sequence_that_leaves_the_cache_is_refused() {
    assert_refused(Spans::new(&spans(), ROWS - 3, &Device::Cpu), "reaches past the cache");
}
