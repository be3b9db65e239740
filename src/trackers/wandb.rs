//! Weights & Biases, whose only documented way in is its Python package. So a Python process gets the run as JSON lines.

use std::io::{BufRead, BufReader, Write};
use std::process::{Command, Stdio};
use std::sync::mpsc::Receiver;

use candle_core::{Result, bail};
use serde_json::json;

use super::{Event, Run};

const PYTHON: &str = if cfg!(windows) { "python" } else { "python3" };
/// `-c` would have Python import from the working folder first.
const START: &str = "import sys\nsys.path[:] = filter(None, sys.path)\n";

fn python(program: &str) -> Command {
    let mut command = Command::new(PYTHON);
    command.arg("-c").arg(format!("{START}{program}")).stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::null());
    command
}

pub(super) fn check() -> Result<()> {
    let found = python("from importlib.util import find_spec\nsys.exit(not find_spec('wandb'))").status();
    if !found.is_ok_and(|status| status.success()) {
        bail!("--report-to wandb needs `{PYTHON}` with the package wandb: run `pip install wandb` and `wandb login`");
    }
    Ok(())
}

/// Returns once the process has all lines. It goes on by itself until it has sent them.
pub(super) fn report(run: &Run, queue: &Receiver<Event>) {
    let send = || -> std::io::Result<()> {
        let mut child = python(include_str!("wandb_bridge.py")).stdin(Stdio::piped()).stdout(Stdio::piped()).spawn()?;
        let (Some(mut input), Some(output)) = (child.stdin.take(), child.stdout.take()) else { return Ok(()) };
        std::thread::Builder::new().spawn(move || {
            BufReader::new(output).lines().map_while(|line| line.ok()).for_each(|line| tracing::info!("{line}"));
            _ = child.wait();
        })?;
        writeln!(input, "{}", json!({ "id": run.identity(), "name": run.name, "config": run.settings }))?;
        for event in queue {
            match event {
                Event::Step { number, numbers, .. } => {
                    writeln!(input, "{}", json!({ "step": number, "numbers": numbers }))?
                }
                Event::End(has_finished) => {
                    return writeln!(input, "{}", json!({ "has_failed": has_finished.is_none() }));
                }
            }
        }
        Ok(())
    };
    if send().is_err() {
        tracing::warn!("Weights & Biases gets no more of the run, which is not affected: metrics.jsonl has it all");
    }
}
