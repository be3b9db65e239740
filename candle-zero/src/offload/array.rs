//! An array in host memory or on disk, handled a chunk at a time.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use candle_core::{DType, Device, Error, Result, Tensor};
use candle_zero_kernels::{self as kernels, Target};

use crate::config::ZeroConfig;

/// Chunks that one job works on at once. So many reads, writes or copies are under way beside the arithmetic, and so
/// many chunks of each array on disk are in memory.
pub(crate) const LANES: usize = 4;

/// Elements. Large enough for a disk's full speed; in host memory, for huge pages.
pub(crate) fn chunk_len(config: &ZeroConfig) -> usize {
    if config.uses_disk() { 1 << 20 } else { 1 << 24 }
}

/// Each chunk has storage of its own, so that lanes never wait for each other's locks.
struct HostChunk {
    /// Before the tensor, so that it is dropped while the memory is still there.
    #[cfg(feature = "cuda")]
    _pin: Option<super::link::Pin>,
    tensor: Tensor,
}

enum Backing {
    Host(Vec<HostChunk>),
    #[cfg(target_os = "linux")]
    Disk {
        disk: Arc<super::disk::Disk>,
        offset: u64,
    },
}

pub(crate) struct Array {
    len: usize,
    chunk_len: usize,
    dtype: DType,
    backing: Backing,
    /// The GPU that may update its odd chunks, or the CPU.
    sharer: Device,
}

/// Runs `lane` on several threads, but no more of them than there are `chunks`.
fn in_lanes<T: Send>(chunks: usize, lane: impl Fn() -> Result<Vec<T>> + Sync) -> Result<Vec<T>> {
    std::thread::scope(|scope| {
        let others: Vec<_> =
            (1..LANES.min(chunks)).map(|_| std::thread::Builder::new().spawn_scoped(scope, &lane)).collect();
        let mut results = lane()?;
        for other in others {
            results.extend(other?.join().map_err(|_| Error::Msg("an offload thread panicked".to_owned()))??);
        }
        Ok(results)
    })
}

impl Array {
    /// The memory is pinned if `partner` is a GPU, and the system allows. So are the odd chunks if `sharer` is one.
    pub(super) fn on_host(len: usize, chunk_len: usize, dtype: DType, [partner, sharer]: [&Device; 2]) -> Result<Self> {
        let mut array = Self { len, chunk_len, dtype, backing: Backing::Host(Vec::new()), sharer: sharer.clone() };
        let chunks = array.for_chunks(|index, range| {
            match if index % 2 == 1 && partner.is_cpu() { sharer } else { partner } {
                #[cfg(feature = "cuda")]
                Device::Cuda(gpu) => {
                    let (pin, tensor) = super::link::pinned(range.len(), dtype, gpu.cuda_stream().context())?;
                    Ok(HostChunk { _pin: pin, tensor })
                }
                _ => Ok(HostChunk {
                    #[cfg(feature = "cuda")]
                    _pin: None,
                    tensor: kernels::empty(range.len(), dtype, &Device::Cpu)?,
                }),
            }
        })?;
        array.backing = Backing::Host(chunks);
        Ok(array)
    }

    #[cfg(target_os = "linux")]
    pub(super) fn on_disk(disk: &Arc<super::disk::Disk>, len: usize, chunk_len: usize, dtype: DType) -> Result<Self> {
        let offset = disk.reserve(len * dtype.size_in_bytes())?;
        Ok(Self { len, chunk_len, dtype, backing: Backing::Disk { disk: disk.clone(), offset }, sharer: Device::Cpu })
    }

    /// Zeros in the same place that travel only for a shared update, one for each `grain` of these elements, in chunks that match.
    pub(super) fn beside(&self, grain: usize, dtype: DType) -> Result<Arc<Self>> {
        let (len, chunk_len) = (self.len.div_ceil(grain), self.chunk_len / grain);
        Ok(Arc::new(match &self.backing {
            Backing::Host(_) => Self::on_host(len, chunk_len, dtype, [&Device::Cpu, &self.sharer])?,
            #[cfg(target_os = "linux")]
            Backing::Disk { disk, .. } => Self::on_disk(disk, len, chunk_len, dtype)?,
        }))
    }

    pub fn dtype(&self) -> DType {
        self.dtype
    }

    pub(super) fn range(&self, index: usize) -> Range<usize> {
        index * self.chunk_len..self.len.min((index + 1) * self.chunk_len)
    }

    /// Each chunk's index and range.
    pub(super) fn chunks(&self) -> impl Iterator<Item = (usize, Range<usize>)> {
        (0..self.len.div_ceil(self.chunk_len)).map(|index| (index, self.range(index)))
    }

