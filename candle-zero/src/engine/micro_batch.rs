//! Gives each rank its rows of a global batch.

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Weak};
use std::thread::ThreadId;

use super::Engine;
use crate::graph::{Masks, Rows};

/// One rank's rows for one forward and backward.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct MicroBatch<T> {
    rows: Vec<T>,
    filler: bool,
    is_only_round: bool,
    repeat: bool,
    first: usize,
    origin: Origin,
}

/// What a micro-batch needs to key its engine's dropout masks. It is no part of its value.
#[derive(Clone, Debug)]
struct Origin {
    masks: Weak<Masks>,
    thread: ThreadId,
    batch: u64,
    batch_len: usize,
}

impl Origin {
    fn new(masks: Weak<Masks>, batch_len: usize) -> Self {
        static BATCHES: AtomicU64 = AtomicU64::new(0);
        Self { masks, thread: std::thread::current().id(), batch: BATCHES.fetch_add(1, Ordering::Relaxed), batch_len }
    }
}

impl PartialEq for Origin {
    fn eq(&self, _: &Self) -> bool {
        true
    }
}

impl Eq for Origin {}

impl<T> MicroBatch<T> {
    /// The rows to run; never empty.
    ///
    /// Until the next backward, dropout takes the first axis of a tensor for these rows, and gives each the masks of its
    /// place in the global batch. So the masks are the same on any layout.
    pub fn rows(&self) -> &[T] {
        // Another thread may be preparing rows that run later.
        if self.origin.thread == std::thread::current().id() {
            self.started();
        }
        &self.rows
    }

    /// Makes these the rows that this thread's forwards run.
    pub(super) fn started(&self) -> &Self {
        let Origin { ref masks, batch, batch_len, .. } = self.origin;
        if let Some(masks) = masks.upgrade() {
            masks.take_thread();
            let Self { first, filler: is_filler, is_only_round, .. } = *self;
            masks.set_rows(Some(Rows { batch, batch_len, first, len: self.rows.len(), is_filler, is_only_round }));
        }
        self
    }

    /// The place of the first of these rows in the global batch.
    pub fn first(&self) -> usize {
        self.first
    }

    pub(super) fn len(&self) -> usize {
        self.rows.len()
    }

    pub(super) fn global_len(&self) -> usize {
        self.origin.batch_len
    }

    /// Whether the rows belong to another rank and run here only so that this one takes part in the collectives.
    pub fn is_filler(&self) -> bool {
        self.filler
    }

    /// Whether a lower rank has the same rows, and computes another part of their loss.
    pub fn is_repeat(&self) -> bool {
        self.repeat
    }

    /// What to pass to [`Engine::backward`](crate::Engine::backward) when the rows have `targets` targets:
    /// that number, or 0 for a filler, which makes the engine ignore its loss.
    pub fn count(&self, targets: usize) -> usize {
        if self.filler { 0 } else { targets }
    }
}

impl Engine {
    /// This rank's micro-batches, of at most `rows_each` rows, for one step over `rows`.
    ///
    /// All ranks pass the same `rows` and get equally many micro-batches. Each row counts exactly once, however
    /// unevenly they divide; a rank that is left without a row gets a filler. The ranks of a
    /// [`sequence_parallel`](crate::ZeroConfig::sequence_parallel) group get the same rows.
    pub fn micro_batches<T: Clone>(&self, rows: &[T], rows_each: usize) -> Vec<MicroBatch<T>> {
        let (group, sharers) = (self.group(), &self.runtime.mesh.sequence);
        let origin = Origin::new(Arc::downgrade(&self.runtime.masks), rows.len());
        let own = share(rows, rows_each, group.rank() / sharers.size(), group.size() / sharers.size(), &origin);
        own.into_iter().map(|batch| MicroBatch { repeat: sharers.rank() > 0, ..batch }).collect()
    }
}

fn share<T: Clone>(rows: &[T], rows_each: usize, rank: usize, ranks: usize, origin: &Origin) -> Vec<MicroBatch<T>> {
    let round_len = rows_each.max(1).saturating_mul(ranks);
    let own_part = |(index, round): (usize, &[T])| {
        let own = round.len() * rank / ranks..round.len() * (rank + 1) / ranks;
        let (filler, own) = if own.is_empty() { (true, 0..1) } else { (false, own) };
        let first = index * round_len + own.start;
        let is_only_round = rows.len() <= round_len;
        MicroBatch { rows: round[own].to_vec(), filler, is_only_round, repeat: false, first, origin: origin.clone() }
    };
    rows.chunks(round_len).enumerate().map(own_part).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_row_counts_once_and_ranks_stay_in_step() {
        for (count, rows_each, ranks) in [(7, 1, 3), (7, 2, 3), (1, 4, 4), (12, 3, 2), (0, 1, 2)] {
            let rows: Vec<usize> = (0..count).collect();
            let origin = Origin::new(Weak::new(), count);
            let shares: Vec<_> = (0..ranks).map(|rank| share(&rows, rows_each, rank, ranks, &origin)).collect();
            assert!(shares.iter().all(|share| share.len() == count.div_ceil(rows_each * ranks)));
            assert!(shares.iter().flatten().all(|batch| (1..=rows_each).contains(&batch.rows().len())));
            assert!(shares.iter().flatten().all(|batch| batch.first == batch.rows[0]));
            let mut counted: Vec<usize> =
                shares.into_iter().flatten().filter(|batch| !batch.filler).flat_map(|batch| batch.rows).collect();
            counted.sort();
            assert_eq!(counted, rows);
        }
    }
}
