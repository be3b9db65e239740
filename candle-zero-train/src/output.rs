//! The output folder: what may already be in it, the metrics, and the files beside the weights.

use std::fs::File;
use std::io::Write;
use std::path::{Path, PathBuf};

use candle_core::{DType, Error, Result, bail};
use candle_zero_models::ModelFolder;

const METRICS: &str = "metrics.jsonl";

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
    /// Tokens that all ranks read in this step, with an encoder-decoder's targets, over the step's time.
    pub tokens_per_s: f64,
    /// The largest rank's [`peak_bytes`](crate::peak_bytes) so far.
    pub peak_bytes: Option<u64>,
    /// `tuned` or `stock`.
    pub implementation: &'static str,
    /// After a step that is followed by an evaluation.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub eval_loss: Option<f64>,
}

pub(crate) fn failed(path: &Path, error: std::io::Error) -> Error {
    Error::Msg(format!("cannot write {}: {error}", path.display()))
}

/// Fails unless `path`, and the folders that lead to it, could be made. Leaves no trace.
pub(crate) fn check_writable(path: &Path) -> Result<()> {
    let absolute = std::path::absolute(path).map_err(|error| failed(path, error))?;
    let existing = absolute.ancestors().find(|path| path.symlink_metadata().is_ok()).unwrap_or(&absolute);
    tempfile::tempfile_in(existing).map(drop).map_err(|error| failed(path, error))
}

/// Fails unless a run could write `folder` without overwriting anything.
pub(crate) fn check(folder: &Path) -> Result<()> {
    check_writable(folder)?;
    if !folder.exists() {
        return Ok(());
    }
    let entries = std::fs::read_dir(folder).map_err(|error| failed(folder, error))?;
    let mut names: Vec<String> =
        entries.flatten().map(|entry| entry.file_name().to_string_lossy().into_owned()).collect();
    names.sort();
    let is_of_a_model = |name: &&String| {
        [".safetensors", ".safetensors.index.json"].iter().any(|end| name.ends_with(end))
            || name.starts_with("pytorch_model")
            || *name == "config.json"
            || ModelFolder::is_companion(name)
    };
    let folder = folder.display();
    if let Some(name) = names.iter().find(is_of_a_model) {
        bail!("{folder} already holds a model (it has {name}): choose another output folder, or move that model away");
    }
    if names.iter().any(|name| name == METRICS) {
        bail!("{folder} already holds the {METRICS} of another run: choose another output folder, or remove that file");
    }
    Ok(())
}

/// The folder as rank 0 writes it.
pub(crate) struct Output {
    folder: PathBuf,
    /// Made after the first step, so that a run that fails before it can simply be started again.
    metrics: Option<File>,
}

impl Output {
    pub fn new(folder: &Path) -> Self {
        Self { folder: folder.to_owned(), metrics: None }
    }

    /// Makes the folder and the metrics file, unless that has been done.
    pub fn open(&mut self) -> Result<&mut File> {
        let path = self.folder.join(METRICS);
        match &mut self.metrics {
            Some(file) => Ok(file),
            none => {
                let created = std::fs::create_dir_all(&self.folder).and_then(|()| File::create_new(&path));
                Ok(none.insert(created.map_err(|error| failed(&path, error))?))
            }
        }
    }

    pub fn record(&mut self, metrics: &Metrics) -> Result<()> {
        let line = serde_json::to_string(metrics).map_err(Error::wrap)? + "\n";
        self.open()?.write_all(line.as_bytes()).map_err(|error| failed(&self.folder.join(METRICS), error))
    }

    /// Makes the folder, which has the weights by now, a Hub folder.
    pub fn finish(&self, source: &ModelFolder, dtype: DType) -> Result<()> {
        source.copy_companions(&self.folder)?;
        let name = match dtype {
            DType::BF16 => "bfloat16",
            DType::F16 => "float16",
            _ => "float32",
        };
        // transformers loads the weights in this type. Version 4 spells the key one way and version 5 the other.
        let mut config = source.config().clone();
        for key in ["torch_dtype", "dtype"] {
            config[key] = name.into();
        }
        let path = self.folder.join("config.json");
        std::fs::write(&path, format!("{config:#}\n")).map_err(|error| failed(&path, error))
    }
}
