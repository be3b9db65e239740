//! The models whose blocks run as fused layers in training.

use super::{angles_in_f32, decoder_layers, field, gathered, join, units, Edits};
use crate::edit::{prepend, replace, Edit};

pub fn all() -> Edits {
    vec![
        ("models/with_tracing.rs", vec![]),
        ("models/llama.rs", llama()),
        ("models/mistral.rs", mistral()),
        ("models/qwen2.rs", qwen2()),
        ("models/qwen3.rs", qwen3()),
        ("models/phi3.rs", phi3()),
        ("models/gemma2.rs", gemma2()),
        ("models/gemma3.rs", gemma3()),
        ("models/t5.rs", t5()),
    ]
}

const NEW_LAYER: &str = "DecoderLayer::new(rotary_emb.clone(), cfg, vb_l.pp(layer_idx))";
const LAYER_VB: &str = "vb_l.pp(layer_idx)";

/// These models all have the same names for it.
fn window(value: &str) -> Vec<Edit> {
    super::window("Attention", "attn_weights", value)
}

/// For a window that depends on the layer's number.
fn window_by_layer(condition: &str, size: &str) -> Vec<Edit> {
    let set = format!("$0; if {condition} {{ layers[layer_idx].self_attn.window = {size}; }}");
    join([window("None"), vec![replace("Model::new", "layers.push(layer)", &set)]])
}

const ROPE: &str = "candle_zero_layers::Rope";

/// The same angles as those of the tables in `owner`, for the fused layers.
fn rope_of(theta: &str) -> String {
    format!("{ROPE}::new({theta} as f32, dim, candle_zero_layers::RopeScaling::None)")
}

fn rope(owner: &str, theta: &str) -> Vec<Edit> {
    field(owner, &format!("{owner}::new"), "rope", ROPE, &rope_of(theta))
}

fn llama() -> Vec<Edit> {
    let block_vb = r#"vb.pp(format!("model.layers.{i}"))"#;
    join([
        units("Llama", "Llama::load", "Block", &format!("Block::load({block_vb}, cfg)"), block_vb),
        field("Llama", "Llama::load", "tables", "crate::training::llama::Tables", "cfg.into()"),
        vec![
            replace("Llama::load", ".unwrap()) .collect();", ").collect::<Result<_>>()?;"),
            // Fused attention reads grouped keys and values as they are.
            prepend("CausalSelfAttention::repeat_kv", "if self.use_flash_attn { return Ok(x); }"),
        ],
    ])
}

fn mistral() -> Vec<Edit> {
    let fused = "candle_nn::attention::fused(&q, &k, &v, softmax_scale, true, self.window)";
    join([
        decoder_layers(NEW_LAYER, LAYER_VB),
        window("cfg.sliding_window"),
        rope("RotaryEmbedding", "cfg.rope_theta"),
        vec![
            replace("Attention::forward", "flash_attn(&q, &k, &v, softmax_scale, q_len > 1)", fused),
            replace("Model::new", "sliding_window: cfg.sliding_window", "sliding_window: None"),
        ],
    ])
}

