//! Learning a teacher's distribution over each next token.

use candle_core::{Result, bail};

use super::only;
use crate::{Batch, Loss, Objective, Prediction};

/// The [divergence](Prediction::divergence) from the batch's [teacher](crate::Guidance::teacher), for each label.
#[derive(Clone, Copy, Debug)]
pub struct Distillation {
    /// The teacher's share of the mixture.
    pub beta: f64,
}

impl Objective for Distillation {
    fn loss(&self, predictions: &[Prediction], batch: &Batch) -> Result<Loss> {
        let Some(teacher) = &batch.guidance().teacher else { bail!("distillation needs a teacher's prediction") };
        let student = only(predictions)?;
        Ok(Loss::new(student.divergence(teacher, self.beta as f32)?, student.targets()))
    }
}
