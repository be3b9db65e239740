//! Optimizers, their settings, and the trait for one of your own.
//!
//! ```
//! use std::sync::Arc;
//!
//! use candle_zero::ZeroConfig;
//! use candle_zero::optimizer::{Lion, ParamGroup};
//!
//! let mut config = ZeroConfig::stage3();
//! config.optimizer.algorithm = Arc::new(Lion::default());
//! config.optimizer.learning_rate = 1e-5;
//! config.optimizer.groups.push(ParamGroup::new("lm_head").with_learning_rate(1e-4));
//! ```

mod adafactor;
mod adam;
mod arithmetic;
mod config;
mod deepspeed_schedule;
mod lamb;
pub(crate) mod learning_rate;
pub(crate) mod loss_scale;
mod momentum;
mod muon;
mod plan;
mod state;
mod weight_copy;
mod work;

use std::fmt::Debug;

pub use adafactor::Adafactor;
pub use adam::{Adam, AdamW, AdamW8bit, AdamWBf16, Moments};
use candle_core::{DType, Result, Shape, Tensor, bail};
pub use config::{OptimizerConfig, ParamGroup};
pub(crate) use config::{check_not_negative, check_positive};
#[doc(hidden)]
pub use deepspeed_schedule::DeepSpeedSchedule;
pub use lamb::Lamb;
pub(crate) use loss_scale::Scaler;
pub use momentum::{Lion, Sgd};
pub use muon::{Muon, MuonScaling};
pub(crate) use plan::StatePlan;
pub(crate) use state::{ShardState, StateArray, WEIGHT};
pub(crate) use weight_copy::WeightCopy;
pub(crate) use work::{Window, Work};

/// A rule that updates sharded tensors. The engine keeps its state, and shards, offloads and saves it.
///
/// A rule sees a tensor in [`Part`]s, cut anywhere, on any rank and thread. If it treats each element on its own,
/// it needs only the first three methods.
///
/// A rule that needs more of a tensor, such as its norm, asks for [`sums`](Self::sums). For each of them in turn, every
/// part [`measure`](Self::measure)s its share, the engine adds the shares up over the ranks, and
/// [`conclude`](Self::conclude) makes the total that the parts then see.
pub trait Optimizer: Debug + Send + Sync {
    /// A checkpoint is resumed only by an optimizer of the same name.
    fn name(&self) -> &str;

    /// The state to keep for a tensor. It starts as zeros.
    fn slots(&self, tensor: &TensorInfo) -> Vec<Slot>;

    /// Changes the part's weights and state in place, as [`Tensor::slice_set`] does.
    fn update(&self, step: &Update, part: &Part) -> Result<()>;

    /// Fails if the settings are wrong. It is called with no tensors, and again with the trainable ones.
    fn check(&self, _tensors: &[TensorInfo]) -> Result<()> {
        Ok(())
    }

    /// False if it ignores [`Update::momentum`], so that a schedule which sets one gets a notice.
    fn has_momentum(&self) -> bool {
        true
    }

    /// The lengths of the sums over the whole tensor that its update needs, in the order in which they are made.
    fn sums(&self, _tensor: &TensorInfo) -> Vec<usize> {
        Vec::new()
    }

    /// Adds the part's share to `sum`, the f32 vector number `part.totals.len()`, and changes nothing else.
    fn measure(&self, _step: &Update, _part: &Part, _sum: &Tensor) -> Result<()> {
        bail!("the optimizer {} asks for sums, but has no `measure`", self.name())
    }

    /// Makes a total from the finished sum number `index`, on the device of each rank that has a part of the tensor.
    /// It may change `state`, which has the [`Extent::Whole`] slots.
    fn conclude(
        &self,
        _step: &Update,
        _tensor: &TensorInfo,
        _index: usize,
        sum: Tensor,
        _state: &[Tensor],
    ) -> Result<Tensor> {
        Ok(sum)
    }

    /// Its own settings, which a checkpoint of the trainer records, so that a resumed run can say what has changed.
    #[doc(hidden)]
    fn settings(&self) -> Option<serde_json::Value> {
        None
    }

    /// Whether `update` gives the same bits on the CPU and on a GPU, from nothing but slots that all tensors have.
    #[doc(hidden)]
    fn is_same_on_any_device(&self) -> bool {
        false
    }

    /// Gives the part's copy the weights that `update` would, in less time, and changes nothing else. False if it cannot.
    #[doc(hidden)]
    fn preview(&self, _step: &Update, _part: &Part) -> Result<bool> {
        Ok(false)
    }

    /// Whether `update` is one kernel, which takes neighbouring tensors at once and writes the compute type's copy too.
    #[doc(hidden)]
    fn is_fused(&self) -> bool {
        false
    }
}

/// A trainable tensor.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct TensorInfo {
    /// The name that it is saved under.
    pub name: String,
    /// Of the whole tensor.
    pub shape: Shape,
    /// Whether it is an embedding or a head, as its layer declares or its name is usual for.
    pub is_table: bool,
}

/// One vector of a tensor's state.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Slot {
    /// Its name in a checkpoint.
    pub name: &'static str,
    /// f32, bf16 or u8.
    pub dtype: DType,
    /// How long it is.
    pub extent: Extent,
}

impl Slot {
    /// An f32 for each element.
    pub const fn new(name: &'static str) -> Self {
        Self { name, dtype: DType::F32, extent: Extent::Elements }
    }
}

/// The length of a [`Slot`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Extent {
    /// A value for each element.
    Elements,
    /// A value for each 256 elements from the tensor's start. No part then begins inside such a block.
    Blocks,
    /// So many values, for [`Optimizer::conclude`]. They stay on the device and are not sharded, so they should be few.
    Whole(usize),
}

/// The settings of one tensor's update.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct Update {
    /// How often the tensor has been updated, this time included.
    pub number: u64,
    /// The scheduled rate of its group.
    pub learning_rate: f64,
    /// Its group's decay, or 0 if it is exempt.
    pub weight_decay: f64,
    /// In place of the optimizer's own momentum or first beta, if the schedule sets one.
    pub momentum: Option<f64>,
    /// The schedule's factor, unless a group has set the rate.
    pub(crate) ungrouped_factor: Option<f64>,
    /// Averages, unscales and clips the gradient.
    pub(crate) grad_scale: f64,
    pub(crate) compute_dtype: DType,
}

/// Consecutive elements of a tensor. All its vectors are on one device, which under offload is the CPU.
#[derive(Debug)]
#[non_exhaustive]
pub struct Part<'a> {
    /// The whole tensor.
    pub tensor: &'a TensorInfo,
    /// The index of the first element in the flattened tensor.
    pub offset: usize,
    /// The master weights, in f32.
    pub weights: Tensor,
    /// The elements' or blocks' slots, in the order of [`Optimizer::slots`].
    pub state: Vec<Tensor>,
    /// What [`Optimizer::conclude`] has returned for this tensor in this step.
    pub totals: &'a [Tensor],
    /// In f32 or bf16, and still to be multiplied by `grad_scale`.
    raw_gradient: Tensor,
    grad_scale: f64,
    /// Gets a copy of the new weights.
    copy: Option<WeightCopy>,
}

impl Part<'_> {
    /// The clipped gradient of the mean loss, as a new vector in f32.
    pub fn gradient(&self) -> Result<Tensor> {
        arithmetic::scaled(&self.raw_gradient, self.grad_scale, DType::F32)
    }
}
