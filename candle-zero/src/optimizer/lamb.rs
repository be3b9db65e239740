//! LAMB.

use candle_core::{DType, Result, Tensor, bail};
use candle_zero_kernels::{self as kernels, AdamWStep};

use super::arithmetic::{add_at, blend, norms, scaled, squares};
use super::config::check_not_negative;
use super::{Moments, Optimizer, Part, Slot, TensorInfo, Update};

/// LAMB, by You and others: AdamW, with each tensor's rate multiplied by its *trust ratio*, the norm of its weights
/// over the norm of their update.
#[derive(Clone, Copy, Debug, PartialEq, serde::Serialize)]
#[non_exhaustive]
pub struct Lamb {
    /// As for AdamW.
    pub moments: Moments,
    /// The lowest trust ratio.
    pub min_coeff: f64,
    /// The highest trust ratio.
    pub max_coeff: f64,
}

impl Default for Lamb {
    /// With no bounds on the ratio.
    fn default() -> Self {
        Self { moments: Moments::default(), min_coeff: 0.0, max_coeff: f64::INFINITY }
    }
}

impl Optimizer for Lamb {
    fn name(&self) -> &str {
        "lamb"
    }

    fn settings(&self) -> Option<serde_json::Value> {
        serde_json::to_value(self).ok()
    }

    fn slots(&self, _: &TensorInfo) -> Vec<Slot> {
        Moments::SLOTS.to_vec()
    }

    /// The squares of the weights and of the update.
    fn sums(&self, _: &TensorInfo) -> Vec<usize> {
        vec![2]
    }

    fn measure(&self, step: &Update, part: &Part, sum: &Tensor) -> Result<()> {
        // Adam at a rate of -1 adds its direction to these zeros. It runs on copies of the moments.
        let direction = kernels::empty(part.weights.shape(), DType::F32, part.weights.device())?;
        kernels::fill(&direction, 0.0)?;
        let [first, second] = [0, 1].map(|which| scaled(&part.state[which], 1.0, DType::F32));
        let trial = AdamWStep { learning_rate: -1.0, weight_decay: 0.0, ..self.moments.step(step) };
        kernels::adamw(&direction, &first?, &second?, &part.raw_gradient, None, &trial)?;
        blend(&direction, 1.0, &part.weights, step.weight_decay)?;
        add_at(sum, 0, &squares(&part.weights)?)?;
        add_at(sum, 1, &squares(&direction)?)
    }

    fn update(&self, step: &Update, part: &Part) -> Result<()> {
        let trust = match norms(&part.totals[0])? {
            [0.0, _] | [_, 0.0] => 1.0,
            [weights, direction] => (weights / direction).clamp(self.min_coeff, self.max_coeff),
        };
        self.moments.update(step, step.learning_rate * trust, part)
    }

    fn check(&self, _: &[TensorInfo]) -> Result<()> {
        check_not_negative("LAMB's min_coeff", self.min_coeff)?;
        if !(self.min_coeff..=f64::INFINITY).contains(&self.max_coeff) {
            bail!("LAMB's max_coeff must be at least its min_coeff, {}, not {}", self.min_coeff, self.max_coeff);
        }
        self.moments.check()
    }
}
