//! What `torchrun`, `mpirun` and `srun` tell the processes that they start.

use std::collections::HashMap;

use candle_core::{Error, Result, bail};

use super::{Group, Watchdog};

/// A process has one of these if its launcher can connect MPI.
const MPI_VARIABLES: [&str; 4] = ["OMPI_COMM_WORLD_SIZE", "PMIX_RANK", "PMI_SIZE", "MV2_COMM_WORLD_SIZE"];

/// What this process learnt when it met the other GPU ranks. Like its environment, that holds for the whole process.
#[cfg(feature = "nccl")]
pub(super) static ASSIGNMENT: std::sync::OnceLock<super::topology::Assignment> = std::sync::OnceLock::new();

/// A launcher's variables. Of several names for one thing, the first that is set counts.
struct Kind {
    name: &'static str,
    rank: &'static str,
    size: &'static [&'static str],
    local_rank: &'static str,
    local_size: &'static [&'static str],
    /// One of these must be set too.
    marks: &'static [&'static str],
}

pub(super) const SRUN: &str = "srun";

/// A launcher that another one has started passes on that one's variables, so the innermost comes first.
const KINDS: [Kind; 6] = [
    Kind {
        name: "torchrun",
        rank: "RANK",
        size: &["WORLD_SIZE"],
        local_rank: "LOCAL_RANK",
        local_size: &["LOCAL_WORLD_SIZE", "LOCAL_SIZE"],
        marks: &["WORLD_SIZE"],
    },
    Kind {
        name: "mpirun",
        rank: "OMPI_COMM_WORLD_RANK",
        size: &["OMPI_COMM_WORLD_SIZE"],
        local_rank: "OMPI_COMM_WORLD_LOCAL_RANK",
        local_size: &["OMPI_COMM_WORLD_LOCAL_SIZE"],
        marks: &["OMPI_COMM_WORLD_SIZE"],
    },
    Kind {
        name: "mpirun",
        rank: "MV2_COMM_WORLD_RANK",
        size: &["MV2_COMM_WORLD_SIZE"],
        local_rank: "MV2_COMM_WORLD_LOCAL_RANK",
        local_size: &["MV2_COMM_WORLD_LOCAL_SIZE"],
        marks: &["MV2_COMM_WORLD_SIZE"],
    },
    // `srun --mpi=pmi2` sets MPICH's other variables.
    Kind { marks: &["MPI_LOCALRANKID"], ..MPICH },
    Kind {
        name: SRUN,
        rank: "SLURM_PROCID",
        size: &["SLURM_STEP_NUM_TASKS", "SLURM_NTASKS"],
        local_rank: "SLURM_LOCALID",
        local_size: &[],
        // A batch script has a rank and a size too, but is no step.
        marks: &["SLURM_STEP_NUM_TASKS", "SLURM_STEP_NODELIST"],
    },
    MPICH,
];

const MPICH: Kind = Kind {
    name: "mpirun",
    rank: "PMI_RANK",
    size: &["PMI_SIZE"],
    local_rank: "MPI_LOCALRANKID",
    local_size: &["MPI_LOCALNRANKS"],
    marks: &["PMI_SIZE"],
};

#[derive(Clone)]
pub(super) struct Environment(HashMap<String, String>);

impl Environment {
    pub fn text(&self, variable: &str) -> Option<&str> {
        self.0.get(variable).map(|value| value.trim()).filter(|value| !value.is_empty())
    }

    pub fn first<'a>(&self, variables: &[&'a str]) -> Option<&'a str> {
        variables.iter().copied().find(|variable| self.text(variable).is_some())
    }

    pub fn number<T: std::str::FromStr>(&self, variable: &str) -> Result<Option<T>> {
        self.text(variable).map(|text| text.parse().map_err(|_| self.malformed(variable))).transpose()
    }

    fn first_number(&self, variables: &[&str]) -> Result<Option<usize>> {
        self.first(variables).map_or(Ok(None), |variable| self.number(variable))
    }

    fn malformed(&self, variable: &str) -> Error {
        Error::Msg(format!("{variable}={} is not as a launcher sets it", self.text(variable).unwrap_or_default()))
    }

    /// From a list such as `4(x2),3`, which has the tasks of each host.
    fn slurm_local_size(&self) -> Result<Option<usize>> {
        const LIST: &str = "SLURM_STEP_TASKS_PER_NODE";
        let (Some(list), Some(mut host)) = (self.text(LIST), self.number::<usize>("SLURM_NODEID")?) else {
            return Ok(None);
        };
        for item in list.split(',') {
            let (tasks, hosts) = item.trim_end_matches(')').split_once("(x").unwrap_or((item, "1"));
            let (Ok(tasks), Ok(hosts)) = (tasks.parse(), hosts.parse()) else { break };
            let Some(later) = host.checked_sub(hosts) else { return Ok(Some(tasks)) };
            host = later;
        }
        Err(self.malformed(LIST))
    }
}

/// The place of this process among those that a launcher has started, one for each rank.
#[derive(Clone)]
#[non_exhaustive]
pub struct Launcher {
    /// `mpirun`, `srun`, or `torchrun`, which stands for whatever sets `RANK` and `WORLD_SIZE`.
    pub name: &'static str,
    /// This process's rank.
    pub rank: usize,
    /// The number of ranks on all hosts.
    pub size: usize,
    /// Its number among the ranks of its host, which picks its GPU. If the launcher does not say, it is 0 until the GPU
    /// ranks have met.
    pub local_rank: usize,
    /// The number of ranks on its host. If the launcher does not say, it is 1 until the GPU ranks have met.
    pub local_size: usize,
    /// The local rank and size as the launcher gave them.
    #[cfg(any(feature = "nccl", test))]
    pub(super) given: (Option<usize>, Option<usize>),
    pub(super) environment: Environment,
}

