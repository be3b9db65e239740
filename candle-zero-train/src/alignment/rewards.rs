//! What scores GRPO's completions.

use std::fmt;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use candle_core::{Error, Result, bail};
use regex::Regex;
use serde_json::{Map, Value};

use super::final_answer::is_right;
use super::program;
use crate::data::{as_answer, same};

/// One sampled answer, with the row that it answers.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Completion<'a> {
    /// Without special tokens.
    pub text: String,
    /// With the token that ended it, if one did.
    pub tokens: &'a [u32],
    /// False if it was cut at the length limit.
    pub is_finished: bool,
    /// All of the row's columns. Its prompt is also under `prompt`, whatever the file calls it. A whole number of more
    /// than 64 bits is a string of its digits.
    pub row: &'a Map<String, Value>,
    /// The same, with every number as it was typed.
    pub(super) typed: &'a Map<String, Value>,
}

type Function = dyn Fn(&[Completion]) -> Result<Vec<f64>> + Send + Sync;

/// A number for each completion; the higher, the better. The command's spelling of each parses.
#[derive(Clone)]
#[non_exhaustive]
pub enum Reward {
    /// `exact`, or `exact:COLUMN`: 1 if the completion's final answer is the one in that column, by default `answer`.
    Exact(String),
    /// `regex:PATTERN`: 1 if the pattern is found in the completion.
    Regex(Regex),
    /// `length:TOKENS`: minus the completion's distance from so many tokens, as a share of them.
    Length(usize),
    /// `model:DIR_OR_HUB_ID`: what a reward model gives the prompt with the completion.
    Model(String),
    /// `program:COMMAND`: a program and its arguments. In each step it reads a JSON line for each completion, and writes one.
    Program(Vec<String>),
    /// See [`function`](Self::function).
    Function(String, Arc<Function>),
}

impl Reward {
    /// A function that gets all of a step's completions, on rank 0. `name` is for the metrics. If it fails, or gives a
    /// number that is not finite, the run stops with a checkpoint.
    pub fn function(name: &str, score: impl Fn(&[Completion]) -> Result<Vec<f64>> + Send + Sync + 'static) -> Self {
        Self::Function(name.to_owned(), Arc::new(score))
    }

    pub(super) fn name(&self) -> &str {
        match self {
            Self::Exact(_) => "exact",
            Self::Regex(_) => "regex",
            Self::Length(_) => "length",
            Self::Model(_) => "model",
            Self::Program(_) => "program",
            Self::Function(name, _) => name,
        }
    }

    /// What a checkpoint keeps of it, to tell a change.
    pub(super) fn recorded(&self) -> String {
        match self {
            Self::Program(words) => format!("{self} ({:04x})", crc32c::crc32c(words.join("\0").as_bytes()) as u16),
            _ => self.to_string(),
        }
    }

    /// Fails if it can be seen before the run that the reward would fail on this row.
    pub(crate) fn check(&self, row: &Map<String, Value>) -> Result<()> {
        if let Self::Exact(column) = self { expected(row, column).map(drop) } else { Ok(()) }
    }

    pub(crate) fn check_program(&self) -> Result<()> {
        if let Self::Program(words) = self { program::check(words) } else { Ok(()) }
    }

    pub(super) fn score(&self, all: &[Completion], timeout: Duration) -> Result<Vec<f64>> {
        let scores = match self {
            Self::Exact(column) => {
                all.iter().map(|own| Ok(is_right(&own.text, &expected(own.typed, column)?).into())).collect()
            }
            Self::Regex(pattern) => Ok(all.iter().map(|own| pattern.is_match(&own.text).into()).collect()),
            Self::Length(wanted) => {
                Ok(all.iter().map(|own| -(own.tokens.len().abs_diff(*wanted) as f64) / *wanted as f64).collect())
            }
            Self::Program(words) => program::score(words, all, timeout),
            Self::Function(_, score) => std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| score(all)))
                .unwrap_or_else(|_| bail!("it has panicked")),
            Self::Model(_) => bail!("a model needs all ranks"),
        }?;
        if scores.len() != all.len() {
            bail!("it gave {} numbers for {} completions", scores.len(), all.len());
        }
        Ok(scores)
    }
}

impl std::str::FromStr for Reward {
    type Err = String;

    fn from_str(text: &str) -> std::result::Result<Self, String> {
        let (kind, rest) = text.split_once(':').unwrap_or((text, ""));
        match (&*kind.trim().to_lowercase(), rest) {
            ("exact", "") => Ok(Self::Exact("answer".to_owned())),
            ("exact", column) => Ok(Self::Exact(column.to_owned())),
            ("regex", pattern) if !pattern.is_empty() => {
                Regex::new(pattern).map(Self::Regex).map_err(|error| error.to_string())
            }
            ("length", tokens) if let Ok(tokens @ 1..) = tokens.trim().parse() => Ok(Self::Length(tokens)),
            ("model", name) if !name.is_empty() => Ok(Self::Model(name.to_owned())),
            ("program", command) => match shlex::split(command).filter(|words| !words.is_empty()) {
                Some(words) => Ok(Self::Program(words)),
                None => Err("the command is empty, or has a quote that is not closed".to_owned()),
            },
            _ => Err("write exact, exact:COLUMN, regex:PATTERN, length:TOKENS, model:DIR_OR_HUB_ID or program:COMMAND"
                .to_owned()),
        }
    }
}

/// Of a program's arguments it has only those that are files: the others could be secrets.
impl fmt::Display for Reward {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let name = self.name();
        match self {
            Self::Exact(own) | Self::Model(own) => write!(out, "{name}:{own}"),
            Self::Regex(pattern) => write!(out, "{name}:{pattern}"),
            Self::Length(tokens) => write!(out, "{name}:{tokens}"),
            Self::Program(words) => {
                let shown = words.iter().enumerate().filter(|(at, word)| *at == 0 || Path::new(word).is_file());
                write!(out, "{name}:{}", Vec::from_iter(shown.map(|(_, word)| word.as_str())).join(" "))
            }
            Self::Function(..) => out.write_str(name),
        }
    }
}

impl fmt::Debug for Reward {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, out)
    }
}

fn expected(row: &Map<String, Value>, column: &str) -> Result<String> {
    let text = row.iter().find(|(name, _)| same(name, column)).and_then(|(_, value)| as_answer(value));
    text.filter(|text| !text.trim().is_empty()).ok_or_else(|| {
        Error::Msg(format!(
            "the row has no text or number under `{column}`: name the answers' column with exact:COLUMN"
        ))
    })
}
