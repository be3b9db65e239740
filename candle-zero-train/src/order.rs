//! Which rows each step trains on. It depends on the global batch and the seed, never on the layout.

use std::cmp::Reverse;
use std::collections::BTreeSet;

use candle_zero_kernels::mix;

/// Its samples: one, unless they are packed or are the answers to one prompt.
pub(crate) type Row = Vec<usize>;

/// The rows of an epoch. Unpacked, they take no memory.
#[derive(Clone)]
pub(crate) struct Rows {
    len: usize,
    /// The samples of a row that is not packed.
    size: usize,
    /// If the rows are packed: the samples of all rows, and where each row starts among them, and the last one ends.
    packed: Option<(Vec<usize>, Vec<usize>)>,
}

/// Fills rows of `capacity` tokens with samples of these lengths; without a capacity, one sample a row.
///
/// The longest sample goes first, each into the fullest row that has room for it, as in TRL. The rows then stand in the
/// order of their first samples. `is_consecutive` takes the samples as they come instead, as the runs did that
/// checkpoints of format 1 belong to.
pub(crate) fn rows(
    lengths: impl ExactSizeIterator<Item = usize>,
    capacity: Option<usize>,
    is_consecutive: bool,
) -> Rows {
    let Some(capacity) = capacity else { return Rows::unpacked(lengths.len()) };
    let lengths: Vec<_> = lengths.collect();
    let mut samples: Vec<_> = (0..lengths.len()).collect();
    if !is_consecutive {
        samples.sort_by_key(|&sample| Reverse(lengths[sample]));
    }
    // The room that each open row has left, with its number.
    let (mut open, mut row_of, mut firsts) = (BTreeSet::new(), vec![0; lengths.len()], Vec::new());
    for &sample in &samples {
        let fitting = open.range((lengths[sample], 0)..).next().copied();
        let (room, row) = fitting.unwrap_or((capacity, firsts.len()));
        match fitting {
            Some(_) => firsts[row] = sample.min(firsts[row]),
            None => firsts.push(sample),
        }
        if is_consecutive {
            open.clear();
        }
        open.remove(&(room, row));
        open.insert((room.saturating_sub(lengths[sample]), row));
        row_of[sample] = row;
    }
    samples.sort_unstable_by_key(|&sample| (firsts[row_of[sample]], sample));
    let starts = (0..samples.len()).filter(|&place| firsts[row_of[samples[place]]] == samples[place]);
    let starts = starts.chain([samples.len()]).collect();
    Rows { len: firsts.len(), size: 1, packed: Some((samples, starts)) }
}

impl Rows {
    pub fn unpacked(len: usize) -> Self {
        Self::in_groups(len, 1)
    }

    /// Each `size` of so many `samples` are a row.
    pub fn in_groups(samples: usize, size: usize) -> Self {
        Self { len: samples / size, size, packed: None }
    }

    pub fn len(&self) -> usize {
        self.len
    }

    pub fn iter(&self) -> impl Iterator<Item = Row> {
        (0..self.len).map(|index| self.row(index))
    }

    /// The rows of step `number`, from 1. An epoch's last step takes what is left; nothing carries over.
    pub fn of_step(&self, number: u64, global_batch: usize, shuffle_seed: Option<u64>) -> Vec<Row> {
        let steps_an_epoch = self.len.div_ceil(global_batch) as u64;
        let (epoch, first) = ((number - 1) / steps_an_epoch, ((number - 1) % steps_an_epoch) as usize * global_batch);
        let index = |place| shuffle_seed.map_or(place, |seed| shuffled(place, self.len, mix(seed, epoch)));
        (first..self.len).take(global_batch).map(|place| self.row(index(place))).collect()
    }

    fn row(&self, index: usize) -> Row {
        match &self.packed {
            Some((samples, starts)) => samples[starts[index]..starts[index + 1]].to_vec(),
            None => (index * self.size..).take(self.size).collect(),
        }
    }
}

