//! A user's own modules in a user's own loop, against plain candle on one rank.

use std::collections::HashMap;
use std::time::Duration;

use candle_core::{DType, Device, Module, Result, Tensor, Var};
use candle_nn::{Linear, Optimizer, VarBuilder};
use candle_zero::{Engine, Group, Stage, Step, Unit, Weights, ZeroConfig};

use crate::support::*;

const WIDTH: usize = 5;

/// Has tensors of 0, 1 and 57 elements, two inputs and two outputs.
struct Mixer {
    up: Linear,
    down: Linear,
    gain: Tensor,
    odd: Tensor,
    nothing: Tensor,
}

impl Mixer {
    fn load(vb: VarBuilder) -> Result<Self> {
        let (up, down) =
            (candle_nn::linear(WIDTH, 7, vb.pp("up"))?, candle_nn::linear_no_bias(7, WIDTH, vb.pp("down"))?);
        Ok(Self { up, down, gain: vb.get(1, "gain")?, odd: vb.get(57, "odd")?, nothing: vb.get(0, "nothing")? })
    }

    fn forward(&self, inputs: &[Tensor]) -> Result<Vec<Tensor>> {
        let (x, side) = (&inputs[0], &inputs[1]);
        let mixed = self.down.forward(&self.up.forward(&(x + side)?)?.tanh()?)?;
        let shift = (self.odd.sqr()?.mean_all()? + self.nothing.sum_all()?)?;
        Ok(vec![(x + mixed.broadcast_mul(&self.gain)?)?.broadcast_add(&shift)?, (side * mixed.cos()?)?])
    }
}

/// Its table is both embedding and head, outside any unit.
struct Net {
    table: Tensor,
    blocks: Vec<Unit<Mixer>>,
}

impl Net {
    fn load(vb: VarBuilder) -> Result<Self> {
        let blocks = (0..3).map(|index| Unit::new(vb.pp("blocks").pp(index), Mixer::load)).collect::<Result<_>>()?;
        Ok(Self { table: vb.get((11, WIDTH), "table")?, blocks })
    }

    /// The summed loss of predicting each token of each row from the one before it, and the number of those tokens.
    fn loss_sum(&self, rows: &[Vec<u32>], skipped_block: Option<usize>) -> Result<(Tensor, usize)> {
        let pairs = || rows.iter().flat_map(|row| row.windows(2));
        let [inputs, targets] = [0, 1].map(|at| Tensor::from_iter(pairs().map(|pair| pair[at]), &Device::Cpu));
        let x = self.table.index_select(&inputs?, 0)?;
        let mut state = vec![x.clone(), x.sin()?];
        for (_, block) in self.blocks.iter().enumerate().filter(|(index, _)| Some(*index) != skipped_block) {
            state = block.run(&[&state[0], &state[1]], Mixer::forward)?;
        }
        // The last block's second output is not used.
        let mean = candle_nn::loss::cross_entropy(&state[0].matmul(&self.table.t()?)?, &targets?)?;
        Ok(((mean * pairs().count() as f64)?, pairs().count()))
    }
}

fn start() -> Tensors {
    let parts = [("up.weight", vec![7, WIDTH]), ("up.bias", vec![7]), ("down.weight", vec![WIDTH, 7])];
    let parts = parts.into_iter().chain([("gain", vec![1]), ("odd", vec![57]), ("nothing", vec![0])]);
    let shapes =
        (0..3).flat_map(|block| parts.clone().map(move |(name, shape)| (format!("blocks.{block}.{name}"), shape)));
    let tensor = |(seed, (name, shape)): (usize, (String, Vec<usize>))| {
        let values = (0..shape.iter().product()).map(|at: usize| 0.6 * ((at * at + 17 * seed + 1) as f32).sin());
        (name, Tensor::from_iter(values, &Device::Cpu).unwrap().reshape(shape).unwrap())
    };
    shapes.chain([("table".to_owned(), vec![11, WIDTH])]).enumerate().map(tensor).collect()
}

/// Rows with these numbers of targets.
fn rows(targets: &[u32]) -> Vec<Vec<u32>> {
    (0..).zip(targets).map(|(row, &count)| (0..=count).map(|at| (at * at + 3 * row) % 11).collect()).collect()
}

struct Outcome {
    /// Each step's loss and gradient norm.
    steps: Vec<(f64, f64)>,
    first_gradients: Tensors,
    weights: Tensors,
}

const STEPS: usize = 20;
const CLIP: f64 = 0.01;

fn config(stage: Stage) -> ZeroConfig {
    let mut config = ZeroConfig::new(stage);
    config.optimizer.learning_rate = 1e-2;
    config.max_grad_norm = Some(CLIP);
    config.allow_unused = vec!["nothing".to_owned()];
    config
}

