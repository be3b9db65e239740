//! What a row can be, whatever file it came from, and the checks on its values.

use serde_json::{Value, json};

use super::{Record, RowResult};

/// The label that PyTorch's cross-entropy skips.
const IGNORED: i64 = -100;
/// A chat is rendered once or twice for each of its answers, so its cost grows with the square of this.
const MAX_MESSAGES: usize = 2048;
const ROLES: [&str; 7] = ["system", "user", "assistant", "tool", "developer", "function", "ipython"];

pub(super) enum Row {
    Tokens(Tokens),
    Chat(Chat),
    Text(String),
}

/// A row that its author tokenised.
pub(super) struct Tokens {
    pub input_ids: Vec<u32>,
    pub labels: Option<Vec<Option<u32>>>,
    /// False for padding. As long as `input_ids`.
    pub attended: Vec<bool>,
    /// False for what is read but not learned. As long as `input_ids`.
    pub learned: Vec<bool>,
}

impl Tokens {
    pub fn parse<'a>(
        input_ids: &Value,
        labels: Option<&Value>,
        attention_mask: Option<&Value>,
        loss_masks: impl Iterator<Item = (&'a str, &'a Value)>,
    ) -> RowResult<Self> {
        let id = |value: &Value| u32::try_from(integer(value)?).ok();
        let label = |value: &Value| if integer(value)? == IGNORED { Some(None) } else { id(value).map(Some) };
        let flag = |value: &Value| value.as_bool().or_else(|| id(value).filter(|&bit| bit <= 1).map(|bit| bit == 1));

        let input_ids = list("input_ids", input_ids, "a token id", id)?;
        let labels = labels.map(|labels| list("labels", labels, "a token id or -100", label)).transpose()?;
        let length = input_ids.len();
        let mask = |name: &str, value: &Value| match list(name, value, "0 or 1", flag)? {
            mask if mask.len() == length => Ok(mask),
            mask => Err(format!("`{name}` has {} entries and `input_ids` {length}: they must match", mask.len())),
        };
        let attended = attention_mask.map_or(Ok(vec![true; length]), |value| mask("attention_mask", value))?;
        let mut learned = vec![true; length];
        for (name, value) in loss_masks {
            learned.iter_mut().zip(mask(name, value)?).for_each(|(learned, bit)| *learned &= bit);
        }
        Ok(Self { input_ids, labels, attended, learned })
    }
}

/// A conversation, in the form that chat templates take.
pub(super) struct Chat {
    /// Objects with a known `role`, and a string as their `content` unless they only call tools.
    pub messages: Vec<Value>,
    /// The indices of the messages to learn.
    pub answers: Vec<usize>,
    /// The tools on offer: a list, or null.
    pub tools: Value,
}

impl Chat {
    /// A question that waits for its answer.
    pub fn question(system: Option<&str>, text: &str) -> Self {
        let mut chat = Self { messages: vec![message("user", text)], answers: Vec::new(), tools: Value::Null };
        chat.default_system(system.unwrap_or_default());
        chat
    }

    pub fn parse(column: &str, value: &Value) -> RowResult<Self> {
        let Some(given) = value.as_array().filter(|given| !given.is_empty()) else {
            return Err(format!("`{column}` must be a list of messages, but it is {}", describe(value)));
        };
        if given.len() > MAX_MESSAGES {
            return Err(format!("`{column}` has more than the limit of {MAX_MESSAGES} messages: split the chat"));
        }
        let messages = (given.iter().zip(1..))
            .map(|(given, number)| parse_message(given).map_err(|why| format!("message {number} of `{column}`: {why}")))
            .collect::<RowResult<Vec<_>>>()?;
        // In OpenAI's format a weight of 0 marks an answer that is only there as context.
        let learned = |message: &Value| message["role"] == "assistant" && message["weight"].as_f64() != Some(0.0);
        let answers = (0..messages.len()).filter(|&index| learned(&messages[index])).collect();
        Ok(Self { messages, answers, tools: Value::Null })
    }

    /// A prompt and its response, each as (column, value). A value is text or, as in TRL, a list of messages.
    pub fn pair(prompt: (&str, &Value), response: (&str, &Value)) -> RowResult<Self> {
        let side = |role: &str, (column, value): (&str, &Value)| match value {
            Value::Array(items) if items.first().is_some_and(Value::is_object) => Self::parse(column, value),
            _ => Self::parse(column, &json!([message(role, &text(column, value)?)])),
        };
        let (mut chat, response) = (side("user", prompt)?, side("assistant", response)?);
        chat.answers = response.answers.iter().map(|index| index + chat.messages.len()).collect();
        chat.messages.extend(response.messages);
        Ok(chat)
    }

