//! Tensors that upstream loads as weights, or computes from them, and that an engine must treat apart.

use std::sync::Arc;

use candle::{Result, Tensor};
use candle_zero::{Engine, Param};

/// A loaded tensor that is saved with the model, but is never trained.
pub(crate) fn constant(tensor: Tensor) -> Tensor {
    match Param::claim(&tensor).map(|param| param.in_root().frozen()) {
        Some(_) => tensor.detach(),
        None => tensor,
    }
}

/// A function of weights that stay gathered. It is computed once, or in an engine, where they have no values while
/// the model loads and change afterwards, on each use.
#[derive(Clone)]
pub(crate) struct Derived(Arc<dyn Fn() -> Result<Tensor> + Send + Sync>);

impl Derived {
    pub fn new(compute: impl Fn() -> Result<Tensor> + Send + Sync + 'static) -> Result<Self> {
        if Engine::is_loading() {
            return Ok(Self(Arc::new(compute)));
        }
        let value = compute()?;
        Ok(Self(Arc::new(move || Ok(value.clone()))))
    }

    pub fn get(&self) -> Result<Tensor> {
        (self.0)()
    }
}

impl std::fmt::Debug for Derived {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.write_str("Derived")
    }
}
