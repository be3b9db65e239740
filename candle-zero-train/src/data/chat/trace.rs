//! Finds where a template puts each piece of a chat, and which pieces it drops.
//!
//! To search for a piece's text would go wrong when a question quotes it or the template trims it, and to render turn
//! by turn would go wrong when the template treats the last turn differently. So the whole chat is rendered again with
//! a number, a *mark*, at the ends of every piece. Digits come through any escaping and change of case. Without its
//! marks that rendering is nearly always the real one; where it is not, a diff carries the places over.

use serde_json::Value;
use similar::{Algorithm, DiffOp};

use crate::data::value::typed_number;

const INDEX_DIGITS: usize = 8;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Piece {
    Content,
    Reasoning,
    /// Counted from 1.
    Call(usize),
    Tools,
    Documents,
    /// No text, only the place where a message ends. A template may drop it.
    End,
}

#[derive(Clone, Copy)]
pub(super) struct Mark {
    /// The index of its message.
    pub message: Option<usize>,
    pub piece: Piece,
    /// Whether the next mark ends the run of text that this one begins.
    opens: bool,
}

impl Mark {
    pub fn content_of(message: usize) -> Self {
        Self { message: Some(message), piece: Piece::Content, opens: false }
    }
}

/// Puts marks into the pieces of a chat.
pub(super) struct Marker<'a> {
    /// How every mark begins; `None` leaves the pieces as they are.
    prefix: Option<String>,
    /// Those that the template knows, such as `</think>`. It may cut a text at them.
    tags: &'a [String],
    marks: Vec<Mark>,
}

impl<'a> Marker<'a> {
    pub fn none() -> Self {
        Self { prefix: None, tags: &[], marks: Vec::new() }
    }

    /// For the chat whose real rendering is `text`.
    pub fn new(text: &str, tags: &'a [String]) -> Self {
        // With one 9, at its start, a prefix cannot begin among the digits before it.
        let prefix = (0o731_062_457_103_u64..).map(|number| format!("9{number:o}")).find(|one| !text.contains(one));
        Self { prefix, tags, marks: Vec::new() }
    }

    fn spelled(&self, index: usize) -> String {
        self.prefix.as_ref().map(|prefix| format!("{prefix}{index:0INDEX_DIGITS$}")).unwrap_or_default()
    }

    fn mark(&mut self, message: Option<usize>, piece: Piece, opens: bool) -> String {
        self.marks.push(Mark { message, piece, opens });
        self.spelled(self.marks.len() - 1)
    }

    /// Marks each run of text between tags, inside its white space.
    pub fn text(&mut self, message: usize, piece: Piece, text: &str) -> String {
        let tag_at = |(at, _): (usize, &str)| {
            self.tags.iter().find(|tag| text[at..].starts_with(tag.as_str())).map(|tag| at..at + tag.len())
        };
        let tags: Vec<_> = text.match_indices(['<', '[']).filter_map(tag_at).collect();
        let (mut marked, mut from) = (String::new(), 0);
        for tag in tags.into_iter().chain(Some(text.len()..text.len())) {
            let Some(run) = text.get(from..tag.start) else { continue };
            match run.trim() {
                "" => marked += run,
                words => {
                    let (before, after) = (&run[..run.len() - run.trim_start().len()], &run[run.trim_end().len()..]);
                    let [start, end] = [true, false].map(|opens| self.mark(Some(message), piece, opens));
                    marked.extend([before, &start, words, &end, after]);
                }
            }
            marked += &text[tag.clone()];
            from = tag.end;
        }
        marked
    }

    /// As [`text`](Self::text), so that even an empty message has a place, and an answer one at its very end.
    pub fn content(&mut self, message: usize, text: &str, is_an_answer: bool) -> String {
        let before = self.marks.len();
        let mut marked = self.text(message, Piece::Content, text);
        if is_an_answer || self.marks.len() == before {
            marked.insert_str(marked.trim_end().len(), &self.mark(Some(message), Piece::End, false));
        }
        marked
    }

