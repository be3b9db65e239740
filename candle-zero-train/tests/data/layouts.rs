//! Alpaca's, ShareGPT's and OpenAI's ways to write the same chat.

use serde_json::{Value, json};

use crate::model::{Model, assert_refused};

fn model() -> Model {
    Model::decoder().with_template(include_str!("recorded/styles/tools.jinja"))
}

fn turns(keys: [&str; 2], turns: &[(&str, &str)]) -> Value {
    turns.iter().map(|(role, text)| json!({keys[0]: role, keys[1]: text})).collect()
}

#[test]
fn a_chat_of_several_turns() {
    let openai = [("system", "S"), ("user", "a"), ("assistant", "b"), ("user", "c\n\nd"), ("assistant", "e")];
    let sharegpt = [("system", "S"), ("human", "a"), ("gpt", "b"), ("human", "c\n\nd"), ("gpt", "e")];
    let expected = model().show(&json!({"messages": turns(["role", "content"], &openai)}));
    assert!(expected.contains("«b<|im_end|>»") && expected.contains("system\nS"));
    for row in [
        json!({"id": 1, "conversations": turns(["from", "value"], &sharegpt)}),
        json!({"system": "S", "Conversations": turns(["From", "Value"], &sharegpt[1..])}),
        json!({"conversation": turns(["role", "content"], &openai).to_string()}),
        json!({"system": "S", "history": [["a", "b"]], "instruction": "c", "input": "d", "output": "e"}),
    ] {
        assert_eq!(model().show(&row), expected, "{row}");
    }
}

#[test]
fn a_tool_call() {
    let (tools, function) = (json!([{"name": "f"}]), json!({"name": "f", "arguments": {"x": 1}}));
    let quoted = json!({"name": "f", "arguments": "{\"x\":1}"});
    let chat = |call: Value| json!([{"role": "user", "content": "a"}, call, {"role": "tool", "content": "2"}]);
    let calling = |call: Value| chat(json!({"role": "assistant", "content": null, "tool_calls": [call]}));
    let expected = model().show(&json!({"tools": tools, "messages": calling(json!({"function": function}))}));
    assert!(expected.contains("«<tool_call>\n{\"name\": \"f\", \"arguments\": {\"x\": 1}}\n</tool_call><|im_end|>»"));
    let sharegpt = [("human", "a"), ("function_call", &function.to_string()), ("observation", "2")];
    for row in [
        json!({"tools": tools, "messages": calling(json!({"id": "7", "type": "function", "function": quoted}))}),
        json!({"functions": tools, "messages": chat(json!({"role": "assistant", "function_call": quoted}))}),
        json!({"tools": tools.to_string(), "conversations": turns(["from", "value"], &sharegpt)}),
    ] {
        assert_eq!(model().show(&row), expected, "{row}");
    }
    let row = json!({"conversations": turns(["from", "value"], &[("human", "a"), ("function_call", "f(1)")])});
    assert_refused(model().load(row.to_string()), "message 2 of `conversations`: a tool call must be an object");
}

#[test]
fn reasoning_reaches_the_template_under_any_usual_key() {
    let model = Model::decoder().with_template(include_str!("recorded/styles/reasoning.jinja"));
    for key in ["reasoning_content", "reasoning", "thinking"] {
        let row =
            json!({"messages": [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b", key: "r"}]});
        assert!(model.show(&row).ends_with("«<think>\nr\n</think>\n\nb<|im_end|>»\n"), "{key}");
    }
}

#[test]
fn a_setting_is_no_reasoning() {
    let model = Model::decoder().with_template(include_str!("recorded/styles/reasoning.jinja"));
    for setting in [json!("off"), json!("High"), json!(true)] {
        let answer = json!({"role": "assistant", "content": "b", "reasoning": setting});
        let pair = json!({"question": "a", "answer": "b", "reasoning": setting});
        for row in [pair, json!({"messages": [{"role": "user", "content": "a"}, answer]})] {
            assert_refused(model.load(row.to_string()), "is a setting and no reasoning");
        }
    }
}

fn after_a_question(rest: &[Value]) -> Value {
    json!({"messages": ([&[json!({"role": "user", "content": "a"})], rest].concat())})
}

#[test]
fn calls_in_messages_of_their_own_are_one_turn() {
    let calls = [1, 2].map(|x| json!({"name": "f", "arguments": {"x": x}}));
    let [first, second] = calls.each_ref().map(|call| json!({"role": "tool_call", "content": call.to_string()}));
    let apart = [json!({"role": "assistant", "content": "b"}), first, second];
    for (rest, content) in [(&apart[..], "b"), (&apart[1..], "")] {
        let whole = json!({"role": "assistant", "content": content, "tool_calls": calls});
        assert_eq!(model().show(&after_a_question(rest)), model().show(&after_a_question(&[whole])));
    }
}

#[test]
fn a_result_is_data_and_has_its_tags_once() {
    let call = json!({"role": "assistant", "tool_calls": [{"name": "f", "arguments": {}}]});
    let show =
        |result: Value| model().show(&after_a_question(&[call.clone(), json!({"role": "tool", "content": result})]));
    for (result, text) in [
        (json!(["x", "y"]), r#"["x", "y"]"#),
        (json!([]), "[]"),
        (json!([{"text": "x"}, {"text": "y"}]), r#"[{"text": "x"}, {"text": "y"}]"#),
        (json!([{"type": "bus", "line": 7}]), r#"[{"type": "bus", "line": 7}]"#),
        (json!([{"type": "text", "text": "x"}]), "x"),
        (json!("<tool_response>\nx\n</tool_response>\n"), "x"),
    ] {
        assert_eq!(show(result), show(text.into()));
    }
    for (answer, words) in [
        (json!({"role": "assistant", "content": ["x", "y"]}), "`content` must be text, but it is a list"),
        (json!({"role": "assistant", "content": "b", "tool_responses": [{"response": 1}]}), "its `tool_responses`"),
    ] {
        assert_refused(model().load(after_a_question(&[answer]).to_string()), words);
    }
}

#[test]
fn the_nulls_that_arrow_added_are_no_arguments() {
    let call = json!({"role": "assistant", "tool_calls": [{"name": "f", "arguments": {"x": 1, "y": null}}]});
    let mut row = after_a_question(&[call]);
    row["tools"] = json!([{"name": "f", "parameters": {"z": null}}]);
    assert!(model().show(&row).contains(r#"{"x": 1, "y": null}"#));
    row["messages"][0]["tool_calls"] = Value::Null;
    assert!(model().show(&row).contains(r#"{"x": 1}"#) && !model().show(&row).contains("null"));
}
