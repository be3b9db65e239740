//! One flat buffer's update in host memory, which the host's lanes and the GPU's share a chunk at a time.
//!
//! # Note: weights first, state later
//!
//! The next forward waits for the new weights, but nothing needs the new master weights and moments until the next
//! gradient takes this one's place. So a chunk may be *deferred*: its weights are worked out from the state, which stays
//! as it is, and the whole update is made again once the forward has all of its weights. That halves
//! the bytes that the forward waits for, through the host's memory and over the link. Every way gives the same bits, so
//! it does not matter who gets to a chunk first, or which chunks are deferred.

use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, Instant};

use candle_core::{Error, Result, Tensor};
use candle_zero_kernels::profile::{self, Kind};
use parking_lot::{Condvar, Mutex, MutexGuard};

use super::Transfer;
use super::gpu_share::GpuShare;
use super::slack::{PREVIEW_COST, Slack};
use super::state::Arrays;
use crate::optimizer::{Window, Work};

/// How far a chunk has come.
#[derive(Clone, Copy, Debug, PartialEq, PartialOrd)]
enum Reached {
    Old,
    /// A fetch has got the new weights from the GPU's lane, and the host does not have them.
    Delivered,
    /// The host has the new weights, beside the old state.
    Previewed,
    Done,
}

#[derive(Clone, Copy)]
struct Chunk {
    reached: Reached,
    is_deferred: bool,
    is_busy: bool,
}

/// What a fetch that is under way fills, and how.
struct Destination {
    values: Tensor,
    transfer: Transfer,
    /// The chunks that the GPU's lanes have put there.
    arrived: Vec<usize>,
}

struct Progress {
    chunks: Vec<Chunk>,
    /// Let go with the last chunk, since the gradient's array may be replaced.
    task: Option<Arc<(Work, Arrays)>>,
    destination: Option<Destination>,
    failure: Option<String>,
    /// When someone first needed what had been deferred, and when all was done.
    wanted: Option<Instant>,
    finished: Option<Instant>,
}

pub(crate) struct SharedUpdate {
    progress: Mutex<Progress>,
    changed: Condvar,
    slack: Arc<Slack>,
}

/// The right to work on a chunk. Whoever waits for it is woken however the work ends.
struct Claim<'a> {
    update: &'a SharedUpdate,
    index: usize,
    chunk: Chunk,
    outcome: std::result::Result<(), String>,
}

impl Drop for Claim<'_> {
    fn drop(&mut self) {
        let mut progress = self.update.progress.lock();
        progress.chunks[self.index] = self.chunk;
        progress.failure = progress.failure.take().or(self.outcome.clone().err());
        if progress.chunks.iter().all(|chunk| chunk.reached == Reached::Done) {
            (progress.task, progress.finished) = (None, Some(Instant::now()));
        }
        self.update.changed.notify_all();
    }
}

/// The chunks that the GPU can take, since their state is pinned.
fn odd(count: usize) -> impl Iterator<Item = usize> {
    (1..count).step_by(2)
}

fn even(count: usize) -> impl Iterator<Item = usize> {
    (0..count).step_by(2)
}

impl SharedUpdate {
    /// `deferred` counts the chunks that may be deferred. The GPU's come first, since that saves the most.
    pub(super) fn new(work: Work, arrays: Arrays, deferred: usize, slack: &Arc<Slack>) -> Self {
        let count = arrays.master.chunks().count();
        let mut chunks = vec![Chunk { reached: Reached::Old, is_deferred: false, is_busy: false }; count];
        odd(count).chain(even(count)).take(deferred).for_each(|index| chunks[index].is_deferred = true);
        let task = Some(Arc::new((work, arrays)));
        let progress = Progress { chunks, task, destination: None, failure: None, wanted: None, finished: None };
        Self { progress: Mutex::new(progress), changed: Condvar::new(), slack: slack.clone() }
    }

    fn count(&self) -> usize {
        self.progress.lock().chunks.len()
    }

    /// Runs `work` on the chunk if it is free and has not come beyond `latest`. A failure is kept for those who wait.
    fn try_chunk(&self, index: usize, latest: Reached, work: impl FnOnce(&Work, &Arrays, &mut Chunk) -> Result<()>) {
        let mut progress = self.progress.lock();
        let chunk = progress.chunks[index];
        let is_due = !chunk.is_busy && chunk.reached <= latest && progress.failure.is_none();
        let Some(task) = progress.task.clone().filter(|_| is_due) else { return };
        progress.chunks[index].is_busy = true;
        drop(progress);
        let mut claim = Claim { update: self, index, chunk, outcome: Err("an offloaded update panicked".to_owned()) };
        claim.outcome = work(&task.0, &task.1, &mut claim.chunk).map_err(|error| error.to_string());
    }

    fn preview(&self, work: &Work, window: &Window) -> Result<bool> {
        let mut timer = self.slack.time_host();
        let did = work.preview(window)?;
        timer.elements = if did { PREVIEW_COST * window.range.len() as f64 } else { 0.0 };
        Ok(did)
    }

    fn complete(&self, work: &Work, window: Window, chunk: &mut Chunk) -> Result<()> {
        let mut timer = self.slack.time_host();
        timer.elements = window.range.len() as f64;
        // A fetch may be reading weights that are new already.
        work.apply(&Window { copy: window.copy.filter(|_| chunk.reached < Reached::Previewed), ..window })?;
        chunk.reached = Reached::Done;
        Ok(())
    }

