//! A file's text, handed out in pieces of bounded size.

use std::io::{self, BufRead, BufReader, Chain, Cursor, Read};

use super::encoding::Decoded;
use super::{Format, MAX_ROW_BYTES, Notes, too_long};

pub(super) const BUFFER_BYTES: usize = 1 << 16;
/// Files that were joined end to end have one on more lines than the first.
const BYTE_ORDER_MARK: char = '\u{feff}';
/// Markdown's, round a block of code.
pub(super) const FENCE: &str = "```";

pub(super) struct Text {
    input: BufReader<Chain<Cursor<Vec<u8>>, Decoded>>,
    /// The file's first bytes, to tell its layout by.
    pub start: String,
    /// The line that reading has reached.
    pub line: usize,
}

impl Text {
    pub fn new(bytes: Box<dyn Read>, notes: &Notes) -> io::Result<Self> {
        let (mut decoded, mut first) = (Decoded::new(bytes, notes), Vec::new());
        decoded.by_ref().take(BUFFER_BYTES as u64).read_to_end(&mut first)?;
        let start = String::from_utf8_lossy(&first).replace("\r\n", "\n").replace('\r', "\n");
        Ok(Self { input: BufReader::with_capacity(BUFFER_BYTES, Cursor::new(first).chain(decoded)), start, line: 1 })
    }

    /// The next line and its number, without the LF, CRLF or CR that ends it.
    pub fn next_line(&mut self) -> io::Result<Option<(usize, String)>> {
        let mut text = self.until(MAX_ROW_BYTES, |byte| byte == b'\n' || byte == b'\r')?;
        if text.is_empty() {
            return Ok(None);
        }
        if text.ends_with('\r') && self.input.fill_buf()?.starts_with(b"\n") {
            self.input.consume(1);
        }
        text.truncate(text.trim_end_matches(['\r', '\n']).len());
        text.drain(..text.len() - text.trim_start_matches(BYTE_ORDER_MARK).len());
        self.line += 1;
        Ok(Some((self.line - 1, text)))
    }

    /// Skips white space and commas, and returns the byte that follows without taking it.
    pub fn skip_separators(&mut self) -> io::Result<Option<u8>> {
        let (mark, mut last) = (BYTE_ORDER_MARK.to_string(), 0);
        loop {
            match self.input.fill_buf()?.first().copied() {
                Some(byte) if byte.is_ascii_whitespace() || byte == b',' || mark.as_bytes().contains(&byte) => {
                    self.line += usize::from(byte == b'\r' || (byte == b'\n' && last != b'\r'));
                    self.input.consume(1);
                    last = byte;
                }
                next => return Ok(next),
            }
        }
    }

    /// After [`skip_separators`](Self::skip_separators), whether `start` comes next, as far as it has been read.
    pub fn is_at(&self, start: &str) -> bool {
        let read = self.input.buffer();
        !read.is_empty() && read.iter().zip(start.bytes()).all(|(&own, byte)| own == byte)
    }

    /// The text up to and including the first byte that `is_last`, or else all that is left. Counts no lines.
    pub fn until(&mut self, max_bytes: usize, mut is_last: impl FnMut(u8) -> bool) -> io::Result<String> {
        let mut bytes = Vec::new();
        loop {
            let buffer = self.input.fill_buf()?;
            let last = buffer.iter().position(|&byte| is_last(byte));
            let taken = last.map_or(buffer.len(), |last| last + 1);
            bytes.extend_from_slice(&buffer[..taken]);
            self.input.consume(taken);
            if bytes.len() > max_bytes {
                return Err(too_long());
            }
            if last.is_some() || taken == 0 {
                break;
            }
        }
        match String::from_utf8(bytes) {
            Err(error) if !error.as_bytes().contains(&0) => {
                Err(io::Error::other("this is not UTF-8, though other text of the file is: save all of it as UTF-8"))
            }
            Ok(text) if !text.contains('\0') => self.input.get_ref().get_ref().1.check(&text).map(|()| text),
            _ => Err(io::Error::other(format!(
                "this is not text, or it is UTF-16 without a byte-order mark: save it as UTF-8. A data file's name \
                 ends in one of {}, perhaps with .gz or .zst, or in .zip",
                Format::endings()
            ))),
        }
    }
}
