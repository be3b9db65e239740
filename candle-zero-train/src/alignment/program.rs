//! A reward that is a program of the user's. It is started for each step, so it can read all lines before it writes any.

use std::io::{Read, Write};
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::sync::mpsc;
use std::time::{Duration, Instant};

use candle_core::{Error, Result, bail};
use serde_json::{Value, json};

use super::Completion;

/// Of each line that it writes, on average.
const MAX_LINE_BYTES: u64 = 1 << 16;

/// Fails unless the program's file is there.
pub(super) fn check(words: &[String]) -> Result<()> {
    let Some(name) = words.first() else { bail!("a reward's program needs a name") };
    let folders = Vec::from_iter(std::env::split_paths(&std::env::var_os("PATH").unwrap_or_default()));
    let is_there = |path: &Path| path.is_file() || path.with_extension(std::env::consts::EXE_EXTENSION).is_file();
    let is_path = name.contains(std::path::is_separator);
    if !(if is_path { is_there(Path::new(name)) } else { folders.iter().any(|folder| is_there(&folder.join(name))) }) {
        bail!(
            "the reward's program {name} is not {}",
            if is_path { "a file" } else { "on the PATH: for a file in this folder, write ./ before it" }
        );
    }
    Ok(())
}

/// Ends the program, however its caller ends.
struct Running(Child);

impl Drop for Running {
    fn drop(&mut self) {
        _ = self.0.kill().and_then(|()| self.0.wait());
    }
}

pub(super) fn score(words: &[String], completions: &[Completion], timeout: Duration) -> Result<Vec<f64>> {
    let line = |own: &Completion| {
        let mut fields = own.typed.clone();
        if let Some(given) = fields.insert("completion".to_owned(), json!(own.text)) {
            fields.insert("reference_completion".to_owned(), given);
        }
        fields.insert("completion_ids".to_owned(), json!(own.tokens));
        crate::data::written(&fields.into()) + "\n"
    };
    let (input, limit) = (completions.iter().map(line).collect::<String>(), MAX_LINE_BYTES * completions.len() as u64);
    let mut command = Command::new(&words[0]);
    // Apart from the terminal's, so that Ctrl-C lets it finish the step that the run will save.
    #[cfg(unix)]
    std::os::unix::process::CommandExt::process_group(&mut command, 0);
    let started = command.args(&words[1..]).stdin(Stdio::piped()).stdout(Stdio::piped()).spawn();
    let (mut child, began) =
        (Running(started.map_err(|error| Error::Msg(format!("it cannot be started ({error})")))?), Instant::now());
    let (Some(mut to), Some(from)) = (child.0.stdin.take(), child.0.stdout.take()) else { bail!("it has no pipes") };
    // Neither thread is waited for: a child of the program's may keep a pipe open.
    let (sender, receiver) = mpsc::channel();
    std::thread::Builder::new().spawn(move || to.write_all(input.as_bytes()))?;
    std::thread::Builder::new().spawn(move || {
        let mut output = Vec::new();
        sender.send(from.take(limit).read_to_end(&mut output).map(|_| output))
    })?;
    let stalled = || Error::Msg(format!("it has not finished after {} s (--reward-timeout)", timeout.as_secs()));
    let output = receiver.recv_timeout(timeout).map_err(|_| stalled())??;
    if output.len() as u64 == limit {
        bail!("it wrote more than {limit} bytes, where a number for each completion is wanted");
    }
    loop {
        match child.0.try_wait()? {
            Some(status) if status.success() => break,
            Some(status) => bail!("it ended with {status}"),
            None if began.elapsed() > timeout => return Err(stalled()),
            None => std::thread::sleep(Duration::from_millis(1)),
        }
    }
    let read = |(number, line): (usize, &str)| {
        let value: Value = serde_json::from_str(line).unwrap_or_default();
        let own = value.get("reward").unwrap_or(&value);
        own.as_f64().or(own.as_bool().map(f64::from)).ok_or_else(|| {
            let start: String = line.chars().take(60).collect();
            Error::Msg(format!(
                "line {number} of its output is {start:?}, and neither a number nor {{\"reward\": NUMBER}}"
            ))
        })
    };
    (1..).zip(String::from_utf8_lossy(&output).lines()).filter(|(_, line)| !line.trim().is_empty()).map(read).collect()
}
