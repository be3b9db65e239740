//! How a template opens and ends an answer, as a few small chats show it.

use serde_json::json;

use super::message::{Call, Message};
use super::shape::Shape;
use super::template::Template;
use super::trace::Marker;
use super::{Chat, Record};

const QUESTION: &str = "8110001";
const ANSWER: &str = "8110002";
const NEXT: &str = "8110003";

/// The tokens that may end a turn.
pub(in crate::data) struct Marks {
    pub special: Vec<String>,
    /// All added tokens, special or not.
    pub added: Vec<String>,
    /// Those at which the model stops already.
    pub stops: Vec<String>,
}

#[derive(Default)]
pub(super) struct Turns {
    /// What stands before a question, and what between it and its answer.
    pub question_header: String,
    pub between: String,
    /// The part of `between` that belongs to the answer's turn.
    pub header: String,
    /// What ends an answer, if the template has no token for that.
    pub closing_text: String,
    /// The tokens that end the last answer, and the last call.
    pub closing: Option<String>,
    pub call_closing: Option<String>,
    /// All that end an answer, anywhere in a chat.
    pub ends: Vec<String>,
    /// Whether a call's arguments are written as they come, and not as JSON.
    pub prints_arguments: bool,
}

impl Turns {
    pub fn of(template: &Template, variables: &Record, marks: &Marks) -> Self {
        let render = |messages: &[Message], asks| probe(template, variables, messages, asks).unwrap_or_default();
        let chat = [Message::new("user", QUESTION), Message::new("assistant", ANSWER), Message::new("user", NEXT)];
        let (asked, unasked) = (render(&chat[..1], true), render(&chat[..1], false));
        let (answered, continued) = (render(&chat[..2], false), render(&chat, false));

        let lead = asked.split(QUESTION).next().unwrap_or_default();
        let to_answer = between(if continued.is_empty() { &answered } else { &continued }, QUESTION, ANSWER);
        let question_end = shared_start(after(&unasked, QUESTION), to_answer);
        // A template that ignores `add_generation_prompt` has a header all the same.
        let to_answer = if asked == unasked { to_answer } else { shared_start(after(&asked, QUESTION), to_answer) };
        let (last, middle) = (after(&answered, ANSWER), between(&continued, ANSWER, NEXT));
        let always_asks = asked == unasked && question_end == to_answer && last.ends_with(to_answer);
        let header_start = if always_asks { shared_start(middle, to_answer) } else { question_end }.len();
        let header = to_answer.get(header_start..).filter(|header| !header.trim().is_empty()).unwrap_or_default();
        let mut turns = Self { between: to_answer.trim().to_owned(), header: header.to_owned(), ..Self::default() };

        let last = turns.without_header(last);
        let shared = shared_start(last, middle);
        let is_stop = |token: &&str| marks.stops.iter().any(|stop| stop == token);
        let ends_questions = |token: &&str| question_end.contains(token);
        // Of several tokens in a row, the first may only close the answer's text.
        let closing_in = |tail: &str, tokens: &[String]| {
            let found: Vec<_> = tokens_in(tail, tokens).map(|(_, token)| token).collect();
            let found = || found.iter().copied();
            found().find(is_stop).or(found().next_back()).map(str::to_owned)
        };
        let opens_question = |at: usize| lead.ends_with(&middle[at..]);
        let in_middle = tokens_in(middle, &marks.special)
            .next()
            .filter(|(at, token)| is_stop(token) || ends_questions(token) || !opens_question(*at));
        let in_middle = closing_in(shared, &marks.special).or(in_middle.map(|(_, token)| token.to_owned()));
        turns.closing = closing_in(shared, &marks.special)
            .or_else(|| closing_in(last, &marks.special))
            .or_else(|| in_middle.clone())
            .or_else(|| closing_in(shared, &marks.added));
        if tokens_in(shared, &marks.added).next().is_none() {
            turns.closing_text = shared.trim().to_owned();
        }
        let own_end = middle.char_indices().map(|(at, _)| at).find(|&at| opens_question(at)).unwrap_or(middle.len());
        turns.question_header = middle[own_end.max(shared.len())..].trim().to_owned();
        turns.ends = marks.stops.iter().cloned().chain(turns.closing.clone()).chain(in_middle).collect();

        let calling = |count: usize| {
            let call = |value| json!({"id": "call00001", "name": "probe", "arguments": {"key": value}});
            let calls = [ANSWER, NEXT][..count].iter().filter_map(|value| Call::parse(call(value)).ok()).collect();
            vec![chat[0].clone(), Message { calls, ..Message::new("assistant", "") }]
        };
        let mut result = Message::new("tool", NEXT);
        result.others.insert("tool_call_id".to_owned(), "call00001".into());
        let (called, twice) = (render(&calling(1), false), render(&calling(2), false));
        let returned = render(&[calling(1), vec![result]].concat(), false);
        turns.prints_arguments = called.contains("{'key': ");
        let tail = turns.without_header(after(&called, ANSWER));
        let known =
            [tail, between(&returned, ANSWER, NEXT)].into_iter().find_map(|gap| tokens_in(gap, &turns.ends).next());
        // A token that also stands between two calls closes the call, and not the turn.
        let own =
            tokens_in(tail, &marks.special).last().filter(|(_, token)| !between(&twice, ANSWER, NEXT).contains(token));
        turns.call_closing = known.or(own).map(|(_, token)| token.to_owned());
        turns.ends.extend(turns.call_closing.clone());
        turns
    }

