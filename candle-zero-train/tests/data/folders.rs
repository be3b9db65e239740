//! Which files of a folder or an archive are read.

use candle_core::Result;
use candle_zero_train::{DataOptions, Dataset};

use crate::formats::zipped;
use crate::model::{Model, assert_refused, samples, spelled};

/// The names of the files that are read, of a folder and likewise of an archive.
fn read(names: &[&str]) -> Result<Vec<String>> {
    let texts: Vec<_> = names.iter().map(|name| format!("{{\"text\": \"{name}\"}}")).collect();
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
