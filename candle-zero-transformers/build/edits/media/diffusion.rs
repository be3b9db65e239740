//! Denoisers, with their autoencoders and text encoders.

use super::super::{field, join, Edits};
use super::{constant, nearest, readable, with_sizes};
use crate::edit::{replace, Edit};

pub fn all() -> Edits {
    let upsampler = |owner: &str| nearest(&format!("{owner}::forward"), "upsample_nearest2d");
    vec![
        ("models/flux/autoencoder.rs", join([readable(&["Config"]), upsampler("Upsample")])),
        ("models/flux/model.rs", readable(&["Config"])),
        ("models/mmdit/embedding.rs", mmdit_embeddings()),
        ("models/mmdit/model.rs", readable(&["Config"])),
        ("models/stable_diffusion/clip.rs", text_encoder()),
        ("models/stable_diffusion/unet_2d.rs", readable(&["BlockConfig", "UNet2DConditionModelConfig"])),
        ("models/stable_diffusion/unet_2d_blocks.rs", upsampler("Upsample2D")),
        ("models/stable_diffusion/vae.rs", readable(&["AutoEncoderKLConfig"])),
        ("models/wuerstchen/diffnext.rs", diffnext()),
        ("models/wuerstchen/paella_vq.rs", paella()),
        ("models/z_image/vae.rs", upsampler("Upsample2D")),
    ]
}

fn mmdit_embeddings() -> Vec<Edit> {
    let positions = r#"vb.get((1, pos_embed_max_size * pos_embed_max_size, hidden_size), "pos_embed",)?"#;
    join([
        field("TimestepEmbedder", "TimestepEmbedder::new", "dtype", "DType", "vb.dtype()"),
        vec![
            // Upstream runs in f16 only.
            replace("TimestepEmbedder::timestep_embedding", "embedding.to_dtype(candle::DType::F16)", "Ok(embedding)"),
            replace("TimestepEmbedder::forward", "&t_freq", "$0.to_dtype(self.dtype)?"),
            constant("PositionEmbedder::new", positions),
        ],
    ])
}

fn text_encoder() -> Vec<Edit> {
    // The scores' second axis is the heads, so upstream's mask fails for most batches.
    let mask = replace(
        "ClipTextTransformer::build_causal_attention_mask",
        "(bsz, seq_len, seq_len)",
        "(bsz, 1, seq_len, seq_len)",
    );
    join([readable(&["Config", "Activation"]), vec![mask]])
}

fn diffnext() -> Vec<Edit> {
    let new = "WDiffNeXt::new";
    let (widths, depths, heads) = ("[320, 640, 1280, 1280]", "[4, 4, 14, 4]", "[1, 10, 20, 20]");
    let call = format!(
        "Self::with_sizes({widths}, {depths}, {heads}, c_in, c_out, c_r, c_cond, clip_embd, patch_size, \
         use_flash_attn, vb)"
    );
    let signature = "with_sizes(widths: [usize; 4], depths: [usize; 4], heads: [usize; 4], c_in: usize, c_out: usize, \
                     c_r: usize, c_cond: usize, clip_embd: usize, patch_size: usize, use_flash_attn: bool, \
                     vb: VarBuilder) -> Result<Self>";
    join([
        vec![
            with_sizes(new, &call, signature),
            replace(new, &format!("const C_HIDDEN: [usize; 4] = {widths}"), "let C_HIDDEN = widths"),
            replace(new, &format!("const BLOCKS: [usize; 4] = {depths}"), "let BLOCKS = depths"),
            replace(new, &format!("const NHEAD: [usize; 4] = {heads}"), "let NHEAD = heads"),
        ],
        nearest("WDiffNeXt::forward", "interpolate2d"),
    ])
}

fn paella() -> Vec<Edit> {
    let (new, forward) = ("PaellaVQ::new", "MixingResidualBlock::forward");
    let modulated = |scale: usize, shift: usize| {
        let tracked = format!(".broadcast_mul(&(&mods[{scale}] + 1.)?)?.broadcast_add(&mods[{shift}])");
        replace(forward, &format!(".affine(1. + mods[{scale}] as f64, mods[{shift}] as f64)"), &tracked)
    };
    let gated =
        |gate: usize| replace(forward, &format!("* mods[{gate}] as f64"), &format!(".broadcast_mul(&mods[{gate}])"));
    vec![
        with_sizes(
            new,
            "Self::with_sizes(384, 12, vb)",
            "with_sizes(width: usize, bottleneck_blocks: usize, vb: VarBuilder) -> Result<Self>",
        ),
        replace(new, "const EMBED_DIM: usize = 384", "let EMBED_DIM = width"),
        replace(new, "const BOTTLENECK_BLOCKS: usize = 12", "let BOTTLENECK_BLOCKS = bottleneck_blocks"),
        replace(new, "const C_LEVELS", "let C_LEVELS"),
        // Upstream takes each block's six learnt factors to the host as it loads.
        replace("MixingResidualBlock", "Vec<f32>", "Tensor"),
        replace("MixingResidualBlock::new", ".to_vec1::<f32>()?", ""),
        replace(forward, "&self.gammas", "self.gammas.chunk(6, 0)?"),
        modulated(0, 1),
        gated(2),
        modulated(3, 4),
        gated(5),
    ]
}
