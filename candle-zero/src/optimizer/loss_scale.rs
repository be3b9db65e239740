//! Loss scaling, which keeps small gradients from vanishing in a narrow type.

use candle_core::{Result, bail};

/// Steps in a row with a gradient that is not finite and no lower scale to try, after which a run is given up.
const MAX_SKIPPED_STEPS: u32 = 20;

/// 2⁶⁴. The update divides by the scale in f32, which far beyond this would lose digits.
const MAX_SCALE: f64 = (1u128 << 64) as f64;

/// A scale multiplies the summed loss over this. PyTorch's multiplies a mean, so its usual values would overflow on a
/// sum. The true count of targets is not known before a step's last backward, and a micro-batch's depends on the layout.
const NOMINAL_TARGETS: f64 = 4096.0;

/// The loss is multiplied by a scale before the backward, and the gradient divided by it before clipping. The scale
/// applies to the summed loss over 4096, so it means what it does in PyTorch for a batch of that many targets.
///
/// The scale halves when the gradient overflows, and doubles after a run of good steps. A step that overflows changes no
/// weight and does not move the schedule. The default is DeepSpeed's; PyTorch's has a window of 2000 and a hysteresis of 1.
#[derive(Clone, Copy, Debug, PartialEq, serde::Serialize)]
#[non_exhaustive]
pub struct LossScaling {
    /// The first scale.
    pub initial: f64,
    /// Whether the scale moves. If not, the fields below are not read.
    pub dynamic: bool,
    /// The scale doubles after this many good steps in a row.
    pub window: u32,
    /// The scale halves from this overflow on, counted since it last doubled.
    pub hysteresis: u32,
    /// Count only overflows in a row towards `hysteresis`.
    pub consecutive_hysteresis: bool,
    /// The lowest scale.
    pub minimum: f64,
}

impl Default for LossScaling {
    fn default() -> Self {
        Self {
            initial: 65536.0,
            dynamic: true,
            window: 1000,
            hysteresis: 2,
            consecutive_hysteresis: false,
            minimum: 1.0,
        }
    }
}

impl LossScaling {
    /// A scale that never changes.
    pub fn fixed(scale: f64) -> Self {
        Self { initial: scale, dynamic: false, ..Self::default() }
    }

    pub(crate) fn check(&self) -> Result<()> {
        let lowest = if self.dynamic { self.minimum } else { self.initial };
        for (name, scale) in [("the loss scale", self.initial), ("the minimum loss scale", lowest)] {
            if !(MAX_SCALE.recip()..=MAX_SCALE).contains(&scale) {
                bail!("{name} must be from 2^-64 to 2^64, not {scale:?}");
            }
        }
        if lowest > self.initial {
            bail!("the minimum loss scale, {lowest}, is above the first one, {}", self.initial);
        }
        if self.dynamic && (self.window == 0 || self.hysteresis == 0) {
            bail!("the loss scale's window and hysteresis must be at least 1");
        }
        Ok(())
    }
}

/// What the steps so far have done to the scale. It holds no setting, so it can be resumed under others.
#[derive(Clone, Copy, Debug, Default, PartialEq, serde::Serialize, serde::Deserialize)]
#[serde(default)]
pub(crate) struct Scaler {
    /// `None` until it first moves.
    scale: Option<f64>,
    /// Since the last overflow or doubling.
    good_steps: u32,
    /// Those that count towards the hysteresis.
    recent_overflows: u32,
    /// All that happened under loss scaling.
    pub overflows: u64,
    /// Towards [`MAX_SKIPPED_STEPS`].
    skipped: u32,
}

impl Scaler {
    pub fn scale(&self, scaling: Option<LossScaling>) -> f64 {
        match scaling {
            Some(LossScaling { dynamic: true, initial, minimum, .. }) => self.scale.unwrap_or(initial).max(minimum),
            fixed => fixed.map_or(1.0, |scaling| scaling.initial),
        }
    }

    /// What a backward multiplies the summed loss by.
    pub fn factor(&self, scaling: Option<LossScaling>) -> f64 {
        scaling.map_or(1.0, |_| self.scale(scaling) / NOMINAL_TARGETS)
    }

    pub fn note_good_step(&mut self, scaling: Option<LossScaling>) {
        self.skipped = 0;
        let Some(dynamic) = scaling.filter(|scaling| scaling.dynamic) else { return };
        self.good_steps += 1;
        if self.good_steps >= dynamic.window {
            self.scale = Some((self.scale(scaling) * 2.0).min(MAX_SCALE));
            (self.good_steps, self.recent_overflows) = (0, 0);
        } else if dynamic.consecutive_hysteresis {
            self.recent_overflows = 0;
        }
    }

    /// Fails when skipping has no end in sight.
    pub fn note_overflow(&mut self, scaling: Option<LossScaling>) -> Result<()> {
        let scale = self.scale(scaling);
        self.overflows += u64::from(scaling.is_some());
        (self.good_steps, self.recent_overflows) = (0, self.recent_overflows.saturating_add(1));
        match scaling.filter(|scaling| scaling.dynamic && scale > scaling.minimum) {
            Some(dynamic) if self.recent_overflows >= dynamic.hysteresis => self.scale = Some(scale / 2.0),
            Some(_) => {}
            None => self.skipped += 1,
        }
        if self.skipped >= MAX_SKIPPED_STEPS {
            let (at, or) = match scaling {
                Some(_) => (format!(", at a loss scale of {scale}"), " or that scale"),
                None => (String::new(), ""),
            };
            bail!(
                "the gradient was not finite in the last {} steps{at}. Lower the learning rate{or}, or check the weights",
                self.skipped
            );
        }
        Ok(())
    }
}
