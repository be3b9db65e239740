//! Gradient descent with at most one moment: SGD, Lion, and the last pass of other optimizers.

use candle_core::{DType, Result, Tensor};
use rayon::prelude::*;

use crate::cpu::{self, Element, TASK};
use crate::{check, host};

/// The factors of [`descend`]. The default subtracts the gradient. `cuda/descent.cu` has the same struct.
///
/// ```text
/// g = grad_scale * grad + l2 * w
/// d = direction[0] * m + direction[1] * g     or its sign, if `signed`
/// m = momentum[0] * m + momentum[1] * g
/// w = shrink * w - rate * d
/// ```
#[derive(Clone, Copy, Debug, PartialEq)]
#[repr(C)]
#[allow(missing_docs)]
pub struct Descent {
    pub grad_scale: f32,
    pub l2: f32,
    pub direction: [f32; 2],
    pub momentum: [f32; 2],
    pub shrink: f32,
    pub rate: f32,
    pub signed: bool,
}

impl Default for Descent {
    fn default() -> Self {
        Self {
            grad_scale: 1.0,
            l2: 0.0,
            direction: [0.0, 1.0],
            momentum: [1.0, 0.0],
            shrink: 1.0,
            rate: 1.0,
            signed: false,
        }
    }
}

impl Descent {
    /// The new weight and moment.
    #[inline(always)]
    fn apply(&self, weight: f32, moment: f32, grad: f32) -> (f32, f32) {
        let grad = self.grad_scale * grad + self.l2 * weight;
        let direction = self.direction[0] * moment + self.direction[1] * grad;
        let sign = f32::from(direction > 0.0) - f32::from(direction < 0.0);
        let weight = self.shrink * weight - self.rate * if self.signed { sign } else { direction };
        (weight, self.momentum[0] * moment + self.momentum[1] * grad)
    }
}

/// One pass over contiguous views of different storages. `weights` and `moment` are f32, and `grad` is f32, bf16 or f16. A
/// missing moment counts as zero.
pub fn descend(weights: &Tensor, moment: Option<&Tensor>, grad: &Tensor, factors: &Descent) -> Result<()> {
    const OP: &str = "descend";
    let _span = crate::profile::op("descend");
    let count = grad.elem_count();
    check::flat(OP, "grad", grad, count, grad)?;
    for (name, tensor, other) in [("weights", Some(weights), moment), ("moment", moment, None)] {
        let Some(tensor) = tensor else { continue };
        check::flat(OP, name, tensor, count, grad)?;
        check::typed(OP, name, tensor, &[DType::F32], grad)?;
        check::apart(OP, name, tensor, other.into_iter().chain([grad]))?;
    }
    #[cfg(feature = "cuda")]
    if let Some(gpu) = crate::cuda::Gpu::of(grad.device())? {
        // A thread takes half a pack, which is 16 bytes of f32.
        return gpu.kernel("descent", "descend", [grad]).over(2 * count, &[weights, &moment, grad, factors, &count]);
    }
    cpu::with_element!(grad.dtype(), G => descend_on_cpu::<G>(weights, moment, grad, *factors))
}

#[cfg(feature = "cuda")]
impl crate::cuda::Argument for Descent {}

fn descend_on_cpu<G: Element>(
    weights: &Tensor,
    moment: Option<&Tensor>,
    grad: &Tensor,
    factors: Descent,
) -> Result<()> {
    let grad = &*host::span::<G>(grad)?;
    host::write(weights, |weights: &mut [f32]| {
        let tasks = weights.par_chunks_mut(TASK).zip(grad.par_chunks(TASK));
        let Some(moment) = moment else {
            tasks.for_each(|(weights, grad)| descend_task(weights, None, grad, factors));
            return Ok(());
        };
        host::write(moment, |moment: &mut [f32]| {
            let tasks = tasks.zip(moment.par_chunks_mut(TASK));
            tasks.for_each(|((weights, grad), moment)| descend_task(weights, Some(moment), grad, factors))
        })
    })?
}

fn descend_task<G: Element>(weights: &mut [f32], moment: Option<&mut [f32]>, grad: &[G], factors: Descent) {
    cpu::vectorised(
        #[inline(always)]
        move || {
            let pairs = weights.iter_mut().zip(grad);
            if let Some(moment) = moment {
                for ((weight, grad), moment) in pairs.zip(moment) {
                    (*weight, *moment) = factors.apply(*weight, *moment, grad.widen());
                }
            } else {
                for (weight, grad) in pairs {
                    *weight = factors.apply(*weight, 0.0, grad.widen()).0;
                }
            }
        },
    )
}
