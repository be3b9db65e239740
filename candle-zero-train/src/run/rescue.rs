//! What a run that fails leaves of its training, and what it tells the user to do with that.

use std::path::{Path, PathBuf};

use candle_core::{DType, Error, Result};
use tempfile::TempDir;

use super::Run;
use crate::output::{Proof, new_folder_in};

/// An error, by what can still be done after it.
pub(super) enum Failure {
    /// All ranks have it, between two steps, and can still work together.
    Shared(Error),
    /// This rank has it, between two steps. Any others are out of step with it.
    Own(Error),
    /// The weights may be half updated.
    InStep(Error),
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self::Own(error)
    }
}

/// Without the backtrace that candle attaches when `RUST_BACKTRACE` is set.
pub(crate) fn text(error: &Error) -> String {
    if let Error::WithBacktrace { inner, .. } = error { text(inner) } else { error.to_string() }
}

impl Run<'_> {
    /// Saves what can be saved, and returns the error to end with.
    pub(super) fn rescue(&mut self, failure: Failure) -> Error {
        let is_alone = self.engine.group().size() == 1;
        let (error, advice) = match failure {
            // The failure may be that of the connection itself.
            Failure::Shared(error) if self.engine.group().sum(&[]).is_ok() => {
                let sentences: Vec<String> = std::iter::once(text(&error)).chain(self.keep_weights()).collect();
                return Error::Msg(sentences.join(". "));
            }
            Failure::Own(error) if is_alone => (error, self.keep_weights()),
            Failure::Shared(error) | Failure::Own(error) | Failure::InStep(error) => {
                if is_alone {
                    _ = self.checkpoints.finish();
                }
                (error, self.way_on())
            }
        };
        // These errors keep their type, which callers act on.
        if self.log.is_some() && !advice.is_empty() {
            tracing::warn!("{}", advice.join(". "));
        }
        error
    }

    /// Saves the weights unless they are saved already or of no use. Returns sentences that say what there is.
    fn keep_weights(&mut self) -> Vec<String> {
        self.checkpoints.prunes = false;
        let (mut sentences, step) = (Vec::new(), self.engine.steps_done());
        sentences.extend(self.checkpoints.finish().err().map(|error| format!("Also, {error}")));
        let is_saved = self.has_saved_model || self.checkpoints.newest.as_ref().is_some_and(|newest| newest.0 == step);
        if is_saved || !self.checkpoints.has_trained {
            return [sentences, self.way_on()].concat();
        }
        // What overflows in f16 may be sound in bf16. In doubt, they are kept.
        if self.engine.dtype() != DType::F16 && matches!(self.is_sound(), Ok(false)) {
            sentences.push("The weights give no finite loss any more, and are not kept".to_owned());
            return [sentences, self.way_on()].concat();
        }
        if !self.checkpoints.has_failed {
            let saved = self.save_checkpoint().and_then(|()| self.checkpoints.finish());
            sentences.extend(saved.err().map(|error| format!("Also, {error}")));
        }
        if self.checkpoints.has_failed {
            sentences.push(match self.save_model_aside() {
                Ok(folder) => format!("The model of step {step}, without the optimizer's state, is in {folder}"),
                Err(error) => format!("Nor could the weights of step {step} be put elsewhere: {}", text(&error)),
            });
        }
        [sentences, self.way_on()].concat()
    }

    /// The model alone is smaller than a checkpoint, so the output folder may take it. If not, the folder for temporary
    /// files is mostly on another disk. Returns where it is.
    fn save_model_aside(&self) -> Result<String> {
        let (output, name) = (&self.setup.output, format!("model-at-step-{}", self.engine.steps_done()));
        let install = |draft: TempDir| output.install(draft.path(), &name, Proof::None).map(|()| output.join(&name));
        self.save_model_in(&output.scratch(), install).or_else(|_| {
            let folder = self.save_model_in(&std::env::temp_dir(), |draft| Ok(draft.keep()))?;
            Ok(format!("{folder}, from where it should soon be moved"))
        })
    }

    /// Writes it into a new folder in `parent`, which rank 0 then gives to `keep`.
    fn save_model_in(&self, parent: &Path, keep: impl FnOnce(TempDir) -> Result<PathBuf>) -> Result<String> {
        let group = self.engine.group();
        let make = || new_folder_in(parent, "candle-zero-model-");
        let draft = group.share_outcome((group.rank() == 0).then(make).transpose())?;
        // f16's range may be what failed.
        let dtype = Some(self.save_dtype()).filter(|&dtype| dtype != DType::F16).unwrap_or(DType::F32);
        self.write_model(None, dtype, draft.as_ref().map_or(parent, TempDir::path))?;
        let kept = group.share_outcome(draft.map(keep).transpose())?;
        // Each rank's error names it, since any of them may be the one that is shown.
        group.joined_text(&kept.unwrap_or_default().to_string_lossy())
    }

    fn way_on(&self) -> Vec<String> {
        let config = &self.setup.config;
        if self.has_saved_model {
            return vec![format!("The trained model is whole, in {}", config.output_dir.display())];
        }
        // f16's range may be what failed, and would then fail again.
        let (resume, export) = match (self.engine.dtype(), self.save_dtype()) {
            (DType::F16, _) => (" (if f16 overflowed, with --dtype bf16 --save-dtype f32)", " --dtype f32"),
            (_, DType::F16) => (" --save-dtype f32", " --dtype f32"),
            _ => ("", ""),
        };
        let newest = self.checkpoints.newest.as_ref().filter(|_| self.checkpoints.has_trained).map(|(step, path)| {
            format!(
                "The state after step {step} is saved: go on with --resume{resume}, or get its model with \
                 `candle-zero export {}{export} --output-dir DIR`",
                path.display()
            )
        });
        let best = self.checkpoints.history.best(config.best_metric()).filter(|_| config.load_best_model_at_end);
        newest.into_iter().chain(best.map(|best| format!("The best step so far was {}", best.step))).collect()
    }
}
