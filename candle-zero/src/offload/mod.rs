//! State that lives in host memory or on disk, and the threads that move and update it.
//!
//! # Note: what overlaps
//!
//! ```text
//! rank's thread | backward 2 | backward 1 | backward 0 |norm|      wait | forward 0 | forward 1 | ...
//! storer                     | deposit 2  | deposit 1  | 0 |  update 0 | update 1  | update 2  |
//! fetcher                                                              |fetch 0|    |fetch 1|
//! ```
//!
//! Clipping needs the norm of all gradients, so no update starts before the backward has ended. The updates then run in
//! the order of loading, beside the next forward. A fetch waits for its unit's update, so no weight is ever stale.

mod array;
mod copies;
#[cfg(target_os = "linux")]
mod disk;
#[cfg(feature = "cuda")]
mod gpu_share;
#[cfg(feature = "cuda")]
mod link;
mod stash;
mod state;
mod worker;

use std::sync::Arc;

pub(crate) use array::{Array, LANES, chunk_len, with_bytes};
use candle_core::{DType, Device, Result, Tensor};
use candle_zero_kernels as kernels;
use candle_zero_kernels::fp8::Records;
pub(crate) use copies::{Buffer, Copier};
use parking_lot::Mutex;
pub(crate) use stash::{Stash, Stashed};
pub(crate) use state::{Content, OffloadedState};
pub(crate) use worker::Ticket;
use worker::Worker;

use crate::config::{Placement, ZeroConfig};

/// One rank's means of offload.
pub(crate) struct Offload {
    device: Device,
    chunk_len: usize,
    addend_dtype: DType,
    #[cfg(target_os = "linux")]
    disk: Option<Arc<disk::Disk>>,
    #[cfg(feature = "cuda")]
    link: Option<Arc<link::Link>>,
    #[cfg(feature = "cuda")]
    gpu_share: Option<Arc<gpu_share::GpuShare>>,
    /// Takes gradients and runs updates, in the order given.
    storer: Worker,
    /// Brings weights to the device. It is a thread of its own, so that it does not queue behind the updates.
    fetcher: Worker,
    /// The latest job that holds a buffer of the device, and the one before it.
    last_deposits: Mutex<[Ticket<f64>; 2]>,
}

/// Copies between the device and the host, once the device's work so far is done.
#[derive(Clone)]
struct Transfer {
    #[cfg(feature = "cuda")]
    on_gpu: Option<link::Turn>,
}

impl Transfer {
    /// Blocks until `to` has the values of `from`. One of them is on the CPU, and their types are the same.
    fn copy(&self, from: &Tensor, to: &Tensor) -> Result<()> {
        #[cfg(feature = "cuda")]
        if let Some(turn) = &self.on_gpu {
            return turn.copy(from, to);
        }
        if from.dtype().is_float() { kernels::copy(from, to) } else { to.slice_set(from, 0, 0) }
    }

    /// The one f64 of `from`, on the device.
    fn read(&self, from: &Tensor) -> Result<f64> {
        #[cfg(feature = "cuda")]
        if let Some(turn) = &self.on_gpu {
            let own = Tensor::zeros(1, DType::F64, &Device::Cpu)?;
            return turn.copy(from, &own).and_then(|()| Ok(own.to_vec1::<f64>()?[0]));
        }
        Ok(from.to_vec1::<f64>()?[0])
    }

    /// Adds `from`, on the device, to `to`, on the CPU, and returns the sum of the result's squares.
    fn add(&self, from: &Tensor, to: &Tensor) -> Result<f64> {
        #[cfg(feature = "cuda")]
        if let Some(turn) = &self.on_gpu {
            return turn.staged(from, |staged| kernels::add_on_host(staged, to));
        }
        kernels::add_on_host(from, to)
    }
}

impl Offload {
    pub fn new(config: &ZeroConfig, device: &Device) -> Result<Self> {
        Ok(Self {
            device: device.clone(),
            chunk_len: chunk_len(config),
            addend_dtype: config.reduce_dtype,
            #[cfg(target_os = "linux")]
            disk: config.disk_folder.as_deref().filter(|_| config.uses_disk()).map(disk::Disk::open).transpose()?,
            #[cfg(feature = "cuda")]
            link: device.as_cuda_device().ok().map(|device| link::Link::new(device, chunk_len(config))).transpose()?,
            #[cfg(feature = "cuda")]
            gpu_share: None,
            storer: Worker::new("offload storer", device)?,
            fetcher: Worker::new("offload fetcher", device)?,
            last_deposits: Mutex::new([0.0; 2].map(Ticket::done)),
        })
    }

