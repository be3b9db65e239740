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
