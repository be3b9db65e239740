//! Conversations: from a row in OpenAI's, ShareGPT's or Alpaca's layout to text with the parts to learn.
//!
//! | Module | Its job |
//! | --- | --- |
//! | `message` | Reads one message |
//! | `template`, `tojson`, `python` | Render a chat as transformers does |
//! | `shape` | The ways in which templates expect the same chat |
//! | `trace` | Finds where a template puts each piece of a chat, and which it drops |
//! | `turns` | Finds how a template opens and ends an answer |
//! | `answers` | Finds the text to learn |
//! | `format` | Renders a chat as often as it takes to learn all of it |

mod answers;
mod format;
mod message;
mod python;
mod shape;
mod template;
mod tojson;
mod trace;
mod turns;

use serde_json::Value;

pub(super) use self::format::{ChatFormat, Lesson};
pub(super) use self::message::{Message, REASONING, SWITCHES};
pub(super) use self::template::{Templates, check_variables};
pub(super) use self::turns::Marks;
use super::value::{describe, items, remove_nulls, text, unpacked};
use super::{Record, RowResult};

/// A chat is rendered again for each of its answers, so its cost grows with the square of this.
const MAX_MESSAGES: usize = 2048;

/// A conversation. It has at least one message.
#[derive(Clone, Default)]
pub(super) struct Chat {
    pub messages: Vec<Message>,
    pub tools: Vec<Value>,
    pub documents: Vec<Value>,
    /// The row's own `chat_template_kwargs`.
    pub variables: Record,
    /// Whether the row had a prompt and a response as text, which may be formatted already.
    pub is_text_pair: bool,
    /// Whether it was exported from Arrow, which gives every object the keys of all others, as nulls.
    pub is_padded: bool,
}

impl Chat {
    pub fn of(messages: Vec<Message>) -> Self {
        Self { messages, ..Self::default() }
    }

    /// A question that waits for its answer.
    pub fn question(system: Option<&str>, text: &str) -> Self {
        let mut chat = Self::of(vec![Message::new("user", text)]);
        chat.default_system(system.unwrap_or_default());
        chat
    }

    /// Whether `value` is messages, or text that is meant for them.
    pub fn is_meant(value: &Value) -> bool {
        first_role(value).is_some()
    }

    /// The keys of a message that are `ignored` are left out.
    pub fn parse(column: &str, value: &Value, ignored: &[String]) -> RowResult<Self> {
        let mut given = if value.is_object() { vec![value.clone()] } else { items(column, value, "messages")? };
        if given.is_empty() {
            return Err(format!("`{column}` must be a list of messages, but it is empty"));
        }
        if given.len() > MAX_MESSAGES {
            return Err(format!("`{column}` has more than the limit of {MAX_MESSAGES} messages: split the chat"));
        }
        let is_padded =
            given.iter().any(|one| one["role"] != "assistant" && one.get("tool_calls") == Some(&Value::Null));
        given.iter_mut().filter(|_| is_padded).for_each(remove_nulls);
        let parse = |(given, number)| {
            Message::parse(given, ignored).map_err(|why| format!("message {number} of `{column}`: {why}"))
        };
        let mut messages = given.into_iter().zip(1..).map(parse).collect::<RowResult<Vec<_>>>()?;
        messages.dedup_by(|next, answer| {
            let is_one_turn = next.continues
                && next.reasoning.is_none()
                && (answer.role, answer.is_learned) == (next.role, next.is_learned);
            if is_one_turn {
                answer.calls.append(&mut next.calls);
                answer.others.append(&mut next.others);
            }
            is_one_turn
        });
        Ok(Self { is_padded, ..Self::of(messages) })
    }

    /// A prompt and its response, each as (column, value). A value is text or, as in TRL, messages.
    pub fn pair(prompt: (&str, &Value), response: (&str, &Value), ignored: &[String]) -> RowResult<Self> {
        let as_text = |role, (column, value)| RowResult::Ok(Self::of(vec![Message::new(role, &text(column, value)?)]));
        let asks_in_messages = first_role(prompt.1).is_some();
        // A model may also be asked to write a dialogue in JSON.
        let answers_in_messages = first_role(response.1)
            .is_some_and(|role| role == "assistant" || asks_in_messages || !response.1.is_string());
        let mut chat =
            if asks_in_messages { Self::parse(prompt.0, prompt.1, ignored)? } else { as_text("user", prompt)? };
        let parsed = first_role(response.1).map(|_| Self::parse(response.0, response.1, ignored));
        // The `chosen` of a preference pair is often the whole chat.
        if let Some(Ok(whole)) = &parsed
            && let Some(end) = whole.end_of(&chat)
        {
            let mut whole = whole.clone();
            whole.messages[..end].iter_mut().for_each(|message| message.is_learned = false);
            return Ok(whole);
        }
        let (column, asks) = (response.0, |message: &Message| ["system", "user"].contains(&message.role));
        let response = parsed.filter(|_| answers_in_messages).unwrap_or_else(|| as_text("assistant", response))?;
        if chat.messages.last().is_some_and(|last| last.role == "user") && asks(&response.messages[0]) {
            return Err(format!("`{column}` begins with another question than `{}`: give only the answer", prompt.0));
        }
        chat.messages.iter_mut().for_each(|message| message.is_learned = false);
        chat.messages.extend(response.messages);
        Ok(Self { is_text_pair: !asks_in_messages && !answers_in_messages, ..chat })
    }

