//! The likeliest output of each row, with the logits of only a chunk of tokens at a time.

use candle_core::{DType, Result, Tensor};
use candle_zero_kernels as kernels;

use super::Head;

/// Outside training.
pub(super) fn outputs(head: &Head, chunk: usize, x: &Tensor) -> Result<Vec<u32>> {
    // A scale and a cap keep the order, and would each take a copy of the logits.
    let head = Head { logit_scale: 1.0, logit_cap: None, ..head.clone() };
    let mut best = vec![(f32::NEG_INFINITY, 0); x.dim(0)?];
    head.weight.expose()?;
    // Tiles outside, since each is a collective and ranks have different numbers of chunks.
    head.weight.for_tiles(|range, tile| {
        for (index, best) in best.chunks_mut(chunk).enumerate() {
            let products = kernels::matmul(&x.narrow(0, index * chunk, best.len())?, &tile.weight()?.t()?, None)?;
            let logits = head.finish_logits(products, range.start)?.contiguous()?;
            let columns = logits.argmax_keepdim(1)?;
            let largest = logits.gather(&columns, 1)?.to_dtype(DType::F32)?.flatten_all()?.to_vec1::<f32>()?;
            for ((best, column), logit) in best.iter_mut().zip(columns.flatten_all()?.to_vec1::<u32>()?).zip(largest) {
                if logit > best.0 {
                    *best = (logit, range.start as u32 + column);
                }
            }
        }
        Ok(())
    })?;
    Ok(best.into_iter().map(|(_, output)| output).collect())
}
