//! Plain text, whose rows are its paragraphs.

use std::io;

use super::text::Text;
use super::{Body, Entries, Entry, RowStart};
use crate::data::Record;

/// A paragraph ends with the line that takes it past this, so that a file with no blank line is still many rows.
const PARAGRAPH_BYTES: usize = 64 << 10;

pub(super) struct Paragraphs(pub Text);

impl Entries for Paragraphs {
    fn next(&mut self) -> io::Result<Option<Entry>> {
        let mut paragraph: Option<(usize, String)> = None;
        while paragraph.as_ref().is_none_or(|(_, text)| text.len() < PARAGRAPH_BYTES)
            && let Some((number, line)) = self.0.next_line()?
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
        RowStart::line(self.0.line)
    }

    fn is_prose(&self) -> bool {
        true
    }
}
