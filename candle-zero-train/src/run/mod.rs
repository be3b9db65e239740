//! The training loop of one rank: where it starts, what follows each step, and how it ends.

mod rescue;
mod saving;

use std::collections::BTreeMap;
use std::sync::atomic::Ordering;

use candle_core::{DType, Error, Result};
use candle_zero::{Engine, Group, Step, Unread};
use rescue::Failure;
pub(crate) use rescue::text;

use crate::base::Base;
use crate::checkpoints::Checkpoints;
use crate::evaluation::Scores;
use crate::output::metrics::Log;
use crate::output::model::Point;
use crate::output::{self, Lock};
use crate::setup::{Opened, Setup};
use crate::subject::Learner;
use crate::{Metrics, Score};

/// The first two steps load kernels and fill the memory pool.
const PROFILED_STEP: u64 = 3;

const OUTGROWS_F16: &str = "its loss is not finite in f16, which no loss scale can mend. Activations may pass 65504, as \
                            T5's often do: use --dtype bf16";

/// How a run ended.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Summary {
    /// The loss on the evaluation data before the first step, if that was asked for.
    pub first_eval_loss: Option<f64>,
    /// The other scores of that evaluation, by name.
    pub first_eval_scores: BTreeMap<String, f64>,
    /// The last step; `None` if a checkpoint had all of them behind it.
    pub last: Option<Metrics>,
    /// False if [`Trainer::stop_flag`](crate::Trainer::stop_flag) ended the run early, with a checkpoint in place of
    /// the model.
    pub is_finished: bool,
    /// The steps that the run has behind it. A finished run has fewer than were planned if it stopped early.
    pub steps: u64,
    /// Under [`load_best_model_at_end`](crate::TrainConfig::load_best_model_at_end), the step that the model is of.
    pub best: Option<Score>,
}

impl Summary {
    /// Those of the model that was saved, if it was evaluated, by their names in the metrics without `eval_`. The loss
    /// comes first.
    pub fn scores(&self) -> Vec<(String, f64)> {
        let (loss, named) = match (&self.best, &self.last) {
            (Some(best), _) => {
                let named = best.eval_scores.iter().map(|(name, own)| (name.clone(), f64::from(*own)));
                (best.eval_loss.map(f64::from), named.collect())
            }
            (None, last) => last.as_ref().map(|last| (last.eval_loss, last.eval_scores.clone())).unwrap_or_default(),
        };
        loss.map(|loss| ("loss".to_owned(), loss)).into_iter().chain(named).collect()
    }
}

pub(crate) struct Run<'a> {
    setup: &'a Setup,
    model: Box<dyn Learner + 'a>,
    engine: Engine,
    /// Rank 0's.
    unread: Unread,
    /// Under LoRA.
    base: Option<Base>,
    checkpoints: Checkpoints<'a>,
    /// What the host had room for at the first checkpoint, whose own copy would count as taken later.
    host_room: Option<u64>,
    has_saved_model: bool,
    /// Rank 0's.
    log: Option<Log>,
    /// Rank 0's. Last, so that the folder stays locked until nothing writes it any more.
    _lock: Option<Lock>,
}

impl<'a> Run<'a> {
    pub fn start(setup: &'a Setup, group: Group) -> Result<Self> {
        let (config, folder, is_first_rank) = (&setup.config, &setup.output, group.rank() == 0);
        // Each process has checked that the folder is free before rank 0 locks it, and looks into it only afterwards.
        group.sum(&[])?;
        let lock = is_first_rank.then(|| output::lock(folder, config.resume)).transpose()?;
        group.sum(&[])?;
        let mut checkpoints = Checkpoints::new(folder, &setup.recipe, config, group.clone());
        let checkpoint = if config.resume { checkpoints.open_newest()? } else { None };
        let build = setup.subject.start(setup, &group)?;
        let mut engine = Engine::new(config.zero.clone(), group.clone())?;
        let model = match &checkpoint {
            Some(checkpoint) => engine.resume(checkpoint, &setup.opened.weights, build)?,
            None => engine.load(&setup.opened.weights, build)?,
        };
        // Now, while the source's files are still what was loaded.
        let (unread, frozen) = (engine.unread()?, engine.frozen_checksums()?);
        let base = config.zero.lora.as_ref().and_then(|_| Base::new(&setup.opened.base_config, frozen));
        if setup.opened.eval_fingerprint.is_some_and(|data| checkpoints.history.go_on_with(data)) && is_first_rank {
            tracing::warn!("the evaluation data has changed, so the search for the best checkpoint starts again");
        }
        group.sum(&[])?;
        let mut log = None;
        if is_first_rank {
            setup.sizes.check_largest_file(folder)?;
            note_another_base(&setup.opened)?;
            checkpoints.tidy()?;
            let start = Point { run: setup.recipe.time, steps: engine.steps_done() };
            log = Some(Log::start(folder, start.steps, output::model::settle(folder, start)?)?);
        }
        let (host_room, has_saved_model) = (None, false);
        Ok(Self { setup, model, engine, unread, base, checkpoints, host_room, has_saved_model, log, _lock: lock })
    }

