//! LoRA on a base in NF4, and DoRA.

use std::fs;
use std::path::Path;

use candle_core::Device;
use serde_json::json;
use tempfile::TempDir;

use crate::bad_input::assert_refused;
use crate::families::{config_with, save};
use crate::lora::{check_adapter_case, merged};
use crate::offload;
use crate::reference::{RECIPE, layout};
use crate::support::*;
use crate::training::eval_loss;

const CASES: [&str; 3] = ["llama_qlora", "llama_qlora_stored", "llama_dora"];

#[test]
fn each_follows_peft_at_every_stage_and_with_offload() {
    let disk = offload::disk();
    for (index, name) in (0..).zip(CASES) {
        check_adapter_case(name, &layout(0, 1, false, false));
        check_adapter_case(name, &layout(3, 3, true, true));
        check_adapter_case(name, &format!("{} --tile-tokens 29", layout(index, 2, false, false)));
        check_adapter_case(name, &format!("{} {}", layout(3, 2, false, true), offload::flags("nvme", "nvme", &disk)));
    }
}

#[cfg(feature = "stock")]
#[test]
fn each_follows_peft_as_a_stock_model() {
    CASES
        .iter()
        .for_each(|name| check_adapter_case(name, &format!("{} --implementation stock", layout(3, 2, false, true))));
}

fn train(name: &str, flags: &str) -> Trained {
    let flags = format!("{RECIPE} --lora-r 2 --learning-rate 0.01 {flags}");
    Trained::new(&case(name), &case(name).join("train.jsonl"), &flags)
}

/// The adapter needs no flag to find the base that it was trained on, and the merged model needs no adapter.
#[test]
fn any_family_trains_alike_on_any_layout_and_merges_into_what_training_saw() {
    let (nf4, spread) = ("--quantize nf4", "--expert-parallel-size 2");
    for (name, own, sharded) in [
        ("llama_qlora_stored", "--use-dora".to_owned(), ""),
        ("t5_gated", format!("{nf4} --use-rslora"), ""),
        ("gpt2", format!("{nf4} --use-dora"), ""),
        ("bert_classify", format!("{nf4} --no-double-quant"), ""),
        ("qwen3_5_text", format!("{nf4} --lora-target-modules all-linear"), ""),
        ("mixtral", format!("{nf4} --lora-target-modules w1,w2,q_proj"), spread),
        ("gpt_oss", format!("{nf4} --lora-target-modules gate_up_proj"), spread),
    ] {
        let data = case(name).join("train.jsonl");
        let flags = format!("{own} --max-steps 2 --eval-data {}", data.display());
        let alone = train(name, &format!("{flags} {}", layout(0, 1, false, false)));
        let shared = train(name, &format!("{flags} {} {sharded}", layout(3, 4, false, true)));
        shared.assert_series(&alone.series("loss"), &alone.series("grad_norm"), name);
        for model in [alone.folder.path(), merged(alone.folder.path()).path()] {
            assert_close(eval_loss(model, &data, ""), alone.series("eval_loss")[1], 1e-5, name);
        }
        assert!(!merged(alone.folder.path()).path().join("adapter_quantization.json").exists());
        let unquantized = read_json(case(name).join("expected.json"))["losses"][0].as_f64().unwrap();
        assert!((alone.series("loss")[0] / unquantized - 1.0).abs() > 2e-5, "{name}");
    }
}

#[test]
fn the_flag_also_quantizes_what_a_checkpoint_of_bitsandbytes_has_left_plain() {
    let config = read_json(case("llama_qlora_stored").join("config.json"));
    let plain = config_with("llama_qlora", json!({ "quantization_config": config["quantization_config"] }));
    let (model, flags) = (case_with_config("llama_qlora", &plain), "--quantize nf4 --max-steps 1");
    let own =
        Trained::new(model.path(), &case("llama_qlora").join("train.jsonl"), &format!("{RECIPE} --lora-r 2 {flags}"));
    assert_eq!(own.series("loss"), train("llama_qlora", flags).series("loss"));
    let mut again = train_command(
        own.folder.path(),
        &case("llama_qlora").join("train.jsonl"),
        &model.path().join("out"),
        "--dry-run --json",
    );
    assert_eq!(run(&mut again).success().json()["quantize"], "nf4");
}

#[test]
fn a_new_dora_adapter_changes_nothing_at_first() {
    let first_loss =
        |flags: &str| train("llama_qlora", &format!("--max-steps 1 --quantize nf4 {flags}")).series("loss")[0];
    assert_close(first_loss("--use-dora"), first_loss(""), 1e-6, "the loss");
}

#[test]
fn a_run_goes_on_under_another_layout_but_not_on_another_base() {
    for (name, own) in [("llama_qlora", "--quantize nf4 --use-dora"), ("llama_qlora_stored", "")] {
        let whole = train(name, &format!("{own} {} --save-steps 3", layout(3, 2, false, false)));
        let Trained { folder, .. } =
            train(name, &format!("{own} {} --max-steps 3 --save-steps 3", layout(3, 3, false, false)));
        let resume = |own: &str| {
            let flags =
                format!("{RECIPE} --lora-r 2 --learning-rate 0.01 --resume {} {own}", layout(1, 1, false, false));
            run(&mut train_command(&case(name), &case(name).join("train.jsonl"), folder.path(), &flags))
        };
        assert!(own.is_empty() || resume("--use-dora").stderr.contains("--quantize"));
        let exit = resume(own).success();
        Trained::of(folder, exit).assert_series(&whole.series("loss"), &whole.series("grad_norm"), name);
        let [of_checkpoint, of_adapter] = ["checkpoint-8", ""].map(|within| merged(&whole.folder.path().join(within)));
        let weights = |folder: TempDir| read_tensors(folder.path().join("model.safetensors"));
        assert_identical(&weights(of_checkpoint), &weights(of_adapter), name);
    }
}

