//! Activation functions.

pub use candle_nn::activation::*;

use candle_core::{Module, Result, Tensor};
use candle_nn::VarBuilder;
use candle_zero::{Param, Unit};

/// A ReLU whose slope below zero is learnt.
#[derive(Clone, Debug)]
pub struct PReLU(Unit<candle_nn::PReLU>);

impl PReLU {
    /// A layer with one slope, or one for each channel.
    pub fn new(weight: Tensor, is_scalar: bool) -> Self {
        let params = Param::claim_all([&weight]);
        Self(Unit::layer(candle_nn::PReLU::new(weight, is_scalar), params))
    }

    /// The slopes. Asking for them while an engine loads ties them: they then stay gathered.
    pub fn weight(&self) -> &Tensor {
        self.0.exposed().weight()
    }

    /// Whether all channels share one slope.
    pub fn is_scalar(&self) -> bool {
        self.0.is_scalar()
    }
}

impl Module for PReLU {
    fn forward(&self, xs: &Tensor) -> Result<Tensor> {
        self.0.forward(xs)
    }
}

/// Loads a layer with a slope for each of `num_channels`, or one for all.
pub fn prelu(num_channels: Option<usize>, vs: VarBuilder) -> Result<PReLU> {
    candle_nn::prelu(num_channels, vs).map(|plain| PReLU::new(plain.weight().clone(), plain.is_scalar()))
}
