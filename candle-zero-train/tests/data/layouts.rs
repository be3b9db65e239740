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
