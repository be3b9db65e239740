//! The AdamW update.

use candle_core::{DType, Result, Tensor, bail};
use rayon::prelude::*;

use crate::cpu::{self, Element, TASK};
use crate::prefetch::{BLOCK, PastCache, ahead_of, for_blocks};
use crate::{check, host};

const OP: &str = "adamw";

/// The settings of one update.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct AdamWStep {
    /// The learning rate.
    pub learning_rate: f64,
    /// The decay of the first moment.
    pub beta1: f64,
    /// The decay of the second moment.
    pub beta2: f64,
    /// Added to the root of the second moment.
    pub eps: f64,
    /// Weights shrink by `learning_rate * weight_decay` of themselves.
    pub weight_decay: f64,
    /// The number of this update, from 1.
    pub step: u64,
    /// The factor of the gradient, which averages and clips it.
    pub grad_scale: f64,
}

/// What the update multiplies by, worked out in f64. `cuda/adamw.cuh` has the same struct.
#[derive(Clone, Copy)]
#[repr(C)]
pub(crate) struct Factors {
    grad_scale: f32,
    decay: f32,
    first_share: f32,
    beta2: f32,
    second_share: f32,
    root_correction: f32,
    eps: f32,
    step_size: f32,
}

impl Factors {
    pub fn new(step: &AdamWStep) -> Result<Self> {
        if step.step == 0 || !(0.0..1.0).contains(&step.beta1) || !(0.0..1.0).contains(&step.beta2) {
            bail!("adamw: steps count from 1, and the betas must be at least 0 and less than 1, but got {step:?}")
        }
        let correction = |beta: f64| 1.0 - beta.powf(step.step as f64);
        Ok(Self {
            grad_scale: step.grad_scale as f32,
            decay: (1.0 - step.learning_rate * step.weight_decay) as f32,
            first_share: (1.0 - step.beta1) as f32,
            beta2: step.beta2 as f32,
            second_share: (1.0 - step.beta2) as f32,
            root_correction: correction(step.beta2).sqrt().recip() as f32,
            eps: step.eps as f32,
            step_size: (step.learning_rate / correction(step.beta1)) as f32,
        })
    }
}

#[cfg(feature = "cuda")]
impl crate::cuda::Argument for Factors {}

/// PyTorch's AdamW in one pass, over contiguous views of different storages. The master weights and the moments are
/// f32; `grad` is f32, bf16 or f16, and so is `weights`, which gets a copy of the new master weights.
pub fn adamw(
    master: &Tensor,
    first_moment: &Tensor,
    second_moment: &Tensor,
    grad: &Tensor,
    weights: Option<&Tensor>,
    step: &AdamWStep,
) -> Result<()> {
    let (_span, state) = (crate::profile::op(OP), [master, first_moment, second_moment]);
    check_operands(state, grad, weights)?;
    let factors = Factors::new(step)?;
    #[cfg(feature = "cuda")]
    if let Some(gpu) = crate::cuda::Gpu::of(master.device())? {
        let (kernel, count) = (gpu.kernel("adamw", OP, [grad, weights.unwrap_or(grad)]), master.elem_count());
        // A thread takes half a pack, which is 16 bytes of f32.
        return kernel.over(2 * count, &[master, first_moment, second_moment, grad, &weights, &factors, &count]);
    }
    cpu::with_element!(grad.dtype(), G => {
        cpu::with_element!(weights.unwrap_or(grad).dtype(), W => update_on_cpu::<G, W>(state, grad, weights, factors))
    })
}

/// Gives `weights` the very bits that [`adamw`] would, and leaves the state as it is, which moves half as many bytes. It
/// runs on the CPU only.
pub fn adamw_preview(state: [&Tensor; 3], grad: &Tensor, weights: &Tensor, step: &AdamWStep) -> Result<()> {
    let _span = crate::profile::op(OP);
    check_operands(state, grad, Some(weights))?;
    let (factors, [master, first, second]) = (Factors::new(step)?, state.map(host::span::<f32>));
    let state: [&[f32]; 3] = [&master?, &first?, &second?];
    cpu::with_element!(grad.dtype(), G => cpu::with_element!(weights.dtype(), W => {
        let grad = &*host::span::<G>(grad)?;
        host::write(weights, |weights: &mut [W]| {
            weights.par_chunks_mut(TASK).enumerate().for_each(|(task, weights)| {
                preview_task(state.map(|values| &values[task * TASK..]), &grad[task * TASK..], weights, factors)
            })
        })
    }))
}

