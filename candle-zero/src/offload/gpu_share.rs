//! The GPU's part in the update of offloaded state.
//!
//! The host's cores cannot update a layer as fast as the GPU runs it forward, and the link is nearly idle meanwhile. So
//! chunks also go up, are updated on a stream of their own, and come back. Both sides round alike, so it does not matter
//! which of them gets to a chunk first.

use std::sync::Arc;

use candle_core::{Device, Result, Tensor};
use candle_zero_kernels as kernels;
use parking_lot::Mutex;

use super::link::Link;
use crate::optimizer::{Window, Work};

pub(super) struct GpuShare {
    /// The rank's GPU, with another stream.
    device: Device,
    link: Arc<Link>,
    chunk_len: usize,
    /// Kept from step to step, so that the pool never moves memory between the streams.
    spare: Mutex<Vec<Tensor>>,
}

impl GpuShare {
    pub fn new(beside: &Device, chunk_len: usize) -> Result<Self> {
        let device = kernels::cuda::open(beside.as_cuda_device()?.cuda_stream().context().ordinal())?;
        Ok(Self { link: Link::new(device.as_cuda_device()?, chunk_len)?, device, chunk_len, spare: Mutex::default() })
    }

    /// As [`Work::apply`] on a window in host memory, of which `work` updates all.
    pub fn apply(&self, work: &Work, window: &Window) -> Result<()> {
        let mut buffers = Vec::new();
        let mut room_for = |own: &Tensor| {
            let fits = |spare: &mut Tensor| spare.dtype() == own.dtype() && spare.elem_count() >= own.elem_count();
            let spare = self.spare.lock().extract_if(.., fits).next();
            let new = || kernels::empty(self.chunk_len.max(own.elem_count()), own.dtype(), &self.device);
            buffers.push(spare.map_or_else(new, Ok)?);
            buffers[buffers.len() - 1].narrow(0, 0, own.elem_count())
        };
        let there = Window {
            range: window.range.clone(),
            master: room_for(&window.master)?,
            gradient: room_for(&window.gradient)?,
            common: window.common.iter().map(&mut room_for).collect::<Result<_>>()?,
            copy: window.copy.as_ref().map(&mut room_for).transpose()?,
        };
        let state = || [(&window.master, &there.master)].into_iter().chain(window.common.iter().zip(&there.common));
        let up = self.link.turn()?;
        state().chain([(&window.gradient, &there.gradient)]).try_for_each(|(here, there)| up.copy(here, there))?;
        work.apply(&there)?;
        let down = self.link.turn()?;
        window.copy.iter().zip(&there.copy).chain(state()).try_for_each(|(here, there)| down.copy(there, here))?;
        self.spare.lock().append(&mut buffers);
        Ok(())
    }
}
