//! Subsets, splits and weights of a source.

use candle_core::Result;
use candle_zero_train::{DataOptions, Dataset};

use crate::model::{Model, assert_refused, samples, spelled};

/// Each file has one row, whose text is its name.
fn with_files(names: &[&str], card: &str) -> Model {
    let add = |model: Model, name: &&str| model.with_file(&format!("set/{name}"), format!("{{\"text\": \"{name}\"}}"));
    names.iter().fold(Model::decoder().with_file("set/README.md", card), add)
}

fn read(model: &Model, sources: &[&str]) -> Result<Vec<String>> {
    let paths = Vec::from_iter(sources.iter().map(|source| model.path(source)));
    let dataset = Dataset::load_all(&paths, &model.folder(), &DataOptions::default())?;
    Ok(samples(&dataset).iter().map(|one| spelled(&one.input_ids[1..one.input_ids.len() - 1])).collect())
}

#[cfg(feature = "hub")]
#[test]
fn a_card_names_subsets_and_their_splits() {
    let card = "---\nconfigs:\n- data_files:\n  - split: train_sft\n    path: [a/1.json, a/2.json]\n  - split: train_gen\n    \
                path: a/3.json\n  config_name: a\n- config_name: 2019\n  data_dir: b\n---\n";
    let model = with_files(&["a/1.json", "a/2.json", "a/3.json", "b/train.json", "b/dev.json"], card);
    assert_eq!(read(&model, &["set:subset=a,split=train_sft"]).unwrap(), ["a/1.json", "a/2.json"]);
    assert_eq!(
        read(&model, &["set:Subset=2019", "set:name=2019, split=validation"]).unwrap(),
        ["b/train.json", "b/dev.json"]
    );
    assert_refused(read(&model, &["set"]), "its subsets are `a`, `2019`");
    assert_refused(read(&model, &["set:subset=a"]), "its splits are `train_sft`, `train_gen`");
}

#[test]
fn without_a_card_names_tell_them() {
    let model =
        with_files(&["en/train-00000-of-00001.json", "en/test.json", "de/extra/1.json", "de/train.json"], "# Set");
    assert_eq!(
        read(&model, &["set:subset=en,split=test", "set:subset=de,split=extra"]).unwrap(),
        ["en/test.json", "de/extra/1.json"]
    );
    for (source, words) in [
        ("set:split=train", "may belong to different"),
        ("set:subset=fr", "no subset or folder `fr`"),
        ("set:subset=en,split=train[:10]", "takes no slice"),
        ("set/en/test.json:split=test", "a single file"),
        ("set:revision=v1", "only a dataset of the Hub"),
        ("set:wieght=2", "no `wieght`"),
        ("set:weight=0", "above 0"),
        ("set:weight=nan", "above 0"),
        ("set/en/test.json:weight=0.1", "raise its weight"),
    ] {
        assert_refused(read(&model, &[source]), words);
    }
}

#[test]
fn a_weight_says_how_often_each_row_is_taken() {
    let rows = |letter: char| (0..8).map(|at| format!("{{\"text\": \"{letter}{at}\"}}\n")).collect::<String>();
    let model = Model::decoder()
        .with_file("a.jsonl", rows('a'))
        .with_file("b.jsonl", rows('b'))
        .with_file("c.jsonl", rows('c'));
    let all = read(&model, &["a.jsonl:weight=2.5", "b.jsonl", "c.jsonl:weight=0.25"]).unwrap();
    let counts = |letter: char| {
        let mut each =
            Vec::from_iter((0..8).map(|at| all.iter().filter(|own| **own == format!("{letter}{at}")).count()));
        each.sort();
        each
    };
    assert_eq!(['a', 'b', 'c'].map(counts), [[2, 2, 2, 2, 3, 3, 3, 3], [1; 8], [0, 0, 0, 0, 0, 0, 1, 1]]);
}
