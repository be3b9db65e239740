//! Writes a checkpoint beside the training, and makes it visible in one step.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};

use candle_core::{Result, bail};

use super::manifest::{Manifest, TensorEntry};
use super::shards::{self, ShardWriter};
use crate::collectives::{Group, gather};
use crate::engine::Engine;
use crate::files::{FileSum, failed};
use crate::offload::Buffer;
use crate::optimizer::StateArray;
use crate::parameters::Declared;
use crate::weights::Origin;

/// Is in an unfinished folder from its making until its manifest is written, and proves that it may be removed.
const MARK: &str = ".candle-zero-unfinished";

/// A hidden folder, which is removed with all that is in it unless it has got its final name.
struct Unfinished {
    path: PathBuf,
    is_ours_to_remove: bool,
}

impl Drop for Unfinished {
    fn drop(&mut self) {
        if self.is_ours_to_remove {
            _ = fs::remove_dir_all(&self.path);
        }
    }
}

/// A checkpoint that is being written. It appears under its name in [`finish`](Self::finish), whole; if it is dropped
/// before that, it leaves nothing.
#[must_use = "the checkpoint does not appear until `finish` is called"]
pub struct Saving {
    /// Before `unfinished`, so that it has stopped when that is removed.
    writer: ShardWriter,
    unfinished: Unfinished,
    folder: PathBuf,
    manifest: Manifest,
    group: Group,
}

impl Engine {
    /// Between steps, on all ranks: starts to write all that [`resume`](Self::resume) needs into `folder`, which must
    /// not exist yet. `state` is yours, such as the position in the data; rank 0's is kept.
    ///
    /// If this rank's part fits into `host_room` bytes, the call copies it to host memory and returns, and training
    /// can go on beside the writing. If not, the call returns when it has gone to the disk through 12 MiB of buffers.
    pub fn save_checkpoint(&self, folder: &Path, state: &str, host_room: u64) -> Result<Saving> {
        if self.tally.lock().micro_batches > 0 {
            bail!("a checkpoint holds no gradients: save it after `step`, not between `backward` and `step`");
        }
        let Some(name) = folder.file_name() else { bail!("{} is no name for a new folder", folder.display()) };
        let checksums = self.frozen_checksums().unwrap_or_else(|error| {
            // The trained tensors are worth saving whatever has become of the source.
            tracing::warn!("the checkpoint has only a fingerprint of the frozen tensors: {error}");
            BTreeMap::new()
        });
        let (group, params) = (self.group(), &self.runtime.registry.lock().params);
        if let Some(param) = params.iter().find(|param| param.format.nf4.is_some() && param.origin.is_none()) {
            bail!("a checkpoint takes quantized weights from their files, but {} came from none", param.name);
        }
        let hidden = |number: usize| folder.with_file_name(format!(".{}.{number}.unfinished", name.display()));
        // Past this collective, no rank is still clearing up after an earlier attempt.
        let dropouts = gather(group, &[self.runtime.masks.unkeyed() as f64])?.concat();
        let number = group.share_outcome(if group.rank() == 0 { prepare(folder, hidden) } else { Ok(0) })?;
        let unfinished = Unfinished { path: hidden(group.max(number as f64)? as usize), is_ours_to_remove: true };
        let writer = self.own_arrays(params).and_then(|arrays| {
            if !unfinished.path.is_dir() {
                bail!("rank {} does not see {}: all hosts must share that folder", group.rank(), folder.display());
            }
            ShardWriter::start(arrays, params, (&unfinished.path, group.rank()), group.device(), host_room)
        });
        let writer = group.share_outcome(writer)?;

        let mut sources = Vec::<Origin>::new();
        let entry = |(param, &updates): (&Declared, &u64)| {
            let source = unchanged_origin(param).map(|origin| {
                sources.iter().position(|known| known == origin).unwrap_or_else(|| {
                    sources.push(origin.clone());
                    sources.len() - 1
                })
            });
            let (shape, updates) = (param.shape.dims().to_vec(), param.trainable.then_some(updates));
            let (crc32c, stays_f32) = (checksums.get(&param.name).copied(), param.is_saved_in_f32());
            (param.name.clone(), TensorEntry { shape, updates, source, crc32c, stays_f32 })
        };
        let manifest = Manifest {
            optimizer: self.runtime.config.optimizer.algorithm.name().to_owned(),
            progress: self.progress.clone(),
            dropouts: dropouts.into_iter().map(|count| count as u64).collect(),
            state: state.to_owned(),
            tensors: params.iter().zip(&self.updates).map(entry).collect(),
            sources,
            files: BTreeMap::new(),
        };
        Ok(Saving { writer, unfinished, folder: folder.to_owned(), manifest, group: group.clone() })
    }

    /// The [checksums](crate::Weights::checksums) of the frozen tensors that came from files, which a checkpoint has in
    /// place of their values. All ranks call it; right after loading, it also catches an edit during the run.
    #[doc(hidden)]
    pub fn frozen_checksums(&self) -> Result<BTreeMap<String, u32>> {
        let registry = self.runtime.registry.lock();
        let frozen = registry.params.iter().filter(|param| unchanged_origin(param).is_some());
        let names: Vec<&str> = frozen.map(|param| param.name.as_str()).collect();
        let checksums = registry.weights.checksums(&names, self.group())?;
        Ok(names.into_iter().map(str::to_owned).zip(checksums).collect())
    }

