//! Every field of a row is used, or is harmless, or stops the run by name.

use serde_json::{Value, json};

use crate::model::{Model, assert_refused, chat, ignoring, marked, options_with};

fn with(mut row: Value, more: &Value) -> Value {
    row.as_object_mut().unwrap().extend(more.as_object().unwrap().clone());
    row
}

fn rows() -> [Value; 2] {
    [json!({"question": "ask", "answer": "say"}), chat(&[("user", "ask"), ("assistant", "say")])]
}

#[test]
fn a_field_that_may_matter_stops_the_run_until_it_is_ignored() {
    let model = Model::decoder();
    for (more, cause) in [
        (json!({"label": false}), "a bad answer"),
        (json!({"rejected": "no"}), "a bad answer"),
        (json!({"isCorrect": 0}), "a bad answer"),
        (json!({"reward_score": -1.5}), "a bad answer"),
        (json!({"weight": 0}), "a bad answer"),
        (json!({"kto_tag": false}), "a bad answer"),
        (json!({"loss_on": false}), "a bad answer"),
        (json!({"learn_on": 0}), "would never see"),
        (json!({"answer_type": "wrong"}), "would never see"),
        (json!({"note": "in metres"}), "would never see"),
        (json!({"Comment": "只用一句话回答这个问题"}), "would never see"),
        (json!({"reason": "two is even"}), "would never see"),
        (json!({"title": "The Mill"}), "would never see"),
        (json!({"src": "Guten Morgen."}), "would never see"),
        (json!({"source": "the cat sat on it"}), "would never see"),
        (json!({"patient_info": {"age": 42}}), "would never see"),
        (json!({"extra_info": {"hint": "Count twice."}}), "would never see"),
        (json!({"target_language": "French"}), "would never see"),
        (json!({"table_name": "orders"}), "would never see"),
        (json!({"choices": ["x", "y"]}), "would never see"),
        (json!({"passage": "more"}), "would never see"),
        (json!({"image_url": "a.png"}), "would never see"),
        (json!({"source": "x".repeat(600)}), "would never see"),
        (json!({"whatever": 3}), "would never see"),
    ] {
        let name = more.as_object().unwrap().keys().next().unwrap();
        for row in rows() {
            // The first row need not be the one that has it.
            let file = format!("{row}\n{}", with(row.clone(), &more));
            assert_refused(model.load(&file), &format!("line 2: the row has `{name}`"));
            assert_refused(model.load(&file), cause);
            assert_eq!(marked(&model.load_with(&file, &ignoring(&[name])).unwrap()[1]), model.show(&row));
        }
    }
}

#[test]
fn descriptions_blanks_and_repeats_are_harmless() {
    let model = Model::decoder();
    let more = json!({"id": 7, "promptId": "x", "source": "web", "metadata": {"a": [1]}, "num_turns": 1, "weight": 1,
        "parallel_tool_calls": false, "skip_prompt_formatting": false, "language_code": "en", "turn": 0,
        "model_name": "GPT-4 Turbo", "finish_reason": "stop", "extra_info": {"split": "train"}, "created_on": "May 3",
        "Unnamed: 0": 3, "choices": [], "label": null, "first": "ask", "text": "Q: ask A: say"});
    for row in rows() {
        assert_eq!(model.show(&with(row.clone(), &more)), model.show(&row));
    }
    assert_eq!(model.show(&json!({"text": "a", "url": "u", "title": "T", "language_score": 0.9})), "«<s>a</s>»");
    assert_refused(model.load(json!({"text": "a", "reply": "b"}).to_string()), "has `reply`");
    assert_refused(model.load(json!({"text": "a", "label": 1}).to_string()), "add --task classification");
}

#[test]
fn naming_the_columns_leaves_out_others_but_not_what_bears_on_the_answer() {
    let load = |response: &str, more: Value| {
        let options = options_with(|options| {
            (options.prompt_column, options.response_column) = (Some("en".to_owned()), Some(response.to_owned()));
        });
        Model::decoder().load_with(with(json!({"en": "a", response: "b"}), &more).to_string(), &options)
    };
    assert_eq!(marked(&load("fr", json!({"de": "c"})).unwrap()[0]), "<s>a« b</s>»");
    assert_eq!(marked(&load("chosen", json!({"rejected": "c"})).unwrap()[0]), "<s>a« b</s>»");
    assert_refused(load("fr", json!({"label": false})), "has `label`");
    assert_refused(load("fr", json!({"input": "c"})), "has `input`");
    let text = options_with(|options| options.text_columns = vec!["en".to_owned()]);
    for more in [
        json!({"rationale": "c"}),
        json!({"steps": "add them up"}),
        json!({"context": "c"}),
        json!({"candidates": ["c", "d"]}),
        json!({"is_safe": false}),
        json!({"label": false}),
    ] {
        let words = format!("has `{}`", more.as_object().unwrap().keys().next().unwrap());
        assert_refused(Model::decoder().load_with(with(json!({"en": "a"}), &more).to_string(), &text), &words);
        assert_refused(load("chosen", more), &words);
    }
}

