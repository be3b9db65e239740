//! Fused training kernels for candle-zero, for the CPU and CUDA.
//!
//! Ops take untracked tensors, build no graph and dispatch on the device. Activations are `[tokens, width]`: samples
//! lie one after another, with no padding. Inputs may be views. A *row view* has two axes, unit stride along the last
//! and any row stride, as a `narrow` of columns does. Outputs that are passed in are written in place; returned tensors
//! are fresh and contiguous.
//!
//! The CPU computes in f32, and gives the same bits from run to run. CUDA takes f32, bf16 or f16 and computes in f32, on the
//! device's stream, without a wait on the host.

mod activation;
mod adamw;
mod adamw_8bit;
mod adamw_bf16;
mod attention;
mod blend;
mod check;
#[cfg(any(feature = "cuda", test))]
mod compatibility;
mod convolution;
pub mod cores;
mod cpu;
#[cfg(feature = "cuda")]
pub mod cuda;
mod delta;
mod descent;
mod divergence;
mod draw;
mod dropout;
mod embedding;
mod experts;
pub mod fp8;
mod head_loss;
mod head_norm;
pub mod host;
mod host_sum;
mod matmul;
mod memory;
mod nf4;
mod noise;
mod norm;
mod pages;
mod prefetch;
pub mod profile;
mod random;
mod replay;
mod rope;
mod runs;
mod squares;
mod sum_rows;
mod wkv;

pub use activation::{Activation, activate, activate_backward};
pub use adamw::{AdamWStep, adamw, adamw_preview};
pub use adamw_8bit::{BLOCK, Quantized, adamw_8bit};
pub use adamw_bf16::adamw_bf16;
pub use attention::{Attention, Qkv, Segments, Span, Spans};
pub use blend::{blend, blend_backward};
pub use convolution::Convolution;
pub use delta::{DeltaRule, DeltaSaved};
pub use descent::{Descent, descend};
pub use draw::Draw;
pub use dropout::{Dropout, dropout};
pub use embedding::{Lookup, embedding, embedding_backward};
pub use experts::{ClampedGate, Dispatch, Router, Routes};
pub use head_loss::{HeadLoss, HeadOptions, HeadTarget, head_loss, head_loss_against};
pub use head_norm::HeadNorm;
pub use host_sum::add_on_host;
pub use matmul::{matmul, matmul_into};
pub use memory::{Target, add, converted, copy, empty, fill, overwrite, store};
pub use nf4::Nf4;
pub use noise::noise;
pub use norm::{
    layer_norm, layer_norm_backward, rms_norm, rms_norm_backward, shifted_rms_norm, shifted_rms_norm_backward,
};
pub use random::{Distribution, fill_random, mix};
pub use replay::Replay;
pub use rope::{Pairs, Rotation, rope, rope_backward};
pub use runs::Runs;
pub use squares::add_squares;
pub use wkv::Wkv;

/// The ops in plain candle, which autograd can differentiate, to test the fused ones against.
#[doc(hidden)]
pub mod twin {
    pub use crate::activation::twin as activate;
    pub use crate::attention::twin::attention;
    pub use crate::blend::twin as blend;
    pub use crate::convolution::twin as convolution;
    pub use crate::delta::twin::delta_rule;
    pub use crate::dropout::twin as dropout;
    pub use crate::embedding::twin as embedding;
    pub use crate::experts::twin::{clamped_gate, route};
    pub use crate::head_loss::twin as head_loss;
    pub use crate::norm::{centred_twin as layer_norm, rms_twin as rms_norm};
    pub use crate::rope::twin as rope;
    pub use crate::wkv::twin as wkv;
}
