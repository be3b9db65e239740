//! Users' files through the command.

use std::fs;
use std::path::{Path, PathBuf};

use serde_json::{Value, json};
use tempfile::TempDir;

use crate::support::*;

fn dry_run(model: &Path, data: &Path, flags: &str) -> Exit {
    let output = TempDir::new().unwrap();
    run(&mut train_command(model, data, output.path(), &format!("--dry-run {flags}")))
}

fn write(folder: &TempDir, name: &str, rows: &[Value]) -> PathBuf {
    let file = folder.path().join(name);
    fs::write(&file, rows.iter().map(|row| format!("{row}\n")).collect::<String>()).unwrap();
    file
}

#[test]
fn several_files_and_the_cache_train_as_the_one_file_does() {
    let (model, folder) = (case("llama"), TempDir::new().unwrap());
    let (whole, flags) = (model.join("train.jsonl"), "--max-steps 2 --eval-share 0.25");
    let expected = Trained::new(&model, &whole, flags);
    assert!(expected.exit.stderr.contains("holding out 12 of 48") && expected.exit.stderr.contains("from 36 rows"));

    let rows = read_lines(&whole);
    let (first, rest) = (write(&folder, "first.jsonl", &rows[..5]), folder.path().join("rest.json"));
    fs::write(&rest, json!(rows[5..]).to_string()).unwrap();
    let flags = format!("{flags} --data {} --cache-dir {}", rest.display(), folder.path().join("cache").display());
    for (layout, is_cached) in [("", false), ("--ranks 2 --per-device-train-batch-size 4", true)] {
        let trained = Trained::new(&model, &first, &format!("{flags} {layout}"));
        assert_eq!(trained.exit.stderr.contains("using the cached tokens"), is_cached);
        trained.assert_series(&expected.series("loss"), &expected.series("grad_norm"), layout);
        assert_close(trained.series("eval_loss")[1], expected.series("eval_loss")[1], 1e-5, layout);
    }
    let both = dry_run(&model, &whole, &format!("--eval-share 0.1 --eval-data {}", whole.display()));
    assert!(both.code == Some(2) && both.stderr.contains("either --eval-data or --eval-share"));
}

#[test]
fn a_dry_run_counts_the_rows_and_shows_one() {
    let folder = TempDir::new().unwrap();
    let rows = [json!({"input_ids": [4]}), json!({"input_ids": [5, 6, 7, 8, 9], "labels": [5, -100, 7, -100, 9]})];
    let data = write(&folder, "rows.jsonl", &rows);
    let shown = dry_run(&case("llama"), &data, "--max-length 4").success();
    assert!(shown.stdout.contains("5 6⟦ 7⟧ 8\n"), "{}", shown.stdout);
    assert!(shown.stderr.contains("1 of 2 rows were cut to 4 tokens (--max-length), and 1 have nothing to learn"));
    let settings = dry_run(&case("llama"), &data, "--max-length 4 --json").success().json();
    assert_eq!([&settings["example"], &settings["data"]], [&json!("5 6⟦ 7⟧ 8"), &json!(data)]);
    assert_eq!([&settings["rows_cut"], &settings["rows_with_nothing_to_learn"]], [1, 1]);
}

/// A BERT without weights, whose tokenizer takes any text.
fn bert() -> TempDir {
    let mut config = read_json(case("bert_pretraining").join("config.json"));
    config["vocab_size"] = 400.into();
    let model = case_with_config("bert_pretraining", &config);
    fs::copy("candle-zero-train/tests/data/recorded/tokenizer.json", model.path().join("tokenizer.json")).unwrap();
    let tokens = json!({"cls_token": "<s>", "sep_token": "</s>", "mask_token": "<|eot|>"});
    fs::write(model.path().join("tokenizer_config.json"), tokens.to_string()).unwrap();
    model
}

