//! The generalised Jensen-Shannon divergence of a student's words `S` from a teacher's `T`.
//!
//! With the mixture `M = β T + (1 - β) S` it is `β KL(T‖M) + (1 - β) KL(S‖M)`. As in TRL, β = 0 stands for `KL(T‖S)`, and
//! β = 1 for `KL(S‖T)`.

use candle_core::{Result, Tensor};
use rayon::prelude::*;

use crate::{check, cpu, host};

/// `cuda/divergence.cu` has the same fields.
#[derive(Clone, Copy)]
#[repr(C)]
pub(crate) struct Divergence {
    pub beta: f32,
    /// The factor of the student's logits, and their cap or 0.
    pub scale: f32,
    pub cap: f32,
    pub grad_scale: f32,
    pub vocabulary: u32,
    pub differentiate: u32,
}

#[cfg(feature = "cuda")]
impl crate::cuda::Argument for Divergence {}

impl Divergence {
    /// Writes each row's loss. If asked, turns its first columns into `grad_scale` times the gradient of its logits.
    pub fn run(self, padded: &Tensor, teacher: &Tensor, losses: &Tensor) -> Result<()> {
        let ((rows, stride), vocabulary) = (padded.dims2()?, self.vocabulary as usize);
        check::like("divergence", "the teacher's logits", teacher, &[rows, vocabulary], padded)?;
        #[cfg(feature = "cuda")]
        if let Some(gpu) = crate::cuda::Gpu::of(padded.device())? {
            let grid = crate::cuda::Grid::new(rows, vocabulary.div_ceil(8).next_multiple_of(32).min(1024));
            return gpu
                .kernel("divergence", "divergence", [padded])
                .launch(grid, &[padded, &stride, teacher, losses, &self]);
        }
        let teacher = &*host::span::<f32>(teacher)?;
        host::write(padded, |logits: &mut [f32]| {
            host::write(losses, |losses: &mut [f32]| {
                let tasks = (logits.par_chunks_mut(stride), teacher.par_chunks(vocabulary), losses.par_iter_mut());
                tasks
                    .into_par_iter()
                    .for_each(|(own, teacher, loss)| *loss = self.of_row(&mut own[..vocabulary], teacher))
            })
        })?
    }

    fn of_row(self, row: &mut [f32], teacher: &[f32]) -> f32 {
        let squeezed = |logit: f32| if self.cap == 0.0 { logit } else { self.cap * cpu::tanh(logit / self.cap) };
        row.iter_mut().for_each(|logit| *logit = squeezed(*logit * self.scale));
        let log_sum = |logits: &[f32]| {
            let max = cpu::max_of(logits, |logit| logit);
            max + cpu::sum_of(logits, |logit| cpu::exp(logit - max).into()).ln() as f32
        };
        let (own_sum, other_sum) = (log_sum(row), log_sum(teacher));
        let terms =
            Vec::from_iter(row.iter().zip(teacher).map(|(own, other)| self.terms(own - own_sum, other - other_sum)));
        let [loss, mean] = [0, 2].map(|which| cpu::sum_of(&terms, |term| term[which].into()) as f32);
        for (logit, [_, student, own]) in row.iter_mut().zip(terms).filter(|_| self.differentiate != 0) {
            let squeezed = if self.cap == 0.0 { 0.0 } else { *logit / self.cap };
            *logit = (own - student * mean) * (1.0 - squeezed * squeezed) * self.grad_scale;
        }
        loss
    }

    /// One word's share of the loss, its probability, and that times the loss's slope in it.
    fn terms(self, log_student: f32, log_teacher: f32) -> [f32; 3] {
        let (student, teacher, gap) = (cpu::exp(log_student), cpu::exp(log_teacher), log_student - log_teacher);
        match self.beta {
            0.0 => [-teacher * gap, student, -teacher],
            1.0 => [student * gap, student, student * gap],
            beta => {
                // The logarithm of the mixture over the likelier of the two.
                let rest = (if gap > 0.0 { beta } else { 1.0 - beta } * (-gap.abs()).exp_m1()).ln_1p();
                let own = (1.0 - beta) * student * (gap.min(0.0) - rest);
                [own + beta * teacher * ((-gap).min(0.0) - rest), student, own]
            }
        }
    }
}
