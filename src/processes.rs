//! GPU ranks: one copy of this process for each, watched by the process that the user started.

use std::process::{Child, Command, Stdio};
use std::time::Duration;

use candle_core::{Result, bail};
use candle_zero::{Group, NcclJob};

use crate::console;

const POLL: Duration = Duration::from_millis(50);

/// If this process is a rank, ties its life to its launcher's and returns the number of ranks.
pub fn join() -> Result<Option<usize>> {
    let Some(ranks) = NcclJob::size_from_env()? else { return Ok(None) };
    // The launcher has checked the same input and said all there is to say about it.
    console::mute(true);
    // Standard input is a pipe that the launcher holds, so it ends when the launcher does, however that comes about.
    std::thread::spawn(|| {
        _ = std::io::copy(&mut std::io::stdin(), &mut std::io::sink());
        std::process::exit(1);
    });
    Ok(Some(ranks))
}

pub fn run(ranks: usize, work: impl Fn(Group) -> Result<()> + Sync) -> Result<()> {
    if ranks > 1 && NcclJob::size_from_env()?.is_none() {
        return supervise(ranks);
    }
    // A thread rank for its stack: candle's graph is walked recursively.
    let in_large_stack = Group::threads(1, |_| {
        let group = Group::from_env()?;
        let rank = group.rank();
        console::mute(rank != 0);
        work(group).map_err(|error| if ranks > 1 { error.context(format!("rank {rank}")) } else { error })
    });
    in_large_stack.map(drop)
}

/// Ends the rank when it is dropped.
struct Rank(Child);

impl Drop for Rank {
    fn drop(&mut self) {
        _ = self.0.kill();
        _ = self.0.wait();
    }
}

fn supervise(ranks: usize) -> Result<()> {
    let job = NcclJob::new(ranks)?;
    if job.shares_gpus() {
        tracing::warn!("{ranks} ranks are more than there are GPUs: the results are the same, but come slowly");
    }
    let program = std::env::current_exe()?;
    let start = |rank| {
        Command::new(&program)
            .args(std::env::args_os().skip(1))
            .envs(job.environment(rank))
            .stdin(Stdio::piped())
            .spawn()
    };
    let mut children = (0..ranks).map(|rank| start(rank).map(Rank)).collect::<std::io::Result<Vec<_>>>()?;
    loop {
        let mut running = 0;
        for (rank, Rank(child)) in children.iter_mut().enumerate() {
            match child.try_wait()? {
                Some(status) if !status.success() => bail!("rank {rank} ended ({status}), so the others were stopped"),
                Some(_) => {}
                None => running += 1,
            }
        }
        if running == 0 {
            return Ok(());
        }
        std::thread::sleep(POLL);
    }
}
