//! Collectives between GPUs, over NCCL's C interface: cudarc's safe one has no in-place gather and no error polling.
//!
//! Collectives run on a stream of their own. An event makes it wait for the compute stream's work so far, and
//! [`Pending::wait`] makes the compute stream wait for the collective. Buffers are freed in the compute stream's
//! order, and only after that wait. All of a rank's communicators share the stream: NCCL's kernels wait for their
//! peers, so two of them that ran side by side in another order on another GPU could deadlock.
//!
//! NCCL forbids aborting a communicator while a call on it is under way. So a call that blocks on the host is timed
//! and reported by the [`Monitor`], which takes none of the locks here, and it is for the program to end the process.
#![allow(unsafe_code)]

use std::collections::VecDeque;
use std::ffi::{CStr, c_char, c_int, c_void};
use std::sync::{Arc, Weak, mpsc};
use std::time::Duration;

use candle_core::cuda::WrapErr;
use candle_core::cuda::cudarc::driver::{CudaContext, CudaEvent, CudaStream};
use candle_core::cuda::cudarc::nccl::sys::{self, ncclDataType_t, ncclResult_t};
use candle_core::{CudaDevice, DType, Error, Result, Tensor, bail};
use candle_zero_kernels::cuda::address;
use candle_zero_kernels::profile::{self, Kind};
use parking_lot::{Mutex, MutexGuard};

use super::monitor::Monitor;
use super::{Call, Collective, Operation, Pending};

/// How long a rank that has finished waits for the others to close their connections.
const FAREWELL: Duration = Duration::from_secs(5);
const POLL: Duration = Duration::from_millis(200);
/// Lower is more urgent: a gather must not queue behind the GEMMs that it is meant to overlap.
const STREAM_PRIORITY: i32 = -1;

pub(super) type UniqueId = [u8; 128];

fn checked(result: ncclResult_t, action: &str) -> Result<()> {
    if result == ncclResult_t::ncclSuccess {
        return Ok(());
    }
    // SAFETY: NCCL returns a static C string for every result code, and another for its last error, for which it needs no
    // communicator.
    let [reason, last_error] = unsafe {
        [sys::ncclGetErrorString(result), sys::ncclGetLastError(std::ptr::null_mut())]
            .map(|text| CStr::from_ptr(text).to_string_lossy())
    };
    // Some of the fixed texts end with advice in brackets, which would be there twice.
    let reason = reason.split(" (").next().unwrap_or_default();
    let detail =
        if last_error.trim().is_empty() { String::new() } else { format!(". Its last error: {}", last_error.trim()) };
    Err(Error::Msg(format!("NCCL failed {action}: {reason}{detail}. Run with NCCL_DEBUG=WARN to see more")))
}

pub(super) fn unique_id() -> Result<UniqueId> {
    let mut id = sys::ncclUniqueId { internal: [0; 128] };
    // SAFETY: `id` is a valid place for the result.
    checked(unsafe { sys::ncclGetUniqueId(&mut id) }, "to open a meeting point")?;
    Ok(id.internal.map(|byte| byte as u8))
}

/// A live communicator. Dropping it aborts whatever it still has under way.
struct Communicator(sys::ncclComm_t);

// SAFETY: NCCL lets any thread use a communicator, one at a time, which the mutex around it ensures.
unsafe impl Send for Communicator {}

impl Communicator {
    /// Sends what is still queued, which peers may be waiting for although this rank's kernels have finished.
    fn close(self) {
        let handle = std::mem::ManuallyDrop::new(self).0;
        // SAFETY: the handle came from `ncclCommInitRank`, and is not used again.
        unsafe { sys::ncclCommDestroy(handle) };
    }
}

impl Drop for Communicator {
    fn drop(&mut self) {
        // SAFETY: the handle came from `ncclCommInitRank`, and is not used again.
        unsafe { sys::ncclCommAbort(self.0) };
    }
}

/// Closes or aborts `communicators`. Either way NCCL may wait for the host's other ranks, which never come if this one
/// leaves with an error.
fn end(mut communicators: Vec<Communicator>, is_orderly: bool) {
    let (running, all_ended) = mpsc::channel::<()>();
    while !communicators.is_empty() {
        // All ranks close in one order. Aborts go side by side, since each may wait for the kernels of the others.
        let (batch, running) =
            (communicators.split_off(if is_orderly { 0 } else { communicators.len() - 1 }), running.clone());
        _ = std::thread::Builder::new().spawn(move || {
            batch.into_iter().rev().for_each(if is_orderly { Communicator::close } else { drop });
            drop(running);
        });
    }
    drop(running);
    _ = all_ended.recv_timeout(FAREWELL);
}

