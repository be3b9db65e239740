//! One rank's steps and evaluations under an objective.
//!
//! Whatever is a mean or a count over a step is worked out from all of its rows first, so that no result depends on how
//! they are split.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::Arc;

use candle_core::Result;
use candle_zero::{Engine, Group, MicroBatch, Step};
use candle_zero_models::{Batch, Guidance, Loss, Measures, Model, ModelSpec, Objective, Sample, Task};
use parking_lot::Mutex;
use serde_json::{Map, Value};

use super::frozen::{self, FrozenModel, Reference, digest, on_all_ranks};
use super::prepared::{ReferencePlan, sharers};
use super::{ObjectiveKind, Prepared, rollout};
use crate::TrainConfig;

/// One row of the data.
#[derive(Clone, Debug, Default)]
pub struct Example {
    /// A pair, one answer, a prompt's completions, or a prompt to complete. Their values are labels, margins or rewards.
    pub samples: Vec<Sample>,
    /// For a prompt: the row's columns, which rewards read.
    pub(crate) fields: Map<String, Value>,
}

/// What a step's or an evaluation's rows have become.
#[derive(Default)]
pub(super) struct Round {
    /// What the batch size counts. Their samples' values are for the objective.
    pub units: Vec<Vec<(Sample, f64)>>,
    pub scores: BTreeMap<String, f64>,
    baseline: f64,
    word_weight: f64,
    longest: usize,
}

/// A run's other models, on one rank. All ranks make the same calls with the same rows.
pub struct Aligner<'a> {
    pub(super) prepared: &'a Prepared,
    objective: Arc<dyn Objective + Send>,
    reference: Option<Reference>,
    teacher: Option<FrozenModel>,
    pub(super) scorers: Vec<FrozenModel>,
    pub(super) batch_size: usize,
    sharers: usize,
    /// Whether a step has had only equal rewards.
    has_idled: bool,
    /// Whether the last error came from a reward. All ranks then have it, and nothing of the step has been applied.
    pub has_failed_together: bool,
    /// Those that all ranks read in the last step, with a shared prompt counted for each answer.
    pub tokens: u64,
}

impl<'a> Aligner<'a> {
    /// Loads the other models. It goes before the trained one, so that a reference which is only needed for `all_rounds`,
    /// the rows of every step and evaluation, has gone by then.
    pub fn start(
        prepared: &'a Prepared,
        config: &TrainConfig,
        group: &Group,
        all_rounds: impl Iterator<Item = Vec<Example>>,
    ) -> Result<Self> {
        let mut own = Self {
            prepared,
            objective: prepared.settings.loss()?,
            reference: None,
            teacher: prepared.teacher.as_ref().map(|source| source.load(&config.zero, group)).transpose()?,
            scorers: prepared
                .scorers
                .iter()
                .map(|(source, _)| source.load(&config.zero, group))
                .collect::<Result<_>>()?,
            batch_size: config.batch_size,
            sharers: sharers(config),
            has_idled: false,
            has_failed_together: false,
            tokens: 0,
        };
        own.reference = match &prepared.reference {
            ReferencePlan::None => None,
            ReferencePlan::Base => Some(Reference::Base),
            ReferencePlan::Model(source) => Some(Reference::Model(source.load(&config.zero, group)?)),
            ReferencePlan::Precomputed(source) => Some(own.precompute(&source.load(&config.zero, group)?, all_rounds)?),
        };
        Ok(own)
    }

    fn precompute(
        &self,
        FrozenModel { engine, model }: &FrozenModel,
        rounds: impl Iterator<Item = Vec<Example>>,
    ) -> Result<Reference> {
        let mut cache = HashMap::new();
        for rows in rounds {
            let each = self.batch_size * if self.objective() == ObjectiveKind::Dpo { 2 } else { 1 };
            let own =
                Vec::from_iter(rows.into_iter().flat_map(|row| row.samples).map(|sample| sample.with_value(None)));
            let (longest, mismatched, mut seen) = (model.spec().longest(&own), self.mismatched(&own), HashSet::new());
            for mut samples in [own, mismatched] {
                samples.retain(|sample| {
                    !cache.contains_key(&digest(sample, longest)) && seen.insert(digest(sample, longest))
                });
                let work = |samples| frozen::log_probabilities(engine, model, &self.batch(samples, longest));
                let results = on_all_ranks(engine, &samples, each, |sample| Task::Causal.targets(sample), work)?;
                cache.extend(samples.iter().map(|sample| digest(sample, longest)).zip(results));
            }
        }
        Ok(Reference::Cached(cache))
    }

