//! Each label's log-probability, in two passes over the logits.
//!
//! The weight of a token's gradient is not known in the forward, nor its log-sum-exp before all tiles of the head have
//! been seen. So the backward computes the logits again: in the fused kernel or, for a head in tiles, from the log-sum-exp
//! that the forward has kept.

use std::ops::Range;

use candle_core::{DType, Device, Result, Tensor};
use candle_zero::Param;
use candle_zero_kernels::{self as kernels, HeadLoss, HeadOptions, HeadTarget, Lookup, Target};

use super::{Head, Labels};
use crate::embedding::{pick_rows, within};
use crate::factor::Factor;
use crate::required;

/// The rows that have a label, in chunks.
struct Chunks {
    head: Head,
    x: Tensor,
    labels: Vec<u32>,
    len: usize,
}

fn part(all: &Tensor, rows: &Range<usize>) -> Result<Tensor> {
    all.narrow(0, rows.start, rows.len())
}

fn zeros(rows: usize, width: usize, device: &Device) -> Result<Tensor> {
    kernels::empty((rows, width), DType::F32, device).and_then(|zeros| kernels::fill(&zeros, 0.0).map(|()| zeros))
}

fn add_product(a: &Tensor, b: &Tensor, sum: Tensor) -> Result<()> {
    kernels::matmul_into(a, b, &Target { tensor: sum, accumulate: true })
}

/// With candle's own ops, from logits that exist whole.
pub(super) fn of_logits(logits: &Tensor, labels: &Labels, smoothing: f64) -> Result<Tensor> {
    let ((rows, labels), device) = (labels.present(), logits.device());
    let zeros = Tensor::zeros(logits.dim(0)?, DType::F32, device)?;
    if rows.is_empty() {
        // Still part of the graph: a rank with no labels has to run the backward with the others.
        return candle_zero::with_backward(zeros, &[logits], |_, _| Ok(vec![None]));
    }
    let (rows, labels) = (Tensor::new(rows, device)?, Tensor::new(labels, device)?.unsqueeze(1)?);
    let all = candle_nn::ops::log_softmax(&logits.index_select(&rows, 0)?.to_dtype(DType::F32)?, 1)?;
    let mut own = all.gather(&labels, 1)?.squeeze(1)?;
    if smoothing > 0.0 {
        own = ((own * (1.0 - smoothing))? + (all.mean(1)? * smoothing)?)?;
    }
    zeros.index_add(&rows, &own, 0)
}

pub(super) fn apply(head: &Head, chunk: usize, hidden: &Tensor, labels: &Labels) -> Result<Tensor> {
    let ((rows, labels), tokens) = (labels.present(), hidden.dim(0)?);
    let rows = Lookup::new(&rows, hidden.device())?;
    candle_zero::apply_fn(head.params(), &[hidden], |inputs, _| {
        let (x, among_all_rows) = pick_rows(&inputs[0], &rows)?;
        let chunks = Chunks { head: head.clone(), x, labels, len: chunk };
        let (values, log_sums) = chunks.forward()?;
        Ok((among_all_rows(&values)?.reshape(tokens)?, move |dy: Tensor| {
            let dx = chunks.backward(&log_sums, &kernels::embedding(&dy.reshape((tokens, 1))?, &rows)?)?;
            Ok(vec![Some(among_all_rows(&dx)?)])
        }))
    })
}

impl Chunks {
    /// The log-probabilities as a column, and what [`backward`](Self::backward) needs.
    fn forward(&self) -> Result<(Tensor, Vec<Tensor>)> {
        if !self.head.takes_one_pass() {
            return self.forward_in_tiles();
        }
        let target = HeadTarget::Labels { labels: &self.labels, weights: None };
        let losses = self.head.against(&self.x, target, &self.head.options(self.len))?.0.losses;
        Ok((Factor::new(-1.0).times(losses)?.unsqueeze(1)?, Vec::new()))
    }

    /// Writes the head's gradients, and returns that of the rows.
    fn backward(&self, log_sums: &[Tensor], dy: &Tensor) -> Result<Tensor> {
        if !self.head.takes_one_pass() {
            return self.backward_in_tiles(log_sums, dy);
        }
        let (weights, weight_grad) = (Factor::new(-1.0).times(dy.flatten_all()?)?, self.head.weight.is_trainable());
        let options = HeadOptions { input_grad: true, weight_grad, ..self.head.options(self.len) };
        let target = HeadTarget::Labels { labels: &self.labels, weights: Some(&weights) };
        let (HeadLoss { input_grad, weight_grad, .. }, bias_grad) = self.head.against(&self.x, target, &options)?;
        self.head.store_gradients([weight_grad, bias_grad], None)?;
        required(input_grad, "the gradient of its head's input")
    }

    fn all(&self) -> impl Iterator<Item = Range<usize>> {
        (0..self.labels.len()).step_by(self.len).map(|first| first..self.labels.len().min(first + self.len))
    }

    /// In f32.
    fn logits(&self, chunk: &Range<usize>, range: &Range<usize>, tile: &Param) -> Result<Tensor> {
        let tensor = kernels::empty((chunk.len(), range.len()), DType::F32, self.x.device())?;
        let products = Target { tensor, accumulate: false };
        kernels::matmul_into(&part(&self.x, chunk)?, &tile.weight()?.t()?, &products)?;
        self.head.finish_logits(products.tensor, range.start)
    }

