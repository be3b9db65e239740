//! Copies between a GPU and the host, on a stream for each direction, and the pinning that makes them fast.
#![allow(unsafe_code)]

use std::sync::{Arc, Once};

use candle_core::cuda::WrapErr;
use candle_core::cuda::cudarc::driver::sys::{self, CUevent_flags};
use candle_core::cuda::cudarc::driver::{CudaContext, CudaEvent, CudaStream, DriverError, result};
use candle_core::{CudaDevice, DType, Device, Result, Tensor, bail};
use candle_zero_kernels::{self as kernels, cuda::address};
use parking_lot::Mutex;

use super::array::{with_bytes, with_bytes_mut};

const PAGE: usize = 4096;

/// Keeps host memory pinned. It must be dropped before that memory is freed.
pub(super) struct Pin {
    address: usize,
    context: Arc<CudaContext>,
}

impl Drop for Pin {
    fn drop(&mut self) {
        self.context.record_err(self.context.bind_to_thread());
        // SAFETY: `pinned` registered this address, and nothing else unregisters it.
        self.context.record_err(unsafe { sys::cuMemHostUnregister(self.address as *mut _) }.result());
    }
}

/// Zeros, pinned if the system allows. They are ordinary cached memory: the host could read write-combined memory only
/// slowly. Where they cannot be pinned, the driver copies them through a buffer of its own.
pub(super) fn pinned(len: usize, dtype: DType, context: &Arc<CudaContext>) -> Result<(Option<Pin>, Tensor)> {
    static NOTICE: Once = Once::new();
    // On pages of their own, since two registrations cannot share one.
    let size = dtype.size_in_bytes();
    let spacious = kernels::empty(len + 2 * PAGE / size, dtype, &Device::Cpu)?;
    let base = with_bytes_mut(&spacious, |bytes| Ok(bytes.as_mut_ptr() as usize))?;
    let (address, bytes) = (base.next_multiple_of(PAGE), (len * size).next_multiple_of(PAGE));
    context.bind_to_thread().w()?;
    // SAFETY: the range lies within `spacious`, whose storage the returned view keeps alive.
    let registered = unsafe { sys::cuMemHostRegister_v2(address as *mut _, bytes, 0) }.result();
    if let Err(DriverError(code)) = registered {
        NOTICE.call_once(|| {
            tracing::warn!(
                "offload goes on with slower copies: the system pins no more host memory ({code:?}). WSL 2 has a limit \
                 of its own; elsewhere, free some memory or raise `ulimit -l`"
            );
        });
    }
    let pin = registered.ok().map(|()| Pin { address, context: context.clone() });
    Ok((pin, spacious.narrow(0, (address - base) / size, len)?))
}

pub(super) struct Link {
    compute: Arc<CudaStream>,
    up: Arc<CudaStream>,
    down: Arc<CudaStream>,
    chunk_len: usize,
    /// Spare pinned chunks of the addends' type. There are never more than lanes have been under way at once.
    staging: Mutex<Vec<(Option<Pin>, Tensor)>>,
}

impl Link {
    pub fn new(device: &CudaDevice, chunk_len: usize) -> Result<Arc<Self>> {
        let compute = device.cuda_stream();
        let (up, down) = (compute.context().new_stream().w()?, compute.context().new_stream().w()?);
        Ok(Arc::new(Self { compute, up, down, chunk_len, staging: Mutex::default() }))
    }

    /// Copies that come after all that the compute stream has been given so far, allocations included.
    pub fn turn(self: &Arc<Self>) -> Result<Turn> {
        Ok(Turn { link: self.clone(), ready: Arc::new(self.compute.record_event(None).w()?) })
    }
}

#[derive(Clone)]
pub(super) struct Turn {
    link: Arc<Link>,
    ready: Arc<CudaEvent>,
}

/// Waits for all that the stream has been given. The thread sleeps rather than spins: the cores are needed for the update.
fn finish(stream: &CudaStream) -> Result<()> {
    stream.record_event(Some(CUevent_flags::CU_EVENT_BLOCKING_SYNC)).w()?.synchronize().w()
}

impl Turn {
    /// Whether the compute stream has done what comes before these copies.
    pub fn has_come(&self) -> bool {
        self.ready.is_complete()
    }

    /// Blocks until the compute stream has done what comes before these copies.
    pub fn wait(&self) -> Result<()> {
        self.link.down.wait(&self.ready).w()?;
        finish(&self.link.down)
    }

    /// Blocks until the copy has finished. If both tensors are on the GPU, whatever writes `from` must have finished.
    pub fn copy(&self, from: &Tensor, to: &Tensor) -> Result<()> {
        if (from.dtype(), from.elem_count()) != (to.dtype(), to.elem_count())
            || !from.is_contiguous()
            || !to.is_contiguous()
        {
            bail!("cannot copy {from:?} to {to:?}");
        }
        let stream = if to.device().is_cuda() { &self.link.up } else { &self.link.down };
        stream.wait(&self.ready).w()?;
        if to.device().is_cuda() && from.device().is_cuda() {
            let bytes = from.elem_count() * from.dtype().size_in_bytes();
            // SAFETY: both tensors have this many bytes, and stay borrowed until `finish` has returned.
            unsafe { result::memcpy_dtod_async(address(to)?, address(from)?, bytes, stream.cu_stream()) }.w()?;
            finish(stream)
        } else if to.device().is_cuda() {
            with_bytes(from, |bytes| {
                // SAFETY: both have this many bytes, and the host's stay locked until `finish` has returned.
                unsafe { result::memcpy_htod_async(address(to)?, bytes, stream.cu_stream()) }.w()?;
                finish(stream)
            })
        } else {
            with_bytes_mut(to, |bytes| {
                // SAFETY: as above.
                unsafe { result::memcpy_dtoh_async(bytes, address(from)?, stream.cu_stream()) }.w()?;
                finish(stream)
            })
        }
    }

    /// Gives `work` a passing copy on the host of `from`, a chunk.
    pub fn staged<T>(&self, from: &Tensor, work: impl FnOnce(&Tensor) -> Result<T>) -> Result<T> {
        let Link { staging, chunk_len, compute, .. } = &*self.link;
        let spare = staging.lock().pop();
        let buffer = spare.map_or_else(|| pinned(*chunk_len, from.dtype(), compute.context()), Ok)?;
        let values = buffer.1.narrow(0, 0, from.elem_count())?;
        let result = self.copy(from, &values).and_then(|()| work(&values));
        staging.lock().push(buffer);
        result
    }
}
