//! The rows of preference training and of GRPO, in TRL's formats: which columns they have, and what those hold.

use std::fmt;

use serde_json::Value;

use super::chat::{Chat, Message};
use super::columns::{CHATS, CONTEXTS, PROMPTS, RESPONSES, pair, pick, with_the_rest};
use super::fields::{Fields, Learned, same};
use super::row::Row;
use super::{DataOptions, Record, RowResult, value};

const CHOSEN: [&[&str]; 2] = [&["chosen"], &["chosen_response", "response_chosen", "preferred"]];
const REJECTED: [&[&str]; 2] = [&["rejected"], &["rejected_response", "response_rejected", "dispreferred"]];
const LABELS: [&[&str]; 2] = [&["label"], &["kto_tag", "desirable"]];

/// What an objective needs of a row.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum RowKind {
    /// A chosen and a rejected answer to one prompt.
    Pairs,
    /// The same as two whole texts, to be scored.
    WholePairs,
    /// An answer that is desirable or not. A pair gives one of each.
    Labelled,
    /// A prompt, perhaps with completions and their rewards.
    Rewarded,
    /// A prompt, whatever else the row has.
    Prompts,
}

#[derive(PartialEq)]
pub(super) enum AlignedColumns {
    Pair {
        prompt: Option<String>,
        sides: [String; 2],
    },
    /// If the prompt's column is the answer's, that is a chat's last message.
    Labelled {
        prompt: String,
        answer: String,
        label: String,
    },
    /// With the number of completions, which every row must have.
    Rewarded {
        prompt: String,
        count: usize,
    },
    Prompt(String),
}

pub(super) enum AlignedRow {
    /// Each with its label, its margin or its reward.
    Answers(Vec<(Chat, Option<f32>)>),
    /// A pair whose prompt is what its texts begin with.
    Texts([(String, Option<f32>); 2]),
    /// With the row's columns, as JSON.
    Prompt(Chat, String),
}

impl AlignedColumns {
    pub fn choose(first: &Fields<'_>, options: &DataOptions, kind: RowKind) -> RowResult<Self> {
        let usual = |names| pick(first, None, names, None, "--ignore-columns").map(|found| found.map(str::to_owned));
        let prompt =
            pick(first, options.prompt_column.as_deref(), PROMPTS, None, "--prompt-column")?.map(str::to_owned);
        let lacks = |needs: &str| format!("{}, but this objective needs {needs}", first.listing());
        let chat = CHATS.iter().find_map(|name| first.find(name)).map(|(name, _)| name.to_owned());
        if matches!(kind, RowKind::Rewarded | RowKind::Prompts) {
            let prompt = prompt
                .or(chat)
                .ok_or_else(|| format!("{}: name that of the prompts with --prompt-column", first.listing()))?;
            return Ok(match first.find("completions").filter(|_| kind == RowKind::Rewarded) {
                Some((name, all)) => Self::Rewarded { prompt, count: value::items(name, all, "completions")?.len() },
                None => Self::Prompt(prompt),
            });
        }
        if let (Some(chosen), Some(rejected)) = (usual(CHOSEN)?, usual(REJECTED)?) {
            // ShareGPT's pairs have one message for each side, which answers the conversation.
            let is_message = first.find(&chosen).is_some_and(|(_, own)| value::unpacked(own).is_object());
            return Ok(Self::Pair { prompt: prompt.or(chat.filter(|_| is_message)), sides: [chosen, rejected] });
        }
        if kind != RowKind::Labelled {
            return Err(lacks("`chosen` and `rejected`, with or without a `prompt`"));
        }
        let answer =
            pick(first, options.response_column.as_deref(), RESPONSES, prompt.as_deref(), "--response-column")?;
        match (prompt, answer, pick(first, options.label_column.as_deref(), LABELS, None, "--label-column")?) {
            (Some(prompt), Some(answer), Some(label)) => {
                Ok(Self::Labelled { prompt, answer: answer.to_owned(), label: label.to_owned() })
            }
            (None, None, Some(label)) if let Some(chat) = chat => {
                Ok(Self::Labelled { prompt: chat.clone(), answer: chat, label: label.to_owned() })
            }
            _ => Err(lacks("`prompt`, `completion` and `label`, or `chosen` and `rejected`")),
        }
    }

    /// The samples that make one row of a step. 0 stands for a prompt that has yet to be completed.
    pub fn samples_a_row(&self, kind: Option<RowKind>) -> usize {
        match self {
            Self::Pair { .. } if kind != Some(RowKind::Labelled) => 2,
            Self::Pair { .. } | Self::Labelled { .. } => 1,
            Self::Rewarded { count, .. } => *count,
            Self::Prompt(_) => 0,
        }
    }

