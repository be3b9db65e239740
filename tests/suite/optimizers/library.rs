//! Optimizers on tensors of any shape, with gradients that have the same bits on every layout.

use std::sync::Arc;

use candle_core::{Device, Result, Tensor, Var};
use candle_zero::optimizer::*;
use candle_zero::{Engine, Group, Stage, Step, Weights, ZeroConfig};
use candle_zero_kernels::{Distribution, empty, fill_random};

use crate::support::*;

#[path = "../../../examples/own_optimizer.rs"]
#[allow(dead_code)]
mod example;

pub type Shapes = [(&'static str, &'static [usize])];

/// On three ranks, shard boundaries cut `stack` inside a row, and `tall`.
pub const ODD: &Shapes = &[
    ("scalar", &[]),
    ("stack", &[3, 5, 13, 7]),
    ("nothing", &[0, 4]),
    ("vector", &[300]),
    ("row", &[1, 9]),
    ("tall", &[67, 11]),
    ("column", &[9, 1]),
    ("embedding", &[5, 7]),
];

pub fn algorithms() -> [Arc<dyn Optimizer>; 9] {
    let (mut sgd, mut adafactor) = (Sgd::default(), Adafactor::default());
    (sgd.momentum, sgd.nesterov) = (0.9, true);
    (adafactor.scale_parameter, adafactor.clip_threshold) = (true, 0.5);
    [
        Arc::new(AdamW::default()),
        Arc::new(Adam::default()),
        Arc::new(AdamW8bit::default()),
        Arc::new(sgd),
        Arc::new(Lion::default()),
        Arc::new(example::Adagrad { eps: 1e-10 }),
        Arc::new(adafactor),
        Arc::new(Lamb::default()),
        Arc::new(Muon::default()),
    ]
}

pub fn config(stage: Stage, algorithm: &Arc<dyn Optimizer>) -> ZeroConfig {
    let mut config = ZeroConfig::new(stage);
    config.optimizer.algorithm = algorithm.clone();
    (config.optimizer.learning_rate, config.optimizer.weight_decay, config.max_grad_norm) = (0.1, 0.5, None);
    config.allow_unused = vec!["*".to_owned()];
    config
}

pub fn random(shapes: &Shapes, seed: u64) -> Tensors {
    let draw = |(&(name, shape), index): (&(&str, &[usize]), u64)| {
        let values = empty(shape, candle_core::DType::F32, &Device::Cpu).unwrap();
        fill_random(&values, Distribution::Uniform { low: -1.0, high: 1.0 }, seed << 8 | index, 0).unwrap();
        (name.to_owned(), values)
    };
    shapes.iter().zip(0..).map(draw).collect()
}

/// Bare tensors, whose loss is their product with the gradient that they are to get.
pub struct Bare {
    pub zero: Engine,
    held: Vec<(&'static str, Tensor)>,
}

impl Bare {
    pub fn new(config: &ZeroConfig, group: Group, shapes: &Shapes, start: &Tensors) -> Result<Self> {
        let mut zero = Engine::new(config.clone(), group)?;
        let held = zero.load(&Weights::from_tensors(start.clone()), |vb| {
            shapes.iter().map(|&(name, shape)| Ok((name, vb.get(shape, name)?))).collect()
        })?;
        Ok(Self { zero, held })
    }

    /// Only the last rank has a target.
    pub fn backward(&mut self, gradients: &Tensors) -> Result<()> {
        let mut terms = Vec::new();
        for (name, held) in
            self.held.iter().filter(|(name, held)| gradients.contains_key(*name) && held.elem_count() > 0)
        {
            let gradient = gradients[*name].to_device(held.device())?.to_dtype(held.dtype())?;
            terms.push((held * gradient)?.flatten_all()?.sum(0)?);
        }
        let targets = usize::from(self.zero.group().rank() + 1 == self.zero.group().size());
        self.zero.backward(&Tensor::stack(&terms, 0)?.sum_all()?, targets)
    }

