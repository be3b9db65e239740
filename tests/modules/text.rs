//! The models of text. `text.json` has the keys that each sets beyond `tiny.json`.
//!
//! `tests/reference/modules/text.py` gives PyTorch the same inputs.

use std::collections::HashMap;

use candle_core::{DType, Device, Module, Result, Tensor, Var};
use candle_zero::{Blueprint, Weights, ZeroConfig};
use candle_zero_models::{ModelOptions, ModelSpec};
use candle_zero_nn::VarBuilder;
use candle_zero_transformers::models::*;
use serde_json::{Value, json};

use crate::case::*;
use crate::stock_support::{plain, score};
use crate::support::{Tensors, norm, read_tensors};

/// Two rows, since much of upstream's code has only ever seen one.
fn batch(sample: usize) -> Tensor {
    Tensor::cat(&[ids(sample), ids(sample + 1)], 0).unwrap()
}

/// 0 for padding.
fn mask() -> Tensor {
    Tensor::cat(&[ones(), Tensor::new(&[[1u32, 1, 1, 1, 0]], &Device::Cpu).unwrap()], 0).unwrap()
}

fn types() -> Tensor {
    Tensor::new(&[[0u32, 0, 1, 1, 1], [0, 1, 1, 0, 1]], &Device::Cpu).unwrap()
}

/// A model with the type of its weights, for the inputs and states that must have it too.
fn typed<M>(dtype: DType, model: Result<M>) -> Result<(M, DType)> {
    Ok((model?, dtype))
}

/// For a model that takes one token at a time: its outputs for each column of `ids`, one after the other.
fn by_token(ids: &Tensor, mut step: impl FnMut(&Tensor) -> Result<Tensor>) -> Result<Tensor> {
    let outputs = ids.chunk(ids.dim(1)?, 1)?.into_iter().map(|column| step(&column.contiguous()?));
    Tensor::cat(&outputs.collect::<Result<Vec<_>>>()?, 0)
}

macro_rules! decoder {
    ($name:literal, $model:ty) => {
        model!($name, |config, vb| <$model>::new(&config, vb), |model, at| model.forward(&batch(at), 0))
    };
}

/// A decoder that keeps its own count of the tokens.
macro_rules! counting {
    ($name:literal, $model:ty) => {
        model!($name, |config, vb| <$model>::new(&config, vb), |model, at| model.forward(&batch(at)))
    };
}

/// A decoder whose `clear_kv_cache` is not upstream's: it must forget another batch.
macro_rules! cleared {
    ($name:literal, |$config:ident, $vb:ident| $load:expr $(, $offset:literal)?) => {
        model!($name, |$config, $vb| $load, |model, at| {
            model.forward(&batch(at + 1) $(, $offset)?)?;
            model.clear_kv_cache();
            model.forward(&batch(at) $(, $offset)?)
        })
    };
}

/// A decoder that loads together with its cache.
macro_rules! with_cache {
    ($name:literal, $load:ident) => {
        model!($name, |config, vb| $load(config, vb), |model, at| model.0.forward(&batch(at), 0, &mut model.1))
    };
}

macro_rules! falcon {
    ($name:literal) => {
        model!($name, |config, vb| falcon::Falcon::load(vb, config), |model, at| model.forward(&batch(at)))
    };
}

/// RWKV takes one row only.
macro_rules! rwkv {
    ($name:literal, $module:ident) => {
        model!($name, |config, vb| typed(vb.dtype(), $module::Model::new(&config, vb)), |model, at| {
            let mut state = $module::State::new(1, &config_of($name), &Device::Cpu)?;
            for layer in &mut state.per_layer {
                for part in [&mut layer.extract_key_value, &mut layer.linear_attention, &mut layer.feed_forward] {
                    *part = part.to_dtype(model.1)?;
                }
            }
            by_token(&ids(at).narrow(1, 0, 3)?, |token| model.0.forward(token, &mut state))
        })
    };
}

