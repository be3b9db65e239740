//! Gives a model that starts from random weights the initial values that transformers would.

use candle_core::{DType, Device, Result, Shape, Tensor};
use candle_zero_nn::var_builder::SimpleBackend;
use candle_zero_nn::{Init, VarBuilder};

struct Redrawn<F> {
    inner: VarBuilder<'static>,
    std_of: F,
}

/// `vb`, with each matrix drawn from a normal distribution of deviation `std_of(name, columns)`, and biases at zero.
pub(super) fn with_deviation(
    vb: VarBuilder<'static>,
    std_of: impl Fn(&str, usize) -> f64 + Send + Sync + 'static,
) -> VarBuilder<'static> {
    let (dtype, device) = (vb.dtype(), vb.device().clone());
    VarBuilder::from_backend(Box::new(Redrawn { inner: vb, std_of }), dtype, device)
}

impl<F: Fn(&str, usize) -> f64 + Send + Sync> SimpleBackend for Redrawn<F> {
    fn get(&self, shape: Shape, name: &str, init: Init, dtype: DType, _: &Device) -> Result<Tensor> {
        let init = match *shape.dims() {
            [_, columns] => Init::Randn { mean: 0.0, stdev: (self.std_of)(name, columns) },
            _ if name.ends_with(".bias") => Init::Const(0.0),
            _ => init,
        };
        self.inner.get_with_hints_dtype(shape, name, init, dtype)
    }

    fn get_unchecked(&self, name: &str, dtype: DType, _: &Device) -> Result<Tensor> {
        self.inner.get_unchecked_dtype(name, dtype)
    }

    fn contains_tensor(&self, name: &str) -> bool {
        self.inner.contains_tensor(name)
    }
}
