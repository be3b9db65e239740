//! The `tojson` filter of chat templates.
//!
//! transformers makes it Python's `json.dumps`. Jinja's own filter escapes `<`, `>`, `&` and `'`, which would change
//! the tokens of every tool description that has one.

use minijinja::value::{Kwargs, Serde, ValueKind};
use minijinja::{Error, ErrorKind, Value};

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
    let text = format!("{number:?}");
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
