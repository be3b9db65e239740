//! What a checkpoint says of itself. `docs/checkpoints.md` describes the format.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{self, Write};
use std::path::Path;

use candle_core::{Error, Result, bail};
use serde::{Deserialize, Serialize};

use super::shards::is_shard;
use crate::engine::Progress;
use crate::files::{FileSum, failed};
use crate::weights::Origin;

const VERSION: u64 = 2;
const MANIFEST: &str = "manifest.json";
const CHECKSUM: &str = "manifest.crc32c";

#[derive(Serialize, Deserialize)]
pub(super) struct Manifest {
    pub optimizer: String,
    pub progress: Progress,
    /// How many dropout masks each rank has drawn outside `with_sample_keys`.
    pub dropouts: Vec<u64>,
    /// The caller's.
    pub state: String,
    pub sources: Vec<Origin>,
    /// Every other file of the folder.
    pub files: BTreeMap<String, FileSum>,
    pub tensors: BTreeMap<String, TensorEntry>,
}

#[derive(Serialize, Deserialize)]
pub(super) struct TensorEntry {
    pub shape: Vec<usize>,
    /// `None` if it is frozen.
    pub updates: Option<u64>,
    /// Which of the sources has it, if the checkpoint has no copy.
    pub source: Option<usize>,
    /// Of its bytes in that source. Version 1 has none.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub crc32c: Option<u32>,
    /// Whether an export keeps it in f32, whatever type the others get.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub stays_f32: bool,
}

impl FileSum {
    /// Fails unless the file has this length.
    fn check_length(self, path: &Path) -> Result<()> {
        let found = fs::metadata(path).map_err(|error| unreadable(path, error))?.len();
        if found != self.bytes {
            let fault = if found < self.bytes { "truncated" } else { "damaged" };
            bail!("{} is {fault}: it has {found} bytes, but was written with {}", path.display(), self.bytes);
        }
        Ok(())
    }

    pub(super) fn check_contents(self, path: &Path) -> Result<()> {
        if Self::of(path).map_err(|error| unreadable(path, error))? != self {
            return Err(altered(path));
        }
        Ok(())
    }
}

fn unreadable(path: &Path, error: io::Error) -> Error {
    Error::Msg(format!("cannot read {}: {error}", path.display()))
}

fn altered(path: &Path) -> Error {
    Error::Msg(format!("{} is damaged: its checksum is not the one that it was written with", path.display()))
}

fn checksum_line(text: &[u8]) -> String {
    format!("{:08x}\n", crc32c::crc32c(text))
}

#[derive(Serialize, Deserialize)]
struct Versioned<T> {
    version: u64,
    #[serde(flatten)]
    rest: T,
}

impl Manifest {
    /// Other programs write files of that name too. One of ours, also if it is damaged, has its checksum or its fields.
    pub fn is_in(folder: &Path) -> bool {
        let path = folder.join(MANIFEST);
        let has_our_fields = || fs::read(&path).is_ok_and(|text| serde_json::from_slice::<Self>(&text).is_ok());
        path.is_file() && (folder.join(CHECKSUM).exists() || has_our_fields())
    }

    /// Also checks that the other files are there, each with its length.
    pub fn read(folder: &Path) -> Result<Self> {
        if folder.is_dir() && !Self::is_in(folder) {
            bail!("{} is not a complete checkpoint of candle-zero: it has no {MANIFEST} of ours", folder.display());
        }
        let [path, checksum] = [MANIFEST, CHECKSUM].map(|name| folder.join(name));
        let text = fs::read(&path).map_err(|error| unreadable(&path, error))?;
        let damaged = |error| Error::Msg(format!("{} is damaged: {error}", path.display()));
        // The version first, since a later one may keep its checksum in another way.
        let Versioned { version, rest: serde::de::IgnoredAny } = serde_json::from_slice(&text).map_err(damaged)?;
        if !(1..=VERSION).contains(&version) {
            bail!(
                "{} has format version {version}, but this candle-zero reads up to {VERSION}: use a newer candle-zero",
                path.display()
            );
        }
        if fs::read(&checksum).map_err(|error| unreadable(&checksum, error))? != checksum_line(&text).as_bytes() {
            return Err(altered(&path));
        }
        let manifest: Self = serde_json::from_slice(&text).map_err(damaged)?;
        manifest.files.iter().try_for_each(|(name, sum)| sum.check_length(&folder.join(name)))?;
        Ok(manifest)
    }

    /// Whether all that is in `folder` is what the manifest lists, as it was written. The shards, which take long to
    /// read and which nobody edits, are judged by their lengths.
    pub fn covers(&self, folder: &Path) -> bool {
        let mut pending = vec![String::new()];
        while let Some(prefix) = pending.pop() {
            let Ok(entries) = fs::read_dir(folder.join(&prefix)) else { return false };
            for entry in entries {
                let Ok((kind, entry)) = entry.and_then(|entry| Ok((entry.file_type()?, entry))) else { return false };
                let name = format!("{prefix}{}", entry.file_name().display());
                let is_as_written = |sum: &FileSum| is_shard(&name) || sum.check_contents(&entry.path()).is_ok();
                if kind.is_dir() {
                    pending.push(name + "/");
                } else if !kind.is_file()
                    || !([MANIFEST, CHECKSUM].contains(&&*name) || self.files.get(&name).is_some_and(is_as_written))
                {
                    return false;
                }
            }
        }
        true
    }

    pub fn write(&self, folder: &Path) -> Result<()> {
        let text = serde_json::to_vec_pretty(&Versioned { version: VERSION, rest: self }).map_err(Error::wrap)?;
        [(CHECKSUM, checksum_line(&text).into_bytes()), (MANIFEST, text)].into_iter().try_for_each(|(name, bytes)| {
            let path = folder.join(name);
            let written =
                File::create_new(&path).and_then(|mut file| file.write_all(&bytes).and_then(|()| file.sync_all()));
            written.map_err(|error| failed(&path, error))
        })
    }
}
