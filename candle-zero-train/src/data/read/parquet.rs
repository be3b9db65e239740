//! Parquet, a row at a time.

use std::fs::File;
use std::io;
use std::panic::{AssertUnwindSafe, catch_unwind};

use parquet::errors::ParquetError;
use parquet::file::reader::{FileReader, SerializedFileReader};
use parquet::record::reader::RowIter;
use parquet::record::{Field, Row};
use serde_json::Value;

use super::{Body, Entries, Entry, MAX_NESTING, MAX_ROW_BYTES, Place, too_deep, too_long};
use crate::data::Record;

/// Each column holds this many rows' values at once.
const BATCH_ROWS: usize = 64;

pub(super) struct Rows {
    rows: RowIter<'static>,
    row: usize,
}

impl Rows {
    pub fn open(file: File) -> io::Result<Self> {
        let reader = guarded(|| SerializedFileReader::new(file))?;
        let metadata = reader.metadata();
        if metadata.file_metadata().schema_descr().columns().iter().any(|leaf| leaf.path().parts().len() >= MAX_NESTING)
        {
            return Err(io::Error::other(too_deep()));
        }
        // This much shows before a page is unpacked.
        for group in metadata.row_groups() {
            let most = group.num_rows().max(1).saturating_mul(MAX_ROW_BYTES as i64);
            if group.columns().iter().any(|column| column.uncompressed_size() > most) {
                return Err(too_long());
            }
        }
        Ok(Self { rows: RowIter::from_file_into(Box::new(reader)).with_batch_size(BATCH_ROWS), row: 0 })
    }
}

impl Entries for Rows {
    fn next(&mut self) -> io::Result<Option<Entry>> {
        self.row += 1;
        let mut bytes = 0;
        let read = || Ok(self.rows.next().transpose()?.map(|row| columns(&row, &mut bytes).collect()));
        let Some(record) = guarded(read)? else { return Ok(None) };
        if bytes > MAX_ROW_BYTES {
            return Err(too_long());
        }
        Ok(Some(Entry { place: self.place(), bytes, body: Body::Record(record) }))
    }

    fn place(&self) -> Place {
        Place { row: Some(self.row), line: None }
    }
}

/// The record API panics at some damage and at some rare types.
fn guarded<T>(read: impl FnOnce() -> Result<T, ParquetError>) -> io::Result<T> {
    let cause = match catch_unwind(AssertUnwindSafe(read)) {
        Ok(Ok(value)) => return Ok(value),
        Ok(Err(error)) => error.to_string(),
        Err(_) => "its reader gave up".to_owned(),
    };
    Err(io::Error::other(format!(
        "this is not a whole Parquet file with no compression, Snappy, gzip or Zstandard ({})",
        cause.escape_debug()
    )))
}

fn columns(row: &Row, bytes: &mut usize) -> impl Iterator<Item = (String, Value)> {
    row.get_column_iter().map(|(name, field)| (name.clone(), value(field, bytes)))
}

/// The field as JSON would hold it. Adds its size to `bytes`.
fn value(field: &Field, bytes: &mut usize) -> Value {
    let value: Value = match *field {
        Field::Null => Value::Null,
        Field::Bool(value) => value.into(),
        Field::Byte(value) => value.into(),
        Field::Short(value) => value.into(),
        Field::Int(value) => value.into(),
        Field::Long(value) => value.into(),
        Field::UByte(value) => value.into(),
        Field::UShort(value) => value.into(),
        Field::UInt(value) => value.into(),
        Field::ULong(value) => value.into(),
        Field::Float(value) => value.into(),
        Field::Double(value) => value.into(),
        Field::Str(ref text) => text.as_str().into(),
        // Some writers store text as bytes. Anything else, such as an image, cannot be trained on.
        Field::Bytes(ref data) => data.as_utf8().ok().into(),
        // A struct has every field that any row gave it, so the nulls were never written.
        Field::Group(ref row) => columns(row, bytes).filter(|(_, value)| !value.is_null()).collect::<Record>().into(),
        Field::ListInternal(ref list) => list.elements().iter().map(|item| value(item, bytes)).collect(),
        Field::MapInternal(ref map) => {
            let name = |key: &Field| if let Field::Str(text) = key { text.clone() } else { key.to_string() };
            map.entries().iter().map(|(key, item)| (name(key), value(item, bytes))).collect()
        }
        ref other => other.to_string().into(),
    };
    *bytes += value.as_str().map_or(size_of::<u64>(), str::len);
    value
}
