//! Embedding models follow sentence-transformers, as `tests/reference/make_scores.py` has recorded it.

use std::fs;
use std::path::Path;

use serde_json::{Value, json};
use tempfile::TempDir;

use crate::bad_input::{assert_refusal, assert_refused};
use crate::evaluation::{assert_numbers, on_rows, predictions, recorded, with_text};
use crate::resume::output::export;
use crate::support::*;
use crate::training::Data;

/// With sentence-transformers' files for this pooling, and no normalization.
fn model(pooling: &str) -> TempDir {
    let model = with_text("bert_classify", json!({ "architectures": ["BertModel"] }));
    let modules = [("Transformer", ""), ("Pooling", "1_Pooling")]
        .map(|(class, path)| json!({ "type": format!("a.b.{class}"), "path": path }));
    fs::write(model.path().join("modules.json"), json!(modules).to_string()).unwrap();
    fs::create_dir(model.path().join("1_Pooling")).unwrap();
    fs::write(model.path().join("1_Pooling/config.json"), json!({ "pooling_mode": pooling }).to_string()).unwrap();
    model
}

fn data(pooling: &str) -> Data {
    let named =
        |row: &Value| ["anchor", "Positive", "negative_1"].into_iter().zip(row.as_array().unwrap().clone()).collect();
    Data::new(&Vec::from_iter(recorded()["embeddings"][pooling]["rows"].as_array().unwrap().iter().map(named)))
}

fn anchors(model: &Path, pooling: &str, flags: &str) -> Value {
    let rows = predictions(model, &data(pooling).path(), &format!("--text-column anchor {flags}"));
    rows.iter().flat_map(|row| row["embedding"].as_array().unwrap().clone()).collect()
}

fn check(pooling: &str, flags: &str) {
    let (loss, mut gradients) = first_gradients(model(pooling).path(), &data(pooling).path(), flags);
    let expected = read_tensors(format!("tests/reference/scores/embedding_{pooling}.safetensors"));
    let expected: Tensors = expected.into_iter().map(|(name, own)| (format!("bert.{name}"), own)).collect();
    gradients.retain(|name, moved| expected.contains_key(name) || norm(moved) > 0.0);
    assert_close(loss, recorded()["embeddings"][pooling]["loss"].as_f64().unwrap(), 1e-5, flags);
    assert_gradients(&gradients, &expected, &format!("{pooling} {flags}"));
}

/// Each takes all 7 rows in one step. In the last, two ranks run fillers in their third micro-batch.
const LAYOUTS: [&str; 4] = [
    "--ranks 1 --per-device-train-batch-size 7",
    "--ranks 3 --per-device-train-batch-size 3 --stage 1",
    "--ranks 1 --per-device-train-batch-size 2 --gradient-accumulation-steps 4",
    "--ranks 3 --per-device-train-batch-size 1 --gradient-accumulation-steps 3 --gradient-checkpointing",
];

#[test]
fn the_negatives_are_those_of_all_ranks_and_micro_batches() {
    LAYOUTS.into_iter().for_each(|flags| ["mean", "cls"].into_iter().for_each(|pooling| check(pooling, flags)));
}

#[cfg(feature = "cuda")]
#[test]
fn on_the_gpu() {
    [LAYOUTS[0], LAYOUTS[3]].into_iter().for_each(|flags| check("mean", &format!("--device cuda --dtype f32 {flags}")));
    let flags = format!("--device cuda --max-steps 1 {}", LAYOUTS[2]);
    let loss = Trained::new(model("cls").path(), &data("cls").path(), &flags).series("loss")[0];
    assert_close(loss, recorded()["embeddings"]["cls"]["loss"].as_f64().unwrap(), 0.05, "in bf16");
}

