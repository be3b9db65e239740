//! Layer and RMS normalisation.

pub use candle_nn::LayerNormConfig;

use candle_core::{Module, Result, Tensor};
use candle_nn::VarBuilder;
use candle_zero::{Param, Unit};
use candle_zero_layers::Norm;

use crate::ops;

/// Normalises the last axis.
#[derive(Clone, Debug)]
pub struct LayerNorm {
    unfused: Unit<Differentiable>,
    /// In an engine, for the two usual kinds.
    fused: Option<Norm>,
}

#[derive(Debug)]
struct Differentiable(candle_nn::LayerNorm);

impl Module for Differentiable {
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        // Only this case reaches a fused op in candle-nn; the others are made of plain ones.
        match self.0.bias().filter(|_| self.0.remove_mean() && x.is_contiguous()) {
            Some(bias) => ops::layer_norm(x, self.0.weight(), bias, self.0.eps() as f32),
            None => self.0.forward(x),
        }
    }
}

impl From<candle_nn::LayerNorm> for LayerNorm {
    fn from(plain: candle_nn::LayerNorm) -> Self {
        let params = Param::claim_all([plain.weight()].into_iter().chain(plain.bias()));
        let is_usual = plain.remove_mean() == plain.bias().is_some() && plain.weight().rank() == 1;
        let fused = |weight: &Param| Norm::new(weight.clone(), params.get(1).cloned(), plain.eps() as f32);
        Self {
            fused: params.first().filter(|_| is_usual).map(fused),
            unfused: Unit::layer(Differentiable(plain), params),
        }
    }
}

impl LayerNorm {
    /// A layer that removes the mean and has a bias.
    pub fn new(weight: Tensor, bias: Tensor, eps: f64) -> Self {
        candle_nn::LayerNorm::new(weight, bias, eps).into()
    }

    /// A layer that removes the mean and has no bias.
    pub fn new_no_bias(weight: Tensor, eps: f64) -> Self {
        candle_nn::LayerNorm::new_no_bias(weight, eps).into()
    }

    /// A layer that keeps the mean and has no bias.
    pub fn rms_norm(weight: Tensor, eps: f64) -> Self {
        candle_nn::LayerNorm::rms_norm(weight, eps).into()
    }

    /// The scale. Asking for it while an engine loads ties the layer: it then stays gathered.
    pub fn weight(&self) -> &Tensor {
        self.unfused.exposed().0.weight()
    }

    /// The bias, on the terms of [`weight`](Self::weight).
    pub fn bias(&self) -> Option<&Tensor> {
        self.unfused.exposed().0.bias()
    }

    /// What is added to the variance.
    pub fn eps(&self) -> f64 {
        self.unfused.0.eps()
    }

    /// Whether the mean is subtracted.
    pub fn remove_mean(&self) -> bool {
        self.unfused.0.remove_mean()
    }
}

impl Module for LayerNorm {
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        self.fused.as_ref().map_or_else(|| self.unfused.forward(x), |fused| fused.apply(x, None))
    }
}

/// Divides the last axis by its root mean square, and scales it.
#[derive(Clone, Debug)]
pub struct RmsNorm(LayerNorm);

impl RmsNorm {
    /// A layer with this scale.
    pub fn new(weight: Tensor, eps: f64) -> Self {
        Self(LayerNorm::rms_norm(weight, eps))
    }

    /// The same layer as a [`LayerNorm`].
    pub fn into_inner(self) -> LayerNorm {
        self.0
    }

    /// The scale. Asking for it while an engine loads ties it: it then stays gathered.
    pub fn weight(&self) -> &Tensor {
        self.0.weight()
    }

    /// What is added to the mean square.
    pub fn eps(&self) -> f64 {
        self.0.eps()
    }

    /// The layer that does its work in an engine.
    #[doc(hidden)]
    pub fn in_engine(&self) -> Option<&Norm> {
        self.0.fused.as_ref()
    }

    /// The forward in plain tensor ops. [`Module::forward`] has gradients too, and is faster.
    pub fn forward_diff(&self, xs: &Tensor) -> Result<Tensor> {
        self.0.unfused.forward(xs)
    }
}

impl Module for RmsNorm {
    fn forward(&self, xs: &Tensor) -> Result<Tensor> {
        match &self.0.fused {
            None if xs.is_contiguous() => ops::rms_norm(xs, self.weight(), self.eps() as f32),
            _ => self.0.forward(xs),
        }
    }
}

/// Loads a layer; a bare number is its `eps`.
pub fn layer_norm<C: Into<LayerNormConfig>>(size: usize, config: C, vb: VarBuilder) -> Result<LayerNorm> {
    candle_nn::layer_norm(size, config, vb).map(LayerNorm::from)
}

/// Loads a layer that has no bias.
pub fn layer_norm_no_bias(size: usize, eps: f64, vb: VarBuilder) -> Result<LayerNorm> {
    candle_nn::layer_norm_no_bias(size, eps, vb).map(LayerNorm::from)
}

/// Loads an RMS norm.
pub fn rms_norm(size: usize, eps: f64, vb: VarBuilder) -> Result<RmsNorm> {
    candle_nn::rms_norm(size, eps, vb).map(|plain| RmsNorm::new(plain.weight().clone(), eps))
}
