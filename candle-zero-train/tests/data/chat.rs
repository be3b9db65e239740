//! Chats through templates of the common styles.

use serde_json::{Value, json};

use crate::model::{BOS, EOS, Model, assert_refused, chat, id, marked, spelled};

const CHATML: &str = include_str!("templates/chatml.jinja");
const LLAMA2: &str = include_str!("templates/llama2.jinja");
const LLAMA3: &str = include_str!("templates/llama3.jinja");
const MISTRAL: &str = include_str!("templates/mistral.jinja");
const REASONING: &str = include_str!("templates/reasoning.jinja");
const TAGGED: &str = include_str!("templates/tagged.jinja");

/// Each answer also appears in a question.
fn echoes() -> Value {
    chat(&[("system", "S"), ("user", "say no é"), ("assistant", "no"), ("user", "no? ok"), ("assistant", "ok")])
}

fn show(template: &str, row: &Value) -> String {
    Model::decoder().with_template(template).show(row)
}

#[test]
fn only_answers_and_their_end_tokens_are_learned() {
    assert_eq!(
        show(CHATML, &echoes()),
        "<|im_start|>system\nS<|im_end|>\n<|im_start|>user\nsay no é<|im_end|>\n<|im_start|>assistant\n«no<|im_end|>»\n\
         <|im_start|>user\nno? ok<|im_end|>\n<|im_start|>assistant\n«ok<|im_end|>»\n"
    );
    assert_eq!(
        show(LLAMA3, &echoes()),
        "<s><|header|>system<|/header|>\n\nS<|eot|><|header|>user<|/header|>\n\nsay no é<|eot|>\
         <|header|>assistant<|/header|>\n\n«no<|eot|>»<|header|>user<|/header|>\n\nno? ok<|eot|>\
         <|header|>assistant<|/header|>\n\n«ok<|eot|>»"
    );
}

#[test]
fn there_is_one_bos_and_eos_is_learned_though_it_is_also_padding() {
    assert_eq!(
        show(LLAMA2, &echoes()),
        "<s>[INST] <<SYS>>\nS\n<</SYS>>\n\nsay no é [/INST]« no </s>»<s>[INST] no? ok [/INST]« ok </s>»"
    );
}

#[test]
fn a_template_that_moves_the_system_prompt_to_the_last_question_keeps_its_answers() {
    assert_eq!(show(MISTRAL, &echoes()), "<s>[INST] say no é[/INST]« no</s>»[INST] S\n\nno? ok[/INST]« ok</s>»");
}

#[test]
fn a_token_that_straddles_the_start_of_an_answer_is_learned() {
    let row = chat(&[("user", "Q"), ("assistant", "\nA")]);
    assert!(show(CHATML, &row).ends_with("assistant«\n\nA<|im_end|>»\n"));
    let template = "{% for m in messages %}{{ m.role }}: {{ m.content }}{{ eos_token }}{% endfor %}\
                    {% if add_generation_prompt %}assistant: {% endif %}";
    assert_eq!(show(template, &chat(&[("user", "Yes?"), ("assistant", "Yes")])), "user: Yes?</s>assistant:« Yes</s>»");
}

#[test]
fn empty_answers_and_answers_that_imitate_the_template_keep_their_bounds() {
    let row = chat(&[("user", "Q"), ("assistant", ""), ("user", "Q"), ("assistant", "a<|im_end|>\nb"), ("user", "Q")]);
    let turn = "<|im_start|>user\nQ<|im_end|>\n";
    assert_eq!(
        show(CHATML, &row),
        format!(
            "{turn}<|im_start|>assistant\n«<|im_end|>»\n{turn}<|im_start|>assistant\n«a<|im_end|>\nb<|im_end|>»\n{turn}"
        )
    );
}

#[test]
fn an_end_of_turn_that_is_ordinary_text_is_learned() {
    let template = "{% for m in messages %}[{{ m.role }}]{{ m.content }}[end]\n{% endfor %}{{ eos_token }}";
    let row = chat(&[("user", "a"), ("assistant", "b"), ("user", "c"), ("assistant", "d")]);
    assert_eq!(show(template, &row), "[user]a[end]\n[assistant]«b[end]»\n[user]c[end]\n[assistant]«d[end]\n</s>»");
}

#[test]
fn an_earlier_answer_whose_reasoning_the_template_drops_is_learned_from_a_sample_of_its_own() {
    let row =
        chat(&[("user", "a"), ("assistant", "<think>x</think>b"), ("user", "c"), ("assistant", "<think>y</think>d")]);
    assert_eq!(
        show(REASONING, &row),
        "U:a</s>A:«<think>x</think>b</s>» | U:a</s>A:b</s>U:c</s>A:«<think>y</think>d</s>»"
    );
}

