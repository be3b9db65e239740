//! GPU ranks as processes: which GPU each takes, and a launcher of our own for one host.

use std::path::PathBuf;

use candle_core::{Error, Result, bail};
use candle_zero_kernels::cuda;

use super::meeting_point::{MEETING_FILE, MeetingPoint, random_name};
use super::monitor::Monitor;
use super::{Group, Launcher, Watchdog, nccl, rendezvous};

const HOST_ID: &str = "NCCL_HOSTID";

/// A run with one process a rank on this host. The process that makes it starts the ranks, which call
/// [`Group::from_env`], and keeps it until they have.
pub struct NcclJob {
    meeting_file: PathBuf,
    ranks: usize,
    gpus: usize,
}

impl NcclJob {
    /// A job for `ranks` ranks, which take the visible GPUs in turn.
    pub fn new(ranks: usize) -> Result<Self> {
        let meeting_file = std::env::temp_dir().join(format!("candle-zero-{}", random_name()));
        Ok(Self { meeting_file, ranks, gpus: visible_gpus()? })
    }

    /// The environment variables to start rank `rank` with.
    pub fn environment(&self, rank: usize) -> Vec<(&'static str, String)> {
        let numbers =
            [("RANK", rank), ("LOCAL_RANK", rank), ("WORLD_SIZE", self.ranks), ("LOCAL_WORLD_SIZE", self.ranks)];
        let mut variables = numbers.map(|(name, number)| (name, number.to_string())).to_vec();
        variables.push((MEETING_FILE, self.meeting_file.to_string_lossy().into_owned()));
        if self.ranks > self.gpus {
            variables.extend(as_own_host(rank));
        }
        variables
    }
}

impl Drop for NcclJob {
    fn drop(&mut self) {
        // Rank 0 leaves it if it is stopped before all have come.
        _ = std::fs::remove_file(&self.meeting_file);
    }
}

/// NCCL refuses two ranks on one GPU unless it takes them for different hosts, which then talk by socket.
fn as_own_host(rank: usize) -> [(&'static str, String); 3] {
    [(HOST_ID, format!("rank{rank}")), ("NCCL_IB_DISABLE", "1".to_owned()), ("NCCL_SOCKET_IFNAME", "lo".to_owned())]
}

fn visible_gpus() -> Result<usize> {
    match cuda::device_count() {
        0 => bail!("no CUDA device is visible"),
        gpus => Ok(gpus),
    }
}

impl Launcher {
    /// The variables that this process lacks to share a GPU. It must be started again with them.
    pub fn missing_environment(&self) -> Vec<(&'static str, String)> {
        let is_missing = self.shares(cuda::device_count()) && self.environment.text(HOST_ID).is_none();
        if is_missing { as_own_host(self.rank).to_vec() } else { Vec::new() }
    }

    pub(super) fn check_gpus(&self) -> Result<()> {
        if self.shares(cuda::device_count()) && self.local_rank != self.rank {
            bail!(
                "rank {} sees too few GPUs to tell whether it has one of its own: drop --virtual-local-rank",
                self.rank
            );
        }
        MeetingPoint::of(self).map(drop)
    }

    pub(super) fn connect_gpus(&self, watchdog: &Watchdog) -> Result<Group> {
        let (rank, size) = (self.rank, self.size);
        let device = cuda::open(self.local_rank % visible_gpus()?)?;
        let new_id = || nccl::unique_id().map(Vec::from);
        let (id, lines) = rendezvous::meet(&MeetingPoint::of(self)?, (rank, size), watchdog, new_id)?;
        let id = id.try_into().map_err(|_| Error::Msg("rank 0 has another version of NCCL".to_owned()))?;
        let monitor = Monitor::start(rank, size, watchdog, lines)?;
        let peers = nccl::Nccl::connect(id, rank, size, device.as_cuda_device()?, monitor)?;
        Ok(Group::connected(rank, size, &device, peers))
    }
}
