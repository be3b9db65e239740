//! Collectives between threads of one process.
//!
//! Starting a collective pins the rank's input to a shared board. Waiting for it reads the others' inputs from there,
//! so a rank stalls only if a peer has not reached the collective by the time that its result is needed.

use std::collections::HashMap;
use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::time::Duration;

use candle_core::{DType, Device, Error, Result, Tensor, WithDType, bail};
use candle_zero_kernels::host;
use parking_lot::{Condvar, Mutex};

use super::watchdog::did_not_come;
use super::{Call, Collective, Group, Operation, Pending, SAME_ORDER, Watchdog};

/// candle walks and drops its graph recursively.
pub(crate) const STACK_BYTES: usize = 256 << 20;
/// Elements moved at a time. They pass through a buffer that stays in the cache, so that no rank ever holds one
/// tensor's lock while it waits for another's.
const CHUNK: usize = 1 << 15;
/// A wait is counted in these, so that time in which the whole process is suspended does not count.
const SLICE: Duration = Duration::from_millis(100);

/// A collective's group, and its number there.
type Key = (u64, u64);

#[derive(Clone)]
struct Post {
    label: String,
    operation: Operation,
    input: Tensor,
}

struct Round {
    posts: Vec<Option<Post>>,
    readers_left: usize,
}

#[derive(Clone, PartialEq)]
enum Doing {
    Work,
    Waiting(Call),
    Finished,
}

struct Posts {
    rounds: HashMap<Key, Round>,
    /// For each rank of the run.
    doing: Vec<Doing>,
}

impl Posts {
    /// Whether `rank` waits for a post that is not there.
    fn is_stuck(&self, rank: usize) -> bool {
        let Doing::Waiting(call) = &self.doing[rank] else { return false };
        self.rounds[&(call.group, call.number)].posts.iter().any(Option::is_none)
    }
}

/// Shared by all groups of a run.
struct Board {
    posts: Mutex<Posts>,
    changed: Condvar,
    watchdog: Watchdog,
}

impl Board {
    fn change(&self, change: impl FnOnce(&mut Posts)) {
        change(&mut self.posts.lock());
        self.changed.notify_all();
    }
}

#[derive(Clone)]
struct ThreadRank {
    rank: usize,
    /// The group's ranks, by their numbers in the whole run.
    members: Arc<[usize]>,
    board: Arc<Board>,
}

/// A rank's claim on a round, which leaves the board when the last claim ends.
struct Ticket {
    owner: ThreadRank,
    call: Call,
}

impl Ticket {
    /// Every member's post.
    fn posts(&self) -> Result<Vec<Post>> {
        let (ThreadRank { rank, members, board }, Call { group, number, label, .. }) = (&self.owner, &self.call);
        let (mut posts, own) = (board.posts.lock(), members[*rank]);
        posts.doing[own] = Doing::Waiting(self.call.clone());
        let mut waited = Duration::ZERO;
        let complete = loop {
            board.watchdog.check()?;
            let round = &posts.rounds[&(*group, *number)].posts;
            let late: Vec<_> = members.iter().zip(round).filter(|(_, post)| post.is_none()).map(|(&m, _)| m).collect();
            let can_go_on = |rank| posts.doing[rank] != Doing::Finished && !posts.is_stuck(rank);
            match late.first().map(|&late| (late, &posts.doing[late])) {
                None => break Ok(round.iter().flatten().cloned().collect::<Vec<_>>()),
                Some((late, Doing::Finished)) => {
                    break Err(format!("rank {late} finished while the others wait for {label}: {SAME_ORDER}"));
                }
                Some((late, Doing::Waiting(other))) if !(0..posts.doing.len()).any(can_go_on) => {
                    break Err(format!(
                        "rank {own} is at {label}, but rank {late} is at {}: {SAME_ORDER}",
                        other.label
                    ));
                }
                Some(_) if waited >= board.watchdog.timeout() => {
                    break Err(board.watchdog.overdue(own, label, &did_not_come(&late)));
                }
                Some(_) => waited += SLICE * u32::from(board.changed.wait_for(&mut posts, SLICE).timed_out()),
            }
        };
        posts.doing[own] = Doing::Work;
        let complete = complete.map_err(Error::Msg)?;
        Call::compare(members, &complete.iter().map(|post| post.label.as_str()).collect::<Vec<_>>())?;
        Ok(complete)
    }
}

