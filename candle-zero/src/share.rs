//! Gives each rank its rows of a global batch.

use crate::Engine;

/// One rank's rows for one forward and backward.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct MicroBatch<T> {
    rows: Vec<T>,
    filler: bool,
    repeat: bool,
}

impl<T> MicroBatch<T> {
    /// The rows to run; never empty.
    pub fn rows(&self) -> &[T] {
        &self.rows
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
        let (group, sharers) = (self.group(), &self.runtime.cuts.sharers);
        let own = share(rows, rows_each, group.rank() / sharers.size(), group.size() / sharers.size());
        own.into_iter().map(|batch| MicroBatch { repeat: sharers.rank() > 0, ..batch }).collect()
    }
}

fn share<T: Clone>(rows: &[T], rows_each: usize, rank: usize, ranks: usize) -> Vec<MicroBatch<T>> {
    let own_part = |round: &[T]| match &round[round.len() * rank / ranks..round.len() * (rank + 1) / ranks] {
        [] => MicroBatch { rows: round[..1].to_vec(), filler: true, repeat: false },
        own => MicroBatch { rows: own.to_vec(), filler: false, repeat: false },
    };
    rows.chunks(rows_each.max(1).saturating_mul(ranks)).map(own_part).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_row_counts_once_and_ranks_stay_in_step() {
        for (count, rows_each, ranks) in [(7, 1, 3), (7, 2, 3), (1, 4, 4), (12, 3, 2), (0, 1, 2)] {
            let rows: Vec<usize> = (0..count).collect();
            let shares: Vec<_> = (0..ranks).map(|rank| share(&rows, rows_each, rank, ranks)).collect();
            assert!(shares.iter().all(|share| share.len() == count.div_ceil(rows_each * ranks)));
            assert!(shares.iter().flatten().all(|batch| (1..=rows_each).contains(&batch.rows().len())));
            let mut counted: Vec<usize> =
                shares.into_iter().flatten().filter(|batch| !batch.filler).flat_map(|batch| batch.rows).collect();
            counted.sort();
            assert_eq!(counted, rows);
        }
    }
}