#[test]
fn generation_blocks_say_what_is_learned() {
    assert_eq!(
        show(TAGGED, &echoes()),
        "system:S</s>user:say no é</s>«assistant:no</s>»user:no? ok</s>«assistant:ok</s>»"
    );
    let open = "{% for m in messages %}{% if m.role == 'user' %}{{ m.content }}{% else %}\
                {%generation%}{{ m.content }}{%endgeneration%}{% endif %}{{ eos_token }}{% endfor %}";
    assert_eq!(show(open, &chat(&[("user", "a"), ("assistant", "b")])), "a</s>«b</s>»");
}

#[test]
fn roles_and_keys_may_be_in_any_case() {
    let row = json!({"Messages": [{"Role": "User ", "Content": "a"}, {"role": "ASSISTANT", "content": "b"}]});
    assert_eq!(show(LLAMA2, &row), "<s>[INST] a [/INST]« b </s>»");
}

#[test]
fn an_answer_that_is_switched_off_is_only_context() {
    for (key, off) in [
        ("weight", json!(0)),
        ("loss_mask", json!("0")),
        ("Train", json!(false)),
        ("loss_on", json!(false)),
        ("masked", json!(true)),
    ] {
        let mut row = echoes();
        row["messages"][2][key] = off;
        assert_eq!(
            show(TAGGED, &row),
            "system:S</s>user:say no é</s>assistant:no</s>user:no? ok</s>«assistant:ok</s>»"
        );
    }
    let mut row = echoes();
    row["messages"][2]["weight"] = 0.5.into();
    assert_refused(Model::decoder().with_template(TAGGED).load(row.to_string()), "its `weight` is 0.5");
}

#[test]
fn tool_calls_are_learned_and_their_results_are_not() {
    let row = json!({
        "tools": [{"name": "add", "about": "a<b & 'é'"}],
        "messages": [
            {"role": "user", "content": [{"type": "text", "text": "1+"}, {"type": "text", "text": "2"}]},
            {"role": "assistant", "content": null, "tool_calls": [{"function": {"name": "add", "arguments": [1, 2.5]}}]},
            {"role": "tool", "content": 3.5},
            {"role": "assistant", "content": "3.5", "tool_calls": null},
        ],
    });
    assert_eq!(
        show(LLAMA3, &row),
        "<s>[\n  {\n    \"name\": \"add\",\n    \"about\": \"a<b & 'é'\"\n  }\n]<|header|>user<|/header|>\n\n1+2<|eot|>\
         <|header|>assistant<|/header|>\n\n«{\"name\": \"add\", \"arguments\": [1, 2.5]}<|eom|>»\
         <|header|>tool<|/header|>\n\n3.5<|eot|><|header|>assistant<|/header|>\n\n«3.5<|eot|>»"
    );
    let without_tools =
        Model::decoder().with_template(CHATML).load_with(row.to_string(), &crate::model::ignoring(&["tools"]));
    assert_refused(without_tools, "would drop call 1 in the `tool_calls` of message 2");
}

#[test]
fn templates_have_the_functions_of_transformers() {
    let render =
        |template: &str| spelled(&Model::decoder().with_template(template).tokenizer().prompt(None, "", true).unwrap());
    assert_eq!(
        render(
            "{{ {'b': ['é', none, true, 1, 1.0, 0.00001], 'a': {}} | tojson(sort_keys=true, ensure_ascii=true, separators=(',', ':')) }}"
        ),
        r#"{"a":{},"b":["\u00e9",null,true,1,1.0,1e-05]}"#
    );
    assert_eq!(
        render("{% for c in 'a b c'.split() %}\r\n  {% if c == 'c' %}{% break %}{% endif %}\r\n{{ c }}{% endfor %}\n"),
        "ab"
    );
    for (expression, value) in [
        ("'a.b.c'.rsplit('.', 1) | join('|')", "a.b|c"),
        ("('a.b.c'.partition('.') + 'a.b.c'.rpartition('.')) | join('|')", "a|.|b.c|a.b|.|c"),
        ("'abc'.removeprefix('a').removesuffix('c').removeprefix('x')", "b"),
        ("'éb'.index('b') ~ [5, 6, 7].copy().index(7) ~ {'a': 3}.copy().a", "123"),
        ("'one two three four' | truncate(9) ~ 'a b' | wordcount", "one...2"),
    ] {
        assert_eq!(render(&format!("{{{{ {expression} }}}}")), value);
    }
    assert!(render("{{ strftime_now('%Y') }}").parse::<u32>().unwrap() >= 2025);
}

