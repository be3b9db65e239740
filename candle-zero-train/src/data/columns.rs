//! Decides from the first record what a file's columns mean.

use std::fmt;

use serde_json::Value;

use super::row::{self, Chat, Row, Tokens};
use super::{DataOptions, Record, RowResult};

/// Usual names of a prompt's column. Those of the second list also serve other purposes, so they give way to the first.
const PROMPTS: [&[&str]; 2] = [
    &["prompt", "instruction", "question", "query", "problem"],
    &["input", "inputs", "input_text", "source", "source_text", "text", "article", "document", "dialogue"],
];
const RESPONSES: [&[&str]; 2] = [
    &["response", "completion", "answer", "output", "solution"],
    &["outputs", "output_text", "target", "targets", "target_text", "summary"],
];
/// Material that belongs to a recognised prompt, as Alpaca's `input` and Dolly's `context` do.
const CONTEXTS: [&str; 2] = ["input", "context"];
const SYSTEMS: [&str; 2] = ["system", "system_prompt"];
/// TRL's masks over `input_ids`, whose zeros are read but not learned.
const LOSS_MASKS: [&str; 2] = ["completion_mask", "assistant_masks"];

/// The columns that every row of a file is read from.
pub(super) enum Columns {
    Tokens,
    Messages,
    Pair { prompt: String, response: String, with_context: bool },
    Text,
}

impl Columns {
    pub fn choose(first: &Record, options: &DataOptions) -> RowResult<Self> {
        let named = options.prompt_column.is_some() || options.response_column.is_some();
        if !named && get(first, "input_ids").is_some() {
            return Ok(Self::Tokens);
        }
        if !named && get(first, "messages").is_some() {
            return Ok(Self::Messages);
        }
        let (named_prompt, named_response) = (options.prompt_column.as_deref(), options.response_column.as_deref());
        let response = pick(first, named_response, RESPONSES, named_prompt, "--response-column")?;
        let prompt = match response {
            Some(_) => pick(first, named_prompt, PROMPTS, response, "--prompt-column")?,
            None => None,
        };
        match (prompt, response) {
            (Some(prompt), Some(response)) if prompt == response => {
                Err(format!("--prompt-column and --response-column both name `{prompt}`"))
            }
            (Some(prompt), Some(response)) => Ok(Self::Pair {
                prompt: prompt.to_owned(),
                response: response.to_owned(),
                with_context: named_prompt.is_none(),
            }),
            _ if !named && get(first, "text").is_some() => Ok(Self::Text),
            _ => Err(format!(
                "{}: name the two to train on with --prompt-column and --response-column, or give each row \
                 `messages`, `text` or `input_ids`",
                listing(first)
            )),
        }
    }

    pub fn read(&self, record: &Record) -> RowResult<Row> {
        let required = |name: &str| {
            get(record, name).ok_or_else(|| match find(record, name) {
                Some(_) => format!("`{name}` is null: fill it in or remove the row"),
                None => format!("`{name}` is missing, though the first row has it ({})", listing(record)),
            })
        };
        let optional = |name: &'static str| get(record, name).map(|value| (name, value));
        let chat = |mut chat: Chat| {
            if let Some((name, system)) = SYSTEMS.into_iter().find_map(optional) {
                chat.default_system(&row::text(name, system)?);
            }
            Ok(Row::Chat(chat.with_tools(get(record, "tools"))?))
        };
        match self {
            Self::Tokens => Ok(Row::Tokens(Tokens::parse(
                required("input_ids")?,
                get(record, "labels"),
                get(record, "attention_mask"),
                LOSS_MASKS.into_iter().filter_map(optional),
            )?)),
            Self::Text => Ok(Row::Text(row::text("text", required("text")?)?)),
            Self::Messages => chat(Chat::parse("messages", required("messages")?)?),
            Self::Pair { prompt, response, with_context } => {
                let mut question = required(prompt)?.clone();
                let unused = |name: &&str| *with_context && ![prompt, response].iter().any(|used| same(used, name));
                for (name, context) in CONTEXTS.into_iter().filter(unused).filter_map(optional) {
                    let context = row::text(name, context)?;
                    if !context.is_empty() {
                        question = format!("{}\n\n{context}", row::text(prompt, &question)?).into();
                    }
                }
                chat(Chat::pair((prompt, &question), (response, required(response)?))?)
            }
        }
    }
}

impl fmt::Display for Columns {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Tokens => write!(f, "`input_ids`"),
            Self::Messages => write!(f, "`messages`"),
            Self::Pair { prompt, response, .. } => {
                write!(f, "`{prompt}` as the prompt and `{response}` as the response")
            }
            Self::Text => write!(f, "`text`"),
        }
    }
}

/// The column that the user `named`, or else the only one with a usual name that is not `taken`.
fn pick<'a>(
    record: &'a Record,
    named: Option<&str>,
    usual: [&[&str]; 2],
    taken: Option<&str>,
    flag: &str,
) -> RowResult<Option<&'a str>> {
    if let Some(name) = named {
        let (found, _) = find(record, name).ok_or_else(|| format!("{flag} names `{name}`, but {}", listing(record)))?;
        return Ok(Some(found));
    }
    for names in usual {
        let mut found = record
            .keys()
            .filter(|key| names.iter().any(|name| same(key, name)) && !taken.is_some_and(|taken| same(key, taken)));
        match (found.next(), found.next()) {
            (Some(one), Some(other)) => return Err(format!("`{one}` or `{other}` could be meant: choose with {flag}")),
            (Some(one), None) => return Ok(Some(one)),
            (None, _) => {}
        }
    }
    Ok(None)
}

fn same(one: &str, other: &str) -> bool {
    one.trim().eq_ignore_ascii_case(other.trim())
}

fn find<'a>(record: &'a Record, name: &str) -> Option<(&'a String, &'a Value)> {
    record.get_key_value(name).or_else(|| record.iter().find(|(key, _)| same(key, name)))
}

/// Tables that are exported as JSON fill their empty cells with nulls.
fn get<'a>(record: &'a Record, name: &str) -> Option<&'a Value> {
    find(record, name).map(|(_, value)| value).filter(|value| !value.is_null())
}

fn listing(record: &Record) -> String {
    const SHOWN: usize = 30;
    if record.is_empty() {
        return "the row has no columns".to_owned();
    }
    let names: Vec<_> = record.keys().take(SHOWN).map(|key| format!("`{}`", key.escape_debug())).collect();
    format!("the row's columns are {}{}", names.join(", "), if record.len() > SHOWN { " and more" } else { "" })
}
