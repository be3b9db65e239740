//! Decoders of attention and dense feed-forward layers.

use super::{contiguous_values, readable_config, tie, typed_like, window};
use crate::edit::{prepend, replace, Edit};
use crate::edits::{angles_in_f32, field, gathered, join, Edits};

pub fn all() -> Edits {
    vec![
        ("models/bigcode.rs", bigcode()),
        ("models/blip_text.rs", blip_text()),
        ("models/chatglm.rs", join([angles_in_f32(), vec![readable_config(), fill_of_any_type()]])),
        ("models/codegeex4_9b.rs", angles_in_f32()),
        ("models/falcon.rs", falcon()),
        ("models/gemma.rs", angles_in_f32()),
        ("models/gemma4/text.rs", gemma4()),
        ("models/glm4.rs", angles_in_f32()),
        ("models/glm4_new.rs", glm4_new()),
        ("models/granite.rs", granite()),
        ("models/granitemoehybrid.rs", vec![tie("GraniteMoeHybrid::load", r#""model.embed_tokens"))?;"#, "wte")]),
        ("models/helium.rs", vec![replace("Attention::new", r#"bias, vb.pp("o_proj")"#, r#"false, vb.pp("o_proj")"#)]),
        ("models/llama2_c.rs", llama2_c()),
        ("models/marian.rs", marian()),
        ("models/mpt.rs", mpt()),
        ("models/olmo.rs", angles_in_f32()),
        ("models/olmo2.rs", angles_in_f32()),
        ("models/phi.rs", phi()),
        ("models/stable_lm.rs", angles_in_f32()),
        ("models/starcoder2.rs", starcoder2()),
        ("models/yi.rs", yi()),
    ]
}

fn fill_of_any_type() -> Edit {
    typed_like("masked_fill", "Tensor::new(on_true, on_false.device())?", "on_false")
}

/// The mask is made in f32.
fn add_mask_of_any_type(item: &str, scores: &str, mask: &str) -> Edit {
    let sum = format!("{scores}.broadcast_add(&{mask}.to_dtype({scores}.dtype())?)");
    replace(item, &format!("{scores}.broadcast_add({mask})"), &sum)
}

fn bigcode() -> Vec<Edit> {
    vec![
        readable_config(),
        replace("Attention::attn", "query.dtype() != DType::F32", "false"),
        typed_like("Attention::attn", "Tensor::new(f32::NEG_INFINITY, query.device())?", "query"),
        // Without `multi_query`, the heads are an axis of their own.
        replace("Attention::forward", "dims.push(self.embed_dim)", "dims.push(self.num_heads)"),
        replace(
            "Attention::attn",
            "query.dims4()?; let query = query.reshape((b_sz, query_len * self.num_heads,",
            "query.dims4()?; let query = query.reshape((b_sz * self.num_heads, query_len,",
        ),
    ]
}

fn blip_text() -> Vec<Edit> {
    let sum = "embeddings.broadcast_add(&position_embeddings)";
    vec![
        replace("TextEmbeddings::forward", "(embeddings + position_embeddings)", sum),
        add_mask_of_any_type("TextSelfAttention::forward", "attention_scores", "mask"),
    ]
}

fn falcon() -> Vec<Edit> {
    let (forward, tables) = ("FalconAttention::forward", "FalconRotaryEmbedding::cos_sin");
    let for_each_head = |part: &str| {
        let old = format!("{part}.broadcast_as((b_sz * self.num_heads, all_len, head_dim))?");
        let new = format!("crate::utils::repeat_kv({part}.unsqueeze(1)?, self.num_heads)?.flatten_to(1)?");
        replace(forward, &old, &new)
    };
    vec![
        replace("FalconMlp::forward", ".gelu()", ".gelu_erf()"),
        prepend(tables, "let (table_dtype, dtype) = (dtype, crate::training::at_least_f32(dtype));"),
        replace(tables, "emb.cos()?", "$0.to_dtype(table_dtype)?"),
        replace(tables, "emb.sin()?", "$0.to_dtype(table_dtype)?"),
        replace(
            "FalconAttention::load",
            "cfg.n_head_kv.unwrap_or(1)",
            "if cfg.multi_query { 1 } else { cfg.num_attention_heads }",
        ),
        for_each_head("key"),
        for_each_head("value"),
        // Every row has the same mask, and the scores have the rows and the heads on one axis.
        replace(forward, "mask.squeeze(1)?", "mask.get(0)?"),
    ]
}

fn gemma4() -> Vec<Edit> {
    let (forward, norm) = ("Attention::forward", "candle_nn::RmsNorm::new(weight.clone(), eps)");
    let fused = "candle_nn::attention::fused(&q, &k, &v, 1.0, mask.is_some(), mask.and(self.window))";
    let scalar = "crate::training::gemma4::layer_scalar(&vb)?";
    join([
        angles_in_f32(),
        gathered("RmsNorm", "RmsNorm::new", "x", "candle_nn::RmsNorm", norm),
        field("Attention", "Attention::new", "window", "Option<usize>", "is_sliding.then_some(cfg.sliding_window)"),
        field("DecoderLayer", "DecoderLayer::new", "scalar", "Tensor", scalar),
        vec![
            replace("RmsNorm::forward", "(&self.weight + 1.0)?", "self.weight"),
            // The norms of the queries and keys set the scale of the scores.
            replace(forward, "1f64 / f64::sqrt(self.head_dim as f64)", "1f64"),
            replace(forward, "flash_attn(&q, &k, &v, scale, mask.is_some())", fused),
            replace("prepare_decoder_attention_mask", "j + sliding_window < i", "j + sliding_window <= i"),
            replace("DecoderLayer::forward", "residual + xs", "($0)?.broadcast_mul(&self.scalar)"),
            replace("TextModel::new", "cfg.rope_theta", "crate::training::gemma4::global_rope_theta(cfg)"),
            prepend("TextModel::new", "crate::training::gemma4::refuse_other_parts(&vb)?;"),
        ],
    ])
}

fn glm4_new() -> Vec<Edit> {
    let of_every_row = |range: &str| {
        let old = format!("xs.i((0, .., .., {range}))?.unsqueeze(0)?");
        replace("RotaryEmbedding::apply", &old, &format!("xs.i((.., .., .., {range}))?"))
    };
    join([angles_in_f32(), vec![of_every_row("..self.rotary_dim"), of_every_row("self.rotary_dim..")]])
}

/// The fields are those that `Granite::set_multipliers` sets.
fn granite() -> Vec<Edit> {
    let (attention, scale) = ("CausalSelfAttention", "((cfg.hidden_size / cfg.num_attention_heads) as f64).powf(-0.5)");
    let forward = format!("{attention}::forward");
    let scaled = |item, call, by: &str| replace(item, call, &format!("$0.affine(self.{by}, 0.0)?"));
    join([
        field(attention, &format!("{attention}::load"), "scale", "f64", scale),
        field("Block", "Block::load", "residual_scale", "f64", "1.0"),
        field("Granite", "Granite::load", "embedding_scale", "f64", "1.0"),
        field("Granite", "Granite::load", "logit_scale", "f64", "1.0"),
        vec![
            replace(&forward, "1f32 / (self.head_dim as f32).sqrt()", "self.scale as f32"),
            replace(&forward, "/ (self.head_dim as f64).sqrt()", "* self.scale"),
            scaled("Block::forward", "block_idx, cache)?", "residual_scale"),
            scaled("Block::forward", "self.rms_2.forward(&x)?)?", "residual_scale"),
            scaled("Granite::forward", "self.wte.forward(x)?", "embedding_scale"),
            scaled("Granite::forward", "self.lm_head.forward(&x)?", "logit_scale"),
        ],
    ])
}

fn llama2_c() -> Vec<Edit> {
    let table = |code| typed_like("CausalSelfAttention::apply_rotary_emb", code, "x");
    vec![readable_config(), fill_of_any_type(), table("cos.unsqueeze(1)?"), table("sin.unsqueeze(1)?")]
}

fn marian() -> Vec<Edit> {
    let sinusoids = "SinusoidalPositionalEmbedding::new";
    let bias = r#"vb.get((1, target_vocab_size), "final_logits_bias")?"#;
    vec![
        replace("EncoderLayer::new", "Attention::new(cfg, true,", "Attention::new(cfg, false,"),
        replace("MTModel::new", bias, "crate::training::buffer($0)"),
        replace(sinusoids, "vb.dtype()", "crate::training::at_least_f32($0)"),
        typed_like(sinusoids, ".contiguous()?", "vb"),
        add_mask_of_any_type("Attention::forward", "attn_weights", "attn_mask"),
    ]
}

fn mpt() -> Vec<Edit> {
    let forward = "GroupedQueryAttention::forward";
    vec![
        readable_config(),
        tie("Model::new", r#"vb.pp("wte"))?;"#, "wte"),
        // The bias grows with the row's length, and would round narrow scores away.
        replace(forward, ".broadcast_add(&attn_bias)", ".to_dtype(DType::F32)?$0"),
        typed_like(forward, "softmax_last_dim(&attn_weights)?", "value"),
    ]
}

fn phi() -> Vec<Edit> {
    let table = |name| {
        typed_like(
            "RotaryEmbedding::apply_rotary_emb",
            &format!("self.{name}.narrow(0, seqlen_offset, seq_len)?"),
            "xs",
        )
    };
    vec![norm_by_head("query_states"), norm_by_head("key_states"), table("cos"), table("sin")]
}

fn norm_by_head(states: &str) -> Edit {
    let by_head = format!("{states}.reshape((b_size, seq_len, (), self.head_dim))?.apply(ln)");
    replace("Attention::forward", &format!("{states}.apply(ln)"), &by_head)
}

fn starcoder2() -> Vec<Edit> {
    join([
        angles_in_f32(),
        window("Attention", "attn_weights", "cfg.sliding_window"),
        vec![
            replace("Model::prepare_decoder_attention_mask", "|| j + sliding_window < i", ""),
            contiguous_values("Attention::forward", "value_states"),
        ],
    ])
}

fn yi() -> Vec<Edit> {
    let theta = replace("RotaryEmbedding::new", "10000f32", "(cfg.rope_theta as f32)");
    join([angles_in_f32(), vec![readable_config(), theta, contiguous_values("Attention::forward", "value_states")]])
}
