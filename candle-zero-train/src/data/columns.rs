//! Decides from the first record what a file's columns mean.

use std::fmt;

use candle_core::Result;
use candle_zero_models::Task;
use serde_json::Value;

use super::aligned::AlignedColumns;
use super::chat::{Chat, Message, REASONING, check_variables};
use super::fields::{Fields, Learned, same};
use super::inputs::InputColumns;
use super::read::{Purpose, Reader, Source, Wanted};
use super::row::{Row, Tokens};
use super::value::{self, items, unpacked};
use super::{DataOptions, Record, RowKind, RowResult, classes, listed, related};

/// Usual names of a prompt's column. Those of the second list also serve other purposes, so they give way to the first.
pub(super) const PROMPTS: [&[&str]; 2] = [
    &["prompt", "instruction", "question", "query", "problem"],
    &["input", "inputs", "input_text", "source_text", "text", "article", "document", "dialogue"],
];
pub(super) const RESPONSES: [&[&str]; 2] = [
    &["response", "completion", "answer", "output", "solution"],
    &["outputs", "output_text", "target", "targets", "target_text", "summary"],
];
/// Material that belongs to a recognised prompt, as Alpaca's `input` and Dolly's `context` do.
pub(super) const CONTEXTS: [&str; 2] = ["input", "context"];
const SYSTEMS: [&str; 3] = ["system", "system_prompt", "system_message"];
const TOOLS: [&str; 2] = ["tools", "functions"];
const VARIABLES: &str = "chat_template_kwargs";
/// OpenAI's name for a list of messages, and ShareGPT's.
pub(super) const CHATS: [&str; 3] = ["messages", "conversations", "conversation"];
const LABELS: [&[&str]; 2] = [&["label", "labels"], &["class", "category", "sentiment", "target"]];
const VALUES: [&[&str]; 2] = [&["label", "labels"], &["score", "rating", "value", "target"]];
/// A sentence as a list of words, and a class for each.
pub(super) const WORDS: [&[&str]; 2] = [&["tokens"], &["words"]];
const TAGS: [&[&str]; 2] = [&["ner_tags", "labels", "tags"], &["label", "pos_tags", "upos"]];
/// What an encoder reads.
pub(super) const TEXTS: [&[&str]; 2] = [&["text"], &["sentence", "review", "document", "content", "comment", "tweet"]];
pub(super) const TEXT_PAIRS: [[&str; 2]; 7] = [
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
    Aligned(AlignedColumns),
    Inputs(InputColumns),
    Related(Vec<String>),
    Tokens {
        label: Option<Label>,
    },
    Tagged {
        words: String,
        tags: String,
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
        label: Label,
    },
}

/// The column of a sample's class, or of its value.
#[derive(PartialEq)]
pub(super) struct Label {
    column: String,
    is_value: bool,
}

