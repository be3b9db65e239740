//! A file of settings, whichever format it is in.
//!
//! No message here quotes a value: files that also serve other programs hold their tokens and keys.

use std::io::Read;
use std::path::Path;

use serde_json::Value;
use toml::de::{DeTable, DeValue};

const MAX_BYTES: u64 = 1 << 20;

#[derive(Clone)]
pub enum Node {
    /// As it is written, and what the format makes of that.
    Scalar(String, Value),
    List(Vec<Node>),
    Mapping(Vec<Entry>),
}

#[derive(Clone)]
pub struct Entry {
    pub key: String,
    pub line: usize,
    pub value: Node,
}

/// What is wrong with a file, and on which line if that is known.
pub struct Fault(pub Option<usize>, pub String);

impl Node {
    pub fn of(value: impl Into<Value>) -> Self {
        let value = value.into();
        Self::Scalar(value.as_str().map_or_else(|| value.to_string(), str::to_owned), value)
    }

    pub fn to_json(&self) -> Value {
        match self {
            Self::Scalar(_, value) => value.clone(),
            Self::List(items) => items.iter().map(Self::to_json).collect(),
            Self::Mapping(entries) => entries.iter().map(|entry| (&*entry.key, entry.value.to_json())).collect(),
        }
    }

    /// A key that one mapping has twice, at any depth.
    fn repeated(&self) -> Option<&Entry> {
        match self {
            Self::Scalar(..) => None,
            Self::List(items) => items.iter().find_map(Self::repeated),
            Self::Mapping(entries) => {
                let mut keys = std::collections::HashSet::new();
                let own = entries.iter().find(|entry| !keys.insert(&entry.key));
                own.or_else(|| entries.iter().find_map(|entry| entry.value.repeated()))
            }
        }
    }
}

impl Entry {
    /// The key for a message. A mistyped line, such as `token=abc: x`, may have left a value in it.
    pub fn name(&self) -> String {
        match self.key.split_once(['=', ':', ' ']) {
            Some((start, _)) => format!("{start}…"),
            None => self.key.clone(),
        }
    }
}

/// The keys at the top level, in the file's order. The name's ending tells YAML and JSON from TOML.
pub fn read(path: &Path) -> Result<Vec<Entry>, Fault> {
    // Each process of a run reads the file, so a pipe would not do.
    if path.metadata().is_ok_and(|file| !file.is_file() || file.len() > MAX_BYTES) {
        return Err(Fault(None, "--config takes a regular file of up to 1 MiB".to_owned()));
    }
    let mut text = String::new();
    std::fs::File::open(path)
        .and_then(|file| encoding_rs_io::DecodeReaderBytes::new(file).read_to_string(&mut text))
        .map_err(|error| Fault(None, format!("cannot read it: {error}")))?;
    if text.contains('\0') {
        return Err(Fault(None, "this is not text: save it as UTF-8, or as UTF-16 with a byte-order mark".to_owned()));
    }
    let text = &tidied(text.trim_start_matches('\u{feff}'));
    let root = match path.extension().unwrap_or_default().to_ascii_lowercase().to_str() {
        Some("yaml" | "yml") => super::yaml::parse(text),
        Some("json") => super::json::parse(text),
        _ => parse_toml(text),
    }?;
    if let Some(entry) = root.repeated() {
        return Err(Fault(Some(entry.line), format!("`{}` is there twice", entry.name())));
    }
    match root {
        Node::Mapping(entries) => Ok(entries),
        _ => Err(Fault(None, "it must map the names of settings to their values".to_owned())),
    }
}

/// Without what copying from a page or a chat adds: a fence, and no-break spaces before a value. Each line keeps its
/// number.
fn tidied(text: &str) -> String {
    let tidy = |line: &str| {
        let rest = line.split_once(['=', ':']).map_or(line, |(_, value)| value).trim_start();
        let key = line[..line.len() - rest.len()].replace('\u{a0}', " ");
        if line.starts_with("```") { "\n".to_owned() } else { format!("{key}{rest}\n") }
    };
    text.replace("\r\n", "\n").replace('\r', "\n").lines().map(tidy).collect()
}

fn parse_toml(text: &str) -> Result<Node, Fault> {
    let ends: Vec<usize> = text.match_indices('\n').map(|(at, _)| at).collect();
    let line_of = |at: usize| ends.partition_point(|&end| end < at) + 1;
    let table = DeTable::parse(text).map_err(|error| {
        let reason =
            format!("this is not valid TOML: {}. YAML and JSON need their endings, .yaml and .json", error.message());
        Fault(error.span().map(|span| line_of(span.start)), reason)
    })?;
    Ok(of_toml(&DeValue::Table(table.into_inner()), &line_of))
}

fn of_toml(value: &DeValue, line_of: &dyn Fn(usize) -> usize) -> Node {
    let number = |text: String, value: Option<Value>| Node::Scalar(text.clone(), value.unwrap_or(text.into()));
    match value {
        DeValue::String(text) => Node::of(&**text),
        DeValue::Integer(whole) => {
            number(whole.to_string(), i64::from_str_radix(whole.as_str(), whole.radix()).ok().map(Into::into))
        }
        DeValue::Float(real) => {
            number(real.to_string(), real.as_str().parse().ok().filter(|real: &f64| real.is_finite()).map(Into::into))
        }
        DeValue::Boolean(switch) => Node::of(*switch),
        DeValue::Datetime(date) => Node::of(date.to_string()),
        DeValue::Array(items) => Node::List(items.iter().map(|item| of_toml(item.get_ref(), line_of)).collect()),
        DeValue::Table(table) => {
            let mut entries: Vec<_> = table.iter().collect();
            entries.sort_by_key(|(key, _)| key.span().start);
            let entries = entries.into_iter().map(|(key, value)| Entry {
                key: key.get_ref().to_string(),
                line: line_of(key.span().start),
                value: of_toml(value.get_ref(), line_of),
            });
            Node::Mapping(entries.collect())
        }
    }
}
