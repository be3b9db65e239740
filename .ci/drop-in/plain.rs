//! A program for plain candle. It prints the outputs of three tiny models, one line of JSON each.

use candle_core::{DType, Device, Error, Result, Tensor};
use candle_nn::VarBuilder;
use candle_transformers::models::llama::{Cache, Config, Llama, LlamaConfig};
use candle_transformers::models::{bert, qwen3};

const TOKENS: [u32; 6] = [2, 17, 5, 99, 41, 8];

fn config(case: &str) -> Result<serde_json::Value> {
    serde_json::from_slice(&std::fs::read(format!("{case}/config.json"))?).map_err(Error::wrap)
}

fn weights(case: &str) -> Result<VarBuilder<'static>> {
    let bytes = std::fs::read(format!("{case}/model.safetensors"))?;
    VarBuilder::from_buffered_safetensors(bytes, DType::F32, &Device::Cpu)
}

fn row(tokens: &[u32]) -> Result<Tensor> {
    Tensor::new(tokens, &Device::Cpu)?.unsqueeze(0)
}

fn print(output: Tensor) -> Result<()> {
    println!("{:?}", output.flatten_all()?.to_vec1::<f32>()?);
    Ok(())
}

fn run_qwen3() -> Result<()> {
    let config = serde_json::from_value(config("qwen3")?).map_err(Error::wrap)?;
    let mut model = qwen3::ModelForCausalLM::new(&config, weights("qwen3")?)?;
    model.forward(&row(&TOKENS[..5])?, 0)?;
    print(model.forward(&row(&TOKENS[5..])?, 5)?)
}

fn run_bert() -> Result<()> {
    let mut config = config("bert_classify")?;
    (config["initializer_range"], config["pad_token_id"]) = (0.02.into(), 0.into());
    let config = serde_json::from_value(config).map_err(Error::wrap)?;
    let model = bert::BertModel::load(weights("bert_classify")?.pp("bert"), &config)?;
    print(model.forward(&row(&TOKENS)?, &row(&[0; 6])?, None)?)
}

fn run_llama(model: &Llama, config: &Config) -> Result<()> {
    let mut cache = Cache::new(true, DType::F32, config, &Device::Cpu)?;
    model.forward(&row(&TOKENS[..4])?, 0, &mut cache)?;
    print(model.forward(&row(&TOKENS[4..5])?, 4, &mut cache)?)
}

fn main() -> Result<()> {
    run_qwen3()?;
    run_bert()?;
    let config = serde_json::from_value::<LlamaConfig>(config("llama")?).map_err(Error::wrap)?.into_config(false);
    let model = Llama::load(weights("llama")?, &config)?;
    run_llama(&model, &config)
}
