//! One pass over samples that all ranks know, with dropout off.

use std::ops::Range;

use candle_core::{Result, bail};
use candle_zero::Engine;
use candle_zero_models::{Batch, Model, Prediction, Sample, Task};

use crate::Dataset;

/// The ranks exchange their outputs after so many micro-batches of each.
const ROUNDS: usize = 16;

/// How a model does on a dataset.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct Evaluation {
    /// The mean over all targets.
    pub loss: f64,
    /// If the task has classes, the share of the targets whose class is the likeliest.
    pub accuracy: Option<f64>,
}

/// Counts each sample once, with dropout off. Every rank must call it.
pub fn evaluate(engine: &Engine, model: &Model, dataset: &Dataset, rows_each: usize) -> Result<Evaluation> {
    let has_classes = model.spec().task().has_classes();
    let (loss, share) = means(engine, model, dataset, rows_each, has_classes)?;
    Ok(Evaluation { loss, accuracy: has_classes.then_some(share) })
}

/// The mean loss and, if it `counts` them, the share of the labels that are the likeliest.
pub(super) fn means(
    engine: &Engine,
    model: &Model,
    data: &Dataset,
    rows_each: usize,
    counts: bool,
) -> Result<(f64, f64)> {
    let mut pass = Pass::new(engine, model, data.len(), |index| data.sample(index), rows_each);
    pass.run(0..data.len(), |_, last| if counts { last.count_correct() } else { Ok(0) })?;
    let Some(means) = pass.means()? else { bail!("the evaluation data has no token to predict") };
    Ok(means)
}

/// What a head of classes, or of a value, gives at one label.
#[derive(Clone, Copy)]
pub(super) struct Output {
    /// The likeliest.
    pub class: usize,
    /// Its probability, or else the value.
    pub number: f32,
}

impl Output {
    fn of(logits: &[f32]) -> Self {
        let class = (0..logits.len()).fold(0, |best, class| if logits[class] > logits[best] { class } else { best });
        let sum = || logits.iter().map(|logit| (logit - logits[class]).exp()).sum::<f32>();
        Self { class, number: if logits.len() == 1 { logits[0] } else { sum().recip() } }
    }
}

/// Gives `take` each of so many samples in order, with its index and the outputs at its labels. Returns the mean loss, if
/// there is any target.
pub(super) fn with_outputs(
    engine: &Engine,
    model: &Model,
    len: usize,
    sample: impl Fn(usize) -> Sample,
    rows_each: usize,
    mut take: impl FnMut(usize, &Sample, &[Output]) -> Result<()>,
) -> Result<Option<f64>> {
    let tags_tokens = matches!(model.spec().task(), Task::TokenClassification { .. });
    let (mut pass, size) =
        (Pass::new(engine, model, len, &sample, rows_each), rows_each.saturating_mul(ROUNDS * engine.group().size()));
    for first in (0..len).step_by(size) {
        let samples = Vec::from_iter((first..len).take(size).map(&sample));
        // A place for each token, or for each sample, which only one rank fills.
        let places = samples.iter().map(|own| if tags_tokens { own.input_ids.len() } else { 1 });
        let starts = Vec::from_iter(
            [0].into_iter().chain(places.scan(0, |end, count| Some(*end + count).inspect(|next| *end = *next))),
        );
        let mut all = vec![[0.0; 2]; starts[samples.len()]];
        pass.run(first..first + samples.len(), |own, last| {
            for ((sample, position), logits) in last.labelled_logits()? {
                let Output { class, number } = Output::of(&logits);
                if let Some(index) = own.get(sample) {
                    all[starts[index - first] + if tags_tokens { position } else { 0 }] = [class as f64, number.into()];
                }
            }
            Ok(0)
        })?;
        let all = engine.group().sum(all.as_flattened())?;
        for (at, sample) in samples.iter().enumerate() {
            let own = all[2 * starts[at]..2 * starts[at + 1]].chunks(2).enumerate();
            let labelled = own.filter(|(position, _)| !tags_tokens || sample.labels[*position].is_some());
            let outputs = labelled.map(|(_, own)| Output { class: own[0] as usize, number: own[1] as f32 });
            take(first + at, sample, &Vec::from_iter(outputs))?;
        }
    }
    Ok(pass.means()?.map(|(loss, _)| loss))
}

struct Pass<'a, F> {
    engine: &'a Engine,
    model: &'a Model,
    sample: F,
    rows_each: usize,
    word_weight: f64,
    longest: usize,
    /// This rank's loss, targets and correct ones.
    sums: [f64; 3],
}

impl<'a, F: Fn(usize) -> Sample> Pass<'a, F> {
    fn new(engine: &'a Engine, model: &'a Model, len: usize, sample: F, rows_each: usize) -> Self {
        let all = || (0..len).map(&sample);
        let (word_weight, longest) = (model.spec().task().word_weight(all()), model.spec().longest(all()));
        Self { engine, model, sample, rows_each, word_weight, longest, sums: [0.0; 3] }
    }

    /// `count_correct` gets the indices of a micro-batch's samples, of which a filler has none.
    fn run(
        &mut self,
        indices: Range<usize>,
        mut count_correct: impl FnMut(&[usize], &Prediction) -> Result<usize>,
    ) -> Result<()> {
        for own in self.engine.micro_batches(&Vec::from_iter(indices), self.rows_each) {
            let batch = Batch::evaluation(own.rows().iter().map(|&index| (self.sample)(index)));
            let batch = batch.with_word_weight(self.word_weight).with_longest(self.longest);
            let counted = if own.is_filler() { &[] } else { own.rows() };
            let score = self.model.score(self.engine, &batch, |last| count_correct(counted, last))?;
            if !own.is_filler() {
                let parts =
                    [score.loss_sum, if own.is_repeat() { 0.0 } else { score.targets as f64 }, score.correct as f64];
                self.sums.iter_mut().zip(parts).for_each(|(sum, part)| *sum += part);
            }
        }
        Ok(())
    }

    fn means(&self) -> Result<Option<(f64, f64)>> {
        let sums = self.engine.group().sum(&self.sums)?;
        Ok((sums[1] > 0.0).then(|| (sums[0] / sums[1], sums[2] / sums[1])))
    }
}
