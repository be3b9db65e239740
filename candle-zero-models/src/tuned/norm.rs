//! RMS normalisation, which is also T5's layer norm.

use candle_core::{Result, Tensor};
use candle_nn::{Init, VarBuilder};
use candle_zero::Param;
use candle_zero_kernels as kernels;

#[derive(Clone)]
pub(super) struct Norm {
    pub weight: Param,
    eps: f32,
}

/// A norm's result, with what its backward reads.
pub(super) struct Normed {
    pub y: Tensor,
    pub saved: NormSaved,
}

pub(super) struct NormSaved {
    x: Tensor,
    rstd: Tensor,
}

impl Norm {
    pub fn load(vb: &VarBuilder, width: usize, eps: f32) -> Result<Self> {
        Ok(Self { weight: Param::load(vb, width, "weight", Init::Const(1.0))?, eps })
    }

    pub fn forward(&self, x: &Tensor) -> Result<Normed> {
        let (y, rstd) = kernels::rms_norm(x, &self.weight.weight()?, self.eps)?;
        Ok(Normed { y, saved: NormSaved { x: x.clone(), rstd } })
    }

    /// `residual_grad` is the gradient that reaches the input around the norm.
    pub fn backward(
        &self,
        NormSaved { x, rstd }: NormSaved,
        dy: &Tensor,
        residual_grad: Option<&Tensor>,
    ) -> Result<Tensor> {
        kernels::rms_norm_backward(
            dy,
            &x,
            &self.weight.weight()?,
            &rstd,
            residual_grad,
            self.weight.gradient()?.as_ref(),
        )
    }
}
