//! How much memory and disk a run may take.

mod host_memory;

use std::fmt;

use candle_core::{Error, Result};
use candle_zero::{Group, Launcher, ZeroConfig};
use host_memory::HostMemory;

use crate::Estimate;

/// What a process takes of a GPU beside its pool: the context, and the libraries' code.
const CONTEXT_BYTES: u64 = 800 << 20;

/// Bounds on an [`Estimate`]'s figures. `None` is unknown, and bounds nothing.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Limits {
    /// On `peak_bytes`.
    pub peak: Option<u64>,
    /// On `peak_bytes` and `nccl_bytes` together.
    pub gpu: Option<u64>,
    /// On `host_bytes`.
    pub host: Option<u64>,
    /// On `pinned_bytes`.
    pub pinned: Option<u64>,
    /// On `disk_bytes`.
    pub disk: Option<u64>,
    /// If the ranks are processes that may be on several hosts: how many of them are on this one.
    pub ranks_per_host: Option<usize>,
}

pub(crate) fn gib(bytes: u64) -> String {
    format!("{:.2} GiB", bytes as f64 / f64::from(1 << 30))
}

impl Limits {
    /// What this machine has, within `config.memory_limit` and `host_limit`. Fails if the disk folder is not usable.
    pub fn of_machine(config: &ZeroConfig, on_gpu: bool, ranks: usize, host_limit: Option<u64>) -> Result<Self> {
        let memory = HostMemory::of_this_process().filter(|_| host_limit.is_none());
        let (host, pinned) =
            (host_limit.or(memory.map(|memory| memory.with_swap)), memory.map(|memory| memory.resident));
        let launcher = Launcher::from_env()?.filter(|launcher| launcher.size == ranks);
        let gpu = if on_gpu { gpu_bytes(ranks, launcher.as_ref()) } else { None };
        let device = if on_gpu { gpu } else { host };
        let disk = config.disk_folder.as_deref().map(|folder| {
            let unusable = |error| Error::Msg(format!("cannot offload to {}: {error}", folder.display()));
            tempfile::tempfile_in(folder).map(|file| free_bytes(&file)).map_err(unusable)
        });
        let (peak, disk) = (config.memory_limit.into_iter().chain(device).min(), disk.transpose()?.flatten());
        Ok(Self { peak, gpu, host, pinned, disk, ranks_per_host: launcher.map(|launcher| launcher.local_size) })
    }

    /// The tightest of all ranks'. Every rank must call it.
    pub(crate) fn least_of(mut self, group: &Group) -> Result<Self> {
        for limit in [&mut self.peak, &mut self.gpu, &mut self.host, &mut self.pinned, &mut self.disk] {
            let least = -group.max(limit.map_or(f64::MIN, |bytes| -(bytes as f64)))?;
            *limit = (least < f64::MAX).then_some(least as u64);
        }
        let most = group.max(self.ranks_per_host.unwrap_or(0) as f64)? as usize;
        Ok(Self { ranks_per_host: Some(most).filter(|&ranks| ranks > 0), ..self })
    }

    /// How many of a run's `ranks` are on this host, and how many CPU ranks would be in this process.
    pub(crate) fn ranks_here(&self, ranks: usize) -> (u64, u64) {
        self.ranks_per_host.map_or((ranks as u64, ranks as u64), |on_host| (on_host as u64, 1))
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
            ("GPU memory, with NCCL's own", estimate.peak_bytes + estimate.nccl_bytes, self.gpu),
            ("host memory", estimate.host_bytes, self.host),
            ("pinned host memory, which cannot be swap", estimate.pinned_bytes, self.pinned),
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

/// The part of a GPU that the rank with the least has, beside its context.
fn gpu_bytes(ranks: usize, launcher: Option<&Launcher>) -> Option<u64> {
    let part = match launcher {
        // Until the ranks have met, each takes its GPU for its own.
        Some(launcher) => launcher.gpu_share().map(|(bytes, _)| bytes).or_else(|| least_part(&gpu_sizes(), 1)),
        None => least_part(&gpu_sizes(), ranks),
    };
    part.map(|bytes| bytes.saturating_sub(CONTEXT_BYTES))
}

/// When `ranks` take GPUs of these sizes in turn.
fn least_part(sizes: &[u64], ranks: usize) -> Option<u64> {
    let part = |(ordinal, bytes): (usize, &u64)| bytes / (ranks - ordinal).div_ceil(sizes.len()) as u64;
    sizes.iter().take(ranks).enumerate().map(part).min()
}

/// None without a driver that works: a plan may be made there, and a run reports that when it opens its GPU.
fn gpu_sizes() -> Vec<u64> {
    #[cfg(feature = "cuda")]
    return candle_zero_kernels::cuda::visible_gpus().unwrap_or_default().iter().map(|gpu| gpu.bytes).collect();
    #[cfg(not(feature = "cuda"))]
    Vec::new()
}

/// The least that any rank of `group` could allocate on its GPU now, if that is known. Every rank must call it.
pub(crate) fn free_gpu_bytes(group: &Group) -> Result<Option<u64>> {
    #[cfg(feature = "cuda")]
    if group.device().is_cuda() {
        // NCCL takes its buffers in the first collective.
        group.sum(&[])?;
        let sharers = Launcher::from_env()?.and_then(|launcher| launcher.gpu_share()).map_or(1, |(_, sharers)| sharers);
        let own = candle_zero_kernels::cuda::free_bytes(group.device())?.unwrap_or(u64::MAX);
        let least = -group.max(-(own as f64))? as u64;
        return Ok((least < u64::MAX).then_some(least / sharers as u64));
    }
    _ = group;
    Ok(None)
}

#[cfg(target_os = "linux")]
fn free_bytes(file: &std::fs::File) -> Option<u64> {
    rustix::fs::fstatvfs(file).ok().map(|disk| disk.f_bavail * disk.f_frsize)
}

#[cfg(not(target_os = "linux"))]
fn free_bytes(_: &std::fs::File) -> Option<u64> {
    None
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_rank_with_the_least_of_a_gpu_sets_the_limit() {
        let parts = [1, 2, 3, 4].map(|ranks| least_part(&[80, 48], ranks));
        assert_eq!((parts, least_part(&[], 2)), ([80, 48, 40, 24].map(Some), None));
    }
}
