//! Fused training kernels for candle-zero, for the CPU and CUDA.
//!
//! Ops take untracked tensors, build no graph and dispatch on the device. Activations are `[tokens, width]`: samples
//! lie one after another, with no padding. Inputs may be views. A *row view* has two axes, unit stride along the last
//! and any row stride, as a `narrow` of columns does. Outputs that are passed in are written in place; returned tensors
//! are fresh and contiguous.
//!
//! The CPU computes in f32, and gives the same bits from run to run. CUDA takes f32 or bf16 and computes in f32, on the
//! device's stream, without a wait on the host.

mod attention;
mod check;
#[cfg(feature = "cuda")]
pub mod cuda;
mod dropout;
pub mod host;
mod memory;

pub use attention::{Attention, Qkv, Segments};
pub use dropout::Dropout;
pub use memory::{Target, empty};

/// Each op in plain, differentiable tensor ops, to test against.
pub mod twin {
    pub use crate::attention::twin::attention;
}
