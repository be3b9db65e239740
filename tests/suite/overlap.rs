//! Collectives are under way while kernels run. Only the order of one rank's events is compared, never a duration.

use candle_core::Result;
use candle_zero::{Engine, Group, Stage, Weights, ZeroConfig};
use candle_zero_kernels::profile::{self, Kind, Timed};
use candle_zero_models::{ModelFolder, ModelOptions};
use candle_zero_train::{Dataset, train_step};

use crate::support::*;

/// Rank 0's events in the second step, when the order of the units is known.
struct Events(Vec<Timed>);

fn encloses(outer: &Timed, inner: &Timed) -> bool {
    outer.seconds.start <= inner.seconds.start && inner.seconds.end <= outer.seconds.end
}

impl Events {
    fn of(config: ZeroConfig) -> Result<Self> {
        let mut settings = read_json(case("llama").join("config.json"));
        settings["num_hidden_layers"] = 5.into();
        let model = case_with_config("llama", &settings);
        let train = move |group: Group| {
            let folder = ModelFolder::open(model.path().to_str().unwrap(), true)?;
            let data = Dataset::load(&case("llama").join("train.jsonl"), &folder, &Default::default())?;
            let (spec, mut engine) = (folder.spec(&ModelOptions::default())?, Engine::new(config.clone(), group)?);
            let (model, device) = (engine.load(&Weights::random(), |vb| spec.build(vb))?, engine.device().clone());
            let mut step = || train_step(&mut engine, &model, &[0, 1], 1, |&row| [(data.sample(row), 0)]);
            step()?;
            Ok(profile::record(&device, step)?.1)
        };
        Ok(Self(in_time(move || Group::threads(2, train))?.remove(0)))
    }

    fn named(&self, kind: Kind, name: &str) -> impl Iterator<Item = &Timed> {
        self.0.iter().filter(move |event| event.kind == kind && event.name == name)
    }

    /// Whether a collective with this name starts before the first kernel of `layer` in `phase`, and is waited for after
    /// its last.
    fn hides(&self, phase: &str, layer: usize, collective: &str) -> bool {
        let (phase, unit) = (self.named(Kind::Phase, phase).next().unwrap(), format!("model.layers.{layer}"));
        let unit = self.named(Kind::Unit, &unit).find(|unit| encloses(phase, unit)).unwrap();
        let kernels: Vec<_> = self.0.iter().filter(|op| op.kind == Kind::Op && encloses(unit, op)).collect();
        assert!(kernels.len() > 5, "a layer has many kernels: {kernels:?}");
        self.named(Kind::Collective, collective).any(|under_way| kernels.iter().all(|op| encloses(under_way, op)))
    }
}

fn gather(layer: usize) -> String {
    format!("AllGather of the weights of model.layers.{layer}")
}

#[test]
fn the_next_layer_is_gathered_while_this_one_computes_unless_prefetch_is_off() -> Result<()> {
    for prefetch in [0, 1, 2] {
        let mut config = ZeroConfig::stage3();
        config.prefetch = prefetch;
        let events = Events::of(config)?;
        for ahead in [1, 2] {
            let is_hidden = ahead <= prefetch;
            for layer in 0..5 - ahead {
                assert_eq!(events.hides("forward", layer, &gather(layer + ahead)), is_hidden, "{prefetch}, {layer}");
            }
            for layer in ahead..5 {
                // The window at the head has kept the last layers.
                let is_hidden = is_hidden && layer - ahead < 5 - prefetch;
                assert_eq!(events.hides("backward", layer, &gather(layer - ahead)), is_hidden, "{prefetch}, {layer}");
            }
        }
    }
    Ok(())
}

#[test]
fn a_layers_gradients_are_reduced_during_the_backward_of_the_one_before_it() -> Result<()> {
    for stage in [Stage::Replicated, Stage::Optimizer, Stage::Gradients, Stage::Weights] {
        let events = Events::of(ZeroConfig::new(stage))?;
        let operation = if stage == Stage::Replicated { "AllReduce" } else { "ReduceScatter" };
        for layer in 0..4 {
            let reduction = |layer: usize| format!("{operation} of the gradients of model.layers.{layer}");
            assert!(events.hides("backward", layer, &reduction(layer + 1)), "{stage:?}, {layer}");
            assert!(!events.hides("backward", layer, &reduction(layer)), "{stage:?}, {layer}");
        }
    }
    Ok(())
}
