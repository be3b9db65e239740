//! Gives every rank a tensor's rows for the whole global batch, and each row the gradient of all ranks' losses.

use candle_core::{DType, Result, Tensor, bail};

use super::{Engine, MicroBatch};
use crate::collectives::{Group, gather};
use crate::graph::with_backward;

impl Engine {
    /// For a loss that compares rows with each other, such as one with in-batch negatives. The first axis of `own` is
    /// the rows of `batch`. That of the result is all rows that [`micro_batches`](Self::micro_batches) was given, in
    /// their order, among which this rank's start at [`MicroBatch::first`].
    ///
    /// Each rank gives the loss of its own rows to the backward, as ever, and the gradient of each row returns to its
    /// rank. So every rank must call it, a filler too, and use the result in the same way. It fails if the rows take
    /// more than one micro-batch a rank, since they then never exist together.
    pub fn all_gather<T>(&self, batch: &MicroBatch<T>, own: &Tensor) -> Result<Tensor> {
        if self.runtime.mesh.sequence.size() > 1 {
            bail!("`all_gather` needs whole rows, but under `sequence_parallel` a rank has only some of their tokens");
        }
        if own.dims().first() != Some(&batch.len()) || own.elem_count() == 0 {
            bail!("`all_gather` needs values for each of {} rows along the first axis, not {own:?}", batch.len());
        }
        let (group, dtype) = (self.group(), own.dtype());
        if !dtype.is_float() && ![DType::U8, DType::U32].contains(&dtype) {
            bail!("`all_gather` takes floats, u8 and u32, not {}", dtype.as_str());
        }
        let parts = parts(group, batch, own)?;
        let present: usize = parts.iter().filter(|part| !part.is_filler).map(|part| part.rows).sum();
        let all = batch.global_len();
        if all != present {
            bail!(
                "`all_gather` sees only {present} of the global batch's {all} rows, so the loss would change with the \
                 layout. Do without gradient accumulation: give each of the {} rank(s) {} rows at a time, and turn on \
                 recompute if they do not fit",
                group.size(),
                all.div_ceil(group.size())
            );
        }
        if group.size() == 1 {
            return Ok(own.clone());
        }
        // A filler travels too, which spares the collectives any empty buffer.
        let lengths: Vec<usize> = parts.iter().map(|part| part.rows).collect();
        let joined = match dtype.is_float() {
            true => join(group, own, &lengths)?,
            false => join(group, &own.to_dtype(DType::F64)?, &lengths)?.to_dtype(dtype)?,
        };
        if lengths.iter().sum::<usize>() == all {
            return Ok(joined);
        }
        let is_kept = parts.iter().flat_map(|part| std::iter::repeat_n(!part.is_filler, part.rows));
        let kept = (0u32..).zip(is_kept).filter_map(|(row, is_kept)| is_kept.then_some(row));
        joined.index_select(&Tensor::from_iter(kept, own.device())?, 0)
    }
}

/// What one rank brings.
struct Part {
    rows: usize,
    is_filler: bool,
}

/// Every rank's. Fails on all of them unless their rows are alike: NCCL would wait for ever for a part of another size.
fn parts<T>(group: &Group, batch: &MicroBatch<T>, own: &Tensor) -> Result<Vec<Part>> {
    let gradient = if own.track_op() { "with" } else { "without" };
    let form = format!("{:?} in {} {gradient} a gradient", &own.dims()[1..], own.dtype().as_str());
    let facts = [batch.len() as f64, batch.is_filler().into()].into_iter().chain(form.bytes().map(f64::from));
    let all = gather(group, &facts.collect::<Vec<_>>())?;
    let form_of = |rank: usize| all[rank][2..].iter().map(|&byte| byte as u8 as char).collect::<String>();
    if let Some(other) = (1..all.len()).find(|&rank| form_of(rank) != form_of(0)) {
        bail!(
            "`all_gather` needs rows of one kind, but rank 0 has rows of {}, and rank {other} of {}. Pad them to a \
             length that all ranks know",
            form_of(0),
            form_of(other)
        );
    }
    Ok(all.iter().map(|facts| Part { rows: facts[0] as usize, is_filler: facts[1] > 0.0 }).collect())
}

/// All ranks' tensors, of these `lengths`, one after another.
fn join(group: &Group, own: &Tensor, lengths: &[usize]) -> Result<Tensor> {
    let (group, shape, ranks) = (group.clone(), own.shape().clone(), group.size());
    let width = shape.elem_count() / lengths[group.rank()];
    let theirs: Vec<usize> = lengths.iter().map(|rows| rows * width).collect();
    let ours = vec![shape.elem_count(); ranks];
    let copies = Tensor::cat(&vec![own.detach().flatten_all()?; ranks], 0)?;
    let dims = [&[lengths.iter().sum::<usize>()], &shape.dims()[1..]].concat();
    let joined = group.all_to_all("gathered rows", &copies, &ours, &theirs)?.reshape(dims)?;
    with_backward(joined, &[own], move |_, gradient| {
        let each = group.all_to_all("the gradients of gathered rows", &gradient.flatten_all()?, &theirs, &ours)?;
        let wide = if each.dtype() == DType::F64 { DType::F64 } else { DType::F32 };
        let sum = each.to_dtype(wide)?.reshape((ranks, ()))?.sum(0)?;
        Ok(vec![Some(sum.to_dtype(each.dtype())?.reshape(&shape)?)])
    })
}