    pub fn train(mut self, on_step: impl FnMut(&Metrics)) -> Result<Summary> {
        self.steps(on_step).map_err(|failure| self.rescue(failure))
    }

    fn steps(&mut self, mut on_step: impl FnMut(&Metrics)) -> std::result::Result<Summary, Failure> {
        let (config, total, resumed) = (&self.setup.config, self.setup.total_steps, self.engine.steps_done());
        let first = self.evaluate(config.eval_on_start && resumed == 0)?;
        let (first_eval_loss, first_eval_scores) =
            first.map(|first| (Some(first.loss), first.named)).unwrap_or_default();
        let mut summary =
            Summary { first_eval_loss, first_eval_scores, last: None, is_finished: true, steps: resumed, best: None };
        let (profiled, mut health) = (total.min(resumed + PROFILED_STEP), Health::default());
        let mut is_final = resumed >= total || self.checkpoints.history.stops_early(config);
        let mut last_checkpoint = Ok(());
        while !is_final {
            let number = summary.steps + 1;
            let (step, mut metrics) = self.step(number, number == profiled)?;
            self.note(&step, &mut health)?;
            let is_last = number == total;
            // Before the evaluation, whose rows may be longer than any that the memory had to hold so far. A failure
            // waits until the step is on record.
            let saves = is_last && !config.load_best_model_at_end && self.makes_a_model(&health)?;
            let saved = if saves { self.save_model(None, None) } else { self.checkpoints.finish_if_written() };
            let is_due =
                |every: Option<u64>, is_final| every.is_some_and(|every| is_final || number.is_multiple_of(every));
            let scores = self.evaluate(is_last || is_due(config.eval_steps, false));
            if let Some(log) = self.log.as_mut().filter(|_| scores.is_err()) {
                // The step stands, and the evaluation's error is the one to tell.
                _ = log.record(&metrics);
            }
            if let Some(scores) = scores? {
                (metrics.eval_loss, metrics.eval_accuracy) = (Some(scores.loss), scores.accuracy());
                if self.checkpoints.has_trained {
                    self.checkpoints.history.add(number, &scores, config);
                }
                metrics.eval_scores = scores.named;
            }
            let recorded = self.log.as_mut().map_or(Ok(()), |log| log.record(&metrics).map(|()| on_step(&metrics)));
            saved.and(self.engine.group().share_outcome(recorded)).map_err(Failure::Shared)?;
            (summary.last, summary.steps) = (Some(metrics), number);

            is_final = is_last || self.checkpoints.history.stops_early(config);
            // The flag may be set in one process only.
            let stops = !is_final && self.engine.group().max(self.setup.stop.load(Ordering::SeqCst).into())? > 0.0;
            let best = self.checkpoints.history.best(config.best_metric()).filter(|_| config.load_best_model_at_end);
            if is_final && (!self.checkpoints.has_trained || (health.is_broken && best.is_none())) {
                break;
            }
            if stops || is_due(config.save_steps, is_final) || best.is_some_and(|best| best.step == number) {
                match self.save_checkpoint_if_sound() {
                    // The model, which is smaller, may still be saved.
                    Err(Failure::Shared(error)) if is_final => last_checkpoint = Err(error),
                    saved => saved?,
                }
            }
            if stops {
                self.checkpoints.finish().map_err(Failure::Shared)?;
                return Ok(Summary { is_finished: false, ..summary });
            }
        }
        let last_checkpoint = last_checkpoint.and(self.checkpoints.finish());
        let best = self.end(&health)?;
        last_checkpoint.map(|()| Summary { best, ..summary }).map_err(Failure::Shared)
    }

    fn step(&mut self, number: u64, is_profiled: bool) -> std::result::Result<(Step, Metrics), Failure> {
        match self.setup.step(&mut self.engine, &mut *self.model, number, is_profiled) {
            Err(error) if self.model.has_failed_together() => Err(Failure::Shared(error)),
            Err(error) if self.engine.steps_done() < number => Err(Failure::InStep(error)),
            // The engine has ended the step on all ranks, whatever has failed since.
            outcome => self.engine.group().share_outcome(outcome).map_err(Failure::Shared),
        }
    }

