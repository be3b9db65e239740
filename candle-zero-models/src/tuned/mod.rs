//! Models made of blocks that write their own backward with fused kernels.
//!
//! Activations are `[tokens, width]`: a batch's samples lie one after another, so there is no padding and no mask.
//! Each piece has a `forward` that returns what its `backward` needs.

mod activations;
mod attended;
mod attention;
mod bert;
mod bert_config;
mod bert_heads;
mod decoder;
mod decoder_config;
mod ends;
mod exchange;
mod feed_forward;
mod gpt2;
mod layer;
mod norm;
mod projection;
mod relative_bias;
mod rope;
mod rwkv;
mod rwkv_config;
mod rwkv_layer;
mod t5;
mod t5_config;
mod tiled_vocabulary;
mod tokens;

use std::sync::Arc;

use candle_core::{Error, Result, Tensor};
use candle_nn::VarBuilder;
use candle_zero::Block;
use candle_zero_kernels::{Activation, Target};

#[cfg(feature = "stock")]
pub(crate) use self::t5_config::T5Config;
use crate::ModelOptions;
use crate::keys::Keys;
use crate::network::Architecture;

/// By `model_type`.
pub(crate) const FAMILIES: [&str; 8] = ["bert", "gpt2", "llama", "mistral", "qwen2", "qwen3", "rwkv", "t5"];

pub(crate) fn architecture(family: &str, keys: Keys, options: &ModelOptions) -> Result<Arc<dyn Architecture>> {
    Ok(match family {
        "bert" => Arc::new(bert_config::BertConfig::new(keys, options)?),
        "gpt2" => Arc::new(gpt2::Gpt2Config::new(keys, options)?),
        "rwkv" => Arc::new(rwkv_config::RwkvConfig::new(keys, options)?),
        "t5" => Arc::new(t5_config::T5Config::new(keys, options)?),
        _ => Arc::new(decoder_config::DecoderConfig::new(family, keys, options)?),
    })
}

/// The activation that transformers calls `name`, which came from `key`.
fn activation(name: &str, keys: Keys, key: &str) -> Result<Activation> {
    match name {
        "silu" | "swish" => Ok(Activation::Silu),
        "relu" => Ok(Activation::Relu),
        "gelu" => Ok(Activation::Gelu),
        "gelu_new" | "gelu_pytorch_tanh" | "gelu_fast" => Ok(Activation::GeluTanh),
        _ => Err(keys.refuse(key, "the tuned blocks have silu, relu, gelu and gelu_new")),
    }
}

/// Where a model's tensors lie, but for its head: under `prefix`, unless it was saved bare, as `telltale` shows.
fn body<'a>(vb: &VarBuilder<'a>, prefix: &str, telltale: &str) -> VarBuilder<'a> {
    if vb.contains_tensor(telltale) { vb.clone() } else { vb.pp(prefix) }
}

/// `sum += term`, in place.
fn add_to(sum: &Tensor, term: &Tensor) -> Result<()> {
    candle_zero_kernels::store(term, None, &Target { tensor: sum.clone(), accumulate: true })
}

/// Runs a block that has one output.
fn run(block: impl Block, inputs: &[&Tensor]) -> Result<Tensor> {
    only(candle_zero::apply(block, inputs)?.into_iter().map(Some).collect())
}

/// The output, or its gradient, of a block that has one.
fn only(mut tensors: Vec<Option<Tensor>>) -> Result<Tensor> {
    tensors.pop().flatten().ok_or_else(|| Error::Msg("a tuned block has exactly one output".to_owned()))
}
