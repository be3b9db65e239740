//! The evaluations of a run so far: which was the best, and how long ago that was.

use std::collections::BTreeMap;

use candle_core::Result;

use crate::TrainConfig;
use crate::evaluation::Scores;
use crate::output::{Folder, metrics};
use crate::subject::ACCURACY;

/// What makes one evaluation better than another: a lower loss, or a higher value of any other score.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
#[non_exhaustive]
pub enum BestMetric {
    /// Also stands for the perplexity.
    #[default]
    Loss,
    /// Of a model with classes, of pairs, or of an embedding model.
    Accuracy,
    /// Of classes or of entities.
    Precision,
    /// Likewise.
    Recall,
    /// Likewise.
    F1,
    /// Of a language model.
    MeanTokenAccuracy,
    /// Of written answers, as the ROUGEs are. Each turns [`TrainConfig::predict_with_generate`] on.
    ExactMatch,
    /// Of single words.
    Rouge1,
    /// Of pairs of words.
    Rouge2,
    /// Of the longest common subsequence.
    RougeL,
    /// The same, line by line.
    RougeLsum,
    /// Of a regression.
    Pearson,
    /// Likewise.
    Spearman,
    /// Of an embedding model.
    Mrr,
    /// Of GRPO.
    Reward,
}

impl BestMetric {
    /// Each of them.
    pub const ALL: [Self; 15] = {
        use BestMetric::*;
        [
            Loss,
            Accuracy,
            Precision,
            Recall,
            F1,
            MeanTokenAccuracy,
            ExactMatch,
            Rouge1,
            Rouge2,
            RougeL,
            RougeLsum,
            Pearson,
            Spearman,
            Mrr,
            Reward,
        ]
    };

    /// What follows `eval_` in the metrics.
    pub fn name(self) -> &'static str {
        match self {
            Self::Loss => "loss",
            Self::Accuracy => ACCURACY,
            Self::Precision => "precision",
            Self::Recall => "recall",
            Self::F1 => "f1",
            Self::MeanTokenAccuracy => "mean_token_accuracy",
            Self::ExactMatch => "exact_match",
            Self::Rouge1 => "rouge1",
            Self::Rouge2 => "rouge2",
            Self::RougeL => "rougeL",
            Self::RougeLsum => "rougeLsum",
            Self::Pearson => "pearson",
            Self::Spearman => "spearman",
            Self::Mrr => "mrr",
            Self::Reward => "reward",
        }
    }

    pub(crate) fn needs_answers(self) -> bool {
        matches!(self, Self::ExactMatch | Self::Rouge1 | Self::Rouge2 | Self::RougeL | Self::RougeLsum)
    }
}

/// The evaluation after one step. Its values are f32, which come back from JSON exactly, so that a resumed run breaks
/// ties as an unbroken one does.
#[derive(Clone, Debug, PartialEq, serde::Serialize, serde::Deserialize)]
#[non_exhaustive]
pub struct Score {
    /// The step that it followed.
    pub step: u64,
    /// `None` if it was not finite.
    pub eval_loss: Option<f32>,
    /// If the model has classes.
    pub eval_accuracy: Option<f32>,
    /// Every finite score but the loss, by name.
    #[serde(default)]
    pub eval_scores: BTreeMap<String, f32>,
}

impl Score {
    /// Lower is better. A model whose loss is not finite is never the best.
    fn cost(&self, metric: BestMetric) -> Option<f32> {
        let loss = self.eval_loss?;
        match metric {
            BestMetric::Loss => Some(loss),
            BestMetric::Accuracy => self.eval_accuracy.map(|accuracy| -accuracy),
            other => self.eval_scores.get(other.name()).map(|score| -score),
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
                let named =
                    fields["eval_accuracy"].as_f64().map(|share| (ACCURACY.to_owned(), share)).into_iter().collect();
                history.add(step, &Scores { loss: loss.as_f64().unwrap_or(f64::NAN), named }, config);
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

    pub fn add(&mut self, step: u64, scores: &Scores, config: &TrainConfig) {
        let finite = |score: f64| Some(score as f32).filter(|score| score.is_finite());
        self.unscheduled.extend(config.eval_steps.is_none_or(|every| !step.is_multiple_of(every)).then_some(step));
        let eval_loss = finite(scores.loss);
        let eval_scores = scores.named.iter().filter_map(|(name, own)| Some((name.clone(), finite(*own)?))).collect();
        self.scores.push(Score { step, eval_loss, eval_accuracy: scores.accuracy().and_then(finite), eval_scores });
    }

    /// The best of the steps that count. Of equals, the first.
    pub fn best_of(&self, metric: BestMetric, counts: impl Fn(u64) -> bool) -> Option<Score> {
        let costs = self.scores.iter().filter_map(|score| Some((score.cost(metric)?, score)));
        costs.filter(|(_, score)| counts(score.step)).min_by(|a, b| a.0.total_cmp(&b.0)).map(|(_, score)| score.clone())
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
