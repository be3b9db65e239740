//! Which entries of the file system a command's inputs are reached through.

use std::collections::HashSet;
use std::fs;
use std::path::{Path, PathBuf};

/// A model's folder has files one level further down, such as its named chat templates.
const DEPTH: usize = 2;

/// The files and folders that a command reads.
#[derive(Clone, Default)]
pub(super) struct Inputs(Vec<PathBuf>);

impl Inputs {
    pub fn add(&mut self, path: &Path) {
        self.0.extend(std::path::absolute(path));
    }

    /// The input that is this very folder, under whatever name.
    pub fn same_as(&self, folder: &Path) -> Option<&Path> {
        let folder = id(folder)?;
        self.0.iter().find(|input| id(input).is_some_and(|input| input == folder)).map(PathBuf::as_path)
    }

    /// Whether an input would change if the entry `path` were replaced or moved: it is one, holds one, or is a link on
    /// the way to one. Another hard link to an input is none of these, since nothing is ever written in place.
    pub fn depend_on(&self, path: &Path) -> bool {
        let Some(wanted) = std::path::absolute(path).ok().and_then(|path| entry(&path)) else { return false };
        let (mut entries, output) = (HashSet::new(), path.parent().and_then(id));
        for input in &self.0 {
            add_way_to(input, &mut entries);
            let mut level = vec![input.clone()];
            for depth in 0..DEPTH {
                // An output folder may lie in an input's folder, and is not read for that.
                level.retain(|folder| depth == 0 || id(folder) != output);
                let listings = level.iter().filter_map(|folder| fs::read_dir(folder).ok());
                level = listings.flatten().flatten().map(|found| found.path()).collect();
                level.iter().for_each(|found| add_way_to(found, &mut entries));
            }
        }
        entries.contains(&wanted)
    }
}

fn add_way_to(path: &Path, entries: &mut HashSet<(Id, Id)>) {
    for step in path.ancestors() {
        if entry(step).is_some_and(|entry| entries.insert(entry))
            && let (Ok(target), Some(folder)) = (fs::read_link(step), step.parent())
        {
            add_way_to(&folder.join(target), entries);
        }
    }
}

/// Its folder, and itself without following a link.
fn entry(path: &Path) -> Option<(Id, Id)> {
    Some((id(path.parent()?)?, own_id(path)?))
}

/// The device and the inode, which also see through a folder that is mounted twice.
#[cfg(unix)]
type Id = (u64, u64);

#[cfg(unix)]
fn own_id(path: &Path) -> Option<Id> {
    use std::os::unix::fs::MetadataExt;
    path.symlink_metadata().ok().map(|found| (found.dev(), found.ino()))
}

#[cfg(not(unix))]
type Id = String;

#[cfg(not(unix))]
fn own_id(path: &Path) -> Option<Id> {
    let whole = match path.parent().zip(path.file_name()) {
        Some((folder, name)) => folder.canonicalize().ok()?.join(name),
        None => path.canonicalize().ok()?,
    };
    path.symlink_metadata().ok().map(|_| whole.to_string_lossy().to_lowercase())
}

fn id(path: &Path) -> Option<Id> {
    own_id(&path.canonicalize().ok()?)
}
