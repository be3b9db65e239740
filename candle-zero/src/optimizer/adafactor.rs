//! Adafactor.

use candle_core::{DType, Result, Shape, Tensor, bail};

use super::arithmetic::{add_at, blend, norms, squares};
use super::config::check_positive;
use super::{Extent, Optimizer, Part, Slot, TensorInfo, Update};

/// Added to each squared gradient.
const EPS: f64 = 1e-30;
/// Under `scale_parameter`, weights with a smaller root mean square count as this large.
const SMALLEST_SCALE: f64 = 1e-3;

/// transformers' `Adafactor` with no first moment and no `relative_step`. For a matrix, it keeps only the means of the
/// second moment over each row and each column. The default is what transformers' `Trainer` sets up.
#[derive(Clone, Copy, Debug, PartialEq, serde::Serialize)]
#[non_exhaustive]
pub struct Adafactor {
    /// Multiply each tensor's rate by the root mean square of its weights, as T5 was trained.
    pub scale_parameter: bool,
    /// The largest root mean square of a tensor's update, before the rate.
    pub clip_threshold: f64,
    /// Update `t` has the share `t ^ decay_rate` in the second moment.
    pub decay_rate: f64,
}

impl Default for Adafactor {
    fn default() -> Self {
        Self { scale_parameter: false, clip_threshold: 1.0, decay_rate: -0.8 }
    }
}

/// A tensor as a stack of matrices: their number, rows and columns.
fn stack(shape: &Shape) -> Option<[usize; 3]> {
    let [leading @ .., rows, columns] = shape.dims() else { return None };
    Some([leading.iter().product(), *rows, *columns])
}

/// Consecutive elements of a stack that form a box: whole matrices, whole rows of one matrix, or a part of one row.
struct Patch {
    values: Tensor,
    /// Where its elements begin in the part.
    at: usize,
    /// Where its rows and its columns begin in a vector of all the stack's rows, followed by all its columns.
    lines: [usize; 2],
}

/// Cuts the `values` of a stack from `offset` on into five patches at most.
fn patches([count, rows, columns]: [usize; 3], offset: usize, values: &Tensor) -> Result<Vec<Patch>> {
    let (mut patches, mut at) = (Vec::new(), 0);
    while at < values.elem_count() {
        let (first, left) = (offset + at, values.elem_count() - at);
        let (matrix, row, column) = (first / (rows * columns), first / columns % rows, first % columns);
        let dims = match (row, column) {
            (0, 0) if left >= rows * columns => (left / (rows * columns), rows, columns),
            (_, 0) if left >= columns => (1, (left / columns).min(rows - row), columns),
            _ => (1, 1, left.min(columns - column)),
        };
        let (len, lines) = (dims.0 * dims.1 * dims.2, [first / columns, count * rows + matrix * columns + column]);
        patches.push(Patch { values: values.narrow(0, at, len)?.reshape(dims)?, at, lines });
        at += len;
    }
    Ok(patches)
}

impl Adafactor {
    /// The second moment after it has taken in `squares`.
    fn averaged(&self, step: &Update, moment: &Tensor, squares: &Tensor) -> Result<Tensor> {
        let share = (step.number as f64).powf(self.decay_rate);
        let average = squares.affine(share, share * EPS)?;
        blend(&average, 1.0, moment, 1.0 - share)?;
        Ok(average)
    }

    /// The update before clipping, in pieces that each come with their place in the part.
    fn directions(&self, step: &Update, part: &Part) -> Result<Vec<(usize, Tensor)>> {
        let gradient = part.gradient()?;
        let Some(stack) = stack(&part.tensor.shape) else {
            let moment = self.averaged(step, &part.state[0], &gradient.sqr()?)?;
            return Ok(vec![(0, (gradient / moment.sqrt()?)?)]);
        };
        let direction = |Patch { values, at, lines }| {
            let (count, rows, columns) = values.dims3()?;
            let by_row = part.totals[0].narrow(0, lines[0], count * rows)?.reshape((count, rows, 1))?;
            let by_column = part.totals[0].narrow(0, lines[1], count * columns)?.reshape((count, 1, columns))?;
            Ok((at, values.broadcast_mul(&by_row)?.broadcast_mul(&by_column)?))
        };
        patches(stack, part.offset, &gradient)?.into_iter().map(direction).collect()
    }
}

