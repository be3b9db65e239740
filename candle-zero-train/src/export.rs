//! Makes a Hub folder of a checkpoint.

use std::path::{Path, PathBuf};

use candle_core::{DType, Device, Result, bail};
use candle_zero::{Checkpoint, Group, Weights};
use candle_zero_models::ModelFolder;

use crate::{checkpoints, output};

/// A checkpoint and an output folder that have been checked.
pub struct Export {
    weights: Weights,
    /// The trainer keeps `config.json` and the tokenizer's files in its checkpoints. Another loop may not.
    files: Option<ModelFolder>,
    output_dir: PathBuf,
}

impl Export {
    /// Checks every checksum, and writes nothing. `model` is the folder or Hub id that has the run's frozen tensors,
    /// if they are no longer where they were.
    pub fn new(checkpoint: &Path, model: Option<&str>, output_dir: &Path) -> Result<Self> {
        if !checkpoint.is_dir() {
            bail!("there is no folder {}: give a checkpoint, such as OUTPUT_DIR/checkpoint-500", checkpoint.display());
        }
        if let Some(newest) = checkpoints::list(checkpoint)?.first() {
            bail!("{} is the folder of a run: give a checkpoint, such as {}", checkpoint.display(), newest.display());
        }
        output::check_writable(output_dir)?;
        output::check_holds_no_model(output_dir)?;
        let saved = Checkpoint::open(checkpoint, &Group::single(&Device::Cpu))?;
        let source = match model {
            Some(model) => Weights::open(&ModelFolder::open(model, true)?.weight_files()?)?,
            None => saved.source().map_err(|error| error.context("--model must say where the model is now"))?,
        };
        let has_config = checkpoint.join(output::CONFIG).exists();
        if !has_config {
            tracing::warn!("only the weights are written: {} has no {}", checkpoint.display(), output::CONFIG);
        }
        let files = has_config.then(|| ModelFolder::open(&checkpoint.to_string_lossy(), false)).transpose()?;
        Ok(Self { weights: saved.weights(&source)?, files, output_dir: output_dir.to_owned() })
    }

    /// Writes the folder, a few megabytes at a time. By default the weights get the type that the run would give them.
    pub fn write(&self, dtype: Option<DType>) -> Result<()> {
        let dtype = dtype.or_else(|| output::dtype_of(self.files.as_ref()?)).unwrap_or(DType::F32);
        std::fs::create_dir_all(&self.output_dir).map_err(|error| output::failed(&self.output_dir, error))?;
        self.weights.save(&self.output_dir, dtype)?;
        self.files.iter().try_for_each(|files| output::write_model_files(files, dtype, &self.output_dir))
    }
}
