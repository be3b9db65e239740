//! A fine-tune that has been checked, and its step.

use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::{Instant, SystemTime};

use candle_core::{DType, Result, bail};
use candle_zero::{Engine, Group, LrSchedule, Step, Weights};
use candle_zero_kernels::mix;
use candle_zero_models::{Implementation, Model, ModelFolder, ModelSource};

use crate::checkpoints::{self, Earlier};
use crate::data::training_and_evaluation;
use crate::order::{self, Row, Rows};
use crate::output::room::Sizes;
use crate::output::{Folder, ModelFiles};
use crate::recipe::Recipe;
use crate::run::Run;
use crate::{
    BestMetric, Dataset, Limits, Metrics, Planner, Profile, RowTokens, Settings, Summary, TrainConfig, output,
    peak_bytes, train_step,
};

/// A fine-tune whose model, data and output folder have been checked.
pub struct Trainer {
    config: TrainConfig,
    pub(crate) folder: ModelFolder,
    pub(crate) weights: Weights,
    planner: Planner,
    data: Dataset,
    rows: Rows,
    pub(crate) eval_data: Option<Dataset>,
    total_steps: u64,
    pub(crate) recipe: Recipe,
    pub(crate) output: Folder,
    pub(crate) files: ModelFiles,
    pub(crate) sizes: Sizes,
    /// The model's `config.json`, as the file had it.
    pub(crate) base_config: serde_json::Value,
    limits: Limits,
    stop: Arc<AtomicBool>,
}

impl Trainer {
    /// Finds all that can be wrong with the input, and tokenises the data. It reads no weights, and writes
    /// nothing but the cache of tokens.
    pub fn new(mut config: TrainConfig) -> Result<Self> {
        config.settle_best()?;
        config.check()?;
        config.adapt()?;
        let limits = Limits::of_machine(&config.zero, config.on_gpu, config.ranks, config.host_memory_limit)?;
        let mut output = Folder::new(&config.output_dir);
        output.add_inputs(config.additions.adapter.iter().chain([&config.model]));
        // The output may lie beside the data's files: it never takes a name of theirs without a check of its own.
        let is_elsewhere = |data: &&PathBuf| data.canonicalize().ok() != config.output_dir.canonicalize().ok();
        output.add_inputs(config.data.iter().chain(&config.eval_data).filter(is_elsewhere));
        output::check(&output, config.resume)?;
        let earlier = if config.resume { Earlier::find(&output)? } else { None };
        // A run keeps the alpha that it started with, whatever the default was then.
        let new_adapter = &mut config.additions.lora;
        if let (Some(earlier), Some(_)) = (&earlier, new_adapter.rank) {
            new_adapter.alpha = new_adapter.alpha.or(earlier.state.lora_alpha());
        }
        config.data_options.cuts_text = earlier.as_ref().is_some_and(|earlier| earlier.state.cuts_text());
        let first_start = earlier.as_ref().and_then(|earlier| earlier.state.time);
        config.data_options.time.get_or_insert(first_start.unwrap_or_else(SystemTime::now));
        // A job that is queued again repeats its command, so its first start may have written the profile.
        if let Some(path) = config.profile.take_if(|path| config.resume && path.is_file()) {
            tracing::warn!("--profile has no effect: {} exists already, and is kept", path.display());
        }
        config.profile.as_deref().map_or(Ok(()), Profile::check_path)?;
        let ModelSource { mut folder, spec, weights, lora, .. } = config.open_model(!config.from_scratch)?;
        // Only now is it known where an adapter's base or a Hub model is.
        output.add_inputs(folder.folders());
        output::check(&output, config.resume)?;
        if config.best_metric() == BestMetric::Accuracy && spec.task().classes().is_none() {
            bail!("--metric-for-best-model accuracy needs a model with classes: this one has only a loss");
        }
        if lora.is_some() {
            config.save_dtype.get_or_insert(DType::F32);
            if config.from_scratch {
                tracing::warn!("the adapter will be of no use: its base is random (--from-scratch), and is not saved");
            }
        }
        config.zero.lora = lora;
        let outline = spec.outline(&config.zero, &weights)?;
        let (data, eval_data) = training_and_evaluation(&config, &mut folder)?;

        let lengths = (0..data.len()).map(|sample| data.tokens(sample..sample + 1, false).0);
        let rows = order::rows(
            lengths,
            config.data_options.max_length.filter(|_| config.packing),
            config.data_options.cuts_text,
        );
        let steps_an_epoch = rows.len().div_ceil(config.global_batch());
        let total_steps = config.max_steps.unwrap_or((config.epochs * steps_an_epoch as f64).ceil() as u64);
        config.zero.schedule = LrSchedule::new(config.decay, config.warmup_steps, total_steps)?;

        let tokens = RowTokens::of(rows.iter().map(|row| data.tokens(row, spec.is_encoder_decoder())));
        let planner = Planner::new(outline, config.on_gpu, config.ranks, tokens, limits).with_links(config.links);
        Settings { zero: config.zero, batch_size: config.batch_size, accumulation: config.accumulation } =
            planner.resolve(config.settings(), config.auto)?;
        let recipe = Recipe::new(&config, &folder, &weights, &data, total_steps);
        earlier.iter().try_for_each(|earlier| earlier.check(&recipe, total_steps))?;
        let (files, base_config) = (ModelFiles::read(&folder, planner.blueprint().lora())?, folder.stored_config()?);
        let save_dtype = config.save_dtype.unwrap_or(config.zero.dtype);
        let sizes = Sizes::new(planner.blueprint(), &config.zero, &weights, &files, save_dtype);
        let done = earlier.map_or(0, |earlier| earlier.steps);
        sizes.check_free(&output, checkpoints::plan(&output, &config, done, total_steps)?)?;
        Ok(Self {
            config,
            folder,
            weights,
            planner,
            data,
            rows,
            eval_data,
            total_steps,
            recipe,
            output,
            files,
            sizes,
            base_config,
            limits,
            stop: Arc::default(),
        })
    }

