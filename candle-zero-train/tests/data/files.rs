//! Files as people save them, and files given by mistake.

use std::path::Path;

use candle_zero_train::{DataOptions, Dataset};

use crate::model::{Model, assert_refused, samples, spelled};

const ROW: &str = r#"{"question": "a é", "answer": "b"}"#;

#[test]
fn byte_order_marks_line_ends_and_blank_lines_change_nothing() {
    let model = Model::decoder();
    let clean = model.load(format!("{ROW}\n{ROW}\n")).unwrap();
    assert_eq!(clean.len(), 2);
    for text in [
        format!("\u{feff}{ROW}\n{ROW}"),
        format!("\u{feff}{ROW}\r\n\u{feff}{ROW}\r\n"),
        format!("{ROW}\r{ROW}\r"),
        format!("{ROW},\n{ROW},\n"),
        format!("{ROW}{}", ROW.replace(", ", ",\n  ").replace('}', ",\n}")),
        format!("\n \t\r\n{ROW}\n\n  {ROW}  \n\n"),
    ] {
        assert_eq!(model.load(text).unwrap(), clean);
    }
}

#[test]
fn a_file_that_is_not_json_lines_is_refused_with_its_line() {
    let model = Model::decoder();
    let nested = format!("{{\"text\": {}{}}}", "[".repeat(100_000), "]".repeat(100_000));
    for (text, words) in [
        (String::new(), "rows.jsonl is empty"),
        ("\u{feff}\r\n \n".to_owned(), "rows.jsonl is empty"),
        ("question,answer\na,b".to_owned(), "A table's name must end in .csv"),
        (format!("{ROW}\n{{\"text\": \"a\"\n{ROW}"), "line 2: invalid JSON in line 3"),
        (format!("{{\"text\": \"{}\"}}", "x".repeat(17 << 20)), "line 1: the row is longer than the limit of 16 MiB"),
        (
            format!("{ROW}\n{{\"note\": [{}]}}", "[],".repeat(600_000)),
            "line 2: the row has more than the limit of 500000",
        ),
        (format!("{ROW}\n\n{{'question': 1}}\nworse"), "line 3: invalid JSON at column 2"),
        (format!("{ROW}\n{{\"question\": \"a\"}}"), "line 2: `answer` is missing, and every row needs it"),
        (r#"{"question": "a", "answer": null}"#.to_owned(), "all rows have null, NaN or an empty cell"),
        (r#"{"question": "a", "answer": ["b"]}"#.to_owned(), "line 1: `answer` must be text, but it is a list"),
        (r#"{"en": "a", "fr": "b"}"#.to_owned(), "are `en`, `fr`: name the two to train on with --prompt-column and"),
        (format!("My rows\n{ROW}"), "with no title"),
        (nested, "line 1: the row reaches the limit of 128 levels"),
        (format!("{ROW}\n{}", "x".repeat(17 << 20)), "line 2: the row is longer than the limit of 16 MiB"),
    ] {
        assert_refused(model.load_with(text, &model.own_cache()), words);
    }
    assert_refused(model.load(b"{\"text\": \"\xc3\xa9\"}\n{\"text\": \"caf\xe9\"}"), "line 2: this is not UTF-8");
    let absent = Dataset::load(Path::new("absent.jsonl"), &model.folder(), &DataOptions::default());
    assert_refused(absent, "cannot read absent.jsonl");
}

#[test]
fn a_long_file_keeps_its_order_and_its_line_numbers() {
    let model = Model::new("llama");
    let filler = "x".repeat(100_000);
    let text: String = (0..100).map(|id| format!("{{\"input_ids\": [0, {id}], \"note\": \"{filler}\"}}\n")).collect();
    let load = |text: &str| model.load_with(text, &model.own_cache());
    assert!(load(&text).unwrap().iter().map(|sample| sample.input_ids[1]).eq(0..100));
    assert_refused(load(&(text + "}")), "line 101");
}

#[test]
fn the_sample_data_is_what_its_readme_says() {
    let model = Model::decoder().with_template(include_str!("templates/chatml.jinja"));
    for (name, rows) in [("pirate.jsonl", 48), ("pirate-eval.jsonl", 8)] {
        let file = Path::new(env!("CARGO_MANIFEST_DIR")).join("../data").join(name);
        let dataset = Dataset::load(&file, &model.folder(), &DataOptions::default()).unwrap();
        assert_eq!(dataset.len(), rows);
        for sample in samples(&dataset) {
            assert!(spelled(&sample.labels.into_iter().flatten().collect::<Vec<_>>()).starts_with("Arr"));
        }
    }
}
