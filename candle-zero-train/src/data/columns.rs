//! Decides from the first record what a file's columns mean.

use std::fmt;

use candle_zero_models::Task;
use serde_json::Value;

use super::chat::Chat;
use super::row::{self, Row, Tokens};
use super::{DataOptions, Record, RowResult, classes, listed};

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
/// OpenAI's name for a list of messages, and ShareGPT's.
const CHATS: [&str; 3] = ["messages", "conversations", "conversation"];
const LABELS: [&[&str]; 2] = [&["label", "labels"], &["class", "category", "sentiment", "target"]];
/// What an encoder reads.
const TEXTS: [&[&str]; 2] = [&["text"], &["sentence", "review", "document", "content", "comment", "tweet"]];
const TEXT_PAIRS: [[&str; 2]; 7] = [
    ["text", "text_pair"],
    ["text1", "text2"],
    ["text_a", "text_b"],
    ["sentence1", "sentence2"],
    ["question1", "question2"],
    ["premise", "hypothesis"],
    ["question", "sentence"],
];

/// The columns that every row of a file is read from.
#[derive(PartialEq)]
pub(super) enum Columns {
    Tokens {
        label: Option<String>,
    },
    Messages(&'static str),
    Pair {
        prompt: String,
        response: String,
        with_context: bool,
    },
    Text(String),
    /// The one column of plain text.
    Paragraphs,
    Labelled {
        texts: Vec<String>,
        label: String,
    },
}

impl Columns {
    pub fn choose(first: &Record, options: &DataOptions, task: Task) -> RowResult<Self> {
        let label = match task {
            Task::Classification { .. } => {
                let label = pick(first, options.label_column.as_deref(), LABELS, None, "--label-column")?;
                Some(label.ok_or_else(|| format!("{}: name that of the labels with --label-column", listing(first)))?)
            }
            _ => None,
        };
        let named = |name: &String| Ok(must_find(first, name, "--text-column")?.to_owned());
        let mut texts = options.text_columns.iter().map(named).collect::<RowResult<Vec<_>>>()?;
        if texts.is_empty() && !options.names_a_pair() && get(first, "input_ids").is_some() {
            let order = (task == Task::PreTraining).then_some("next_sentence_label");
            return Ok(Self::Tokens { label: label.or(order).map(str::to_owned) });
        }
        if texts.is_empty() && matches!(task, Task::Causal | Task::SequenceToSequence) {
            return Self::of_a_language_model(first, options);
        }
        if texts.is_empty() {
            let is_there = |pair: &&[&str; 2]| label.is_some() && pair.iter().all(|name| find(first, name).is_some());
            texts = match TEXT_PAIRS.iter().find(is_there) {
                Some(pair) => pair.map(str::to_owned).to_vec(),
                None => pick(first, None, TEXTS, label, "--text-column")?.map(str::to_owned).into_iter().collect(),
            };
        }
        match (label, texts.first()) {
            (_, None) => Err(format!("{}: name that of the text with --text-column", listing(first))),
            (Some(label), _) if texts.iter().any(|text| text == label) => {
                Err(format!("--text-column and --label-column both name `{label}`"))
            }
            (Some(label), _) => Ok(Self::Labelled { texts, label: label.to_owned() }),
            (None, Some(text)) => Ok(Self::Text(text.clone())),
        }
    }

    fn of_a_language_model(first: &Record, options: &DataOptions) -> RowResult<Self> {
        let named = options.names_a_pair();
        if !named && let Some(chat) = CHATS.into_iter().find(|name| is_a_chat(first, name)) {
            return Ok(Self::Messages(chat));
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
            _ if !named && get(first, "text").is_some() => Ok(Self::Text("text".to_owned())),
            _ => Err(format!(
                "{}: name the two to train on with --prompt-column and --response-column, or one with \
                 --text-column, or give each row `messages`, `text` or `input_ids`",
                listing(first)
            )),
        }
    }

    /// The row's class, if the columns have one.
    pub fn label(&self, record: &Record) -> RowResult<Option<String>> {
        match self {
            Self::Tokens { label: Some(column) } | Self::Labelled { label: column, .. } => {
                classes::label(column, required(record, column)?).map(Some)
            }
            _ => Ok(None),
        }
    }