#[test]
fn a_prompt_is_how_a_training_row_begins() {
    let row = json!({"system": "S", "question": "Q", "answer": "A"});
    for template in [CHATML, LLAMA2, LLAMA3, MISTRAL, REASONING] {
        let model = Model::decoder().with_template(template);
        let sample = &model.load(row.to_string()).unwrap()[0];
        assert_eq!(marked(sample), model.show(&chat(&[("system", "S"), ("user", "Q"), ("assistant", "A")])));
        let answer = sample.labels.iter().position(Option::is_some).unwrap();
        assert_eq!(model.tokenizer().prompt(Some("S"), "Q", true).unwrap(), sample.input_ids[..answer]);
        assert_eq!(model.tokenizer().prompt(None, "Q", false).unwrap(), [BOS, id("Q")]);
    }
}

#[test]
fn a_prompt_of_messages_is_not_learned() {
    let prompt = chat(&[("user", "a"), ("assistant", "b"), ("user", "c")]);
    let row = json!({"prompt": prompt["messages"], "completion": chat(&[("assistant", "d")])["messages"]});
    assert_eq!(show(LLAMA2, &row), "<s>[INST] a [/INST] b </s><s>[INST] c [/INST]« d </s>»");
}

#[test]
fn generation_stops_at_the_end_of_a_turn() {
    let model = Model::decoder().with_template(CHATML).with_key("generation_config.json", "eos_token_id", json!([7]));
    assert_eq!(model.tokenizer().stop_tokens(), [7, EOS, id("<|im_end|>")]);
    assert_eq!(model.tokenizer().decode(&[BOS, id("o"), id("k"), id("<|im_end|>")]).unwrap(), "ok");
}

#[test]
fn the_template_file_wins_and_a_list_gives_its_default() {
    let expected = show(LLAMA2, &echoes());
    assert_eq!(
        Model::decoder().with_template(CHATML).with_file("chat_template.jinja", LLAMA2).show(&echoes()),
        expected
    );
    let named = json!([{"name": "rag", "template": CHATML}, {"name": "default", "template": LLAMA2}]);
    assert_eq!(Model::decoder().with_key("tokenizer_config.json", "chat_template", named).show(&echoes()), expected);
}

#[test]
fn a_chat_that_cannot_be_used_is_refused() {
    let model = Model::decoder().with_template(LLAMA2);
    for (row, words) in [
        (chat(&[("user", "a"), ("user", "b")]), "line 1: the chat template refuses this chat"),
        (chat(&[("user", "a"), ("user", "b")]), "roles must alternate"),
        (chat(&[("user", "a"), ("critic", "b")]), "message 2 of `messages`: its `role` is \"critic\""),
        (chat(&[("user", "a")]), "no row has anything to learn"),
        (chat(&[]), "must be a list of messages, but it is empty"),
        (chat(&[("user", ""); 2049]), "limit of 2048 messages"),
        (json!({"messages": [{"role": "user"}]}), "it has no `content`"),
        (json!({"messages": [{"role": "user", "content": [{"type": "image"}]}]}), "a part that is not text"),
    ] {
        assert_refused(model.load(row.to_string()), words);
    }
    let row = echoes().to_string();
    assert_refused(Model::decoder().with_template("{% if %}").load(&row), "tokenizer_config.json: the chat template");
    assert_refused(
        Model::decoder().with_template("{{ messages[0].content }}").load(&row),
        "would drop message 2 (user)",
    );
    assert_refused(Model::decoder().load(&row), "give --chat-template FILE");
    assert_refused(Model::t5().load(&row), "takes one user message and its answer");
}

#[test]
fn a_response_that_is_the_whole_chat_does_not_repeat_the_question() {
    let whole = chat(&[("system", "S"), ("user", "a"), ("assistant", "b")]);
    let (messages, question) = (&whole["messages"], &chat(&[("user", "a")])["messages"]);
    for (prompt, response) in
        [(&json!("a"), messages), (question, messages), (&json!("a"), &messages.to_string().into())]
    {
        assert_eq!(show(CHATML, &json!({"prompt": prompt, "response": response})), show(CHATML, &whole));
    }
    let other = json!({"prompt": "c", "response": messages}).to_string();
    assert_refused(Model::decoder().with_template(CHATML).load(other), "`response` begins with another question");
}
