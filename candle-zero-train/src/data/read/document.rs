//! A file that is one JSON object, which holds all the rows.
//!
//! | Form | Written by |
//! | --- | --- |
//! | `{"version": 1, "data": [row, ...]}`, or a list for each split | Many datasets; pandas' `orient="table"` |
//! | `{"columns": [...], "data": [[cell, ...], ...]}` | pandas' `orient="split"` |
//! | `{column: {index: cell, ...}, ...}` | pandas' `to_json()` |
//! | `{column: [cell, ...], ...}` | `Dataset.to_dict()` |
//! | `{index: row, ...}` | pandas' `orient="index"` |

use std::io;
use std::ops::Range;

use super::json::Nesting;
use super::{Entries, Entry, Notes, RowStart, Wanted, splits};
use crate::data::RowResult;
use crate::data::columns::{CHATS, is_a_rows_field, is_a_rows_list};
use crate::data::fields::{describes_a_file, is_among};

/// Some of the document's bytes.
type Span = Range<usize>;

pub(super) struct Document {
    text: String,
    rows: Rows,
    taken: usize,
    /// A place in `text`, and its line in the file.
    counted: (usize, usize),
}

enum Rows {
    /// With the members of the wrapping that belong to each of them, as JSON that ends in a comma.
    Objects(Vec<Span>, String),
    /// The quoted names of the columns, and a list of cells for each row.
    Cells(Vec<Span>, Vec<Vec<Span>>),
}

impl Document {
    /// Gives `text` back if it is no document, but one row.
    pub fn open(text: String, start: RowStart, wanted: Wanted<'_>, notes: &Notes) -> RowResult<Result<Self, String>> {
        Ok(match Json(&text).rows(wanted, notes)? {
            Some(rows) => Ok(Self { text, rows, taken: 0, counted: (0, start.line.unwrap_or(1)) }),
            None => Err(text),
        })
    }
}

impl Entries for Document {
    fn next(&mut self) -> io::Result<Option<Entry>> {
        let (index, text) = (self.taken, |span: &Span| &self.text[span.clone()]);
        self.taken += 1;
        Ok(match &self.rows {
            Rows::Objects(rows, shared) => rows.get(index).map(|row| {
                let (from, line) = self.counted;
                self.counted = (row.start, line + self.text[from..row.start].matches('\n').count());
                let whole = text(row).replacen('{', &format!("{{{shared}"), 1);
                Entry::json(RowStart { row: Some(index + 1), line: Some(self.counted.1) }, whole)
            }),
            Rows::Cells(names, rows) => match rows.get(index) {
                Some(cells) if cells.len() != names.len() => {
                    let problem = format!("the row has {} cells and `columns` {}", cells.len(), names.len());
                    return Err(io::Error::other(problem));
                }
                cells => cells.map(|cells| {
                    let fields = names.iter().zip(cells).map(|(name, cell)| format!("{}:{}", text(name), text(cell)));
                    Entry::json(RowStart::row(index + 1), format!("{{{}}}", fields.collect::<Vec<_>>().join(",")))
                }),
            },
        })
    }

    fn place(&self) -> RowStart {
        RowStart::row(self.taken)
    }
}

/// Text that is split along its brackets, but not parsed.
#[derive(Clone, Copy)]
struct Json<'a>(&'a str);

impl<'a> Json<'a> {
    fn rows(self, wanted: Wanted<'_>, notes: &Notes) -> RowResult<Option<Rows>> {
        let Some(members) = self.members(&self.trimmed(0..self.0.len())) else { return Ok(None) };
        let member = |name: &str| members.iter().find(|(key, _)| self.name(key) == name).map(|(_, value)| value);
        let list = |name: &str| self.items(member(name)?, '[', ']');
        if let (Some(names), Some(rows)) = (list("columns"), list("data"))
            && let Some(rows) = rows.iter().map(|row| self.items(row, '[', ']')).collect()
        {
            return Ok(Some(Rows::Cells(names, rows)));
        }
        let begins_with = |value: &Span, bracket: char| {
            self.0[value.clone()].strip_prefix('[').is_some_and(|items| items.trim_start().starts_with(bracket))
        };
        let names: Vec<_> = members.iter().map(|(key, _)| self.name(key)).collect();
        let lists = members.iter().filter(|(_, value)| begins_with(value, '{')).map(|(key, _)| self.name(key));
        let (of_a_row, of_rows): (Vec<_>, Vec<_>) = lists.partition(|name| is_a_rows_list(name));
        // A chat's messages may each be JSON in a string, but a column of chats has a list in each cell.
        let is_one_chat = CHATS.into_iter().any(|name| {
            let first = list(name).and_then(|items| items.into_iter().next());
            first.is_some_and(|first| self.0[first].starts_with("\"{"))
        });
        let is_one_list = wanted.has_lists
            && members.iter().any(|(_, value)| begins_with(value, '"'))
            && !members.iter().any(|(_, value)| begins_with(value, '['));
        let is_one_row = !of_a_row.is_empty() || is_one_chat || is_one_list;
        if let Some(rows) = self.of_columns(&members, (wanted.are_columns)(&names)).filter(|_| !is_one_row) {
            return Ok(Some(rows));
        }
        // What looks like a row's own field must not be dropped as part of the wrapping.
        if of_rows.is_empty() || (wanted.are_columns)(&names) || names.iter().any(|name| is_a_rows_field(name)) {
            return Ok(None);
        }
        let chosen = splits::choose_one(&of_rows, wanted.purpose, "lists")?;
        notes.borrow_mut().push(format!("its rows are those of `{}`", chosen.escape_debug()));
        let is_shared = |(key, value): &&(Span, Span)| {
            let (name, value) = (self.name(key), &self.0[value.clone()]);
            let is_of_pandas = name == "schema" && value.contains("\"pandas_version\"");
            value.starts_with(['"', '[', '{']) && !(of_rows.contains(&name) || describes_a_file(name) || is_of_pandas)
        };
        let shared = members.iter().filter(is_shared).flat_map(|(key, value)| [&self.0[key.start..value.end], ","]);
        Ok(list(chosen).map(|rows| Rows::Objects(rows, shared.collect())))
    }