    /// The settings.
    pub fn config(&self) -> &TrainConfig {
        &self.config
    }

    /// The model's size and memory.
    #[doc(hidden)]
    pub fn planner(&self) -> &Planner {
        &self.planner
    }

    /// Whose code computes the model.
    pub fn implementation(&self) -> Implementation {
        self.planner.spec().implementation()
    }

    /// The samples to train on.
    pub fn data(&self) -> &Dataset {
        &self.data
    }

    /// One of them as the model sees it: see [`Dataset::preview`].
    pub fn preview(&self) -> Result<String> {
        self.data.preview(&self.folder)
    }

    /// The number of rows in an epoch.
    pub fn rows(&self) -> usize {
        self.rows.len()
    }

    /// The number of optimizer steps.
    pub fn total_steps(&self) -> u64 {
        self.total_steps
    }

    /// Set it, in any process of the run, and all ranks write a checkpoint after the current step and return.
    pub fn stop_flag(&self) -> &Arc<AtomicBool> {
        &self.stop
    }

    /// Trains and saves. Every rank calls it; rank 0 writes the output and calls `on_step` after each step.
    pub fn run(&self, group: Group, on_step: impl FnMut(&Metrics)) -> Result<Summary> {
        let config = &self.config;
        if (group.size(), group.device().is_cuda()) != (config.ranks, config.on_gpu) {
            bail!(
                "the trainer is set up for {} rank(s) with on_gpu = {}, which the group is not",
                config.ranks,
                config.on_gpu
            );
        }
        self.planner.check_free_memory(&config.settings(), &group)?;
        let summary = Run::start(self, group).and_then(|run| run.train(on_step));
        summary.map_err(|error| self.planner.explain(error, &config.settings()))
    }

    pub(crate) fn host_room(&self) -> u64 {
        self.limits.host_room(&self.planner.estimate(&self.config.settings()), self.config.on_gpu, self.config.ranks)
    }

    pub(crate) fn step(
        &self,
        engine: &mut Engine,
        model: &Model,
        number: u64,
        is_profiled: bool,
    ) -> Result<(Step, Metrics)> {
        let shuffle_seed = self.config.shuffle.then_some(self.config.zero.seed);
        let rows = &self.rows.of_step(number, self.config.global_batch(), shuffle_seed);
        let started = Instant::now();
        let step_key = mix(!self.config.zero.seed, number);
        let keyed = |index: usize| {
            let key = mix(step_key, index as u64);
            (self.data.training_sample(index, key), key)
        };
        let samples_of = |row: &Row| row.clone().into_iter().map(keyed);
        let (device, is_first_rank) = (engine.device().clone(), engine.group().rank() == 0);
        let mut train = || train_step(engine, model, rows, self.config.batch_size, samples_of);
        let step = match &self.config.profile {
            Some(path) if is_first_rank && is_profiled => {
                let (step, profile) = Profile::record(&device, train)?;
                match profile.write_trace(path) {
                    Ok(()) => tracing::info!("step {number}, traced in {}:\n{profile}", path.display()),
                    Err(error) => tracing::warn!("{error}; the run is not affected"),
                }
                step
            }
            _ => train()?,
        };
        let peak = peak_bytes(&device)?.map(|own| engine.group().max(own as f64)).transpose()?;
        let seconds = started.elapsed().as_secs_f64();

        let lengths = rows.iter().map(|row| self.data.tokens(row.clone(), self.planner.spec().is_encoder_decoder()));
        let tokens: usize = lengths.map(|(inputs, targets)| inputs + targets).sum();
        self.planner.check_peak(&self.config.settings())?;
        let metrics = Metrics {
            step: number,
            loss: step.loss,
            grad_norm: step.grad_norm,
            learning_rate: step.learning_rate,
            tokens_per_s: tokens as f64 / seconds,
            peak_bytes: peak.map(|bytes| bytes as u64),
            implementation: self.implementation().name(),
            loss_scale: step.loss_scale,
            eval_loss: None,
            eval_accuracy: None,
        };
        Ok((step, metrics))
    }
}
