//! Added tokens and new heads, and what an adapter's folder becomes: an answer, a merged model, a resumed run.

use std::fs;
use std::path::Path;

use serde_json::{Value, json};
use tempfile::TempDir;

use crate::lora::{ADAPTER, PREFIX, Split};
use crate::reference::layout;
use crate::support::*;

const TOKENS: &str = "--add-tokens north,south --add-special-tokens <mark>";

/// Gives a folder with a reference model a tokenizer whose words are `w0` to `w130`, and files that go with one.
fn add_tokenizer(folder: &Path) {
    let vocabulary: Value = (0..131).map(|id| (format!("w{id}"), id)).collect();
    let model = json!({"type": "WordLevel", "vocab": vocabulary, "unk_token": "w0"});
    let tokenizer =
        json!({"version": "1.0", "added_tokens": [], "pre_tokenizer": {"type": "WhitespaceSplit"}, "model": model});
    for (name, contents) in [
        ("tokenizer.json", tokenizer.to_string()),
        ("tokenizer_config.json", json!({"eos_token": "w1", "added_tokens_decoder": {}}).to_string()),
        ("generation_config.json", json!({"eos_token_id": [1, 2]}).to_string()),
        ("chat_template.jinja", "{% for message in messages %}{{ message.content }} {% endfor %}".to_owned()),
    ] {
        fs::write(folder.join(name), contents).unwrap();
    }
}

/// A reference model with a tokenizer, and `text.jsonl`, whose rows have three words that it lacks.
fn model_with_text(name: &str) -> TempDir {
    let model = case_with_config(name, &read_json(case(name).join("config.json")));
    add_tokenizer(model.path());
    let row =
        |at: usize| json!({"text": format!("w{} north w{} south <mark> w9", at + 3, 2 * at + 5)}).to_string() + "\n";
    fs::write(model.path().join("text.jsonl"), (0..12).map(row).collect::<String>()).unwrap();
    model
}

fn train_on_text(model: &TempDir, flags: &str) -> Trained {
    Trained::new(model.path(), &model.path().join("text.jsonl"), flags)
}

#[test]
fn added_tokens_keep_the_old_rows_and_start_the_same_on_any_layout() {
    let model = model_with_text("llama");
    let start = read_tensors(model.path().join("model.safetensors"));
    let [one, three] = [layout(3, 1, false, false), layout(3, 3, false, false) + " --tile-rows 44"]
        .map(|layout| train_on_text(&model, &format!("{TOKENS} --max-steps 1 --learning-rate 0 {layout}")));
    let (grown, sharded) = (one.weights(), three.weights());
    for name in ["model.embed_tokens.weight", "lm_head.weight"] {
        assert_eq!(grown[name].dims(), [134, 40]);
        assert_eq!(distance(&grown[name], &sharded[name]), 0.0);
        assert_eq!(distance(&grown[name].narrow(0, 0, 131).unwrap(), &start[name]), 0.0);
        let mean = start[name].mean(0).unwrap();
        assert!((131..134).all(|row| distance(&grown[name].get(row).unwrap(), &mean) < 1e-5 * norm(&mean)), "{name}");
    }
    let file = |name: &str| read_json(three.folder.path().join(name));
    assert_eq!(file("config.json")["vocab_size"], 134);
    let added = file("tokenizer.json")["added_tokens"].as_array().unwrap().clone();
    let added: Value = added.iter().map(|token| json!([token["id"], token["content"], token["special"]])).collect();
    assert_eq!(added, json!([[1, "w1", true], [131, "north", false], [132, "south", false], [133, "<mark>", true]]));
    assert_eq!(file("tokenizer_config.json")["added_tokens_decoder"]["133"]["content"], "<mark>");

    // The rows were read with the new ids, as the output's own tokenizer reads them.
    let data = model.path().join("text.jsonl");
    let again = Trained::new(three.folder.path(), &data, &format!("--max-steps 1 {}", layout(3, 1, false, false)));
    assert_eq!(again.series("loss"), one.series("loss"));
    crate::bad_input::assert_refused(&case("llama"), &data, TOKENS, &["tokens cannot be added", "tokenizer.json"]);
}

