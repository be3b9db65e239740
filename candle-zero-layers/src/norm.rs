//! RMS normalisation, which is also T5's layer norm, and layer normalisation proper.

use candle_core::{Result, Tensor};
use candle_nn::{Init, VarBuilder};
use candle_zero::Param;
use candle_zero_kernels::{self as kernels, Dropout, HeadNorm, fp8};

use crate::tokens::dropped;
use crate::{Form, filled_like, required, rows};

/// Normalises each row. The default has no weight, and changes nothing.
#[derive(Clone, Debug, Default)]
pub struct Norm {
    weight: Option<Param>,
    bias: Option<Param>,
    is_centred: bool,
    eps: f32,
    /// What is added to the weight.
    shift: f32,
}

/// The input and its rows' statistics.
pub struct NormSaved(Option<(Tensor, Tensor)>);

impl Norm {
    /// An RMS norm, or with a bias PyTorch's `LayerNorm`.
    pub fn new(weight: Param, bias: Option<Param>, eps: f32) -> Self {
        Self { weight: Some(weight), is_centred: bias.is_some(), bias, eps, shift: 0.0 }
    }

    /// An RMS norm that scales by one plus its weight, as Gemma's does.
    pub fn around_one(weight: Param, eps: f32) -> Self {
        Self { shift: 1.0, ..Self::new(weight, None, eps) }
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

    /// Loads a `LayerNorm` that has no bias.
    pub fn centred_without_bias(vb: &VarBuilder, width: usize, eps: f32) -> Result<Self> {
        Ok(Self { is_centred: true, ..Self::rms(vb, width, eps)? })
    }

    /// Loads an RMS norm that scales by one plus its weight.
    pub fn rms_around_one(vb: &VarBuilder, width: usize, eps: f32) -> Result<Self> {
        Ok(Self::around_one(Param::load(vb, width, "weight", Init::Const(0.0))?.without_decay(), eps))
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
        self.forward_onto(x, None)
    }

    /// The same with the result in this `form`.
    pub(crate) fn forward_as(&self, x: &Tensor, form: Form) -> Result<(Tensor, NormSaved)> {
        let Some(weight) = self.weight.as_ref().filter(|_| form == Form::Fp8 && !self.is_centred) else {
            return self.forward(x).and_then(|(y, saved)| Ok((form.convert(&y)?, saved)));
        };
        let (y, statistics) = fp8::rms_norm(x, &weight.weight()?, self.eps, self.shift)?;
        Ok((y, NormSaved(Some((x.clone(), statistics)))))
    }

    /// The same with any `residual` added to the result, which needs a weight.
    pub(crate) fn forward_onto(&self, x: &Tensor, residual: Option<&Tensor>) -> Result<(Tensor, NormSaved)> {
        let Some(weight) = self.weight.as_ref().map(Param::weight).transpose()? else {
            return Ok((x.clone(), NormSaved(None)));
        };
        let (y, statistics) = if self.is_centred {
            let bias =
                self.bias.as_ref().map_or_else(|| filled_like(x, 1, x.dim(1)?, 0.0)?.flatten_all(), Param::weight)?;
            let (y, statistics) = kernels::layer_norm(x, &weight, &bias, self.eps)?;
            residual.map_or(Ok(()), |residual| kernels::add(residual, &y)).map(|()| (y, statistics))?
        } else {
            kernels::shifted_rms_norm(x, &weight, self.eps, self.shift, residual)?
        };
        Ok((y, NormSaved(Some((x.clone(), statistics)))))
    }

    /// An RMS norm's result for each run of its width in the row view `x`, written to `y`.
    pub(crate) fn forward_heads(&self, x: &Tensor, y: &Tensor) -> Result<()> {
        HeadNorm { weight: &self.of_heads()?.weight()?, shift: self.shift, eps: self.eps }.forward(x, y)
    }

    /// Turns `grad` from the gradient of that result into the gradient of `x`, and writes its weight's.
    pub(crate) fn backward_heads(&self, x: &Tensor, grad: &Tensor) -> Result<()> {
        let (weight, target) = (&self.of_heads()?.weight()?, self.of_heads()?.gradient()?);
        HeadNorm { weight, shift: self.shift, eps: self.eps }.backward(x, grad, target.as_ref())
    }

    fn of_heads(&self) -> Result<&Param> {
        required(self.weight.as_ref().filter(|_| !self.is_centred), "an RMS norm for its heads")
    }

    /// Writes its tensors' gradients, and returns the input's plus any `residual_grad`. With one, `dy` may be overwritten.
    pub fn backward(&self, saved: NormSaved, dy: &Tensor, residual_grad: Option<&Tensor>) -> Result<Tensor> {
        let Some((weight, (x, statistics))) = self.weight.as_ref().zip(saved.0) else {
            return residual_grad.map_or(Ok(()), |grad| kernels::add(grad, dy)).map(|()| dy.clone());
        };
        let (values, target) = (weight.weight()?, weight.gradient()?);
        if !self.is_centred {
            return kernels::shifted_rms_norm_backward(
                [dy, &x, &values, &statistics],
                self.shift,
                residual_grad,
                target.as_ref(),
            );
        }
        let of_bias = self.bias.as_ref().map_or(Ok(None), Param::gradient)?;
        kernels::layer_norm_backward(dy, &x, &values, &statistics, residual_grad, [target.as_ref(), of_bias.as_ref()])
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

/// An RMS norm of each head of a row view, with one constant in place of a weight.
#[derive(Clone, Copy)]
pub(crate) struct FixedNorm {
    pub dim: usize,
    pub scale: f32,
    pub eps: f32,
}

impl FixedNorm {
    pub fn forward(&self, x: &Tensor, y: &Tensor) -> Result<()> {
        self.with_kernel(x, |norm| norm.forward(x, y))
    }

    /// In place.
    pub fn backward(&self, x: &Tensor, grad: &Tensor) -> Result<()> {
        self.with_kernel(x, |norm| norm.backward(x, grad, None))
    }

    fn with_kernel(&self, like: &Tensor, work: impl FnOnce(HeadNorm) -> Result<()>) -> Result<()> {
        work(HeadNorm {
            weight: &filled_like(like, 1, self.dim, 0.0)?.flatten_all()?,
            shift: self.scale,
            eps: self.eps,
        })
    }
}
