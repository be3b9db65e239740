//! What a run writes of its weights: checkpoints, and the model. Each of these fails on all ranks or on none.

use std::path::Path;

use candle_core::{DType, Error, Result};
use candle_zero::Checkpoint;

use super::Run;
use super::rescue::{Failure, text};
use crate::Score;
use crate::output::model::{Draft, Point};

impl Run<'_> {
    pub(super) fn save_dtype(&self) -> DType {
        self.setup.config.save_dtype.unwrap_or(self.engine.dtype())
    }

    /// A step's own loss is that of the weights before its update. A checkpoint of broken ones could push out a good one.
    pub(super) fn save_checkpoint_if_sound(&mut self) -> std::result::Result<(), Failure> {
        if self.is_sound()? {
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
        let Self { setup, engine, unread, base, checkpoints, host_room, log, .. } = self;
        let room = *host_room.get_or_insert_with(|| setup.host_room());
        checkpoints.save(engine, room, |to| {
            log.iter().try_for_each(|log| log.sync())?;
            unread.add_to_checkpoint(to)?;
            setup.opened.files.write(dtype, base.as_ref(), to)
        })
    }

    /// Makes the engine's weights the folder's model, or those of the checkpoint `from`. `best` is their score, if they
    /// were chosen for it.
    pub(super) fn save_model(&mut self, best: Option<Score>, from: Option<&Checkpoint>) -> Result<()> {
        // The model is worth trying even if the checkpoint before it has failed.
        let pending = self.checkpoints.finish();
        self.checkpoints.wait_for_remover();
        let (folder, group, dtype) = (&self.setup.output, self.engine.group(), self.save_dtype());
        let end = Point { run: self.setup.recipe.time, steps: self.engine.steps_done() };
        let merit = best.map(|best| self.checkpoints.history.merit(best, self.setup.config.best_metric()));
        let save = || {
            let draft = group.share_outcome((group.rank() == 0).then(|| Draft::new(folder)).transpose())?;
            self.write_model(from, dtype, &Draft::path(folder))?;
            group.on_first_rank(|| draft.map_or(Ok(()), |draft| draft.publish(Some(end), merit)))
        };
        save().map_err(|error| Error::Msg(format!("the model was not saved: {}", text(&error))))?;
        self.has_saved_model = true;
        pending
    }

    /// Writes all of a model's files into the folder `to`, which only rank 0 needs to have.
    pub(super) fn write_model(&self, from: Option<&Checkpoint>, dtype: DType, to: &Path) -> Result<()> {
        let (setup, group) = (self.setup, self.engine.group());
        let source = || setup.subject.source();
        let earlier = group.share_outcome(from.map(|from| from.weights_before(&self.engine, source)).transpose())?;
        self.engine.save_with(to, dtype, &self.unread, &earlier.unwrap_or_default())?;
        group.share_outcome(if group.rank() == 0 {
            setup.opened.files.write(dtype, self.base.as_ref(), to)
        } else {
            Ok(())
        })
    }
}
