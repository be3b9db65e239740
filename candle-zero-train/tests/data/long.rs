//! Text that is longer than the model's limit, or than what the tokenizer is given at once.

use serde_json::json;

use crate::model::{Model, marked, max_length};
use crate::recorded::recorded;

#[test]
fn a_long_text_is_split_so_that_every_token_is_predicted_once() {
    let (model, row) = (Model::decoder(), json!({"text": "abcdefgh"}).to_string());
    for (limit, expected) in [(10, "«<s>abcdefgh</s>»"), (9, "«<s>abcdefgh» «h</s>»"), (5, "«<s>abcd» «defgh» «h</s>»")]
    {
        let dataset = model.dataset("a.jsonl", &row, &max_length(limit)).unwrap();
        assert_eq!(crate::model::samples(&dataset).iter().map(marked).collect::<Vec<_>>().join(" "), expected);
        assert_eq!((dataset.row_counts().cut, dataset.row_counts().split), (0, u64::from(limit < 10)));
    }
}

#[test]
fn text_of_many_windows_has_the_tokens_of_the_whole() {
    let words = ["ab", " ", "a", "  ", "é", "</s>", "b\n", "user ", "猫"];
    let mixed: String = (0..70_000_usize).map(|at| words[at * at % 10_007 % words.len()]).collect();
    // In a run of one letter, where a token begins depends on where the run began.
    for text in [mixed, format!("b{}", "ab".repeat(70_000))] {
        for file in ["tokenizer.json", "pieces.json"] {
            let model = Model::new("llama").with_file("tokenizer.json", std::fs::read(recorded(file)).unwrap());
            let whole = tokenizers::Tokenizer::from_file(recorded(file)).unwrap().encode(text.as_str(), true).unwrap();
            assert!(model.tokenizer().prompt(None, &text, false).unwrap() == whole.get_ids(), "{file}");
        }
    }
}

#[test]
fn a_long_list_of_ids_is_read_and_checked() {
    let (model, mut ids) = (Model::decoder(), (0..3000).map(|id| id % 100).collect::<Vec<i64>>());
    let found = model.load(format!("{:#}", json!({"input_ids": ids}))).unwrap();
    assert!(found[0].input_ids.iter().map(|&id| i64::from(id)).eq(ids.clone()));
    ids[2999] = -1;
    crate::model::assert_refused(model.load(json!({"input_ids": ids}).to_string()), "`input_ids[2999]` must be");
}
