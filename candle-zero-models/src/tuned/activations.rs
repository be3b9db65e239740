//! How much the tuned blocks allocate in a micro-batch. It mirrors what their forwards save.

use candle_zero::Placement;

use super::attention::Heads;
use super::bert_config::BertConfig;
use super::decoder_config::DecoderConfig;
use super::ends::chunk_tokens;
use super::gpt2::Gpt2Config;
use super::rwkv::segment_tokens;
use super::rwkv_config::RwkvConfig;
use super::t5_config::T5Config;
use crate::{Activations, Load, Task};

/// One stack of layers on one rank. Sizes are in elements, and all but `layers` are for one layer.
struct Stack {
    layers: u64,
    /// The tokens that this rank holds.
    tokens: u64,
    input: u64,
    /// What spares a second run the attention.
    attention_output: u64,
    /// All that the forward saves, its input included.
    saved: u64,
    /// What the backward holds beyond that.
    working: u64,
    /// Operations of a second run: in attention proper, in its projections, and in the feed-forward network.
    operations: [f64; 3],
    is_tiled: bool,
}

/// The part of `tokens` that one rank holds.
fn held(tokens: u64, load: &Load) -> u64 {
    tokens.div_ceil(load.zero.sequence_parallel as u64)
}

impl Stack {
    /// `mlp` is the feed-forward network's width, and whether it is gated.
    fn new(layers: usize, tokens: u64, width: usize, heads: Heads, mlp: (usize, bool), load: &Load) -> Self {
        let (width, query, (mlp, gated)) = (width as u64, heads.query_width() as u64, (mlp.0 as u64, mlp.1));
        let (qkv, up) = (query + 2 * heads.key_width() as u64, mlp * (1 + u64::from(gated)));
        let (row, tokens) = (tokens / load.rows.max(1), held(tokens, load));
        let tile = load.zero.tile_tokens.map(|tile| tile as u64).filter(|&tile| tile < tokens);
        let (mlp_saved, mlp_working) = match tile {
            None => (tokens * (2 * width + up), tokens * (width + mlp + up)),
            Some(tile) => (tokens * width, tokens * 2 * width + tile * (2 * width + mlp + 2 * up)),
        };
        // Ranks that share hold attention's gradients by tokens and by heads, and after a second run its output too.
        let copies = if load.zero.sequence_parallel > 1 { 2 } else { 1 };
        // On the CPU each head writes its gradients apart first.
        let attention_working = tokens * (width + copies * (qkv + query) + u64::from(!load.on_gpu) * 3 * query);
        let second_output = u64::from(load.zero.recompute) * (copies - 1) * tokens * query;
        Self {
            layers: layers as u64,
            tokens,
            input: tokens * width,
            attention_output: tokens * query,
            saved: tokens * (2 * width + qkv + query) + mlp_saved,
            working: (mlp_working + second_output).max(attention_working.saturating_sub(mlp_saved)),
            // A causal mask leaves half of attention's two products.
            operations: [row * query, width * (qkv + query), width * up].map(|of| 2.0 * of as f64 * tokens as f64),
            is_tiled: tile.is_some(),
        }
    }
}

/// Of `stacks` that run in this order, with a head on the last one's tokens.
fn total(stacks: &[Stack], vocab_size: usize, width: usize, load: &Load) -> Activations {
    let (zero, size) = (load.zero, load.zero.dtype.size_in_bytes() as u64);
    let mut to_recompute = if zero.recompute { zero.recompute_layers.map_or(u64::MAX, |n| n as u64) } else { 0 };
    let mut all = Activations::default();
    for stack in stacks {
        let recomputed = stack.layers.min(to_recompute);
        to_recompute -= recomputed;
        let (whole, restart) =
            (stack.layers - recomputed, stack.input + u64::from(zero.keep_attention) * stack.attention_output);
        // The running layer's and the next one's are on the device, which on the CPU also has the disk's buffers.
        let offloads = zero.offload_activations != Placement::Device;
        let on_device = if offloads { recomputed.min(if load.on_gpu { 2 } else { 3 }) } else { recomputed };
        all.offloaded += size * u64::from(offloads) * recomputed * restart;
        all.kept += size * (on_device * restart + whole * stack.saved + 2 * stack.input);
        // By then the final norm's two tensors are gone. A GPU's pool has gaps of about four such tensors.
        let rebuilt = if whole == 0 { stack.saved - restart } else { 0 };
        let gaps = if load.on_gpu { 4 * stack.input } else { 0 };
        all.layer = all.layer.max(size * (stack.working + rebuilt + gaps).saturating_sub(2 * stack.input));
        all.layers += stack.layers as usize;
        let [attention, projections, mlp] = stack.operations;
        all.redone_operations += recomputed as f64 * (f64::from(!zero.keep_attention) * attention + projections + mlp)
            + whole as f64 * f64::from(stack.is_tiled) * mlp;
    }
    all.head = of_head(stacks.last().map_or(0, |stack| stack.tokens), vocab_size, width, load);
    all.last_layer = size * stacks.first().map_or(0, |stack| stack.working + stack.saved);
    all
}

