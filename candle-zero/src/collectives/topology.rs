//! Which ranks are on one host, and which GPU each takes, from what they tell rank 0 when they meet.
//!
//! A launcher's variables do not settle either: some launchers set no local ones, and some show each rank no GPU but its
//! own, which all of them then number 0.

use std::collections::{HashMap, HashSet};

use candle_core::{Result, bail};
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Gpu {
    pub uuid: String,
    pub bytes: u64,
    /// The cores of its NUMA node, or nothing if they are not known.
    pub near_cores: String,
}

/// What a rank knows by itself.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Report {
    /// The same for the ranks that share memory and cores.
    pub host: String,
    /// If the launcher gave one.
    pub local_rank: Option<usize>,
    /// Those that it sees, by their ordinals.
    pub gpus: Vec<Gpu>,
    /// Whether its environment lets NCCL accept it on a GPU that has another rank.
    pub can_share: bool,
}

/// A GPU rank's place among the others.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Assignment {
    pub(super) local_rank: usize,
    /// The number of ranks on its host.
    pub local_size: usize,
    pub(super) ordinal: usize,
    /// The cores of its GPU's NUMA node.
    pub near_cores: String,
    /// The ranks of its host whose GPUs are on that node.
    pub near_ranks: usize,
    // The rest is the same on all ranks, so that they plan and act alike.
    /// The most ranks on any one GPU.
    pub sharers: usize,
    /// The least GPU memory that any rank has to itself.
    pub gpu_bytes: u64,
    /// Whether ranks share a GPU although not all of them can.
    pub(super) lacks_environment: bool,
    /// The GPUs that some rank sees and none takes.
    pub(super) idle_gpus: usize,
}

/// Each rank's assignment. A rank takes the GPU of its local rank, unless it sees one with fewer ranks.
pub(super) fn assign(reports: &[Report]) -> Result<Vec<Assignment>> {
    let mut hosts: HashMap<&str, Vec<usize>> = HashMap::new();
    let mut local_ranks = Vec::new();
    for (rank, report) in reports.iter().enumerate() {
        let of_host = hosts.entry(&report.host).or_default();
        local_ranks.push(report.local_rank.unwrap_or(of_host.len()));
        of_host.push(rank);
    }

    // Those with the least choice go first.
    let mut order: Vec<usize> = (0..reports.len()).collect();
    order.sort_by_key(|&rank| reports[rank].gpus.len());
    let (mut takers, mut ordinals) = (HashMap::<&str, Vec<usize>>::new(), vec![0; reports.len()]);
    for rank in order {
        let gpus = &reports[rank].gpus;
        let from_own = (0..gpus.len()).map(|step| (local_ranks[rank] + step) % gpus.len());
        let Some(ordinal) = from_own.min_by_key(|&ordinal| takers.get(&*gpus[ordinal].uuid).map_or(0, Vec::len)) else {
            bail!("rank {rank} sees no GPU")
        };
        let of_gpu = takers.entry(&gpus[ordinal].uuid).or_default();
        if let Some(other) = of_gpu.first().filter(|_| hosts.len() > 1) {
            bail!(
                "ranks {other} and {rank} would share a GPU, which is possible only in a run on one host: start no more \
                 ranks on a host than it has GPUs"
            );
        }
        of_gpu.push(rank);
        ordinals[rank] = ordinal;
    }

    let gpu_of = |rank: usize| &reports[rank].gpus[ordinals[rank]];
    let sharers = takers.values().map(Vec::len).max().unwrap_or(1);
    let gpu_bytes = takers.values().map(|ranks| gpu_of(ranks[0]).bytes / ranks.len() as u64).min().unwrap_or(0);
    let lacks_environment = sharers > 1 && !reports.iter().all(|report| report.can_share);
    let visible: HashSet<&str> = reports.iter().flat_map(|report| &report.gpus).map(|gpu| &*gpu.uuid).collect();
    let assignment = |rank: usize| {
        let (of_host, near_cores) = (&hosts[&*reports[rank].host], &gpu_of(rank).near_cores);
        Assignment {
            local_rank: local_ranks[rank],
            local_size: of_host.len(),
            ordinal: ordinals[rank],
            near_cores: near_cores.clone(),
            near_ranks: of_host.iter().filter(|&&other| gpu_of(other).near_cores == *near_cores).count(),
            sharers,
            gpu_bytes,
            lacks_environment,
            idle_gpus: visible.len() - takers.len(),
        }
    };
    Ok((0..reports.len()).map(assignment).collect())
}

/// The name that this process shares with those on its host. A container counts as a host, since it has limits of its
/// own, also where it has its machine's name.
pub(super) fn this_host() -> String {
    let [name, boot] = ["hostname", "random/boot_id"]
        .map(|file| std::fs::read_to_string(format!("/proc/sys/kernel/{file}")).unwrap_or_default());
    let limits = std::fs::read_link("/proc/self/ns/cgroup").unwrap_or_default();
    format!("{} {} {}", name.trim(), boot.trim(), limits.display())
}
