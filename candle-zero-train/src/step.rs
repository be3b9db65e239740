//! One optimizer step over samples that all ranks know.

use candle_core::{Result, bail};
use candle_zero::{Engine, MicroBatch, Step};
use candle_zero_models::{Batch, Model, Objective, Regularization, Sample};
use parking_lot::Mutex;

use crate::balance::{Balance, Load};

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
    train_step_for(model.spec().task().objective(), engine, model, rows, rows_each, samples_of)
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
    step_with_load(objective, engine, model, rows, rows_each, Regularization::default(), samples_of)
        .map(|(step, _)| step)
}

/// The same, with the load of the experts if the model has any.
pub(crate) fn step_with_load<Row: Clone, Samples: IntoIterator<Item = (Sample, u64)>>(
    objective: &dyn Objective,
    engine: &mut Engine,
    model: &Model,
    rows: &[Row],
    rows_each: usize,
    regularization: Regularization,
    samples_of: impl Fn(&Row) -> Samples,
) -> Result<(Step, Option<Load>)> {
    let all = || rows.iter().flat_map(&samples_of).map(|(sample, _)| sample);
    let (word_weight, longest) = (model.spec().task().word_weight(all()), model.spec().longest(all()));
    let micro_batches = engine.micro_batches(&Vec::from_iter(0..rows.len()), rows_each);
    let balance = model.spec().routing().map(Balance::new);
    let counter = balance.as_ref().map(|balance| balance.counter.clone());
    let batch_of = |own: &MicroBatch<usize>| {
        let batch =
            Batch::training(own.rows().iter().flat_map(|&row| samples_of(&rows[row]))).with_word_weight(word_weight);
        batch.regularized(regularization).with_longest(longest).counted_in(counter.clone().filter(|_| !own.is_filler()))
    };
    let batches = Vec::from_iter(micro_batches.iter().map(batch_of));
    let batch_of =
        |own: &MicroBatch<usize>| &batches[micro_batches.partition_point(|other| other.first() < own.first())];
    let counted_once = |own: &MicroBatch<usize>, targets| if own.is_repeat() { 0 } else { own.count(targets) };
    let (balance, mut counted) = (Mutex::new(balance), 0);
    let settle = |engine: &Engine, targets| {
        let mut balance = balance.lock();
        balance.as_mut().filter(|balance| balance.needs_all_first()).map_or(Ok(()), |own| own.settle(engine, targets))
    };
    if balance.lock().as_ref().is_some_and(Balance::needs_all_first) {
        // One that runs by itself is counted in the forward that its backward follows.
        let is_alone = engine.group_len(micro_batches.len()) == 1;
        let count = |own: &MicroBatch<usize>| {
            Ok(counted_once(own, objective.loss(&model.predict(batch_of(own))?, batch_of(own))?.targets))
        };
        counted = engine
            .forward_each(micro_batches.get(usize::from(is_alone)..).unwrap_or_default(), count)?
            .into_iter()
            .sum();
        if !is_alone {
            settle(engine, counted)?;
        }
    }
    let mut step = engine.accumulate_step(&micro_batches, |engine, own| {
        let mut losses = model.losses_of(objective, engine, batch_of(own))?;
        loop {
            let Some(loss) = losses.next().transpose()? else { bail!("a micro-batch has no loss") };
            settle(engine, counted + counted_once(own, loss.targets))?;
            if losses.len() == 0 {
                return Ok((loss.sum, loss.targets));
            }
            engine.backward_of_part(&loss.sum, own.count(loss.targets))?;
        }
    })?;
    let load = balance.into_inner().map(|balance| balance.finish(engine, &mut step.loss)).transpose()?;
    Ok((step, load))
}
