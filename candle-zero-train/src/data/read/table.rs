//! CSV and TSV, with a header.

use std::io::{self, Read};

use csv::{ReaderBuilder, StringRecord, Terminator};

use super::header::{Header, MAX_TITLE_ROWS};
use super::text::{BUFFER_BYTES, FENCE, Text};
use super::{Entries, Entry, MAX_ROW_BYTES, Notes, RowStart, Wanted, too_long};

const SEPARATORS: [u8; 4] = *b",;\t|";

/// How a table is written.
pub(super) struct Layout {
    separator: u8,
    /// The lines above the header.
    skipped: usize,
    columns: usize,
}

impl Layout {
    /// That of the first line whose cells name columns that can be used.
    pub fn find(text: &Text, wanted: Wanted<'_>) -> Option<Self> {
        let lines = text.start.lines().enumerate().filter(|(_, line)| !line.trim().is_empty()).take(MAX_TITLE_ROWS);
        // Past an open quote, a line may lie inside a cell.
        let headers = lines.take_while(|(_, line)| line.matches('"').count() % 2 == 0).filter_map(|(skipped, line)| {
            let layout = |separator: u8| {
                let record = reader(separator).from_reader(line.as_bytes()).into_records().next()?.ok()?;
                let names: Vec<_> = record.iter().map(unspaced).filter(|name| !name.trim().is_empty()).collect();
                (wanted.are_columns)(&names)
                    .then_some((Self { separator, skipped, columns: record.len() }, names.len()))
            };
            SEPARATORS.into_iter().rev().filter_map(layout).max_by_key(|(layout, _)| layout.columns)
        });
        // A title may be a column's name by chance, but hardly have several.
        headers.min_by_key(|(_, names)| *names == 1).map(|(layout, _)| layout)
    }

    /// For a table whose columns have no known names. Its error will list those of the first line that is no title.
    pub fn of_first_line(text: &Text) -> Self {
        let is_header = |(_, line): &(usize, &str)| !line.trim().is_empty() && !line.starts_with("sep=");
        let lines = Vec::from_iter(text.start.lines().enumerate().filter(is_header).take(MAX_TITLE_ROWS));
        let of_line = |&(skipped, line): &(usize, &str)| {
            let count = |&separator: &u8| line.matches(char::from(separator)).count();
            let separator = SEPARATORS.into_iter().max_by_key(count).unwrap_or(b',');
            Self { separator, skipped, columns: count(&separator) + 1 }
        };
        let has_cells = |own: &(usize, &str)| {
            own.1.split(char::from(of_line(own).separator)).filter(|cell| !cell.trim().is_empty()).count() > 1
        };
        let titles = lines.iter().take_while(|own| !has_cells(own)).count();
        let is_table = lines.len() > titles + 1 && lines[titles..].iter().all(has_cells);
        of_line(lines.get(if is_table { titles } else { 0 }).unwrap_or(&(0, "")))
    }

    /// That of a file of plain text which is a table: it has a known header, or the same cells in every row.
    pub fn in_plain_text(text: &Text, wanted: Wanted<'_>) -> Option<Self> {
        // Prose too may have a column's name between commas, but in its first line or with no space after them.
        let is_plain = |layout: &Self| {
            let header = text.start.lines().nth(layout.skipped).unwrap_or_default();
            let is_first = text.start.trim_start().starts_with(header.trim());
            let mut names = header.split(char::from(layout.separator));
            layout.columns > 1
                && (names.clone().all(|name| !name.starts_with(' '))
                    || (is_first && names.all(|name| name.split_whitespace().count() <= 2)))
        };
        let regular = |separator: u8| {
            let rows = first_rows(&text.start, separator);
            let first = rows.first().filter(|first| rows.len() > 2 && first.len() > 1)?;
            let is_like = |row: &StringRecord| row.len() == first.len();
            // Verse ends its lines with commas, prose puts a space after them, and code begins its lines with tabs.
            let is_cell = |cell: &str| !cell.is_empty() && !cell.starts_with(' ');
            let has_cells = first.iter().skip(1).all(is_cell) && rows.iter().any(|row| is_cell(&row[0]));
            (has_cells && rows.iter().all(is_like)).then_some(Self { separator, skipped: 0, columns: first.len() })
        };
        Self::find(text, wanted).filter(is_plain).or_else(|| SEPARATORS.into_iter().find_map(regular))
    }

    /// A header of one column shows no separator.
    pub fn or_separated_by(self, separator: u8) -> Self {
        if self.columns == 1 { Self { separator, ..self } } else { self }
    }
}

