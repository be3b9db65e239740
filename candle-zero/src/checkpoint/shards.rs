//! One rank's files: what goes into each, and the thread that writes them.
//!
//! ```text
//! rank's thread | copy chunk 0 | copy 1 | copy 2 | training goes on ...
//! writer                       | write 0         | write 1         | write 2         | sync
//! ```
//!
//! The queue between the two holds all chunks if the host has room for that, and otherwise one.

use std::fs::File;
use std::io::Write;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, mpsc};
use std::thread::JoinHandle;

use candle_core::{Device, Error, Result, Tensor, bail};
use safetensors::tensor::TensorInfo;

use super::array_name;
use crate::files::{FileSum, failed};
use crate::offload::{Buffer, Copier, with_bytes};
use crate::optimizer::StateArray;
use crate::parameters::Declared;
use crate::weights::{Pieces, encode_header};

/// A file takes no further array once it has so many bytes, so that ranks can share the work of checking the files.
const FILE_BYTES: usize = 1 << 30;

/// How chunks leave the engine.
#[derive(Clone, Copy)]
struct Pace {
    /// Elements.
    chunk_len: usize,
    /// Chunks that are copied at once.
    lanes: usize,
}

/// Touching fresh memory is what takes the time, so the chunks get huge pages and several threads.
const SNAPSHOT: Pace = Pace { chunk_len: 1 << 23, lanes: 8 };
const STREAM: Pace = Pace { chunk_len: 1 << 20, lanes: 1 };

pub(super) fn file_name(rank: usize, index: usize) -> String {
    format!("shard-{rank:05}-{index:03}.safetensors")
}

pub(super) fn is_shard(name: &str) -> bool {
    name.starts_with("shard-") && name.ends_with(".safetensors")
}

#[derive(Default)]
struct FilePlan {
    header: Vec<(String, TensorInfo)>,
    bytes: usize,
    /// For each chunk, the ranges of it that are written; the rest is padding, or frozen.
    chunks: Vec<Vec<Range<usize>>>,
}

/// The files, and the chunks of all of them in order.
fn plan<'a>(
    arrays: &'a [StateArray<Buffer>],
    params: &[Declared],
    chunk_len: usize,
) -> (Vec<FilePlan>, Vec<(&'a Buffer, Range<usize>)>) {
    let (mut files, mut chunks) = (Vec::<FilePlan>::new(), Vec::new());
    for StateArray { name, buffer, pieces } in arrays {
        let (Some(first), Some(last)) = (pieces.first(), pieces.last()) else { continue };
        let mut file = files.pop_if(|file| file.bytes < FILE_BYTES).unwrap_or_default();
        for piece in pieces {
            let data_offsets = (file.bytes, file.bytes + piece.len * buffer.dtype().size_in_bytes());
            let info = TensorInfo { dtype: buffer.dtype().into(), shape: vec![piece.len], data_offsets };
            file.header.push((Pieces::key(&array_name(name, &params[piece.param].name), piece.in_tensor), info));
            file.bytes = data_offsets.1;
        }
        let end = last.in_range + last.len;
        for start in (first.in_range / chunk_len * chunk_len..end).step_by(chunk_len) {
            let chunk = start.max(first.in_range)..end.min(start + chunk_len);
            let within = |at: usize| at.clamp(chunk.start, chunk.end) - chunk.start;
            let parts = pieces.iter().map(|piece| within(piece.in_range)..within(piece.in_range + piece.len));
            file.chunks.push(parts.filter(|part| !part.is_empty()).collect());
            chunks.push((buffer, chunk));
        }
        files.push(file);
    }
    (files, chunks)
}

/// The thread that writes a rank's files. Dropping it stops the thread and waits for that.
pub(super) struct ShardWriter {
    thread: Option<JoinHandle<Result<Vec<FileSum>>>>,
    cancelled: Arc<AtomicBool>,
    pub is_snapshot: bool,
}

impl ShardWriter {
    /// Returns when the arrays may change again.
    pub fn start(
        mut arrays: Vec<StateArray<Buffer>>,
        params: &[Declared],
        (folder, rank): (&Path, usize),
        device: &Device,
        host_room: u64,
    ) -> Result<Self> {
        // Wide types first, which keeps every piece aligned in its file.
        arrays.sort_by_key(|array| std::cmp::Reverse(array.buffer.dtype().size_in_bytes()));
        let (_, chunks) = plan(&arrays, params, SNAPSHOT.chunk_len);
        let bytes: usize = chunks.iter().map(|(buffer, range)| range.len() * buffer.dtype().size_in_bytes()).sum();
        let staging = if device.is_cpu() { 0 } else { SNAPSHOT.chunk_len * SNAPSHOT.lanes * size_of::<f32>() };
        let is_snapshot = (bytes + staging) as u64 <= host_room;
        let Pace { chunk_len, lanes } = if is_snapshot { SNAPSHOT } else { STREAM };
        let (files, chunks) = plan(&arrays, params, chunk_len);

        let (queue, copies) = mpsc::sync_channel(if is_snapshot { chunks.len() } else { 1 });
        let cancelled = Arc::<AtomicBool>::default();
        let (folder, stop) = (folder.to_owned(), cancelled.clone());
        let thread = std::thread::Builder::new().name("checkpoint writer".to_owned()).spawn(move || {
            let mut copies = copies.into_iter().take_while(|_| !stop.load(Ordering::Relaxed));
            let write = |(index, file)| write_file(folder.join(file_name(rank, index)), file, &mut copies);
            files.into_iter().enumerate().map(write).collect()
        })?;
        let writer = Self { thread: Some(thread), cancelled, is_snapshot };
        // The queue is closed before `writer` can be dropped, or its thread would wait for ever.
        let feed = move || {
            let copier = Copier::new(device, chunk_len)?;
            for batch in chunks.chunks(lanes) {
                // If the thread has failed, `finish` says why.
                if copier.copy_all(batch)?.into_iter().any(|copy| queue.send(copy).is_err()) {
                    break;
                }
            }
            drop(queue);
            Ok(())
        };
        feed().map(|()| writer)
    }

    pub fn is_done(&self) -> bool {
        self.thread.as_ref().is_none_or(JoinHandle::is_finished)
    }

    /// Waits until the files are on the disk.
    pub fn finish(mut self) -> Result<Vec<FileSum>> {
        let outcome = self.thread.take().and_then(|thread| thread.join().ok());
        outcome.ok_or_else(|| Error::Msg("the thread that writes the checkpoint panicked".to_owned()))?
    }
}

impl Drop for ShardWriter {
    fn drop(&mut self) {
        self.cancelled.store(true, Ordering::Relaxed);
        _ = self.thread.take().map(JoinHandle::join);
    }
}

fn write_file(path: PathBuf, plan: FilePlan, copies: &mut impl Iterator<Item = Tensor>) -> Result<FileSum> {
    let (mut file, mut sum) = (File::create_new(&path).map_err(|error| failed(&path, error))?, FileSum::default());
    let mut append = |bytes: &[u8]| {
        sum.add(bytes);
        file.write_all(bytes).map_err(|error| failed(&path, error))
    };
    append(&encode_header(plan.header)?)?;
    for parts in plan.chunks {
        let Some(copy) = copies.next() else { bail!("the checkpoint was given up") };
        parts.into_iter().try_for_each(|part| with_bytes(&copy.narrow(0, part.start, part.len())?, &mut append))?;
    }
    file.sync_all().map_err(|error| failed(&path, error))?;
    Ok(sum)
}
