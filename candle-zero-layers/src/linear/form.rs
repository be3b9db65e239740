//! The form in which a kernel writes what a linear layer will multiply, so that no pass is spent on converting it.

use candle_core::{Result, Tensor};
use candle_zero_kernels::{self as kernels, Activation, Dispatch, fp8};

use crate::Size;

/// How the rows of an input, or of an output's gradient, are held.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Form {
    /// In the compute type, which every layer takes.
    Plain,
    /// As [`fp8::quantize`] gives them. Nothing but the layer that asked for this can read them.
    Fp8,
}

impl Form {
    /// This form if `condition` holds, and otherwise the plain one.
    pub(crate) fn only_if(self, condition: bool) -> Self {
        if condition { self } else { Self::Plain }
    }

    pub(crate) fn convert(self, x: &Tensor) -> Result<Tensor> {
        match self {
            Self::Plain => Ok(x.clone()),
            Self::Fp8 => fp8::quantize(x),
        }
    }

    pub(crate) fn activate(self, x: &Tensor, activation: Activation, is_gated: bool) -> Result<Tensor> {
        match self {
            Self::Plain => kernels::activate(x, activation, is_gated),
            Self::Fp8 => fp8::activate(x, activation, is_gated),
        }
    }

    /// The gradient of `x`, and the activation's result once more.
    pub(crate) fn activate_backward(
        self,
        x: &Tensor,
        dy: Tensor,
        activation: Activation,
        is_gated: bool,
    ) -> Result<[Tensor; 2]> {
        match self {
            Self::Plain => Ok([kernels::activate_backward(x, &dy, activation, is_gated)?, dy]),
            Self::Fp8 => fp8::activate_backward(x, &dy, activation, is_gated),
        }
    }

    pub(crate) fn spread(self, order: &Dispatch, x: &Tensor) -> Result<Tensor> {
        match self {
            Self::Plain => order.spread(x),
            Self::Fp8 => order.spread_in_fp8(x),
        }
    }

    pub(crate) fn combine_backward(
        self,
        order: &Dispatch,
        dy: &Tensor,
        rows: &Tensor,
        weights: &Tensor,
    ) -> Result<(Tensor, Tensor)> {
        match self {
            Self::Plain => order.combine_backward(dy, rows, weights),
            Self::Fp8 => order.combine_backward_in_fp8(dy, rows, weights),
        }
    }

    /// The room that so many rows take, in elements of the compute type.
    pub(crate) fn room(self, rows: u64, width: u64, size: &Size) -> u64 {
        match self {
            Self::Plain => rows * width,
            Self::Fp8 => rows * fp8::row_bytes(width as usize) as u64 / size.workload.bytes(1),
        }
    }
}
