//! Splits a file of any format into records, a few megabytes at a time.

mod files;
mod json;
mod paragraphs;
#[cfg(feature = "parquet")]
mod parquet;
mod table;
mod text;

use std::borrow::Cow;
use std::fmt;
use std::fs::File;
use std::io;
use std::path::Path;

use candle_core::{Error, Result, bail};
use rayon::prelude::*;

pub(super) use self::files::{Files, Format};
use self::text::Text;
use super::{Record, RowResult};

const MAX_ROW_BYTES: usize = 16 << 20;
/// serde_json's own limit.
const MAX_NESTING: usize = 128;
/// How much is held at once: enough to keep every core busy.
const CHUNK_BYTES: usize = 4 << 20;
const CHUNK_ROWS: usize = 8192;
const HEADER: &str = "A table's first row must name its columns: remove any title or comment above it";

/// Where a row begins. Both count from 1, as editors do.
#[derive(Clone, Copy)]
struct Place {
    /// Only where rows need not have lines of their own.
    row: Option<usize>,
    line: Option<usize>,
}

impl Place {
    fn line(line: usize) -> Self {
        Self { row: None, line: Some(line) }
    }

    fn error(self, path: &Path, problem: impl fmt::Display) -> Error {
        let part = |name, number: Option<usize>| number.map(|number| format!(", {name} {number}")).unwrap_or_default();
        Error::msg(format!("{}{}{}: {problem}", path.display(), part("row", self.row), part("line", self.line)))
    }
}

/// One row. JSON is left unparsed, so that all cores can share that work.
struct Entry {
    place: Place,
    bytes: usize,
    body: Body,
}

enum Body {
    Json(String),
    Record(Record),
}

impl Entry {
    fn record(&self) -> RowResult<Cow<'_, Record>> {
        match &self.body {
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
    fn place(&self) -> Place;
}

/// A file that has at least one row.
pub(super) struct Reader<'a> {
    path: &'a Path,
    entries: Box<dyn Entries>,
    first: Entry,
}

impl<'a> Reader<'a> {
    pub fn open(path: &'a Path) -> Result<Self> {
        let mut entries = entries(path).map_err(|error| unreadable(path, error))?;
        match entries.next() {
            Ok(Some(first)) => Ok(Self { path, entries, first }),
            Ok(None) => bail!("{} is empty: it has no rows to train on", path.display()),
            Err(error) => Err(entries.place().error(path, error)),
        }
    }

    /// What `choose` makes of the first row's columns.
    pub fn columns<T>(&self, choose: impl FnOnce(&Record) -> RowResult<T>) -> Result<T> {
        let chosen = self.first.record().and_then(|record| choose(&record));
        chosen.map_err(|problem| match Format::of(self.path) {
            Format::Table(_) => Error::msg(format!("{}: {problem}. {HEADER}", self.path.display())),
            _ => self.first.place.error(self.path, problem),
        })
    }

    /// Runs `work` on all rows in parallel, and hands the results to `take` in file order.
    pub fn for_each<T: Send>(
        self,
        work: impl Fn(&Record) -> RowResult<T> + Sync,
        mut take: impl FnMut(T) -> Result<()>,
    ) -> Result<()> {
        let Self { path, mut entries, first } = self;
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
                return next.map(drop).map_err(|error| entries.place().error(path, error));
            }
            // Errors are collected with the rest, so that the one reported is the first in the file.
            let results: Vec<_> = chunk.par_iter().map(|entry| work(&*entry.record()?)).collect();
            for (entry, result) in chunk.iter().zip(results) {
                take(result.map_err(|problem| entry.place.error(path, problem))?)?;
            }
        }
    }
}

fn entries(path: &Path) -> io::Result<Box<dyn Entries>> {
    let file = File::open(path)?;
    Ok(match Format::of(path) {
        Format::Json => json::open(Text::new(file)?)?,
        Format::Table(separator) => Box::new(table::Table::new(Text::new(file)?, separator)),
        Format::Text => Box::new(paragraphs::Paragraphs(Text::new(file)?)),
        #[cfg(feature = "parquet")]
        Format::Parquet => Box::new(parquet::Rows::open(file)?),
        #[cfg(not(feature = "parquet"))]
        Format::Parquet => return Err(io::Error::other("Parquet needs the Cargo feature `parquet`")),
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

fn too_deep() -> String {
    format!("the row reaches the limit of {MAX_NESTING} levels of nesting")
}
