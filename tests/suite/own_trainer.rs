//! A user's own model and loss in the `Trainer`, against a loop in plain candle.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::sync::atomic::Ordering;

use candle_core::{DType, Device, Module, Result, Tensor, Var};
use candle_nn::{AdamW, Optimizer, ParamsAdamW, VarBuilder};
use candle_zero::{Decay, Group, Lora, Stage, Unit, Weights};
use candle_zero_nn::{Linear, linear_no_bias};
use candle_zero_train::{BestMetric, Export, Monitor, Pass, RowsLoss, Summary, TrainConfig, Trainable, Trainer};
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::support::*;

const CPU: &Device = &Device::Cpu;
/// With a global batch of six, an epoch's last step has two rows.
const ROWS: usize = 14;
const EVAL_ROWS: usize = 8;
const RATE: f64 = 0.03;

struct Net(Unit<Linear>, Linear);

impl Net {
    fn load(vb: VarBuilder) -> Result<Self> {
        Ok(Self(Unit::new(vb.pp("body"), |vb| linear_no_bias(4, 8, vb))?, linear_no_bias(8, 3, vb.pp("head"))?))
    }

    fn forward(&self, x: &Tensor, dropout: f32) -> Result<Tensor> {
        self.1.forward(&candle_zero_nn::ops::dropout(&self.0.forward(x)?.tanh()?, dropout)?)
    }
}

fn wave(places: impl Iterator<Item = usize>, width: usize) -> Result<Tensor> {
    Tensor::from_iter(places.map(|at| ((at * at) as f32 * 0.7).cos() * 0.5), CPU)?.reshape(((), width))
}

fn points(rows: &[usize]) -> Result<Tensor> {
    wave(rows.iter().flat_map(|row| row * 4..row * 4 + 4), 4)
}

fn start() -> Tensors {
    [("body.weight", wave(200..232, 4)), ("head.weight", wave(300..324, 8))]
        .map(|(name, tensor)| (name.to_owned(), tensor.unwrap()))
        .into()
}

#[derive(Clone, Default)]
struct Toy {
    /// Each row must find itself among the global batch, and not its class.
    compares_rows: bool,
    /// Dropout, and noise from the rows' keys.
    is_random: bool,
    lacks_eval_rows: bool,
    /// What the second score is given as.
    score: Option<&'static str>,
    file: Option<&'static str>,
    weights: Option<PathBuf>,
    inputs: Vec<PathBuf>,
    fingerprint: u64,
}

impl Toy {
    /// The summed loss, and how many rows are right.
    fn judge(
        &self,
        x: &Tensor,
        y: &Tensor,
        first: usize,
        gather: impl Fn(&Tensor) -> Result<Tensor>,
    ) -> Result<(Tensor, f64)> {
        let rows = x.dim(0)?;
        let (logits, targets) = match self.compares_rows {
            true => (y.matmul(&gather(&y.sin()?)?.t()?)?, Tensor::arange(first as u32, (first + rows) as u32, CPU)?),
            false => (y.clone(), x.narrow(1, 0, 3)?.argmax(1)?),
        };
        let right = logits.argmax(1)?.eq(&targets)?.sum_all()?.to_scalar::<u8>()?;
        Ok(((candle_nn::loss::cross_entropy(&logits, &targets)? * rows as f64)?, right.into()))
    }
}

impl Trainable for Toy {
    type Model = Net;
    const SCORES: &[&str] = &["accuracy", "row"];

    fn weights(&self) -> Result<Weights> {
        self.weights.as_ref().map_or_else(|| Ok(Weights::from_tensors(start())), |file| Weights::open(&[file]))
    }

    fn build(&self, vb: VarBuilder<'static>) -> Result<Net> {
        Net::load(vb)
    }

    fn rows(&self) -> usize {
        ROWS
    }

    fn eval_rows(&self) -> usize {
        if self.lacks_eval_rows { 0 } else { EVAL_ROWS }
    }

    fn loss(&self, net: &mut Net, pass: &Pass) -> Result<RowsLoss> {
        let (rows, share) = (pass.rows(), if self.is_random && pass.is_training() { 0.25 } else { 0.0 });
        let noise = Tensor::from_iter(rows.iter().map(|&row| (pass.key(row) % 100) as f32 / 100.0 * share), CPU)?;
        let x = points(rows)?.broadcast_add(&noise.unsqueeze(1)?)?;
        let (sum, right) = self.judge(&x, &net.forward(&x, share)?, pass.first(), |own| pass.all_gather(own))?;
        let loss = RowsLoss::new(sum, rows.len()).with_score("accuracy", right, rows.len());
        Ok(loss.with_score(self.score.unwrap_or("row"), rows.iter().sum::<usize>() as f64, rows.len()))
    }

