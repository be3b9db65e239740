//! Plain text, whose rows are its paragraphs.

use std::io;

use super::text::Text;
use super::{Body, Entries, Entry, RowStart};
use crate::data::Record;

/// A paragraph ends with the line that takes it past this, so that a file with no blank line is still many rows.
const PARAGRAPH_BYTES: usize = 64 << 10;

pub(super) struct Paragraphs {
    text: Text,
    bytes: usize,
}

impl Paragraphs {
    pub fn new(text: Text, are_lines: bool) -> Self {
        Self { text, bytes: if are_lines { 0 } else { PARAGRAPH_BYTES } }
    }
}

impl Entries for Paragraphs {
    fn next(&mut self) -> io::Result<Option<Entry>> {
        let mut paragraph: Option<(usize, String)> = None;
        while paragraph.as_ref().is_none_or(|(_, text)| text.len() < self.bytes)
            && let Some((number, line)) = self.text.next_line()?
        {
            match (&mut paragraph, line.trim().is_empty()) {
                (None, true) => {}
                (None, false) => paragraph = Some((number, line)),
                (Some(_), true) => break,
                (Some((_, text)), false) => text.extend(["\n", &line]),
            }
        }
        Ok(paragraph.map(|(number, text)| Entry {
            place: RowStart::line(number),
            bytes: text.len(),
            body: Body::Record(Record::from_iter([("text".to_owned(), text.into())])),
        }))
    }

    fn place(&self) -> RowStart {
        RowStart::line(self.text.line)
    }

    fn is_prose(&self) -> bool {
        true
    }
}
