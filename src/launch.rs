//! Picks the device and starts the ranks.

pub mod threads;

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::PathBuf;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::{Duration, Instant};

use candle_core::{Error, Result, bail};
use candle_zero::{Group, Launcher, Watchdog};

use crate::failure::Failure;
use crate::flags::DeviceKind;
use crate::{console, failure};

/// Far more than one host's cores or GPUs; each rank is a thread or a process.
const MAX_RANKS: usize = 1024;
/// How long the ranks of a failed run get to come back by themselves.
const GRACE: Duration = Duration::from_secs(10);
const POLL: Duration = Duration::from_millis(100);

#[derive(Clone, Copy)]
pub struct Launch {
    pub device: DeviceKind,
    /// On all hosts.
    pub ranks: usize,
    /// Whether this process is one of several ranks, started by a launcher or by this command.
    pub is_rank: bool,
    /// The process that must not end before this one.
    pub launcher_id: Option<u32>,
    pub timeout: Duration,
}

impl Launch {
    pub fn new(device: Option<DeviceKind>, ranks: Option<usize>) -> Result<Self> {
        let launcher = Launcher::from_env()?;
        if let Some(launcher) = &launcher {
            // Before CUDA starts its threads.
            threads::divide(launcher.local_size);
            console::mute(launcher.rank > 0);
        }
        let gpus = usable_gpus(device)?;
        let (device, timeout) =
            (if gpus > 0 { DeviceKind::Cuda } else { DeviceKind::Cpu }, Watchdog::default().timeout());
        // Variables that were set by hand say nothing about the shell that set them, which may well end first.
        let is_by_hand =
            |launcher: &Launcher| launcher.name == "torchrun" && std::env::var_os("TORCHELASTIC_RUN_ID").is_none();
        let launcher_id = launcher.as_ref().filter(|launcher| !is_by_hand(launcher)).and_then(|_| parent_id());
        let Some(launcher) = launcher.as_ref().filter(|launcher| launcher.size > 1) else {
            if launcher.is_some() && ranks.is_none() && gpus > 1 {
                tracing::warn!(
                    "{} of {gpus} GPUs stay idle, since the launcher started one rank: give --ranks {gpus}",
                    gpus - 1
                );
            }
            let ranks = ranks.unwrap_or(if launcher.is_some() { 1 } else { gpus.max(1) });
            if ranks > MAX_RANKS {
                bail!("--ranks can be at most {MAX_RANKS}");
            }
            return Ok(Self { device, ranks, is_rank: false, launcher_id, timeout });
        };
        let Launcher { name, size, .. } = *launcher;
        if let Some(ranks) = ranks.filter(|&ranks| ranks != size) {
            bail!("{name} started {size} ranks, but the command is for {ranks}: leave out --ranks, or the launcher");
        }
        launcher.check(gpus > 0)?;
        #[cfg(feature = "cuda")]
        if gpus > 0 {
            crate::processes::join();
        }
        Ok(Self { device, ranks: size, is_rank: true, launcher_id, timeout })
    }

    /// With the seconds of `--ddp-timeout`.
    pub fn with_timeout(self, seconds: Option<usize>) -> Self {
        if seconds.is_some() && self.ranks == 1 {
            tracing::warn!("--ddp-timeout has no effect: one rank waits for no other");
        }
        Self { timeout: seconds.map_or(self.timeout, |seconds| Duration::from_secs(seconds as u64)), ..self }
    }

    /// A GPU rank waits for the others here, so that its plan knows which of them share its host and its GPU.
    pub fn meet(self) -> Result<()> {
        #[cfg(feature = "cuda")]
        if let Some(launcher) = Launcher::from_env()?.filter(|_| self.is_rank && self.device == DeviceKind::Cuda) {
            return self.guarded(|watchdog| crate::processes::meet(&launcher, watchdog));
        }
        Ok(())
    }

    /// Whether the ranks are processes, not threads.
    pub fn has_processes(self) -> bool {
        self.is_rank || (self.device == DeviceKind::Cuda && self.ranks > 1)
    }

    /// Whether this is the one process of a run that does what only one may: the user's own, or a launcher's first.
    pub fn is_in_charge(self) -> bool {
        !crate::signals::is_started_rank() && Launcher::from_env().is_ok_and(|own| own.is_none_or(|own| own.rank == 0))
    }

