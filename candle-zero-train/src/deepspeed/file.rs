//! A file's keys, checked against the table. Reading one notes what became of it.

use std::fmt;

use serde_json::{Map, Value, json};

use super::keys::{self, Rule, Type, is_inside};

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Outcome {
    /// With a remark, which may be empty.
    Applied(&'static str),
    Auto,
    /// By this flag.
    Overridden(&'static str),
    NoEffect(&'static str),
}

impl fmt::Display for Outcome {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Applied("") => write!(out, "applied"),
            Self::Applied(remark) => write!(out, "applied, but {remark}"),
            Self::Auto => write!(out, "left to the flags and their defaults"),
            Self::Overridden(flag) => write!(out, "overridden by --{}", flag.replace('_', "-")),
            Self::NoEffect(reason) => write!(out, "no effect, since {reason}"),
        }
    }
}

pub(super) struct Entry {
    /// The key and the value as the file has them. The value may be a secret: see [`shown`](Self::shown).
    written: (String, Value),
    /// The table's name.
    key: String,
    /// Of the table's type, or `None` for "auto".
    value: Option<Value>,
    /// `None` until the key has been read.
    pub outcome: Option<Outcome>,
}

pub(super) struct File<'a> {
    pub entries: Vec<Entry>,
    flags: &'a Map<String, Value>,
    /// What the file made of settings, under their flags' names.
    pub settings: Map<String, Value>,
}

impl<'a> File<'a> {
    /// Fails with all that is wrong with single keys.
    pub fn new(written: &[(String, Value)], flags: &'a Map<String, Value>) -> Result<Self, String> {
        const MAX_FAULTS: usize = 20;
        let (mut entries, mut faults) = (Vec::<Entry>::new(), Vec::new());
        for (name, value) in written {
            let entry = Entry::new(name, value, written).and_then(|entry| {
                let (name, is_idle) = (keys::shown(name), keys::is_logging(name));
                match entries.iter().find(|other| other.key == entry.key && !is_idle) {
                    Some(other) => Err(format!("`{name}` and `{}` are one setting: keep one", other.shown().0)),
                    None => Ok(entry),
                }
            });
            match entry {
                Ok(entry) => entries.push(entry),
                Err(_) if faults.len() == MAX_FAULTS => break,
                Err(fault) => faults.extend((!faults.contains(&fault)).then_some(fault)),
            }
        }
        if faults.is_empty() { Ok(Self { entries, flags, settings: Map::new() }) } else { Err(faults.join("\n  ")) }
    }

    /// A flag's value, if it was given.
    pub fn flag(&self, name: &str) -> Option<&'a Value> {
        self.flags.get(name)
    }

    /// The given flag that goes before `key`, if there is one.
    pub fn winner(&self, key: &str) -> Option<&'static str> {
        flags_of(key).find(|flag| self.flags.contains_key(*flag))
    }

    pub fn has_block(&self, block: &str) -> bool {
        self.entries
            .iter()
            .any(|entry| is_inside(&entry.key, block) || (entry.key == block && entry.written.1.is_object()))
    }

    /// The file's own value, without reading it.
    pub fn peek(&self, key: &str) -> Option<&Value> {
        self.entries.iter().find(|entry| entry.key == key)?.value.as_ref()
    }

    pub fn is_auto(&self, key: &str) -> bool {
        self.entries.iter().any(|entry| entry.key == key && is_auto(&entry.written.1))
    }

    /// The value of the key's flag if that was given, and else the file's unless that is "auto".
    pub fn read(&mut self, key: &str) -> Option<Value> {
        let winner = self.winner(key);
        if self.peek(key).is_some() {
            self.note(key, winner.map_or(Outcome::Applied(""), Outcome::Overridden));
        }
        match winner {
            Some(_) => flags_of(key).next().and_then(|own| self.flag(own)).cloned(),
            None => self.peek(key).cloned(),
        }
    }

    pub fn number(&mut self, key: &str) -> Option<f64> {
        self.read(key)?.as_f64()
    }

    /// `auto` is what transformers would fill in, and `absent` is DeepSpeed's default.
    pub fn number_or(&mut self, key: &str, auto: f64, absent: f64) -> f64 {
        self.number(key).unwrap_or(if self.is_auto(key) { auto } else { absent })
    }

    pub fn whole(&mut self, key: &str) -> Option<u64> {
        self.read(key)?.as_u64()
    }

    pub fn switch(&mut self, key: &str) -> Option<bool> {
        self.read(key)?.as_bool()
    }

    pub fn text(&mut self, key: &str) -> Option<String> {
        self.read(key)?.as_str().map(str::to_owned)
    }

    /// Replaces the outcome of a key that has a value in the file.
    pub fn note(&mut self, key: &str, outcome: Outcome) {
        if let Some(entry) = self.entries.iter_mut().find(|entry| entry.key == key && entry.value.is_some()) {
            entry.outcome = Some(outcome);
        }
    }

    /// Gives the outcome of all keys of a block that have not been read.
    pub fn note_rest(&mut self, block: &str, outcome: Outcome) {
        for entry in self.entries.iter_mut().filter(|entry| entry.key == block || is_inside(&entry.key, block)) {
            entry.outcome.get_or_insert(outcome);
        }
    }

    pub fn set(&mut self, flag: &str, value: impl Into<Value>) {
        self.settings.insert(flag.to_owned(), value.into());
    }
}

fn flags_of(key: &str) -> impl Iterator<Item = &'static str> + use<> {
    match keys::find(key) {
        Some((_, Rule::Sets(_, flags))) => flags.split_whitespace(),
        _ => "".split_whitespace(),
    }
}

