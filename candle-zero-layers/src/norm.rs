//! RMS normalisation, which is also T5's layer norm, and layer normalisation proper.

use candle_core::{Result, Tensor};
use candle_nn::{Init, VarBuilder};
use candle_zero::Param;
use candle_zero_kernels::{self as kernels, Dropout};

use crate::rows;
use crate::tokens::dropped;

/// Normalises each row. The default has no weight, and changes nothing.
#[derive(Clone, Debug, Default)]
pub struct Norm {
    weight: Option<Param>,
    /// With one, rows are centred too.
    bias: Option<Param>,
    eps: f32,
    is_around_one: bool,
}

/// The input and its rows' statistics.
pub struct NormSaved(Option<(Tensor, Tensor)>);

impl Norm {
    /// An RMS norm, or with a bias PyTorch's `LayerNorm`.
    pub fn new(weight: Param, bias: Option<Param>, eps: f32) -> Self {
        Self { weight: Some(weight), bias, eps, is_around_one: false }
    }

    /// An RMS norm that scales by one plus its weight, as Gemma's does.
    pub fn around_one(weight: Param, eps: f32) -> Self {
        Self { is_around_one: true, ..Self::new(weight, None, eps) }
    }

    /// Loads an RMS norm.
    pub fn rms(vb: &VarBuilder, width: usize, eps: f32) -> Result<Self> {
        Ok(Self::new(Param::load(vb, width, "weight", Init::Const(1.0))?.without_decay(), None, eps))
    }

    /// Loads a `LayerNorm`.
    pub fn centred(vb: &VarBuilder, width: usize, eps: f32) -> Result<Self> {
        // Checkpoints that came from TensorFlow have its names.
        let [weight, bias] = if vb.contains_tensor("gamma") { ["gamma", "beta"] } else { ["weight", "bias"] };
        let load = |name, value| Param::load(vb, width, name, Init::Const(value)).map(Param::without_decay);
        Ok(Self::new(load(weight, 1.0)?, Some(load(bias, 0.0)?), eps))
    }

    /// Its tensors.
    pub fn params(&self) -> impl Iterator<Item = &Param> {
        self.weight.iter().chain(&self.bias)
    }

    /// `None` for the default.
    pub(crate) fn width(&self) -> Option<usize> {
        self.weight.as_ref().map(|weight| weight.dims()[0])
    }

    /// The elements that it saves beside a result, or a result beside its input, of so many.
    pub fn saved(&self, elements: u64) -> u64 {
        self.width().map_or(0, |_| elements)
    }

    /// The result, and what the backward reads.
    pub fn forward(&self, x: &Tensor) -> Result<(Tensor, NormSaved)> {
        let (y, statistics) = match (&self.weight, &self.bias) {
            (None, _) => return Ok((x.clone(), NormSaved(None))),
            (Some(weight), None) if self.is_around_one => kernels::rms_norm_around_one(x, &weight.weight()?, self.eps)?,
            (Some(weight), None) => kernels::rms_norm(x, &weight.weight()?, self.eps)?,
            (Some(weight), Some(bias)) => kernels::layer_norm(x, &weight.weight()?, &bias.weight()?, self.eps)?,
        };
        Ok((y, NormSaved(Some((x.clone(), statistics)))))
    }

    /// Writes its tensors' gradients, and returns the input's plus any `residual_grad`. With one, `dy` may be overwritten.
    pub fn backward(&self, saved: NormSaved, dy: &Tensor, residual_grad: Option<&Tensor>) -> Result<Tensor> {
        let Some((weight, (x, statistics))) = self.weight.as_ref().zip(saved.0) else {
            return residual_grad.map_or(Ok(()), |grad| kernels::add(grad, dy)).map(|()| dy.clone());
        };
        let (values, target) = (weight.weight()?, weight.gradient()?);
        match &self.bias {
            None if self.is_around_one => {
                kernels::rms_norm_around_one_backward([dy, &x, &values, &statistics], residual_grad, target.as_ref())
            }
            None => kernels::rms_norm_backward(dy, &x, &values, &statistics, residual_grad, target.as_ref()),
            Some(bias) => {
                let of_bias = bias.gradient()?;
                let targets = [target.as_ref(), of_bias.as_ref()];
                kernels::layer_norm_backward(dy, &x, &values, &statistics, residual_grad, targets)
            }
        }
    }

    /// Normalises the last axis of `x`, and then drops some of the result.
    pub fn apply(&self, x: &Tensor, dropout: Option<Dropout>) -> Result<Tensor> {
        let norm = self.clone();
        candle_zero::apply_fn(self.params(), &[x], |inputs, _| {
            let (y, saved) = self.forward(&rows(&inputs[0])?)?;
            Ok((dropped(y, &dropout)?.reshape(x.shape())?, move |dy: Tensor| {
                let dx = norm.backward(saved, &dropped(rows(&dy)?, &dropout)?, None)?;
                Ok(vec![Some(dx.reshape(dy.shape())?)])
            }))
        })
    }
}
