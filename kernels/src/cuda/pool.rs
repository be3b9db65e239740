//! Each GPU's one memory pool: its limit, its peak and what is left beside it.
#![allow(unsafe_code)]

use std::collections::BTreeMap;
use std::sync::Arc;

use candle_core::cuda::cudarc::driver::sys::{self, CUdevice_attribute, CUmemPool_attribute, CUmemoryPool, CUresult};
use candle_core::cuda::cudarc::driver::{CudaContext, DriverError, result};
use candle_core::cuda::{CudaError, WrapErr};
use candle_core::{Device, Error, Result};
use parking_lot::Mutex;

#[derive(Default)]
struct Users {
    /// With a limit, the GPU's pool is one that we made; without, the driver's own.
    limit: Option<u64>,
    holds: usize,
}

/// By the GPU's ordinal. It is locked for every use of a pool's handle, so that none is destroyed meanwhile.
static USERS: Mutex<BTreeMap<usize, Users>> = Mutex::new(BTreeMap::new());

/// The pool that a GPU allocates from now.
struct Pool(CUmemoryPool);

impl Pool {
    fn of(context: &CudaContext) -> Result<Self> {
        context.bind_to_thread().w()?;
        // SAFETY: the handle comes from a live context.
        unsafe { result::device::get_mem_pool(context.cu_device()) }.map(Self).w()
    }

    fn bytes(&self, attribute: CUmemPool_attribute) -> Result<u64> {
        let mut bytes = 0u64;
        // SAFETY: the pool is live while `USERS` is locked, and its attributes that count bytes are u64s.
        unsafe { result::mem_pool::get_attribute(self.0, attribute, (&raw mut bytes).cast()) }.w()?;
        Ok(bytes)
    }

    fn keep_what_is_freed(&self) -> Result<()> {
        let (attribute, mut threshold) = (CUmemPool_attribute::CU_MEMPOOL_ATTR_RELEASE_THRESHOLD, u64::MAX);
        // SAFETY: the pool is live while `USERS` is locked, and this attribute is a u64.
        unsafe { result::mem_pool::set_attribute(self.0, attribute, (&raw mut threshold).cast()) }.w()
    }
}

fn context(device: &Device) -> Result<Arc<CudaContext>> {
    Ok(device.as_cuda_device()?.cuda_stream().context().clone())
}

fn with_pool<T>(device: &Device, work: impl FnOnce(&Pool) -> Result<T>) -> Result<T> {
    let _users = USERS.lock();
    work(&Pool::of(&*context(device)?)?)
}

pub(super) fn keep_what_is_freed(device: &Device) -> Result<()> {
    with_pool(device, Pool::keep_what_is_freed)
}

/// From now on the GPU's pool cannot grow past `bytes`. Needs CUDA 12.2.
///
/// A pool's limit is fixed when it is made. So a GPU that has a limit already, or whose pool is held, keeps its pool,
/// limit and peak, with a notice if `bytes` is not that limit.
pub fn limit_memory(device: &Device, bytes: u64) -> Result<()> {
    let (context, mut all) = (context(device)?, USERS.lock());
    let users = all.entry(context.ordinal()).or_default();
    if users.limit.is_some() || users.holds > 0 {
        if users.limit != Some(bytes) {
            let kept = users.limit.map_or("no limit".to_owned(), |limit| format!("a limit of {limit} bytes"));
            tracing::warn!(
                "the memory limit of {bytes} bytes has no effect: the engines on GPU {} share one pool, which the \
                 first of them gave {kept}",
                context.ordinal()
            );
        }
        return Ok(());
    }
    // SAFETY: all of the struct's fields are integers, pointers or enums with a variant for 0, which is its default.
    let mut properties: sys::CUmemPoolProps = unsafe { std::mem::zeroed() };
    properties.allocType = sys::CUmemAllocationType::CU_MEM_ALLOCATION_TYPE_PINNED;
    // A location's fields have other names in other versions of CUDA, but are always these two integers.
    let location = [sys::CUmemLocationType::CU_MEM_LOCATION_TYPE_DEVICE as i32, context.ordinal() as i32];
    // SAFETY: as said, and `transmute` checks the size.
    properties.location = unsafe { std::mem::transmute::<[i32; 2], sys::CUmemLocation>(location) };
    properties.maxSize = bytes as usize;
    let unlimited = Pool::of(&context)?;
    // What earlier work has freed goes back to the driver, since the new pool could not use it.
    context.synchronize().w()?;
    // SAFETY: both pools are live, the properties are valid, and the device is the context's.
    unsafe {
        result::mem_pool::trim_to(unlimited.0, 0)
            .and_then(|()| result::mem_pool::create(&properties))
            .and_then(|limited| result::device::set_mem_pool(context.cu_device(), limited))
    }
    .w()?;
    users.limit = Some(bytes);
    Pool::of(&context)?.keep_what_is_freed()
}

