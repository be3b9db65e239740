//! Transformers of images.

use std::sync::Arc;

use candle_core::{Device, Module};
use candle_zero_nn::VarBuilder;
use candle_zero_transformers::models::segment_anything::*;
use candle_zero_transformers::models::*;

use super::*;

pub const CASES: &[Case] = &[
    model!("vit", |config, vb| vit::Model::new(&config, 3, vb), |model, at| model.forward(&two_images(8, at))),
    model!("segformer", |config, vb| segformer::ImageClassificationModel::new(&config, 3, vb), |model, at| model
        .forward(&two_images(8, at))),
    model!(
        "segformer.segments",
        |config, vb| segformer::SemanticSegmentationModel::new(&config, 3, vb),
        |model, at| { model.forward(&features(&[2, 3, 12, 20], at)) }
    ),
    // The image is not the size of the table of positions, which is then resized.
    model!("dinov2", |Any {}, vb| dinov2::DinoVisionTransformer::with_sizes(vb, 2, 8, 2, 42, 3), |model, at| model
        .forward(&features(&[2, 3, 28, 56], at))),
    model!("dinov2reg4", |Any {}, vb| dinov2reg4::DinoVisionTransformer::new(vb, 1, 4, 1), |model, at| model
        .forward(&image(518, at))),
    model!("beit", |Any {}, vb| beit::BeitVisionTransformer::new(vb, 1, 4, 2), |model, at| model
        .forward(&image(384, at))),
    model!("eva2", |Any {}, vb| eva2::EVA2VisionTransformer::new(vb, 1, 64, 1), |model, at| model
        .forward(&image(448, at))),
    model!("hiera", |config, vb| hiera::hiera(&config, 3, vb), |model, at| model.forward(&image(224, at))),
    model!("depth_anything_v2", |Any {}, vb| load_depth_anything(vb), |model, at| model.forward(&image(28, at))),
    model!("segment_anything", |Any {}, vb| load_sam(vb), |model, at| {
        let (images, prompts, masks) = &model;
        let (points, labels) = ((features(&[1, 2, 2], at) * 4.0)?, Tensor::new(&[[0f32, 1.0]], &Device::Cpu)?);
        let (sparse, dense) = prompts.forward(Some((&points, &labels)), None, Some(&features(&[1, 1, 12, 12], at)))?;
        let (_, blank) = prompts.forward(None, None, None)?;
        let (seen, positions) = (images.forward(&image(12, at))?, prompts.get_dense_pe()?);
        let (masks, quality) = masks.forward(&seen, &positions, &sparse, &(dense + blank)?, true)?;
        joined(&[masks, quality])
    }),
    model!(
        "segment_anything.tiny_vit",
        |Any {}, vb| tiny_vit::TinyViT::with_sizes(32, &[2, 4, 4], &[1, 1, 1], &[1, 2, 1], &[1, 3, 2], vb),
        |model, at| model.forward(&image(32, at))
    ),
];

fn load_depth_anything(vb: VarBuilder) -> Result<depth_anything_v2::DepthAnythingV2> {
    let backbone = dinov2::DinoVisionTransformer::with_sizes(vb.pp("pretrained"), 4, 4, 1, 28, 3)?;
    let config =
        depth_anything_v2::DepthAnythingV2Config::new([2, 3, 2, 3], 4, 4, false, false, vec![0, 1, 2, 3], 21, 2);
    depth_anything_v2::DepthAnythingV2::new(Arc::new(backbone), config, vb)
}

type Sam = (image_encoder::ImageEncoderViT, prompt_encoder::PromptEncoder, mask_decoder::MaskDecoder);

/// The parts of `sam::Sam`, which itself takes images of 1024 by 1024 only.
fn load_sam(vb: VarBuilder) -> Result<Sam> {
    Ok((
        image_encoder::ImageEncoderViT::new(12, 4, 3, 4, 2, 2, 16, true, true, true, 2, &[1], vb.pp("image_encoder"))?,
        prompt_encoder::PromptEncoder::new(16, (3, 3), (12, 12), 12, vb.pp("prompt_encoder"))?,
        mask_decoder::MaskDecoder::new(16, 1, 2, 8, vb.pp("mask_decoder"))?,
    ))
}

#[test]
fn each_trains() {
    check_all(CASES);
}
