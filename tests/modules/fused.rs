//! In an engine these run as fused layers. Outside one they run upstream's own code, which candle differentiates.

use candle_core::{Result, Tensor, Var};
use candle_zero_transformers::models::*;
use candle_zero_transformers::training::{CausalLm, Seq2SeqBatch};
use serde_json::json;

use crate::case::*;
use crate::stock_support::*;
use crate::support::{Tensors, assert_gradients};

macro_rules! decoder {
    ($name:literal, $keys:tt, |$config:ident, $vb:ident| $load:expr) => {
        Case {
            name: $name,
            build: |$vb| {
                let $config = tiny(json!($keys));
                let model = $load?;
                Ok(Box::new(move |at| model.logits(&Tensor::cat(&[ids(at), ids(at + 1)], 0)?)))
            },
        }
    };
}

fn load_llama(config: llama::LlamaConfig, vb: candle_zero_nn::VarBuilder) -> Result<llama::Llama> {
    llama::Llama::load(vb, &config.into_config(false))
}

const CASES: &[Case] = &[
    decoder!(
        "llama",
        {"rope_scaling": {
            "rope_type": "llama3", "factor": 4, "low_freq_factor": 1, "high_freq_factor": 4,
            "original_max_position_embeddings": 16
        }},
        |config, vb| load_llama(config, vb)
    ),
    decoder!("mistral", {"use_flash_attn": false}, |config, vb| mistral::Model::new(&config, vb)),
    decoder!("qwen2", {"use_sliding_window": true, "max_window_layers": 1, "tie_word_embeddings": true}, |config, vb| {
        qwen2::ModelForCausalLM::new(&config, vb)
    }),
    decoder!("qwen3", {}, |config, vb| qwen3::ModelForCausalLM::new(&config, vb)),
    decoder!("phi3", {}, |config, vb| phi3::Model::new(&config, vb)),
    decoder!(
        "gemma2",
        {"hidden_activation": "gelu_pytorch_tanh", "query_pre_attn_scalar": 7, "final_logit_softcapping": 3},
        |config, vb| gemma2::Model::new(false, &config, vb)
    ),
    decoder!(
        "gemma3",
        {"hidden_activation": "silu", "query_pre_attn_scalar": 7, "rope_local_base_freq": 9, "sliding_window_pattern": 2},
        |config, vb| gemma3::Model::new(false, &config, vb)
    ),
    Case {
        name: "t5",
        build: |vb| {
            let config = t5::Config {
                vocab_size: 11,
                d_model: 8,
                d_kv: 4,
                d_ff: 6,
                num_layers: 2,
                num_heads: 2,
                relative_attention_num_buckets: 8,
                ..Default::default()
            };
            let model = t5::T5ForConditionalGeneration::load(vb, &config)?;
            Ok(Box::new(move |at| {
                let rows = |first| Tensor::cat(&[ids(first), ids(first + 1)], 0);
                let (input_ids, decoder_input_ids) = (rows(at)?, rows(at + 2)?);
                model.logits(&Seq2SeqBatch { input_ids, input_lengths: vec![3, 5], decoder_input_ids, dropout: 0.0 })
            }))
        },
    },
];

#[test]
fn each_has_the_output_and_the_gradients_of_upstreams_code() -> Result<()> {
    for &Case { name, build, .. } in CASES {
        let tensors = invent_weights(build)?;
        let var = |(name, tensor): (&String, &Tensor)| Ok((name.clone(), Var::from_tensor(tensor)?.into_inner()));
        let vars: Tensors = tensors.iter().map(var).collect::<Result<_>>()?;
        let output = build(plain(&vars))?(0)?;
        let grads = score(&output)?.backward()?;
        let mut expected: Tensors =
            vars.iter().map(|(name, var)| (name.clone(), grads.get(var).unwrap().clone())).collect();
        expected.insert("output".to_owned(), output);
        let actual = on_ranks(3, stage3_with_recompute(), &tensors, build, |zero, forward| {
            let (output, spans) = candle_zero_kernels::profile::record(zero.device(), || forward(0))?;
            assert!(spans.iter().any(|span| span.name == "activate"), "it does not run as fused layers");
            zero.backward(&score(&output)?, 1)?;
            Ok(zero.gradients()?.into_iter().chain([("output".to_owned(), output.detach())]).collect())
        })?;
        assert_gradients(&actual[0], &expected, name);
    }
    Ok(())
}
