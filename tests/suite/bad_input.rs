//! Bad input gets one clear message and exit code 2, before anything is written.

use std::fs;
use std::path::Path;

use serde_json::{Value, json};
use tempfile::TempDir;

use crate::support::*;
use crate::training::Data;

#[track_caller]
pub fn assert_refusal(exit: &Exit, words: &[&str]) {
    assert_eq!(exit.code, Some(2), "{}", exit.stderr);
    assert_eq!(exit.stderr.matches("error:").count(), 1, "{}", exit.stderr);
    assert!(!exit.stderr.contains("\n   0: "), "a backtrace: {}", exit.stderr);
    assert!(words.iter().all(|word| exit.stderr.contains(word)) && exit.stdout.is_empty(), "{}", exit.stderr);
}

#[track_caller]
pub fn assert_refused(model: &Path, data: &Path, flags: &str, words: &[&str]) {
    let parent = TempDir::new().unwrap();
    let mut command = train_command(model, data, &parent.path().join("out"), &format!("--ranks 3 {flags}"));
    assert_refusal(&run(command.env("RUST_BACKTRACE", "1")), words);
    assert_eq!(fs::read_dir(parent.path()).unwrap().count(), 0);
}

fn changed(name: &str, changes: Value) -> TempDir {
    let mut config = read_json(case(name).join("config.json"));
    config.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
    case_with_config(name, &config)
}

#[test]
fn damaged_weights() {
    let (model, data) = (changed("llama", json!({})), case("llama").join("train.jsonl"));
    let file = model.path().join("model.safetensors");
    let whole = fs::read(&file).unwrap();
    for len in [0, 100, whole.len() - 1] {
        fs::write(&file, &whole[..len]).unwrap();
        assert_refused(model.path(), &data, "", &["model.safetensors", "truncated"]);
    }
    fs::write(&file, "version https://git-lfs.github.com/spec/v1\n").unwrap();
    assert_refused(model.path(), &data, "", &["model.safetensors", "git lfs pull"]);

    fs::remove_file(&file).unwrap();
    assert_refused(model.path(), &data, "", &["model.safetensors"]);
    let pickle = fs::read("tests/fixtures/pytorch_single/pytorch_model.bin").unwrap();
    fs::write(model.path().join("pytorch_model.bin"), &pickle[..pickle.len() / 2]).unwrap();
    assert_refused(model.path(), &data, "", &["pytorch_model.bin", "truncated"]);
    let index = json!({ "weight_map": { "lm_head.weight": "model-00002-of-00002.safetensors" } });
    fs::write(model.path().join("model.safetensors.index.json"), index.to_string()).unwrap();
    assert_refused(model.path(), &data, "", &["model-00002-of-00002.safetensors"]);
}

#[test]
fn configurations_that_do_not_fit() {
    for (name, changes, words) in [
        (
            "llama",
            json!({ "intermediate_size": 48 }),
            &["model.safetensors", "gate_proj.weight", "[47, 40]", "[48, 40]"][..],
        ),
        ("llama", json!({ "num_hidden_layers": 3 }), &["model.layers.2.", "is not in"]),
        ("llama", json!({ "attention_bias": true }), &["q_proj.bias", "is not in"]),
        ("llama", json!({ "model_type": "lemur" }), &["config.json", "lemur", "unknown architecture"]),
        (
            "llama",
            json!({ "architectures": ["LlamaForQuestionAnswering"] }),
            &["config.json", "LlamaForQuestionAnswering"],
        ),
        (
            "llama",
            json!({ "rope_scaling": { "type": "dynamic", "factor": 4 } }),
            &["config.json", "rope_scaling", "dynamic"],
        ),
        ("llama", json!({ "hidden_act": "mish" }), &["hidden_act", "mish"]),
        ("llama", json!({ "hidden_size": "40" }), &["hidden_size"]),
        ("llama", json!({ "num_attention_heads": 0 }), &["num_attention_heads"]),
        ("llama", json!({ "num_key_value_heads": 3 }), &["num_key_value_heads"]),
        ("llama", json!({ "quantization_config": {} }), &["quantization_config"]),
        ("llama", json!({ "tie_word_embeddings": true }), &["lm_head.weight", "tie_word_embeddings"]),
        ("llama", json!({ "pad_token_id": 135 }), &["pad_token_id", "135"]),
        ("llama", json!({ "is_causal": false }), &["is_causal"]),
        ("llama", json!({ "rms_norm_eps": -1 }), &["rms_norm_eps"]),
        ("t5_gated", json!({ "tie_word_embeddings": true }), &["lm_head.weight", "tie_word_embeddings"]),
        ("t5", json!({ "d_model": null }), &["d_model", "missing"]),
        ("t5", json!({ "tie_word_embeddings": false }), &["lm_head.weight", "is not in"]),
    ] {
        assert_refused(changed(name, changes).path(), &case(name).join("train.jsonl"), "", words);
    }
}