    /// Says why a step made no update, if it made none.
    fn note(&mut self, step: &Step, health: &mut Health) -> std::result::Result<(), Failure> {
        health.is_broken = step.loss.map_or(health.is_broken, |loss| !loss.is_finite());
        health.skipped = if step.updated { 0 } else { health.skipped + u64::from(step.targets > 0) };
        // A run without any rate asks for weights that stay, as one that only evaluates does.
        let optimizer = &self.setup.config.zero.optimizer;
        let peak_rates = optimizer.groups.iter().filter_map(|group| group.learning_rate);
        let only_evaluates = peak_rates.chain([optimizer.learning_rate]).all(|rate| rate == 0.0);
        self.checkpoints.has_trained |= step.updated && (step.has_rate || only_evaluates);
        let outgrows_f16 = health.is_broken && self.engine.dtype() == DType::F16;
        if outgrows_f16 && step.number == 1 {
            return Err(Failure::Shared(Error::Msg(format!("the first step failed: {OUTGROWS_F16}"))));
        }
        if self.log.is_some() {
            report_if_skipped(step, outgrows_f16);
        }
        Ok(())
    }

    /// Whether the engine's weights are fit to become the folder's model.
    fn makes_a_model(&mut self, health: &Health) -> Result<bool> {
        let is_trained = self.checkpoints.has_trained && !health.is_broken;
        if !is_trained || self.is_sound()? {
            return Ok(is_trained);
        }
        // They are what the recipe gives, so they are withheld only for the sake of an earlier state.
        let are_all = self.checkpoints.newest.is_none() && self.setup.config.save_steps.is_none();
        if are_all && self.log.is_some() {
            tracing::warn!("the model's loss is not finite after the last update: lower the learning rate");
        }
        Ok(are_all)
    }

    /// Leaves the model in the folder. Returns the step that it is of, if the best was asked for.
    fn end(&mut self, health: &Health) -> std::result::Result<Option<Score>, Failure> {
        if self.has_saved_model {
            return Ok(None);
        }
        let (best, from) = match self.setup.config.load_best_model_at_end && self.checkpoints.has_trained {
            true => self.checkpoints.open_best(self.engine.steps_done()).map_err(Failure::Shared)?,
            false => (None, None),
        };
        if best.is_some() || self.makes_a_model(health)? {
            return self.save_model(best.clone(), from.as_ref()).map(|()| best).map_err(Failure::Shared);
        }
        let reason = match (health.skipped, self.checkpoints.has_trained) {
            (0, true) => "its loss is not finite after the last update. Lower the learning rate".to_owned(),
            (0, false) => "no step updated a weight. Check that the rows have something to learn, that a tensor has a \
                           rate above 0, and that the run outlasts the steps of its warm-up whose rate is 0"
                .to_owned(),
            (count, has_trained) => format!(
                "the gradient was not finite in the last {count} step(s){}. Lower the learning rate, or check the \
                 weights and the data",
                if has_trained { "" } else { ", and no step updated a weight" }
            ),
        };
        Err(Failure::Shared(Error::Msg(format!("the model was not saved: {reason}"))))
    }

    fn evaluate(&mut self, is_due: bool) -> std::result::Result<Option<Scores>, Failure> {
        let scores = if is_due { self.model.evaluate(&self.engine, &self.setup.config) } else { Ok(None) };
        scores.map_err(if self.model.has_failed_together() { Failure::Shared } else { Failure::Own })
    }

    fn is_sound(&mut self) -> Result<bool> {
        self.model.is_sound(&self.engine, &self.setup.config)
    }
}

/// How the steps since the start or the resume have gone.
#[derive(Default)]
struct Health {
    /// Whether the last loss was not finite. A bad gradient alone leaves good weights.
    is_broken: bool,
    /// The last steps in a row whose gradient was not finite.
    skipped: u64,
}

/// To go on training an adapter on another base may well be meant.
fn note_another_base(Opened { adapter, base_config, weights, .. }: &Opened) -> Result<()> {
    if let Some(adapter) = adapter
        && let Some(base) = Base::of_adapter(adapter)?
        && let Some(difference) = base.difference(base_config, weights)?
    {
        tracing::warn!("the base is not the one that {} was trained on: {difference}", adapter.display());
    }
    Ok(())
}

fn report_if_skipped(step: &Step, outgrows_f16: bool) {
    let reason = match step.loss_scale {
        _ if step.updated => return,
        _ if step.targets == 0 => "its rows have nothing to learn",
        _ if outgrows_f16 => OUTGROWS_F16,
        Some(scale) => &format!("its gradient is not finite at a loss scale of {scale}"),
        None => "its gradient is not finite",
    };
    tracing::warn!("step {} made no update: {reason}", step.number);
}
