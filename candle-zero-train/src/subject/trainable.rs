//! What a user writes to train a model and a loss of their own.

use std::collections::BTreeMap;
use std::path::PathBuf;

use candle_core::{DType, Device, Result, Tensor};
use candle_nn::VarBuilder;
use candle_zero::{Engine, MicroBatch, Weights};
use candle_zero_kernels::mix;

/// A model, its rows and its loss, for [`Trainer::for_own_model`](crate::Trainer::for_own_model).
///
/// A row is known by its number, and may be anything: an image, a clip, a pair of sentences. Every process of a run
/// must give the same answers here.
pub trait Trainable: Send + Sync + 'static {
    /// What [`build`](Self::build) makes. Each rank has its own.
    type Model;

    /// The names of the scores that [`loss`](Self::loss) adds in an evaluation. Each is logged as `eval_NAME`, and
    /// one that a [`BestMetric`](crate::BestMetric) names, such as `accuracy`, can also choose the best model.
    const SCORES: &'static [&'static str] = &[];

    /// What a new run starts from, which may be [`Weights::random`].
    fn weights(&self) -> Result<Weights>;

    /// Builds the model, as for [`Engine::load`]. It is called once to check the model, and then on each rank.
    fn build(&self, vb: VarBuilder<'static>) -> Result<Self::Model>;

    /// How many rows there are to train on. Their numbers start at 0.
    fn rows(&self) -> usize;

    /// How many rows there are to evaluate on. Their numbers follow those of the training rows.
    fn eval_rows(&self) -> usize {
        0
    }

    /// Runs the rows of `pass` forward. It must run the same units in the same order whatever the rows are.
    fn loss(&self, model: &mut Self::Model, pass: &Pass) -> Result<RowsLoss>;

    /// The contents of the files to put beside the weights, by their paths from the output folder, such as
    /// [`ModelFolder::files`](candle_zero_models::ModelFolder::files) gives.
    fn files(&self) -> Result<BTreeMap<String, Vec<u8>>> {
        Ok(BTreeMap::new())
    }

    /// The files and folders that the rows are read from, which the run then never moves or replaces.
    fn inputs(&self) -> Vec<PathBuf> {
        Vec::new()
    }

    /// A number that changes when the rows do, such as a checksum. A run resumes only with the same one. Without it,
    /// a resume can compare only the number of rows.
    fn fingerprint(&self) -> u64 {
        0
    }
}

/// One rank's rows for one forward pass.
pub struct Pass<'a> {
    engine: &'a Engine,
    batch: &'a MicroBatch<usize>,
    rows: &'a [usize],
    /// In training.
    step_key: Option<u64>,
}

impl<'a> Pass<'a> {
    pub(super) fn new(engine: &'a Engine, batch: &'a MicroBatch<usize>, step_key: Option<u64>) -> Self {
        Self { engine, batch, rows: batch.rows(), step_key }
    }

    /// The numbers of the rows; never empty.
    pub fn rows(&self) -> &[usize] {
        self.rows
    }

    /// Whether a backward follows. If not, turn dropout off and add the scores.
    pub fn is_training(&self) -> bool {
        self.step_key.is_some()
    }

    /// The device that the model's inputs must be on.
    pub fn device(&self) -> &Device {
        self.engine.device()
    }

    /// The type that the model computes in.
    pub fn dtype(&self) -> DType {
        self.engine.dtype()
    }

    /// A seed for random changes to `row`. In training it follows from the run's seed, the step and the row, and in
    /// an evaluation from the row alone. So it is the same on any layout, and after a resume.
    pub fn key(&self, row: usize) -> u64 {
        mix(self.step_key.unwrap_or(0), row as u64)
    }

    /// The rows of `own` for the whole global batch: see [`Engine::all_gather`].
    pub fn all_gather(&self, own: &Tensor) -> Result<Tensor> {
        self.engine.all_gather(self.batch, own)
    }

    /// The place of the first of these rows in the global batch, and so in what [`all_gather`](Self::all_gather) gives.
    pub fn first(&self) -> usize {
        self.batch.first()
    }
}

/// The loss of some rows. Sums and counts add up over ranks and micro-batches to the same mean on any layout.
pub struct RowsLoss {
    pub(super) sum: Tensor,
    pub(super) count: usize,
    pub(super) scores: Vec<(&'static str, f64, usize)>,
}

impl RowsLoss {
    /// The loss summed over `count` targets, such as rows or tokens. With no targets, it is ignored.
    pub fn new(sum: Tensor, count: usize) -> Self {
        Self { sum, count, scores: Vec::new() }
    }

    /// Adds to one of [`Trainable::SCORES`], whose value is the sum of all `sum`s over that of all `count`s. Only
    /// evaluations read it.
    pub fn with_score(mut self, name: &'static str, sum: f64, count: usize) -> Self {
        self.scores.push((name, sum, count));
        self
    }
}
