//! The embedding and the loss over a matrix of which only a tile of rows is present at a time.
//!
//! No tile's logits can be turned into their gradient before all tiles have been seen. So the loss keeps each token's
//! log-sum-exp, and its backward computes the logits again: four matrix products, where the whole matrix takes three.

use std::ops::Range;

use candle_core::{DType, Device, Error, Result, Tensor};
use candle_zero::{Block, Needs, Param};
use candle_zero_kernels::{self as kernels, Lookup, Target};

use super::ends::{HeadCall, among_all_tokens};

fn within(tile: &Range<usize>, row: u32) -> Option<u32> {
    tile.contains(&(row as usize)).then(|| row - tile.start as u32)
}

/// The tokens whose rows are in the tile, and those rows.
fn lookups(ids: &Lookup, tile: &Range<usize>, device: &Device) -> Result<(Lookup, Lookup)> {
    let inside = (0..).zip(ids.rows()).filter_map(|(token, &row)| Some((token, within(tile, row)?)));
    let (tokens, rows): (Vec<u32>, Vec<u32>) = inside.unzip();
    Ok((Lookup::new(&tokens, device)?, Lookup::new(&rows, device)?))
}

pub(super) fn embedding(table: &Param, ids: &Lookup) -> Result<Tensor> {
    let mut output: Option<Tensor> = None;
    table.for_tiles(|range, tile| {
        let weight = tile.weight()?;
        let (tokens, rows) = lookups(ids, &range, weight.device())?;
        let fresh = || kernels::empty((ids.len(), weight.dim(1)?), weight.dtype(), weight.device());
        let target = Target { accumulate: output.is_some(), tensor: output.take().map_or_else(fresh, Ok)? };
        // A lookup's backward puts rows in their places.
        kernels::embedding_backward(&kernels::embedding(&weight, &rows)?, &tokens, None, &target)?;
        output = Some(target.tensor);
        Ok(())
    })?;
    output.ok_or_else(|| Error::Msg("an embedding has no rows".to_owned()))
}

pub(super) fn embedding_backward(dy: &Tensor, table: &Param, ids: &Lookup, padding_id: Option<u32>) -> Result<()> {
    table.for_tiles(|range, tile| {
        let Some(target) = tile.gradient()? else { return Ok(()) };
        let (tokens, rows) = lookups(ids, &range, dy.device())?;
        let skip = padding_id.and_then(|id| within(&range, id));
        kernels::embedding_backward(&kernels::embedding(dy, &tokens)?, &rows, skip, &target)
    })
}

/// For a head without a bias.
pub(super) struct TiledHead(pub HeadCall);

pub(super) struct TiledHeadSaved {
    tokens: usize,
    /// The rows that have a label.
    x: Tensor,
    /// For each chunk of them, f32 `[chunk, 1]`.
    log_sums: Vec<Tensor>,
}

impl TiledHead {
    fn chunks(&self) -> impl Iterator<Item = Range<usize>> {
        let HeadCall { labels, chunk, .. } = &self.0;
        (0..labels.len()).step_by(*chunk).map(move |first| first..labels.len().min(first + chunk))
    }

    fn logits(&self, x: &Tensor, tile: &Param) -> Result<Tensor> {
        let tensor = kernels::empty((x.dim(0)?, tile.dims()[0]), DType::F32, x.device())?;
        kernels::matmul_into(x, &tile.weight()?.t()?, &Target { tensor: tensor.clone(), accumulate: false })?;
        tensor * f64::from(self.0.head.logit_scale)
    }

    /// Each label's column in the tile, and whether it is there at all; both `[chunk, 1]`.
    fn labels(&self, chunk: &Range<usize>, tile: &Range<usize>, device: &Device) -> Result<(Tensor, Tensor)> {
        let columns = self.0.labels[chunk.clone()].iter().map(|&label| within(tile, label));
        let (columns, is_there): (Vec<u32>, Vec<f32>) =
            columns.map(|column| (column.unwrap_or(0), f32::from(column.is_some()))).unzip();
        Ok((
            Tensor::from_vec(columns, (chunk.len(), 1), device)?,
            Tensor::from_vec(is_there, (chunk.len(), 1), device)?,
        ))
    }
}

