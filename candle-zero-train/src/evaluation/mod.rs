//! How a model does on rows that it does not learn from, and what it predicts for them.
//!
//! | Module | Its job |
//! | --- | --- |
//! | `pass`, `answers` | Share the rows out among the ranks, and give every rank all results |
//! | `classes`, `entities`, `overlap`, `correlation` | The scores, as scikit-learn, seqeval, rouge-score and SciPy have them |
//! | `inference` | A model that only runs forward, for commands other than `train` |
//! | `predictions` | A line for each row |

mod answers;
mod classes;
mod correlation;
mod entities;
mod inference;
mod overlap;
mod pass;
mod predictions;

use std::collections::BTreeMap;

use candle_core::{Result, bail};
use candle_zero::Engine;
use candle_zero_models::{Model, ModelFolder, ModelSpec, Task};

pub(crate) use self::answers::sample_on_all_ranks;
pub use self::answers::{Answer, Answerer};
use self::classes::Tally;
use self::entities::Entities;
pub use self::inference::Inference;
use self::overlap::References;
pub use self::pass::{Evaluation, evaluate};
pub use self::predictions::Predictor;
use crate::data::Classes;
use crate::{BestMetric, Dataset, TrainConfig, contrastive};

/// What an evaluation has found.
#[derive(Clone, Debug, PartialEq)]
pub struct Scores {
    /// The mean over all targets.
    pub loss: f64,
    /// The others, by name.
    pub named: BTreeMap<String, f64>,
}

impl Scores {
    /// That of classes, or of pairs.
    pub(crate) fn accuracy(&self) -> Option<f64> {
        self.named.get(crate::subject::ACCURACY).or(self.named.get("rewards/accuracies")).copied()
    }
}

/// Rows to evaluate on, with all that their scores need.
pub struct Evaluator {
    pub(crate) data: Dataset,
    classes: Vec<String>,
    /// If answers are written.
    references: Option<References>,
}

impl Evaluator {
    pub(crate) fn new(data: Dataset, config: &TrainConfig, folder: &ModelFolder, spec: &ModelSpec) -> Result<Self> {
        let writes = config.predict_with_generate || config.best_metric().needs_answers();
        if config.generation_max_length.is_some() && !writes {
            tracing::warn!("--max-new-tokens has no effect without --predict-with-generate");
        }
        if spec.task() == Task::Embedding && data.len() == 2 {
            bail!("a single pair has no rival, and would get perfect scores: evaluate on more rows");
        }
        let references = writes.then(|| References::new(&data, config, folder, spec)).transpose()?;
        Ok(Self { data, classes: Classes::of(folder.config(), spec.task()).0, references })
    }

    /// Whether the task's evaluations have this score.
    pub(crate) fn has(task: Task, metric: BestMetric) -> bool {
        use BestMetric::{Accuracy, F1, Loss, MeanTokenAccuracy, Mrr, Pearson, Precision, Recall, Spearman};
        match metric {
            Loss => true,
            Accuracy => task.has_classes() || task == Task::Embedding,
            Precision | Recall | F1 => task.has_classes(),
            MeanTokenAccuracy => task.writes_text() || task == Task::MaskedWords,
            Pearson | Spearman => task == Task::Regression,
            Mrr => task == Task::Embedding,
            other => other.needs_answers() && task.writes_text(),
        }
    }

    /// Runs `rows_each` samples of a rank at a time. Every rank must call it, and all get the same.
    pub fn scores(&self, engine: &Engine, model: &Model, rows_each: usize) -> Result<Scores> {
        let (data, task) = (&self.data, model.spec().task());
        if task == Task::Embedding {
            return contrastive::evaluate(engine, model, data, rows_each);
        }
        let (loss, mut named) = match task.outputs() {
            Some(_) => self.of_outputs(engine, model, rows_each)?,
            None => {
                let (loss, share) = pass::means(engine, model, data, rows_each, true)?;
                (loss, vec![("perplexity", loss.exp()), ("mean_token_accuracy", share)])
            }
        };
        // Broken weights write no answer, and are a matter for the run's own checks.
        if let Some(references) = self.references.as_ref().filter(|_| loss.is_finite()) {
            named.extend(references.scores(engine, model, data)?);
        }
        Ok(Scores { loss, named: named.into_iter().map(|(name, score)| (name.to_owned(), score)).collect() })
    }

    fn of_outputs(&self, engine: &Engine, model: &Model, rows_each: usize) -> Result<(f64, Vec<(&'static str, f64)>)> {
        let (data, task) = (&self.data, model.spec().task());
        let tags_tokens = matches!(task, Task::TokenClassification { .. });
        let mut entities = Entities::of(&self.classes).filter(|_| tags_tokens);
        let (mut tally, mut values) = (Tally::new(self.classes.len()), Vec::new());
        let mut starts = data.rows().map(|row| row.start).peekable();
        let loss = pass::with_outputs(
            engine,
            model,
            data.len(),
            |index| data.sample(index),
            rows_each,
            |index, sample, outputs| {
                if starts.next_if_eq(&index).is_some() {
                    entities.iter_mut().for_each(Entities::end_sentence);
                }
                let labels = if tags_tokens {
                    sample.labels.iter().flatten().copied().collect()
                } else {
                    Vec::from_iter(sample.class)
                };
                for (label, output) in labels.into_iter().zip(outputs) {
                    tally.add(label as usize, output.class);
                    entities.iter_mut().for_each(|own| own.add(label as usize, output.class));
                }
                values.extend(sample.value.map(|wanted| (f64::from(wanted), f64::from(outputs[0].number))));
                Ok(())
            },
        )?;
        let Some(loss) = loss else { bail!("the evaluation data has no token to predict") };
        if task == Task::Regression {
            return Ok((loss, correlation::scores(&values)));
        }
        Ok((
            loss,
            [vec![("accuracy", tally.accuracy())], entities.map_or_else(|| tally.scores(), Entities::scores)].concat(),
        ))
    }
}
