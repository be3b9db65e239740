//! The tokenizer of an older BERT, which has only a `vocab.txt`.

use std::collections::BTreeMap;

use candle_core::{Error, Result};
use serde_json::{Map, Value, json};

use crate::ModelFolder;
use crate::folder::TOKENIZER;

const VOCABULARY: &str = "vocab.txt";
const MARKS: [&str; 5] = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"];

impl ModelFolder {
    /// Gives such a model the `tokenizer.json` that transformers would make. Any other stays as it is.
    pub(crate) fn add_word_pieces(&mut self) -> Result<()> {
        let is_bert = ["bert", "distilbert"].iter().any(|family| self.config()["model_type"] == *family);
        if !is_bert || self.path().join(TOKENIZER).exists() {
            return Ok(());
        }
        let (Some(lines), file) = (self.read(VOCABULARY)?, self.path().join(VOCABULARY)) else { return Ok(()) };
        let settings = self.json("tokenizer_config.json")?.unwrap_or_default();
        let class = settings["tokenizer_class"].as_str().unwrap_or("BertTokenizer").trim_end_matches("Fast");
        let lines = String::from_utf8(lines).map_err(|error| Error::wrap(error).with_path(&file))?;
        let words: Map<_, _> = lines.lines().zip(0..).map(|(word, id)| (word.to_owned(), Value::from(id))).collect();
        // Other classes, such as the Japanese one, split words in ways of their own.
        if !["BertTokenizer", "DistilBertTokenizer"].contains(&class)
            || !MARKS.iter().all(|mark| words.contains_key(*mark))
            || settings["do_basic_tokenize"] == false
            || settings["never_split"].as_array().is_some_and(|own| !own.is_empty())
        {
            return Ok(());
        }
        let tokenizer = json!({
            "version": "1.0",
            "added_tokens": self.added_tokens(&words, &settings)?,
            "normalizer": {
                "type": "BertNormalizer",
                "clean_text": true,
                "handle_chinese_chars": settings["tokenize_chinese_chars"] != false,
                "strip_accents": settings["strip_accents"],
                "lowercase": settings["do_lower_case"] != false,
            },
            "pre_tokenizer": { "type": "BertPreTokenizer" },
            "post_processor": { "type": "BertProcessing", "sep": ["[SEP]", words["[SEP]"]], "cls": ["[CLS]", words["[CLS]"]] },
            "decoder": { "type": "WordPiece", "prefix": "##", "cleanup": true },
            "model": {
                "type": "WordPiece",
                "unk_token": "[UNK]",
                "continuing_subword_prefix": "##",
                "max_input_chars_per_word": 100,
                "vocab": words,
            },
        });
        self.replace(TOKENIZER, tokenizer.to_string());
        Ok(())
    }

    /// The tokens that are never split, in the order of their ids.
    fn added_tokens(&self, words: &Map<String, Value>, settings: &Value) -> Result<Vec<Value>> {
        let (marks, added) = (self.json("special_tokens_map.json")?, self.json("added_tokens.json")?);
        let more = [settings, &marks.unwrap_or_default()].map(|own| own["additional_special_tokens"].clone());
        let more = more.iter().filter_map(Value::as_array).flatten();
        let specials = Vec::from_iter(more.filter_map(|own| own.as_str().or(own["content"].as_str())).chain(MARKS));
        let token = |content: &str, id: &Value| {
            let special = specials.contains(&content);
            json!({ "id": id, "content": content, "special": special, "normalized": !special, "single_word": false, "lstrip": false, "rstrip": false })
        };
        let known = specials.iter().filter_map(|&content| Some(token(content, words.get(content)?)));
        let new = added.iter().filter_map(Value::as_object).flatten().map(|(content, id)| token(content, id));
        // Newer versions of transformers list them with all their settings.
        let listed = settings["added_tokens_decoder"].as_object().into_iter().flatten().map(|(id, given)| {
            let mut own = token("", &id.parse::<u64>().ok().into());
            given.as_object().into_iter().flatten().for_each(|(key, value)| own[key] = value.clone());
            own
        });
        let by_id = BTreeMap::from_iter(known.chain(new).chain(listed).map(|own| (own["id"].as_u64(), own)));
        Ok(by_id.into_values().collect())
    }
}
