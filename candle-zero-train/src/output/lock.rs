//! Keeps a second command out of an output folder.

use std::fs::{self, File, TryLockError};
use std::path::{Path, PathBuf};

use candle_core::{Error, Result};

use super::metrics::METRICS;
use super::{Folder, check_writable, failed};

/// It ends with its process, however that comes about. It has a file of its own, since on Windows a lock also keeps
/// readers out. A lock on the metrics counts too: see [`Log::start`](super::metrics::Log::start).
pub(crate) struct Lock {
    file: File,
    folder: Folder,
}

fn path(folder: &Folder) -> PathBuf {
    folder.own().join("lock")
}

fn in_use(folder: &Folder) -> Error {
    let folder = folder.path().display();
    Error::Msg(format!("another run is writing {folder}: stop it, or choose another output folder"))
}

fn check_free(folder: &Folder, path: &Path, lock: fn(&File) -> std::result::Result<(), TryLockError>) -> Result<()> {
    // To open a pipe would wait for its writer.
    match path.is_file().then(|| File::open(path).map(|file| lock(&file).map(|()| file.unlock()))) {
        Some(Ok(Err(TryLockError::WouldBlock))) => Err(in_use(folder)),
        _ => Ok(()),
    }
}

impl Lock {
    /// Fails unless it could be taken now. Leaves no trace.
    pub fn check(folder: &Folder) -> Result<()> {
        check_writable(folder.path())?;
        folder.check_own()?;
        [path(folder), folder.join(METRICS)].iter().try_for_each(|path| check_free(folder, path, File::try_lock_shared))
    }

    /// Makes the folder, and clears away what an interrupted command was writing or deleting.
    pub fn take(folder: &Folder) -> Result<Self> {
        folder.check_own()?;
        check_free(folder, &folder.join(METRICS), File::try_lock)?;
        let path = path(folder);
        let open = || File::options().read(true).write(true).create(true).truncate(false).open(&path);
        let file = fs::create_dir_all(folder.own()).and_then(|()| open()).map_err(|error| failed(&path, error))?;
        match file.try_lock() {
            // The command that held the lock has removed the file, so a third could lock a new one.
            Ok(()) if !path.exists() => return Err(in_use(folder)),
            Ok(()) => {}
            Err(TryLockError::WouldBlock) => return Err(in_use(folder)),
            Err(TryLockError::Error(error)) => tracing::warn!(
                "nothing keeps a second run out of {}, which cannot be locked: {error}",
                folder.path().display()
            ),
        }
        let (lock, scratch) = (Self { file, folder: folder.clone() }, folder.scratch());
        let cleared = if scratch.exists() { fs::remove_dir_all(&scratch) } else { Ok(()) };
        cleared.and_then(|()| fs::create_dir(&scratch)).map(|()| lock).map_err(|error| failed(&scratch, error))
    }
}

impl Drop for Lock {
    fn drop(&mut self) {
        _ = fs::remove_dir_all(self.folder.scratch());
        _ = fs::remove_file(path(&self.folder));
        // It stays if it has manifests.
        _ = fs::remove_dir(self.folder.own());
        // Closing is not enough while a process that another thread is starting has a copy of the descriptor.
        _ = self.file.unlock();
    }
}
