//! The tokenizer of an older BERT, which has only a `vocab.txt`.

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
        let marks = MARKS.map(|mark| {
            json!({ "id": words[mark], "content": mark, "special": true, "normalized": false, "single_word": false, "lstrip": false, "rstrip": false })
        });
        let tokenizer = json!({
            "version": "1.0",
            "added_tokens": marks,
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
}
