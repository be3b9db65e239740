//! The rows to predict for, other than prompts: what a model reads of them, which need have no label.

use std::fmt;
use std::sync::LazyLock;

use candle_zero_models::Task;
use regex::Regex;
use serde_json::Value;

use super::columns::{TEXT_PAIRS, TEXTS, WORDS, named_texts, pick};
use super::fields::Fields;
use super::row::{Row, Tokens};
use super::{DataOptions, RowResult, listed, value};

#[derive(PartialEq)]
pub(super) enum InputColumns {
    Tokens,
    Texts(Vec<String>),
    /// A list of them, or a text to split.
    Words(String),
}

pub(super) enum Input {
    Tokens(Tokens),
    Texts(Vec<String>),
    Words(Vec<String>),
}

impl InputColumns {
    /// `None` if the rows are prompts.
    pub fn choose(first: &Fields<'_>, options: &DataOptions, task: Task) -> RowResult<Option<Self>> {
        if first.find("input_ids").is_some() && options.text_columns.is_empty() && options.prompt_column.is_none() {
            return Ok(Some(Self::Tokens));
        }
        if task.writes_text() {
            return Ok(None);
        }
        let mut texts = named_texts(first, options)?;
        let (tags_words, usual) =
            (matches!(task, Task::TokenClassification { .. }), |names| pick(first, None, names, None, "--text-column"));
        let is_there = |pair: &&[&str; 2]| task.labels_samples() && pair.iter().all(|name| first.find(name).is_some());
        if texts.is_empty() {
            texts = match (TEXT_PAIRS.iter().find(is_there), if tags_words { usual(WORDS)? } else { None }) {
                (Some(pair), _) => pair.map(str::to_owned).to_vec(),
                (None, Some(words)) => vec![words.to_owned()],
                (None, None) => Vec::from_iter(usual(TEXTS)?.map(str::to_owned)),
            };
        }
        match texts.len() {
            0 => Err(format!("{}: name that of the text with --text-column", first.listing())),
            2.. if !task.labels_samples() => {
                Err("this model reads one text at a time: give one --text-column".to_owned())
            }
            _ if tags_words => Ok(Some(Self::Words(texts.swap_remove(0)))),
            _ => Ok(Some(Self::Texts(texts))),
        }
    }

    pub fn read(&self, fields: &Fields<'_>) -> RowResult<Row> {
        let input = match self {
            Self::Tokens => {
                let column =
                    |name: &str| fields.take(name).filter(|own| name != "labels" || value::unpacked(own).is_array());
                fields.require("input_ids")?.map(|ids| Tokens::parse(ids, None, column)).transpose()?.map(Input::Tokens)
            }
            Self::Texts(columns) => {
                let texts = columns.iter().map(|name| fields.text(name)).collect::<RowResult<Vec<_>>>()?;
                texts
                    .iter()
                    .flatten()
                    .any(|text| !text.trim().is_empty())
                    .then(|| Input::Texts(texts.into_iter().map(Option::unwrap_or_default).collect()))
            }
            Self::Words(column) => {
                let words = fields.require(column)?.map(|own| words(column, own)).transpose()?;
                words.filter(|words| words.iter().any(|word| !word.trim().is_empty())).map(Input::Words)
            }
        };
        Ok(input.map_or(Row::Incomplete, Row::Input))
    }
}

/// A text is split as taggers' datasets are: at white space, and around each mark of punctuation.
fn words(column: &str, given: &Value) -> RowResult<Vec<String>> {
    if value::unpacked(given).is_array() {
        return value::items(column, given, "words")?.iter().map(|word| value::text(column, word)).collect();
    }
    static WORD: LazyLock<Regex> = LazyLock::new(|| Regex::new(r"\w+|\S").expect("a test uses it"));
    let text = value::text(column, given)?;
    Ok(WORD.find_iter(&text).map(|word| word.as_str().to_owned()).collect())
}

impl fmt::Display for InputColumns {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Tokens => write!(f, "`input_ids`"),
            Self::Texts(columns) => write!(f, "{} as the text", listed(columns.iter())),
            Self::Words(column) => write!(f, "`{column}` as the words"),
        }
    }
}
