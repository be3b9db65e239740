//! Runs candle's backward from tensors whose gradients are given.

use candle_core::backprop::GradStore;
use candle_core::{CpuStorage, CudaStorage, CustomOp1, Layout, Result, Shape, Tensor};

use crate::finished::Finished;

/// A scalar whose backward gives its argument a set gradient. A product and a sum would do too, with more tensors.
struct Seed {
    gradient: Tensor,
    token: Finished,
}

impl CustomOp1 for Seed {
    fn name(&self) -> &'static str {
        "seed"
    }

    fn cpu_fwd(&self, _: &CpuStorage, _: &Layout) -> Result<(CpuStorage, Shape)> {
        self.token.cpu()
    }

    fn cuda_fwd(&self, _: &CudaStorage, _: &Layout) -> Result<(CudaStorage, Shape)> {
        self.token.cuda()
    }

    fn bwd(&self, _: &Tensor, _: &Tensor, _: &Tensor) -> Result<Option<Tensor>> {
        Ok(Some(self.gradient.clone()))
    }
}

/// The gradients of the variables that the `(tensor, its gradient)` pairs depend on.
pub(crate) fn backward_from(seeds: impl IntoIterator<Item = (Tensor, Tensor)>) -> Result<GradStore> {
    let mut root: Option<Tensor> = None;
    for (tensor, gradient) in seeds {
        let seed = tensor.apply_op1(Seed { gradient, token: Finished::scalar(&tensor)? })?;
        root = Some(match root {
            Some(others) => (others + seed)?,
            None => seed,
        });
    }
    root.map_or_else(|| Ok(GradStore::default()), |root| root.backward())
}
