//! One rank's offload file, read and written past the page cache.
//!
//! The file has no name, so no two runs can meet in it, and nothing is left behind however the process ends.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use candle_core::{Error, Result};
use parking_lot::Mutex;
use rustix::fs::{FallocateFlags, OFlags};
use rustix::io::Errno;

/// Direct transfers need their memory, offset and length to be multiples of the device's block, which this covers.
const BLOCK: usize = 4096;

pub(super) struct Disk {
    file: File,
    folder: PathBuf,
    end: Mutex<u64>,
    /// Aligned buffers that are not in use. There are never more than lanes have been under way at once.
    spare: Mutex<Vec<Vec<u8>>>,
}

fn failed(folder: &Path, error: impl Into<std::io::Error>) -> Error {
    Error::Msg(format!("cannot offload to {}: {}", folder.display(), error.into()))
}

impl Disk {
    pub fn open(folder: &Path) -> Result<Arc<Self>> {
        let file = tempfile::tempfile_in(folder).map_err(|error| failed(folder, error))?;
        if rustix::fs::fcntl_setfl(&file, OFlags::DIRECT).is_err() {
            tracing::warn!("{} has no direct I/O, so offloaded state passes through the page cache", folder.display());
        }
        Ok(Arc::new(Self { file, folder: folder.to_owned(), end: Mutex::new(0), spare: Mutex::default() }))
    }

    /// The offset of new zeros. Their blocks are taken now, so that a full disk shows before training starts.
    pub fn reserve(&self, bytes: usize) -> Result<u64> {
        let (mut end, len) = (self.end.lock(), bytes.next_multiple_of(BLOCK) as u64);
        match rustix::fs::fallocate(&self.file, FallocateFlags::empty(), *end, len) {
            Err(Errno::OPNOTSUPP) => self.file.set_len(*end + len).map_err(|error| failed(&self.folder, error))?,
            other => other.map_err(|error| failed(&self.folder, error))?,
        }
        *end += len;
        Ok(*end - len)
    }

    /// Lends `work` whole aligned blocks that hold `bytes` bytes.
    fn with_blocks(&self, bytes: usize, work: impl FnOnce(&mut [u8]) -> std::io::Result<()>) -> Result<()> {
        let (mut buffer, len) = (self.spare.lock().pop().unwrap_or_default(), bytes.next_multiple_of(BLOCK));
        buffer.resize(buffer.len().max(len + BLOCK), 0);
        let start = buffer.as_ptr().addr().wrapping_neg() % BLOCK;
        let result = work(&mut buffer[start..start + len]);
        self.spare.lock().push(buffer);
        result.map_err(|error| failed(&self.folder, error))
    }

    /// `offset` starts a block.
    pub fn read(&self, offset: u64, bytes: &mut [u8]) -> Result<()> {
        self.with_blocks(bytes.len(), |blocks| {
            self.file.read_exact_at(blocks, offset)?;
            bytes.copy_from_slice(&blocks[..bytes.len()]);
            Ok(())
        })
    }

    /// `offset` starts a block, and the rest of the last block is overwritten too.
    pub fn write(&self, offset: u64, bytes: &[u8]) -> Result<()> {
        self.with_blocks(bytes.len(), |blocks| {
            blocks[..bytes.len()].copy_from_slice(bytes);
            self.file.write_all_at(blocks, offset)
        })
    }
}
