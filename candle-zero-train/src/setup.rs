//! A run that has been checked, whatever its model is.

use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::{Instant, SystemTime};

use candle_core::{Result, bail};
use candle_zero::{Engine, Group, LrSchedule, Step, Weights};
use candle_zero_kernels::mix;
use serde_json::Value;

use crate::checkpoints::{self, Earlier};
use crate::order::{Row, Rows};
use crate::output::room::Sizes;
use crate::output::{self, Folder, ModelFiles};
use crate::plan::Measurement;
use crate::recipe::Recipe;
use crate::subject::{Learner, Subject};
use crate::{Limits, Metrics, Planner, Profile, Settings, TrainConfig, peak_bytes};

/// Stands for its steps until the rows are counted.
const AN_EPOCH: u64 = u64::MAX;

/// The settings and the output folder, which are checked before anything is downloaded or tokenised.
pub(crate) struct Outset {
    pub config: TrainConfig,
    pub output: Folder,
    pub earlier: Option<Earlier>,
    pub limits: Limits,
}

/// What is known of a model and its data before the weights are read.
#[derive(Clone)]
pub(crate) struct Opened {
    pub weights: Weights,
    pub planner: Planner,
    pub rows: Rows,
    /// What a row counts for in the batch size: GRPO's completions, and otherwise 1.
    pub units_a_row: usize,
    /// With the next field, what a resume knows the training data by.
    pub samples: usize,
    pub fingerprint: u64,
    pub eval_fingerprint: Option<u64>,
    pub files: ModelFiles,
    /// The model's `config.json`, as the file had it.
    pub base_config: Value,
    /// Where the adapter that is trained further would be.
    pub adapter: Option<PathBuf>,
}

#[derive(Clone)]
pub(crate) struct Setup {
    pub config: TrainConfig,
    pub subject: Arc<dyn Subject>,
    pub opened: Opened,
    pub total_steps: u64,
    pub recipe: Recipe,
    pub output: Folder,
    pub sizes: Sizes,
    pub stop: Arc<AtomicBool>,
    limits: Limits,
}

impl Outset {
    pub fn new(mut config: TrainConfig, output: Folder) -> Result<Self> {
        for (name, is_each, steps) in [
            ("eval", &mut config.eval_each_epoch, &mut config.eval_steps),
            ("save", &mut config.save_each_epoch, &mut config.save_steps),
        ] {
            if std::mem::take(is_each) && steps.replace(AN_EPOCH).is_some() {
                bail!("give --{name}-each-epoch or --{name}-steps, not both");
            }
        }
        config.settle_best()?;
        config.check()?;
        config.adapt()?;
        let limits = Limits::of_machine(&config.zero, config.on_gpu, config.ranks, config.host_memory_limit)?;
        output::check(&output, config.resume)?;
        let earlier = if config.resume { Earlier::find(&output)? } else { None };
        let first_start = earlier.as_ref().and_then(|earlier| earlier.state.time);
        config.data_options.time.get_or_insert(first_start.unwrap_or_else(SystemTime::now));
        // A job that is queued again repeats its command, so its first start may have written the profile.
        if let Some(path) = config.profile.take_if(|path| config.resume && path.is_file()) {
            tracing::warn!("--profile has no effect: {} exists already, and is kept", path.display());
        }
        config.profile.as_deref().map_or(Ok(()), Profile::check_path)?;
        Ok(Self { config, output, earlier, limits })
    }

