//! The sum of micro-batches' gradients in host memory.

use candle_core::{Result, Tensor};
use rayon::prelude::*;

use crate::cpu::{self, Element, TASK};
use crate::squares::squares_of_task;
use crate::{check, host};

/// Adds `addend` to `sum`, which is in f32, both contiguous on the CPU, and returns the sum of the result's squares.
/// Memory's speed bounds this, so each part is squared while the cache still has it.
pub fn add_on_host(addend: &Tensor, sum: &Tensor) -> Result<f64> {
    const OP: &str = "add_on_host";
    check::flat(OP, "addend", addend, sum.elem_count(), sum)?;
    check::apart(OP, "sum", sum, [addend])?;
    cpu::with_element!(addend.dtype(), T => add::<T>(addend, sum))
}

fn add<T: Element>(addend: &Tensor, sum: &Tensor) -> Result<f64> {
    let addend = &*host::span::<T>(addend)?;
    let task = |(sum, addend): (&mut [f32], &[T])| {
        cpu::vectorised(
            #[inline(always)]
            || {
                for (sum, addend) in sum.iter_mut().zip(addend) {
                    *sum += addend.widen();
                }
            },
        );
        squares_of_task(sum)
    };
    host::write(sum, |sum| sum.par_chunks_mut(TASK).zip(addend.par_chunks(TASK)).map(task).collect::<Vec<_>>())
        .map(|squares| squares.iter().sum())
}