#[test]
fn added_tokens_are_learned_under_lora_and_a_tied_table_stays_tied() {
    let (model, table) = (model_with_text("llama_tied"), "model.embed_tokens.weight");
    let data = model.path().join("text.jsonl");
    let flags = format!("--eval-data {} --max-steps 2 --learning-rate 1e-2", data.display());
    let trained = train_on_text(&model, &format!("{TOKENS} --lora-r 2 --ranks 2 {flags}"));
    let whole: Vec<_> = trained.weights().into_iter().filter(|(name, _)| !name.contains(".lora_")).collect();
    let [(name, rows)] = &whole[..] else { panic!("{whole:?}") };
    assert_eq!((name, rows.dim(0).unwrap()), (&format!("{PREFIX}{table}"), 134));
    assert!(distance(&rows.get(131).unwrap(), &rows.get(132).unwrap()) > 1e-3);

    let again = Trained::new(trained.folder.path(), &data, &format!("{flags} --learning-rate 0"));
    assert_close(again.series("eval_loss")[1], trained.series("eval_loss")[1], 1e-6, "the adapter's folder");
}

fn export(source: &Path, flags: &str) -> TempDir {
    let folder = TempDir::new().unwrap();
    let mut command = command();
    command.arg("export").arg(source).arg("--output-dir").arg(folder.path());
    run(command.args(flags.split_whitespace())).success();
    folder
}

fn answer(model: &Path, flags: &str) -> String {
    let mut command = command();
    command
        .args(["generate", "--device", "cpu", "--prompt", "w5 w77 w12", "--max-new-tokens", "12", "--model"])
        .arg(model);
    run(command.args(flags.split_whitespace())).success().stdout
}

#[test]
fn merging_gives_the_model_that_the_adapter_was_split_from() {
    for (name, saved) in [("llama", "lm_head"), ("t5", "final_layer_norm"), ("gpt2", "ln_f")] {
        let merged = export(Split::new(name, 3, saved).adapter.path(), "--merge-adapter");
        let [merged, whole] = [merged.path(), &case(name)].map(|folder| read_tensors(folder.join("model.safetensors")));
        assert_same_names(&merged, &whole, name);
        assert!(whole.iter().all(|(name, whole)| distance(&merged[name], whole) <= 1e-6 * norm(whole)), "{name}");
    }
}

#[test]
fn an_adapter_answers_as_its_merged_model_does_from_that_folder_alone() {
    let (split, whole) = (Split::new("llama", 3, "norm"), model_with_text("llama"));
    let (base, adapter) = (split.base.path(), split.adapter.path());
    add_tokenizer(base);
    let expected = answer(whole.path(), "");
    assert_ne!(answer(base, ""), expected);
    assert_eq!(answer(adapter, ""), expected);

    // As transformers' trainer leaves it: a tokenizer, but no stop tokens. And the base has moved.
    add_tokenizer(adapter);
    fs::remove_file(adapter.join("generation_config.json")).unwrap();
    let moved = TempDir::new().unwrap();
    fs::rename(base, moved.path()).unwrap();
    crate::bad_input::assert_refused(adapter, &whole.path().join("text.jsonl"), "", &["give it as --model"]);
    assert_eq!(answer(moved.path(), &format!("--adapter {}", adapter.display())), expected);
    let merged = export(adapter, &format!("--merge-adapter --model {}", moved.path().display()));
    drop((split, moved));
    assert_eq!(answer(merged.path(), ""), expected);
    for name in ["tokenizer.json", "tokenizer_config.json", "generation_config.json", "chat_template.jinja"] {
        assert_eq!(fs::read(merged.path().join(name)).unwrap(), fs::read(whole.path().join(name)).unwrap(), "{name}");
    }
}

