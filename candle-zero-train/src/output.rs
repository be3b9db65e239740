//! The output folder: what may already be in it, its lock, the metrics, and the files beside the weights.

use std::fs::{self, File, TryLockError};
use std::io::{BufRead, BufReader, ErrorKind, Write};
use std::path::{Path, PathBuf};

use candle_core::{DType, Error, Result, bail};
use candle_zero::{Checkpoint, Lora};
use candle_zero_models::ModelFolder;

use crate::checkpoints;

pub(crate) const CONFIG: &str = "config.json";
/// The run that writes the folder holds this file's lock, which ends with its process, however that comes about.
pub(crate) const METRICS: &str = "metrics.jsonl";
/// Is there from before the model's first file until the run's end, and says that a resumed run may replace the model.
const UNFINISHED: &str = ".model.unfinished";

/// transformers loads the weights in the type that these keys give. Version 4 has the first, version 5 the second.
const DTYPE_KEYS: [&str; 2] = ["torch_dtype", "dtype"];
const DTYPE_NAMES: [(DType, &str); 3] = [(DType::F32, "float32"), (DType::BF16, "bfloat16"), (DType::F16, "float16")];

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
    /// The largest rank's peak so far: of its GPU's memory pool, or on the CPU of its process.
    pub peak_bytes: Option<u64>,
    /// `tuned` or `stock`.
    pub implementation: &'static str,
    /// What the loss was multiplied by, if it is scaled.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub loss_scale: Option<f64>,
    /// After a step that is followed by an evaluation.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub eval_loss: Option<f64>,
    /// Likewise, if the task has classes: the share of the samples whose class is the likeliest.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub eval_accuracy: Option<f64>,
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

/// In order; none if there is no such folder.
pub(crate) fn names_in(folder: &Path) -> Result<Vec<String>> {
    let entries = match fs::read_dir(folder) {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(Vec::new()),
        entries => entries.map_err(|error| failed(folder, error))?,
    };
    let mut names: Vec<_> = entries.flatten().map(|entry| entry.file_name().to_string_lossy().into_owned()).collect();
    names.sort();
    Ok(names)
}

pub(crate) fn check_holds_no_model(folder: &Path) -> Result<()> {
    let is_of_a_model = |name: &String| {
        [".safetensors", ".safetensors.index.json"].iter().any(|end| name.ends_with(end))
            || name.starts_with("pytorch_model")
            || [CONFIG, Lora::CONFIG].contains(&name.as_str())
            || ModelFolder::is_companion(name)
    };
    if let Some(name) = names_in(folder)?.into_iter().find(is_of_a_model) {
        let folder = folder.display();
        bail!("{folder} already holds a model (it has {name}): choose another output folder, or move that model away");
    }
    Ok(())
}

/// Fails unless a run could write `folder` now, and overwrite nothing but its own earlier work.
pub(crate) fn check(folder: &Path, resume: bool) -> Result<()> {
    check_writable(folder)?;
    if File::open(folder.join(METRICS))
        .is_ok_and(|file| matches!(file.try_lock_shared(), Err(TryLockError::WouldBlock)))
    {
        return Err(in_use(folder));
    }
    check_contents(folder, resume)
}

fn check_contents(folder: &Path, resume: bool) -> Result<()> {
    let saved = checkpoints::list(folder)?;
    if let (Some(newest), false) = (saved.first(), resume) {
        bail!(
            "{} is of an earlier run: go on from it with --resume, or choose another output folder",
            newest.display()
        );
    }
    let can_redo_model = saved.iter().any(|path| !matches!(Checkpoint::peek(path), Ok(None)));
    if !(resume && (can_redo_model || folder.join(UNFINISHED).exists())) {
        check_holds_no_model(folder)?;
    }
    // A run that was killed before its first step can simply be started again.
    if !resume && fs::metadata(folder.join(METRICS)).is_ok_and(|metrics| metrics.len() > 0) {
        let folder = folder.display();
        bail!("{folder} already holds the {METRICS} of another run: choose another output folder, or remove that file");
    }
    Ok(())
}

fn in_use(folder: &Path) -> Error {
    Error::Msg(format!("another run is writing {}: stop it, or choose another output folder", folder.display()))
}

/// The folder as rank 0 writes it.
pub(crate) struct Output {
    folder: PathBuf,
    metrics: File,
}

