//! Which rows each step trains on. It depends on the global batch and the seed, never on the layout.

use std::ops::Range;

use candle_zero_kernels::mix;

/// A run of consecutive samples: one, unless they are packed.
pub(crate) type Row = Range<usize>;

/// Fills rows of `capacity` tokens with consecutive samples of these lengths; without a capacity, one sample a row.
pub(crate) fn rows(lengths: impl Iterator<Item = usize>, capacity: Option<usize>) -> Vec<Row> {
    let (mut rows, mut filled) = (Vec::<Row>::new(), 0);
    for (sample, length) in lengths.enumerate() {
        match rows.last_mut() {
            Some(row) if capacity.is_some_and(|capacity| filled + length <= capacity) => {
                (row.end, filled) = (sample + 1, filled + length);
            }
            _ => {
                rows.push(sample..sample + 1);
                filled = length;
            }
        }
    }
    rows
}

/// Each step's rows, epoch after epoch. An epoch's last step takes what is left; nothing carries over.
pub(crate) fn batches(rows: &[Row], global_batch: usize, shuffle_seed: Option<u64>) -> impl Iterator<Item = Vec<Row>> {
    (0..).flat_map(move |epoch| {
        let mut order = rows.to_vec();
        if let Some(seed) = shuffle_seed {
            // Our own generator, so that no dependency's update changes the order that a seed gives.
            order.sort_by_cached_key(|row| mix(mix(seed, epoch), row.start as u64));
        }
        order.chunks(global_batch).map(<[Row]>::to_vec).collect::<Vec<_>>()
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn packing_fills_rows_in_order() {
        assert_eq!(rows([3, 4, 2, 9, 1].into_iter(), Some(7)), [0..2, 2..3, 3..4, 4..5]);
        assert_eq!(rows([3, 4].into_iter(), None), [0..1, 1..2]);
    }

    #[test]
    fn each_epoch_has_every_row_once_in_an_order_of_its_own() {
        let all = rows([1; 10].into_iter(), None);
        let steps: Vec<_> = batches(&all, 4, Some(7)).take(6).collect();
        assert_eq!(steps.iter().map(Vec::len).collect::<Vec<_>>(), [4, 4, 2, 4, 4, 2]);
        let epochs = [steps[..3].concat(), steps[3..].concat()];
        assert_ne!(epochs[0], epochs[1]);
        for mut epoch in epochs {
            assert_ne!(epoch, all);
            epoch.sort_by_key(|row| row.start);
            assert_eq!(epoch, all);
        }
        assert_eq!(batches(&all, 4, None).take(3).flatten().collect::<Vec<_>>(), all);
    }
}
