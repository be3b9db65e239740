//! One tiny model, and the checks that every such model passes.
//!
//! `tests/reference/modules/record.py` has the same inputs and the same loss.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::PathBuf;

use candle_core::{Device, Result, Tensor};
use candle_zero::{Stage, ZeroConfig};
use candle_zero_nn::VarBuilder;
use serde::de::DeserializeOwned;
use serde_json::Value;

use crate::stock_support::{check_slopes, invent_weights, on_ranks, plain};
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
    let mut config = read_json("tests/modules/tiny.json");
    config.as_object_mut().unwrap().extend(own.as_object().into_iter().flat_map(Clone::clone));
    serde_json::from_value(config).unwrap()
}

pub fn config_of<C: DeserializeOwned>(name: &str) -> C {
    let own =
        ["text", "media"].iter().find_map(|kind| read_json(format!("tests/modules/{kind}.json")).get(name).cloned());
    tiny(own.unwrap_or_default())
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
        config.allow_unused =
            serde_json::from_value(config_of::<Value>(self.name)["unused"].take()).unwrap_or_default();
        let mut ranks = on_ranks(SAMPLES, config, tensors, self.build, |zero, forward| {
            zero.backward(&loss(&forward(zero.group().rank())?)?, 1)?;
            let gradients = zero.gradients()?;
            zero.step().map(|_audited| gradients)
        })?;
        Ok(ranks.remove(0))
    }

    fn check(&self) -> Result<()> {
        let record = self.record().exists().then(|| read_tensors(self.record()));
        let under = |record: &Tensors, prefix: &str| -> Tensors {
            record.iter().filter_map(|(name, own)| Some((name.strip_prefix(prefix)?.to_owned(), own.clone()))).collect()
        };
        let tensors =
            record.as_ref().map_or_else(|| invent_weights(self.build), |record| Ok(under(record, "weight/")))?;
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
            let trained =
                tensors.keys().filter(|name| !name.ends_with("running_mean") && !name.ends_with("running_var"));
            assert_eq!(trained.filter(|name| !gradients.contains_key(*name)).collect::<Vec<_>>(), [""; 0]);
        }
        assert_gradients(&self.gradients(&tensors, Stage::Weights)?, &gradients, "stage 3 against stage 0");
        check_slopes(&tensors, &gradients, mean_loss)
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
    let failures: Vec<String> = cases.iter().filter(is_wanted).filter_map(failure).collect();
    assert!(failures.is_empty(), "{}", failures.join("\n"));
}
