//! Conversations in OpenAI's, ShareGPT's and Alpaca's layouts, brought into the form that chat templates take.

use serde_json::{Value, json};

use super::row::{describe, text, unpacked};
use super::{Record, RowResult};

/// A chat is rendered once or twice for each of its answers, so its cost grows with the square of this.
const MAX_MESSAGES: usize = 2048;
/// Each name that a role has in data, and its name in templates.
const ROLES: [(&str, &str); 15] = [
    ("system", "system"),
    ("developer", "developer"),
    ("user", "user"),
    ("human", "user"),
    ("assistant", "assistant"),
    ("gpt", "assistant"),
    ("chatgpt", "assistant"),
    ("model", "assistant"),
    ("bot", "assistant"),
    (CALL, "assistant"),
    ("tool", "tool"),
    ("observation", "tool"),
    ("function_response", "tool"),
    ("function", "function"),
    ("ipython", "ipython"),
];
/// ShareGPT's role for a message whose text is a tool call, and the key of OpenAI's older form of one.
const CALL: &str = "function_call";
/// The keys under which an answer's reasoning is kept apart from its content.
pub(super) const REASONING: [&str; 3] = ["reasoning_content", "thinking", "reasoning"];

/// A conversation, in the form that chat templates take.
pub(super) struct Chat {
    /// Objects with a known `role`, and a string as their `content`.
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
        let value = unpacked(value);
        let Some(given) = value.as_array().filter(|given| !given.is_empty()) else {
            return Err(format!("`{column}` must be a list of messages, but it is {}", describe(&value)));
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

    /// Puts Alpaca's `history`, earlier questions with their answers, first. Those answers are learned too.
    pub fn after(self, history: &Value) -> RowResult<Self> {
        let turns = serde_json::from_value::<Vec<[String; 2]>>(unpacked(history).into_owned())
            .map_err(|_| "`history` must be a list of [question, answer] pairs")?;
        if turns.is_empty() {
            return Ok(self);
        }
        let earlier =
            turns.iter().flat_map(|[question, answer]| [message("user", question), message("assistant", answer)]);
        Self::parse("history", &earlier.chain(self.messages).collect())
    }

    /// Puts a system prompt first, unless it is empty or the chat has its own.
    pub fn default_system(&mut self, system: &str) {
        if !system.is_empty() && self.messages[0]["role"] != "system" {
            self.messages.insert(0, message("system", system));
            self.answers.iter_mut().for_each(|index| *index += 1);
        }
    }

    pub fn with_tools(mut self, tools: Option<&Value>) -> RowResult<Self> {
        match tools.map(unpacked).as_deref() {
            Some(Value::Array(tools)) if !tools.is_empty() => self.tools = tools.clone().into(),
            Some(Value::Array(_)) | None => {}
            Some(other) => return Err(format!("`tools` must be a list, but it is {}", describe(other))),
        }
        Ok(self)
    }

    pub fn calls_tools(&self) -> bool {
        self.messages.iter().any(|message| message["tool_calls"].as_array().is_some_and(|calls| !calls.is_empty()))
    }

    /// Whether an answer to learn has neither text nor a call.
    pub fn has_empty_answer(&self) -> bool {
        let is_empty = |message: &Value| message["content"] == "" && message["tool_calls"].is_null();
        self.answers.iter().any(|&index| is_empty(&self.messages[index]))
    }

    pub fn has_reasoning(&self) -> bool {
        self.messages.iter().any(|message| reasoning(message).is_some())
    }

    /// Gives each message's reasoning the key that the template reads.
    pub fn name_reasoning(&mut self, key: &str) {
        for message in &mut self.messages {
            if let Some(reasoning) = reasoning(message).filter(|_| message[key].is_null()) {
                message[key] = reasoning.into();
            }
        }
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

fn reasoning(message: &Value) -> Option<&str> {
    REASONING.into_iter().find_map(|key| message[key].as_str().filter(|text| !text.is_empty()))
}

fn parse_message(given: &Value) -> RowResult<Value> {
    let Some(given) = given.as_object() else {
        return Err(format!("it must be an object with `role` and `content`, but it is {}", describe(given)));
    };
    // transformers drops nulls too: a template would print them as "None".
    let mut message: Record = given
        .iter()
        .filter(|(_, value)| !value.is_null())
        .map(|(key, value)| (key.trim().to_lowercase(), value.clone()))
        .collect();
    for (sharegpt, key) in [("from", "role"), ("value", "content")] {
        if let Some(value) = message.shift_remove(sharegpt) {
            message.entry(key).or_insert(value);
        }
    }
    let role = message.get("role").ok_or("it needs a `role` and a `content`, or a `from` and a `value`")?;
    let is_named = |name: &str| role.as_str().is_some_and(|role| role.trim().eq_ignore_ascii_case(name));
    let Some((name, role)) = ROLES.into_iter().find(|(name, _)| is_named(name)) else {
        return Err(format!("its `role` is {}: use system, user, assistant or tool", describe(role)));
    };
    message["role"] = role.into();
    let keys = ["tool_calls", if name == CALL { "content" } else { CALL }];
    if let Some(calls) = keys.into_iter().find_map(|key| message.shift_remove(key)) {
        let calls = tool_calls(&calls)?;
        message.extend((!calls.is_empty()).then(|| ("tool_calls".to_owned(), calls.into())));
    }
    let content = match message.get("content") {
        Some(Value::Array(parts)) => {
            let texts: Option<String> = parts.iter().map(|part| part["text"].as_str()).collect();
            texts.ok_or("its `content` has a part that is not text")?
        }
        Some(content) => text("content", content)?,
        // Many templates take every message's content for a string.
        None if message.contains_key("tool_calls") => String::new(),
        None => return Err("it has no `content`".to_owned()),
    };
    message.insert("content".to_owned(), content.into());
    Ok(message.into())
}

/// One call or a list of them, each as `{"type": "function", "function": {"name": ..., "arguments": {...}}}`.
fn tool_calls(given: &Value) -> RowResult<Vec<Value>> {
    let call = |given: Value| {
        let mut call =
            if given["function"].is_object() { given } else { json!({"type": "function", "function": given}) };
        if !call["function"]["name"].is_string() {
            return Err("a tool call must be an object with `name` and `arguments`".to_owned());
        }
        // OpenAI's are JSON inside a string, which a template would quote a second time.
        if let Some(arguments) = call["function"].get_mut("arguments") {
            *arguments = unpacked(arguments).into_owned();
        }
        Ok(call)
    };
    match unpacked(given).into_owned() {
        Value::Array(calls) => calls.into_iter().map(call).collect(),
        one => call(one).map(|call| vec![call]),
    }
}
