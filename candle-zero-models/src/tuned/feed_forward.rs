//! `x + down(activation(up(norm(x))))`, gated or not.

use candle_core::{Result, Tensor};
use candle_zero::Param;
use candle_zero_kernels::{self as kernels, Activation};

use super::norm::{Norm, Normed};
use super::projection::Projection;
use super::tokens::{Noise, Place, dropped};

pub(super) struct FeedForward {
    pub norm: Norm,
    /// If gated, the gate and then the value.
    pub up: Projection,
    pub down: Projection,
    pub activation: Activation,
    pub gated: bool,
    pub dropout: f32,
}

/// The activation's result is not kept: its backward makes it again at the cost of one write.
pub(super) struct FeedForwardSaved {
    normed: Normed,
    up: Tensor,
}

impl FeedForward {
    pub fn params(&self) -> impl Iterator<Item = &Param> {
        [&self.norm.weight].into_iter().chain(self.up.params()).chain(self.down.params())
    }

    /// All that the backward needs. A recompute stops here, a third of this piece's work short.
    pub fn begin(&self, x: &Tensor) -> Result<FeedForwardSaved> {
        let normed = self.norm.forward(x)?;
        Ok(FeedForwardSaved { up: self.up.forward(&normed.y)?, normed })
    }

    pub fn finish(&self, x: &Tensor, saved: &FeedForwardSaved, noise: &Noise) -> Result<Tensor> {
        let hidden = kernels::activate(&saved.up, self.activation, self.gated)?;
        let hidden = dropped(hidden, &noise.at(Place::Activation, self.dropout))?;
        self.down.forward_onto(&hidden, x, &noise.at(Place::FeedForwardOutput, self.dropout))
    }

    pub fn backward(
        &self,
        FeedForwardSaved { normed, up }: FeedForwardSaved,
        dy: &Tensor,
        noise: &Noise,
    ) -> Result<Tensor> {
        let inner_dropout = noise.at(Place::Activation, self.dropout);
        let d_down = dropped(dy.clone(), &noise.at(Place::FeedForwardOutput, self.dropout))?;
        let d_hidden = dropped(self.down.input_gradient(&d_down)?, &inner_dropout)?;
        let d_up = kernels::activate_backward(&up, &d_hidden, self.activation, self.gated)?;
        drop(up);
        // `activate_backward` has replaced the gradient by the activation's result.
        self.down.weight_gradients(&dropped(d_hidden, &inner_dropout)?, &d_down)?;
        self.norm.backward(normed.saved, &self.up.backward(&normed.y, &d_up)?, Some(dy))
    }
}