impl Columns {
    /// Opens a file, and chooses by its first row.
    pub fn open<'a>(
        source: &'a Source,
        purpose: Purpose,
        options: &DataOptions,
        task: Task,
    ) -> Result<(Reader<'a>, Self)> {
        let choose = |first: &Record| Self::choose(&Fields::new(first, &options.ignored_columns), options, task);
        let are_columns =
            |names: &[&str]| choose(&names.iter().map(|&name| (name.to_owned(), "[]".into())).collect()).is_ok();
        let has_lists = matches!(task, Task::TokenClassification { .. });
        let lines_are_rows = options.rows == Some(RowKind::Prompts) && !task.writes_text();
        let reader = Reader::open(source, Wanted { purpose, are_columns: &are_columns, has_lists, lines_are_rows })?;
        let columns = reader.columns(choose)?;
        let columns = if reader.is_prose() && matches!(columns, Self::Text(_)) { Self::Paragraphs } else { columns };
        Ok((reader, columns))
    }

    fn choose(first: &Fields<'_>, options: &DataOptions, task: Task) -> RowResult<Self> {
        if options.rows == Some(RowKind::Prompts)
            && let Some(inputs) = InputColumns::choose(first, options, task)?
        {
            return Ok(Self::Inputs(inputs));
        }
        if let Some(kind) = options.rows {
            return AlignedColumns::choose(first, options, kind).map(Self::Aligned);
        }
        let label = match task {
            Task::Embedding => return related::columns(first, options).map(Self::Related),
            Task::TokenClassification { .. }
                if first.find("input_ids").is_none() || !options.text_columns.is_empty() =>
            {
                return Self::of_words(first, options);
            }
            Task::TokenClassification { .. } if options.label_column.is_some() => {
                return Err(
                    "beside `input_ids`, the tokens' classes are in `labels`: leave --label-column out".to_owned()
                );
            }
            Task::Classification { .. } | Task::Regression => {
                let usual = if task == Task::Regression { VALUES } else { LABELS };
                let label = pick(first, options.label_column.as_deref(), usual, None, "--label-column")?;
                Some(label.ok_or_else(|| format!("{}: name that of the labels with --label-column", first.listing()))?)
            }
            _ => None,
        };
        let labelled_by = |column: &str| Label { column: column.to_owned(), is_value: task == Task::Regression };
        let mut texts = named_texts(first, options)?;
        if texts.is_empty() && !options.names_a_pair() && first.take("input_ids").is_some() {
            let order = (task == Task::PreTraining).then_some("next_sentence_label");
            return Ok(Self::Tokens { label: label.or(order).map(labelled_by) });
        }
        if texts.is_empty() && task.writes_text() {
            return Self::of_a_language_model(first, options);
        }
        if texts.is_empty() {
            let is_there = |pair: &&[&str; 2]| label.is_some() && pair.iter().all(|name| first.find(name).is_some());
            texts = match TEXT_PAIRS.iter().find(is_there) {
                Some(pair) => pair.map(str::to_owned).to_vec(),
                None => pick(first, None, TEXTS, label, "--text-column")?.map(str::to_owned).into_iter().collect(),
            };
        }
        match (label, texts.first()) {
            (_, None) => Err(format!("{}: name that of the text with --text-column", first.listing())),
            (Some(label), _) if texts.iter().any(|text| text == label) => {
                Err(format!("--text-column and --label-column both name `{label}`"))
            }
            (Some(label), _) => Ok(Self::Labelled { texts, label: labelled_by(label) }),
            (None, Some(text)) => Ok(Self::Text(text.clone())),
        }
    }

    fn of_words(first: &Fields<'_>, options: &DataOptions) -> RowResult<Self> {
        let words = pick(first, options.text_columns.first().map(String::as_str), WORDS, None, "--text-column")?;
        match words.zip(pick(first, options.label_column.as_deref(), TAGS, words, "--label-column")?) {
            Some((words, tags)) => Ok(Self::Tagged { words: words.to_owned(), tags: tags.to_owned() }),
            None => Err(format!(
                "{}: name a list of words with --text-column, and the list of their classes with --label-column",
                first.listing()
            )),
        }
    }

    fn of_a_language_model(first: &Fields<'_>, options: &DataOptions) -> RowResult<Self> {
        let named = options.names_a_pair();
        if !named && let Some(chat) = CHATS.into_iter().find(|name| is_a_chat(first, name)) {
            return Ok(Self::Messages(chat));
        }
        let (named_prompt, named_response) = (options.prompt_column.as_deref(), options.response_column.as_deref());
        let response = pick(first, named_response, RESPONSES, named_prompt, "--response-column")?;
        let prompt = match response {
            Some(name) => {
                // Anywhere else, `source` says where the row came from.
                let source = first.find("source").filter(|_| name.to_lowercase().starts_with("target"));
                pick(first, named_prompt, PROMPTS, response, "--prompt-column")?.or(source.map(|(name, _)| name))
            }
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
            _ if !named && first.find("text").is_some() => Ok(Self::Text("text".to_owned())),
            _ if !named && first.find(CHATS[0]).is_some() => Ok(Self::Messages(CHATS[0])),
            _ if !named && ["chosen", "completions"].iter().any(|name| first.find(name).is_some()) => Err(format!(
                "{}: these are rows for another --objective than sft. To learn one answer, name it with --response-column",
                first.listing()
            )),
            _ => Err(format!(
                "{}: name the two to train on with --prompt-column and --response-column, or one with \
                 --text-column, or give each row `messages`, `text` or `input_ids`",
                first.listing()
            )),
        }
    }

    /// The samples that make one row of a step, unless each sample is one. 0 stands for a prompt.
    pub fn samples_a_row(&self, kind: Option<RowKind>) -> Option<usize> {
        match self {
            Self::Aligned(columns) => Some(columns.samples_a_row(kind)),
            Self::Related(columns) => Some(columns.len()),
            _ => None,
        }
    }

    /// The row's class or value, if the columns have one.
    fn label(&self, fields: &Fields<'_>) -> RowResult<Option<classes::Answer>> {
        let (Self::Tokens { label: Some(label) } | Self::Labelled { label, .. }) = self else { return Ok(None) };
        let read = if label.is_value { classes::value } else { classes::label };
        let own = fields.require(&label.column)?.cloned().unwrap_or("".into());
        Ok(Some(classes::Answer {
            label: read(&label.column, &own)?,
            name: value::class_name(&own).map(str::to_owned),
        }))
    }

    /// All classes that the row names.
    pub fn classes(&self, fields: &Fields<'_>) -> RowResult<Vec<String>> {
        let column = match self {
            Self::Tagged { tags, .. } => tags,
            Self::Tokens { label: None } => "labels",
            _ => return Ok(Vec::from_iter(self.label(fields)?.map(|answer| answer.label))),
        };
        let tags = fields
            .require(column)?
            .map(|tags| classes::tags(column, tags, matches!(self, Self::Tagged { .. })))
            .transpose()?;
        Ok(tags.into_iter().flatten().flatten().collect())
    }

    pub fn read(&self, record: &Record, options: &DataOptions) -> RowResult<Row> {
        let fields = Fields::new(record, &options.ignored_columns);
        let (row, learned) = match self {
            Self::Aligned(columns) => return Ok(columns.read(record, options)?.map_or(Row::Incomplete, Row::Aligned)),
            Self::Inputs(columns) => return columns.read(&fields),
            Self::Related(columns) => return related::read(columns, &fields),
            Self::Tokens { label } => {
                let is_the_class = |name: &str| label.as_ref().is_some_and(|label| same(&label.column, name));
                let column = |name: &str| fields.take(name).filter(|_| !is_the_class(name));
                let input_ids = fields.require("input_ids")?.ok_or("`input_ids` is null: remove the row")?;
                (Some(Row::Tokens(Tokens::parse(input_ids, self.label(&fields)?, column)?)), Learned::Tokens)
            }
            Self::Tagged { words, tags } => {
                let lists = fields.require(words)?.zip(fields.require(tags)?);
                // Datasets often have several kinds of tag for the same words.
                while fields.take_any(&["pos_tags", "chunk_tags", "langs", "spans"]).is_some() {}
                (lists.map(|(own, of_own)| tagged((words, own), (tags, of_own))).transpose()?, Learned::Class)
            }
            Self::Text(column) => (fields.text(column)?.map(Row::Text), Learned::Text),
            Self::Paragraphs => (fields.text("text")?.map(Row::Paragraph), Learned::Text),
            Self::Labelled { texts, .. } => {
                let texts = texts.iter().map(|column| fields.text(column)).collect::<RowResult<Vec<_>>>()?;
                let label = self.label(&fields)?.unwrap_or_default();
                // Datasets often spell the class out beside its number.
                fields.take_any(&["label_text", "label_name"]);
                let has_text = texts.iter().any(Option::is_some);
                let texts = texts.into_iter().map(Option::unwrap_or_default).collect();
                (has_text.then_some(Row::Labelled { texts, label }), Learned::Class)
            }
            Self::Messages(column) => {
                let chat = fields.require(column)?.map(|messages| Chat::parse(column, messages, fields.ignored));
                (with_the_rest(chat.transpose()?, &fields)?, Learned::Answers)
            }
            Self::Pair { prompt, response, with_context } => {
                (with_the_rest(pair(&fields, prompt, response, *with_context)?, &fields)?, Learned::Answers)
            }
        };
        let texts: Vec<&str> = match &row {
            Some(Row::Chat(chat)) => chat.messages.iter().map(Message::text).collect(),
            Some(Row::Text(text)) => vec![text],
            Some(Row::Labelled { texts, .. }) => texts.iter().map(String::as_str).collect(),
            _ => Vec::new(),
        };
        let named = options.prompt_column.iter().chain(&options.response_column).chain(&options.text_columns);
        fields.check_the_rest(learned, &texts, &named.map(String::as_str).collect::<Vec<_>>())?;
        Ok(row.unwrap_or(Row::Incomplete))
    }
}

