//! Products on the CPU: cutting the output into tiles for the threads.
//!
//! An element's sum has an order that depends on the inner dimension alone, however the output is cut.

use candle_core::{Result, Tensor};
use rayon::prelude::*;

use super::tile::{self, Matrix};
use super::{Addend, Product, strip};
use crate::{cpu, host};

/// The multiplications that pay for waking a thread.
const TASK_WORK: usize = 1 << 20;
/// The longest side of a tile, which keeps it in the last cache from one slice of the inner dimension to the next.
const TILE_SIDE: usize = 1024;
/// Up to this many rows, as in generation, packing the weight would take longer than the product.
const FEW_ROWS: usize = 4;

pub(super) fn multiply(product: Product, a: &Tensor, b: &Tensor, addend: Option<Addend>, out: &Tensor) -> Result<()> {
    if let Some(Addend::Residual(residual)) = addend {
        crate::copy(residual, out)?;
    }
    let (m, n, k) = (product.out.count, product.out.width, a.dim(1)?);
    let (a, b) = (host::span::<f32>(a)?, host::span::<f32>(b)?);
    let a = Matrix { data: &a, stride: product.a.rows.stride, transposed: product.a.transposed };
    let b = Matrix { data: &b, stride: product.b.rows.stride, transposed: product.b.transposed };
    let (accumulate, by_dots) = (addend.is_some(), m <= FEW_ROWS && !a.transposed && b.transposed);

    // A product of few rows waits for memory, and takes about as long as one of sixteen.
    let threads = (m.max(16) * n * k / TASK_WORK).clamp(1, rayon::current_num_threads());
    let (height, width) = tile_shape(m, n, threads);
    host::write_span(out, |out: &mut [f32]| {
        let across = n.div_ceil(width);
        let mut tiles: Vec<Vec<&mut [f32]>> =
            (0..m.div_ceil(height) * across).map(|_| Vec::with_capacity(height)).collect();
        for (index, row) in out.chunks_mut(product.out.stride).enumerate() {
            for (tile, piece) in tiles[index / height * across..].iter_mut().zip(row[..n].chunks_mut(width)) {
                tile.push(piece);
            }
        }
        tiles.par_iter_mut().enumerate().with_max_len(1).for_each(|(index, rows)| {
            let (a, b) = (a.from(index / across * height, 0), b.from(0, index % across * width));
            if by_dots { dots(a, b, k, rows, accumulate) } else { tile::multiply(a, b, k, rows, accumulate) }
        });
    })
}

/// The height and width of tile with which `threads` finish first.
fn tile_shape(m: usize, n: usize, threads: usize) -> (usize, usize) {
    // Fetching and packing a row or a column takes about as long as this many products of one by the other.
    const PACKING: usize = 24;
    let sides = |length: usize, unit: usize| {
        let fewest = length.div_ceil(TILE_SIDE);
        (fewest..fewest + threads).map(move |count| length.div_ceil(count).next_multiple_of(unit).min(length))
    };
    let time = |&(height, width): &(usize, usize)| {
        let rounds = (m.div_ceil(height) * n.div_ceil(width)).div_ceil(threads);
        rounds * (height * width + PACKING * (height / 2 + width))
    };
    let shapes = sides(m, strip::ROWS).flat_map(|height| sides(n, 16).map(move |width| (height, width)));
    shapes.min_by_key(time).unwrap_or((m, n))
}

/// For `a` with contiguous rows and `b` with contiguous columns.
fn dots(a: Matrix, b: Matrix, k: usize, out: &mut [&mut [f32]], accumulate: bool) {
    cpu::vectorised(
        #[inline(always)]
        || {
            for column in 0..out[0].len() {
                for (row, out) in out.iter_mut().enumerate() {
                    let sum = cpu::dot(a.line(row, k), b.line(column, k));
                    out[column] = if accumulate { out[column] + sum } else { sum };
                }
            }
        },
    )
}