/// With no engine: candle's backward and candle-nn's AdamW on the whole batch.
fn plain_candle(rows: &[Vec<u32>]) -> Result<Outcome> {
    let vars: HashMap<String, Var> =
        start().into_iter().map(|(name, t)| (name, Var::from_tensor(&t).unwrap())).collect();
    let tensors: Tensors = vars.iter().map(|(name, var)| (name.clone(), var.as_tensor().clone())).collect();
    let net = Net::load(VarBuilder::from_tensors(tensors.clone(), DType::F32, &Device::Cpu))?;
    let settings = candle_nn::ParamsAdamW { lr: 1e-2, weight_decay: 0.0, ..Default::default() };
    let mut optimizer =
        candle_nn::AdamW::new(vars.into_values().filter(|var| var.elem_count() > 0).collect(), settings)?;
    let (mut steps, mut first_gradients) = (Vec::new(), None);
    for _ in 0..STEPS {
        let (sum, targets) = net.loss_sum(rows, None)?;
        let loss = (sum / targets as f64)?;
        let mut grads = loss.backward()?;
        let named: Tensors =
            tensors.iter().map(|(name, var)| (name.clone(), grads.get(var).unwrap().detach())).collect();
        let total = named.values().map(|grad| norm(grad).powi(2)).sum::<f64>().sqrt();
        for (name, grad) in &named {
            grads.insert(&tensors[name], (grad * (CLIP / (total + 1e-6)).min(1.0))?);
        }
        optimizer.step(&grads)?;
        steps.push((loss.to_scalar::<f32>()?.into(), total));
        first_gradients.get_or_insert(named);
    }
    Ok(Outcome { steps, first_gradients: first_gradients.unwrap(), weights: tensors })
}

fn loaded(config: &ZeroConfig, group: Group) -> Result<(Engine, Net)> {
    let mut zero = Engine::new(config.clone(), group)?;
    let net = zero.load(&Weights::from_tensors(start()), Net::load)?;
    Ok((zero, net))
}

fn backwards(zero: &mut Engine, net: &Net, rows: &[Vec<u32>], rows_each: usize) -> Result<()> {
    for micro_batch in zero.micro_batches(rows, rows_each) {
        let (loss_sum, targets) = net.loss_sum(micro_batch.rows(), None)?;
        zero.backward(&loss_sum, micro_batch.count(targets))?;
    }
    Ok(())
}

fn on_ranks<T: Send + 'static>(
    ranks: usize,
    work: impl Fn(Group) -> Result<T> + Send + Sync + 'static,
) -> Result<Vec<T>> {
    in_time(move || Group::threads(ranks, work))
}

/// Every rank's outcome must be plain candle's.
fn check(config: ZeroConfig, ranks: usize, rows: Vec<Vec<u32>>, rows_each: usize, lag: Duration) {
    let what = format!("{:?} on {ranks} ranks, {rows_each} rows each, recompute {}", config.stage, config.recompute);
    let expected = plain_candle(&rows).unwrap();
    let train = move |group: Group| {
        let (mut zero, net) = loaded(&config, group.clone())?;
        let (mut steps, mut first_gradients) = (Vec::new(), None);
        for step in 0..STEPS {
            std::thread::sleep(lag * u32::from(step % ranks == group.rank()));
            backwards(&mut zero, &net, &rows, rows_each)?;
            if step == 0 {
                first_gradients = Some(zero.gradients()?);
            }
            let Step { loss, grad_norm, .. } = zero.step()?;
            steps.push((loss.unwrap(), grad_norm.unwrap()));
        }
        Ok(Outcome { steps, first_gradients: first_gradients.unwrap(), weights: zero.weights()? })
    };
    for outcome in on_ranks(ranks, train).unwrap() {
        assert_gradients(&outcome.first_gradients, &expected.first_gradients, &what);
        for (actual, expected) in outcome.steps.iter().zip(&expected.steps) {
            assert_close(actual.0, expected.0, 1e-5, &format!("{what}: loss"));
            assert_close(actual.1, expected.1, 5e-5, &format!("{what}: norm"));
        }
        assert_weights(&outcome.weights, &expected.weights, &start(), &what);
    }
}

/// Also: accumulation loses nothing, the clipping norm counts each element once, tied and tiny tensors work.
#[test]
fn no_layout_changes_twenty_steps() {
    for stage in Stage::ALL {
        for (ranks, rows_each, recompute) in [(1, 8, false), (1, 2, true), (2, 1, false), (3, 3, true), (4, 2, false)] {
            let mut config = config(stage);
            config.recompute = recompute;
            check(config, ranks, rows(&[3, 9, 4, 1, 6, 2, 8, 5]), rows_each, Duration::ZERO);
        }
    }
}

#[test]
fn the_loss_is_a_mean_over_tokens_not_over_micro_batches_or_ranks() {
    for ranks in [1, 2] {
        check(config(Stage::Weights), ranks, rows(&[1, 99]), 1, Duration::ZERO);
    }
}

#[test]
fn rows_that_do_not_divide_over_the_ranks_count_once() {
    for stage in Stage::ALL {
        check(config(stage), 3, rows(&[3, 9, 4, 1, 6, 2, 8]), 1, Duration::ZERO);
        check(config(stage), 4, rows(&[5]), 2, Duration::ZERO);
    }
}

