//! Makes a Hub folder of a checkpoint or an adapter.

use std::path::Path;

use candle_core::{DType, Device, Result, bail};
use candle_zero::{Checkpoint, Group, Lora, Weights, ZeroConfig};
use candle_zero_models::{Additions, ModelFolder, ModelSource};

use crate::base::Base;
use crate::checkpoints;
use crate::output::model::{self, Draft};
use crate::output::{self, Folder, Lock, ModelFiles};
use crate::recipe::State;

/// A checkpoint and an output folder that have been checked.
pub struct Export {
    weights: Weights,
    /// The trainer keeps `config.json` and the tokenizer's files in its checkpoints. Another loop may not.
    files: Option<ModelFiles>,
    /// If the output is an adapter.
    base: Option<Base>,
    default_dtype: Option<DType>,
    output: Folder,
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
        if let Some(newest) = checkpoints::list(checkpoint)?
            .first()
            .filter(|_| !is_adapter && Weights::deepspeed_folder(checkpoint).is_none())
        {
            let newest = checkpoint.join(&newest.name);
            bail!("{} is the folder of a run: give a checkpoint, such as {}", checkpoint.display(), newest.display());
        }
        let mut output = Folder::new(output_dir);
        output.add_inputs([checkpoint].into_iter().chain(model.map(Path::new)));
        let own_files = own_files(checkpoint)?;
        own_files.iter().for_each(|files| output.add_model_files(files));
        Lock::check(&output)?;
        model::check_absent(&output)?;
        output.check_is_no_input()?;
        if Weights::deepspeed_folder(checkpoint).is_some() && !merge_adapter {
            return Self::of_deepspeed(checkpoint, model, output);
        }
        if is_adapter {
            return match own_files {
                Some(files) => Self::of_own_adapter(checkpoint, files, merge_adapter || model.is_some(), output),
                None => Self::of_adapter(checkpoint, model, merge_adapter, output),
            };
        }
        if merge_adapter {
            bail!("there is no adapter to merge: {} has no {}", checkpoint.display(), Lora::CONFIG);
        }
        let saved = Checkpoint::open(checkpoint, &Group::single(&Device::Cpu))?;
        let source = match model {
            Some(model) => Weights::open(&ModelFolder::open(model, true)?.weight_files()?)?,
            None => saved.source().map_err(|error| error.context("--model must say where the model is now"))?,
        };
        let weights = saved.weights(&source)?;
        match (model, State::of_checkpoint(saved.state(), checkpoint)) {
            (Some(model), Ok(state)) if state.started_from_other(&source) => {
                bail!("{model} is not the model that the run of {} started from", checkpoint.display())
            }
            (None, Ok(state)) if state.may_lack_unread() => tracing::warn!(
                "a checkpoint of version 1 lacks any tensors that the model did not read: --model carries them over"
            ),
            _ => {}
        }
        let files = match own_files {
            None if checkpoint.join(output::CONFIG).exists() => {
                Some(ModelFiles::read(&ModelFolder::open(&checkpoint.to_string_lossy(), false)?, None)?)
            }
            files => files,
        };
        if files.is_none() {
            tracing::warn!("only the weights are written: {} has no {}", checkpoint.display(), output::CONFIG);
        }
        Ok(Self { weights, default_dtype: files.as_ref().and_then(ModelFiles::dtype), files, base: None, output })
    }

    /// transformers' `Trainer` leaves the configuration and the tokenizer beside DeepSpeed's folder.
    fn of_deepspeed(checkpoint: &Path, model: Option<&str>, output: Folder) -> Result<Self> {
        let weights = Weights::of_deepspeed(checkpoint)?;
        if let Some(name) = weights.names().find(|name| name.contains(".lora_")) {
            bail!(
                "{} is of a run with PEFT, as {name} shows: export the adapter that PEFT saved",
                checkpoint.display()
            );
        }
        let beside =
            [checkpoint.to_owned(), checkpoint.join("..")].into_iter().find(|own| own.join(output::CONFIG).exists());
        let Some(source) = model.map(str::to_owned).or(beside.map(|own| own.to_string_lossy().into_owned())) else {
            bail!("{} has no {}: give the model that was trained as --model", checkpoint.display(), output::CONFIG)
        };
        let folder = ModelFolder::open(&source, false)?;
        // Any family can be exported. One that is known is checked too.
        if let Ok(spec) = folder.spec(&Default::default()) {
            spec.outline(&ZeroConfig::inference(), &weights)
                .map_err(|error| error.context(format!("{source} is another model")))?;
        }
        let files = ModelFiles::read(&folder, None)?;
        Ok(Self { weights, default_dtype: files.dtype(), files: Some(files), base: None, output })
    }

    fn of_own_adapter(checkpoint: &Path, files: ModelFiles, needs_base: bool, output: Folder) -> Result<Self> {
        if needs_base {
            bail!(
                "{} is of a model that only its own program can build: export the adapter alone, and merge it there \
                 with `Lora::merge`",
                checkpoint.display()
            );
        }
        let base = Base::of_adapter(checkpoint)?;
        if base.is_none() {
            bail!(
                "{} holds its base among the adapter's tensors, since that came from no file: get the adapter by \
                 resuming the run with `max_steps` at this step",
                checkpoint.display()
            );
        }
        let (weights, lora) = (Weights::random().with_adapter(checkpoint)?, Lora::open(checkpoint)?);
        let files = Some(files.with_lora(Some(&lora)));
        Ok(Self { weights, files, base, default_dtype: None, output })
    }

    fn of_adapter(adapter: &Path, model: Option<&str>, merges: bool, output: Folder) -> Result<Self> {
        let (name, mut additions, mut config) =
            (adapter.to_string_lossy(), Additions::default(), ZeroConfig::inference());
        additions.adapter = model.map(|_| name.to_string());
        let open =
            |with_weights| ModelSource::open(model.unwrap_or(&name), &additions, &Default::default(), with_weights);
        let ModelSource { folder, spec, weights, lora, .. } = open(merges)?;
        config.lora = lora;
        let (blueprint, base) = (spec.outline(&config, &weights)?.blueprint, Base::of_adapter(adapter)?);
        let Some(lora) = blueprint.lora().filter(|_| merges) else {
            let files = Some(ModelFiles::read(&folder, blueprint.lora())?);
            let base = base.or_else(|| {
                let checkpoint = checkpoint_of_version_1(adapter)?;
                let of = |source: ModelSource| checkpoint.frozen_checksums(&source.weights);
                let base = open(true).and_then(of).and_then(|sums| Ok(Base::new(&folder.stored_config()?, sums)));
                // The adapter is worth having whatever has become of its base.
                base.inspect_err(|error| tracing::warn!("the adapter gets no {}: {error}", Base::FILE)).ok()?
            });
            return Ok(Self { weights, files, base, default_dtype: None, output });
        };
        check_base(adapter, base, &folder, &weights)?;
        let (weights, files) = (lora.merge(&weights, |vb| spec.build(vb))?, ModelFiles::read(&folder, None)?);
        Ok(Self { weights, default_dtype: files.dtype(), files: Some(files), base: None, output })
    }

    /// The whole model that `source` is or makes, which may also be a model's folder or Hub id. The empty folder `scratch`
    /// must outlive the result.
    pub(crate) fn whole_model(source: &Path, model: Option<&str>, scratch: &Path) -> Result<(Weights, ModelFolder)> {
        let is_adapter = source.join(Lora::CONFIG).exists();
        let is_bare = source.is_dir() && !source.join(output::CONFIG).exists();
        let is_saved = is_bare || Checkpoint::peek(source)?.is_some() || Weights::deepspeed_folder(source).is_some();
        if !(is_adapter || is_saved) {
            if model.is_some() {
                bail!("--model is for a checkpoint or an adapter, and {} is neither", source.display());
            }
            let own = ModelSource::open(&source.to_string_lossy(), &Additions::default(), &Default::default(), true)?;
            if own.lora.is_some() {
                bail!("{} is an adapter: download it, and give its folder", source.display());
            }
            return Ok((own.weights, own.folder));
        }
        let Self { weights, files, .. } = Self::new(source, model, is_adapter, scratch)?;
        files.iter().try_for_each(|files| files.write(DType::F32, None, scratch))?;
        Ok((weights, ModelFolder::open(&scratch.to_string_lossy(), false)?))
    }

    /// Writes the folder, a few megabytes at a time. By default the weights get the type that the run would give them,
    /// and a merged model that of its base. If it fails or is killed, it can be repeated.
    pub fn write(&self, dtype: Option<DType>) -> Result<()> {
        let (dtype, path) = (dtype.or(self.default_dtype).unwrap_or(DType::F32), Draft::path(&self.output));
        let _lock = Lock::take(&self.output)?;
        model::check_absent(&self.output)?;
        model::take_back_incomplete(&self.output)?;
        let draft = Draft::new(&self.output)?;
        self.weights.save(&path, dtype)?;
        self.files.iter().try_for_each(|files| files.write(dtype, self.base.as_ref(), &path))?;
        draft.publish(None, None)
    }
}