pub(super) struct Table {
    reader: csv::Reader<Feed>,
    separator: u8,
    has_quoting: bool,
    header: Option<Header>,
    /// Until a repeat of the header has been noted.
    notes: Option<Notes>,
}

impl Table {
    pub fn new(mut text: Text, Layout { separator, skipped, .. }: Layout, notes: &Notes) -> io::Result<Self> {
        let is_title = |line: &str| line.contains(char::is_alphanumeric) && !line.starts_with("sep=");
        if text.start.lines().take(skipped).any(is_title) {
            notes.borrow_mut().push(format!("its header is line {}, and what stands above is left out", skipped + 1));
        }
        (0..skipped).try_for_each(|_| text.next_line().map(drop))?;
        let is_fenced = text.start.trim_start().starts_with(FENCE);
        let rows: String = text.start.lines().skip(skipped).flat_map(|line| [line, "\n"]).collect();
        let has_quoting = separator != b'\t' || !has_bare_quotes(&rows);
        let feed = Feed { line: text.line, text, is_fenced, row: String::new(), served: 0 };
        Ok(Self {
            reader: reader(separator).quoting(has_quoting).from_reader(feed),
            separator,
            has_quoting,
            header: None,
            notes: Some(notes.clone()),
        })
    }
}

impl Entries for Table {
    fn next(&mut self) -> io::Result<Option<Entry>> {
        let mut record = StringRecord::new();
        while self.reader.read_record(&mut record)? {
            let feed = self.reader.get_mut();
            let row = std::mem::take(&mut feed.row);
            if self.has_quoting {
                check_quotes(&row, &record)?;
            }
            feed.served = 0;
            let mut cells: Vec<_> = record.iter().collect();
            // So pandas writes a missing value in a table of one column.
            if let Some(header) = self.header.as_ref().filter(|header| header.len() == 1 && row == "\"\"\n") {
                return Ok(Some(header.row(&cells, self.place())));
            }
            let Some(filled) = cells.iter().rposition(|cell| !cell.trim().is_empty()) else { continue };
            let Some(header) = &self.header else {
                self.header = Some(Header::new(&cells)?);
                continue;
            };
            if cells.len() < header.len() || filled >= header.len() {
                return Err(io::Error::other(format!(
                    "the row has {} cells and the header {}: a cell with a line break or {:?} needs quotes, and the \
                     first row must name the columns",
                    cells.len(),
                    header.len(),
                    char::from(self.separator)
                )));
            }
            if header.is_spaced {
                cells.iter_mut().skip(1).for_each(|cell| *cell = unspaced(cell));
            }
            if let Some(entry) = header.entry(&cells, self.place()) {
                return Ok(Some(entry));
            }
            if let Some(notes) = self.notes.take() {
                let line = self.reader.get_ref().line;
                notes.borrow_mut().push(format!("line {line} is the header again, and such lines are left out"));
            }
        }
        Ok(None)
    }

    fn place(&self) -> RowStart {
        RowStart::line(self.reader.get_ref().line)
    }
}

fn reader(separator: u8) -> ReaderBuilder {
    let mut builder = ReaderBuilder::new();
    builder.delimiter(separator).terminator(Terminator::Any(b'\n')).has_headers(false).flexible(true);
    builder
}

/// The whole rows in the `start` of a file, which may end inside one.
fn first_rows(start: &str, separator: u8) -> Vec<StringRecord> {
    let mut rows: Vec<_> = reader(separator).from_reader(start.as_bytes()).into_records().flatten().collect();
    rows.pop_if(|_| start.len() > BUFFER_BYTES / 2);
    rows
}

/// Many programs write TSV with no quoting at all. That shows where a quote opens a cell, and does not close it.
fn has_bare_quotes(start: &str) -> bool {
    let is_bare = |row: &StringRecord| {
        let written = row.position().and_then(|position| start.get(position.byte() as usize..));
        written.is_some_and(|written| check_quotes(written.trim_start_matches('\n'), row).is_err())
    };
    !start.contains("\"\"") && first_rows(start, b'\t').iter().any(is_bare)
}

fn unspaced(cell: &str) -> &str {
    cell.strip_prefix(' ').unwrap_or(cell)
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
    /// Whether the table was copied from a chat, with the fence round it.
    is_fenced: bool,
    /// The lines of the row that is being read.
    row: String,
    served: usize,
    /// Where that row begins.
    line: usize,
}

impl Feed {
    fn take_line(&mut self) -> io::Result<()> {
        let is_no_row = |line: &str| line.is_empty() || (self.is_fenced && line == FENCE);
        loop {
            if self.row.is_empty() {
                self.line = self.text.line;
            }
            match self.text.next_line()? {
                Some((_, line)) if self.row.is_empty() && is_no_row(line.trim()) => {}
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
