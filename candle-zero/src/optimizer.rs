//! AdamW over one rank's shard of a flat buffer.

use std::ops::Range;

use candle_core::{DType, Result, Tensor};
use candle_zero_kernels::{self as kernels, AdamWStep};

use crate::layout::Layout;

pub(crate) struct OptimizerState {
    first_moment: Tensor,
    second_moment: Tensor,
}

impl OptimizerState {
    pub fn new(master: &Tensor) -> Result<Self> {
        let zeros = || Tensor::zeros(master.shape(), DType::F32, master.device());
        Ok(Self { first_moment: zeros()?, second_moment: zeros()? })
    }

    /// Updates each tensor for which `step_of` gives settings. `weights` gets the result too, if it is not `master`.
    pub fn update(
        &mut self,
        layout: &Layout,
        master: &Tensor,
        gradient: &Tensor,
        weights: Option<&Tensor>,
        step_of: impl Fn(usize) -> Option<AdamWStep>,
    ) -> Result<()> {
        // Neighbours with equal settings take one launch.
        let mut runs = Vec::<(Range<usize>, AdamWStep)>::new();
        for piece in layout.pieces(layout.shard()) {
            let Some(step) = step_of(piece.param) else { continue };
            match runs.last_mut() {
                Some((run, same))
                    if (run.end, same.step, same.weight_decay) == (piece.in_range, step.step, step.weight_decay) =>
                {
                    run.end += piece.len
                }
                _ => runs.push((piece.in_range..piece.in_range + piece.len, step)),
            }
        }
        runs.iter().try_for_each(|(run, step)| {
            let part = |tensor: &Tensor| tensor.narrow(0, run.start, run.len());
            let (first, second) = (part(&self.first_moment)?, part(&self.second_moment)?);
            let weights = weights.map(part).transpose()?;
            kernels::adamw(&part(master)?, &first, &second, &part(gradient)?, weights.as_ref(), step)
        })
    }
}
