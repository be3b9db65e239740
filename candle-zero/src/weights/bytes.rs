//! Stored tensors as the bytes that they are in their files, and the checksums of those.

use std::collections::HashMap;
use std::fs::File;
use std::io::{self, BufReader, ErrorKind, Read, Seek, SeekFrom, Write};
use std::path::PathBuf;
use std::sync::Arc;

use candle_core::{Error, Result, bail};
use parking_lot::Mutex;
use safetensors::View;

use super::{Source, Stored, Weights};
use crate::collectives::Group;
use crate::files::FileSum;

/// One thread does not keep a fast disk busy.
const READERS: usize = 4;

/// So that the tensors of one file share a handle.
pub(super) type OpenFiles = HashMap<Arc<PathBuf>, Arc<Mutex<File>>>;

pub(crate) enum Bytes {
    /// The file is held open, so it may be moved, replaced or deleted.
    InFile {
        file: Arc<Mutex<File>>,
        offset: u64,
        len: u64,
    },
    InMemory(Vec<u8>),
}

impl Bytes {
    pub(super) fn of(stored: &Stored, files: &mut OpenFiles) -> Result<Self> {
        let Source::Safetensors { offset, bytes: len, .. } = stored.source else {
            return Ok(Self::InMemory(stored.opened()?.values(0..stored.shape.elem_count())?.data().into_owned()));
        };
        if !files.contains_key(&stored.file) {
            files.insert(stored.file.clone(), Arc::new(Mutex::new(File::open(&*stored.file)?)));
        }
        Ok(Self::InFile { file: files[&stored.file].clone(), offset, len })
    }

    pub fn copy_to(&self, out: &mut impl Write) -> io::Result<()> {
        match self {
            Self::InMemory(bytes) => out.write_all(bytes),
            Self::InFile { file, offset, len } => {
                let mut file = &*file.lock();
                file.seek(SeekFrom::Start(*offset))?;
                let copied = io::copy(&mut BufReader::with_capacity(1 << 18, file.take(*len)), out)?;
                if copied == *len { Ok(()) } else { Err(ErrorKind::UnexpectedEof.into()) }
            }
        }
    }

    pub(super) fn sum(&self) -> io::Result<FileSum> {
        let mut sum = FileSum::default();
        self.copy_to(&mut sum).map(|()| sum)
    }
}

impl Stored {
    fn checksum(&self) -> Result<u32> {
        if let Some(known) = self.checksum.get() {
            return Ok(*known);
        }
        let parts: Vec<&Stored> = match &self.source {
            Source::Quantized(parts) => vec![&parts.codes, &parts.scales],
            Source::Nf4(records) => records.parts().iter().collect(),
            _ => Vec::new(),
        };
        if let [first, others @ ..] = &parts[..] {
            let append = |sum, part: &&Stored| Result::Ok(crc32c::crc32c_append(sum, &part.checksum()?.to_le_bytes()));
            let all = others.iter().try_fold(first.checksum()?, append)?;
            return Ok(*self.checksum.get_or_init(|| all));
        }
        let sum = Bytes::of(self, &mut OpenFiles::new()).and_then(|bytes| Ok(bytes.sum()?));
        let sum = sum.map_err(|error| error.with_path(&*self.file))?;
        Ok(*self.checksum.get_or_init(|| sum.crc32c))
    }
}

impl Weights {
    /// The CRC-32C of all the bytes of each of these tensors. Every rank calls it and reads a share. No tensor is read
    /// for a second call, which gives the same values whatever has become of the files.
    #[doc(hidden)]
    pub fn checksums(&self, names: &[&str], group: &Group) -> Result<Vec<u32>> {
        let tensor = |name: &&str| match self.stored(name) {
            Some(stored) => Ok(stored),
            None => bail!("tensor {name} is not in {}", self.origin),
        };
        let tensors = names.iter().map(tensor).collect::<Result<Vec<_>>>()?;
        if tensors.is_empty() {
            return Ok(Vec::new());
        }
        let is_own = |index: usize| index % group.size() == group.rank();
        let own = || tensors.iter().enumerate().filter(|(index, _)| is_own(*index)).map(|(_, stored)| stored);
        // A pickled tensor is in memory whole while it is read.
        let readers = if own().any(|stored| matches!(stored.source, Source::Pickle(..))) { 1 } else { READERS };
        let read = |first| own().skip(first).step_by(readers).try_for_each(|stored| stored.checksum().map(drop));
        group.share_outcome(std::thread::scope(|scope| {
            let start = |first| std::thread::Builder::new().spawn_scoped(scope, move || read(first));
            let threads = (0..readers).map(start).collect::<io::Result<Vec<_>>>()?;
            let panicked = |_| Err(Error::Msg("a thread that reads the weights panicked".to_owned()));
            threads.into_iter().try_for_each(|thread| thread.join().unwrap_or_else(panicked))
        }))?;
        let share = |(index, stored): (usize, &&Stored)| {
            stored.checksum.get().filter(|_| is_own(index)).map_or(0.0, |&checksum| checksum.into())
        };
        let all = group.sum(&tensors.iter().enumerate().map(share).collect::<Vec<f64>>())?;
        Ok(tensors.iter().zip(all).map(|(stored, sum)| *stored.checksum.get_or_init(|| sum as u32)).collect())
    }
}
