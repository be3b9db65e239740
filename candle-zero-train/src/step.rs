//! One optimizer step, and one evaluation, over samples that all ranks know.

use candle_core::{Result, bail};
use candle_zero::{Engine, Step};
use candle_zero_kernels::profile::{self, Kind};
use candle_zero_models::{Batch, CrossEntropy, Model, Objective, Sample};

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
    train_step_for(&CrossEntropy, engine, model, rows, rows_each, samples_of)
}

/// [`train_step`] under any objective. The samples of a row stay together in one [`Batch`], in their order.
pub fn train_step_for<Row: Clone, Samples: IntoIterator<Item = (Sample, u64)>>(
    objective: &dyn Objective,
    engine: &mut Engine,
    model: &Model,
    rows: &[Row],
    rows_each: usize,
    samples_of: impl Fn(&Row) -> Samples,
) -> Result<Step> {
    let word_weight = model.spec().task().word_weight(rows.iter().flat_map(&samples_of).map(|(sample, _)| sample));
    let mut micro_batches = engine.micro_batches(rows, rows_each).into_iter().peekable();
    while let Some(micro_batch) = micro_batches.next() {
        let forward = || profile::span(Kind::Phase, "forward");
        let batch = Batch::training(micro_batch.rows().iter().flat_map(&samples_of)).with_word_weight(word_weight);
        let mut span = forward();
        let mut losses = model.losses_of(objective, engine, &batch)?;
        while let Some(loss) = losses.next().transpose()? {
            drop(span);
            let targets = micro_batch.count(loss.targets);
            if losses.len() == 0 && micro_batches.peek().is_none() {
                return engine.backward_step(&loss.sum, targets);
            }
            engine.backward(&loss.sum, targets)?;
            span = forward();
        }
    }
    bail!("a step needs at least one row")
}

/// How a model does on a dataset.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct Evaluation {
    /// The mean over all targets.
    pub loss: f64,
    /// If the task has classes, the share of the samples whose class is the likeliest.
    pub accuracy: Option<f64>,
}

/// Counts each sample once, with dropout off. Every rank must call it.
pub fn evaluate(engine: &Engine, model: &Model, dataset: &Dataset, rows_each: usize) -> Result<Evaluation> {
    let (rows, task): (Vec<usize>, _) = ((0..dataset.len()).collect(), model.spec().task());
    let word_weight = task.word_weight(rows.iter().map(|&row| dataset.sample(row)));
    let (mut loss_sum, mut targets, mut correct) = (0.0, 0, 0);
    for micro_batch in engine.micro_batches(&rows, rows_each) {
        let batch = Batch::evaluation(micro_batch.rows().iter().map(|&row| dataset.sample(row)));
        let score = model.score(engine, &batch.with_word_weight(word_weight))?;
        if !micro_batch.is_filler() {
            (loss_sum, correct) = (loss_sum + score.loss_sum, correct + score.correct);
            targets += if micro_batch.is_repeat() { 0 } else { score.targets };
        }
    }
    let sums = engine.group().sum(&[loss_sum, targets as f64, correct as f64])?;
    if sums[1] == 0.0 {
        bail!("the evaluation data has no token to predict");
    }
    Ok(Evaluation { loss: sums[0] / sums[1], accuracy: task.classes().map(|_| sums[2] / sums[1]) })
}