#[test]
fn late_ranks_and_any_window_race_with_nothing() {
    for (stage, prefetch) in
        [(Stage::Replicated, 1), (Stage::Optimizer, 1), (Stage::Gradients, 0), (Stage::Weights, 0), (Stage::Weights, 9)]
    {
        let mut config = config(stage);
        config.prefetch = prefetch;
        check(config, 3, rows(&[3, 9, 4, 1, 6, 2]), 1, Duration::from_millis(5));
    }
}

#[test]
fn saved_tensors_have_their_names_and_shapes_and_frozen_ones_their_bits() {
    let folder = tempfile::TempDir::new().unwrap();
    let (path, mut config) = (folder.path().to_owned(), config(Stage::Weights));
    config.freeze = vec!["blocks.1".to_owned(), "up.bias".to_owned()];
    let train = move |group| {
        let (mut zero, net) = loaded(&config, group)?;
        backwards(&mut zero, &net, &rows(&[3, 9, 4, 1]), 1)?;
        let trained: Vec<String> = zero.gradients()?.into_keys().collect();
        zero.step()?;
        zero.save(&path, DType::F32)?;
        Ok((trained, zero.weights()?))
    };
    let (trained, weights) = on_ranks(4, train).unwrap().remove(3);
    let (saved, start) = (read_tensors(folder.path().join("model.safetensors")), start());
    assert_same_names(&saved, &start, "the saved model");
    for (name, saved) in &saved {
        let is_frozen = name.starts_with("blocks.1") || name.ends_with("up.bias");
        assert_eq!(distance(saved, &weights[name]), 0.0, "{name}");
        assert_eq!(trained.contains(name), !is_frozen, "{name}");
        assert_eq!(distance(saved, &start[name]) == 0.0, is_frozen || saved.elem_count() == 0, "{name}");
    }
}

/// The offload folder is gone by the time that the run is taken up.
#[test]
fn a_step_without_targets_or_with_an_infinite_gradient_changes_nothing() {
    let train = |group: Group| {
        let (mut zero, net) = loaded(&config(Stage::Weights), group.clone())?;
        let (loss, targets) = net.loss_sum(&rows(&[3]), None)?;
        let empty = zero.backward_step(&loss, 0)?;
        let factor = if group.rank() == 1 { f64::INFINITY } else { 1.0 };
        let infinite = zero.backward_step(&(net.loss_sum(&rows(&[3]), None)?.0 * factor)?, targets)?;
        Ok((empty, infinite, zero.weights()?))
    };
    for (empty, infinite, weights) in on_ranks(3, train).unwrap() {
        assert_eq!((empty.loss, empty.grad_norm, empty.updated, infinite.updated), (None, None, false, false));
        assert!(start().iter().all(|(name, start)| distance(&weights[name], start) == 0.0));
    }
}

#[track_caller]
fn assert_fails(
    ranks: usize,
    words: &[&str],
    misuse: impl Fn(&mut Engine, &Net) -> Result<()> + Send + Sync + 'static,
) {
    let run = move |group| loaded(&config(Stage::Weights), group).and_then(|(mut zero, net)| misuse(&mut zero, &net));
    let message = on_ranks(ranks, run).unwrap_err().to_string();
    assert!(words.iter().all(|word| message.contains(word)), "{message}");
}

#[test]
fn ranks_that_part_ways_get_an_error_not_a_hang() {
    let step =
        |zero: &mut Engine, net: &Net, skipped| zero.backward_step(&net.loss_sum(&rows(&[3]), skipped)?.0, 3).map(drop);
    assert_fails(2, &["rank 0 is at", "rank 1 is at", "same order"], move |zero, net| {
        step(zero, net, (zero.group().rank() == 1).then_some(2))
    });
    assert_fails(
        3,
        &["rank 2 finished"],
        move |zero, net| if zero.group().rank() == 2 { Ok(()) } else { step(zero, net, None) },
    );
    assert_fails(3, &["the disk is full"], move |zero, net| match zero.group().rank() {
        1 => candle_core::bail!("the disk is full"),
        _ => step(zero, net, None),
    });
}

#[test]
fn misuse_is_named() {
    assert_fails(2, &["got no gradient", "blocks.2.up.weight"], |zero, net| {
        zero.backward_step(&net.loss_sum(&rows(&[3]), Some(2))?.0, 3).map(drop)
    });
    assert_fails(1, &["Engine::backward"], |_, net| net.loss_sum(&rows(&[3]), None)?.0.backward().map(drop));
    assert_fails(1, &["reached twice"], |zero, net| {
        let (loss, targets) = net.loss_sum(&rows(&[3]), None)?;
        zero.backward(&loss, targets).and_then(|()| zero.backward(&loss, targets))
    });
    assert_fails(1, &["needs a `backward`"], |zero, _| zero.step().map(drop));
}

#[test]
fn the_cpu_computes_in_f32_when_asked_for_bf16() {
    let mut config = config(Stage::Weights);
    config.dtype = DType::BF16;
    check(config, 2, rows(&[3, 9]), 1, Duration::ZERO);
}
