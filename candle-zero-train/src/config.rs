//! The settings of a fine-tune.

use std::path::PathBuf;

use candle_core::{DType, Result, bail};
use candle_zero::{Decay, ZeroConfig};
use candle_zero_models::{Additions, BertTask, ModelOptions, ModelSource, Regularization};

use crate::data::class_names_for;
use crate::{Alignment, BestMetric, DataOptions, ObjectiveKind, Settings};

/// What to train on what. The defaults are those of transformers' `TrainingArguments`, at stage 3.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct TrainConfig {
    /// A folder, or with the `hub` feature a Hub id. For a model of your own, only what the report calls it.
    pub model: String,
    /// The files, folders of them, or datasets of the Hub to train on: see [`Dataset::load`](crate::Dataset::load).
    pub data: Vec<PathBuf>,
    /// Becomes a Hub folder with the trained model and `metrics.jsonl`. It must not hold a model already.
    pub output_dir: PathBuf,
    /// The engine's settings. Its schedule must stay the default: the trainer makes it from `decay` and `warmup_steps`.
    pub zero: ZeroConfig,
    /// The implementation and dropout.
    pub model_options: ModelOptions,
    /// NEFTune and label smoothing, which no evaluation has.
    pub regularization: Regularization,
    /// LoRA and new tokens.
    pub additions: Additions,
    /// What it is trained for, if not for its labels.
    pub alignment: Alignment,
    /// How rows are read.
    pub data_options: DataOptions,
    /// Start from random weights; the model's folder needs only `config.json`.
    pub from_scratch: bool,
    /// The size of the group that [`Trainer::run`](crate::Trainer::run) gets.
    pub ranks: usize,
    /// Whether the ranks are GPUs.
    pub on_gpu: bool,
    /// Replace the stage, recompute, placement and the split of the global batch by the fastest that fit.
    pub auto: bool,
    /// The host memory to plan for; by default all that the machine has.
    pub host_memory_limit: Option<u64>,
    /// The rates between the ranks, by which `auto` chooses.
    #[doc(hidden)]
    pub links: crate::Links,
    /// Rows in one forward pass of one rank.
    pub batch_size: usize,
    /// Forward passes of each rank in one step.
    pub accumulation: usize,
    /// Passes over the data. An epoch's last step may be short.
    pub epochs: f64,
    /// The number of steps, in place of `epochs`.
    pub max_steps: Option<u64>,
    /// Take the rows in a new order each epoch, which depends on the seed alone.
    pub shuffle: bool,
    /// Fill each row with samples, best-fit, up to `data_options.max_length` tokens. They do not see each other.
    pub packing: bool,
    /// What the rate does after the warm-up.
    pub decay: Decay,
    /// Steps over which the rate rises from 0; below 1, their share of all steps.
    pub warmup_steps: f64,
    /// Files to evaluate on after the last step.
    pub eval_data: Vec<PathBuf>,
    /// Or else the share of `data` to hold out for that.
    pub eval_share: Option<f64>,
    /// Evaluate every so many steps too.
    pub eval_steps: Option<u64>,
    /// Makes `eval_steps` the steps of an epoch.
    pub eval_each_epoch: bool,
    /// Evaluate before the first step too.
    pub eval_on_start: bool,
    /// An evaluation also writes greedy answers, and scores them against the rows' own.
    pub predict_with_generate: bool,
    /// The most tokens of such an answer; by default 256.
    pub generation_max_length: Option<usize>,
    /// Write `checkpoint-STEP` into the output folder every so many steps, and after the last.
    pub save_steps: Option<u64>,
    /// Makes `save_steps` the steps of an epoch.
    pub save_each_epoch: bool,
    /// Keep only so many checkpoints. The newest and the best are always among them.
    pub save_total_limit: Option<usize>,
    /// Write the model of the best evaluation, not that of the last step. Each new best then gets a checkpoint, and each
    /// of `eval_steps` and `save_steps` is by default the other.
    pub load_best_model_at_end: bool,
    /// What says which evaluation is the best; by default the loss.
    pub metric_for_best_model: Option<BestMetric>,
    /// End the run after so many evaluations in a row that are no better than the best.
    pub early_stopping_patience: Option<usize>,
    /// Go on from the newest complete checkpoint in the output folder, or start afresh if there is none.
    pub resume: bool,
    /// The type of the saved weights; by default the one that was trained in, or f32 for an adapter.
    pub save_dtype: Option<DType>,
    /// Write a trace of rank 0's third step, or of its last if there are fewer, to this file.
    pub profile: Option<PathBuf>,
    /// Whether a user's own model brings rows to evaluate on.
    pub(crate) has_eval_rows: bool,
}