impl Drop for Ticket {
    fn drop(&mut self) {
        let (mut posts, key) = (self.owner.board.posts.lock(), (self.call.group, self.call.number));
        let Some(round) = posts.rounds.get_mut(&key) else { return };
        round.readers_left -= 1;
        if round.readers_left == 0 {
            posts.rounds.remove(&key);
        }
    }
}

impl Collective for ThreadRank {
    fn start(&self, call: Call, operation: Operation, input: &Tensor, output: &Tensor) -> Result<Pending> {
        // An all-reduce overwrites all of its input while peers may still read it.
        let input = if operation == Operation::AllReduce { input.force_contiguous()? } else { input.clone() };
        let (rank, size, post) = (self.rank, self.members.len(), Post { label: call.label.clone(), operation, input });
        self.board.change(|posts| {
            let round = posts.rounds.entry((call.group, call.number));
            round.or_insert_with(|| Round { posts: vec![None; size], readers_left: size }).posts[rank] = Some(post);
        });
        let (ticket, output) = (Ticket { owner: self.clone(), call }, output.clone());
        Ok(Pending(Box::new(move || {
            let posts = ticket.posts()?;
            match output.dtype() {
                DType::U8 => exchange::<u8>(rank, &posts, &output),
                DType::F32 => exchange::<f32>(rank, &posts, &output),
                DType::F64 => exchange::<f64>(rank, &posts, &output),
                other => bail!("thread ranks cannot exchange {other:?}"),
            }
        })))
    }

    fn split(&self, _: Call, members: &[usize]) -> Result<Arc<dyn Collective>> {
        let rank = members.partition_point(|&member| member < self.rank);
        let members = members.iter().map(|&member| self.members[member]).collect();
        Ok(Arc::new(Self { rank, members, board: self.board.clone() }))
    }

    fn runs_in_order(&self) -> bool {
        false
    }

    fn check(&self) -> Result<()> {
        // Waiting has reported any failure.
        Ok(())
    }
}

fn exchange<T: WithDType>(rank: usize, posts: &[Post], output: &Tensor) -> Result<()> {
    let inputs: Vec<Tensor> = posts.iter().map(|post| post.input.clone()).collect();
    let copy = |from: usize, offset, to: &Range<usize>| {
        sum_into::<T>(&inputs[from..=from], offset, &output.narrow(0, to.start, to.len())?)
    };
    match &posts[rank].operation {
        Operation::AllGather => {
            let len = inputs[rank].elem_count();
            (0..inputs.len()).try_for_each(|owner| copy(owner, 0, &(owner * len..(owner + 1) * len)))
        }
        Operation::ReduceScatter => sum_into::<T>(&inputs, rank * output.elem_count(), output),
        Operation::AllReduce => sum_into::<T>(&inputs, 0, output),
        Operation::AllToAll { receive, .. } => {
            posts.iter().zip(receive).enumerate().try_for_each(|(from, (post, to))| match &post.operation {
                Operation::AllToAll { send, .. } if send[rank].len() == to.len() => copy(from, send[rank].start, to),
                _ => bail!(
                    "{}: rank {from} does not send the {} elements that rank {rank} expects",
                    post.label,
                    to.len()
                ),
            })
        }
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

pub(super) fn run<T: Send>(
    size: usize,
    watchdog: &Watchdog,
    work: impl Fn(Group) -> Result<T> + Sync,
) -> Result<Vec<T>> {
    if size == 0 {
        bail!("a run needs at least one rank");
    }
    let posts = Posts { rounds: HashMap::new(), doing: vec![Doing::Work; size] };
    let board = Arc::new(Board { posts: Mutex::new(posts), changed: Condvar::new(), watchdog: watchdog.clone() });
    let first_cause = Mutex::new(None);
    let fail = |error: Error| {
        watchdog.fail(first_cause.lock().get_or_insert(error));
    };
    let run_rank = |rank: usize| {
        let peers = Arc::new(ThreadRank { rank, members: (0..size).collect(), board: board.clone() });
        let result = catch_unwind(AssertUnwindSafe(|| work(Group::connected(rank, size, &Device::Cpu, peers))))
            .unwrap_or_else(|_| Err(Error::Msg(format!("rank {rank} panicked"))));
        let value = result.map_err(fail).ok();
        board.change(|posts| posts.doing[rank] = Doing::Finished);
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