    /// Puts a system prompt first, unless it is empty or the chat has its own.
    pub fn default_system(&mut self, system: &str) {
        if !system.is_empty() && self.messages[0]["role"] != "system" {
            self.messages.insert(0, message("system", system));
            self.answers.iter_mut().for_each(|index| *index += 1);
        }
    }

    pub fn with_tools(mut self, tools: Option<&Value>) -> RowResult<Self> {
        match tools {
            Some(Value::Array(tools)) if !tools.is_empty() => self.tools = tools.clone().into(),
            Some(Value::Array(_)) | None => {}
            Some(other) => return Err(format!("`tools` must be a list, but it is {}", describe(other))),
        }
        Ok(self)
    }

    pub fn calls_tools(&self) -> bool {
        self.messages.iter().any(|message| message["tool_calls"].as_array().is_some_and(|calls| !calls.is_empty()))
    }

    /// The system prompt, question and answer, if the chat is no more than that and learns the answer.
    pub fn exchange(&self) -> Option<(Option<&str>, &str, &str)> {
        let content = |index: usize, role: &str| {
            self.messages.get(index).filter(|message| message["role"] == role)?["content"].as_str()
        };
        let system = content(0, "system");
        let first = usize::from(system.is_some());
        let simple = self.messages.len() == first + 2 && self.answers == [first + 1] && !self.calls_tools();
        simple.then_some((system, content(first, "user")?, content(first + 1, "assistant")?))
    }
}

pub(super) fn message(role: &str, content: &str) -> Value {
    json!({"role": role, "content": content})
}

fn parse_message(given: &Value) -> RowResult<Value> {
    let Some(given) = given.as_object() else {
        return Err(format!("it must be an object with `role` and `content`, but it is {}", describe(given)));
    };
    // transformers drops nulls too: a template would print them as "None".
    let mut message: Record = given
        .iter()
        .filter(|(_, value)| !value.is_null())
        .map(|(key, value)| (key.to_lowercase(), value.clone()))
        .collect();
    let role = message.get("role").ok_or("it needs a `role` and a `content`")?;
    let Some(role) =
        ROLES.into_iter().find(|known| role.as_str().is_some_and(|role| role.trim().eq_ignore_ascii_case(known)))
    else {
        return Err(format!("its `role` is {}: use system, user, assistant or tool", describe(role)));
    };
    message["role"] = role.into();
    match message.get("content") {
        Some(Value::Array(parts)) => {
            let texts: Option<String> = parts.iter().map(|part| part["text"].as_str()).collect();
            message["content"] = texts.ok_or("its `content` has a part that is not text")?.into();
        }
        Some(content) => message["content"] = text("content", content)?.into(),
        None if message.contains_key("tool_calls") => {}
        None => return Err("it has no `content`".to_owned()),
    }
    Ok(message.into())
}

/// A column's text. A number or a boolean, such as the answer to a sum, is taken as JSON writes it.
pub(super) fn text(column: &str, value: &Value) -> RowResult<String> {
    match value {
        Value::String(text) => Ok(text.clone()),
        Value::Number(_) | Value::Bool(_) => Ok(value.to_string()),
        _ => Err(format!("`{column}` must be text, but it is {}", describe(value))),
    }
}

/// Also takes `7.0`, which is how a list of ids looks after a trip through a float array.
fn integer(value: &Value) -> Option<i64> {
    value.as_f64().filter(|number| number.fract() == 0.0).map(|number| number as i64)
}

fn list<T>(column: &str, value: &Value, expected: &str, parse: impl Fn(&Value) -> Option<T>) -> RowResult<Vec<T>> {
    let items = value.as_array().ok_or_else(|| format!("`{column}` must be a list, but it is {}", describe(value)))?;
    let wrong = |index, item| format!("`{column}[{index}]` must be {expected}, but it is {}", describe(item));
    items.iter().enumerate().map(|(index, item)| parse(item).ok_or_else(|| wrong(index, item))).collect()
}

/// A value for an error message, which must stay short.
fn describe(value: &Value) -> String {
    match value {
        Value::Array(items) if items.is_empty() => "empty".to_owned(),
        Value::Array(_) => "a list".to_owned(),
        Value::Object(_) => "an object".to_owned(),
        Value::String(text) if text.len() > 40 => "a string".to_owned(),
        _ => value.to_string(),
    }
}
