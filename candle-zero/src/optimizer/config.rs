//! The optimizer's settings.

use std::sync::Arc;

use candle_core::{Result, bail};

use super::{AdamW, Optimizer, TensorInfo};
use crate::names;

/// Which optimizer runs, and at what rate and decay.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct OptimizerConfig {
    /// The rule, with the settings that are its own.
    pub algorithm: Arc<dyn Optimizer>,
    /// The peak rate, which the schedule scales.
    pub learning_rate: f64,
    /// Biases and norms are exempt, by the rule of transformers' `Trainer`.
    pub weight_decay: f64,
    /// Where several set the same thing for a tensor, the last one counts.
    pub groups: Vec<ParamGroup>,
}

/// Tensors with a rate or a decay of their own.
#[derive(Clone, Debug, PartialEq, serde::Serialize)]
#[non_exhaustive]
pub struct ParamGroup {
    /// Names the tensors, as [`ZeroConfig`](crate::ZeroConfig) describes.
    pub pattern: String,
    /// The peak rate, which the schedule scales.
    pub learning_rate: Option<f64>,
    /// It applies to biases and norms too.
    pub weight_decay: Option<f64>,
}

impl ParamGroup {
    /// A group that changes nothing yet.
    pub fn new(pattern: impl Into<String>) -> Self {
        Self { pattern: pattern.into(), learning_rate: None, weight_decay: None }
    }

    /// With this peak rate.
    pub fn with_learning_rate(self, rate: f64) -> Self {
        Self { learning_rate: Some(rate), ..self }
    }

    /// With this decay.
    pub fn with_weight_decay(self, decay: f64) -> Self {
        Self { weight_decay: Some(decay), ..self }
    }
}

impl Default for OptimizerConfig {
    /// AdamW, with the defaults of transformers' `Trainer`.
    fn default() -> Self {
        Self { algorithm: Arc::new(AdamW::default()), learning_rate: 5e-5, weight_decay: 0.0, groups: Vec::new() }
    }
}

impl PartialEq for OptimizerConfig {
    /// Algorithms are equal if they print alike.
    fn eq(&self, other: &Self) -> bool {
        format!("{self:?}") == format!("{other:?}")
    }
}

impl OptimizerConfig {
    /// What the groups set for the tensor `name`.
    pub(crate) fn grouped(&self, name: &str, setting: impl Fn(&ParamGroup) -> Option<f64>) -> Option<f64> {
        self.groups.iter().rev().filter(|group| names::matches(&group.pattern, name)).find_map(setting)
    }

    pub(crate) fn check(&self) -> Result<()> {
        self.check_for(&[])
    }

    /// `tensors` are the trainable ones, or none if they are not known yet.
    pub(crate) fn check_for(&self, tensors: &[TensorInfo]) -> Result<()> {
        check_not_negative("learning_rate", self.learning_rate)?;
        check_not_negative("weight_decay", self.weight_decay)?;
        for ParamGroup { pattern, learning_rate, weight_decay } in &self.groups {
            for (name, value) in [("learning_rate", learning_rate), ("weight_decay", weight_decay)] {
                check_not_negative(&format!("{name} of the parameter group \"{pattern}\""), value.unwrap_or(0.0))?;
            }
            check_pattern("parameter group", pattern, tensors)?;
        }
        self.algorithm.check(tensors)
    }
}

pub(super) fn check_pattern(setting: &str, pattern: &str, tensors: &[TensorInfo]) -> Result<()> {
    match tensors.last() {
        Some(example) if !tensors.iter().any(|tensor| names::matches(pattern, &tensor.name)) => bail!(
            "{setting} pattern \"{pattern}\" names no trainable tensor: give whole parts of a name such as {}",
            example.name
        ),
        _ => Ok(()),
    }
}

pub(crate) fn check_not_negative(name: &str, value: f64) -> Result<()> {
    if !(value.is_finite() && value >= 0.0) {
        bail!("{name} must be a number of at least 0, not {value}");
    }
    Ok(())
}

pub(super) fn check_fraction(name: &str, value: f64) -> Result<()> {
    if !(0.0..1.0).contains(&value) {
        bail!("{name} must be at least 0 and below 1, not {value}");
    }
    Ok(())
}

pub(crate) fn check_positive(name: &str, value: f64) -> Result<()> {
    // The kernels compute in f32, in which a tiny number is 0.
    if !((value as f32).is_normal() && value > 0.0) {
        bail!("{name} must be a number above 0 that f32 can hold, not {value:?}");
    }
    Ok(())
}
