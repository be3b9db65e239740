//! Objectives of a user's own, which are functions of log-probabilities.

use candle_core::{Device, Result, Tensor};
use candle_zero::{Engine, Group, Stage, Weights, ZeroConfig};
use candle_zero_models::{
    Batch, Implementation, Loss, Model, ModelFolder, ModelOptions, Objective, Prediction, Sample,
};
use candle_zero_train::Dataset;

use crate::support::*;

/// The cross-entropy, the long way round.
struct ByTokens;

impl Objective for ByTokens {
    fn loss(&self, predictions: &[Prediction], _: &Batch) -> Result<Loss> {
        Ok(Loss::new(predictions[0].log_probabilities()?.sum_all()?.neg()?, predictions[0].targets()))
    }
}

/// The square of each sample's log-probability, so that a token's weight is known only when its whole sample has run.
struct Squares;

impl Objective for Squares {
    fn loss(&self, predictions: &[Prediction], batch: &Batch) -> Result<Loss> {
        let (words, samples) = (&predictions[0], batch.samples().len());
        Ok(Loss::new(words.sums_by_sample(&words.log_probabilities()?, samples)?.sqr()?.sum_all()?, samples))
    }
}

fn load(name: &str, how: Option<Implementation>, engine: &mut Engine) -> Result<(Model, Vec<Sample>)> {
    let (folder, mut options) = (ModelFolder::open(case(name).to_str().unwrap(), true)?, ModelOptions::default());
    options.implementation = how;
    let (spec, data) =
        (folder.spec(&options)?, Dataset::load(&case(name).join("train.jsonl"), &folder, &Default::default())?);
    let model = engine.load(&Weights::open(&folder.weight_files()?)?, |vb| spec.build(vb))?;
    Ok((model, (0..12).map(|row| data.sample(row)).collect()))
}

fn gradients(
    objective: &dyn Objective,
    name: &str,
    how: Option<Implementation>,
    mut engine: Engine,
) -> Result<Tensors> {
    let (model, samples) = load(name, how, &mut engine)?;
    for micro_batch in engine.micro_batches(&samples, 5) {
        let batch = Batch::evaluation(micro_batch.rows().to_vec());
        let loss = objective.loss(&model.predict(&batch)?, &batch)?;
        engine.backward(&loss.sum, micro_batch.count(loss.targets))?;
    }
    engine.gradients()
}

/// Holds both objectives to what the cross-entropy gives, which is PyTorch's.
pub fn check(name: &str, config: ZeroConfig, group: Group) -> Result<()> {
    let engine = || Engine::new(config.clone(), group.clone());
    let expected = read_tensors(case(name).join("grads.safetensors"));
    assert_gradients(&gradients(&ByTokens, name, None, engine()?)?, &expected, name);

    // A square's gradient is twice the sample's cross-entropy times the gradient of that.
    let mut alone = Engine::new(ZeroConfig::new(Stage::Replicated), Group::single(&Device::Cpu))?;
    let (model, samples) = load(name, None, &mut alone)?;
    for sample in samples {
        let sum: Tensor = model.loss(&Batch::evaluation([sample]))?.sum;
        alone.backward(&(&sum * f64::from(2.0 * sum.to_scalar::<f32>()?))?, 1)?;
    }
    assert_gradients(&gradients(&Squares, name, None, engine()?)?, &alone.gradients()?, name);
    Ok(())
}

#[test]
fn functions_of_log_probabilities_have_the_right_gradients_on_any_layout() -> Result<()> {
    for name in ["llama", "llama_tied", "t5", "granite"] {
        for (ranks, tile_rows, tile_tokens) in [(1, None, None), (3, None, Some(7)), (2, Some(40), Some(16))] {
            let mut config = ZeroConfig::stage3();
            (config.tile_rows, config.tile_tokens, config.recompute) = (tile_rows, tile_tokens, ranks > 1);
            in_time(move || Group::threads(ranks, |group| check(name, config.clone(), group)))?;
        }
    }
    Ok(())
}

#[cfg(feature = "stock")]
#[test]
fn a_stock_model_takes_the_same_objectives() -> Result<()> {
    for name in ["llama", "gemma2"] {
        let engine = Engine::new(ZeroConfig::stage3(), Group::single(&Device::Cpu))?;
        let actual = gradients(&ByTokens, name, Some(Implementation::Stock), engine)?;
        assert_gradients(&actual, &read_tensors(case(name).join("grads.safetensors")), name);
    }
    Ok(())
}

#[test]
fn a_sum_over_a_sample_is_refused_where_ranks_share_its_tokens() {
    let mut config = ZeroConfig::stage3();
    config.sequence_parallel = 2;
    let run = move |group| gradients(&Squares, "llama", None, Engine::new(config.clone(), group)?);
    let error = in_time(move || Group::threads(2, run)).unwrap_err().to_string();
    assert!(error.contains("all of its tokens on one rank"), "{error}");
}