    /// `None` if a text that the row needs is null.
    pub fn read(&self, record: &Record, options: &DataOptions) -> RowResult<Option<AlignedRow>> {
        let (fields, with_context) = (Fields::new(record, &options.ignored_columns), options.prompt_column.is_none());
        // Each answer takes the columns beside it afresh.
        let chat_of =
            |fields: &Fields, prompt: &str, answer: &str| chat(pair(fields, prompt, answer, with_context)?, fields);
        let row = match self {
            Self::Prompt(column) => return prompt(record, &fields, column, options),
            Self::Pair { prompt, sides } => {
                let margin = fields.take("margin");
                if margin.is_some() && options.rows != Some(RowKind::WholePairs) {
                    return Err("only --objective reward reads `margin`: add --ignore-columns margin".to_owned());
                }
                let values = match options.rows {
                    Some(RowKind::Labelled) => [Some(1.0), Some(0.0)],
                    _ => [margin.map(|margin| number("margin", margin)).transpose()?, None],
                };
                let (again, rejected) = (Fields::new(record, &options.ignored_columns), fields.require(&sides[1])?);
                match (prompt, fields.require(&sides[0])?.zip(rejected)) {
                    (_, None) => None,
                    (Some(prompt), _) => {
                        let both = chat_of(&fields, prompt, &sides[0])?.zip(chat_of(&again, prompt, &sides[1])?);
                        both.map(|(chosen, rejected)| {
                            let mut both = [chosen, rejected];
                            read_shared_turns(&mut both);
                            AlignedRow::Answers(both.into_iter().zip(values).collect())
                        })
                    }
                    (None, Some(both)) if Chat::is_meant(both.0) || Chat::is_meant(both.1) => {
                        let parse = |side: usize, value| Chat::parse(&sides[side], value, fields.ignored);
                        let mut both = [parse(0, both.0)?, parse(1, both.1)?];
                        if !read_shared_turns(&mut both) && options.rows != Some(RowKind::WholePairs) {
                            return Err(
                                "the two chats begin differently, so they answer no common prompt. If a column \
                                        has it, name that with --prompt-column"
                                    .to_owned(),
                            );
                        }
                        let [chosen, rejected] = both;
                        let both = [chat(Some(chosen), &fields)?, chat(Some(rejected), &again)?];
                        Some(AlignedRow::Answers(both.into_iter().flatten().zip(values).collect()))
                    }
                    (None, Some(both)) => Some(AlignedRow::Texts([
                        (value::text(&sides[0], both.0)?, values[0]),
                        (value::text(&sides[1], both.1)?, values[1]),
                    ])),
                }
            }
            Self::Labelled { prompt, answer, label } => {
                let own = fields.require(label)?.unwrap_or(&Value::Null);
                let wrong = || {
                    format!(
                        "`{label}` must be true for a desirable answer and false for another, but it is {}",
                        value::describe(own)
                    )
                };
                let is_desirable = value::flag(own).ok_or_else(wrong)?;
                let whole = || {
                    let own =
                        fields.require(prompt)?.map(|all| Chat::parse(prompt, all, fields.ignored)).transpose()?;
                    chat(
                        own.map(|mut own| {
                            own.messages.iter_mut().rev().skip(1).for_each(|message| message.is_learned = false);
                            own
                        }),
                        &fields,
                    )
                };
                (if prompt == answer { whole() } else { chat_of(&fields, prompt, answer) })?
                    .map(|chat| AlignedRow::Answers(vec![(chat, Some(is_desirable.into()))]))
            }
            Self::Rewarded { prompt, count } => {
                let list = |name| value::items(name, fields.require(name)?.unwrap_or(&Value::Null), name);
                // A completion that is text stays text, even if it spells a list.
                let (completions, rewards) = (fields.require("completions")?.map(value::unpacked), list("rewards")?);
                let completions = completions.and_then(|all| all.as_array().cloned()).unwrap_or_default();
                if [completions.len(), rewards.len()] != [*count; 2] || *count < 2 {
                    return Err(format!(
                        "the row has {} `completions` and {} `rewards`, and every row needs as many of each as the first, at least 2",
                        completions.len(),
                        rewards.len()
                    ));
                }
                // For the sake of the columns that this marks as used.
                chat(pair(&fields, prompt, "rewards", with_context).unwrap_or_default(), &fields)?;
                let answer = |(completion, reward): (Value, Value)| {
                    let mut own = record.clone();
                    own.insert("completions".to_owned(), completion);
                    let (reward, chat) = (
                        number("rewards", &reward)?,
                        chat_of(&Fields::new(&own, fields.ignored), prompt, "completions")?,
                    );
                    Ok(chat.map(|chat| (chat, Some(reward))))
                };
                completions
                    .into_iter()
                    .zip(rewards)
                    .map(answer)
                    .collect::<RowResult<Option<_>>>()?
                    .map(AlignedRow::Answers)
            }
        };
        let texts: Vec<&str> = match &row {
            Some(AlignedRow::Answers(all)) => {
                all.iter().flat_map(|(chat, _)| &chat.messages).map(Message::text).collect()
            }
            Some(AlignedRow::Texts(both)) => both.iter().map(|(text, _)| text.as_str()).collect(),
            _ => return Ok(None),
        };
        // Datasets of pairs often repeat the chosen chat for supervised training.
        if matches!(self, Self::Pair { sides, .. } if fields.find(CHATS[0]).map(|own| own.1) == fields.find(&sides[0]).map(|own| own.1))
        {
            fields.take(CHATS[0]);
        }
        fields.check_the_rest(Learned::Class, &texts, &[]).map(|()| row)
    }
}