fn rows_of(all: &Tensor, rows: &Range<usize>) -> Result<Tensor> {
    all.narrow(0, rows.start, rows.len())
}

impl Block for TiledHead {
    type Saved = TiledHeadSaved;

    fn params(&self) -> Vec<&Param> {
        vec![&self.0.head.weight]
    }

    fn recomputes(&self) -> bool {
        false
    }

    fn forward(&self, inputs: &[Tensor], _: &Needs) -> Result<(Vec<Tensor>, TiledHeadSaved)> {
        let x = kernels::embedding(&inputs[0], &self.0.rows)?;
        let sum = |values: &Tensor| values.to_dtype(DType::F64)?.sum_all();
        let (mut loss, mut log_sums) = (Tensor::zeros((), DType::F64, x.device())?, Vec::<Tensor>::new());
        self.0.head.weight.for_tiles(|range, tile| {
            for (index, chunk) in self.chunks().enumerate() {
                let logits = self.logits(&rows_of(&x, &chunk)?, tile)?;
                let (columns, is_there) = self.labels(&chunk, &range, x.device())?;
                loss = (&loss - sum(&(logits.gather(&columns, 1)? * is_there)?)?)?;
                let own = logits.log_sum_exp(1)?.unsqueeze(1)?;
                match log_sums.get_mut(index) {
                    Some(all) => *all = Tensor::cat(&[&*all, &own], 1)?.log_sum_exp(1)?.unsqueeze(1)?,
                    None => log_sums.push(own),
                }
            }
            Ok(())
        })?;
        let loss = log_sums.iter().try_fold(loss, |loss, chunk| loss + sum(chunk)?)?;
        Ok((vec![loss.to_dtype(DType::F32)?], TiledHeadSaved { tokens: inputs[0].dim(0)?, x, log_sums }))
    }

    fn backward(&self, saved: TiledHeadSaved, output_grads: Vec<Option<Tensor>>) -> Result<Vec<Option<Tensor>>> {
        let TiledHeadSaved { tokens, x, log_sums } = saved;
        let scale = (super::only(output_grads)? * f64::from(self.0.head.logit_scale))?;
        let fresh = |shape: (usize, usize)| {
            Result::Ok(Target { tensor: kernels::empty(shape, x.dtype(), x.device())?, accumulate: false })
        };
        let dx = Tensor::zeros(x.shape(), DType::F32, x.device())?;
        self.0.head.weight.for_tiles(|range, tile| {
            let target = tile.gradient()?;
            target.iter().filter(|target| !target.accumulate).try_for_each(|new| kernels::fill(&new.tensor, 0.0))?;
            for (chunk, log_sum) in self.chunks().zip(&log_sums) {
                let (x, (columns, is_there)) = (rows_of(&x, &chunk)?, self.labels(&chunk, &range, x.device())?);
                let errors = self.logits(&x, tile)?.broadcast_sub(log_sum)?.exp()?;
                errors.scatter_add_set(&columns, &is_there.neg()?, 1)?;
                let d_logits = fresh(errors.dims2()?)?;
                kernels::store(&errors, Some(&scale), &d_logits)?;
                let add_to = |tensor| Target { tensor, accumulate: true };
                kernels::matmul_into(&d_logits.tensor, &tile.weight()?, &add_to(rows_of(&dx, &chunk)?))?;
                if let Some(target) = &target {
                    kernels::matmul_into(&d_logits.tensor.t()?, &x, &add_to(target.tensor.clone()))?;
                }
            }
            Ok(())
        })?;
        let d_rows = fresh(x.dims2()?)?;
        kernels::store(&dx, None, &d_rows)?;
        Ok(vec![Some(among_all_tokens(&d_rows.tensor, &self.0.rows, tokens)?)])
    }
}
