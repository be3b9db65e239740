//! JSON objects of any number, one after another or in an array. Only their bounds are found here.

use std::io;

use super::document::Document;
use super::text::{FENCE, Text};
use super::{Entries, Entry, MAX_ROW_BYTES, Notes, RowStart, Wanted, too_long};
use crate::data::value::{MAX_NESTING, strict};
use crate::data::{Record, RowResult};

const FORMAT: &str = "the data must be objects such as {\"text\": \"...\"}, one after another or in an array";
/// A file that is one object, which holds all the rows, is read into memory.
const MAX_DOCUMENT_BYTES: usize = 1 << 30;

pub(super) fn open(mut text: Text, wanted: Wanted<'_>, notes: &Notes) -> io::Result<Box<dyn Entries>> {
    let mut rows = match upcoming(&mut text)? {
        Some(b'[') => {
            text.until(1, |_| true)?;
            return Ok(Box::new(Objects { text, row: Some(0), first: None }));
        }
        Some(b'{') => Objects { text, row: None, first: None },
        _ => return Ok(Box::new(Objects { text, row: None, first: None })),
    };
    let place = rows.place();
    let first = match rows.object(MAX_DOCUMENT_BYTES) {
        Ok(first) if upcoming(&mut rows.text)?.is_none() => {
            match Document::open(first, place, wanted, notes).map_err(io::Error::other)? {
                Ok(document) => return Ok(Box::new(document)),
                Err(row) => Ok(row),
            }
        }
        first => first,
    };
    rows.first = Some(first.map(|first| Entry::json(place, first)));
    Ok(Box::new(rows))
}

/// The byte that begins what comes next. Comments, and the fence round what was copied from a chat, are passed over.
fn upcoming(text: &mut Text) -> io::Result<Option<u8>> {
    loop {
        let next = text.skip_separators()?;
        if !["//", "#", FENCE].iter().any(|start| text.is_at(start)) {
            return Ok(next);
        }
        text.next_line()?;
    }
}

/// Whether the text opens with an object, or with an array of them.
pub(super) fn begins(text: &Text) -> bool {
    let start = text.start.trim_start().trim_start_matches("```json").chars().filter(|c| !c.is_whitespace());
    let start: String = start.take(3).collect();
    start.starts_with("{\"") || start == "[{\""
}

pub(super) fn parse(text: &str, place: RowStart) -> RowResult<Record> {
    if !text.starts_with('{') {
        return Err(not_an_object());
    }
    serde_json::from_str(&strict(text, true)?).map_err(|error| {
        let message = error.to_string();
        // serde_json counts from the start of the row, not of the file.
        let cause = message.split(" at line ").next().unwrap_or_default();
        let at = match (error.line(), place.row) {
            (1, None) => format!("at column {}", error.column()),
            (line, _) => format!("in line {}", place.line.unwrap_or(1) + line - 1),
        };
        match error.is_eof() {
            true => "the file is cut short inside this row, or a bracket or quote in it does not close".to_owned(),
            false => format!("invalid JSON {at} ({cause}): {FORMAT}"),
        }
    })
}

fn not_an_object() -> String {
    format!(
        "this is not a JSON object: {FORMAT}, with no title. A table's name must end in .csv or .tsv, and \
         that of plain text in .txt"
    )
}

/// Follows JSON's brackets and strings, a byte at a time.
#[derive(Default)]
pub(super) struct Nesting {
    pub depth: usize,
    pub in_string: bool,
    escaped: bool,
}

impl Nesting {
    pub fn take(&mut self, byte: u8) {
        match byte {
            _ if self.escaped => self.escaped = false,
            b'"' => self.in_string = !self.in_string,
            b'\\' => self.escaped = self.in_string,
            b'{' | b'[' if !self.in_string => self.depth += 1,
            b'}' | b']' if !self.in_string => self.depth = self.depth.saturating_sub(1),
            _ => {}
        }
    }
}

struct Objects {
    text: Text,
    /// In an array, whose `[` has been read.
    row: Option<usize>,
    /// Read ahead, to tell it from an object that holds all the rows.
    first: Option<io::Result<Entry>>,
}

impl Objects {
    /// The object that comes next. One that cannot be right ends early, and parsing it says why.
    fn object(&mut self, max_bytes: usize) -> io::Result<String> {
        let (mut nesting, mut item_bytes) = (Nesting::default(), 0);
        let text = self.text.until(max_bytes, |byte| {
            nesting.take(byte);
            // The rows of a document lie two levels deep at most.
            item_bytes = if byte == b',' && !nesting.in_string && nesting.depth <= 2 { 0 } else { item_bytes + 1 };
            let is_broken = (nesting.in_string && byte == b'\n') || nesting.depth > MAX_NESTING;
            nesting.depth == 0 || is_broken || item_bytes > MAX_ROW_BYTES
        });
        if item_bytes > MAX_ROW_BYTES {
            return Err(too_long());
        }
        text.inspect(|text| self.text.line += text.matches('\n').count())
    }
}

impl Entries for Objects {
    fn next(&mut self) -> io::Result<Option<Entry>> {
        if let Some(first) = self.first.take() {
            return first.map(Some);
        }
        self.row = self.row.map(|row| row + 1);
        let refuse = |problem: &str| Err(io::Error::other(format!("{problem}: {FORMAT}")));
        match (upcoming(&mut self.text)?, self.row) {
            (Some(b'{'), _) => Ok(Some(Entry::json(self.place(), self.object(MAX_ROW_BYTES)?))),
            (Some(b']'), Some(_)) => {
                self.text.until(1, |_| true)?;
                upcoming(&mut self.text)?.map_or(Ok(None), |_| refuse("the file goes on after its array"))
            }
            // The line may be no text at all, which is the better message.
            (Some(_), _) => {
                self.text.until(MAX_ROW_BYTES, |byte| byte == b'\n').and(Err(io::Error::other(not_an_object())))
            }
            (None, Some(_)) => refuse("the file is cut short before the `]` of its array"),
            (None, None) => Ok(None),
        }
    }

    fn place(&self) -> RowStart {
        RowStart { row: self.row, line: Some(self.text.line) }
    }
}
