//! Which of candle-transformers' models train, on tiny configurations, and the table that says so.

use candle_core::{DType, Device, Module, Result, Tensor};
use candle_zero::{Blueprint, Stage, Weights, ZeroConfig};
use candle_zero_nn::VarBuilder;
use candle_zero_transformers::models::*;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use crate::stock_support::*;
use crate::support::assert_gradients;

/// Runs the sample with this number through a model, once.
type Forward = Box<dyn FnOnce(usize) -> Result<Tensor>>;
type Build = fn(VarBuilder<'static>) -> Result<Forward>;

/// Every family's spelling of the same tiny sizes. Each takes the keys that it knows.
const TINY: &str = r#"{
    "vocab_size": 11, "hidden_size": 8, "d_model": 8, "dim": 8, "n_embd": 8, "head_dim": 4,
    "intermediate_size": 6, "hidden_dim": 6, "n_inner": 6, "encoder_ffn_dim": 6, "decoder_ffn_dim": 6,
    "num_hidden_layers": 2, "n_layers": 2, "n_layer": 2, "encoder_layers": 1, "decoder_layers": 1,
    "num_attention_heads": 2, "n_heads": 2, "n_head": 2, "encoder_attention_heads": 2, "decoder_attention_heads": 2,
    "num_key_value_heads": 1, "max_position_embeddings": 8, "n_positions": 8, "type_vocab_size": 2,
    "hidden_act": "gelu", "activation": "gelu", "activation_function": "gelu", "position_embedding_type": "absolute",
    "layer_norm_eps": 1e-3, "layer_norm_epsilon": 1e-3, "rms_norm_eps": 1e-3, "norm_epsilon": 1e-3,
    "rope_theta": 50, "partial_rotary_factor": 0.5, "initializer_range": 0.02, "pad_vocab_size_multiple": 1,
    "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "use_cache": true, "tie_word_embeddings": false,
    "hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0, "hidden_dropout": 0, "attention_dropout": 0,
    "attention_bias": true, "mlp_bias": true, "use_bias": true, "qkv_bias": true, "use_flash_attn": true,
    "sliding_window": 3, "use_sliding_window": false, "max_window_layers": 2,
    "num_experts": 3, "num_local_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 4,
    "shared_expert_intermediate_size": 4, "decoder_sparse_step": 1, "norm_topk_prob": false,
    "image_size": 8, "patch_size": 4, "num_channels": 3
}"#;

fn tiny<C: DeserializeOwned>(mut own: Value) -> C {
    let mut config: Value = serde_json::from_str(TINY).unwrap();
    config.as_object_mut().unwrap().append(own.as_object_mut().unwrap());
    serde_json::from_value(config).unwrap()
}

fn ids(sample: usize) -> Tensor {
    Tensor::new(&[[[3u32, 1, 4, 1, 5]], [[9, 2, 6, 5, 3]]][sample], &Device::Cpu).unwrap()
}

fn ones() -> Tensor {
    ids(0).ones_like().unwrap()
}

fn features(dims: &[usize], sample: usize) -> Tensor {
    noise(dims, &format!("sample {sample}"))
}

fn image(sample: usize) -> Tensor {
    features(&[1, 3, 8, 8], sample)
}

/// An entry of [`TRAINS`]: the module, its keys beyond [`TINY`], how it loads, and how it runs a sample.
macro_rules! model {
    ($name:literal, $keys:tt, |$config:pat_param, $vb:ident| $load:expr, |$model:ident, $sample:ident| $run:expr) => {
        ($name, |$vb| {
            let $config = tiny(json!($keys));
            #[allow(unused_mut)]
            let mut $model = $load?;
            Ok(Box::new(move |$sample| $run))
        })
    };
}

macro_rules! decoder {
    ($name:literal, $model:ty) => {
        model!($name, {}, |config, vb| <$model>::new(&config, vb), |model, at| model.forward(&ids(at), 0))
    };
}

