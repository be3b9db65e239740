//! The optimizers with at most one moment.

use candle_core::{Result, bail};
use candle_zero_kernels::{self as kernels, Descent};

use super::config::check_fraction;
use super::{Optimizer, Part, Slot, TensorInfo, Update};

/// `torch.optim.SGD`. The weight decay is an L2 penalty.
#[derive(Clone, Copy, Debug, Default, PartialEq, serde::Serialize)]
#[non_exhaustive]
pub struct Sgd {
    /// With 0, it keeps no state.
    pub momentum: f64,
    /// Take the step from where the momentum leads.
    pub nesterov: bool,
}

impl Optimizer for Sgd {
    fn name(&self) -> &str {
        if self.has_momentum() { "sgd with momentum" } else { "sgd" }
    }

    fn settings(&self) -> Option<serde_json::Value> {
        serde_json::to_value(self).ok()
    }

    fn slots(&self, _: &TensorInfo) -> Vec<Slot> {
        self.has_momentum().then_some(Slot::new("momentum_buffer")).into_iter().collect()
    }

    fn has_momentum(&self) -> bool {
        self.momentum > 0.0
    }

    fn update(&self, step: &Update, part: &Part) -> Result<()> {
        let momentum = step.momentum.unwrap_or(self.momentum) as f32;
        let factors = Descent {
            grad_scale: step.grad_scale as f32,
            l2: step.weight_decay as f32,
            direction: if self.nesterov { [momentum * momentum, 1.0 + momentum] } else { [momentum, 1.0] },
            momentum: [momentum, 1.0],
            rate: step.learning_rate as f32,
            ..Descent::default()
        };
        kernels::descend(&part.weights, part.state.first(), &part.raw_gradient, &factors)
    }

    fn check(&self, _: &[TensorInfo]) -> Result<()> {
        if self.nesterov && self.momentum == 0.0 {
            bail!("SGD with nesterov needs a momentum above 0");
        }
        check_fraction("SGD's momentum", self.momentum)
    }
}

/// Lion, by Chen and others: every weight moves by the rate, against the sign of its momentum.
#[derive(Clone, Copy, Debug, PartialEq, serde::Serialize)]
pub struct Lion {
    /// The momentum's share in the direction.
    pub beta1: f64,
    /// Decay of the momentum.
    pub beta2: f64,
}

impl Default for Lion {
    fn default() -> Self {
        Self { beta1: 0.9, beta2: 0.99 }
    }
}

impl Optimizer for Lion {
    fn name(&self) -> &str {
        "lion"
    }

    fn settings(&self) -> Option<serde_json::Value> {
        serde_json::to_value(self).ok()
    }

    fn slots(&self, _: &TensorInfo) -> Vec<Slot> {
        vec![Slot::new("exp_avg")]
    }

    fn update(&self, step: &Update, part: &Part) -> Result<()> {
        let factors = Descent {
            direction: shares(step.momentum.unwrap_or(self.beta1)),
            signed: true,
            ..decoupled(step, self.beta2)
        };
        kernels::descend(&part.weights, part.state.first(), &part.raw_gradient, &factors)
    }

    fn check(&self, _: &[TensorInfo]) -> Result<()> {
        check_fraction("Lion's beta1", self.beta1)?;
        check_fraction("Lion's beta2", self.beta2)
    }
}

fn shares(beta: f64) -> [f32; 2] {
    [beta as f32, (1.0 - beta) as f32]
}

/// Decoupled weight decay, and a moment that is a running mean of the gradient.
pub(super) fn decoupled(step: &Update, beta: f64) -> Descent {
    Descent {
        grad_scale: step.grad_scale as f32,
        momentum: shares(beta),
        shrink: (1.0 - step.learning_rate * step.weight_decay) as f32,
        rate: step.learning_rate as f32,
        ..Descent::default()
    }
}
