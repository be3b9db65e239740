//! Documents, and prompts with responses, for models without a chat template.

use candle_zero_models::Sample;
use candle_zero_train::DataOptions;
use serde_json::json;

use crate::model::{Model, assert_refused, marked, max_length, options_with, spelled};
use crate::notices::notices;

fn source_and_target(sample: &Sample) -> [String; 2] {
    [spelled(&sample.input_ids), spelled(&sample.labels.iter().map(|label| label.unwrap()).collect::<Vec<_>>())]
}

fn columns(prompt: Option<&str>, response: Option<&str>) -> DataOptions {
    options_with(|options| {
        options.prompt_column = prompt.map(Into::into);
        options.response_column = response.map(Into::into);
    })
}

#[test]
fn a_document_has_one_bos_and_one_eos() {
    for frame in [&["<s>", "$A"][..], &["<s>", "$A", "</s>"]] {
        let model = Model::new("llama").with_tokenizer(frame);
        for text in ["a tale", "<s>a tale", "a tale</s>"] {
            assert_eq!(model.show(&json!({"text": text, "source": "a book"})), "«<s>a tale</s>»");
        }
        assert_eq!(spelled(&model.tokenizer().prompt(None, "a", true).unwrap()), "<s>a");
    }
    assert_eq!(Model::new("gpt2").with_tokenizer(&["$A"]).show(&json!({"text": "aa"})), "«aa</s>»");
}

#[test]
fn eos_may_come_from_the_models_config() {
    let model = Model::decoder().with_file("tokenizer_config.json", "{}");
    assert_refused(model.load(r#"{"text": "a"}"#), "set `eos_token`");
    assert_eq!(model.with_key("config.json", "eos_token_id", 6.into()).show(&json!({"text": "a"})), "«<s>a<|eot|>»");
}

#[test]
fn usual_columns_are_recognised_in_any_case() {
    let model = Model::decoder();
    for (prompt, response) in [
        ("prompt", "response"),
        ("Prompt", "Completion"),
        ("QUESTION", "ANSWER"),
        ("input", "output"),
        ("text", "summary"),
    ] {
        assert_eq!(model.show(&json!({"id": 1, response: "b", prompt: "a"})), "<s>a« b</s>»");
    }
    assert_eq!(model.show(&json!({"question": "a\n", "answer": 42, "source": "web"})), "<s>a\n«42</s>»");
    assert_eq!(model.show(&json!({"question": "a: ", "answer": "Yes"})), "<s>a:« Yes</s>»");
}

#[test]
fn an_instruction_keeps_its_input() {
    let model = Model::decoder();
    let row = |input: &str| json!({"instruction": "a", "input": input, "output": "c", "text": format!("Q: a\n\n{input} A: c")});
    assert_eq!(model.show(&row("b")), "<s>a\n\nb« c</s>»");
    let mut alpaca = row("b");
    alpaca["text"] = "### Instruction:\na\n\n### Input:\nb\n\n### Response:\nc".into();
    assert_eq!(model.show(&alpaca), "<s>a\n\nb« c</s>»");
    assert_eq!(model.show(&row("")), "<s>a« c</s>»");
    let first_lacks_it = format!("{}\n{}", json!({"input": "b", "output": "c"}), row("b"));
    assert_refused(model.load(first_lacks_it), "line 2: the row has `instruction`, which the first row lacks");
}

#[test]
fn an_empty_answer_is_learned_and_a_missing_one_is_left_out() {
    let model = Model::decoder();
    let rows =
        ["\"b\"", "\"\"", "null", "NaN"].map(|answer| format!("{{\"question\": \"a\", \"answer\": {answer}}}\n"));
    let (shown, said) = notices(|| model.show_file("a.jsonl", rows.concat()));
    assert_eq!(shown, "<s>a« b</s>» | <s>a«</s>»");
    assert!(said.contains("1 of 4 rows have an empty answer") && said.contains("2 of 4 rows have null"), "{said}");
    assert_eq!(model.show_file("a.csv", "question,answer\nc,\n,d\na,b\n"), "<s>a« b</s>»");
}

#[test]
fn named_columns_win_and_doubtful_ones_are_not_guessed() {
    let model = Model::decoder();
    let row = json!({"En": "a", "fr": "b", "question": "q", "answer": "c", "solution": "d"}).to_string();
    let load = |prompt, response| model.load_with(&row, &columns(prompt, response)).map(|rows| marked(&rows[0]));
    assert_eq!(load(Some("en"), Some("fr")).unwrap(), "<s>a« b</s>»");
    assert_eq!(load(None, Some("solution")).unwrap(), "<s>q« d</s>»");
    assert_refused(load(None, None), "`answer` or `solution` could be meant: choose with --response-column");
    assert_refused(load(Some("de"), Some("fr")), "--prompt-column names `de`, but the row's columns are `En`, `fr`");
    assert_refused(load(Some("fr"), Some("fr")), "both name `fr`");
    let text = options_with(|options| options.text_columns = vec!["FR".to_owned()]);
    assert_eq!(marked(&model.load_with(&row, &text).unwrap()[0]), "«<s>b</s>»");
}

#[test]
fn t5_has_a_source_and_a_target_that_end_in_eos() {
    let pair = json!({"system": "s", "question": "abc", "answer": "de"});
    let chat = json!({"messages": [
        {"role": "system", "content": "s"}, {"role": "user", "content": "abc"}, {"role": "assistant", "content": "de"},
    ]});
    for model in [Model::t5(), Model::new("t5").with_tokenizer(&["$A"])] {
        for row in [&pair, &chat] {
            let sample = &model.load(row.to_string()).unwrap()[0];
            assert_eq!(source_and_target(sample), ["s\n\nabc</s>", "de</s>"]);
            assert_eq!(model.tokenizer().prompt(Some("s"), "abc", true).unwrap(), sample.input_ids);
        }
    }
    assert_refused(Model::t5().load(r#"{"text": "a"}"#), "needs a source and a target");
}

#[test]
fn t5_keeps_eos_when_it_is_cut_and_a_decoder_does_not() {
    let row = r#"{"question": "ab", "answer": "cdefg"}"#;
    assert_eq!(source_and_target(&Model::t5().load_with(row, &max_length(2)).unwrap()[0]), ["a</s>", "c</s>"]);
    assert_eq!(marked(&Model::decoder().load_with(row, &max_length(6)).unwrap()[0]), "<s>ab« cd»");
    assert_refused(Model::decoder().load_with(row, &max_length(3)), "1 of 1 rows were cut to 3 tokens: raise");
}

#[test]
fn a_tokenizer_that_is_absent_or_does_not_fit_is_refused() {
    let row = r#"{"text": "a"}"#;
    assert_refused(Model::new("llama").load(row), "has no tokenizer.json. Copy it");
    assert_refused(Model::new("llama").with_file("tokenizer.json", "{").load(row), "cannot read the tokenizer");
    assert_refused(Model::decoder().with_key("config.json", "vocab_size", 9.into()).load(row), "vocabulary of 9");
}
