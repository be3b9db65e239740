//! The other models of text.

use super::{decoder_layers, join, Edits};
use crate::edit::{body, replace, Edit};

pub fn all() -> Edits {
    vec![
        ("models/qwen3_moe.rs", qwen3_moe()),
        ("models/mixtral.rs", vec![body("SparseMoeBlock::forward", &mix_experts("true"))]),
        ("models/qwen2_moe.rs", qwen2_moe()),
        // A macro that is exported from an `include!` cannot be named by its absolute path.
        ("models/deepseek2.rs", vec![replace("", "serde_default_fn!(usize, moe_layer_freq, 1);", EXPORT_MACRO)]),
    ]
}

const EXPORT_MACRO: &str = "$0 pub(crate) use serde_default_fn as default_fn;";

/// Upstream takes the router's ratings to the host, and so out of the graph.
fn mix_experts(normalise: &str) -> String {
    format!("crate::training::mix_experts(xs, &self.gate, &self.experts, self.num_experts_per_tok, {normalise})")
}

fn qwen2_moe() -> Vec<Edit> {
    let share = "candle_nn::ops::sigmoid(&self.shared_expert_gate.forward(xs)?)?";
    let sum =
        format!("{}? + self.shared_expert.forward(xs)?.broadcast_mul(&{share})?", mix_experts("self.norm_topk_prob"));
    vec![body("SparseMoeBlock::forward", &sum)]
}

fn qwen3_moe() -> Vec<Edit> {
    join([
        decoder_layers("DecoderLayer::new(i, cfg, rotary.clone(), vb_l.pp(i))", "vb_l.pp(i)"),
        vec![
            body("Qwen3SparseMoeBlock::forward", &mix_experts("self.norm_topk_prob")),
            // The fused experts copy their weights as they load, and have no backward.
            replace("DecoderLayer::new", r#"cfg!(feature = "cuda")"#, "$0 && !candle_zero::Engine::is_loading()"),
        ],
    ])
}
