//! The one rule for all that is written into an output folder.
//!
//! # Note: what may be replaced
//!
//! - Everything is made in `.candle-zero/scratch`, and gets its name by a rename. No file that was there is opened for
//!   writing, so nothing changes through a link.
//! - An entry is replaced or deleted only with a [`Proof`] that we wrote it and that it is still as it was written.
//! - Anything else that has a name which we need is set aside under a free name, with a notice.
//! - What an input depends on is not even moved. A run that would have to is refused before it starts.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};

use candle_core::{Error, Result, bail};
use candle_zero::{Checkpoint, FileSum, replace_file};
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::inputs::Inputs;
use super::model_files::entry_of;
use super::{ModelFiles, failed, names_in, new_folder_in};

/// Holds the lock, the manifests, and what is being written or deleted.
const OWN: &str = ".candle-zero";

/// Files, by their paths from the folder.
pub(crate) type Sums = BTreeMap<String, FileSum>;

/// What shows that an entry may go.
#[derive(Clone, Copy)]
pub(crate) enum Proof<'a> {
    /// It stays.
    None,
    /// One of these manifests has the length and checksum of each of its files.
    Listed(&'a [&'a Sums]),
    /// It is a checkpoint, whose own manifest lists all that is in it.
    Checkpoint,
    /// It is a log, which grows with each step and so has no checksum, and each line has been read and found to be ours.
    Lines,
}

/// An output folder, which need not exist yet, and the inputs of the command that writes it.
#[derive(Clone)]
pub(crate) struct Folder {
    path: PathBuf,
    inputs: Inputs,
    /// The entries that belong to the model, beside those that do for any model.
    pub(super) model_entries: Vec<String>,
}

impl Folder {
    pub fn new(path: &Path) -> Self {
        Self { path: path.to_owned(), inputs: Inputs::default(), model_entries: Vec::new() }
    }

    /// Files or folders that the command reads.
    pub fn add_inputs(&mut self, paths: impl IntoIterator<Item = impl AsRef<Path>>) {
        paths.into_iter().for_each(|path| self.inputs.add(path.as_ref()));
    }

    /// The output may lie beside the data's files: it never takes a name of theirs without a check of its own.
    pub fn add_data(&mut self, paths: impl IntoIterator<Item = impl AsRef<Path>>) {
        let own = self.path.canonicalize().ok();
        self.add_inputs(paths.into_iter().filter(|path| path.as_ref().canonicalize().ok() != own));
    }

