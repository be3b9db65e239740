//! Moves memory in and out of candle tensors, which keep their identity meanwhile.
//!
//! # Note: released weights
//!
//! Models hold clones of a weight's tensor, so its memory cannot simply be freed: a matmul on an emptied f32 buffer
//! would read out of bounds. A released weight holds an empty buffer of type `F4` instead. No op takes that type, so
//! every use is an error.

#[cfg(feature = "cuda")]
mod window;

use candle_core::op::BackpropOp;
use candle_core::{CpuStorage, CudaStorage, DType, Device, InplaceOp1, Layout, Result, Shape, Storage, Tensor, bail};
use parking_lot::Mutex;

struct Swap(Mutex<Storage>);

impl InplaceOp1 for Swap {
    fn name(&self) -> &'static str {
        "swap-storage"
    }

    fn cpu_fwd(&self, storage: &mut CpuStorage, _: &Layout) -> Result<()> {
        let Storage::Cpu(other) = &mut *self.0.lock() else { bail!("a CPU tensor cannot take GPU memory") };
        std::mem::swap(storage, other);
        Ok(())
    }

    fn cuda_fwd(&self, storage: &mut CudaStorage, _: &Layout) -> Result<()> {
        let Storage::Cuda(other) = &mut *self.0.lock() else { bail!("a GPU tensor cannot take CPU memory") };
        std::mem::swap(storage, other);
        Ok(())
    }
}

/// Gives `tensor`, and every view of it, this storage, and returns the one that it had.
fn swap(tensor: &Tensor, storage: Storage) -> Result<Storage> {
    let swap = Swap(Mutex::new(storage));
    tensor.inplace_op1(&swap)?;
    Ok(swap.0.into_inner())
}

fn released(device: &Device) -> Result<Storage> {
    match device {
        Device::Cpu => Ok(Storage::Cpu(CpuStorage::F4(Vec::new()))),
        #[cfg(feature = "cuda")]
        Device::Cuda(device) => window::released(device),
        _ => bail!("candle-zero runs on the CPU and, with its `cuda` feature, on CUDA; not on {:?}", device.location()),
    }
}

/// Takes the memory of a tensor that nothing else uses and that covers its whole storage.
pub(crate) fn take(tensor: Tensor) -> Result<Storage> {
    let starts_its_storage = tensor.layout().contiguous_offsets().is_some_and(|(start, _)| start == 0);
    let tensor = if starts_its_storage { tensor } else { tensor.force_contiguous()? };
    swap(&tensor, released(tensor.device())?)
}

/// A weight that has a shape and a type, but no memory yet.
pub(crate) fn released_weight(shape: Shape, dtype: DType, device: &Device, trainable: bool) -> Result<Tensor> {
    let tensor = Tensor::from_storage(
        take(candle_zero_kernels::empty(1, dtype, device)?)?,
        shape,
        BackpropOp::none(),
        trainable,
    );
    swap(&tensor, released(device)?)?;
    Ok(tensor)
}

/// A weight that has memory until this is dropped.
pub(crate) struct Attached {
    weight: Tensor,
    released: Option<Storage>,
    /// The view that the weight's storage is a window of, if it is one.
    window_of: Option<Tensor>,
}

impl Attached {
    /// On CUDA the weight becomes a window of `values`. CPU storage is a `Vec`, which must own its memory: a copy.
    pub fn new(weight: &Tensor, values: &Tensor) -> Result<Self> {
        let (storage, window_of) = match values.device() {
            #[cfg(feature = "cuda")]
            Device::Cuda(device) => (window::open(device, values)?, Some(values.clone())),
            _ => (take(values.force_contiguous()?)?, None),
        };
        Ok(Self { weight: weight.clone(), released: Some(swap(weight, storage)?), window_of })
    }
}

impl Drop for Attached {
    fn drop(&mut self) {
        let storage = self.released.take().and_then(|released| swap(&self.weight, released).ok());
        match (storage, self.window_of.take()) {
            #[cfg(feature = "cuda")]
            (Some(window), Some(_)) => window::close(window),
            _ => {}
        }
    }
}
