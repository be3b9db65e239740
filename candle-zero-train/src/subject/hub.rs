//! A language model from a Hub folder, on a dataset's files.

use std::sync::Arc;

use candle_core::{DType, Result, bail};
use candle_nn::VarBuilder;
use candle_zero::{Engine, Group, Step, Weights};
use candle_zero_kernels::mix;
use candle_zero_models::{Model, ModelFolder, ModelSource, ModelSpec, Outline, Sample, Task};

use super::aligned::{self, Aligned};
use super::embedding::{self, Embedder};
use super::{Build, Learner, Scores, Subject, TRIES};
use crate::alignment::{Aligner, Prepared};
use crate::data::training_and_evaluation;
use crate::evaluation::Evaluator;
use crate::order::{self, Row, Rows};
use crate::output::{self, Folder, ModelFiles};
use crate::setup::{Opened, Outset, Setup};
use crate::step::step_with_load;
use crate::{BestMetric, DataOrigin, Dataset, Load, ObjectiveKind, Planner, RowTokens, TrainConfig, evaluate};

/// What [`Trainer::new`](crate::Trainer::new) trains: the model and the data that a [`TrainConfig`] names.
pub struct HubModel {
    pub(crate) folder: ModelFolder,
    pub(crate) spec: ModelSpec,
    pub(crate) data: Dataset,
    evaluator: Option<Evaluator>,
    /// Unless the training is supervised.
    objective: Option<Prepared>,
}

impl HubModel {
    pub(crate) fn open(config: TrainConfig) -> Result<(Setup, Arc<Self>)> {
        if config.zero.lora.is_some() {
            bail!("`zero.lora` would be replaced: set `additions` instead");
        }
        let mut output = Folder::new(&config.output_dir);
        output
            .add_inputs(config.additions.adapter.iter().chain([&config.model]).chain(&config.alignment.teacher_model));
        let origins = config.data.iter().chain(&config.eval_data).map(|own| Ok(DataOrigin::parse(own)?.path));
        output.add_data(origins.collect::<Result<Vec<_>>>()?);
        let mut outset = Outset::new(config, output)?;
        let Outset { config, output, earlier, limits } = &mut outset;
        // A run keeps the alpha that it started with, whatever the default was then.
        let new_adapter = &mut config.additions.lora;
        if let (Some(earlier), Some(_)) = (&earlier, new_adapter.rank) {
            new_adapter.alpha = new_adapter.alpha.or(earlier.state.lora_alpha());
        }
        config.data_options.cuts_text = earlier.as_ref().is_some_and(|earlier| earlier.state.cuts_text());
        let ModelSource { mut folder, spec, weights, lora, .. } = config.open_model(!config.from_scratch)?;
        // Only now is it known where an adapter's base or a Hub model is.
        output.add_inputs(folder.folders());
        output::check(output, config.resume)?;
        check_scores(config, spec.task())?;
        if lora.is_some() {
            config.save_dtype.get_or_insert(DType::F32);
            if config.from_scratch && weights.quantization().is_some() {
                bail!("a base in NF4 must come from files, from which a checkpoint takes it: leave --from-scratch out");
            }
            if config.from_scratch {
                tracing::warn!("the adapter will be of no use: its base is random (--from-scratch), and is not saved");
            }
        }
        let adapter = config.additions.adapter.as_ref().unwrap_or(&config.model);
        let adapter = (lora.is_some() && !config.from_scratch).then(|| adapter.into());
        config.zero.lora = lora;
        Prepared::check(config, &spec)?;
        let outline = spec.outline(&config.zero, &weights)?;
        check_regularization(config, &outline)?;
        let (data, eval_data) = training_and_evaluation(config, &mut folder)?;

        let lengths = (0..data.len()).map(|sample| data.tokens(sample..sample + 1, false).0);
        let capacity = config.data_options.max_length.filter(|_| config.packing);
        let rows = match config.data_options.rows.is_some() || spec.task() == Task::Embedding {
            true => Rows::in_groups(data.len(), data.samples_a_row()),
            false => order::rows(lengths, capacity, config.data_options.cuts_text),
        };
        match spec.task() {
            Task::Embedding => embedding::check(config, &data)?,
            _ => aligned::check_rows(config, &data, eval_data.as_ref())?,
        }
        let prepare = || Prepared::open(config, (&spec, &weights, Some(&folder)), data.stored_completions(), true);
        let objective = (config.alignment.objective != ObjectiveKind::Sft).then(prepare).transpose()?;
        let (tokens, longest) = match objective.as_ref().filter(|_| config.data_options.rows.is_some()) {
            Some(prepared) => aligned::row_tokens(&data, prepared, config, &spec),
            None => (RowTokens::of(rows.iter().map(|row| data.tokens(row, spec.is_encoder_decoder()))), 0),
        };
        let planner = Planner::new(outline, config.on_gpu, config.ranks, tokens, *limits);
        let planner =
            objective.iter().try_fold(planner, |planner, prepared| prepared.planned(planner, config, longest))?;
        let opened = Opened {
            weights,
            rows,
            units_a_row: objective.as_ref().map_or(1, |prepared| prepared.completions),
            samples: data.len(),
            fingerprint: data.fingerprint(),
            eval_fingerprint: eval_data.as_ref().map(Dataset::fingerprint),
            files: ModelFiles::read(&folder, planner.blueprint().lora())?,
            base_config: folder.stored_config()?,
            adapter,
            planner,
        };
        let evaluator = eval_data.map(|own| Evaluator::new(own, config, &folder, &spec)).transpose()?;
        let model = Arc::new(Self { folder, spec, data, evaluator, objective });
        Ok((outset.finish(model.clone(), opened)?, model))
    }

    pub(super) fn eval_data(&self) -> Option<&Dataset> {
        self.evaluator.as_ref().map(|own| &own.data)
    }