/// What comes at `place` in the permutation of `0..len` that `key` picks.
///
/// A Feistel network permutes the next power of four, and is applied again until the result is in range. So no list
/// of the rows is needed, and no dependency's update changes the order that a seed gives.
pub(crate) fn shuffled(mut place: usize, len: usize, key: u64) -> usize {
    const ROUNDS: u64 = 8;
    // Narrow halves would make some orders of a few rows likelier than others.
    let bits = len.next_power_of_two().ilog2().div_ceil(2).max(3);
    let mask = (1 << bits) - 1;
    loop {
        let (mut left, mut right) = (place >> bits, place & mask);
        for round in 0..ROUNDS {
            (left, right) = (right, left ^ (mix(key, right as u64 * ROUNDS + round) as usize & mask));
        }
        place = left << bits | right;
        if place < len {
            return place;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn packing_takes_the_longest_sample_first_and_the_fullest_row_that_has_room() {
        let packed = |lengths: &[usize], capacity, is_consecutive| {
            rows(lengths.iter().copied(), capacity, is_consecutive).iter().collect::<Vec<_>>()
        };
        assert_eq!(packed(&[2, 6, 4, 8, 5, 1, 4], Some(10), false), [&[0, 3][..], &[1, 2], &[4, 5, 6]]);
        assert_eq!(packed(&[3, 4, 2, 9, 1], Some(7), true), [&[0, 1][..], &[2], &[3], &[4]]);
        assert_eq!(packed(&[3, 4], None, false), [[0], [1]]);
    }

    /// TRL 1.20's `pack_dataset` with the strategy `bfd` makes these many rows of the same lengths.
    #[test]
    fn packing_makes_no_more_rows_than_trl_and_keeps_every_sample() {
        for (samples, longest, capacity, trls) in [(300, 100, 128, 115), (900, 512, 512, 446), (2500, 700, 1024, 853)] {
            let lengths: Vec<usize> = (0..samples).map(|sample| sample * sample * 7919 % 10007 % longest + 1).collect();
            let packed = rows(lengths.iter().copied(), Some(capacity), false);
            assert!(packed.len() <= trls, "{} rows against {trls}", packed.len());
            assert!(packed.iter().all(|row| row.iter().map(|&sample| lengths[sample]).sum::<usize>() <= capacity));
            let mut all: Vec<_> = packed.iter().flatten().collect();
            all.sort_unstable();
            assert!(all.into_iter().eq(0..samples));
        }
    }

    #[test]
    fn each_epoch_has_every_row_once_in_an_order_of_its_own() {
        let rows = rows([1; 10].into_iter(), None, false);
        let all: Vec<_> = rows.iter().collect();
        let steps: Vec<_> = (1..=6).map(|number| rows.of_step(number, 4, Some(7))).collect();
        assert_eq!(steps.iter().map(Vec::len).collect::<Vec<_>>(), [4, 4, 2, 4, 4, 2]);
        let epochs = [steps[..3].concat(), steps[3..].concat()];
        assert_ne!(epochs[0], epochs[1]);
        for mut epoch in epochs {
            assert_ne!(epoch, all);
            epoch.sort_by_key(|row| row[0]);
            assert_eq!(epoch, all);
        }
        assert_eq!((4..=6).flat_map(|number| rows.of_step(number, 4, None)).collect::<Vec<_>>(), all);
    }

    #[test]
    fn a_shuffle_of_any_length_is_a_permutation_that_favours_no_place() {
        for len in [1, 2, 63, 64, 65, 1000] {
            let mut order: Vec<_> = (0..len).map(|place| shuffled(place, len, 5)).collect();
            order.sort_unstable();
            assert!(order.into_iter().eq(0..len));
        }
        let mut firsts = [0; 5];
        (0..5000).for_each(|key| firsts[shuffled(0, 5, key)] += 1);
        assert!(firsts.iter().all(|count| (900..1100).contains(count)), "{firsts:?}");
    }
}