    /// The rows, if every member is a column of the same length, or every member a row.
    fn of_columns(self, members: &[(Span, Span)], are_columns: bool) -> Option<Rows> {
        let is_index = |key: &Span| self.name(key).parse::<u64>().is_ok();
        let values = || members.iter().map(|(_, value)| value);
        let first = &members.first()?.1;
        let mut columns: Vec<Vec<Span>> = Vec::new();
        if self.0[first.clone()].starts_with('[') {
            columns = values().map(|value| self.items(value, '[', ']')).collect::<Option<_>>()?;
            // Lists of numbers alone are the tokens of one row, and a list of objects is the rows themselves.
            columns
                .iter()
                .find(|cells| cells.first().is_some_and(|cell| self.0[cell.clone()].starts_with(['"', '['])))?;
            columns.iter().all(|cells| !cells.iter().all(|cell| self.0[cell.clone()].starts_with('{'))).then_some(())?;
        } else {
            let index = self.members(first)?;
            // An index may be of names too, but one row's prompt and response may each be a message.
            let is_a_message = index.iter().any(|(key, _)| is_among(self.name(key), "role from"));
            let has_index = index.iter().all(|(key, _)| is_index(key)) || (are_columns && !is_a_message);
            let has_rows = members.iter().all(|(key, _)| is_index(key)) || !has_index;
            if has_rows {
                let is_row = |(key, value): &(Span, Span)| {
                    self.0[value.clone()].starts_with('{') && !is_a_rows_list(self.name(key))
                };
                return members.iter().all(is_row).then(|| Rows::Objects(values().cloned().collect(), String::new()));
            }
            for value in values() {
                let (keys, cells): (Vec<_>, Vec<_>) = self.members(value)?.into_iter().unzip();
                keys.iter().map(|key| self.name(key)).eq(index.iter().map(|(key, _)| self.name(key))).then_some(())?;
                columns.push(cells);
            }
        }
        let len = columns[0].len();
        columns.iter().all(|cells| cells.len() == len).then(|| {
            let rows = (0..len).map(|row| columns.iter().map(|cells| cells[row].clone()).collect());
            Rows::Cells(members.iter().map(|(key, _)| key.clone()).collect(), rows.collect())
        })
    }

    fn name(self, key: &Span) -> &'a str {
        self.0[key.clone()].trim_matches('"')
    }

    fn trimmed(self, span: Span) -> Span {
        let text = self.0[span.clone()].trim_end();
        span.start + text.len() - text.trim_start().len()..span.start + text.len()
    }

    /// The items of `span`, if it has these brackets.
    fn items(self, span: &Span, opening: char, closing: char) -> Option<Vec<Span>> {
        self.0[span.clone()].strip_prefix(opening)?.strip_suffix(closing)?;
        Some(self.split(span.start + 1..span.end - 1, b','))
    }

    /// The quoted keys and the values of `span`, if it is an object.
    fn members(self, span: &Span) -> Option<Vec<(Span, Span)>> {
        let member = |item| <[Span; 2]>::try_from(self.split(item, b':')).ok().map(<(Span, Span)>::from);
        self.items(span, '{', '}')?.into_iter().map(member).collect()
    }

    fn split(self, span: Span, separator: u8) -> Vec<Span> {
        let (mut nesting, mut pieces, mut start) = (Nesting::default(), Vec::new(), span.start);
        for (at, &byte) in span.clone().zip(&self.0.as_bytes()[span.clone()]) {
            nesting.take(byte);
            if byte == separator && nesting.depth == 0 && !nesting.in_string {
                pieces.push(self.trimmed(start..at));
                start = at + 1;
            }
        }
        pieces.extend(Some(self.trimmed(start..span.end)).filter(|last| !last.is_empty()));
        pieces
    }
}
