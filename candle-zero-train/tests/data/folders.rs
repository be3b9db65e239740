//! Which files of a folder or an archive are read.

use candle_core::Result;
use candle_zero_train::{DataOptions, Dataset};

use crate::formats::zipped;
use crate::model::{Model, assert_refused, samples, spelled};

/// The names of the files that are read, of a folder and likewise of an archive.
fn read(names: &[&str]) -> Result<Vec<String>> {
    read_with_card(names, "")
}

/// `card` is the text of any README.md.
fn read_with_card(names: &[&str], card: &str) -> Result<Vec<String>> {
    let text = |name: &&str| if name.ends_with(".md") { card.to_owned() } else { format!("{{\"text\": \"{name}\"}}") };
    let texts: Vec<_> = names.iter().map(text).collect();
    let files: Vec<_> = names.iter().copied().zip(texts.iter().map(String::as_str)).collect();
    let model =
        files.iter().fold(Model::decoder(), |model, (name, text)| model.with_file(&format!("test/{name}"), text));
    let model = model.with_file("eval.zip", zipped(&files));
    let [folder, archive] = ["test", "eval.zip"].map(|name| {
        let dataset = Dataset::load(&model.path(name), &model.folder(), &DataOptions::default())?;
        Ok(samples(&dataset).iter().map(|one| spelled(&one.input_ids[1..one.input_ids.len() - 1])).collect::<Vec<_>>())
    });
    assert_eq!(folder.as_ref().ok(), archive.as_ref().ok());
    folder
}

#[test]
fn only_the_training_split_is_read() {
    for (taken, left) in [
        (&["train.jsonl"][..], &["test.jsonl", "eval.jsonl", "Dev_set.json", "old/train.jsonl", "other.jsonl"][..]),
        (&["data/train-00000-of-00002.json", "data/train-00001-of-00002.json"], &["data/val-00000-of-00001.json"]),
        (&["data/sft-00000-of-00001.json"], &["train_sample.json", "sample.json"]),
        (&["new/a.jsonl", "old/a.jsonl"], &[]),
        (&["train/a/1.jsonl", "train/b/1.jsonl"], &[]),
        (&["authors_of_old.txt", "notice_of_meeting.txt"], &["authors.txt", "LICENSE-CC-BY.txt"]),
        (&["training/a.jsonl"], &["testing/train.jsonl", "dataset_dict.json"]),
        (&["latest.jsonl", "medieval.jsonl"], &["test2.jsonl", "old/a.jsonl", ".a.jsonl", "~$a.xlsx"]),
        (&["2.txt", "story.txt"], &["LICENSE.txt", "readme.txt", "NOTICE-en.txt", "README.md", "dataset_info.json"]),
    ] {
        assert_eq!(read(&[left, taken].concat()).unwrap(), taken);
    }
}

#[test]
fn a_folder_that_could_mean_two_things_is_refused() {
    assert_refused(read(&["README.md"]), "has no data file in it");
    assert_refused(read(&["test.jsonl"]), "only `test.jsonl`, which are named for evaluation");
    assert_refused(read(&["train_test.jsonl"]), "named both for training and not");
    assert_refused(read(&["rows.jsonl", "notes.txt"]), "`notes.txt` could be text to learn, or notes on `rows.jsonl`");
    assert_refused(read(&["train.json", "train.jsonl.gz"]), "may be the same rows twice");
    for names in [
        ["data/train_gen-00000-of-00001.json", "data/train_sft-00000-of-00001.json"],
        ["data/easy-00000-of-00001.json", "data/hard-00000-of-00001.json"],
        ["train_gen/a.json", "train_sft/a.json"],
        ["en/train.json", "fr/train.json"],
        ["parts/1.json", "sample.json"],
        ["train/1.json", "train_sample.json"],
    ] {
        assert_refused(read(&names), &format!("`{}`, `{}` may belong to different splits", names[0], names[1]));
    }
}

#[cfg(feature = "hub")]
#[test]
fn the_configs_of_a_readme_name_the_files() {
    let read = |configs: &str| {
        let card = format!("---\nlicense: mit\nconfigs:\n- config_name: default\n{configs}\ntags:\n- a\n---\n# A set");
        read_with_card(&["README.md", "a-1.json", "a-2.json", "b.json", "c/a-3.json"], &card)
    };
    for configs in [
        "  data_files:\n  - split: test\n    path: b.json\n  - split: train\n    path: \"a-*\"",
        "  data_files:\n  - path: a-*.json\n    split: train\n  - path: b.json\n    split: extra",
        "  data_files: [a-1.json, a-2.json]",
    ] {
        assert_eq!(read(configs).unwrap(), ["a-1.json", "a-2.json"]);
    }
    assert_refused(read("  data_files: [a-1.json"), "is no YAML");
    assert_refused(read("  data_files: d.json"), "README.md names `d.json`, which it lacks");
}

#[cfg(feature = "parquet")]
#[test]
fn a_saved_dataset_is_the_files_that_its_state_lists() {
    let rows = std::fs::read(crate::recorded::recorded("formats/stream.arrow")).unwrap();
    let model = ["train/data-1.arrow", "train/data-0.arrow", "train/cache-7.arrow", "test/data-0.arrow"]
        .iter()
        .fold(Model::decoder(), |model, name| model.with_file(&format!("saved/{name}"), &rows))
        .with_file("saved/train/state.json", r#"{"_data_files": [{"filename": "data-1.arrow"}]}"#);
    assert_eq!(Dataset::load(&model.path("saved"), &model.folder(), &DataOptions::default()).unwrap().len(), 2);
}

#[test]
fn files_and_folders_follow_one_another() {
    let model = Model::decoder().with_file("data/2.csv", "text\nb").with_file("data/1.jsonl", r#"{"text": "a"}"#);
    let dataset =
        Dataset::load_all(&[model.path("data/2.csv"), model.path("data")], &model.folder(), &Default::default());
    assert!(samples(&dataset.unwrap()).iter().map(|one| spelled(&one.input_ids[1..2])).eq(["b", "a", "b"]));
}
