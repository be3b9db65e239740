//! Rows that are already tokens.

use std::path::Path;

use candle_zero_models::ModelFolder;
use candle_zero_train::{DataOptions, Dataset};
use serde_json::{Value, json};

use crate::model::{Model, assert_refused, max_length, sample, samples, written};
use crate::notices::notices;

#[test]
fn the_reference_cases_are_read_as_written() {
    let cases = Path::new(env!("CARGO_MANIFEST_DIR")).join("../tests/reference/cases");
    let names = ["llama", "llama_tied", "t5", "t5_gated", "gpt2", "rwkv", "bert_pretraining", "bert_classify"];
    for case in names.map(|case| cases.join(case)) {
        let model = ModelFolder::open(case.to_str().unwrap(), true).unwrap();
        let file = case.join("train.jsonl");
        assert_eq!(samples(&Dataset::load(&file, &model, &DataOptions::default()).unwrap()), written(&file));
    }
}

#[test]
fn masks_are_honoured() {
    let load = |model_type, row: Value| Model::new(model_type).load(row.to_string()).unwrap().remove(0);
    let padded = json!({"input_ids": [1, 5, 6, 1, 1], "attention_mask": [0, 1, 1, 1, 0]});
    assert_eq!(load("llama", padded), sample(&[5, 6, 1], &[5, 6, 1]));
    let completion = json!({"input_ids": [5, 6, 7], "labels": [5, 6, -100], "completion_mask": [0, 1, 1]});
    assert_eq!(load("llama", completion), sample(&[5, 6, 7], &[-100, 6, -100]));
    let t5 = json!({"input_ids": [5, 1, 0], "attention_mask": [1, 1, 0], "labels": [7, 8, 9, 1]});
    assert_eq!(load("t5", t5), sample(&[5, 1], &[7, 8, 9, 1]));
}

#[test]
fn rows_are_cut_to_the_limit_and_one_notice_counts_them() {
    let rows = "{\"input_ids\": [2, 3, 4, 5]}\n{\"input_ids\": [2, 3, 4, 5], \"labels\": [2, -100, -100, 5]}\n{\"input_ids\": [2, 3]}";
    let model = Model::new("llama").with_key("config.json", "max_position_embeddings", 3.into());
    let (loaded, said) = notices(|| model.load(rows).unwrap());
    assert_eq!(
        loaded,
        [sample(&[2, 3, 4], &[2, 3, 4]), sample(&[2, 3, 4], &[2, -100, -100]), sample(&[2, 3], &[2, 3])]
    );
    let warnings: Vec<_> = said.lines().filter(|line| line.starts_with("WARN")).collect();
    assert_eq!(warnings.len(), 1);
    assert!(warnings[0].ends_with("2 of 3 rows were cut to 3 tokens (--max-length), and 1 have nothing to learn"));

    assert_eq!(model.load_with(rows, &max_length(2)).unwrap()[0], sample(&[2, 3], &[2, 3]));
    assert_refused(model.load_with(rows, &max_length(0)), "--max-length must be at least 1");
}

#[test]
fn bad_tokens_are_refused_with_their_line() {
    let model = Model::new("llama").with_key("config.json", "vocab_size", 10.into());
    for (row, words) in [
        (json!({"input_ids": [9, 10]}), "token id 10 is past the model's vocabulary of 10"),
        (json!({"input_ids": [1, 2], "labels": [1, 10]}), "label 10 is past"),
        (json!({"input_ids": [1, -1]}), "`input_ids[1]` must be a token id, but it is -1"),
        (json!({"input_ids": [1.5]}), "`input_ids[0]` must be a token id"),
        (json!({"input_ids": [1_u64 << 32]}), "`input_ids[0]` must be a token id"),
        (json!({"input_ids": "1 2"}), "`input_ids` must be a list"),
        (json!({"input_ids": [1, 2], "labels": [-1, 2]}), "`labels[0]` must be a token id or -100"),
        (json!({"input_ids": [1, 2], "labels": [2]}), "`labels` has 1 entries and `input_ids` 2"),
        (json!({"input_ids": [1, 2], "attention_mask": [1]}), "`attention_mask` has 1 entries"),
        (json!({"input_ids": [1, 2], "attention_mask": [1, 2]}), "`attention_mask[1]` must be 0 or 1"),
        (json!({"input_ids": []}), "the row has no tokens"),
    ] {
        assert_refused(
            model.load(format!("{{\"input_ids\": [1, 2]}}\n\n{row}")),
            &format!("rows.jsonl, line 3: {words}"),
        );
    }
    assert_refused(Model::new("t5").load(r#"{"input_ids": [1]}"#), "needs its target in `labels`");
    assert_refused(model.load(r#"{"input_ids": [1, 2], "labels": [1, -100]}"#), "no row has anything to learn");
}

#[test]
fn samples_come_back_as_given() {
    fn shared_between_ranks(_: &(impl Send + Sync)) {}
    let given = vec![sample(&[1, 2], &[-100, 2]), sample(&[3], &[4, 5, 0]), sample(&[6], &[-100])];
    let dataset = Dataset::from_samples(given.clone()).unwrap();
    shared_between_ranks(&dataset);
    assert_eq!(samples(&dataset), given);
    assert_refused(Dataset::from_samples(Vec::new()), "nothing to learn");
    assert_refused(Dataset::from_samples(vec![sample(&[], &[1])]), "sample 0 has no tokens");
}
