//! AdamW over one rank's shard of a flat buffer, wherever that lies.

mod config;

use std::ops::Range;
use std::sync::Arc;

use candle_core::{Result, Tensor};
use candle_zero_kernels::{self as kernels, AdamWStep};

pub use config::OptimizerConfig;
pub(crate) use config::check_positive;

use crate::layout::{Layout, Piece};
use crate::offload::Shelf;

/// A flat array, wherever it lies.
#[derive(Clone)]
#[allow(dead_code)]
pub(crate) enum Buffer {
    Device(Tensor),
    Shelved(Arc<Shelf>),
}

/// Some of a rank's state, as a checkpoint sees it.
#[allow(dead_code)]
pub(crate) struct StateArray {
    pub name: &'static str,
    pub buffer: Buffer,
    /// Which elements of which tensor's array of that name lie where in the buffer. Several ranks may hold one piece.
    pub pieces: Vec<Piece>,
}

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
