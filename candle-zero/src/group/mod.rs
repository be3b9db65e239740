//! The ranks of a run, and the collectives between them.

#[cfg(feature = "nccl")]
mod nccl;
#[cfg(feature = "nccl")]
mod nccl_job;
mod threads;
mod traffic;

use std::sync::Arc;
use std::time::Instant;

use candle_core::{Device, Result, Tensor, bail};
use candle_zero_kernels::profile::{self, Kind};
#[cfg(feature = "nccl")]
pub use nccl_job::NcclJob;
use parking_lot::Mutex;
use traffic::Traffic;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Operation {
    /// `output` gets every rank's `input`, in rank order. `input` may be this rank's part of `output`.
    AllGather,
    /// `output` gets this rank's part of the sum of all `input`s. It may be that part of `input`.
    ReduceScatter,
    /// `output`, which is `input`, gets the sum of all `input`s.
    AllReduce,
}

/// A way for ranks to exchange flat, contiguous tensors.
///
/// # Note: when buffers may be reused
///
/// A rank's peers may still be reading its `input` after its own [`Pending::wait`] has returned. It may drop the
/// tensor at any time, but overwrites it only after a later collective that every rank enters with nothing pending.
/// [`Group::sum`] at the start of each update is that collective.
trait Collective: Send + Sync {
    /// Starts `operation` and returns at once. `subject` says what it is for, and is the same on all ranks.
    fn start(&self, operation: Operation, subject: &str, input: &Tensor, output: &Tensor) -> Result<Pending>;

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
    traffic: Arc<Mutex<Traffic>>,
}

impl Group {
    /// A run with one rank.
    pub fn single(device: &Device) -> Self {
        Self { rank: 0, size: 1, device: device.clone(), peers: None, traffic: Arc::default() }
    }

    fn connected(rank: usize, size: usize, device: &Device, peers: Arc<dyn Collective>) -> Self {
        Self { rank, size, peers: (size > 1).then_some(peers), ..Self::single(device) }
    }

    /// Runs `work` on `ranks` CPU ranks, each a thread of this process, and returns their results in rank order.
    ///
    /// If a rank fails or panics, the others' collectives fail too, and the first cause is returned.
    pub fn threads<T: Send>(ranks: usize, work: impl Fn(Group) -> Result<T> + Sync) -> Result<Vec<T>> {
        threads::run(ranks, work)
    }

    /// The rank that this process was started as, with the environment of `NcclJob::environment`.
    /// In any other process, a single rank on the first GPU, or on the CPU if there is no GPU.
    pub fn from_env() -> Result<Self> {
        #[cfg(feature = "nccl")]
        if let Some(group) = nccl_job::join_from_env()? {
            return Ok(group);
        }
        Self::refuse_foreign_launcher()?;
        #[cfg(feature = "cuda")]
        if candle_zero_kernels::cuda::device_count() > 0 {
            return Ok(Self::single(&candle_zero_kernels::cuda::open(0)?));
        }
        Ok(Self::single(&Device::Cpu))
    }

    /// Fails if `torchrun`, `mpirun` or `srun` started this process as one of several: each would train alone.
    pub fn refuse_foreign_launcher() -> Result<()> {
        for variable in ["WORLD_SIZE", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_STEP_NUM_TASKS"] {
            if let Some(size @ 2..) = std::env::var(variable).ok().and_then(|value| value.parse::<usize>().ok()) {
                bail!(
                    "{variable}={size} says that a launcher started several processes, but candle-zero cannot connect \
                     them: start one process, and let it start the ranks"
                );
            }
        }
        Ok(())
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

    /// The bytes that this rank's collectives have sent, counted as a ring sends them.
    pub fn bytes_sent(&self) -> u64 {
        self.traffic.lock().bytes_sent
    }

    /// For benchmarks of overlap: from now on, this CPU rank's collectives finish one after another, no sooner than a
    /// link of this speed would carry them. The wait takes no processor time.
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
        // The digest's top bits, which an f64 holds exactly.
        let history = (self.traffic.lock().history >> 24) as f64;
        let histories = (0..self.size).map(|rank| if rank == self.rank { history } else { 0.0 });
        let tensor = Tensor::from_iter(histories.chain(values.iter().copied()), &self.device)?;
        self.start(Operation::AllReduce, "the step's totals", &tensor, &tensor)?.wait()?;
        let mut histories = tensor.to_vec1::<f64>()?;
        peers.check()?;
        let sums = histories.split_off(self.size);
        if let Some(other) = histories.iter().position(|&other| other != history) {
            bail!("ranks {} and {other} issued different collectives: {SAME_ORDER}", self.rank);
        }
        Ok(sums)
    }

    /// The largest of all ranks' `value`s. Every rank must call it.
    pub fn max(&self, value: f64) -> Result<f64> {
        let mut values = vec![0.0; self.size];
        values[self.rank] = value;
        Ok(self.sum(&values)?.into_iter().fold(f64::NEG_INFINITY, f64::max))
    }

    /// With one rank, `output` must be `input`.
    pub(crate) fn start(
        &self,
        operation: Operation,
        subject: &str,
        input: &Tensor,
        output: &Tensor,
    ) -> Result<Pending> {
        let Some(peers) = &self.peers else { return Ok(Pending::ready()) };
        let bytes = input.elem_count() * input.dtype().size_in_bytes();
        let slowed_until = self.traffic.lock().add(operation, subject, bytes, self.size);
        // NCCL times its collectives in their own stream.
        let span =
            self.device.is_cpu().then(|| profile::span(Kind::Collective, format_args!("{operation:?} of {subject}")));
        let pending = peers.start(operation, subject, input, output)?;
        Ok(Pending(Box::new(move || {
            let _spans = (profile::span(Kind::Op, "waiting for collectives"), span);
            pending.wait()?;
            std::thread::sleep(slowed_until.map_or_else(Default::default, |until| until - Instant::now()));
            Ok(())
        })))
    }
}

const SAME_ORDER: &str = "every rank must run the same units in the same order, and equally many micro-batches";