fn tagged((words_column, words): (&str, &Value), (tags_column, tags): (&str, &Value)) -> RowResult<Row> {
    let words: Vec<String> = items(words_column, words, "words")?
        .iter()
        .map(|word| value::text(words_column, word))
        .collect::<RowResult<_>>()?;
    let tags = classes::tags(tags_column, tags, true)?;
    if words.len() != tags.len() {
        return Err(format!(
            "`{tags_column}` has {} entries and `{words_column}` {}: they must match",
            tags.len(),
            words.len()
        ));
    }
    let all: Vec<_> = words.into_iter().zip(tags).filter(|(word, _)| !word.trim().is_empty()).collect();
    Ok(if all.is_empty() { Row::Incomplete } else { Row::Tagged(all) })
}

/// `None` if the row lacks one of the two.
pub(super) fn pair(fields: &Fields<'_>, prompt: &str, response: &str, with_context: bool) -> RowResult<Option<Chat>> {
    let (mut question, answer) = (fields.require(prompt)?.cloned(), fields.require(response)?);
    // A first row without its `instruction` would otherwise make every row's `input` the prompt.
    if with_context
        && PROMPTS[1].iter().any(|name| same(name, prompt))
        && let Some((name, _)) = fields.take_any(PROMPTS[0])
    {
        return Err(format!(
            "the row has `{name}`, which the first row lacks: fill that one in, or use --prompt-column"
        ));
    }
    while with_context && let Some((name, context)) = fields.take_any(&CONTEXTS) {
        let before = question.map(|question| Ok::<_, String>(value::text(prompt, &question)? + "\n\n")).transpose()?;
        question = Some((before.unwrap_or_default() + &value::text(name, context)?).into());
    }
    let (reasoning, history) = (fields.take_any(&REASONING), fields.take_any(&["history"]));
    let (Some(question), Some(answer)) = (question, answer) else { return Ok(None) };
    let mut chat = Chat::pair((prompt, &question), (response, answer), fields.ignored)?;
    if let Some(((name, reasoning), last)) = reasoning.zip(chat.messages.last_mut()) {
        last.add_reasoning(name, value::text(name, reasoning)?)?;
    }
    history.map_or(Ok(()), |(_, history)| chat.after(history, fields.ignored))?;
    Ok(Some(chat))
}

