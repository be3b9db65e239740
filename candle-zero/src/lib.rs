//! ZeRO training for candle: weights, gradients and optimizer state sharded over ranks.
//!
//! The stage and the number of ranks change memory and speed, never the result.
//!
//! ```
//! use candle_core::{Module, Tensor};
//! use candle_zero::{Engine, Group, Unit, Weights, ZeroConfig};
//!
//! let losses = Group::threads(2, |group| {
//!     let mut zero = Engine::new(ZeroConfig::stage3(), group)?;
//!     let layer = zero.load(&Weights::random(), |vb| Unit::new(vb.pp("layer"), |vb| candle_nn::linear(4, 1, vb)))?;
//!     let rows = Tensor::ones((3, 4), zero.dtype(), zero.device())?;
//!     let loss_sum = layer.forward(&rows)?.sqr()?.sum_all()?;
//!     Ok(zero.backward_step(&loss_sum, 3)?.loss)
//! })?;
//! assert_eq!(losses[0], losses[1]);
//! # Ok::<(), candle_core::Error>(())
//! ```

// Each module imports only from those above it.
mod names;

pub mod error;
mod files;
mod layout;
mod storage;

mod collectives;
mod lora;

pub mod optimizer;
mod weights;

mod config;

mod offload;
mod parameters;

mod shards;

mod graph;

mod engine;

mod checkpoint;

pub use candle_zero_kernels::{Nf4, Target};
pub use checkpoint::{Checkpoint, Saving};
#[cfg(feature = "nccl")]
pub use collectives::NcclJob;
pub use collectives::{Group, Launcher, Watchdog};
pub use config::{Placement, Stage, ZeroConfig};
pub use engine::{Engine, MicroBatch, Step};
pub use graph::loading::may_be_new;
pub use graph::{Block, Needs, Param, Unit, apply, apply_fn, with_sample_keys};
pub use lora::Lora;
pub use optimizer::learning_rate::{Decay, LrSchedule};
pub use optimizer::loss_scale::LossScaling;
pub use weights::Weights;

// For this workspace's crates and tests alone: any release may change these.
#[doc(hidden)]
pub use self::{
    files::{FileSum, replace_file},
    graph::loading::{expert_group, sequence_group, tile_tokens},
    graph::{Adapter, GlobalBatch, StackedAdapter, next_dropout, with_backward, with_input_backward},
    optimizer::DeepSpeedSchedule,
    parameters::Blueprint,
    shards::footprint::{Bytes, StateBytes},
    weights::Unread,
};

#[cfg(doctest)]
#[doc = include_str!("../../docs/library.md")]
struct LibraryGuide;

#[cfg(doctest)]
#[doc = include_str!("../../docs/checkpoints.md")]
struct CheckpointGuide;
