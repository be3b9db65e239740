//! Runs a [`Trainable`] in the training loop.

use std::ops::Range;
use std::sync::Arc;

use candle_core::{DType, Result, bail};
use candle_nn::VarBuilder;
use candle_zero::{Blueprint, Engine, Step, Weights};
use candle_zero_kernels::mix;
use candle_zero_kernels::profile::{self, Kind};

use super::{Learner, Pass, RowsLoss, Scores, Subject, TRIES, Trainable};
use crate::order::{Row, Rows};
use crate::output::{Folder, ModelFiles};
use crate::setup::{Opened, Outset, Setup};
use crate::{BestMetric, Planner, TrainConfig};

/// What the metrics call such a model's implementation.
pub(crate) const OWN: &str = "own";
/// Shuffling counts up to the next power of four.
const MAX_ROWS: usize = usize::MAX / 4;

pub(crate) fn open<T: Trainable>(mut config: TrainConfig, own: Arc<T>) -> Result<Setup> {
    let (rows, eval_rows) = (own.rows(), own.eval_rows());
    if rows == 0 || rows.saturating_add(eval_rows) > MAX_ROWS {
        bail!("a run cannot have {rows} rows to train on and {eval_rows} to evaluate on");
    }
    check_settings(&config, eval_rows)?;
    check_scores(T::SCORES, &config)?;
    config.has_eval_rows = eval_rows > 0;
    if config.zero.lora.is_some() {
        config.save_dtype.get_or_insert(DType::F32);
    }
    let (weights, files) = (own.weights()?, ModelFiles::of_own_model(own.files()?)?);
    let mut output = Folder::new(&config.output_dir);
    output.add_inputs(weights.files());
    output.add_data(own.inputs());
    output.add_model_files(&files);
    let outset = Outset::new(config, output)?;
    let Outset { config, limits, .. } = &outset;
    let (blueprint, _) = Blueprint::of(&config.zero, &weights, |vb| own.build(vb))?;
    let opened = Opened {
        weights,
        rows: Rows::unpacked(rows),
        units_a_row: 1,
        samples: rows,
        fingerprint: own.fingerprint(),
        eval_fingerprint: config.has_eval_rows.then(|| mix(own.fingerprint(), eval_rows as u64)),
        base_config: files.config().clone(),
        files: files.with_lora(blueprint.lora()),
        adapter: None,
        planner: Planner::of_state(blueprint, config.on_gpu, config.ranks, *limits),
    };
    outset.finish(own, opened)
}

/// Fails if a setting cannot act.
fn check_settings(config: &TrainConfig, eval_rows: usize) -> Result<()> {
    const ROWS: &str = "its rows come from `Trainable::loss`";
    const EVALUATION: &str = "it is evaluated on the rows that `Trainable::eval_rows` counts";
    let without_rows = |name, is_set| (name, is_set && eval_rows == 0, "`Trainable::eval_rows` gives no rows");
    let settings = [
        ("data", !config.data.is_empty(), "name the files that its rows come from in `Trainable::inputs`"),
        ("data_options", config.data_options != Default::default(), ROWS),
        ("packing", config.packing, ROWS),
        ("eval_data", !config.eval_data.is_empty(), EVALUATION),
        ("eval_share", config.eval_share.is_some(), EVALUATION),
        ("model_options", config.model_options != Default::default(), "`Trainable::build` decides what it is"),
        ("regularization", config.regularization != Default::default(), "`Trainable::loss` is its objective"),
        ("predict_with_generate", config.predict_with_generate || config.generation_max_length.is_some(), EVALUATION),
        ("additions", config.additions != Default::default(), "for LoRA, set `zero.lora`"),
        (
            "alignment",
            config.alignment.objective != Default::default() || config.alignment.own_loss.is_some(),
            "`Trainable::loss` is its objective",
        ),
        ("from_scratch", config.from_scratch, "let `Trainable::weights` give `Weights::random()`"),
        without_rows("eval_steps", config.eval_steps.is_some()),
        without_rows("eval_on_start", config.eval_on_start),
        without_rows("load_best_model_at_end", config.load_best_model_at_end),
        without_rows("metric_for_best_model", config.metric_for_best_model.is_some()),
        without_rows("early_stopping_patience", config.early_stopping_patience.is_some()),
    ];
    match settings.into_iter().find(|(_, is_idle, _)| *is_idle) {
        Some((name, _, reason)) => bail!("`{name}` cannot act on this model of your own: {reason}"),
        None => Ok(()),
    }
}

fn check_scores(names: &[&str], config: &TrainConfig) -> Result<()> {
    if let Some(at) = (0..names.len()).find(|&at| names[at] == "loss" || names[..at].contains(&names[at])) {
        bail!("`Trainable::SCORES` would give the metrics a second `eval_{}`", names[at]);
    }
    if config.best_metric() != BestMetric::Loss && !names.contains(&config.best_metric().name()) {
        bail!("`metric_for_best_model` is the {}, which is not among `Trainable::SCORES`", config.best_metric().name());
    }
    Ok(())
}

