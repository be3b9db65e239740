//! What the files beside `tokenizer.json` change, and letters that a tokenizer lacks.

use std::fs;

use candle_zero_models::{Additions, ModelSource};
use candle_zero_train::Tokenizer;
use serde_json::{Value, json};

use crate::model::{Model, sample};
use crate::notices::notices;
use crate::recorded::recorded;

fn pieces(family: &str) -> Model {
    Model::new(family).with_file("tokenizer.json", fs::read(recorded("pieces.json")).unwrap())
}

#[test]
fn the_ids_are_those_of_auto_tokenizer_under_each_recorded_setting() {
    let cases = fs::read_to_string(recorded("expected/tokenizers.jsonl")).unwrap();
    assert!(cases.lines().count() > 10);
    for case in cases.lines().map(|line| line.parse::<Value>().unwrap()) {
        let files = case["files"].as_object().unwrap();
        let model = files.iter().fold(pieces("llama"), |model, (name, file)| model.with_file(name, file.to_string()));
        let ids = model.tokenizer().prompt(None, case["text"].as_str().unwrap(), false).unwrap();
        assert_eq!(json!(ids), case["ids"], "{}", case["files"]);
    }
}

#[test]
fn a_new_token_comes_after_those_that_only_the_settings_list() {
    let config = std::path::Path::new(env!("CARGO_MANIFEST_DIR")).join("../tests/reference/cases/llama/config.json");
    let listed = json!({"added_tokens_decoder": {"18": {"content": "<A>", "special": true}}});
    let model = pieces("llama").with_file("config.json", fs::read(config).unwrap());
    let model = model.with_file("tokenizer_config.json", listed.to_string());
    let mut additions = Additions::default();
    additions.special_tokens = vec!["<B>".to_owned()];
    let source = ModelSource::open(model.path("").to_str().unwrap(), &additions, &Default::default(), false).unwrap();
    assert_eq!(Tokenizer::open(&source.folder).unwrap().prompt(None, "<A><B>", false).unwrap(), [1, 18, 19]);
}

#[test]
fn the_unknown_token_is_read_but_never_learned() {
    let load = |family, row: Value| {
        let model = pieces(family).with_key("tokenizer_config.json", "eos_token", "</s>".into());
        let (mut samples, said) = notices(|| model.load(row.to_string()).unwrap());
        assert!(said.contains("1 of 1 rows have letters that the tokenizer lacks"), "{said}");
        samples.remove(0)
    };
    let pair = json!({"prompt": "a", "completion": "aνb"});
    assert_eq!(load("llama", json!({"text": "aνb"})), sample(&[1, 15, 0, 5, 2], &[1, 15, -100, 5, 2]));
    assert_eq!(load("llama", pair.clone()), sample(&[1, 15, 15, 0, 5, 2], &[-100, -100, 15, -100, 5, 2]));
    assert_eq!(load("t5", pair), sample(&[1, 15, 2], &[1, 15, -100, 5, 2]));
}
