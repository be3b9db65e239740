//! Copies between a rank's device, which may be the CPU, and host memory.

use candle_core::{Device, Result, Tensor};
use candle_zero_kernels as kernels;

#[cfg(feature = "cuda")]
use super::link;

/// The way to and from one device.
pub(super) struct Route {
    #[cfg(feature = "cuda")]
    link: Option<std::sync::Arc<link::Link>>,
}

impl Route {
    #[cfg_attr(not(feature = "cuda"), expect(unused_variables))]
    pub fn new(device: &Device, chunk_len: usize) -> Result<Self> {
        Ok(Self {
            #[cfg(feature = "cuda")]
            link: device.as_cuda_device().ok().map(|device| link::Link::new(device, chunk_len)).transpose()?,
        })
    }

    pub fn transfer(&self) -> Result<Transfer> {
        Ok(Transfer {
            #[cfg(feature = "cuda")]
            on_gpu: self.link.as_ref().map(link::Link::turn).transpose()?,
        })
    }
}

/// Copies between the device and the host, once the device's work so far is done.
#[derive(Clone)]
pub(super) struct Transfer {
    #[cfg(feature = "cuda")]
    on_gpu: Option<link::Turn>,
}

impl Transfer {
    /// Whether the device's earlier work is done, so that a copy would start at once.
    pub fn is_due(&self) -> bool {
        #[cfg(feature = "cuda")]
        if let Some(turn) = &self.on_gpu {
            return turn.has_come();
        }
        true
    }

    /// Blocks until the device's earlier work is done.
    pub fn wait_for_device(&self) -> Result<()> {
        #[cfg(feature = "cuda")]
        if let Some(turn) = &self.on_gpu {
            return turn.wait();
        }
        Ok(())
    }

    /// Blocks until `to` has the values of `from`. Their types are the same. If both are on a GPU, whatever
    /// writes `from` must have finished.
    pub fn copy(&self, from: &Tensor, to: &Tensor) -> Result<()> {
        #[cfg(feature = "cuda")]
        if let Some(turn) = &self.on_gpu {
            return turn.copy(from, to);
        }
        if from.dtype().is_float() { kernels::copy(from, to) } else { to.slice_set(from, 0, 0) }
    }

    /// The one f64 of `from`, on the device.
    pub fn read(&self, from: &Tensor) -> Result<f64> {
        #[cfg(feature = "cuda")]
        if let Some(turn) = &self.on_gpu {
            let own = Tensor::zeros(1, candle_core::DType::F64, &Device::Cpu)?;
            return turn.copy(from, &own).and_then(|()| Ok(own.to_vec1::<f64>()?[0]));
        }
        Ok(from.to_vec1::<f64>()?[0])
    }

    /// Gives `work` the values of `from`, a chunk on the device, in host memory. A route's chunks must be of one type.
    pub fn staged<T>(&self, from: &Tensor, work: impl FnOnce(&Tensor) -> Result<T>) -> Result<T> {
        #[cfg(feature = "cuda")]
        if let Some(turn) = &self.on_gpu {
            return turn.staged(from, work);
        }
        work(from)
    }
}