    fn try_to_complete(&self, index: usize, latest: Reached) {
        self.try_chunk(index, latest, |work, arrays, chunk| self.complete(work, arrays.window(index)?, chunk))
    }

    /// One of the host's lanes, beside the forward. It leaves the GPU's chunks for last.
    pub(super) fn start_on_host(&self) {
        for index in even(self.count()).chain(odd(self.count())) {
            self.try_chunk(index, Reached::Old, |work, arrays, chunk| {
                let window = arrays.window(index)?;
                if chunk.is_deferred && self.preview(work, &window)? {
                    chunk.reached = Reached::Previewed;
                    return Ok(());
                }
                self.complete(work, window, chunk)
            })
        }
    }

    /// One of the GPU's lanes, beside the forward.
    pub(super) fn start_on_gpu(&self, share: &GpuShare) {
        for index in odd(self.count()) {
            self.try_chunk(index, Reached::Old, |work, arrays, chunk| {
                let window = arrays.window(index)?;
                let updated = share.update(work, &window)?;
                let has_arrived = self.deliver(index, arrays.weights().range(index), updated.weights())?;
                chunk.reached = match (chunk.is_deferred, &window.copy) {
                    (true, _) if has_arrived => Reached::Delivered,
                    (true, Some(copy)) => updated.download_weights(copy).map(|()| Reached::Previewed)?,
                    _ => updated.download(&window).map(|()| Reached::Done)?,
                };
                Ok(())
            })
        }
    }

    /// Gives a chunk's `weights` to the fetch that is under way, and says whether it has. It does not wait for a fetch
    /// whose turn has not come, since the link would idle meanwhile.
    fn deliver(&self, index: usize, range: Range<usize>, weights: &Tensor) -> Result<bool> {
        let progress = self.progress.lock();
        let due = progress.destination.as_ref().filter(|destination| destination.transfer.is_due());
        let Some(Destination { values, transfer, .. }) = due else { return Ok(false) };
        let (part, transfer) = (values.narrow(0, range.start, range.len())?, transfer.clone());
        drop(progress);
        transfer.copy(weights, &part)?;
        drop(part);
        // It is still the same fetch, which cannot end without this chunk.
        self.progress.lock().destination.iter_mut().for_each(|destination| destination.arrived.push(index));
        self.changed.notify_all();
        Ok(true)
    }

    /// One of the host's lanes, once it has done its part for the forward.
    pub(super) fn catch_up(&self) {
        // The GPU's lanes may be about to defer a chunk.
        if self.wait_until(|progress| progress.chunks.iter().all(|chunk| chunk.reached > Reached::Old)).is_ok() {
            self.complete_free_chunks();
        }
    }

    fn complete_free_chunks(&self) {
        (0..self.count()).for_each(|index| self.try_to_complete(index, Reached::Previewed));
    }

    fn wait_until(&self, is_met: impl Fn(&Progress) -> bool) -> Result<MutexGuard<'_, Progress>> {
        let mut progress = self.progress.lock();
        self.changed.wait_while(&mut progress, |progress| progress.failure.is_none() && !is_met(progress));
        progress.failure.clone().map_or(Ok(progress), |failure| Err(Error::Msg(failure)))
    }

    /// Returns when all of the state is new. It does itself what is left, so it depends on no queue.
    pub fn finish(&self) -> Result<()> {
        let _span = profile::span(Kind::Wait, "waiting for an update");
        self.progress.lock().wanted.get_or_insert_with(Instant::now);
        let has_work = |chunk: &Chunk| !chunk.is_busy && chunk.reached < Reached::Done;
        while self
            .wait_until(|progress| progress.task.is_none() || progress.chunks.iter().any(has_work))?
            .task
            .is_some()
        {
            self.complete_free_chunks();
        }
        Ok(())
    }

    /// For how long the deferred chunks kept someone waiting.
    pub(super) fn lateness(&self) -> Duration {
        let Progress { wanted, finished, .. } = *self.progress.lock();
        finished.zip(wanted).map_or(Duration::ZERO, |(finished, wanted)| finished.saturating_duration_since(wanted))
    }

    /// Until the returned fetch is dropped, the GPU's lanes put their weights straight into `values`.
    pub(super) fn start_fetch(self: &Arc<Self>, values: &Tensor, transfer: &Transfer) -> Fetch {
        self.progress.lock().destination =
            Some(Destination { values: values.clone(), transfer: transfer.clone(), arrived: Vec::new() });
        Fetch(self.clone())
    }
}

/// A fetch of weights that may not all be new yet. An update has one at a time.
pub(super) struct Fetch(Arc<SharedUpdate>);

impl Fetch {
    /// Waits for a chunk's new weights, or completes the chunk if only an earlier fetch has had them. True if they have
    /// arrived already, and false if they are in host memory.
    pub fn wait_for(&self, index: usize) -> Result<bool> {
        let has_arrived = |progress: &Progress| progress.destination.iter().any(|own| own.arrived.contains(&index));
        loop {
            let mut progress = self.0.wait_until(|progress| {
                let Chunk { reached, is_busy, .. } = progress.chunks[index];
                has_arrived(progress) || reached >= Reached::Previewed || (reached == Reached::Delivered && !is_busy)
            })?;
            if has_arrived(&progress) || progress.chunks[index].reached >= Reached::Previewed {
                return Ok(has_arrived(&progress));
            }
            progress.wanted.get_or_insert_with(Instant::now);
            drop(progress);
            self.0.try_to_complete(index, Reached::Delivered);
        }
    }
}

impl Drop for Fetch {
    fn drop(&mut self) {
        self.0.progress.lock().destination = None;
    }
}
