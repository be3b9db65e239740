//! The ranks of a run, and the collectives between them.

mod agreement;
mod call;
mod launcher;
mod measure;
#[cfg(any(feature = "nccl", test))]
mod meeting_point;
mod mesh;
#[cfg(any(feature = "nccl", feature = "mpi", test))]
mod monitor;
#[cfg(feature = "mpi")]
mod mpi;
#[cfg(feature = "nccl")]
mod nccl;
#[cfg(feature = "nccl")]
mod nccl_job;
mod rehearsal;
#[cfg(any(feature = "nccl", test))]
mod rendezvous;
mod threads;
#[cfg(any(feature = "nccl", test))]
mod topology;
mod traffic;
mod watchdog;

use std::sync::Arc;
use std::time::Instant;

pub(crate) use agreement::gather;
pub(crate) use call::Operation;
use call::{Call, SAME_ORDER, digest};
use candle_core::{DType, Device, Result, Tensor, bail};
use candle_zero_kernels as kernels;
use candle_zero_kernels::profile::{self, Kind};
pub use launcher::Launcher;
pub(crate) use mesh::{Grid, Mesh};
#[cfg(feature = "nccl")]
pub use nccl_job::NcclJob;
use parking_lot::Mutex;
pub(crate) use threads::STACK_BYTES;
use traffic::Traffic;
pub use watchdog::Watchdog;

/// A way for ranks to exchange flat, contiguous tensors.
///
/// # Note: when buffers may be reused
///
/// A rank's peers may still be reading its `input` after its own [`Pending::wait`] has returned. It may drop the
/// tensor at any time, but overwrites it only after a later collective that every rank enters with nothing pending.
/// [`Group::sum`] at the start of each update is that collective.
///
/// # Note: the order of several groups
///
/// Between processes, the collectives of all of a rank's groups run one after another. So any two ranks must start
/// those that they have in common in the same order, as they do when they run the same program.
trait Collective: Send + Sync {
    /// Starts `operation` and returns at once.
    fn start(&self, call: Call, operation: Operation, input: &Tensor, output: &Tensor) -> Result<Pending>;

    /// The connection between `members`, which are ranks of this one. All ranks call it, with nothing under way.
    fn split(&self, call: Call, members: &[usize]) -> Result<Arc<dyn Collective>>;

    /// Whether a collective reads its input only when those that were started before it have finished.
    fn runs_in_order(&self) -> bool {
        true
    }

    /// Whether the other ranks are only imagined.
    fn is_rehearsal(&self) -> bool {
        false
    }

    /// Fails if a collective that was waited for did not succeed.
    fn check(&self) -> Result<()>;
}

/// A collective under way. It keeps its tensors alive.
pub(crate) struct Pending(Box<dyn FnOnce() -> Result<()> + Send>);

impl Pending {
    pub fn ready() -> Self {
        Self(Box::new(|| Ok(())))
    }

    /// Makes the result visible to the work that follows. On CUDA it orders streams, and the host goes on.
    pub fn wait(self) -> Result<()> {
        (self.0)()
    }
}

/// One rank's view of a run: its number, its device, and its connection to the others.
#[derive(Clone)]
pub struct Group {
    rank: usize,
    size: usize,
    device: Device,
    peers: Option<Arc<dyn Collective>>,
    last_call: Arc<Mutex<Call>>,
    traffic: Arc<Mutex<Traffic>>,
}

impl Group {
    /// A run with one rank.
    pub fn single(device: &Device) -> Self {
        // The caller may have opened the GPU through candle.
        #[cfg(feature = "cuda")]
        if let Err(error) = kernels::cuda::keep_sums_whole(device) {
            tracing::warn!("cuBLAS may leave terms out of candle's long matrix products: {error}");
        }
        let (last_call, traffic) = Default::default();
        Self { rank: 0, size: 1, device: device.clone(), peers: None, last_call, traffic }
    }

