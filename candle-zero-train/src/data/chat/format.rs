//! Renders a chat so that all that its answers say is learned, or says what the template would lose.

use std::borrow::Cow;
use std::ops::Range;

use serde_json::Value;

use super::answers::{Answer, Flaw, Rendering};
use super::shape::Shape;
use super::template::{Template, Templates};
use super::trace::{Mark, Marker, Piece};
use super::turns::{Marks, Turns, shared_start};
use super::{Chat, Message};
use crate::data::value::is_blank;
use crate::data::{Record, RowResult, listed};

/// A chat is rendered again for each of its answers. This bounds the product of their number and its bytes.
const MAX_RENDERED_BYTES: usize = 1 << 30;
/// How the templates of the common families begin a text, and how they divide it into turns.
const OPENINGS: &str = "<s> <bos> <|begin_of_text|> <｜begin▁of▁sentence｜> [gMASK]";
const TURN_MARKS: &str = "<|im_start|> <|im_end|> <|start_header_id|> <|eot_id|> <start_of_turn> <end_of_turn> <|turn> \
    <turn|> <|system|> <|user|> <|assistant|> [INST] [/INST] <｜User｜> <｜Assistant｜> <|start|> <|message|>";
/// Hermes' datasets have these round each result, and the templates that know them write them too.
const RESULT_TAGS: [&str; 2] = ["<tool_response>", "</tool_response>"];
const OTHER_TEMPLATE: &str = "give --chat-template a template that writes it";

/// A model's chat templates, with what it takes to see their turns.
pub(in crate::data) struct ChatFormat {
    default: Option<(Template, Turns)>,
    /// As in transformers, this one serves the chats that offer tools.
    tool_use: Option<(Template, Turns)>,
    /// `--chat-template-kwargs`.
    variables: Record,
    special_tokens: Vec<String>,
}

/// Text to train on.
pub(in crate::data) struct Lesson<'a> {
    pub text: &'a str,
    /// The bytes to learn.
    pub spans: Vec<Range<usize>>,
    /// If the template does not end the last answer: the token that must follow, or `None` for the model's EOS.
    pub missing_end: Option<Option<&'a str>>,
}

impl ChatFormat {
    pub fn new(templates: Templates, variables: Record, marks: Marks) -> Self {
        let with_turns = |template: Template| {
            let turns = Turns::of(&template, &variables, &marks);
            (template, turns)
        };
        let (default, tool_use) = (templates.default.map(with_turns), templates.tool_use.map(with_turns));
        Self { default, tool_use, variables, special_tokens: marks.special }
    }

    fn all(&self) -> impl Iterator<Item = &(Template, Turns)> {
        self.default.iter().chain(&self.tool_use)
    }

    /// The tokens with which the templates end the last answer or call. The first is that of an answer.
    pub fn closing_tokens(&self) -> impl Iterator<Item = &str> {
        self.all().flat_map(|(_, turns)| turns.closing.iter().chain(&turns.call_closing)).map(String::as_str)
    }

    /// Whether a template could look this variable or key up.
    pub fn mentions(&self, name: &str) -> bool {
        self.all().any(|(template, _)| template.mentions(name))
    }

    fn choose(&self, chat: &Chat) -> RowResult<(&Template, &Turns)> {
        let chosen = self.tool_use.as_ref().filter(|_| !chat.tools.is_empty()).or(self.default.as_ref());
        let none = "the model has no chat template named `default`: choose one with --chat-template FILE";
        chosen.map(|(template, turns)| (template, turns)).ok_or_else(|| none.to_owned())
    }

    /// The text that asks the model to answer `chat`.
    pub fn prompt(&self, chat: &Chat) -> RowResult<String> {
        self.text(chat, true)
    }

    /// The chat as the template writes it, and if it `asks` the start of an answer.
    pub fn text(&self, chat: &Chat, asks: bool) -> RowResult<String> {
        let ((template, _), len) = (self.choose(chat)?, chat.messages.len());
        let variables = self.variables_of(chat);
        first_that_works(Shape::all(chat, false), |shape| {
            Ok(template.render(&shape.input(chat, len, &mut Marker::none())?, len, &variables, asks)?.text)
        })
    }

    fn variables_of(&self, chat: &Chat) -> Record {
        self.variables.clone().into_iter().chain(chat.variables.clone()).collect()
    }

    /// Whether this key of message `index` acts. A template may name it for another purpose, or for another role.
    pub fn reads_key(&self, chat: &Chat, index: usize, key: &str) -> bool {
        let mut without = chat.clone();
        let is_switch = without.messages[index].others.shift_remove(key).is_some_and(|value| value.is_boolean());
        self.mentions(key) && (is_switch || !self.prompt(chat).is_ok_and(|text| self.prompt(&without) == Ok(text)))
    }

