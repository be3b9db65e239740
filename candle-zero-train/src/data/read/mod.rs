//! Splits a file of any format into records, a few megabytes at a time.

#[cfg(feature = "parquet")]
mod arrow;
mod card;
#[cfg(feature = "xlsx")]
mod cell_text;
mod document;
mod encoding;
mod files;
mod header;
mod json;
mod origin;
mod packed;
mod paragraphs;
mod splits;
mod table;
mod text;
#[cfg(feature = "xlsx")]
mod workbook;

use std::borrow::Cow;
use std::cell::RefCell;
use std::fmt;
use std::io;
use std::path::Path;
use std::rc::Rc;

use candle_core::{Error, Result, bail};
use rayon::prelude::*;

use self::files::Format;
pub(super) use self::files::{Files, Source};
pub use self::origin::DataOrigin;
pub(crate) use self::splits::Purpose;
use self::text::Text;
use super::{Record, RowResult};

const MAX_ROW_BYTES: usize = 16 << 20;
/// How much is held at once: enough to keep every core busy.
const CHUNK_BYTES: usize = 4 << 20;
const CHUNK_ROWS: usize = 8192;

/// What a reader needs to know of its caller.
#[derive(Clone, Copy)]
pub(super) struct Wanted<'a> {
    pub purpose: Purpose,
    /// Whether rows with these columns can be used. It tells a table's header from a title above it.
    pub are_columns: &'a dyn Fn(&[&str]) -> bool,
    /// Whether a row's cells are lists, so that lists of words are one row and not a table's columns.
    pub has_lists: bool,
    /// Whether plain text has a row in each line, and not in each paragraph.
    pub lines_are_rows: bool,
}

/// What the user should hear of how a file was read.
type Notes = Rc<RefCell<Vec<String>>>;

/// Where a row begins. Both count from 1, as editors do.
#[derive(Clone, Copy)]
struct RowStart {
    /// Only where rows need not have lines of their own.
    row: Option<usize>,
    line: Option<usize>,
}

impl RowStart {
    fn line(line: usize) -> Self {
        Self { row: None, line: Some(line) }
    }

    fn row(row: usize) -> Self {
        Self { row: Some(row), line: None }
    }

    fn error(self, source: &Source, problem: impl fmt::Display) -> Error {
        let part = |name, number: Option<usize>| number.map(|number| format!(", {name} {number}")).unwrap_or_default();
        Error::msg(format!("{source}{}{}: {problem}", part("row", self.row), part("line", self.line)))
    }
}

/// One row. JSON is left unparsed, so that all cores can share that work.
struct Entry {
    place: RowStart,
    bytes: usize,
    body: Body,
}

enum Body {
    Json(String),
    Record(Record),
}

impl Entry {
    fn json(place: RowStart, text: String) -> Self {
        Self { place, bytes: text.len(), body: Body::Json(text) }
    }

    fn record(&self) -> RowResult<Cow<'_, Record>> {
        match &self.body {
            _ if self.bytes > MAX_ROW_BYTES => Err(too_long().to_string()),
            Body::Json(text) => json::parse(text, self.place).map(Cow::Owned),
            Body::Record(record) => Ok(Cow::Borrowed(record)),
        }
    }
}

/// The rows of one format.
trait Entries {
    /// The next row that is not blank.
    fn next(&mut self) -> io::Result<Option<Entry>>;

    /// Where the last error was found.
    fn place(&self) -> RowStart;

    fn is_prose(&self) -> bool {
        false
    }
}

/// A file that has at least one row.
pub(super) struct Reader<'a> {
    source: &'a Source,
    entries: Box<dyn Entries>,
    first: Entry,
    notes: Notes,
}

impl<'a> Reader<'a> {
    pub fn open(source: &'a Source, wanted: Wanted<'_>) -> Result<Self> {
        let notes = Notes::default();
        let opened = entries(source, wanted, &notes);
        let mut entries = opened.map_err(|error| Error::msg(format!("cannot read {source}: {error}")))?;
        match entries.next() {
            Ok(Some(first)) => Ok(Self { source, entries, first, notes }),
            Ok(None) => bail!("{source} is empty: it has no rows"),
            Err(error) => Err(entries.place().error(source, error)),
        }
    }

    /// Whether its rows are the paragraphs of plain text.
    pub fn is_prose(&self) -> bool {
        self.entries.is_prose()
    }

