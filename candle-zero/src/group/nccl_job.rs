//! How the processes of one GPU run find each other.

use candle_core::{Error, Result, bail};
use candle_zero_kernels::cuda;

use super::{Group, nccl};

const JOB: &str = "CANDLE_ZERO_JOB";

/// A run with one process a rank on this host. The process that makes it starts the ranks, which call
/// [`Group::from_env`], and must live until they have: they meet at a socket that it owns.
pub struct NcclJob {
    id: nccl::UniqueId,
    ranks: usize,
    gpus: usize,
}

impl NcclJob {
    /// A job for `ranks` ranks, which take the visible GPUs in turn.
    pub fn new(ranks: usize) -> Result<Self> {
        Ok(Self { id: nccl::unique_id()?, ranks, gpus: visible_gpus()? })
    }

    /// Whether there are more ranks than GPUs. That gives the right results, slowly.
    pub fn shares_gpus(&self) -> bool {
        self.ranks > self.gpus
    }

    /// The environment variables to start rank `rank` with.
    pub fn environment(&self, rank: usize) -> Vec<(&'static str, String)> {
        let id = self.id.iter().map(|byte| format!("{byte:02x}")).collect();
        let mut variables = vec![(JOB, id), ("RANK", rank.to_string()), ("WORLD_SIZE", self.ranks.to_string())];
        if self.shares_gpus() {
            // NCCL refuses two ranks on one GPU unless it takes them for different hosts, which then talk by socket.
            let as_own_host = [("NCCL_HOSTID", format!("rank{rank}")), ("NCCL_IB_DISABLE", "1".to_owned())];
            variables.extend(as_own_host.into_iter().chain([("NCCL_SOCKET_IFNAME", "lo".to_owned())]));
        }
        variables
    }

    /// The number of ranks of the job that this process was started for, if it was started for one.
    pub fn size_from_env() -> Result<Option<usize>> {
        std::env::var_os(JOB).map(|_| number("WORLD_SIZE")).transpose()
    }
}

fn visible_gpus() -> Result<usize> {
    match cuda::device_count() {
        0 => bail!("no CUDA device is visible"),
        gpus => Ok(gpus),
    }
}

fn malformed(variable: &str) -> Error {
    Error::Msg(format!("{variable} is not as `NcclJob::environment` sets it"))
}

fn number(variable: &str) -> Result<usize> {
    std::env::var(variable).ok().and_then(|text| text.parse().ok()).ok_or_else(|| malformed(variable))
}

pub(super) fn join_from_env() -> Result<Option<Group>> {
    let Ok(text) = std::env::var(JOB) else { return Ok(None) };
    let (rank, size) = (number("RANK")?, number("WORLD_SIZE")?);
    let bytes = (0..text.len()).step_by(2).map(|at| u8::from_str_radix(text.get(at..at + 2)?, 16).ok());
    let id =
        bytes.collect::<Option<Vec<u8>>>().and_then(|bytes| bytes.try_into().ok()).ok_or_else(|| malformed(JOB))?;
    let device = cuda::open(rank % visible_gpus()?)?;
    let peers = nccl::Nccl::connect(id, rank, size, device.as_cuda_device()?)?;
    Ok(Some(Group::connected(rank, size, &device, peers)))
}
