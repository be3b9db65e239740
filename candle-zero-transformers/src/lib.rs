//! candle-transformers' own models, compiled so that they train under candle-zero.
//!
//! Use it under candle-transformers' name, together with candle-zero-nn, and no source file changes:
//!
//! ```toml
//! candle-nn           = { package = "candle-zero-nn", version = "0.1" }
//! candle-transformers = { package = "candle-zero-transformers", version = "0.1" }
//! ```
//!
//! Every module but [`training`] is upstream's source, which the build script mounts with a few edits.
//! `docs/models.md` says which models train, and where a result differs from upstream's.

// The name by which upstream's `use_flash_attn` branches reach `flash_attn` below.
extern crate self as candle_flash_attn;

include!(concat!(env!("OUT_DIR"), "/modules.rs"));

pub mod training;

use candle::{Result, Tensor};

fn flash_attn(q: &Tensor, k: &Tensor, v: &Tensor, softmax_scale: f32, causal: bool) -> Result<Tensor> {
    candle_nn::attention::fused(q, k, v, softmax_scale, causal, None)
}
