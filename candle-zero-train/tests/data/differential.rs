//! Random conversations, against what transformers gave `recorded/differential.py`.

use std::fs;
use std::path::Path;

use candle_zero_models::ModelFolder;
use serde_json::{Value, json};

use crate::model::{Model, digest};
use crate::recorded::recorded;

/// The cases that have `key`, each with its value.
fn cases(key: &str) -> Vec<(String, Value)> {
    let cases: Vec<Value> = serde_json::from_slice(&fs::read(recorded("expected/differential.json")).unwrap()).unwrap();
    cases.into_iter().filter_map(|case| Some((case[key].as_str()?.to_owned(), case))).collect()
}

/// As in the recording, the template's markers are tokens that only `tokenizer_config.json` lists.
fn with_markers(case: &Value, template: &str) -> Model {
    let settings = json!({"bos_token": "<s>", "eos_token": "</s>", "extra_special_tokens": case["markers"]});
    (Model::new("llama").with_key("config.json", "vocab_size", 1000.into()))
        .with_file("tokenizer.json", fs::read(recorded("tokenizer.json")).unwrap())
        .with_file("tokenizer_config.json", settings.to_string())
        .with_file("chat_template.jinja", undated(template))
}

fn undated(template: &str) -> String {
    let mut pieces = template.split("strftime_now(");
    let first = pieces.next().unwrap().to_owned();
    pieces.fold(first, |text, piece| text + "'1 May 2025'" + piece.split_once(')').unwrap().1)
}

/// Returns how many chats are learned, and a line for each whose result is not the recorded one.
fn compare(name: &str, model: &Model, case: &Value) -> (usize, Vec<String>) {
    let chats = fs::read_to_string(recorded("conversations.jsonl")).unwrap();
    let results = chats.lines().zip(case["results"].as_array().unwrap()).zip(1..);
    let decided = results.filter_map(|((chat, expected), number)| Some((chat, expected.as_str()?, number)));
    let (refused, learned): (Vec<_>, Vec<_>) = decided.partition(|(_, expected, _)| *expected == "refused");
    // Each load opens the tokenizer, so the chats are only tried one by one if they differ as one file.
    let all = model.load(learned.iter().map(|(chat, ..)| format!("{chat}\n")).collect::<String>()).unwrap_or_default();
    let rest = learned.iter().try_fold(&all[..], |samples, (_, expected, _)| {
        (1..=samples.len())
            .find(|&len| format!("{:x}", digest(&samples[..len])) == *expected)
            .map(|len| &samples[len..])
    });
    let mut differences = Vec::from_iter((rest != Some(&[])).then(|| format!("{name} differs")));
    let suspects = if differences.is_empty() { &[] } else { &learned[..] };
    for (chat, expected, number) in refused.iter().chain(suspects) {
        if *expected != model.load(chat).map_or("refused".to_owned(), |samples| format!("{:x}", digest(&samples))) {
            let preview =
                model.dataset("rows.jsonl", chat, &Default::default()).and_then(|data| data.preview(&model.folder()));
            differences.push(format!("{name}, chat {number}: not {expected}, but {preview:?}"));
        }
    }
    (learned.len(), differences)
}

#[track_caller]
fn assert_all_agree(results: impl Iterator<Item = (usize, Vec<String>)>, at_least: usize) {
    let (learned, differences): (Vec<_>, Vec<_>) = results.unzip();
    assert!(differences.iter().all(Vec::is_empty), "{}", differences.concat().join("\n"));
    assert!(learned.iter().sum::<usize>() >= at_least, "{learned:?}");
}

#[test]
fn templates_in_six_styles_give_transformers_ids_and_positions() {
    let results = cases("own").into_iter().map(|(style, case)| {
        let mut template = fs::read_to_string(recorded(&format!("families/{style}.jinja"))).unwrap();
        if case["has_blocks"] == false {
            template = template.replace("{%- generation -%}", "{#- -#}").replace("{%- endgeneration -%}", "{#- -#}");
        }
        compare(&format!("{style}, blocks: {}", case["has_blocks"]), &with_markers(&case, &template), &case)
    });
    assert_all_agree(results, 450);
}

#[test]
#[ignore = "reads published templates from the folder TRL_TEMPLATES, the chat_templates of TRL 1.20"]
fn published_templates_give_transformers_ids_and_positions() {
    let folder = std::env::var("TRL_TEMPLATES").expect("TRL_TEMPLATES is not set");
    let results = cases("trl").into_iter().map(|(file, case)| {
        compare(&file, &with_markers(&case, &fs::read_to_string(Path::new(&folder).join(&file)).unwrap()), &case)
    });
    assert_all_agree(results, 1000);
}

#[test]
#[ignore = "downloads SmolLM2's and SmolLM3's tokenizers"]
fn hub_models_give_transformers_ids_and_positions() {
    let results = cases("hub").into_iter().map(|(id, case)| {
        let (source, mut model) = (ModelFolder::open(&id, false).unwrap(), Model::new("llama"));
        source.copy_companions(model.folder().path()).unwrap();
        if let Ok(template) = fs::read_to_string(model.path("chat_template.jinja")) {
            model = model.with_file("chat_template.jinja", undated(&template));
        }
        compare(&id, &model.with_file("config.json", source.config().to_string()), &case)
    });
    assert_all_agree(results, 30);
}