    /// Some templates end every chat by asking for an answer.
    pub fn without_header<'a>(&self, tail: &'a str) -> &'a str {
        let cut = tail.trim_end().strip_suffix(self.header.trim_end()).filter(|_| !self.header.is_empty());
        cut.map_or(tail, |cut| cut.trim_end_matches(' '))
    }
}

/// A rendering that has all of `messages`. Some templates demand a system prompt, or tools.
fn probe(template: &Template, variables: &Record, messages: &[Message], asks: bool) -> Option<String> {
    let parameters = json!({"type": "object", "properties": {"key": {"type": "string", "description": "A key."}}});
    let tool =
        json!({"type": "function", "function": {"name": "probe", "description": "A tool.", "parameters": parameters}});
    let is_whole = |text: &String| {
        let in_calls =
            |message: &Message| [ANSWER, NEXT][..message.calls.len()].iter().all(|value| text.contains(value));
        messages.iter().all(|message| text.contains(message.text()) && in_calls(message))
    };
    [("", false), ("", true), ("Be brief.", false), ("Be brief.", true)].into_iter().find_map(|(system, has_tools)| {
        let mut chat = Chat { tools: Vec::from_iter(has_tools.then(|| tool.clone())), ..Chat::of(messages.to_vec()) };
        chat.default_system(system);
        let render = |shape: Shape| {
            let input = shape.input(&chat, chat.messages.len(), &mut Marker::none()).ok()?;
            Some(template.render(&input, input.messages.len(), variables, asks).ok()?.text).filter(is_whole)
        };
        Shape::all(&chat, false).into_iter().find_map(render)
    })
}

fn after<'a>(text: &'a str, word: &str) -> &'a str {
    text.split_once(word).map_or("", |(_, rest)| rest)
}

fn between<'a>(text: &'a str, first: &str, second: &str) -> &'a str {
    after(text, first).split_once(second).map_or("", |(gap, _)| gap)
}

/// The text with which both begin, short of a tag in which they part.
pub(super) fn shared_start<'a>(one: &str, other: &'a str) -> &'a str {
    let same = one.chars().zip(other.chars()).take_while(|(one, other)| one == other);
    let shared = &other[..same.map(|(same, _)| same.len_utf8()).sum()];
    let open = shared.rfind(['<', '[', '>', ']', '\n']).filter(|&at| shared[at..].starts_with(['<', '[']));
    &shared[..open.filter(|_| shared.len() < one.len()).unwrap_or(shared.len())]
}

/// The places of `tokens` in `text`, in order.
pub(super) fn tokens_in<'a>(text: &str, tokens: &'a [String]) -> impl Iterator<Item = (usize, &'a str)> + use<'a> {
    let places = tokens.iter().flat_map(|token| text.match_indices(token.as_str()).map(|(at, _)| (at, token.as_str())));
    let mut places: Vec<_> = places.collect();
    places.sort_by_key(|(at, token)| (*at, std::cmp::Reverse(token.len())));
    places.dedup_by(|(at, _), (before, token)| *at < *before + token.len());
    places.into_iter()
}
