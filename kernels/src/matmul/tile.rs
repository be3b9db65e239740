//! One thread's tile of a product.
//!
//! A block of `b` is packed into panels a few vectors wide, which stay in the second-level cache. Six rows of `a`, which
//! stay in the first, meet each panel in turn, with all their sums in registers.

use std::cell::RefCell;

use pulp::{Simd, WithSimd};

use super::strip::{ROWS, Strip};

/// The longest slice of the inner dimension that is summed at once.
const DEPTH: usize = 384;
/// The elements of a packed block of `b`.
const BLOCK: usize = 56 << 10;
/// In bytes. A block starts at a multiple, so that no vector straddles two lines.
const CACHE_LINE: usize = 64;

/// A matrix in memory: line `i` starts at `data[i * stride]`, and is a row, or a column if it is transposed.
#[derive(Clone, Copy)]
pub(super) struct Matrix<'a> {
    pub data: &'a [f32],
    pub stride: usize,
    pub transposed: bool,
}

impl<'a> Matrix<'a> {
    /// The part that starts at this element.
    #[inline(always)]
    pub fn from(self, row: usize, column: usize) -> Self {
        let (line, along) = if self.transposed { (column, row) } else { (row, column) };
        Self { data: &self.data[line * self.stride + along..], ..self }
    }

    #[inline(always)]
    pub fn line(self, index: usize, len: usize) -> &'a [f32] {
        &self.data[index * self.stride..][..len]
    }

    /// `N` lines from `first` on. Those from `end` on repeat the last before it.
    #[inline(always)]
    fn lines<const N: usize>(self, first: usize, end: usize, len: usize) -> [&'a [f32]; N] {
        let mut lines = [&self.data[..len]; N];
        for (index, line) in lines.iter_mut().enumerate() {
            *line = self.line((first + index).min(end - 1), len);
        }
        lines
    }
}

/// `out (+)= a·b`, where `out` lists the tile's rows and `k` is the inner dimension.
pub(super) fn multiply(a: Matrix, b: Matrix, k: usize, out: &mut [&mut [f32]], accumulate: bool) {
    thread_local! {
        static SCRATCH: RefCell<Scratch> = RefCell::default();
    }
    SCRATCH.with_borrow_mut(|scratch| pulp::Arch::new().dispatch(Tile { a, b, k, out, accumulate, scratch }))
}

/// Packed operands, under 2 MiB for each thread.
#[derive(Default)]
struct Scratch {
    a: Vec<[f32; ROWS]>,
    b: Vec<f32>,
}

struct Tile<'a, 'b> {
    a: Matrix<'a>,
    b: Matrix<'a>,
    k: usize,
    out: &'a mut [&'b mut [f32]],
    accumulate: bool,
    scratch: &'a mut Scratch,
}

impl WithSimd for Tile<'_, '_> {
    type Output = ();

    #[inline(always)]
    fn with_simd<S: Simd>(self, simd: S) {
        // The sums take three quarters of the registers.
        if S::REGISTER_COUNT >= 32 { self.run::<S, 4>(simd) } else { self.run::<S, 2>(simd) }
    }
}

