//! LoRA and a new head in a user's own model, built from candle-zero-nn's layers.

use std::path::Path;

use candle_core::{DType, Device, Module, Result, Tensor};
use candle_nn::VarBuilder;
use candle_zero::{Engine, Group, Lora, Stage, Unit, Weights, ZeroConfig, may_be_new};
use tempfile::TempDir;

use crate::lora::{ADAPTER, PREFIX};
use crate::support::*;

/// A frozen embedding, then residual blocks of candle-zero-nn's layers: its gradients, and its weights before and after.
fn train_own_model(stage: Stage, ranks: usize, recompute: bool, saved: &Path) -> [Tensors; 3] {
    let saved = saved.to_owned();
    let train = move |group: Group| {
        let mut config = ZeroConfig::new(stage);
        let mut lora = Lora::new(2, &["up", "head"]);
        (lora.dropout, config.optimizer.learning_rate, config.optimizer.weight_decay) = (0.2, 0.1, 0.1);
        (config.lora, config.recompute) = (Some(lora), recompute);
        let mut engine = Engine::new(config, group.clone())?;
        let (table, blocks, head) = engine.load(&Weights::random(), |vb| {
            let block = |vb: VarBuilder| {
                Ok((candle_zero_nn::linear(5, 7, vb.pp("up"))?, candle_zero_nn::linear_no_bias(7, 5, vb.pp("down"))?))
            };
            let blocks = (0..2).map(|index| Unit::new(vb.pp("blocks").pp(index), block)).collect::<Result<Vec<_>>>()?;
            Ok((
                candle_zero_nn::embedding(9, 5, vb.pp("table"))?,
                blocks,
                candle_zero_nn::linear_no_bias(5, 9, vb.pp("head"))?,
            ))
        })?;
        let (before, mut gradients) = (engine.weights()?, Tensors::new());
        for _ in 0..2 {
            for batch in engine.micro_batches(&[1u32, 2, 3, 5, 7, 8], 6 / ranks) {
                let keys: Vec<u64> = batch.rows().iter().map(|&token| token.into()).collect();
                let loss_sum = candle_zero::with_sample_keys(&keys, || {
                    let mut x = table.forward(&Tensor::new(batch.rows(), &Device::Cpu)?)?;
                    for block in &blocks {
                        x = block
                            .run(&[&x], |(up, down), x| {
                                Ok(vec![(&x[0] + down.forward(&up.forward(&x[0])?.tanh()?)?)?])
                            })?
                            .remove(0);
                    }
                    head.cross_entropy_sum(&x, &batch.rows().iter().map(|token| Some(token - 1)).collect::<Vec<_>>())
                })?;
                engine.backward(&loss_sum, keys.len())?;
            }
            gradients = engine.gradients()?;
            engine.step()?;
        }
        engine.save(&saved, DType::F32)?;
        Ok([gradients, before, engine.weights()?])
    };
    in_time(move || Group::threads(ranks, train)).unwrap().remove(0)
}

#[test]
fn adapters_behind_a_frozen_input_train_under_recompute_and_the_base_stays() {
    let folder = TempDir::new().unwrap();
    let [expected, ..] = train_own_model(Stage::Replicated, 1, false, folder.path());
    assert!(expected.len() == 6 && expected.values().all(|gradient| norm(gradient) > 1e-3));
    let [gradients, before, after] = train_own_model(Stage::Weights, 3, true, folder.path());
    assert_gradients(&gradients, &expected, "recompute");
    for (name, after) in &after {
        assert_eq!(distance(after, &before[name]) > 0.0, name.contains(".lora_"), "{name}");
    }
    let saved = read_tensors(folder.path().join(ADAPTER));
    assert!(
        saved.len() == 6 && saved.iter().all(|(name, saved)| distance(saved, &after[&name[PREFIX.len()..]]) == 0.0)
    );
    assert_eq!(Lora::open(folder.path()).unwrap().target_modules, ["up", "head"]);
}

