//! The innermost loop of a product on the CPU: six rows times a packed block.
#![allow(unsafe_code)]

use pulp::{Simd, WithSimd};

/// The rows of the output that are summed at once.
pub(super) const ROWS: usize = 6;

/// `out (+)= a·block` for up to [`ROWS`] rows, from column `left` on.
pub(super) struct Strip<'a, 'b, S: Simd, const V: usize, const A_STEP: usize> {
    /// Element `(row, step)` is at `row * a_stride + step * A_STEP`.
    pub a: &'a [f32],
    pub a_stride: usize,
    /// Panels that are `V` vectors wide, of `depth` steps each.
    pub block: &'a [[S::f32s; V]],
    pub depth: usize,
    /// They may end within the last panel.
    pub out: &'a mut [&'b mut [f32]],
    pub left: usize,
    pub accumulate: bool,
}

impl<S: Simd, const V: usize, const A_STEP: usize> Strip<'_, '_, S, V, A_STEP> {
    /// Stays a function of its own, so that its loop has all the registers.
    #[inline(never)]
    pub fn run(self, simd: S) {
        struct Run<T, S>(T, S);
        impl<S: Simd, const V: usize, const A_STEP: usize> WithSimd for Run<Strip<'_, '_, S, V, A_STEP>, S> {
            type Output = ();

            #[inline(always)]
            fn with_simd<Same: Simd>(self, _: Same) {
                self.0.sum_panels(self.1)
            }
        }
        simd.vectorize(Run(self, simd))
    }

    #[inline(always)]
    fn sum_panels(self, simd: S) {
        const UNROLL: usize = 4;
        let Self { a, a_stride, block, depth, out, mut left, accumulate } = self;
        // A short group repeats its last row.
        let mut rows = [a; ROWS];
        for (index, row) in rows.iter_mut().enumerate() {
            *row = &a[index.min(out.len() - 1) * a_stride..][..(depth - 1) * A_STEP + 1];
        }
        for panel in block.chunks_exact(depth) {
            let mut sums = [[simd.splat_f32s(0.0); V]; ROWS];
            let (unrolled, rest) = panel.as_chunks::<UNROLL>();
            let mut at = 0;
            for steps in unrolled {
                for b in steps {
                    // SAFETY: `at` is `A_STEP` times a step below `depth`, and each row was cut to reach that far.
                    unsafe { add_step(simd, &rows, at, b, &mut sums) };
                    at = at.wrapping_add(A_STEP);
                }
            }
            for b in rest {
                // SAFETY: as above.
                unsafe { add_step(simd, &rows, at, b, &mut sums) };
                at = at.wrapping_add(A_STEP);
            }
            for (sums, out) in sums.iter().zip(&mut *out) {
                write(simd, sums, &mut out[left..], accumulate);
            }
            left += V * S::F32_LANES;
        }
    }
}

/// Checks of the index here would cost a third of the speed.
///
/// # Safety
///
/// `at` is within each row.
#[inline(always)]
unsafe fn add_step<S: Simd, const V: usize>(
    simd: S,
    rows: &[&[f32]; ROWS],
    at: usize,
    b: &[S::f32s; V],
    sums: &mut [[S::f32s; V]; ROWS],
) {
    for row in 0..ROWS {
        // SAFETY: the caller's promise.
        let a = simd.splat_f32s(unsafe { *rows[row].get_unchecked(at) });
        for vector in 0..V {
            sums[row][vector] = simd.mul_add_e_f32s(a, b[vector], sums[row][vector]);
        }
    }
}

/// Stores or adds as many of the sums as `out` has room for.
#[inline(always)]
fn write<S: Simd, const V: usize>(simd: S, sums: &[S::f32s; V], out: &mut [f32], accumulate: bool) {
    if let Some(whole) = out.get_mut(..V * S::F32_LANES) {
        for (out, &sum) in S::as_mut_simd_f32s(whole).0.iter_mut().zip(sums) {
            *out = if accumulate { simd.add_f32s(*out, sum) } else { sum };
        }
    } else {
        for (out, &sum) in out.iter_mut().zip(bytemuck::cast_slice::<_, f32>(sums)) {
            *out = if accumulate { *out + sum } else { sum };
        }
    }
}