    pub fn step(&mut self, gradients: &Tensors) -> Result<Step> {
        self.backward(gradients)?;
        self.zero.step()
    }
}

fn train(config: &ZeroConfig, ranks: usize, shapes: &Shapes, start: &Tensors, gradients: &[Tensors]) -> Tensors {
    train_each(config, ranks, shapes, start, gradients).remove(0)
}

/// Each rank's weights.
fn train_each(
    config: &ZeroConfig,
    ranks: usize,
    shapes: &Shapes,
    start: &Tensors,
    gradients: &[Tensors],
) -> Vec<Tensors> {
    let work = |group| {
        let mut bare = Bare::new(config, group, shapes, start)?;
        gradients.iter().try_for_each(|gradients| bare.step(gradients).map(drop))?;
        bare.zero.weights()
    };
    Group::threads(ranks, work).unwrap()
}

/// Bit for bit, unless the optimizer adds up floats in an order that depends on the cuts.
#[track_caller]
fn assert_same(algorithm: &dyn Optimizer, actual: &Tensors, expected: &Tensors, start: &Tensors) {
    let tolerance = if ["adafactor", "lamb"].contains(&algorithm.name()) { 1e-5 } else { 0.0 };
    for (name, expected) in expected.iter().filter(|(_, tensor)| tensor.elem_count() > 0) {
        let (error, moved) = (distance(&actual[name], expected), distance(expected, &start[name]));
        assert!(
            moved > 0.0 && error <= tolerance * moved,
            "{algorithm:?}: {name} is off by {error} after moving {moved}"
        );
    }
}

#[test]
fn no_cut_changes_the_result() {
    let (start, mut gradients) = (random(ODD, 0), [1, 2, 3].map(|seed| random(ODD, seed)));
    // No rank may wait for the sums of a cut tensor that sits a step out.
    gradients[1].remove("tall");
    for algorithm in algorithms() {
        let whole = train(&config(Stage::Replicated, &algorithm), 1, ODD, &start, &gradients);
        for (stage, ranks) in [(Stage::Optimizer, 2), (Stage::Gradients, 7), (Stage::Weights, 3)] {
            let sharded = train(&config(stage, &algorithm), ranks, ODD, &start, &gradients);
            assert_same(&*algorithm, &sharded, &whole, &start);
        }
    }
}

/// The matrix is longer than a part, and than four chunks of the disk.
#[test]
#[cfg(target_os = "linux")]
fn nor_do_parts_and_chunks() {
    const LARGE: &Shapes = &[("vector", &[300]), ("wide", &[9, 470_001]), ("last", &[77])];
    let (start, gradients, disk) = (random(LARGE, 0), [1, 2].map(|seed| random(LARGE, seed)), crate::offload::disk());
    for algorithm in algorithms().iter().filter(|it| ["adamw_8bit", "adafactor", "muon"].contains(&it.name())) {
        let mut config = config(Stage::Weights, algorithm);
        let in_memory = train(&config, 1, LARGE, &start, &gradients);
        (config.offload_optimizer, config.disk_folder) = (candle_zero::Placement::Disk, Some(disk.path().to_owned()));
        assert_same(&**algorithm, &train(&config, 2, LARGE, &start, &gradients), &in_memory, &start);
    }
}

/// Only one copy of a shard counts in the norm, so nothing else makes the others wait for their gradients.
#[test]
#[cfg(target_os = "linux")]
fn every_replica_measures_its_whole_offloaded_gradient() {
    let (lamb, disk): (Arc<dyn Optimizer>, _) = (Arc::new(Lamb::default()), crate::offload::disk());
    let (start, gradients) = (random(ODD, 0), (1..=12).map(|seed| random(ODD, seed)).collect::<Vec<_>>());
    let expected = train(&config(Stage::Replicated, &lamb), 1, ODD, &start, &gradients);
    for (stage, shard_group_size) in [(Stage::Replicated, None), (Stage::Weights, Some(2))] {
        let mut config = config(stage, &lamb);
        config.shard_group_size = shard_group_size;
        (config.offload_optimizer, config.disk_folder) = (candle_zero::Placement::Disk, Some(disk.path().to_owned()));
        for weights in train_each(&config, 6, ODD, &start, &gradients) {
            assert_same(&*lamb, &weights, &expected, &start);
        }
    }
}

#[test]
fn a_rank_of_a_shard_group_may_go_without_gradients_in_a_later_micro_batch() {
    let (sgd, start, gradients): (Arc<dyn Optimizer>, _, _) =
        (Arc::new(Sgd::default()), random(ODD, 0), random(ODD, 1));
    let mut config = config(Stage::Gradients, &sgd);
    let expected = train(&config, 1, ODD, &start, std::slice::from_ref(&gradients));
    config.shard_group_size = Some(2);
    let work = |group: Group| {
        let (is_idle, mut bare) = (group.rank() == 0, Bare::new(&config, group, ODD, &start)?);
        bare.backward(&gradients)?;
        match is_idle {
            true => bare.zero.backward(Var::new(0f32, &Device::Cpu)?.as_tensor(), 0)?,
            false => bare.backward(&gradients)?,
        }
        bare.zero.step().and_then(|_| bare.zero.weights())
    };
    Group::threads(4, work).unwrap().iter().for_each(|weights| assert_same(&*sgd, weights, &expected, &start));
}

#[test]
fn adafactor_treats_a_stack_as_its_matrices() {
    const STACK: &Shapes = &[("stack", &[3, 13, 7])];
    const APART: &Shapes = &[("0", &[13, 7]), ("1", &[13, 7]), ("2", &[13, 7])];
    let mut adafactor = Adafactor::default();
    adafactor.clip_threshold = 1e9;
    let unclipped: Arc<dyn Optimizer> = Arc::new(adafactor);
    let apart = |tensors: &Tensors| (0..3).map(|at| (at.to_string(), tensors["stack"].get(at).unwrap())).collect();
    let (config, start, gradients) =
        (config(Stage::Weights, &unclipped), random(STACK, 0), [1, 2].map(|seed| random(STACK, seed)));
    let expected = train(&config, 1, APART, &apart(&start), &gradients.each_ref().map(apart));
    assert_same(&*unclipped, &apart(&train(&config, 2, STACK, &start, &gradients)), &expected, &apart(&start));
}

#[test]
fn a_users_own_follows_its_formula_with_each_groups_settings() {
    const SHAPES: &Shapes = &[("a.weight", &[10, 20]), ("a.bias", &[10]), ("b.bias", &[99])];
    let (start, gradients) = (random(SHAPES, 0), [1, 2].map(|seed| random(SHAPES, seed)));
    let mut config = config(Stage::Weights, &(Arc::new(example::Adagrad { eps: 0.5 }) as _));
    config.optimizer.groups = vec![
        ParamGroup::new("a").with_learning_rate(0.3).with_weight_decay(2.0),
        ParamGroup::new("a.weight").with_learning_rate(0.01),
    ];
    let trained = train(&config, 3, SHAPES, &start, &gradients);
    for (name, rate, decay) in [("a.weight", 0.01, 2.0), ("a.bias", 0.3, 2.0), ("b.bias", 0.1, 0.0)] {
        let values = |tensors: &Tensors| tensors[name].flatten_all().unwrap().to_vec1::<f32>().unwrap();
        for (index, (mut weight, actual)) in values(&start).into_iter().zip(values(&trained)).enumerate() {
            let mut sum = 0.0;
            for gradients in &gradients {
                let gradient = values(gradients)[index] + decay * weight;
                sum += gradient * gradient;
                weight -= rate * gradient / (sum.sqrt() + 0.5);
            }
            assert!((actual - weight).abs() < 1e-6, "{name}: {actual}, expected {weight}");
        }
    }
}

#[test]
fn slots_that_a_checkpoint_could_not_tell_apart_are_refused() {
    #[derive(Debug)]
    struct Twice;
    impl Optimizer for Twice {
        fn name(&self) -> &str {
            "twice"
        }

        fn slots(&self, _: &TensorInfo) -> Vec<Slot> {
            vec![Slot::new("moment"); 2]
        }

        fn update(&self, _: &Update, _: &Part) -> Result<()> {
            Ok(())
        }
    }
    let config = config(Stage::Weights, &(Arc::new(Twice) as _));
    let error = Bare::new(&config, Group::single(&Device::Cpu), ODD, &random(ODD, 0)).err().unwrap().to_string();
    assert!(error.contains("a name of its own"), "{error}");
}
