//! Convolutional classifiers of images.

use candle_core::{Module, ModuleT};
use candle_zero_transformers::models::*;

use super::*;

macro_rules! classifier {
    ($name:literal, $load:path, $side:literal) => {
        model!($name, |config, vb| $load(&config, 3, vb), |model, at| model.forward(&image($side, at)))
    };
}

pub const CASES: &[Case] = &[
    model!("resnet", |Any {}, vb| resnet::with_sizes(Some(3), 2, [2, 1, 1, 1], vb), |model, at| model
        .forward(&two_images(36, at))),
    model!(
        "resnet.bottleneck",
        |Any {}, vb| resnet::bottleneck_with_sizes(Some(3), 2, [2, 1, 1, 1], vb),
        |model, at| { model.forward(&two_images(36, at)) }
    ),
    model!("convmixer", |Any {}, vb| convmixer::with_sizes(3, 4, 2, 3, 2, vb), |model, at| model
        .forward(&two_images(8, at))),
    model!("vgg", |Any {}, vb| vgg::Vgg::with_sizes(vb, &[&[4, 4], &[4]], 8, 3), |model, at| model
        .forward_t(&two_images(28, at), false)),
    model!(
        "efficientnet",
        |config, vb| efficientnet::EfficientNet::new(vb, part(&config, "blocks"), 3),
        |model, at| { model.forward(&image(10, at)) }
    ),
    classifier!("convnext", convnext::convnext, 64),
    classifier!("efficientvit", efficientvit::efficientvit, 112),
    classifier!("fastvit", fastvit::fastvit, 64),
    classifier!("mobilenetv4", mobilenetv4::mobilenetv4, 24),
    classifier!("mobileone", mobileone::mobileone, 32),
    classifier!("repvgg", repvgg::repvgg, 40),
];

#[test]
fn each_trains() {
    check_all(CASES);
}
