//! Copies ranges of the engine's state to host memory and back, wherever that state lies.

use std::ops::Range;
use std::sync::Arc;

use candle_core::{DType, Device, Error, Result, Tensor};
use candle_zero_kernels as kernels;

use super::{Array, Route, Transfer};

/// A flat array, wherever it lies.
#[derive(Clone)]
pub(crate) enum Buffer {
    Device(Tensor),
    Offloaded(Arc<Array>),
}

impl From<Tensor> for Buffer {
    fn from(tensor: Tensor) -> Self {
        Self::Device(tensor)
    }
}

impl Array {
    /// Gives `work` each chunk that has a part of `range`: its index, its values, that part, and where in `range` it is.
    fn for_parts(
        &self,
        range: Range<usize>,
        work: impl Fn(usize, &Tensor, Tensor, usize) -> Result<()> + Sync,
    ) -> Result<()> {
        let visit = |index, own: Range<usize>| {
            let (start, end) = (own.start.max(range.start), own.end.min(range.end));
            if start >= end {
                return Ok(());
            }
            let chunk = self.read(index)?;
            work(index, &chunk, chunk.narrow(0, start - own.start, end - start)?, start - range.start)
        };
        self.for_chunks(visit).map(drop)
    }
}

impl Buffer {
    pub fn dtype(&self) -> DType {
        match self {
            Self::Device(tensor) => tensor.dtype(),
            Self::Offloaded(array) => array.dtype(),
        }
    }

    /// Replaces the elements from `first` on by `values`, which are on the CPU and of the buffer's type.
    pub fn overwrite(&self, first: usize, values: &Tensor) -> Result<()> {
        match self {
            Self::Device(tensor) => tensor.slice_set(&values.to_device(tensor.device())?, 0, first),
            Self::Offloaded(array) => array.for_parts(first..first + values.elem_count(), |index, chunk, part, at| {
                part.slice_set(&values.narrow(0, at, part.elem_count())?, 0, 0)?;
                array.write(index, chunk)
            }),
        }
    }
}

/// Copies buffers that do not change while it lives.
pub(crate) struct Copier {
    transfer: Transfer,
}

impl Copier {
    /// No range may be longer than `chunk_len`.
    pub fn new(device: &Device, chunk_len: usize) -> Result<Self> {
        device.synchronize()?;
        Ok(Self { transfer: Route::new(device, chunk_len)?.transfer()? })
    }

    /// A copy on the CPU of each range, each made by a thread of its own.
    pub fn copy_all(&self, ranges: &[(&Buffer, Range<usize>)]) -> Result<Vec<Tensor>> {
        let [(buffer, range), rest @ ..] = ranges else { return Ok(Vec::new()) };
        std::thread::scope(|scope| {
            let others = rest.iter().map(|(buffer, range)| {
                std::thread::Builder::new().spawn_scoped(scope, || self.copy(buffer, range.clone()))
            });
            let others: Vec<_> = others.collect();
            let mut copies = vec![self.copy(buffer, range.clone())?];
            for other in others {
                copies.push(other?.join().map_err(|_| Error::Msg("a copying thread panicked".to_owned()))??);
            }
            Ok(copies)
        })
    }

    fn copy(&self, buffer: &Buffer, range: Range<usize>) -> Result<Tensor> {
        let copy = kernels::empty(range.len(), buffer.dtype(), &Device::Cpu)?;
        let fill = |values: &Tensor| copy.slice_set(values, 0, 0);
        match buffer {
            Buffer::Offloaded(array) => array.for_parts(range, |_, _, part, at| copy.slice_set(&part, 0, at))?,
            Buffer::Device(tensor) => {
                let part = tensor.narrow(0, range.start, range.len())?;
                match (part.device().is_cpu(), part.dtype()) {
                    (true, _) => fill(&part)?,
                    // Through pinned memory: only then do the threads' copies overlap.
                    (false, DType::F32) => self.transfer.staged(&part, fill)?,
                    (false, _) => self.transfer.copy(&part, &copy)?,
                }
            }
        }
        Ok(copy)
    }
}
