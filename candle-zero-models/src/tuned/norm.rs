//! RMS normalisation, which is also T5's layer norm, and layer normalisation proper.

use candle_core::{Result, Tensor};
use candle_nn::{Init, VarBuilder};
use candle_zero::Param;
use candle_zero_kernels as kernels;

/// The norm at the start of a sublayer. The default changes nothing.
#[derive(Clone, Default)]
pub(super) struct Norm {
    weight: Option<Param>,
    /// With one, rows are centred too.
    bias: Option<Param>,
    eps: f32,
    /// Whether the sublayer's residual starts after the norm instead of before it.
    feeds_residual: bool,
}

/// A norm's result, with what its backward reads.
pub(super) struct Normed {
    pub y: Tensor,
    pub saved: NormSaved,
}

/// The input and its rows' statistics.
pub(super) struct NormSaved(Option<(Tensor, Tensor)>);

impl Norm {
    /// An RMS norm.
    pub fn load(vb: &VarBuilder, width: usize, eps: f32) -> Result<Self> {
        Ok(Self { weight: Some(Param::load(vb, width, "weight", Init::Const(1.0))?), eps, ..Self::default() })
    }

    /// PyTorch's `LayerNorm`, which transformers does not decay whatever its name.
    pub fn load_centred(vb: &VarBuilder, width: usize, eps: f32) -> Result<Self> {
        // Checkpoints that came from TensorFlow have its names.
        let [weight, bias] = if vb.contains_tensor("gamma") { ["gamma", "beta"] } else { ["weight", "bias"] };
        let load = |name, value| Param::load(vb, width, name, Init::Const(value)).map(Param::without_decay);
        Ok(Self { weight: Some(load(weight, 1.0)?), bias: Some(load(bias, 0.0)?), eps, feeds_residual: false })
    }

    /// For a model that norms after each sublayer: that norm, as the start of the next sublayer.
    pub fn feeding_residual(self) -> Self {
        Self { feeds_residual: true, ..self }
    }

    pub fn params(&self) -> impl Iterator<Item = &Param> {
        self.weight.iter().chain(&self.bias)
    }

    pub fn forward(&self, x: &Tensor) -> Result<Normed> {
        let (y, statistics) = match (&self.weight, &self.bias) {
            (None, _) => return Ok(Normed { y: x.clone(), saved: NormSaved(None) }),
            (Some(weight), None) => kernels::rms_norm(x, &weight.weight()?, self.eps)?,
            (Some(weight), Some(bias)) => kernels::layer_norm(x, &weight.weight()?, &bias.weight()?, self.eps)?,
        };
        Ok(Normed { y, saved: NormSaved(Some((x.clone(), statistics))) })
    }

    /// What the sublayer adds its result to.
    pub fn residual<'a>(&self, x: &'a Tensor, normed: &'a Normed) -> &'a Tensor {
        if self.feeds_residual { &normed.y } else { x }
    }

    /// `residual_grad` is the gradient of [`residual`](Self::residual). With one, `dy` may be overwritten.
    pub fn backward(&self, saved: NormSaved, dy: &Tensor, mut residual_grad: Option<&Tensor>) -> Result<Tensor> {
        if let Some(grad) = residual_grad.take_if(|_| self.feeds_residual || self.weight.is_none()) {
            super::add_to(dy, grad)?;
        }
        let Some((weight, (x, statistics))) = self.weight.as_ref().zip(saved.0) else { return Ok(dy.clone()) };
        let (values, target) = (weight.weight()?, weight.gradient()?);
        match &self.bias {
            None => kernels::rms_norm_backward(dy, &x, &values, &statistics, residual_grad, target.as_ref()),
            Some(bias) => {
                let of_bias = bias.gradient()?;
                let targets = [target.as_ref(), of_bias.as_ref()];
                kernels::layer_norm_backward(dy, &x, &values, &statistics, residual_grad, targets)
            }
        }
    }
}
