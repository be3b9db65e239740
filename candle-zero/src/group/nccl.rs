//! Collectives between GPUs, over NCCL's C interface: cudarc's safe one has no in-place gather and no error polling.
//!
//! Collectives run on a stream of their own. An event makes it wait for the compute stream's work so far, and
//! [`Pending::wait`] makes the compute stream wait for the collective. Buffers are freed in the compute stream's
//! order, and only after that wait.
#![allow(unsafe_code)]

use std::collections::VecDeque;
use std::ffi::{CStr, c_char, c_int, c_void};
use std::sync::{Arc, Weak, mpsc};
use std::time::{Duration, Instant};

use candle_core::cuda::WrapErr;
use candle_core::cuda::cudarc::driver::{CudaContext, CudaEvent, CudaStream};
use candle_core::cuda::cudarc::nccl::sys::{self, ncclDataType_t, ncclResult_t};
use candle_core::{CudaDevice, DType, Error, Result, Tensor, bail};
use candle_zero_kernels::cuda::address;
use candle_zero_kernels::profile::{self, Kind};
use parking_lot::Mutex;

use super::{Call, Collective, Operation, Pending, SAME_ORDER};

/// How long no collective may finish before the run is given up; PyTorch's default.
const TIMEOUT: Duration = Duration::from_secs(600);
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
    // SAFETY: NCCL returns a static C string for every result code.
    let reason = unsafe { CStr::from_ptr(sys::ncclGetErrorString(result)) }.to_string_lossy();
    Err(Error::Msg(format!("NCCL failed {action}: {reason}")))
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

struct State {
    /// The whole run's communicator and those split from it, or why they were given up.
    communicators: std::result::Result<Vec<Communicator>, String>,
    unfinished: VecDeque<(Arc<CudaEvent>, String)>,
    last_progress: Instant,
}

impl State {
    /// Aborts on a failure or a stall, which frees a host that waits for the device.
    fn inspect(&mut self) {
        while self.unfinished.pop_front_if(|(done, _)| done.is_complete()).is_some() {
            self.last_progress = Instant::now();
        }
        let (Ok(communicators), Some((_, subject))) = (&self.communicators, self.unfinished.front()) else { return };
        let healthy = communicators.iter().try_for_each(|communicator| {
            let mut status = ncclResult_t::ncclSuccess;
            // SAFETY: the communicator is live, and `status` is a valid place for the result.
            unsafe { sys::ncclCommGetAsyncError(communicator.0, &mut status) };
            checked(status, &format!("on {subject}"))
        });
        if let Err(error) = healthy {
            self.communicators = Err(error.to_string());
        } else if self.last_progress.elapsed() > TIMEOUT {
            self.communicators =
                Err(format!("the other ranks did not come for {subject} in {TIMEOUT:?}: {SAME_ORDER}"));
        }
    }
}

/// What all of a rank's groups share.
struct Shared {
    compute: Arc<CudaStream>,
    stream: Arc<CudaStream>,
    state: Arc<Mutex<State>>,
}

pub(super) struct Nccl {
    shared: Arc<Shared>,
    communicator: usize,
}

impl Nccl {
    /// Blocks until all ranks have come.
    pub fn connect(id: UniqueId, rank: usize, size: usize, device: &CudaDevice) -> Result<Arc<Self>> {
        let compute = device.cuda_stream();
        let stream = compute.context().new_stream_with_priority(STREAM_PRIORITY).w()?;
        let (id, mut handle) = (sys::ncclUniqueId { internal: id.map(|byte| byte as c_char) }, std::ptr::null_mut());
        // SAFETY: `handle` is a valid place for the result, and making the stream bound the context to this thread.
        let joined = unsafe { sys::ncclCommInitRank(&mut handle, size as c_int, id, rank as c_int) };
        checked(joined, "to connect the ranks")?;
        let state = State {
            communicators: Ok(vec![Communicator(handle)]),
            unfinished: VecDeque::new(),
            last_progress: Instant::now(),
        };
        let state = Arc::new(Mutex::new(state));
        let (watched, context) = (Arc::downgrade(&state), compute.context().clone());
        std::thread::Builder::new().name("NCCL watchdog".to_owned()).spawn(move || watch(watched, &context))?;
        Ok(Arc::new(Self { shared: Arc::new(Shared { compute, stream, state }), communicator: 0 }))
    }
}

fn watch(watched: Weak<Mutex<State>>, context: &CudaContext) {
    context.record_err(context.bind_to_thread());
    while watched.upgrade().map(|state| state.lock().inspect()).is_some() {
        std::thread::sleep(POLL);
    }
}

impl Drop for Shared {
    fn drop(&mut self) {
        let mut state = self.state.lock();
        state.inspect();
        let communicators = std::mem::replace(&mut state.communicators, Err("the group has ended".to_owned()));
        let is_idle = state.unfinished.is_empty();
        if let Ok(communicators) = communicators {
            // Either way NCCL may wait for the host's other ranks, which never come if this one leaves with an error.
            let (ended, wait) = mpsc::channel();
            _ = std::thread::Builder::new().spawn(move || {
                if is_idle {
                    communicators.into_iter().rev().for_each(Communicator::close)
                } else {
                    drop(communicators)
                }
                ended.send(())
            });
            _ = wait.recv_timeout(FAREWELL);
        }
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
            DType::BF16 => ncclDataType_t::ncclBfloat16,
            DType::F16 => ncclDataType_t::ncclFloat16,
            DType::F32 => ncclDataType_t::ncclFloat32,
            DType::F64 => ncclDataType_t::ncclFloat64,
            other => bail!("NCCL ranks cannot exchange {other:?}"),
        };
        let (send, receive) = (address(input)? as *const c_void, address(output)? as *mut c_void);
        let (count, sum) = (input.elem_count().min(output.elem_count()), sys::ncclRedOp_t::ncclSum);
        own_stream.wait(&compute.record_event(None).w()?).w()?;

        let mut state = state.lock();
        let communicator = state.communicators.as_ref().map_err(Error::msg)?[self.communicator].0;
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
        checked(launched, &format!("on {}", call.label))?;
        let done = Arc::new(own_stream.record_event(None).w()?);
        if state.unfinished.is_empty() {
            state.last_progress = Instant::now();
        }
        state.unfinished.push_back((done.clone(), call.label));
        let buffers = Buffers { compute: compute.clone(), done, _tensors: [input.clone(), output.clone()] };
        Ok(Pending(Box::new(move || {
            drop(buffers);
            Ok(())
        })))
    }

    fn split(&self, _: Call, members: &[usize]) -> Result<Arc<dyn Collective>> {
        let mut state = self.shared.state.lock();
        let communicators = state.communicators.as_mut().map_err(Error::msg)?;
        let (parent, color, mut handle) =
            (communicators[self.communicator].0, members[0] as c_int, std::ptr::null_mut());
        // SAFETY: the parent is live, locked and idle, and `handle` is a valid place for the result. Equal keys keep
        // the ranks' order, and no configuration means the parent's.
        let split = unsafe { sys::ncclCommSplit(parent, color, 0, &mut handle, std::ptr::null_mut()) };
        checked(split, "to form a sub-group")?;
        communicators.push(Communicator(handle));
        Ok(Arc::new(Self { shared: self.shared.clone(), communicator: communicators.len() - 1 }))
    }

    fn check(&self) -> Result<()> {
        self.shared.state.lock().communicators.as_ref().map(drop).map_err(Error::msg)
    }
}
