//! Templates that would lose a part of a chat, or never end an answer, and the choice of a template.

use candle_zero_train::{ChatTemplate, DataOptions};
use serde_json::{Value, json};

use crate::model::{Model, assert_refused, chat, marked, options_with};
use crate::notices::notices;

const CALLS: &str =
    "{{ m.content }}{% for c in m.tool_calls %}({{ c.function.name }} {{ c.function.arguments | tojson }}){% endfor %}";

/// A model whose template writes an answer as `answer` says, and a result as `result` does.
fn model(answer: &str, result: &str) -> Model {
    Model::decoder().with_template(&format!(
        "{{% for m in messages %}}{{% if m.role == 'assistant' %}}A:{answer}{{% elif m.role == 'tool' %}}{result}\
         {{% elif m.role in ['user', 'system'] %}}{{{{ m.role[0] | upper }}}}:{{{{ m.content }}}}<|eot|>{{% endif %}}{{% endfor %}}\
         {{% if add_generation_prompt %}}A:{{% endif %}}"
    ))
}

fn plain() -> Model {
    model("{{ m.content }}<|eot|>", "")
}

fn calling(content: Value, calls: usize) -> Value {
    let mut row = chat(&[("user", "a"), ("assistant", ""), ("tool", "r"), ("assistant", "b")]);
    row["messages"][1]["content"] = content;
    row["messages"][1]["tool_calls"] = vec![json!({"function": {"name": "f", "arguments": "{\"x\":1}"}}); calls].into();
    row
}

fn two_turns() -> Value {
    chat(&[("user", "a"), ("assistant", "b"), ("user", "c"), ("assistant", "d")])
}

#[test]
fn a_result_is_never_learned_wherever_the_template_writes_it() {
    let in_the_calls_branch =
        format!("{CALLS}<|eot|>{{% if m.tool_calls %}}R:{{{{ messages[loop.index].content }}}}{{% endif %}}");
    let by_name = "{% set asked = loop.previtem.tool_calls %}{{ raise_exception('No call.') if not asked }}\
                   {{ asked[0].function.name }}:{{ m.content }}<|eot|>";
    let in_a_block = format!("{{% generation %}}{in_the_calls_branch}{{% endgeneration %}}");
    for (model, result) in [
        (model(&in_the_calls_branch, ""), "R:r"),
        (model(&in_a_block, ""), "R:r"),
        (model(&format!("{CALLS}<|eot|>"), by_name), "f:r<|eot|>"),
    ] {
        assert_eq!(
            model.show(&calling("".into(), 1)),
            format!("U:a<|eot|>A:«(f {{\"x\": 1}})<|eot|>»{result}A:«b<|eot|>»")
        );
    }
}

#[test]
fn a_call_reaches_the_template_in_the_shape_that_it_reads() {
    let each = |call: &str| format!("{{% for c in m.tool_calls %}}{call}{{% endfor %}}");
    let named = each("{{ c.function.name }}{{ c.function.arguments | tojson }}");
    for (answer, learned) in [
        (format!("{{% if m.content is string %}}{{{{ m.content }}}}{{% else %}}{named}{{% endif %}}"), "f{\"x\": 1}"),
        (format!("{{% if m.content is none %}}{named}{{% else %}}{{{{ m.content }}}}{{% endif %}}"), "f{\"x\": 1}"),
        (format!("{{{{ m.content.strip() }}}}{named}"), "f{\"x\": 1}"),
        (format!("{{{{ m.content }}}}{}", each("{{ c.name }}{{ c.arguments | tojson }}")), "f{\"x\": 1}"),
        (format!("{{{{ m.content }}}}{}", each("{{ c.function.name + c.function.arguments }}")), "f{\"x\":1}"),
        (format!("{{{{ m.content }}}}{}", each("{{ c.function.name }}{{ c.function.arguments }}")), "f{\"x\":1}"),
    ] {
        for content in [Value::Null, "".into()] {
            let shown = model(&format!("{answer}<|eot|>"), "{{ m.content }}").show(&calling(content, 1));
            assert_eq!(shown, format!("U:a<|eot|>A:«{learned}<|eot|>»rA:«b<|eot|>»"), "{answer}");
        }
    }
}

