//! Learning-rate schedules, with the values of transformers' `constant_with_warmup`, `linear` and `cosine`.

use std::f64::consts::PI;

use candle_core::{Result, bail};

/// What the rate does after the warm-up.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Decay {
    /// Stays at its peak.
    #[default]
    Constant,
    /// Falls in a straight line, to 0 after the last step.
    Linear,
    /// Falls along half a cosine, to 0 after the last step.
    Cosine,
}

/// A linear warm-up from 0, then a decay. The default is a constant rate.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct LrSchedule {
    decay: Decay,
    warmup_steps: u64,
    total_steps: u64,
}

impl LrSchedule {
    /// A schedule for a run of `total_steps` steps. `warmup` is a number of steps or, below 1, their share of all.
    pub fn new(decay: Decay, warmup: f64, total_steps: u64) -> Result<Self> {
        if !(warmup.is_finite() && warmup >= 0.0) {
            bail!("warmup_steps must be a number of at least 0, not {warmup}");
        }
        let warmup_steps = (warmup * if warmup < 1.0 { total_steps as f64 } else { 1.0 }).ceil() as u64;
        if warmup_steps >= total_steps {
            tracing::warn!(
                "the rate never reaches its peak: the warm-up has {warmup_steps} steps, the run {total_steps}"
            );
        }
        Ok(Self { decay, warmup_steps, total_steps })
    }

    /// The share of the peak rate for the step that follows `done` finished ones.
    pub(crate) fn factor(&self, done: u64) -> f64 {
        if done < self.warmup_steps {
            return done as f64 / self.warmup_steps as f64;
        }
        let span = self.total_steps.saturating_sub(self.warmup_steps).max(1);
        let progress = ((done - self.warmup_steps) as f64 / span as f64).min(1.0);
        match self.decay {
            Decay::Constant => 1.0,
            Decay::Linear => 1.0 - progress,
            Decay::Cosine => 0.5 * (1.0 + (PI * progress).cos()),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn factors_are_those_of_transformers() {
        for (decay, expected) in [
            (Decay::Constant, [0.0, 0.5, 1.0, 1.0, 1.0, 1.0, 1.0, 1.0]),
            (Decay::Linear, [0.0, 0.5, 1.0, 0.75, 0.5, 0.25, 0.0, 0.0]),
            (Decay::Cosine, [0.0, 0.5, 1.0, 0.853_553_39, 0.5, 0.146_446_61, 0.0, 0.0]),
        ] {
            for (done, expected) in (0..).zip(expected) {
                let [factor, by_share] =
                    [2.0, 0.3].map(|warmup| LrSchedule::new(decay, warmup, 6).unwrap().factor(done));
                assert_eq!(factor, by_share);
                assert!((factor - expected).abs() < 1e-8, "{decay:?} after {done} steps: {factor}");
            }
        }
    }
}
