//! Where a model meets the engine: its tensors as [`Param`]s, and its blocks as nodes of candle's graph.

mod adapter;
pub(crate) mod audit;
mod batch;
pub(crate) mod chain;
mod dropout;
pub(crate) mod loading;
mod nested;
mod node;
mod op;
mod param;
mod recompute;
mod runtime;
mod stacked_adapter;
mod turns;
mod unit;

pub use adapter::Adapter;
pub use batch::GlobalBatch;
pub use chain::with_input_backward;
pub(crate) use dropout::{Masks, Rows};
pub use dropout::{next_dropout, with_sample_keys};
pub use node::{Block, Needs, apply, apply_fn};
pub use op::with_backward;
pub use param::Param;
pub(crate) use runtime::Runtime;
pub use stacked_adapter::StackedAdapter;
pub use unit::Unit;