    /// Fails if the ranks are processes, and a source of `data` can be read only once.
    pub fn check_readable<'a>(self, data: impl IntoIterator<Item = &'a PathBuf>) -> Result<()> {
        for given in data.into_iter().filter(|_| self.has_processes()) {
            let path = candle_zero_train::DataOrigin::parse(given)?.path;
            if path.exists() && !path.is_file() && !path.is_dir() {
                bail!("{} is not a regular file, but each rank's process must read it: save it first", path.display());
            }
        }
        Ok(())
    }

    /// Runs `work` on every rank: in threads, for several GPU ranks in copies of this process, or under a launcher as
    /// the rank that this process is.
    pub fn run(self, work: impl Fn(Group) -> Result<()> + Sync) -> std::result::Result<(), Failure> {
        #[cfg(feature = "cuda")]
        if self.has_processes() && !self.is_rank {
            let has_stopped =
                self.guarded(|_| crate::processes::supervise(self.ranks)).map_err(Failure::WhileRunning)?;
            return if has_stopped { Err(Failure::Stopped) } else { Ok(()) };
        }
        // A lone thread rank lends its stack: candle's graph is walked recursively.
        let outcome = self.guarded(|watchdog| match (Launcher::from_env()?.filter(|_| self.is_rank), self.device) {
            (Some(launcher), _) => Group::threads(1, |_| self.run_as_rank(&launcher, watchdog, &work)),
            (None, DeviceKind::Cuda) => Group::threads(1, |_| work(Group::from_env()?)),
            (None, DeviceKind::Cpu) => Group::watched_threads(self.ranks, watchdog, &work),
        });
        outcome.map(drop).map_err(Failure::WhileRunning)
    }

    /// Runs `work` beside the [`guard`](Self::guard).
    fn guarded<T>(self, work: impl FnOnce(&Watchdog) -> Result<T>) -> Result<T> {
        let (watchdog, (running, ended)) = (Watchdog::new(self.timeout), mpsc::channel::<()>());
        let guarded = watchdog.clone();
        std::thread::Builder::new().name("guard".to_owned()).spawn(move || self.guard(&guarded, &ended))?;
        let outcome = work(&watchdog);
        drop(running);
        outcome
    }

    fn run_as_rank(self, launcher: &Launcher, watchdog: &Watchdog, work: impl Fn(Group) -> Result<()>) -> Result<()> {
        console::mute(launcher.rank > 0);
        let fail = |error: Error| watchdog.fail(format!("rank {}: {}", launcher.rank, failure::message(&error)));
        // This handle outlives the work, so that the others hear why this rank failed before they hear that it left.
        let group = launcher.connect(self.device == DeviceKind::Cuda, watchdog).map_err(fail)?;
        let outcome = catch_unwind(AssertUnwindSafe(|| work(group.clone())));
        outcome.unwrap_or_else(|_| Err(Error::Msg("it panicked".to_owned()))).map_err(fail)?;
        drop(group);
        watchdog.cause().map_or(Ok(()), |cause| Err(Error::msg(cause)))
    }

    /// Fails the run if its launcher ends, and ends the process if a rank of a failed run is stuck.
    fn guard(self, watchdog: &Watchdog, ended: &mpsc::Receiver<()>) {
        let mut failed = None;
        while ended.recv_timeout(POLL) == Err(RecvTimeoutError::Timeout) {
            if self.launcher_id.is_some_and(|id| Some(id) != parent_id()) {
                watchdog.fail("the launcher has ended");
            }
            if let Some(cause) = watchdog.cause().filter(|_| failed.get_or_insert_with(Instant::now).elapsed() > GRACE)
            {
                // Standard error itself may be what the rank is stuck on.
                let cause = cause.to_owned();
                _ = std::thread::Builder::new().spawn(move || console::report_error(&cause));
                std::thread::sleep(10 * POLL);
                // With no exit handlers: CUDA's and MPI's may wait for the very call that is stuck.
                signal_hook::low_level::exit(1);
            }
        }
    }
}

fn parent_id() -> Option<u32> {
    #[cfg(unix)]
    return Some(std::os::unix::process::parent_id());
    #[cfg(not(unix))]
    None
}

/// The GPUs to run on. It is 0 only if the CPU was asked for, or nothing was and there is no GPU.
fn usable_gpus(device: Option<DeviceKind>) -> Result<usize> {
    if device == Some(DeviceKind::Cpu) {
        return Ok(0);
    }
    #[cfg(feature = "cuda")]
    let (gpus, lack) = match candle_zero_kernels::cuda::device_count() {
        Ok(gpus) => (gpus, "no GPU is visible; check nvidia-smi and CUDA_VISIBLE_DEVICES"),
        Err(error) => bail!("{}. To run without a GPU, use --device cpu", failure::message(&error)),
    };
    #[cfg(not(feature = "cuda"))]
    let (gpus, lack) = (0, "this build has no CUDA; build it with `cargo build --release --features cuda`");
    if gpus == 0 && device.is_some() {
        bail!("cannot run on cuda: {lack}, or use --device cpu");
    }
    if gpus == 0 && cfg!(feature = "cuda") {
        tracing::warn!("the CPU computes, since {lack}");
    }
    Ok(gpus)
}