#[test]
fn a_new_head_is_the_same_on_any_layout_and_any_other_missing_tensor_is_an_error() {
    let load = |ranks: usize, lora: Option<Lora>, stored: Tensors| {
        let load = move |group: Group| -> Result<(Tensors, Tensors)> {
            let mut config = ZeroConfig::stage3();
            config.lora = lora.clone();
            let mut engine = Engine::new(config, group)?;
            engine.load(&Weights::from_tensors(stored.clone()), |vb: VarBuilder| {
                Ok([
                    candle_zero_nn::linear(9, 9, vb.pp("body"))?,
                    candle_zero_nn::linear(9, 30, may_be_new(vb.pp("classifier")))?,
                ])
            })?;
            let folder = TempDir::new()?;
            engine.save(folder.path(), engine.dtype())?;
            let saved = Some(folder.path().join(ADAPTER)).filter(|file| file.exists());
            Ok((engine.weights()?, saved.map(read_tensors).unwrap_or_default()))
        };
        in_time(move || Group::threads(ranks, load)).map(|mut ranks| ranks.remove(0))
    };
    let ones =
        |(name, shape): (&str, &[usize])| (name.to_owned(), Tensor::ones(shape, DType::F32, &Device::Cpu).unwrap());
    let body: Tensors = [("body.weight", &[9, 9][..]), ("body.bias", &[9])].map(ones).into();
    let (one, three) = (load(1, None, body.clone()).unwrap().0, load(3, None, body.clone()).unwrap().0);
    assert!(
        one.len() == 4 && one.iter().all(|(name, values)| distance(values, &three[name]) == 0.0 && norm(values) > 0.0)
    );
    assert_eq!(distance(&one["body.weight"], &body["body.weight"]), 0.0);

    let saved = load(1, Some(Lora::new(2, &[Lora::ALL_LINEAR])), body.clone()).unwrap().1;
    let mut names: Vec<&str> = saved.keys().map(|name| &name[PREFIX.len()..]).collect();
    names.sort_unstable();
    assert_eq!(names, ["body.lora_A.weight", "body.lora_B.weight", "classifier.bias", "classifier.weight"]);

    let without_bias: Tensors = [ones(("body.weight", &[9, 9]))].into();
    let half_a_head = body.into_iter().chain([ones(("classifier.bias", &[30]))]).collect();
    for (stored, missing) in [(without_bias, "body.bias"), (half_a_head, "classifier.weight")] {
        let error = load(3, None, stored).unwrap_err().to_string();
        assert!(error.contains(&format!("tensor {missing} is not in")), "{error}");
    }
}

#[test]
fn a_merge_is_right_where_shards_begin_inside_a_row() -> Result<()> {
    let matrix = |rows: usize, columns: usize| {
        Tensor::from_iter((0..rows * columns).map(|at| ((at * at + rows) as f32).sin()), &Device::Cpu)?
            .reshape((rows, columns))
    };
    let (weight, a, b) = (matrix(30, 11)?, matrix(2, 11)?, matrix(30, 2)?);
    let expected = (&weight + (b.matmul(&a)? * 4.0)?)?;
    let stored = [("fc.weight", weight), ("fc.lora_A.weight", a), ("fc.lora_B.weight", b)];
    let stored = Weights::from_tensors(stored.map(|(name, values)| (name.to_owned(), values)).into());
    let build = |vb: VarBuilder| candle_zero_nn::linear_no_bias(11, 30, vb.pp("fc"));
    let merged = Lora::new(2, &["fc"]).merge(&stored, build)?;
    let load = move |group: Group| {
        let mut engine = Engine::new(ZeroConfig::inference(), group)?;
        engine.load(&merged, build).and_then(|_| engine.weights())
    };
    let loaded = in_time(move || Group::threads(3, load))?.remove(0);
    assert!(distance(&loaded["fc.weight"], &expected) < 1e-6 * norm(&expected));
    Ok(())
}
