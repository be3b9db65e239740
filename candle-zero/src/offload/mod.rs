//! State that lives in host memory or on disk, and the threads that move and update it.
//!
//! # Note: what overlaps
//!
//! ```text
//! rank's thread | backward 1 | backward 0 |   |norm|     wait    | forward 0 | forward 1 | backward 1 | backward 0 |
//! storer                     | deposit 1  | 0 |                                                       | deposit 1  |
//! updaters                                         | weights 0 | weights 1 | state 1 | state 0 |
//! fetcher                                                  |fetch 0|   |fetch 1|
//! ```
//!
//! Clipping needs the norm of all gradients, so no update starts before the backward has ended. The updates then run in
//! the order of loading, beside the next forward. A fetch waits for its unit's new weights, so none is ever stale. AdamW in
//! host memory may leave the new state for later (`shared_update.rs`). Any other update is one job of the storer's.

mod array;
mod copies;
#[cfg(target_os = "linux")]
mod disk;
mod gpu_share;
#[cfg(feature = "cuda")]
mod link;
mod shared_update;
mod slack;
mod stash;
mod state;
#[cfg(test)]
mod tests;
mod transfer;
mod updaters;
mod worker;

use std::sync::Arc;

pub(crate) use array::{Array, LANES, chunk_len, with_bytes};
use candle_core::{DType, Device, Result, Tensor};
use candle_zero_kernels as kernels;
use candle_zero_kernels::fp8::Records;
pub(crate) use copies::{Buffer, Copier};
use parking_lot::Mutex;
use shared_update::SharedUpdate;
pub(crate) use stash::{Stash, Stashed};
pub(crate) use state::{Content, OffloadedState};
use transfer::{Route, Transfer};
use updaters::Updaters;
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
    route: Route,
    updaters: Option<Updaters>,
    /// Takes gradients and runs the updates that are not the updaters', in the order given.
    storer: Worker,
    /// Brings weights to the device. It is a thread of its own, so that it does not queue behind the updates.
    fetcher: Worker,
    /// The latest job that holds a buffer of the device, and the one before it.
    last_deposits: Mutex<[Ticket<f64>; 2]>,
}

/// What writes an array.
#[derive(Clone)]
pub(crate) enum Written {
    Job(Ticket<f64>),
    Shared(Arc<SharedUpdate>),
}

impl Written {
    pub fn wait(&self) -> Result<()> {
        match self {
            Self::Job(ticket) => ticket.wait("waiting for an update").map(drop),
            Self::Shared(update) => update.finish(),
        }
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
            route: Route::new(device, chunk_len(config))?,
            updaters: None,
            storer: Worker::new("offload storer", device)?,
            fetcher: Worker::new("offload fetcher", device)?,
            last_deposits: Mutex::new([0.0; 2].map(Ticket::done)),
        })
    }

    /// For a model's state, whose update the GPU may have a share in.
    pub fn of_state(config: &ZeroConfig, device: &Device) -> Result<Self> {
        let updaters = || Updaters::new(device, chunk_len(config), config.shares_update());
        Ok(Self { updaters: config.defers_update().then(updaters).transpose()?, ..Self::new(config, device)? })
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
        let is_shared = self.updaters.as_ref().is_some_and(Updaters::has_gpu);
        let partners = [travels, is_shared].map(|does| if does { &self.device } else { &Device::Cpu });
        Array::on_host(len, chunk_len, dtype, partners).map(Arc::new)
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
        let (transfer, array, mut last) = (self.route.transfer()?, array.clone(), self.last_deposits.lock());
        last[usize::from(accumulate && dtype == DType::BF16)].wait("waiting for a download")?;
        let ticket = self.storer.run("download", move || {
            let of_sums = array.for_chunks(|index, range| {
                let part = values.narrow(0, range.start, range.len())?;
                let chunk = if accumulate { array.read(index)? } else { array.blank(index)? };
                let of_sum = if accumulate {
                    transfer.staged(&part, |addend| kernels::add_on_host(addend, &chunk))?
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

    /// Starts to fill the device's `values` with what `written` leaves in `array`.
    pub fn fetch(&self, array: &Arc<Array>, written: &Written, values: &Tensor) -> Result<Ticket<()>> {
        let (transfer, array, values) = (self.route.transfer()?, array.clone(), values.clone());
        let (job, shared) = match written {
            Written::Job(_) => (Some(written.clone()), None),
            Written::Shared(update) => (None, Some(update.start_fetch(&values, &transfer))),
        };
        Ok(self.fetcher.run("upload", move || {
            job.iter().try_for_each(Written::wait)?;
            let upload = |index, range: std::ops::Range<usize>| {
                if shared.as_ref().map_or(Ok(false), |fetch| fetch.wait_for(index))? {
                    return Ok(());
                }
                transfer.copy(&array.read(index)?, &values.narrow(0, range.start, range.len())?)
            };
            array.for_chunks(upload).map(drop)
        }))
    }

    /// Follows a step's last [`OffloadedState::update`].
    pub fn catch_up(&self) {
        self.updaters.iter().for_each(Updaters::catch_up);
    }
}
