//! The one thread that calls MPI.

use std::ops::Range;
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use candle_core::{DType, Result, Tensor, WithDType, bail};
use candle_zero_kernels::host;
use mpi::collective::SystemOperation;
use mpi::datatype::{Partition, PartitionMut};
use mpi::environment::Universe;
use mpi::request::{Request, Scope, scope};
use mpi::topology::{Color, SimpleCommunicator};
use mpi::traits::*;
use mpi::{Count, Threading};

use super::FAREWELL;
use super::post::Post;
use crate::collectives::monitor::Monitor;
use crate::collectives::{Call, Operation, Watchdog};

/// Elements at a time, of all ranks together. They pass through buffers of this thread's own, so that no tensor is
/// locked while a peer is late, and MPI's 32-bit counts suffice.
const CHUNK: usize = 1 << 20;
const LABEL_BYTES: usize = 256;
const IDLE_POLL: Duration = Duration::from_millis(10);
const LONGEST_NAP: Duration = Duration::from_millis(1);

pub(super) enum Task {
    /// From the first tensor into the second.
    Exchange(Operation, Tensor, Tensor),
    /// Adds a communicator for these ranks of the job's own.
    Split(Vec<usize>),
    End,
}

pub(super) struct Job {
    pub communicator: usize,
    pub label: String,
    pub task: Task,
    pub done: mpsc::Sender<()>,
}

struct Circle {
    communicator: SimpleCommunicator,
    /// By their numbers in the whole run.
    members: Vec<usize>,
}

/// What goes on while the thread waits.
struct Waiter {
    post: Post,
    monitor: Arc<Monitor>,
}

impl Waiter {
    /// After a failure this never returns: a collective cannot be cancelled, so its buffers must stay, and leaving
    /// would finalise MPI, which waits for all ranks.
    fn carry_on(&mut self) {
        self.post.carry();
        if self.monitor.watchdog.cause().is_some() {
            let failed = Instant::now();
            while failed.elapsed() < FAREWELL {
                std::thread::sleep(LONGEST_NAP);
                self.post.carry();
            }
            loop {
                std::thread::park();
            }
        }
    }

    /// Polls ever more slowly. MPI's own wait would spin, on a core that the rank needs for its work.
    fn complete<'a, D: ?Sized, S: Scope<'a>>(&mut self, mut request: Request<'a, D, S>) {
        let started = Instant::now();
        while let Err(unfinished) = request.test() {
            request = unfinished;
            self.carry_on();
            std::thread::sleep((started.elapsed() / 16).min(LONGEST_NAP));
        }
    }
}

pub(super) struct Worker {
    circles: Vec<Circle>,
    waiter: Waiter,
    /// Last, since dropping it finalises MPI.
    _universe: Universe,
}

impl Worker {
    pub fn start(rank: usize, size: usize, watchdog: &Watchdog) -> Result<Self> {
        let Some((universe, _)) = mpi::initialize_with_threading(Threading::Funneled) else {
            bail!("MPI has been started in this process before: connect once, and clone the group")
        };
        let world = universe.world();
        let found = (world.rank() as usize, world.size() as usize);
        if found != (rank, size) {
            std::mem::forget(universe);
            bail!(
                "the launcher calls this process rank {rank} of {size}, but MPI calls it rank {} of {}: use the mpirun \
                 of the MPI that candle-zero was built with",
                found.0,
                found.1
            );
        }
        let (post, lines) = Post::new();
        let waiter = Waiter { post, monitor: Arc::new(Monitor::start(rank, size, watchdog, lines)?) };
        Ok(Self {
            circles: vec![Circle { communicator: world, members: (0..size).collect() }],
            waiter,
            _universe: universe,
        })
    }

    pub fn monitor(&self) -> Arc<Monitor> {
        self.waiter.monitor.clone()
    }

    pub fn run(mut self, queue: &mpsc::Receiver<Job>) {
        loop {
            self.waiter.carry_on();
            // The queue closes only after the last job or a failure.
            let Ok(Job { communicator, label, task, done }) = queue.recv_timeout(IDLE_POLL) else { continue };
            match self.work(communicator, &label, task) {
                Ok(true) => {
                    self.waiter.monitor.finish();
                    _ = done.send(());
                }
                Ok(false) => {
                    // The monitor goes on timing this, for the rank that waits for it.
                    drop(self);
                    _ = done.send(());
                    return;
                }
                Err(error) => _ = self.waiter.monitor.watchdog.fail(error),
            }
        }
    }