#[test]
fn bert_gets_new_masks_each_epoch_and_the_same_on_any_layout() {
    let model = bert();
    let text = model.path().join("text.txt");
    fs::write(&text, "One. Two, three.\nFour five.\n\nSix seven!\nEight.\n\n".repeat(3)).unwrap();
    // Each step is an epoch, and changes no weight.
    let flags = "--from-scratch --learning-rate 0 --max-steps 2 --no-shuffle --per-device-train-batch-size";
    let one = Trained::new(model.path(), &text, &format!("{flags} 12"));
    let losses = one.series("loss");
    assert!((losses[0] - losses[1]).abs() > 1e-3, "{losses:?}");
    let several = Trained::new(model.path(), &text, &format!("{flags} 2 --ranks 3 --gradient-accumulation-steps 2"));
    several.assert_series(&losses, &one.series("grad_norm"), "three ranks");
}

#[test]
fn a_tables_labels_reach_the_classifiers_configuration() {
    let model = bert();
    let table = model.path().join("mail.csv");
    fs::write(&table, "Body;Kind\nWin now;spam\nSee you at six;ham\nFree;Spam\n").unwrap();
    let flags = "--from-scratch --max-steps 1 --task classification --text-column body --label-column kind";
    let trained = Trained::new(model.path(), &table, flags);
    assert_eq!(read_json(trained.folder.path().join("config.json"))["id2label"], json!({"0": "ham", "1": "spam"}));
}

#[test]
fn a_safetensors_header_past_the_limit_is_refused_unread() {
    let model = case_with_config("llama", &read_json(case("llama").join("config.json")));
    let file = model.path().join("model.safetensors");
    fs::write(&file, 100_000_001_u64.to_le_bytes()).unwrap();
    fs::File::options().write(true).open(&file).unwrap().set_len(200_000_000).unwrap();
    let refused = dry_run(model.path(), &case("llama").join("train.jsonl"), "");
    assert!(refused.code == Some(2) && refused.stderr.contains("over 100000000 bytes"), "{}", refused.stderr);
}

#[test]
#[ignore = "downloads SmolLM2's tokenizer and reads ../shared/data"]
fn every_shared_file_trains_as_it_is() {
    let source = candle_zero_models::ModelFolder::open("HuggingFaceTB/SmolLM2-135M-Instruct", false).unwrap();
    let mut config = read_json(case("llama").join("config.json"));
    config["vocab_size"] = source.config()["vocab_size"].clone();
    let model = case_with_config("llama", &config);
    source.copy_companions(model.path()).unwrap();
    for (name, columns, rows) in [
        ("alpaca.json", "", 500),
        ("sharegpt.json", "", 250),
        ("messages.jsonl", "", 300),
        ("gsm8k.jsonl", "", 400),
        ("summarise.csv", "--prompt-column dialogue --response-column section_text", 300),
        ("shakespeare.txt", "", 500),
    ] {
        let flags = format!("--from-scratch --max-steps 1 --max-length 4096 --per-device-train-batch-size 1 {columns}");
        let trained = Trained::new(model.path(), &Path::new("../shared/data").join(name), &flags);
        assert!(trained.exit.stderr.contains(&format!("from {rows} rows")), "{}", trained.exit.stderr);
        assert!(!trained.exit.stderr.contains("nothing to learn") && trained.series("grad_norm")[0] > 0.0, "{name}");
    }
}

/// A LLaMA without weights or a chat template, whose tokenizer takes any text. Its end token is 1.
fn base_model() -> TempDir {
    let mut config = read_json(case("llama").join("config.json"));
    (config["vocab_size"], config["eos_token_id"]) = (400.into(), 1.into());
    let model = case_with_config("llama", &config);
    fs::copy("candle-zero-train/tests/data/recorded/tokenizer.json", model.path().join("tokenizer.json")).unwrap();
    model
}

