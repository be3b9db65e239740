//! What a collective does, and how the ranks tell whether they are at the same one.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::ops::Range;

use candle_core::{Result, bail};

pub(super) const SAME_ORDER: &str =
    "every rank must run the same units in the same order, and equally many micro-batches";

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Operation {
    /// `output` gets every rank's `input`, in rank order. `input` may be this rank's part of `output`.
    AllGather,
    /// `output` gets this rank's part of the sum of all `input`s. It may be that part of `input`.
    ReduceScatter,
    /// `output`, which is `input`, gets the sum of all `input`s.
    AllReduce,
    /// The part `send[r]` of `input` goes to rank `r`, and what comes from rank `r` fills `receive[r]` of `output`.
    AllToAll { send: Vec<Range<usize>>, receive: Vec<Range<usize>> },
}

impl Operation {
    /// Of an input of `elements`, those that `rank` of `ranks` sends in a ring, which no other algorithm undercuts.
    pub(super) fn elements_sent(&self, elements: usize, rank: usize, ranks: usize) -> usize {
        match self {
            Self::AllGather => elements * (ranks - 1),
            Self::ReduceScatter => elements * (ranks - 1) / ranks,
            Self::AllReduce => 2 * elements * (ranks - 1) / ranks,
            Self::AllToAll { send, .. } => elements - send[rank].len(),
        }
    }

    /// The same text on all ranks that are at the same collective.
    pub(super) fn label(&self, subject: &str, elements: usize) -> String {
        match self {
            Self::AllToAll { .. } => format!("AllToAll of {subject}"),
            _ => format!("{self:?} of {subject} ({elements} elements)"),
        }
    }
}

pub(super) fn digest(value: impl Hash) -> u64 {
    let mut hasher = DefaultHasher::new();
    value.hash(&mut hasher);
    hasher.finish()
}

/// A collective's place among those of its group. The default stands before the first of the whole run's group.
#[derive(Clone, Debug, Default, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub(super) struct Call {
    pub group: u64,
    /// From 1.
    pub number: u64,
    /// A digest of the group's labels up to this one.
    pub history: u64,
    pub label: String,
}

impl Call {
    pub fn next(&self, label: String) -> Self {
        Self { group: self.group, number: self.number + 1, history: digest((self.history, &label)), label }
    }

    /// The label without the size, for a profile.
    pub fn name(&self) -> &str {
        self.label.rsplit_once(" (").map_or(&self.label, |(name, _)| name)
    }

    /// Fails unless all of a group's `members` have the same label.
    pub fn compare(members: &[usize], labels: &[&str]) -> Result<()> {
        if let Some(other) = labels.iter().position(|label| *label != labels[0]) {
            let [first, second] = [0, other].map(|at| format!("rank {} is at {}", members[at], labels[at]));
            bail!("{first}, but {second}: {SAME_ORDER}");
        }
        Ok(())
    }
}