    /// Returns whether the run goes on.
    fn work(&mut self, communicator: usize, label: &str, task: Task) -> Result<bool> {
        let (circle, waiter) = (&self.circles[communicator], &mut self.waiter);
        circle.agree_on(label, waiter)?;
        match task {
            Task::Exchange(operation, input, output) => match output.dtype() {
                DType::U8 => circle.exchange::<u8>(&operation, &input, &output, waiter)?,
                DType::F32 => circle.exchange::<f32>(&operation, &input, &output, waiter)?,
                DType::F64 => circle.exchange::<f64>(&operation, &input, &output, waiter)?,
                other => bail!("MPI ranks cannot exchange {other:?}"),
            },
            Task::Split(members) => {
                let Some(communicator) = circle.communicator.split_by_color(Color::with_value(members[0] as i32))
                else {
                    bail!("MPI formed no sub-group")
                };
                let members = members.iter().map(|&member| circle.members[member]).collect();
                self.circles.push(Circle { communicator, members });
            }
            Task::End => return Ok(false),
        }
        Ok(true)
    }
}

impl Circle {
    /// MPI would match any two collectives, whatever they are.
    fn agree_on(&self, label: &str, waiter: &mut Waiter) -> Result<()> {
        let (mut own, mut all) = (label.as_bytes().to_vec(), vec![0u8; LABEL_BYTES * self.members.len()]);
        own.resize(LABEL_BYTES, b' ');
        scope(|scope| waiter.complete(self.communicator.immediate_all_gather_into(scope, &own[..], &mut all[..])));
        let labels: Vec<_> = all.chunks(LABEL_BYTES).map(String::from_utf8_lossy).collect();
        Call::compare(&self.members, &labels.iter().map(|label| label.trim_end()).collect::<Vec<_>>())
    }

    fn exchange<T: WithDType + Equivalence>(
        &self,
        operation: &Operation,
        input: &Tensor,
        output: &Tensor,
        waiter: &mut Waiter,
    ) -> Result<()> {
        let (communicator, ranks) = (&self.communicator, self.members.len());
        // Each tensor is so many equal parts, and a round takes the same range of each.
        let (parts_in, parts_out) = match operation {
            Operation::AllGather => (1, ranks),
            Operation::ReduceScatter => (ranks, 1),
            Operation::AllReduce => (1, 1),
            Operation::AllToAll { send, receive } => return self.all_to_all::<T>(input, send, output, receive, waiter),
        };
        let (part, chunk) = (input.elem_count() / parts_in, CHUNK.div_ceil(parts_in * parts_out));
        let (mut sent, mut received) = (Vec::<T>::new(), Vec::<T>::new());
        for start in (0..part).step_by(chunk) {
            let len = chunk.min(part - start);
            sent.clear();
            host::read(input, |all: &[T]| all.chunks(part).for_each(|part| sent.extend(&part[start..][..len])))?;
            received.resize(len * parts_out, T::zero());
            let (from, to, sum) = (&sent[..], &mut received[..], SystemOperation::sum());
            scope(|scope| {
                waiter.complete(match operation {
                    Operation::AllGather => communicator.immediate_all_gather_into(scope, from, to),
                    Operation::ReduceScatter => communicator.immediate_reduce_scatter_block_into(scope, from, to, sum),
                    _ => communicator.immediate_all_reduce_into(scope, from, to, sum),
                })
            });
            host::write(output, |all: &mut [T]| {
                let pairs = all.chunks_mut(part).zip(received.chunks(len));
                pairs.for_each(|(part, values)| part[start..][..len].copy_from_slice(values))
            })?;
        }
        Ok(())
    }

    fn all_to_all<T: WithDType + Equivalence>(
        &self,
        input: &Tensor,
        send: &[Range<usize>],
        output: &Tensor,
        receive: &[Range<usize>],
        waiter: &mut Waiter,
    ) -> Result<()> {
        if input.elem_count().max(output.elem_count()) > Count::MAX as usize {
            bail!("MPI cannot exchange more than {} elements at once", Count::MAX);
        }
        let counts_and_starts = |parts: &[Range<usize>]| -> (Vec<Count>, Vec<Count>) {
            parts.iter().map(|part| (part.len() as Count, part.start as Count)).unzip()
        };
        let (sent, mut received) = (host::read(input, <[T]>::to_vec)?, vec![T::zero(); output.elem_count()]);
        let [(send_counts, send_starts), (receive_counts, receive_starts)] = [send, receive].map(counts_and_starts);
        let from = Partition::new(&sent[..], send_counts, send_starts);
        let mut to = PartitionMut::new(&mut received[..], receive_counts, receive_starts);
        scope(|scope| waiter.complete(self.communicator.immediate_all_to_all_varcount_into(scope, &from, &mut to)));
        host::write(output, |all: &mut [T]| all.copy_from_slice(&received))
    }
}
