//! The groups that a run's ranks form, and which of them a flat buffer lives in.
//!
//! ```text
//! shards    | rank 0 | rank 1 |      gradients are reduce-scattered along a row,
//! shards    | rank 2 | rank 3 |      then all-reduced down a column, among replicas
//! ```

use candle_core::Result;

use super::Group;

/// The ranks that one flat buffer's gradients are summed over.
#[derive(Clone)]
pub(crate) struct Grid {
    /// The ranks that hold one copy of it between them, or all ranks if it is not sharded.
    pub shards: Group,
    /// Under hybrid sharding, the ranks that hold the same shard as this one.
    pub replicas: Option<Group>,
}

pub(crate) struct Mesh {
    pub sharded: Grid,
    pub replicated: Grid,
    /// The ranks that run the same micro-batches as this one, each on a part of the tokens.
    pub sequence: Group,
}

impl Mesh {
    /// Each size is a number of consecutive ranks. All ranks must call it.
    pub fn new(all: &Group, shard_size: usize, sequence_size: usize) -> Result<Self> {
        let row = |size: usize| match size {
            _ if size >= all.size() => Ok(all.clone()),
            _ => all.split(all.rank() / size),
        };
        let sequence = if sequence_size == 1 { Group::single(all.device()) } else { row(sequence_size)? };
        let shards = row(shard_size)?;
        let replicas = (shard_size < all.size()).then(|| all.split(all.rank() % shard_size)).transpose()?;
        Ok(Self {
            sharded: Grid { shards, replicas },
            replicated: Grid { shards: all.clone(), replicas: None },
            sequence,
        })
    }
}
