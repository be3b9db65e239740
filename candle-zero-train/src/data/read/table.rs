//! CSV and TSV, with a header.

use std::io::{self, Read};

use csv::{ReaderBuilder, StringRecord, Terminator};

use super::text::Text;
use super::{Body, Entries, Entry, HEADER, MAX_ROW_BYTES, Place, too_long};

const SEPARATORS: [u8; 4] = *b",;\t|";

pub(super) struct Table {
    /// Until the first line has shown the separator.
    unread: Option<Feed>,
    reader: Option<csv::Reader<Feed>>,
    separator: u8,
    header: Vec<String>,
    has_rows: bool,
}

impl Table {
    pub fn new(text: Text, separator: u8) -> Self {
        let feed = Feed { text, row: String::new(), served: 0, line: 1 };
        Self { unread: Some(feed), reader: None, separator, header: Vec::new(), has_rows: false }
    }

    /// Takes the separator that the first line has most of, or that it names, as Excel's `sep=;` does.
    fn start(&mut self) -> io::Result<()> {
        let Some(feed) = &mut self.unread else { return Ok(()) };
        feed.take_line()?;
        let unquoted: String = feed.row.split('"').step_by(2).collect();
        let count = |&separator: &u8| unquoted.matches(char::from(separator)).count();
        self.separator = SEPARATORS.into_iter().chain([self.separator]).max_by_key(count).unwrap_or(self.separator);
        if feed.row.trim_end_matches('\n').strip_prefix("sep=").is_some_and(|named| named.len() == 1) {
            feed.row.clear();
        }
        let mut builder = ReaderBuilder::new();
        builder.delimiter(self.separator).terminator(Terminator::Any(b'\n')).has_headers(false).flexible(true);
        self.reader = self.unread.take().map(|feed| builder.from_reader(feed));
        Ok(())
    }

    /// The next row that has anything in it.
    fn cells(&mut self) -> io::Result<Option<StringRecord>> {
        let Some(reader) = &mut self.reader else { return Ok(None) };
        let mut cells = StringRecord::new();
        while reader.read_record(&mut cells)? {
            let feed = reader.get_mut();
            check_quotes(&std::mem::take(&mut feed.row), &cells)?;
            feed.served = 0;
            if cells.iter().any(|cell| !cell.trim().is_empty()) {
                return Ok(Some(cells));
            }
        }
        Ok(None)
    }

    fn row(&mut self) -> io::Result<Option<Entry>> {
        while let Some(cells) = self.cells()? {
            if self.header.is_empty() {
                self.header = header(&cells)?;
            }
            let (header, columns) = (&self.header, self.header.len());
            // Files that were joined end to end repeat their header.
            if cells.iter().take(columns).eq(header) {
                continue;
            }
            if cells.len() < columns || cells.iter().skip(columns).any(|cell| !cell.trim().is_empty()) {
                return Err(io::Error::other(format!(
                    "the row has {} cells and the header {columns}: a cell with a line break or {:?} needs quotes",
                    cells.len(),
                    char::from(self.separator)
                )));
            }
            // Who types "a, b" in the header types the rows so too.
            let is_spaced = columns > 1 && header[1..].iter().all(|name| name.starts_with(' '));
            let values = cells.iter().map(|cell| cell.strip_prefix(' ').filter(|_| is_spaced).unwrap_or(cell).into());
            let record = header.iter().map(|name| name.trim().to_owned()).zip(values).collect();
            // Every row holds a copy of the names.
            let bytes = cells.as_slice().len() + header.iter().map(|name| name.len() + 64).sum::<usize>();
            return Ok(Some(Entry { place: self.place(), bytes, body: Body::Record(record) }));
        }
        Ok(None)
    }
}

impl Entries for Table {
    fn next(&mut self) -> io::Result<Option<Entry>> {
        self.start()?;
        let is_first = !std::mem::replace(&mut self.has_rows, true);
        self.row().map_err(|error| if is_first { io::Error::other(format!("{error}. {HEADER}")) } else { error })
    }

    fn place(&self) -> Place {
        let feed = self.reader.as_ref().map(csv::Reader::get_ref).or(self.unread.as_ref());
        Place::line(feed.map_or(1, |feed| feed.line))
    }
}

/// The names of the columns, without the empty ones that spreadsheets leave at the end.
fn header(cells: &StringRecord) -> io::Result<Vec<String>> {
    let mut names: Vec<String> = cells.iter().map(str::to_owned).collect();
    while names.pop_if(|name| name.trim().is_empty()).is_some() {}
    let mut seen = std::collections::HashSet::new();
    match names.iter().map(|name| name.trim()).find(|name| !name.is_empty() && !seen.insert(name.to_lowercase())) {
        Some(name) => Err(io::Error::other(format!("two columns are named `{}`: rename one", name.escape_debug()))),
        None => Ok(names),
    }
}

/// The csv crate takes any quoting, so a stray quote would silently swallow the rows after it.
fn check_quotes(mut row: &str, cells: &StringRecord) -> io::Result<()> {
    for (cell, number) in cells.iter().zip(1..) {
        let written = if row.starts_with('"') { &format!("\"{}\"", cell.replace('"', "\"\"")) } else { cell };
        row = row.strip_prefix(written).and_then(|rest| rest.get(1..)).ok_or_else(|| {
            io::Error::other(format!(
                "cell {number} begins with a quote that does not close at its end: put the whole cell in quotes, and \
                 double those inside it"
            ))
        })?;
    }
    Ok(())
}

/// Hands the csv crate a line at a time, each ending in LF, so that the text and the place of a row are known.
struct Feed {
    text: Text,
    /// The lines of the row that is being read.
    row: String,
    served: usize,
    /// Where that row begins.
    line: usize,
}

impl Feed {
    fn take_line(&mut self) -> io::Result<()> {
        loop {
            if self.row.is_empty() {
                self.line = self.text.line;
            }
            match self.text.next_line()? {
                Some((_, line)) if self.row.is_empty() && line.trim().is_empty() => {}
                Some((_, line)) if self.row.len() + line.len() > MAX_ROW_BYTES => return Err(too_long()),
                Some((_, line)) => break self.row.extend([&line, "\n"]),
                None => break,
            }
        }
        Ok(())
    }
}

impl Read for Feed {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.served == self.row.len() {
            self.take_line()?;
        }
        let read = (&self.row.as_bytes()[self.served..]).read(buffer)?;
        self.served += read;
        Ok(read)
    }
}
