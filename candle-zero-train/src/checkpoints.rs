//! The `checkpoint-N` folders of a run: which one it goes on from, saving the next, and removing the oldest.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::thread::JoinHandle;

use candle_core::{Error, Result, bail};
use candle_zero::{Checkpoint, Engine, Group, Saving};

use crate::best::History;
use crate::output::room::Growth;
use crate::output::{Folder, Proof, names_in};
use crate::recipe::{Recipe, State};
use crate::{Score, TrainConfig};

const PREFIX: &str = "checkpoint-";

/// Something in an output folder that is named as a checkpoint is.
pub(crate) struct Entry {
    step: u64,
    pub name: String,
}

fn name_of(step: u64) -> String {
    format!("{PREFIX}{step}")
}

/// Newest first.
pub(crate) fn list(folder: &Path) -> Result<Vec<Entry>> {
    let numbered = |name: String| Some(Entry { step: name.strip_prefix(PREFIX)?.parse().ok()?, name });
    let mut found: Vec<_> = names_in(folder)?.into_iter().filter_map(numbered).collect();
    found.sort_by_key(|entry| std::cmp::Reverse(entry.step));
    Ok(found)
}

/// The newest checkpoint that `open` takes. That gives `None` for a folder without a manifest, which is not ours.
/// To start afresh beside a damaged one would throw the run away, so that fails.
fn newest<T>(folder: &Folder, open: impl Fn(&Path) -> Result<Option<T>>) -> Result<Search<T>> {
    let mut search = Search { found: None, damaged: Vec::new(), foreign: Vec::new() };
    for Entry { name, .. } in list(folder.path())? {
        match open(&folder.join(&name)) {
            Ok(Some(opened)) => return Ok(Search { found: Some((folder.join(&name), opened)), ..search }),
            Ok(None) => search.foreign.push(name),
            Err(error) => search.damaged.push((name, error)),
        }
    }
    if let Some((_, error)) = search.damaged.first() {
        let folder = folder.path().display();
        bail!("no checkpoint in {folder} can be used: {error}. To start afresh, move the checkpoints away");
    }
    Ok(search)
}

struct Search<T> {
    found: Option<(PathBuf, T)>,
    /// Of those that are newer.
    damaged: Vec<(String, Error)>,
    foreign: Vec<String>,
}

/// What the manifest says of the checkpoint that a run will go on from, unless its checksums fail.
pub(crate) struct Earlier {
    path: PathBuf,
    pub steps: u64,
    pub state: State,
}

impl Earlier {
    pub fn find(folder: &Folder) -> Result<Option<Self>> {
        let Some((path, (steps, state))) = newest(folder, Checkpoint::peek)?.found else { return Ok(None) };
        Ok(Some(Self { state: State::of_checkpoint(&state, &path)?, path, steps }))
    }

    /// Fails unless a run of this recipe and length can go on from it.
    pub fn check(&self, recipe: &Recipe, total_steps: u64) -> Result<()> {
        let (changes, path) = (recipe.compare(&self.state, &self.path)?, self.path.display());
        if self.steps > total_steps {
            bail!("{path} is past the end of this run of {total_steps} steps: make the run longer, or `export` it");
        }
        changes.iter().for_each(|change| tracing::warn!("from step {} on, {change}", self.steps + 1));
        Ok(())
    }
}

/// For a run from step `done` to step `total`: fails if an input has a name that a checkpoint may need, and else says
/// how many checkpoints the folder will gain.
pub(crate) fn plan(folder: &Folder, config: &TrainConfig, done: u64, total: u64) -> Result<Growth> {
    let (later, present): (Vec<_>, Vec<_>) = list(folder.path())?.into_iter().partition(|entry| entry.step > done);
    later.iter().filter(|entry| entry.step <= total).try_for_each(|entry| folder.check_movable(&entry.name))?;
    // Any evaluation may be a new best.
    let every = config.eval_steps.filter(|_| config.load_best_model_at_end).into_iter().chain(config.save_steps).min();
    let saves = every.filter(|_| done < total).map_or(0, |every| total.div_ceil(every) - done / every);
    let Some(limit) = config.save_total_limit else { return Ok(Growth { least: saves.min(1), most: saves }) };
    // The best is kept beside the newest, and the oldest goes only once the next is complete.
    let at_once = limit.max(1 + usize::from(config.evaluates())).saturating_add(1);
    let most = saves.min(at_once.saturating_sub(present.len()) as u64);
    Ok(Growth { least: most, most })
}