    /// Marks the end of each string in `value` or, if it has none, of each key.
    pub fn value(&mut self, message: Option<usize>, piece: Piece, value: &mut Value) {
        let before = self.marks.len();
        match value {
            _ if typed_number(value).is_some() => {}
            Value::String(text) => *text += &self.mark(message, piece, false),
            Value::Array(items) => items.iter_mut().for_each(|item| self.value(message, piece, item)),
            Value::Object(fields) => {
                fields.values_mut().for_each(|field| self.value(message, piece, field));
                if self.marks.len() == before {
                    let fields = std::mem::take(fields).into_iter();
                    *value = fields.map(|(key, field)| (key + &self.mark(message, piece, false), field)).collect();
                }
            }
            _ => {}
        }
    }

    /// `marked` without its marks, and each mark's index with its place there.
    fn strip(&self, marked: &str) -> (String, Vec<(usize, usize)>) {
        let mut pieces = marked.split(self.prefix.as_deref().unwrap_or_default());
        let (mut plain, mut found) = (pieces.next().unwrap_or_default().to_owned(), Vec::new());
        for piece in pieces {
            let (index, rest) = piece.split_at_checked(INDEX_DIGITS).unwrap_or(("", piece));
            found
                .extend(index.parse().ok().filter(|&index| index < self.marks.len()).map(|index| (index, plain.len())));
            plain += rest;
        }
        (plain, found)
    }

    /// What follows mark `index` in another rendering of the marked chat.
    pub fn after(&self, index: usize, marked: &str) -> Option<String> {
        marked.split_once(&self.spelled(index)).map(|(_, rest)| self.strip(rest).0)
    }

    /// Compares the rendering of the `marked` chat with the real `text`.
    pub fn trace(&self, marked: &str, text: &str) -> Trace {
        let (plain, mut found) = self.strip(marked);
        // A result is often headed by the name of its call, so only a mark's first place counts.
        let mut places = vec![None; self.marks.len()];
        found.retain(|&(index, at)| places[index].is_none() && places[index].replace(at).is_none());
        if plain != text {
            // The marks themselves may have made the template write a run, as when they fill an empty message.
            for index in (0..self.marks.len()).filter(|&index| self.marks[index].opens) {
                let run = places[index].zip(places[index + 1]).and_then(|(start, end)| plain.get(start..end));
                places[index] = places[index].filter(|_| run.is_some_and(|run| text.contains(run.trim())));
            }
            let changes = similar::capture_diff_slices(Algorithm::Myers, plain.as_bytes(), text.as_bytes());
            found.iter_mut().for_each(|(_, at)| *at = text.floor_char_boundary(carried(&changes, *at, text.len())));
        }
        let dropped = self.marks.iter().zip(places).filter(|(mark, place)| place.is_none() && mark.piece != Piece::End);
        Trace {
            dropped: dropped.map(|(mark, _)| *mark).collect(),
            found: found.into_iter().map(|(index, at)| Found { index, mark: self.marks[index], at }).collect(),
        }
    }
}

/// The place in the new text that `at` of the old one has become.
fn carried(changes: &[DiffOp], at: usize, new_len: usize) -> usize {
    match changes.get(changes.partition_point(|change| change.old_range().end <= at)) {
        Some(DiffOp::Equal { old_index, new_index, .. }) => new_index + at - old_index,
        Some(change) => change.new_range().start,
        None => new_len,
    }
}

pub(super) struct Trace {
    /// In the order of the text.
    pub found: Vec<Found>,
    /// In the order of the chat.
    pub dropped: Vec<Mark>,
}

#[derive(Clone, Copy)]
pub(super) struct Found {
    pub index: usize,
    pub mark: Mark,
    /// In the real text.
    pub at: usize,
}
