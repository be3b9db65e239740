//! The training loop.

use std::time::Instant;

use candle_core::{Error, Result, bail};
use candle_zero::{Engine, Group, LrSchedule, Step, Weights};
use candle_zero_kernels::mix;
use candle_zero_models::{Implementation, Model, ModelFolder};

use crate::order::{self, Row, Rows};
use crate::output::{self, Output};
use crate::{
    Dataset, Limits, Metrics, Planner, Profile, RowTokens, Settings, TrainConfig, evaluate, peak_bytes, train_step,
};

/// Steps in a row with a gradient that is not finite, after which a run is given up.
const MAX_SKIPPED_STEPS: u32 = 20;

/// The first two steps load kernels and fill the memory pool.
const PROFILED_STEP: u64 = 3;

/// How a run ended.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Summary {
    /// The loss on the evaluation data before the first step, if that was asked for.
    pub first_eval_loss: Option<f64>,
    /// The last step.
    pub last: Metrics,
}

/// A fine-tune whose model, data and output folder have been checked.
pub struct Trainer {
    config: TrainConfig,
    folder: ModelFolder,
    weights: Weights,
    planner: Planner,
    data: Dataset,
    rows: Rows,
    eval_data: Option<Dataset>,
    total_steps: u64,
}

impl Trainer {
    /// Finds all that can be wrong with the input, and tokenises the data. It reads no weights and writes nothing.
    pub fn new(mut config: TrainConfig) -> Result<Self> {
        config.check()?;
        config.zero.adapt(!config.on_gpu, config.ranks)?.iter().for_each(|notice| tracing::warn!("{notice}"));
        let limits = Limits::of_machine(&config.zero, config.on_gpu, config.ranks, config.host_memory_limit)?;
        output::check(&config.output_dir)?;
        config.profile.as_deref().map_or(Ok(()), Profile::check_path)?;
        // The configuration first, so that an unknown architecture is refused before its weights are downloaded.
        let folder = ModelFolder::open(&config.model, false)?;
        let spec = folder.spec(&config.model_options)?;
        let (folder, weights) = match config.from_scratch {
            true => (folder, Weights::random()),
            false => {
                let folder = ModelFolder::open(&config.model, true)?;
                let weights = Weights::open(&folder.weight_files()?)?;
                (folder, weights)
            }
        };
        let blueprint = spec.blueprint(&config.zero, &weights)?;
        let load = |file| Dataset::load(file, &folder, &config.data_options);
        let (data, eval_data) = (load(&config.data)?, config.eval_data.as_deref().map(load).transpose()?);

        let lengths = (0..data.len()).map(|sample| data.tokens(sample..sample + 1, false).0);
        let rows = order::rows(lengths, config.data_options.max_length.filter(|_| config.packing));
        let steps_an_epoch = rows.len().div_ceil(config.global_batch());
        let total_steps = config.max_steps.unwrap_or((config.epochs * steps_an_epoch as f64).ceil() as u64);
        config.zero.schedule = LrSchedule::new(config.decay, config.warmup_steps, total_steps)?;

        let tokens = RowTokens::of(rows.iter().map(|row| data.tokens(row, spec.is_encoder_decoder())));
        let planner = Planner::new(spec, blueprint, config.on_gpu, config.ranks, tokens, limits);
        Settings { zero: config.zero, batch_size: config.batch_size, accumulation: config.accumulation } =
            planner.resolve(config.settings(), config.auto)?;
        Ok(Self { config, folder, weights, planner, data, rows, eval_data, total_steps })
    }

    /// The settings.
    pub fn config(&self) -> &TrainConfig {
        &self.config
    }

    /// The model's size and memory.
    pub fn planner(&self) -> &Planner {
        &self.planner
    }

    /// Whose code computes the model.
    pub fn implementation(&self) -> Implementation {
        self.planner.spec().implementation()
    }

    /// The number of rows in an epoch.
    pub fn rows(&self) -> usize {
        self.rows.len()
    }

    /// The number of optimizer steps.
    pub fn total_steps(&self) -> u64 {
        self.total_steps
    }