    /// For a model's state, whose update the GPU may have a share in.
    pub fn of_state(config: &ZeroConfig, device: &Device) -> Result<Self> {
        #[cfg(feature = "cuda")]
        if device.is_cuda() && config.shares_update() {
            let gpu_share = Some(Arc::new(gpu_share::GpuShare::new(device, chunk_len(config))?));
            return Ok(Self { gpu_share, ..Self::new(config, device)? });
        }
        Self::new(config, device)
    }

    /// Zeros. `travels` says that they go to or from the device in every step, which is faster from pinned memory.
    pub fn array(&self, placement: Placement, len: usize, dtype: DType, travels: bool) -> Result<Arc<Array>> {
        self.array_in_chunks(placement, [len, self.chunk_len], dtype, travels)
    }

    /// Room for so many weights in FP8, in chunks that match those of their master copy.
    pub fn records(&self, placement: Placement, len: usize) -> Result<Arc<Array>> {
        self.array_in_chunks(placement, [len, self.chunk_len].map(Records::bytes_of), DType::U8, true)
    }

    fn array_in_chunks(
        &self,
        placement: Placement,
        [len, chunk_len]: [usize; 2],
        dtype: DType,
        travels: bool,
    ) -> Result<Arc<Array>> {
        #[cfg(target_os = "linux")]
        if let (Placement::Disk, Some(disk)) = (placement, &self.disk) {
            return Array::on_disk(disk, len, chunk_len, dtype).map(Arc::new);
        }
        if placement != Placement::Host {
            candle_core::bail!("disk offload needs Linux");
        }
        #[cfg(feature = "cuda")]
        let is_shared = self.gpu_share.is_some();
        #[cfg(not(feature = "cuda"))]
        let is_shared = false;
        let partners = [travels, is_shared].map(|does| if does { &self.device } else { &Device::Cpu });
        Array::on_host(len, chunk_len, dtype, partners).map(Arc::new)
    }

    fn transfer(&self) -> Result<Transfer> {
        Ok(Transfer {
            #[cfg(feature = "cuda")]
            on_gpu: self.link.as_ref().map(link::Link::turn).transpose()?,
        })
    }

    /// Starts to write or add the device's `values` to `array`. The ticket gives the sum of the result's squares.
    ///
    /// It first waits for the deposit before it, which bounds the device memory that deposits hold. Two addends in bf16
    /// fit that bound, so one may lag.
    pub fn deposit(&self, values: &Tensor, array: &Arc<Array>, accumulate: bool) -> Result<Ticket<f64>> {
        let dtype = if accumulate { self.addend_dtype } else { array.dtype() };
        let values = if values.dtype() == dtype { values.clone() } else { kernels::converted(values, None, dtype)? };
        // The device sums them, which spares the host a pass over its memory.
        let squares = Tensor::zeros(1, DType::F64, values.device())?;
        if !accumulate && dtype.is_float() {
            kernels::add_squares(&values, &squares)?;
        }
        let (transfer, array, mut last) = (self.transfer()?, array.clone(), self.last_deposits.lock());
        last[usize::from(accumulate && dtype == DType::BF16)].wait("waiting for a download")?;
        let ticket = self.storer.run("download", move || {
            let of_sums = array.for_chunks(|index, range| {
                let part = values.narrow(0, range.start, range.len())?;
                let chunk = if accumulate { array.read(index)? } else { array.blank(index)? };
                let of_sum = if accumulate {
                    transfer.add(&part, &chunk)?
                } else {
                    transfer.copy(&part, &chunk).map(|()| 0.0)?
                };
                array.write(index, &chunk).map(|()| of_sum)
            })?;
            Ok(of_sums.iter().sum::<f64>() + transfer.read(&squares)?)
        });
        *last = [ticket.clone(), last[0].clone()];
        Ok(ticket)
    }

    /// Starts to fill the device's `values` from `array`, as soon as `written` is done.
    pub fn fetch(&self, array: &Arc<Array>, written: &Ticket<f64>, values: &Tensor) -> Result<Ticket<()>> {
        let (transfer, array, written, values) = (self.transfer()?, array.clone(), written.clone(), values.clone());
        Ok(self.fetcher.run("upload", move || {
            written.wait("waiting for an update")?;
            let upload = |index, range: std::ops::Range<usize>| {
                transfer.copy(&array.read(index)?, &values.narrow(0, range.start, range.len())?)
            };
            array.for_chunks(upload).map(drop)
        }))
    }
}
