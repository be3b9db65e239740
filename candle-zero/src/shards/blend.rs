//! Updates running statistics, which are frozen tensors to the optimizer.

use candle_core::{DType, Device, Result, Tensor};

use super::Shards;
use crate::offload::Content;
use crate::parameters::ROOT;

/// A move of one tensor by `share` of the way to `values`.
pub(crate) struct Blend {
    pub param: usize,
    pub values: Vec<f64>,
    pub share: f64,
}

impl Shards {
    /// Makes the moves in turn. It goes right before [`update`](Self::update), which gathers the root unit again.
    pub fn blend(&mut self, blends: &[Blend]) -> Result<()> {
        let mut changed = std::collections::BTreeSet::new();
        self.release(ROOT)?;
        for Blend { param, values, share } in blends {
            let index = self.locations[*param].flat;
            let flat = &self.flats[index];
            for piece in flat.layout.pieces(flat.layout.shard()).filter(|piece| piece.param == *param) {
                let old = flat.read(Content::Weights, piece.in_range..piece.in_range + piece.len)?;
                let old = old.force_contiguous()?.to_device(&Device::Cpu)?.to_dtype(DType::F64)?;
                let target = Tensor::new(&values[piece.in_tensor..][..piece.len], &Device::Cpu)?;
                let (new, weights) =
                    (((old * (1.0 - share))? + target * *share)?, flat.state_arrays()?.remove(0).buffer);
                weights.overwrite(piece.in_range, &new.to_dtype(weights.dtype())?)?;
            }
            changed.insert(index);
        }
        changed.into_iter().try_for_each(|index| self.flats[index].publish())
    }
}
