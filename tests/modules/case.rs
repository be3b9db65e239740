//! One tiny model, and the checks that every such model passes.
//!
//! `tests/reference/modules/record.py` has the same inputs and the same loss. Beside the model's own keys, a case's
//! configuration may have those of [`Checks`].

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::PathBuf;
use std::sync::LazyLock;

use candle_core::{Device, Result, Tensor};
use candle_zero::{Stage, ZeroConfig};
use candle_zero_nn::VarBuilder;
use serde::de::DeserializeOwned;
use serde_json::Value;

use crate::stock_support::{Contents, check_slopes_in_groups, invent_contents, matches_any, on_ranks, plain};
use crate::support::*;

const SAMPLES: usize = 3;

/// Runs the sample with this number through a model, once.
pub type Forward = Box<dyn FnOnce(usize) -> Result<Tensor>>;

#[derive(Clone, Copy)]
pub struct Case {
    /// The module, and after a dot which of its models, if it has several.
    pub name: &'static str,
    pub build: fn(VarBuilder<'static>) -> Result<Forward>,
}

#[derive(Default, serde::Deserialize)]
#[serde(default)]
struct Checks {
    #[serde(flatten)]
    contents: Contents,
    /// Patterns of the tensors that the output does not depend on.
    unused: Vec<String>,
    /// Patterns of the tensors that are never trained, besides running statistics.
    constant: Vec<String>,
    /// How many tensors' slopes to check at a time, where one by one takes too long.
    group: Option<usize>,
    /// A factor on the invented matrices, for a model whose activations would otherwise grow from layer to layer.
    gain: Option<f64>,
}

/// A [`Case`]: its name, how it loads from its configuration, and how it runs a sample.
macro_rules! model {
    ($name:literal, |$config:pat_param, $vb:ident| $load:expr, |$model:ident, $sample:ident| $run:expr) => {
        Case {
            name: $name,
            build: |$vb| {
                let $config = config_of($name);
                #[allow(unused_mut)]
                let mut $model = $load?;
                Ok(Box::new(move |$sample| $run))
            },
        }
    };
}
pub(crate) use model;

/// Every family's spelling of the same tiny sizes, and `own`. Each takes the keys that it knows.
pub fn tiny<C: DeserializeOwned>(own: Value) -> C {
    serde_json::from_value(with_tiny_sizes(own)).unwrap()
}

/// A nested configuration gets the sizes too if it has the key `tiny`. `without` lists keys to leave out.
fn with_tiny_sizes(own: Value) -> Value {
    static SIZES: LazyLock<Value> = LazyLock::new(|| read_json("tests/modules/tiny.json"));
    let mut config = SIZES.as_object().unwrap().clone();
    config.retain(|key, _| own["without"].as_array().is_none_or(|keys| keys.iter().all(|other| other != key)));
    for (key, value) in own.as_object().into_iter().flat_map(Clone::clone) {
        config.insert(key, if value.get("tiny").is_some() { with_tiny_sizes(value) } else { value });
    }
    config.into()
}

pub fn config_of<C: DeserializeOwned>(name: &str) -> C {
    static OWN: LazyLock<[Value; 2]> =
        LazyLock::new(|| ["text", "media"].map(|kind| read_json(format!("tests/modules/{kind}.json"))));
    tiny(OWN.iter().find_map(|cases| cases.get(name).cloned()).unwrap_or_default())
}

pub fn ids(sample: usize) -> Tensor {
    Tensor::new(&[[[3u32, 1, 4, 1, 5]], [[9, 2, 6, 5, 3]], [[8, 7, 10, 2, 4]]][sample % SAMPLES], &Device::Cpu).unwrap()
}

pub fn ones() -> Tensor {
    ids(0).ones_like().unwrap()
}

/// Values between -1 and 1 with no pattern, from a formula that Python repeats.
pub fn features(dims: &[usize], sample: usize) -> Tensor {
    let value = |at: usize| ((at * at % 1009) as f64 * 0.7 + (at + sample * (at % 7 + 1)) as f64).sin() as f32;
    Tensor::from_vec((0..dims.iter().product()).map(value).collect(), dims, &Device::Cpu).unwrap()
}

/// A scalar to which every element of `output` matters.
fn loss(output: &Tensor) -> Result<Tensor> {
    (output * features(output.dims(), SAMPLES))?.sum_all()? / (output.elem_count() as f64).sqrt()
}

impl Case {
    pub fn module(&self) -> &'static str {
        self.name.split('.').next().unwrap()
    }

