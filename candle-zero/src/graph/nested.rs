//! Runs candle's backward from tensors whose gradients are given.

use candle_core::{CpuStorage, CudaStorage, CustomOp1, Layout, Result, Shape, Tensor};

use super::{Runtime, audit};
use crate::storage::Finished;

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

/// Gives the engine the gradients of the weights that the `(tensor, its gradient)` pairs depend on, and returns those
/// of the variables `inputs`.
pub(crate) fn backward_from(
    runtime: &Runtime,
    seeds: impl IntoIterator<Item = (Tensor, Tensor)>,
    inputs: &[Tensor],
) -> Result<Vec<Option<Tensor>>> {
    let mut root: Option<Tensor> = None;
    for (tensor, gradient) in seeds {
        let seed = tensor.apply_op1(Seed { gradient, token: Finished::scalar(&tensor)? })?;
        root = Some(match root {
            Some(others) => (others + seed)?,
            None => seed,
        });
    }
    let Some(root) = root else { return Ok(vec![None; inputs.len()]) };
    let grads = root.backward()?;
    // Afterwards, since a unit of another engine has a better error of its own. A loss that is ignored may be any
    // variable that an idle rank has at hand.
    if runtime.audit.is_due() && runtime.shards()?.backward.is_some_and(|backward| backward.has_targets) {
        audit::graph(runtime, &root, inputs)?;
    }
    runtime.collect(&grads)?;
    // Not detached, the gradients would keep the whole graph alive.
    Ok(inputs.iter().map(|input| grads.get(input).map(Tensor::detach)).collect())
}