fn chat(chat: Option<Chat>, fields: &Fields<'_>) -> RowResult<Option<Chat>> {
    Ok(with_the_rest(chat, fields)?.and_then(|row| if let Row::Chat(chat) = row { Some(chat) } else { None }))
}

fn number(column: &str, own: &Value) -> RowResult<f32> {
    let number = value::text(column, own).ok().and_then(|text| text.trim().parse::<f32>().ok());
    number
        .filter(|number| number.is_finite())
        .ok_or_else(|| format!("`{column}` must hold numbers, but it has {}", value::describe(own)))
}

/// Makes the turns that the two chats begin with in common their prompt. Returns whether there are any.
fn read_shared_turns(both: &mut [Chat; 2]) -> bool {
    let is_same = |(one, other): &(&Message, &Message)| {
        (one.role, &one.content, &one.reasoning) == (other.role, &other.content, &other.reasoning)
            && one.calls.iter().map(|call| &call.object).eq(other.calls.iter().map(|call| &call.object))
    };
    let [chosen, rejected] = both.each_ref().map(|chat| &chat.messages[..chat.messages.len() - 1]);
    let shared = chosen.iter().zip(rejected).take_while(is_same).count();
    both.iter_mut().flat_map(|chat| &mut chat.messages[..shared]).for_each(|message| message.is_learned = false);
    shared > 0
}

/// All of the row's columns are for the rewards, also ignored ones, with the whole prompt under `prompt`. An answer that ends
/// `messages` becomes its `answer`. A row that is only answered stays as it is.
fn prompt(record: &Record, fields: &Fields<'_>, column: &str, options: &DataOptions) -> RowResult<Option<AlignedRow>> {
    let Some(given) = fields.require(column)? else { return Ok(None) };
    let mut added = Record::new();
    let asked = if Chat::is_meant(given) {
        let (mut chat, mut messages) =
            (Chat::parse(column, given, fields.ignored)?, value::unpacked(given).into_owned());
        if let Some(answer) = chat.messages.pop_if(|last| last.role == "assistant") {
            if !CHATS.iter().any(|name| same(name, column)) {
                return Err(format!(
                    "`{column}` ends with the assistant's message, and an answer that has begun cannot be continued: \
                     remove it or, if it is the right answer, call the column `messages`"
                ));
            }
            messages.as_array_mut().map(Vec::pop);
            added.extend(fields.find("answer").is_none().then(|| ("answer".to_owned(), answer.text().into())));
        }
        added.insert("prompt".to_owned(), messages);
        chat
    } else {
        let mut text = value::text(column, given)?;
        while options.prompt_column.is_none()
            && let Some((name, context)) = fields.take_any(&CONTEXTS)
        {
            text = format!("{text}\n\n{}", value::text(name, context)?);
        }
        added.insert("prompt".to_owned(), text.clone().into());
        Chat::question(None, &text)
    };
    if asked.messages.is_empty() {
        return Err(format!("`{column}` has no message to answer"));
    }
    fields.check_material()?;
    let row = record
        .clone()
        .into_iter()
        .chain(added.into_iter().filter(|_| options.rows != Some(RowKind::Prompts)))
        .collect();
    Ok(chat(Some(asked), fields)?.map(|chat| AlignedRow::Prompt(chat, Value::Object(row).to_string())))
}

impl fmt::Display for AlignedColumns {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Pair { prompt: Some(prompt), sides: [chosen, rejected] } => {
                write!(f, "`{chosen}` and `{rejected}` as the answers to `{prompt}`")
            }
            Self::Pair { sides: [chosen, rejected], .. } => {
                write!(f, "`{chosen}` and `{rejected}`, each with its prompt")
            }
            Self::Labelled { prompt, answer, label } if prompt == answer => {
                write!(f, "the last of `{answer}`, with its `{label}`")
            }
            Self::Labelled { prompt, answer, label } => {
                write!(f, "`{answer}` as the answer to `{prompt}`, with its `{label}`")
            }
            Self::Rewarded { prompt, count } => write!(f, "{count} `completions` of `{prompt}`, with their `rewards`"),
            Self::Prompt(prompt) => write!(f, "`{prompt}` as the prompt"),
        }
    }
}
