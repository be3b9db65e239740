//! Against what transformers and pyarrow gave `recorded/record_chats.py`.

use std::fs;
use std::path::{Path, PathBuf};

use candle_zero_models::Sample;

use crate::model::{Model, assert_refused, ignoring, written};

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

/// Checks each chat against transformers' sample, and returns how many samples it gives: none if it is refused.
///
/// transformers drops in silence what a template does not write. Here the `unwritten` field must be left out by name.
pub fn assert_like_transformers(model: &Model, chats: &[&str], unwritten: &str, name: &str) -> Vec<usize> {
    let (expected, mut counts) = (expected(name), Vec::new());
    assert_eq!(chats.len(), expected.len());
    for ((chat, mut expected), number) in chats.iter().zip(expected).zip(1..) {
        if chat.contains(&format!("\"{unwritten}\":")) {
            assert_refused(model.load(chat), "the chat template would drop");
        }
        let found = model.load_with(chat, &ignoring(&[unwritten]));
        counts.push(found.as_ref().map_or(0, Vec::len));
        let Ok(found) = found else {
            assert_refused(found, "the chat template would drop message");
            continue;
        };
        if let [first, _] = &found[..] {
            // The first answer has lost its reasoning in the whole chat, so it is learned from a sample of its own.
            let start = first.labels.iter().position(Option::is_some).unwrap();
            expected.labels[start..].iter_mut().take_while(|label| label.is_some()).for_each(|label| *label = None);
        }
        assert_eq!(found.last(), Some(&expected), "{name}, chat {number}");
    }
    counts
}

/// transformers needs generation blocks to find the answers. Few templates have them, so each is also tried without.
#[test]
fn ids_and_labels_are_those_of_transformers_in_every_style() {
    let chats = String::from_utf8(read("chats.jsonl")).unwrap();
    let chats: Vec<_> = chats.lines().collect();
    for (style, unwritten, samples) in [
        ("tools", "reasoning_content", [1, 1, 1, 1, 1, 1]),
        ("reasoning", "tools", [1, 1, 2, 2, 1, 1]),
        // These two have no place for the text beside the last chat's call.
        ("headers", "reasoning_content", [1, 1, 1, 1, 1, 0]),
        ("instructions", "reasoning_content", [1, 1, 1, 1, 1, 0]),
    ] {
        let marked = template(style);
        let unmarked = marked.replace("{%- generation -%}", "").replace("{%- endgeneration -%}", "");
        assert_ne!(marked, unmarked);
        for template in [marked, unmarked] {
            assert_eq!(assert_like_transformers(&model(&template), &chats, unwritten, style), samples, "{style}");
        }
    }
}

#[cfg(feature = "parquet")]
#[test]
fn parquet_gives_the_tokens_of_the_same_rows_in_json() {
    let load = |style, name, unwritten| {
        let options = ignoring(&["image", "score", unwritten]);
        crate::model::samples(&model(&template(style)).dataset(name, read(name), &options).unwrap())
    };
    assert_refused(model(&template("tools")).load_named("a.parquet", read("chats.parquet")), "has `score`, `image`");
    assert_eq!(load("tools", "chats.parquet", "reasoning_content"), expected("tools"));
    assert_eq!(load("reasoning", "chats.parquet", "tools"), load("reasoning", "chats.jsonl", "tools"));
    assert_eq!(load("tools", "tokens.parquet", ""), expected("tools"));
    let cut_short = model("").load_named("rows.parquet", &read("tokens.parquet")[..1000]);
    assert_refused(cut_short, "rows.parquet: this is not a whole Parquet file");
}