impl TrainConfig {
    /// The default settings, for one rank.
    pub fn new(model: impl Into<String>, data: impl Into<PathBuf>, output_dir: impl Into<PathBuf>) -> Self {
        Self {
            model: model.into(),
            data: vec![data.into()],
            output_dir: output_dir.into(),
            zero: ZeroConfig::stage3(),
            model_options: ModelOptions::default(),
            regularization: Regularization::default(),
            additions: Additions::default(),
            alignment: Alignment::default(),
            data_options: DataOptions::default(),
            from_scratch: false,
            ranks: 1,
            on_gpu: false,
            auto: false,
            host_memory_limit: None,
            links: crate::Links::default(),
            batch_size: 8,
            accumulation: 1,
            epochs: 3.0,
            max_steps: None,
            shuffle: true,
            packing: false,
            decay: Decay::Linear,
            warmup_steps: 0.0,
            eval_data: Vec::new(),
            eval_share: None,
            eval_steps: None,
            eval_each_epoch: false,
            save_each_epoch: false,
            eval_on_start: false,
            predict_with_generate: false,
            generation_max_length: None,
            save_steps: None,
            save_total_limit: None,
            load_best_model_at_end: false,
            metric_for_best_model: None,
            early_stopping_patience: None,
            resume: false,
            save_dtype: None,
            profile: None,
            has_eval_rows: false,
        }
    }

    /// The same for [`Trainer::for_own_model`](crate::Trainer::for_own_model). `name` is the title of the report.
    pub fn for_own_model(name: impl Into<String>, output_dir: impl Into<PathBuf>) -> Self {
        Self { data: Vec::new(), ..Self::new(name, "", output_dir) }
    }

    /// Opens the model with its additions. A new classifier whose classes have no names yet gets those of the data.
    #[doc(hidden)]
    pub fn open_model(&self, with_weights: bool) -> Result<ModelSource> {
        let mut additions = self.additions.clone();
        additions.scores |= self.alignment.objective == ObjectiveKind::Reward;
        let classifies = matches!(additions.task, Some(BertTask::Classification | BertTask::TokenClassification));
        if classifies && additions.labels.is_empty() && !self.data.is_empty() {
            let open = |task| {
                let mut fewer = Additions::default();
                (fewer.adapter, fewer.task) = (additions.adapter.clone(), task);
                ModelSource::open(&self.model, &fewer, &self.model_options, false).map(|source| source.spec.task())
            };
            // A model that cannot be a classifier is refused before the data is read.
            let task = open(additions.task)?;
            if open(None).ok() != Some(task) {
                additions.labels = class_names_for(task, &self.data, &self.data_options)?;
                tracing::info!("the classes are {}", additions.labels.join(", "));
            }
        }
        ModelSource::open(&self.model, &additions, &self.model_options, with_weights)
    }

    pub(crate) fn set(&mut self, settings: Settings) {
        Settings { zero: self.zero, batch_size: self.batch_size, accumulation: self.accumulation } = settings;
    }

    /// Fits `zero` to the ranks and their device, with a notice for each setting that has no effect there, and the
    /// reading of rows to the objective.
    #[doc(hidden)]
    pub fn adapt(&mut self) -> Result<()> {
        self.alignment.check()?;
        self.data_options.rows = self.alignment.objective.rows();
        self.zero.adapt(!self.on_gpu, self.ranks)?.iter().for_each(|notice| tracing::warn!("{notice}"));
        Ok(())
    }

    /// The rows of one step.
    pub fn global_batch(&self) -> usize {
        self.settings().global_batch(self.ranks)
    }

    /// The part that a [`Planner`](crate::Planner) reads and chooses.
    #[doc(hidden)]
    pub fn settings(&self) -> Settings {
        Settings { zero: self.zero.clone(), batch_size: self.batch_size, accumulation: self.accumulation }
    }

