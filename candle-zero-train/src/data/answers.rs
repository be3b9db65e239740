//! Finds the assistant's answers in a rendered chat.
//!
//! A template with `{% generation %}` blocks marks them itself. For any other, searching for an answer's text would
//! go wrong when the question quotes it or the template trims it, and rendering the chat turn by turn would go wrong
//! when the template treats the last turn differently. So the whole chat is rendered again with a placeholder for one
//! answer: what differs is that answer.

use std::ops::Range;
use std::sync::Once;

use serde_json::Value;

use super::RowResult;
use super::chat::{Chat, REASONING, message};
use super::template::{Rendered, Template};

const PLACEHOLDER: &str = "\u{fdd0}\u{fdd1}\u{fdd2}";

/// A chat template, with what it takes to see where a turn ends.
pub(super) struct ChatFormat {
    template: Template,
    special_tokens: Vec<String>,
    /// What the template writes after an answer, up to any special token. Empty for most templates.
    closing_text: String,
    /// The special token that follows.
    closing_token: Option<String>,
    /// The key under which the template looks for an answer's reasoning.
    reasoning_key: Option<&'static str>,
    /// Each of these notices is given once.
    drops_reasoning: Once,
    drops_tools: Once,
}

impl ChatFormat {
    pub fn new(template: Template, special_tokens: Vec<String>) -> Self {
        // A template may refuse this chat and still take the user's, for instance if it demands a system prompt.
        let probe = template.render(&[message("user", "?"), message("assistant", PLACEHOLDER)], &Value::Null, false);
        let tail =
            probe.as_ref().ok().and_then(|probe| probe.text.split_once(PLACEHOLDER)).map_or("", |(_, tail)| tail);
        let first = special_tokens.iter().filter_map(|token| Some((tail.find(token.as_str())?, token))).min();
        let closing_text = tail[..first.map_or(tail.len(), |(at, _)| at)].trim_end().to_owned();
        let closing_token = first.map(|(_, token)| token.clone());
        let reasoning_key = REASONING.into_iter().find(|key| template.reads_key(key));
        let (drops_reasoning, drops_tools) = (Once::new(), Once::new());
        Self { template, special_tokens, closing_text, closing_token, reasoning_key, drops_reasoning, drops_tools }
    }

    /// The special token with which the template ends an answer.
    pub fn closing_token(&self) -> Option<&str> {
        self.closing_token.as_deref()
    }

    /// The text that asks the model to answer `chat`.
    pub fn prompt(&self, chat: &Chat) -> RowResult<String> {
        Ok(self.template.render(&chat.messages, &chat.tools, true)?.text)
    }

    /// The text of `chat`, and the bytes of it to learn: each answer with the mark that ends its turn.
    pub fn render(&self, mut chat: Chat) -> RowResult<(String, Vec<Range<usize>>)> {
        if chat.calls_tools() && !self.template.mentions("tool_calls") {
            return Err("the model's chat template would drop this row's `tool_calls`: write them into `content`, or \
                        put a chat_template.jinja that has them in the model's folder"
                .to_owned());
        }
        let leaves_out = |what: &str| tracing::warn!("the model's chat template leaves out {what}");
        if !chat.tools.is_null() && !self.template.mentions("tools") {
            self.drops_tools.call_once(|| leaves_out("the rows' `tools`"));
        }
        match self.reasoning_key {
            Some(key) => chat.name_reasoning(key),
            None if chat.has_reasoning() => {
                self.drops_reasoning.call_once(|| leaves_out("reasoning that is not written into `content`"))
            }
            None => {}
        }
        let Rendered { text, generated } = self.template.render(&chat.messages, &chat.tools, false)?;
        let turns = chat.messages.iter().filter(|message| message["role"] == "assistant").count();
        let answers = if !generated.is_empty() && chat.answers.len() == turns {
            // Unless it learns the end of its turn a model never stops, so a block that leaves it out is extended.
            let closed = |span: &Range<usize>| {
                let block = text[span.clone()].trim_end();
                self.special_tokens.iter().any(|token| block.ends_with(token.as_str()))
                    || (!self.closing_text.is_empty() && block.ends_with(&self.closing_text))
            };
            generated.into_iter().map(|span| if closed(&span) { span } else { self.close(&text, span) }).collect()
        } else {
            let answer = |&index: &usize| Ok(self.close(&text, self.locate(&chat, index, &text)?));
            chat.answers.iter().map(answer).collect::<RowResult<_>>()?
        };
        Ok((text, answers))
    }

    /// Where message `index` lies in `text`, the rendering of the whole chat.
    fn locate(&self, chat: &Chat, index: usize, text: &str) -> RowResult<Range<usize>> {
        let mut messages = chat.messages.clone();
        messages[index] = message("assistant", PLACEHOLDER);
        let probe = self.template.render(&messages, &chat.tools, false)?.text;
        let Some((before, after)) = probe.split_once(PLACEHOLDER) else {
            return Err(format!("the model's chat template leaves out message {}, an answer to learn", index + 1));
        };
        let start = matching_bytes(text.chars(), before.chars());
        let end = text.len() - matching_bytes(text[start..].chars().rev(), after.chars().rev());
        // The model must itself write whatever the template puts between the generation prompt and the answer,
        // such as the opening of a reasoning block.
        let head =
            |len: usize, asks| self.template.render(&messages[..len], &chat.tools, asks).ok().map(|head| head.text);
        let opening = head(index, true).filter(|_| index > 0).and_then(|prompt| {
            if text.starts_with(&prompt) {
                return Some(prompt.len().min(start));
            }
            // The chat so far reads differently once it goes on, so see what comes between where this answer is last.
            let answered = head(index + 1, false)?;
            let (between, _) = answered.strip_prefix(&prompt)?.split_once(PLACEHOLDER)?;
            text[..start].strip_suffix(between).map(str::len)
        });
        Ok(opening.unwrap_or(start)..end)
    }

    /// Extends an answer over the mark that ends its turn, but not over the white space or the header after that.
    fn close(&self, text: &str, answer: Range<usize>) -> Range<usize> {
        let rest = &text[answer.end..];
        let rest = rest.strip_prefix(&self.closing_text).unwrap_or(rest);
        let ends_turn = |token: &&String| self.closing_text.is_empty() || self.closing_token.as_ref() == Some(token);
        let mut tokens = self.special_tokens.iter().filter(ends_turn);
        let rest = tokens.find_map(|token| rest.trim_start().strip_prefix(token.as_str())).unwrap_or(rest);
        answer.start..text.len() - rest.len()
    }
}

/// The length of the run with which both begin.
fn matching_bytes(one: impl Iterator<Item = char>, other: impl Iterator<Item = char>) -> usize {
    one.zip(other).take_while(|(one, other)| one == other).map(|(same, _)| same.len_utf8()).sum()
}