    fn objective(&self) -> ObjectiveKind {
        self.prepared.settings.objective
    }

    fn batch(&self, samples: Vec<Sample>, longest: usize) -> Batch {
        let temperature = self.prepared.settings.draw().temperature;
        Batch::sharing_starts(samples).in_runs_of(self.sharers).with_longest(longest).at_temperature(temperature)
    }

    /// For KTO: each prompt with the answer of the row before it.
    fn mismatched(&self, samples: &[Sample]) -> Vec<Sample> {
        let joined = |(own, before): (&Sample, &Sample)| {
            let (prompt, answer) = (&own.input_ids[..answer_start(own)], &before.input_ids[answer_start(before)..]);
            answered(prompt, &answer[..answer.len().min(self.prepared.max_length - prompt.len())])
        };
        let pairs = samples.iter().zip(samples.last().into_iter().chain(samples));
        pairs.filter(|_| self.objective() == ObjectiveKind::Kto).map(joined).collect()
    }

    fn round(&mut self, engine: &Engine, model: &Model, rows: Vec<Example>, key: u64) -> Result<Round> {
        let (objective, mut round) = (self.objective(), Round::default());
        if objective == ObjectiveKind::Grpo {
            rollout::fill(self, engine, model, rows, key, &mut round)?;
        } else {
            let unit =
                |row: Example| row.samples.into_iter().enumerate().map(|own| with_value(own, objective)).collect();
            round.units = rows.into_iter().map(unit).collect();
        }
        let samples = || round.units.iter().flatten().map(|(sample, _)| sample);
        let words: usize = round.units.iter().map(|unit| Task::Causal.targets(&unit[0].0)).sum();
        (round.longest, round.word_weight) =
            (model.spec().longest(samples()), round.units.len() as f64 / words.max(1) as f64);
        if let Some(reference) = self.reference.as_ref().filter(|_| objective == ObjectiveKind::Kto) {
            let gains = |samples| {
                let batch = self.batch(samples, round.longest);
                let frozen = reference.log_probabilities(engine, model, &batch, round.longest)?;
                let both = frozen::log_probabilities(engine, model, &batch)?.into_iter().zip(frozen);
                Ok(both
                    .map(|(own, frozen)| vec![own.iter().zip(frozen).map(|(own, frozen)| own - frozen).sum()])
                    .collect())
            };
            let all = on_all_ranks(
                engine,
                &self.mismatched(&Vec::from_iter(samples().cloned())),
                self.batch_size,
                |_| 1,
                gains,
            )?;
            round.baseline = (all.iter().flatten().copied().map(f64::from).sum::<f64>() / all.len() as f64).max(0.0);
            round.scores.insert("kl".to_owned(), round.baseline);
        }
        Ok(round)
    }

    fn loss(&self, engine: &Engine, model: &Model, round: &Round, own: &MicroBatch<usize>) -> Result<Loss> {
        let mut guidance = Guidance::default();
        let (samples, values) = own.rows().iter().flat_map(|&unit| round.units[unit].iter().cloned()).unzip();
        let batch = self.batch(samples, round.longest).with_word_weight(round.word_weight);
        (guidance.values, guidance.baseline) = (values, round.baseline);
        if let Some(reference) = &self.reference {
            guidance.references = reference.log_probabilities(engine, model, &batch, round.longest)?;
        }
        if let Some(FrozenModel { engine, model }) = &self.teacher {
            let longest = model.spec().longest(round.units.iter().flatten().map(|(sample, _)| sample));
            guidance.teacher = Some(Arc::new(frozen::predict(engine, model, &batch.clone().with_longest(longest))?));
        }
        let batch = batch.with_guidance(guidance);
        self.objective.loss(&model.predict(&batch)?, &batch)
    }

    /// One optimizer step, with its metrics. `key` stands for the seed and the step.
    pub fn step(
        &mut self,
        engine: &mut Engine,
        model: &Model,
        rows: Vec<Example>,
        key: u64,
    ) -> Result<(Step, BTreeMap<String, f64>)> {
        let (round, measures) = (self.round(engine, model, rows, key)?, Mutex::new(Measures::default()));
        let is_idle = round.scores.get("frac_reward_zero_std") == Some(&1.0);
        if is_idle && !std::mem::replace(&mut self.has_idled, true) && engine.group().rank() == 0 {
            tracing::warn!(
                "step {} learns nothing from its rewards: each prompt's completions all have the same. If that goes on \
                 (frac_reward_zero_std), check the rewards, and whether --max-completion-length cuts the answers",
                engine.steps_done() + 1
            );
        }
        self.tokens = round.units.iter().flatten().map(|(sample, _)| sample.input_ids.len() as u64).sum();
        let micro_batches = engine.micro_batches(&Vec::from_iter(0..round.units.len()), self.batch_size);
        let step = engine.accumulate_step(&micro_batches, |engine, own| {
            let loss = self.loss(engine, model, &round, own)?;
            measures.lock().join(loss.measures, !own.is_filler());
            Ok((loss.sum, loss.targets))
        })?;
        let means = with_margin(measures.into_inner().means(engine.group())?);
        Ok((step, round.scores.into_iter().chain(means).collect()))
    }

