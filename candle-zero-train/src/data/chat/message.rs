//! One message, in any of the spellings that datasets have for it.

use serde_json::{Value, json};

use crate::data::fields::{is_among, same};
use crate::data::value::{describe, flag, is_blank, items, text, unpacked};
use crate::data::{Record, RowResult, listed};

/// Each name that a role has in data, and its name in templates.
const ROLES: [(&str, &str); 18] = [
    ("system", "system"),
    ("developer", "developer"),
    ("user", "user"),
    ("human", "user"),
    ("assistant", "assistant"),
    ("gpt", "assistant"),
    ("chatgpt", "assistant"),
    ("model", "assistant"),
    ("bot", "assistant"),
    (CALL_ROLES[0], "assistant"),
    (CALL_ROLES[1], "assistant"),
    ("tool", "tool"),
    ("observation", "tool"),
    ("function_response", "tool"),
    ("tool_response", "tool"),
    ("function", "function"),
    ("ipython", "ipython"),
    ("environment", "environment"),
];
/// The roles of a message whose text is a tool call, in ShareGPT's layout and in ms-swift's.
const CALL_ROLES: [&str; 2] = ["function_call", "tool_call"];
/// The keys under which an answer's reasoning is kept apart from its content.
pub(in crate::data) const REASONING: [&str; 3] = ["reasoning_content", "thinking", "reasoning"];
/// What datasets write under those keys to say whether or how hard the model was to think.
const EFFORTS: &str = "true false 0 1 on off yes no none enabled disabled auto minimal low medium high";
const TEXT_PARTS: &str = "text input_text output_text";
const MEDIA_PARTS: &str = "image image_url input_image audio input_audio video";
/// The keys with which trainers say whether an answer is learned, and the value that means yes.
pub(in crate::data) const SWITCHES: [(&str, bool); 8] = [
    ("weight", true),
    ("loss_mask", true),
    ("loss", true),
    ("loss_on", true),
    ("train", true),
    ("training", true),
    ("trainable", true),
    ("masked", false),
];

#[derive(Clone)]
pub(in crate::data) struct Message {
    pub role: &'static str,
    /// `None` only beside calls or reasoning.
    pub content: Option<String>,
    pub reasoning: Option<String>,
    pub calls: Vec<Call>,
    pub is_learned: bool,
    /// Whether it had one of the [`CALL_ROLES`], and so goes on from an answer right before it.
    pub continues: bool,
    /// All other keys, such as `name` and `tool_call_id`.
    pub others: Record,
}

#[derive(Clone)]
pub(in crate::data) struct Call {
    /// `{"type": "function", "function": {"name": ..., "arguments": {...}}}`.
    pub object: Value,
    /// The arguments, if they came as JSON inside a string, as OpenAI's do.
    pub typed_arguments: Option<String>,
}

impl Message {
    pub fn new(role: &'static str, content: &str) -> Self {
        let (content, is_learned) = (Some(content.to_owned()), role == "assistant");
        Self { role, content, reasoning: None, calls: Vec::new(), is_learned, continues: false, others: Record::new() }
    }

    pub fn text(&self) -> &str {
        self.content.as_deref().unwrap_or_default()
    }