struct State {
    /// The whole run's communicator and those split from it; none once the run has failed. Locked during any call.
    communicators: Mutex<Vec<Communicator>>,
    /// The ends of the collectives under way, with their labels.
    unfinished: Mutex<VecDeque<(Arc<CudaEvent>, String)>>,
    monitor: Monitor,
}

impl State {
    /// Aborts once the run has failed, which frees a host that waits for the device.
    fn inspect(&self) {
        let oldest = {
            let mut unfinished = self.unfinished.lock();
            while unfinished.pop_front_if(|(done, _)| done.is_complete()).is_some() {
                self.monitor.finish();
            }
            unfinished.front().map(|(_, label)| label.clone())
        };
        let Some(mut communicators) = self.communicators.try_lock() else { return };
        for communicator in communicators.iter() {
            let Some(label) = &oldest else { break };
            let mut status = ncclResult_t::ncclSuccess;
            // SAFETY: the communicator is live and locked, and `status` is a valid place for the result.
            unsafe { sys::ncclCommGetAsyncError(communicator.0, &mut status) };
            _ = self.watched(status, &format!("on {label}"));
        }
        if self.monitor.watchdog.cause().is_some() {
            end(std::mem::take(&mut communicators), false);
        }
    }

    /// Fails the run unless `result` is success.
    fn watched(&self, result: ncclResult_t, action: &str) -> Result<()> {
        checked(result, action).map_err(|error| self.monitor.watchdog.fail(error))
    }

    /// The communicators, unless the run has failed.
    fn live(&self) -> Result<MutexGuard<'_, Vec<Communicator>>> {
        let communicators = self.communicators.lock();
        self.monitor.watchdog.check().map(|()| communicators)
    }
}

/// What all of a rank's groups share.
struct Shared {
    compute: Arc<CudaStream>,
    stream: Arc<CudaStream>,
    state: Arc<State>,
}

pub(super) struct Nccl {
    shared: Arc<Shared>,
    communicator: usize,
}

impl Nccl {
    /// Blocks until all ranks have come.
    pub fn connect(id: UniqueId, rank: usize, size: usize, device: &CudaDevice, monitor: Monitor) -> Result<Arc<Self>> {
        let compute = device.cuda_stream();
        let stream = compute.context().new_stream_with_priority(STREAM_PRIORITY).w()?;
        let (id, mut handle) = (sys::ncclUniqueId { internal: id.map(|byte| byte as c_char) }, std::ptr::null_mut());
        monitor.begin(Call { label: "NCCL to connect the ranks".to_owned(), ..Call::default() });
        // SAFETY: `handle` is a valid place for the result, and making the stream bound the context to this thread.
        let joined = unsafe { sys::ncclCommInitRank(&mut handle, size as c_int, id, rank as c_int) };
        checked(joined, "to connect the ranks").map_err(|error| monitor.watchdog.fail(error))?;
        monitor.finish();
        let communicators = Mutex::new(vec![Communicator(handle)]);
        let state = Arc::new(State { communicators, unfinished: Mutex::default(), monitor });
        let (watched, context) = (Arc::downgrade(&state), compute.context().clone());
        std::thread::Builder::new().name("NCCL watchdog".to_owned()).spawn(move || watch(watched, &context))?;
        Ok(Arc::new(Self { shared: Arc::new(Shared { compute, stream, state }), communicator: 0 }))
    }
}

fn watch(watched: Weak<State>, context: &CudaContext) {
    context.record_err(context.bind_to_thread());
    while watched.upgrade().map(|state| state.inspect()).is_some() {
        std::thread::sleep(POLL);
    }
}

impl Drop for Shared {
    fn drop(&mut self) {
        self.state.inspect();
        let is_idle = self.state.unfinished.lock().is_empty();
        end(
            std::mem::take(&mut self.state.communicators.lock()),
            is_idle && self.state.monitor.watchdog.cause().is_none(),
        );
    }
}

/// Keeps a collective's buffers until the compute stream has been told to wait for it, also when an error unwinds.
struct Buffers {
    compute: Arc<CudaStream>,
    done: Arc<CudaEvent>,
    _tensors: [Tensor; 2],
}

