//! Transformers of images.

use super::super::{join, Edits};
use super::{added_to_each_row, constant, derived, exact_gelu, nearest, with_sizes};
use crate::edit::{body, prepend, replace, replace_each, Edit};

pub fn all() -> Edits {
    vec![
        ("models/beit.rs", beit()),
        ("models/dinov2.rs", dinov2()),
        ("models/dinov2reg4.rs", dinov2reg4()),
        ("models/eva2.rs", eva2()),
        ("models/hiera.rs", hiera()),
        ("models/segformer.rs", segformer()),
        (
            "models/depth_anything_v2.rs",
            join([
                nearest("FeatureFusionBlock::forward", "interpolate2d"),
                nearest("DPTHead::forward", "interpolate2d"),
            ]),
        ),
        ("models/segment_anything/image_encoder.rs", sam_encoder()),
        ("models/segment_anything/prompt_encoder.rs", vec![constant("PositionEmbeddingRandom::new", SAM_FREQUENCIES)]),
        ("models/segment_anything/sam.rs", nearest("Sam::forward", "upsample_nearest2d")),
        ("models/segment_anything/tiny_vit.rs", tiny_vit()),
    ]
}

const DINO_TOKENS: &str = "DinoVisionTransformer::prepare_tokens_with_mask";
const SAM_FREQUENCIES: &str = r#"vb.get((2, num_pos_feats), "positional_encoding_gaussian_matrix")?"#;

/// Upstream puts one learnt token before a whole batch, which fails if that has several images.
fn before_each_row(function: &str, token: &str) -> Edit {
    replace(function, &format!("&self.{token}"), "$0.repeat((xs.dim(0)?, 1, 1))?")
}

fn beit() -> Vec<Edit> {
    let biased = "q.matmul(&k.t()?)?.broadcast_add(&self._get_rel_pos_bias()?)";
    vec![
        before_each_row("BeitVisionTransformer::prepare_tokens_with_mask", "cls_token"),
        replace("Attention::forward", "&q.matmul(&k.t()?)? + self._get_rel_pos_bias()", biased),
    ]
}

fn dinov2() -> Vec<Edit> {
    let new = "DinoVisionTransformer::new";
    let signature = "with_sizes(vb: VarBuilder, depth: usize, embed_dim: usize, num_heads: usize, image_size: usize, \
                     classes: usize) -> Result<Self>";
    vec![
        with_sizes(new, "Self::with_sizes(vb, depth, embed_dim, num_heads, IMG_SIZE, NUM_CLASSES)", signature),
        replace(new, "IMG_SIZE", "image_size"),
        replace(new, "NUM_CLASSES", "classes"),
        exact_gelu(),
        replace_each("", "1e-5", "1e-6"),
        // Upstream's `w` is the height.
        body(
            "DinoVisionTransformer::interpolate_pos_encoding",
            "crate::training::media::bicubic_positions(&self.pos_embed, w / PATCH_SIZE, h / PATCH_SIZE)",
        ),
        before_each_row(DINO_TOKENS, "cls_token"),
        added_to_each_row(DINO_TOKENS, "&xs", "&self.interpolate_pos_encoding(&xs, w, h)?"),
    ]
}

fn dinov2reg4() -> Vec<Edit> {
    vec![
        before_each_row(DINO_TOKENS, "cls_token"),
        before_each_row(DINO_TOKENS, "reg_token"),
        added_to_each_row(DINO_TOKENS, "&xs", "&self.interpolate_pos_encoding(&xs, w, h)?"),
    ]
}

fn eva2() -> Vec<Edit> {
    let tokens = "EVA2VisionTransformer::prepare_tokens_with_mask";
    vec![
        constant("EVA2VisionTransformer::new", r#"vb.get((patch_embed.num_patches, 128), "rot_pos_embed")?"#),
        before_each_row(tokens, "cls_token"),
        added_to_each_row(tokens, "&xs", "&self.interpolate_pos_encoding(&xs, w, h, 1)?"),
    ]
}

/// Upstream drops the batch's axis for the products, which mixes up the images if there are several.
fn hiera() -> Vec<Edit> {
    vec![
        replace_each("hiera_attention", ".squeeze(0)", ".flatten_to(1)"),
        replace("hiera_attention", ".unsqueeze(0)", ".reshape((b, heads, num_windows, (), head_dim))"),
    ]
}

fn segformer() -> Vec<Edit> {
    let (new, forward) = ("SegformerDecodeHead::new", "SegformerDecodeHead::forward");
    vec![
        prepend(forward, "use crate::training::media::Resize;"),
        replace(forward, ".upsample_nearest2d(", ".bilinear("),
        // transformers leaves every norm at PyTorch's default, whatever the configuration says.
        replace_each("", "config.layer_norm_eps", "1e-5"),
        replace(new, "let classifier = conv2d_no_bias(", "let classifier = candle_nn::conv2d("),
    ]
}

fn sam_encoder() -> Vec<Edit> {
    vec![
        // Its CPU kernel has no backward, which would leave the queries and keys with none of their gradient.
        replace("", "attn.device().is_cpu()", "$0 && !attn.track_op()"),
        added_to_each_row("ImageEncoderViT::forward", "xs", "pos_embed"),
    ]
}

fn tiny_vit() -> Vec<Edit> {
    let biases = "attention_biases.index_select(&idxs, 1)?.reshape(((), points.len(), points.len()))?";
    let signature = "with_sizes(image_size: usize, embed_dims: &[usize], depths: &[usize], num_heads: &[usize], \
                     window_sizes: &[usize], vb: VarBuilder) -> Result<Self>";
    join([
        derived("Attention", "ab", &["attention_biases", "idxs", "points"], biases),
        vec![
            with_sizes(
                "TinyViT::new",
                "Self::with_sizes(IMG_SIZE, embed_dims, depths, num_heads, window_sizes, vb)",
                signature,
            ),
            replace("TinyViT::new", "IMG_SIZE", "image_size"),
            replace("TinyViT::forward", "(b, 64, 64, c)", "(b, xs.dim(1)?.isqrt(), (), c)"),
        ],
    ])
}
