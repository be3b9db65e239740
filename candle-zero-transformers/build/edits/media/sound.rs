//! Models of speech, and codecs.

use super::super::{join, Edits};
use super::{constant, derived, exact_gelu, readable, with_sizes, IN_ENGINE};
use crate::edit::{prepend, replace, replace_each, Edit};

pub fn all() -> Edits {
    vec![
        ("models/csm.rs", csm()),
        ("models/dac.rs", dac()),
        ("models/encodec.rs", encodec()),
        ("models/mimi/conv.rs", mimi_convolutions()),
        ("models/mimi/quantization.rs", mimi_codebook()),
        // The position would go on growing from clip to clip, until it is past the table of angles.
        ("models/mimi/transformer.rs", vec![prepend("StreamingMultiheadAttention::reset_kv_cache", "self.pos = 0;")]),
        ("models/parler_tts.rs", parler_tts()),
        ("models/snac.rs", snac()),
        ("models/voxtral/model.rs", voxtral()),
        ("models/whisper/model.rs", whisper()),
    ]
}

const LENGTHS: &str = "let norm_v = weight_v.sqr()?.sum_keepdim((1, 2))?.sqrt()?;";
const NORMED: &str = "weight_v.broadcast_mul(&weight_g)?.broadcast_div(&norm_v)?";

/// Leaves weight normalisation to the layers, which in an engine apply it in each forward.
fn weight_norm() -> Vec<Edit> {
    let layer = |function: &str, layer: &str, bias: &str| {
        let normed = format!("{layer}::with_weight_norm(weight_g, weight_v, {bias}, config)");
        replace(function, &format!("Ok({layer}::new(weight, {bias}, config))"), &normed)
    };
    vec![
        replace_each("", &format!("{LENGTHS} let weight = {NORMED};"), ""),
        layer("conv1d_weight_norm", "Conv1d", "Some(bias)"),
        layer("conv1d_weight_norm_no_bias", "Conv1d", "None"),
        layer("conv_transpose1d_weight_norm", "ConvTranspose1d", "bias"),
    ]
}

fn csm() -> Vec<Edit> {
    let [backbone, decoder] =
        ["backbone", "decoder"].map(|part| format!("LlamaConfig::from_flavor(cfg.{part}_flavor)"));
    let signature =
        "with_sizes(cfg: &Config, backbone: LlamaConfig, decoder: LlamaConfig, vb: VarBuilder) -> Result<Self>";
    join([
        readable(&["LlamaConfig"]),
        vec![
            with_sizes("Model::new", &format!("Self::with_sizes(cfg, {backbone}, {decoder}, vb)"), signature),
            replace("Model::new", &backbone, "backbone"),
            replace("Model::new", &decoder, "decoder"),
        ],
    ])
}

fn dac() -> Vec<Edit> {
    let signature = "with_sizes(cfg: &Config, encoder_width: usize, decoder_width: usize, strides: &[usize], \
                     vb: VarBuilder) -> Result<Self>";
    vec![
        with_sizes("Model::new", "Self::with_sizes(cfg, 64, 1536, &[2, 4, 8, 8], vb)", signature),
        replace("Model::new", "64, &[2, 4, 8, 8]", "encoder_width, strides"),
        replace(
            "Model::new",
            "1536, &[8, 8, 4, 2]",
            "decoder_width, &strides.iter().rev().copied().collect::<Vec<_>>()",
        ),
    ]
}

fn encodec() -> Vec<Edit> {
    let loads = [
        r#"vb.get(1, "inited")?"#,
        r#"vb.get(cfg.codebook_size, "cluster_size")?"#,
        r#"vb.get(e_shape, "embed")?"#,
        r#"vb.get(e_shape, "embed_avg")?"#,
    ];
    join([
        weight_norm(),
        loads.map(|load| constant("EuclideanCodebook::new", load)).into(),
        derived("EuclideanCodebook", "c2", &["embed"], "((&embed * &embed)?.sum(D::Minus1)? / 2.0)?"),
    ])
}