    /// Trains and saves. Every rank calls it; rank 0 writes the output and calls `on_step` after each step.
    pub fn run(&self, group: Group, on_step: impl FnMut(&Metrics)) -> Result<Summary> {
        self.train(group, on_step).map_err(|error| self.planner.explain(error, &self.config.settings()))
    }

    fn train(&self, group: Group, mut on_step: impl FnMut(&Metrics)) -> Result<Summary> {
        let config = &self.config;
        if (group.size(), group.device().is_cuda()) != (config.ranks, config.on_gpu) {
            bail!(
                "the trainer is set up for {} rank(s) with on_gpu = {}, which the group is not",
                config.ranks,
                config.on_gpu
            );
        }
        let mut output = (group.rank() == 0).then(|| Output::new(&config.output_dir));
        let mut engine = Engine::new(config.zero.clone(), group)?;
        let model = engine.load(&self.weights, |vb| self.planner.spec().build(vb))?;
        let first_eval_loss = self.eval_loss(&engine, &model, config.eval_on_start)?;

        let (mut last, mut skipped) = (None, 0);
        for number in 1..=self.total_steps {
            let rows = self.rows.of_step(number, config.global_batch(), config.shuffle.then_some(config.zero.seed));
            let (step, mut metrics) = self.step(&mut engine, &model, number, &rows)?;
            output.iter_mut().try_for_each(|output| output.open().map(drop))?;
            if output.is_some() {
                report_if_skipped(&step);
            }
            skipped = if step.updated { 0 } else { skipped + u32::from(step.targets > 0) };
            let is_last = number == self.total_steps;
            // One bad gradient at the end leaves good weights; a loss that is not finite does not.
            let is_broken = step.loss.is_some_and(|loss| !loss.is_finite()) || u64::from(skipped) == number;
            let has_diverged = skipped == MAX_SKIPPED_STEPS || (is_last && is_broken);
            if is_last && !has_diverged {
                // Before the evaluation, whose rows may be longer than any that the memory had to hold so far.
                let dtype = config.save_dtype.unwrap_or(engine.dtype());
                engine.save(&config.output_dir, dtype)?;
                output.iter().try_for_each(|output| output.finish(&self.folder, dtype))?;
            }
            let is_due = is_last || config.eval_steps.is_some_and(|every| number.is_multiple_of(every));
            metrics.eval_loss = self.eval_loss(&engine, &model, is_due)?;
            if let Some(output) = &mut output {
                output.record(&metrics)?;
                on_step(&metrics);
            }
            if has_diverged {
                bail!(
                    "nothing was saved: the gradient was not finite in the last {skipped} step(s). Lower the learning \
                     rate, or check the weights"
                );
            }
            last = Some(metrics);
        }
        Ok(Summary { first_eval_loss, last: last.ok_or_else(|| Error::Msg("the run has no steps".to_owned()))? })
    }

    fn step(&self, engine: &mut Engine, model: &Model, number: u64, rows: &[Row]) -> Result<(Step, Metrics)> {
        let started = Instant::now();
        let step_key = mix(!self.config.zero.seed, number);
        let samples_of = |row: &Row| row.clone().map(|sample| (self.data.sample(sample), mix(step_key, sample as u64)));
        let (device, is_first_rank) = (engine.device().clone(), engine.group().rank() == 0);
        let mut train = || train_step(engine, model, rows, self.config.batch_size, samples_of);
        let step = match &self.config.profile {
            Some(path) if is_first_rank && number == PROFILED_STEP.min(self.total_steps) => {
                let (step, profile) = Profile::record(&device, train)?;
                profile.write_trace(path)?;
                tracing::info!("step {number}, traced in {}:\n{profile}", path.display());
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
            eval_loss: None,
        };
        Ok((step, metrics))
    }

    fn eval_loss(&self, engine: &Engine, model: &Model, is_due: bool) -> Result<Option<f64>> {
        let data = self.eval_data.as_ref().filter(|_| is_due);
        data.map(|data| evaluate(engine, model, data, self.config.batch_size)).transpose()
    }
}

fn report_if_skipped(step: &Step) {
    if !step.updated {
        let reason = if step.targets == 0 { "its rows have nothing to learn" } else { "its gradient is not finite" };
        tracing::warn!("step {} made no update: {reason}", step.number);
    }
}
