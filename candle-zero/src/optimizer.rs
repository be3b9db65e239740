//! AdamW over one rank's shard of a flat buffer, wherever that lies.

use std::ops::Range;

use candle_core::{Result, Tensor};
use candle_zero_kernels::{self as kernels, AdamWStep};

use crate::layout::Layout;

/// The first and the second.
pub(crate) type Moments = [Tensor; 2];

/// Ranges of a shard, each with its settings for one step.
pub(crate) type Runs = Vec<(Range<usize>, AdamWStep)>;

/// The tensors for which `step_of` gives settings. Neighbours with equal settings take one launch.
pub(crate) fn runs(layout: &Layout, step_of: impl Fn(usize) -> Option<AdamWStep>) -> Runs {
    let mut runs = Runs::new();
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
    runs
}

/// Updates the part `range` of a shard, which is what the tensors hold. `weights` gets the result too.
pub(crate) fn update(
    runs: &Runs,
    range: Range<usize>,
    master: &Tensor,
    moments: &Moments,
    gradient: &Tensor,
    weights: Option<&Tensor>,
) -> Result<()> {
    for (run, step) in runs {
        let (start, end) = (run.start.max(range.start), run.end.min(range.end));
        if start < end {
            let part = |tensor: &Tensor| tensor.narrow(0, start - range.start, end - start);
            let (first, second, weights) = (part(&moments[0])?, part(&moments[1])?, weights.map(part).transpose()?);
            kernels::adamw(&part(master)?, &first, &second, &part(gradient)?, weights.as_ref(), step)?;
        }
    }
    Ok(())
}