    /// If `value` is meant for a message: its role, or "" if that is unknown.
    pub fn role_of(value: &Value) -> Option<&'static str> {
        let get = |names: &[&str]| {
            value.as_object()?.iter().find(|(key, _)| names.iter().any(|name| key.trim().eq_ignore_ascii_case(name)))
        };
        get(&["content", "value", "tool_calls"])?;
        let (key, role) = get(&["role", "from"])?;
        known_role(role).map(|(_, role)| role).or(key.eq_ignore_ascii_case("role").then_some(""))
    }

    pub fn parse(given: Value, ignored: &[String]) -> RowResult<Self> {
        let Value::Object(given) = given else {
            return Err(format!("it must be an object with `role` and `content`, but it is {}", describe(&given)));
        };
        // transformers drops nulls too: a template would print them as "None".
        let filled =
            given.into_iter().filter(|(key, value)| !value.is_null() && !ignored.iter().any(|name| same(name, key)));
        let mut others: Record = filled.map(|(key, value)| (key.trim().to_lowercase(), value)).collect();
        let mut take = |keys: &[&str]| keys.iter().find_map(|key| others.shift_remove(*key));

        let role = take(&["role", "from"]).ok_or("it needs a `role` and a `content`, or a `from` and a `value`")?;
        let Some((name, role)) = known_role(&role) else {
            return Err(format!("its `role` is {}: use system, user, assistant or tool", describe(&role)));
        };
        let mut message = Self { content: None, continues: CALL_ROLES.contains(&name), ..Self::new(role, "") };
        let mut content = take(&["content", "value"]);
        let in_content = content.take_if(|_| message.continues);
        for calls in [in_content, take(&["tool_calls"]), take(&["function_call"])].into_iter().flatten() {
            message.add_calls(&calls)?;
        }
        for key in REASONING {
            take(&[key]).map_or(Ok(()), |value| message.add_reasoning(key, text(key, &value)?))?;
        }
        for (key, yes) in SWITCHES {
            if let Some(value) = take(&[key]) {
                let neither =
                    || format!("its `{key}` is {}, but an answer is learned whole or not at all", describe(&value));
                message.is_learned &= flag(&value).ok_or_else(neither)? == yes;
            }
        }
        if role == "assistant" && take(&["tool_responses"]).is_some_and(|results| !is_blank(&results)) {
            return Err("its `tool_responses` would be learned as the assistant's own words: give each result as a \
                        message of the role `tool`, after the message that has the call"
                .into());
        }
        let is_a_result = !is_among(role, "system developer user assistant");
        match content {
            Some(Value::Array(parts)) if are_parts(&parts, is_a_result) => message.add_parts(&parts)?,
            // A result is often data.
            Some(data @ (Value::Array(_) | Value::Object(_))) if is_a_result && text("", &data).is_err() => {
                message.content = Some(super::tojson::dumps(&data)?)
            }
            Some(content) => message.content = Some(text("content", &content)?),
            // OLMo's template writes the calls from this key, in which they are text.
            None if others.contains_key("function_calls") => message.content = Some(String::new()),
            None if message.calls.is_empty() && message.reasoning.is_none() => return Err("it has no `content`".into()),
            None => {}
        }
        Ok(Self { others, ..message })
    }

    pub fn add_reasoning(&mut self, key: &str, reasoning: String) -> RowResult<()> {
        if is_among(&reasoning, EFFORTS) {
            return Err(format!(
                "its `{key}` is {reasoning:?}, which is a setting and no reasoning to learn: add --ignore-columns {key}"
            ));
        }
        match self.reasoning.as_ref().filter(|own| !own.is_empty()) {
            Some(own) if !reasoning.is_empty() && *own != reasoning => {
                return Err(format!("its `{key}` differs from its other reasoning: keep one"));
            }
            Some(_) => {}
            None => self.reasoning = Some(reasoning),
        }
        Ok(())
    }

    fn add_parts(&mut self, parts: &[Value]) -> RowResult<()> {
        let (mut content, mut reasoning) = (String::new(), String::new());
        for part in parts {
            let kind = part["type"].as_str().unwrap_or("text");
            let keys = ["text", "thinking", "reasoning", "content"];
            let words = part.as_str().or(keys.iter().find_map(|key| part[key].as_str()));
            match (kind, words) {
                (_, Some(words)) if is_among(kind, TEXT_PARTS) => content += words,
                ("thinking" | "reasoning", Some(words)) => reasoning += words,
                _ => return Err(format!("its `content` has a part that is not text, but {}", listed([kind].iter()))),
            }
            if let Some((key, _)) =
                SWITCHES.iter().find(|(key, yes)| !part[key].is_null() && flag(&part[key]) != Some(*yes))
            {
                return Err(format!(
                    "a part of its `content` has `{key}`, but an answer is learned whole or not at all"
                ));
            }
        }
        self.content = Some(content);
        if reasoning.is_empty() { Ok(()) } else { self.add_reasoning("content", reasoning) }
    }

    /// One call or a list of them.
    fn add_calls(&mut self, given: &Value) -> RowResult<()> {
        let calls = match unpacked(given).into_owned() {
            blank if is_blank(&blank) => Vec::new(),
            list @ Value::Array(_) => items("tool_calls", &list, "calls")?,
            one => vec![one],
        };
        calls.into_iter().try_for_each(|call| Call::parse(call).map(|call| self.calls.push(call)))
    }
}

impl Call {
    pub fn parse(mut given: Value) -> RowResult<Self> {
        if given["name"].is_string() && !given["function"].is_object() {
            let mut take = |key| given.as_object_mut()?.shift_remove(key).filter(|value| !value.is_null());
            let (id, _) = (take("id"), take("type"));
            given = json!({"type": "function", "function": given});
            id.into_iter().for_each(|id| given["id"] = id);
        }
        let function = given.get_mut("function").and_then(Value::as_object_mut);
        let Some(function) = function.filter(|function| function.get("name").is_some_and(Value::is_string)) else {
            return Err("a tool call must be an object with `name` and `arguments`".to_owned());
        };
        function.retain(|_, value| !value.is_null());
        let arguments = ["arguments", "parameters", "args"].iter().find_map(|key| function.shift_remove(*key));
        if let Some(key) = function.keys().find(|key| *key != "name") {
            return Err(format!("a tool call has {} beside `name` and `arguments`", listed([key].iter())));
        }
        // As a string, they would be quoted a second time by most templates.
        let arguments = arguments.filter(|arguments| arguments != "").unwrap_or_else(|| json!({}));
        function.insert("arguments".to_owned(), unpacked(&arguments).into_owned());
        Ok(Self { object: given, typed_arguments: arguments.as_str().map(str::to_owned) })
    }
}

fn known_role(role: &Value) -> Option<(&'static str, &'static str)> {
    ROLES.into_iter().find(|(name, _)| role.as_str().is_some_and(|role| role.trim().eq_ignore_ascii_case(name)))
}

/// Whether the items are the parts of one text. Several strings are a list, and a result's objects may be data.
fn are_parts(items: &[Value], is_a_result: bool) -> bool {
    let is_a_part = |item: &Value| match (item["type"].as_str(), item.as_object().map_or(0, Record::len)) {
        (Some(kind), keys) if is_a_result => is_among(kind, MEDIA_PARTS) || (is_among(kind, TEXT_PARTS) && keys == 2),
        (kind, keys) => !is_a_result && (kind.is_some() || item.is_string() || (keys == 1 && item["text"].is_string())),
    };
    items.iter().all(is_a_part) && !(items.iter().all(Value::is_string) && (is_a_result || items.len() > 1))
}