    fn connected(rank: usize, size: usize, device: &Device, peers: Arc<dyn Collective>) -> Self {
        Self { rank, size, peers: (size > 1).then_some(peers), ..Self::single(device) }
    }

    /// Runs `work` on `ranks` CPU ranks, each a thread of this process, and returns their results in rank order.
    ///
    /// If a rank fails or panics, the others' collectives fail too, and the first cause is returned.
    pub fn threads<T: Send>(ranks: usize, work: impl Fn(Group) -> Result<T> + Sync) -> Result<Vec<T>> {
        Self::watched_threads(ranks, &Watchdog::default(), work)
    }

    /// [`threads`](Self::threads) with another timeout, or with a way to fail the run from outside.
    pub fn watched_threads<T: Send>(
        ranks: usize,
        watchdog: &Watchdog,
        work: impl Fn(Group) -> Result<T> + Sync,
    ) -> Result<Vec<T>> {
        threads::run(ranks, watchdog, |group| work(group).map_err(crate::error::explain))
    }

    /// The rank that `torchrun`, `mpirun`, `srun` or an `NcclJob` started this process as, once all ranks have come; in
    /// any other process, a single rank. It is on a GPU if there is one, and a CUDA driver that cannot start is an error.
    /// [`Launcher::connect`] gives more choice.
    pub fn from_env() -> Result<Self> {
        #[cfg(feature = "cuda")]
        let on_gpu = kernels::cuda::device_count()? > 0;
        #[cfg(feature = "cuda")]
        if !on_gpu {
            tracing::warn!("this rank computes on the CPU: the CUDA driver finds no GPU");
        }
        #[cfg(not(feature = "cuda"))]
        let on_gpu = false;
        match Launcher::from_env()?.filter(|launcher| launcher.size > 1) {
            Some(launcher) => launcher.connect(on_gpu, &Watchdog::default()),
            #[cfg(feature = "cuda")]
            None if on_gpu => Ok(Self::single(&kernels::cuda::open(0)?)),
            None => Ok(Self::single(&Device::Cpu)),
        }
    }

    /// This rank's number, from 0.
    pub fn rank(&self) -> usize {
        self.rank
    }

    /// The number of ranks.
    pub fn size(&self) -> usize {
        self.size
    }

    /// The device that this rank computes on.
    pub fn device(&self) -> &Device {
        &self.device
    }

    pub(crate) fn is_rehearsal(&self) -> bool {
        self.peers.as_ref().is_some_and(|peers| peers.is_rehearsal())
    }

    /// The bytes that this rank's collectives have sent, counted as a ring sends them.
    pub fn bytes_sent(&self) -> u64 {
        self.traffic.lock().bytes_sent
    }

    /// For benchmarks of overlap: from now on, this CPU rank's collectives finish one after another, no sooner than a
    /// link of this speed would carry them. The wait takes no processor time.
    #[doc(hidden)]
    pub fn slow_down(&self, bytes_per_second: f64) -> Result<()> {
        if self.peers.is_none() || !self.device.is_cpu() || !bytes_per_second.is_normal() || bytes_per_second < 1.0 {
            bail!("collectives can be slowed between several CPU ranks, to at least a byte a second");
        }
        self.traffic.lock().slow_link = Some((bytes_per_second, Instant::now()));
        Ok(())
    }