    /// Takes off the results' own tags, if the template would write them a second time.
    pub fn unwrap_results(&self, chat: &mut Chat) -> RowResult<()> {
        let ([opening, closing], tags) = (RESULT_TAGS, self.choose(chat)?.0.tags());
        for result in chat.messages.iter_mut().filter(|one| one.role == "tool" && tags.iter().any(|tag| tag == opening))
        {
            if let Some(inner) = result.text().trim().strip_prefix(opening).and_then(|rest| rest.strip_suffix(closing))
            {
                result.content = Some(inner.trim().to_owned());
            }
        }
        Ok(())
    }

    /// Whether the chat is a prompt and a response that have been through this template already.
    pub fn is_formatted(&self, chat: &Chat) -> RowResult<bool> {
        let (_, Turns { question_header, between, .. }) = self.choose(chat)?;
        let has_both = |text: &str| !between.is_empty() && text.contains(between) && text.contains(question_header);
        let is_formatted = |message: &&Message| {
            let text = message.text().trim_start();
            let known = OPENINGS.split(' ').chain(TURN_MARKS.split(' '));
            let mut openings = self.special_tokens.iter().map(String::as_str).chain(known);
            // DeepSeek's system prompt stands before any mark.
            let opens = openings.any(|opening| text.starts_with(opening)) || text.contains("<｜User｜>");
            // One mark alone may be what the question is about.
            let has_turns = || TURN_MARKS.split(' ').flat_map(|mark| text.matches(mark)).nth(1).is_some();
            // Where the template's headers are ordinary words, a question may begin with one of them by chance.
            let is_asked =
                !question_header.is_empty() && text.starts_with(question_header) && text.trim_end().ends_with(between);
            (message.role == "user" || (chat.is_text_pair && message.role == "assistant"))
                && ((opens && has_turns()) || ((opens || is_asked) && has_both(text)))
        };
        let Some(message) = chat.messages.iter().find(is_formatted) else { return Ok(false) };
        let is_alone = chat.is_text_pair && message.role == "user" && matches!(chat.exchange(), Ok((None, ..)));
        match is_alone && has_both(message.text()) {
            true => Ok(true),
            false => Err(format!(
                "the {}'s text is already formatted for a model, and would go through a chat template twice: give its \
                 plain text, or learn prompts and completions as they are with --chat-template none",
                message.role
            )),
        }
    }