macro_rules! rwkv_v7 {
    ($name:literal) => {
        model!($name, |config, vb| typed(vb.dtype(), rwkv_v7::Model::new(&config, vb)), |model, at| {
            let mut state = rwkv_v7::State::new_with_dtype(&config_of($name), &Device::Cpu, model.1)?;
            let tokens = ids(at).squeeze(0)?.to_vec1()?;
            Tensor::cat(
                &[model.0.forward_seq(&tokens[..2], &mut state)?, model.0.forward_seq(&tokens[2..3], &mut state)?],
                0,
            )
        })
    };
}

macro_rules! stella {
    ($name:literal) => {
        model!($name, |config, vb| stella_en_v5::EmbeddingModel::new(&config, vb.clone(), vb), |model, at| model
            .forward(&batch(at), &mask()))
    };
}

pub const CASES: &[Case] = &[
    decoder!("deepseek2", deepseek2::DeepSeekV2),
    decoder!("deepseek2.groups", deepseek2::DeepSeekV2),
    decoder!("gemma4", gemma4::text::TextModel),
    decoder!("gemma4.fused", gemma4::text::TextModel),
    decoder!("glm4_new", glm4_new::ModelForCausalLM),
    decoder!("helium", helium::Model),
    decoder!("mixtral.fused", mixtral::Model),
    decoder!("olmo", olmo::Model),
    decoder!("olmo2", olmo2::Model),
    decoder!("qwen2_moe", qwen2_moe::Model),
    decoder!("qwen2_moe.sliding", qwen2_moe::Model),
    decoder!("smol", smol::smollm3::ModelForCausalLM),
    decoder!("starcoder2", starcoder2::Model),
    counting!("chatglm", chatglm::Model),
    counting!("codegeex4_9b", codegeex4_9b::Model),
    counting!("glm4", glm4::Model),
    counting!("mixformer", mixformer::MixFormerSequentialForCausalLM),
    counting!("mpt.grouped", mpt::Model),
    counting!("phi", phi::Model),
    cleared!("based", |config, vb| based::Model::new(&config, vb), 0),
    cleared!("bigcode", |config, vb| bigcode::GPTBigCode::load(vb, config), 0),
    cleared!("bigcode.heads", |config, vb| bigcode::GPTBigCode::load(vb, config), 0),
    cleared!("mixtral", |config, vb| mixtral::Model::new(&config, vb), 0),
    cleared!("mpt", |config, vb| mpt::Model::new(&config, vb)),
    cleared!("recurrent_gemma", |config, vb| recurrent_gemma::Model::new(&config, vb), 0),
    cleared!("stable_lm", |config, vb| stable_lm::Model::new(&config, vb), 0),
    cleared!("yi", |config, vb| yi::Model::new(&config, vb), 0),
    with_cache!("granite", load_granite),
    with_cache!("granitemoehybrid", load_granite_hybrid),
    with_cache!("lfm2", load_lfm2),
    with_cache!("llama2_c", load_llama2_c),
    falcon!("falcon"),
    falcon!("falcon.heads"),
    rwkv!("rwkv_v5", rwkv_v5),
    rwkv!("rwkv_v6", rwkv_v6),
    rwkv_v7!("rwkv_v7"),
    rwkv_v7!("rwkv_v7.tables"),
    stella!("stella_en_v5"),
    stella!("stella_en_v5.small"),
    model!("gemma", |config, vb| gemma::Model::new(true, &config, vb), |model, at| model.forward(&batch(at), 0)),
    model!("qwen3_moe", |config, vb| load_qwen3_moe(config, vb), |model, at| model.forward(&batch(at), 0)),
    model!("mamba", |config, vb| mamba::Model::new(&config, vb), |model, at| {
        let mut state = mamba::State::new(2, &config_of("mamba"), model.dtype(), &Device::Cpu)?;
        by_token(&batch(at), |tokens| model.forward(&tokens.squeeze(1)?, &mut state))
    }),
    model!("mamba2", |config, vb| load_mamba2(config, vb), |model, at| {
        // Two chunks, of which the second is padded, and then a step from the state that they leave.
        let prompt = model.0.forward_prefill(&batch(at).narrow(1, 0, 4)?, &mut model.1, 3)?;
        let last = model.0.forward(&batch(at).get_on_dim(1, 4)?, &mut model.1)?;
        Tensor::cat(&[prompt, last.unsqueeze(1)?], 1)
    }),
    model!("bert", |config, vb| bert::BertModel::load(vb, &config), |model, at| {
        model.forward(&batch(at), &types(), Some(&mask()))
    }),
    model!("debertav2", |config, vb| debertav2::DebertaV2Model::load(vb, &config), |model, at| {
        model.forward(&batch(at), Some(types()), Some(mask()))
    }),
    model!(
        "debertav2.tokens",
        |config, vb| debertav2::DebertaV2NERModel::load(vb.pp("deberta"), &config, None),
        |model, at| { model.forward(&batch(at), Some(types()), Some(mask())) }
    ),
    model!("distilbert", |config, vb| distilbert::DistilBertForMaskedLM::load(vb, &config), |model, at| {
        model.forward(&batch(at), &mask().eq(0u32)?.reshape((2, 1, 1, 5))?)
    }),
    model!("jina_bert", |config, vb| jina_bert::BertModel::new(vb, &config), |model, at| model.forward(&batch(at))),
    model!("modernbert", |config, vb| modernbert::ModernBertForMaskedLM::load(vb, &config), |model, at| {
        model.forward(&batch(at), &mask())
    }),
    model!("nomic_bert", |config, vb| nomic_bert::NomicBertModel::load(vb, &config), |model, at| {
        model.forward(&batch(at), Some(&types()), Some(&mask()))
    }),
    model!("nvembed_v2", |config, vb| nvembed_v2::model::Model::with_config(&config, vb), |model, at| {
        model.forward(&batch(at), &mask(), &mask().to_dtype(model.dtype)?)
    }),
    model!("xlm_roberta", |config, vb| xlm_roberta::XLMRobertaForMaskedLM::new(&config, vb), |model, at| {
        model.forward(&batch(at), &mask(), &types(), None, None, None)
    }),
    model!("blip_text", |config, vb| typed(vb.dtype(), blip_text::TextLMHeadModel::new(&config, vb)), |model, at| {
        model.0.forward(&batch(at), &features(&[2, 3, 6], at).to_dtype(model.1)?)
    }),
    model!("marian", |config, vb| marian::MTModel::new(&config, vb), |model, at| {
        let encoded = model.encoder().forward(&batch(at), 0)?;
        model.decode(&batch(at + 1), &encoded, 0)
    }),
];