impl Drop for Buffers {
    fn drop(&mut self) {
        self.compute.context().record_err(self.compute.wait(&self.done));
    }
}

impl Collective for Nccl {
    fn start(&self, call: Call, operation: Operation, input: &Tensor, output: &Tensor) -> Result<Pending> {
        let Shared { compute, stream: own_stream, state } = &*self.shared;
        let kind = match input.dtype() {
            DType::U8 => ncclDataType_t::ncclUint8,
            DType::BF16 => ncclDataType_t::ncclBfloat16,
            DType::F16 => ncclDataType_t::ncclFloat16,
            DType::F32 => ncclDataType_t::ncclFloat32,
            DType::F64 => ncclDataType_t::ncclFloat64,
            other => bail!("NCCL ranks cannot exchange {other:?}"),
        };
        let (send, receive) = (address(input)? as *const c_void, address(output)? as *mut c_void);
        let (count, sum) = (input.elem_count().min(output.elem_count()), sys::ncclRedOp_t::ncclSum);
        own_stream.wait(&compute.record_event(None).w()?).w()?;

        let communicators = state.live()?;
        let communicator = communicators[self.communicator].0;
        state.monitor.begin(call.clone());
        let (stream, size) = (own_stream.cu_stream().cast(), input.dtype().size_in_bytes());
        // SAFETY: the communicator is live and locked. Both tensors are contiguous and of type `kind`; the smaller has
        // `count` elements and the larger as many for each rank, or they overlap as NCCL's in-place forms require (see
        // `Operation`), or an all-to-all's parts lie within them. `Buffers` keeps them allocated until the collective
        // has finished.
        let launch = || unsafe {
            match &operation {
                Operation::AllGather => sys::ncclAllGather(send, receive, count, kind, communicator, stream),
                Operation::ReduceScatter => {
                    sys::ncclReduceScatter(send, receive, count, kind, sum, communicator, stream)
                }
                Operation::AllReduce => sys::ncclAllReduce(send, receive, count, kind, sum, communicator, stream),
                Operation::AllToAll { send: sent, receive: received } => {
                    let mut results = vec![sys::ncclGroupStart()];
                    for (peer, (out, back)) in (0..).zip(sent.iter().zip(received)) {
                        if !out.is_empty() {
                            let from = send.wrapping_byte_add(out.start * size);
                            results.push(sys::ncclSend(from, out.len(), kind, peer, communicator, stream));
                        }
                        if !back.is_empty() {
                            let to = receive.wrapping_byte_add(back.start * size);
                            results.push(sys::ncclRecv(to, back.len(), kind, peer, communicator, stream));
                        }
                    }
                    let ended = sys::ncclGroupEnd();
                    results.into_iter().find(|result| *result != ncclResult_t::ncclSuccess).unwrap_or(ended)
                }
            }
        };
        let launched = profile::in_stream(own_stream, Kind::Collective, call.name(), launch);
        state.watched(launched, &format!("on {}", call.label))?;
        let done = Arc::new(own_stream.record_event(None).w()?);
        state.unfinished.lock().push_back((done.clone(), call.label));
        let buffers = Buffers { compute: compute.clone(), done, _tensors: [input.clone(), output.clone()] };
        Ok(Pending(Box::new(move || {
            drop(buffers);
            Ok(())
        })))
    }

    fn split(&self, call: Call, members: &[usize]) -> Result<Arc<dyn Collective>> {
        let state = &self.shared.state;
        let mut communicators = state.live()?;
        state.monitor.begin(call);
        let (parent, color, mut handle) =
            (communicators[self.communicator].0, members[0] as c_int, std::ptr::null_mut());
        // SAFETY: the parent is live, locked and idle, and `handle` is a valid place for the result. Equal keys keep
        // the ranks' order, and no configuration means the parent's.
        let split = unsafe { sys::ncclCommSplit(parent, color, 0, &mut handle, std::ptr::null_mut()) };
        state.watched(split, "to form a sub-group")?;
        state.monitor.finish();
        communicators.push(Communicator(handle));
        Ok(Arc::new(Self { shared: self.shared.clone(), communicator: communicators.len() - 1 }))
    }

    fn check(&self) -> Result<()> {
        self.shared.state.monitor.watchdog.check()
    }
}