/// Adds the columns that may stand beside any chat.
pub(super) fn with_the_rest(chat: Option<Chat>, fields: &Fields<'_>) -> RowResult<Option<Row>> {
    let list = |names, what| fields.take_any(names).map_or(Ok(Vec::new()), |(name, value)| objects(name, value, what));
    let (mut tools, documents) = (list(&TOOLS[..], "tools")?, list(&["documents"], "documents")?);
    let (system, variables) = (fields.take_any(&SYSTEMS), fields.take_any(&[VARIABLES]));
    let Some(mut chat) = chat else { return Ok(None) };
    if let Some((name, system)) = system {
        let system = value::text(name, system)?;
        chat.default_system(&system);
        if !chat.messages[0].text().contains(system.trim()) {
            return Err(format!("`{name}` differs from the system message: keep one, or add --ignore-columns {name}"));
        }
    }
    if let Some((_, variables)) = variables {
        let Value::Object(variables) = unpacked(variables).into_owned() else {
            return Err(format!("`{VARIABLES}` must be an object, but it is {}", value::describe(variables)));
        };
        chat.variables = variables.into_iter().filter(|(_, value)| !value.is_null()).collect();
        check_variables(&chat.variables).map_err(|problem| format!("`{VARIABLES}` {problem}"))?;
    }
    if chat.is_padded {
        tools.iter_mut().for_each(value::remove_nulls);
    }
    Ok(Some(Row::Chat(Chat { tools, documents, ..chat })))
}

