//! The models of images and sound. `media.json` has the keys that each sets beyond `tiny.json`.

use candle_core::Module;
use candle_zero_transformers::models::*;

use crate::case::*;

fn image(sample: usize) -> candle_core::Tensor {
    features(&[1, 3, 8, 8], sample)
}

pub const CASES: &[Case] = &[
    model!("whisper", |config, vb| whisper::model::Whisper::load(&vb, config), |model, at| {
        let heard = model.encoder.forward(&features(&[1, 3, 8], at), true)?;
        let decoded = model.decoder.forward(&ids(at), &heard, true)?;
        model.decoder.final_linear(&decoded)
    }),
    model!("vit", |config, vb| vit::Model::new(&config, 3, vb), |model, at| model.forward(&image(at))),
    model!("siglip", |config, vb| siglip::VisionModel::new(&config, true, vb), |model, at| model.forward(&image(at))),
    model!("segformer", |config, vb| segformer::ImageClassificationModel::new(&config, 3, vb), |model, at| model
        .forward(&image(at))),
];

#[test]
fn each_trains() {
    check_all(CASES);
}
