//! Against what transformers and pyarrow gave `recorded/record.py`.

use std::fs;
use std::path::{Path, PathBuf};

use candle_zero_models::Sample;

use crate::model::{Model, written};

pub fn recorded(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/data/recorded").join(name)
}

pub fn expected(name: &str) -> Vec<Sample> {
    written(&recorded(&format!("expected/{name}.jsonl")))
}

fn read(name: &str) -> Vec<u8> {
    fs::read(recorded(name)).unwrap()
}

fn template(style: &str) -> String {
    String::from_utf8(read(&format!("styles/{style}.jinja"))).unwrap()
}

/// A model with the byte-level tokenizer of the recording.
fn model(template: &str) -> Model {
    let model = Model::decoder().with_file("tokenizer.json", read("tokenizer.json"));
    model.with_key("config.json", "vocab_size", 1000.into()).with_template(template)
}

/// transformers needs generation blocks to find the answers. Few templates have them, so each is also tried without.
#[test]
fn ids_and_labels_are_those_of_transformers_in_every_style() {
    for style in ["tools", "reasoning", "headers", "instructions"] {
        let marked = template(style);
        let unmarked = marked.replace("{%- generation -%}", "").replace("{%- endgeneration -%}", "");
        assert_ne!(marked, unmarked);
        for (template, kind) in [(marked, "with"), (unmarked, "without")] {
            let (found, expected) = (model(&template).load(read("chats.jsonl")).unwrap(), expected(style));
            assert_eq!(found.len(), expected.len());
            for (row, (found, expected)) in found.iter().zip(&expected).enumerate() {
                assert_eq!(found, expected, "{style} {kind} generation blocks, row {}", row + 1);
            }
        }
    }
}

#[cfg(feature = "parquet")]
#[test]
fn parquet_gives_the_tokens_of_the_same_rows_in_json() {
    use crate::model::{assert_refused, ignoring, samples};
    let load = |style, name| {
        samples(&model(&template(style)).dataset(name, read(name), &ignoring(&["image", "score"])).unwrap())
    };
    assert_refused(model(&template("tools")).load_named("a.parquet", read("chats.parquet")), "has `score`, `image`");
    for style in ["tools", "reasoning"] {
        assert_eq!(load(style, "chats.parquet"), expected(style));
    }
    assert_eq!(load("tools", "tokens.parquet"), expected("tools"));
    let cut_short = model("").load_named("rows.parquet", &read("tokens.parquet")[..1000]);
    assert_refused(cut_short, "rows.parquet: this is not a whole Parquet file");
}
