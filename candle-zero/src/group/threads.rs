//! Collectives between threads of one process.
//!
//! Starting a collective pins the rank's input to a shared board. Waiting for it reads the others' inputs from there,
//! so a rank stalls only if a peer has not reached the collective by the time that its result is needed.

use std::collections::HashMap;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use candle_core::{DType, Device, Error, Result, Tensor, WithDType, bail};
use candle_zero_kernels::host;
use parking_lot::{Condvar, Mutex};

use super::{Collective, Group, Operation, Pending, SAME_ORDER};

/// candle walks and drops its graph recursively.
const STACK_BYTES: usize = 256 << 20;
/// Elements moved at a time. They pass through a buffer that stays in the cache, so that no rank ever holds one
/// tensor's lock while it waits for another's.
const CHUNK: usize = 1 << 15;

#[derive(Clone)]
struct Post {
    label: (Operation, String, usize),
    input: Tensor,
}

struct Round {
    posts: Vec<Option<Post>>,
    readers_left: usize,
}

struct Posts {
    rounds: HashMap<u64, Round>,
    finished: Vec<bool>,
    failed: bool,
}

struct Board {
    size: usize,
    posts: Mutex<Posts>,
    changed: Condvar,
}

impl Board {
    fn change(&self, change: impl FnOnce(&mut Posts)) {
        change(&mut self.posts.lock());
        self.changed.notify_all();
    }

    /// Every rank's input to round `number`.
    fn inputs(&self, number: u64, subject: &str) -> Result<Vec<Tensor>> {
        let mut posts = self.posts.lock();
        let complete = loop {
            let round = &posts.rounds[&number];
            match round.posts.iter().position(Option::is_none) {
                _ if posts.failed => bail!("another rank failed"),
                None => break round.posts.iter().flatten().cloned().collect::<Vec<_>>(),
                Some(late) if posts.finished[late] => {
                    bail!("rank {late} finished while the others wait for {subject}: {SAME_ORDER}")
                }
                Some(_) => self.changed.wait(&mut posts),
            }
        };
        if let Some(other) = complete.iter().position(|post| post.label != complete[0].label) {
            let [first, second] = [0, other].map(|rank| {
                let (operation, subject, len) = &complete[rank].label;
                format!("rank {rank} is at {operation:?} of {subject} ({len} elements)")
            });
            bail!("{first}, but {second}: {SAME_ORDER}");
        }
        Ok(complete.into_iter().map(|post| post.input).collect())
    }
}

/// A rank's claim on a round, which leaves the board when the last claim ends.
struct Ticket {
    board: Arc<Board>,
    number: u64,
}

impl Drop for Ticket {
    fn drop(&mut self) {
        let mut posts = self.board.posts.lock();
        let Some(round) = posts.rounds.get_mut(&self.number) else { return };
        round.readers_left -= 1;
        if round.readers_left == 0 {
            posts.rounds.remove(&self.number);
        }
    }
}

struct ThreadRank {
    rank: usize,
    board: Arc<Board>,
    next_round: AtomicU64,
}

impl Collective for ThreadRank {
    fn start(&self, operation: Operation, subject: &str, input: &Tensor, output: &Tensor) -> Result<Pending> {
        // An all-reduce overwrites all of its input while peers may still read it.
        let input = if operation == Operation::AllReduce { input.force_contiguous()? } else { input.clone() };
        let post = Post { label: (operation, subject.to_owned(), input.elem_count()), input };
        let (rank, size, number) = (self.rank, self.board.size, self.next_round.fetch_add(1, Ordering::Relaxed));
        self.board.change(|posts| {
            let round = posts.rounds.entry(number).or_insert(Round { posts: vec![None; size], readers_left: size });
            round.posts[rank] = Some(post);
        });
        let ticket = Ticket { board: self.board.clone(), number };
        let (subject, output) = (subject.to_owned(), output.clone());
        Ok(Pending(Box::new(move || {
            let inputs = ticket.board.inputs(ticket.number, &subject)?;
            match output.dtype() {
                DType::F32 => exchange::<f32>(operation, rank, &inputs, &output),
                DType::F64 => exchange::<f64>(operation, rank, &inputs, &output),
                other => bail!("thread ranks cannot exchange {other:?}"),
            }
        })))
    }

    fn check(&self) -> Result<()> {
        // Waiting has reported any failure.
        Ok(())
    }
}

fn exchange<T: WithDType>(operation: Operation, rank: usize, inputs: &[Tensor], output: &Tensor) -> Result<()> {
    match operation {
        Operation::AllGather => inputs.iter().enumerate().try_for_each(|(owner, shard)| {
            let len = shard.elem_count();
            sum_into::<T>(std::slice::from_ref(shard), 0, &output.narrow(0, owner * len, len)?)
        }),
        Operation::ReduceScatter => sum_into::<T>(inputs, rank * output.elem_count(), output),
        Operation::AllReduce => sum_into::<T>(inputs, 0, output),
    }
}

/// Fills `output` with the sum of `inputs` from `offset` on, added in rank order so that every rank rounds alike.
fn sum_into<T: WithDType>(inputs: &[Tensor], offset: usize, output: &Tensor) -> Result<()> {
    let total = output.elem_count();
    let mut buffer = vec![T::zero(); total.min(CHUNK)];
    for start in (0..total).step_by(CHUNK) {
        let sum = &mut buffer[..CHUNK.min(total - start)];
        host::read(&inputs[0], |first: &[T]| sum.copy_from_slice(&first[offset + start..][..sum.len()]))?;
        for input in &inputs[1..] {
            host::read(input, |values: &[T]| {
                sum.iter_mut().zip(&values[offset + start..]).for_each(|(s, v)| *s += *v)
            })?;
        }
        host::write(output, |output: &mut [T]| output[start..][..sum.len()].copy_from_slice(sum))?;
    }
    Ok(())
}

pub(super) fn run<T: Send>(size: usize, work: impl Fn(Group) -> Result<T> + Sync) -> Result<Vec<T>> {
    if size == 0 {
        bail!("a run needs at least one rank");
    }
    let posts = Posts { rounds: HashMap::new(), finished: vec![false; size], failed: false };
    let board = Arc::new(Board { size, posts: Mutex::new(posts), changed: Condvar::new() });
    let first_cause = Mutex::new(None);
    let fail = |error: Error| {
        first_cause.lock().get_or_insert(error);
        board.change(|posts| posts.failed = true);
    };
    let run_rank = |rank: usize| {
        let peers = Arc::new(ThreadRank { rank, board: board.clone(), next_round: AtomicU64::new(0) });
        let result = catch_unwind(AssertUnwindSafe(|| work(Group::connected(rank, size, &Device::Cpu, peers))))
            .unwrap_or_else(|_| Err(Error::Msg(format!("rank {rank} panicked"))));
        let value = result.map_err(fail).ok();
        board.change(|posts| posts.finished[rank] = true);
        value
    };
    // Dedicated threads: as tasks of a pool, ranks that wait for each other would deadlock it.
    let values = std::thread::scope(|scope| {
        let spawn = |rank| {
            let builder = std::thread::Builder::new().name(format!("rank {rank}")).stack_size(STACK_BYTES);
            builder.spawn_scoped(scope, move || run_rank(rank)).map_err(|error| fail(error.into())).ok()
        };
        let threads: Vec<_> = (0..size).map_while(spawn).collect();
        threads.into_iter().filter_map(|thread| thread.join().ok().flatten()).collect()
    });
    first_cause.into_inner().map_or(Ok(values), Err)
}
