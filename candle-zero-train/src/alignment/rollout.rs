//! GRPO's completions, their rewards and their advantages.

use std::time::{Duration, Instant};

use candle_core::{Result, bail};
use candle_zero::Engine;
use candle_zero_kernels::mix;
use candle_zero_models::{Batch, Model, Request, Sample, Task};

use super::aligner::{Round, answered};
use super::frozen::{self, FrozenModel, on_all_ranks};
use super::{Aligner, Completion, Example, Reward, ScaleRewards};
use crate::Tokenizer;
use crate::evaluation::sample_on_all_ranks;

pub(super) const SAMPLING_RATE: &str = "sampled_tokens_per_s";

/// Makes each completion of the `rows` a unit of the `round`, whose value is its advantage.
pub(super) fn fill(
    aligner: &mut Aligner,
    engine: &Engine,
    model: &Model,
    rows: Vec<Example>,
    key: u64,
    round: &mut Round,
) -> Result<()> {
    let (prepared, count) = (aligner.prepared, aligner.prepared.completions);
    let (samples, rewards): (Vec<Sample>, Vec<f64>) = match &prepared.sampling {
        Some((sampling, tokenizer)) => {
            let (started, mut sampling) = (Instant::now(), sampling.clone());
            let prompt = |index: usize| &rows[index / count].samples[0].input_ids[..];
            let room = |index: usize| prepared.max_length.saturating_sub(prompt(index).len());
            sampling.max_new_tokens =
                sampling.max_new_tokens.min((0..rows.len() * count).map(room).fold(0, usize::max));
            let requests = Vec::from_iter(
                (0..rows.len() * count).map(|at| Request { prompt: prompt(at), key: mix(key, at as u64) }),
            );
            let mut answers = sample_on_all_ranks(engine, model, &requests, &sampling)?;
            answers.iter_mut().enumerate().for_each(|(at, answer)| answer.truncate(room(at)));
            let tokens: usize = answers.iter().map(Vec::len).sum();
            round.scores.insert(SAMPLING_RATE.to_owned(), tokens as f64 / started.elapsed().as_secs_f64());
            let columns = Vec::from_iter(rows.iter().map(|row| crate::data::plain(&row.fields)));
            let completions = answers.iter().enumerate().map(|(at, tokens)| {
                let is_finished = tokens.last().is_some_and(|last| sampling.stop_tokens.contains(last));
                let text = tokenizer.as_ref().map(|own| own.decode(&tokens[..tokens.len() - usize::from(is_finished)]));
                Ok(Completion {
                    text: text.transpose()?.unwrap_or_default(),
                    tokens,
                    is_finished,
                    row: &columns[at / count],
                    typed: &rows[at / count].fields,
                })
            });
            let completions = completions.collect::<Result<Vec<_>>>()?;
            let clipped = Vec::from_iter(completions.iter().map(|own| f64::from(!own.is_finished)));
            round.scores.insert("completions/clipped_ratio".to_owned(), mean(&clipped));
            let rewards = score(aligner, engine, &completions, round)?;
            (answers.iter().enumerate().map(|(at, answer)| answered(prompt(at), answer)).collect(), rewards)
        }
        None => {
            let apart = |mut sample: Sample| (sample.value.take().map_or(0.0, f64::from), sample);
            rows.into_iter().flat_map(|row| row.samples).map(apart).map(|(reward, sample)| (sample, reward)).unzip()
        }
    };
    let lengths = Vec::from_iter(samples.iter().map(|sample| Task::Causal.targets(sample) as f64));
    let are_equal =
        Vec::from_iter(rewards.chunks(count).map(|own| f64::from(own.iter().all(|reward| *reward == own[0]))));
    let scores = [
        ("reward", mean(&rewards)),
        ("reward_std", deviation(&rewards)),
        ("frac_reward_zero_std", mean(&are_equal)),
        ("completions/mean_length", mean(&lengths)),
    ];
    round.scores.extend(scores.map(|(name, score)| (name.to_owned(), score)));
    let advantages = advantages(&rewards, count, prepared.settings.scale_rewards.unwrap_or_default());
    round.units = samples.into_iter().zip(advantages).map(|own| vec![own]).collect();
    Ok(())
}

