//! A tiny model folder for the tests.

use std::fmt::Debug;
use std::fs;
use std::path::{Path, PathBuf};

use candle_core::Result;
use candle_zero_models::{ModelFolder, Sample};
use candle_zero_train::{DataOptions, Dataset, Tokenizer};
use serde_json::{Value, json};

pub const BOS: u32 = 0;
pub const EOS: u32 = 1;
const SPECIAL: [&str; 8] =
    ["<s>", "</s>", "<|im_start|>", "<|im_end|>", "<|header|>", "<|/header|>", "<|eot|>", "<|eom|>"];
/// Pairs that are one token, and so can straddle the start of an answer.
const MERGES: [[&str; 2]; 2] = [[" ", "Y"], ["\n", "\n"]];

fn vocabulary() -> Vec<String> {
    let characters = (' '..='~').chain(['\n', 'é']).map(String::from);
    SPECIAL.map(String::from).into_iter().chain(characters).chain(MERGES.map(|pair| pair.concat())).collect()
}

pub fn id(token: &str) -> u32 {
    vocabulary().iter().position(|known| known == token).unwrap() as u32
}

/// A sample as text, with each run of learned tokens «marked». Checks that the labels are the unshifted inputs.
pub fn marked(sample: &Sample) -> String {
    assert_eq!(sample.input_ids.len(), sample.labels.len());
    let token = |(&id, label): (&u32, &Option<u32>)| match label {
        Some(label) => {
            assert_eq!(*label, id);
            format!("«{}»", spelled(&[id]))
        }
        None => spelled(&[id]),
    };
    sample.input_ids.iter().zip(&sample.labels).map(token).collect::<String>().replace("»«", "")
}

pub fn spelled(ids: &[u32]) -> String {
    let vocabulary = vocabulary();
    ids.iter().map(|&id| vocabulary[id as usize].as_str()).collect()
}

pub fn sample(input_ids: &[u32], labels: &[i64]) -> Sample {
    Sample::new(input_ids.to_vec(), labels.iter().map(|&label| label.try_into().ok()).collect())
}

/// The samples that a file of tokens spells out.
pub fn written(file: &Path) -> Vec<Sample> {
    let of_line = |line: &str| {
        let row: Value = serde_json::from_str(line).unwrap();
        let list =
            |key: &str| serde_json::from_value::<Option<Vec<i64>>>(row[key].clone()).unwrap().unwrap_or_default();
        let ids = |key: &str| list(key).into_iter().map(|id| id as u32).collect::<Vec<_>>();
        let class = row["label"].as_u64().or(row["next_sentence_label"].as_u64()).map(|class| class as u32);
        sample(&ids("input_ids"), &list("labels")).with_token_types(ids("token_type_ids")).with_class(class)
    };
    fs::read_to_string(file).unwrap().lines().map(of_line).collect()
}

/// `h = (h * 1000003 + value) % 2**64` over each sample's `input_ids + labels`, from 0.
pub fn digest(samples: &[Sample]) -> u64 {
    let values = samples.iter().flat_map(|one| one.input_ids.iter().copied().map(Some).chain(one.labels.clone()));
    values.fold(0, |h, value| h.wrapping_mul(1_000_003).wrapping_add_signed(value.map_or(-100, i64::from)))
}

pub fn chat(turns: &[(&str, &str)]) -> Value {
    json!({"messages": turns.iter().map(|(role, text)| json!({"role": role, "content": text})).collect::<Value>()})
}

pub fn ignoring(columns: &[&str]) -> DataOptions {
    options_with(|options| options.ignored_columns = columns.iter().map(|&name| name.to_owned()).collect())
}

pub fn samples(dataset: &Dataset) -> Vec<Sample> {
    (0..dataset.len()).map(|index| dataset.sample(index)).collect()
}

/// The default options after `change`.
pub fn options_with(change: impl FnOnce(&mut DataOptions)) -> DataOptions {
    let mut options = DataOptions::default();
    change(&mut options);
    options
}

pub fn max_length(tokens: usize) -> DataOptions {
    options_with(|options| options.max_length = Some(tokens))
}

#[track_caller]
pub fn assert_refused<T: Debug>(result: Result<T>, words: &str) {
    let message = result.unwrap_err().to_string();
    assert!(message.contains(words), "expected {words:?} in {message:?}");
}

pub struct Model {
    dir: tempfile::TempDir,
}

impl Model {
    /// A decoder-only model whose tokenizer adds BOS, and whose padding token is EOS.
    pub fn decoder() -> Self {
        Self::new("llama").with_tokenizer(&["<s>", "$A"])
    }

    /// An encoder-decoder whose tokenizer adds EOS.
    pub fn t5() -> Self {
        Self::new("t5").with_tokenizer(&["$A", "</s>"])
    }

