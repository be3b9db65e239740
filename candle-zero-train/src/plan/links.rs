//! What the connections between ranks cost: their rates, and NCCL's own memory.

use candle_core::DType;
use candle_zero::{Stage, ZeroConfig};

/// The most that NCCL's users report for a communicator, and for each peer of an all-to-all among eight H100s.
pub(super) const COMMUNICATOR_BYTES: u64 = 700_000_000;
const PEER_BYTES: u64 = 470_000_000;
/// Peers on other hosts get few channels, and so little memory.
const MOST_NEAR_PEERS: usize = 7;
/// One link of 100 Gb/s, as fast as it gets in practice.
const DEFAULT_HOST_RATE: f64 = 10e9;

/// The bytes a second at which one rank sends.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct Links {
    /// To the ranks of its host. The default, 100 GB/s, lies between PCIe and NVLink.
    pub within_host: f64,
    /// To other hosts, while all ranks of its host do. By default they share 10 GB/s.
    pub between_hosts: Option<f64>,
}

impl Default for Links {
    fn default() -> Self {
        Self { within_host: 100e9, between_hosts: None }
    }
}

impl Links {
    fn off_host(self, per_host: usize) -> f64 {
        self.between_hosts.unwrap_or(DEFAULT_HOST_RATE / per_host as f64)
    }

    /// In rings of `size` consecutive ranks. A ring leaves each host once, so it has all of the host's links there.
    pub(super) fn ring(self, size: usize, per_host: usize) -> f64 {
        match per_host.is_multiple_of(size) {
            true => self.within_host,
            false => self.within_host.min(self.off_host(per_host) * per_host as f64),
        }
    }

    /// Among `size` consecutive ranks, each of which sends to all the others.
    pub(super) fn all_to_all(self, size: usize, per_host: usize) -> f64 {
        if per_host.is_multiple_of(size) { self.within_host } else { self.within_host.min(self.off_host(per_host)) }
    }

    /// Between the ranks that have the same place in their groups of `size`. A host has that many such rings at once.
    pub(super) fn across_groups(self, size: usize, ranks: usize, per_host: usize) -> f64 {
        let off_host = self.off_host(per_host) * per_host as f64 / size.min(per_host) as f64;
        if ranks <= per_host { self.within_host } else { self.within_host.min(off_host) }
    }

    /// For a group with these `members`, as a rehearsal has it.
    pub fn of_group(self, members: &[usize], ranks: usize, per_host: usize) -> f64 {
        match members.get(1) {
            Some(&stride) if stride > 1 => self.across_groups(stride, ranks, per_host),
            _ => self.ring(members.len(), per_host),
        }
    }

    /// The rates that count for so many ranks, with their flags.
    pub fn describe(self, ranks: usize, per_host: usize) -> String {
        let within = format!("{} GB/s a rank within a host (--link-gbps)", self.within_host / 1e9);
        match ranks > per_host {
            true => format!("{within}, and {:.2} between hosts (--host-link-gbps)", self.off_host(per_host) / 1e9),
            false => within,
        }
    }
}

/// The ranks that hold one copy of the state between them.
pub(super) fn shard_ranks(zero: &ZeroConfig, ranks: usize) -> usize {
    zero.shard_group_size.filter(|_| zero.stage != Stage::Replicated).map_or(ranks, |size| size.clamp(1, ranks))
}

/// For the communicator of all ranks, one more for each sub-group of several, and the peers of all-to-alls.
pub(super) fn nccl_bytes(zero: &ZeroConfig, ranks: usize) -> u64 {
    let (shards, sharers) = (shard_ranks(zero, ranks), zero.sequence_parallel.clamp(1, ranks));
    let sub_groups = [shards, sharers].into_iter().filter(|size| (2..ranks).contains(size)).count();
    let communicators = usize::from(ranks > 1) + sub_groups + usize::from(shards < ranks);
    // The ranks that share out the experts, and those that have the same ones.
    let communicators = communicators + 2 * usize::from((2..ranks).contains(&zero.expert_parallel));
    let rounders = if zero.reduce_dtype != DType::F32 && zero.stage > Stage::Replicated { shards } else { 1 };
    communicators as u64 * COMMUNICATOR_BYTES
        + (sharers.max(zero.expert_parallel).max(rounders) - 1).min(MOST_NEAR_PEERS) as u64 * PEER_BYTES
}
