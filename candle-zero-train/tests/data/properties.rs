//! The readers on rows and bytes that nobody chose.

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};
use serde_json::{Value, json};

use crate::formats::{gzip, zipped};
use crate::model::{Model, spelled};

/// Mostly what means something to one of the formats.
fn cell() -> impl Strategy<Value = String> {
    let letters: Vec<char> = "ab é\n\"\\,;|{}[]:".chars().collect();
    vec(proptest::sample::select(letters), 0..12).prop_map(|letters| format!("{}.", String::from_iter(letters)))
}

fn table(rows: &[(String, String)], separator: u8) -> Vec<u8> {
    let mut writer = csv::WriterBuilder::new().delimiter(separator).from_writer(Vec::new());
    writer.write_record(["text", "note"]).unwrap();
    rows.iter().for_each(|(text, note)| writer.write_record([text, note]).unwrap());
    writer.into_inner().unwrap()
}

fn files(rows: &[(String, String)]) -> Vec<(&'static str, Vec<u8>)> {
    let objects: Vec<Value> = rows.iter().map(|(text, note)| json!({"note": [{note: note}], "text": text})).collect();
    let lines: String = objects.iter().map(|row| format!("{row}\n")).collect();
    let crlf = String::from_utf8(table(rows, b';')).unwrap().replace('\n', "\r\n");
    vec![
        ("a.jsonl.gz", gzip(&lines)),
        ("a.zip", zipped(&[("a.jsonl", &lines)])),
        ("a.jsonl", lines.into()),
        ("a.json", serde_json::to_vec_pretty(&json!({"about": rows[0].1, "data": objects})).unwrap()),
        ("a.json", serde_json::to_vec(&objects).unwrap()),
        ("a.json", serde_json::to_vec_pretty(&objects).unwrap()),
        ("a.csv", table(rows, b',')),
        ("a.csv", crlf.into()),
        ("a.tsv", table(rows, b'\t')),
    ]
}

fn texts(model: &Model, name: &str, contents: &[u8]) -> Vec<String> {
    let samples = model.load_named(name, contents).unwrap();
    samples.iter().map(|sample| spelled(&sample.input_ids[1..sample.input_ids.len() - 1])).collect()
}

proptest! {
    #![proptest_config(Config { cases: 32, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() })]

    #[test]
    fn what_was_written_is_read(rows in vec((cell(), cell()), 1..6)) {
        let (model, expected) = (Model::decoder(), rows.iter().map(|(text, _)| text.clone()).collect::<Vec<_>>());
        for (name, contents) in files(&rows) {
            prop_assert_eq!(&texts(&model, name, &contents), &expected, "{}", name);
        }
    }

    #[test]
    fn plain_text_loses_only_blank_lines(lines in vec(prop_oneof![cell(), Just(String::new())], 0..8)) {
        let text = format!("a\n{}", lines.join("\n"));
        let read = texts(&Model::decoder(), "a.txt", text.as_bytes()).join("\n");
        prop_assert!(read.lines().eq(text.lines().filter(|line| !line.trim().is_empty())));
    }

    #[test]
    fn a_damaged_file_is_read_or_refused_by_name(
        rows in vec((cell(), cell()), 1..4),
        changes in vec((any::<prop::sample::Index>(), any::<u8>()), 1..4),
        end in proptest::option::of(any::<prop::sample::Index>()),
    ) {
        let (model, mut files) = (Model::decoder().with_key("config.json", "vocab_size", 1000.into()), files(&rows));
        files.push(("a.arrow", include_bytes!("recorded/formats/stream.arrow").to_vec()));
        files.push(("a.xlsx", include_bytes!("recorded/formats/sheets.xlsx").to_vec()));
        files.push(("a.parquet", include_bytes!("recorded/tokens.parquet").to_vec()));
        for (name, mut contents) in files {
            changes.iter().for_each(|(place, byte)| *place.get_mut(&mut contents) = *byte);
            contents.truncate(end.map_or(contents.len(), |end| end.index(contents.len())));
            match model.load_named(name, &contents) {
                Ok(samples) => prop_assert!(!samples.is_empty()),
                Err(error) => prop_assert!(error.to_string().contains(name), "{}", error),
            }
        }
    }
}