#[test]
fn both_forwards_of_a_micro_batch_drop_the_same() {
    let (model, data) = (model("mean"), data("mean"));
    let step = |flags: &str| {
        first_gradients(model.path(), &data.path(), &format!("--dropout 0.2 --neftune-noise-alpha 2 {flags}"))
    };
    assert_gradients(&step(LAYOUTS[3]).1, &step(LAYOUTS[0]).1, "with dropout");
}

#[test]
fn predict_and_evaluate_give_its_embeddings_and_its_loss() {
    for (pooling, flags) in [("mean", "--ranks 1"), ("cls", "--ranks 3 --per-device-eval-batch-size 1")] {
        let (model, expected) = (model(pooling), &recorded()["embeddings"][pooling]);
        let wanted = expected["anchors"].as_array().unwrap().iter().flat_map(|own| own.as_array().unwrap().clone());
        assert_numbers(&anchors(model.path(), pooling, flags), &wanted.collect(), pooling);
        let scores =
            on_rows("evaluate", model.path(), &data(pooling).path(), &format!("--json {flags}")).success().json();
        assert_close(scores["eval_loss"].as_f64().unwrap(), expected["loss"].as_f64().unwrap(), 1e-5, pooling);
    }
}

#[test]
fn a_positive_that_another_row_has_too_is_found() {
    let row = |anchor, positive| json!({ "query": anchor, "answer": positive });
    // A text is nearest to itself, so only the last row has another's positive before its own.
    let data = Data::new(&[row("w7", "w7"), row("w7", "w7"), row("w9 w8", "w9 w8"), row("w9 w8", "w7")]);
    let scores = on_rows("evaluate", model("mean").path(), &data.path(), "--json").success().json();
    assert_eq!([&scores["eval_accuracy"], &scores["eval_mrr"]], [0.75, 0.875]);
}

#[test]
fn a_model_an_adapter_and_their_exports_keep_the_pooling() {
    let (model, data) = (model("cls"), data("cls"));
    for (flags, merge) in [("", &[][..]), ("--lora-r 2", &["--merge-adapter"])] {
        let flags = format!("--max-steps 2 --save-steps 2 --learning-rate 0.01 {flags}");
        let trained = Trained::new(model.path(), &data.path(), &flags);
        let (exit, exported) = export(&trained.folder.path().join("checkpoint-2"), merge);
        exit.success();
        for folder in [&trained.folder, &exported] {
            assert_eq!(read_json(folder.path().join("1_Pooling/config.json"))["pooling_mode_cls_token"], true);
            assert_eq!(read_json(folder.path().join("modules.json")).as_array().unwrap().len(), 2);
        }
        let own = anchors(trained.folder.path(), "cls", "");
        assert_numbers(&anchors(exported.path(), "cls", ""), &own, &flags);
        assert_ne!(own, anchors(model.path(), "cls", ""));
    }
}

#[test]
fn what_the_loss_cannot_learn_from_is_refused() {
    let (model, pairs) = (model("mean"), data("mean"));
    for (name, value) in
        [("score", json!(0.1)), ("same", json!(0)), ("is_match", json!("yes")), ("target", json!(true))]
    {
        let scored = Data::new(&[json!({ "id": 0, "sentence1": "w7", "sentence2": "w8", name: value })]);
        assert_refused(
            model.path(),
            &scored.path(),
            "",
            &["line 1", &format!("has `{name}`,"), "may not belong together"],
        );
    }
    let single = Data::new(&[json!({ "query": "w7", "answer": "w8" })]);
    assert_refusal(&on_rows("evaluate", model.path(), &single.path(), ""), &["no rival"]);
    assert_refused(model.path(), &Data::new(&[json!({ "text": "w7" })]).path(), "", &["`anchor`", "--task"]);
    for (flags, words) in
        [("--ranks 1 --per-device-train-batch-size 1", "larger batch"), ("--partition-activations", "one rank")]
    {
        assert_refused(model.path(), &pairs.path(), flags, &[words]);
    }
    assert_refused(self::model("max").path(), &pairs.path(), "", &["1_Pooling", "pooling_mode"]);
}
