//! The groups that a run's ranks form, and which of them a flat buffer lives in.
//!
//! ```text
//! shards    | rank 0 | rank 1 |      gradients are reduce-scattered along a row,
//! shards    | rank 2 | rank 3 |      then all-reduced down a column, among replicas
//! ```
//!
//! Under expert parallelism, consecutive ranks have different experts. The ranks that have the same ones form such a grid
//! of their own.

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

/// For what is sharded, and for what is not.
#[derive(Clone)]
pub(crate) struct Grids {
    pub sharded: Grid,
    pub replicated: Grid,
}

pub(crate) struct Mesh {
    pub common: Grids,
    pub of_experts: Grids,
    /// The ranks that run the same micro-batches as this one, each on a part of the tokens.
    pub sequence: Group,
    /// The ranks that have all experts between them.
    pub experts: Group,
}

impl Mesh {
    /// Each size is a number of consecutive ranks. All ranks must call it.
    pub fn new(all: &Group, shard_size: usize, sequence_size: usize, expert_size: usize) -> Result<Self> {
        let row = |size: usize| if size == 1 { Ok(Group::single(all.device())) } else { rows(all, size) };
        let (sequence, experts, common) = (row(sequence_size)?, row(expert_size)?, Grids::new(all, shard_size)?);
        let of_experts = match experts.size() {
            1 => common.clone(),
            size => Grids::new(&all.split(|rank| rank % size)?, shard_size.div_ceil(size))?,
        };
        Ok(Self { common, of_experts, sequence, experts })
    }
}

impl Grids {
    fn new(all: &Group, shard_size: usize) -> Result<Self> {
        let shards = rows(all, shard_size)?;
        let replicas = (shard_size < all.size()).then(|| all.split(|rank| rank % shard_size)).transpose()?;
        Ok(Self { sharded: Grid { shards, replicas }, replicated: Grid { shards: all.clone(), replicas: None } })
    }
}

/// Into groups of `size`.
fn rows(all: &Group, size: usize) -> Result<Group> {
    if size >= all.size() { Ok(all.clone()) } else { all.split(|rank| rank / size) }
}
