//! Learning-rate schedules, with the values of transformers' and DeepSpeed's.

use std::f64::consts::PI;

use candle_core::{Result, bail};

use super::{DeepSpeedSchedule, check_not_negative};

/// What the rate does after the warm-up. A `floor` is a share of the peak rate.
#[derive(Clone, Copy, Debug, Default, PartialEq, serde::Serialize)]
#[non_exhaustive]
pub enum Decay {
    /// Stays at its peak.
    #[default]
    Constant,
    /// Falls in a straight line, to 0 after the last step.
    Linear,
    /// Falls along half a cosine, to 0 after the last step.
    Cosine,
    /// Falls along half a cosine, and starts again from the peak.
    CosineCycles {
        /// How often it falls.
        cycles: f64,
        /// Where each fall ends.
        floor: f64,
    },
    /// Falls with a power of the share of steps that is left.
    Polynomial {
        /// 1 is a straight line.
        power: f64,
        /// Where it ends.
        floor: f64,
    },
    /// Falls with the inverse root of the step, in units of the warm-up or else of 10,000 steps.
    InverseSqrt,
    /// One of DeepSpeed's schedulers, which also shape the warm-up. It comes from a DeepSpeed file.
    DeepSpeed(DeepSpeedSchedule),
}

/// A linear warm-up from 0, then a decay. The default is a constant rate.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct LrSchedule {
    pub(crate) decay: Decay,
    warmup_steps: u64,
    total_steps: u64,
}

impl LrSchedule {
    /// A schedule for a run of `total_steps` steps. `warmup` is a number of steps or, below 1, their share of all.
    pub fn new(decay: Decay, warmup: f64, total_steps: u64) -> Result<Self> {
        check_not_negative("warmup_steps", warmup)?;
        let warmup_steps = (warmup * if warmup < 1.0 { total_steps as f64 } else { 1.0 }).ceil() as u64;
        let schedule = Self { decay, warmup_steps, total_steps };
        let ends = [0, warmup_steps, total_steps];
        if !ends.iter().all(|&done| (0.0..f64::INFINITY).contains(&schedule.factor(done))) {
            bail!("the schedule {decay:?} gives rates that are negative or not finite");
        }
        if !ends.iter().filter_map(|&done| schedule.momentum(done)).all(|beta1| (0.0..1.0).contains(&beta1)) {
            bail!("the schedule {decay:?} gives a momentum that is not at least 0 and below 1");
        }
        if warmup_steps >= total_steps {
            tracing::warn!(
                "the rate never reaches its peak: the warm-up has {warmup_steps} steps, the run {total_steps}"
            );
        }
        Ok(schedule)
    }

    /// The share of the peak rate for the step that follows `done` finished ones.
    pub(crate) fn factor(&self, done: u64) -> f64 {
        let after_warmup = done.saturating_sub(self.warmup_steps) as f64;
        let progress = (after_warmup / self.total_steps.saturating_sub(self.warmup_steps).max(1) as f64).min(1.0);
        match self.decay {
            Decay::DeepSpeed(schedule) => schedule.factor(done, self.warmup_steps, self.total_steps),
            _ if done < self.warmup_steps => done as f64 / self.warmup_steps as f64,
            Decay::Constant => 1.0,
            Decay::Linear => 1.0 - progress,
            Decay::Cosine => half_cosine(progress),
            Decay::CosineCycles { floor, .. } if progress == 1.0 => floor,
            Decay::CosineCycles { cycles, floor } => above(floor, half_cosine((cycles * progress).fract())),
            Decay::Polynomial { power, floor } => above(floor, (1.0 - progress).powf(power)),
            Decay::InverseSqrt => {
                let unit = if self.warmup_steps > 0 { self.warmup_steps as f64 } else { 10_000.0 };
                (1.0 + after_warmup / unit).sqrt().recip()
            }
        }
    }

    /// What replaces the optimizer's beta1 in that step, if the schedule moves it.
    pub(crate) fn momentum(&self, done: u64) -> Option<f64> {
        match self.decay {
            Decay::DeepSpeed(schedule) => schedule.momentum(done),
            _ => None,
        }
    }
}

/// From 1 to 0 as `progress` goes from 0 to 1.
pub(super) fn half_cosine(progress: f64) -> f64 {
    0.5 * (1.0 + (PI * progress).cos())
}

/// That share of the way from `floor` to 1.
pub(super) fn above(floor: f64, share: f64) -> f64 {
    floor + (1.0 - floor) * share
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn factors_are_those_of_transformers() {
        for (decay, expected) in [
            (Decay::Constant, [0.0, 0.5, 1.0, 1.0, 1.0, 1.0, 1.0]),
            (Decay::Linear, [0.0, 0.5, 1.0, 0.75, 0.5, 0.25, 0.0]),
            (Decay::Cosine, [0.0, 0.5, 1.0, 0.853_553_39, 0.5, 0.146_446_61, 0.0]),
            (Decay::CosineCycles { cycles: 2.0, floor: 0.0 }, [0.0, 0.5, 1.0, 0.5, 1.0, 0.5, 0.0]),
            (Decay::CosineCycles { cycles: 1.0, floor: 0.1 }, [0.0, 0.5, 1.0, 0.868_198_05, 0.55, 0.231_801_95, 0.1]),
            (Decay::Polynomial { power: 2.0, floor: 0.1 }, [0.0, 0.5, 1.0, 0.606_25, 0.325, 0.156_25, 0.1]),
            (Decay::InverseSqrt, [0.0, 0.5, 1.0, 0.816_496_58, 0.5f64.sqrt(), 0.632_455_53, 0.577_350_27]),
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
