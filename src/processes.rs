//! GPU ranks: one copy of this process for each, watched by the process that the user started.

use std::io::{Read, Write};
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use candle_core::{Result, bail};
use candle_zero::{Launcher, NcclJob};
use candle_zero_kernels::cuda;
use signal_hook::consts::SIGTERM;
use signal_hook::low_level;

use crate::{console, signals};

const POLL: Duration = Duration::from_millis(50);
/// Set in the ranks that this command starts.
pub const STARTED_RANK: &str = "CANDLE_ZERO_STARTED_RANK";

fn this_command() -> Result<Command> {
    let mut command = Command::new(std::env::current_exe()?);
    command.args(std::env::args_os().skip(1));
    Ok(command)
}

fn note_shared_gpus(ranks: usize) {
    tracing::warn!("{ranks} ranks are more than there are GPUs: the results are the same, but come slowly");
}

/// Makes this process ready to be a GPU rank.
pub fn join(launcher: &Launcher) -> Result<()> {
    #[cfg(unix)]
    if let missing @ [_, ..] = &launcher.missing_environment()[..] {
        // The environment cannot be changed safely once CUDA has started its threads.
        return Err(std::os::unix::process::CommandExt::exec(this_command()?.envs(missing.to_vec())).into());
    }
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
    } else if launcher.shares(cuda::device_count()) {
        note_shared_gpus(launcher.size);
    }
    Ok(())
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
    if ranks > cuda::device_count() {
        note_shared_gpus(ranks);
    }
    let start = |rank| {
        Ok(Rank(this_command()?.envs(job.environment(rank)).env(STARTED_RANK, "1").stdin(Stdio::piped()).spawn()?))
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
