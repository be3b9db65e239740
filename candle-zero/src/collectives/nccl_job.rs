//! GPU ranks as processes: which GPU each takes, and a launcher of our own for one host.

use std::path::PathBuf;

use candle_core::{Error, Result, bail};
use candle_zero_kernels::cuda;

use super::launcher::ASSIGNMENT;
use super::meeting_point::{MEETING_FILE, MeetingPoint, random_name};
use super::monitor::{Lines, Monitor};
use super::topology::{self, Assignment, Gpu, Report};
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
    match cuda::device_count()? {
        0 => bail!("no CUDA device is visible"),
        gpus => Ok(gpus),
    }
}

impl Launcher {
    /// Waits for the other GPU ranks, and finds which are on this host and which GPU each takes. [`Self::from_env`] knows
    /// that from then on. [`Self::connect`] does the same, so this is for plans that are made earlier. Every rank must
    /// call it, or none.
    #[doc(hidden)]
    pub fn meet(&self, watchdog: &Watchdog) -> Result<&'static Assignment> {
        ASSIGNMENT.get().map_or_else(|| self.exchange_reports(watchdog, || Ok(Vec::new())).map(|(own, ..)| own), Ok)
    }

    /// The variables that this process lacks to share a GPU. It must be started again with them.
    ///
    /// It waits for the other ranks, to learn which GPUs they have, so every rank must call it. If they do not come, it
    /// returns nothing, and [`Self::connect`] says why.
    pub fn missing_environment(&self) -> Vec<(&'static str, String)> {
        let is_missing = self.size > 1 && self.meet(&Watchdog::default()).is_ok_and(|own| own.lacks_environment);
        if is_missing { as_own_host(self.rank).to_vec() } else { Vec::new() }
    }

    /// Also returns what `gift` made on rank 0.
    fn exchange_reports(
        &self,
        watchdog: &Watchdog,
        gift: impl FnOnce() -> Result<Vec<u8>>,
    ) -> Result<(&'static Assignment, Vec<u8>, Lines)> {
        let gpu =
            |gpu: cuda::VisibleGpu| Gpu { uuid: gpu.uuid.to_string(), bytes: gpu.bytes, near_cores: gpu.near_cores };
        let report = Report {
            host: topology::this_host(),
            local_rank: self.given.0,
            gpus: cuda::visible_gpus()?.into_iter().map(gpu).collect(),
            can_share: self.environment.text(HOST_ID).is_some(),
        };
        let answer = |reports: Vec<Report>| {
            let (assignments, gift) = (topology::assign(&reports)?, gift()?);
            Ok(assignments.into_iter().map(|assignment| (assignment, gift.clone())).collect())
        };
        let ((own, gift), lines) =
            rendezvous::meet(&MeetingPoint::of(self)?, (self.rank, self.size), watchdog, report, answer)?;
        Ok((ASSIGNMENT.get_or_init(|| own), gift, lines))
    }

    pub(super) fn connect_gpus(&self, watchdog: &Watchdog) -> Result<Group> {
        let (rank, size) = (self.rank, self.size);
        let (own, id, lines) = self.exchange_reports(watchdog, || nccl::unique_id().map(Vec::from))?;
        if own.lacks_environment {
            bail!("ranks share a GPU: start each with the variables of `Launcher::missing_environment`");
        }
        let id = id.try_into().map_err(|_| Error::Msg("rank 0 has another version of NCCL".to_owned()))?;
        if rank == 0 {
            self.note_use_of_gpus(own);
        }
        let monitor = Monitor::start(rank, size, watchdog, lines)?;
        let device = cuda::open(own.ordinal).map_err(|error| watchdog.fail(format!("rank {rank}: {error}")))?;
        let peers = nccl::Nccl::connect(id, rank, size, device.as_cuda_device()?, monitor)?;
        Ok(Group::connected(rank, size, &device, peers))
    }

    fn note_use_of_gpus(&self, Assignment { sharers, idle_gpus, .. }: &Assignment) {
        if *sharers > 1 {
            tracing::warn!("{sharers} ranks share a GPU: the results are the same, but come slowly");
        }
        // Whoever makes an `NcclJob` chooses its number of ranks.
        if *idle_gpus > 0 && self.environment.text(MEETING_FILE).is_none() {
            tracing::warn!(
                "{idle_gpus} visible GPU(s) stay idle, since each of the {} processes takes one: start a process for \
                 each GPU, as `torchrun --nproc-per-node gpu` does",
                self.size
            );
        }
    }
}