#[test]
fn the_template_that_trained_the_model_is_saved_with_its_stop_token() {
    let (model, chatml) = (base_model(), Path::new("candle-zero-train/tests/data/templates/chatml.jinja"));
    let settings = json!({"eos_token": "</s>", "chat_template": "old"});
    fs::write(model.path().join("tokenizer_config.json"), settings.to_string()).unwrap();
    fs::create_dir(model.path().join("additional_chat_templates")).unwrap();
    fs::write(model.path().join("additional_chat_templates/tool_use.jinja"), "old").unwrap();
    let data = write(&model, "rows.jsonl", &[json!({"prompt": "a", "completion": "b"})]);
    let flags = "--from-scratch --max-steps 1 --save-steps 1 --chat-template";

    let trained = Trained::new(model.path(), &data, &format!("{flags} {}", chatml.display()));
    for folder in [trained.folder.path(), &trained.folder.path().join("checkpoint-1")] {
        assert_eq!(fs::read(folder.join("chat_template.jinja")).unwrap(), fs::read(chatml).unwrap());
        assert_eq!(read_json(folder.join("generation_config.json"))["eos_token_id"], json!([1, 3]));
        assert_eq!(read_json(folder.join("tokenizer_config.json")), json!({"eos_token": "</s>"}));
        assert!(!folder.join("additional_chat_templates").exists());
    }
    let raw = Trained::new(trained.folder.path(), &data, &format!("{flags} none"));
    assert!(!raw.folder.path().join("chat_template.jinja").exists());
}

#[test]
fn one_folder_serves_for_training_and_for_evaluation() {
    let (model, folder) = (case("llama"), TempDir::new().unwrap());
    let rows = read_lines(model.join("train.jsonl"));
    let (train, held_out) = (write(&folder, "train.jsonl", &rows[..8]), write(&folder, "valid.jsonl", &rows[8..12]));
    write(&folder, "test.jsonl", &rows[12..]);
    let [by_name, by_folder] = [(&*train, &*held_out), (folder.path(), folder.path())].map(|(data, eval)| {
        Trained::new(&model, data, &format!("--num-train-epochs 1 --eval-data {}", eval.display()))
    });
    for series in ["loss", "eval_loss"] {
        assert_eq!(by_folder.series(series), by_name.series(series));
    }
}

#[cfg(feature = "stock")]
#[test]
fn packed_samples_do_not_see_each_other_in_a_stock_model() {
    let (model, flags) = (case("llama"), "--max-steps 1 --per-device-train-batch-size 48 --implementation stock");
    let alone = Trained::new(&model, &model.join("train.jsonl"), flags);
    let packed = Trained::new(&model, &model.join("train.jsonl"), &format!("{flags} --packing --max-length 128"));
    packed.assert_series(&alone.series("loss"), &alone.series("grad_norm"), "packed");
}

#[cfg(target_os = "linux")]
#[test]
fn a_huge_row_takes_a_small_multiple_of_its_size() {
    const ROW_BYTES: usize = 3 << 20;
    let model = base_model();
    fs::copy("candle-zero-train/tests/data/templates/chatml.jinja", model.path().join("chat_template.jinja")).unwrap();
    let peak = |row: Value| {
        let data = write(&model, "rows.jsonl", &[row]);
        Trained::new(model.path(), &data, "--from-scratch --max-steps 1 --max-length 32").series("peak_bytes")[0]
    };
    let (small, long) = (peak(json!({"text": "user"})), "user\n\n".repeat(ROW_BYTES / 7));
    for row in [
        json!({"text": long}),
        json!({"prompt": "a", "completion": long}),
        json!({"input_ids": vec![7; ROW_BYTES / 2]}),
    ] {
        let multiple = (peak(row) - small) / ROW_BYTES as f64;
        assert!(multiple < 25.0, "{multiple}");
    }
}

#[test]
fn a_folder_with_one_split_is_not_evaluated_on_its_training_rows() {
    let folder = TempDir::new().unwrap();
    fs::copy(case("llama").join("train.jsonl"), folder.path().join("train.jsonl")).unwrap();
    let flags = format!("--eval-data {}", folder.path().display());
    crate::bad_input::assert_refused(&case("llama"), folder.path(), &flags, &["no other rows", "--eval-share"]);
}
