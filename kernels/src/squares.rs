//! Sums of squares, for the norm of a gradient.

use candle_core::{DType, Result, Tensor, bail};
use rayon::prelude::*;

use crate::cpu::{self, Element};
use crate::{check, host};

/// Adds the squares of a contiguous view (f32, bf16 or f16) to `total`, one f64 on the same device, in a fixed order.
pub fn add_squares(x: &Tensor, total: &Tensor) -> Result<()> {
    const OP: &str = "add_squares";
    let _span = crate::profile::op("add_squares");
    check::flat(OP, "x", x, x.elem_count(), x)?;
    check::typed(OP, "total", total, &[DType::F64], x)?;
    if total.elem_count() != 1 {
        bail!("{OP}: total must have one element, but has shape {:?}", total.dims())
    }
    #[cfg(feature = "cuda")]
    if let Some(gpu) = crate::cuda::Gpu::of(x.device())? {
        use crate::cuda::Grid;
        let count = x.elem_count();
        let mut grid = Grid::of_packs(count);
        let blocks = grid.blocks[0].min(16 * gpu.multiprocessors());
        grid.blocks[0] = blocks;
        let partials = crate::empty(blocks, DType::F64, x.device())?;
        gpu.kernel("squares", "squares", [x]).launch(grid, &[x, &partials, &count])?;
        return gpu.kernel("squares", "add_partials", []).launch(Grid::new(1, 1024), &[&partials, total, &blocks]);
    }
    let sum = cpu::with_element!(x.dtype(), T => host::read(x, squares::<T>))?;
    host::write(total, |total: &mut [f64]| total[0] += sum)
}

fn squares<T: Element>(x: &[T]) -> f64 {
    x.par_chunks(cpu::TASK).map(squares_of_task).collect::<Vec<_>>().iter().sum()
}

pub(crate) fn squares_of_task<T: Element>(x: &[T]) -> f64 {
    cpu::vectorised(
        #[inline(always)]
        || cpu::sum_of(x, |x: T| f64::from(x.widen()) * f64::from(x.widen())),
    )
}
