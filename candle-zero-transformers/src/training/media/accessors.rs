//! Results that a loss needs, and that upstream gives only after a step that has no gradient.

use candle::{Module, Result, Tensor};

use crate::models::encodec;
use crate::models::stable_diffusion::vae::DiagonalGaussianDistribution;

impl encodec::Model {
    /// What [`encode`](Self::encode) turns into codes: `[batch, width, frames]`.
    pub fn encode_pre_quantize(&self, samples: &Tensor) -> Result<Tensor> {
        self.encoder.forward(samples)
    }
}

impl DiagonalGaussianDistribution {
    /// The mean and the standard deviation, for a KL term, or for noise that is the same on any layout.
    pub fn mean_and_std(&self) -> (&Tensor, &Tensor) {
        (&self.mean, &self.std)
    }
}
