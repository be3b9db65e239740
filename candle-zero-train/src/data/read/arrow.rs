//! Parquet and Arrow, a row at a time.

use std::fs::File;
use std::io::{self, BufRead, BufReader};

use arrow_array::cast::AsArray;
use arrow_array::{Array, RecordBatch, RecordBatchReader};
use arrow_cast::display::array_value_to_string;
use arrow_ipc::reader::{FileReader, StreamReader};
use arrow_schema::{ArrowError, DataType, Schema};
use parquet::arrow::arrow_reader::ParquetRecordBatchReaderBuilder;
use serde_json::Value;

use super::{Body, Entries, Entry, MAX_ROW_BYTES, RowStart, guarded, too_long};
use crate::data::Record;
use crate::data::value::{LONG_LIST_BYTES, MAX_NESTING, class, long_list};

/// Each of Parquet's columns holds this many rows' values at once.
const BATCH_ROWS: usize = 64;

type Batches = Box<dyn RecordBatchReader>;

pub(super) struct Rows {
    format: &'static str,
    batches: Batches,
    /// What `datasets` has noted of each column.
    features: Value,
    /// What is left of the batch that is being read.
    batch: Option<RecordBatch>,
    row: usize,
}

impl Rows {
    pub fn of_parquet(file: File) -> io::Result<Self> {
        let format = "Parquet";
        let builder = guarded(format, || ParquetRecordBatchReaderBuilder::try_new(file))?;
        if builder.parquet_schema().columns().iter().any(|leaf| leaf.path().parts().len() >= MAX_NESTING) {
            return Err(io::Error::other(format!("its columns reach the limit of {MAX_NESTING} levels of nesting")));
        }
        // This much shows before a page is unpacked.
        for group in builder.metadata().row_groups() {
            let most = group.num_rows().max(1).saturating_mul(MAX_ROW_BYTES as i64);
            if group.columns().iter().any(|column| column.uncompressed_size() > most) {
                return Err(too_long());
            }
        }
        let features = features(builder.schema());
        let batches = Box::new(guarded(format, || builder.with_batch_size(BATCH_ROWS).build())?);
        Ok(Self { format, batches, features, batch: None, row: 0 })
    }

    pub fn of_arrow(file: File) -> io::Result<Self> {
        let (format, mut file) = ("Arrow", BufReader::new(file));
        let batches: Batches = match file.fill_buf()?.starts_with(b"ARROW1") {
            true => Box::new(guarded(format, || FileReader::try_new(file, None))?),
            false => Box::new(guarded(format, || StreamReader::try_new(file, None))?),
        };
        Ok(Self { format, features: features(&batches.schema()), batches, batch: None, row: 0 })
    }

    fn read(&mut self, bytes: &mut usize) -> Result<Option<Record>, ArrowError> {
        loop {
            if let Some(batch) = self.batch.take().filter(|batch| batch.num_rows() > 0) {
                self.batch = Some(batch.slice(1, batch.num_rows() - 1));
                let fields = batch.schema_ref().fields().iter().zip(batch.columns());
                let record = fields.map(|(field, column)| {
                    let feature = &self.features[field.name()];
                    let cell = match feature["names"].as_array().or(feature["feature"]["names"].as_array()) {
                        Some(names) => named(value(column, 0, bytes)?, names),
                        None => cell(column, bytes)?,
                    };
                    Ok((field.name().clone(), cell))
                });
                return record.collect::<Result<_, _>>().map(Some);
            }
            let Some(batch) = self.batches.next() else { return Ok(None) };
            self.batch = Some(batch?);
        }
    }
}

impl Entries for Rows {
    fn next(&mut self) -> io::Result<Option<Entry>> {
        self.row += 1;
        let mut bytes = 0;
        let record = guarded(self.format, || self.read(&mut bytes))?;
        Ok(record.map(|record| Entry { place: self.place(), bytes, body: Body::Record(record) }))
    }

