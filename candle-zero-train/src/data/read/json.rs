//! JSON Lines, and a JSON array of any size.

use std::io;

use super::text::Text;
use super::{Body, Entries, Entry, MAX_NESTING, Place, too_deep};
use crate::data::{Record, RowResult};

const FORMAT: &str = "the data must be one object such as {\"text\": \"...\"} on each line, or one array of them";

pub(super) fn open(mut text: Text) -> io::Result<Box<dyn Entries>> {
    if text.skip_space(&[])? != Some(b'[') {
        return Ok(Box::new(Lines(text)));
    }
    text.until(|_| true)?;
    Ok(Box::new(Array { text, row: 0 }))
}

pub(super) fn parse(text: &str, place: Place) -> RowResult<Record> {
    if !text.trim_start().starts_with('{') {
        return Err(format!(
            "this is not a JSON object: {FORMAT}, with no title or comment. A table's name must end in .csv or .tsv, \
             and that of plain text in .txt"
        ));
    }
    serde_json::from_str(text).map_err(|error| {
        let message = error.to_string();
        // serde_json counts from the start of the row, not of the file.
        let cause = message.split(" at line ").next().unwrap_or_default();
        let at = match (error.line(), place.row) {
            (1, None) => format!("at column {}", error.column()),
            (line, _) => format!("in line {}", place.line.unwrap_or(1) + line - 1),
        };
        match place.row {
            _ if cause == "recursion limit exceeded" => too_deep(),
            None if error.is_eof() => format!("the row is cut short or goes on in the next line: {FORMAT}"),
            Some(_) if error.is_eof() => "the file is cut short inside this row".to_owned(),
            _ => format!("invalid JSON {at} ({cause}): {FORMAT}"),
        }
    })
}

fn entry(place: Place, text: String) -> Entry {
    Entry { place, bytes: text.len(), body: Body::Json(text) }
}

struct Lines(Text);

impl Entries for Lines {
    fn next(&mut self) -> io::Result<Option<Entry>> {
        while let Some((number, text)) = self.0.next_line()? {
            if !text.trim().is_empty() {
                return Ok(Some(entry(Place::line(number), text)));
            }
        }
        Ok(None)
    }

    fn place(&self) -> Place {
        Place::line(self.0.line)
    }
}

/// The objects of an array whose `[` has been read. Only their bounds are found here.
struct Array {
    text: Text,
    row: usize,
}

impl Entries for Array {
    fn next(&mut self) -> io::Result<Option<Entry>> {
        self.row += 1;
        let refuse = |problem: &str| Err(io::Error::other(format!("{problem}: {FORMAT}")));
        match self.text.skip_space(b",")? {
            Some(b'{') => {}
            Some(b']') => {
                self.text.until(|_| true)?;
                return self.text.skip_space(&[])?.map_or(Ok(None), |_| refuse("the file goes on after its array"));
            }
            Some(_) => return refuse("this is not a JSON object"),
            None => return refuse("the file is cut short before the `]` of its array"),
        }
        let place = self.place();
        let (mut depth, mut in_string, mut escaped) = (0, false, false);
        // A row that cannot be right ends here too, and parsing it says why.
        let text = self.text.until(|byte| {
            match byte {
                _ if escaped => escaped = false,
                b'"' => in_string = !in_string,
                b'\\' => escaped = in_string,
                b'\n' => return in_string,
                b'{' | b'[' if !in_string => depth += 1,
                b'}' | b']' if !in_string => depth -= 1,
                _ => {}
            }
            depth == 0 || depth > MAX_NESTING
        })?;
        self.text.line += text.matches('\n').count();
        Ok(Some(entry(place, text)))
    }

    fn place(&self) -> Place {
        Place { row: Some(self.row), line: Some(self.text.line) }
    }
}