    /// The sums of all ranks' `values`, the same on each. Every rank must call it, with equally many values.
    pub fn sum(&self, values: &[f64]) -> Result<Vec<f64>> {
        let Some(peers) = &self.peers else { return Ok(values.to_vec()) };
        let (last_call, balance) = (self.last_call.lock().clone(), self.traffic.lock().balance);
        // The digest's top bits, which an f64 holds exactly.
        let history = (last_call.history >> 24) as f64;
        let checks = self.in_own_place(history).into_iter().chain([f64::from(balance)]);
        let tensor = Tensor::from_iter(checks.chain(values.iter().copied()), &self.device)?;
        self.start(Operation::AllReduce, "the step's totals", &tensor, &tensor)?.wait()?;
        let mut checks = tensor.to_vec1::<f64>()?;
        peers.check()?;
        let sums = checks.split_off(self.size + 1);
        if peers.is_rehearsal() {
            return Ok(sums);
        }
        if let Some(other) = checks[..self.size].iter().position(|&other| other != history) {
            bail!("ranks {} and {other} issued different collectives: {SAME_ORDER}", self.rank);
        }
        let has_all_ranks = last_call.group == Call::default().group;
        if has_all_ranks && checks[self.size] as u64 as u32 != 0 {
            bail!("the ranks of a sub-group issued different collectives: {SAME_ORDER}");
        }
        Ok(sums)
    }

    /// Values whose [`sum`](Self::sum) is every rank's `value`.
    fn in_own_place(&self, value: f64) -> Vec<f64> {
        (0..self.size).map(|rank| if rank == self.rank { value } else { 0.0 }).collect()
    }

    /// The largest of all ranks' `value`s. Every rank must call it.
    pub fn max(&self, value: f64) -> Result<f64> {
        let present = if self.is_rehearsal() { 1 } else { self.size };
        Ok(self.sum(&self.in_own_place(value))?.into_iter().take(present).fold(f64::NEG_INFINITY, f64::max))
    }

    /// The group of the ranks that have the same `color` as this one, in their order here. Every rank must call it.
    ///
    /// A failure in either group fails both, and they count their bytes together.
    pub(crate) fn split(&self, color: impl Fn(usize) -> usize) -> Result<Group> {
        // It leaves nothing under way.
        self.sum(&[])?;
        let members: Vec<usize> = (0..self.size).filter(|&rank| color(rank) == color(self.rank)).collect();
        let Some(peers) = self.peers.as_ref().filter(|_| members.len() < self.size) else { return Ok(self.clone()) };
        let call = self.next_call("the forming of sub-groups".to_owned());
        let first = Call { group: digest((call.group, call.number, members[0])), ..Call::default() };
        let rank = members.partition_point(|&member| member < self.rank);
        let group = Self::connected(rank, members.len(), &self.device, peers.split(call, &members)?);
        Ok(Self { last_call: Arc::new(Mutex::new(first)), traffic: self.traffic.clone(), ..group })
    }

    /// Sends consecutive parts of `send`, of `send_counts[r]` elements, to each rank `r`, and returns the parts of
    /// `receive_counts[r]` elements that the ranks sent to this one, in their order. Every rank must call it, with the
    /// same `subject`, which names the values in errors and profiles.
    ///
    /// `send` is flat and contiguous, and must never be written to again: other ranks may read it later.
    #[doc(hidden)]
    pub fn all_to_all(
        &self,
        subject: &str,
        send: &Tensor,
        send_counts: &[usize],
        receive_counts: &[usize],
    ) -> Result<Tensor> {
        if [send_counts.len(), receive_counts.len()] != [self.size; 2]
            || send_counts[self.rank] != receive_counts[self.rank]
            || send.dims() != [send_counts.iter().sum::<usize>()]
            || !send.is_contiguous()
        {
            bail!(
                "rank {} of {} cannot exchange {subject}, {send:?}, in parts of {send_counts:?} for {receive_counts:?}",
                self.rank,
                self.size
            );
        }
        if self.peers.is_none() {
            return Ok(send.clone());
        }
        let parts = |counts: &[usize]| -> Vec<_> {
            counts.iter().scan(0, |end, count| Some(std::mem::replace(end, *end + count)..*end)).collect()
        };
        let received = kernels::empty(receive_counts.iter().sum::<usize>(), send.dtype(), &self.device)?;
        let operation = Operation::AllToAll { send: parts(send_counts), receive: parts(receive_counts) };
        self.start(operation, subject, send, &received)?.wait()?;
        Ok(received)
    }

