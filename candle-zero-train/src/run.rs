//! The training loop of one rank: where it starts, what follows each step, and how it ends.

use std::sync::atomic::Ordering;

use candle_core::{DType, Result, bail};
use candle_zero::{Engine, Group, Step};
use candle_zero_models::Model;

use crate::checkpoints::Checkpoints;
use crate::output::Output;
use crate::{Evaluation, Metrics, Trainer, evaluate};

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
    /// The last step; `None` if a checkpoint had all of them behind it.
    pub last: Option<Metrics>,
    /// False if [`Trainer::stop_flag`] ended the run early, with a checkpoint in place of the model.
    pub is_finished: bool,
}

pub(crate) struct Run<'a> {
    trainer: &'a Trainer,
    model: Model,
    engine: Engine,
    /// The steps of the checkpoint that it went on from.
    resumed_steps: u64,
    checkpoints: Checkpoints<'a>,
    /// What the host had room for at the first checkpoint, whose own copy would count as taken later.
    host_room: Option<u64>,
    /// Rank 0's. Last, so that the folder stays locked until nothing writes it any more.
    output: Option<Output>,
}

impl<'a> Run<'a> {
    pub fn start(trainer: &'a Trainer, group: Group) -> Result<Self> {
        let config = trainer.config();
        // Each process has checked that the folder is free before rank 0 locks it, and looks into it only afterwards.
        group.sum(&[])?;
        let mut output = (group.rank() == 0).then(|| Output::lock(&config.output_dir, config.resume)).transpose()?;
        group.sum(&[])?;
        let mut checkpoints =
            Checkpoints::new(&config.output_dir, &trainer.recipe, config.save_total_limit, group.clone());
        let checkpoint = if config.resume { checkpoints.open_newest()? } else { None };
        let mut engine = Engine::new(config.zero.clone(), group)?;
        let build = |vb| trainer.planner().spec().build(vb);
        let model = match &checkpoint {
            Some(checkpoint) => engine.resume(checkpoint, &trainer.weights, build)?,
            None => engine.load(&trainer.weights, build)?,
        };
        let resumed_steps = checkpoint.map_or(0, |checkpoint| checkpoint.steps());
        checkpoints.tidy()?;
        output.iter_mut().try_for_each(|output| output.rewind(resumed_steps))?;
        Ok(Self { trainer, model, engine, resumed_steps, checkpoints, host_room: None, output })
    }

    pub fn train(mut self, on_step: impl FnMut(&Metrics)) -> Result<Summary> {
        let summary = self.steps(on_step);
        // A failure is no reason to lose the checkpoint that is being written, but several ranks are out of step then.
        let saved = if summary.is_ok() || self.engine.group().size() == 1 { self.checkpoints.finish() } else { Ok(()) };
        let summary = summary.and_then(|summary| saved.map(|()| summary))?;
        self.output.iter().filter(|_| summary.is_finished).try_for_each(Output::mark_finished)?;
        Ok(summary)
    }

    fn steps(&mut self, mut on_step: impl FnMut(&Metrics)) -> Result<Summary> {
        let (config, total) = (self.trainer.config(), self.trainer.total_steps());
        let first_eval_loss = self.evaluate(config.eval_on_start && self.resumed_steps == 0)?.map(|first| first.loss);
        let mut summary = Summary { first_eval_loss, last: None, is_finished: true };
        if self.resumed_steps >= total {
            return self.save_model().map(|()| summary);
        }
        let (profiled, mut skipped) = (total.min(self.resumed_steps + PROFILED_STEP), 0);
        for number in self.resumed_steps + 1..=total {
            let (step, mut metrics) = self.trainer.step(&mut self.engine, &self.model, number, number == profiled)?;
            self.checkpoints.finish_if_written()?;
            // One bad gradient at the end leaves good weights; a loss that is not finite does not.
            let is_broken = step.loss.is_some_and(|loss| !loss.is_finite());
            let outgrows_f16 = is_broken && self.engine.dtype() == DType::F16;
            if outgrows_f16 && number == 1 {
                bail!("the first step failed: {OUTGROWS_F16}");
            }
            if self.output.is_some() {
                report_if_skipped(&step, outgrows_f16);
            }
            skipped = if step.updated { 0 } else { skipped + u64::from(step.targets > 0) };
            let is_last = number == total;
            let has_diverged = is_last && (is_broken || skipped == number);
            if is_last {
                self.checkpoints.finish()?;
            }
            if is_last && !has_diverged {
                // Before the evaluation, whose rows may be longer than any that the memory had to hold so far.
                self.save_model()?;
            }
            let is_due = |every: Option<u64>| every.is_some_and(|every| is_last || number.is_multiple_of(every));
            if let Some(Evaluation { loss, accuracy }) = self.evaluate(is_last || is_due(config.eval_steps))? {
                (metrics.eval_loss, metrics.eval_accuracy) = (Some(loss), accuracy);
            }
            if let Some(output) = &mut self.output {
                output.record(&metrics)?;
                on_step(&metrics);
            }
            if has_diverged {
                bail!(
                    "the model was not saved: the gradient was not finite in the last {skipped} step(s). Lower the \
                     learning rate, or check the weights"
                );
            }
            summary.last = Some(metrics);
            // The flag may be set in one process only.
            let stops =
                !is_last && self.engine.group().max(self.trainer.stop_flag().load(Ordering::SeqCst).into())? > 0.0;
            if stops || is_due(config.save_steps) {
                self.save_checkpoint(number, is_broken)?;
            }
            if stops {
                return Ok(Summary { is_finished: false, ..summary });
            }
        }
        Ok(summary)
    }

    fn evaluate(&self, is_due: bool) -> Result<Option<Evaluation>> {
        let data = self.trainer.eval_data.as_ref().filter(|_| is_due);
        data.map(|data| evaluate(&self.engine, &self.model, data, self.trainer.config().batch_size)).transpose()
    }

    fn save_dtype(&self) -> DType {
        self.trainer.config().save_dtype.unwrap_or(self.engine.dtype())
    }

    fn save_checkpoint(&mut self, number: u64, is_broken: bool) -> Result<()> {
        if is_broken {
            if self.output.is_some() {
                tracing::warn!(
                    "step {number} gets no checkpoint, which could push out a good one: its loss is not finite"
                );
            }
            return Ok(());
        }
        self.output.iter().try_for_each(Output::sync_metrics)?;
        let (trainer, dtype) = (self.trainer, self.save_dtype());
        let room = *self.host_room.get_or_insert_with(|| trainer.host_room());
        self.checkpoints.save(&self.engine, number, room, |to| trainer.write_model_files(dtype, to))
    }

    fn save_model(&self) -> Result<()> {
        let (folder, dtype) = (&self.trainer.config().output_dir, self.save_dtype());
        self.output.iter().try_for_each(Output::make_way_for_model)?;
        self.engine.save(folder, dtype)?;
        self.output.iter().try_for_each(|_| self.trainer.write_model_files(dtype, folder))
    }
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