    pub(crate) fn best_metric(&self) -> BestMetric {
        self.metric_for_best_model.unwrap_or_default()
    }

    pub(crate) fn evaluates(&self) -> bool {
        !self.eval_data.is_empty() || self.eval_share.is_some() || self.has_eval_rows
    }

    /// Fails unless the settings for the best model can act, and gives them the evaluations and checkpoints they need.
    pub(crate) fn settle_best(&mut self) -> Result<()> {
        if self.load_best_model_at_end {
            (self.eval_steps, self.save_steps) =
                (self.eval_steps.or(self.save_steps), self.save_steps.or(self.eval_steps));
        }
        let stops_early = self.early_stopping_patience.is_some();
        for (flag, is_set, needs_steps) in [
            ("--load-best-model-at-end", self.load_best_model_at_end, true),
            ("--early-stopping-patience", stops_early, true),
            ("--metric-for-best-model", self.metric_for_best_model.is_some(), false),
        ] {
            if is_set && !self.evaluates() {
                bail!("{flag} needs data to evaluate on: give --eval-data or --eval-share");
            }
            if is_set && needs_steps && self.eval_steps.is_none() {
                bail!("{flag} needs evaluations to compare: give --eval-steps");
            }
        }
        if stops_early && !self.load_best_model_at_end {
            tracing::warn!("a run that stops early saves its last model: for the best, add --load-best-model-at-end");
        }
        let is_used = self.load_best_model_at_end || stops_early || self.save_total_limit.is_some();
        if self.metric_for_best_model.is_some() && !is_used {
            tracing::warn!(
                "--metric-for-best-model has no effect without --load-best-model-at-end, --early-stopping-patience or \
                 --save-total-limit"
            );
        }
        Ok(())
    }

    pub(crate) fn check(&self) -> Result<()> {
        let counts = [
            ("ranks", self.ranks as u64),
            ("batch_size", self.batch_size as u64),
            ("accumulation", self.accumulation as u64),
            ("max_steps", self.max_steps.unwrap_or(1)),
            ("eval_steps", self.eval_steps.unwrap_or(1)),
            ("save_steps", self.save_steps.unwrap_or(1)),
            ("generation_max_length", self.generation_max_length.unwrap_or(1) as u64),
            ("save_total_limit", self.save_total_limit.unwrap_or(1) as u64),
            ("early_stopping_patience", self.early_stopping_patience.unwrap_or(1) as u64),
        ];
        if let Some((name, _)) = counts.iter().find(|(_, count)| *count == 0) {
            bail!("{name} must be at least 1");
        }
        if !(self.epochs.is_finite() && self.epochs > 0.0) {
            bail!("the number of epochs must be above 0, not {}", self.epochs);
        }
        let Regularization { noise_alpha, label_smoothing, .. } = self.regularization;
        if !(0.0..1.0).contains(&label_smoothing) {
            bail!("--label-smoothing-factor must be at least 0 and below 1, not {label_smoothing}");
        }
        if !(0.0..f32::INFINITY).contains(&noise_alpha) {
            bail!("--neftune-noise-alpha must be a number of at least 0, such as 5, not {noise_alpha}");
        }
        if self.zero.schedule != Default::default() {
            bail!("`zero.schedule` would be replaced: set `decay` and `warmup_steps` instead");
        }
        if self.packing && self.data_options.max_length.is_none() {
            bail!("packing needs the length of a row: set --max-length");
        }
        if !matches!(self.save_dtype, None | Some(DType::F32 | DType::BF16 | DType::F16)) {
            bail!("weights are saved as f32, bf16 or f16");
        }
        if self.save_total_limit.is_some() && self.save_steps.is_none() {
            tracing::warn!(
                "without --save-steps, --save-total-limit counts only the checkpoints that a signal asks for"
            );
        }
        if !self.evaluates() && (self.eval_steps.is_some() || self.eval_on_start || self.predict_with_generate) {
            tracing::warn!("nothing will be evaluated: there is no evaluation data (--eval-data, --eval-share)");
        }
        Ok(())
    }
}

/// An f32 as JSON is to show it: by way of its digits, or it would gain some.
pub fn widened(value: f32) -> Option<f64> {
    value.to_string().parse().ok()
}
