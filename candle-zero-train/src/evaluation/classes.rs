//! Precision, recall and F1 of classes, as scikit-learn has them.

/// Of one class, or of all entities.
#[derive(Clone, Copy, Default)]
pub(super) struct Counts {
    pub correct: usize,
    pub predicted: usize,
    pub wanted: usize,
}

impl Counts {
    /// Precision, recall and F1. A share of nothing is 0.
    pub fn shares(self) -> [f64; 3] {
        let share = |part: usize, all: usize| part as f64 / all.max(1) as f64;
        let Self { correct, predicted, wanted } = self;
        [share(correct, predicted), share(correct, wanted), share(2 * correct, predicted + wanted)]
    }
}

pub(super) fn named(shares: [f64; 3]) -> Vec<(&'static str, f64)> {
    ["precision", "recall", "f1"].into_iter().zip(shares).collect()
}

pub(super) struct Tally(Vec<Counts>);

impl Tally {
    pub fn new(classes: usize) -> Self {
        Self(vec![Counts::default(); classes])
    }

    pub fn add(&mut self, label: usize, predicted: usize) {
        self.0[label].wanted += 1;
        self.0[predicted].predicted += 1;
        self.0[label].correct += usize::from(label == predicted);
    }

    pub fn accuracy(&self) -> f64 {
        let sum = |part: fn(&Counts) -> usize| self.0.iter().map(part).sum::<usize>() as f64;
        sum(|own| own.correct) / sum(|own| own.wanted)
    }

    /// Of two classes, those of the second. Of more, the means over those that are wanted or predicted at all.
    pub fn scores(&self) -> Vec<(&'static str, f64)> {
        let seen = Vec::from_iter(self.0.iter().filter(|own| own.wanted + own.predicted > 0).map(|own| own.shares()));
        let means = [0, 1, 2].map(|at| seen.iter().map(|own| own[at]).sum::<f64>() / seen.len() as f64);
        match self.0[..] {
            [_, second] => [named(second.shares()), vec![("f1_macro", means[2])]].concat(),
            _ => named(means),
        }
    }
}
