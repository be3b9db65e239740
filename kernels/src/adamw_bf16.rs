//! AdamW with its moments in bf16.
//!
//! They are rounded up or down at random, with the odds that keep their mean. To the nearest, a second moment would never
//! decay: a thousandth is less than half of bf16's last place.

use candle_core::{DType, Result, Tensor};
use half::bf16;
use rayon::prelude::*;

use crate::adamw::{Factors, update_block};
use crate::cpu::{self, Element, TASK};
use crate::dropout::{GOLDEN, scramble};
use crate::prefetch::{BLOCK, ahead_of, for_blocks};
use crate::{AdamWStep, check, host, mix};

const OP: &str = "adamw_bf16";

/// [`adamw`](crate::adamw) on the elements from `first` on of a tensor with this `key`. The rounding depends on the key,
/// the step and an element's index alone.
pub fn adamw_bf16(
    master: &Tensor,
    moments: [&Tensor; 2],
    grad: &Tensor,
    (key, first): (u64, usize),
    step: &AdamWStep,
) -> Result<()> {
    let (_span, count, mut checked) = (crate::profile::op("adamw"), master.elem_count(), Vec::new());
    for (name, tensor) in
        [("master", master), ("first_moment", moments[0]), ("second_moment", moments[1]), ("grad", grad)]
    {
        check::flat(OP, name, tensor, count, master)?;
        check::apart(OP, name, tensor, checked.iter().copied())?;
        checked.push(tensor);
    }
    check::typed(OP, "master", master, &[DType::F32], master)?;
    moments.into_iter().try_for_each(|moment| check::typed(OP, "a moment", moment, &[DType::BF16], master))?;
    let (factors, seed) =
        (Factors::new(step)?, (mix(key, step.step) as u32).wrapping_add((first as u32).wrapping_mul(GOLDEN)));
    #[cfg(feature = "cuda")]
    if let Some(gpu) = crate::cuda::Gpu::of(master.device())? {
        return gpu
            .kernel("adamw", "adamw_narrow", [grad])
            .over(count, &[master, moments[0], moments[1], grad, &seed, &factors, &count]);
    }
    cpu::with_element!(grad.dtype(), G => {
        let grad = &*host::span::<G>(grad)?;
        let update = |master: &mut [f32], first: &mut [bf16], second: &mut [bf16]| {
            let tasks = (master.par_chunks_mut(TASK), first.par_chunks_mut(TASK), second.par_chunks_mut(TASK), grad.par_chunks(TASK));
            tasks.into_par_iter().enumerate().for_each(|(task, (master, first, second, grad))| {
                update_task(master, [first, second], grad, seed.wrapping_add(((task * TASK) as u32).wrapping_mul(GOLDEN)), factors)
            })
        };
        host::write(master, |master| host::write(moments[0], |first| host::write(moments[1], |second| update(master, first, second))))??
    })
}

fn update_task<G: Element>(
    master: &mut [f32],
    [first, second]: [&mut [bf16]; 2],
    grad: &[G],
    seed: u32,
    factors: Factors,
) {
    for_blocks(
        master.len(),
        #[inline(always)]
        move |block| {
            let (first, second) = (ahead_of(&mut first[block.clone()]), ahead_of(&mut second[block.clone()]));
            let ([mut m, mut v], len) = ([[0f32; BLOCK]; 2], block.len());
            for at in 0..len {
                (m[at], v[at]) = (first[at].widen(), second[at].widen());
            }
            let (master, grad) = (ahead_of(&mut master[block.clone()]), ahead_of(&grad[block.clone()]));
            update_block::<G, f32>(master, &mut m[..len], &mut v[..len], grad, &mut [], factors);
            let rounded =
                |value: f32, threshold: u32| bf16::from_bits((value.to_bits().wrapping_add(threshold) >> 16) as u16);
            for at in 0..len {
                let bits = scramble(seed.wrapping_add(((block.start + at) as u32).wrapping_mul(GOLDEN)));
                (first[at], second[at]) = (rounded(m[at], bits & 0xffff), rounded(v[at], bits >> 16));
            }
        },
    )
}
