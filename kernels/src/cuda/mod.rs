//! Opening and measuring CUDA devices.
//!
//! `CANDLE_ZERO_PORTABLE_KERNELS=1` forces the compute-capability-8.0 form of every kernel that has several.

mod device;
mod graph;
mod head_view;
mod launch;
mod pool;
mod stand_in;
mod tensor_map;

pub use device::{VisibleGpu, address, device_count, keep_sums_whole, open, visible_gpus};
pub(crate) use device::{address_or_null, overwrite, uninitialised};
pub(crate) use graph::Graph;
pub(crate) use head_view::HeadView;
pub use launch::with_portable_kernels;
pub(crate) use launch::{Argument, Gpu, Grid, PACK};
pub use pool::{PoolHold, free_bytes, is_out_of_memory, limit_memory, peak_bytes};
pub use stand_in::{Running, StandIn};
pub(crate) use tensor_map::TensorMap;
