//! The row that a dry run shows.

use candle_zero_train::DataOptions;

use crate::model::Model;

pub fn preview(model: &Model, rows: &str) -> String {
    model.dataset("rows.jsonl", rows, &DataOptions::default()).unwrap().preview(&model.folder()).unwrap()
}

#[test]
fn what_is_learned_is_marked() {
    let row = r#"{"question": "a", "answer": "b"}"#;
    assert_eq!(preview(&Model::decoder(), row), "<s>a⟦ b</s>⟧");
    assert_eq!(preview(&Model::t5(), row), "a</s>\n→ ⟦b</s>⟧");
    assert_eq!(preview(&Model::new("llama"), "{\"input_ids\": [4]}\n{\"input_ids\": [5, 6, 7]}"), "5⟦ 6 7⟧");
    let long = preview(&Model::decoder(), &format!(r#"{{"question": "{}", "answer": "b"}}"#, "é".repeat(3000)));
    assert!(long.contains("é … (2002 more characters) … é") && long.ends_with("é⟦ b</s>⟧"), "{long}");
}

#[test]
fn control_characters_do_not_reach_the_terminal() {
    let model = Model::decoder().with_file("tokenizer.json", include_str!("recorded/tokenizer.json"));
    let model = model.with_key("config.json", "vocab_size", 1000.into());
    let row = r#"{"question": "\u001b[2J\r\u009b\u202e\n", "answer": "é\u0007"}"#;
    assert_eq!(preview(&model, row), "\\u{1b}[2J\\r\\u{9b}\\u{202e}\n⟦é\\u{7}</s>⟧");
}
