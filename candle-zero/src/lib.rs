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

mod audit;
mod blueprint;
mod chain;
mod checkpoint;
mod comparison;
mod config;
mod convert;
mod cuts;
mod dropout;
mod engine;
pub mod error;
mod export;
mod finished;
mod flat;
mod footprint;
mod gradients;
mod group;
mod layout;
mod learning_rate;
mod loading;
mod lora;
mod loss_scale;
mod names;
mod nested;
mod node;
mod offload;
mod op;
pub mod optimizer;
mod param;
mod recompute;
mod residency;
mod role;
mod runtime;
mod schedule;
mod share;
mod source;
mod step;
mod storage;
mod unit;
mod units;
#[cfg(feature = "cuda")]
mod window;
mod writer;

pub use candle_zero_kernels::Target;
pub use checkpoint::{Checkpoint, Saving};
pub use config::{Placement, Stage, ZeroConfig};
pub use dropout::with_sample_keys;
pub use engine::Engine;
#[cfg(feature = "nccl")]
pub use group::NcclJob;
pub use group::{Group, Launcher, Watchdog};
pub use learning_rate::{Decay, LrSchedule};
pub use loading::may_be_new;
pub use lora::Lora;
pub use loss_scale::LossScaling;
pub use node::{Block, Needs, apply, apply_fn};
pub use param::Param;
pub use share::MicroBatch;
pub use source::Weights;
pub use step::Step;
pub use unit::Unit;

// For this workspace's crates and tests alone: any release may change these.
#[doc(hidden)]
pub use self::{
    blueprint::Blueprint,
    cuts::{sequence_group, tile_tokens},
    dropout::next_dropout,
    footprint::{Bytes, StateBytes},
    learning_rate::DeepSpeedSchedule,
    lora::Adapter,
    op::with_backward,
    source::Unread,
    writer::{FileSum, replace_file},
};

#[cfg(doctest)]
#[doc = include_str!("../../docs/library.md")]
struct LibraryGuide;

#[cfg(doctest)]
#[doc = include_str!("../../docs/checkpoints.md")]
struct CheckpointGuide;
