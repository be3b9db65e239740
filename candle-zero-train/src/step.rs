//! One optimizer step, and one evaluation, over samples that all ranks know.

use candle_core::{Result, bail};
use candle_zero::{Engine, Step};
use candle_zero_kernels::profile::{self, Kind};
use candle_zero_models::{Batch, Model, Sample};

use crate::Dataset;

/// Trains on one global batch, `rows_each` rows a rank at a time.
///
/// All ranks pass the same `rows`. `samples_of` gives the samples of a row that falls to this rank, each with its
/// dropout key (see [`Batch::training`]).
pub fn train_step<Row: Clone, Samples: IntoIterator<Item = (Sample, u64)>>(
    engine: &mut Engine,
    model: &Model,
    rows: &[Row],
    rows_each: usize,
    samples_of: impl Fn(&Row) -> Samples,
) -> Result<Step> {
    let mut micro_batches = engine.micro_batches(rows, rows_each).into_iter().peekable();
    while let Some(micro_batch) = micro_batches.next() {
        let forward = profile::span(Kind::Phase, "forward");
        let loss = model.loss(&Batch::training(micro_batch.rows().iter().flat_map(&samples_of)))?;
        drop(forward);
        let targets = micro_batch.count(loss.targets);
        if micro_batches.peek().is_none() {
            return engine.backward_step(&loss.sum, targets);
        }
        engine.backward(&loss.sum, targets)?;
    }
    bail!("a step needs at least one row")
}

/// The mean loss over all of the dataset's targets, each counted once, with dropout off. Every rank must call it.
pub fn evaluate(engine: &Engine, model: &Model, dataset: &Dataset, rows_each: usize) -> Result<f64> {
    let rows: Vec<usize> = (0..dataset.len()).collect();
    let (mut loss_sum, mut targets) = (0.0, 0);
    for micro_batch in engine.micro_batches(&rows, rows_each) {
        let batch = Batch::evaluation(micro_batch.rows().iter().map(|&row| dataset.sample(row)));
        let loss = engine.no_grad(|| model.loss(&batch))?;
        if !micro_batch.is_filler() {
            loss_sum += f64::from(loss.sum.to_scalar::<f32>()?);
            targets += if micro_batch.is_repeat() { 0 } else { loss.targets };
        }
    }
    let sums = engine.group().sum(&[loss_sum, targets as f64])?;
    if sums[1] == 0.0 {
        bail!("the evaluation data has no token to predict");
    }
    Ok(sums[0] / sums[1])
}
