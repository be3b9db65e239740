//! A row's values: JSON as people and Python write it, with every number as it was typed.

use std::borrow::Cow;

use serde_json::{Number, Value};

use super::{Record, RowResult, python_literal};

/// serde_json's own limit.
pub(super) const MAX_NESTING: usize = 128;
/// A parsed value takes some 50 times the bytes of the shortest text for one.
const MAX_VALUES: usize = 500_000;
/// A column's list of numbers stays text from this many bytes on, and is read straight into its numbers.
pub(super) const LONG_LIST_BYTES: usize = 4096;
/// The one key of an object that stands for a number which an `f64` or an `i64` would spell differently. serde_json's
/// `arbitrary_precision` would do that, but it is a feature of the whole program, and breaks the reading of tokenizers.
const TYPED: &str = "\u{fdd0}number";
/// A second key of that object, for the name that a `ClassLabel` of `datasets` gives the number.
const CLASS: &str = "\u{fdd0}class";
/// The one key of an object that stands for a long list of numbers.
const LIST: &str = "\u{fdd0}list";

/// `text` as strict JSON: Python's `NaN` is null, a comma before a closing bracket is gone, and numbers are kept.
/// If it `is_a_row`, a column may become a [`long_list`].
pub(super) fn strict(text: &str, is_a_row: bool) -> RowResult<Cow<'_, str>> {
    let bytes = text.as_bytes();
    let (mut changed, mut copied) = (String::new(), 0);
    let (mut at, mut depth, mut values) = (0, 0_usize, 0);
    let run = |from: usize, goes_on: fn(&u8) -> bool| from + bytes[from..].iter().take_while(|&b| goes_on(b)).count();
    while at < bytes.len() {
        let (start, mut replacement) = (at, None);
        at += 1;
        match bytes[start] {
            b'"' => {
                while at < bytes.len() && bytes[at] != b'"' {
                    at += 1 + usize::from(bytes[at] == b'\\');
                }
                at += 1;
            }
            opening @ (b'[' | b'{') => {
                let end = run(at, |byte| byte.is_ascii_digit() || b"-., \t\r\n".contains(byte));
                let is_a_column = is_a_row && (opening, depth) == (b'[', 1);
                if is_a_column && end - start >= LONG_LIST_BYTES && bytes.get(end) == Some(&b']') {
                    at = end + 1;
                    replacement = Some(long_list(&text[start..at]).to_string());
                } else {
                    depth += 1;
                }
            }
            b']' | b'}' => depth = depth.saturating_sub(1),
            b',' => {
                values += 1;
                replacement =
                    matches!(bytes.get(run(at, u8::is_ascii_whitespace)), Some(b']' | b'}')).then(|| " ".into());
            }
            b'-' | b'0'..=b'9' | b'N' | b'I' => {
                at = run(at, |byte| byte.is_ascii_alphanumeric() || b"+-.".contains(byte));
                replacement = respelled(&text[start..at]);
            }
            _ => {}
        }
        if depth >= MAX_NESTING {
            return Err(format!("the row reaches the limit of {MAX_NESTING} levels of nesting"));
        }
        if values > MAX_VALUES {
            return Err(format!("the row has more than the limit of {MAX_VALUES} values: split it"));
        }
        if let Some(replacement) = replacement {
            changed.extend([&text[copied..start], &replacement]);
            copied = at;
        }
    }
    Ok(if copied == 0 { Cow::Borrowed(text) } else { Cow::Owned(changed + &text[copied..]) })
}

fn respelled(word: &str) -> Option<String> {
    if word == "NaN" {
        return Some("null".to_owned());
    }
    let is_kept = word.parse::<Number>().is_ok_and(|number| number.to_string() == word);
    (!is_kept && word.parse::<f64>().is_ok()).then(|| format!("{{\"{TYPED}\": \"{word}\"}}"))
}

/// The spelling of a number that is not a [`Value::Number`].
pub(super) fn typed_number(value: &Value) -> Option<&str> {
    value.get(TYPED)?.as_str()
}

pub(super) fn long_list(text: &str) -> Value {
    serde_json::json!({LIST: text})
}

/// The text of a string or of a [`long_list`].
pub(super) fn packed(value: &Value) -> Option<&str> {
    value.get(LIST).unwrap_or(value).as_str()
}

#[cfg(feature = "parquet")]
pub(super) fn class(number: u64, name: &Value) -> Value {
    serde_json::json!({TYPED: number.to_string(), CLASS: name})
}

pub(super) fn class_name(value: &Value) -> Option<&str> {
    value[CLASS].as_str()
}

pub(super) fn number(value: &Value) -> Option<f64> {
    value.as_f64().or_else(|| typed_number(value)?.parse().ok())
}

/// A row with serde_json's own values, and its classes by their names. A whole number that those cannot hold is a string.
pub(crate) fn plain(row: &Record) -> Record {
    fn own(value: &Value) -> Value {
        match (value, typed_number(value)) {
            (_, Some(digits)) => {
                let is_held = |number: &Number| !number.is_f64() || digits.contains(['.', 'e', 'E']) || digits == "-0";
                let number = || digits.parse().ok().filter(is_held).map(Value::Number);
                class_name(value).map(Value::from).or_else(number).unwrap_or(digits.into())
            }
            _ if let Some(text) = value.get(LIST) => own(&unpacked(text)),
            (Value::Array(items), _) => items.iter().map(own).collect(),
            (Value::Object(fields), _) => plain(fields).into(),
            _ => value.clone(),
        }
    }
    row.iter().map(|(name, value)| (name.clone(), own(value))).collect()
}

