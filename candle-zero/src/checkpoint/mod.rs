//! Saved state, by tensor name, so that it opens under any ranks, stage or placement.

mod manifest;
mod saving;
mod shards;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use candle_core::{Device, Error, Result, Shape, bail};
use candle_nn::VarBuilder;
use manifest::{Manifest, TensorEntry};
pub use saving::Saving;
use saving::unchanged_origin;

use crate::collectives::Group;
use crate::engine::Engine;
use crate::lora::Lora;
use crate::optimizer::{StateArray, WEIGHT};
use crate::weights::{Pieces, Unread, Weights};

/// Elements of the optimizer's state that are read at a time.
const CHUNK: usize = 1 << 22;

fn array_name(slot: &str, tensor: &str) -> String {
    format!("{tensor}/{slot}")
}

/// A folder that [`Engine::save_checkpoint`] wrote, in which every checksum has been checked.
pub struct Checkpoint {
    folder: PathBuf,
    manifest: Manifest,
    arrays: BTreeMap<String, Arc<Pieces>>,
}

impl Checkpoint {
    /// Every rank calls it and checks a share of the files. If one is damaged, all ranks get an error that names it.
    pub fn open(folder: &Path, group: &Group) -> Result<Self> {
        let checked = Manifest::read(folder).and_then(|manifest| {
            let mut own = manifest.files.iter().skip(group.rank()).step_by(group.size());
            own.try_for_each(|(name, sum)| sum.check_contents(&folder.join(name))).map(|()| manifest)
        });
        let manifest = group.share_outcome(checked)?;
        let shards = manifest.files.keys().filter(|name| shards::is_shard(name)).map(|name| folder.join(name));
        let arrays = group.share_outcome(Pieces::index(shards))?;
        Ok(Self { folder: folder.to_owned(), manifest, arrays })
    }

    /// The [`steps`](Self::steps) and the [`state`](Self::state) of the checkpoint in `folder`, from its manifest and
    /// the lengths of its files alone. `None` if it has no manifest.
    #[doc(hidden)]
    pub fn peek(folder: &Path) -> Result<Option<(u64, String)>> {
        let manifest = Manifest::is_in(folder).then(|| Manifest::read(folder)).transpose()?;
        Ok(manifest.map(|manifest| (manifest.progress.steps, manifest.state)))
    }

    /// Whether `folder` is a checkpoint that holds nothing but what was written into it, so that deleting it loses
    /// nothing else.
    #[doc(hidden)]
    pub fn is_as_written(folder: &Path) -> bool {
        Manifest::read(folder).is_ok_and(|manifest| manifest.covers(folder))
    }

    /// The number of steps before it.
    pub fn steps(&self) -> u64 {
        self.manifest.progress.steps
    }

    /// Whether any of those steps updated a tensor.
    #[doc(hidden)]
    pub fn has_updates(&self) -> bool {
        self.manifest.tensors.values().any(|entry| entry.updates > Some(0))
    }

    /// What was given to [`Engine::save_checkpoint`].
    pub fn state(&self) -> &str {
        &self.manifest.state
    }

    /// Opens the files that the frozen tensors came from, where they were then. With no such tensors, it is empty.
    pub fn source(&self) -> Result<Weights> {
        let files: Vec<_> = self.manifest.sources.iter().map(|source| &source.path).collect();
        if let Some(missing) = files.iter().find(|file| !file.exists()) {
            let (folder, missing) = (self.folder.display(), missing.display());
            bail!("{folder} has no copy of the frozen tensors, and {missing}, which they came from, is missing");
        }
        if files.is_empty() { Ok(Weights::from_tensors(Default::default())) } else { Weights::open(&files) }
    }

    /// The model's tensors. Frozen ones that came from a file are taken from `source`, which must have the same file.
    /// Saving them also writes the source's tensors that the model did not read.
    pub fn weights(&self, source: &Weights) -> Result<Weights> {
        self.checked_weights(source, &Group::single(&Device::Cpu))
    }

    /// The ranks share the reading of the frozen tensors.
    fn checked_weights(&self, source: &Weights, group: &Group) -> Result<Weights> {
        let weights = self.weights_where(source, |_| true)?;
        let entries = self.manifest.tensors.iter();
        let (names, then): (Vec<_>, Vec<_>) =
            entries.filter_map(|(name, entry)| Some((&**name, entry.crc32c?))).unzip();
        let now = source.checksums(&names, group)?;
        if let Some(changed) = (0..names.len()).find(|&index| now[index] != then[index]) {
            bail!(
                "the model has changed: {} takes the frozen tensor {} from {}, where it has other values now",
                self.folder.display(),
                names[changed],
                source.origin()
            );
        }
        let file = format!("{}.safetensors", Unread::STEM);
        let copy = self.manifest.files.contains_key(&file).then(|| Weights::open(&[self.folder.join(file)]));
        weights.with_unread(copy.transpose()?)
    }

    /// The tensors that `engine`, which has gone on from it, may no longer hold. The files of the frozen ones may have
    /// gone or changed since they were loaded, so `source` is opened only if one of those has been trained since.
    #[doc(hidden)]
    pub fn weights_before(&self, engine: &Engine, source: impl FnOnce() -> Result<Weights>) -> Result<Weights> {
        let was_frozen = |name| self.manifest.tensors.get(name).is_some_and(|entry| entry.source.is_some());
        let params = &engine.runtime.registry.lock().params;
        let has_thawed = params.iter().any(|param| was_frozen(&param.name) && unchanged_origin(param).is_none());
        if has_thawed {
            self.weights(&source()?)
        } else {
            self.weights_where(&Weights::random(), |entry| entry.source.is_none())
        }
    }

