//! Puts sharded tensors together again, a bounded piece at a time.

use candle_core::{DType, Result, Tensor};
use candle_zero_kernels as kernels;

use super::{Flat, Shards};
use crate::collectives::{Group, Operation};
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
            let (keepers, layouts) = match &flat.expert_layouts {
                Some((keepers, layouts)) => (Some(keepers), &layouts[..]),
                None => (None, std::slice::from_ref(&flat.layout)),
            };
            let chunk = CHUNK.div_ceil(owners * layouts.len());
            for start in (0..shard_len).step_by(chunk) {
                let len = chunk.min(shard_len - start);
                let own = flat.read(content, start..start + len)?.to_device(group.device())?;
                let mut gathered = gather(&own, Some(group).filter(|_| owners > 1))?;
                if keepers.is_some() {
                    gathered = gather(&gathered, keepers)?;
                }
                for part in 0..layouts.len() * owners {
                    let first = part % owners * shard_len + start;
                    for piece in
                        layouts[part / owners].pieces(first..first + len).filter(|piece| is_wanted(piece.param))
                    {
                        sink(piece, gathered.narrow(0, part * len + piece.in_range, piece.len)?)?;
                    }
                }
            }
        }
        Ok(())
    }
}

/// The `values` of all ranks of `group`, or of this one alone, as a new f32 tensor.
fn gather(values: &Tensor, group: Option<&Group>) -> Result<Tensor> {
    let ((rank, ranks), len) = (group.map_or((0, 1), |group| (group.rank(), group.size())), values.elem_count());
    let gathered = kernels::empty(len * ranks, DType::F32, values.device())?;
    let own = gathered.narrow(0, rank * len, len)?;
    kernels::copy(values, &own)?;
    group.map_or(Ok(()), |group| group.start(Operation::AllGather, "tensors to export", &own, &gathered)?.wait())?;
    Ok(gathered)
}