/// One object, or a list of them.
fn objects(column: &str, value: &Value, what: &str) -> RowResult<Vec<Value>> {
    let whole = unpacked(value);
    let objects = if whole.is_object() { vec![whole.into_owned()] } else { items(column, &whole, what)? };
    match objects.iter().find(|item| !item.is_object()) {
        Some(item) => Err(format!("`{column}` must be a list of objects, but it has {}", value::describe(item))),
        None => Ok(objects),
    }
}

/// Whether one row may hold objects under this name, as opposed to a file that holds its rows there.
pub(super) fn is_a_rows_list(name: &str) -> bool {
    let pairs = PROMPTS[0].iter().chain(RESPONSES[0]).chain(&["chosen", "rejected", "completions"]);
    pairs.chain(&CHATS).chain(&TOOLS).any(|known| same(name, known))
}

/// Whether a field of this name holds a part of a chat.
pub(super) fn is_a_rows_field(name: &str) -> bool {
    is_a_rows_list(name) || SYSTEMS.iter().any(|known| same(name, known))
}

impl fmt::Display for Columns {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Aligned(columns) => columns.fmt(f),
            Self::Inputs(columns) => columns.fmt(f),
            Self::Related(columns) => {
                write!(f, "`{}` as the anchor and `{}` as its positive", columns[0], columns[1])?;
                if columns.len() > 2 { write!(f, ", against {}", listed(columns[2..].iter())) } else { Ok(()) }
            }
            Self::Tokens { .. } => write!(f, "`input_ids`"),
            Self::Messages(column) => write!(f, "`{column}`"),
            Self::Pair { prompt, response, .. } => {
                write!(f, "`{prompt}` as the prompt and `{response}` as the response")
            }
            Self::Text(column) => write!(f, "`{column}`"),
            Self::Paragraphs => write!(f, "its paragraphs"),
            Self::Tagged { words, tags } => write!(f, "`{words}` as the words and `{tags}` as their classes"),
            Self::Labelled { texts, label: Label { column, is_value } } => {
                let kind = if *is_value { "value" } else { "class" };
                write!(f, "{} as the text and `{column}` as the {kind}", listed(texts.iter()))
            }
        }
    }
}

/// The column that the user `named`, or else the only one with a usual name that is not `taken`.
pub(super) fn pick<'a>(
    fields: &Fields<'a>,
    named: Option<&str>,
    usual: [&[&str]; 2],
    taken: Option<&str>,
    flag: &str,
) -> RowResult<Option<&'a str>> {
    if let Some(name) = named {
        return must_find(fields, name, flag).map(Some);
    }
    for names in usual {
        let mut found = fields
            .names()
            .filter(|key| names.iter().any(|name| same(key, name)) && !taken.is_some_and(|taken| same(key, taken)));
        match (found.next(), found.next()) {
            (Some(one), Some(other)) => return Err(format!("`{one}` or `{other}` could be meant: choose with {flag}")),
            (Some(one), None) => return Ok(Some(one)),
            (None, _) => {}
        }
    }
    Ok(None)
}

/// Those of `--text-column`, as the file spells them.
pub(super) fn named_texts(first: &Fields<'_>, options: &DataOptions) -> RowResult<Vec<String>> {
    options.text_columns.iter().map(|name| Ok(must_find(first, name, "--text-column")?.to_owned())).collect()
}

fn must_find<'a>(fields: &Fields<'a>, name: &str, flag: &str) -> RowResult<&'a str> {
    let (found, _) = fields.find(name).ok_or_else(|| format!("{flag} names `{name}`, but {}", fields.listing()))?;
    Ok(found)
}

/// A `conversation` may also be a transcript to summarise.
fn is_a_chat(fields: &Fields<'_>, name: &str) -> bool {
    let is_a_list =
        |value: &Value| unpacked(value).is_array() || value.as_str().is_some_and(|text| text.starts_with("[{"));
    fields.find(name).is_some_and(|(_, value)| if name == CHATS[0] { !value.is_null() } else { is_a_list(value) })
}