const TRAINS: &[(&str, Build)] = &[
    decoder!("glm4_new", glm4_new::ModelForCausalLM),
    decoder!("helium", helium::Model),
    decoder!("mixtral", mixtral::Model),
    decoder!("olmo", olmo::Model),
    decoder!("olmo2", olmo2::Model),
    decoder!("qwen2_moe", qwen2_moe::Model),
    decoder!("smol", smol::smollm3::ModelForCausalLM),
    decoder!("stable_lm", stable_lm::Model),
    decoder!("starcoder2", starcoder2::Model),
    model!("gemma", {}, |config, vb| gemma::Model::new(true, &config, vb), |model, at| model.forward(&ids(at), 0)),
    model!("phi", {"qk_layernorm": false}, |config, vb| phi::Model::new(&config, vb), |model, at| model.forward(&ids(at))),
    model!(
        "falcon",
        {"alibi": false, "new_decoder_architecture": false, "multi_query": true, "parallel_attn": true, "bias": false},
        |config, vb| falcon::Falcon::load(vb, config),
        |model, at| model.forward(&ids(at))
    ),
    model!("granite", {}, |config, vb| load_granite(config, vb), |model, at| model.0.forward(
        &ids(at),
        0,
        &mut model.1
    )),
    model!("mamba", {}, |config, vb| load_mamba(config, vb), |model, at| {
        let tokens = ids(at).t()?.chunk(5, 0)?;
        let logits = tokens.iter().map(|token| model.0.forward(&token.squeeze(0)?, &mut model.1));
        Tensor::cat(&logits.collect::<Result<Vec<_>>>()?, 0)
    }),
    model!("bert", {}, |config, vb| bert::BertModel::load(vb, &config), |model, at| {
        model.forward(&ids(at), &ones(), Some(&Tensor::new(&[[1u32, 1, 1, 1, 0]], &Device::Cpu)?))
    }),
    model!("distilbert", {}, |config, vb| distilbert::DistilBertModel::load(vb, &config), |model, at| {
        model.forward(&ids(at), &Tensor::zeros((5, 5), DType::U8, &Device::Cpu)?)
    }),
    model!(
        "jina_bert",
        {"position_embedding_type": "alibi"},
        |config, vb| jina_bert::BertModel::new(vb, &config),
        |model, at| model.forward(&ids(at))
    ),
    model!(
        "modernbert",
        {"global_attn_every_n_layers": 2, "global_rope_theta": 50, "local_attention": 4, "local_rope_theta": 20},
        |config, vb| modernbert::ModernBertForMaskedLM::load(vb, &config),
        |model, at| model.forward(&ids(at), &ones())
    ),
    model!(
        "nomic_bert",
        {"activation_function": "swiglu"},
        |config, vb| nomic_bert::NomicBertModel::load(vb, &config),
        |model, at| model.forward(&ids(at), Some(&ones()), Some(&ones()))
    ),
    model!("xlm_roberta", {}, |config, vb| xlm_roberta::XLMRobertaModel::new(&config, vb), |model, at| {
        model.forward(&ids(at), &ones(), &ones(), None, None, None)
    }),
    model!(
        "blip_text",
        {"encoder_hidden_size": 6, "projection_dim": 8, "is_decoder": true, "num_hidden_layers": 1},
        |config, vb| blip_text::TextLMHeadModel::new(&config, vb),
        |model, at| model.forward(&ids(at), &features(&[1, 3, 6], at))
    ),
    model!(
        "marian",
        {
            "is_encoder_decoder": true, "decoder_start_token_id": 0, "scale_embedding": true, "forced_eos_token_id": 2,
            "share_encoder_decoder_embeddings": true
        },
        |config, vb| marian::MTModel::new(&config, vb),
        |model, at| {
            let encoded = model.encoder().forward(&ids(at), 0)?;
            model.decode(&ids(1 - at), &encoded, 0)
        }
    ),
    model!(
        "whisper",
        {"num_mel_bins": 3, "max_source_positions": 4, "max_target_positions": 8},
        |config, vb| whisper::model::Whisper::load(&vb, config),
        |model, at| {
            let heard = model.encoder.forward(&features(&[1, 3, 8], at), true)?;
            let decoded = model.decoder.forward(&ids(at), &heard, true)?;
            model.decoder.final_linear(&decoded)
        }
    ),
    model!("vit", {}, |config, vb| vit::Model::new(&config, 3, vb), |model, at| model.forward(&image(at))),
    model!("siglip", {}, |config, vb| siglip::VisionModel::new(&config, true, vb), |model, at| model
        .forward(&image(at))),
    model!(
        "segformer",
        {
            "num_encoder_blocks": 2, "depths": [1, 1], "sr_ratios": [2, 1], "hidden_sizes": [4, 8], "patch_sizes": [3, 3],
            "strides": [2, 2], "num_attention_heads": [1, 2], "mlp_ratios": [1, 1], "decoder_hidden_size": 8
        },
        |config, vb| segformer::ImageClassificationModel::new(&config, 3, vb),
        |model, at| model.forward(&image(at))
    ),
];

fn load_granite(config: granite::GraniteConfig, vb: VarBuilder) -> Result<(granite::Granite, granite::Cache)> {
    let config = config.into_config(true);
    Ok((granite::Granite::load(vb, &config)?, granite::Cache::new(true, DType::F32, &config, &Device::Cpu)?))
}

fn load_mamba(config: mamba::Config, vb: VarBuilder) -> Result<(mamba::Model, mamba::State)> {
    Ok((mamba::Model::new(&config, vb)?, mamba::State::new(1, &config, DType::F32, &Device::Cpu)?))
}

fn check_trains(build: Build) -> Result<()> {
    let tensors = invent_weights(build)?;
    let gradients_at = |stage| {
        let mut ranks = on_ranks(2, ZeroConfig::new(stage), &tensors, build, |zero, forward| {
            zero.backward(&score(&forward(zero.group().rank())?)?, 1)?;
            let gradients = zero.gradients()?;
            zero.step().map(|_audited| gradients)
        })?;
        Result::Ok(ranks.remove(0))
    };
    let gradients = gradients_at(Stage::Replicated)?;
    assert_eq!(gradients.len(), tensors.len());
    assert_gradients(&gradients_at(Stage::Weights)?, &gradients, "stage 3 against stage 0");
    check_slopes(&tensors, &gradients, |tensors| {
        let loss = |sample| score(&build(plain(tensors))?(sample)?)?.to_scalar::<f32>();
        Ok((loss(0)? + loss(1)?) / 2.0)
    })
}

