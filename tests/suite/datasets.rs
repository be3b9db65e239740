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
