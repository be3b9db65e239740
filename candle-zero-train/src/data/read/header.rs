//! The first row of a table or a sheet, which names the cells of the others.

use std::collections::HashSet;
use std::io;

use serde_json::Value;

use super::{Body, Entry, RowStart};

/// A header is looked for in this many rows from the top.
pub(super) const MAX_TITLE_ROWS: usize = 32;

pub(super) struct Header {
    names: Vec<String>,
    /// Who types "a, b" in the header types the rows so too.
    pub is_spaced: bool,
}

impl Header {
    pub fn new(cells: &[&str]) -> io::Result<Self> {
        let mut cells = cells.to_vec();
        // Spreadsheets leave empty cells at the end.
        while cells.pop_if(|name| name.trim().is_empty()).is_some() {}
        let is_spaced = cells.len() > 1 && cells[1..].iter().all(|name| name.starts_with(' '));
        // As pandas names them, which itself leaves the column of its index without a name.
        let name = |(index, name): (usize, &&str)| match name.trim() {
            "" => format!("Unnamed: {index}"),
            name => name.to_owned(),
        };
        let (names, mut seen): (Vec<_>, _) = (cells.iter().enumerate().map(name).collect(), HashSet::new());
        match names.iter().find(|name| !seen.insert(name.to_lowercase())) {
            Some(name) => Err(io::Error::other(format!("two columns are named `{}`: rename one", name.escape_debug()))),
            None => Ok(Self { names, is_spaced }),
        }
    }

    pub fn len(&self) -> usize {
        self.names.len()
    }

    /// `None` for a row that is blank, or the header again, as in files that were joined end to end.
    /// A cell that is empty or absent is null.
    pub fn entry(&self, cells: &[&str], place: RowStart) -> Option<Entry> {
        let is_repeated =
            || self.names.iter().zip(cells).all(|(name, cell)| [name.as_str(), ""].contains(&cell.trim()));
        let filled = cells.iter().filter(|cell| !cell.trim().is_empty()).count();
        if filled == 0 || (filled >= self.names.len().min(2) && is_repeated()) {
            return None;
        }
        Some(self.row(cells, place))
    }

    pub fn row(&self, cells: &[&str], place: RowStart) -> Entry {
        let value =
            |index: usize| cells.get(index).filter(|cell| !cell.is_empty()).map_or(Value::Null, |&cell| cell.into());
        let record = self.names.iter().enumerate().map(|(index, name)| (name.clone(), value(index))).collect();
        // Every row holds a copy of the names.
        let bytes = cells.iter().map(|cell| cell.len()).chain(self.names.iter().map(|name| name.len() + 64)).sum();
        Entry { place, bytes, body: Body::Record(record) }
    }
}