fn load_granite(keys: Value, vb: VarBuilder) -> Result<(granite::Granite, granite::Cache)> {
    let [embedding, attention, residual, logits] =
        ["embedding_multiplier", "attention_multiplier", "residual_multiplier", "logits_scaling"]
            .map(|key| keys[key].as_f64().unwrap());
    let config = tiny::<granite::GraniteConfig>(keys).into_config(true);
    let mut model = granite::Granite::load(vb.clone(), &config)?;
    model.set_multipliers(embedding, attention, residual, logits);
    Ok((model, granite::Cache::new(true, vb.dtype(), &config, &Device::Cpu)?))
}

fn load_granite_hybrid(
    config: granitemoehybrid::GraniteMoeHybridConfig,
    vb: VarBuilder,
) -> Result<(granitemoehybrid::GraniteMoeHybrid, granitemoehybrid::GraniteMoeHybridCache)> {
    let config = config.into_config(false);
    let cache = granitemoehybrid::GraniteMoeHybridCache::new(true, vb.dtype(), &config, &Device::Cpu)?;
    Ok((granitemoehybrid::GraniteMoeHybrid::load(vb, &config)?, cache))
}

fn load_lfm2(config: lfm2::Lfm2Config, vb: VarBuilder) -> Result<(lfm2::Model, lfm2::Cache)> {
    let config = config.into_config(false);
    Ok((lfm2::Model::new(&config, vb.clone())?, lfm2::Cache::new(true, vb.dtype(), &config, &Device::Cpu)?))
}

