//! One sheet of an Excel workbook.

use std::fs::File;
use std::io::{self, BufReader, Seek};

use calamine::{Reader, SheetType, SheetVisible, Xlsx, XlsxError};

use super::cell_text::shown;
use super::header::{Header, MAX_TITLE_ROWS};
use super::{Entries, Entry, Notes, RowStart, Wanted, guarded, packed, splits};

/// A row's number, and the text of each cell that has any under its column's index.
type Row = (usize, Vec<(usize, Result<String, String>)>);

pub(super) struct Sheet {
    header: Header,
    rows: std::vec::IntoIter<Row>,
    row: usize,
}

impl Sheet {
    pub fn open(mut file: File, wanted: Wanted<'_>, notes: &Notes) -> io::Result<Self> {
        let archive = guarded("xlsx", || zip::ZipArchive::new(&file))?;
        let unpacked = archive.decompressed_size().unwrap_or_default().try_into().unwrap_or(u64::MAX);
        packed::check_expansion(file.metadata()?.len(), unpacked, packed::MAX_EXPANSION)?;
        file.rewind()?;
        let mut sheets = guarded("xlsx", || sheets(file))?;
        let header_of = |rows: &[Row]| {
            rows.iter()
                .take(MAX_TITLE_ROWS)
                .enumerate()
                .filter(|(_, row)| (wanted.are_columns)(&cells(row)))
                // A title may be a column's name by chance, but hardly have several.
                .min_by_key(|(_, (_, cells))| cells.len() == 1)
                .map(|(index, _)| index)
        };
        let has_others = sheets.len() > 1;
        // If no sheet has columns that can be used, the error will list those of the first.
        match sheets.iter().any(|(_, rows)| header_of(rows).is_some()) {
            true => sheets.retain(|(_, rows)| header_of(rows).is_some()),
            false => sheets.truncate(1),
        }
        if sheets.len() > 1 {
            let names: Vec<_> = sheets.iter().map(|(name, _)| name.as_str()).collect();
            let chosen = splits::choose_one(&names, wanted.purpose, "sheets").map_err(io::Error::other)?.to_owned();
            sheets.retain(|(name, _)| *name == chosen);
        }
        let (name, rows) = sheets.pop().unwrap_or_default();
        if has_others {
            notes.borrow_mut().push(format!("its rows are those of the sheet `{}`", name.escape_debug()));
        }
        let skipped = header_of(&rows).unwrap_or_default();
        let mut rows = rows.into_iter();
        let header = rows.nth(skipped).unwrap_or_default();
        if skipped > 0 {
            notes.borrow_mut().push(format!("its header is row {}, and what stands above is left out", header.0));
        }
        Ok(Self { header: Header::new(&cells(&header))?, rows, row: header.0 })
    }
}

impl Entries for Sheet {
    fn next(&mut self) -> io::Result<Option<Entry>> {
        for row in self.rows.by_ref() {
            self.row = row.0;
            for (column, cell) in &row.1 {
                let refuse = |problem: &str| Err(io::Error::other(format!("cell {} {problem}", column + 1)));
                match cell {
                    Err(problem) => return refuse(problem),
                    Ok(_) if *column >= self.header.len() => {
                        return refuse("has no name in the header: name or clear it");
                    }
                    Ok(_) => {}
                }
            }
            if let Some(entry) = self.header.entry(&cells(&row), RowStart::row(row.0)) {
                return Ok(Some(entry));
            }
        }
        Ok(None)
    }

    fn place(&self) -> RowStart {
        RowStart::row(self.row)
    }
}

fn cells((_, filled): &Row) -> Vec<&str> {
    let mut cells = vec![""; filled.iter().map(|(column, _)| column + 1).max().unwrap_or(0)];
    filled.iter().for_each(|(column, cell)| cells[*column] = cell.as_deref().unwrap_or_default());
    cells
}

/// The sheets that show and have anything in them. Cell by cell, since one far corner would make a range huge.
fn sheets(file: File) -> Result<Vec<(String, Vec<Row>)>, XlsxError> {
    const MAX_COLUMNS: u32 = 1 << 14;
    let mut workbook = Xlsx::new(BufReader::new(file))?;
    let mut sheets = Vec::new();
    for sheet in workbook.sheets_metadata().to_vec() {
        if (sheet.typ, sheet.visible) != (SheetType::WorkSheet, SheetVisible::Visible) {
            continue;
        }
        let merged = workbook.merge_cells_by_sheet_name(&sheet.name)?;
        let (mut reader, mut rows) = (workbook.worksheet_cells_reader(&sheet.name)?, Vec::<Row>::new());
        while let Some((cell, style)) = reader.next_cell_with_style_id()? {
            let format = reader.styles().get(style).and_then(|style| style.number_format.as_ref());
            let text = shown(cell.get_value(), format.map_or("", |format| &format.format_code));
            if text.as_ref().is_ok_and(|text| text.trim().is_empty()) {
                continue;
            }
            let (row, column) = cell.get_position();
            let filled = (column.min(MAX_COLUMNS) as usize, text);
            match rows.last_mut() {
                Some((last, cells)) if *last == row as usize + 1 => cells.push(filled),
                _ => rows.push((row as usize + 1, vec![filled])),
            }
        }
        // A cell that is merged down over several rows belongs to each, but only the first holds its text.
        for area in merged {
            let (top, column) = (area.start.0 as usize + 1, area.start.1 as usize);
            let from = rows.partition_point(|(row, _)| *row < top);
            let [(row, first), below @ ..] = &mut rows[from..] else { continue };
            let Some(cell) = first.iter().find(|(own, _)| (*row, *own) == (top, column)) else { continue };
            let below = below.iter_mut().take_while(|(row, _)| *row <= area.end.0 as usize + 1);
            below.for_each(|(_, cells)| cells.push(cell.clone()));
        }
        sheets.extend((!rows.is_empty()).then_some((sheet.name, rows)));
    }
    Ok(sheets)
}
