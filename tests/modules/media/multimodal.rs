//! Models that join images with text.

use candle_core::{DType, Device, Module};
use candle_zero_nn::VarBuilder;
use candle_zero_transformers::models::*;

use super::*;

macro_rules! two_towers {
    ($name:literal, |$config:ident, $vb:ident| $load:expr, $side:literal) => {
        model!($name, |$config, $vb| $load, |model, at| Ok(model.forward(&two_images($side, at), &two_texts(at))?.0))
    };
}

pub const CASES: &[Case] = &[
    two_towers!("clip", |config, vb| clip::ClipModel::new(vb, &config), 8),
    two_towers!("siglip", |config, vb| siglip::Model::new(&config, vb), 8),
    two_towers!("mobileclip", |config, vb| mobileclip::MobileClipModel::new(vb, &config), 32),
    model!("chinese_clip", |config, vb| chinese_clip::ChineseClipModel::new(vb, &config), |model, at| {
        Ok(model.forward(&two_images(8, at), &two_texts(at), None, None)?.0)
    }),
    model!("openclip", |config, vb| openclip::text_model::OpenClipTextTransformer::new(vb, &config), |model, at| model
        .forward(&two_texts(at))),
    model!("blip", |config, vb| blip::BlipForConditionalGeneration::new(&config, vb), |model, at| {
        let seen = model.vision_model().forward(&image(8, at))?;
        model.text_decoder().forward(&ids(at), &seen)
    }),
    model!(
        "trocr",
        |config, vb| trocr::TrOCRModel::new(&part(&config, "encoder"), &part(&config, "decoder"), vb),
        |model, at| {
            let seen = model.encoder().forward(&two_images(12, at))?;
            model.decode(&two_texts(at), &seen, 0)
        }
    ),
    model!("paligemma", |config, vb| paligemma::Model::new(&config, vb), |model, at| model
        .setup(&image(8, at), &ids(at))),
    model!("colpali", |config, vb| colpali::Model::new(&config, vb), |model, at| {
        joined(&[model.forward_images(&image(8, at), &ids(at))?, model.forward_text(&ids(at + 1))?])
    }),
    model!("llava", |config, vb| load_llava(&config, vb), |model, at| run_llava(&mut model, at)),
    model!("llava.newline", |config, vb| load_llava(&config, vb), |model, at| run_llava(&mut model, at)),
    model!("moondream", |config, vb| moondream::Model::new(&config, vb), |model, at| {
        let seen = model.vision_encoder.forward(&image(28, at))?;
        model.text_model.forward_with_img(&ones().narrow(1, 0, 1)?, &ids(at), &seen)
    }),
    model!("pixtral", |config, vb| pixtral::llava::Model::new(&config, vb), |model, at| {
        let text = model.language_model.embed_tokens().forward(&ids(at))?;
        let inputs = Tensor::cat(&[model.encode_image(&image(8, at))?, text], 1)?;
        model.lm_forward_embeds(&inputs)
    }),
    model!("paddleocr_vl", |config, vb| paddleocr_vl::PaddleOCRVLModel::new(&config, vb), |model, at| {
        model.forward(&prompt(at), Some(&features(&[1, 3, 8, 16], at)), Some(&grid()), 0)
    }),
    model!("qwen3_vl", |config, vb| qwen3_vl::Qwen3VLModel::new(&config, vb), |model, at| {
        let run = |at| {
            model.clear_kv_cache();
            let patches = Some(features(&[8, 24], at));
            model.forward(&prompt(at), patches, None, Some(grid()), None, vec![7], vec![vec![(0, 2)]], vec![], &[0])
        };
        run(at + 1).and_then(|_| run(at))
    }),
];

/// One frame of 2 by 4 patches, which become two tokens.
fn grid() -> Tensor {
    Tensor::new(&[[1u32, 2, 4]], &Device::Cpu).unwrap()
}

fn load_llava(config: &Value, vb: VarBuilder) -> Result<(llava::LLaVA, llama::Cache)> {
    let own: llava::config::LLaVAConfig = tiny(config.clone());
    let cache = llama::Cache::new(true, DType::F32, &own.to_llama_config(), &Device::Cpu)?;
    Ok((llava::LLaVA::load(vb, &own, part(config, "vision_config"))?, cache))
}

fn run_llava((model, cache): &mut (llava::LLaVA, llama::Cache), sample: usize) -> Result<Tensor> {
    let text = prompt(sample).narrow(1, 1, 6)?.to_dtype(DType::I64)?;
    model.forward(&model.prepare_inputs_labels_for_multimodal(&text, &[image(8, sample)], &[(8, 8)])?, 0, cache)
}

#[test]
fn each_trains() {
    check_all(CASES);
}