    /// Each with its dropout key. `key` stands for the seed and the step.
    pub(super) fn samples_of(&self, row: &Row, key: u64) -> impl Iterator<Item = (Sample, u64)> + use<'_> {
        row.clone().into_iter().map(move |index| {
            let key = mix(key, index as u64);
            (self.data.training_sample(index, key), key)
        })
    }

    /// By the task's own scores.
    pub(super) fn evaluate(&self, engine: &Engine, model: &Model, config: &TrainConfig) -> Result<Option<Scores>> {
        let scores = |own: &Evaluator| engine.without_fp8(|| own.scores(engine, model, config.batch_size));
        self.evaluator.as_ref().map(scores).transpose()
    }
}

/// Fails unless the run's evaluations will have the scores that are asked for.
fn check_scores(config: &TrainConfig, task: Task) -> Result<()> {
    let objective = config.alignment.objective;
    let has = |metric: BestMetric| match (objective, metric) {
        (ObjectiveKind::Sft, _) => Evaluator::has(task, metric),
        (_, BestMetric::Accuracy) => objective.takes_pairs(),
        _ => metric == BestMetric::Loss || (objective, metric) == (ObjectiveKind::Grpo, BestMetric::Reward),
    };
    if !has(config.best_metric()) {
        let own = Vec::from_iter(BestMetric::ALL.into_iter().filter(|own| has(*own)).map(BestMetric::name)).join(", ");
        bail!("--metric-for-best-model {} is no score of this run, which has only {own}", config.best_metric().name());
    }
    if objective != ObjectiveKind::Sft && (config.predict_with_generate || config.generation_max_length.is_some()) {
        bail!("--predict-with-generate is for supervised training: run `candle-zero evaluate` with it afterwards");
    }
    Ok(())
}

fn check_regularization(config: &TrainConfig, outline: &Outline) -> Result<()> {
    let (own, task) = (config.regularization, outline.spec().task());
    if own != Default::default() && config.alignment.objective != ObjectiveKind::Sft {
        bail!("--neftune-noise-alpha and --label-smoothing-factor are for supervised training: leave them out");
    }
    if own.label_smoothing > 0.0 && matches!(task, Task::Regression | Task::Embedding) {
        bail!("--label-smoothing-factor needs a model that predicts words or classes");
    }
    if own.noise_alpha > 0.0 && !outline.takes_noise() {
        bail!("--neftune-noise-alpha cannot act on RWKV, or on a stock model that is not fused");
    }
    Ok(())
}

impl Subject for HubModel {
    fn implementation_name(&self) -> &'static str {
        self.spec.implementation().name()
    }

    fn learner(&self, vb: VarBuilder<'static>) -> Result<Box<dyn Learner + '_>> {
        let model = self.spec.build(vb)?;
        Ok(match self.spec.task() {
            Task::Embedding => Box::new(Embedder { subject: self, model }),
            _ => Box::new(Loaded { subject: self, model, load: None }),
        })
    }

    fn start<'a>(&'a self, setup: &Setup, group: &Group) -> Result<Build<'a>> {
        let Some(prepared) = &self.objective else { return Ok(Box::new(|vb| self.learner(vb))) };
        let aligner = Aligner::start(prepared, &setup.config, group, aligned::all_rounds(self, setup))?;
        let (rows_a_step, scores) = (setup.rows_a_step(), Default::default());
        Ok(Box::new(move |vb| {
            Ok(Box::new(Aligned { subject: self, model: self.spec.build(vb)?, aligner, rows_a_step, scores }))
        }))
    }

    fn source(&self) -> Result<Weights> {
        Weights::open(&self.folder.weight_files()?)
    }

    fn tokens(&self, rows: &[Row], _: &Step) -> u64 {
        let lengths = rows.iter().map(|row| self.data.tokens(row.clone(), self.spec.is_encoder_decoder()));
        lengths.map(|(inputs, targets)| (inputs + targets) as u64).sum()
    }
}

struct Loaded<'a> {
    subject: &'a HubModel,
    model: Model,
    load: Option<Load>,
}

impl Learner for Loaded<'_> {
    fn step(&mut self, engine: &mut Engine, config: &TrainConfig, rows: &[Row], key: u64) -> Result<Step> {
        let objective = config.alignment.own_loss.as_ref().map_or(self.model.spec().task().objective(), |own| &*own.0);
        let samples_of = |row: &Row| self.subject.samples_of(row, key);
        let step;
        (step, self.load) =
            step_with_load(objective, engine, &self.model, rows, config.batch_size, config.regularization, samples_of)?;
        Ok(step)
    }

    fn load(&self) -> Option<Load> {
        self.load
    }

    fn evaluate(&mut self, engine: &Engine, config: &TrainConfig) -> Result<Option<Scores>> {
        self.subject.evaluate(engine, &self.model, config)
    }

    fn is_sound(&mut self, engine: &Engine, _: &TrainConfig) -> Result<bool> {
        is_sound(engine, &self.model, &self.subject.data)
    }
}

/// By the task's own loss, whatever the run's objective is.
pub(super) fn is_sound(engine: &Engine, model: &Model, data: &Dataset) -> Result<bool> {
    let (task, spread) = (model.spec().task(), (0..data.len()).step_by(data.len().div_ceil(TRIES)));
    let next_with_targets = |first| (first..data.len()).map(|at| data.sample(at)).find(|one| task.targets(one) > 0);
    for sample in spread.filter_map(next_with_targets) {
        let sample = sample.with_value((task == Task::Regression).then_some(0.0));
        if evaluate(engine, model, &Dataset::from_samples(vec![sample])?, 1)?.loss.is_finite() {
            return Ok(true);
        }
    }
    Ok(false)
}