    /// A reduce-scatter of the f32 `whole` into `shard`, for which each part that leaves is rounded to `dtype`. A ring would
    /// round every partial sum, so the parts go straight to their ranks, which add them in f32.
    pub(crate) fn scatter_rounded(
        &self,
        subject: &str,
        whole: &Tensor,
        dtype: DType,
        shard: &Tensor,
    ) -> Result<Pending> {
        let (len, own, shard) = (shard.elem_count(), self.rank, shard.clone());
        let parts = Vec::from_iter((0..self.size).map(|rank| rank * len..(rank + 1) * len));
        let (sent, kept) = (
            kernels::converted(whole, None, dtype)?,
            kernels::converted(&whole.narrow(0, own * len, len)?, None, DType::F32)?,
        );
        let received = kernels::empty(sent.shape(), dtype, &self.device)?;
        let pending =
            self.start(Operation::AllToAll { send: parts.clone(), receive: parts.clone() }, subject, &sent, &received)?;
        Ok(Pending(Box::new(move || {
            pending.wait().and_then(|()| kernels::copy(&kept, &shard))?;
            let mut others = parts.into_iter().filter(|part| part.start != own * len);
            others.try_for_each(|part| kernels::add(&received.narrow(0, part.start, len)?, &shard))
        })))
    }

    /// Starts to sum `tensor`, which `earlier`, a collective of any of this rank's groups, may still be writing. With
    /// `needs_wait`, it starts only after the wait for that one.
    pub(crate) fn all_reduce_after(
        &self,
        earlier: Pending,
        needs_wait: bool,
        subject: String,
        tensor: &Tensor,
    ) -> Result<Pending> {
        let (group, tensor) = (self.clone(), tensor.clone());
        let start = move || group.start(Operation::AllReduce, &subject, &tensor, &tensor);
        let started =
            self.peers.as_ref().is_some_and(|peers| peers.runs_in_order() && !needs_wait).then(&start).transpose()?;
        Ok(Pending(Box::new(move || {
            earlier.wait()?;
            started.map_or_else(start, Ok)?.wait()
        })))
    }

    fn next_call(&self, label: String) -> Call {
        let mut last = self.last_call.lock();
        *last = last.next(label);
        last.clone()
    }

    /// `subject` says what the collective is for, and is the same on all ranks. With one rank, `output` must be `input`.
    pub(crate) fn start(
        &self,
        operation: Operation,
        subject: &str,
        input: &Tensor,
        output: &Tensor,
    ) -> Result<Pending> {
        let Some(peers) = &self.peers else { return Ok(Pending::ready()) };
        let call = self.next_call(operation.label(subject, input.elem_count()));
        let sizes = (input.elem_count(), input.dtype().size_in_bytes());
        let slowed_until = self.traffic.lock().add(&call, &operation, sizes, (self.rank, self.size));
        // NCCL times its collectives in their own stream.
        let span = self.device.is_cpu().then(|| profile::span(Kind::Collective, call.name()));
        let pending =
            if self.device.is_cpu() && matches!(input.dtype(), DType::BF16 | DType::F16) && !peers.is_rehearsal() {
                // MPI has no such types.
                let (wide, output) = (output.to_dtype(DType::F32)?, output.clone());
                let pending = peers.start(call, operation, &input.to_dtype(DType::F32)?, &wide)?;
                Pending(Box::new(move || pending.wait().and_then(|()| kernels::copy(&wide, &output))))
            } else {
                peers.start(call, operation, input, output)?
            };
        Ok(Pending(Box::new(move || {
            let _spans = (profile::span(Kind::Wait, "waiting for collectives"), span);
            pending.wait()?;
            std::thread::sleep(slowed_until.map_or_else(Default::default, |until| until - Instant::now()));
            Ok(())
        })))
    }
}

#[cfg(test)]
mod tests;
