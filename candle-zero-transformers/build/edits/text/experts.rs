//! Decoders with mixtures of experts.

use super::{contiguous_values, wider_constructor, window};
use crate::edit::{body, replace, Edit};
use crate::edits::{angles_in_f32, decoder_layers, join, Edits};

pub fn all() -> Edits {
    vec![
        ("models/deepseek2.rs", deepseek2()),
        ("models/mixtral.rs", mixtral()),
        ("models/qwen2_moe.rs", qwen2_moe()),
        ("models/qwen3_moe.rs", qwen3_moe()),
    ]
}

/// Upstream takes the router's ratings to the host, and so out of the graph.
fn mix_experts(normalise: &str) -> String {
    format!("crate::training::mix_experts(xs, &self.gate, &self.experts, self.num_experts_per_tok, {normalise})")
}

/// The mask is the same for every layer, so the window is left to each layer's attention.
fn mask_without_window() -> Edit {
    replace("Model::prepare_decoder_attention_mask", "|| j + self.sliding_window < i", "")
}

fn deepseek2() -> Vec<Edit> {
    let gate = "MoeGate::forward";
    let latent_eps =
        |size: &str| replace("Attention::new", &format!("({size}, cfg.rms_norm_eps"), &format!("({size}, 1e-6"));
    vec![
        // A macro that is exported from an `include!` cannot be named by its absolute path.
        replace(
            "",
            "serde_default_fn!(usize, moe_layer_freq, 1);",
            "$0 pub(crate) use serde_default_fn as default_fn;",
        ),
        replace(gate, "scores.topk_unsorted(self.cfg.topk_group)", "group_$0"),
        replace(gate, ".reshape((bs, seq_len, ()))", ".reshape(scores.shape())"),
        replace(gate, "masked_fill(&score_mask, &(1. - &score_mask.ne(0.)?)?, 0.)", "(&scores * score_mask)"),
        latent_eps("lora_rank"),
        latent_eps("cfg.kv_lora_rank"),
    ]
}

fn mixtral() -> Vec<Edit> {
    let fused = "candle_nn::attention::fused(&q, &k, &v, softmax_scale, true, self.window)";
    join([
        angles_in_f32(),
        window("Attention", "attn_weights", "Some(cfg.sliding_window)"),
        vec![
            body("SparseMoeBlock::forward", &mix_experts("true")),
            contiguous_values("Attention::forward", "value_states"),
            mask_without_window(),
            replace("Attention::forward", "flash_attn(&q, &k, &v, softmax_scale, q_len > 1)", fused),
        ],
    ])
}

fn qwen2_moe() -> Vec<Edit> {
    let share = "candle_nn::ops::sigmoid(&self.shared_expert_gate.forward(xs)?)?";
    let sum =
        format!("{}? + self.shared_expert.forward(xs)?.broadcast_mul(&{share})?", mix_experts("self.norm_topk_prob"));
    let is_sliding = "cfg.use_sliding_window && layer_idx % 2 == 0 && layer_idx < cfg.max_window_layers";
    let tied = "Linear::from_weights(embed_tokens.embeddings().clone(), None)";
    join([
        angles_in_f32(),
        window("Attention", "attn_weights", "None"),
        vec![
            body("SparseMoeBlock::forward", &sum),
            mask_without_window(),
            replace(
                "DecoderLayer::new",
                r#"Attention::new(rotary_emb, cfg, vb.pp("self_attn"))?"#,
                &format!("Attention {{ window: ({is_sliding}).then_some(cfg.sliding_window), ..$0 }}"),
            ),
            replace(
                "Model::new",
                r#"linear_no_bias(cfg.hidden_size, cfg.vocab_size, vb.pp("lm_head"))?"#,
                &format!("if cfg.tie_word_embeddings {{ {tied} }} else {{ $0 }}"),
            ),
        ],
    ])
}

fn qwen3_moe() -> Vec<Edit> {
    join([
        decoder_layers("DecoderLayer::new(i, cfg, rotary.clone(), vb_l.pp(i))", "vb_l.pp(i)"),
        mlp_only_layers(),
        vec![
            body("Qwen3SparseMoeBlock::forward", &mix_experts("self.norm_topk_prob")),
            // The fused experts copy their weights as they load, and have no backward.
            replace("DecoderLayer::new", r#"cfg!(feature = "cuda")"#, "$0 && !candle_zero::Engine::is_loading()"),
        ],
    ])
}

/// A constructor takes the list, since a new field in `Config` would break programs that spell one out.
fn mlp_only_layers() -> Vec<Edit> {
    let constructor = |owner| {
        let parameters = "cfg: &Config, dense: &[usize], vb: VarBuilder";
        wider_constructor(
            owner,
            "new(cfg: &Config, vb: VarBuilder)",
            "with_mlp_only_layers",
            parameters,
            "cfg, &[], vb",
        )
    };
    let own = "Config { num_experts: if dense.contains(&i) { 0 } else { cfg.num_experts }, ..cfg.clone() }";
    vec![
        constructor("Model"),
        constructor("ModelForCausalLM"),
        replace("Model::new", "for i in 0..cfg.num_hidden_layers {", &format!("$0 let cfg = &{own};")),
        replace("ModelForCausalLM::new", "Model::new(cfg,", "Model::with_mlp_only_layers(cfg, dense,"),
    ]
}
