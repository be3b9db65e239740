//! The same rows in every format, and several files.

use std::fs;
use std::io::Write;

use candle_zero_train::{DataOptions, Dataset};
use flate2::Compression;
use flate2::write::GzEncoder;

use crate::model::{Model, assert_refused, marked, max_length, samples};
use crate::notices::notices;

const LINES: &str =
    "{\"question\": \"a, é\\nb\", \"answer\": \"say \\\"c\\\"\"}\n{\"question\": \"1;2\", \"answer\": 3}\n";
const CSV: &str = "question,answer\n\"a, é\nb\",\"say \"\"c\"\"\"\n1;2,3\n";

pub fn gzip(contents: impl AsRef<[u8]>) -> Vec<u8> {
    let mut encoder = GzEncoder::new(Vec::new(), Compression::default());
    encoder.write_all(contents.as_ref()).unwrap();
    encoder.finish().unwrap()
}

#[test]
fn every_format_gives_the_same_tokens_and_fingerprint() {
    let model = Model::decoder();
    let load = |name: &str, contents: &[u8]| model.dataset(name, contents, &DataOptions::default()).unwrap();
    let clean = load("rows.jsonl", LINES.as_bytes());
    assert_eq!(marked(&clean.sample(0)), "<s>a, é\nb« say \"c\"</s>»");
    let rows: Vec<serde_json::Value> = LINES.lines().map(|line| line.parse().unwrap()).collect();
    let array = serde_json::to_string_pretty(&rows).unwrap();
    let utf16 = |text: &str| format!("\u{feff}{text}").encode_utf16().flat_map(u16::to_le_bytes).collect::<Vec<_>>();
    let files: [(&str, Vec<u8>); 19] = [
        ("rows.json", array.clone().into()),
        ("rows.json", serde_json::to_vec(&rows).unwrap()),
        ("rows.json", format!("\u{feff}\r\n{}\r\n", array.replace('\n', "\r\n")).into()),
        ("rows.json", LINES.into()),
        ("rows.jsonl.gz", gzip(LINES)),
        ("rows.jsonl.gz", LINES.split_inclusive('\n').flat_map(gzip).collect()),
        ("rows.jsonl", utf16(LINES)),
        ("rows.csv", CSV.into()),
        ("ROWS.CSV.GZ", gzip(CSV)),
        ("rows.csv", utf16(CSV)),
        ("rows.csv", format!("\u{feff}{}", CSV.replace('\n', "\r\n")).into()),
        ("rows.csv", CSV.replace('\n', "\r").into()),
        ("rows.csv", CSV.trim_end().into()),
        ("rows.csv", format!("\n,\n{}\n,,\n \n", CSV.replace("\n1", "\n\n,\n1")).into()),
        ("rows.csv", CSV.replace("\n1", "\nquestion,answer\n1").into()),
        ("rows.csv", "Question;ANSWER\n\"a, é\nb\";say \"c\"\n\"1;2\";3\n".into()),
        ("rows.csv", "sep=;\nquestion;answer;;\n\"a, é\nb\";say \"c\";;\n\"1;2\";3\n".into()),
        ("rows.csv", "question, answer\n\"a, é\nb\", say \"c\"\n1;2, 3\n".into()),
        ("rows.tsv", "\tanswer\tquestion\n0\tsay \"c\"\t\"a, é\nb\"\n1\t3\t1;2\n".into()),
    ];
    for (name, contents) in files {
        let found = load(name, &contents);
        let (found, expected) = ((samples(&found), found.fingerprint()), (samples(&clean), clean.fingerprint()));
        assert_eq!(found, expected, "{name}: {:?}", String::from_utf8_lossy(&contents));
    }
    for other in [LINES.replace('3', "4"), LINES.lines().rev().collect::<Vec<_>>().join("\n")] {
        assert_ne!(load("rows.jsonl", other.as_bytes()).fingerprint(), clean.fingerprint());
    }
}

