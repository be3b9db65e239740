//! Finds the text to learn in a rendered chat: from where the model takes over, through the token that ends its turn.

use std::ops::Range;

use super::shape::{Input, Shape};
use super::template::{Rendered, Template};
use super::trace::{Found, Mark, Marker, Piece, Trace};
use super::turns::{Turns, shared_start, tokens_in};
use super::{Chat, Record};
use crate::data::RowResult;

/// A chat, or its first messages, in one template.
pub(super) struct Rendering<'a> {
    template: &'a Template,
    turns: &'a Turns,
    variables: &'a Record,
    input: Input,
    marked: Input,
    marker: Marker<'a>,
    rendered: Rendered,
    trace: Trace,
}

pub(super) struct Answer {
    /// Several if the template writes something else in between, such as a call's result.
    pub spans: Vec<Range<usize>>,
    /// False if the text ends with this answer, but with no token that would stop the model.
    pub is_ended: bool,
}

/// Why an answer cannot be learned from a rendering.
pub(super) enum Flaw {
    Dropped(Mark),
    NoEnd,
}

impl<'a> Rendering<'a> {
    pub fn new(
        (template, turns): (&'a Template, &'a Turns),
        variables: &'a Record,
        chat: &Chat,
        len: usize,
        shape: Shape,
    ) -> RowResult<Self> {
        let input = shape.input(chat, len, &mut Marker::none())?;
        let rendered = template.render(&input, len, variables, false)?;
        let mut marker = Marker::new(&rendered.text, template.tags());
        let marked = shape.input(chat, len, &mut marker)?;
        let trace = marker.trace(&template.render(&marked, len, variables, false)?.text, &rendered.text);
        Ok(Self { template, turns, variables, input, marked, marker, rendered, trace })
    }

    pub fn text(&self) -> &str {
        &self.rendered.text
    }

    pub fn dropped(&self) -> &[Mark] {
        &self.trace.dropped
    }

    pub fn has_content_of(&self, message: usize) -> bool {
        self.trace.found.iter().any(|found| found.mark.message == Some(message) && found.mark.piece != Piece::Reasoning)
    }

    pub fn end_of_words(&self, message: usize) -> Option<usize> {
        self.trace.found.iter().rfind(|found| found.mark.message == Some(message)).map(|found| found.at)
    }

    /// The text that asks for message `index`, if the template takes the chat so far.
    pub fn prompt(&self, index: usize) -> Option<String> {
        self.template.render(&self.input, index, self.variables, true).ok().map(|prompt| prompt.text)
    }

    pub fn answer(&self, index: usize) -> Result<Answer, Flaw> {
        match self.dropped().iter().find(|mark| mark.message == Some(index)) {
            Some(mark) => Err(Flaw::Dropped(*mark)),
            None => self.what_is_left_of(index),
        }
    }

    /// As [`answer`](Self::answer), whatever the template has dropped of it.
    pub fn what_is_left_of(&self, index: usize) -> Result<Answer, Flaw> {
        let (text, found) = (self.text(), &self.trace.found);
        let (mut answer, mut first) = (Answer { spans: Vec::new(), is_ended: true }, 0_usize);
        for run in found.chunk_by(|one, next| one.mark.message == next.mark.message) {
            let (before, next) = (first.checked_sub(1).map(|before| found[before]), found.get(first + run.len()));
            first += run.len();
            if run[0].mark.message != Some(index) {
                continue;
            }
            let words = run[0].at..run[run.len() - 1].at;
            let gap = &text[words.end..next.map_or(text.len(), |next| next.at)];
            let closing_text = Some(&self.turns.closing_text).filter(|closing| !closing.is_empty());
            let end = match (tokens_in(gap, &self.turns.ends).next(), next) {
                (Some((at, token)), _) => at + token.len(),
                (None, None) if index + 1 == self.input.messages.len() => {
                    answer.is_ended = false;
                    self.turns.without_header(gap).len()
                }
                (None, _) => {
                    closing_text.and_then(|closing| Some(gap.find(closing)? + closing.len())).ok_or(Flaw::NoEnd)?
                }
            };
            let room = before.map_or(0, |before| before.at)..words.end + gap.len();
            match self.blocks(&room, run, words.end + end) {
                Some(blocks) => answer.spans.extend(blocks),
                None => answer.spans.push(self.start(index, before, words.start)..words.end + end),
            }
        }
        match answer.spans.is_empty() {
            true => Err(Flaw::Dropped(Mark::content_of(index))),
            false => Ok(answer),
        }
    }

    /// The template's `{% generation %}` blocks, through the turn's `end`, if they hold the `run` and no other's text.
    fn blocks(&self, room: &Range<usize>, run: &[Found], end: usize) -> Option<Vec<Range<usize>>> {
        let all = &self.rendered.generated;
        let holds = |block: &Range<usize>, found: &Found| (block.start..=block.end).contains(&found.at);
        let first = all.iter().position(|block| holds(block, &run[0]) && block.start >= room.start)?;
        let is_last = room.end == self.text().len();
        let mut blocks: Vec<_> =
            all[first..].iter().take_while(|block| block.start < end || is_last).cloned().collect();
        // Blocks that touch are one, unless the earlier has ended a turn.
        for earlier in all[..first].iter().rev() {
            let has_end = tokens_in(&self.text()[earlier.clone()], &self.turns.ends).next().is_some();
            if earlier.start < room.start || earlier.end != blocks.first()?.start || has_end {
                break;
            }
            blocks[0].start = earlier.start;
        }
        let is_whole = run.iter().all(|found| blocks.iter().any(|block| holds(block, found)));
        let last = blocks.last_mut()?;
        last.end = last.end.max(end);
        (is_whole && last.end <= room.end).then_some(blocks)
    }

    /// Where the model takes over, between the piece `before` and the answer's first `word`. It must itself write
    /// whatever stands after the generation prompt, such as the opening of a reasoning block or of a call.
    fn start(&self, index: usize, before: Option<Found>, word: usize) -> usize {
        let from = before.map_or(0, |before| before.at);
        let gap = &self.text()[from..word];
        let in_the_same_text =
            self.prompt(index).filter(|prompt| prompt.len() >= from && self.text().starts_with(prompt));
        // The chat so far reads differently once it goes on, so see what follows the same piece in the prompt.
        let asked = in_the_same_text.map(|prompt| prompt.len().min(word) - from).or_else(|| {
            let prompt = self.template.render(&self.marked, index, self.variables, true).ok()?;
            Some(shared_start(&self.marker.after(before?.index, &prompt.text)?, gap).len())
        });
        let header = Some(self.turns.header.as_str()).filter(|header| !header.is_empty());
        let headed = header.and_then(|header| {
            Some(if asked.is_some() { gap.find(header) } else { gap.rfind(header) }? + header.len())
        });
        from + asked.max(headed).unwrap_or(gap.len())
    }
}