    /// The loss and the metrics over `rounds`, each of which has as many rows as a step. Sampling takes the same draws
    /// every time, and its loss is the negative of the mean reward: GRPO's own is about 0 for any model.
    pub fn evaluate(
        &mut self,
        engine: &Engine,
        model: &Model,
        rounds: impl Iterator<Item = Vec<Example>>,
    ) -> Result<(f64, BTreeMap<String, f64>)> {
        let (mut measures, mut sums) = (Measures::default(), [0.0; 2]);
        for (key, rows) in (0..).zip(rounds) {
            let count = rows.len();
            let round = self.round(engine, model, rows, key)?;
            round.scores.iter().for_each(|(name, &score)| measures.add(name, std::iter::repeat_n(score, count)));
            let units = Vec::from_iter((0..round.units.len()).filter(|_| self.prepared.sampling.is_none()));
            for own in engine.micro_batches(&units, self.batch_size) {
                let loss = engine.no_grad(|| self.loss(engine, model, &round, &own))?;
                measures.join(loss.measures, !own.is_filler());
                if !own.is_filler() {
                    sums = [sums[0] + f64::from(loss.sum.to_scalar::<f32>()?), sums[1] + loss.targets as f64];
                }
            }
        }
        let (sums, mut scores) = (engine.group().sum(&sums)?, with_margin(measures.means(engine.group())?));
        scores.remove(rollout::SAMPLING_RATE);
        Ok((scores.get("reward").filter(|_| sums[1] == 0.0).map_or(sums[0] / sums[1], |reward| -reward), scores))
    }

    /// The tokens of a row's samples, with what they share counted once.
    pub fn tokens_of(samples: &[Sample], spec: &ModelSpec, config: &TrainConfig) -> usize {
        let shared = |pair: &[Sample]| {
            let common = pair[0].input_ids.iter().zip(&pair[1].input_ids).take_while(|(a, b)| a == b).count();
            common.min(answer_start(&pair[1]).saturating_sub(1))
        };
        let all: usize = samples.iter().map(|sample| sample.input_ids.len()).sum();
        all - samples.windows(2).filter(|_| spec.shares_tokens() && sharers(config) > 1).map(shared).sum::<usize>()
    }
}

/// KTO's answers are no pairs, so its margin is between the two means.
fn with_margin(mut means: BTreeMap<String, f64>) -> BTreeMap<String, f64> {
    if let (Some(&chosen), Some(&rejected)) = (means.get("rewards/chosen"), means.get("rewards/rejected")) {
        means.entry("rewards/margins".to_owned()).or_insert(chosen - rejected);
    }
    means
}

/// The `index`th sample of a row as the model takes it, and the value that its objective does.
fn with_value((index, mut sample): (usize, Sample), objective: ObjectiveKind) -> (Sample, f64) {
    let mut value = sample.value.take().map_or(0.0, f64::from);
    match objective {
        ObjectiveKind::Reward => sample.value = Some(0.0),
        ObjectiveKind::Orpo => {
            value = Task::Causal.targets(&sample) as f64;
            if index == 0 {
                sample.labels = sample.input_ids.iter().copied().map(Some).collect();
            }
        }
        _ => {}
    }
    (sample, value)
}

fn answer_start(sample: &Sample) -> usize {
    sample.labels.iter().position(Option::is_some).unwrap_or(sample.input_ids.len())
}

/// A sample that learns the `answer`.
pub(crate) fn answered(prompt: &[u32], answer: &[u32]) -> Sample {
    Sample::new(
        [prompt, answer].concat(),
        prompt.iter().map(|_| None).chain(answer.iter().copied().map(Some)).collect(),
    )
}

impl Example {
    /// A row of these `answers` to one `prompt`, or without any the prompt to complete.
    pub fn of_tokens(prompt: &[u32], answers: &[Vec<u32>]) -> Self {
        let bare = answers.is_empty().then(|| answered(&[], prompt));
        Self {
            samples: answers.iter().map(|answer| answered(prompt, answer)).chain(bare).collect(),
            fields: Map::new(),
        }
    }
}
