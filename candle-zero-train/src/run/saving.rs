//! What a run writes of its weights: checkpoints, and the model. Each of these fails on all ranks or on none.

use std::path::Path;

use candle_core::{DType, Error, Result};
use candle_zero::{Checkpoint, Weights};

use super::Run;
use super::rescue::{Failure, text};
use crate::Score;
use crate::output::model::{Draft, Point};

impl Run<'_> {
    pub(super) fn save_dtype(&self) -> DType {
        self.trainer.config().save_dtype.unwrap_or(self.engine.dtype())
    }

    /// After a loss that `is_broken`, the weights may be too, and their checkpoint could push out a good one.
    pub(super) fn save_checkpoint_if_sound(&mut self, is_broken: bool) -> std::result::Result<(), Failure> {
        if !is_broken || self.is_sound()? {
            return self.save_checkpoint().map_err(Failure::Shared);
        }
        if self.log.is_some() {
            tracing::warn!("step {} gets no checkpoint: its weights give no finite loss", self.engine.steps_done());
        }
        Ok(())
    }

    /// Starts one.
    pub(super) fn save_checkpoint(&mut self) -> Result<()> {
        let dtype = self.save_dtype();
        let Self { trainer, engine, unread, base, checkpoints, host_room, log, .. } = self;
        let room = *host_room.get_or_insert_with(|| trainer.host_room());
        checkpoints.save(engine, room, |to| {
            log.iter().try_for_each(|log| log.sync())?;
            unread.add_to_checkpoint(to)?;
            trainer.files.write(dtype, base.as_ref(), to)
        })
    }

    /// The best of the steps whose weights can still be had: the last, and those with a checkpoint.
    pub(super) fn best_to_load(&self) -> Result<Option<Score>> {
        let (history, metric) = (&self.checkpoints.history, self.trainer.config().best_metric());
        let (group, last) = (self.engine.group(), self.engine.steps_done());
        // Rank 0 alone looks into the folder, whose last changes other hosts may not see yet.
        let saved = group.share_outcome(if group.rank() == 0 { self.checkpoints.steps() } else { Ok(Vec::new()) })?;
        let own = history.best_of(metric, |step| step == last || saved.contains(&step)).filter(|_| group.rank() == 0);
        let step = group.max(own.map_or(0, |best| best.step) as f64)? as u64;
        match history.best(metric).filter(|best| best.step != step) {
            _ if group.rank() > 0 => {}
            Some(lost) => tracing::warn!("step {} was the best, but has no checkpoint to load", lost.step),
            None if step == 0 => tracing::warn!("no evaluation gave a finite loss, so there is no best model to load"),
            None => {}
        }
        Ok(history.best_of(metric, |other| other == step))
    }

    /// Makes the engine's weights the folder's model, or those of the checkpoint of step `from`.
    pub(super) fn save_model(&mut self, from: Option<u64>) -> Result<()> {
        // The model is worth trying even if the checkpoint before it has failed.
        let pending = self.checkpoints.finish();
        self.checkpoints.wait_for_remover();
        let (folder, group, dtype) = (&self.trainer.output, self.engine.group(), self.save_dtype());
        let end = Point { run: self.trainer.recipe.time, steps: self.engine.steps_done() };
        let save = || {
            let draft = group.share_outcome((group.rank() == 0).then(|| Draft::new(folder)).transpose())?;
            self.write_model(from, dtype, &Draft::path(folder))?;
            group.on_first_rank(|| draft.map_or(Ok(()), |draft| draft.publish(Some(end))))
        };
        save().map_err(|error| Error::Msg(format!("the model was not saved: {}", text(&error))))?;
        self.has_saved_model = true;
        pending
    }

    /// Writes all of a model's files into the folder `to`, which only rank 0 needs to have.
    pub(super) fn write_model(&self, from: Option<u64>, dtype: DType, to: &Path) -> Result<()> {
        let (trainer, group) = (self.trainer, self.engine.group());
        match from.map(|step| self.checkpoints.path(step)) {
            None => self.engine.save_with(to, dtype, &self.unread)?,
            Some(path) => {
                let (checkpoint, source) = (Checkpoint::open(&path, group)?, &trainer.weights);
                let is_adapter = trainer.config().zero.lora.is_some();
                group.on_first_rank(|| match is_adapter {
                    true => Weights::random().with_adapter(&path)?.save(to, dtype),
                    false => checkpoint.weights(source)?.save(to, dtype),
                })?;
            }
        }
        group.share_outcome(if group.rank() == 0 { trainer.files.write(dtype, self.base.as_ref(), to) } else { Ok(()) })
    }
}
