//! The last step of a vector's gradient: adding up the partial sums that the tasks or blocks of a kernel have left.

use candle_core::{Result, Tensor};

use crate::{Target, cpu, host};

/// `target (+)=` the sum of the rows of the contiguous f32 matrix `partials`, in a fixed order. The caller has checked
/// that the target has a row's elements.
pub(crate) fn sum_rows(partials: &Tensor, target: &Target) -> Result<()> {
    let width = partials.dim(1)?;
    #[cfg(feature = "cuda")]
    if let Some(gpu) = crate::cuda::Gpu::of(partials.device())? {
        let (kernel, rows) = (gpu.kernel("sum_rows", "sum_rows", [&target.tensor]), partials.dim(0)?);
        let grid = crate::cuda::Grid::new(width.div_ceil(32), 32 * 32);
        return kernel.launch(grid, &[partials, &target.tensor, &target.accumulate, &rows, &width]);
    }
    let mut sums = vec![0.0; width];
    for row in host::span::<f32>(partials)?.chunks(width.max(1)) {
        sums.iter_mut().zip(row).for_each(|(sum, term)| *sum += term);
    }
    crate::store(&cpu::tensor(sums, width)?, None, target)
}

/// A launch in which a thread walks down one column of a strip of rows, as `for_strip` of `cuda/strips.cuh` does. Each
/// of the `blocks[1]` strips leaves a row of partial sums.
#[cfg(feature = "cuda")]
pub(crate) fn strips(tokens: usize, width: usize) -> crate::cuda::Grid {
    const THREADS: usize = 128;
    const MOST_STRIPS: usize = 512;
    let blocks = [width.div_ceil(THREADS), tokens.div_ceil(16).min(MOST_STRIPS), 1];
    crate::cuda::Grid { blocks, threads: THREADS, shared_bytes: 0 }
}
