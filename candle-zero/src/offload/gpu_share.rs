//! The GPU's part in the update of offloaded state.
//!
//! The host's cores cannot update a layer as fast as the GPU runs it forward, and the link is nearly idle meanwhile. So
//! chunks also go up, and are updated on a stream of their own.

use candle_core::{Device, Result, Tensor};
use candle_zero_kernels as kernels;
use parking_lot::Mutex;

use super::{Route, Transfer};
use crate::optimizer::{Window, Work};

pub(super) struct GpuShare {
    /// The rank's device, with another stream.
    device: Device,
    route: Route,
    chunk_len: usize,
    /// Kept from step to step, so that the pool never moves memory between the streams.
    spare: Mutex<Vec<Tensor>>,
}

/// A chunk's new weights and state, on the GPU.
pub(super) struct Updated<'a> {
    share: &'a GpuShare,
    window: Window,
    down: Transfer,
    buffers: Vec<Tensor>,
}

impl Drop for Updated<'_> {
    fn drop(&mut self) {
        self.share.spare.lock().append(&mut self.buffers);
    }
}

fn state(window: &Window) -> impl Iterator<Item = &Tensor> {
    [&window.master].into_iter().chain(&window.common)
}

impl GpuShare {
    pub fn new(beside: &Device, chunk_len: usize) -> Result<Self> {
        let device = match beside {
            #[cfg(feature = "cuda")]
            Device::Cuda(gpu) => kernels::cuda::open(gpu.cuda_stream().context().ordinal())?,
            _ => beside.clone(),
        };
        Ok(Self { route: Route::new(&device, chunk_len)?, device, chunk_len, spare: Mutex::default() })
    }

    /// Applies `work`, which updates all of a window in host memory, to a copy of it, and waits for the result.
    pub fn update(&self, work: &Work, here: &Window) -> Result<Updated<'_>> {
        let mut buffers = Vec::new();
        let mut room_for = |own: &Tensor| {
            let fits = |spare: &mut Tensor| spare.dtype() == own.dtype() && spare.elem_count() >= own.elem_count();
            let spare = self.spare.lock().extract_if(.., fits).next();
            let new = || kernels::empty(self.chunk_len.max(own.elem_count()), own.dtype(), &self.device);
            buffers.push(spare.map_or_else(new, Ok)?);
            buffers[buffers.len() - 1].narrow(0, 0, own.elem_count())
        };
        let window = Window {
            range: here.range.clone(),
            master: room_for(&here.master)?,
            gradient: room_for(&here.gradient)?,
            common: here.common.iter().map(&mut room_for).collect::<Result<_>>()?,
            copy: here.copy.as_ref().map(&mut room_for).transpose()?,
        };
        let up = self.route.transfer()?;
        let mut inputs = state(here).zip(state(&window)).chain([(&here.gradient, &window.gradient)]);
        inputs.try_for_each(|(here, there)| up.copy(here, there))?;
        drop(inputs);
        work.apply(&window)?;
        let down = self.route.transfer()?;
        down.wait_for_device()?;
        Ok(Updated { share: self, window, down, buffers })
    }
}

impl Updated<'_> {
    /// As layers read them.
    pub fn weights(&self) -> &Tensor {
        self.window.copy.as_ref().unwrap_or(&self.window.master)
    }

    pub fn download_weights(&self, to: &Tensor) -> Result<()> {
        self.down.copy(self.weights(), to)
    }

    /// The weights and the state.
    pub fn download(&self, to: &Window) -> Result<()> {
        to.copy.iter().try_for_each(|copy| self.download_weights(copy))?;
        state(&self.window).zip(state(to)).try_for_each(|(there, here)| self.down.copy(there, here))
    }
}
