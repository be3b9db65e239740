//! Every edit to upstream's source. `docs/models.md` lists those that change a result.

use crate::edit::{body, prepend, replace, Edit};

/// The edits, by file.
pub fn all() -> Vec<(&'static str, Vec<Edit>)> {
    vec![
        ("models/with_tracing.rs", vec![]),
        ("models/llama.rs", llama()),
        ("models/mistral.rs", mistral()),
        ("models/qwen2.rs", qwen2()),
        ("models/qwen3.rs", qwen3()),
        ("models/qwen3_moe.rs", qwen3_moe()),
        ("models/phi3.rs", phi3()),
        ("models/gemma2.rs", gemma2()),
        ("models/gemma3.rs", gemma3()),
        ("models/t5.rs", t5()),
        ("models/mixtral.rs", vec![body("SparseMoeBlock::forward", &mix_experts("true"))]),
        ("models/qwen2_moe.rs", qwen2_moe()),
        ("models/resnet.rs", vec![max_pool("resnet", "3, 2"), max_pool("bottleneck_resnet", "3, 2")]),
        ("models/vgg.rs", vec![max_pool("", "2, 2")]),
        // Its CPU kernel has no backward, which would leave the queries and keys with none of their gradient.
        (
            "models/segment_anything/image_encoder.rs",
            vec![replace("", "attn.device().is_cpu()", "$0 && !attn.track_op()")],
        ),
        // A macro that is exported from an `include!` cannot be named by its absolute path.
        ("models/deepseek2.rs", vec![replace("", "serde_default_fn!(usize, moe_layer_freq, 1);", EXPORT_MACRO)]),
        ("models/qwen3_vl/config.rs", vec![replace("", "use crate::serde_default_fn;", IMPORT_MACRO)]),
    ]
}

const EXPORT_MACRO: &str = "$0 pub(crate) use serde_default_fn as default_fn;";
const IMPORT_MACRO: &str = "use crate::models::deepseek2::default_fn as serde_default_fn;";

fn join<const N: usize>(groups: [Vec<Edit>; N]) -> Vec<Edit> {
    groups.into_iter().flatten().collect()
}

/// Adds a private field, with the value that `constructor` gives it.
fn field(owner: &str, constructor: &str, name: &str, kind: &str, value: &str) -> Vec<Edit> {
    vec![
        prepend(owner, &format!("pub(crate) {name}: {kind},")),
        replace(constructor, "Ok(Self {", &format!("$0 {name}: {value},")),
    ]
}

/// Makes each `block` in a list of `owner` a unit. `call` builds one from the `VarBuilder` expression `vb`.
fn units(owner: &str, constructor: &str, block: &str, call: &str, vb: &str) -> Vec<Edit> {
    vec![
        replace(owner, &format!("Vec<{block}>"), &format!("Vec<candle_zero::Unit<{block}>>")),
        replace(constructor, call, &format!("candle_zero::Unit::new({vb}, |vb| {})", call.replace(vb, "vb"))),
    ]
}

fn decoder_layers(call: &str, vb: &str) -> Vec<Edit> {
    units("Model", "Model::new", "DecoderLayer", call, vb)
}

const NEW_LAYER: &str = "DecoderLayer::new(rotary_emb.clone(), cfg, vb_l.pp(layer_idx))";
const LAYER_VB: &str = "vb_l.pp(layer_idx)";

/// In an engine, a layer that holds a bare weight hands its work to `layer`, which gathers it.
fn gathered(owner: &str, constructor: &str, input: &str, kind: &str, layer: &str) -> Vec<Edit> {
    let value = format!("candle_zero::Engine::is_loading().then(|| {layer})");
    let shortcut = format!("if let Some(layer) = &self.sharded {{ return layer.forward({input}); }}");
    join([
        field(owner, constructor, "sharded", &format!("Option<{kind}>"), &value),
        vec![prepend(&format!("{owner}::forward"), &shortcut)],
    ])
}

/// Gives each attention layer its own window, which counts the query's own key and also holds for cached keys.
fn window(value: &str) -> Vec<Edit> {
    let limited = "softmax_last_dim(&crate::training::within_window(attn_weights, self.window)?)";
    join([
        field("Attention", "Attention::new", "window", "Option<usize>", value),
        vec![replace("Attention::forward", "softmax_last_dim(&attn_weights)", limited)],
    ])
}

/// For a window that depends on the layer's number.
fn window_by_layer(condition: &str, size: &str) -> Vec<Edit> {
    let set = format!("$0; if {condition} {{ layers[layer_idx].self_attn.window = {size}; }}");
    join([window("None"), vec![replace("Model::new", "layers.push(layer)", &set)]])
}

/// In bf16, positions past 256 would share their angles.
fn angles_in_f32() -> Vec<Edit> {
    let table = |call| replace("RotaryEmbedding::new", call, "$0.to_dtype(table_dtype)?");
    vec![
        prepend("RotaryEmbedding::new", "let (table_dtype, dtype) = (dtype, crate::training::at_least_f32(dtype));"),
        table("freqs.sin()?"),
        table("freqs.cos()?"),
    ]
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
        vec![replace("Attention::forward", "flash_attn(&q, &k, &v, softmax_scale, q_len > 1)", fused)],
    ])
}

fn qwen2() -> Vec<Edit> {
    let is_untied = "if candle_zero::Engine::is_loading() { !cfg.tie_word_embeddings } else { $0 }";
    join([
        decoder_layers(NEW_LAYER, LAYER_VB),
        window_by_layer("cfg.use_sliding_window && layer_idx >= cfg.max_window_layers", "Some(cfg.sliding_window)"),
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
        // Fused attention runs on the CPU too, and needs no mask.
        vec![
            replace("Qwen3Attention::forward", "if !on_cpu", "if true"),
            replace("Model::forward", "= self.device.is_cpu() && l > 1", "= false"),
        ],
    ])
}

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

/// candle's own op has the wrong gradient.
fn max_pool(item: &str, arguments: &str) -> Edit {
    let pool = format!(".apply(&|xs: &candle::Tensor| candle_nn::ops::max_pool2d(xs, {arguments}))");
    replace(item, &format!(".max_pool2d_with_stride({arguments})"), &pool)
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

fn phi3() -> Vec<Edit> {
    join([decoder_layers(NEW_LAYER, LAYER_VB), window("None"), angles_in_f32()])
}

fn gemma() -> Vec<Edit> {
    let (norm, forward) = ("crate::training::gemma::Norm", "Attention::forward");
    let fused = "candle_nn::attention::fused(&q, &k, &v, self.scale as f32, true, self.window)";
    join([
        gathered(
            "RmsNorm",
            "RmsNorm::new",
            "x",
            &format!("candle_zero::Unit<{norm}>"),
            &format!("{norm}::new(&weight, eps)"),
        ),
        field("Attention", "Attention::new", "scale", "f64", "(cfg.query_pre_attn_scalar as f64).powf(-0.5)"),
        angles_in_f32(),
        vec![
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
        window_by_layer("layer_idx % 2 == 0", "cfg.sliding_window"),
        vec![replace("Model::new", "sliding_window: cfg.sliding_window", "sliding_window: None")],
    ])
}

fn gemma3() -> Vec<Edit> {
    let call =
        "DecoderLayer::new(use_flash_attn, cfg, vb_l.pp(layer_idx), sliding_window.then_some(cfg.sliding_window),)";
    join([gemma(), decoder_layers(call, LAYER_VB), window("sliding_window")])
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
            prepend("Linear", "sharded: Option<candle_nn::Linear>,"),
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
