//! Runs candle's backward from tensors whose gradients are given.

use candle_core::{Result, Tensor};

use super::op::{join, token};
use super::{Runtime, audit};

/// Gives the engine the gradients of the weights that the `(tensor, its gradient)` pairs depend on, and returns those
/// of the variables `inputs`.
pub(crate) fn backward_from(
    runtime: &Runtime,
    seeds: impl IntoIterator<Item = (Tensor, Tensor)>,
    inputs: &[Tensor],
) -> Result<Vec<Option<Tensor>>> {
    let mut root: Option<Tensor> = None;
    for (tensor, gradient) in seeds {
        // A product and a sum would do too, with more tensors.
        let seed = join(token(&tensor)?, &[&tensor], move |_, _, _| Ok(vec![Some(gradient.clone())]))?;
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