fn load_llama2_c(config: llama2_c::Config, vb: VarBuilder) -> Result<(llama2_c::Llama, llama2_c::Cache)> {
    // Given no rope tables, the cache computes them.
    let cache =
        llama2_c::Cache::new(true, &config, VarBuilder::from_tensors(HashMap::new(), DType::F32, &Device::Cpu))?;
    Ok((llama2_c::Llama::load(vb, config)?, cache))
}

fn load_mamba2(mut keys: Value, vb: VarBuilder) -> Result<(mamba2::Model, mamba2::State)> {
    // It knows both spellings of these, and takes only one at a time.
    keys.as_object_mut().unwrap().retain(|key, _| key != "d_model" && key != "n_layer");
    let config = serde_json::from_value(keys).unwrap();
    Ok((mamba2::Model::new(&config, vb.clone())?, mamba2::State::new(2, &config, vb.dtype(), &Device::Cpu)?))
}

fn load_qwen3_moe(keys: Value, vb: VarBuilder) -> Result<qwen3_moe::ModelForCausalLM> {
    let dense: Vec<usize> = serde_json::from_value(keys["mlp_only_layers"].clone()).unwrap();
    qwen3_moe::ModelForCausalLM::with_mlp_only_layers(&tiny(keys), &dense, vb)
}

#[test]
fn each_trains() {
    check_all(CASES);
}

fn case(name: &str) -> Case {
    *CASES.iter().find(|case| case.name == name).unwrap()
}

fn recorded_weights(name: &str) -> Tensors {
    let weight = |(name, tensor): (String, Tensor)| Some((name.strip_prefix("weight/")?.to_owned(), tensor));
    read_tensors(case(name).record()).into_iter().filter_map(weight).collect()
}

#[test]
fn the_command_builds_the_dense_layers_that_pytorch_has_for_mlp_only_layers() {
    let tensors = recorded_weights("qwen3_moe");
    let mut config: Value = config_of("qwen3_moe");
    (config["model_type"], config["partial_rotary_factor"]) = (json!("qwen3_moe"), json!(1.0));
    let outline = |config: &Value| {
        let spec = ModelSpec::new(config, &ModelOptions::default()).unwrap();
        spec.outline(&ZeroConfig::stage3(), &Weights::from_tensors(tensors.clone()))
    };
    assert_eq!(outline(&config).unwrap().blueprint.unread(), [""; 0]);
    config["mlp_only_layers"] = json!([]);
    assert!(outline(&config).err().unwrap().to_string().contains("model.layers.1.mlp."));
}

#[test]
fn an_engine_refuses_a_gemma4_with_parts_that_upstream_would_skip() {
    for part in ["model.embed_tokens_per_layer.weight", "model.layers.0.pre_feedforward_layernorm_2.weight"] {
        let mut tensors = recorded_weights("gemma4");
        tensors.insert(part.to_owned(), features(&[8], 0));
        assert!((case("gemma4").build)(plain(&tensors)).is_ok());
        let load = |vb| (case("gemma4").build)(vb).map(drop);
        let error = Blueprint::of(&ZeroConfig::stage3(), &Weights::from_tensors(tensors), load).err().unwrap();
        assert!(error.to_string().contains(part), "{error}");
    }
}

#[test]
fn recurrent_gemma_has_finite_gradients_where_a_gate_keeps_all_of_the_state() -> Result<()> {
    let (mut tensors, name) = (recorded_weights("recurrent_gemma"), "layers.0.temporal_block.rg_lru.recurrent_param");
    let decay = Var::from_tensor(&tensors[name].affine(0.0, -30.0)?)?;
    tensors.insert(name.to_owned(), decay.as_tensor().clone());
    let gradients = score(&(case("recurrent_gemma").build)(plain(&tensors))?(0)?)?.backward()?;
    assert!(norm(gradients.get(&decay).unwrap()).is_finite());
    Ok(())
}
