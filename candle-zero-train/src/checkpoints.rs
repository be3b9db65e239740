//! The `checkpoint-N` folders of a run: which one it goes on from, saving the next, and removing the oldest.

use std::fs;
use std::path::{Path, PathBuf};
use std::thread::JoinHandle;

use candle_core::{Error, Result, bail};
use candle_zero::{Checkpoint, Engine, Group, Saving};

use crate::output::{failed, names_in};
use crate::recipe::Recipe;

const PREFIX: &str = "checkpoint-";

/// The checkpoints in `folder`, newest first.
pub(crate) fn list(folder: &Path) -> Result<Vec<PathBuf>> {
    let numbered = |name: &String| Some((name.strip_prefix(PREFIX)?.parse::<u64>().ok()?, folder.join(name)));
    let mut found: Vec<_> = names_in(folder)?.iter().filter_map(numbered).collect();
    found.sort();
    Ok(found.into_iter().rev().map(|(_, path)| path).collect())
}

/// The newest checkpoint that `open` takes. That gives `None` for a folder that never was a whole checkpoint.
/// To start afresh beside a damaged one would throw the run away, so that fails.
fn newest<T>(folder: &Path, open: impl Fn(&Path) -> Result<Option<T>>) -> Result<Search<T>> {
    let (mut unusable, mut first_error) = (Vec::new(), None);
    for path in list(folder)? {
        let reason = match open(&path) {
            Ok(Some(opened)) => return Ok(Search { found: Some((path, opened)), unusable }),
            Ok(None) => format!("{} has no manifest", path.display()),
            Err(error) => {
                first_error.get_or_insert(unusable.len());
                error.to_string()
            }
        };
        unusable.push(Unusable { path, reason });
    }
    match first_error {
        None => Ok(Search { found: None, unusable }),
        Some(index) => bail!(
            "no checkpoint in {} can be used: {}. To start afresh, move the checkpoints away",
            folder.display(),
            unusable[index].reason
        ),
    }
}

struct Search<T> {
    found: Option<(PathBuf, T)>,
    /// Those that are newer.
    unusable: Vec<Unusable>,
}

struct Unusable {
    path: PathBuf,
    reason: String,
}

/// What the manifest says of the checkpoint that a run will go on from, unless its checksums fail.
pub(crate) struct Earlier {
    path: PathBuf,
    steps: u64,
    pub recipe: Recipe,
}

impl Earlier {
    pub fn find(folder: &Path) -> Result<Option<Self>> {
        let Some((path, (steps, state))) = newest(folder, Checkpoint::peek)?.found else { return Ok(None) };
        Ok(Some(Self { recipe: Recipe::of_checkpoint(&state, &path)?, path, steps }))
    }

    /// Fails unless a run of this recipe and length can go on from it.
    pub fn check(&self, recipe: &Recipe, total_steps: u64) -> Result<()> {
        let (changes, path) = (recipe.compare(&self.recipe, &self.path)?, self.path.display());
        if self.steps > total_steps {
            bail!("{path} is past the end of this run of {total_steps} steps: make the run longer, or `export` it");
        }
        changes.iter().for_each(|change| tracing::warn!("from step {} on, {change}", self.steps + 1));
        Ok(())
    }
}

/// One rank's part in the checkpoints of a run that holds the lock of its output folder.
pub(crate) struct Checkpoints<'a> {
    folder: &'a Path,
    recipe: &'a Recipe,
    limit: Option<usize>,
    group: Group,
    unusable: Vec<Unusable>,
    saving: Option<Saving>,
    was_snapshot: Option<bool>,
    /// Deleting gigabytes takes seconds.
    remover: Option<JoinHandle<()>>,
}

impl<'a> Checkpoints<'a> {
    pub fn new(folder: &'a Path, recipe: &'a Recipe, limit: Option<usize>, group: Group) -> Self {
        Self { folder, recipe, limit, group, unusable: Vec::new(), saving: None, was_snapshot: None, remover: None }
    }

