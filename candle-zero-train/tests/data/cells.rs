//! Messages inside strings, and numbers as they were typed.

use serde_json::json;

use crate::model::{Model, assert_refused, chat};

fn model() -> Model {
    Model::decoder().with_template(include_str!("templates/llama3.jinja"))
}

fn table(rows: &[&[&str]]) -> Vec<u8> {
    let mut writer = csv::Writer::from_writer(Vec::new());
    rows.iter().for_each(|row| writer.write_record(*row).unwrap());
    writer.into_inner().unwrap()
}

#[test]
fn messages_in_a_cell_are_messages_in_json_and_in_python() {
    let expected = model().show(&chat(&[("user", "it's\né"), ("assistant", "\"b\"")]));
    let json = [r#"{"role": "user", "content": "it's\né"}"#, r#"{"role": "assistant", "content": "\"b\""}"#];
    let python = [
        r#"{'role': 'user', 'content': "it's\n\xe9"}"#,
        r#"{'role': 'assistant', 'content': '"b"', 'train': True, 'tool_calls': array([], dtype=object), 'name': None}"#,
    ];
    for ([question, answer], between) in [(json, ", "), (python, ", "), (python, "\n ")] {
        let (both, question, answer) =
            (format!("[{question}{between}{answer}]"), format!("[{question}]"), format!("[{answer}]"));
        assert_eq!(model().show_file("a.csv", table(&[&["messages"], &[&both]])), expected);
        assert_eq!(model().show_file("a.csv", table(&[&["prompt", "completion"], &[&question, &answer]])), expected);
    }
    assert_eq!(model().show(&json!({"messages": json})), expected);
    let history = table(&[&["history", "instruction", "output"], &["[('a', 'b')]", "c", "d"]]);
    let turns = chat(&[("user", "a"), ("assistant", "b"), ("user", "c"), ("assistant", "d")]);
    assert_eq!(model().show_file("a.csv", history), model().show(&turns));
}

#[test]
fn json_that_is_no_chat_stays_text_and_a_broken_chat_is_refused() {
    for answer in [r#"[{"name": "pear"}]"#, r#"{"role": "admin"}"#, r#"[{"role": "user", "content": "A dialogue."}]"#] {
        let expected = model().show(&chat(&[("user", "a"), ("assistant", answer)]));
        assert_eq!(model().show(&json!({"prompt": "a", "completion": answer})), expected);
    }
    let cut_short = json!({"prompt": r#"[{"role": "user", "content": "a"#, "completion": "b"});
    assert_refused(model().load(cut_short.to_string()), "`prompt` must be a list of messages, but its text is neither");
}

#[test]
fn numbers_keep_their_digits() {
    let big = "9".repeat(45);
    for number in ["1.50", "1e5", "-0", "1208925819614629174706176", "0.1000000000000000055", &big] {
        let expected = format!("<s>a« {number}</s>»");
        assert_eq!(
            Model::decoder().show_file("a.jsonl", format!(r#"{{"question": "a", "answer": {number}}}"#)),
            expected
        );
        assert_eq!(Model::decoder().show_file("a.csv", format!("question,answer\na,{number}")), expected);
    }
    let call = format!(r#"{{"name": "f", "arguments": {{"x": [{big}, 18446744073709551616, 1.50, 1E5]}}}}"#);
    let row = format!(
        r#"{{"messages": [{{"role": "user", "content": "a"}}, {{"role": "assistant", "tool_calls": [{call}]}}]}}"#
    );
    let shown = model().show_file("a.jsonl", row);
    assert!(shown.contains(&format!("[{big}, 18446744073709551616, 1.50, 1E5]")), "{shown}");
}

#[test]
fn nan_is_null_but_not_inside_text() {
    let row = r#"{"system": NaN, "instruction": "NaN, ]", "input": NaN, "output": "b"}"#;
    assert_eq!(Model::decoder().show_file("a.jsonl", row), "<s>NaN, ]« b</s>»");
}

#[test]
fn a_long_list_in_quoted_arguments_stays_a_list() {
    let arguments = serde_json::json!({"x": vec![1_000_000; 600]});
    let [quoted, plain] = [arguments.to_string().into(), arguments].map(|arguments| {
        let answer = serde_json::json!({"role": "assistant", "tool_calls": [{"name": "f", "arguments": arguments}]});
        let row = serde_json::json!({"messages": [{"role": "user", "content": "a"}, answer]});
        let dataset = model().dataset("a.jsonl", row.to_string(), &crate::model::max_length(8000)).unwrap();
        crate::model::marked(&dataset.sample(0))
    });
    assert!(quoted == plain && plain.contains("{\"x\": [1000000, "), "{quoted}");
}
