//! The models that upstream runs on one image only give each image of a batch the result that it has alone.

use candle_core::Module;
use candle_zero_nn::VarBuilder;
use candle_zero_transformers::models::segment_anything::image_encoder::ImageEncoderViT;
use candle_zero_transformers::models::*;

use super::*;
use crate::stock_support::{invent_contents, plain};
use crate::support::{distance, norm};

fn check<M: Module>(name: &str, side: usize, load: impl Fn(VarBuilder<'static>) -> Result<M>) -> Result<()> {
    let model = load(plain(&invent_contents(config_of(name), &load)?))?;
    let images = [image(side, 0), image(side, 1)];
    let apart = Tensor::cat(&[model.forward(&images[0])?, model.forward(&images[1])?], 0)?;
    let together = model.forward(&Tensor::cat(&images, 0)?)?;
    assert!(distance(&together, &apart) <= 1e-5 * norm(&apart), "{name}");
    Ok(())
}

#[test]
fn images_of_a_batch_stay_apart() -> Result<()> {
    check("beit", 384, |vb| beit::BeitVisionTransformer::new(vb, 1, 4, 2))?;
    check("dinov2reg4", 518, |vb| dinov2reg4::DinoVisionTransformer::new(vb, 1, 4, 1))?;
    check("eva2", 448, |vb| eva2::EVA2VisionTransformer::new(vb, 1, 64, 1))?;
    check("hiera", 224, |vb| hiera::hiera(&config_of("hiera"), 3, vb))?;
    check("moondream", 28, |vb| moondream::VisionEncoder::new(&part(&config_of("moondream"), "vision_config"), vb))?;
    check("segment_anything", 12, |vb| ImageEncoderViT::new(12, 4, 3, 4, 2, 2, 16, true, true, true, 2, &[1], vb))
}
