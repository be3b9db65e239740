//! Tells one file of weights from another without reading all of it.

use std::fs::File;
use std::io::{Read, Seek, SeekFrom};
use std::path::{Path, PathBuf};

const WINDOWS: u64 = 256;
const WINDOW_BYTES: u64 = 16 << 10;

/// A file of weights, as it was when it was opened.
#[derive(Clone, Debug, PartialEq, serde::Serialize, serde::Deserialize)]
pub(crate) struct Origin {
    pub path: PathBuf,
    /// The CRC-32C of the file's length and of evenly spaced windows, which cover all of a file of up to 4 MiB.
    pub fingerprint: u32,
}

impl Origin {
    pub fn of(path: &Path) -> std::io::Result<Self> {
        let mut file = File::open(path)?;
        let len = file.metadata()?.len();
        let stride = len.div_ceil(WINDOWS).max(WINDOW_BYTES);
        let mut fingerprint = crc32c::crc32c(&len.to_le_bytes());
        for start in (0..len.div_ceil(stride)).map(|window| window * stride) {
            let mut window = vec![0; WINDOW_BYTES.min(len - start) as usize];
            file.seek(SeekFrom::Start(start))?;
            file.read_exact(&mut window)?;
            fingerprint = crc32c::crc32c_append(fingerprint, &window);
        }
        // A manifest is JSON, which holds only Unicode.
        Ok(Self { path: std::path::absolute(path)?.to_string_lossy().into_owned().into(), fingerprint })
    }
}
