//! JSON into a chat template, and out of it through the `tojson` filter.
//!
//! transformers makes that filter Python's `json.dumps`. Jinja's own filter escapes `<`, `>`, `&` and `'`, which would change
//! the tokens of every tool description that has one.

use std::fmt;
use std::sync::Arc;

use minijinja::value::{Kwargs, Object, ObjectRepr, Serde, ValueKind};
use minijinja::{Error, ErrorKind, Value};

use crate::data::RowResult;
use crate::data::value::typed_number;

/// A number that is written as it was typed, such as `1.50` or a whole one past 128 bits.
#[derive(Debug)]
struct Digits(String);

impl Object for Digits {
    fn repr(self: &Arc<Self>) -> ObjectRepr {
        ObjectRepr::Plain
    }

    fn render(self: &Arc<Self>, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

/// A row's value as Python would have read it, but that numbers keep their digits.
pub(super) fn template_value(value: &serde_json::Value) -> Value {
    match (value, typed_number(value)) {
        (_, Some(digits)) if digits.bytes().all(|byte| byte.is_ascii_digit() || byte == b'-') => {
            digits.parse::<i128>().map_or_else(|_| Value::from_object(Digits(digits.to_owned())), Value::from)
        }
        (_, Some(digits)) if digits.parse::<serde_json::Number>().is_ok() => {
            Value::from_object(Digits(digits.to_owned()))
        }
        (_, Some(number)) => number.parse::<f64>().ok().into(),
        (serde_json::Value::Array(items), _) => items.iter().map(template_value).collect(),
        (serde_json::Value::Object(fields), _) => {
            Value::from_pairs(fields.iter().map(|(key, field)| (key.as_str(), template_value(field))))
        }
        _ => Serde(value).into(),
    }
}

/// What `value | tojson` writes.
pub(super) fn dumps(value: &serde_json::Value) -> RowResult<String> {
    let separators = (", ".to_owned(), ": ".to_owned());
    let style = Style { ensure_ascii: false, sort_keys: false, indent: None, separators };
    style.write(&template_value(value), 0).map_err(|error| error.to_string())
}

struct Style {
    ensure_ascii: bool,
    sort_keys: bool,
    indent: Option<usize>,
    /// Between items, and between a key and its value.
    separators: (String, String),
}

pub(super) fn tojson(value: &Value, options: Kwargs) -> Result<String, Error> {
    let indent: Option<usize> = options.get("indent")?;
    let separators = match options.get::<Option<Serde<(String, String)>>>("separators")? {
        Some(Serde(separators)) => separators,
        None => (if indent.is_some() { "," } else { ", " }.to_owned(), ": ".to_owned()),
    };
    let flag = |name| options.get::<Option<bool>>(name).map(Option::unwrap_or_default);
    let style = Style { ensure_ascii: flag("ensure_ascii")?, sort_keys: flag("sort_keys")?, indent, separators };
    options.assert_all_used()?;
    style.write(value, 0)
}

/// Python turns to an exponent where Rust does, but gives it a sign and at least two digits.
fn python_float(number: f64) -> String {
    let text = format!("{number:?}").replace("inf", "Infinity");
    match text.split_once('e').and_then(|(digits, exponent)| Some((digits, exponent.parse::<i32>().ok()?))) {
        Some((digits, exponent)) => format!("{digits}e{exponent:+03}"),
        None => text,
    }
}

impl Style {
    fn write(&self, value: &Value, depth: usize) -> Result<String, Error> {
        match value.kind() {
            ValueKind::None => Ok("null".to_owned()),
            ValueKind::Bool => Ok(value.is_true().to_string()),
            ValueKind::Plain if value.downcast_object_ref::<Digits>().is_some() => Ok(value.to_string()),
            ValueKind::Number if value.is_integer() => Ok(value.to_string()),
            ValueKind::Number => Ok(python_float(f64::try_from(value.clone())?)),
            ValueKind::String => Ok(self.quote(value)),
            ValueKind::Seq | ValueKind::Iterable => {
                let items = value.try_iter()?.map(|item| self.write(&item, depth + 1));
                Ok(format!("[{}]", self.join(&items.collect::<Result<Vec<_>, _>>()?, depth)))
            }
            ValueKind::Map => {
                let mut keys: Vec<_> = value.try_iter()?.collect();
                if self.sort_keys {
                    keys.sort();
                }
                let entry = |key| {
                    let item = self.write(&value.get_item(key)?, depth + 1)?;
                    Ok(format!("{}{}{item}", self.quote(key), self.separators.1))
                };
                Ok(format!("{{{}}}", self.join(&keys.iter().map(entry).collect::<Result<Vec<_>, Error>>()?, depth)))
            }
            kind => Err(Error::new(ErrorKind::InvalidOperation, format!("{kind} cannot be written as JSON"))),
        }
    }

    fn join(&self, items: &[String], depth: usize) -> String {
        let separator = &self.separators.0;
        match self.indent {
            Some(width) if !items.is_empty() => {
                let (outer, inner) = (" ".repeat(width * depth), " ".repeat(width * (depth + 1)));
                format!("\n{inner}{}\n{outer}", items.join(&format!("{separator}\n{inner}")))
            }
            _ => items.join(separator),
        }
    }

    fn quote(&self, text: &Value) -> String {
        let quoted = serde_json::Value::from(text.to_string()).to_string();
        if !self.ensure_ascii {
            return quoted;
        }
        let escape = |unit: u16| match u8::try_from(unit) {
            Ok(byte) if byte <= b'~' => char::from(byte).to_string(),
            _ => format!("\\u{unit:04x}"),
        };
        quoted.encode_utf16().map(escape).collect()
    }
}
