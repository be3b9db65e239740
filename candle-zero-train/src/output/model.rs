//! The model in an output folder: how a new one arrives whole, and what becomes of one that is there.
//!
//! ```text
//! scratch/model --rename--> arriving --a rename for each file, the weights last--> the folder
//! ```
//!
//! So the model is finished as soon as its weights are there, and while `arriving` has a file, the files that have come
//! before it are of no model.

use std::fs;
use std::path::PathBuf;
use std::time::SystemTime;

use candle_core::{Result, bail};
use candle_zero::Lora;
use candle_zero_models::ModelFolder;

use super::folder::sums_in;
use super::{CONFIG, Folder, Proof, Sums, failed, names_in};
use crate::base::Base;
use crate::best::Merit;

const KIND: &str = "model";
/// Release 0.1 has no manifest, and leaves this empty file if it is killed between its model's first file and its end.
const UNFINISHED: &str = ".model.unfinished";

/// A point of a run.
#[derive(Clone, Copy, Default, serde::Serialize, serde::Deserialize)]
pub(crate) struct Point {
    /// The run's first start, which tells it from others.
    pub run: Option<SystemTime>,
    pub steps: u64,
}

#[derive(Default, serde::Serialize, serde::Deserialize)]
struct Manifest {
    /// Where the run ended. An export has none.
    end: Option<Point>,
    /// If the model was chosen as its run's best.
    merit: Option<Merit>,
    files: Sums,
}

fn arriving(folder: &Folder) -> PathBuf {
    folder.own().join("arriving")
}

/// Whether a loader would take an entry with this name for a part of the model.
pub(crate) fn is_of_a_model(folder: &Folder, name: &str) -> bool {
    let stem = name.strip_suffix(".safetensors").or(name.strip_suffix(".safetensors.index.json"));
    stem.is_some_and(|stem| stem == "model" || (stem.starts_with("model-0") && stem.contains("-of-")))
        || name.starts_with("pytorch_model")
        || [CONFIG, Lora::CONFIG, Base::FILE].contains(&name)
        || Lora::WEIGHTS.contains(&name)
        || ModelFolder::is_companion(name)
        || folder.model_entries.iter().any(|entry| entry == name)
}

fn entries(folder: &Folder) -> Result<Vec<String>> {
    Ok(names_in(folder.path())?.into_iter().filter(|name| is_of_a_model(folder, name)).collect())
}

/// The entries of a model that never arrived whole, and the manifest that proves it.
fn incomplete(folder: &Folder) -> Result<(Vec<String>, Sums)> {
    if names_in(&arriving(folder))?.is_empty() {
        return Ok(Default::default());
    }
    let Manifest { files, .. } = folder.manifest(KIND).unwrap_or_default();
    let names = entries(folder)?.into_iter().filter(|name| folder.is_ours(name, Proof::Listed(&[&files]))).collect();
    Ok((names, files))
}

/// With the lock: deletes them.
pub(crate) fn take_back_incomplete(folder: &Folder) -> Result<()> {
    let ((names, files), arriving) = (incomplete(folder)?, arriving(folder));
    folder.discard(&names, Proof::Listed(&[&files]))?;
    if arriving.exists() { fs::remove_dir_all(&arriving).map_err(|error| failed(&arriving, error)) } else { Ok(()) }
}

pub(super) fn is_marked_unfinished(folder: &Folder) -> bool {
    folder.join(UNFINISHED).symlink_metadata().is_ok_and(|found| found.is_file() && found.len() == 0)
}

pub(crate) fn check_absent(folder: &Folder) -> Result<()> {
    let (incomplete, _) = incomplete(folder)?;
    let is_taken =
        |name: &String| (is_of_a_model(folder, name) || name.ends_with(".safetensors")) && !incomplete.contains(name);
    if let Some(name) = names_in(folder.path())?.into_iter().find(is_taken) {
        let folder = folder.path().display();
        bail!("{folder} already holds a model (it has {name}): choose another output folder, or move that model away");
    }
    Ok(())
}