#[test]
fn a_cell_may_hold_a_list_as_json() {
    let model = Model::decoder();
    let expected = model.load(r#"{"input_ids": [5, 6], "labels": [-100, 6]}"#).unwrap();
    assert_eq!(model.load_named("rows.csv", "input_ids,labels\n\"[5, 6]\",\"[-100, 6]\"").unwrap(), expected);
}

#[test]
fn a_broken_table_or_array_is_refused_with_its_place_and_cause() {
    let model = Model::decoder();
    let row = r#"{"text": "a]"}"#;
    for (name, text, words) in [
        ("a.csv", format!("My export\n{CSV}"), "remove any title"),
        ("a.csv", format!("My export,\n{CSV}"), "remove any title"),
        ("a.csv", "My export\nquestion;answer\na;b".to_owned(), "remove any title"),
        ("a.csv", "question,answer\n".to_owned(), "a.csv is empty"),
        ("a.csv", format!("{CSV}\nx,y,z\n"), "a.csv, line 6: the row has 3 cells and the header 2"),
        ("a.csv", format!("{CSV}x\n"), "line 5: the row has 1 cells"),
        ("a.csv", format!("{CSV}x,\"y\nv,w\n"), "line 5: cell 2 begins with a quote that does not close"),
        ("a.tsv", "text\n\"Go,\" he said\n".to_owned(), "line 2: cell 1 begins with a quote"),
        ("a.csv", "text,Text\na,b".to_owned(), "two columns are named `Text`"),
        ("a.json", "[]".to_owned(), "a.json is empty"),
        ("a.json", format!("[{row},\n{row}"), "row 3, line 2: the file is cut short before the `]`"),
        ("a.json", format!("[{row},\n{{\"text\": \"a"), "row 2, line 2: the file is cut short inside this row"),
        ("a.json", format!("[{row},\n{{\n\"text\" \"a\"\n}}]"), "row 2, line 2: invalid JSON in line 3"),
        ("a.json", format!("[{row}, \"b\"]"), "row 2, line 1: this is not a JSON object"),
        ("a.json", format!("[{row}]\n[{row}]"), "line 2: the file goes on after its array"),
        ("a.json", format!("[{{\"text\": {}", "[".repeat(100_000)), "the limit of 128 levels"),
        ("a.txt", "a\0b\0".to_owned(), "line 1: this is not UTF-8 text"),
    ] {
        assert_refused(model.load_named(name, text), words);
    }
    let packed = gzip(LINES);
    assert_refused(model.load_named("a.jsonl.gz", &packed[..packed.len() - 9]), "gzip data is damaged or cut short");
}

#[test]
fn input_past_a_limit_is_refused() {
    let model = Model::decoder();
    let long = format!("{}\n", "x".repeat(1 << 20)).repeat(17);
    for (name, text) in [("a.csv", format!("text\n\"{long}")), ("a.json", format!("[{{{long}"))] {
        assert_refused(model.dataset(name, text, &model.own_cache()), "longer than the limit of 16 MiB");
    }
    // A gigabyte of spaces, in lines that are each within the limit.
    let bomb = gzip(format!("{}\n", " ".repeat(1 << 20))).repeat(1024);
    for name in ["a.jsonl.gz", "a.csv.gz", "a.txt.gz"] {
        assert_refused(model.load_named(name, &bomb), "more than the limit of 250 times its size");
    }
}

#[test]
fn plain_text_is_its_paragraphs_and_a_long_one_is_split_not_cut() {
    let model = Model::decoder();
    let shown = |text: &str, options| {
        samples(&model.dataset("a.txt", text, &options).unwrap()).iter().map(marked).collect::<Vec<_>>()
    };
    for text in ["a:\n b\n\nc\n", "\u{feff}\r\na:\r\n b\r\n \r\n\r\nc"] {
        assert_eq!(shown(text, DataOptions::default()), ["«<s>a:\n b</s>»", "«<s>c</s>»"]);
    }
    assert_eq!(shown("abcdefgh", max_length(4)), ["«<s>abc»", "«defg»", "«h</s>»"]);
    let line = format!("{}\n", "x".repeat(40_000));
    assert_eq!(model.load_named("a.txt", line.repeat(3)).unwrap().len(), 2);
}

#[test]
fn files_and_folders_follow_one_another() {
    let (model, folder) = (Model::decoder(), tempfile::tempdir().unwrap());
    let load = |paths: &[&std::path::Path]| Dataset::load_all(paths, &model.folder(), &DataOptions::default());
    assert_refused(load(&[folder.path()]), "has no data file directly in it");
    for (name, text) in [("2.csv", "text\nb"), ("1.txt", "a"), ("README.md", "no"), (".3.txt", "no")] {
        fs::write(folder.path().join(name), text).unwrap();
    }
    let (dataset, said) = notices(|| load(&[&folder.path().join("2.csv"), folder.path()]).unwrap());
    assert!(samples(&dataset).iter().map(marked).eq(["«<s>b</s>»", "«<s>a</s>»", "«<s>b</s>»"]));
    assert!(said.contains("taking `1.txt`, `2.csv`") && said.contains("leaving out `README.md`"), "{said}");
}
