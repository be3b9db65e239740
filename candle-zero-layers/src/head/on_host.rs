//! Losses that are any function of a number for each token. Those are few, so the host works them out, in f64.

use candle_core::{DType, Device, Result, Tensor, Var, bail};
use candle_zero_kernels as kernels;

use super::Labels;

/// The rows of each sample that have a label.
fn rows_by_sample(labels: &Labels) -> Vec<Vec<usize>> {
    let mut all = vec![Vec::new(); labels.places().map(|(sample, _)| sample + 1).max().unwrap_or(0)];
    for (row, ((sample, _), label)) in labels.rows.iter().enumerate() {
        all[*sample].extend(label.map(|_| row));
    }
    all
}

/// From an f32 for each row, those of each sample's labels.
pub(super) fn by_sample(values: &Tensor, labels: &Labels) -> Result<Vec<Vec<f32>>> {
    let all = values.detach().flatten_all()?.to_vec1::<f32>()?;
    Ok(rows_by_sample(labels).into_iter().map(|rows| rows.into_iter().map(|row| all[row]).collect()).collect())
}

/// What `loss` makes of those, as a scalar in the graph of `values`.
pub(super) fn apply(
    values: &Tensor,
    labels: &Labels,
    loss: impl FnOnce(&[Tensor]) -> Result<Tensor>,
) -> Result<Tensor> {
    let tracked =
        |own: Vec<f32>| Var::new(own.into_iter().map(f64::from).collect::<Vec<_>>(), &Device::Cpu).map(Var::into_inner);
    let inputs = by_sample(values, labels)?.into_iter().map(tracked).collect::<Result<Vec<_>>>()?;
    let loss = loss(&inputs)?;
    if loss.rank() > 0 || !loss.device().is_cpu() {
        bail!("the loss must be one number on the CPU, but is {loss:?}: sum it");
    }
    let output = Tensor::new(loss.to_dtype(DType::F32)?.to_scalar::<f32>()?, values.device())?;
    if !values.track_op() {
        return Ok(output);
    }
    let (grads, mut slopes) = (loss.backward()?, vec![0f32; values.elem_count()]);
    for (rows, input) in rows_by_sample(labels).into_iter().zip(&inputs) {
        let own = grads.get(input).map(Tensor::to_vec1::<f64>).transpose()?.unwrap_or_default();
        rows.into_iter().zip(own).for_each(|(row, slope)| slopes[row] = slope as f32);
    }
    let slopes = Tensor::from_vec(slopes, values.shape(), values.device())?;
    candle_zero::with_input_backward(output, values, move |dy| kernels::converted(&slopes, Some(dy), DType::F32))
}
