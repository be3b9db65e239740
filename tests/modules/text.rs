//! The models of text. `text.json` has the keys that each sets beyond `tiny.json`.

use candle_core::{DType, Device, Module, Result, Tensor};
use candle_zero_nn::VarBuilder;
use candle_zero_transformers::models::*;

use crate::case::*;

macro_rules! decoder {
    ($name:literal, $model:ty) => {
        model!($name, |config, vb| <$model>::new(&config, vb), |model, at| model.forward(&ids(at), 0))
    };
}

pub const CASES: &[Case] = &[
    decoder!("glm4_new", glm4_new::ModelForCausalLM),
    decoder!("helium", helium::Model),
    decoder!("mixtral", mixtral::Model),
    decoder!("olmo", olmo::Model),
    decoder!("olmo2", olmo2::Model),
    decoder!("qwen2_moe", qwen2_moe::Model),
    decoder!("smol", smol::smollm3::ModelForCausalLM),
    decoder!("stable_lm", stable_lm::Model),
    decoder!("starcoder2", starcoder2::Model),
    model!("gemma", |config, vb| gemma::Model::new(true, &config, vb), |model, at| model.forward(&ids(at), 0)),
    model!("phi", |config, vb| phi::Model::new(&config, vb), |model, at| model.forward(&ids(at))),
    model!("falcon", |config, vb| falcon::Falcon::load(vb, config), |model, at| model.forward(&ids(at))),
    model!("granite", |config, vb| load_granite(config, vb), |model, at| model.0.forward(&ids(at), 0, &mut model.1)),
    model!("mamba", |config, vb| load_mamba(config, vb), |model, at| {
        let tokens = ids(at).t()?.chunk(5, 0)?;
        let logits = tokens.iter().map(|token| model.0.forward(&token.squeeze(0)?, &mut model.1));
        Tensor::cat(&logits.collect::<Result<Vec<_>>>()?, 0)
    }),
    model!("bert", |config, vb| bert::BertModel::load(vb, &config), |model, at| {
        model.forward(&ids(at), &ones(), Some(&Tensor::new(&[[1u32, 1, 1, 1, 0]], &Device::Cpu)?))
    }),
    model!("distilbert", |config, vb| distilbert::DistilBertModel::load(vb, &config), |model, at| {
        model.forward(&ids(at), &Tensor::zeros((5, 5), DType::U8, &Device::Cpu)?)
    }),
    model!("jina_bert", |config, vb| jina_bert::BertModel::new(vb, &config), |model, at| model.forward(&ids(at))),
    model!("modernbert", |config, vb| modernbert::ModernBertForMaskedLM::load(vb, &config), |model, at| model
        .forward(&ids(at), &ones())),
    model!("nomic_bert", |config, vb| nomic_bert::NomicBertModel::load(vb, &config), |model, at| model.forward(
        &ids(at),
        Some(&ones()),
        Some(&ones())
    )),
    model!("xlm_roberta", |config, vb| xlm_roberta::XLMRobertaModel::new(&config, vb), |model, at| {
        model.forward(&ids(at), &ones(), &ones(), None, None, None)
    }),
    model!("blip_text", |config, vb| blip_text::TextLMHeadModel::new(&config, vb), |model, at| model
        .forward(&ids(at), &features(&[1, 3, 6], at))),
    model!("marian", |config, vb| marian::MTModel::new(&config, vb), |model, at| {
        let encoded = model.encoder().forward(&ids(at), 0)?;
        model.decode(&ids(at + 1), &encoded, 0)
    }),
];

fn load_granite(config: granite::GraniteConfig, vb: VarBuilder) -> Result<(granite::Granite, granite::Cache)> {
    let config = config.into_config(true);
    Ok((granite::Granite::load(vb, &config)?, granite::Cache::new(true, DType::F32, &config, &Device::Cpu)?))
}

fn load_mamba(config: mamba::Config, vb: VarBuilder) -> Result<(mamba::Model, mamba::State)> {
    Ok((mamba::Model::new(&config, vb)?, mamba::State::new(1, &config, DType::F32, &Device::Cpu)?))
}

#[test]
fn each_trains() {
    check_all(CASES);
}
