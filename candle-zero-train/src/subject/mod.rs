//! What the training loop needs of a model and its data, whoever wrote them.

mod aligned;
mod embedding;
mod hub;
mod own;
mod trainable;

use std::collections::BTreeMap;

pub use aligned::row_tokens;
use candle_core::Result;
use candle_nn::VarBuilder;
use candle_zero::{Engine, Group, Step, Weights};
pub use hub::HubModel;
pub(crate) use own::{OWN, open as open_own};
pub use trainable::{Pass, RowsLoss, Trainable};

use crate::evaluation::Scores;
use crate::order::Row;
use crate::setup::Setup;
use crate::{Load, TrainConfig};

/// The score that can choose the best model.
pub(crate) const ACCURACY: &str = "accuracy";
/// How many parts of the data are tried to tell broken weights from a bad row.
const TRIES: usize = 4;

pub(crate) type Build<'a> = Box<dyn FnOnce(VarBuilder<'static>) -> Result<Box<dyn Learner + 'a>> + 'a>;

/// A model and its data, which the ranks of a process share.
pub(crate) trait Subject: Send + Sync {
    /// Whose code computes the model, for the metrics.
    fn implementation_name(&self) -> &'static str;

    /// Inside [`Engine::load`].
    fn learner(&self, vb: VarBuilder<'static>) -> Result<Box<dyn Learner + '_>>;

    /// Does what must come before a run's model is loaded, and returns what then makes its learner.
    fn start<'a>(&'a self, _setup: &Setup, _group: &Group) -> Result<Build<'a>> {
        Ok(Box::new(|vb| self.learner(vb)))
    }

    /// The weights that a checkpoint's frozen tensors came from.
    fn source(&self) -> Result<Weights>;

    /// How much work `step` did on `rows`, for the throughput.
    fn tokens(&self, rows: &[Row], step: &Step) -> u64;
}

/// One rank's model. All ranks make the same calls, and get the same results.
pub(crate) trait Learner {
    /// One optimizer step. `key` stands for the seed and the step.
    fn step(&mut self, engine: &mut Engine, config: &TrainConfig, rows: &[Row], key: u64) -> Result<Step>;

    /// That of the last step, if the model has experts.
    fn load(&self) -> Option<Load> {
        None
    }

    /// Those that its objective gave the last step.
    fn scores(&self) -> BTreeMap<String, f64> {
        BTreeMap::new()
    }

    /// Of the last step, if its rows do not tell.
    fn tokens(&self) -> Option<u64> {
        None
    }

    /// Whether all ranks have the last call's error, and it has changed nothing.
    fn has_failed_together(&self) -> bool {
        false
    }

    /// `None` if there is no evaluation data.
    fn evaluate(&mut self, engine: &Engine, config: &TrainConfig) -> Result<Option<Scores>>;

    /// Whether the weights give a finite loss on any of a few rows, so that a loss which was not is its rows' fault.
    fn is_sound(&mut self, engine: &Engine, config: &TrainConfig) -> Result<bool>;
}
