//! Group normalisation.

use candle_core::{Module, Result, Tensor};
use candle_nn::{Init, VarBuilder};
use candle_zero::{Param, Unit};

/// Normalises groups of channels.
#[derive(Clone, Debug)]
pub struct GroupNorm(Unit<candle_nn::GroupNorm>);

impl GroupNorm {
    /// A layer whose `num_groups` divides its `num_channels`.
    pub fn new(weight: Tensor, bias: Tensor, num_channels: usize, num_groups: usize, eps: f64) -> Result<Self> {
        let params = Param::claim_all([&weight, &bias]);
        Ok(Self(Unit::layer(candle_nn::GroupNorm::new(weight, bias, num_channels, num_groups, eps)?, params)))
    }
}

impl Module for GroupNorm {
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        self.0.forward(x)
    }
}

/// Loads a layer.
pub fn group_norm(num_groups: usize, num_channels: usize, eps: f64, vb: VarBuilder) -> Result<GroupNorm> {
    let load = |name, value| vb.get_with_hints(num_channels, name, Init::Const(value));
    GroupNorm::new(load("weight", 1.0)?, load("bias", 0.0)?, num_channels, num_groups, eps)
}
