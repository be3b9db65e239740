//! The trainer that users hold.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use candle_core::{Result, bail};
use candle_zero::Group;
use candle_zero_models::Implementation;

use crate::run::Run;
use crate::setup::Setup;
use crate::subject::open_own;
use crate::{Dataset, HubModel, Metrics, Planner, Summary, TrainConfig, Trainable};

/// A run whose model, data and output folder have been checked. It trains a Hub model, or a [`Trainable`].
pub struct Trainer<T = HubModel> {
    pub(crate) setup: Setup,
    subject: Arc<T>,
}

impl Trainer {
    /// Finds all that can be wrong with the input, and tokenises the data. It reads no weights, and writes
    /// nothing but the cache of tokens.
    pub fn new(config: TrainConfig) -> Result<Self> {
        HubModel::open(config).map(|(setup, subject)| Self { setup, subject })
    }

    /// Whose code computes the model.
    pub fn implementation(&self) -> Implementation {
        self.subject.spec.implementation()
    }

    /// The samples to train on.
    pub fn data(&self) -> &Dataset {
        &self.subject.data
    }

    /// One of them as the model sees it: see [`Dataset::preview`].
    pub fn preview(&self) -> Result<String> {
        self.subject.data.preview(&self.subject.folder)
    }
}

impl<T: Trainable> Trainer<T> {
    /// Checks `own` against its weights, the settings and the output folder, and writes nothing. Start `config` from
    /// [`TrainConfig::for_own_model`]: a setting that only a Hub model or a dataset's files can honour is an error.
    pub fn for_own_model(config: TrainConfig, own: T) -> Result<Self> {
        let subject = Arc::new(own);
        Ok(Self { setup: open_own(config, subject.clone())?, subject })
    }
}

impl<T> Trainer<T> {
    /// The settings.
    pub fn config(&self) -> &TrainConfig {
        &self.setup.config
    }

    /// The model's size and memory.
    #[doc(hidden)]
    pub fn planner(&self) -> &Planner {
        &self.setup.opened.planner
    }

    /// The number of rows in an epoch.
    pub fn rows(&self) -> usize {
        self.setup.opened.rows.len()
    }

    /// The number of optimizer steps.
    pub fn total_steps(&self) -> u64 {
        self.setup.total_steps
    }

    /// Set it, in any process of the run, and all ranks write a checkpoint after the current step and return.
    pub fn stop_flag(&self) -> &Arc<AtomicBool> {
        &self.setup.stop
    }

    /// Trains and saves. Every rank calls it; rank 0 writes the output and calls `on_step` after each step.
    pub fn run(&self, group: Group, on_step: impl FnMut(&Metrics)) -> Result<Summary> {
        let config = self.config();
        if (group.size(), group.device().is_cuda()) != (config.ranks, config.on_gpu) {
            bail!(
                "the trainer is set up for {} rank(s) with on_gpu = {}, which the group is not",
                config.ranks,
                config.on_gpu
            );
        }
        let tried = (config.auto && self.planner().needs_trials()).then(|| self.setup.clone().after_trials(&group));
        let tried = tried.transpose().map_err(|error| self.planner().explain(error, &config.settings()))?;
        let setup = tried.as_ref().unwrap_or(&self.setup);
        let (planner, settings) = (&setup.opened.planner, setup.config.settings());
        planner.check_free_memory(&settings, &group)?;
        let summary = Run::start(setup, group).and_then(|run| run.train(on_step));
        summary.map_err(|error| planner.explain(error, &settings))
    }
}
