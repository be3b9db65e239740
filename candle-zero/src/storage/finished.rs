//! Lets a custom op return a tensor that exists already, without a copy.

use candle_core::{CpuStorage, CudaStorage, DType, Error, Result, Shape, Storage, Tensor};
use parking_lot::Mutex;

/// A result that was computed before its op runs.
pub(crate) struct Finished {
    storage: Mutex<Option<Storage>>,
    shape: Shape,
}

impl Finished {
    pub fn new(tensor: Tensor) -> Result<Self> {
        Ok(Self { shape: tensor.shape().clone(), storage: Mutex::new(Some(super::take(tensor)?)) })
    }

    /// An f32 scalar on the device of `beside`, whose value nothing reads.
    pub fn scalar(beside: &Tensor) -> Result<Self> {
        Self::new(candle_zero_kernels::empty((), DType::F32, beside.device())?)
    }

    pub fn cpu(&self) -> Result<(CpuStorage, Shape)> {
        match self.storage.lock().take() {
            Some(Storage::Cpu(storage)) => Ok((storage, self.shape.clone())),
            _ => Err(wrong_device()),
        }
    }

    pub fn cuda(&self) -> Result<(CudaStorage, Shape)> {
        match self.storage.lock().take() {
            Some(Storage::Cuda(storage)) => Ok((storage, self.shape.clone())),
            _ => Err(wrong_device()),
        }
    }
}

fn wrong_device() -> Error {
    Error::Msg("a unit's outputs must be on the engine's device".to_owned())
}