#[test]
fn gradients_match_finite_differences_and_stage_3_matches_stage_0() {
    let failed = TRAINS.iter().filter_map(|(name, build)| Some(format!("{name}: {}", check_trains(*build).err()?)));
    assert_eq!(failed.collect::<Vec<_>>(), Vec::<String>::new());
}

const FOLDS: &str = "folds its branches and batch norms into one kernel as it loads";
const WEIGHT_NORM: &str = "applies weight normalisation as it loads";

type Load = fn(VarBuilder<'static>) -> Result<()>;

const REFUSED: &[(&str, &str, Load)] = &[
    ("fastvit", FOLDS, |vb| fastvit::fastvit(&fastvit::Config::t8(), 3, vb).map(drop)),
    ("mobileone", FOLDS, |vb| mobileone::mobileone(&mobileone::Config::s0(), 3, vb).map(drop)),
    ("repvgg", FOLDS, |vb| repvgg::repvgg(&repvgg::Config::a0(), 3, vb).map(drop)),
    ("encodec", WEIGHT_NORM, |vb| encodec::Model::new(&Default::default(), vb).map(drop)),
    ("dac", WEIGHT_NORM, |vb| {
        let own = json!({
            "num_codebooks": 2, "model_bitrate": 8, "codebook_size": 4, "latent_dim": 8, "frame_rate": 8, "sampling_rate": 8
        });
        dac::Model::new(&tiny(own), vb).map(drop)
    }),
    ("snac", WEIGHT_NORM, |vb| {
        let own = json!({
            "sampling_rate": 8, "encoder_dim": 4, "encoder_rates": [2], "decoder_dim": 8, "decoder_rates": [2],
            "codebook_size": 4, "codebook_dim": 2, "vq_strides": [1], "noise": false, "depthwise": false
        });
        snac::Model::new(&tiny(own), vb).map(drop)
    }),
    ("rwkv_v7", "copies its weights as it loads", |vb| {
        let (version, intermediate_size) = (rwkv_v7::ModelVersion::V7, None);
        let config = rwkv_v7::Config {
            version,
            vocab_size: 11,
            hidden_size: 8,
            num_hidden_layers: 1,
            head_size: 4,
            intermediate_size,
            rescale_every: 0,
        };
        rwkv_v7::Model::new(&config, vb).map(drop)
    }),
];

#[test]
fn a_model_that_computes_with_its_weights_as_it_loads_is_refused() {
    let errors = REFUSED.iter().map(|(name, _, load)| {
        // RWKV-7 takes some of its sizes from the stored tensors.
        let stored = (*name == "rwkv_v7").then(|| Weights::from_tensors(invent_weights(load).unwrap()));
        let error = Blueprint::of(&ZeroConfig::stage3(), &stored.unwrap_or_else(Weights::random), load).err();
        format!("{name}: {}", error.map(|error| error.to_string()).unwrap_or_default())
    });
    let unexplained: Vec<String> = errors.filter(|error| !error.contains("while it is being built")).collect();
    assert_eq!(unexplained, Vec::<String>::new());
}

fn table() -> String {
    let is_model =
        |name: &&&str| !name.starts_with("quantized_") && !["with_tracing", "llama2_c_weights"].contains(name);
    let mut rows: Vec<(usize, String)> = Vec::new();
    for name in candle_zero_transformers::MODEL_MODULES.iter().filter(is_model) {
        let (group, status) = match REFUSED.iter().find(|(module, ..)| module == name) {
            _ if crate::stock::CASES.iter().any(|(_, module)| module == name) => (0, "matches PyTorch".to_owned()),
            _ if TRAINS.iter().any(|(module, _)| module == name) => (1, "trains".to_owned()),
            Some((_, reason, _)) => (2, format!("refused: {reason}")),
            None => (3, "untested".to_owned()),
        };
        rows.push((group, format!("| `{name}` | {status} |\n")));
    }
    rows.sort();
    assert!(rows.iter().filter(|(group, _)| *group < 2).count() >= 25);
    rows.into_iter().map(|(_, row)| row).collect()
}

#[test]
fn the_documented_table_is_what_the_tests_show() {
    const HEADER: &str = "| Module | Status |\n| --- | --- |\n";
    let (path, table) = ("docs/models.md", table());
    let page = std::fs::read_to_string(path).unwrap();
    let (before, documented) = page.split_once(HEADER).unwrap();
    if std::env::var_os("UPDATE_DOCS").is_some() {
        return std::fs::write(path, [before, HEADER, &table].concat()).unwrap();
    }
    assert!(documented == table, "{path} is out of date: run this test with UPDATE_DOCS=1");
}
