//! A language model from a Hub folder, on a dataset's files.

use std::sync::Arc;

use candle_core::{DType, Result, bail};
use candle_nn::VarBuilder;
use candle_zero::{Engine, Group, Step, Weights};
use candle_zero_kernels::mix;
use candle_zero_models::{Model, ModelFolder, ModelSource, ModelSpec, Task};

use super::aligned::{self, Aligned};
use super::{ACCURACY, Build, Learner, Scores, Subject, TRIES};
use crate::alignment::{Aligner, Prepared};
use crate::data::training_and_evaluation;
use crate::order::{self, Row, Rows};
use crate::output::{self, Folder, ModelFiles};
use crate::setup::{Opened, Outset, Setup};
use crate::step::step_with_load;
use crate::{BestMetric, Dataset, Evaluation, Load, ObjectiveKind, Planner, RowTokens, TrainConfig, evaluate};

/// What [`Trainer::new`](crate::Trainer::new) trains: the model and the data that a [`TrainConfig`] names.
pub struct HubModel {
    pub(crate) folder: ModelFolder,
    pub(crate) spec: ModelSpec,
    pub(crate) data: Dataset,
    pub(super) eval_data: Option<Dataset>,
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
        output.add_data(config.data.iter().chain(&config.eval_data));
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
        if config.best_metric() == BestMetric::Accuracy
            && !spec.task().has_classes()
            && !config.alignment.objective.takes_pairs()
        {
            bail!("--metric-for-best-model accuracy needs a model with classes: this one has only a loss");
        }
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
        let (data, eval_data) = training_and_evaluation(config, &mut folder)?;

        let lengths = (0..data.len()).map(|sample| data.tokens(sample..sample + 1, false).0);
        let capacity = config.data_options.max_length.filter(|_| config.packing);
        let rows = match config.data_options.rows {
            Some(_) => Rows::in_groups(data.len(), data.samples_a_row()),
            None => order::rows(lengths, capacity, config.data_options.cuts_text),
        };
        aligned::check_rows(config, &data, eval_data.as_ref())?;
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
        let model = Arc::new(Self { folder, spec, data, eval_data, objective });
        Ok((outset.finish(model.clone(), opened)?, model))
    }
}

impl Subject for HubModel {
    fn implementation_name(&self) -> &'static str {
        self.spec.implementation().name()
    }

    fn learner(&self, vb: VarBuilder<'static>) -> Result<Box<dyn Learner + '_>> {
        Ok(Box::new(Loaded { subject: self, model: self.spec.build(vb)?, load: None }))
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
        let keyed = |index: usize| {
            let key = mix(key, index as u64);
            (self.subject.data.training_sample(index, key), key)
        };
        let objective = config.alignment.own_loss.as_ref().map_or(self.model.spec().task().objective(), |own| &*own.0);
        let samples_of = |row: &Row| row.clone().into_iter().map(keyed);
        let step;
        (step, self.load) = step_with_load(objective, engine, &self.model, rows, config.batch_size, samples_of)?;
        Ok(step)
    }

    fn load(&self) -> Option<Load> {
        self.load
    }

    fn evaluate(&mut self, engine: &Engine, config: &TrainConfig) -> Result<Option<Scores>> {
        let Some(data) = &self.subject.eval_data else { return Ok(None) };
        let Evaluation { loss, accuracy } =
            engine.without_fp8(|| evaluate(engine, &self.model, data, config.batch_size))?;
        Ok(Some(Scores { loss, named: accuracy.map(|share| (ACCURACY.to_owned(), share)).into_iter().collect() }))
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
