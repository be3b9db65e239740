//! Ranges of tensors in safetensors files. Plain reads, not a memory map, whose pages would count as resident.

use std::fs::File;
use std::io::{Read, Seek, SeekFrom};
use std::path::PathBuf;
use std::sync::Arc;

use candle_core::{DType, Device, Error, Result, Tensor, bail};
use safetensors::tensor::Metadata;

use super::{Source, Stored};

/// The format's own limit.
const MAX_HEADER_BYTES: u64 = 100_000_000;
const LENGTH_BYTES: u64 = size_of::<u64>() as u64;
const FETCH_AGAIN: &str = "download or copy it again";

pub(super) fn index(path: &Arc<PathBuf>) -> Result<Vec<(String, Stored)>> {
    let mut file = File::open(&**path)?;
    let file_len = file.metadata()?.len();
    let mut length = [0; LENGTH_BYTES as usize];
    if file.read_exact(&mut length).is_err() {
        bail!("the file is truncated at {file_len} bytes: {FETCH_AGAIN}");
    }
    let header_len = u64::from_le_bytes(length);
    if header_len > MAX_HEADER_BYTES {
        bail!(
            "not a safetensors file, or its header is over {MAX_HEADER_BYTES} bytes (a Git LFS pointer needs `git lfs pull`)"
        );
    }
    let data_start = LENGTH_BYTES + header_len;
    if data_start > file_len {
        bail!("the file is truncated at {file_len} bytes, inside its header: {FETCH_AGAIN}");
    }
    let mut header = vec![0; header_len as usize];
    file.read_exact(&mut header)?;
    let metadata: Metadata = serde_json::from_slice(&header)
        .map_err(|error| Error::Msg(format!("the safetensors header is damaged ({error}): {FETCH_AGAIN}")))?;
    let expected_len = data_start.saturating_add(metadata.data_len() as u64);
    if expected_len != file_len {
        let fault = if file_len < expected_len { "truncated" } else { "damaged" };
        bail!("the file is {fault}: it has {file_len} bytes, but its header describes {expected_len}; {FETCH_AGAIN}");
    }
    let stored = metadata.tensors().into_iter().map(|(name, info)| {
        // Masks and counters of other types may lie in the file; a model that asks for one is refused.
        let dtype = DType::try_from(info.dtype).unwrap_or(DType::U8);
        let (start, end) = (info.data_offsets.0 as u64, info.data_offsets.1 as u64);
        let source = Source::Safetensors { offset: data_start + start, dtype: info.dtype, bytes: end - start };
        (name, Stored::new(info.shape.clone().into(), dtype, path, source))
    });
    Ok(stored.collect())
}

/// `len` elements, from `first` on, of the tensor at byte `offset`.
pub(super) fn read(stored: &Stored, offset: u64, first: usize, len: usize) -> Result<Tensor> {
    let element = stored.dtype.size_in_bytes();
    let mut file = File::open(&*stored.file)?;
    file.seek(SeekFrom::Start(offset + (first * element) as u64))?;
    let mut bytes = vec![0; len * element];
    file.read_exact(&mut bytes)?;
    Tensor::from_raw_buffer(&bytes, stored.dtype, &[len], &Device::Cpu)
}