impl<T: Trainable> Subject for T {
    fn implementation_name(&self) -> &'static str {
        OWN
    }

    fn learner(&self, vb: VarBuilder<'static>) -> Result<Box<dyn Learner + '_>> {
        Ok(Box::new(Loaded { own: self, model: self.build(vb)? }))
    }

    fn source(&self) -> Result<Weights> {
        self.weights()
    }

    fn tokens(&self, _: &[Row], step: &Step) -> u64 {
        step.targets
    }
}

struct Loaded<'a, T: Trainable> {
    own: &'a T,
    model: T::Model,
}

impl<T: Trainable> Loaded<'_, T> {
    /// The means of the loss and then of each score over `rows`, with `None` for one that has no count.
    fn means(&mut self, engine: &Engine, config: &TrainConfig, rows: Range<usize>) -> Result<Vec<Option<f64>>> {
        let mut totals = vec![[0.0; 2]; 1 + T::SCORES.len()];
        // In global batches, so that a loss which compares rows meets the same ones on any layout.
        for first in rows.clone().step_by(config.global_batch()) {
            let rows: Vec<usize> = (first..rows.end).take(config.global_batch()).collect();
            for batch in engine.micro_batches(&rows, config.batch_size) {
                let forward = || self.own.loss(&mut self.model, &Pass::new(engine, &batch, None));
                let RowsLoss { sum, count, scores } = engine.no_grad(forward)?;
                if sum.elem_count() != 1 {
                    bail!("the loss must be one number, but has shape {:?}: sum it", sum.dims());
                }
                let mut add = |at: usize, sum: f64, count: usize| {
                    if batch.count(count) > 0 {
                        totals[at][0] += sum;
                        totals[at][1] += if batch.is_repeat() { 0.0 } else { count as f64 };
                    }
                };
                add(0, sum.flatten_all()?.to_dtype(DType::F32)?.to_vec1::<f32>()?[0].into(), count);
                for (name, sum, count) in scores {
                    let Some(at) = T::SCORES.iter().position(|known| *known == name) else {
                        bail!("the loss has the score `{name}`, which is not among `Trainable::SCORES`")
                    };
                    add(1 + at, sum, count);
                }
            }
        }
        let totals = engine.group().sum(totals.as_flattened())?;
        Ok(totals.chunks(2).map(|total| (total[1] > 0.0).then(|| total[0] / total[1])).collect())
    }
}

impl<T: Trainable> Learner for Loaded<'_, T> {
    fn step(&mut self, engine: &mut Engine, config: &TrainConfig, rows: &[Row], key: u64) -> Result<Step> {
        let mut batches = engine.micro_batches(&rows.concat(), config.batch_size).into_iter().peekable();
        while let Some(batch) = batches.next() {
            let span = profile::span(Kind::Phase, "forward");
            let loss = self.own.loss(&mut self.model, &Pass::new(engine, &batch, Some(key)))?;
            drop(span);
            if batches.peek().is_none() {
                return engine.backward_step(&loss.sum, batch.count(loss.count));
            }
            engine.backward(&loss.sum, batch.count(loss.count))?;
        }
        bail!("a step needs at least one row")
    }

    fn evaluate(&mut self, engine: &Engine, config: &TrainConfig) -> Result<Option<Scores>> {
        let rows = self.own.rows()..self.own.rows() + self.own.eval_rows();
        if rows.is_empty() {
            return Ok(None);
        }
        let mut means = engine.without_fp8(|| self.means(engine, config, rows))?.into_iter();
        let Some(loss) = means.next().flatten() else { bail!("the loss of the evaluation rows has no targets") };
        let named = T::SCORES.iter().zip(means).map(|(name, mean)| match mean {
            Some(mean) => Ok((name.to_string(), mean)),
            None => bail!("no evaluation row has counted towards the score `{name}`: add it with `with_score`"),
        });
        Ok(Some(Scores { loss, named: named.collect::<Result<_>>()? }))
    }

    fn is_sound(&mut self, engine: &Engine, config: &TrainConfig) -> Result<bool> {
        // Whole batches, since a loss that compares rows may have no value for one row.
        let (rows, mut has_failed) = (self.own.rows(), false);
        let len = config.global_batch().min(rows);
        for first in (0..=rows - len).step_by(rows.div_ceil(TRIES).max(len)) {
            match self.means(engine, config, first..first + len)?[0] {
                Some(loss) if loss.is_finite() => return Ok(true),
                loss => has_failed |= loss.is_some(),
            }
        }
        Ok(!has_failed)
    }
}
