//! Label smoothing and NEFTune.

use candle_core::{DType, Device, Result, Tensor};
use candle_zero_kernels::{mix, noise};
use serde_json::json;

use crate::bad_input::assert_refused;
use crate::evaluation::recorded;
use crate::families::{config_with, save};
use crate::reference::layout;
use crate::support::*;
use crate::training::{Data, eval_loss, start};

fn check_smoothing(name: &str, flags: &str) {
    let flags = format!("--label-smoothing-factor 0.2 {flags}");
    let (loss, mut gradients) = first_gradients(&case(name), &case(name).join("train.jsonl"), &flags);
    let expected = read_tensors(format!("tests/reference/scores/smoothed_{name}.safetensors"));
    gradients.retain(|name, _| expected.contains_key(name));
    assert_close(loss, recorded()["smoothed"][name].as_f64().unwrap(), 1e-5, &flags);
    assert_gradients(&gradients, &expected, &format!("{name} {flags}"));
}

#[test]
fn label_smoothing_follows_transformers() {
    for (name, more) in [
        ("llama", ""),
        ("gemma2", ""),
        ("gemma2", "--tile-rows 50"),
        ("t5", "--partition-activations"),
        ("rwkv", "--tile-tokens 9"),
        ("bert_classify", ""),
        #[cfg(feature = "stock")]
        ("llama", "--implementation stock"),
    ] {
        check_smoothing(name, &format!("{} {more}", layout(3, 2, true, false)));
    }
}

/// No token stands twice, so each one's noise can be put into the table instead.
fn check_noise(device: &str) -> Result<()> {
    let rows: [Vec<u32>; 2] = [(10..17).collect(), (40..60).collect()];
    let (data, mut weights) = (Data::new(&rows.each_ref().map(|ids| json!({ "input_ids": ids }))), start("llama"));
    let table = weights.get_mut("model.embed_tokens.weight").unwrap();
    for (ids, index) in rows.iter().zip(0..) {
        let (key, width) = (mix(mix(mix(!42, 1), index), 0), table.dim(1)?);
        let keys = Tensor::from_iter((0..ids.len() as u64).map(|at| mix(key, at) as u32), &Device::Cpu)?;
        let amplitudes =
            Tensor::full(5.0 / ((ids.len() * width) as f32).sqrt(), ids.len(), &Device::Cpu)?.contiguous()?;
        *table = table.index_add(
            &Tensor::new(&ids[..], &Device::Cpu)?,
            &noise(&keys, &amplitudes, width, DType::F32)?,
            0,
        )?;
    }
    let noisy = case_with_config("llama", &config_with("llama", json!({})));
    save(&weights, &noisy);
    let expected = first_gradients(noisy.path(), &data.path(), "");
    let (loss, gradients) = first_gradients(&case("llama"), &data.path(), &format!("--neftune-noise-alpha 5 {device}"));
    assert_close(loss, expected.0, 1e-5, "the loss");
    assert_gradients(&gradients, &expected.1, "with noise");
    Ok(())
}

#[test]
fn each_sample_gets_noise_by_its_own_length() -> Result<()> {
    check_noise("")
}

#[cfg(feature = "cuda")]
#[test]
fn on_the_gpu() -> Result<()> {
    let device = "--device cuda --dtype f32 --ranks 1";
    ["llama", "gemma2"]
        .into_iter()
        .for_each(|name| check_smoothing(name, &format!("{device} --per-device-train-batch-size 12")));
    check_noise(device)
}

#[test]
fn noise_is_the_same_on_any_layout_and_no_evaluation_has_either() {
    for name in ["llama", "t5", "bert_classify"] {
        let (model, data, noise) = (case(name), case(name).join("train.jsonl"), "--neftune-noise-alpha 5");
        let (_, expected) = first_gradients(&model, &data, &format!("{noise} {}", layout(3, 1, false, false)));
        let plain = read_tensors(model.join("grads.safetensors"));
        assert!(
            plain
                .iter()
                .all(|(name, own)| name.contains("key.bias") || distance(&expected[name], own) > 1e-3 * norm(own)),
            "{name}"
        );
        for flags in [layout(3, 3, true, true), layout(2, 2, false, false) + " --partition-activations"] {
            assert_gradients(&first_gradients(&model, &data, &format!("{noise} {flags}")).1, &expected, &flags);
        }
        let both = format!("{noise} --label-smoothing-factor 0.2");
        assert_eq!(eval_loss(&model, &data, &both), eval_loss(&model, &data, ""), "{name}");
    }
}

#[test]
fn where_they_cannot_act_they_are_refused() {
    for (name, flags, words) in [
        ("rwkv", "--neftune-noise-alpha 5", "RWKV"),
        ("llama", "--neftune-noise-alpha=-1", "at least 0"),
        ("llama", "--label-smoothing-factor 1", "below 1"),
        ("llama", "--label-smoothing-factor 0.1 --objective dpo", "supervised"),
        ("bert_regression", "--label-smoothing-factor 0.1", "words or classes"),
    ] {
        assert_refused(&case(name), &case(name).join("train.jsonl"), flags, &[words]);
    }
}