/// Fails unless the model that is there could be set aside for a new one.
pub(super) fn check_movable(folder: &Folder) -> Result<()> {
    for name in entries(folder)? {
        folder.check_movable(&name)?;
        // In another folder it might lead elsewhere.
        if folder.join(&name).is_symlink() {
            bail!("{} is a link, and in the way of the run's model: move it away", folder.join(&name).display());
        }
    }
    Ok(())
}

/// For a run that starts from `start`. To go on from a model, or from a later checkpoint of its run, is to ask for its
/// replacement. Any other model is the user's from now on, even if we wrote it. Returns whether there is such a one.
pub(crate) fn settle(folder: &Folder, start: Point) -> Result<bool> {
    let end = folder.manifest(KIND).and_then(|manifest: Manifest| manifest.end);
    if end.is_some_and(|end| end.run == start.run && end.steps <= start.steps) {
        return Ok(false);
    }
    folder.remove_manifest(KIND)?;
    Ok(!entries(folder)?.is_empty())
}

/// A folder to write a model into, which is deleted unless it is published.
pub(crate) struct Draft<'a>(&'a Folder);

impl<'a> Draft<'a> {
    /// Where every rank finds it.
    pub fn path(folder: &Folder) -> PathBuf {
        folder.scratch().join(KIND)
    }

    /// With the lock.
    pub fn new(folder: &'a Folder) -> Result<Self> {
        let path = Self::path(folder);
        fs::create_dir_all(folder.scratch())
            .and_then(|()| fs::create_dir(&path))
            .map(|()| Self(folder))
            .map_err(|error| failed(&path, error))
    }

    /// Makes it the folder's model. Only that of a run, which has ended at `end`, can be replaced later.
    pub fn publish(self, end: Option<Point>, merit: Option<Merit>) -> Result<()> {
        let (folder, path, arriving) = (self.0, Self::path(self.0), arriving(self.0));
        let (files, present) = (sums_in(&path)?, entries(folder)?);
        let before: Manifest = folder.manifest(KIND).unwrap_or_default();
        // As when a run of release 0.1 is asked for its model again.
        let is_same = |name: &String| folder.is_ours(name, Proof::Listed(&[&files]));
        if present == names_in(&path)? && present.iter().all(is_same) && files.keys().all(|name| folder.has(name)) {
            return folder.write_manifest(KIND, &Manifest { end, merit: before.merit.or(merit), files });
        }
        let waste = make_way(folder, &present, before, merit.as_ref())?;
        folder.write_manifest(KIND, &Manifest { end, merit, files })?;
        fs::rename(&path, &arriving).map_err(|error| failed(&arriving, error))?;
        let mut names = names_in(&arriving)?;
        names.sort_by_key(|name| (name.ends_with(".index.json"), name.ends_with(".safetensors")));
        names.iter().try_for_each(|name| folder.install(&arriving.join(name), name, Proof::None))?;
        drop(waste);
        _ = fs::remove_dir(&arriving);
        if is_marked_unfinished(folder) {
            _ = fs::remove_file(folder.join(UNFINISHED));
        }
        if end.is_none() { folder.remove_manifest(KIND) } else { Ok(()) }
    }
}

impl Drop for Draft<'_> {
    fn drop(&mut self) {
        _ = fs::remove_dir_all(Self::path(self.0));
    }
}

/// The model that is there goes as a whole: it is deleted if each file is ours, and else kept. To go on from a best model
/// is to ask for a better one, so that is also kept unless the `new` one is known to match it.
fn make_way(
    folder: &Folder,
    names: &[String],
    old: Manifest,
    new: Option<&Merit>,
) -> Result<Option<tempfile::TempDir>> {
    let (may_go, lists) = (old.merit.is_none_or(|old| new.is_some_and(|new| new.matches(&old))), [&old.files]);
    let waste = folder.discard(names, if may_go { Proof::Listed(&lists) } else { Proof::None })?;
    if waste.is_none() {
        let aside = folder.set_aside_together(names, "earlier", KIND)?;
        tracing::warn!("the model that was in {} is kept in {}", folder.path().display(), aside.display());
    }
    Ok(waste)
}
