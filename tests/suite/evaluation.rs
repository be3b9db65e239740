//! `evaluate`, `predict` and `chat`, against what `tests/reference/make_scores.py` has recorded.

use std::fs::{self, File};
use std::path::Path;

use serde_json::{Value, json};
use tempfile::TempDir;

use crate::bad_input::assert_refusal;
use crate::families::config_with;
use crate::support::*;
use crate::training::{Data, rows_of};

const LAYOUTS: [&str; 2] = ["--ranks 1", "--ranks 3 --per-device-eval-batch-size 1"];

pub fn recorded() -> Value {
    read_json("tests/reference/scores/expected.json")
}

/// On the CPU, unless `flags` say otherwise.
pub fn on_rows(name: &str, model: &Path, data: &Path, flags: &str) -> Exit {
    run(command()
        .args([name, "--device", "cpu", "--model"])
        .arg(model)
        .arg("--data")
        .arg(data)
        .args(flags.split_whitespace()))
}

#[track_caller]
pub fn predictions(model: &Path, data: &Path, flags: &str) -> Vec<Value> {
    let lines = on_rows("predict", model, data, flags).success().stdout;
    lines.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

fn column(rows: &[Value], name: &str) -> Value {
    rows.iter().map(|row| row[name].clone()).collect()
}

#[track_caller]
pub fn assert_numbers(actual: &Value, expected: &Value, what: &str) {
    let [actual, expected] = [actual, expected].map(|all| serde_json::from_value::<Vec<f64>>(all.clone()).unwrap());
    let is_near = actual.iter().zip(&expected).all(|(own, other)| (own - other).abs() < 2e-5);
    assert!(is_near && actual.len() == expected.len(), "{what}: {actual:?}, expected {expected:?}");
}

#[track_caller]
fn assert_scores(actual: &Value, expected: &Value, what: &str) {
    for (name, expected) in expected.as_object().unwrap() {
        let actual = actual[format!("eval_{name}")].as_f64().unwrap_or(f64::NAN);
        assert_close(actual, expected.as_f64().unwrap(), 1e-5, &format!("{what}: {name}"));
    }
}

/// Gives `model` a tokenizer that has these `words`, and splits at spaces.
pub fn add_words(model: &Path, words: impl Iterator<Item = String>) {
    let vocabulary: Value = words.zip(0..).collect();
    let split = json!({ "type": "CharDelimiterSplit", "delimiter": " " });
    let own = json!({ "type": "WordLevel", "vocab": vocabulary, "unk_token": "[UNK]" });
    let tokenizer = json!({ "version": "1.0", "added_tokens": [], "pre_tokenizer": split, "model": own });
    fs::write(model.join("tokenizer.json"), tokenizer.to_string()).unwrap();
}

/// A reference case whose words from the sixth on are `w5` to `w130`.
pub fn with_text(name: &str, changes: Value) -> TempDir {
    let model = case_with_config(name, &config_with(name, changes));
    let marks = ["[PAD]", "[SEP]", "[CLS]", "[MASK]", "[UNK]"].map(str::to_owned);
    add_words(model.path(), marks.into_iter().chain((5..131).map(|at| format!("w{at}"))));
    model
}

fn tagger() -> TempDir {
    let tags = recorded()["tags"].as_array().unwrap().clone();
    with_text("bert_tokens", json!({ "id2label": Value::from_iter((0..).map(|at: u8| at.to_string()).zip(tags)) }))
}

fn check_heads(device: &str, layouts: &[&str]) {
    let (tagger, recorded) = (tagger(), recorded());
    for name in ["bert_classify", "bert_tokens", "bert_regression"] {
        let model = if name == "bert_tokens" { tagger.path().to_owned() } else { case(name) };
        let (data, expected) = (case(name).join("train.jsonl"), &recorded[name]);
        for flags in layouts.iter().map(|layout| format!("{device} {layout}")) {
            let scores = on_rows("evaluate", &model, &data, &format!("--json {flags}")).success().json();
            assert_scores(&scores, &expected["scores"], &format!("{name} {flags}"));
            let rows = predictions(&model, &data, &flags);
            assert_eq!(column(&rows, "input_ids"), column(&rows_of(name), "input_ids"));
            match name {
                "bert_regression" => assert_numbers(&column(&rows, "prediction"), &expected["predictions"], &flags),
                _ => assert_eq!(column(&rows, "prediction"), expected["predictions"], "{name} {flags}"),
            }
            if name == "bert_classify" {
                assert_numbers(&column(&rows, "probability"), &expected["probabilities"], &flags);
            }
        }
    }
}

#[test]
fn classes_entities_and_values_score_as_in_scikit_learn_seqeval_and_scipy() {
    check_heads("", &LAYOUTS);
}

fn writer(name: &str) -> (TempDir, Data) {
    let (model, recorded) = (case_with_config(name, &config_with(name, json!({}))), recorded());
    add_words(model.path(), recorded["words"].as_array().unwrap().iter().map(|word| word.as_str().unwrap().to_owned()));
    (model, Data::new(recorded[name]["rows"].as_array().unwrap()))
}

fn check_answers(device: &str, layouts: &[&str]) {
    for name in ["llama", "t5"] {
        let (model, data) = writer(name);
        for flags in layouts.iter().map(|layout| format!("{device} {layout} --max-new-tokens 12")) {
            let exit =
                on_rows("evaluate", model.path(), &data.path(), &format!("--json --predict-with-generate {flags}"));
            assert_scores(&exit.success().json(), &recorded()[name]["scores"], &format!("{name} {flags}"));
            // Without a tokenizer they are ids. Every fourth row has the model's own answer.
            let rows = predictions(&case(name), &data.path(), &flags);
            assert_eq!(rows.len(), 13);
            for row in rows.iter().step_by(4) {
                let wanted = row["labels"].as_array().unwrap().iter().filter(|id| id.as_i64() > Some(1) || **id == 0);
                assert_eq!(row["prediction"], Value::from_iter(wanted.cloned()), "{name} {flags}");
            }
        }
    }
}

#[test]
fn answers_score_as_in_rouge_score() {
    check_answers("", &[LAYOUTS[0], LAYOUTS[1], "--ranks 2 --tile-rows 50 --tile-tokens 7"]);
}

#[cfg(feature = "cuda")]
#[test]
fn on_the_gpu() {
    check_heads("--device cuda --dtype f32", &["--ranks 1"]);
    check_answers("--device cuda --dtype f32", &["--ranks 1", "--ranks 2 --tile-rows 50"]);
}

#[test]
fn training_logs_the_same_scores_under_partitioned_activations() {
    let (tagger, (llama, answers)) = (tagger(), writer("llama"));
    let runs = [
        ("bert_tokens", &tagger, case("bert_tokens").join("train.jsonl"), ""),
        ("llama", &llama, answers.path(), "--predict-with-generate --max-new-tokens 12"),
    ];
    for (name, model, data, more) in runs {
        let flags =
            format!("--max-steps 1 --learning-rate 0 --ranks 3 --partition-activations --eval-data {}", data.display());
        let trained = Trained::new(model.path(), &data, &format!("{flags} {more}"));
        assert_scores(&trained.metrics[0], &recorded()[name]["scores"], name);
    }
}

#[test]
fn the_best_model_is_that_of_the_highest_score() {
    let (model, data) = (tagger(), case("bert_tokens").join("train.jsonl"));
    let held_out = Data::new(&rows_of("bert_tokens")[..5]);
    let flags =
        "--max-steps 12 --learning-rate 0.02 --eval-steps 1 --load-best-model-at-end --metric-for-best-model eval_F1";
    let trained = Trained::new(model.path(), &data, &format!("{flags} --eval-data {}", held_out.path().display()));
    let (all, losses) = (trained.series("eval_f1"), trained.series("eval_loss"));
    let best = (0..12).rev().max_by(|&one, &other| all[one].total_cmp(&all[other])).unwrap();
    assert!(best < 11 && losses.iter().any(|loss| *loss < losses[best]), "{all:?} {losses:?}");
    assert!(trained.exit.stderr.contains(&format!("eval f1 {:.4}", all[best])), "{}", trained.exit.stderr);
    let scores = on_rows("evaluate", trained.folder.path(), &held_out.path(), "--json").success().json();
    assert_scores(&scores, &json!({ "f1": all[best], "loss": losses[best] }), "the saved model");
}

#[test]
fn every_row_gets_its_line_and_every_word_its_tag() {
    let (model, long) = (tagger(), Vec::from_iter((5..105).map(|at| format!("w{at}"))));
    let words = [json!(null), json!(["w7", " ", "w9"]), json!(long), json!([]), json!("w7 w9"), json!(null)];
    let data = Data::new(&words.map(|own| json!({ "tokens": own, "prediction": "mine" })));
    let rows = predictions(model.path(), &data.path(), LAYOUTS[0]);
    assert_eq!(rows, predictions(model.path(), &data.path(), LAYOUTS[1]));
    let tags = column(&rows, "prediction");
    assert_eq!([&tags[0], &tags[3], &tags[5], &tags[1][1]], [&Value::Null; 4]);
    assert_eq!((&tags[4], &rows[4]["predicted_words"]), (&json!([tags[1][0], tags[1][2]]), &json!(["w7", "w9"])));
    assert_eq!(tags[2].as_array().unwrap().iter().filter(|tag| tag.is_string()).count(), 100);
    assert_eq!(column(&rows, "earlier_prediction"), json!(vec!["mine"; 6]));
}

#[test]
fn no_row_and_no_column_is_lost() {
    let (model, folder) = (with_text("bert_classify", json!({})), TempDir::new().unwrap());
    let predict = |name: &str, text: &str| {
        fs::write(folder.path().join(name), text).unwrap();
        predictions(model.path(), &folder.path().join(name), "")
    };
    let lines = predict("a.txt", "w7 w8\nw9\n\nw10\n");
    assert_eq!(column(&lines, "text"), json!(["w7 w8", "w9", "w10"]));
    let cells = predict("a.csv", "text\nw7 w8\n\"\"\n\nw9\n");
    assert_eq!(column(&cells, "probability"), json!([lines[0]["probability"], null, lines[1]["probability"]]));
    let row = &predict(
        "a.jsonl",
        r#"{"text": " ", "prediction": 1, "earlier_prediction": 2}"#.replace("}", "}\n{\"text\": \"w7\"}").as_str(),
    )[0];
    assert_eq!(
        *row,
        json!({ "text": " ", "prediction": null, "earlier_prediction": 1, "earlier_earlier_prediction": 2 })
    );
}

#[test]
fn what_cannot_be_scored_or_written_is_refused() {
    let (data, taken) = (case("bert_classify").join("train.jsonl"), Data::new(&[json!({ "text": "w7 w8" })]));
    let (classifier, decoder) = (with_text("bert_classify", json!({})), with_text("llama", json!({})));
    for (name, model, data, flags, words) in [
        ("predict", &classifier, &data, format!("--output {}", taken.path().display()), "exists already"),
        ("predict", &classifier, &data, "--output absent/rows.jsonl".to_owned(), "cannot write"),
        (
            "predict",
            &classifier,
            &data,
            format!("--output {}", taken.path().with_extension("CSV").display()),
            "JSON lines",
        ),
        ("predict", &classifier, &data.with_extension("jsonl:weight=0.5"), String::new(), "leave the weight out"),
        ("evaluate", &classifier, &data.with_extension("jsonl:weight=2"), String::new(), "at most 1"),
        ("evaluate", &classifier, &data, "--predict-with-generate".to_owned(), "writes text"),
        ("evaluate", &classifier, &data, "--task regression".to_owned(), "would be random"),
        ("evaluate", &decoder, &taken.path(), "--predict-with-generate".to_owned(), "a prompt and its answer"),
    ] {
        assert_refusal(&on_rows(name, model.path(), data, &flags), &[words]);
    }
    assert_eq!(read_lines(taken.path()).len(), 1);
    let output = taken.path().with_extension("new");
    on_rows("predict", classifier.path(), &data, &format!("--ranks 2 --output {}", output.display())).success();
    assert_eq!(column(&read_lines(output), "prediction"), recorded()["bert_classify"]["predictions"]);
}

#[test]
fn a_chat_remembers_its_turns_until_it_is_reset() {
    let (model, template) =
        (with_text("llama", json!({})), "{% for own in messages %}w5 {{ own.content }} {% endfor %}w6");
    let with_model = |name: &str| {
        let mut own = command();
        own.args([name, "--device", "cpu", "--max-new-tokens", "4", "--model"]).arg(model.path());
        own
    };
    assert_refusal(&run(&mut with_model("chat")), &["no chat template"]);
    fs::write(model.path().join("chat_template.jinja"), template).unwrap();
    fs::write(model.path().join("typed"), "w20 w21\n\nw30\r\n/reset\nw30\n/exit\nw40\n").unwrap();
    let said = run(with_model("chat").stdin(File::open(model.path().join("typed")).unwrap())).success().stdout;
    let answer = |text: &str| run(with_model("generate").args(["--raw", "--prompt", text])).success().stdout;
    let first = answer("w5 w20 w21 w6");
    let expected = [answer(&format!("w5 w20 w21 w5 {} w5 w30 w6", first.trim())), answer("w5 w30 w6")];
    assert_ne!(expected[0], expected[1]);
    assert_eq!(said, first + &expected.concat());
}

#[test]
fn a_bert_that_has_only_a_vocabulary_reads_text_and_its_adapter_names_the_tokenizer() {
    let (usual, older) = (with_text("bert_classify", json!({})), with_text("bert_classify", json!({})));
    let words = (5..130).map(|at| if at == 9 { "##s\n".to_owned() } else { format!("w{at}\n") });
    fs::write(
        older.path().join("vocab.txt"),
        "[PAD]\n[SEP]\n[CLS]\n[MASK]\n[UNK]\n".to_owned() + &words.collect::<String>(),
    )
    .unwrap();
    fs::remove_file(older.path().join("tokenizer.json")).unwrap();
    fs::write(older.path().join("added_tokens.json"), r#"{"<new>": 130}"#).unwrap();
    let [plain, spelled] =
        ["w7 w9 [UNK] w8 w130", "W7s, Ŵ8 <new>"].map(|text| Data::new(&[json!({ "text": text, "label": "a" })]));
    let probability =
        |model: &TempDir, data: &Data| predictions(model.path(), &data.path(), "")[0]["probability"].clone();
    assert_eq!(probability(&older, &spelled), probability(&usual, &plain));
    let adapter = Trained::new(older.path(), &spelled.path(), "--lora-r 2 --max-steps 1").folder;
    assert_eq!(read_json(adapter.path().join("tokenizer_config.json"))["tokenizer_class"], "BertTokenizer");
}

#[test]
fn a_rows_numbers_come_back_as_they_were_typed() {
    let (model, folder) = (with_text("bert_classify", json!({})), TempDir::new().unwrap());
    let (data, list) = (folder.path().join("a.jsonl"), format!("[{}1]", "-0.50,".repeat(1000)));
    let numbers = format!("[{},0.1000000000000000055,1.50,1E400,-0,{{\"x\":0.36995516654807925}}]", "9".repeat(30));
    let columns = format!(r#""id":{numbers},"vector":{list},"quoted":"{list}""#);
    let spread = columns.replacen("-0.50,", "-0.50,\n ", 1);
    fs::write(&data, format!("{{{spread}, \"text\": \"w7\"}}\n{{{columns}, \"text\": null}}")).unwrap();
    for flags in [String::new(), format!("--cache-dir {}", folder.path().join("cache").display())] {
        let lines = on_rows("predict", model.path(), &data, &flags).success().stdout;
        assert_eq!(Vec::from_iter(lines.lines().map(|line| line.starts_with(&format!("{{{columns},")))), [true; 2]);
    }
}
