//! A file that is mapped into memory, without its pages adding up in the process's resident size.
#![allow(unsafe_code)]

use std::fs::File;
use std::io;
use std::ops::Range;

use memmap2::Mmap;

pub(super) struct Mapped(Mmap);

impl Mapped {
    /// `file` must never be written again.
    pub fn new(file: &File) -> io::Result<Self> {
        // SAFETY: a cache file gets its name only when it is complete, and is replaced by a rename, never changed.
        Ok(Self(unsafe { Mmap::map(file) }?))
    }

    pub fn bytes(&self) -> &[u8] {
        &self.0
    }

    /// Leaves the pages round `range` to the page cache, where they count towards no memory limit of ours.
    pub fn release(&self, range: Range<usize>) {
        #[cfg(unix)]
        {
            // The most that the kernel maps on either side of a page that is touched.
            const AROUND: usize = 2 << 20;
            let (start, end) = (range.start.saturating_sub(AROUND), (range.end + AROUND).min(self.0.len()));
            // SAFETY: the range lies in a shared, read-only map of a file, so the next read brings the same bytes back.
            _ = unsafe { self.0.unchecked_advise_range(memmap2::UncheckedAdvice::DontNeed, start, end - start) };
        }
        #[cfg(not(unix))]
        let _ = range;
    }
}