#[test]
fn a_lora_run_resumes_on_another_layout_and_its_checkpoint_exports() {
    let (model, output) = (model_with_text("llama_tied"), TempDir::new().unwrap());
    let data = model.path().join("text.jsonl");
    let flags = format!(
        "{TOKENS} --lora-r 2 --lora-dropout 0.1 --lora-modules-to-save lm_head --learning-rate 1e-2 \
         --lr-scheduler-type constant --eval-data {}",
        data.display()
    );
    let train = |more: &str| run(&mut train_command(model.path(), &data, output.path(), &format!("{flags} {more}")));
    train(&format!("--max-steps 2 --save-steps 2 {}", layout(3, 3, false, false))).success();
    let (checkpoint, adapter) =
        (output.path().join("checkpoint-2"), |folder: &Path| read_tensors(folder.join(ADAPTER)));
    let (exported, early) = (adapter(export(&checkpoint, "").path()), adapter(output.path()));
    assert_same_names(&exported, &early, "the exported adapter");
    assert!(early.iter().all(|(name, values)| distance(values, &exported[name]) == 0.0));

    let merged = export(&checkpoint, "--merge-adapter");
    let config = read_json(merged.path().join("config.json"));
    assert_eq!([&config["vocab_size"], &config["tie_word_embeddings"]], [&json!(134), &json!(false)]);
    let reloaded =
        Trained::new(merged.path(), &data, &format!("--max-steps 1 --learning-rate 0 --eval-data {}", data.display()));
    let eval_loss = read_lines(output.path().join("metrics.jsonl"))[1]["eval_loss"].as_f64().unwrap();
    assert_close(reloaded.series("eval_loss")[0], eval_loss, 1e-5, "the merged model");

    let resume = format!("--max-steps 4 --resume {}", layout(0, 2, true, true));
    let refused = train(&format!("{resume} --lora-alpha 3"));
    assert!(refused.code == Some(2) && refused.stderr.contains("--lora-alpha changed"), "{}", refused.stderr);
    train(&resume).success();
    let unbroken = train_on_text(&model, &format!("{flags} --max-steps 4 {}", layout(0, 1, false, false)));
    assert_weights(&adapter(output.path()), &unbroken.weights(), &early, "the resumed run");
}

#[test]
fn a_new_classifier_is_saved_with_the_adapter_and_keeps_its_labels() {
    let (base, data) = (case("bert_pretraining"), case("bert_classify").join("train.jsonl"));
    let flags = format!("--max-steps 1 --eval-data {}", data.display());
    let trained =
        Trained::new(&base, &data, &format!("{flags} --labels bad,fair,good --lora-r 2 --learning-rate 1e-2"));
    assert_eq!(trained.weights()[&format!("{PREFIX}classifier.weight")].dims(), [3, 35]);
    let merged = export(trained.folder.path(), "--merge-adapter");
    assert_eq!(read_json(merged.path().join("config.json"))["id2label"], json!({"0": "bad", "1": "fair", "2": "good"}));
    let reloaded = Trained::new(merged.path(), &data, &format!("{flags} --learning-rate 0"));
    assert_close(reloaded.series("eval_loss")[0], trained.series("eval_loss")[0], 1e-5, "the merged classifier");
}

#[test]
fn a_berts_adapter_keeps_a_task_that_is_not_its_bases() {
    let (mut config, data) =
        (read_json(case("bert_pretraining").join("config.json")), case("bert_pretraining").join("train.jsonl"));
    for (of_base, task, class) in
        [("BertForMaskedLM", "pretraining", "BertForPreTraining"), ("BertModel", "masked-words", "BertForMaskedLM")]
    {
        config["architectures"] = json!([of_base]);
        let base = case_with_config("bert_pretraining", &config);
        let trained = Trained::new(base.path(), &data, &format!("--task {task} --lora-r 2 --max-steps 1"));
        let merged = export(trained.folder.path(), "--merge-adapter");
        assert_eq!(read_json(merged.path().join("config.json"))["architectures"], json!([class]));
    }
}

#[test]
fn a_base_in_an_older_form_gets_pefts_names_and_merges() {
    let bare = case_with_config("gpt2", &read_json(case("gpt2").join("config.json")));
    let tensors = read_tensors(case("gpt2").join("model.safetensors")).into_iter();
    let tensors: Tensors = tensors.map(|(name, values)| (name.replace("transformer.", ""), values)).collect();
    candle_core::safetensors::save(&tensors, bare.path().join("model.safetensors")).unwrap();
    for (name, older) in [("gpt2", bare.path()), ("llama_tied", Path::new("tests/fixtures/pytorch_single"))] {
        let [usual, older] = [&case(name), older].map(|base| {
            let trained =
                Trained::new(base, &case(name).join("train.jsonl"), "--lora-r 2 --max-steps 1 --learning-rate 1e-2");
            let merged = export(trained.folder.path(), "--merge-adapter");
            [trained.weights(), read_tensors(merged.path().join("model.safetensors"))]
        });
        usual.iter().zip(&older).for_each(|(usual, older)| assert_identical(older, usual, name));
    }
}
