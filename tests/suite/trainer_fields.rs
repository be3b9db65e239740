//! Files for transformers' `Trainer` and TRL's `SFTTrainer`.

use serde_json::{Map, Value, json};

use crate::bad_input::assert_refusal;
use crate::config_file::{RUN_FLAGS, settings_of, with_file};
use crate::support::*;

fn dry_run(name: &str, text: &str, flags: &str) -> Exit {
    with_file(name, text, &format!("{RUN_FLAGS} --output-dir never-written {flags}"))
}

fn defaults() -> Map<String, Value> {
    serde_json::from_str(include_str!("../reference/trainer/fields.json")).unwrap()
}

#[test]
fn a_file_with_the_default_of_every_field_runs() {
    let mut fields = defaults();
    assert!(fields.len() > 150);
    // TRL's default learns the prompts of chats too.
    assert!(dry_run("all.json", &json!(fields).to_string(), "").stderr.contains("`assistant_only_loss` cannot"));
    fields["assistant_only_loss"] = true.into();
    let settings = dry_run("all.json", &Value::Object(fields).to_string(), "").success().json();
    assert_eq!(
        ["learning_rate", "max_length", "save_steps"].map(|key| &settings[key]),
        [&json!(2e-5), &json!(1024), &json!(500)]
    );
    assert_eq!(settings["lora_r"], Value::Null);
}

#[test]
fn another_value_of_any_field_acts_or_is_named() {
    let usual = settings_of(&dry_run("none.json", "{}", "").success());
    // Flags override the first three, and the others ask for what happens here anyway.
    let quiet = "model_name_or_path dataset_name output_dir use_cpu bf16 assistant_only_loss use_bnb_nested_quant dataset_test_split";
    for (field, default) in defaults().into_iter().filter(|(field, _)| !quiet.split(' ').any(|own| own == field)) {
        let other = match &default {
            Value::Bool(on) => json!(!on),
            Value::Number(number) if number.is_f64() => json!(0.25),
            Value::Number(_) => json!(7),
            _ => json!("other"),
        };
        let exit = dry_run("one.json", &json!({ &field: other }).to_string(), "");
        let is_named = [field.clone(), field.replace('_', "-")].iter().any(|name| exit.stderr.contains(name));
        let is_told =
            is_named || !exit.stderr.lines().all(|line| !line.starts_with("note") && !line.starts_with("error"));
        let is_applied = exit.code == Some(0) && (settings_of(&exit) != usual || usual[&field] == other);
        assert!((is_told || is_applied) && !exit.stderr.contains("is not a setting"), "{field}: {}", exit.stderr);
    }
}

#[test]
fn a_usual_file_gives_what_its_flags_give() {
    let file = "use_peft: true\nlora_alpha: 8\nsave_strategy: epoch\nsave_steps: 500\neval_strategy: no\nlogging_steps: 5\n\
                per_device_train_batch_size: 5\nreport_to: none\npacking: true\nmax_seq_length: 64\nhub_token: hf_secret\n";
    let flags = "--lora-r 16 --lora-alpha 8 --lora-dropout 0.05 --save-steps 10 --per-device-train-batch-size 5 --max-length 64";
    let exit = dry_run("sft.yaml", file, "--packing False --ranks 1").success();
    assert!(exit.stderr.contains("`logging_steps`") && !exit.stderr.contains("hf_secret"), "{}", exit.stderr);
    let mut expected = settings_of(&dry_run("none.json", "{}", &format!("{flags} --ranks 1")).success());
    let rows = std::fs::read_to_string(case("llama").join("train.jsonl")).unwrap().lines().count();
    expected["save_steps"] = rows.div_ceil(5).into();
    assert_eq!(settings_of(&exit), expected);
    assert_eq!(dry_run("none.json", "{}", "--packing=true --max-length 64").success().json()["packing"], true);
}

#[test]
fn a_flag_wins_over_what_a_field_becomes() {
    for (file, flags, key, expected) in [
        ("save_strategy: epoch", "--save-steps 5", "save_steps", json!(5)),
        ("use_peft: false\nlora_alpha: 16", "--lora-r 4", "lora_alpha", json!(16.0)),
        ("report_to: wandb\nseed: 3", "--report-to none", "seed", json!(3)),
        ("max_length: 32", "--packing --packing false", "packing", json!(false)),
    ] {
        assert_eq!(dry_run("a.yaml", file, flags).success().json()[key], expected, "{file}");
    }
    for file in ["use_peft: 'true'", "load_in_4bit: 1", "fp16: ture"] {
        assert_refusal(&dry_run("a.yaml", file, ""), &["line 1", "true or false"]);
    }
}

#[test]
fn a_dataset_is_evaluated_on_its_test_split_alone() {
    let folder = tempfile::TempDir::new().unwrap();
    let add = |name: &str| std::fs::copy(case("llama").join("train.jsonl"), folder.path().join(name)).unwrap();
    let file = json!({ "model": case("llama"), "dataset_name": folder.path(), "evaluation_strategy": "epoch" });
    let dry_run =
        || with_file("a.json", file.to_string(), "train --dry-run --json --device cpu --output-dir never-written");
    add("train.jsonl");
    add("validation.jsonl");
    assert_refusal(&dry_run(), &["no split `test`", "validation.jsonl"]);
    add("test.jsonl");
    let told = dry_run().success().stderr;
    assert!(told.contains("taking `test.jsonl`") && !told.contains("taking `validation"), "{told}");
}

#[test]
fn several_datasets_become_weighted_sources() {
    let rows = case("llama").join("train.jsonl");
    for (mut file, expected) in [
        (json!({ "datasets": [{ "path": rows, "split": "train", "data_dir": null }, { "path": rows }] }), 96),
        (json!({ "dataset_mixer": { rows.to_str().unwrap(): 0.25 } }), 12),
    ] {
        file["model"] = json!(case("llama"));
        let exit =
            with_file("a.json", file.to_string(), "train --dry-run --json --device cpu --output-dir never-written");
        assert_eq!(exit.success().json()["rows"], expected);
    }
}
