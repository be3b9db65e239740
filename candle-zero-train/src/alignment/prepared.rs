//! An objective whose settings and other models have been checked against the model to train.

use candle_core::{Result, bail};
use candle_zero::Weights;
use candle_zero_models::{Additions, ModelFolder, ModelOptions, ModelSource, ModelSpec, Outline, Sampling, Task};

use super::frozen::FrozenSource;
use super::{Alignment, ObjectiveKind, Reward};
use crate::data::stated_positions;
use crate::{Planner, Tokenizer, TrainConfig};

/// How a run has its reference.
pub(super) enum ReferencePlan {
    None,
    Base,
    Model(FrozenSource),
    Precomputed(FrozenSource),
}

/// What the ranks of a process share of a run with an objective.
pub struct Prepared {
    pub(super) settings: Alignment,
    pub(super) reference: ReferencePlan,
    pub(super) teacher: Option<FrozenSource>,
    /// For each reward that is a model, in their order.
    pub(super) scorers: Vec<(FrozenSource, Tokenizer)>,
    /// If completions are sampled. Without a tokenizer they have no text, and only their length ends them.
    pub(super) sampling: Option<(Sampling, Option<Tokenizer>)>,
    /// For GRPO, and otherwise 1.
    pub(crate) completions: usize,
    /// The most tokens of a sample.
    pub(super) max_length: usize,
}

impl Prepared {
    /// For the model that `spec` and `weights` make, whose files are in `folder`. `stored` counts the completions in each
    /// of GRPO's rows, if those bring any. Only if `with_weights` are the other models' weights opened.
    pub fn open(
        config: &TrainConfig,
        (spec, weights, folder): (&ModelSpec, &Weights, Option<&ModelFolder>),
        stored: Option<usize>,
        with_weights: bool,
    ) -> Result<Self> {
        let settings = config.alignment.clone();
        let is_grpo = settings.objective == ObjectiveKind::Grpo;
        let completions = if is_grpo { completions(config, stored)? } else { 1 };
        let tokenizer = || folder.map(|folder| Tokenizer::open_with(folder, &config.data_options)).transpose();
        let sampling = (is_grpo && stored.is_none()).then(tokenizer).transpose()?.map(|tokenizer| {
            let stop_tokens = tokenizer.as_ref().map_or(&[][..], Tokenizer::stop_tokens);
            let mut sampling = Sampling::greedy(settings.completion_length(), stop_tokens);
            (sampling.draw, sampling.max_sequences) =
                (settings.draw(), settings.max_num_seqs.unwrap_or(sampling.max_sequences));
            (sampling, tokenizer)
        });
        let teacher = settings.teacher_model.as_ref().map(|name| {
            teacher(name, &settings, (spec, folder), with_weights).map_err(|error| error.context("--teacher-model"))
        });
        let names =
            settings.rewards.iter().filter_map(|own| if let Reward::Model(name) = own { Some(name) } else { None });
        let max_length = config.data_options.max_length.or(folder.and_then(stated_positions));
        Ok(Self {
            reference: reference(config, spec, weights, sampling.is_some())?,
            teacher: teacher.transpose()?,
            scorers: names.map(|name| scorer(name, with_weights)).collect::<Result<_>>()?,
            sampling,
            completions,
            max_length: max_length.into_iter().chain(spec.max_length()).fold(usize::MAX, usize::min),
            settings,
        })
    }

    /// The rows of one step. GRPO's batch size counts completions.
    pub fn rows_a_step(&self, config: &TrainConfig) -> usize {
        config.global_batch() / self.completions
    }

    /// The tokens that a unit of the batch size adds to a pass, from those of a row with its prompt counted once.
    pub fn tokens_a_unit(&self, row: usize, config: &TrainConfig) -> usize {
        match &self.sampling {
            Some((sampling, _)) => {
                sampling.max_new_tokens + row.div_ceil(self.completions.min(config.batch_size).min(sharers(config)))
            }
            None => row.div_ceil(self.completions),
        }
    }

    /// `planner` with the other models, and with the cache that sampling after prompts of up to so many tokens takes.
    pub fn planned(&self, planner: Planner, config: &TrainConfig, longest_prompt: usize) -> Result<Planner> {
        let reference = if let ReferencePlan::Model(source) = &self.reference { Some(source) } else { None };
        let others = reference.into_iter().chain(&self.teacher).chain(self.scorers.iter().map(|(source, _)| source));
        let others = others.map(|source| source.outline(&config.zero)).collect::<Result<Vec<Outline>>>()?;
        let cached = self.sampling.as_ref().map_or(0, |(sampling, _)| {
            let sequences = config.global_batch().div_ceil(config.ranks).min(sampling.max_sequences);
            sequences
                .saturating_mul(sampling.max_new_tokens)
                .saturating_add(sequences.div_ceil(self.completions) * longest_prompt)
        });
        Ok(planner.with_objective(others, self.teacher.is_some(), cached))
    }

