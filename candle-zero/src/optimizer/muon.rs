//! Muon.

use candle_core::{DType, Result, Tensor, bail};
use candle_zero_kernels::{self as kernels, Descent};

use super::arithmetic::{blend, scaled, squares};
use super::config::{check_fraction, check_not_negative, check_pattern};
use super::momentum::decoupled;
use super::{Moments, Optimizer, Part, Slot, TensorInfo, Update};
use crate::names;

/// Of the Newton-Schulz polynomial, from the lowest power.
const COEFFICIENTS: [f64; 3] = [3.4445, -4.775, 2.0315];
const SMALLEST_NORM: f64 = 1e-7;

/// `torch.optim.Muon` for the hidden matrices, whose momentum it orthogonalises, and AdamW for all else: tensors that do
/// not have two axes, and embeddings and heads.
#[derive(Clone, Debug, PartialEq, serde::Serialize)]
#[non_exhaustive]
pub struct Muon {
    /// Decay of the momentum.
    pub momentum: f64,
    /// Take the step from where the momentum leads.
    pub nesterov: bool,
    /// Newton-Schulz iterations.
    pub ns_steps: usize,
    /// How a matrix's shape scales its step.
    pub scaling: MuonScaling,
    /// For the tensors that AdamW updates.
    pub adamw: Moments,
    /// Their peak rate, if it is not that of the matrices. A parameter group's rate goes before it.
    pub adamw_learning_rate: Option<f64>,
    /// Patterns of further matrices for AdamW.
    pub adamw_tensors: Vec<String>,
}

/// PyTorch's `adjust_lr_fn`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize)]
#[non_exhaustive]
pub enum MuonScaling {
    /// By `sqrt(max(1, rows / columns))`. It wants a rate some twenty times AdamW's, or more.
    Original,
    /// By `0.2 * sqrt(max(rows, columns))`, so that AdamW's rate and decay suit.
    MatchRmsAdamW,
}

impl Default for Muon {
    /// PyTorch's defaults.
    fn default() -> Self {
        Self {
            momentum: 0.95,
            nesterov: true,
            ns_steps: 5,
            scaling: MuonScaling::Original,
            adamw: Moments::default(),
            adamw_learning_rate: None,
            adamw_tensors: Vec::new(),
        }
    }
}

impl Muon {
    fn takes(&self, TensorInfo { name, shape, is_table }: &TensorInfo) -> bool {
        shape.rank() == 2 && !is_table && !names::matches_any(&self.adamw_tensors, name)
    }
}

impl Optimizer for Muon {
    fn name(&self) -> &str {
        "muon"
    }

    fn settings(&self) -> Option<serde_json::Value> {
        serde_json::to_value(self).ok()
    }

    fn slots(&self, tensor: &TensorInfo) -> Vec<Slot> {
        if self.takes(tensor) { vec![Slot::new("momentum_buffer")] } else { Moments::SLOTS.to_vec() }
    }

    /// The whole matrix to orthogonalise, in which each part fills its own elements.
    fn sums(&self, tensor: &TensorInfo) -> Vec<usize> {
        self.takes(tensor).then(|| tensor.shape.elem_count()).into_iter().collect()
    }

    fn measure(&self, step: &Update, part: &Part, sum: &Tensor) -> Result<()> {
        let momentum = step.momentum.unwrap_or(self.momentum);
        let kept = if self.nesterov { momentum * momentum } else { momentum };
        let own = sum.narrow(0, part.offset, part.weights.elem_count())?;
        blend(&own, 1.0, &part.state[0], kept)?;
        blend(&own, 1.0, &part.raw_gradient, (1.0 - kept) * step.grad_scale)
    }

    /// It computes in the model's type. PyTorch always takes bf16, which the CPU cannot multiply quickly.
    fn conclude(&self, step: &Update, tensor: &TensorInfo, _: usize, sum: Tensor, _: &[Tensor]) -> Result<Tensor> {
        // At a norm of 1, most of a large Gram matrix lies below f16's normal numbers.
        let dtype = if step.compute_dtype == DType::F16 { DType::BF16 } else { step.compute_dtype };
        let (rows, columns) = tensor.shape.dims2()?;
        let shrink = squares(&sum)?.sqrt()?.maximum(SMALLEST_NORM)?.recip()?;
        let mut matrix = kernels::converted(&sum.reshape((rows, columns))?, Some(&shrink), dtype)?;
        drop(sum);
        // From the side on which the Gram matrix is smaller.
        let product = |left: &Tensor, right: &Tensor, addend: Option<&Tensor>| match rows > columns {
            true => kernels::matmul(right, left, addend),
            false => kernels::matmul(left, right, addend),
        };
        let [a, b, c] = COEFFICIENTS;
        for _ in 0..self.ns_steps {
            let gram = product(&matrix, &matrix.t()?, None)?;
            let polynomial = product(&scaled(&gram, c, dtype)?, &gram, Some(&scaled(&gram, b, dtype)?))?;
            matrix = product(&polynomial, &matrix, Some(&scaled(&matrix, a, dtype)?))?;
        }
        matrix.flatten_all()
    }

    fn update(&self, step: &Update, part: &Part) -> Result<()> {
        let Some(orthogonal) = part.totals.first() else {
            let own_rate = self.adamw_learning_rate.zip(step.ungrouped_factor).map(|(rate, factor)| rate * factor);
            return self.adamw.update(step, own_rate.unwrap_or(step.learning_rate), part);
        };
        let decay_only = Descent { rate: 0.0, ..decoupled(step, step.momentum.unwrap_or(self.momentum)) };
        kernels::descend(&part.weights, part.state.first(), &part.raw_gradient, &decay_only)?;
        let (rows, columns) = part.tensor.shape.dims2()?;
        let scale = match self.scaling {
            MuonScaling::Original => (rows as f64 / columns as f64).max(1.0).sqrt(),
            MuonScaling::MatchRmsAdamW => 0.2 * (rows.max(columns) as f64).sqrt(),
        };
        let direction = orthogonal.narrow(0, part.offset, part.weights.elem_count())?;
        blend(&part.weights, 1.0, &direction, -step.learning_rate * scale)
    }

    fn check(&self, tensors: &[TensorInfo]) -> Result<()> {
        check_fraction("Muon's momentum", self.momentum)?;
        check_not_negative("the rate of Muon's AdamW", self.adamw_learning_rate.unwrap_or(0.0))?;
        if !(1..100).contains(&self.ns_steps) {
            bail!("Muon's ns_steps must be from 1 to 99, not {}", self.ns_steps);
        }
        self.adamw_tensors.iter().try_for_each(|pattern| check_pattern("Muon's adamw_tensors", pattern, tensors))?;
        if !tensors.is_empty() && !tensors.iter().any(|tensor| self.takes(tensor)) {
            bail!("Muon has nothing to do: no trainable tensor is a hidden matrix. Use AdamW");
        }
        self.adamw.check()
    }
}
