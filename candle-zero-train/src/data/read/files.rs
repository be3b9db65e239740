//! Which files a dataset has, and the format that each one's name gives it.

use std::fmt;
use std::path::{Path, PathBuf};

use candle_core::{Result, bail};

use super::unreadable;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(in crate::data) enum Format {
    /// JSON Lines or an array.
    Json,
    /// With the separator to assume if the header has none.
    Table(u8),
    Parquet,
    Text,
}

const ENDINGS: [(&str, Format); 7] = [
    (".jsonl", Format::Json),
    (".ndjson", Format::Json),
    (".json", Format::Json),
    (".csv", Format::Table(b',')),
    (".tsv", Format::Table(b'\t')),
    (".parquet", Format::Parquet),
    (".txt", Format::Text),
];

impl Format {
    /// A file with any other name, such as a pipe, is taken for JSON.
    pub fn of(path: &Path) -> Self {
        Self::named(path).unwrap_or(Self::Json)
    }

    fn named(path: &Path) -> Option<Self> {
        let name = path.file_name()?.to_string_lossy().to_lowercase();
        let name = name.strip_suffix(".gz").unwrap_or(&name);
        ENDINGS.into_iter().find(|(ending, _)| name.ends_with(ending)).map(|(_, format)| format)
    }

    pub(super) fn endings() -> String {
        ENDINGS.map(|(ending, _)| ending).join(", ")
    }
}

/// At least one file.
pub(in crate::data) struct Files(Vec<PathBuf>);

impl Files {
    /// The files in the order given. A folder stands for the data files directly in it, in the order of their names.
    pub fn list(paths: &[impl AsRef<Path>]) -> Result<Self> {
        let mut files = Vec::new();
        for path in paths.iter().map(AsRef::as_ref) {
            match path.metadata().map_err(|error| unreadable(path, error))?.is_dir() {
                true => files.extend(in_folder(path)?),
                false => files.push(path.to_owned()),
            }
        }
        if files.is_empty() {
            bail!("a dataset needs at least one file")
        }
        Ok(Self(files))
    }

    pub fn iter(&self) -> impl Iterator<Item = &Path> {
        self.0.iter().map(PathBuf::as_path)
    }

    /// A file that can be read only once, such as a pipe.
    pub fn stream(&self) -> Option<&Path> {
        self.iter().find(|file| !file.is_file())
    }
}

impl fmt::Display for Files {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.0.len() {
            1 => write!(f, "{}", self.0[0].display()),
            files => write!(f, "{} and {} more file(s)", self.0[0].display(), files - 1),
        }
    }
}

fn in_folder(folder: &Path) -> Result<Vec<PathBuf>> {
    let listed = folder.read_dir().and_then(|entries| entries.map(|entry| Ok(entry?.path())).collect());
    let mut paths: Vec<PathBuf> = listed.map_err(|error| unreadable(folder, error))?;
    paths.retain(|path| !path.file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(b".")));
    paths.sort();
    let (files, others): (Vec<_>, Vec<_>) =
        paths.into_iter().partition(|path| !path.is_dir() && Format::named(path).is_some());
    if files.is_empty() {
        bail!("{} has no data file directly in it: their names end in {}", folder.display(), Format::endings())
    }
    tracing::info!("{}: taking {}", folder.display(), names(&files));
    if !others.is_empty() {
        tracing::warn!("{}: leaving out {}, which are folders or not named as data", folder.display(), names(&others));
    }
    Ok(files)
}

fn names(paths: &[PathBuf]) -> String {
    crate::data::listed(paths.iter().filter_map(|path| Some(path.file_name()?.to_string_lossy())))
}