    /// The newest one that is whole.
    pub fn open_newest(&mut self) -> Result<Option<Checkpoint>> {
        let open = |path: &Path| match Checkpoint::peek(path) {
            Ok(None) => Ok(None),
            // Whatever this rank alone has found, all come to one verdict here.
            _ => Checkpoint::open(path, &self.group).map(Some),
        };
        let Search { found, unusable } = newest(self.folder, open)?;
        if let Some((path, checkpoint)) = &found {
            self.recipe.compare(&Recipe::of_checkpoint(checkpoint.state(), path)?, path)?;
        }
        if self.group.rank() == 0 {
            for Unusable { path, reason } in &unusable {
                tracing::warn!("{reason}. It is passed over, and becomes {}", aside(path).display());
            }
            match &found {
                Some((path, _)) => tracing::info!("resuming from {}", path.display()),
                None => tracing::info!("starting afresh: {} has no checkpoint", self.folder.display()),
            }
        }
        self.unusable = unusable;
        Ok(found.map(|(_, checkpoint)| checkpoint))
    }

    /// Once the model is loaded: clears away what would be in the way of this run's checkpoints.
    pub fn tidy(&mut self) -> Result<()> {
        // No rank is still looking at the folder after this.
        self.group.sum(&[])?;
        if self.group.rank() > 0 {
            return Ok(());
        }
        for Unusable { path, .. } in self.unusable.drain(..) {
            _ = fs::remove_dir_all(aside(&path));
            fs::rename(&path, aside(&path)).map_err(|error| failed(&path, error))?;
        }
        self.prune()
    }

    /// Starts the checkpoint of step `number`. On rank 0, `add_files` writes what else belongs in it.
    pub fn save(
        &mut self,
        engine: &Engine,
        number: u64,
        host_room: u64,
        add_files: impl FnOnce(&Path) -> Result<()>,
    ) -> Result<()> {
        self.finish()?;
        self.wait_for_remover();
        let folder = self.folder.join(format!("{PREFIX}{number}"));
        let saving = engine.save_checkpoint(&folder, &self.recipe.to_state()?, host_room).map_err(explain)?;
        if self.group.rank() == 0 {
            add_files(saving.unfinished_folder()).map_err(explain)?;
            match (self.was_snapshot.replace(saving.is_snapshot()), saving.is_snapshot()) {
                (None | Some(false), true) => {
                    tracing::info!("checkpoints are copied to host memory, and written while training goes on")
                }
                (None | Some(true), false) => {
                    tracing::info!("training waits for each checkpoint: host memory has no room for a copy")
                }
                _ => {}
            }
        }
        self.saving = Some(saving);
        Ok(())
    }

    /// [`finish`](Self::finish), if that takes no time.
    pub fn finish_if_written(&mut self) -> Result<()> {
        if self.saving.as_ref().map_or(Ok(false), Saving::is_written)? { self.finish() } else { Ok(()) }
    }

    /// Waits for the checkpoint that is being written, if there is one.
    pub fn finish(&mut self) -> Result<()> {
        let Some(saving) = self.saving.take() else { return Ok(()) };
        saving.finish().map_err(explain)?;
        if self.group.rank() == 0 { self.prune() } else { Ok(()) }
    }

    /// Removes the oldest beyond the limit, and what an interrupted run has left. No save may be under way.
    fn prune(&mut self) -> Result<()> {
        for path in list(self.folder)?.into_iter().skip(self.limit.unwrap_or(usize::MAX)) {
            // It loses its name first, so that no half of a checkpoint is ever seen.
            fs::rename(&path, renamed(&path, ".", ".removed")).map_err(|error| failed(&path, error))?;
        }
        let is_waste = |name: &&String| {
            name.strip_prefix('.').is_some_and(|name| name.starts_with(PREFIX))
                && [".removed", ".unfinished"].iter().any(|end| name.ends_with(end))
        };
        let waste: Vec<_> = names_in(self.folder)?.iter().filter(is_waste).map(|name| self.folder.join(name)).collect();
        self.remover = Some(std::thread::Builder::new().spawn(move || {
            for path in waste {
                fs::remove_dir_all(&path)
                    .unwrap_or_else(|error| tracing::warn!("cannot remove {}: {error}", path.display()));
            }
        })?);
        Ok(())
    }

    fn wait_for_remover(&mut self) {
        _ = self.remover.take().map(JoinHandle::join);
    }
}

impl Drop for Checkpoints<'_> {
    fn drop(&mut self) {
        self.wait_for_remover();
    }
}

fn renamed(path: &Path, before: &str, after: &str) -> PathBuf {
    path.with_file_name(format!("{before}{}{after}", path.file_name().unwrap_or_default().display()))
}

fn aside(path: &Path) -> PathBuf {
    renamed(path, "unusable-", "")
}

fn explain(error: Error) -> Error {
    Error::Msg(format!("the checkpoint was not saved: {error}. Earlier ones are as they were, for --resume"))
}