    /// Calls `work` with each chunk's index and range, on several threads, and returns the results in order.
    pub(super) fn for_chunks<T: Send>(&self, work: impl Fn(usize, Range<usize>) -> Result<T> + Sync) -> Result<Vec<T>> {
        let (count, next) = (self.len.div_ceil(self.chunk_len), AtomicUsize::new(0));
        let mut results = in_lanes(count, || {
            let indices =
                std::iter::repeat_with(|| next.fetch_add(1, Ordering::Relaxed)).take_while(|&index| index < count);
            indices.map(|index| Ok((index, work(index, self.range(index))?))).collect()
        })?;
        results.sort_by_key(|(index, _)| *index);
        Ok(results.into_iter().map(|(_, result)| result).collect())
    }

    /// A chunk to overwrite and then [`write`](Self::write).
    pub(super) fn blank(&self, index: usize) -> Result<Tensor> {
        match &self.backing {
            Backing::Host(chunks) => Ok(chunks[index].tensor.clone()),
            #[cfg(target_os = "linux")]
            Backing::Disk { .. } => kernels::empty(self.range(index).len(), self.dtype, &Device::Cpu),
        }
    }

    /// A chunk's values. Changes to them count once they have been given to [`write`](Self::write).
    pub(super) fn read(&self, index: usize) -> Result<Tensor> {
        let chunk = self.blank(index)?;
        #[cfg(target_os = "linux")]
        if let Backing::Disk { disk, offset } = &self.backing {
            with_bytes_mut(&chunk, |bytes| disk.read(offset + self.first_byte(index), bytes))?;
        }
        Ok(chunk)
    }

    #[cfg_attr(not(target_os = "linux"), expect(unused_variables))]
    pub(super) fn write(&self, index: usize, chunk: &Tensor) -> Result<()> {
        match &self.backing {
            Backing::Host(_) => Ok(()),
            #[cfg(target_os = "linux")]
            Backing::Disk { disk, offset } => {
                with_bytes(chunk, |bytes| disk.write(offset + self.first_byte(index), bytes))
            }
        }
    }

    #[cfg(target_os = "linux")]
    fn first_byte(&self, index: usize) -> u64 {
        (self.range(index).start * self.dtype.size_in_bytes()) as u64
    }

    /// A copy of any range, in f32 on the CPU.
    pub fn copy_of(&self, range: Range<usize>) -> Result<Tensor> {
        let copy = kernels::empty(range.len(), DType::F32, &Device::Cpu)?;
        for index in range.start / self.chunk_len..range.end.div_ceil(self.chunk_len) {
            let own = self.range(index);
            let (start, end) = (own.start.max(range.start), own.end.min(range.end));
            let target = Target { tensor: copy.narrow(0, start - range.start, end - start)?, accumulate: false };
            kernels::store(&self.read(index)?.narrow(0, start - own.start, end - start)?, None, &target)?;
        }
        Ok(copy)
    }
}

pub(crate) fn with_bytes<R>(tensor: &Tensor, work: impl FnOnce(&[u8]) -> Result<R>) -> Result<R> {
    match tensor.dtype() {
        DType::BF16 => kernels::host::read(tensor, |values: &[half::bf16]| work(bytemuck::cast_slice(values)))?,
        DType::F16 => kernels::host::read(tensor, |values: &[half::f16]| work(bytemuck::cast_slice(values)))?,
        DType::U8 => kernels::host::read(tensor, work)?,
        _ => kernels::host::read(tensor, |values: &[f32]| work(bytemuck::cast_slice(values)))?,
    }
}

#[cfg(any(target_os = "linux", feature = "cuda"))]
pub(super) fn with_bytes_mut<R>(tensor: &Tensor, work: impl FnOnce(&mut [u8]) -> Result<R>) -> Result<R> {
    match tensor.dtype() {
        DType::BF16 => {
            kernels::host::write(tensor, |values: &mut [half::bf16]| work(bytemuck::cast_slice_mut(values)))?
        }
        DType::F16 => kernels::host::write(tensor, |values: &mut [half::f16]| work(bytemuck::cast_slice_mut(values)))?,
        DType::U8 => kernels::host::write(tensor, work)?,
        DType::F64 => kernels::host::write(tensor, |values: &mut [f64]| work(bytemuck::cast_slice_mut(values)))?,
        _ => kernels::host::write(tensor, |values: &mut [f32]| work(bytemuck::cast_slice_mut(values)))?,
    }
}
