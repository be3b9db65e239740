//! The optimizer's settings.

use candle_core::{Result, bail};

/// AdamW's settings, with PyTorch's meaning.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct OptimizerConfig {
    /// The peak rate, which the schedule scales.
    pub learning_rate: f64,
    /// Decay of the first moment.
    pub beta1: f64,
    /// Decay of the second moment.
    pub beta2: f64,
    /// Added to the root of the second moment.
    pub eps: f64,
    /// Decoupled weight decay. Biases and norms are exempt, by the rule of transformers' `Trainer`.
    pub weight_decay: f64,
}

impl Default for OptimizerConfig {
    /// The defaults of transformers' `Trainer`.
    fn default() -> Self {
        Self { learning_rate: 5e-5, beta1: 0.9, beta2: 0.999, eps: 1e-8, weight_decay: 0.0 }
    }
}

impl OptimizerConfig {
    pub(crate) fn check(&self) -> Result<()> {
        let Self { learning_rate, beta1, beta2, eps, weight_decay } = *self;
        for (name, value) in [("learning_rate", learning_rate), ("weight_decay", weight_decay)] {
            if !(value.is_finite() && value >= 0.0) {
                bail!("{name} must be a number of at least 0, not {value}");
            }
        }
        for (name, value) in [("Adam's beta1", beta1), ("Adam's beta2", beta2)] {
            if !(0.0..1.0).contains(&value) {
                bail!("{name} must be at least 0 and below 1, not {value}");
            }
        }
        check_positive("Adam's epsilon", eps)
    }
}

pub(crate) fn check_positive(name: &str, value: f64) -> Result<()> {
    // The kernels compute in f32, in which a tiny number is 0.
    if !((value as f32).is_normal() && value > 0.0) {
        bail!("{name} must be a number above 0 that f32 can hold, not {value:?}");
    }
    Ok(())
}
