//! The evaluations of a run so far: which was the best, and how long ago that was.

use candle_core::Result;

use crate::output::{Folder, metrics};
use crate::{Evaluation, TrainConfig};

/// What makes one evaluation better than another.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
#[non_exhaustive]
pub enum BestMetric {
    /// A lower `eval_loss`.
    #[default]
    Loss,
    /// A higher `eval_accuracy`, which only a model with classes has.
    Accuracy,
}

/// The evaluation after one step. Its values are f32, which come back from JSON exactly, so that a resumed run breaks
/// ties as an unbroken one does.
#[derive(Clone, Copy, Debug, PartialEq, serde::Serialize, serde::Deserialize)]
#[non_exhaustive]
pub struct Score {
    /// The step that it followed.
    pub step: u64,
    /// `None` if it was not finite.
    pub eval_loss: Option<f32>,
    /// If the model has classes.
    pub eval_accuracy: Option<f32>,
}

impl Score {
    /// Lower is better. A model whose loss is not finite is never the best.
    fn cost(&self, metric: BestMetric) -> Option<f32> {
        let loss = self.eval_loss?;
        match metric {
            BestMetric::Loss => Some(loss),
            BestMetric::Accuracy => self.eval_accuracy.map(|accuracy| -accuracy),
        }
    }
}

/// What made a model the best of its run.
#[derive(serde::Serialize, serde::Deserialize)]
pub(crate) struct Merit {
    data: Option<String>,
    metric: BestMetric,
    score: Score,
}

impl Merit {
    /// Whether it is known to be no worse than `other` at what that one was chosen for.
    pub fn matches(&self, other: &Self) -> bool {
        let costs = self.score.cost(other.metric).zip(other.score.cost(other.metric));
        self.data == other.data && costs.is_some_and(|(own, others)| own <= others)
    }
}

/// It is the same on all ranks, and each checkpoint has it. An evaluation of weights that no step has trained yet is no
/// part of it.
#[derive(Clone, Default, serde::Serialize, serde::Deserialize)]
pub(crate) struct History {
    /// The fingerprint of the evaluation data, if it is known.
    data: Option<String>,
    scores: Vec<Score>,
    /// The steps that were evaluated only because a run ended there, and that a longer run would have passed over.
    #[serde(default)]
    unscheduled: Vec<u64>,
}

impl History {
    /// For a checkpoint of version 1, which has none: what the metrics say of its `steps` steps.
    pub fn of_metrics(folder: &Folder, steps: u64, config: &TrainConfig) -> Result<Self> {
        let (mut history, mut has_trained) = (Self::default(), false);
        metrics::read(folder, |step, fields, _| {
            has_trained |= fields["learning_rate"] != 0.0;
            if let Some(loss) = fields.get("eval_loss").filter(|_| has_trained && step <= steps) {
                let (loss, accuracy) = (loss.as_f64().unwrap_or(f64::NAN), fields["eval_accuracy"].as_f64());
                history.add(step, Evaluation { loss, accuracy }, config);
            }
            Ok(())
        })?;
        Ok(history)
    }

    /// Scores on other data say nothing about those to come, so it forgets them. Returns whether it has.
    pub fn go_on_with(&mut self, fingerprint: u64) -> bool {
        let now = format!("{fingerprint:016x}");
        let is_other = self.data.replace(now.clone()).is_some_and(|then| then != now);
        is_other && !std::mem::take(&mut self.scores).is_empty()
    }

    pub fn add(&mut self, step: u64, Evaluation { loss, accuracy }: Evaluation, config: &TrainConfig) {
        self.unscheduled.extend(config.eval_steps.is_none_or(|every| !step.is_multiple_of(every)).then_some(step));
        let eval_loss = Some(loss as f32).filter(|loss| loss.is_finite());
        self.scores.push(Score { step, eval_loss, eval_accuracy: accuracy.map(|share| share as f32) });
    }

    /// The best of the steps that count. Of equals, the first.
    pub fn best_of(&self, metric: BestMetric, counts: impl Fn(u64) -> bool) -> Option<Score> {
        let costs = self.scores.iter().filter_map(|score| Some((score.cost(metric)?, *score)));
        costs.filter(|(_, score)| counts(score.step)).min_by(|a, b| a.0.total_cmp(&b.0)).map(|(_, score)| score)
    }

    pub fn best(&self, metric: BestMetric) -> Option<Score> {
        self.best_of(metric, |_| true)
    }

    pub fn merit(&self, score: Score, metric: BestMetric) -> Merit {
        Merit { data: self.data.clone(), metric, score }
    }

    /// Whether as many scheduled evaluations in a row as the patience allows have been no better than the best.
    pub fn stops_early(&self, config: &TrainConfig) -> bool {
        config.early_stopping_patience.is_some_and(|patience| {
            let counts = |step| !self.unscheduled.contains(&step);
            let best = self.best_of(config.best_metric(), counts).map_or(0, |best| best.step);
            self.scores.iter().filter(|score| score.step > best && counts(score.step)).count() >= patience
        })
    }
}
