//! Puts sharded tensors together again, a bounded piece at a time.

use candle_core::{DType, Result, Tensor};
use candle_zero_kernels as kernels;

use super::{Flat, Shards};
use crate::collectives::Operation;
use crate::layout::Piece;
use crate::offload::Content;

/// Elements gathered at a time, from all ranks together.
const CHUNK: usize = 1 << 22;

impl Shards {
    /// Gives `sink` every piece of every tensor that is wanted, as f32 on the rank's device.
    pub fn stream(
        &self,
        content: Content,
        is_wanted: impl Fn(usize) -> bool,
        mut sink: impl FnMut(Piece, Tensor) -> Result<()>,
    ) -> Result<()> {
        let has_wanted =
            |flat: &&Flat| flat.has(content) && flat.layout.entries.iter().any(|entry| is_wanted(entry.param));
        for flat in self.flats.iter().filter(has_wanted) {
            let group = &flat.grid.shards;
            let (shard_len, owners) = (flat.layout.shard_len, flat.layout.partition.count);
            let chunk = CHUNK.div_ceil(owners);
            for start in (0..shard_len).step_by(chunk) {
                let len = chunk.min(shard_len - start);
                let gathered = kernels::empty(len * owners, DType::F32, group.device())?;
                let own = gathered.narrow(0, flat.layout.partition.index * len, len)?;
                let values = flat.read(content, start..start + len)?.to_device(group.device())?;
                kernels::copy(&values, &own)?;
                if owners > 1 {
                    group.start(Operation::AllGather, "tensors to export", &own, &gathered)?.wait()?;
                }
                for owner in 0..owners {
                    let first = owner * shard_len + start;
                    for piece in flat.layout.pieces(first..first + len).filter(|piece| is_wanted(piece.param)) {
                        sink(piece, gathered.narrow(0, owner * len + piece.in_range, piece.len)?)?;
                    }
                }
            }
        }
        Ok(())
    }
}
