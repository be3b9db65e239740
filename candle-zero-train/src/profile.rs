//! Where one step's time went.

use std::fmt;
use std::fs::File;
use std::io::Write;
use std::path::Path;

use candle_core::{Device, Result, bail};
use candle_zero_kernels::profile::{self, Kind, Timed};
use serde_json::{Value, json};

/// One rank's timeline. It displays as a table of phases and ops.
#[derive(Clone, Debug)]
pub struct Profile {
    spans: Vec<Timed>,
}

impl Profile {
    /// Runs `work`, usually one [`train_step`](crate::train_step), on this thread, and waits for the device.
    pub fn record<T>(device: &Device, work: impl FnOnce() -> Result<T>) -> Result<(T, Self)> {
        profile::record(device, work).map(|(result, spans)| (result, Self { spans }))
    }

    /// The seconds in the phase `forward`, `backward` or `update`.
    pub fn phase_seconds(&self, phase: &str) -> f64 {
        self.of(Kind::Phase).filter(|span| span.name == phase).map(seconds).sum()
    }

    /// The share of the step that the device spent in candle-zero's kernels, and not waiting, idle or in candle's.
    pub fn computing_share(&self) -> f64 {
        let waiting: f64 = self.of(Kind::Wait).map(seconds).sum();
        (self.ops().iter().map(|op| op.2).sum::<f64>() - waiting) / self.step_seconds()
    }

    /// The share of the step that the device waited for collectives.
    pub fn exposed_share(&self) -> f64 {
        self.of(Kind::Wait).filter(|span| span.name == "waiting for collectives").map(seconds).sum::<f64>()
            / self.step_seconds()
    }

    fn step_seconds(&self) -> f64 {
        self.of(Kind::Phase).map(|span| span.seconds.end).fold(0.0, f64::max)
    }

    fn of(&self, kind: Kind) -> impl Iterator<Item = &Timed> {
        self.spans.iter().filter(move |span| span.kind == kind)
    }

    /// Each op's and wait's calls and seconds, without those of the ops inside it, the longest first.
    fn ops(&self) -> Vec<(&str, usize, f64)> {
        let (mut totals, mut open) = (Vec::<(&str, usize, f64)>::new(), Vec::<(usize, f64)>::new());
        for span in self.spans.iter().filter(|span| matches!(span.kind, Kind::Op | Kind::Wait)) {
            open.retain(|&(_, end)| end > span.seconds.start);
            if let Some(&(outer, _)) = open.last() {
                totals[outer].2 -= seconds(span);
            }
            let at = totals.iter().position(|total| total.0 == span.name).unwrap_or_else(|| {
                totals.push((&span.name, 0, 0.0));
                totals.len() - 1
            });
            (totals[at].1, totals[at].2) = (totals[at].1 + 1, totals[at].2 + seconds(span));
            open.push((at, span.seconds.end));
        }
        totals.sort_by(|a, b| b.2.total_cmp(&a.2));
        totals
    }

    /// Fails unless a trace could be written to `path` without overwriting a file.
    pub fn check_path(path: &Path) -> Result<()> {
        if path.symlink_metadata().is_ok() {
            bail!("{} exists already: choose another file for the profile", path.display());
        }
        crate::output::check_writable(path)
    }

    /// Writes the timeline in the Trace Event format, which Perfetto opens, with a lane each for compute, collectives
    /// and copies. It replaces no file.
    pub fn write_trace(&self, path: &Path) -> Result<()> {
        let lanes = (1..).zip(["compute", "collectives", "copies"]);
        let names = lanes.map(
            |(lane, name)| json!({ "ph": "M", "name": "thread_name", "pid": 1, "tid": lane, "args": { "name": name } }),
        );
        // Slices of one lane must nest. Collectives and copies may overlap, so each is drawn from the last one's end.
        let mut lane_ends = [0; 4];
        let slices = self.spans.iter().map(|span| {
            let [mut start, mut end] = [span.seconds.start, span.seconds.end].map(|seconds| (seconds * 1e6) as u64);
            let lane = match span.kind {
                Kind::Collective => 2,
                Kind::Copy => 3,
                _ => 1,
            };
            if lane > 1 {
                (start, end) = (start.max(lane_ends[lane]), end.max(lane_ends[lane]));
                lane_ends[lane] = end;
            }
            json!({ "ph": "X", "name": span.name, "pid": 1, "tid": lane, "ts": start, "dur": end - start })
        });
        let trace = json!({ "traceEvents": names.chain(slices).collect::<Vec<Value>>() });
        let with_folder = std::fs::create_dir_all(path.parent().unwrap_or(path));
        with_folder
            .and_then(|()| File::create_new(path)?.write_all(trace.to_string().as_bytes()))
            .map_err(|error| crate::output::failed(path, error))
    }
}

fn seconds(span: &Timed) -> f64 {
    span.seconds.end - span.seconds.start
}

impl fmt::Display for Profile {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let total = self.step_seconds();
        let mut row = |name: &str, seconds: f64, calls: &dyn fmt::Display| {
            writeln!(out, "{name:26}{:>10.2} ms{:>7.1}%{calls:>7}", seconds * 1e3, 100.0 * seconds / total)
        };
        row("step", total, &"calls")?;
        ["forward", "backward", "update"].iter().try_for_each(|phase| row(phase, self.phase_seconds(phase), &""))?;
        let ops = self.ops();
        ops.iter().try_for_each(|(name, calls, seconds)| row(&format!("  {name}"), *seconds, calls))?;
        row("  candle's ops, and idle", total - ops.iter().map(|op| op.2).sum::<f64>(), &"")
    }
}
