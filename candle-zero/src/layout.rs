//! Where each tensor lies in a unit's flat buffer, and which part a rank owns.
//!
//! ```text
//! | q ......... | k .... |pad| norm |pad|     pad    |    tensors start at multiples of ALIGNMENT
//! |    rank 0     |     rank 1     |     rank 2      |    equal shards; a boundary may cut a tensor
//! ```
//!
//! Padding is zero in weights and gradients, and the optimizer never visits it.

use std::ops::Range;

/// Elements. Sixteen bytes of bf16 is what vector loads and cuBLAS's fast kernels need.
const ALIGNMENT: usize = 8;
/// Elements. Shards are longer than they must be, so that collectives copy whole cache lines.
const SHARD_ALIGNMENT: usize = 64;

/// One of `count` equal shards.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Partition {
    pub index: usize,
    pub count: usize,
}

/// A tensor's place in the buffer.
#[derive(Clone, Debug)]
pub(crate) struct Entry {
    pub param: usize,
    pub range: Range<usize>,
    /// If the buffer holds a tile of the tensor, or some of its experts, where that part starts in the tensor.
    pub first: usize,
}

/// The part of one tensor that lies in some range of the buffer.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Piece {
    pub param: usize,
    pub in_tensor: usize,
    pub in_range: usize,
    pub len: usize,
}

#[derive(Clone, Debug)]
pub(crate) struct Layout {
    pub entries: Vec<Entry>,
    pub partition: Partition,
    pub shard_len: usize,
}

impl Layout {
    /// Lays out `(param, range of its elements)` in the given order. No shard begins inside a `block` of a tensor's elements,
    /// counted from its start. That is a power of two.
    pub fn new(parts: impl IntoIterator<Item = (usize, Range<usize>)>, partition: Partition, block: usize) -> Self {
        let mut end = 0usize;
        let place = |(param, part): (usize, Range<usize>)| {
            let start = end.next_multiple_of(ALIGNMENT.max(block));
            end = start + part.len();
            Entry { param, range: start..end, first: part.start }
        };
        let entries = parts.into_iter().map(place).collect();
        let shard_len = end.max(1).div_ceil(partition.count).next_multiple_of(SHARD_ALIGNMENT.max(block));
        Self { entries, partition, shard_len }
    }

    pub fn len(&self) -> usize {
        self.shard_len * self.partition.count
    }

    /// This rank's range of the buffer.
    pub fn shard(&self) -> Range<usize> {
        self.partition.index * self.shard_len..(self.partition.index + 1) * self.shard_len
    }

    /// The range from the first of `entries` to the last.
    pub fn span(&self, entries: &Range<usize>) -> Range<usize> {
        self.entries[entries.start].range.start..self.entries[entries.end - 1].range.end
    }

    /// The tensors' parts within `range`, without padding.
    pub fn pieces(&self, range: Range<usize>) -> impl Iterator<Item = Piece> {
        self.entries.iter().filter_map(move |entry| {
            let (start, end) = (entry.range.start.max(range.start), entry.range.end.min(range.end));
            (start < end).then(|| Piece {
                param: entry.param,
                in_tensor: entry.first + start - entry.range.start,
                in_range: start - range.start,
                len: end - start,
            })
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn shards_cover_every_element_once() {
        let sizes = [0, 1, 57, 300, 0, 8];
        for (count, block) in (1..=7).flat_map(|count| [(count, 1), (count, 256)]) {
            let mut next = vec![0; sizes.len()];
            for index in 0..count {
                let layout =
                    Layout::new(sizes.into_iter().map(|len| 0..len).enumerate(), Partition { index, count }, block);
                assert!(layout.entries.iter().all(|entry| entry.range.start % ALIGNMENT == 0));
                for piece in layout.pieces(layout.shard()) {
                    assert_eq!((piece.in_tensor, piece.in_tensor % block), (next[piece.param], 0));
                    assert!(piece.in_range + piece.len <= layout.shard_len);
                    next[piece.param] += piece.len;
                }
            }
            assert_eq!(next, sizes);
        }
    }
}
