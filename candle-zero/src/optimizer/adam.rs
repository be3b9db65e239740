//! Adam and its variants that treat each element on its own.

use candle_core::{DType, Result};
use candle_zero_kernels::{self as kernels, AdamWStep, Quantized};

use super::arithmetic::blend;
use super::config::{check_fraction, check_positive};
use super::{Extent, Optimizer, Part, Slot, TensorInfo, Update, WeightCopy};

/// The settings of Adam's two moments, with PyTorch's meaning and defaults.
#[derive(Clone, Copy, Debug, PartialEq, serde::Serialize)]
pub struct Moments {
    /// Decay of the first moment.
    pub beta1: f64,
    /// Decay of the second moment.
    pub beta2: f64,
    /// Added to the root of the second moment.
    pub eps: f64,
}

impl Default for Moments {
    fn default() -> Self {
        Self { beta1: 0.9, beta2: 0.999, eps: 1e-8 }
    }
}

impl Moments {
    pub(super) const SLOTS: [Slot; 2] = [Slot::new("exp_avg"), Slot::new("exp_avg_sq")];

    pub(super) fn check(&self) -> Result<()> {
        check_fraction("Adam's beta1", self.beta1)?;
        check_fraction("Adam's beta2", self.beta2)?;
        check_positive("Adam's epsilon", self.eps)
    }

    pub(super) fn step(&self, update: &Update) -> AdamWStep {
        let Update { learning_rate, weight_decay, grad_scale, number: step, .. } = *update;
        let beta1 = update.momentum.unwrap_or(self.beta1);
        AdamWStep { learning_rate, beta1, beta2: self.beta2, eps: self.eps, weight_decay, step, grad_scale }
    }

    /// AdamW's update, at the given rate.
    pub(super) fn update(&self, update: &Update, learning_rate: f64, part: &Part) -> Result<()> {
        let step = AdamWStep { learning_rate, ..self.step(update) };
        let ([master, first, second], grad) = ([&part.weights, &part.state[0], &part.state[1]], &part.raw_gradient);
        match &part.copy {
            Some(WeightCopy::Fp8(records)) => records.adamw([master, first, second], grad, &step),
            Some(WeightCopy::Plain(copy)) => kernels::adamw(master, first, second, grad, Some(copy), &step),
            None => kernels::adamw(master, first, second, grad, None, &step),
        }
    }
}

/// `torch.optim.AdamW`: Adam with decoupled weight decay.
#[derive(Clone, Copy, Debug, Default, PartialEq, serde::Serialize)]
pub struct AdamW(pub Moments);

impl Optimizer for AdamW {
    fn name(&self) -> &str {
        "adamw"
    }

    fn settings(&self) -> Option<serde_json::Value> {
        serde_json::to_value(self).ok()
    }

    fn slots(&self, _: &TensorInfo) -> Vec<Slot> {
        Moments::SLOTS.to_vec()
    }

    fn update(&self, step: &Update, part: &Part) -> Result<()> {
        self.0.update(step, step.learning_rate, part)
    }

    fn check(&self, _: &[TensorInfo]) -> Result<()> {
        self.0.check()
    }

    fn is_same_on_any_device(&self) -> bool {
        true
    }

    fn preview(&self, step: &Update, part: &Part) -> Result<bool> {
        let Some(WeightCopy::Plain(copy)) = &part.copy else { return Ok(false) };
        let state = [&part.weights, &part.state[0], &part.state[1]];
        kernels::adamw_preview(state, &part.raw_gradient, copy, &self.0.step(step)).map(|()| true)
    }

    fn is_fused(&self) -> bool {
        true
    }
}

/// `torch.optim.Adam`: the weight decay is an L2 penalty, which joins the gradient after clipping.
#[derive(Clone, Copy, Debug, Default, PartialEq, serde::Serialize)]
pub struct Adam(pub Moments);

impl Optimizer for Adam {
    fn name(&self) -> &str {
        "adam"
    }

    fn settings(&self) -> Option<serde_json::Value> {
        serde_json::to_value(self).ok()
    }

    fn slots(&self, _: &TensorInfo) -> Vec<Slot> {
        Moments::SLOTS.to_vec()
    }

    fn update(&self, step: &Update, part: &Part) -> Result<()> {
        let gradient = part.gradient()?;
        blend(&gradient, 1.0, &part.weights, step.weight_decay)?;
        let step = AdamWStep { weight_decay: 0.0, grad_scale: 1.0, ..self.0.step(step) };
        kernels::adamw(&part.weights, &part.state[0], &part.state[1], &gradient, None, &step)
    }

    fn check(&self, _: &[TensorInfo]) -> Result<()> {
        self.0.check()
    }
}

/// AdamW with its moments in bf16, rounded up or down at random. The draws depend on the tensor's name, the element and
/// the number of the update, so not on the layout.
#[derive(Clone, Copy, Debug, Default, PartialEq, serde::Serialize)]
pub struct AdamWBf16(pub Moments);

impl Optimizer for AdamWBf16 {
    fn name(&self) -> &str {
        "adamw_bf16"
    }

    fn settings(&self) -> Option<serde_json::Value> {
        serde_json::to_value(self).ok()
    }

    fn slots(&self, _: &TensorInfo) -> Vec<Slot> {
        Moments::SLOTS.map(|slot| Slot { dtype: DType::BF16, ..slot }).to_vec()
    }

    fn is_same_on_any_device(&self) -> bool {
        true
    }

    fn update(&self, step: &Update, part: &Part) -> Result<()> {
        let place = (crc32c::crc32c(part.tensor.name.as_bytes()).into(), part.offset);
        kernels::adamw_bf16(
            &part.weights,
            [&part.state[0], &part.state[1]],
            &part.raw_gradient,
            place,
            &self.0.step(step),
        )
    }

    fn check(&self, _: &[TensorInfo]) -> Result<()> {
        self.0.check()
    }
}

/// AdamW with a byte for each moment and a scale for each 256 of them, as in bitsandbytes, for tensors of any size.
#[derive(Clone, Copy, Debug, Default, PartialEq, serde::Serialize)]
pub struct AdamW8bit(pub Moments);

impl Optimizer for AdamW8bit {
    fn name(&self) -> &str {
        "adamw_8bit"
    }

    fn settings(&self) -> Option<serde_json::Value> {
        serde_json::to_value(self).ok()
    }

    fn slots(&self, _: &TensorInfo) -> Vec<Slot> {
        let codes = |name| Slot { dtype: DType::U8, ..Slot::new(name) };
        let scales = |name| Slot { extent: Extent::Blocks, ..Slot::new(name) };
        vec![codes("exp_avg_code"), scales("exp_avg_scale"), codes("exp_avg_sq_code"), scales("exp_avg_sq_scale")]
    }

    fn update(&self, step: &Update, part: &Part) -> Result<()> {
        let moments = [0, 2].map(|at| Quantized { codes: &part.state[at], scales: &part.state[at + 1] });
        kernels::adamw_8bit(&part.weights, moments, &part.raw_gradient, &self.0.step(step))
    }

    fn check(&self, _: &[TensorInfo]) -> Result<()> {
        self.0.check()
    }
}