    /// Fails unless the run fits the memory and the disk, and can go on from the checkpoint, if there is one.
    pub fn finish(self, subject: Arc<dyn Subject>, mut opened: Opened) -> Result<Setup> {
        let Self { mut config, output, earlier, limits } = self;
        let steps_an_epoch = opened.rows.len().div_ceil(config.global_batch() / opened.units_a_row);
        for steps in [&mut config.eval_steps, &mut config.save_steps].into_iter().flatten() {
            *steps = if *steps == AN_EPOCH { steps_an_epoch as u64 } else { *steps };
        }
        let total_steps = config.max_steps.unwrap_or((config.epochs * steps_an_epoch as f64).ceil() as u64);
        config.zero.schedule = LrSchedule::new(config.decay, config.warmup_steps, total_steps)?;
        opened.planner = opened.planner.with_links(config.links);
        config.set(opened.planner.resolve(config.settings(), config.auto)?);
        let recipe = Recipe::new(&config, &opened, total_steps);
        earlier.iter().try_for_each(|earlier| earlier.check(&recipe, total_steps))?;
        let save_dtype = config.save_dtype.unwrap_or(config.zero.dtype);
        let sizes = Sizes::new(opened.planner.blueprint(), &config.zero, &opened.weights, &opened.files, save_dtype);
        let done = earlier.map_or(0, |earlier| earlier.steps);
        sizes.check_free(&output, checkpoints::plan(&output, &config, done, total_steps)?)?;
        Ok(Setup { config, subject, opened, total_steps, recipe, output, sizes, stop: Arc::default(), limits })
    }
}

impl Setup {
    /// With the settings that `auto` chooses from trial steps. Every rank must call it.
    pub fn after_trials(mut self, group: &Group) -> Result<Self> {
        let step = |settings: &Settings| {
            let mut config = self.config.clone();
            config.set(settings.clone());
            let mut engine = Engine::new(config.zero.clone(), group.clone())?;
            let mut model = engine.load(&self.opened.weights, |vb| self.subject.learner(vb))?;
            let rows = self.rows_of_step(1);
            let targets_a_row = model.step(&mut engine, &config, &rows, 0)?.targets as usize / rows.len();
            let Some(peak) = peak_bytes(group.device())? else {
                bail!("`auto` cannot measure the memory on this system")
            };
            Ok(Measurement { peak: group.max(peak as f64)? as u64, targets_a_row })
        };
        let mut planner = self.opened.planner.clone().agreed(group)?;
        let chosen = planner.choose_by_trials(&self.config.settings(), step)?;
        self.config.set(chosen);
        self.opened.planner = planner;
        Ok(self)
    }

    pub fn rows_a_step(&self) -> usize {
        self.config.global_batch() / self.opened.units_a_row
    }

    pub fn rows_of_step(&self, number: u64) -> Vec<Row> {
        self.opened.rows.of_step(number, self.rows_a_step(), self.config.shuffle.then_some(self.config.zero.seed))
    }

    pub fn host_room(&self) -> u64 {
        let estimate = self.opened.planner.estimate(&self.config.settings());
        self.limits.host_room(&estimate, self.config.on_gpu, self.config.ranks)
    }

    /// Takes step `number`, and measures it.
    pub fn step(
        &self,
        engine: &mut Engine,
        model: &mut dyn Learner,
        number: u64,
        is_profiled: bool,
    ) -> Result<(Step, Metrics)> {
        let config = &self.config;
        let rows = self.rows_of_step(number);
        let started = Instant::now();
        let (device, is_first_rank) = (engine.device().clone(), engine.group().rank() == 0);
        let mut train = || model.step(engine, config, &rows, mix(!config.zero.seed, number));
        let step = match &config.profile {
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

        self.opened.planner.check_peak(&config.settings())?;
        let metrics = Metrics {
            step: number,
            loss: step.loss,
            grad_norm: step.grad_norm,
            learning_rate: step.learning_rate,
            tokens_per_s: model.tokens().unwrap_or_else(|| self.subject.tokens(&rows, &step)) as f64 / seconds,
            peak_bytes: peak.map(|bytes| bytes as u64),
            implementation: self.subject.implementation_name(),
            loss_scale: step.loss_scale,
            load: model.load(),
            scores: model.scores(),
            eval_loss: None,
            eval_accuracy: None,
            eval_scores: Default::default(),
        };
        Ok((step, metrics))
    }
}