fn preview_task<G: Element, W: Element>(state: [&[f32]; 3], grad: &[G], weights: &mut [W], factors: Factors) {
    let (len, mut weights) = (weights.len(), PastCache::new(weights));
    for_blocks(
        len,
        #[inline(always)]
        move |block| {
            let (mut copies, mut rounded, len) = ([[0.0; BLOCK]; 3], [W::zero(); BLOCK], block.len());
            for (copy, values) in copies.iter_mut().zip(state) {
                copy[..len].copy_from_slice(ahead_of(&values[block.clone()]));
            }
            let ([master, first, second], grad) = (&mut copies, ahead_of(&grad[block]));
            update_block(&mut master[..len], &mut first[..len], &mut second[..len], grad, &mut rounded[..len], factors);
            weights.append(&rounded[..len]);
        },
    )
}

pub(crate) fn check_operands(
    [master, first, second]: [&Tensor; 3],
    grad: &Tensor,
    weights: Option<&Tensor>,
) -> Result<()> {
    let state = [("master", master), ("first_moment", first), ("second_moment", second)];
    let mut checked = Vec::with_capacity(5);
    for (name, tensor) in [("grad", grad)].into_iter().chain(state).chain(weights.map(|weights| ("weights", weights))) {
        check::flat(OP, name, tensor, master.elem_count(), master)?;
        check::apart(OP, name, tensor, checked.iter().copied())?;
        checked.push(tensor);
    }
    state.into_iter().try_for_each(|(name, tensor)| check::typed(OP, name, tensor, &[DType::F32], master))
}

fn update_on_cpu<G: Element, W: Element>(
    [master, first, second]: [&Tensor; 3],
    grad: &Tensor,
    weights: Option<&Tensor>,
    factors: Factors,
) -> Result<()> {
    let grad = &*host::span::<G>(grad)?;
    let update = |master: &mut [f32], first: &mut [f32], second: &mut [f32]| {
        let state = (master.par_chunks_mut(TASK), first.par_chunks_mut(TASK), second.par_chunks_mut(TASK));
        let tasks = state.into_par_iter().zip(grad.par_chunks(TASK));
        match weights {
            Some(weights) => host::write(weights, |weights: &mut [W]| {
                let tasks = tasks.zip(weights.par_chunks_mut(TASK));
                tasks.for_each(|((state, grad), weights)| update_task(state, grad, weights, factors))
            }),
            None => {
                tasks.for_each(|(state, grad)| update_task::<G, W>(state, grad, &mut [], factors));
                Ok(())
            }
        }
    };
    host::write(master, |master| {
        host::write(first, |first| host::write(second, |second| update(master, first, second)))
    })???
}

pub(crate) fn update_task<G: Element, W: Element>(
    (master, first, second): (&mut [f32], &mut [f32], &mut [f32]),
    grad: &[G],
    weights: &mut [W],
    factors: Factors,
) {
    let (has_copy, mut weights) = (!weights.is_empty(), PastCache::new(weights));
    for_blocks(
        master.len(),
        #[inline(always)]
        move |block| {
            let (master, grad) = (ahead_of(&mut master[block.clone()]), ahead_of(&grad[block.clone()]));
            let (first, second) = (ahead_of(&mut first[block.clone()]), ahead_of(&mut second[block.clone()]));
            if has_copy {
                let rounded = &mut [W::zero(); BLOCK][..block.len()];
                update_block(master, first, second, grad, rounded, factors);
                weights.append(rounded)
            } else {
                update_block::<G, W>(master, first, second, grad, &mut [], factors)
            }
        },
    )
}

#[inline(always)]
pub(crate) fn update_block<G: Element, W: Element>(
    master: &mut [f32],
    first: &mut [f32],
    second: &mut [f32],
    grad: &[G],
    weights: &mut [W],
    factors: Factors,
) {
    let Factors { grad_scale, decay, first_share, beta2, second_share, root_correction, eps, step_size } = factors;
    for (((master, first), second), grad) in master.iter_mut().zip(first).zip(second).zip(grad) {
        let grad = grad.widen() * grad_scale;
        // Rounded as in `cuda/adamw.cuh`, so that a GPU and its host can share an update.
        let (m, v) = (first_share.mul_add(grad - *first, *first), (second_share * grad).mul_add(grad, beta2 * *second));
        (*master, *first, *second) =
            ((-step_size).mul_add(m / v.sqrt().mul_add(root_correction, eps), *master * decay), m, v);
    }
    for (weight, master) in weights.iter_mut().zip(&*master) {
        *weight = W::round(*master);
    }
}