fn of_head(predicted: u64, vocab_size: usize, width: usize, load: &Load) -> u64 {
    let chunk = chunk_tokens(vocab_size, !load.on_gpu, load.zero.tile_tokens, load.zero.sequence_parallel > 1) as u64;
    let (size, chunk, rows) = (load.zero.dtype.size_in_bytes() as u64, predicted.min(chunk), predicted * width as u64);
    match load.zero.tile_rows {
        // Three arrays of a tile's logits, and the input's gradient, are in f32.
        Some(tile) => 4 * (3 * chunk * tile as u64 + rows) + size * 3 * rows,
        None if !load.trains_head => size * (chunk * vocab_size as u64 + 2 * rows),
        // The head's own gradient is summed over the chunks in f32.
        None => size * (chunk * vocab_size as u64 + 2 * rows) + 4 * vocab_size as u64 * width as u64,
    }
}

pub(super) fn of_decoder(config: &DecoderConfig, load: &Load) -> Activations {
    let DecoderConfig { width, heads, mlp_width, vocab_size, .. } = *config;
    let mut stack = Stack::new(config.windows.len(), load.input_tokens, width, heads, (mlp_width, true), load);
    if config.head_norms {
        stack.saved += stack.tokens * (heads.query_width() + heads.key_width()) as u64;
    }
    total(&[stack], vocab_size, width, load)
}

pub(super) fn of_t5(config: &T5Config, load: &Load) -> Activations {
    let T5Config { width, heads, mlp_width, vocab_size, gated, .. } = *config;
    let stack = |layers, tokens| Stack::new(layers, tokens, width, heads, (mlp_width, gated), load);
    let mut encoder = stack(config.encoder_layers, load.input_tokens);
    let mut decoder = stack(config.decoder_layers, load.target_tokens);
    encoder.operations[0] *= 2.0;
    // Cross-attention has keys and values for each of the source's tokens.
    let memory = encoder.tokens * 2 * heads.key_width() as u64;
    decoder.saved += memory + decoder.tokens * 2 * (width + heads.query_width()) as u64;
    decoder.working += memory;
    decoder.attention_output *= 2;
    decoder.operations[1] += 2.0 * memory as f64 * width as f64;
    total(&[encoder, decoder], vocab_size, width, load)
}

pub(super) fn of_gpt2(config: &Gpt2Config, load: &Load) -> Activations {
    let Gpt2Config { layers, width, heads, mlp_width, vocab_size, .. } = *config;
    total(&[Stack::new(layers, load.input_tokens, width, heads, (mlp_width, false), load)], vocab_size, width, load)
}

pub(super) fn of_bert(config: &BertConfig, load: &Load) -> Activations {
    let BertConfig { width, heads, mlp_width, vocab_size, .. } = *config;
    let mut stack = Stack::new(config.layers, load.input_tokens, width, heads, (mlp_width, false), load);
    stack.operations[0] *= 2.0;
    // The custom is to mask 15% of the words.
    let (predicted, outputs) = match config.task {
        Task::Classification { classes } => (load.rows, classes),
        _ => (stack.tokens.div_ceil(5), vocab_size),
    };
    // The embedding's norm keeps its input, and the dense layer before the head four tensors.
    let ends = load.zero.dtype.size_in_bytes() as u64 * (stack.input + 4 * predicted * width as u64);
    let all = total(&[stack], outputs, width, load);
    Activations { kept: all.kept + ends, head: of_head(predicted, outputs, width, load), ..all }
}

pub(super) fn of_rwkv(config: &RwkvConfig, load: &Load) -> Activations {
    let [width, inner, mlp] = [config.width, config.attention_width, config.mlp_width].map(|size| size as u64);
    let tokens = load.input_tokens.clamp(1, segment_tokens(!load.on_gpu, load.zero.tile_tokens) as u64);
    let (size, extra_passes) = (load.zero.dtype.size_in_bytes() as u64, load.input_tokens.saturating_sub(1) / tokens);
    let products = [0, 4 * width * inner, width * (width + 2 * mlp)].map(|of| 2.0 * of as f64 * tokens as f64);
    let stack = Stack {
        layers: config.layers as u64,
        tokens,
        input: tokens * width,
        attention_output: 0,
        saved: tokens * (6 * width + 4 * inner + mlp),
        working: tokens * (2 * mlp + 4 * width).max(8 * width),
        operations: products,
        is_tiled: false,
    };
    // The first norm keeps its input, and each segment leaves a state.
    let states = (extra_passes + 2) * load.rows * stack.layers * (2 * size * width + 3 * 4 * inner);
    let (ends, first_runs) =
        (size * stack.input + states, (extra_passes * stack.layers) as f64 * products.iter().sum::<f64>());
    let all = total(&[stack], config.vocab_size, config.width, load);
    let redone_operations = all.redone_operations * (extra_passes + 1) as f64 + first_runs;
    Activations { kept: all.kept + ends, redone_operations, extra_passes, ..all }
}
