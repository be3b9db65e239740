//! SIGTERM and Ctrl-C: the first asks the run to save and stop, and the second ends the process. SIGHUP ends nothing.

use std::sync::Arc;
use std::sync::LazyLock;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::time::Duration;

use signal_hook::consts::{SIGINT, SIGTERM};
use signal_hook::flag;

const STOPPING: [i32; 2] = [SIGINT, SIGTERM];
/// Signals that come closer together than this are one: `timeout` sends its own to the process and to its group.
const SAME_SIGNAL: Duration = Duration::from_millis(20);

static RECEIVED: LazyLock<Arc<AtomicUsize>> = LazyLock::new(Arc::default);

/// As a shell reports a process that the signal ended.
fn exit_code(signal: i32) -> i32 {
    128 + signal
}

/// Whether this process is a GPU rank that the command has started.
pub fn is_started_rank() -> bool {
    #[cfg(feature = "cuda")]
    return std::env::var_os(crate::processes::STARTED_RANK).is_some();
    #[cfg(not(feature = "cuda"))]
    false
}

/// From now on, a signal sets `stop`. A rank that this command started gets each signal from the terminal and again
/// from the command, and ends when that does, so it does not count them.
pub fn catch(stop: &Arc<AtomicBool>, has_launcher: bool) -> std::io::Result<()> {
    let is_second = Arc::<AtomicBool>::default();
    for signal in STOPPING {
        flag::register_conditional_shutdown(signal, exit_code(signal), is_second.clone())?;
        flag::register_usize(signal, RECEIVED.clone(), signal as usize)?;
        flag::register(signal, stop.clone())?;
    }
    // Past `ulimit -f`, a write then fails as it does on a full disk, instead of ending the process without a word.
    #[cfg(unix)]
    flag::register(signal_hook::consts::SIGXFSZ, Arc::<AtomicBool>::default())?;
    // A run outlives its terminal, as under nohup. A launcher does not, and takes its ranks with it, so they save first.
    #[cfg(unix)]
    flag::register(signal_hook::consts::SIGHUP, if has_launcher { stop.clone() } else { Arc::default() })?;
    #[cfg(not(unix))]
    let _ = has_launcher;
    if !is_started_rank() {
        std::thread::Builder::new().spawn(move || {
            while received().is_none() {
                std::thread::sleep(SAME_SIGNAL / 2);
            }
            std::thread::sleep(SAME_SIGNAL);
            is_second.store(true, Ordering::SeqCst);
            tracing::info!("stopping after this step, with a checkpoint; a second signal stops at once, without one");
        })?;
    }
    Ok(())
}

/// The signal that has asked the run to stop, if one has.
pub fn received() -> Option<i32> {
    Some(RECEIVED.load(Ordering::SeqCst) as i32).filter(|&signal| signal != 0)
}

/// What the command exits with after it has stopped for a signal.
pub fn stopped_code() -> u8 {
    exit_code(received().unwrap_or(SIGTERM)) as u8
}

/// Whether a rank's process that exits with `code` has stopped for a signal, in good order.
#[cfg(feature = "cuda")]
pub fn is_stopped_code(code: i32) -> bool {
    STOPPING.map(exit_code).contains(&code)
}
