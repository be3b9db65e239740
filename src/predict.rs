//! `candle-zero predict`.

use std::fs::File;
use std::io::Write;
use std::path::{Path, PathBuf};

use candle_core::{Error, Result, bail};
use clap::Args;

use crate::console::print_result;
use crate::failure::Failure;
use crate::flags::Given;
use crate::inference::RowFlags;

#[derive(Args)]
pub struct Flags {
    /// A new file, which gets a JSON line for each row [default: standard output]
    #[arg(long, value_name = "FILE")]
    output: Option<PathBuf>,
    #[command(flatten)]
    rows: RowFlags,
}

pub fn run(flags: &Flags, given: &Given) -> std::result::Result<(), Failure> {
    flags.output.as_deref().map_or(Ok(()), check_free).map_err(Failure::BadInput)?;
    let (launch, inference) = flags.rows.open(given)?;
    let predictor = inference.predictor().map_err(Failure::BadInput)?;
    launch.run(|group| {
        let ((engine, model), mut file) = (inference.load(group)?, None);
        predictor.run(&engine, &model, flags.rows.per_device_eval_batch_size, |row| match &flags.output {
            _ if engine.group().rank() > 0 => Ok(()),
            None => print_result(row),
            Some(path) => append(&mut file, path, &(row + "\n")).map_err(|error| unwritable(path, &error)),
        })
    })
}

fn unwritable(path: &Path, error: &std::io::Error) -> Error {
    Error::Msg(format!("cannot write {}: {error}", path.display()))
}

fn check_free(path: &Path) -> Result<()> {
    if path.metadata().is_ok_and(|found| found.is_dir() || (found.is_file() && found.len() > 0)) {
        bail!("{} exists already: choose another --output, or move it away", path.display());
    }
    let ending = path.extension().unwrap_or_default().to_ascii_lowercase();
    if ["csv", "tsv", "xlsx", "parquet", "arrow", "gz", "zip"].iter().any(|other| ending == *other) {
        bail!("{} would get JSON lines: give an --output that ends in .jsonl", path.display());
    }
    let folder = std::path::absolute(path)?.parent().map(Path::to_owned).unwrap_or_default();
    folder.read_dir().map(drop).map_err(|error| unwritable(path, &error))
}

/// The first line makes the file, so that a run which fails before it leaves none.
fn append(file: &mut Option<File>, path: &Path, line: &str) -> std::io::Result<()> {
    match file {
        Some(file) => file,
        None => file.insert(File::options().append(true).create(true).open(path)?),
    }
    .write_all(line.as_bytes())
}
