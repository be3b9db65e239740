//! Models that join images with text.

use super::super::{field, join, Edits};
use super::{added_to_each_row, nearest, readable, IN_ENGINE};
use crate::edit::{prepend, replace, replace_each, Edit};

pub fn all() -> Edits {
    let engines_type = format!("if {IN_ENGINE} {{ vb.dtype() }} else {{ $0 }}");
    vec![
        ("models/chinese_clip/mod.rs", readable(&["ChineseClipConfig", "Activation"])),
        ("models/chinese_clip/text_model.rs", readable(&["ChineseClipTextConfig", "PositionEmbeddingType"])),
        ("models/chinese_clip/vision_model.rs", clip_tower("ChineseClipVisionConfig")),
        ("models/clip/mod.rs", readable(&["ClipConfig"])),
        ("models/clip/text_model.rs", readable(&["ClipTextConfig", "Activation"])),
        ("models/clip/vision_model.rs", clip_tower("ClipVisionConfig")),
        // The list ends with the pooled output, which is no layer's.
        ("models/llava/mod.rs", vec![replace("ClipVisionTower::forward", "result.len() as isize", "$0 - 1")]),
        ("models/mobileclip.rs", readable(&["MobileClipConfig"])),
        ("models/moondream.rs", moondream()),
        ("models/openclip/text_model.rs", readable(&["Config"])),
        ("models/paddleocr_vl/vision.rs", vec![prepend("PatchEmbedding::interpolate_pos_encoding", LEARNT_POSITIONS)]),
        ("models/paligemma.rs", vec![replace_each("", "crate::models::clip::div_l2_norm(&image_features)?", UNSCALED)]),
        // Upstream loads the vision tower in f32, and an engine has one type.
        ("models/pixtral/llava.rs", vec![replace_each("Model::new", "candle::DType::F32", &engines_type)]),
        ("models/qwen3_vl/config.rs", vec![replace("", "use crate::serde_default_fn;", IMPORT_MACRO)]),
        // A copy of a weight cannot be made while an engine loads. The layer makes one when it runs.
        ("models/qwen3_vl/conv3d_temporal_2.rs", vec![replace_each("Conv3dNoBias::new", ".contiguous()?", "")]),
        ("models/qwen3_vl/mod.rs", qwen3_vl()),
        ("models/qwen3_vl/text.rs", qwen3_vl_text()),
        ("models/siglip.rs", nearest("VisionEmbeddings::forward", "interpolate2d")),
        ("models/trocr.rs", trocr()),
    ]
}

const IMPORT_MACRO: &str = "use crate::models::deepseek2::default_fn as serde_default_fn;";

/// Gemma multiplies its inputs by the root of their width, which is meant for the text alone.
const UNSCALED: &str = "(&image_features / (image_features.dim(2)? as f64).sqrt())?";

/// Upstream resizes the table on the host, and keeps the result for later calls.
const LEARNT_POSITIONS: &str = "
    if self.position_embedding.track_op() {
        use crate::training::media::Resize;
        let grid = self.position_embedding.t()?.reshape((1, self.hidden_size, self.base_grid_size, ()))?;
        return grid.bilinear(target_h, target_w)?.flatten_from(2)?.t();
    }";

/// Upstream draws a class token that the weights lack, which would give each rank its own.
fn clip_tower(config: &str) -> Vec<Edit> {
    let required = replace("", r#".contains_tensor("class_embedding")"#, &format!("$0 || {IN_ENGINE}"));
    join([readable(&[config]), vec![required]])
}

fn moondream() -> Vec<Edit> {
    vec![
        replace("LinearPatchEmbedding::new", "vb: VarBuilder", "width: usize, $0"),
        replace("LinearPatchEmbedding::new", "1152", "width"),
        replace("VisionTransformer::new", "LinearPatchEmbedding::new(", "$0 cfg.embed_dim,"),
        added_to_each_row("VisionTransformer::forward", "&xs.apply(&self.patch_embed)?", "&self.pos_embed"),
    ]
}

fn qwen3_vl() -> Vec<Edit> {
    let clear = "$0 /// Forgets the keys and values of earlier calls.
                 pub fn clear_kv_cache(&self) { self.text.clear_kv_cache() }";
    vec![replace("Qwen3VLModel::forward", "seqlen <= 1", "seqlen > 1"), replace("", "impl Qwen3VLModel {", clear)]
}

fn qwen3_vl_text() -> Vec<Edit> {
    let clear = "$0 pub fn clear_kv_cache(&self) {
                     for layer in &self.layers {
                         layer.self_attn.kv_cache.lock().unwrap_or_else(std::sync::PoisonError::into_inner).reset()
                     }
                 }";
    vec![
        replace("", "impl Qwen3VLTextModel {", clear),
        // The backward of `scatter_add` gives no gradient to the rows that it adds to.
        replace(
            "Qwen3VLTextModel::deepstack_process",
            "scatter_add(&linear_index, &visual_embeds, 0)",
            "index_add(&position_per_rank, &visual_embeds.contiguous()?, 0)",
        ),
    ]
}

fn trocr() -> Vec<Edit> {
    let norm = r#"vb.contains_tensor("layernorm_embedding.weight")
                  .then(|| layer_norm(cfg.d_model, 1e-5, vb.pp("layernorm_embedding"))).transpose()?"#;
    join([
        field("TrOCRDecoder", "TrOCRDecoder::new", "embedding_norm", "Option<LayerNorm>", norm),
        vec![
            replace(
                "TrOCRDecoder::forward",
                "xs.broadcast_add(&embed_pos)?",
                "$0.apply(&self.embedding_norm.as_ref())?",
            ),
            replace_each("TrOCRAttention::load", "linear_no_bias(", "candle_nn::linear("),
            replace_each("TrOCRDecoderLayer::load", "linear_no_bias(", "candle_nn::linear("),
            // The causal mask is for the tokens, and fits the image's patches only while there is one token.
            replace("TrOCRDecoderLayer::forward", "Some(&encoder_attention_mask)", "None"),
        ],
    ])
}
