//! What the rows of some hidden states are to predict.

use std::ops::Range;

use crate::tokens::select;

/// The label, if any, of each row that this rank holds.
#[derive(Clone, Debug)]
pub struct Labels {
    /// Each with its sample, and its position there.
    pub(super) rows: Vec<((usize, usize), Option<u32>)>,
    /// Of the whole batch, which ranks may share.
    pub(super) targets: usize,
}

impl Labels {
    /// From each of a batch's tokens, as its sample, its position and its label. This rank holds the tokens `own`.
    pub fn new(tokens: impl IntoIterator<Item = ((usize, usize), Option<u32>)>, own: Range<usize>) -> Self {
        let all: Vec<_> = tokens.into_iter().collect();
        Self { targets: all.iter().filter(|(_, label)| label.is_some()).count(), rows: select(all, own) }
    }

    /// The same from the labels of each sample's tokens, from its first on.
    pub fn of_samples(samples: impl Iterator<Item = impl IntoIterator<Item = Option<u32>>>, own: Range<usize>) -> Self {
        let placed = samples.enumerate().flat_map(|(sample, labels)| {
            labels.into_iter().enumerate().map(move |(position, label)| ((sample, position), label))
        });
        Self::new(placed, own)
    }

    /// The sample and the position of each row.
    pub fn places(&self) -> impl Iterator<Item = (usize, usize)> {
        self.rows.iter().map(|(place, _)| *place)
    }

    /// The rows that have a label or, if none has, the first; and the labels of just these.
    pub fn picked(&self) -> (Vec<u32>, Self) {
        let (mut picked, _) = self.present();
        picked.resize(picked.len().max(1), 0);
        let rows = picked.iter().map(|&row| self.rows[row as usize]).collect();
        (picked, Self { rows, ..*self })
    }

    /// The rows that have a label, and their labels.
    pub(super) fn present(&self) -> (Vec<u32>, Vec<u32>) {
        (0..).zip(&self.rows).filter_map(|(row, (_, label))| Some((row, (*label)?))).unzip()
    }
}
