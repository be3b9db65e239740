//! CUDA storage that points into another tensor's memory.
#![allow(unsafe_code)]

use candle_core::cuda::{CudaStorageSlice, WrapErr};
use candle_core::{CudaDevice, CudaStorage, DType, Result, Storage, Tensor, bail};

/// The storage of a released weight; see the note in `mod.rs`.
pub(crate) fn released(device: &CudaDevice) -> Result<Storage> {
    let slice = CudaStorageSlice::F4(device.cuda_stream().null().w()?);
    Ok(Storage::Cuda(CudaStorage { slice, device: device.clone() }))
}

/// Storage over the memory of the contiguous `view`. The caller keeps `view` alive, and ends with [`close`].
pub(crate) fn open(device: &CudaDevice, view: &Tensor) -> Result<Storage> {
    let (stream, address, len) = (device.cuda_stream(), candle_zero_kernels::cuda::address(view)?, view.elem_count());
    // SAFETY: `address` starts `len` elements of the view's type. `Attached`, the only caller, holds the view while
    // the window exists, and closes the window instead of dropping it, so the memory is freed once, by its owner.
    let slice = unsafe {
        match view.dtype() {
            DType::F32 => CudaStorageSlice::F32(stream.upgrade_device_ptr(address, len)),
            DType::BF16 => CudaStorageSlice::BF16(stream.upgrade_device_ptr(address, len)),
            DType::F16 => CudaStorageSlice::F16(stream.upgrade_device_ptr(address, len)),
            other => bail!("weights cannot be {other:?}"),
        }
    };
    Ok(Storage::Cuda(CudaStorage { slice, device: device.clone() }))
}

/// Ends a window without freeing the memory that it points to.
pub(crate) fn close(window: Storage) {
    match window {
        Storage::Cuda(CudaStorage { slice: CudaStorageSlice::F32(slice), .. }) => _ = slice.leak(),
        Storage::Cuda(CudaStorage { slice: CudaStorageSlice::BF16(slice), .. }) => _ = slice.leak(),
        Storage::Cuda(CudaStorage { slice: CudaStorageSlice::F16(slice), .. }) => _ = slice.leak(),
        _ => {}
    }
}