    fn files(&self) -> Result<BTreeMap<String, Vec<u8>>> {
        let files =
            [("config.json", r#"{"width": 8}"#), ("more/classes.txt", "a b c"), (self.file.unwrap_or("card.md"), "")];
        Ok(files.map(|(path, text)| (path.to_owned(), text.into())).into())
    }

    fn inputs(&self) -> Vec<PathBuf> {
        self.inputs.clone()
    }

    fn fingerprint(&self) -> u64 {
        self.fingerprint
    }
}

/// Six steps of six rows.
fn config(output: &Path, ranks: usize, batch_size: usize) -> TrainConfig {
    let mut config = TrainConfig::for_own_model("toy", output);
    (config.ranks, config.batch_size, config.accumulation) = (ranks, batch_size, 6 / ranks / batch_size);
    (config.epochs, config.decay) = (2.0, Decay::Constant);
    (config.zero.optimizer.learning_rate, config.zero.max_grad_norm) = (RATE, None);
    config
}

/// Stops after step `stop`, if there is one.
fn train_until(config: TrainConfig, toy: &Toy, stop: u64) -> Result<Summary> {
    let trainer = Trainer::for_own_model(config, toy.clone())?;
    let mut summaries = Group::threads(trainer.config().ranks, |group| {
        let mut monitor = Monitor::new(&trainer, Default::default());
        trainer.run(group, |metrics| {
            monitor.record(metrics);
            trainer.stop_flag().store(metrics.step == stop, Ordering::SeqCst);
        })
    })?;
    Ok(summaries.remove(0))
}

fn train(config: TrainConfig, toy: &Toy) -> Result<Summary> {
    train_until(config, toy, 0)
}

fn model_in(folder: &Path) -> Tensors {
    read_tensors(folder.join("model.safetensors"))
}

#[track_caller]
fn assert_refused(config: TrainConfig, toy: &Toy, words: &str) {
    let message = train(config, toy).unwrap_err().to_string();
    assert!(message.contains(words), "{message}");
}

/// The lines of the metrics, with an evaluation after each step, and the last weights.
fn plain(toy: &Toy) -> Result<(Vec<Value>, Tensors)> {
    let vars: Vec<_> = start().into_iter().map(|(name, tensor)| (name, Var::from_tensor(&tensor).unwrap())).collect();
    let tensors: Tensors = vars.iter().map(|(name, var)| (name.clone(), var.as_tensor().clone())).collect();
    let settings = ParamsAdamW { lr: RATE, weight_decay: 0.0, ..Default::default() };
    let mut optimizer = AdamW::new(vars.into_iter().map(|(_, var)| var).collect(), settings)?;
    let judge = |rows: &[usize]| {
        let x = points(rows)?;
        let y = x.matmul(&tensors["body.weight"].t()?)?.tanh()?.matmul(&tensors["head.weight"].t()?)?;
        toy.judge(&x, &y, 0, |all| Ok(all.clone()))
    };
    let (rows, mut lines): (Vec<usize>, _) = ((0..ROWS + EVAL_ROWS).collect(), Vec::new());
    for batch in rows[..ROWS].chunks(6).cycle().take(6) {
        let loss = (judge(batch)?.0 / batch.len() as f64)?;
        let (before, mut sum, mut right) = (loss.to_scalar::<f32>()?, 0.0, 0.0);
        optimizer.backward_step(&loss)?;
        for batch in rows[ROWS..].chunks(6) {
            let judged = judge(batch)?;
            (sum, right) = (sum + f64::from(judged.0.to_scalar::<f32>()?), right + judged.1);
        }
        let count = EVAL_ROWS as f64;
        lines.push(
            json!({ "loss": before, "eval_loss": sum / count, "eval_accuracy": right / count, "eval_row": 17.5 }),
        );
    }
    Ok((lines, tensors))
}

#[track_caller]
fn assert_lines(folder: &Path, expected: &[Value], what: &str) {
    let lines = read_lines(folder.join("metrics.jsonl"));
    assert_eq!(lines.len(), expected.len(), "{what}");
    for (line, expected) in lines.iter().zip(expected) {
        for field in ["loss", "eval_loss", "eval_accuracy", "eval_row"] {
            let [actual, expected] = [line, expected].map(|line| line[field].as_f64().unwrap());
            assert_close(actual, expected, 2e-5, &format!("{what}: {field} of step {}", line["step"]));
        }
    }
}

#[test]
fn losses_scores_and_weights_are_those_of_a_plain_loop_on_any_layout() -> Result<()> {
    for (compares_rows, layouts) in [(false, [(1, 2), (2, 1), (3, 2)]), (true, [(1, 6), (2, 3), (3, 2)])] {
        let toy = Toy { compares_rows, ..Toy::default() };
        let (lines, weights) = plain(&toy)?;
        for (ranks, batch_size) in layouts {
            let (output, what) = (TempDir::new()?, format!("{ranks} ranks, comparing rows: {compares_rows}"));
            let mut config = config(output.path(), ranks, batch_size);
            (config.shuffle, config.eval_steps, config.eval_on_start) = (false, Some(1), true);
            assert_eq!(train(config, &toy)?.first_eval_scores["row"], 17.5);
            assert_lines(output.path(), &lines, &what);
            assert_weights(&model_in(output.path()), &weights, &start(), &what);
            let report = fs::read_to_string(output.path().join("report.html"))?;
            assert!(report.contains("last evaluation row</dt><dd>17.5") && report.contains("Targets a second"));
        }
    }
    Ok(())
}

#[test]
fn a_stopped_run_resumes_under_another_layout_and_only_on_the_same_rows() -> Result<()> {
    let (toy, whole, broken) = (Toy { is_random: true, ..Toy::default() }, TempDir::new()?, TempDir::new()?);
    let config = |output: &TempDir, ranks, batch_size, stage| {
        let mut config = config(output.path(), ranks, batch_size);
        (config.resume, config.eval_steps, config.decay, config.zero.stage) = (true, Some(1), Decay::Linear, stage);
        config
    };
    train(config(&whole, 1, 6, Stage::Replicated), &toy)?;
    assert!(!train_until(config(&broken, 2, 1, Stage::Weights), &toy, 2)?.is_finished);
    assert_refused(config(&broken, 3, 2, Stage::Weights), &Toy { fingerprint: 1, ..toy.clone() }, "the dataset");
    assert!(train(config(&broken, 3, 2, Stage::Optimizer), &toy)?.is_finished);
    assert_lines(broken.path(), &read_lines(whole.path().join("metrics.jsonl")), "resumed");
    assert_weights(&model_in(broken.path()), &model_in(whole.path()), &start(), "resumed");
    Ok(())
}

#[test]
fn the_best_model_is_that_of_its_checkpoint_whose_export_has_the_files() -> Result<()> {
    let (toy, output, exported) = (Toy::default(), TempDir::new()?, TempDir::new()?);
    let accuracies: Vec<f64> = plain(&toy)?.0.iter().map(|line| line["eval_accuracy"].as_f64().unwrap()).collect();
    let highest = accuracies.iter().copied().fold(0.0, f64::max);
    let best = 1 + accuracies.iter().position(|&accuracy| accuracy == highest).unwrap();
    assert!(best < accuracies.len(), "{accuracies:?}");
    let mut config = config(output.path(), 2, 3);
    (config.shuffle, config.eval_steps, config.load_best_model_at_end) = (false, Some(1), true);
    config.metric_for_best_model = Some(BestMetric::Accuracy);
    assert_eq!(train(config, &toy)?.best.unwrap().step, best as u64);

    Export::new(&output.path().join(format!("checkpoint-{best}")), None, false, exported.path())?.write(None)?;
    assert_identical(&model_in(output.path()), &model_in(exported.path()), "the best model");
    for folder in [output.path(), exported.path()] {
        assert_eq!(read_json(folder.join("config.json")), json!({ "width": 8 }));
        assert_eq!(fs::read_to_string(folder.join("more/classes.txt"))?, "a b c");
    }
    Ok(())
}

#[test]
fn an_adapter_is_saved_and_exported_without_its_base() -> Result<()> {
    let folder = TempDir::new()?;
    let [base, output, exported] = ["base.safetensors", "output", "exported"].map(|name| folder.path().join(name));
    candle_core::safetensors::save(&start(), &base)?;
    let mut config = config(&output, 2, 3);
    (config.zero.lora, config.save_steps) = (Some(Lora::new(2, &["body"])), Some(6));
    train(config, &Toy { weights: Some(base), ..Toy::default() })?;
    let checkpoint = output.join("checkpoint-6");
    assert!(
        Export::new(&checkpoint, None, true, &exported).is_err_and(|error| error.to_string().contains("Lora::merge"))
    );
    Export::new(&checkpoint, None, false, &exported)?.write(Some(DType::F32))?;
    let [saved, again] = [&output, &exported].map(|folder| read_tensors(folder.join("adapter_model.safetensors")));
    assert!(saved.len() == 2 && saved.values().all(|matrix| norm(matrix) > 0.0));
    assert_identical(&again, &saved, "the adapter");
    assert!(exported.join("more/classes.txt").exists() && !exported.join("config.json").exists());
    Ok(())
}

#[test]
fn the_models_own_files_are_replaced_only_while_they_are_as_written() -> Result<()> {
    let (toy, output) = (Toy::default(), TempDir::new()?);
    let config = |steps| {
        let mut config = config(output.path(), 1, 6);
        (config.max_steps, config.save_steps, config.resume) = (Some(steps), Some(10), true);
        config
    };
    let card = output.path().join("card.md");
    fs::write(&card, "mine")?;
    assert_refused(config(1), &toy, "it has card.md");
    fs::remove_file(&card)?;
    train(config(1), &toy)?;
    train(config(2), &toy)?;
    assert!(!names_in(output.path()).iter().any(|name| name.starts_with("earlier")));

    let second = model_in(output.path());
    fs::write(&card, "mine")?;
    assert_refused(config(3), &Toy { inputs: vec![card], ..toy.clone() }, "part of what this command reads");
    let weights = Some(output.path().join("model.safetensors"));
    assert_refused(config(3), &Toy { weights, ..toy.clone() }, "part of what this command reads");
    train(config(3), &toy)?;
    let earlier = output.path().join("earlier-model");
    assert_eq!(names_in(&earlier), ["card.md", "config.json", "model.safetensors", "more"]);
    assert_eq!(fs::read_to_string(earlier.join("card.md"))?, "mine");
    assert_identical(&model_in(&earlier), &second, "the earlier model");
    Ok(())
}

#[test]
fn what_cannot_act_is_refused_before_any_update() -> Result<()> {
    type Change = fn(&mut TrainConfig);
    let output = TempDir::new()?;
    let changes: [(&str, Change); 11] = [
        ("`data`", |config| config.data = vec!["rows.jsonl".into()]),
        ("`data_options`", |config| config.data_options.max_length = Some(8)),
        ("`packing`", |config| config.packing = true),
        ("`eval_data`", |config| config.eval_data = vec!["rows.jsonl".into()]),
        ("`eval_share`", |config| config.eval_share = Some(0.1)),
        ("`model_options`", |config| config.model_options.dropout = Some(0.1)),
        ("`additions`", |config| config.additions.lora.rank = Some(2)),
        ("`from_scratch`", |config| config.from_scratch = true),
        ("cannot run in tiles", |config| config.zero.tile_tokens = Some(2)),
        ("cannot partition", |config| config.zero.sequence_parallel = 2),
        ("cannot fit", |config| config.zero.memory_limit = Some(1)),
    ];
    for (words, change) in changes {
        let mut config = config(output.path(), 2, 3);
        change(&mut config);
        assert_refused(config, &Toy::default(), words);
    }
    for file in ["../outside", "/outside", "", ".candle-zero/lock", "metrics.jsonl", "Model.safetensors", "more"] {
        let toy = Toy { file: Some(file), ..Toy::default() };
        assert_refused(config(output.path(), 1, 6), &toy, &format!("the model's file `{file}`"));
    }
    let mut evaluating = config(output.path(), 1, 6);
    evaluating.eval_on_start = true;
    assert_refused(evaluating.clone(), &Toy { lacks_eval_rows: true, ..Toy::default() }, "`eval_on_start`");
    assert_eq!(names_in(output.path()), [""; 0]);

    for (score, words) in [("other", "`other`, which is not among"), ("accuracy", "towards the score `row`")] {
        assert_refused(evaluating.clone(), &Toy { score: Some(score), ..Toy::default() }, words);
    }
    assert_refused(config(output.path(), 2, 1), &Toy { compares_rows: true, ..Toy::default() }, "accumulation");
    Ok(())
}
