//! Updates running statistics, which are frozen tensors to the optimizer.

use candle_core::{DType, Device, Result, Tensor};
use candle_zero_kernels::mix;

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
    pub fn blend(&mut self, blends: &[Blend], step: u64) -> Result<()> {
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
                let keys = (piece.in_tensor..).map(|at| mix(mix(step, *param as u64), at as u64));
                let new =
                    new.to_vec1::<f64>()?.into_iter().zip(keys).map(|(new, key)| dithered(new, weights.dtype(), key));
                weights.overwrite(piece.in_range, &Tensor::from_iter(new, &Device::Cpu)?.to_dtype(weights.dtype())?)?;
            }
            changed.insert(index);
        }
        changed.into_iter().try_for_each(|index| self.flats[index].publish())
    }
}

/// `value`, moved by up to half of `dtype`'s last place, so that it rounds to itself on average. A frozen tensor has no
/// master copy, and plain rounding to 16 bits would undo every small move.
fn dithered(value: f64, dtype: DType, key: u64) -> f64 {
    let fraction_bits = match dtype {
        DType::BF16 => 7.0,
        DType::F16 => 10.0,
        _ => return value,
    };
    value + (key as f64 / u64::MAX as f64 - 0.5) * (value.abs().log2().floor() - fraction_bits).exp2()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn moves_below_the_last_place_add_up() -> Result<()> {
        let mut running = 1.0;
        for step in 0..1000 {
            let new = dithered(0.99 * running + 0.01 * 1.3, DType::BF16, mix(step, 0));
            running = Tensor::new(new, &Device::Cpu)?.to_dtype(DType::BF16)?.to_dtype(DType::F64)?.to_scalar()?;
        }
        assert!((running - 1.3).abs() < 0.06, "{running}");
        Ok(())
    }
}
