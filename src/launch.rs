//! Picks the device and starts the ranks.

use candle_core::{Result, bail};
use candle_zero::Group;

use crate::flags::DeviceKind;

/// Far more than one host's cores or GPUs; each rank is a thread or a process.
const MAX_RANKS: usize = 1024;

#[derive(Clone, Copy)]
pub struct Launch {
    pub device: DeviceKind,
    pub ranks: usize,
}

impl Launch {
    pub fn new(device: Option<DeviceKind>, ranks: Option<usize>) -> Result<Self> {
        #[cfg(feature = "cuda")]
        if let Some(ranks) = crate::processes::join()? {
            return Ok(Self { device: DeviceKind::Cuda, ranks });
        }
        Group::refuse_foreign_launcher()?;
        if ranks.is_some_and(|ranks| ranks > MAX_RANKS) {
            bail!("--ranks can be at most {MAX_RANKS}");
        }
        let gpus = if device == Some(DeviceKind::Cpu) { 0 } else { visible_gpus() };
        if device == Some(DeviceKind::Cuda) && gpus == 0 {
            let reason = match cfg!(feature = "cuda") {
                true => "no GPU is visible; check nvidia-smi and CUDA_VISIBLE_DEVICES",
                false => "this build has no CUDA; build it with `cargo build --release --features cuda`",
            };
            bail!("cannot run on cuda: {reason}, or use --device cpu");
        }
        let device = if gpus > 0 { DeviceKind::Cuda } else { DeviceKind::Cpu };
        Ok(Self { device, ranks: ranks.unwrap_or(gpus.max(1)) })
    }

    pub fn has_processes(self) -> bool {
        self.device == DeviceKind::Cuda && self.ranks > 1
    }

    /// Runs `work` on every rank: in threads, or for several GPU ranks in copies of this process.
    pub fn run(self, work: impl Fn(Group) -> Result<()> + Sync) -> Result<()> {
        match self.device {
            #[cfg(feature = "cuda")]
            DeviceKind::Cuda => crate::processes::run(self.ranks, work),
            _ => Group::threads(self.ranks, work).map(drop),
        }
    }
}

fn visible_gpus() -> usize {
    #[cfg(feature = "cuda")]
    return candle_zero_kernels::cuda::device_count();
    #[cfg(not(feature = "cuda"))]
    0
}