    /// Fails if the model or a setting of the run cannot go with the objective. It reads no data.
    pub fn check(config: &TrainConfig, spec: &ModelSpec) -> Result<()> {
        let (objective, zero) = (config.alignment.objective, &config.zero);
        let name = objective.name();
        match objective {
            ObjectiveKind::Reward => {}
            _ if spec.is_scorer() => bail!("this is a reward model: train it with --objective reward"),
            ObjectiveKind::Sft => return Ok(()),
            _ if spec.task() != Task::Causal => bail!("--objective {name} needs a decoder-only language model"),
            _ => {}
        }
        let is_distill = objective == ObjectiveKind::Distill;
        let dropouts = [config.model_options.dropout.map(f64::from), config.additions.lora.dropout];
        for (flag, is_set, reason) in [
            ("--packing", config.packing && !is_distill, "the samples of a row belong together already"),
            (
                "--partition-activations or --sequence-parallel-size",
                zero.sequence_parallel > 1,
                "a rank needs whole samples",
            ),
            ("--router-aux-loss", config.model_options.router_aux_loss, "the objective has no such term"),
            ("--tile-rows", zero.tile_rows.is_some() && is_distill, "a token's divergence needs all of its logits"),
        ] {
            if is_set {
                bail!("{flag} cannot go with --objective {name}: {reason}");
            }
        }
        if dropouts.into_iter().flatten().any(|rate| rate > 0.0) {
            tracing::warn!(
                "--dropout and --lora-dropout have no effect: --objective {name} compares passes, so none drops anything"
            );
        }
        if spec.routing().is_some_and(|routing| routing.balancing_weight.is_some()) {
            tracing::warn!(
                "the configuration's output_router_logits has no effect: --objective {name} adds no balancing loss"
            );
        }
        Ok(())
    }
}

/// So many samples in a row may compute their common start once. FP8 rounds the sum of their gradients, so it lets only
/// those share that no layout parts.
pub(super) fn sharers(config: &TrainConfig) -> usize {
    if config.zero.fp8 { 1 + usize::from(config.alignment.objective.takes_pairs()) } else { usize::MAX }
}

fn completions(config: &TrainConfig, stored: Option<usize>) -> Result<usize> {
    let settings = &config.alignment;
    match (stored, settings.for_sampling(), settings.num_generations) {
        (Some(_), Some(flag), _) => {
            bail!("{flag} is for sampling, but the rows bring their own `completions` and `rewards`")
        }
        (Some(stored), _, Some(given)) if stored != given => {
            bail!("--num-generations is {given}, but each row has {stored} completions")
        }
        _ => {}
    }
    let (count, batch) = (stored.or(settings.num_generations).unwrap_or(8), config.global_batch());
    if !batch.is_multiple_of(count) {
        bail!(
            "GRPO's batch size counts completions, and a step's {batch} (--per-device-train-batch-size × accumulation × \
             ranks) must be a multiple of the {count} that a prompt has"
        );
    }
    Ok(count)
}

fn reference(config: &TrainConfig, spec: &ModelSpec, weights: &Weights, samples: bool) -> Result<ReferencePlan> {
    let (settings, lora, additions) = (&config.alignment, config.zero.lora.clone(), &config.additions);
    let adds_tokens = !(additions.tokens.is_empty() && additions.special_tokens.is_empty());
    let starts_as_base = lora
        .as_ref()
        .map(|lora| lora.modules_to_save.is_empty() && !(lora.use_dora || adds_tokens || weights.has_adapter()));
    let source = FrozenSource { spec: spec.clone(), weights: weights.clone(), lora, is_reference: true };
    Ok(match (settings.precompute_ref_log_probs, starts_as_base) {
        _ if !settings.has_reference() => ReferencePlan::None,
        (true, _) if samples => bail!("--precompute-ref-log-probs cannot know the completions that GRPO will sample"),
        (true, _) => ReferencePlan::Precomputed(source),
        (_, Some(true)) => ReferencePlan::Base,
        (_, Some(false)) if !samples => {
            tracing::info!("the reference is not the bare base, so its log-probabilities are computed before training");
            ReferencePlan::Precomputed(source)
        }
        _ => ReferencePlan::Model(source),
    })
}

fn open(name: &str, additions: &Additions, with_weights: bool) -> Result<(FrozenSource, ModelFolder)> {
    let ModelSource { folder, spec, weights, lora, .. } =
        ModelSource::open(name, additions, &ModelOptions::default(), with_weights)?;
    Ok((FrozenSource { spec, weights, lora, is_reference: false }, folder))
}

fn teacher(
    name: &str,
    settings: &Alignment,
    (student, files): (&ModelSpec, Option<&ModelFolder>),
    with_weights: bool,
) -> Result<FrozenSource> {
    let mut additions = Additions::default();
    additions.quantize.format = settings.teacher_quantize;
    let (source, folder) = open(name, &additions, with_weights)?;
    let (own, students) = (source.spec.vocab_size(), student.vocab_size());
    if source.spec.task() != Task::Causal {
        bail!("{name} is no decoder-only language model");
    }
    if own != students {
        bail!("the teacher has {own} tokens and the student {students}: they need the same vocabulary");
    }
    if let Some(files) = files
        && let (Some((own, _)), Some((students, _))) = (folder.tokenizer()?, files.tokenizer()?)
        && let Some(id) =
            (0..own.get_vocab_size(false) as u32).find(|&id| own.id_to_token(id) != students.id_to_token(id))
    {
        bail!("the teacher's token {id} is another than the student's: they need the same tokenizer");
    }
    if source.spec.max_length().unwrap_or(usize::MAX) < student.max_length().unwrap_or(usize::MAX) {
        bail!("the teacher has fewer positions than the student");
    }
    Ok(source)
}

fn scorer(name: &str, with_weights: bool) -> Result<(FrozenSource, Tokenizer)> {
    let (source, folder) = open(name, &Additions::default(), with_weights)?;
    if !source.spec.is_scorer() || (with_weights && source.weights.shape("score.weight").is_none()) {
        bail!(
            "{name} is no reward model: that is a decoder with a head of one output, as --objective reward trains it"
        );
    }
    Ok((source, Tokenizer::open(&folder)?))
}
