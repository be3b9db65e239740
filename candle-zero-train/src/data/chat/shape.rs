//! Templates differ in how they expect the same chat. The first shape is the one in which transformers would pass it;
//! the others are for a template that refuses that one, or loses a part of it.

use serde_json::{Value, json};

use super::message::{Call, Message, REASONING};
use super::trace::{Marker, Piece};
use super::{Chat, tojson};
use crate::data::RowResult;

/// What stands for the `content` of a message that has no text.
#[derive(Clone, Copy, PartialEq)]
enum NoText {
    AsGiven,
    Empty,
    Absent,
    Null,
}

#[derive(Clone, Copy, PartialEq)]
enum Arguments {
    AsGiven,
    Object,
    Text,
}

#[derive(Clone, Copy)]
pub(super) struct Shape {
    no_text: NoText,
    arguments: Arguments,
    /// Calls without the `function` round their name and arguments.
    has_flat_calls: bool,
    /// Tools with a `function` round them, though the row gave them without.
    has_wrapped_tools: bool,
    /// Only system, user, assistant and tool.
    has_usual_roles: bool,
    /// `content` as a list of parts, as multimodal templates want it.
    has_parts: bool,
}

/// What a template is given.
pub(super) struct Input {
    pub messages: Vec<Value>,
    pub tools: Option<Vec<Value>>,
    pub documents: Option<Vec<Value>>,
}

impl Shape {
    /// All that differ for this chat, best first. A template that `prints_arguments` would spell an object as Python.
    pub fn all(chat: &Chat, prints_arguments: bool) -> Vec<Self> {
        fn either<T: Copy>(matters: bool, choices: &[T]) -> &[T] {
            if matters { choices } else { &choices[..1] }
        }
        let any = |test: fn(&Message) -> bool| chat.messages.iter().any(test);
        let has_calls = any(|message| !message.calls.is_empty());
        let first = if prints_arguments { Arguments::AsGiven } else { Arguments::Object };
        let mut shapes = Vec::new();
        for has_parts in [false, true] {
            for &has_usual_roles in either(any(|message| usual_role(message.role) != message.role), &[false, true]) {
                for &has_flat_calls in either(has_calls, &[false, true]) {
                    for &arguments in either(has_calls, &[first, Arguments::Text]) {
                        let no_texts = [NoText::AsGiven, NoText::Empty, NoText::Absent, NoText::Null];
                        let shape = |&no_text| Self {
                            no_text,
                            arguments,
                            has_flat_calls,
                            has_wrapped_tools: false,
                            has_usual_roles,
                            has_parts,
                        };
                        shapes.extend(either(any(has_no_text), &no_texts).iter().map(shape));
                    }
                }
            }
        }
        let wrappings = either(chat.tools.iter().any(|tool| !tool["function"].is_object()), &[false, true]);
        let both = |shape: Self| wrappings.iter().map(move |&has_wrapped_tools| Self { has_wrapped_tools, ..shape });
        shapes.into_iter().flat_map(both).collect()
    }

    /// The chat's first `len` messages, each piece of which goes through `marker`.
    pub fn input(self, chat: &Chat, len: usize, marker: &mut Marker<'_>) -> RowResult<Input> {
        let tools = chat.tools.iter().map(|tool| {
            let mut tool = if self.has_wrapped_tools { wrapped(tool) } else { tool.clone() };
            let pointer = if tool["function"].is_object() { "/function/name" } else { "/name" };
            marker.value(None, Piece::Tools, tool.pointer_mut(pointer).unwrap_or(&mut Value::Null));
            tool
        });
        let tools = Some(tools.collect::<Vec<_>>()).filter(|tools| !tools.is_empty());
        let mut documents = chat.documents.clone();
        for document in &mut documents {
            let fields = document.as_object_mut().into_iter().flat_map(|fields| fields.values_mut());
            let longest = fields.max_by_key(|field| field.as_str().map_or(0, str::len));
            longest.into_iter().for_each(|text| marker.value(None, Piece::Documents, text));
        }
        let messages = chat.messages[..len].iter().enumerate().map(|(index, one)| self.message(index, one, marker));
        let messages = messages.collect::<RowResult<_>>()?;
        Ok(Input { messages, tools, documents: Some(documents).filter(|documents| !documents.is_empty()) })
    }

    fn message(self, index: usize, message: &Message, marker: &mut Marker<'_>) -> RowResult<Value> {
        let mut object = json!({"role": if self.has_usual_roles { usual_role(message.role) } else { message.role }});
        let as_content =
            |text: String| if self.has_parts { json!([{"type": "text", "text": text}]) } else { text.into() };
        let content = match (self.no_text, &message.content) {
            (NoText::Absent, _) if has_no_text(message) => None,
            (NoText::Null, _) if has_no_text(message) => Some(Value::Null),
            (NoText::AsGiven, None) => None,
            // Whether there is text beside a call often decides how the call is written.
            _ if message.text().trim().is_empty() && !message.calls.is_empty() => {
                Some(as_content(message.text().into()))
            }
            _ => Some(as_content(marker.content(index, message.text(), message.role == "assistant"))),
        };
        content.into_iter().for_each(|content| object["content"] = content);
        if let Some(reasoning) = &message.reasoning {
            let reasoning = marker.text(index, Piece::Reasoning, reasoning);
            REASONING.into_iter().for_each(|key| object[key] = reasoning.as_str().into());
        }
        if !message.calls.is_empty() {
            let call = |(number, call)| self.call(call, |value| marker.value(Some(index), Piece::Call(number), value));
            object["tool_calls"] = (1..).zip(&message.calls).map(call).collect::<RowResult<_>>()?;
        }
        message.others.iter().for_each(|(key, value)| object[key] = value.clone());
        Ok(object)
    }

    fn call(self, call: &Call, mut mark: impl FnMut(&mut Value)) -> RowResult<Value> {
        let mut object = call.object.clone();
        let arguments = &mut object["function"]["arguments"];
        match (self.arguments, &call.typed_arguments) {
            (Arguments::AsGiven | Arguments::Text, Some(typed)) => *arguments = typed.as_str().into(),
            (Arguments::Text, None) => *arguments = tojson::dumps(arguments)?.into(),
            _ => {}
        }
        ["name", "arguments"].into_iter().for_each(|key| mark(&mut object["function"][key]));
        if self.has_flat_calls {
            let (id, mut flat) = (object.get("id").cloned(), object["function"].take());
            id.into_iter().for_each(|id| flat["id"] = id);
            return Ok(flat);
        }
        Ok(object)
    }
}

/// A tool in the form of OpenAI's chats. Anthropic's has another name for the parameters.
fn wrapped(tool: &Value) -> Value {
    let Some(flat) = tool.as_object().filter(|_| !tool["function"].is_object()) else { return tool.clone() };
    let fields = flat.iter().filter(|(key, _)| *key != "type");
    let function: Value =
        fields.map(|(key, field)| (key.replace("input_schema", "parameters"), field.clone())).collect();
    json!({"type": "function", "function": function})
}

fn has_no_text(message: &Message) -> bool {
    message.content.is_none() || (message.text().is_empty() && !message.calls.is_empty())
}

fn usual_role(role: &'static str) -> &'static str {
    match role {
        "developer" => "system",
        "function" | "ipython" | "environment" => "tool",
        usual => usual,
    }
}