    /// From now on, entries with the names of these files come and go with the weights.
    pub fn add_model_files(&mut self, files: &ModelFiles) {
        self.model_entries.extend(files.own_paths().into_iter().flatten().map(|path| entry_of(path).to_owned()));
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    pub fn join(&self, name: &str) -> PathBuf {
        self.path.join(name)
    }

    /// A link that leads nowhere counts too.
    pub fn has(&self, name: &str) -> bool {
        self.join(name).symlink_metadata().is_ok()
    }

    pub(super) fn own(&self) -> PathBuf {
        self.join(OWN)
    }

    /// Whoever holds the lock may delete all that is in it.
    pub fn scratch(&self) -> PathBuf {
        self.own().join("scratch")
    }

    /// Fails if merely adding files would change an input.
    pub fn check_is_no_input(&self) -> Result<()> {
        if let Some(input) = self.inputs.same_as(&self.path) {
            bail!("the output folder is {}, which this command reads: choose another one", input.display());
        }
        Ok(())
    }

    /// Fails unless our own folder can be used as such.
    pub(super) fn check_own(&self) -> Result<()> {
        for path in [self.own(), self.scratch()] {
            if path.symlink_metadata().is_ok_and(|found| !found.is_dir()) {
                bail!("{} is in the way: move it, or choose another output folder", path.display());
            }
        }
        // An output folder that is itself an input has a plainer message of its own.
        if self.inputs.same_as(&self.path).is_some() { Ok(()) } else { self.check_movable(OWN) }
    }

    pub fn is_input(&self, name: &str) -> bool {
        self.inputs.depend_on(&self.join(name))
    }

    /// Fails unless the entry `name`, if there is one, may be set aside.
    pub fn check_movable(&self, name: &str) -> Result<()> {
        if self.is_input(name) {
            bail!(
                "{} is part of what this command reads, and also a name that it has to write: move it out of the output \
                 folder, or choose another one",
                self.join(name).display()
            );
        }
        Ok(())
    }

    /// `None` if it is missing or damaged, and so proves nothing.
    pub fn manifest<T: DeserializeOwned>(&self, kind: &str) -> Option<T> {
        serde_json::from_slice(&fs::read(self.manifest_path(kind)).ok()?).ok()
    }

    /// Before the files that it lists get their names, so that none is ever there without it.
    pub fn write_manifest(&self, kind: &str, manifest: &impl Serialize) -> Result<()> {
        let (path, text) = (self.manifest_path(kind), serde_json::to_vec_pretty(manifest).map_err(Error::wrap)?);
        fs::rename(self.draft("manifest", &text)?, &path).map_err(|error| failed(&path, error))?;
        sync(&self.own())
    }

    /// From now on, what it listed is the user's.
    pub fn remove_manifest(&self, kind: &str) -> Result<()> {
        let path = self.manifest_path(kind);
        if path.exists() { fs::remove_file(&path).map_err(|error| failed(&path, error)) } else { Ok(()) }
    }

    fn manifest_path(&self, kind: &str) -> PathBuf {
        self.own().join(format!("{kind}.json"))
    }

    /// Writes a file into the scratch folder.
    pub fn draft(&self, name: &str, contents: &[u8]) -> Result<PathBuf> {
        let path = self.scratch().join(name);
        fs::create_dir_all(self.scratch()).map_err(|error| failed(&path, error))?;
        replace_file(&path, contents).map(|()| path)
    }

    /// Whether there is an entry `name` that may be replaced or deleted.
    pub fn is_ours(&self, name: &str, proof: Proof) -> bool {
        let Ok(found) = self.join(name).symlink_metadata() else { return false };
        let is_proven = match proof {
            Proof::None => false,
            Proof::Listed(manifests) => self.is_listed(name, manifests),
            Proof::Checkpoint => found.is_dir() && Checkpoint::is_as_written(&self.join(name)),
            Proof::Lines => found.is_file(),
        };
        is_proven && !self.is_input(name)
    }

    fn is_listed(&self, name: &str, manifests: &[&Sums]) -> bool {
        let path = self.join(name);
        match path.symlink_metadata() {
            Ok(found) if found.is_dir() => names_in(&path).is_ok_and(|inner| {
                !inner.is_empty() && inner.iter().all(|inner| self.is_listed(&format!("{name}/{inner}"), manifests))
            }),
            Ok(found) if found.is_file() => {
                let sums = manifests.iter().filter_map(|manifest| manifest.get(name));
                let sums: Vec<_> = sums.filter(|sum| sum.bytes == found.len()).collect();
                !sums.is_empty() && FileSum::of(&path).is_ok_and(|sum| sums.contains(&&sum))
            }
            _ => false,
        }
    }

    /// Gives `draft` the name `name`. What has that name is replaced if `proof` holds, and set aside if not.
    pub fn install(&self, draft: &Path, name: &str, proof: Proof) -> Result<()> {
        if self.has(name) && !self.is_ours(name, proof) {
            let aside = self.set_aside(name, "earlier")?;
            tracing::warn!("{} is in the way, and is kept as {}", self.join(name).display(), aside.display());
        }
        fs::rename(draft, self.join(name)).map_err(|error| failed(&self.join(name), error))?;
        sync(&self.path)
    }

    /// Takes the entries out of the folder, if `proof` holds for all of them. They are deleted with what this returns.
    pub fn discard(&self, names: &[String], proof: Proof) -> Result<Option<tempfile::TempDir>> {
        if !names.iter().all(|name| self.is_ours(name, proof)) {
            return Ok(None);
        }
        // Each loses its name first, so that no half of one is ever seen.
        let waste = new_folder_in(&self.scratch(), "waste-")?;
        for name in names {
            fs::rename(self.join(name), waste.path().join(name)).map_err(|error| failed(&self.join(name), error))?;
        }
        Ok(Some(waste))
    }

    /// Renames the entry to `PREFIX-NAME`, or the next such name that is free.
    pub fn set_aside(&self, name: &str, prefix: &str) -> Result<PathBuf> {
        let aside = self.free_name(prefix, name);
        self.move_to(name, &aside).map(|()| aside)
    }

    /// Moves the entries into a new folder `PREFIX-GROUP`, or the next such name that is free.
    pub fn set_aside_together(&self, names: &[String], prefix: &str, group: &str) -> Result<PathBuf> {
        let aside = self.free_name(prefix, group);
        fs::create_dir(&aside).map_err(|error| failed(&aside, error))?;
        names.iter().try_for_each(|name| self.move_to(name, &aside.join(name))).map(|()| aside)
    }

    fn move_to(&self, name: &str, to: &Path) -> Result<()> {
        self.check_movable(name)?;
        fs::rename(self.join(name), to).map_err(|error| failed(&self.join(name), error))
    }

    fn free_name(&self, prefix: &str, name: &str) -> PathBuf {
        self.join(&self.first_name(prefix, &format!("-{name}"), |_| false))
    }

    /// The first of `STARTEND`, `START-2END` and so on that is free, or whose entry `may_serve` and is no input.
    pub fn first_name(&self, start: &str, end: &str, may_serve: impl Fn(&Path) -> bool) -> String {
        let (mut name, mut number) = (format!("{start}{end}"), 1);
        while self.has(&name) && (!may_serve(&self.join(&name)) || self.is_input(&name)) {
            number += 1;
            name = format!("{start}-{number}{end}");
        }
        name
    }
}

/// Of all the files in `folder`.
pub(super) fn sums_in(folder: &Path) -> Result<Sums> {
    let mut sums = Sums::new();
    for name in names_in(folder)? {
        let path = folder.join(&name);
        if path.is_dir() {
            sums.extend(sums_in(&path)?.into_iter().map(|(inner, sum)| (format!("{name}/{inner}"), sum)));
        } else {
            sums.insert(name, FileSum::of(&path).map_err(|error| failed(&path, error))?);
        }
    }
    Ok(sums)
}

/// Makes the folder's renames outlast a power cut. Only Unix can, and not on every file system.
fn sync(folder: &Path) -> Result<()> {
    use io::ErrorKind::{InvalidInput, Unsupported};
    match if cfg!(unix) { File::open(folder).and_then(|folder| folder.sync_all()) } else { Ok(()) } {
        Err(error) if ![InvalidInput, Unsupported].contains(&error.kind()) => Err(failed(folder, error)),
        _ => Ok(()),
    }
}
