//! A constant that tensors are multiplied by.

use std::sync::{Arc, OnceLock};

use candle_core::{DType, Result, Tensor};
use candle_zero_kernels as kernels;

/// It goes to the device once.
#[derive(Clone, Debug)]
pub(crate) struct Factor {
    value: f32,
    on_device: Arc<OnceLock<Tensor>>,
}

impl Factor {
    pub fn new(value: f32) -> Self {
        Self { value, on_device: Arc::default() }
    }

    pub fn is_one(&self) -> bool {
        self.value == 1.0
    }

    /// The product with the contiguous `x`, which is `x` itself if that changes nothing.
    pub fn times(&self, x: Tensor) -> Result<Tensor> {
        if self.is_one() { Ok(x) } else { self.times_as(&x, x.dtype()) }
    }

    /// The product as a new tensor of this type.
    pub fn times_as(&self, x: &Tensor, dtype: DType) -> Result<Tensor> {
        let value = self.on_device.get().cloned().map_or_else(|| Tensor::new(&[self.value], x.device()), Ok)?;
        kernels::converted(x, Some(self.on_device.get_or_init(|| value)), dtype)
    }
}
