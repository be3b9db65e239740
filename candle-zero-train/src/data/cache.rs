//! Keeps a large dataset's tokens on disk, under a digest of all that they depend on.

use std::fs::{self, File, TryLockError};
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use candle_core::{Error, Result, bail};

use super::read::{Files, Source, unreadable};
use super::store::{MARK, Sink, Store, Writer};
use super::summary::Summary;

/// Smaller files are tokenised in a moment, and their tokens fit in memory.
const LARGE_BYTES: u64 = 4 << 20;
const UNFINISHED: &str = ".part";

/// Fills a sink with a dataset's samples.
pub(super) trait Tokenise: FnOnce(&mut dyn Sink) -> Result<Summary> {}

impl<F: FnOnce(&mut dyn Sink) -> Result<Summary>> Tokenise for F {}

/// The samples of `files`: from the cache if they are there, or else from `tokenise`.
///
/// `recipe` stands for all that decides the tokens besides the files. `folder` is the user's choice, if there is one.
pub(super) fn store(
    files: &Files,
    folder: Option<&Path>,
    recipe: impl FnOnce() -> Result<blake3::Hasher>,
    tokenise: impl Tokenise,
) -> Result<Store> {
    let before = stamps(files)?;
    if let Some(stream) = files.stream() {
        if folder.is_some() {
            tracing::warn!("--cache-dir has no effect: {} can be read only once", stream.display());
        }
        return in_memory(tokenise);
    }
    if folder.is_none() && before.iter().map(|(bytes, _)| bytes).sum::<u64>() < LARGE_BYTES {
        return in_memory(tokenise);
    }
    let entry = Entry { folder: folder.map_or_else(default_folder, Path::to_owned), key: key(recipe()?, files)? };
    if let Some(store) = entry.open(files) {
        return Ok(store);
    }
    let _lock = entry.lock().map_err(|error| entry.unwritable(error))?;
    let store = match entry.open(files) {
        Some(store) => store,
        None => entry.write(files, |sink: &mut dyn Sink| {
            let summary = tokenise(sink)?;
            if stamps(files)? != before {
                bail!("{files} changed while it was being read: start again when it is complete")
            }
            Ok(summary)
        })?,
    };
    // Whoever still waits for the lock finds the tokens.
    _ = fs::remove_file(entry.path("lock"));
    Ok(store)
}

fn in_memory(tokenise: impl Tokenise) -> Result<Store> {
    let mut writer = Writer::in_memory();
    let summary = tokenise(&mut writer)?;
    Ok(writer.into_store(&summary)?)
}

fn default_folder() -> PathBuf {
    let named = std::env::var_os("XDG_CACHE_HOME").map(PathBuf::from).filter(|folder| folder.is_absolute());
    named.unwrap_or_else(|| std::env::home_dir().unwrap_or_default().join(".cache")).join("candle-zero/tokens")
}

/// Each file's size and time.
fn stamps(files: &Files) -> Result<Vec<(u64, Option<SystemTime>)>> {
    let stamp = |file: &Path| file.metadata().map(|found| (found.len(), found.modified().ok()));
    files.sources().iter().map(|Source { path, .. }| stamp(path).map_err(|error| unreadable(path, error))).collect()
}

fn key(mut key: blake3::Hasher, files: &Files) -> Result<String> {
    key.update(&MARK).update(env!("CARGO_PKG_VERSION").as_bytes());
    // An archive's members follow one another.
    for sources in files.sources().chunk_by(|one, next| one.path == next.path) {
        key.update(digest(&sources[0].path)?.as_bytes());
        sources.iter().for_each(|source| _ = key.update(source.reading().as_bytes()));
    }
    Ok(key.finalize().to_hex()[..32].to_owned())
}

/// Of a file's contents.
fn digest(file: &Path) -> Result<blake3::Hash> {
    let hash = |contents| Ok(blake3::Hasher::new().update_reader(contents)?.finalize());
    File::open(file).and_then(hash).map_err(|error| unreadable(file, error))
}

/// One dataset's place in the cache.
struct Entry {
    folder: PathBuf,
    key: String,
}

impl Entry {
    fn path(&self, extension: &str) -> PathBuf {
        self.folder.join(&self.key).with_extension(extension)
    }

    fn unwritable(&self, error: io::Error) -> Error {
        let folder = self.folder.display();
        Error::msg(format!("cannot write the tokens to {folder}: {error}. Choose another folder with --cache-dir"))
    }

    /// `None` if the tokens are absent, unreadable or damaged: all are mended by writing them again.
    fn open(&self, files: &Files) -> Option<Store> {
        let path = self.path("tokens");
        let store = Store::verified(&File::open(&path).ok()?).ok()??;
        tracing::info!("{files}: using the cached tokens in {}", path.display());
        Some(store)
    }

    /// Waits for any other process that is at the same work. A lock only saves effort: without one, each process
    /// writes a whole file of its own, and they are all the same.
    fn lock(&self) -> io::Result<File> {
        fs::create_dir_all(&self.folder)?;
        let lock = File::create(self.path("lock"))?;
        match lock.try_lock() {
            Ok(()) => {}
            Err(TryLockError::WouldBlock) => {
                tracing::info!("waiting for another process that is tokenising the same data");
                lock.lock()?;
            }
            // Some network file systems have no locks.
            Err(TryLockError::Error(_)) => return Ok(lock),
        }
        // What a process left when it was killed.
        for entry in self.folder.read_dir()?.flatten() {
            if entry.file_name().to_str().is_some_and(|name| name.starts_with(&self.key) && name.ends_with(UNFINISHED))
            {
                _ = fs::remove_file(entry.path());
            }
        }
        Ok(lock)
    }

    fn write(&self, files: &Files, tokenise: impl Tokenise) -> Result<Store> {
        let (path, unwritable) = (self.path("tokens"), |error| self.unwritable(error));
        if path.exists() {
            tracing::warn!("{} is damaged or unreadable, and is made again", path.display());
        }
        tracing::info!("{files}: tokenising once, into {}", path.display());
        let part = tempfile::Builder::new().prefix(&self.key).suffix(UNFINISHED).tempfile_in(&self.folder);
        let (file, name) = part.map_err(unwritable)?.into_parts();
        let mut writer = Writer::new(file, tempfile::tempfile_in(&self.folder).map_err(unwritable)?);
        let summary = tokenise(&mut writer)?;
        // No sync: a file that a power cut leaves incomplete fails its digest.
        let file = writer.finish(&summary).map_err(unwritable)?;
        match name.persist(&path) {
            // Where locks do not reach across hosts, another writer took this file for a leftover. Its own comes next.
            Err(failure) if failure.error.kind() != ErrorKind::NotFound => Err(unwritable(failure.error)),
            _ => Store::of_file(&file).map_err(|error| unreadable(&path, error)),
        }
    }
}