impl Optimizer for Adafactor {
    fn name(&self) -> &str {
        "adafactor"
    }

    fn settings(&self) -> Option<serde_json::Value> {
        serde_json::to_value(self).ok()
    }

    fn has_momentum(&self) -> bool {
        false
    }

    fn slots(&self, tensor: &TensorInfo) -> Vec<Slot> {
        let Some([count, rows, columns]) = stack(&tensor.shape) else { return vec![Slot::new("exp_avg_sq")] };
        let means = |name, len| Slot { extent: Extent::Whole(count * len), ..Slot::new(name) };
        vec![means("exp_avg_sq_row", rows), means("exp_avg_sq_col", columns)]
    }

    /// For matrices, the squared gradient of each row and column. Then the squares of the weights and of the update.
    fn sums(&self, tensor: &TensorInfo) -> Vec<usize> {
        stack(&tensor.shape).map(|[count, rows, columns]| count * (rows + columns)).into_iter().chain([2]).collect()
    }

    fn measure(&self, step: &Update, part: &Part, sum: &Tensor) -> Result<()> {
        let Some(stack) = stack(&part.tensor.shape).filter(|_| part.totals.is_empty()) else {
            add_at(sum, 0, &squares(&part.weights)?)?;
            return self.directions(step, part)?.iter().try_for_each(|(_, piece)| add_at(sum, 1, &squares(piece)?));
        };
        for Patch { values, lines, .. } in patches(stack, part.offset, &part.gradient()?.sqr()?)? {
            let (count, rows, _) = values.dims3()?;
            add_at(sum, lines[0], &values.sum(2)?)?;
            // candle sums slowly over any axis but the last.
            add_at(sum, lines[1], &Tensor::ones((count, 1, rows), DType::F32, values.device())?.matmul(&values)?)?;
        }
        Ok(())
    }

    /// Turns the sums of rows and columns into what their gradients are multiplied by.
    fn conclude(
        &self,
        step: &Update,
        tensor: &TensorInfo,
        index: usize,
        sum: Tensor,
        state: &[Tensor],
    ) -> Result<Tensor> {
        let Some([count, rows, columns]) = stack(&tensor.shape).filter(|_| index == 0) else { return Ok(sum) };
        for (moment, first, summed) in [(&state[0], 0, columns), (&state[1], count * rows, rows)] {
            let means = (sum.narrow(0, first, moment.elem_count())? / summed as f64)?;
            moment.slice_set(&self.averaged(step, moment, &means)?, 0, 0)?;
        }
        let by_row = state[0].reshape((count, rows))?;
        let by_row = by_row.broadcast_div(&by_row.mean_keepdim(1)?)?.flatten_all()?;
        Tensor::cat(&[&by_row, &state[1]], 0)?.sqrt()?.recip()
    }

    fn update(&self, step: &Update, part: &Part) -> Result<()> {
        let root = (part.tensor.shape.elem_count() as f64).sqrt();
        let [weights_rms, update_rms] = norms(&part.totals[part.totals.len() - 1])?.map(|norm| norm / root);
        let rate = step.learning_rate * if self.scale_parameter { weights_rms.max(SMALLEST_SCALE) } else { 1.0 };
        let clipping = (update_rms / self.clip_threshold).max(1.0);
        for (at, direction) in self.directions(step, part)? {
            let weights = part.weights.narrow(0, at, direction.elem_count())?;
            blend(&weights, 1.0 - rate * step.weight_decay, &direction, -rate / clipping)?;
        }
        let Some(moment) = part.state.first() else { return Ok(()) };
        moment.slice_set(&self.averaged(step, moment, &part.gradient()?.sqr()?)?, 0, 0)
    }

    fn check(&self, _: &[TensorInfo]) -> Result<()> {
        if !(-1.0..=0.0).contains(&self.decay_rate) {
            bail!("Adafactor's decay_rate must be from -1 to 0, not {}", self.decay_rate);
        }
        check_positive("Adafactor's clip_threshold", self.clip_threshold)
    }
}
