//! How much the tuned blocks allocate in a micro-batch. It mirrors what their forwards save.

use super::attention::Heads;
use super::decoder_config::DecoderConfig;
use super::ends::chunk_tokens;
use super::t5_config::T5Config;
use crate::{Activations, Load};

/// One stack of layers, in elements.
struct Stack {
    layers: u64,
    /// A layer's input.
    input: u64,
    /// All that a layer's forward saves, its input included.
    saved: u64,
    /// The gradients that a layer's backward holds at once.
    working: u64,
}

impl Stack {
    fn new(layers: usize, tokens: u64, width: usize, heads: Heads, mlp_width: usize, gated: bool) -> Self {
        let (width, query, mlp) = (width as u64, heads.query_width() as u64, mlp_width as u64);
        let (qkv, up) = (query + 2 * heads.key_width() as u64, mlp * (1 + u64::from(gated)));
        Self {
            layers: layers as u64,
            input: tokens * width,
            // Two norms' inputs and outputs, the projections, and the attention's output.
            saved: tokens * (4 * width + qkv + query + up),
            working: tokens * ((mlp + up).max(qkv + query) + 2 * width),
        }
    }
}

fn total(stacks: &[Stack], vocab_size: usize, width: usize, predicted: u64, load: &Load) -> Activations {
    let size = load.dtype.size_in_bytes() as u64;
    let kept = |stack: &Stack| stack.layers * if load.recompute { stack.input } else { stack.saved } + 2 * stack.input;
    let logits = predicted.min(chunk_tokens(vocab_size, !load.on_gpu) as u64) * vocab_size as u64;
    let (table, rows) = (vocab_size as u64 * width as u64, predicted * width as u64);
    Activations {
        kept: size * stacks.iter().map(kept).sum::<u64>(),
        // The head's own gradient is summed over the chunks in f32.
        head: size * (logits + 2 * rows) + 4 * table,
        layer: size
            * stacks
                .iter()
                .map(|stack| stack.working + if load.recompute { stack.saved } else { 0 })
                .max()
                .unwrap_or(0),
        last_layer: size * stacks.first().map_or(0, |stack| stack.working + stack.saved),
    }
}

pub(super) fn of_decoder(config: &DecoderConfig, load: &Load) -> Activations {
    let DecoderConfig { width, heads, mlp_width, vocab_size, .. } = *config;
    let mut stack = Stack::new(config.windows.len(), load.input_tokens, width, heads, mlp_width, true);
    if config.head_norms {
        stack.saved += load.input_tokens * (heads.query_width() + heads.key_width()) as u64;
    }
    total(&[stack], vocab_size, width, load.input_tokens, load)
}

pub(super) fn of_t5(config: &T5Config, load: &Load) -> Activations {
    let T5Config { width, heads, mlp_width, vocab_size, gated, .. } = *config;
    let encoder = Stack::new(config.encoder_layers, load.input_tokens, width, heads, mlp_width, gated);
    let mut decoder = Stack::new(config.decoder_layers, load.target_tokens, width, heads, mlp_width, gated);
    // Cross-attention has keys and values for each of the source's tokens.
    let memory = load.input_tokens * 2 * heads.key_width() as u64;
    decoder.saved += memory + load.target_tokens * 2 * (width + heads.query_width()) as u64;
    decoder.working += memory;
    total(&[encoder, decoder], vocab_size, width, load.target_tokens, load)
}