/// Those that belong beside the weights, if `checkpoint` is of a user's own model. If it is damaged, opening it says so.
fn own_files(checkpoint: &Path) -> Result<Option<ModelFiles>> {
    let Ok(Some((_, state))) = Checkpoint::peek(checkpoint) else { return Ok(None) };
    let paths = State::of_checkpoint(&state, checkpoint).ok().and_then(|state| state.own_files);
    paths.map(|paths| ModelFiles::of_checkpoint(checkpoint, &paths)).transpose()
}

/// Fails if `folder` and `weights` are known not to be what `adapter` was trained on.
fn check_base(adapter: &Path, base: Option<Base>, folder: &ModelFolder, weights: &Weights) -> Result<()> {
    if let Some(base) = base {
        let Some(difference) = base.difference(&folder.stored_config()?, weights)? else { return Ok(()) };
        bail!(
            "{} is not the base that {} was trained on: {difference}. Give that base as --model. To merge into another \
             on purpose, remove {} from an exported adapter",
            folder.folders()[0].display(),
            adapter.display(),
            Base::FILE
        );
    }
    match checkpoint_of_version_1(adapter) {
        Some(checkpoint) => checkpoint.weights(weights).map(drop),
        None => {
            tracing::warn!(
                "{} does not say which weights it was trained on, so the base is not checked",
                adapter.display()
            );
            Ok(())
        }
    }
}

/// It has the fingerprints of the base's files, also for the adapter of its run.
fn checkpoint_of_version_1(adapter: &Path) -> Option<Checkpoint> {
    let inside = checkpoints::list(adapter).ok()?.into_iter().map(|entry| adapter.join(entry.name));
    std::iter::once(adapter.to_owned())
        .chain(inside)
        .filter(|path| path.join(Lora::CONFIG).exists() && !path.join(Base::FILE).exists())
        .find_map(|path| Checkpoint::open(&path, &Group::single(&Device::Cpu)).ok())
}