    fn place(&self) -> RowStart {
        RowStart::row(self.row)
    }
}

fn features(schema: &Schema) -> Value {
    let noted = schema.metadata().get("huggingface").and_then(|noted| noted.parse::<Value>().ok());
    noted.unwrap_or_default()["info"]["features"].clone()
}

/// A `ClassLabel`, or a list of them. One of -1 is none.
fn named(cell: Value, names: &[Value]) -> Value {
    match cell {
        Value::Array(items) => items.into_iter().map(|item| named(item, names)).collect(),
        _ if cell == -1 => Value::Null,
        _ => cell.as_u64().and_then(|number| Some(class(number, names.get(number as usize)?))).unwrap_or(cell),
    }
}

/// A column's first value. A long list of integers is left as text, as it is in JSON.
fn cell(column: &dyn Array, bytes: &mut usize) -> Result<Value, ArrowError> {
    let is_long = |items: &dyn Array| items.data_type().is_integer() && 2 * items.len() >= LONG_LIST_BYTES;
    if !items(column, 0).is_some_and(|items| is_long(&items)) {
        return value(column, 0, bytes);
    }
    array_value_to_string(column, 0).inspect(|text| *bytes += text.len()).map(|text| long_list(&text))
}

fn items(array: &dyn Array, index: usize) -> Option<arrow_array::ArrayRef> {
    match array.data_type() {
        DataType::List(_) => Some(array.as_list::<i32>().value(index)),
        DataType::LargeList(_) => Some(array.as_list::<i64>().value(index)),
        DataType::FixedSizeList(..) => Some(array.as_fixed_size_list().value(index)),
        _ => None,
    }
}

/// One element as JSON would hold it. Adds its size to `bytes`.
fn value(array: &dyn Array, index: usize, bytes: &mut usize) -> Result<Value, ArrowError> {
    *bytes += size_of::<u64>();
    if array.is_null(index) || array.data_type().is_null() || *bytes > MAX_ROW_BYTES {
        return Ok(Value::Null);
    }
    if let Some(items) = items(array, index) {
        return (0..items.len()).map(|index| value(&items, index, bytes)).collect();
    }
    // Some writers store text as bytes. Anything else, such as an image, only shows that it is there.
    let binary =
        |data: &[u8]| str::from_utf8(data).map_or_else(|_| serde_json::json!({"bytes": data.len()}), Value::from);
    let value = match array.data_type() {
        DataType::Struct(fields) => {
            let mut record = Record::new();
            for (field, column) in fields.iter().zip(array.as_struct().columns()) {
                // A struct has every field that any row gave it, so the nulls were never written.
                let value = Some(value(column, index, bytes)?).filter(|value| !value.is_null());
                record.extend(value.map(|value| (field.name().clone(), value)));
            }
            record.into()
        }
        DataType::Map(..) => {
            let pairs = array.as_map().value(index);
            let pair = |at| Ok((array_value_to_string(pairs.column(0), at)?, value(pairs.column(1), at, bytes)?));
            (0..pairs.len()).map(pair).collect::<Result<Record, ArrowError>>()?.into()
        }
        DataType::Binary => binary(array.as_binary::<i32>().value(index)),
        DataType::LargeBinary => binary(array.as_binary::<i64>().value(index)),
        DataType::BinaryView => binary(array.as_binary_view().value(index)),
        DataType::Boolean => array.as_boolean().value(index).into(),
        // NaN is pandas' null.
        kind if kind.is_integer() || kind.is_floating() => {
            array_value_to_string(array, index)?.parse().unwrap_or_default()
        }
        // The names of time zones would need a database, and the instant is the same without.
        DataType::Timestamp(unit, Some(_)) => {
            array_value_to_string(&arrow_cast::cast(&array.slice(index, 1), &DataType::Timestamp(*unit, None))?, 0)?
                .into()
        }
        _ => array_value_to_string(array, index)?.into(),
    };
    *bytes += value.as_str().map_or(0, str::len);
    Ok(value)
}
