//! A Hub model under an objective other than its task's own.

use std::collections::BTreeMap;

use candle_core::{Result, bail};
use candle_zero::{Engine, Step};
use candle_zero_models::{Model, ModelSpec};

use super::{HubModel, Learner, Scores};
use crate::alignment::{Aligner, Example, Prepared};
use crate::order::{Row, Rows};
use crate::setup::Setup;
use crate::{Dataset, Reward, RowTokens, TrainConfig};

fn example(data: &Dataset, row: &Row) -> Example {
    Example { samples: row.iter().map(|&index| data.sample(index)).collect(), fields: data.fields(row[0]) }
}

/// The rows of an evaluation, as many at a time as a step has.
fn in_rounds(data: &Dataset, size: usize) -> impl Iterator<Item = Vec<Example>> {
    let rows = Rows::in_groups(data.len(), data.samples_a_row());
    let round = move |number| rows.of_step(number, size, None).iter().map(|row| example(data, row)).collect();
    (1..=(data.len() / data.samples_a_row()).div_ceil(size) as u64).map(round)
}

/// The rows of every step and evaluation of a run.
pub(super) fn all_rounds<'a>(subject: &'a HubModel, setup: &'a Setup) -> impl Iterator<Item = Vec<Example>> {
    let of_step = |number| setup.rows_of_step(number).iter().map(|row| example(&subject.data, row)).collect();
    let evaluations = subject.eval_data().into_iter().flat_map(|data| in_rounds(data, setup.rows_a_step()));
    (1..=setup.total_steps).map(of_step).chain(evaluations)
}

/// The tokens of what the batch size counts, and of the longest row.
pub fn row_tokens(data: &Dataset, prepared: &Prepared, config: &TrainConfig, spec: &ModelSpec) -> (RowTokens, usize) {
    let rows = Rows::in_groups(data.len(), data.samples_a_row());
    let tokens =
        |row: Row| Aligner::tokens_of(&Vec::from_iter(row.into_iter().map(|index| data.sample(index))), spec, config);
    let all = Vec::from_iter(rows.iter().map(tokens));
    (
        RowTokens::of(all.iter().map(|&row| (prepared.tokens_a_unit(row, config), 0))),
        all.into_iter().fold(0, usize::max),
    )
}

/// Fails unless the rows have what GRPO's rewards read, and the evaluation's are of the same kind.
pub(super) fn check_rows(config: &TrainConfig, data: &Dataset, eval_data: Option<&Dataset>) -> Result<()> {
    let rewards = &config.alignment.rewards;
    if eval_data
        .is_some_and(|own| (own.has_prompts(), own.samples_a_row()) != (data.has_prompts(), data.samples_a_row()))
    {
        bail!("the rows to evaluate on must have as many completions as those to train on");
    }
    if data.has_prompts() && rewards.is_empty() {
        bail!("--objective grpo needs --reward-funcs, or rows that have `completions` and `rewards`");
    }
    rewards.iter().try_for_each(|reward| reward.check_program())?;
    for column in rewards.iter().filter_map(|own| if let Reward::Exact(column) = own { Some(column) } else { None }) {
        if config.data_options.joins_to_prompt(column) {
            bail!("`{column}` would be joined to the prompt, and give its answer away: add --ignore-columns {column}");
        }
    }
    for own in [data].into_iter().chain(eval_data).filter(|own| own.has_prompts()) {
        for fields in (0..own.len()).map(|index| own.fields(index)) {
            let start = || crate::data::written(&fields["prompt"]).chars().take(60).collect::<String>();
            let failed = |error| {
                candle_core::Error::Msg(format!("{} (its prompt begins with {})", crate::run::text(&error), start()))
            };
            rewards.iter().try_for_each(|reward| reward.check(&fields).map_err(failed))?;
        }
    }
    Ok(())
}

pub(super) struct Aligned<'a> {
    pub subject: &'a HubModel,
    pub model: Model,
    pub aligner: Aligner<'a>,
    pub rows_a_step: usize,
    pub scores: BTreeMap<String, f64>,
}

impl Learner for Aligned<'_> {
    fn step(&mut self, engine: &mut Engine, _: &TrainConfig, rows: &[Row], key: u64) -> Result<Step> {
        let rows = rows.iter().map(|row| example(&self.subject.data, row)).collect();
        let (step, scores) = self.aligner.step(engine, &self.model, rows, key)?;
        self.scores = scores;
        Ok(step)
    }

    fn scores(&self) -> BTreeMap<String, f64> {
        self.scores.clone()
    }

    fn tokens(&self) -> Option<u64> {
        Some(self.aligner.tokens)
    }

    fn has_failed_together(&self) -> bool {
        self.aligner.has_failed_together
    }

    fn evaluate(&mut self, engine: &Engine, _: &TrainConfig) -> Result<Option<Scores>> {
        let Some(data) = self.subject.eval_data() else { return Ok(None) };
        let (loss, named) = self.aligner.evaluate(engine, &self.model, in_rounds(data, self.rows_a_step))?;
        Ok(Some(Scores { loss, named }))
    }

    fn is_sound(&mut self, engine: &Engine, _: &TrainConfig) -> Result<bool> {
        super::hub::is_sound(engine, &self.model, &self.subject.data)
    }
}
