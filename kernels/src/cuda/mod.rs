//! Opening and measuring CUDA devices.
//!
//! `CANDLE_ZERO_PORTABLE_KERNELS=1` forces the compute-capability-8.0 form of every kernel that has several.

mod device;
mod launch;

pub use device::{address, device_count, limit_memory, open, peak_bytes, total_bytes};
pub(crate) use device::{address_or_null, uninitialised};
pub use launch::with_portable_kernels;
pub(crate) use launch::{Argument, Gpu, Grid, Module, PACK, kernel, module};
