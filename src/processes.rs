//! GPU ranks: one copy of this process for each, watched by the process that the user started.

use std::io::{Read, Write};
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use candle_core::{Result, bail};
use candle_zero::{Launcher, NcclJob, Watchdog};
use candle_zero_kernels::cores;
use signal_hook::consts::SIGTERM;
use signal_hook::low_level;

use crate::launch::threads;
use crate::{console, signals};

const POLL: Duration = Duration::from_millis(50);
/// Set in the ranks that this command starts.
pub const STARTED_RANK: &str = "CANDLE_ZERO_STARTED_RANK";

fn this_command() -> Result<Command> {
    let mut command = Command::new(std::env::current_exe()?);
    command.args(std::env::args_os().skip(1));
    Ok(command)
}

/// Ties a rank that this command has started to the command.
pub fn join() {
    if signals::is_started_rank() {
        // The command has checked the same input and said all there is to say about it.
        console::mute(true);
        // Standard input is a pipe that the command holds, so it ends when the command does, however that comes about.
        // A byte in it passes on a signal.
        std::thread::spawn(|| {
            while std::io::stdin().read_exact(&mut [0]).is_ok() {
                _ = low_level::raise(SIGTERM);
            }
            low_level::exit(1);
        });
    }
}

/// Meets the other GPU ranks, and fits this process to its place among them.
pub fn meet(launcher: &Launcher, watchdog: &Watchdog) -> Result<()> {
    let own = launcher.meet(watchdog)?;
    #[cfg(unix)]
    if let missing @ [_, ..] = &launcher.missing_environment()[..] {
        // The environment cannot be changed safely once CUDA has started its threads.
        return Err(std::os::unix::process::CommandExt::exec(this_command()?.envs(missing.to_vec())).into());
    }
    let given = threads::given();
    let threads = given.unwrap_or_else(|| cores::threads_for_each(own.local_size));
    cores::stay_on(&own.near_cores, threads.saturating_mul(own.near_ranks));
    // The launcher has not said how many ranks the host has.
    if given.is_none() { cores::set_threads(threads) } else { Ok(()) }
}

/// Ends the rank when it is dropped.
struct Rank(Child);

impl Drop for Rank {
    fn drop(&mut self) {
        _ = self.0.kill();
        _ = self.0.wait();
    }
}

/// Returns whether the ranks stopped for a signal, and did not finish.
pub fn supervise(ranks: usize) -> Result<bool> {
    let job = NcclJob::new(ranks)?;
    let own_cores = std::thread::available_parallelism().map_or(1, usize::from);
    let threads = threads::given().unwrap_or((own_cores / ranks).max(1));
    let start = |rank| {
        let mut command = this_command()?;
        command.envs(job.environment(rank)).env(STARTED_RANK, "1").env(threads::VARIABLE, threads.to_string());
        Ok(Rank(command.stdin(Stdio::piped()).spawn()?))
    };
    let mut children = (0..ranks).map(start).collect::<Result<Vec<_>>>()?;
    let mut has_passed_signal = false;
    loop {
        if signals::received().is_some() && !std::mem::replace(&mut has_passed_signal, true) {
            children
                .iter_mut()
                .filter_map(|Rank(child)| child.stdin.as_mut())
                .for_each(|pipe| _ = pipe.write_all(&[0]));
        }
        let (mut running, mut has_stopped) = (0, false);
        for (rank, Rank(child)) in children.iter_mut().enumerate() {
            match child.try_wait()? {
                Some(status) if status.code().is_some_and(signals::is_stopped_code) => has_stopped = true,
                Some(status) if !status.success() => bail!("rank {rank} ended ({status}), so the others were stopped"),
                Some(_) => {}
                None => running += 1,
            }
        }
        if running == 0 {
            return Ok(has_stopped);
        }
        std::thread::sleep(POLL);
    }
}