    /// What `choose` makes of the first row's columns.
    pub fn columns<T>(&self, choose: impl FnOnce(&Record) -> RowResult<T>) -> Result<T> {
        let chosen = self.first.record().and_then(|record| choose(&record));
        chosen.map_err(|problem| self.first.place.error(self.source, problem))
    }

    /// Runs `work` on all rows in parallel, and hands the results to `take` in file order. Returns notes for the user.
    pub fn for_each<T: Send>(
        self,
        work: impl Fn(&Record) -> RowResult<T> + Sync,
        mut take: impl FnMut(T) -> Result<()>,
    ) -> Result<Vec<String>> {
        let Self { source, mut entries, first, notes } = self;
        let mut next = Ok(Some(first));
        loop {
            let (mut chunk, mut bytes) = (Vec::new(), 0);
            while bytes < CHUNK_BYTES
                && chunk.len() < CHUNK_ROWS
                && let Some(entry) = next.as_mut().ok().and_then(Option::take)
            {
                bytes += entry.bytes;
                chunk.push(entry);
                next = entries.next();
            }
            if chunk.is_empty() {
                return next.map(|_| notes.take()).map_err(|error| entries.place().error(source, error));
            }
            // Errors are collected with the rest, so that the one reported is the first in the file.
            let results: Vec<_> = chunk.par_iter().map(|entry| work(&*entry.record()?)).collect();
            for (entry, result) in chunk.iter().zip(results) {
                take(result.map_err(|problem| entry.place.error(source, problem))?)?;
            }
        }
    }
}

fn entries(source: &Source, wanted: Wanted<'_>, notes: &Notes) -> io::Result<Box<dyn Entries>> {
    let text = || Text::new(packed::stream(source)?, notes);
    Ok(match source.format {
        Format::Json => json::open(text()?, wanted, notes)?,
        Format::Table(_) | Format::Text => {
            let text = text()?;
            let layout = match source.format {
                _ if json::begins(&text) => return json::open(text, wanted, notes),
                Format::Table(separator) => {
                    let layout = table::Layout::find(&text, wanted);
                    Some(layout.unwrap_or_else(|| table::Layout::of_first_line(&text)).or_separated_by(separator))
                }
                // Spreadsheets export tables under this name too.
                _ => table::Layout::in_plain_text(&text, wanted),
            };
            match layout {
                Some(layout) => Box::new(table::Table::new(text, layout, notes)?),
                None => Box::new(paragraphs::Paragraphs::new(text, wanted.lines_are_rows)),
            }
        }
        #[cfg(feature = "parquet")]
        Format::Parquet => Box::new(arrow::Rows::of_parquet(packed::file(source)?)?),
        #[cfg(feature = "parquet")]
        Format::Arrow => Box::new(arrow::Rows::of_arrow(packed::file(source)?)?),
        #[cfg(not(feature = "parquet"))]
        Format::Parquet | Format::Arrow => return Err(io::Error::other("it needs the Cargo feature `parquet`")),
        #[cfg(feature = "xlsx")]
        Format::Workbook => Box::new(workbook::Sheet::open(packed::file(source)?, wanted, notes)?),
        #[cfg(not(feature = "xlsx"))]
        Format::Workbook => return Err(io::Error::other("it needs the Cargo feature `xlsx`")),
    })
}

pub(super) fn unreadable(path: &Path, error: io::Error) -> Error {
    Error::msg(format!("cannot read {}: {error}", path.display()))
}

fn too_long() -> io::Error {
    io::Error::other(format!(
        "the row is longer than the limit of {} MiB: split it, or close the quote or bracket that is open",
        MAX_ROW_BYTES >> 20
    ))
}

/// Runs a reader of a binary format. Some of them panic at damage.
#[cfg(any(feature = "parquet", feature = "xlsx"))]
fn guarded<T, E: fmt::Display>(format: &str, read: impl FnOnce() -> std::result::Result<T, E>) -> io::Result<T> {
    let cause = match std::panic::catch_unwind(std::panic::AssertUnwindSafe(read)) {
        Ok(Ok(value)) => return Ok(value),
        Ok(Err(error)) => error.to_string(),
        Err(_) => "its reader gave up".to_owned(),
    };
    Err(io::Error::other(format!("this is not a whole {format} file ({})", cause.escape_debug())))
}
