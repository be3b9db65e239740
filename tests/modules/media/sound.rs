//! Models of speech, and codecs. Codes have no gradient, so a codec's encoder is checked by what it turns into them.

use candle_core::{D, DType, Device, IndexOp, Module};
use candle_zero_nn::VarBuilder;
use candle_zero_nn::attention::causal_mask;
use candle_zero_transformers::generation::LogitsProcessor;
use candle_zero_transformers::models::*;

use super::*;
use crate::stock_support::{invent_weights, plain};

pub const CASES: &[Case] = &[
    model!("whisper", |config, vb| whisper::model::Whisper::load(&vb, config), |model, at| {
        let heard = model.encoder.forward(&features(&[2, 3, 8], at), true)?;
        let decoded = model.decoder.forward(&two_texts(at), &heard, true)?;
        model.decoder.final_linear(&decoded)
    }),
    model!("voxtral", |config, vb| voxtral::VoxtralForConditionalGeneration::new(&config, vb), |model, at| {
        let mut cache = voxtral::VoxtralCache::new(true, DType::F32, model.text_config(), &Device::Cpu)?;
        model.forward(&prompt(at), Some(&features(&[1, 3, 8], at)), &mut cache, 0)
    }),
    model!("dac", |config, vb| dac::Model::with_sizes(&config, 2, 4, &[2], vb), |model, at| {
        joined(&[model.encoder.forward(&clips(at))?, model.decode_codes(&codes(at)?)?])
    }),
    model!("encodec", |config, vb| encodec::Model::new(&config, vb), |model, at| {
        model.encode(&clips(at))?;
        joined(&[model.encode_pre_quantize(&clips(at))?, model.decode(&codes(at)?)?])
    }),
    model!("snac", |config, vb| snac::Model::new(&config, vb), |model, at| {
        model.encode(&clips(at))?;
        let (coarse, fine) = (two_texts(at).narrow(1, 0, 2)?, two_texts(at).narrow(1, 1, 4)?);
        joined(&[model.encoder.forward(&clips(at))?, model.decode(&[&coarse, &fine])?])
    }),
    model!("mimi", |Any {}, vb| load_mimi(vb), |model, at| {
        model.encode(&clips(at))?;
        joined(&[model.encode_pre_quantize(&clips(at))?, model.decode(&codes(at)?)?])
    }),
    model!("csm", |config, vb| load_csm(&config, vb), |model, at| {
        let tokens = frames(at)?;
        model.frame_logits(&tokens, &tokens.ne(4u32)?, &frames(at + 1)?.narrow(2, 0, 3)?)
    }),
    model!("metavoice", |config, vb| metavoice::transformer::Model::new(&config, vb), |model, at| {
        model.forward(&two_texts(at), &features(&[1, 1, 3], at), 0)
    }),
    model!("metavoice.second_stage", |Any {}, vb| load_second_stage(vb), |model, at| joined(
        &model.forward(&codes(at)?)?
    )),
    // The rest of `parler_tts::Model` is a T5 encoder and a DAC.
    model!("parler_tts", |config, vb| parler_tts::Decoder::new(&config, vb), |model, at| {
        let (text, description) = (features(&[2, 2, 8], at), features(&[2, 3, 8], at + 1));
        let mask = causal_mask(7, 0, None, DType::F32, &Device::Cpu)?;
        joined(&model.forward(&codes(at)?, Some(&text), Some(&mask), &description, None, 0)?)
    }),
];

fn clips(sample: usize) -> Tensor {
    features(&[2, 1, 12], sample)
}

/// Of two clips, from two codebooks.
fn codes(sample: usize) -> Result<Tensor> {
    Tensor::stack(&[two_texts(sample), two_texts(sample + 1)], 1)
}

/// Three codes and a text token at each position.
fn frames(sample: usize) -> Result<Tensor> {
    Tensor::stack(&[0, 1, 2, 3].map(|shift| two_texts(sample + shift)), 2)
}

fn load_mimi(vb: VarBuilder) -> Result<mimi::Model> {
    let mut config = mimi::Config::v0_1(Some(2));
    (config.sample_rate, config.frame_rate, config.quantizer_bins, config.quantizer_dim) = (4.0, 1.0, 11, 3);
    config.seanet = mimi::seanet::Config { dimension: 8, n_filters: 2, ratios: vec![2], ..config.seanet };
    config.transformer = mimi::transformer::Config {
        d_model: 8,
        num_heads: 2,
        num_layers: 1,
        dim_feedforward: 6,
        context: 4,
        max_seq_len: 10,
        ..config.transformer
    };
    mimi::Model::new(config, vb)
}

fn load_csm(config: &Value, vb: VarBuilder) -> Result<csm::Model> {
    csm::Model::with_sizes(&tiny(config.clone()), part(config, "backbone"), part(config, "decoder"), vb)
}

fn load_second_stage(vb: VarBuilder) -> Result<metavoice::gpt::Model> {
    let config = metavoice::gpt::Config {
        block_size: 8,
        vocab_sizes: vec![11, 11],
        target_vocab_sizes: vec![5, 5],
        n_layer: 1,
        n_head: 2,
        n_embd: 8,
        ..metavoice::gpt::Config::cfg1b_v0_1()
    };
    metavoice::gpt::Model::new(config, vb)
}

#[test]
fn each_trains() {
    check_all(CASES);
}

#[test]
fn csm_rates_highest_the_frame_that_it_generates() -> Result<()> {
    let load = |vb: VarBuilder<'static>| load_csm(&config_of("csm"), vb);
    let mut model = load(plain(&invent_weights(load)?))?;
    let tokens = frames(0)?.narrow(0, 0, 1)?;
    let mask = tokens.ne(4u32)?;
    for len in 1..=5 {
        model.clear_kv_cache();
        let mut greedy = LogitsProcessor::new(0, None, None);
        let frame = model.generate_frame(&tokens.narrow(1, 0, len)?, &mask.narrow(1, 0, len)?, 0, &mut greedy)?;
        let logits =
            model.frame_logits(&tokens, &mask, &Tensor::new(&*frame, &Device::Cpu)?.broadcast_left((1, 5))?)?;
        assert_eq!(logits.i((0, len - 1))?.argmax(D::Minus1)?.to_vec1::<u32>()?, frame);
    }
    Ok(())
}

#[test]
fn whisper_runs_in_bf16() -> Result<()> {
    let load = |vb: VarBuilder<'static>| whisper::model::Whisper::load(&vb, config_of("whisper"));
    let mut model = load(plain(&invent_weights(load)?).to_dtype(DType::BF16))?;
    let heard = model.encoder.forward(&features(&[2, 3, 8], 0).to_dtype(DType::BF16)?, true)?;
    assert_eq!(model.decoder.forward(&two_texts(0), &heard, true)?.dtype(), DType::BF16);
    Ok(())
}
