//! Makes a Hub folder of a checkpoint or an adapter.

use std::path::{Path, PathBuf};

use candle_core::{DType, Device, Result, bail};
use candle_zero::{Checkpoint, Group, Lora, Weights, ZeroConfig};
use candle_zero_models::{Additions, ModelFolder, ModelSource};

use crate::{checkpoints, output};

/// A checkpoint and an output folder that have been checked.
pub struct Export {
    weights: Weights,
    /// The trainer keeps `config.json` and the tokenizer's files in its checkpoints. Another loop may not.
    files: Option<ModelFolder>,
    /// If the output is an adapter.
    lora: Option<Lora>,
    output_dir: PathBuf,
}

impl Export {
    /// Checks every checksum, and writes nothing. `model` is the folder or Hub id that has the run's frozen tensors,
    /// if they are no longer where they were.
    ///
    /// A checkpoint of LoRA becomes an adapter's folder. With `merge_adapter` it, or such a folder, becomes a whole model.
    pub fn new(checkpoint: &Path, model: Option<&str>, merge_adapter: bool, output_dir: &Path) -> Result<Self> {
        if !checkpoint.is_dir() {
            bail!("there is no folder {}: give a checkpoint, such as OUTPUT_DIR/checkpoint-500", checkpoint.display());
        }
        let is_adapter = checkpoint.join(Lora::CONFIG).exists();
        if let Some(newest) = checkpoints::list(checkpoint)?.first().filter(|_| !is_adapter) {
            bail!("{} is the folder of a run: give a checkpoint, such as {}", checkpoint.display(), newest.display());
        }
        output::check_writable(output_dir)?;
        output::check_holds_no_model(output_dir)?;
        if is_adapter {
            return Self::of_adapter(&checkpoint.to_string_lossy(), model, merge_adapter, output_dir);
        }
        if merge_adapter {
            bail!("there is no adapter to merge: {} has no {}", checkpoint.display(), Lora::CONFIG);
        }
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
        Ok(Self { weights: saved.weights(&source)?, files, lora: None, output_dir: output_dir.to_owned() })
    }

    fn of_adapter(adapter: &str, base: Option<&str>, merges: bool, output_dir: &Path) -> Result<Self> {
        let (mut additions, mut config) = (Additions::default(), ZeroConfig::inference());
        additions.adapter = base.map(|_| adapter.to_owned());
        let ModelSource { folder, spec, weights, lora, .. } =
            ModelSource::open(base.unwrap_or(adapter), &additions, &Default::default(), merges)?;
        config.lora = lora;
        let (weights, lora) = match spec.blueprint(&config, &weights)?.lora() {
            Some(lora) if merges => (lora.merge(&weights, |vb| spec.build(vb))?, None),
            lora => (weights, lora.cloned()),
        };
        Ok(Self { weights, files: Some(folder), lora, output_dir: output_dir.to_owned() })
    }

    /// Writes the folder, a few megabytes at a time. By default the weights get the type that the run would give them,
    /// and a merged model that of its base.
    pub fn write(&self, dtype: Option<DType>) -> Result<()> {
        let dtype = dtype
            .or_else(|| output::dtype_of(self.files.as_ref().filter(|_| self.lora.is_none())?))
            .unwrap_or(DType::F32);
        std::fs::create_dir_all(&self.output_dir).map_err(|error| output::failed(&self.output_dir, error))?;
        self.weights.save(&self.output_dir, dtype)?;
        self.files
            .iter()
            .try_for_each(|files| output::write_model_files(files, self.lora.as_ref(), dtype, &self.output_dir))
    }
}