/// One rank's part in the checkpoints of a run that holds the lock of its output folder.
pub(crate) struct Checkpoints<'a> {
    folder: &'a Folder,
    recipe: &'a Recipe,
    config: &'a TrainConfig,
    group: Group,
    /// Each checkpoint gets it, and it says which one is the best.
    pub history: History,
    /// Each checkpoint gets this too: see [`State::has_trained`].
    pub has_trained: bool,
    /// The step and the folder of the newest that is complete.
    pub newest: Option<(u64, PathBuf)>,
    /// Whether a save has failed.
    pub has_failed: bool,
    /// Whether the oldest are removed, if there is a limit.
    pub prunes: bool,
    damaged: Vec<(String, Error)>,
    /// Those that a notice has said are not removed.
    spared: BTreeSet<u64>,
    saving: Option<(u64, Saving)>,
    was_snapshot: Option<bool>,
    /// Deleting gigabytes takes seconds.
    remover: Option<JoinHandle<()>>,
}

impl<'a> Checkpoints<'a> {
    pub fn new(folder: &'a Folder, recipe: &'a Recipe, config: &'a TrainConfig, group: Group) -> Self {
        Self {
            folder,
            recipe,
            config,
            group,
            history: History::default(),
            has_trained: false,
            newest: None,
            has_failed: false,
            prunes: true,
            damaged: Vec::new(),
            spared: BTreeSet::new(),
            saving: None,
            was_snapshot: None,
            remover: None,
        }
    }

    fn path(&self, step: u64) -> PathBuf {
        self.folder.join(&name_of(step))
    }

    /// The newest one that is whole.
    pub fn open_newest(&mut self) -> Result<Option<Checkpoint>> {
        let open = |path: &Path| match Checkpoint::peek(path) {
            Ok(None) => Ok(None),
            // Whatever this rank alone has found, all come to one verdict here.
            _ => Checkpoint::open(path, &self.group).map(Some),
        };
        let Search { found, damaged, foreign } = newest(self.folder, open)?;
        if let Some((path, checkpoint)) = &found {
            let state = State::of_checkpoint(checkpoint.state(), path)?;
            self.recipe.compare(&state, path)?;
            self.history = state
                .evaluations
                .map_or_else(|| History::of_metrics(self.folder, checkpoint.steps(), self.config), Ok)?;
            self.has_trained = state.has_trained.unwrap_or(checkpoint.has_updates());
            self.newest = Some((checkpoint.steps(), path.clone()));
        }
        if self.group.rank() == 0 {
            for name in foreign {
                tracing::warn!("{} is passed over: it has no manifest of ours", self.folder.join(&name).display());
            }
            match &found {
                Some((path, _)) => tracing::info!("resuming from {}", path.display()),
                None => tracing::info!("starting afresh: {} has no checkpoint", self.folder.path().display()),
            }
        }
        self.damaged = damaged;
        Ok(found.map(|(_, checkpoint)| checkpoint))
    }

    /// On rank 0, once the model is loaded and no rank is still looking at the folder.
    pub fn tidy(&mut self) -> Result<()> {
        std::mem::take(&mut self.damaged).iter().try_for_each(|(name, error)| self.pass_over(name, error))?;
        self.prune();
        Ok(())
    }

    /// Takes a damaged one out of the run, so that it is not kept in place of a whole one.
    fn pass_over(&self, name: &str, error: &Error) -> Result<()> {
        if self.folder.is_input(name) {
            tracing::warn!("{error}. It is passed over");
        } else {
            let aside = self.folder.set_aside(name, "unusable")?;
            tracing::warn!("{error}. It is passed over, and becomes {}", aside.display());
        }
        Ok(())
    }

    /// The best of the steps whose weights can still be had: `last`, and those with a whole checkpoint, which it opens.
    pub fn open_best(&self, last: u64) -> Result<(Option<Score>, Option<Checkpoint>)> {
        let (history, metric, is_first_rank) = (&self.history, self.config.best_metric(), self.group.rank() == 0);
        // Rank 0 alone looks into the folder, whose last changes other hosts may not see yet.
        let mut saved = self.group.share_outcome(if is_first_rank { self.steps() } else { Ok(Vec::new()) })?;
        let (step, checkpoint) = loop {
            let own = history.best_of(metric, |step| is_first_rank && (step == last || saved.contains(&step)));
            let step = self.group.max(own.map_or(0, |best| best.step) as f64)? as u64;
            match (step != 0 && step != last).then(|| Checkpoint::open(&self.path(step), &self.group)).transpose() {
                Ok(checkpoint) => break (step, checkpoint),
                Err(error) if is_first_rank => self.group.share_outcome(self.pass_over(&name_of(step), &error))?,
                Err(_) => self.group.share_outcome(Ok(()))?,
            }
            saved.retain(|&other| other != step);
        };
        match history.best(metric).filter(|best| best.step != step) {
            _ if !is_first_rank => {}
            Some(lost) => tracing::warn!("step {} was the best, but has no checkpoint to load", lost.step),
            None if step == 0 => tracing::warn!(
                "no evaluation gave a finite value of --metric-for-best-model, so there is no best model to load"
            ),
            None => {}
        }
        Ok((history.best_of(metric, |other| other == step), checkpoint))
    }