fn is_auto(value: &Value) -> bool {
    value.as_str().is_some_and(|text| text.trim().eq_ignore_ascii_case("auto"))
}

/// For a refusal. Text is not repeated: it may be a secret under the wrong key.
fn described(value: &Value) -> String {
    match value {
        Value::String(_) => "this text".to_owned(),
        Value::Array(_) => "this list".to_owned(),
        Value::Object(_) => "a block".to_owned(),
        plain => plain.to_string(),
    }
}

impl Entry {
    /// The key and the value, for a report that may be published. A value is shown only if it has been understood, or
    /// cannot be a secret: blocks such as `comet` hold API keys, and a comment holds anything.
    pub fn shown(&self) -> (String, String) {
        let (name, value) = &self.written;
        let is_harmless = match keys::find(name) {
            _ if value.is_boolean() || value.is_null() || is_auto(value) || *value == json!({}) => true,
            Some((_, Rule::Sets(Type::Path, _))) | None => false,
            Some((block, Rule::Inert(_) | Rule::Lacking(_))) => value.is_number() && !is_inside(name, &block),
            Some(_) => true,
        };
        (keys::shown(name), if is_harmless { value.to_string() } else { "(not shown)".to_owned() })
    }

    fn new(name: &str, written: &Value, all: &[(String, Value)]) -> Result<Self, String> {
        let entry = |key: &str, value, outcome| Self {
            written: (name.to_owned(), written.clone()),
            key: key.to_owned(),
            value,
            outcome,
        };
        let idle = |reason| Ok(entry(name, None, Some(Outcome::NoEffect(reason))));
        let (found, is_block) = (keys::find(name), keys::is_block(name));
        let is_comment = name.split('.').any(|part| part.starts_with(['_', '#', '/']) || part == "comment");
        let (shown, value) = (keys::shown(name), described(written));
        match found {
            None if is_comment => idle("it is a comment"),
            None if keys::is_logging(name) => idle(keys::ALWAYS_LOGGED),
            None if !is_block => {
                let hint = keys::closest(name).map(|meant| format!(": did you mean `{meant}`?")).unwrap_or_default();
                Err(format!("`{shown}` is not a key that candle-zero knows{hint}"))
            }
            _ if written.is_null() => idle("it is null"),
            _ if name == "activation_checkpointing" && written.is_object() => {
                Ok(entry(name, Some(written.clone()), None))
            }
            _ if is_block && written.is_object() => idle("it is empty"),
            None => Err(format!("`{name}` must be a block in braces, not {value}")),
            Some((_, Rule::Inert(reason))) => idle(reason),
            Some((block, Rule::Lacking(feature))) => {
                match all.iter().any(|(key, value)| keys::turns_off(&block, key, value)) {
                    true => idle("it is not enabled"),
                    false => Err(format!("`{block}` asks for {feature}, which candle-zero does not have: remove it")),
                }
            }
            Some((key, _)) if is_auto(written) => Ok(entry(&key, None, Some(Outcome::Auto))),
            Some((_, Rule::Only(values, reason))) => match keys::is_one_of(values, written) {
                true => idle("that is so anyway"),
                false => Err(format!("`{name}` cannot be {value}: {reason}")),
            },
            Some((_, Rule::Old(key, values))) => {
                let is_on =
                    convert(Type::Switch, written).map_err(|kind| format!("`{name}` must be {kind}, not {value}"))?;
                let new = Self::new(key, &values[usize::from(is_on == true)].into(), all)?;
                Ok(entry(key, new.value, None))
            }
            Some((key, Rule::Sets(kind, _))) => match convert(kind, written) {
                Ok(value) => Ok(entry(&key, Some(value), None)),
                Err(kind) => Err(format!("`{name}` must be {kind}, not {value}")),
            },
        }
    }
}

/// Takes `5e8` as a whole number and `"true"` as a switch, like DeepSpeed. The error says what was expected.
fn convert(kind: Type, value: &Value) -> Result<Value, String> {
    let text = keys::plain_text(value);
    let number = text.parse::<f64>().ok().filter(|number| number.is_finite());
    let whole = |low: i64, high: i64| {
        let number = number.filter(|number| number.fract() == 0.0 && (low as f64..=high as f64).contains(number));
        number.map(|number| json!(number as i64)).ok_or_else(|| format!("a whole number from {low} to {high}"))
    };
    match kind {
        Type::Switch if ["true", "1"].contains(&&*text) => Ok(true.into()),
        Type::Switch if ["false", "0"].contains(&&*text) => Ok(false.into()),
        Type::Switch => Err("true or false".to_owned()),
        Type::Number => number.filter(|number| *number >= 0.0).map(Into::into).ok_or("a number of at least 0".into()),
        Type::Whole(low, high) => whole(low, high),
        Type::Betas => {
            let beta = |beta| convert(Type::Number, beta).ok().filter(|beta| beta.as_f64() < Some(1.0));
            let pair = value.as_array().filter(|list| list.len() == 2);
            pair.and_then(|pair| pair.iter().map(beta).collect()).ok_or("two numbers of at least 0 and below 1".into())
        }
        Type::Word(words) => {
            let word = words.split(' ').find(|word| word.eq_ignore_ascii_case(&text));
            word.map(Into::into).ok_or_else(|| format!("one of {}", words.replace(' ', ", ")))
        }
        Type::Path => {
            // No shell reads the file.
            let path = value.as_str().map(shellexpand::tilde).filter(|path| !path.starts_with('~'));
            let path = path.filter(|path| !crate::is_address(path));
            path.map(Into::into).ok_or("a path of this machine, in which only your own home may be `~`".to_owned())
        }
    }
}
