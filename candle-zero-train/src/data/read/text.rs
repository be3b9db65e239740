//! A file's bytes as text: unpacked, decoded, and handed out in pieces of bounded size.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read, Take};

use encoding_rs_io::DecodeReaderBytesBuilder;
use flate2::bufread::MultiGzDecoder;

use super::{Format, MAX_ROW_BYTES, too_long};

const BUFFER_BYTES: usize = 1 << 16;
const GZIP_MAGIC: [u8; 2] = [0x1f, 0x8b];
/// Text packs to a tenth or so, and padded token ids to a hundredth. Only one thing over and over goes further.
const MAX_EXPANSION: u64 = 250;
/// What a gzip file may unpack to whatever its size.
const FREE_BYTES: u64 = 4 << 20;

pub(super) struct Text {
    input: BufReader<Box<dyn Read>>,
    /// The line that reading has reached.
    pub line: usize,
}

impl Text {
    pub fn new(file: File) -> io::Result<Self> {
        let mut file = BufReader::with_capacity(BUFFER_BYTES, file);
        let bytes: Box<dyn Read> = match file.fill_buf()?.starts_with(&GZIP_MAGIC) {
            true => Box::new(Gzip { decoder: MultiGzDecoder::new(file.take(u64::MAX)), unpacked: 0 }),
            false => Box::new(file),
        };
        // UTF-8 passes through, so that invalid bytes are an error below rather than replaced.
        let text = DecodeReaderBytesBuilder::new().utf8_passthru(true).strip_bom(true).build(bytes);
        Ok(Self { input: BufReader::with_capacity(BUFFER_BYTES, Box::new(text)), line: 1 })
    }

    /// The next line and its number, without the LF, CRLF or CR that ends it.
    pub fn next_line(&mut self) -> io::Result<Option<(usize, String)>> {
        let mut text = self.until(|byte| byte == b'\n' || byte == b'\r')?;
        if text.is_empty() {
            return Ok(None);
        }
        if text.ends_with('\r') && self.input.fill_buf()?.starts_with(b"\n") {
            self.input.consume(1);
        }
        text.truncate(text.trim_end_matches(['\r', '\n']).len());
        // Files that were joined end to end have a byte-order mark on more lines than the first.
        text.drain(..text.len() - text.trim_start_matches('\u{feff}').len());
        self.line += 1;
        Ok(Some((self.line - 1, text)))
    }

    /// Skips white space and the bytes in `also`, and returns the byte that follows without taking it.
    pub fn skip_space(&mut self, also: &[u8]) -> io::Result<Option<u8>> {
        loop {
            match self.input.fill_buf()?.first().copied() {
                Some(byte) if byte.is_ascii_whitespace() || also.contains(&byte) => {
                    self.line += usize::from(byte == b'\n');
                    self.input.consume(1);
                }
                next => return Ok(next),
            }
        }
    }

    /// The text up to and including the first byte that `is_last`, or else all that is left. Counts no lines.
    pub fn until(&mut self, mut is_last: impl FnMut(u8) -> bool) -> io::Result<String> {
        let mut bytes = Vec::new();
        loop {
            let buffer = self.input.fill_buf()?;
            let last = buffer.iter().position(|&byte| is_last(byte));
            let taken = last.map_or(buffer.len(), |last| last + 1);
            bytes.extend_from_slice(&buffer[..taken]);
            self.input.consume(taken);
            if bytes.len() > MAX_ROW_BYTES {
                return Err(too_long());
            }
            if last.is_some() || taken == 0 {
                break;
            }
        }
        String::from_utf8(bytes).ok().filter(|text| !text.contains('\0')).ok_or_else(|| {
            io::Error::other(format!(
                "this is not UTF-8 text, or has a NUL byte: save it as UTF-8. A data file's name ends in one of {}, \
                 perhaps with .gz",
                Format::endings()
            ))
        })
    }
}

struct Gzip {
    /// `Take` counts the packed bytes.
    decoder: MultiGzDecoder<Take<BufReader<File>>>,
    unpacked: u64,
}

impl Read for Gzip {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let damaged = |error| io::Error::other(format!("the gzip data is damaged or cut short ({error})"));
        let read = self.decoder.read(buffer).map_err(damaged)?;
        self.unpacked += read as u64;
        let packed = u64::MAX - self.decoder.get_ref().limit();
        if self.unpacked > FREE_BYTES + MAX_EXPANSION * packed {
            return Err(io::Error::other(format!(
                "the file unpacks to more than the limit of {MAX_EXPANSION} times its size: if that is meant, unpack it \
                 first"
            )));
        }
        Ok(read)
    }
}