#[test]
fn what_a_template_would_drop_stops_the_run_by_name() {
    let first_only = CALLS.replace("m.tool_calls", "(m.tool_calls or [])[:1]") + "<|eot|>";
    let no_arguments = CALLS.replace("c.function.arguments | tojson", "''") + "<|eot|>";
    let mut thinking = two_turns();
    thinking["messages"][1]["thinking"] = "t".into();
    let beside = |key: &str, value: Value| json!({"question": "a", "answer": "b", key: value});
    for (model, row, words) in [
        (plain(), thinking, "the reasoning of message 2 (assistant)"),
        (plain(), beside("reasoning", "t".into()), "the reasoning of message 2 (assistant)"),
        (plain(), beside("tools", json!([{"name": "f"}])), "the row's `tools`"),
        (plain(), beside("documents", json!([{"title": "t", "text": "long"}])), "the row's `documents`"),
        (plain(), beside("chat_template_kwargs", json!({"persona": "p"})), "does not read `persona`"),
        (model(&format!("{CALLS}<|eot|>"), ""), calling("".into(), 1), "message 3 (tool)"),
        (model(&first_only, "{{ m.content }}"), calling("".into(), 2), "call 2 in the `tool_calls` of message 2"),
        (model(&no_arguments, "{{ m.content }}"), calling("".into(), 1), "call 1 in the `tool_calls` of message 2"),
        (Model::decoder(), beside("reasoning", "t".into()), "this one has reasoning"),
    ] {
        assert_refused(model.load(row.to_string()), words);
    }
}

#[test]
fn a_role_that_the_template_lacks_becomes_the_usual_one() {
    let row = |role| chat(&[(role, "s"), ("user", "a"), ("assistant", "b")]);
    assert_eq!(plain().show(&row("developer")), plain().show(&row("system")));
}

#[test]
fn reasoning_that_is_cut_from_every_answer_is_learned_as_written() {
    let row = chat(&[("user", "a"), ("assistant", "b"), ("user", "c"), ("assistant", "<think>t</think>d")]);
    let model = model("{{ m.content.split('</think>')[-1] }}<|eot|>", "");
    assert_eq!(model.show(&row), "U:a<|eot|>A:«b<|eot|>»U:c<|eot|>A:«<think>t</think>d<|eot|>»");
}

#[test]
fn every_answer_learns_to_end() {
    let unless_last = model("{{ m.content }}{{ '' if loop.last else '<|eot|>' }}", "");
    assert_eq!(unless_last.show(&two_turns()), "U:a<|eot|>A:«b<|eot|>»U:c<|eot|>A:«d<|eot|>»");
    let turns = "{% for m in messages %}{{ ' Q:' if m.role == 'user' else ' A:' }}{{ m.content }}{% endfor %}";
    for asks in ["{{ ' A:' if add_generation_prompt }}", "", " A:"] {
        let never = Model::decoder().with_template(&format!("{turns}{asks}"));
        assert_eq!(never.show(&two_turns()), " Q:a A:«b</s>» |  Q:a A:b Q:c A:«d</s>»", "{asks}");
    }
    // A call that is not ended would run on into its result.
    let open_call = model(&format!("{CALLS}{{{{ '' if m.tool_calls else '<|eot|>' }}}}"), "R:{{ m.content }}<|eot|>");
    let call = "(f {\"x\": 1})";
    assert_eq!(
        open_call.show(&calling("".into(), 1)),
        format!("U:a<|eot|>A:«{call}<|eot|>» | U:a<|eot|>A:{call}R:r<|eot|>A:«b<|eot|>»")
    );
}

#[test]
fn text_that_is_formatted_already_is_not_formatted_again() {
    let model = Model::decoder().with_template(include_str!("templates/chatml.jinja"));
    let prompt = "<|im_start|>user\na<|im_end|>\n<|im_start|>assistant\n";
    for completion in ["b", "b<|im_end|>"] {
        assert_eq!(
            model.show(&json!({"prompt": prompt, "completion": completion})),
            format!("<s>{prompt}«b<|im_end|>»")
        );
    }
    for text in ["a<|im_end|>", "a<|im_end|>\n"] {
        assert_eq!(model.show(&json!({"text": text})), format!("«<s>{text}»"));
    }
    for question in ["<s> is which tag?", "<s>a</s> does what?", "[INST] means what?"] {
        assert!(model.show(&json!({"prompt": question, "completion": "b"})).starts_with("<|im_start|>user"));
    }
    for row in [
        json!({"prompt": "[INST] a [/INST]", "completion": "b"}),
        json!({"prompt": "Be brief.<｜User｜>a<｜Assistant｜><think>\n", "completion": "b"}),
        json!({"prompt": "<|start|>user<|message|>a<|end|><|start|>assistant", "completion": "b"}),
        json!({"prompt": "a", "completion": format!("{prompt}b")}),
        chat(&[("user", prompt), ("assistant", "b")]),
    ] {
        assert_refused(model.load(row.to_string()), "already formatted");
    }
    let quoting = json!({"prompt": format!("What is {prompt}"), "completion": "b"});
    assert!(model.show(&quoting).starts_with("<|im_start|>"));
}