    /// What `encode` makes of each text that the chat is learned from: one, unless the template drops from an earlier
    /// answer what it keeps in the last. Such an answer is learned from the chat up to there.
    pub fn lessons<T>(&self, chat: &Chat, encode: impl Fn(Lesson<'_>) -> RowResult<T>) -> RowResult<Vec<T>> {
        let format = self.choose(chat)?;
        // A switch that no template reads is harmless, but text would be lost.
        let is_lost =
            |(name, value): &(&String, &Value)| !(format.0.mentions(name) || value.is_boolean() || is_blank(value));
        if let Some((name, _)) = chat.variables.iter().find(is_lost) {
            let name = listed([name].iter());
            return Err(format!("the chat template does not read {name} of `chat_template_kwargs`: {OTHER_TEMPLATE}"));
        }
        let variables = self.variables_of(chat);
        first_that_works(Shape::all(chat, format.1.prints_arguments), |shape| {
            let (mut lessons, mut waiting) = (Vec::new(), chat.answers().collect::<Vec<_>>());
            let mut len = Some(chat.messages.len());
            while let Some(messages) = len {
                let rendering = Rendering::new(format, &variables, chat, messages, shape)?;
                if rendering.text().len().saturating_mul(waiting.len()) > MAX_RENDERED_BYTES {
                    return Err("the chat's bytes times its answers pass the limit of 1 GiB: split the chat".to_owned());
                }
                lessons.extend(teach(chat, &rendering, format.1, messages, &mut waiting, &encode)?);
                len = waiting.last().map(|answer| answer + 1);
            }
            lessons.reverse();
            Ok(lessons)
        })
    }
}

/// The first shape's error is the one that transformers would have.
fn first_that_works<T>(shapes: Vec<Shape>, work: impl Fn(Shape) -> RowResult<T>) -> RowResult<T> {
    let mut results = shapes.into_iter().map(work);
    let first = results.next().unwrap_or_else(|| Err(String::new()));
    first.or_else(|error| results.find_map(Result::ok).ok_or(error))
}

/// Learns those of the `waiting` answers that are whole in this rendering of the chat's first `len` messages.
fn teach<T>(
    chat: &Chat,
    rendering: &Rendering<'_>,
    turns: &Turns,
    len: usize,
    waiting: &mut Vec<usize>,
    encode: impl Fn(Lesson<'_>) -> RowResult<T>,
) -> RowResult<Option<T>> {
    // When it answers, the model will not see earlier reasoning either, nor the words beside an earlier call.
    let is_needed = |mark: &&Mark| match mark.message.map(|index| (index, &chat.messages[index])) {
        Some((index, answer)) if answer.role == "assistant" => {
            !answer.is_learned && (matches!(mark.piece, Piece::Call(_)) || !rendering.has_content_of(index))
        }
        _ => true,
    };
    if let Some(mark) = rendering.dropped().iter().find(is_needed) {
        return Err(dropped(chat, *mark));
    }
    let (mut text, mut spans, mut is_ended) = (Cow::Borrowed(rendering.text()), Vec::new(), true);
    if let Some(index) = waiting.pop_if(|index| *index + 1 == len) {
        let last = match rendering.answer(index) {
            Ok(answer) => answer,
            Err(Flaw::Dropped(mark)) => {
                let (written, answer) = as_written(chat, rendering, index).ok_or_else(|| dropped(chat, mark))?;
                text = Cow::Owned(written);
                answer
            }
            Err(Flaw::NoEnd) => {
                return Err(format!(
                    "the chat template writes no end token after message {len}, so the model would not learn to stop: \
                     {OTHER_TEMPLATE}"
                ));
            }
        };
        (spans, is_ended) = (last.spans, last.is_ended);
    }
    let end = spans.last().filter(|_| !is_ended).map_or(text.len(), |last| last.end);
    let unchanged = shared_start(&text, rendering.text()).len();
    waiting.retain(|&index| {
        let whole = rendering.answer(index).ok().filter(|answer| answer.spans.iter().all(|span| span.end <= unchanged));
        whole.map(|answer| spans.extend(answer.spans)).is_none()
    });
    if spans.is_empty() && !waiting.is_empty() {
        return Ok(None);
    }
    spans.sort_by_key(|span| span.start);
    let closing = turns.call_closing.as_deref().filter(|_| !chat.messages[len - 1].calls.is_empty());
    let missing_end = (!is_ended).then_some(closing.or(turns.closing.as_deref()));
    encode(Lesson { text: &text[..end], spans, missing_end }).map(Some)
}

/// Some templates cut the reasoning out of every answer's text. Then the answer follows the prompt as it was written,
/// which is how the model will have to write it.
fn as_written(chat: &Chat, rendering: &Rendering<'_>, index: usize) -> Option<(String, Answer)> {
    let mut lost = rendering.dropped().iter().filter(|mark| mark.message == Some(index));
    (lost.all(|mark| mark.piece == Piece::Content) && chat.messages[index].calls.is_empty()).then_some(())?;
    let (prompt, left) = (rendering.prompt(index)?, rendering.what_is_left_of(index).ok()?);
    // It begins with as much of the white space at the answer's end as the template keeps.
    let closing = &rendering.text()[rendering.end_of_words(index)?..left.spans.last()?.end];
    // The prompt may open the reasoning itself.
    let opening = prompt[shared_start(&prompt, rendering.text()).len()..].trim();
    let content = chat.messages[index].text().trim_end();
    let content = match content.trim_start().strip_prefix(opening) {
        _ if opening.is_empty() => content,
        Some(rest) => rest.trim_start(),
        None => Some(content).filter(|content| !content.starts_with('<'))?,
    };
    let text = [&prompt, content, closing].concat();
    let spans = Vec::from_iter(Some(prompt.len()..text.len()));
    Some((text, Answer { spans, ..left }))
}

fn dropped(chat: &Chat, mark: Mark) -> String {
    let Some(index) = mark.message else {
        let column = if mark.piece == Piece::Tools { "tools" } else { "documents" };
        return format!(
            "the chat template would drop the row's `{column}`: give --chat-template a template that writes them, or \
             leave them out with --ignore-columns {column}"
        );
    };
    let message = format!("message {} ({})", index + 1, chat.messages[index].role);
    let what = match mark.piece {
        Piece::Reasoning => format!("the reasoning of {message}"),
        Piece::Call(number) => format!("call {number} in the `tool_calls` of {message}"),
        _ => format!("{message}, or a part of it such as its reasoning"),
    };
    format!(
        "the chat template would drop {what}: {OTHER_TEMPLATE}, or put it into the `content` of a message that is kept"
    )
}