/// `value` as one line of JSON, with its numbers as they were typed and its classes by their names.
pub(crate) fn written(value: &Value) -> String {
    let is_json = |text: &str| serde_json::from_str::<serde::de::IgnoredAny>(text).is_ok();
    match (value, typed_number(value).or(value[LIST].as_str())) {
        _ if let Some(name) = class_name(value) => Value::from(name).to_string(),
        (_, Some(text)) if is_json(text) => text.split_ascii_whitespace().collect(),
        (_, Some(text)) => unpacked(&text.into())
            .as_array()
            .map_or_else(|| Value::from(text).to_string(), |own| written(&own[..].into())),
        (Value::Array(items), _) => format!("[{}]", Vec::from_iter(items.iter().map(written)).join(",")),
        (Value::Object(fields), _) => {
            let pairs = fields.iter().map(|(name, field)| format!("{}:{}", Value::from(&**name), written(field)));
            format!("{{{}}}", Vec::from_iter(pairs).join(","))
        }
        _ => value.to_string(),
    }
}

/// What an answer is compared with. A number has all of its digits, and no exponent.
pub(crate) fn as_answer(value: &Value) -> Option<String> {
    let own = text("", value).ok()?;
    let spelled_out = number(value).filter(|_| class_name(value).is_none() && own.contains(['e', 'E']));
    Some(spelled_out.map_or(own, |number| number.to_string()))
}

/// A list or an object, also where a string spells it in JSON or in Python, as a table's cell must.
pub(super) fn unpacked(value: &Value) -> Cow<'_, Value> {
    let json = |text: &str| serde_json::from_str(&strict(text, false).ok()?).ok();
    let text = packed(value).filter(|text| text.trim_start().starts_with(['[', '{']));
    let parsed = text.and_then(|text| json(text).or_else(|| json(&python_literal::as_json(text)?)));
    parsed.map_or(Cow::Borrowed(value), Cow::Owned)
}

/// The items of a list, each of them [`unpacked`] too: `datasets` stores a list of unlike objects as one of strings.
pub(super) fn items(column: &str, value: &Value, what: &str) -> RowResult<Vec<Value>> {
    let item = |item: Value| if item.is_string() { unpacked(&item).into_owned() } else { item };
    match unpacked(value).into_owned() {
        Value::Array(items) => Ok(items.into_iter().map(item).collect()),
        Value::String(text) if text.trim_start().starts_with('[') => {
            Err(format!("`{column}` must be a list of {what}, but its text is neither JSON nor a list of Python's"))
        }
        other => Err(format!("`{column}` must be a list of {what}, but it is {}", describe(&other))),
    }
}

/// A column's text. A number or a boolean, such as the answer to a sum, is taken as it was typed.
pub(super) fn text(column: &str, value: &Value) -> RowResult<String> {
    match value {
        Value::String(text) => Ok(text.clone()),
        Value::Number(_) | Value::Bool(_) => Ok(value.to_string()),
        _ => (class_name(value).or(typed_number(value)).map(str::to_owned))
            .ok_or_else(|| format!("`{column}` must be text, but it is {}", describe(value))),
    }
}

/// True or false, as JSON, Python or a spreadsheet writes it.
pub(super) fn flag(value: &Value) -> Option<bool> {
    let word = text("", value).ok()?.trim().to_lowercase();
    let bit = word.parse::<f64>().ok().filter(|number| [0.0, 1.0].contains(number));
    let spoken = ["no", "yes"].iter().position(|own| *own == word).map(|at| at == 1);
    word.parse().ok().or(spoken).or(bit.map(|bit| bit == 1.0))
}

/// Whether leaving the value out would lose nothing.
pub(super) fn is_blank(value: &Value) -> bool {
    match value {
        Value::Null => true,
        Value::String(text) => ["", "[]", "{}"].contains(&text.trim()),
        Value::Array(items) => items.iter().all(is_blank),
        Value::Object(fields) => fields.values().all(is_blank),
        _ => false,
    }
}

pub(super) fn remove_nulls(value: &mut Value) {
    if let Value::Object(fields) = value {
        fields.retain(|_, field| !field.is_null());
        fields.values_mut().for_each(remove_nulls);
    }
    value.as_array_mut().into_iter().flatten().for_each(remove_nulls);
}

/// A value for an error message, which must stay short.
pub(super) fn describe(value: &Value) -> String {
    match (value, typed_number(value)) {
        (_, Some(number)) => number.chars().take(40).collect(),
        (Value::Array(items), _) if items.is_empty() => "empty".to_owned(),
        _ if value.is_array() || value.get(LIST).is_some() => "a list".to_owned(),
        (Value::Object(_), _) => "an object".to_owned(),
        (Value::String(text), _) if text.len() > 40 => "a string".to_owned(),
        (Value::String(text), _) => format!("{text:?}"),
        _ => value.to_string(),
    }
}