/// Keeps a GPU's pool, with its limit and its peak, as it is. The limit ends with the last hold.
pub struct PoolHold(Arc<CudaContext>);

impl PoolHold {
    /// `None` unless `device` is a GPU.
    pub fn of(device: &Device) -> Option<Self> {
        let context = context(device).ok()?;
        USERS.lock().entry(context.ordinal()).or_default().holds += 1;
        Some(Self(context))
    }
}

impl Drop for PoolHold {
    fn drop(&mut self) {
        let mut all = USERS.lock();
        let users = all.entry(self.0.ordinal()).or_default();
        users.holds -= 1;
        if users.holds == 0
            && let (Some(_), Ok(limited)) = (users.limit.take(), Pool::of(&self.0))
        {
            // SAFETY: `limit_memory` made this pool, and `USERS` is locked. The driver goes back to its own pool, and
            // keeps this one's memory until the last tensor in it has been freed.
            self.0.record_err(unsafe { result::mem_pool::destroy(limited.0) });
        }
    }
}

/// The most that the GPU's memory pool has ever taken from the driver: all tensors and workspaces, and the gaps
/// between them. `nvidia-smi` shows this plus the CUDA context.
pub fn peak_bytes(device: &Device) -> Result<u64> {
    with_pool(device, |pool| pool.bytes(CUmemPool_attribute::CU_MEMPOOL_ATTR_RESERVED_MEM_HIGH))
}

/// What new tensors could take of the GPU now, whatever the pool's limit. `None` if its memory is the host's: the driver
/// then counts the page cache as taken.
pub fn free_bytes(device: &Device) -> Result<Option<u64>> {
    let context = context(device)?;
    if context.attribute(CUdevice_attribute::CU_DEVICE_ATTRIBUTE_INTEGRATED).w()? != 0 {
        return Ok(None);
    }
    with_pool(device, |pool| {
        let reserved = pool.bytes(CUmemPool_attribute::CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT)?;
        let used = pool.bytes(CUmemPool_attribute::CU_MEMPOOL_ATTR_USED_MEM_CURRENT)?;
        Ok(Some(context.mem_get_info().w()?.0 as u64 + reserved.saturating_sub(used)))
    })
}

/// Whether the cause of `error` is that the GPU, or its pool under a limit, had no memory left.
pub fn is_out_of_memory(error: &Error) -> bool {
    match error {
        Error::WithBacktrace { inner, .. } | Error::Context { inner, .. } | Error::WithPath { inner, .. } => {
            is_out_of_memory(inner)
        }
        Error::WrappedContext { wrapped, .. } => wrapped.downcast_ref().is_some_and(is_out_of_memory),
        Error::Cuda(cause) => matches!(
            cause.downcast_ref::<CudaError>(),
            Some(CudaError::Cuda(DriverError(code)) | CudaError::Load { cuda: DriverError(code), .. })
                if *code == CUresult::CUDA_ERROR_OUT_OF_MEMORY
        ),
        _ => false,
    }
}
