//! Devices, and the addresses of tensors.
#![allow(unsafe_code)]

use std::ffi::CStr;

use candle_core::cuda::cudarc::cublas::sys::cublasSetWorkspace_v2;
use candle_core::cuda::cudarc::driver::{CudaContext, CudaSlice, DevicePtr, DriverError, result, sys};
use candle_core::cuda::{CudaStorageSlice, WrapErr};
use candle_core::{DType, Device, Result, Shape, Storage, Tensor, bail};

use super::{Gpu, pool};
use crate::{check, compatibility};

/// The number of GPUs. It is 0 only if the driver says that there is none: a driver that cannot start is an error.
pub fn device_count() -> Result<usize> {
    CudaContext::device_count().map(|count| count as usize).or_else(|DriverError(code)| {
        let visible = std::env::var("CUDA_VISIBLE_DEVICES").ok();
        compatibility::check_has_no_gpu(code as u32, &format!("{code:?}"), visible.as_deref()).map(|()| 0)
    })
}

/// A GPU that this process can see.
#[derive(Clone, Debug)]
pub struct VisibleGpu {
    /// The same in every process, unlike the ordinal.
    pub uuid: u128,
    /// All of its memory.
    pub bytes: u64,
    /// The cores of its NUMA node, such as `0-15,32-47`. It is empty if the system does not say.
    pub near_cores: String,
}

/// In the order of their ordinals. It makes no context.
pub fn visible_gpus() -> Result<Vec<VisibleGpu>> {
    let describe = |ordinal: usize| {
        let (device, mut slot) = (result::device::get(ordinal as i32)?, [0u8; 32]);
        // SAFETY: the driver has just given the handle, and writes at most so many bytes of the slot's name.
        let bytes = unsafe {
            sys::cuDeviceGetPCIBusId(slot.as_mut_ptr().cast(), slot.len() as i32, device);
            result::device::total_mem(device)
        }?;
        let slot = CStr::from_bytes_until_nul(&slot).unwrap_or_default().to_string_lossy().to_lowercase();
        let near_cores = std::fs::read_to_string(format!("/sys/bus/pci/devices/{slot}/local_cpulist"));
        let uuid = u128::from_be_bytes(bytemuck::cast(result::device::get_uuid(device)?.bytes));
        Ok(VisibleGpu { uuid, bytes: bytes as u64, near_cores: near_cores.unwrap_or_default() })
    };
    (0..device_count()?).map(describe).collect::<std::result::Result<_, DriverError>>().w()
}

/// Opens a GPU for training: on a stream of its own, with a memory pool that keeps what is freed, and without cudarc's
/// events on every allocation. Work on any other stream must be ordered with this one's by the caller's own events.
///
/// It fails if the GPU cannot run this build's kernels.
pub fn open(ordinal: usize) -> Result<Device> {
    let count = device_count()?;
    if ordinal >= count {
        bail!("cannot open GPU {ordinal}: the CUDA driver finds {count}")
    }
    let device =
        Device::new_cuda_with_stream(ordinal).map_err(|error| error.context(format!("cannot open GPU {ordinal}")))?;
    // SAFETY: nothing is allocated yet, and candle runs everything of a device on its one stream.
    unsafe { device.as_cuda_device()?.disable_event_tracking() };
    Gpu::of(&device)?;
    pool::keep_what_is_freed(&device)?;
    keep_sums_whole(&device)?;
    Ok(device)
}

/// Keeps candle's own `matmul` on this device from splitting its sums, on the GPUs where cuBLAS may then leave terms out
/// (see `matmul/split.rs`). Its algorithm cannot be chosen, but it splits only if it has a workspace.
pub fn keep_sums_whole(device: &Device) -> Result<()> {
    let Device::Cuda(device) = device else { return Ok(()) };
    if !(9..=11).contains(&device.cuda_stream().context().compute_capability().w()?.0) {
        return Ok(());
    }
    // SAFETY: the handle is live, and a workspace of no bytes is never accessed.
    unsafe { cublasSetWorkspace_v2(*device.cublas_handle().handle(), std::ptr::null_mut(), 0) }.result().w()
}

/// The device address of a view's first element. It is valid for as long as the tensor keeps its storage.
pub fn address(tensor: &Tensor) -> Result<u64> {
    fn extent<T>(slice: &CudaSlice<T>) -> (u64, usize) {
        (slice.device_ptr(slice.stream()).0, slice.len())
    }
    let (storage, layout) = tensor.storage_and_layout();
    let Storage::Cuda(storage) = &*storage else { bail!("expected a tensor on a GPU, but got {tensor:?}") };
    let (base, len) = match (&storage.slice, tensor.dtype()) {
        (CudaStorageSlice::U8(slice), DType::U8) => extent(slice),
        (CudaStorageSlice::U32(slice), DType::U32) => extent(slice),
        (CudaStorageSlice::I32(slice), DType::I32) => extent(slice),
        (CudaStorageSlice::I64(slice), DType::I64) => extent(slice),
        (CudaStorageSlice::BF16(slice), DType::BF16) => extent(slice),
        (CudaStorageSlice::F16(slice), DType::F16) => extent(slice),
        (CudaStorageSlice::F32(slice), DType::F32) => extent(slice),
        (CudaStorageSlice::F64(slice), DType::F64) => extent(slice),
        _ => bail!("{tensor:?} is released, or has a type that no kernel takes"),
    };
    if tensor.elem_count() > 0 && layout.start_offset() + check::span(tensor) > len {
        bail!("{tensor:?} reaches past its storage of {len} elements")
    }
    Ok(base + (layout.start_offset() * tensor.dtype().size_in_bytes()) as u64)
}

pub(crate) fn address_or_null(tensor: Option<&Tensor>) -> Result<u64> {
    tensor.map_or(Ok(0), address)
}

pub(crate) fn uninitialised(shape: Shape, dtype: DType, device: &Device) -> Result<Tensor> {
    // SAFETY: the memory is the GPU's, and every bit pattern is a value of every element type.
    unsafe { Tensor::empty(shape, dtype, device) }
}

/// Queues a copy of `values` into the start of the contiguous u32 `buffer`, which has room for them.
pub(crate) fn overwrite(gpu: &Gpu, buffer: &Tensor, values: &[u32]) -> Result<()> {
    // SAFETY: the caller has checked the room, and the driver stages pageable memory before it returns.
    unsafe { result::memcpy_htod_async(address(buffer)?, values, gpu.stream.cu_stream()) }.w()
}
