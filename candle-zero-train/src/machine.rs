//! How much memory and disk a run may take.

use std::fmt;

use candle_core::{Error, Result};
use candle_zero::{Launcher, ZeroConfig};

use crate::Estimate;

/// What a process takes of a GPU beside its pool: the context, and the libraries' code.
#[cfg(feature = "cuda")]
const CONTEXT_BYTES: u64 = 800 << 20;

/// Bounds on an [`Estimate`]'s figures. `None` is unknown, and bounds nothing.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Limits {
    /// On `peak_bytes`.
    pub peak: Option<u64>,
    /// On `host_bytes`.
    pub host: Option<u64>,
    /// On `disk_bytes`.
    pub disk: Option<u64>,
    /// If a launcher started this process as one of the ranks: how many of them are on this host.
    pub(crate) launched_here: Option<usize>,
}

pub(crate) fn gib(bytes: u64) -> String {
    format!("{:.2} GiB", bytes as f64 / f64::from(1 << 30))
}

impl Limits {
    /// What this machine has, within `config.memory_limit` and `host_limit`. Fails if the disk folder is not usable.
    pub fn of_machine(config: &ZeroConfig, on_gpu: bool, ranks: usize, host_limit: Option<u64>) -> Result<Self> {
        let host = host_limit.or_else(host_bytes);
        let launcher = Launcher::from_env()?.filter(|launcher| launcher.size == ranks);
        let device = if on_gpu { gpu_bytes(ranks, launcher.as_ref()) } else { host };
        let disk = config.disk_folder.as_deref().map(|folder| {
            let unusable = |error| Error::Msg(format!("cannot offload to {}: {error}", folder.display()));
            tempfile::tempfile_in(folder).map(|file| free_bytes(&file)).map_err(unusable)
        });
        let (peak, disk) = (config.memory_limit.into_iter().chain(device).min(), disk.transpose()?.flatten());
        Ok(Self { peak, host, disk, launched_here: launcher.map(|launcher| launcher.local_size) })
    }

    /// How many of a run's `ranks` are on this host, and how many CPU ranks would be in this process.
    pub(crate) fn ranks_here(&self, ranks: usize) -> (u64, u64) {
        self.launched_here.map_or((ranks as u64, ranks as u64), |on_host| (on_host as u64, 1))
    }

    /// The host memory that each of a run's `ranks` ranks may take for a checkpoint's copy, after the first step.
    pub fn host_room(&self, estimate: &Estimate, on_gpu: bool, ranks: usize) -> u64 {
        let (on_host, in_process) = self.ranks_here(ranks);
        // The estimate lacks a stock model's activations.
        let measured = if on_gpu { 0 } else { crate::host_peak_bytes().unwrap_or(0) };
        let left = |limit: u64, planned: u64, ranks| {
            limit.saturating_sub(planned.max(measured * (ranks / in_process))) / ranks
        };
        let rooms = [
            self.host.map(|limit| left(limit, estimate.host_bytes, on_host)),
            self.peak.filter(|_| !on_gpu).map(|limit| left(limit, estimate.peak_bytes, in_process)),
            crate::memory::kibibyte_field("/proc/meminfo", "MemAvailable:").map(|free| free / on_host),
        ];
        rooms.into_iter().flatten().min().unwrap_or(0) / 5 * 4
    }

    /// Says which figure, times `factor`, is over its bound, if one is.
    pub(crate) fn excess(&self, estimate: &Estimate, factor: f64) -> Option<String> {
        let figures = [
            ("memory at its peak", estimate.peak_bytes, self.peak),
            ("host memory", estimate.host_bytes, self.host),
            ("disk", estimate.disk_bytes, self.disk),
        ];
        figures.into_iter().find_map(|(what, needed, limit)| {
            let limit = limit.filter(|&limit| needed as f64 * factor > limit as f64)?;
            Some(format!("it needs about {} of {what}, and has {}", gib(needed), gib(limit)))
        })
    }
}

impl fmt::Display for Limits {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let known = [("a peak of", self.peak), ("host memory of", self.host), ("free disk of", self.disk)];
        let known = known.into_iter().filter_map(|(what, bytes)| Some(format!("{what} {}", gib(bytes?))));
        write!(out, "{}", known.collect::<Vec<_>>().join(" and "))
    }
}

/// Memory and swap, within the control group's limit. Not what is free now: all ranks must come to the same figure.
fn host_bytes() -> Option<u64> {
    let field = |name| crate::memory::kibibyte_field("/proc/meminfo", name);
    let group = std::fs::read_to_string("/sys/fs/cgroup/memory.max").ok().and_then(|text| text.trim().parse().ok());
    Some((field("MemTotal:")? + field("SwapTotal:")?).min(group.unwrap_or(u64::MAX)))
}

/// One rank's part of a GPU.
fn gpu_bytes(ranks: usize, launcher: Option<&Launcher>) -> Option<u64> {
    #[cfg(feature = "cuda")]
    if let Some(total) = candle_zero_kernels::cuda::total_bytes() {
        let gpus = candle_zero_kernels::cuda::device_count().max(1);
        let sharing =
            if launcher.is_none_or(|launcher| launcher.shares(gpus)) { ranks.div_ceil(gpus) as u64 } else { 1 };
        return Some((total / sharing).saturating_sub(CONTEXT_BYTES));
    }
    _ = (ranks, launcher);
    None
}

#[cfg(target_os = "linux")]
fn free_bytes(file: &std::fs::File) -> Option<u64> {
    rustix::fs::fstatvfs(file).ok().map(|disk| disk.f_bavail * disk.f_frsize)
}

#[cfg(not(target_os = "linux"))]
fn free_bytes(_: &std::fs::File) -> Option<u64> {
    None
}