    /// Starts the checkpoint of the engine's last step. On rank 0, `add_files` writes what else belongs in it.
    ///
    /// This and the other calls that save fail on all ranks or on none.
    pub fn save(&mut self, engine: &Engine, host_room: u64, add_files: impl FnOnce(&Path) -> Result<()>) -> Result<()> {
        self.finish()?;
        self.wait_for_remover();
        let (step, is_first_rank) = (engine.steps_done(), self.group.rank() == 0);
        let start = || {
            let state = self.recipe.to_state(&self.history, self.has_trained)?;
            let saving = engine.save_checkpoint(&self.folder.scratch().join(name_of(step)), &state, host_room)?;
            let added = if is_first_rank { add_files(saving.unfinished_folder()) } else { Ok(()) };
            self.group.share_outcome(added).map(|()| saving)
        };
        let saving = start().map_err(|error| self.fail(error))?;
        match (self.was_snapshot.replace(saving.is_snapshot()), saving.is_snapshot()) {
            _ if !is_first_rank => {}
            (None | Some(false), true) => {
                tracing::info!("checkpoints are copied to host memory, and written while training goes on")
            }
            (None | Some(true), false) => {
                tracing::info!("training waits for each checkpoint: host memory has no room for a copy")
            }
            _ => {}
        }
        self.saving = Some((step, saving));
        Ok(())
    }

    /// [`finish`](Self::finish), if that takes no time.
    pub fn finish_if_written(&mut self) -> Result<()> {
        if self.saving.as_ref().map_or(Ok(false), |(_, saving)| saving.is_written())? { self.finish() } else { Ok(()) }
    }

    /// Waits for the checkpoint that is being written, if there is one.
    pub fn finish(&mut self) -> Result<()> {
        let Some((step, saving)) = self.saving.take() else { return Ok(()) };
        let (name, is_first_rank) = (name_of(step), self.group.rank() == 0);
        let install = || self.folder.install(&self.folder.scratch().join(&name), &name, Proof::None);
        let saved = saving.finish().and_then(|()| self.group.share_outcome(is_first_rank.then(install).transpose()));
        saved.map_err(|error| self.fail(error))?;
        self.newest = Some((step, self.path(step)));
        if is_first_rank {
            self.prune();
        }
        Ok(())
    }

    fn fail(&mut self, error: Error) -> Error {
        self.has_failed = true;
        Error::Msg(format!("the checkpoint was not saved: {error}"))
    }

    /// The steps of this run's checkpoints that are in the folder, newest first.
    fn steps(&self) -> Result<Vec<u64>> {
        let newest = self.newest.as_ref().map_or(0, |(step, _)| *step);
        let is_of_this_run = |Entry { step, name }: &Entry| {
            let path = self.folder.join(name);
            let Ok(Some((steps, state))) = Checkpoint::peek(&path) else { return false };
            (steps, name) == (*step, &name_of(steps))
                && State::of_checkpoint(&state, &path).is_ok_and(|state| state.time == self.recipe.time)
        };
        let entries = list(self.folder.path())?.into_iter().filter(|entry| entry.step <= newest);
        Ok(entries.filter(is_of_this_run).map(|entry| entry.step).collect())
    }

    /// Failing to tidy is no reason to end a run.
    fn prune(&mut self) {
        if let Some(limit) = self.config.save_total_limit.filter(|_| self.prunes) {
            self.remove_beyond(limit).unwrap_or_else(|error| tracing::warn!("old checkpoints stay: {error}"));
        }
    }

    /// As in transformers, the best one counts towards the limit, but neither it nor the newest is ever removed.
    fn remove_beyond(&mut self, limit: usize) -> Result<()> {
        let mut steps = self.steps()?;
        let best = self.history.best_of(self.config.best_metric(), |step| steps.contains(&step)).map(|best| best.step);
        let newest = steps.first().copied();
        steps.retain(|&step| ![newest, best].contains(&Some(step)));
        let protected = 1 + usize::from(best.is_some() && best != newest);
        let mut waste = Vec::new();
        for step in steps.into_iter().skip(limit.saturating_sub(protected)) {
            match self.folder.discard(&[name_of(step)], Proof::Checkpoint)? {
                Some(discarded) => waste.push(discarded),
                None if self.spared.insert(step) => tracing::warn!(
                    "{} is not removed: it is a link, has been added to or edited, or is read by this run",
                    self.path(step).display()
                ),
                None => {}
            }
        }
        self.wait_for_remover();
        self.remover = Some(std::thread::Builder::new().spawn(move || {
            for discarded in waste {
                discarded.close().unwrap_or_else(|error| tracing::warn!("cannot remove an old checkpoint: {error}"));
            }
        })?);
        Ok(())
    }

    pub fn wait_for_remover(&mut self) {
        _ = self.remover.take().map(JoinHandle::join);
    }
}

impl Drop for Checkpoints<'_> {
    fn drop(&mut self) {
        self.wait_for_remover();
    }
}
