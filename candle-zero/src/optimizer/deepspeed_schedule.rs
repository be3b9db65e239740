//! DeepSpeed's schedulers.

use super::learning_rate::{above, half_cosine};

/// A scheduler of DeepSpeed, with its values. Rates are shares of the peak rate.
///
/// The three with a warm-up take its length from the [`LrSchedule`](crate::LrSchedule), but at least 2. They give the
/// first two steps the same rate, because DeepSpeed moves its counter only after a step, and starts it at -1.
#[derive(Clone, Copy, Debug, PartialEq, serde::Serialize)]
pub enum DeepSpeedSchedule {
    /// `WarmupLR`: up, then constant.
    Warmup {
        /// Rise with the logarithm of the step, not in a straight line.
        log: bool,
        /// The first rate.
        start: f64,
    },
    /// `WarmupDecayLR`: up, then in a straight line back to the start.
    WarmupDecay {
        /// Rise with the logarithm of the step, not in a straight line.
        log: bool,
        /// The first and the last rate.
        start: f64,
        /// Where the fall ends, if not with the run.
        total_steps: Option<u64>,
    },
    /// `WarmupCosineLR`: one step at 0, up, then down along half a cosine.
    WarmupCosine {
        /// Rise with the logarithm of the step, not in a straight line.
        log: bool,
        /// The rate of the second step.
        start: f64,
        /// The last rate.
        end: f64,
        /// Where the fall ends, if not with the run.
        total_steps: Option<u64>,
    },
    /// `OneCycle`: up and down in straight lines, then a slow decay.
    OneCycle {
        /// The rate at both ends of the cycle.
        floor: f64,
        /// The steps up, and the steps down.
        legs: [u64; 2],
        /// The stairs of each leg; 0 is a slope.
        stairs: [u64; 2],
        /// n steps after the cycle, the rate is `floor / (1 + n * decay)`.
        decay: f64,
        /// The least and the greatest beta1, which moves against the rate.
        momentum: Option<[f64; 2]>,
        /// n steps after the cycle, beta1 is the greatest times `1 + n * momentum_growth`.
        momentum_growth: f64,
    },
    /// `LRRangeTest`: starts at the "peak" rate and keeps growing.
    RangeTest {
        /// What the rate gains in `step_size` steps.
        step_rate: f64,
        /// See `step_rate`.
        step_size: u64,
        /// Gain it all at once.
        staircase: bool,
    },
}

impl DeepSpeedSchedule {
    pub(super) fn factor(self, done: u64, warmup_steps: u64, run_steps: u64) -> f64 {
        let (counter, warmup) = (done.saturating_sub(1) as f64, warmup_steps.max(2) as f64);
        let rise = |log: bool| (if log { (counter + 1.0).ln() / warmup.ln() } else { counter / warmup }).min(1.0);
        let total = |steps: Option<u64>| steps.unwrap_or(run_steps) as f64;
        let span = |steps| (total(steps) - warmup).max(1.0);
        match self {
            Self::WarmupDecay { start, total_steps, .. } if counter >= warmup => {
                above(start, ((total(total_steps) - counter) / span(total_steps)).max(0.0))
            }
            Self::WarmupCosine { .. } if done == 0 => 0.0,
            Self::WarmupCosine { end, total_steps, .. } if counter >= warmup => {
                above(end, half_cosine(((counter - warmup + 1.0) / span(total_steps)).min(1.0)))
            }
            Self::Warmup { log, start }
            | Self::WarmupDecay { log, start, .. }
            | Self::WarmupCosine { log, start, .. } => above(start, rise(log)),
            Self::OneCycle { floor, legs, stairs, decay, .. } => {
                let (height, steps_after) = in_cycle(done, legs, stairs);
                above(floor, height) / (1.0 + steps_after * decay)
            }
            Self::RangeTest { step_rate, step_size, staircase } => {
                let intervals = done as f64 / step_size as f64;
                1.0 + step_rate * if staircase { intervals.floor() } else { intervals }
            }
        }
    }

    pub(super) fn momentum(self, done: u64) -> Option<f64> {
        let Self::OneCycle { legs, stairs, momentum: Some([least, greatest]), momentum_growth, .. } = self else {
            return None;
        };
        let (height, steps_after) = in_cycle(done, legs, stairs);
        let cycled = (greatest - (greatest - least) * height) * (1.0 + steps_after * momentum_growth);
        Some(if done == 0 { least } else { cycled })
    }
}

/// How far up the cycle is, from 0 to 1, and the steps since its end.
fn in_cycle(done: u64, [up, down]: [u64; 2], stairs: [u64; 2]) -> (f64, f64) {
    let end = up.saturating_add(down);
    let (part, leg, stairs) = match done {
        _ if done >= end => return (0.0, (done - end) as f64),
        _ if done <= up => (done, up, stairs[0]),
        _ => (end - done, down, stairs[1]),
    };
    let (part, leg, stairs) = (part as f64, leg as f64, stairs as f64);
    (if stairs > 0.0 { (part * stairs / leg).floor() / stairs } else { part / leg }, 0.0)
}