    /// A model without a tokenizer.
    pub fn new(model_type: &str) -> Self {
        let config = json!({"model_type": model_type, "vocab_size": vocabulary().len(), "pad_token_id": EOS});
        Self { dir: tempfile::tempdir().unwrap() }.with_file("config.json", config.to_string())
    }

    /// A tokenizer of characters that wraps `$A`, the text, in the rest of `frame`. Its file asks for truncation and
    /// padding, as some on the Hub do.
    pub fn with_tokenizer(self, frame: &[&str]) -> Self {
        let added = SPECIAL.map(|token| {
            json!({"id": id(token), "content": token, "special": true,
                   "single_word": false, "lstrip": false, "rstrip": false, "normalized": false})
        });
        let piece = |&name: &&str| match name {
            "$A" => json!({"Sequence": {"id": "A", "type_id": 0}}),
            _ => json!({"SpecialToken": {"id": name, "type_id": 0}}),
        };
        let frame: Vec<_> = frame.iter().map(piece).collect();
        let special = |token: &str| json!({"id": token, "ids": [id(token)], "tokens": [token]});
        let vocab: Value = vocabulary().into_iter().zip(0..).collect();
        let tokenizer = json!({
            "version": "1.0",
            "truncation": {"direction": "Right", "max_length": 3, "strategy": "LongestFirst", "stride": 0},
            "padding": {"strategy": {"Fixed": 64}, "direction": "Right", "pad_to_multiple_of": null,
                        "pad_id": EOS, "pad_type_id": 0, "pad_token": "</s>"},
            "added_tokens": added,
            "post_processor": {"type": "TemplateProcessing", "single": frame, "pair": frame,
                               "special_tokens": {"<s>": special("<s>"), "</s>": special("</s>")}},
            "decoder": {"type": "Fuse"},
            "model": {"type": "BPE", "vocab": vocab, "merges": MERGES},
        });
        let config = json!({"bos_token": {"content": "<s>"}, "eos_token": "</s>", "pad_token": "</s>"});
        self.with_file("tokenizer.json", tokenizer.to_string()).with_file("tokenizer_config.json", config.to_string())
    }

    pub fn with_template(self, template: &str) -> Self {
        self.with_key("tokenizer_config.json", "chat_template", template.into())
    }

    pub fn with_key(self, file: &str, key: &str, value: Value) -> Self {
        let mut object = self.folder().json(file).unwrap().unwrap_or_default();
        object[key] = value;
        self.with_file(file, object.to_string())
    }

    pub fn with_file(self, name: &str, contents: impl AsRef<[u8]>) -> Self {
        fs::create_dir_all(self.path(name).parent().unwrap()).unwrap();
        fs::write(self.path(name), contents).unwrap();
        self
    }

    pub fn folder(&self) -> ModelFolder {
        ModelFolder::open(self.dir.path().to_str().unwrap(), false).unwrap()
    }

    pub fn tokenizer(&self) -> Tokenizer {
        Tokenizer::open(&self.folder()).unwrap()
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.dir.path().join(name)
    }

    /// The dataset of a file with this name and these contents.
    pub fn dataset(&self, name: &str, contents: impl AsRef<[u8]>, options: &DataOptions) -> Result<Dataset> {
        fs::write(self.path(name), contents).unwrap();
        Dataset::load(&self.path(name), &self.folder(), options)
    }

    pub fn load_named(&self, name: &str, contents: impl AsRef<[u8]>) -> Result<Vec<Sample>> {
        self.dataset(name, contents, &DataOptions::default()).map(|dataset| samples(&dataset))
    }

    pub fn load_with(&self, contents: impl AsRef<[u8]>, options: &DataOptions) -> Result<Vec<Sample>> {
        self.dataset("rows.jsonl", contents, options).map(|dataset| samples(&dataset))
    }

    /// Large files would otherwise leave their tokens in the user's own cache.
    pub fn own_cache(&self) -> DataOptions {
        options_with(|options| options.cache_dir = Some(self.path("cache")))
    }

    pub fn load(&self, contents: impl AsRef<[u8]>) -> Result<Vec<Sample>> {
        self.load_with(contents, &DataOptions::default())
    }

    /// The samples of one row, as [`marked`] shows them, with ` | ` between them.
    #[track_caller]
    pub fn show(&self, row: &Value) -> String {
        self.show_file("rows.jsonl", row.to_string())
    }

    #[track_caller]
    pub fn show_file(&self, name: &str, contents: impl AsRef<[u8]>) -> String {
        self.load_named(name, contents).unwrap().iter().map(marked).collect::<Vec<_>>().join(" | ")
    }
}