impl Tile<'_, '_> {
    /// With panels that are `V` vectors wide.
    #[inline(always)]
    fn run<S: Simd, const V: usize>(self, simd: S) {
        let Self { a, b, k, out, accumulate, scratch } = self;
        let (m, n, panel_width) = (out.len(), out[0].len(), V * S::F32_LANES);
        let depth = k.div_ceil(k.div_ceil(DEPTH));
        let panels = n.div_ceil(panel_width);
        let block_width = panels.div_ceil(panels.div_ceil(BLOCK / depth / panel_width)) * panel_width;
        scratch.b.resize(BLOCK + CACHE_LINE / size_of::<f32>(), 0.0);
        let aligned = scratch.b.as_ptr().addr().wrapping_neg() % CACHE_LINE / size_of::<f32>();
        let block = S::as_mut_simd_f32s(&mut scratch.b[aligned..]).0.as_chunks_mut::<V>().0;

        for start in (0..k).step_by(depth) {
            let (a, depth, accumulate) = (a.from(0, start), depth.min(k - start), accumulate || start > 0);
            if a.transposed {
                pack_rows(a, m, depth, &mut scratch.a);
            }
            for left in (0..n).step_by(block_width) {
                let width = block_width.min(n - left);
                let block = &mut block[..width.div_ceil(panel_width) * depth];
                pack_panels::<S, V>(b.from(start, left), depth, width, block);
                for (group, out) in out.chunks_mut(ROWS).enumerate() {
                    if a.transposed {
                        let a = scratch.a[group * depth..].as_flattened();
                        Strip::<S, V, ROWS> { a, a_stride: 1, block, depth, out, left, accumulate }.run(simd);
                    } else {
                        let (a, a_stride) = (a.from(group * ROWS, 0).data, a.stride);
                        Strip::<S, V, 1> { a, a_stride, block, depth, out, left, accumulate }.run(simd);
                    }
                }
            }
        }
    }
}

/// Packs a transposed `a`, so that each group of six rows has its `depth` steps one after another.
#[inline(always)]
fn pack_rows(a: Matrix, m: usize, depth: usize, packed: &mut Vec<[f32; ROWS]>) {
    // This many steps at a time fill whole cache lines of each group, and are few enough streams to be prefetched.
    const STEPS: usize = 8;
    packed.resize(packed.len().max(m.div_ceil(ROWS) * depth), [0.0; ROWS]);
    for first in (0..depth).step_by(STEPS) {
        let lines = a.lines::<STEPS>(first, depth, m);
        for (group, packed) in packed.chunks_exact_mut(depth).take(m.div_ceil(ROWS)).enumerate() {
            for (packed, line) in packed[first..].iter_mut().zip(lines) {
                let rows = &line[group * ROWS..];
                match rows.first_chunk() {
                    Some(rows) => *packed = *rows,
                    None => packed[..rows.len()].copy_from_slice(rows),
                }
            }
        }
    }
}

/// Packs `width` columns of `b` as panels of `depth` steps each. A short last panel repeats its last column.
#[inline(always)]
fn pack_panels<S: Simd, const V: usize>(b: Matrix, depth: usize, width: usize, block: &mut [[S::f32s; V]]) {
    let panel_width = V * S::F32_LANES;
    if b.transposed {
        for (panel, left) in block.chunks_exact_mut(depth).zip((0..).step_by(panel_width)) {
            transpose(b, left, width, depth, panel_width, bytemuck::cast_slice_mut(panel.as_flattened_mut()));
        }
        return;
    }
    for step in 0..depth {
        for (index, piece) in b.line(step, width).chunks(panel_width).enumerate() {
            let packed: &mut [f32] = bytemuck::cast_slice_mut(&mut block[index * depth + step]);
            if piece.len() == panel_width {
                packed.copy_from_slice(piece);
            } else {
                packed.fill(piece[piece.len() - 1]);
                packed[..piece.len()].copy_from_slice(piece);
            }
        }
    }
}

/// Fills a panel from the columns of a transposed `b` that start at `left`, a few columns at a time.
#[inline(always)]
fn transpose(b: Matrix, left: usize, width: usize, depth: usize, panel_width: usize, panel: &mut [f32]) {
    const COLUMNS: usize = 8;
    for first in (0..panel_width).step_by(COLUMNS) {
        let columns = b.lines::<COLUMNS>(left + first, width, depth);
        for (step, packed) in (0..depth).zip(panel.chunks_exact_mut(panel_width)) {
            for (packed, column) in packed[first..][..COLUMNS.min(panel_width)].iter_mut().zip(columns) {
                *packed = column[step];
            }
        }
    }
}
