//! candle-nn's API with layers that have gradients and gather sharded weights on use.
//!
//! Use it under candle-nn's name, and no source file changes:
//!
//! ```toml
//! candle-nn = { package = "candle-zero-nn", version = "0.1" }
//! ```
//!
//! Everything in candle-nn is here. Two kinds of item are replaced by ones with the same names and signatures:
//!
//! - **Ops that cut candle's graph** (the fused norms, softmax, rope, flash attention and the KV caches) compute the
//!   same values and have gradients.
//! - **Layers** that are built inside `candle_zero::Engine::load` gather their weights when they run, and write
//!   their gradients straight into the engine's buffers. Built anywhere else, they are plain candle layers.

pub mod activation;
pub mod attention;
pub mod batch_norm;
pub mod conv;
pub mod cpu_flash_attention;
pub mod embedding;
mod graph;
pub mod group_norm;
pub mod kv_cache;
pub mod layer_norm;
pub mod linear;
pub mod ops;
pub mod rotary_emb;
pub mod varlen_attention;

pub use candle_nn::*;

pub use self::activation::{PReLU, prelu};
pub use self::batch_norm::{BatchNorm, batch_norm};
pub use self::conv::{
    Conv1d, Conv2d, ConvTranspose1d, ConvTranspose2d, conv_transpose1d, conv_transpose1d_no_bias, conv_transpose2d,
    conv_transpose2d_no_bias, conv1d, conv1d_no_bias, conv2d, conv2d_no_bias,
};
pub use self::embedding::{Embedding, embedding};
pub use self::group_norm::{GroupNorm, group_norm};
pub use self::layer_norm::{LayerNorm, RmsNorm, layer_norm, layer_norm_no_bias, rms_norm};
pub use self::linear::{Linear, linear, linear_b, linear_no_bias};
pub use self::ops::Dropout;

#[cfg(doctest)]
#[doc = include_str!("../../docs/lora.md")]
struct LoraGuide;