    /// The steps that it has been through, with those before a checkpoint and those that made no update.
    #[doc(hidden)]
    pub fn steps_done(&self) -> u64 {
        self.progress.steps
    }

    /// What this rank writes. Of the ranks that hold the same shard, the first does.
    fn own_arrays(&self, params: &[Declared]) -> Result<Vec<StateArray<Buffer>>> {
        let mut arrays = Vec::new();
        for flat in self.runtime.shards()?.flats.iter().filter(|flat| flat.is_first_copy()) {
            arrays.extend(flat.state_arrays()?);
        }
        for array in &mut arrays {
            array.pieces.retain(|piece| unchanged_origin(&params[piece.param]).is_none());
        }
        Ok(arrays)
    }
}

/// An adapter is whole in its checkpoint, also where it is frozen.
pub(super) fn unchanged_origin(param: &Declared) -> Option<&Origin> {
    param.origin.as_deref().filter(|_| !param.trainable && !param.is_in_adapter)
}

/// Makes the first of the `hidden` folders that is free, or that an earlier attempt has left, and returns its number.
fn prepare(folder: &Path, hidden: impl Fn(usize) -> PathBuf) -> Result<usize> {
    if folder.symlink_metadata().is_ok() {
        bail!("{} exists already, and a checkpoint replaces nothing: give a new name", folder.display());
    }
    let mut number = 0;
    while let Ok(found) = hidden(number).symlink_metadata() {
        if !(found.is_dir() && hidden(number).join(MARK).exists() && fs::remove_dir_all(hidden(number)).is_ok()) {
            number += 1;
        }
    }
    let unfinished = hidden(number);
    let made = fs::create_dir_all(&unfinished).and_then(|()| File::create_new(unfinished.join(MARK)));
    made.map(|_| number).map_err(|error| failed(&unfinished, error))
}

impl Saving {
    /// Whether this rank's part was copied to host memory, so that the training did not wait for the disk.
    pub fn is_snapshot(&self) -> bool {
        self.writer.is_snapshot
    }

    /// Where the files are until [`finish`](Self::finish). Those that rank 0 adds become part of the checkpoint.
    pub fn unfinished_folder(&self) -> &Path {
        &self.unfinished.path
    }

    /// Whether [`finish`](Self::finish) has nothing left to wait for. Every rank must call it.
    pub fn is_written(&self) -> Result<bool> {
        Ok(self.group.max(f64::from(!self.writer.is_done()))? == 0.0)
    }

    /// Waits until every rank's files are on the disk, and gives the checkpoint its name. Every rank must call it,
    /// and if one has failed, all do.
    pub fn finish(self) -> Result<()> {
        let Self { writer, mut unfinished, folder, mut manifest, group } = self;
        let own = group.share_outcome(writer.finish())?;
        // From here on, rank 0 may be renaming it.
        unfinished.is_ours_to_remove = group.rank() == 0;
        let own: Vec<f64> = own.iter().flat_map(|sum| [sum.bytes as f64, sum.crc32c.into()]).collect();
        for (rank, sums) in gather(&group, &own)?.into_iter().enumerate() {
            for (index, sum) in sums.chunks(2).enumerate() {
                let sum = FileSum { bytes: sum[0] as u64, crc32c: sum[1] as u32 };
                manifest.files.insert(shards::file_name(rank, index), sum);
            }
        }
        group.share_outcome(if group.rank() == 0 { publish(manifest, &unfinished.path, &folder) } else { Ok(()) })
    }
}

fn publish(mut manifest: Manifest, unfinished: &Path, folder: &Path) -> Result<()> {
    let listed = fs::remove_file(unfinished.join(MARK));
    let listed = listed.and_then(|()| add_callers_files(&mut manifest.files, unfinished, ""));
    listed.map_err(|error| failed(unfinished, error))?;
    manifest.write(unfinished)?;
    let renamed = sync(unfinished).and_then(|()| fs::rename(unfinished, folder));
    renamed.and_then(|()| sync(&folder.join(".."))).map_err(|error| failed(folder, error))
}

/// `prefix` is the way from the checkpoint's folder to `folder`.
fn add_callers_files(files: &mut BTreeMap<String, FileSum>, folder: &Path, prefix: &str) -> io::Result<()> {
    for entry in fs::read_dir(folder)? {
        let entry = entry?;
        let (path, name) = (entry.path(), format!("{prefix}{}", entry.file_name().display()));
        if files.contains_key(&name) {
            continue;
        }
        if entry.file_type()?.is_dir() {
            add_callers_files(files, &path, &format!("{name}/"))?;
        } else {
            files.insert(name, FileSum::of(&path)?);
        }
        sync(&path)?;
    }
    Ok(())
}

/// Only Unix syncs a folder, or a file that is open for reading.
fn sync(path: &Path) -> io::Result<()> {
    if cfg!(unix) { File::open(path)?.sync_all() } else { Ok(()) }
}
