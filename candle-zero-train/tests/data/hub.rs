//! Real tokenizers on real data, against digests of the ids and labels that transformers 5 gives.

use std::path::Path;

use candle_zero_models::ModelFolder;
use candle_zero_train::{DataOptions, Dataset, Tokenizer};

use crate::model::{Model, max_length, samples};
use crate::recorded::{assert_like_transformers, expected, recorded};

const SMOLLM2: &str = "HuggingFaceTB/SmolLM2-135M-Instruct";

fn digest(model: &str, file: &str, options: &DataOptions) -> u64 {
    let file = Path::new("..").join(file);
    let dataset = Dataset::load(&file, &ModelFolder::open(model, false).unwrap(), options).unwrap();
    crate::model::digest(&samples(&dataset))
}

/// The reference is `apply_chat_template` with `return_assistant_tokens_mask`, after putting a generation block round
/// each answer and its `<|im_end|>`. It is loaded as `PreTrainedTokenizerFast`, which follows `tokenizer.json`:
/// `AutoTokenizer` drops that file's splitting of digits, and so cuts a run of spaces before a number differently.
#[test]
#[ignore = "downloads SmolLM2's tokenizer and reads ../shared/data"]
fn smollm2_chats_match_transformers() {
    assert_eq!(digest(SMOLLM2, "../shared/data/messages.jsonl", &DataOptions::default()), 0x4d73_9e4c_ae5a_80b3);
}

/// The reference is the tokenizer's call on `question`, and on `answer` as `text_target`, with `truncation=True`,
/// and with -100 for the unknown token among the labels.
#[test]
#[ignore = "downloads Flan-T5's tokenizer and reads ../shared/data"]
fn flan_t5_pairs_match_transformers() {
    let gsm8k = |options| digest("google/flan-t5-small", "../shared/data/gsm8k.jsonl", &options);
    assert_eq!(gsm8k(DataOptions::default()), 0xe6cf_f186_b9f8_e568);
    assert_eq!(gsm8k(max_length(64)), 0xdab7_2459_3038_e232);
}

#[test]
#[ignore = "downloads SmolLM2's tokenizer"]
fn smollm2_is_asked_as_it_is_trained() {
    let model = ModelFolder::open(SMOLLM2, false).unwrap();
    let tokenizer = Tokenizer::open(&model).unwrap();
    let file = Path::new(env!("CARGO_MANIFEST_DIR")).join("../data/pirate.jsonl");
    let sample = Dataset::load(&file, &model, &DataOptions::default()).unwrap().sample(1);
    let prompt = tokenizer.prompt(None, "How many legs does a spider have?", true).unwrap();
    assert!(sample.input_ids.starts_with(&prompt));
    assert_eq!(sample.labels.iter().position(Option::is_some), Some(prompt.len()));
    let answer: Vec<_> = sample.labels.into_iter().flatten().collect();
    assert_eq!(tokenizer.stop_tokens(), &answer[answer.len() - 1..]);
    assert!(tokenizer.decode(&answer).unwrap().ends_with("nary a peg leg among 'em!"));
}

#[test]
#[ignore = "downloads SmolLM2's and SmolLM3's tokenizers"]
fn chats_of_several_turns_match_transformers() {
    let chats = std::fs::read_to_string(recorded("chats.jsonl")).unwrap();
    let without_calls: Vec<_> = chats.lines().filter(|chat| !chat.contains("tool_calls")).collect();
    for (name, id) in [("smollm2", SMOLLM2), ("smollm3", "HuggingFaceTB/SmolLM3-3B")] {
        let (source, mut model) = (ModelFolder::open(id, false).unwrap(), Model::new("llama"));
        source.copy_companions(model.folder().path()).unwrap();
        if let Ok(template) = std::fs::read_to_string(model.path("chat_template.jinja")) {
            let undated = template.replace("strftime_now(\"%d %B %Y\")", "\"1 May 2025\"");
            model = model.with_file("chat_template.jinja", undated);
        }
        let model = model.with_file("config.json", source.config().to_string());
        assert_eq!(assert_like_transformers(&model, &without_calls, "reasoning_content", name), [1; 4], "{name}");
    }
}

#[test]
#[ignore = "downloads BERT's tokenizer"]
fn berts_pairs_are_cut_as_in_transformers() {
    let model = Model::new("bert").with_key("config.json", "vocab_size", 30522.into()).with_key(
        "config.json",
        "architectures",
        vec!["BertForSequenceClassification"].into(),
    );
    ModelFolder::open("google-bert/bert-base-uncased", false).unwrap().copy_companions(model.folder().path()).unwrap();
    let mut found = samples(&Dataset::load(&recorded("pairs.jsonl"), &model.folder(), &max_length(16)).unwrap());
    assert!(found.iter_mut().map(|sample| sample.class.take().unwrap()).eq([0, 1, 1, 0, 0]));
    assert_eq!(found, expected("bert"));
}
