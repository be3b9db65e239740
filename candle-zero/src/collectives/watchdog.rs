//! How long ranks wait for each other, and why a run failed.

use std::sync::{Arc, OnceLock};
use std::time::Duration;

use candle_core::{Error, Result};

/// Holds a run's timeout and the first cause of its failure, wherever that arose. Clones share the cause.
///
/// Once there is a cause, every collective fails with it. That cannot free a rank that is stuck elsewhere, be it in its
/// own code or inside NCCL or MPI. A program that must end even then polls [`cause`](Self::cause) from another thread,
/// and exits when the rank has not come back a while later.
#[derive(Clone, Debug)]
pub struct Watchdog {
    timeout: Duration,
    cause: Arc<OnceLock<String>>,
}

impl Default for Watchdog {
    /// Ten minutes, as in PyTorch.
    fn default() -> Self {
        Self::new(Duration::from_secs(600))
    }
}

impl Watchdog {
    /// For one run, which fails when a rank has waited `timeout` for one collective.
    pub fn new(timeout: Duration) -> Self {
        Self { timeout, cause: Arc::default() }
    }

    /// How long a rank waits for one collective.
    pub fn timeout(&self) -> Duration {
        self.timeout
    }

    /// Fails the run on all ranks, and returns its first cause, which may be an earlier one.
    pub fn fail(&self, cause: impl ToString) -> Error {
        Error::Msg(self.cause.get_or_init(|| cause.to_string()).clone())
    }

    /// Why the run failed, if it has.
    pub fn cause(&self) -> Option<&str> {
        self.cause.get().map(String::as_str)
    }

    pub(super) fn check(&self) -> Result<()> {
        self.cause().map_or(Ok(()), |cause| Err(Error::Msg(cause.to_owned())))
    }

    /// What to say when `rank` has waited all of the timeout.
    pub(super) fn overdue(&self, rank: usize, label: &str, why: &str) -> String {
        format!("rank {rank} waited {:?} (--ddp-timeout) for {label}: {why}", self.timeout)
    }
}

/// Says that `ranks` are missing, without listing hundreds.
pub(super) fn did_not_come(ranks: &[usize]) -> String {
    const NAMED: usize = 16;
    let names = ranks.iter().take(NAMED).map(usize::to_string).collect::<Vec<_>>().join(", ");
    match ranks.len() {
        1 => format!("rank {names} did not come"),
        ..=NAMED => format!("ranks {names} did not come"),
        count => format!("ranks {names} and {} more did not come", count - NAMED),
    }
}