#[test]
fn the_keys_of_a_message_are_accounted_for_too() {
    let template = "{% for m in messages %}{{ m.plan }}{{ m.content }}{{ eos_token }}{% endfor %}";
    let model = Model::decoder().with_template(template);
    let row = |more: Value| json!({"messages": [{"role": "user", "content": "a"}, with(json!({"role": "assistant", "content": "b"}), &more)]});
    assert_eq!(model.show(&row(json!({"name": "n", "refusal": null, "timestamp": 3}))), "a</s>«b</s>»");
    assert!(model.show(&row(json!({"plan": "p"}))).contains('p'));
    for (more, words) in [(json!({"thought": "t"}), "message 2 has `thought`"), (json!({"rating": 1}), "a bad answer")]
    {
        assert_refused(model.load(row(more).to_string()), words);
    }
    let thinking = row(json!({"reasoning": "r"})).to_string();
    assert_eq!(marked(&model.load_with(thinking, &ignoring(&["reasoning"])).unwrap()[0]), "a</s>«b</s>»");
}

#[test]
fn beside_tokens_a_mask_is_used_and_another_list_is_named() {
    let model = Model::decoder();
    let row = json!({"input_ids": [8, 9, 10], "text": "any", "position_ids": [0, 1, 2], "loss_mask": [0, 0, 1]});
    assert_eq!(model.load(row.to_string()).unwrap()[0].labels, [None, None, Some(10)]);
    assert_refused(model.load(with(row, &json!({"seq_lengths": [1, 2]})).to_string()), "has `seq_lengths`");
}

#[test]
fn a_source_is_the_prompt_only_beside_a_target() {
    let model = Model::decoder();
    assert_eq!(model.show(&json!({"source": "a", "target": "b"})), "<s>a« b</s>»");
    assert_eq!(model.show(&json!({"source": "gpt4", "text": "a", "summary": "b"})), "<s>a« b</s>»");
    assert_refused(model.load(json!({"source": "gpt4", "response": "b"}).to_string()), "name the two to train on");
    assert_refused(model.load(json!({"instruction": "a", "source": "c", "target": "b"}).to_string()), "has `source`");
}

#[test]
fn a_switch_or_a_prompts_length_beside_text_or_tokens_is_named() {
    for row in [json!({"text": "ab"}), json!({"input_ids": [8, 9]})] {
        for (name, value) in [("weight", json!(0)), ("train", json!(false)), ("prompt_length", json!(1))] {
            let row = with(row.clone(), &json!({name: value}));
            assert_refused(Model::decoder().load(row.to_string()), &format!("has `{name}`"));
        }
        assert_eq!(Model::decoder().show(&with(row.clone(), &json!({"weight": 1}))), Model::decoder().show(&row));
    }
}

#[test]
fn a_key_that_the_template_names_for_another_purpose_is_not_read() {
    let template = "{{ tools or '' }}{% for m in messages %}<channel>{{ m.content }}{{ eos_token }}{% endfor %}";
    for (key, value) in [("tools", json!([{"name": "f"}])), ("channel", json!("analysis")), ("kto_tag", json!(false))] {
        let mut row = chat(&[("user", "a"), ("assistant", "b")]);
        row["messages"][1][key] = value;
        let model = Model::decoder().with_template(template);
        assert_refused(model.load(row.to_string()), &format!("message 2 has `{key}`"));
    }
}

#[test]
fn a_system_column_fills_an_empty_system_message_and_cannot_contradict_one() {
    let row = |own| with(chat(&[("system", own), ("user", "a"), ("assistant", "b")]), &json!({"system": "S"}));
    for own in ["", "S"] {
        assert_eq!(Model::decoder().show(&row(own)), "<s>S\n\na« b</s>»");
    }
    assert_refused(Model::decoder().load(row("T").to_string()), "`system` differs from the system message");
}

#[test]
fn the_members_beside_a_files_rows_are_fields_of_each() {
    let file = |key: &str| json!({"description": "A quiz.", key: "c", "examples": [{"question": "a", "answer": "b"}]});
    assert_eq!(Model::decoder().show(&file("context")), "<s>a\n\nc« b</s>»");
    let prefixed = file("task_prefix").to_string();
    assert_refused(Model::decoder().load(&prefixed), "row 1, line 1: the row has `task_prefix`");
    assert_eq!(marked(&Model::decoder().load_with(&prefixed, &ignoring(&["task_prefix"])).unwrap()[0]), "<s>a« b</s>»");
}
