//! A file's text as a flat list of keys, such as `zero_optimization.stage`, with their values.

use std::fmt;
use std::io::Read;
use std::path::Path;

use serde::de::{self, DeserializeSeed, MapAccess, SeqAccess, Visitor};
use serde::{Deserialize, Deserializer};
use serde_json::{Map, Value};

use super::keys;

const MAX_BYTES: u64 = 64 << 10;
const MAX_DEPTH: usize = 16;
/// A block's name is repeated for each key inside it.
const MAX_KEY_BYTES: usize = 256;

/// deser-hjson panics on some strings that are not ASCII, so it gets each such character as its number between two of these.
const ESCAPE: char = '\u{1}';

/// In the file's order. An empty block is a key with an empty object.
pub(super) fn keys(path: &Path) -> Result<Vec<(String, Value)>, String> {
    // Each process of a run reads the file, so a pipe would not do.
    if path.metadata().is_ok_and(|file| !file.is_file() || file.len() > MAX_BYTES) {
        return Err("a DeepSpeed configuration must be a regular file of up to 64 KiB".to_owned());
    }
    let mut text = String::new();
    let read = std::fs::File::open(path)
        .and_then(|file| encoding_rs_io::DecodeReaderBytes::new(file).read_to_string(&mut text));
    read.map_err(|error| format!("cannot read it: {error}"))?;
    let mut keys = Vec::new();
    flatten("", parse(text.trim_start_matches('\u{feff}'))?, &mut keys);
    if keys.is_empty() { Err("it has no keys".to_owned()) } else { Ok(keys) }
}

fn parse(text: &str) -> Result<Map<String, Value>, String> {
    let escape = |character: char| match character {
        _ if character.is_ascii() && character != ESCAPE => character.to_string(),
        _ if character.is_whitespace() => " ".to_owned(),
        _ => format!("{ESCAPE}{}{ESCAPE}", u32::from(character)),
    };
    // It also looks two bytes past a quote, wherever that is.
    let ascii = text.chars().map(escape).collect::<String>() + "  ";
    deser_hjson::from_str::<Root>(&ascii).map(|root| root.0).map_err(|error| match error {
        _ if error.is_eof() => "it ends too early: a bracket or a quote is not closed".to_owned(),
        // Without the text at that place, which may hold a secret.
        deser_hjson::Error::Syntax { line, col, code, .. } => {
            format!("line {line}: this is not valid JSON ({code:?} near column {col})")
        }
        deser_hjson::Error::Serde { line, message, .. } => format!("line {line}: {message}"),
        deser_hjson::Error::RawSerde(message) => message,
        _ => "this is not valid JSON".to_owned(),
    })
}

fn unescape(text: &str) -> String {
    let character = |number: &str| number.parse().ok().and_then(char::from_u32).map(String::from).unwrap_or_default();
    let pieces = text.split(ESCAPE).enumerate();
    pieces.map(|(index, piece)| if index % 2 == 0 { piece.to_owned() } else { character(piece) }).collect()
}

fn flatten(prefix: &str, block: Map<String, Value>, keys: &mut Vec<(String, Value)>) {
    for (name, value) in block {
        match value {
            Value::Object(inner) if !inner.is_empty() => flatten(&format!("{prefix}{name}."), inner, keys),
            leaf => keys.push((format!("{prefix}{name}"), leaf)),
        }
    }
}

struct Root(Map<String, Value>);

impl<'de> Deserialize<'de> for Root {
    fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        match input.deserialize_map(Block { depth: 0, is_logging: false })? {
            Value::Object(block) => Ok(Self(block)),
            _ => Err(de::Error::custom("it is not an object")),
        }
    }
}

/// Reads a value as serde_json does, but refuses a repeated key, and nesting that would overflow the stack.
#[derive(Clone, Copy)]
struct Block {
    depth: usize,
    /// Nothing is read from such a block, so a key may be repeated there.
    is_logging: bool,
}

impl<'de> DeserializeSeed<'de> for Block {
    type Value = Value;

    fn deserialize<D: Deserializer<'de>>(self, input: D) -> Result<Value, D::Error> {
        if self.depth > MAX_DEPTH {
            return Err(de::Error::custom(format!("it is nested more than {MAX_DEPTH} levels deep")));
        }
        input.deserialize_any(self)
    }
}

impl<'de> Visitor<'de> for Block {
    type Value = Value;

    fn expecting(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.write_str("a JSON value")
    }

    fn visit_none<E>(self) -> Result<Value, E> {
        Ok(Value::Null)
    }

    fn visit_bool<E>(self, value: bool) -> Result<Value, E> {
        Ok(value.into())
    }

    fn visit_u64<E>(self, value: u64) -> Result<Value, E> {
        Ok(value.into())
    }

    fn visit_i64<E>(self, value: i64) -> Result<Value, E> {
        Ok(value.into())
    }

    fn visit_f64<E>(self, value: f64) -> Result<Value, E> {
        Ok(if value.is_finite() { value.into() } else { value.to_string().into() })
    }

    fn visit_str<E>(self, value: &str) -> Result<Value, E> {
        Ok(unescape(value).into())
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<Value, A::Error> {
        std::iter::from_fn(|| items.next_element_seed(Self { depth: self.depth + 1, ..self }).transpose()).collect()
    }

    fn visit_map<A: MapAccess<'de>>(self, mut entries: A) -> Result<Value, A::Error> {
        let mut block = Map::new();
        while let Some(name) = entries.next_key::<String>()?.as_deref().map(unescape) {
            if name.len() > MAX_KEY_BYTES {
                return Err(de::Error::custom(format!("a key has more than {MAX_KEY_BYTES} bytes")));
            }
            let is_logging = self.is_logging || keys::is_logging(&name);
            if block.contains_key(&name) && !is_logging {
                return Err(de::Error::custom(format!("`{}` is there twice", keys::shown(&name))));
            }
            block.insert(name, entries.next_value_seed(Self { depth: self.depth + 1, is_logging })?);
        }
        Ok(block.into())
    }
}