    /// What smoothing gives each output of a label's probability.
    fn spread(&self) -> f64 {
        f64::from(self.head.label_smoothing) / self.head.weight.dims()[0] as f64
    }

    /// Each label's column in the tile, and the rest of its probability if it is there at all; both `[chunk, 1]`.
    fn columns(&self, chunk: &Range<usize>, tile: &Range<usize>) -> Result<(Tensor, Tensor)> {
        let columns = self.labels[chunk.clone()].iter().map(|&label| within(tile, label));
        let (columns, shares): (Vec<u32>, Vec<f32>) = columns
            .map(|column| (column.unwrap_or(0), column.map_or(0.0, |_| 1.0 - self.head.label_smoothing)))
            .unzip();
        let (shape, device) = ((chunk.len(), 1), self.x.device());
        Ok((Tensor::from_vec(columns, shape, device)?, Tensor::from_vec(shares, shape, device)?))
    }

    /// With a column of its log-sum-exps for each chunk.
    fn forward_in_tiles(&self) -> Result<(Tensor, Vec<Tensor>)> {
        let outputs = self.head.weight.dims()[0];
        if let Some(label) = self.labels.iter().find(|&&label| label as usize >= outputs) {
            candle_core::bail!("label {label} is past the end of the vocabulary, which has {outputs} tokens");
        }
        let (values, mut log_sums) = (zeros(self.labels.len(), 1, self.x.device())?, Vec::<Tensor>::new());
        self.head.weight.for_tiles(|range, tile| {
            for (index, chunk) in self.all().enumerate() {
                let (logits, (columns, shares)) = (self.logits(&chunk, &range, tile)?, self.columns(&chunk, &range)?);
                kernels::add(&(logits.gather(&columns, 1)? * shares)?, &part(&values, &chunk)?)?;
                if self.spread() > 0.0 {
                    kernels::add(&(logits.sum_keepdim(1)? * self.spread())?, &part(&values, &chunk)?)?;
                }
                let own = logits.log_sum_exp(1)?.unsqueeze(1)?;
                match log_sums.get_mut(index) {
                    Some(all) => *all = Tensor::cat(&[&*all, &own], 1)?.log_sum_exp(1)?.unsqueeze(1)?,
                    None => log_sums.push(own),
                }
            }
            Ok(())
        })?;
        for (chunk, log_sum) in self.all().zip(&log_sums) {
            kernels::add(&log_sum.neg()?, &part(&values, &chunk)?)?;
        }
        Ok((values, log_sums))
    }

    fn backward_in_tiles(&self, log_sums: &[Tensor], dy: &Tensor) -> Result<Tensor> {
        let (Self { head, x, .. }, (tokens, width)) = (self, self.x.dims2()?);
        let (dx, d_bias) = (zeros(tokens, width, x.device())?, zeros(1, head.weight.dims()[0], x.device())?);
        head.weight.for_tiles(|range, tile| {
            let target = tile.gradient()?;
            // Chunks add up in f32, in place if that is the gradient's type.
            let sum = match &target {
                Some(Target { tensor, accumulate }) if tensor.dtype() == DType::F32 => {
                    Some(if *accumulate { Ok(()) } else { kernels::fill(tensor, 0.0) }.map(|()| tensor.clone())?)
                }
                other => other.as_ref().map(|_| zeros(range.len(), width, x.device())).transpose()?,
            };
            for (chunk, log_sum) in self.all().zip(log_sums) {
                let errors = self.errors(&chunk, &range, tile, log_sum)?;
                let errors = errors.broadcast_mul(&(part(dy, &chunk)? * -f64::from(head.logit_scale))?)?;
                let d_products = kernels::converted(&errors, None, x.dtype())?;
                add_product(&d_products, &tile.weight()?, part(&dx, &chunk)?)?;
                if let Some(sum) = &sum {
                    add_product(&d_products.t()?, &part(x, &chunk)?, sum.clone())?;
                }
                if head.bias.is_some() {
                    kernels::add(&errors.sum(0)?, &part(&d_bias.flatten_all()?, &range)?)?;
                }
            }
            let apart = sum.zip(target).filter(|(_, target)| target.tensor.dtype() != DType::F32);
            apart.map_or(Ok(()), |(sum, target)| kernels::store(&sum, None, &target))
        })?;
        if let Some(target) = head.bias.as_ref().map(Param::gradient).transpose()?.flatten() {
            kernels::store(&d_bias, None, &target)?;
        }
        kernels::converted(&dx, None, x.dtype())
    }

    /// The gradient of each token's cross-entropy with respect to its logits before any cap.
    fn errors(&self, chunk: &Range<usize>, range: &Range<usize>, tile: &Param, log_sum: &Tensor) -> Result<Tensor> {
        let (logits, (columns, shares)) = (self.logits(chunk, range, tile)?, self.columns(chunk, range)?);
        let mut errors = logits.broadcast_sub(log_sum)?.exp()?;
        if self.spread() > 0.0 {
            errors = (errors - self.spread())?;
        }
        errors.scatter_add_set(&columns, &shares.neg()?, 1)?;
        let Some(cap) = self.head.logit_cap.map(f64::from) else { return Ok(errors) };
        errors * logits.sqr()?.affine(-(cap * cap).recip(), 1.0)?
    }
}
