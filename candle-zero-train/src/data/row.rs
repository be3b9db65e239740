//! What a row can be, whatever file it came from, and the checks on its values.

use std::borrow::Cow;

use serde_json::Value;

use super::RowResult;
use super::chat::Chat;

/// The label that PyTorch's cross-entropy skips.
const IGNORED: i64 = -100;
/// TRL's masks over `input_ids`, whose zeros are read but not learned.
const LOSS_MASKS: [&str; 2] = ["completion_mask", "assistant_masks"];

pub(super) enum Row {
    Tokens(Tokens),
    Chat(Chat),
    /// Cut if it is too long.
    Text(String),
    /// Split if it is too long.
    Paragraph(String),
    Labelled {
        texts: Vec<String>,
        label: String,
    },
}

/// A row that its author tokenised.
pub(super) struct Tokens {
    pub input_ids: Vec<u32>,
    pub labels: Option<Vec<Option<u32>>>,
    /// As long as `input_ids`.
    pub token_types: Option<Vec<u32>>,
    /// The class, by name or number.
    pub label: Option<String>,
    /// False for padding. As long as `input_ids`.
    pub attended: Vec<bool>,
    /// False for what is read but not learned. As long as `input_ids`.
    pub learned: Vec<bool>,
}

impl Tokens {
    /// `column` gives the row's other columns.
    pub fn parse<'a>(
        input_ids: &Value,
        label: Option<String>,
        column: impl Fn(&str) -> Option<&'a Value>,
    ) -> RowResult<Self> {
        let id = |value: &Value| u32::try_from(integer(value)?).ok();
        let target = |value: &Value| if integer(value)? == IGNORED { Some(None) } else { id(value).map(Some) };
        let flag = |value: &Value| value.as_bool().map(u32::from).or_else(|| id(value).filter(|&bit| bit <= 1));

        let input_ids = list("input_ids", input_ids, "a token id", id)?;
        let labels = column("labels").map(|labels| list("labels", labels, "a token id or -100", target)).transpose()?;
        let length = input_ids.len();
        let for_each_token = |name: &str, expected: &str, parse: &dyn Fn(&Value) -> Option<u32>| match column(name)
            .map(|value| list(name, value, expected, parse))
            .transpose()?
        {
            Some(entries) if entries.len() != length => {
                Err(format!("`{name}` has {} entries and `input_ids` {length}: they must match", entries.len()))
            }
            entries => Ok(entries),
        };
        let all_of = |names: &[&str]| {
            let mut all = vec![true; length];
            for name in names {
                let mask = for_each_token(name, "0 or 1", &flag)?.unwrap_or_default();
                all.iter_mut().zip(mask).for_each(|(all, bit)| *all &= bit == 1);
            }
            RowResult::Ok(all)
        };
        let (attended, learned) = (all_of(&["attention_mask"])?, all_of(&LOSS_MASKS)?);
        let token_types = for_each_token("token_type_ids", "a token type", &id)?;
        Ok(Self { input_ids, labels, token_types, label, attended, learned })
    }
}

/// A list or an object, also where it is written as JSON inside a string, as a table's cell must have it.
pub(super) fn unpacked(value: &Value) -> Cow<'_, Value> {
    let packed = value.as_str().filter(|text| text.trim_start().starts_with(['[', '{']));
    packed.and_then(|text| serde_json::from_str(text).ok()).map_or(Cow::Borrowed(value), Cow::Owned)
}

/// A column's text. A number or a boolean, such as the answer to a sum, is taken as JSON writes it.
pub(super) fn text(column: &str, value: &Value) -> RowResult<String> {
    match value {
        Value::String(text) => Ok(text.clone()),
        Value::Number(_) | Value::Bool(_) => Ok(value.to_string()),
        _ => Err(format!("`{column}` must be text, but it is {}", describe(value))),
    }
}

/// Also takes `7.0`, which is how a list of ids looks after a trip through a float array.
fn integer(value: &Value) -> Option<i64> {
    value.as_f64().filter(|number| number.fract() == 0.0).map(|number| number as i64)
}

fn list<T>(column: &str, value: &Value, expected: &str, parse: impl Fn(&Value) -> Option<T>) -> RowResult<Vec<T>> {
    let value = unpacked(value);
    let items = value.as_array().ok_or_else(|| format!("`{column}` must be a list, but it is {}", describe(&value)))?;
    let wrong = |index, item| format!("`{column}[{index}]` must be {expected}, but it is {}", describe(item));
    items.iter().enumerate().map(|(index, item)| parse(item).ok_or_else(|| wrong(index, item))).collect()
}

/// A value for an error message, which must stay short.
pub(super) fn describe(value: &Value) -> String {
    match value {
        Value::Array(items) if items.is_empty() => "empty".to_owned(),
        Value::Array(_) => "a list".to_owned(),
        Value::Object(_) => "an object".to_owned(),
        Value::String(text) if text.len() > 40 => "a string".to_owned(),
        Value::String(text) => format!("{text:?}"),
        _ => value.to_string(),
    }
}
