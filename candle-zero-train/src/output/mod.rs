//! The output folder of a run or an export. [`Folder`] has the rule for what may be replaced in it.

mod folder;
mod inputs;
mod lock;
pub(crate) mod metrics;
pub(crate) mod model;
mod model_files;
pub(crate) mod room;

use std::fs;
use std::io::ErrorKind;
use std::path::Path;

use candle_core::{Error, Result, bail};
use candle_zero::Checkpoint;
pub(crate) use folder::{Folder, Proof, Sums};
pub(crate) use lock::Lock;
pub(crate) use model_files::{CONFIG, ModelFiles};
use tempfile::TempDir;

use crate::checkpoints;

pub(crate) fn failed(path: &Path, error: std::io::Error) -> Error {
    Error::Msg(format!("cannot write {}: {error}", path.display()))
}

/// Whether `path` has a scheme, such as `s3://`. One letter is a drive of Windows.
pub fn is_address(path: &str) -> bool {
    path.find("://").is_some_and(|scheme| scheme > 1)
}

/// Fails unless `path`, and the folders that lead to it, could be made. Leaves no trace.
pub(crate) fn check_writable(path: &Path) -> Result<()> {
    let absolute = std::path::absolute(path).map_err(|error| failed(path, error))?;
    let existing = absolute.ancestors().find(|path| path.symlink_metadata().is_ok()).unwrap_or(&absolute);
    tempfile::tempfile_in(existing).map(drop).map_err(|error| failed(path, error))
}

/// Also makes `parent`, which a user may have tidied away while the run lasted.
pub(crate) fn new_folder_in(parent: &Path, prefix: &str) -> Result<TempDir> {
    let made = fs::create_dir_all(parent).and_then(|()| TempDir::with_prefix_in(prefix, parent));
    made.map_err(|error| failed(parent, error))
}

/// In order; none if there is no such folder.
pub(crate) fn names_in(folder: &Path) -> Result<Vec<String>> {
    let entries = match fs::read_dir(folder) {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(Vec::new()),
        entries => entries.map_err(|error| failed(folder, error))?,
    };
    let mut names: Vec<_> = entries.flatten().map(|entry| entry.file_name().to_string_lossy().into_owned()).collect();
    names.sort();
    Ok(names)
}

/// Fails unless a run could write `folder` now.
pub(crate) fn check(folder: &Folder, resume: bool) -> Result<()> {
    Lock::check(folder)?;
    check_contents(folder, resume)
}

/// Makes the folder, and keeps others out of it.
pub(crate) fn lock(folder: &Folder, resume: bool) -> Result<Lock> {
    let lock = Lock::take(folder)?;
    // Another run may have come and gone since the first check.
    check_contents(folder, resume)?;
    model::take_back_incomplete(folder)?;
    Ok(lock)
}

fn check_contents(folder: &Folder, resume: bool) -> Result<()> {
    let saved = checkpoints::list(folder.path())?;
    if let (Some(newest), false) = (saved.first(), resume) {
        bail!(
            "{} is of an earlier run: go on from it with --resume, or choose another output folder",
            folder.join(&newest.name).display()
        );
    }
    let has_checkpoint = saved.iter().any(|entry| !matches!(Checkpoint::peek(&folder.join(&entry.name)), Ok(None)));
    match resume && (has_checkpoint || model::is_marked_unfinished(folder)) {
        true => model::check_movable(folder)?,
        false => model::check_absent(folder)?,
    }
    folder.check_is_no_input()?;
    metrics::check(folder, resume, has_checkpoint)
}