/// The weighted sum of all rewards for each completion.
fn score(aligner: &mut Aligner, engine: &Engine, completions: &[Completion], round: &mut Round) -> Result<Vec<f64>> {
    let (prepared, group, mut totals) = (aligner.prepared, engine.group(), vec![0.0; completions.len()]);
    let (settings, mut scorers) = (&prepared.settings, aligner.scorers.iter().zip(&prepared.scorers));
    let timeout = Duration::from_secs(settings.reward_timeout.unwrap_or(600));
    for (index, reward) in settings.rewards.iter().enumerate() {
        let own = match matches!(reward, Reward::Model(_)).then(|| scorers.next()).flatten() {
            Some((scorer, (_, tokenizer))) => Ok(by_model(scorer, tokenizer, completions, aligner.batch_size)?),
            None => (group.on_first_rank(|| reward.score(completions, timeout)))
                .and_then(|own| group.sum(&own.unwrap_or_else(|| vec![0.0; completions.len()]))),
        };
        let own = own.and_then(|own| match own.iter().position(|value| !value.is_finite()) {
            Some(at) => bail!("it gave {} for completion {} of the step", own[at], at + 1),
            None => Ok(own),
        });
        aligner.has_failed_together = own.is_err();
        let own = own.map_err(|error| {
            candle_core::Error::Msg(format!("the reward {reward} has failed: {}", crate::run::text(&error)))
        })?;
        let repeats = settings.rewards[..index].iter().filter(|other| other.name() == reward.name()).count();
        let name = reward.name().to_owned() + &if repeats > 0 { format!("_{}", repeats + 1) } else { String::new() };
        round.scores.insert(format!("rewards/{name}/mean"), mean(&own));
        let weight = settings.reward_weights.get(index).unwrap_or(&1.0);
        totals.iter_mut().zip(own).for_each(|(total, own)| *total += weight * own);
    }
    Ok(totals)
}

fn by_model(
    FrozenModel { engine, model }: &FrozenModel,
    tokenizer: &Tokenizer,
    completions: &[Completion],
    each: usize,
) -> Result<Vec<f64>> {
    let sample =
        |own: &Completion| Ok(Sample::new(tokenizer.exchange(own.typed, &own.text)?, Vec::new()).with_value(Some(0.0)));
    let samples = completions.iter().map(sample).collect::<Result<Vec<_>>>()?;
    let batch = |own| Batch::sharing_starts(own).with_longest(model.spec().longest(&samples));
    let work = |own| engine.no_grad(|| frozen::predict(engine, model, &batch(own))?.sample_values());
    Ok(on_all_ranks(engine, &samples, each, |_| 1, work)?.into_iter().flatten().map(f64::from).collect())
}

fn advantages(rewards: &[f64], count: usize, scaling: ScaleRewards) -> Vec<f64> {
    let of_prompt = |own: &[f64]| {
        let divisor = match scaling {
            ScaleRewards::Group => deviation(own) + 1e-4,
            ScaleRewards::Batch => deviation(rewards) + 1e-4,
            ScaleRewards::None => 1.0,
        };
        Vec::from_iter(own.iter().map(|reward| (reward - mean(own)) / divisor))
    };
    rewards.chunks(count).flat_map(of_prompt).collect()
}

fn mean(values: &[f64]) -> f64 {
    values.iter().sum::<f64>() / values.len() as f64
}

/// With `n - 1`, as PyTorch's.
fn deviation(values: &[f64]) -> f64 {
    let centre = mean(values);
    (values.iter().map(|value| (value - centre).powi(2)).sum::<f64>() / (values.len() - 1) as f64).sqrt()
}