#[test]
fn bad_data() {
    let good = json!({ "input_ids": [5, 6, 7] });
    let refused = |data: &Data, words| assert_refused(&case("llama"), &data.path(), "", words);
    refused(&Data::new(&[]), &["rows.jsonl", "empty"]);
    refused(
        &Data::new(&[good.clone(), json!({ "input_ids": [5, 131] })]),
        &["rows.jsonl", "line 2", "131", "vocabulary"],
    );
    refused(&Data::new(&[json!({ "text": "hello" })]), &["tokenizer.json"]);
    let cut_short = Data::new(&[]);
    fs::write(cut_short.path(), format!("{good}\n{good}\n{{\"input_ids\": [5,")).unwrap();
    refused(&cut_short, &["rows.jsonl", "line 3"]);
    let flags = format!("--eval-data {}", cut_short.path().display());
    assert_refused(&case("llama"), &case("llama").join("train.jsonl"), &flags, &["line 3"]);
    assert_refused(&case("llama"), Path::new("absent.jsonl"), "", &["absent.jsonl"]);
}

#[test]
fn bad_flags() {
    for (flags, word) in [
        ("--stage 4", "--stage"),
        ("--per_device_train_batch_size 0", "at least 1"),
        ("--learning-rate nan", "learning_rate"),
        ("--adam-beta2 1", "beta2"),
        ("--adam-epsilon 1e-60", "epsilon"),
        ("--dropout 1", "dropout"),
        ("--num-train-epochs 0", "epochs"),
        ("--packing", "--max-length"),
        ("--freeze embed", "\"embed\" names no tensor"),
        ("--freeze weight", "nothing is left to train"),
    ] {
        assert_refused(&case("llama"), &case("llama").join("train.jsonl"), flags, &[word]);
    }
}

#[test]
fn a_launcher_that_would_make_ranks_train_alone() {
    let (case, output) = (case("llama"), TempDir::new().unwrap());
    let mut command = train_command(&case, &case.join("train.jsonl"), output.path(), "");
    assert_refusal(&run(command.env("WORLD_SIZE", "2")), &["WORLD_SIZE"]);
}

#[test]
fn an_output_folder_that_is_taken() {
    let (case, data) = (case("llama"), case("llama").join("train.jsonl"));
    let first = Trained::new(&case, &data, "--max-steps 1");
    let folder = first.folder.path();
    let contents =
        || ["config.json", "metrics.jsonl", "model.safetensors"].map(|name| fs::read(folder.join(name)).unwrap());
    let before = contents();
    for model in [&case, folder] {
        assert_refusal(&run(&mut train_command(model, &data, folder, "")), &["already holds a model"]);
    }
    assert_refusal(&run(&mut train_command(&case, &data, &folder.join("config.json/out"), "")), &["cannot write"]);
    assert!(before == contents());
}

#[test]
fn a_flag_of_the_trainer_is_answered_with_its_form_here() {
    for (flag, advice) in [("--local_rank=0", "give --ranks"), ("--bf16 True", "--dtype bf16"), ("--stge 2", "--stage")]
    {
        let exit = run(&mut train_command(&case("llama"), "rows.jsonl".as_ref(), "unwritten".as_ref(), flag));
        assert!(exit.code == Some(2) && exit.stderr.contains(advice), "{flag}: {}", exit.stderr);
    }
}