    /// What [`Engine::frozen_checksums`] gave its run, which version 1 does not store. Fails if `source` is another.
    #[doc(hidden)]
    pub fn frozen_checksums(&self, source: &Weights) -> Result<BTreeMap<String, u32>> {
        self.weights(source)?;
        let frozen = self.manifest.tensors.iter().filter(|(_, entry)| entry.source.is_some());
        let names: Vec<&str> = frozen.map(|(name, _)| name.as_str()).collect();
        let checksums = source.checksums(&names, &Group::single(&Device::Cpu))?;
        Ok(names.into_iter().map(str::to_owned).zip(checksums).collect())
    }

    fn weights_where(&self, source: &Weights, is_wanted: impl Fn(&TensorEntry) -> bool) -> Result<Weights> {
        let tensor = |(name, entry): (&String, &TensorEntry)| {
            let shape = Shape::from(entry.shape.clone());
            let Some(then) = entry.source.and_then(|index| self.manifest.sources.get(index)) else {
                let pieces = self.arrays.get(&array_name(WEIGHT, name)).cloned().unwrap_or_default();
                if pieces.form().map_or(0, |(_, len)| len) != shape.elem_count() {
                    return Err(self.lacks(WEIGHT, name));
                }
                return Ok((name.clone(), shape, Some(pieces)));
            };
            if source.origin_of(name, &shape).is_none_or(|now| now.fingerprint != then.fingerprint) {
                bail!(
                    "the model has changed: {} takes the frozen tensor {name} from {} as it was then, which {} is not",
                    self.folder.display(),
                    then.path.display(),
                    source.origin()
                );
            }
            Ok((name.clone(), shape, None))
        };
        let tensors = self
            .manifest
            .tensors
            .iter()
            .filter(|(_, entry)| is_wanted(entry))
            .map(tensor)
            .collect::<Result<Vec<_>>>()?;
        let in_f32 = self.manifest.tensors.iter().filter(|(_, entry)| entry.stays_f32).map(|(name, _)| name.clone());
        Ok(source.overlaid(tensors.into_iter(), &self.folder).keeping_in_f32(in_f32))
    }

    fn lacks(&self, slot: &str, tensor: &str) -> Error {
        Error::Msg(format!("{} has no `{slot}` of {tensor} in the form that this run needs", self.folder.display()))
    }
}

impl Weights {
    /// With the tensors of the adapter in `folder`, which is PEFT's or a checkpoint; [`Lora::open`] reads its settings.
    /// Whole tensors among them replace the base's, and are trained.
    pub fn with_adapter(self, folder: &Path) -> Result<Self> {
        let own = match Lora::WEIGHTS.map(|name| folder.join(name)).into_iter().find(|file| file.is_file()) {
            Some(file) => Self::open(&[file])?,
            None if Checkpoint::peek(folder)?.is_some() => {
                let checkpoint = Checkpoint::open(folder, &Group::single(&Device::Cpu))?;
                checkpoint.weights_where(&Weights::random(), |entry| entry.source.is_none())?
            }
            None => bail!("{} has no {}: give a folder with a whole adapter", folder.display(), Lora::WEIGHTS[0]),
        };
        Ok(self.with_adapter_tensors(own))
    }
}

impl Engine {
    /// [`load`](Self::load), but with the weights, the optimizer's state and the step count of `checkpoint`, whatever
    /// ranks, stage and placement wrote it. `source` is what `load` was given, or [`Checkpoint::source`].
    ///
    /// The settings, the schedule among them, are this engine's. A tensor that was frozen then gets a fresh state.
    pub fn resume<M>(
        &mut self,
        checkpoint: &Checkpoint,
        source: &Weights,
        build: impl FnOnce(VarBuilder<'static>) -> Result<M>,
    ) -> Result<M> {
        let Manifest { optimizer, progress, dropouts, tensors, .. } = &checkpoint.manifest;
        let (folder, own) = (checkpoint.folder.display(), self.runtime.config.optimizer.algorithm.name());
        if optimizer != own {
            bail!("{folder} has the state of the optimizer {optimizer}, which {own} cannot take up");
        }
        let updates_of = |name: &str| tensors.get(name)?.updates;
        let model = self.load_after(
            |name| updates_of(name).unwrap_or(0),
            &checkpoint.checked_weights(source, self.group())?,
            build,
        )?;
        let runtime = self.runtime.clone();
        let params = &runtime.registry.lock().params;
        for flat in &runtime.shards()?.flats {
            for StateArray { name, buffer, pieces } in flat.state_arrays()?.iter().filter(|array| array.name != WEIGHT)
            {
                for piece in pieces.iter().filter(|piece| updates_of(&params[piece.param].name).is_some()) {
                    let (tensor, end) = (&params[piece.param].name, piece.in_tensor + piece.len);
                    let saved = checkpoint.arrays.get(&array_name(name, tensor));
                    let fits = |(dtype, len)| dtype == buffer.dtype() && len >= end;
                    let saved = saved.filter(|saved| saved.form().is_some_and(fits));
                    let saved = saved.ok_or_else(|| checkpoint.lacks(name, tensor))?;
                    for start in (piece.in_tensor..end).step_by(CHUNK) {
                        let values = saved.read(start..end.min(start + CHUNK))?;
                        buffer.overwrite(piece.in_range + start - piece.in_tensor, &values)?;
                    }
                }
            }
        }
        self.progress = progress.clone();
        runtime
            .masks
            .resume(progress.steps, dropouts.get(self.group().rank()).or(dropouts.first()).copied().unwrap_or(0));
        Ok(model)
    }
}