    pub fn read(&self, record: &Record) -> RowResult<Row> {
        let required = |name: &str| required(record, name);
        let text = |name: &str| row::text(name, required(name)?);
        // An empty cell of a table is an empty string.
        let optional = |name: &'static str| get(record, name).filter(|value| *value != "").map(|value| (name, value));
        let chat = |mut chat: Chat| {
            if let Some((name, system)) = SYSTEMS.into_iter().find_map(optional) {
                chat.default_system(&row::text(name, system)?);
            }
            let tools = ["tools", "functions"].into_iter().find_map(optional);
            Ok(Row::Chat(chat.with_tools(tools.map(|(_, tools)| tools))?))
        };
        match self {
            Self::Tokens { label } => {
                let is_the_class = |name: &str| label.as_ref().is_some_and(|label| same(label, name));
                let column = |name: &str| get(record, name).filter(|_| !is_the_class(name));
                Ok(Row::Tokens(Tokens::parse(required("input_ids")?, self.label(record)?, column)?))
            }
            Self::Text(column) => Ok(Row::Text(text(column)?)),
            Self::Paragraphs => Ok(Row::Paragraph(text("text")?)),
            Self::Labelled { texts, .. } => Ok(Row::Labelled {
                texts: texts.iter().map(|column| text(column)).collect::<RowResult<_>>()?,
                label: self.label(record)?.unwrap_or_default(),
            }),
            Self::Messages(column) => chat(Chat::parse(column, required(column)?)?),
            Self::Pair { prompt, response, with_context } => {
                let mut question = required(prompt)?.clone();
                let unused = |name: &&str| *with_context && ![prompt, response].iter().any(|used| same(used, name));
                // A first row without its `instruction` would otherwise make every row's `input` the prompt.
                if PROMPTS[1].iter().any(|name| same(name, prompt))
                    && let Some((name, _)) = PROMPTS[0].iter().copied().filter(unused).find_map(optional)
                {
                    return Err(format!(
                        "the row has `{name}`, which the first row lacks: fill that one in, or use --prompt-column"
                    ));
                }
                for (name, context) in CONTEXTS.into_iter().filter(unused).filter_map(optional) {
                    question = format!("{}\n\n{}", row::text(prompt, &question)?, row::text(name, context)?).into();
                }
                let last = Chat::pair((prompt, &question), (response, required(response)?))?;
                match optional("history").filter(|(name, value)| unused(name) && row::unpacked(value).is_array()) {
                    Some((_, history)) => chat(last.after(history)?),
                    None => chat(last),
                }
            }
        }
    }
}

impl fmt::Display for Columns {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Tokens { .. } => write!(f, "`input_ids`"),
            Self::Messages(column) => write!(f, "`{column}`"),
            Self::Pair { prompt, response, .. } => {
                write!(f, "`{prompt}` as the prompt and `{response}` as the response")
            }
            Self::Text(column) => write!(f, "`{column}`"),
            Self::Paragraphs => write!(f, "its paragraphs"),
            Self::Labelled { texts, label } => {
                write!(f, "{} as the text and `{label}` as the class", listed(texts.iter()))
            }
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
        return must_find(record, name, flag).map(Some);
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

fn must_find<'a>(record: &'a Record, name: &str, flag: &str) -> RowResult<&'a str> {
    let (found, _) = find(record, name).ok_or_else(|| format!("{flag} names `{name}`, but {}", listing(record)))?;
    Ok(found)
}

/// A `conversation` may also be a transcript to summarise.
fn is_a_chat(record: &Record, name: &str) -> bool {
    get(record, name).is_some_and(|value| name == CHATS[0] || row::unpacked(value).is_array())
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

fn required<'a>(record: &'a Record, name: &str) -> RowResult<&'a Value> {
    get(record, name).ok_or_else(|| match find(record, name) {
        Some(_) => format!("`{name}` is null: fill it in or remove the row"),
        None => format!("`{name}` is missing, and every row needs it ({})", listing(record)),
    })
}

fn listing(record: &Record) -> String {
    match record.is_empty() {
        true => "the row has no columns".to_owned(),
        false => format!("the row's columns are {}", listed(record.keys())),
    }
}