#[test]
fn the_base_is_planned_and_sent_in_4_bits() {
    let (flags, sizes) =
        ("--lora-r 1 --ranks 2", json!({ "hidden_size": 512, "intermediate_size": 1024, "num_hidden_layers": 8 }));
    let config = config_with("llama_qlora", sizes);
    let (model, matrices) = (case_with_config("llama_qlora", &config), 8.0 * 512.0 * (2.5 * 512.0 + 3.0 * 1024.0));
    let workload =
        json!({ "rows": 1, "seq": 4, "accumulate": 1, "recompute": false, "offload": "none", "config": config });
    fs::write(model.path().join("workloads.json"), json!({ "own": workload }).to_string()).unwrap();
    let sent = |base: &str| {
        let mut bench = command();
        bench.arg("bench").arg(model.path().join("workloads.json")).args(["own", "--device", "cpu", "--steps", "1"]);
        bench.args(["--warmup", "0", "--ranks", "2", "--set", &json!({ "lora": 1, "base": base }).to_string()]);
        run(&mut bench).success().json()["bytes_sent"].as_f64().unwrap()
    };
    assert!(sent("nf4") < sent("none") / 6.0);
    let planned = |own: &str| {
        let plan = offload::plan(&model, &format!("{flags} --device cpu --stage 0 {own}"));
        plan["state_bytes"]["weights"]["device"].as_f64().unwrap()
    };
    // Beside room for the gate's and the value's matrices in f32.
    for (own, bits) in [("--quantize nf4", 4.127), ("--quantize nf4 --no-double-quant", 4.5)] {
        assert_close(planned("") - planned(own), matrices * (4.0 - bits / 8.0) - 8.0 * 512.0 * 1024.0, 2e-3, own);
    }
}

#[test]
fn what_cannot_be_quantized_or_read_is_refused_by_name() {
    let refused = |model: &Path, flags: &str, words: &str| {
        assert_refused(model, &case("llama_qlora").join("train.jsonl"), flags, &[words]);
    };
    for (name, flags, words) in [
        ("llama_qlora", "--quantize nf4", "--lora-r"),
        ("llama_qlora_stored", "", "--lora-r"),
        ("llama_qlora", "--lora-r 2 --no-double-quant", "needs --quantize nf4"),
        ("llama_qlora", "--lora-r 2 --quantize nf4 --from-scratch", "--from-scratch"),
        ("llama_qlora_stored", "--lora-r 2 --quantize nf4 --no-double-quant", "in NF4 already"),
        ("llama_qlora", "--lora-r 2 --use-dora --lora-dropout 0.1", "lora_dropout"),
        ("mixtral", "--lora-r 2 --use-dora --lora-target-modules w1", "use_dora"),
    ] {
        refused(&case(name), flags, words);
    }
    for (method, words) in [
        (json!({ "quant_method": "gptq", "bits": 4 }), "GPTQ"),
        (json!({ "quant_method": "awq" }), "AWQ"),
        (json!({ "quant_method": "bitsandbytes", "load_in_8bit": true }), "8 bits"),
        (json!({ "quant_method": "bitsandbytes", "load_in_4bit": true, "bnb_4bit_quant_type": "fp4" }), "FP4"),
    ] {
        let config = config_with("llama_qlora", json!({ "quantization_config": method }));
        refused(case_with_config("llama_qlora", &config).path(), "--lora-r 2", words);
    }
    let name = "llama_qlora_stored";
    let (model, scales) =
        (case_with_config(name, &config_with(name, json!({}))), "model.layers.1.mlp.up_proj.weight.absmax");
    let mut weights = candle_core::safetensors::load(case(name).join("model.safetensors"), &Device::Cpu).unwrap();
    let whole = weights.remove(scales).unwrap();
    save(&weights, &model);
    refused(model.path(), "--lora-r 2", scales);
    weights.insert(scales.to_owned(), whole.narrow(0, 0, 9).unwrap());
    save(&weights, &model);
    refused(model.path(), "--lora-r 2", "model.layers.1.mlp.up_proj.weight");
    weights.insert(scales.to_owned(), whole);
    let of_groups = weights.get_mut(&scales.replace("absmax", "nested_absmax")).unwrap();
    *of_groups = (&*of_groups * f64::NAN).unwrap();
    save(&weights, &model);
    let exit =
        run(&mut train_command(model.path(), &case(name).join("train.jsonl"), &model.path().join("out"), "--lora-r 2"));
    assert!(exit.stderr.contains("layers.1.mlp.up_proj") && exit.stderr.contains("not finite"), "{}", exit.stderr);
}

#[cfg(feature = "cuda")]
mod gpu {
    use super::*;

    #[test]
    fn each_follows_peft_in_f32() {
        let layouts =
            [layout(3, 2, false, true), layout(3, 1, true, false) + " --offload-param cpu", layout(0, 1, false, false)];
        for (name, layout) in CASES.into_iter().zip(layouts) {
            check_adapter_case(name, &format!("--device cuda --dtype f32 {layout}"));
        }
    }

    #[test]
    fn bf16_stays_near_the_cpu() {
        for (name, own) in [("llama_qlora", "--use-dora"), ("gpt_oss", "")] {
            let flags = format!("--quantize nf4 {own} --max-steps 2 {}", layout(3, 1, false, false));
            let [exact, narrow] =
                ["", "--device cuda --dtype bf16"].map(|device| train(name, &format!("{flags} {device}")));
            assert_close(narrow.series("loss")[1], exact.series("loss")[1], 1e-2, name);
            assert_close(narrow.series("grad_norm")[0], exact.series("grad_norm")[0], 5e-2, name);
        }
    }
}
