//! Files that appear whole under their names, and their checksums.

use std::fs::{self, File};
use std::io::{self, ErrorKind, Write};
use std::path::{Path, PathBuf};

use candle_core::{Error, Result};

pub(crate) fn failed(path: &Path, error: impl std::fmt::Display) -> Error {
    Error::Msg(format!("cannot write {}: {error}", path.display()))
}

/// A file that has its name only once it is complete, and is removed if it never is. It is always a new one, so no
/// write goes through a link into another file.
pub(crate) struct NewFile {
    pub file: File,
    pub path: PathBuf,
    unfinished: Option<PathBuf>,
}

impl NewFile {
    pub fn create(path: &Path) -> Result<Self> {
        let mut attempt = 0;
        loop {
            let unfinished = path.with_added_extension(format!("{attempt}.unfinished"));
            match File::create_new(&unfinished) {
                Ok(file) => return Ok(Self { file, path: path.to_owned(), unfinished: Some(unfinished) }),
                Err(error) if error.kind() == ErrorKind::AlreadyExists => attempt += 1,
                Err(error) => return Err(failed(path, error)),
            }
        }
    }

    pub fn finish(mut self) -> Result<()> {
        let rename = || self.unfinished.iter().try_for_each(|unfinished| fs::rename(unfinished, &self.path));
        self.file.sync_all().and_then(|()| rename()).map_err(|error| failed(&self.path, error))?;
        self.unfinished = None;
        Ok(())
    }
}

impl Drop for NewFile {
    fn drop(&mut self) {
        _ = self.unfinished.take().map(fs::remove_file);
    }
}

/// Makes `path` a new file with these contents, in one step. If it was a link, what that led to stays as it is.
pub fn replace_file(path: &Path, contents: &[u8]) -> Result<()> {
    let mut new = NewFile::create(path)?;
    new.file.write_all(contents).map_err(|error| failed(path, error))?;
    new.finish()
}

/// The length and the checksum of the bytes that have been written to it.
#[derive(Clone, Copy, Debug, Default, PartialEq, serde::Serialize, serde::Deserialize)]
pub struct FileSum {
    /// The length.
    pub bytes: u64,
    /// The checksum.
    pub crc32c: u32,
}

impl FileSum {
    /// Of a file's contents.
    pub fn of(path: &Path) -> io::Result<Self> {
        let mut sum = Self::default();
        io::copy(&mut io::BufReader::with_capacity(1 << 20, File::open(path)?), &mut sum)?;
        Ok(sum)
    }

    /// Takes in the next bytes.
    pub fn add(&mut self, bytes: &[u8]) {
        *self = Self { bytes: self.bytes + bytes.len() as u64, crc32c: crc32c::crc32c_append(self.crc32c, bytes) };
    }
}

impl Write for FileSum {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.add(bytes);
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
