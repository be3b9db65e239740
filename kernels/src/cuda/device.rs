//! Devices, their memory pools and the addresses of tensors.
#![allow(unsafe_code)]

use candle_core::cuda::cudarc::driver::sys::{self, CUmemPool_attribute, CUmemoryPool};
use candle_core::cuda::cudarc::driver::{CudaContext, CudaSlice, DevicePtr, result};
use candle_core::cuda::{CudaStorageSlice, WrapErr};
use candle_core::{DType, Device, Result, Shape, Storage, Tensor, bail};

use crate::check;

/// The number of GPUs: 0 if the driver finds none or cannot start.
pub fn device_count() -> usize {
    CudaContext::device_count().map_or(0, |count| count as usize)
}

/// Opens a GPU for training: on a stream of its own, with a memory pool that keeps what is freed, and without cudarc's
/// events on every allocation. Work on any other stream must be ordered with this one's by the caller's own events.
pub fn open(ordinal: usize) -> Result<Device> {
    let count = device_count();
    if ordinal >= count {
        bail!("cannot open GPU {ordinal}: the CUDA driver finds {count}")
    }
    let device = Device::new_cuda_with_stream(ordinal)?;
    // SAFETY: nothing is allocated yet, and candle runs everything of a device on its one stream.
    unsafe { device.as_cuda_device()?.disable_event_tracking() };
    keep_what_is_freed(&device)?;
    Ok(device)
}

fn keep_what_is_freed(device: &Device) -> Result<()> {
    let (pool, mut threshold) = (pool(device)?, u64::MAX);
    let attribute = CUmemPool_attribute::CU_MEMPOOL_ATTR_RELEASE_THRESHOLD;
    // SAFETY: the pool lives as long as the device, and this attribute is a u64.
    unsafe { result::mem_pool::set_attribute(pool, attribute, (&raw mut threshold).cast()) }.w()
}

/// From now on this process allocates on the GPU from a new pool, which cannot grow past `bytes`. Needs CUDA 12.2.
pub fn limit_memory(device: &Device, bytes: u64) -> Result<()> {
    let stream = device.as_cuda_device()?.cuda_stream();
    let context = stream.context();
    context.bind_to_thread().w()?;
    // SAFETY: all of the struct's fields are integers, pointers or enums with a variant for 0, which is its default.
    let mut properties: sys::CUmemPoolProps = unsafe { std::mem::zeroed() };
    properties.allocType = sys::CUmemAllocationType::CU_MEM_ALLOCATION_TYPE_PINNED;
    // A location's fields have other names in other versions of CUDA, but are always these two integers.
    let location = [sys::CUmemLocationType::CU_MEM_LOCATION_TYPE_DEVICE as i32, context.ordinal() as i32];
    // SAFETY: as said, and `transmute` checks the size.
    properties.location = unsafe { std::mem::transmute::<[i32; 2], sys::CUmemLocation>(location) };
    properties.maxSize = bytes as usize;
    // SAFETY: the properties are valid, the device is the context's, and the pool is never destroyed.
    unsafe {
        result::mem_pool::create(&properties).and_then(|pool| result::device::set_mem_pool(context.cu_device(), pool))
    }
    .w()?;
    keep_what_is_freed(device)
}

/// The first GPU's memory, if there is a GPU. It makes no context.
pub fn total_bytes() -> Option<u64> {
    let device = result::init().and_then(|()| result::device::get(0)).ok()?;
    // SAFETY: the driver has just given the handle.
    unsafe { result::device::total_mem(device) }.ok().map(|bytes| bytes as u64)
}

/// The most that the GPU's memory pool has ever taken from the driver: all tensors and workspaces, and the gaps
/// between them. `nvidia-smi` shows this plus the CUDA context.
pub fn peak_bytes(device: &Device) -> Result<u64> {
    let (pool, mut bytes) = (pool(device)?, 0u64);
    let attribute = CUmemPool_attribute::CU_MEMPOOL_ATTR_RESERVED_MEM_HIGH;
    // SAFETY: the pool lives as long as the device, and this attribute is a u64.
    unsafe { result::mem_pool::get_attribute(pool, attribute, (&raw mut bytes).cast()) }.w()?;
    Ok(bytes)
}

fn pool(device: &Device) -> Result<CUmemoryPool> {
    let stream = device.as_cuda_device()?.cuda_stream();
    stream.context().bind_to_thread().w()?;
    // SAFETY: the handle comes from a live context.
    unsafe { result::device::get_mem_pool(stream.context().cu_device()) }.w()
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