    /// The number of messages up to the end of `prompt`, if this chat has that in it.
    fn end_of(&self, prompt: &Self) -> Option<usize> {
        let is_same =
            |(one, other): (&Message, &Message)| (one.role, one.text().trim()) == (other.role, other.text().trim());
        let mut runs = self.messages.windows(prompt.messages.len());
        Some(runs.position(|run| run.iter().zip(&prompt.messages).all(is_same))? + prompt.messages.len())
    }

    /// Puts Alpaca's `history` first: earlier questions with their answers, or messages. Those answers are learned too.
    pub fn after(&mut self, history: &Value, ignored: &[String]) -> RowResult<()> {
        let turns = items("history", history, "[question, answer] pairs")?;
        let pair = |turn: &Value| match turn.as_array().map(Vec::as_slice) {
            Some([question, answer]) => Ok([
                Message::new("user", &text("history", question)?),
                Message::new("assistant", &text("history", answer)?),
            ]),
            _ => Err(format!("`history` must be a list of [question, answer] pairs, but it has {}", describe(turn))),
        };
        let earlier = match first_role(history) {
            Some(_) => Self::parse("history", history, ignored)?.messages,
            None => turns.iter().map(pair).collect::<RowResult<Vec<_>>>()?.concat(),
        };
        if earlier.len() + self.messages.len() > MAX_MESSAGES {
            return Err(format!("`history` has more than the limit of {MAX_MESSAGES} messages: split the chat"));
        }
        let first = usize::from(self.messages[0].role == "system");
        self.messages.splice(first..first, earlier);
        Ok(())
    }

    /// Puts a system prompt first, unless it is empty or the chat has its own.
    pub fn default_system(&mut self, system: &str) {
        match &mut self.messages[0] {
            _ if system.is_empty() => {}
            own if own.role != "system" => self.messages.insert(0, Message::new("system", system)),
            own if own.text().trim().is_empty() => own.content = Some(system.to_owned()),
            _ => {}
        }
    }

    /// The indices of the messages to learn.
    pub fn answers(&self) -> impl Iterator<Item = usize> {
        (0..self.messages.len()).filter(|&index| self.messages[index].is_learned)
    }

    /// Whether an answer to learn has neither text nor a call.
    pub fn has_empty_answer(&self) -> bool {
        let calls = |message: &Message| !message.calls.is_empty() || message.others.contains_key("function_calls");
        self.messages.iter().any(|message| message.is_learned && message.text().is_empty() && !calls(message))
    }

    /// The system prompt, question and answer, or else what the chat has besides, which only a template can write.
    pub fn exchange(&self) -> Result<(Option<&str>, &Message, &Message), &'static str> {
        let has = |what: fn(&Message) -> bool| self.messages.iter().any(what);
        let (system, rest) = match &self.messages[..] {
            _ if !self.tools.is_empty() => return Err("`tools`"),
            _ if !self.documents.is_empty() => return Err("`documents`"),
            _ if has(|message| !message.calls.is_empty()) => return Err("tool calls"),
            _ if has(|message| message.reasoning.as_ref().is_some_and(|text| !text.is_empty())) => {
                return Err("reasoning");
            }
            [system, rest @ ..] if ["system", "developer"].contains(&system.role) => (Some(system.text()), rest),
            rest => (None, rest),
        };
        match rest {
            [question, answer] if (question.role, answer.role) == ("user", "assistant") => {
                Ok((system, question, answer))
            }
            _ => Err("other turns"),
        }
    }
}

/// The first message's role, if `value` is messages, or text that is meant for them. It is "" if that is unknown.
fn first_role(value: &Value) -> Option<&'static str> {
    let whole = unpacked(value);
    match &*whole {
        Value::Array(items) => Message::role_of(&unpacked(items.first()?)),
        Value::Object(_) if value.is_object() => Message::role_of(value),
        // Messages that are cut short or misspelt must be refused, not learned as text.
        Value::String(text) => {
            let start: String = text.chars().filter(|c| !c.is_whitespace()).take(9).collect();
            ["[{\"role\":", "[{'role':"].contains(&start.as_str()).then_some("")
        }
        _ => None,
    }
}