impl Output {
    /// Makes the folder, and keeps other runs out of it.
    pub fn lock(folder: &Path, resume: bool) -> Result<Self> {
        let path = folder.join(METRICS);
        let opened =
            fs::create_dir_all(folder).and_then(|()| File::options().read(true).append(true).create(true).open(&path));
        let metrics = opened.map_err(|error| failed(&path, error))?;
        match metrics.try_lock() {
            // The run that held the lock has removed the file, so a third could lock a new one.
            Ok(()) if !path.exists() => return Err(in_use(folder)),
            Ok(()) => {}
            Err(TryLockError::WouldBlock) => return Err(in_use(folder)),
            Err(TryLockError::Error(error)) => {
                tracing::warn!(
                    "nothing keeps a second run out of {}, which cannot be locked: {error}",
                    folder.display()
                )
            }
        }
        // Another run may have come and gone since the first check.
        check_contents(folder, resume)?;
        Ok(Self { folder: folder.to_owned(), metrics })
    }

    fn metrics_failed(&self, error: std::io::Error) -> Error {
        failed(&self.folder.join(METRICS), error)
    }

    /// Keeps the lines of the first `steps` steps. Later ones, and half a line, are of steps that will be run again.
    pub fn rewind(&mut self, steps: u64) -> Result<()> {
        let (mut reader, mut line) = (BufReader::new(&self.metrics), Vec::new());
        let (mut bytes, mut lines, mut last) = (0, 0, 0);
        while last < steps {
            line.clear();
            reader.read_until(b'\n', &mut line).map_err(|error| self.metrics_failed(error))?;
            let step = serde_json::from_slice::<serde_json::Value>(&line).ok().and_then(|line| line["step"].as_u64());
            if !line.ends_with(b"\n") || step > Some(steps) {
                break;
            }
            (bytes, lines, last) = (bytes + line.len() as u64, lines + 1, step.unwrap_or(last));
        }
        if lines != steps {
            tracing::warn!("{METRICS} has {lines} lines for the {steps} steps before the checkpoint");
        }
        self.metrics.set_len(bytes).map_err(|error| self.metrics_failed(error))
    }

    pub fn record(&mut self, metrics: &Metrics) -> Result<()> {
        let line = serde_json::to_string(metrics).map_err(Error::wrap)? + "\n";
        self.metrics.write_all(line.as_bytes()).map_err(|error| self.metrics_failed(error))
    }

    /// Before a checkpoint, so that a power cut leaves none that is ahead of the metrics.
    pub fn sync_metrics(&self) -> Result<()> {
        self.metrics.sync_data().map_err(|error| self.metrics_failed(error))
    }

    /// Removes the weights that this run wrote before it was resumed: in another type, they may be in other files.
    pub fn make_way_for_model(&self) -> Result<()> {
        let is_weights = |name: &&String| {
            let name = name.trim_end_matches(".unfinished").trim_end_matches(".index.json");
            name == "model.safetensors" || (name.starts_with("model-0") && name.ends_with(".safetensors"))
        };
        let marker = self.folder.join(UNFINISHED);
        File::create(&marker).map_err(|error| failed(&marker, error))?;
        for path in names_in(&self.folder)?.iter().filter(is_weights).map(|name| self.folder.join(name)) {
            fs::remove_file(&path).map_err(|error| failed(&path, error))?;
        }
        Ok(())
    }

    pub fn mark_finished(&self) -> Result<()> {
        let marker = self.folder.join(UNFINISHED);
        fs::remove_file(&marker).map_err(|error| failed(&marker, error))
    }
}

impl Drop for Output {
    fn drop(&mut self) {
        if check_holds_no_model(&self.folder).is_ok() {
            _ = self.mark_finished();
        }
        // A run that ends before its first step leaves nothing.
        if self.metrics.metadata().is_ok_and(|metrics| metrics.len() == 0) {
            _ = fs::remove_file(self.folder.join(METRICS));
        }
        // Closing is not enough while a process that another thread is starting has a copy of the descriptor.
        _ = self.metrics.unlock();
    }
}

/// Writes what, beside weights of this type, makes `folder` a Hub folder, or with `lora` an adapter's.
pub(crate) fn write_model_files(source: &ModelFolder, lora: Option<&Lora>, dtype: DType, folder: &Path) -> Result<()> {
    source.copy_companions(folder)?;
    if let Some(lora) = lora {
        return lora.save(folder);
    }
    let mut config = source.config().clone();
    let name = DTYPE_NAMES.iter().find(|(named, _)| *named == dtype).map(|(_, name)| *name);
    DTYPE_KEYS.into_iter().for_each(|key| config[key] = name.into());
    let path = folder.join(CONFIG);
    fs::write(&path, format!("{config:#}\n")).map_err(|error| failed(&path, error))
}

/// The type that [`write_model_files`] gave the folder.
pub(crate) fn dtype_of(folder: &ModelFolder) -> Option<DType> {
    DTYPE_NAMES
        .iter()
        .find(|(_, name)| DTYPE_KEYS.iter().any(|key| folder.config()[key] == *name))
        .map(|(dtype, _)| *dtype)
}
