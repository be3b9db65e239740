//! Denoisers, with their autoencoders and text encoders. An autoencoder is checked without its random sample.

use candle_core::{Device, Module};
use candle_zero_nn::VarBuilder;
use candle_zero_transformers::models::flux::WithForward;
use candle_zero_transformers::models::stable_diffusion::{clip, unet_2d, vae};
use candle_zero_transformers::models::wuerstchen::{diffnext, paella_vq, prior};
use candle_zero_transformers::models::{flux, mmdit, z_image};

use super::*;

pub const CASES: &[Case] = &[
    // An odd side, so that the way up is by no whole factor.
    model!(
        "stable_diffusion",
        |config, vb| unet_2d::UNet2DConditionModel::new(vb, 3, 3, false, config),
        |model, at| { model.forward(&image(5, at), 3.0, &features(&[1, 3, 6], at)) }
    ),
    model!("stable_diffusion.vae", |config, vb| vae::AutoEncoderKL::new(vb, 3, 3, config), |model, at| {
        let latents = model.encode(&image(6, at))?;
        let (mean, std) = latents.mean_and_std();
        model.decode(&(mean + std * features(std.dims(), at))?)
    }),
    model!("stable_diffusion.text", |config, vb| clip::ClipTextTransformer::new(vb, &config), |model, at| {
        model.forward(&Tensor::cat(&[two_texts(at), ids(at)], 0)?)
    }),
    model!("flux", |config, vb| flux::model::Flux::new(&config, vb), |model, at| {
        let (patches, text, pooled) = (features(&[2, 4, 3], at), features(&[2, 3, 5], at), features(&[2, 3], at));
        let places = |tokens| features(&[2, tokens, 2], 0);
        model.forward(&patches, &places(4), &text, &places(3), &times(at), &pooled, Some(&times(at + 1)))
    }),
    model!("flux.autoencoder", |config, vb| load_flux_autoencoder(&config, vb), |model, at| {
        image(6, at).apply(&model.0)?.narrow(1, 1, 2)?.apply(&model.1)
    }),
    model!("mmdit", |config, vb| mmdit::model::MMDiT::new(&config, true, vb), |model, at| {
        model.forward(&two_images(4, at), &times(at), &features(&[2, 3], at), &features(&[2, 3, 5], at), None)
    }),
    model!("wuerstchen.prior", |Any {}, vb| prior::WPrior::new(3, 4, 5, 4, 1, 2, false, vb), |model, at| {
        model.forward(&two_images(3, at), &times(at), &features(&[2, 3, 5], at))
    }),
    model!(
        "wuerstchen",
        |Any {}, vb| diffnext::WDiffNeXt::with_sizes([4; 4], [1; 4], [1, 2, 2, 1], 3, 3, 4, 3, 5, 2, false, vb),
        |model, at| {
            let (effnet, text) = (features(&[2, 16, 3, 3], at), features(&[2, 3, 5], at));
            model.forward(&two_images(16, at), &times(at), &effnet, Some(&text))
        }
    ),
    model!("wuerstchen.autoencoder", |Any {}, vb| paella_vq::PaellaVQ::with_sizes(8, 1, vb), |model, at| model
        .forward(&image(8, at))),
    model!("z_image", |config, vb| z_image::transformer::ZImageTransformer2DModel::new(&config, vb), |model, at| {
        let mask = Tensor::new(&[[1u8, 1, 1], [1, 1, 0]], &Device::Cpu)?;
        model.forward(&features(&[2, 2, 1, 4, 4], at), &times(at), &features(&[2, 3, 5], at), &mask)
    }),
    model!("z_image.vae", |config, vb| load_z_image_vae(&config, vb), |model, at| {
        image(6, at).apply(&model.0)?.narrow(1, 1, 2)?.apply(&model.1)
    }),
    model!("z_image.text", |config, vb| z_image::text_encoder::ZImageTextEncoder::new(&config, vb), |model, at| model
        .forward(&two_texts(at))),
];

fn times(sample: usize) -> Tensor {
    features(&[2], sample).abs().unwrap()
}

fn load_flux_autoencoder(
    config: &flux::autoencoder::Config,
    vb: VarBuilder,
) -> Result<(flux::autoencoder::Encoder, flux::autoencoder::Decoder)> {
    use flux::autoencoder::{Decoder, Encoder};
    Ok((Encoder::new(config, vb.pp("encoder"))?, Decoder::new(config, vb.pp("decoder"))?))
}

fn load_z_image_vae(
    config: &z_image::vae::VaeConfig,
    vb: VarBuilder,
) -> Result<(z_image::vae::Encoder, z_image::vae::Decoder)> {
    use z_image::vae::{Decoder, Encoder};
    Ok((Encoder::new(config, vb.pp("encoder"))?, Decoder::new(config, vb.pp("decoder"))?))
}

#[test]
fn each_trains() {
    check_all(CASES);
}