impl Launcher {
    /// `None` if no launcher started this process.
    pub fn from_env() -> Result<Option<Self>> {
        let texts = |(name, value): (std::ffi::OsString, std::ffi::OsString)| {
            Some((name.into_string().ok()?, value.into_string().ok()?))
        };
        let launcher = Self::from_variables(std::env::vars_os().filter_map(texts).collect());
        #[cfg(feature = "nccl")]
        if let (Ok(Some(launcher)), Some(own)) = (&launcher, ASSIGNMENT.get()) {
            return Ok(Some(Self { local_rank: own.local_rank, local_size: own.local_size, ..launcher.clone() }));
        }
        launcher
    }

    pub(super) fn from_variables(variables: HashMap<String, String>) -> Result<Option<Self>> {
        let environment = Environment(variables);
        let number = |variables: &[&str]| environment.first_number(variables);
        let marked = || KINDS.iter().filter(|kind| environment.first(kind.marks).is_some());
        let Some(kind) = marked().find(|kind| environment.text(kind.rank).is_some()).or(marked().next()) else {
            return Ok(None);
        };
        let Some(size_variable) = environment.first(kind.size) else { return Ok(None) };
        let size: usize = number(kind.size)?.unwrap_or(1);
        let rank = match number(&[kind.rank])? {
            // A shell that `srun` has opened is a step of one task.
            rank if size == 1 && (rank.is_none() || kind.name == SRUN) => return Ok(None),
            Some(rank) if rank < size => rank,
            _ => bail!("{size_variable}={size} speaks of a launcher, but {} does not name one of its ranks", kind.rank),
        };
        // A wrapper may export the rank and the size of the launcher that started it, and no local variables.
        let is_the_same = |outer: &&Kind| {
            number(&[outer.rank]).is_ok_and(|its| its == Some(rank))
                && number(outer.size).is_ok_and(|its| its == Some(size))
        };
        let (mut local_rank, mut local_size) = (None, None);
        for kind in marked().filter(is_the_same) {
            if local_rank.is_none() {
                local_rank = number(&[kind.local_rank])?;
            }
            if local_size.is_none() {
                local_size = if kind.name == SRUN { environment.slurm_local_size()? } else { number(kind.local_size)? };
            }
        }
        let (own, most) = (local_rank.unwrap_or(0), local_size.unwrap_or(size));
        if own >= most || most > size {
            bail!("{}={own} does not fit {most} rank(s) on this host and {size} in all", kind.local_rank);
        }
        Ok(Some(Self {
            name: kind.name,
            rank,
            size,
            local_rank: own,
            local_size: local_size.unwrap_or(1),
            #[cfg(any(feature = "nccl", test))]
            given: (local_rank, local_size),
            environment,
        }))
    }

    /// Once the GPU ranks have met: the least GPU memory that any of them has to itself, and the most that share a GPU.
    #[doc(hidden)]
    pub fn gpu_share(&self) -> Option<(u64, usize)> {
        #[cfg(feature = "nccl")]
        return ASSIGNMENT.get().map(|own| (own.gpu_bytes, own.sharers));
        #[cfg(not(feature = "nccl"))]
        None
    }

    /// Fails if the processes could not be connected, as GPU ranks or else as CPU ranks, and says what would help.
    pub fn check(&self, on_gpu: bool) -> Result<()> {
        let started = format!("{} started {} processes", self.name, self.size);
        let has_mpi = self.environment.first(&MPI_VARIABLES).is_some();
        let start_with_mpi = "start them with `mpirun` or `srun --mpi=pmix`";
        let threads = format!("Or start one process with --ranks {}, which are threads", self.size);
        match on_gpu {
            #[cfg(feature = "nccl")]
            true => super::meeting_point::MeetingPoint::of(self).map(drop),
            #[cfg(not(feature = "nccl"))]
            true => bail!("{started}, but this build has no NCCL to connect GPUs: build it with `--features nccl`"),
            false if cfg!(not(feature = "mpi")) => bail!(
                "{started}, but CPU processes need MPI, which this build lacks: build it with `cargo build --release \
                 --features mpi`{}. {threads}",
                if has_mpi { String::new() } else { format!(", and {start_with_mpi}") }
            ),
            false if !has_mpi => {
                bail!("{started}, but not for MPI, which CPU processes need: {start_with_mpi}. {threads}")
            }
            false => Ok(()),
        }
    }

    /// Waits for the other processes, and returns this one's rank: on a GPU with NCCL, or else on the CPU with MPI.
    ///
    /// MPI starts once in a process, and ends when the last clone of the group is dropped.
    pub fn connect(&self, on_gpu: bool, watchdog: &Watchdog) -> Result<Group> {
        self.check(on_gpu)?;
        #[cfg(feature = "nccl")]
        if on_gpu {
            return self.connect_gpus(watchdog);
        }
        #[cfg(feature = "mpi")]
        return super::mpi::connect(self, watchdog);
        #[cfg(not(feature = "mpi"))]
        Err(watchdog.fail("this build has no MPI"))
    }
}