#[test]
fn a_chat_with_tools_takes_the_template_for_them() {
    let template = |name: &str| {
        format!(
            "{name}{{{{ tools[0].name if tools is iterable }}}}{{% for m in messages %}}{{{{ m.content }}}}</s>{{% endfor %}}"
        )
    };
    let listed =
        json!([{"name": "tool_use", "template": template("T")}, {"name": "default", "template": template("D")}]);
    let in_files = Model::decoder().with_file("additional_chat_templates/tool_use.jinja", template("T"));
    for model in [
        Model::decoder().with_key("tokenizer_config.json", "chat_template", listed),
        in_files.with_file("chat_template.jinja", template("D")),
    ] {
        assert_eq!(model.show(&json!({"question": "a", "answer": "b"})), "Da</s>«b</s>»");
        assert_eq!(
            model.show(&json!({"question": "a", "answer": "b", "tools": ["{\"name\": \"f\"}"]})),
            "Tfa</s>«b</s>»"
        );
    }
}

#[test]
fn variables_come_from_the_options_and_then_from_the_row() {
    let model = model("{{ m.content }}{{ x }}{{ y }}<|eot|>", "");
    let with = |variables: Value| {
        options_with(|options| options.chat_template_kwargs = variables.as_object().unwrap().clone())
    };
    let row =
        json!({"question": "a", "answer": "b", "chat_template_kwargs": {"y": 3, "enable_thinking": false}}).to_string();
    let (found, said) = notices(|| model.load_with(&row, &with(json!({"x": 1, "y": 2, "z": 0}))).unwrap());
    assert_eq!(marked(&found[0]), "U:a<|eot|>A:«b13<|eot|>»");
    assert!(said.contains("`z` of --chat-template-kwargs has no effect"), "{said}");
    assert_refused(model.load_with(&row, &with(json!({"messages": []}))), "cannot set `messages`");
}

#[test]
fn another_template_or_none_takes_the_place_of_the_models() {
    let own = "\u{feff}{% for m in messages %}\r\n{{ m.content }}</s>{% endfor %}";
    let model = plain().with_file("own.jinja", own).with_file("broken.jinja", "{% if %}");
    let model = model.with_file("own.json", json!({"chat_template": &own[3..]}).to_string());
    let with = |template| options_with(|options: &mut DataOptions| options.chat_template = Some(template));
    let load = |template| model.load_with(r#"{"prompt": "su", "completion": "m"}"#, &with(template));
    assert_eq!(marked(&load(ChatTemplate::None).unwrap()[0]), "<s>su«m</s>»");
    for file in ["own.jinja", "own.json"] {
        assert_eq!(marked(&load(ChatTemplate::File(model.path(file))).unwrap()[0]), "su</s>«m</s>»");
    }
    assert_refused(load(ChatTemplate::File(model.path("broken.jinja"))), "broken.jinja: the chat template is invalid");
    assert_refused(load(ChatTemplate::File(model.path("absent"))), "cannot read");
}

#[test]
fn a_flat_tool_is_wrapped_for_a_template_that_needs_that() {
    let template = "{{ tools[0].function.name }}{{ tools[0].function.parameters.type }}\
                    {% for m in messages %}{{ m.content }}</s>{% endfor %}";
    for key in ["parameters", "input_schema"] {
        let row = json!({"question": "a", "answer": "b", "tools": [{"name": "f", key: {"type": "P"}}]});
        assert_eq!(Model::decoder().with_template(template).show(&row), "fPa</s>«b</s>»");
    }
}

#[test]
fn calls_that_are_text_under_a_key_of_the_templates_are_learned() {
    let mut row = chat(&[("user", "a")]);
    let call = json!({"role": "assistant", "content": null, "function_calls": "f(x=1)"});
    row["messages"].as_array_mut().unwrap().push(call);
    assert_eq!(model("{{ m.content }}{{ m.function_calls }}<|eot|>", "").show(&row), "U:a<|eot|>A:«f(x=1)<|eot|>»");
    assert_refused(plain().load(row.to_string()), "message 2 has `function_calls`");
}