    /// PyTorch's weights, loss and gradients, if they have been recorded.
    pub fn record(&self) -> PathBuf {
        format!("tests/reference/modules/{}.safetensors", self.name).into()
    }

    /// Of the mean loss over the samples, each on a rank of its own.
    fn gradients(&self, tensors: &Tensors, stage: Stage) -> Result<Tensors> {
        let mut config = ZeroConfig::new(stage);
        config.recompute = stage == Stage::Weights;
        config.allow_unused = config_of::<Checks>(self.name).unused;
        let mut ranks = on_ranks(SAMPLES, config, tensors, self.build, |zero, forward| {
            zero.backward(&loss(&forward(zero.group().rank())?)?, 1)?;
            let gradients = zero.gradients()?;
            zero.step().map(|_audited| gradients)
        })?;
        Ok(ranks.remove(0))
    }

    pub fn invented_weights(&self) -> Result<Tensors> {
        let Checks { contents, gain, .. } = config_of(self.name);
        let scaled =
            |(name, own): (String, Tensor)| Ok((name, (&own * gain.filter(|_| own.rank() > 1).unwrap_or(1.0))?));
        invent_contents(contents, self.build)?.into_iter().map(scaled).collect()
    }

    fn check(&self) -> Result<()> {
        let Checks { constant, group, .. } = config_of(self.name);
        let record = self.record().exists().then(|| read_tensors(self.record()));
        let under = |record: &Tensors, prefix: &str| -> Tensors {
            record.iter().filter_map(|(name, own)| Some((name.strip_prefix(prefix)?.to_owned(), own.clone()))).collect()
        };
        let tensors = record.as_ref().map_or_else(|| self.invented_weights(), |record| Ok(under(record, "weight/")))?;
        let mean_loss = |tensors: &Tensors| {
            let of = |sample| loss(&(self.build)(plain(tensors))?(sample)?)?.to_scalar::<f32>();
            Ok((0..SAMPLES).map(of).sum::<Result<f32>>()? / SAMPLES as f32)
        };
        let gradients = self.gradients(&tensors, Stage::Replicated)?;
        if let Some(record) = &record {
            let (actual, expected) = (mean_loss(&tensors)?, record["loss"].to_scalar::<f32>()?);
            assert!(
                (actual - expected).abs() <= 1e-5 * expected.abs().max(1.0),
                "the loss is {actual}, not {expected}"
            );
            assert_gradients(&gradients, &under(record, "gradient/"), "against PyTorch");
        } else {
            let constant = [constant, vec!["running_mean".to_owned(), "running_var".to_owned()]].concat();
            let is_amiss = |name: &&String| gradients.contains_key(*name) == matches_any(&constant, name);
            assert_eq!(tensors.keys().filter(is_amiss).collect::<Vec<_>>(), [""; 0]);
        }
        let zeros = gradients.values().filter(|gradient| norm(gradient) < 1e-4).count();
        assert!(2 * zeros < gradients.len(), "{zeros} of {} gradients are too small to check", gradients.len());
        assert_gradients(&self.gradients(&tensors, Stage::Weights)?, &gradients, "stage 3 against stage 0");
        check_slopes_in_groups(group.unwrap_or(1), &tensors, &gradients, mean_loss)
    }
}

/// Names every case that fails.
pub fn check_all(cases: &[Case]) {
    let only = std::env::var("ONLY").ok();
    let is_wanted = |case: &&Case| only.as_ref().is_none_or(|only| only.split(',').any(|name| name == case.module()));
    let failure = |case: &Case| match catch_unwind(AssertUnwindSafe(|| case.check())) {
        Ok(outcome) => outcome.err().map(|error| format!("{}: {error}", case.name)),
        Err(panic) => Some(format!("{}: {}", case.name, panic.downcast_ref::<String>().map_or("a panic", |text| text))),
    };
    let timed = |case: &Case| {
        let (start, failure) = (std::time::Instant::now(), failure(case));
        println!("{}: {:.1?}", case.name, start.elapsed());
        failure
    };
    let failures: Vec<String> = cases.iter().filter(is_wanted).filter_map(timed).collect();
    assert!(failures.is_empty(), "{}", failures.join("\n"));
}
