//! Reads JSON Lines.

use std::fs::File;
use std::io::{BufRead, BufReader, Read};
use std::path::Path;

use candle_core::{Error, Result, bail};

use super::{Record, RowResult};

const MAX_ROW_MIB: usize = 16;
/// serde_json's own limit.
const MAX_NESTING: usize = 128;
/// How much text is held at once: enough to keep every core busy, and little beside the tokens.
const CHUNK_BYTES: usize = 4 << 20;
const FORMAT: &str = "the data must be JSON Lines, with one object such as {\"text\": \"...\"} on each line";

/// A line that is not blank, not yet parsed.
pub(super) struct Line {
    /// Counted from 1, as editors do.
    pub number: usize,
    text: String,
}

impl Line {
    pub fn parse(&self) -> RowResult<Record> {
        match self.text.trim_start().chars().next() {
            Some('{') => {}
            Some('[') => return Err(format!("this is a JSON array, but {FORMAT} (`jq -c '.[]'` converts an array)")),
            _ => return Err(format!("this is not a JSON object (is the file CSV or plain text?): {FORMAT}")),
        }
        serde_json::from_str(&self.text).map_err(|error| {
            let message = error.to_string();
            // serde_json sees one line, so the line number in its message is always 1.
            let cause = message.split(" at line ").next().unwrap_or_default();
            if error.is_eof() {
                format!("the row is cut short or goes on in the next line: {FORMAT}")
            } else if self.text.contains("}\r") {
                "the rows are separated by carriage returns alone: save the file with LF or CRLF line ends".to_owned()
            } else if cause == "recursion limit exceeded" {
                format!("the row reaches the limit of {MAX_NESTING} levels of nesting")
            } else {
                format!("invalid JSON at column {} ({cause}): {FORMAT}", error.column())
            }
        })
    }
}

pub(super) struct Reader<'a> {
    path: &'a Path,
    file: BufReader<File>,
    lines_read: usize,
}

impl<'a> Reader<'a> {
    pub fn open(path: &'a Path) -> Result<Self> {
        let file = File::open(path).map_err(|error| Error::msg(format!("cannot read {}: {error}", path.display())))?;
        Ok(Self { path, file: BufReader::new(file), lines_read: 0 })
    }

    /// The next few megabytes of lines; none at the end of the file.
    pub fn chunk(&mut self) -> Result<Vec<Line>> {
        let (mut lines, mut bytes) = (Vec::new(), 0);
        while bytes < CHUNK_BYTES
            && let Some(text) = self.line()?
        {
            // Files that were joined end to end have a byte-order mark on more lines than the first.
            let text = text.trim_start_matches('\u{feff}').trim_end();
            if !text.is_empty() {
                bytes += text.len();
                lines.push(Line { number: self.lines_read, text: text.to_owned() });
            }
        }
        Ok(lines)
    }

    fn line(&mut self) -> Result<Option<String>> {
        let limit = MAX_ROW_MIB << 20;
        let path = self.path.display();
        let mut bytes = Vec::new();
        match self.file.by_ref().take(limit as u64 + 1).read_until(b'\n', &mut bytes) {
            Ok(0) => return Ok(None),
            Ok(_) => self.lines_read += 1,
            Err(error) => bail!("cannot read {path}: {error}"),
        }
        let line = self.lines_read;
        if bytes.len() > limit {
            bail!("{path}, line {line}: the row is longer than the limit of {MAX_ROW_MIB} MiB: {FORMAT}")
        }
        match String::from_utf8(bytes) {
            Ok(text) => Ok(Some(text)),
            Err(_) => {
                bail!("{path}, line {line}: this is not UTF-8 text: save the data as uncompressed UTF-8 JSON Lines")
            }
        }
    }
}
