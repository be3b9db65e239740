//! Decoders that carry a state, or convolve, along the tokens.

use super::{contiguous_values, window};
use crate::edit::{prepend, replace, Edit};
use crate::edits::{angles_in_f32, field, join, Edits};

pub fn all() -> Edits {
    vec![
        ("models/based.rs", based()),
        ("models/lfm2.rs", lfm2()),
        (
            "models/mamba.rs",
            vec![replace("MambaBlock::forward", "let b = b.broadcast_as", "let b = b.unsqueeze(1)?.broadcast_as")],
        ),
        ("models/mamba2.rs", mamba2()),
        ("models/recurrent_gemma.rs", recurrent_gemma()),
        ("models/rwkv_v7.rs", join([rwkv_v7_layers(), rwkv_v7_tables()])),
    ]
}

/// A prompt starts from zeros. The earlier state has one row only, and would keep the earlier step's graph alive.
fn based() -> Vec<Edit> {
    let fresh = replace("BasedConv::forward", "Tensor::cat(&[&self.state, &xs], 2)", "xs.pad_with_zeros(2, 3 - k, 0)");
    join([angles_in_f32(), vec![fresh, contiguous_values("SlidingWindowAttention::forward", "v")]])
}

fn lfm2() -> Vec<Edit> {
    let biased = |outputs: &str| {
        let new = format!("crate::models::with_tracing::linear_b(hidden_size, {outputs}, cfg.conv_bias,");
        replace("ShortConv::new", &format!("linear(hidden_size, {outputs},"), &new)
    };
    let bias = r#"cfg.conv_bias.then(|| vb.get(hidden_size, "conv.bias")).transpose()?"#;
    let add = "let conv_out = self.bias.iter().try_fold(conv_out, |xs, bias| xs.broadcast_add(&bias.unsqueeze(1)?))?;";
    join([
        field("ShortConv", "ShortConv::new", "bias", "Option<Tensor>", bias),
        vec![
            biased("3 * hidden_size"),
            biased("hidden_size"),
            replace("ShortConv::forward", "let conv_out = (c * &conv_out)?;", &format!("{add} $0")),
        ],
    ])
}

fn mamba2() -> Vec<Edit> {
    let by_group = |item| replace(item, "self.norm.forward(&y)", "crate::training::mamba2::norm_by_group(self, &y)");
    let layer = "candle_nn::Conv1d::new(self.conv1d_weight.clone(), None, \
                 candle_nn::Conv1dConfig { groups: self.d_xbc, ..Default::default() })";
    vec![
        by_group("Mamba2Block::forward"),
        by_group("Mamba2Block::forward_prefill"),
        // With groups the weight is read apart from its layer, so it has to stay gathered.
        replace("Mamba2Block::new", r#"vb.pp("norm"))?;"#, "$0 if ngroups > 1 { norm.weight(); }"),
        // On the CPU, candle's own op has the wrong gradient for a batch.
        replace(
            "Mamba2Block::forward_prefill",
            ".conv1d(&self.conv1d_weight, 0, 1, 1, self.d_xbc)",
            &format!(".apply(&{layer})"),
        ),
    ]
}

fn recurrent_gemma() -> Vec<Edit> {
    join([
        angles_in_f32(),
        window("SdpaAttention", "att", "Some(cfg.attention_window_size)"),
        vec![
            replace(
                "Rglru::forward",
                "(1.0 - a_square)?.sqrt()",
                "crate::training::recurrent_gemma::sqrt_with_bounded_slope(&(1.0 - a_square)?)",
            ),
            replace(
                "Model::forward",
                "(self.hidden_size as f64).sqrt()",
                "crate::training::recurrent_gemma::embedding_scale(self.hidden_size)?",
            ),
        ],
    ])
}

/// Upstream keeps a transposed copy of each large matrix. A layer needs no copy, and is sharded.
fn rwkv_v7_layers() -> Vec<Edit> {
    let layer = |owner: &str, name: &str, shape: &str, stored: &str| {
        let load = format!(r#"vb.get({shape}, "{stored}.weight")?"#);
        vec![
            replace(owner, &format!("{name}: Tensor"), &format!("{name}: candle_nn::Linear")),
            replace(
                &format!("{owner}::new"),
                &format!("{load}.t()?.contiguous()?"),
                &format!("candle_nn::Linear::new({load}, None)"),
            ),
        ]
    };
    let on_vector = |owner: &str, name: &str, shape: &str, stored: &str, input: &str| {
        let (old, new) =
            (format!("mm!({input}, &self.{name})"), format!("{input}.unsqueeze(0)?.apply(&self.{name})?.squeeze(0)?"));
        join([layer(owner, name, shape, stored), vec![replace(&format!("{owner}::forward"), &old, &new)]])
    };
    let head = |item| replace(item, ".matmul(&self.head_t)", ".apply(&self.head_t)");
    join([
        on_vector("TimeMix", "receptance_t", "(c, c)", "receptance", "xr"),
        on_vector("TimeMix", "key_t", "(c, c)", "key", "xk"),
        on_vector("TimeMix", "value_t", "(c, c)", "value", "xv"),
        on_vector("TimeMix", "output_t", "(c, c)", "output", "(out * g)?"),
        on_vector("ChannelMix", "key_t", "(dim_ffn, c)", "key", "k"),
        on_vector("ChannelMix", "value_t", "(c, dim_ffn)", "value", "k"),
        on_vector("DeaAttention", "qq_weight", "(256, c)", "qq", "x"),
        layer("Model", "head_t", "(cfg.vocab_size, c)", "head"),
        vec![head("Model::forward"), head("Model::forward_seq")],
    ])
}

/// Versions 7a and 7b add a projection of the embeddings to some tables as they load. In an engine, it is added to
/// the rows that are looked up.
fn rwkv_v7_tables() -> Vec<Edit> {
    let kind = "crate::training::rwkv_v7::Addend";
    let add = |part: &str| {
        let lookup = format!("self.{part}_emb.index_select(&ctx_tensor, 0)?");
        replace("DeaAttention::forward", &lookup, &format!("self.{part}_addend.add_to($0, &all_token_ids)?"))
    };
    join([
        field("DeaAttention", "DeaAttention::new", "k_addend", kind, "Default::default()"),
        field("DeaAttention", "DeaAttention::new", "v_addend", kind, "Default::default()"),
        vec![
            prepend("DeepEmbed", &format!("pub(crate) addend: {kind},")),
            replace("ChannelMix::new", "Some(DeepEmbed {", "$0 addend: Default::default(),"),
            replace(
                "ChannelMix::forward",
                "de.s_emb.i(token_id)?",
                "de.addend.add_to($0.unsqueeze(0)?, &token_ids[..1])?",
            ),
            add("k"),
            add("v"),
            replace(
                "Model::new",
                "if cfg.version == ModelVersion::V7a",
                "if candle_zero::Engine::is_loading() { model.load_addends(&vb_b)? } else $0",
            ),
        ],
    ])
}
