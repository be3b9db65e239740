//! Which rows each step trains on. It depends on the global batch and the seed, never on the layout.

use std::ops::Range;

use candle_zero_kernels::mix;

/// A run of consecutive samples: one, unless they are packed.
pub(crate) type Row = Range<usize>;

/// The rows of an epoch. Unpacked, they take no memory.
pub(crate) struct Rows {
    len: usize,
    /// If the rows are packed: each one's first sample, and then the number of samples.
    starts: Option<Vec<usize>>,
}

/// Fills rows of `capacity` tokens with consecutive samples of these lengths; without a capacity, one sample a row.
pub(crate) fn rows(lengths: impl ExactSizeIterator<Item = usize>, capacity: Option<usize>) -> Rows {
    let samples = lengths.len();
    let Some(capacity) = capacity else { return Rows { len: samples, starts: None } };
    let (mut starts, mut filled) = (Vec::new(), 0);
    for (sample, length) in lengths.enumerate() {
        filled += length;
        if sample == 0 || filled > capacity {
            starts.push(sample);
            filled = length;
        }
    }
    let len = starts.len();
    starts.push(samples);
    Rows { len, starts: Some(starts) }
}

impl Rows {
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
        self.starts.as_ref().map_or(index..index + 1, |starts| starts[index]..starts[index + 1])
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
    fn packing_fills_rows_in_order() {
        assert!(rows([3, 4, 2, 9, 1].into_iter(), Some(7)).iter().eq([0..2, 2..3, 3..4, 4..5]));
        assert!(rows([3, 4].into_iter(), None).iter().eq([0..1, 1..2]));
    }

    #[test]
    fn each_epoch_has_every_row_once_in_an_order_of_its_own() {
        let rows = rows([1; 10].into_iter(), None);
        let all: Vec<_> = rows.iter().collect();
        let steps: Vec<_> = (1..=6).map(|number| rows.of_step(number, 4, Some(7))).collect();
        assert_eq!(steps.iter().map(Vec::len).collect::<Vec<_>>(), [4, 4, 2, 4, 4, 2]);
        let epochs = [steps[..3].concat(), steps[3..].concat()];
        assert_ne!(epochs[0], epochs[1]);
        for mut epoch in epochs {
            assert_ne!(epoch, all);
            epoch.sort_by_key(|row| row.start);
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
