//! Work that takes the place of a collective on a GPU without peers.

use std::sync::Arc;
use std::time::Duration;

use candle_core::cuda::WrapErr;
use candle_core::cuda::cudarc::driver::{CudaEvent, CudaStream};
use candle_core::{Context, Device, Result, Tensor, bail};

use super::{Gpu, Grid, address};
use crate::check;
use crate::profile::{self, Kind};

/// NCCL runs a block for each channel, and on NVLink has from 16 to 32 of those.
const BLOCKS: usize = 16;

/// A stream beside the device's own, with the priority that collectives have.
pub struct StandIn {
    compute: Arc<CudaStream>,
    beside: Gpu,
}

/// Keeps the buffers. When it is dropped, the device's later work waits for the copy.
pub struct Running {
    compute: Arc<CudaStream>,
    done: CudaEvent,
    _tensors: [Tensor; 2],
}

impl Drop for Running {
    fn drop(&mut self) {
        self.compute.context().record_err(self.compute.wait(&self.done));
    }
}

impl StandIn {
    /// For a CUDA device.
    pub fn new(device: &Device) -> Result<Self> {
        let mut beside = Gpu::of(device)?.context("a stand-in for collectives needs a GPU")?;
        let own = beside.stream.context().new_stream_with_priority(-1).w()?;
        Ok(Self { compute: std::mem::replace(&mut beside.stream, own), beside })
    }

    /// After the device's work so far: fills `output` with `input`, repeated or cut, and holds its multiprocessors for `time`.
    pub fn start(&self, name: &str, input: &Tensor, output: &Tensor, time: Duration) -> Result<Running> {
        [input, output].into_iter().try_for_each(|own| check::contiguous("stand_in", "a buffer", own))?;
        let ([from, to], stream) =
            ([input, output].map(|own| own.elem_count() * own.dtype().size_in_bytes()), &self.beside.stream);
        let (first, second) = (address(input)?, address(output)?);
        let words = if (first, from) == (second, to) { [0; 2] } else { [from / 16, to / 16] };
        if words != [0; 2] && !(first | second | from as u64 | to as u64).is_multiple_of(16) {
            bail!("stand_in: {input:?} and {output:?} are not aligned")
        }
        stream.wait(&self.compute.record_event(None).w()?).w()?;
        let (kernel, grid) = (self.beside.kernel("stand_in", "stand_in", []), Grid::new(BLOCKS, 512));
        let launch = || kernel.launch(grid, &[input, &words[0], output, &words[1], &(time.as_nanos() as u64)]);
        profile::in_stream(stream, Kind::Collective, name, launch)?;
        Ok(Running {
            compute: self.compute.clone(),
            done: stream.record_event(None).w()?,
            _tensors: [input.clone(), output.clone()],
        })
    }
}
