//! `metrics.jsonl`: a line for each step.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, BufWriter, ErrorKind, Read, Write};
use std::path::PathBuf;

use candle_core::{Error, Result, bail};
use serde_json::Value;

use super::{Folder, Proof, failed};
use crate::Load;
use crate::subject::ACCURACY;

pub(crate) const METRICS: &str = "metrics.jsonl";
/// Far longer than any line of ours.
const MAX_LINE_BYTES: u64 = 1 << 16;
const LINE_START: &[u8] = b"{\"step\":";

/// One line of `metrics.jsonl`.
#[derive(Clone, Debug, PartialEq, serde::Serialize)]
#[non_exhaustive]
pub struct Metrics {
    /// From 1.
    pub step: u64,
    /// The mean over the step's targets; `None` if it had none.
    pub loss: Option<f64>,
    /// Before clipping.
    pub grad_norm: Option<f64>,
    /// The scheduled rate.
    pub learning_rate: f64,
    /// Tokens that all ranks read in this step, with an encoder-decoder's targets, over the step's time. For a model
    /// of your own, the targets that its loss has counted.
    pub tokens_per_s: f64,
    /// The largest rank's peak so far: of its GPU's memory pool, or on the CPU of its process.
    pub peak_bytes: Option<u64>,
    /// `tuned`, `stock` or `own`.
    pub implementation: &'static str,
    /// What the loss was multiplied by, if it is scaled.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub loss_scale: Option<f64>,
    /// If the model has experts. The file has its fields among the others.
    #[serde(flatten)]
    pub load: Option<Load>,
    /// Those of the run's objective, under TRL's names. The file has them among the other fields.
    #[serde(flatten)]
    pub scores: BTreeMap<String, f64>,
    /// After a step that is followed by an evaluation.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub eval_loss: Option<f64>,
    /// Likewise, if the task has classes: the share of the targets whose class is the likeliest.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub eval_accuracy: Option<f64>,
    /// Likewise, every score but the loss, by name. The file has each as `eval_NAME`.
    #[serde(flatten, serialize_with = "as_fields")]
    pub eval_scores: BTreeMap<String, f64>,
}

fn as_fields<S: serde::Serializer>(scores: &BTreeMap<String, f64>, to: S) -> std::result::Result<S::Ok, S::Error> {
    to.collect_map(
        scores.iter().filter(|(name, _)| *name != ACCURACY).map(|(name, score)| (format!("eval_{name}"), score)),
    )
}

/// Gives `visit` each whole line that a run wrote, with its step and its fields. Returns whether there is nothing else
/// in the file, but for half a line at its end.
pub(crate) fn read(folder: &Folder, mut visit: impl FnMut(u64, &Value, &[u8]) -> io::Result<()>) -> Result<bool> {
    let path = folder.join(METRICS);
    let mut read = || {
        let mut reader = match File::open(&path) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(true),
            file => BufReader::new(file?),
        };
        let (mut line, mut is_all_ours) = (Vec::new(), true);
        while reader.by_ref().take(MAX_LINE_BYTES).read_until(b'\n', &mut line)? > 0 {
            let (fields, is_whole) =
                (serde_json::from_slice::<Value>(&line).unwrap_or_default(), line.ends_with(b"\n"));
            let has_our_fields = ["tokens_per_s", "implementation"].iter().all(|name| fields.get(name).is_some());
            match fields["step"].as_u64().filter(|_| has_our_fields) {
                Some(step) if is_whole => visit(step, &fields, &line)?,
                Some(_) => {}
                None => {
                    is_all_ours &= !is_whole && fields.is_null() && line.iter().zip(LINE_START).all(|(a, b)| a == b)
                }
            }
            line.clear();
        }
        Ok(is_all_ours)
    };
    read().map_err(|error| failed(&path, error))
}

/// Fails unless a run may take the file over, if there is one.
pub(super) fn check(folder: &Folder, resume: bool, has_checkpoint: bool) -> Result<()> {
    let Ok(found) = folder.join(METRICS).symlink_metadata() else { return Ok(()) };
    folder.check_movable(METRICS)?;
    let path = folder.path().display();
    if !found.is_file() {
        bail!("the {METRICS} in {path} is not a plain file: choose another output folder, or move it away");
    }
    // A run that was killed before its first step can simply be started again.
    if found.len() > 0 && !has_checkpoint && !(resume && read(folder, |_, _, _| Ok(()))?) {
        bail!(
            "{path} already holds the {METRICS} of another run: choose another output folder, or move that file away"
        );
    }
    Ok(())
}

/// The file as rank 0 writes it.
pub(crate) struct Log {
    file: File,
    path: PathBuf,
}

impl Log {
    /// Starts a new file with the old one's lines of the first `steps` steps; later ones will be run again. The old file
    /// is kept if it has lines of somebody else's, or later ones that `are_of_a_model` which is kept too.
    pub fn start(folder: &Folder, steps: u64, are_of_a_model: bool) -> Result<Self> {
        let (draft, path) = (folder.scratch().join(METRICS), folder.join(METRICS));
        let file = File::create_new(&draft).map_err(|error| failed(&path, error))?;
        // Release 0.1 locks this file and knows no other, and ours may be deleted. On Windows this would bar writing.
        _ = cfg!(unix).then(|| file.try_lock_shared());
        let (mut writer, mut kept, mut has_later) = (BufWriter::new(&file), 0, false);
        let is_all_ours = read(folder, |step, _, line| {
            (kept, has_later) = (kept + u64::from(step <= steps), has_later || step > steps);
            if step <= steps { writer.write_all(line) } else { Ok(()) }
        })?;
        writer.flush().and_then(|()| file.sync_data()).map_err(|error| failed(&path, error))?;
        drop(writer);
        if kept != steps {
            tracing::warn!("{METRICS} has {kept} lines for the {steps} steps before the checkpoint");
        }
        let may_go = is_all_ours && !(has_later && are_of_a_model);
        folder.install(&draft, METRICS, if may_go { Proof::Lines } else { Proof::None })?;
        Ok(Self { file, path })
    }

    pub fn record(&mut self, metrics: &Metrics) -> Result<()> {
        let line = serde_json::to_string(metrics).map_err(Error::wrap)? + "\n";
        self.file.write_all(line.as_bytes()).map_err(|error| failed(&self.path, error))
    }

    /// Before a checkpoint, so that a power cut leaves none that is ahead of the metrics.
    pub fn sync(&self) -> Result<()> {
        self.file.sync_data().map_err(|error| failed(&self.path, error))
    }
}

impl Drop for Log {
    fn drop(&mut self) {
        _ = self.file.unlock();
        // A run that ends before its first step leaves nothing.
        if self.path.symlink_metadata().is_ok_and(|found| found.is_file() && found.len() == 0) {
            _ = fs::remove_file(&self.path);
        }
    }
}
