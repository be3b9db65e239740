//! Whether the output's disk can take what a run will write.

use std::path::Path;

use candle_core::{DType, Error, Result, bail};
use candle_zero::{Blueprint, Stage, Weights, ZeroConfig};

use super::{Folder, ModelFiles};

/// Larger models are written in parts of this size.
const LARGEST_FILE_BYTES: u64 = 5_000_000_000;

/// The bytes of a run's model and of one of its checkpoints.
#[derive(Clone, Copy)]
pub(crate) struct Sizes {
    weights: u64,
    model: u64,
    checkpoint: u64,
}

/// How many more checkpoints than now the folder will hold.
pub(crate) struct Growth {
    /// For the run to be of use.
    pub least: u64,
    /// If it runs to its end.
    pub most: u64,
}

impl Sizes {
    pub fn new(blueprint: &Blueprint, zero: &ZeroConfig, source: &Weights, files: &ModelFiles, dtype: DType) -> Self {
        let (all, trained) = (blueprint.parameters() as u64, blueprint.trainable_parameters() as u64);
        let (saved, unread) = match zero.lora {
            Some(_) => (trained, 0),
            None => (all, blueprint.unread().iter().map(|name| source.stored_bytes(name)).sum()),
        };
        // In f32 on one rank, the optimizer's bytes are its slots alone.
        let mut plain = ZeroConfig::new(Stage::Replicated);
        plain.dtype = DType::F32;
        let slots = blueprint.state_bytes(&plain, 1, 1).optimizer.device;
        let frozen =
            if source.fingerprint().is_some() { 0 } else { (all - trained) * zero.dtype.size_in_bytes() as u64 };
        let weights = saved * dtype.size_in_bytes() as u64 + unread;
        let checkpoint = trained * size_of::<f32>() as u64 + slots + frozen + unread + files.bytes();
        Self { weights, model: weights + files.bytes(), checkpoint }
    }

    /// Fails unless the disk has room for the model and the least number of checkpoints.
    pub fn check_free(self, folder: &Folder, Growth { least, most }: Growth) -> Result<()> {
        let Some(free) = free_bytes(folder.path()) else { return Ok(()) };
        let needed = |checkpoints: u64| self.checkpoint.saturating_mul(checkpoints).saturating_add(self.model);
        let shortage = |checkpoints: u64| {
            let (folder, free, needed) = (folder.path().display(), size(free), size(needed(checkpoints)));
            format!("the disk of {folder} has {free} free, and the model and {checkpoints} checkpoint(s) take {needed}")
        };
        if needed(least) > free {
            bail!("{}: make room, or choose another output folder", shortage(least));
        }
        if needed(most) > free {
            tracing::warn!("{}: give --save-total-limit, or make room in time", shortage(most));
        }
        Ok(())
    }

    /// With the lock: fails if the file system or a limit of the process allows no file as large as the weights'.
    pub fn check_largest_file(self, folder: &Folder) -> Result<()> {
        let bytes = self.weights.min(LARGEST_FILE_BYTES);
        tempfile::tempfile_in(folder.scratch()).and_then(|file| file.set_len(bytes)).map_err(|error| {
            let (folder, bytes) = (folder.path().display(), size(bytes));
            Error::Msg(format!("{folder} cannot take the model's file of {bytes}: {error}. Nothing was trained"))
        })
    }
}

/// For people to read.
pub(crate) fn size(bytes: u64) -> String {
    let power = (bytes.max(1).ilog2() / 10).min(4);
    let number = bytes as f64 / 1024f64.powi(power as i32);
    format!("{number:.*} {}", usize::from(power > 0), ["B", "KiB", "MiB", "GiB", "TiB"][power as usize])
}

/// Of the disk on which `folder` is or would be made. Some network file systems report no blocks at all.
#[cfg(unix)]
fn free_bytes(folder: &Path) -> Option<u64> {
    let disk = std::path::absolute(folder).ok()?.ancestors().find_map(|path| rustix::fs::statvfs(path).ok())?;
    (disk.f_blocks > 0).then(|| disk.f_bavail.saturating_mul(disk.f_frsize))
}

/// On Windows a file takes its room as soon as it has its length, so [`Sizes::check_largest_file`] finds a full disk.
#[cfg(not(unix))]
fn free_bytes(_: &Path) -> Option<u64> {
    None
}