fn qwen2() -> Vec<Edit> {
    let is_untied = "if candle_zero::Engine::is_loading() { !cfg.tie_word_embeddings } else { $0 }";
    join([
        decoder_layers(NEW_LAYER, LAYER_VB),
        window_by_layer("cfg.use_sliding_window && layer_idx >= cfg.max_window_layers", "Some(cfg.sliding_window)"),
        rope("RotaryEmbedding", "cfg.rope_theta"),
        angles_in_f32(),
        vec![
            replace("Model::prepare_causal_attention_mask", "|| j + self.sliding_window < i", ""),
            replace("ModelForCausalLM::new", r#"vb.contains_tensor("lm_head.weight")"#, is_untied),
        ],
    ])
}

fn qwen3() -> Vec<Edit> {
    join([
        decoder_layers("DecoderLayer::new(cfg, rotary.clone(), vb_l.pp(i))", "vb_l.pp(i)"),
        rope("Qwen3RotaryEmbedding", "cfg.rope_theta"),
        // Fused attention runs on the CPU too, and needs no mask.
        vec![
            replace("Qwen3Attention::forward", "if !on_cpu", "if true"),
            replace("Model::forward", "= self.device.is_cpu() && l > 1", "= false"),
        ],
    ])
}

fn phi3() -> Vec<Edit> {
    let unscaled = format!("cfg.rope_scaling.is_none().then(|| {})", rope_of("cfg.rope_theta"));
    let rope = field("RotaryEmbedding", "RotaryEmbedding::new", "rope", &format!("Option<{ROPE}>"), &unscaled);
    join([decoder_layers(NEW_LAYER, LAYER_VB), window("None"), angles_in_f32(), rope])
}

fn gemma() -> Vec<Edit> {
    let (norm, forward) = ("candle_zero_layers::Norm", "Attention::forward");
    let claimed = format!("candle_zero::Param::claim(&weight).map(|own| {norm}::around_one(own, eps as f32))");
    let fused = "candle_nn::attention::fused(&q, &k, &v, self.scale as f32, true, self.window)";
    join([
        field("RmsNorm", "RmsNorm::new", "fused", &format!("Option<{norm}>"), &claimed),
        field("Attention", "Attention::new", "scale", "f64", "(cfg.query_pre_attn_scalar as f64).powf(-0.5)"),
        angles_in_f32(),
        vec![
            prepend("RmsNorm::forward", "if let Some(norm) = &self.fused { return norm.apply(x, None); }"),
            replace(forward, "1f64 / f64::sqrt(self.head_dim as f64)", "self.scale"),
            replace(
                forward,
                "if self.use_flash_attn",
                "if self.use_flash_attn && self.attn_logit_softcapping.is_none()",
            ),
            replace(forward, "flash_attn(&q, &k, &v, scale, attention_mask.is_some())", fused),
        ],
    ])
}

fn gemma2() -> Vec<Edit> {
    join([
        gemma(),
        decoder_layers("DecoderLayer::new(rotary_emb.clone(), use_flash_attn, cfg, vb_l.pp(layer_idx))", LAYER_VB),
        rope("RotaryEmbedding", "cfg.rope_theta"),
        window_by_layer("layer_idx % 2 == 0", "cfg.sliding_window"),
        vec![replace("Model::new", "sliding_window: cfg.sliding_window", "sliding_window: None")],
    ])
}

fn gemma3() -> Vec<Edit> {
    let call =
        "DecoderLayer::new(use_flash_attn, cfg, vb_l.pp(layer_idx), sliding_window.then_some(cfg.sliding_window),)";
    join([gemma(), decoder_layers(call, LAYER_VB), window("sliding_window"), rope("RotaryEmbedding", "rope_freq")])
}

fn t5() -> Vec<Edit> {
    let (attention, model) = ("T5Attention::forward", "T5ForConditionalGeneration");
    let (load, block_vb) = (format!("{model}::load"), r#"vb.pp(format!("block.{i}"))"#);
    let dropped = "candle_nn::ops::dropout(&$0, self.dropout)?";
    let dense = |owner: &str| {
        let both =
            "candle_nn::ops::dropout(&self.wo.forward(&candle_nn::ops::dropout(&xs, self.dropout)?)?, self.dropout)?";
        let edit = replace(&format!("{owner}::forward"), "self.wo.forward(&xs)?", both);
        join([field(owner, &format!("{owner}::load"), "dropout", "f32", "0.0"), vec![edit]])
    };
    let sharded = "candle_zero::Engine::is_loading().then(|| candle_nn::Linear::new(weight.clone(), None))";
    let head = "candle_nn::Linear::new(lm_head.as_ref().map_or_else(|| shared.embeddings(), |head| &head.weight).clone(), None)";
    let norm = "candle_nn::RmsNorm::new(weight.clone(), eps)";
    join([
        units(
            "T5Stack",
            "T5Stack::load",
            "T5Block",
            &format!("T5Block::load(i == 0, decoder, {block_vb}, cfg)"),
            block_vb,
        ),
        gathered("T5LayerNorm", "T5LayerNorm::load", "xs", "candle_nn::RmsNorm", norm),
        field("T5Attention", "T5Attention::load", "is_decoder", "bool", "decoder"),
        field("T5Attention", "T5Attention::load", "dropout", "f32", "0.0"),
        field(model, &load, "head", "candle_nn::Linear", head),
        dense("T5DenseActDense"),
        dense("T5DenseGatedActDense"),
        vec![
            prepend("Linear", "pub(crate) sharded: Option<candle_nn::Linear>,"),
            replace("linear_no_bias", "Ok(Linear {", &format!("$0 sharded: {sharded},")),
            prepend("Linear::forward", "if let Some(layer) = &self.sharded { return layer.forward(xs); }"),
            replace(
                "T5LayerNorm::load",
                r#"vb.get(h, "weight")"#,
                r#"vb.get_with_hints(h, "weight", candle_nn::Init::Const(1.))"#,
            ),
            replace(
                &load,
                r#"vb.contains_tensor("shared.weight")"#,
                r#"$0 || !vb.contains_tensor("decoder.embed_tokens.weight")"#,
            ),
            replace(attention, "candle_nn::ops::softmax_last_dim(&scores)?", dropped),
            replace(attention, "self.o.forward(&attn_output)?", dropped),
            replace("masked_fill", "Tensor::new(on_true, on_false.device())?", "$0.to_dtype(on_false.dtype())?"),
            // A mask may differ from sample to sample.
            replace(
                attention,
                ".unsqueeze(0)?.unsqueeze(0)?.repeat((b_sz, self.n_heads))?",
                ".broadcast_as(scores.shape())?",
            ),
            // The decoder looks back only, so all of its buckets are for the past.
            replace(
                attention,
                "self.relative_attention_num_buckets as u32 / 2",
                "self.relative_attention_num_buckets as u32 / if self.is_decoder { 1 } else { 2 }",
            ),
            replace(attention, "if i < j {", "if i < j && self.is_decoder { 0 } else $0"),
            replace(&format!("{model}::decode"), "(self.d_model as f64).sqrt()", "$0.recip()"),
            replace("T5DenseActDense::load", "Activation::Relu", "cfg.feed_forward_proj.activation"),
        ],
    ])
}