fn mimi_convolutions() -> Vec<Edit> {
    let (plain, transposed) = ("conv1d_weight_norm", "NormConvTranspose1d::new");
    let layer = |layer: &str, kernel: &str, bias: &str| {
        format!(
            "match magnitude {{
                Some(magnitude) => candle_nn::{layer}::with_weight_norm(magnitude, {kernel}, {bias}, config)?,
                None => candle_nn::{layer}::new({kernel}, {bias}, config),
            }}"
        )
    };
    let config = "let config = candle_nn::ConvTranspose1dConfig { stride, groups, ..Default::default() };";
    vec![
        prepend(plain, "let mut magnitude = None;"),
        prepend(transposed, "let mut magnitude = None;"),
        replace_each("", &format!("{LENGTHS} {NORMED}"), "magnitude = Some(weight_g); weight_v"),
        replace(plain, "Conv1d::new(weight, bias, config)", &layer("Conv1d", "weight", "bias")),
        // candle's own transposed convolution has no backward, and the layer has one.
        replace("NormConvTranspose1d", "ws: Tensor", "ws: candle_nn::ConvTranspose1d"),
        replace(transposed, "Ok(Self { ws", &format!("$0: {{ {config} {} }}", layer("ConvTranspose1d", "ws", "None"))),
        replace(
            "NormConvTranspose1d::forward",
            "Tensor::conv_transpose1d(xs, &self.ws, 0, 0, self.stride, 1, self.groups)",
            "xs.apply(&self.ws)",
        ),
        // Spreading a grouped kernel out is a computation with it.
        replace(transposed, "groups == out_c && in_c == out_c", &format!("$0 && !{IN_ENGINE}")),
    ]
}

fn mimi_codebook() -> Vec<Edit> {
    let (owner, new) = ("EuclideanCodebook", "EuclideanCodebook::new");
    let loads = [
        r#"vb.get(1, "initialized")?"#,
        r#"vb.get(codebook_size, "cluster_usage")?"#,
        r#"vb.get((codebook_size, dim), "embed_sum")?"#,
    ];
    let means = "{ let cluster_usage = cluster_usage.maximum(epsilon)?.unsqueeze(1)?; \
                 embedding_sum.broadcast_div(&cluster_usage)? }";
    let halves = "crate::training::media::Derived::new({ let means = embedding.clone(); \
                  move || means.get()?.sqr()?.sum(D::Minus1)? / 2.0 })?";
    let means_later = "{ let (cluster_usage, embedding_sum) = (cluster_usage.clone(), embedding_sum.clone()); \
                       crate::training::media::Derived::new(move || Ok($0))? }";
    join([
        loads.map(|load| constant(new, load)).into(),
        vec![
            replace(owner, "embedding: Tensor", "embedding: crate::training::media::Derived"),
            replace(owner, "c2: Tensor", "c2: crate::training::media::Derived"),
            replace(new, means, means_later),
            replace(new, "((&embedding * &embedding)?.sum(D::Minus1)? / 2.0)?", halves),
            replace("", "self.c2", "$0.get()?"),
        ],
        ["encode_slow", "encode", "decode"]
            .map(|method| replace_each(&format!("{owner}::{method}"), "self.embedding", "$0.get()?"))
            .into(),
    ])
}

fn parler_tts() -> Vec<Edit> {
    vec![
        constant(
            "Decoder::new",
            r#"vb_d.get((cfg.max_position_embeddings, cfg.hidden_size), "embed_positions.weights",)?"#,
        ),
        replace(
            "Decoder::forward",
            "inputs_embeds + embed_positions.unsqueeze(0)",
            "inputs_embeds.broadcast_add(&embed_positions)",
        ),
    ]
}

/// Upstream finds the shape of a grouped kernel by trying, and so cannot make a new one.
fn snac() -> Vec<Edit> {
    let grouped = replace_each(
        "",
        "vb.get((out_c, in_c, kernel_size), name)",
        "vb.get((out_c, in_c / config.groups, kernel_size), name)",
    );
    join([weight_norm(), vec![grouped]])
}

fn voxtral() -> Vec<Edit> {
    let positions = r#"vb.get((cfg.max_source_positions, embed_dim), "embed_positions.weight",)?"#;
    join([
        readable(&["VoxtralConfig", "VoxtralEncoderConfig"]),
        vec![constant("VoxtralEncoder::new", positions), exact_gelu()],
    ])
}

fn whisper() -> Vec<Edit> {
    let in_own_type = "$0.to_dtype(vb.dtype())?";
    vec![
        exact_gelu(),
        replace("AudioEncoder::load", "sinusoids(n_ctx, n_state, vb.device())?", in_own_type),
        replace("TextDecoder::load", "Tensor::from_vec(mask, (n_ctx, n_ctx), vb.device())?", in_own_type),
    ]
}
