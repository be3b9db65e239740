//! Mistakes in a user's own model or loop that would otherwise train on in silence, and their harmless look-alikes.

use std::collections::HashMap;

use candle_core::{D, DType, Device, IndexOp, Module, Result, Tensor};
use candle_nn::{Init, Linear, VarBuilder, VarMap, linear};
use candle_zero::error::{EngineError, cause};
use candle_zero::{Engine, Group, Stage, Unit, Weights, ZeroConfig};
use candle_zero_layers::Workload;
use candle_zero_models::ModelSpec;
use candle_zero_nn::ops::dropout;

use crate::support::*;

const WIDTH: usize = 8;

fn values(dims: &[usize]) -> Tensor {
    let values = (0..dims.iter().product()).map(|at: usize| ((at * at + 1) as f32).sin());
    Tensor::from_iter(values, &Device::Cpu).unwrap().reshape(dims).unwrap()
}

fn layer(vb: VarBuilder) -> Result<Unit<Linear>> {
    Unit::new(vb.pp("layer"), |vb| linear(WIDTH, WIDTH, vb))
}

fn loaded<M>(
    config: ZeroConfig,
    group: &Group,
    build: impl FnOnce(VarBuilder<'static>) -> Result<M>,
) -> Result<(Engine, M)> {
    let mut zero = Engine::new(config, group.clone())?;
    let model = zero.load(&Weights::random(), build)?;
    Ok((zero, model))
}

fn with(change: impl FnOnce(&mut ZeroConfig)) -> ZeroConfig {
    let mut config = ZeroConfig::stage3();
    change(&mut config);
    config
}

fn step(zero: &mut Engine, output: &Tensor) -> Result<f64> {
    Ok(zero.backward_step(&output.sqr()?.sum_all()?, 1)?.loss.unwrap())
}

/// Fails unless the outcome is an engine's error that fits the pattern. Gives its message.
macro_rules! refusal {
    ($outcome:expr, $($pattern:tt)*) => {{
        let error = $outcome.map(drop).expect_err("it was not refused");
        assert!(matches!(cause::<EngineError>(&error), Some($($pattern)*)), "{error}");
        error.to_string()
    }};
}

#[test]
fn ranks_with_other_settings_are_told_the_first_difference() {
    type Change = fn(&mut ZeroConfig);
    let changes: [(&str, Change); 8] = [
        ("`learning_rate`: rank 0 has 5e-5, but rank 2 has 0.0005", |config| config.optimizer.learning_rate = 5e-4),
        ("`seed`", |config| config.seed = 1),
        ("`max_grad_norm`", |config| config.max_grad_norm = None),
        ("`stage`", |config| (config.stage, config.seed) = (Stage::Gradients, 1)),
        ("`freeze`", |config| config.freeze = vec!["bias".to_owned()]),
        ("`prefetch`", |config| config.prefetch = 2),
        ("`sequence_parallel`", |config| config.sequence_parallel = 3),
        ("the optimizer", |config| {
            config.optimizer.algorithm = std::sync::Arc::new(candle_zero::optimizer::Lion::default())
        }),
    ];
    let on_last_rank = |change: Change| {
        Group::threads(3, |group| {
            loaded(
                with(|config| {
                    if group.rank() == 2 {
                        change(config)
                    }
                }),
                &group,
                layer,
            )
            .map(drop)
        })
    };
    for (words, change) in changes {
        let message = refusal!(on_last_rank(change), EngineError::RanksDisagree { ranks: [0, 2], .. });
        assert!(message.contains(words), "{message}");
    }
    on_last_rank(|config| (config.disk_folder, config.memory_limit) = (Some("own".into()), Some(1 << 30))).unwrap();
}

#[test]
fn ranks_with_other_models_or_weights_are_told_the_first_difference() {
    type Build = fn(VarBuilder, usize) -> Result<()>;
    let builds: [(&str, Build); 4] = [
        ("shape of head.weight: rank 0 has [4, 32], but rank 1 has [5, 32]", |vb, rank| {
            linear(32, 4 + rank, vb.pp("head")).map(drop)
        }),
        ("number 1: rank 0 has a, but rank 1 has b", |vb, rank| vb.get(4, ["a", "b"][rank]).map(drop)),
        ("number 2: rank 0 has none, but rank 1 has 1", |vb, rank| {
            (0..=rank).try_for_each(|at| vb.get(4, &at.to_string()).map(drop))
        }),
        ("what a starts from", |vb, rank| vb.get_with_hints(4, "a", Init::Const(rank as f64)).map(drop)),
    ];
    for (words, build) in builds {
        let outcome =
            Group::threads(2, |group| loaded(ZeroConfig::stage3(), &group, |vb| build(vb, group.rank())).map(drop));
        let message = refusal!(outcome, EngineError::RanksDisagree { .. });
        assert!(message.contains(words), "{message}");
    }

    let folder = tempfile::TempDir::new().unwrap();
    for (config, ranks, from_files, named) in [
        (ZeroConfig::new(Stage::Replicated), 2, false, [0, 1]),
        (with(|config| config.shard_group_size = Some(2)), 4, false, [0, 2]),
        (ZeroConfig::stage3(), 2, true, [0, 1]),
    ] {
        let outcome = Group::threads(ranks, |group| {
            let tensors = HashMap::from([("a".to_owned(), (values(&[4]) + group.rank() as f64)?)]);
            let file = folder.path().join(format!("{}.safetensors", group.rank()));
            candle_core::safetensors::save(&tensors, &file)?;
            let weights = if from_files { Weights::open(&[file])? } else { Weights::from_tensors(tensors) };
            Engine::new(config.clone(), group)?.load(&weights, |vb| vb.get(4, "a"))
        });
        let error = outcome.unwrap_err();
        assert!(matches!(cause(&error), Some(EngineError::RanksDisagree { ranks, .. }) if *ranks == named), "{error}");
    }
}

#[test]
fn a_second_model_is_sent_to_an_engine_of_its_own_and_stays_frozen_there() -> Result<()> {
    let group = Group::single(&Device::Cpu);
    let both = loaded(ZeroConfig::stage3(), &group, |vb| Ok((layer(vb.clone())?, layer(vb)?)));
    let (mut zero, _) = loaded(ZeroConfig::stage3(), &group, layer)?;
    for message in [
        refusal!(both, EngineError::SecondModel),
        refusal!(zero.load(&Weights::random(), layer), EngineError::SecondModel),
    ] {
        assert!(message.contains("ZeroConfig::inference()"), "{message}");
    }

    let margins = Group::threads(2, |group| {
        let (mut zero, policy) = loaded(with(|config| config.optimizer.learning_rate = 0.1), &group, layer)?;
        let (_frozen, reference) = loaded(ZeroConfig::inference(), &group, layer)?;
        let (x, mut margins) = (values(&[2, WIDTH]), Vec::new());
        for _ in 0..2 {
            let margin = (policy.forward(&x)? - reference.forward(&x)?)?.sum_all()?;
            margins.push(zero.backward_step(&margin.neg()?, 1)?.loss.unwrap());
        }
        Ok(margins)
    })?;
    assert!(margins[0][0] == 0.0 && margins[0][1] < -0.1, "{margins:?}");
    Ok(())
}

#[test]
fn a_model_of_another_engine_in_the_loss_is_named() {
    for (other, follows_policy) in [(ZeroConfig::stage3(), false), (ZeroConfig::inference(), true)] {
        let outcome = Group::threads(2, |group| {
            let (mut zero, policy) = loaded(ZeroConfig::stage3(), &group, layer)?;
            let (_other, reference) = loaded(other.clone(), &group, layer)?;
            let (x, y) = (values(&[2, WIDTH]), policy.forward(&values(&[2, WIDTH]))?);
            step(&mut zero, &(reference.forward(if follows_policy { &y } else { &x })? + &y)?)
        });
        let message = refusal!(outcome, EngineError::ForeignModel);
        assert!(message.contains("no_grad") && !message.contains("Tensor::backward"), "{message}");
    }
}

#[test]
fn a_var_that_is_not_the_engines_is_refused_inside_a_unit_and_outside() {
    let train = |is_inside: bool, is_detached: bool| {
        Group::threads(2, |group| {
            let (mut zero, trunk) = loaded(ZeroConfig::stage3(), &group, layer)?;
            // A step without targets does not use the checks up.
            zero.backward_step(&trunk.forward(&values(&[2, WIDTH]))?.sum_all()?, 0)?;
            let head = VarBuilder::from_varmap(&VarMap::new(), DType::F32, &Device::Cpu).get((WIDTH, 3), "head")?;
            let (head, x) = (if is_detached { head.detach() } else { head }, values(&[2, WIDTH]));
            let output = match is_inside {
                true => trunk.run(&[&x], move |trunk, x| Ok(vec![trunk.forward(&x[0])?.matmul(&head)?]))?.remove(0),
                false => trunk.forward(&x)?.matmul(&head)?,
            };
            step(&mut zero, &output)
        })
    };
    for is_inside in [false, true] {
        let message = refusal!(train(is_inside, false), EngineError::ForeignVar { .. });
        assert!(message.contains("[8, 3]") && message.contains("Engine::load"), "{message}");
        train(is_inside, true).unwrap();
    }
}

#[test]
fn a_recompute_that_differs_from_its_forward_is_found() {
    let train = |drop_out: fn(&Tensor, f32) -> Result<Tensor>, rows: usize| {
        Group::threads(2, |group| {
            let (mut zero, unit) = loaded(with(|config| config.recompute = true), &group, layer)?;
            // A small branch beside the residual, as in a deep model.
            let block =
                move |layer: &Linear, x: &[Tensor]| Ok(vec![(&x[0] + drop_out(&layer.forward(&x[0])?, 0.1)? * 0.01)?]);
            step(&mut zero, &unit.run(&[&values(&[rows, WIDTH])], block)?[0])
        })
    };
    for rows in [40, 2000] {
        let message = refusal!(train(candle_nn::ops::dropout, rows), EngineError::RecomputeDiffers { .. });
        assert!(message.contains("layer.weight"), "{message}");
        train(dropout, rows).unwrap();
    }
}

type Split = fn(&Tensor) -> Result<Vec<Tensor>>;
type Softmax = fn(&Tensor) -> Result<Tensor>;

fn attention(qkv: &Tensor, split: Split, softmax: Softmax) -> Result<Tensor> {
    let parts = split(qkv)?.iter().map(Tensor::contiguous).collect::<Result<Vec<_>>>()?;
    softmax(&parts[0].matmul(&parts[1].t()?)?)?.matmul(&parts[2])
}

#[test]
fn a_cut_behind_a_fused_projection_is_found() {
    fn thirds(tensor: &Tensor) -> Result<Vec<Tensor>> {
        (0..3).map(|at| tensor.i(at)).collect()
    }
    let splits: [Split; 4] = [
        |qkv| qkv.chunk(3, D::Minus1),
        |qkv| thirds(&qkv.reshape((2, (), 3, 2, WIDTH / 2))?.permute((2, 0, 3, 1, 4))?),
        |qkv| thirds(&qkv.reshape((2, (), 3, 2, WIDTH / 2))?.permute((2, 0, 3, 1, 4))?.contiguous()?),
        // Each head has its q, k and v side by side.
        |qkv| qkv.reshape((2, (), 2, 3 * WIDTH / 2))?.transpose(1, 2)?.chunk(3, D::Minus1),
    ];
    let train = |split: Split, softmax: Softmax, place: usize, tokens: usize, config: ZeroConfig| {
        Group::threads(2, |group| {
            let (mut zero, (unit, plain, ours)) = loaded(config.clone(), &group, |vb| {
                let vb = vb.pp("qkv");
                Ok((
                    (place == 0).then(|| Unit::new(vb.clone(), |vb| linear(WIDTH, 3 * WIDTH, vb))).transpose()?,
                    (place == 1).then(|| linear(WIDTH, 3 * WIDTH, vb.clone())).transpose()?,
                    (place == 2).then(|| candle_zero_nn::linear(WIDTH, 3 * WIDTH, vb.clone())).transpose()?,
                ))
            })?;
            let x = values(&[2, tokens, WIDTH]);
            let output = match (unit, plain, ours) {
                (Some(unit), ..) => {
                    unit.run(&[&x], move |qkv, x| Ok(vec![attention(&qkv.forward(&x[0])?, split, softmax)?]))?.remove(0)
                }
                (_, Some(qkv), _) => attention(&qkv.forward(&x)?, split, softmax)?,
                (.., qkv) => attention(&qkv.unwrap().forward(&x)?, split, softmax)?,
            };
            step(&mut zero, &output)
        })
    };
    let (upstream, ours) = (candle_nn::ops::softmax_last_dim, candle_zero_nn::ops::softmax_last_dim);
    for (split, place) in splits.into_iter().flat_map(|split| (0..3).map(move |place| (split, place))) {
        let outcome = train(split, upstream, place, 5, ZeroConfig::stage3());
        let message = refusal!(outcome, EngineError::PartialGradient { .. });
        assert!(message.contains("qkv.weight") && message.contains("softmax"), "{message}");
        train(split, upstream, place, 5, with(|config| config.allow_unused = vec!["qkv".to_owned()])).unwrap();
        // Over one token, the gradients of q and k are zero, and rightly so.
        for tokens in [1, 5] {
            train(split, ours, place, tokens, ZeroConfig::stage3()).unwrap();
        }
    }
}

#[test]
fn rows_that_rightly_get_no_gradient_are_no_cut() -> Result<()> {
    let (mut zero, (words, positions, gate, head)) =
        loaded(ZeroConfig::stage3(), &Group::single(&Device::Cpu), |vb| {
            let table = |name| vb.get_with_hints((3 * WIDTH, WIDTH), name, Init::Randn { mean: 0.0, stdev: 1.0 });
            Ok((
                table("words")?,
                table("positions")?,
                vb.get((2 * WIDTH, WIDTH), "gate")?,
                linear(WIDTH, 16, vb.pp("head"))?,
            ))
        })?;
    let ids = Tensor::arange(16u32, 24, &Device::Cpu)?;
    let x = (words.index_select(&ids, 0)? + positions.narrow(0, 0, WIDTH)?)?;
    // Both halves start at zero, so the second gets no gradient yet.
    let halves = x.matmul(&gate.t()?)?.chunk(2, 1)?;
    let x = (&x + (&halves[0] * (&halves[1] + 1.0)?)?)?;
    // The last token alone, and a vocabulary without its padding.
    step(&mut zero, &head.forward(&x.narrow(0, WIDTH - 1, 1)?)?.narrow(1, 0, 11)?).map(drop)
}

#[test]
fn a_released_weight_is_blamed_by_the_errors_type_and_not_its_words() {
    let outside = Group::threads(2, |group| {
        let (_zero, unit) = loaded(ZeroConfig::stage3(), &group, layer)?;
        values(&[2, WIDTH]).matmul(unit.weight())
    });
    assert!(refusal!(outside, EngineError::ReleasedWeight { .. }).contains("outside its unit"));

    let group = Group::single(&Device::Cpu);
    type Use = fn(&Tensor) -> Result<Tensor>;
    let uses: [Use; 5] = [
        Tensor::sqr,
        Tensor::sum_all,
        |weight| weight * 2.0,
        |weight| weight.to_dtype(DType::F64),
        |weight| values(&[4, 4]).matmul(weight).map_err(|error| error.context("in the model")),
    ];
    for using in uses {
        let outcome = loaded(ZeroConfig::stage3(), &group, |vb| using(&vb.get((4, 4), "weight")?));
        refusal!(outcome, EngineError::ComputesWhileLoading { .. });
    }
    let error = loaded::<()>(ZeroConfig::stage3(), &group, |_| candle_core::bail!("NF4 has no tensor")).err().unwrap();
    assert!(cause::<EngineError>(&error).is_none(), "{error}");
}

/// The losses of three steps on the same rows with no update, which differ by their masks alone.
fn losses_with_dropout(config: ZeroConfig, ranks: usize, rows_each: usize, calls: usize) -> Vec<f64> {
    let rows: Vec<Vec<f32>> = values(&[14, 3 * WIDTH]).to_vec2().unwrap();
    let train = |group: Group| {
        let (mut zero, unit) = loaded(config.clone(), &group, layer)?;
        let one_step = |_| {
            for part in rows.chunks(rows.len() / calls) {
                for batch in zero.micro_batches(part, rows_each) {
                    let x = dropout(&Tensor::new(batch.rows().concat(), &Device::Cpu)?.reshape(((), 3, WIDTH))?, 0.3)?;
                    let y =
                        unit.run(&[&x], |layer, x| Ok(vec![dropout(&layer.forward(&x[0].flatten_to(1)?)?, 0.3)?]))?;
                    zero.backward(&dropout(&y[0], 0.3)?.sqr()?.sum_all()?, batch.count(batch.rows().len()))?;
                }
            }
            zero.step().map(|step| [step.loss.unwrap(), step.grad_norm.unwrap()])
        };
        (0..3).map(one_step).collect::<Result<Vec<_>>>()
    };
    Group::threads(ranks, train).unwrap().remove(0).concat()
}

#[test]
fn the_plain_loop_with_dropout_gives_one_result_on_any_layout() {
    let config = |recompute, seed| {
        with(|config| (config.optimizer.learning_rate, config.recompute, config.seed) = (0.0, recompute, seed))
    };
    let expected = losses_with_dropout(config(false, 42), 1, 14, 1);
    assert!((expected[0] - expected[2]).abs() > 1e-3 * expected[0], "each step has new masks: {expected:?}");
    for (recompute, ranks, rows_each, calls) in [(true, 1, 3, 1), (false, 2, 1, 1), (true, 3, 2, 1), (true, 4, 1, 2)] {
        for (actual, expected) in
            losses_with_dropout(config(recompute, 42), ranks, rows_each, calls).iter().zip(&expected)
        {
            assert_close(*actual, *expected, 1e-5, &format!("{ranks} ranks with {rows_each} rows each"));
        }
    }
}

#[test]
fn each_engine_has_its_own_masks() -> Result<()> {
    let group = Group::single(&Device::Cpu);
    let start =
        |seed| loaded(with(|config| (config.optimizer.learning_rate, config.seed) = (0.0, seed)), &group, layer);
    let forward = |unit: &Unit<Linear>, x: &Tensor| {
        dropout(&unit.run(&[x], |layer, x| Ok(vec![dropout(&layer.forward(&x[0])?, 0.5)?]))?[0], 0.5)
    };
    let x = values(&[16, WIDTH]);
    let losses = |between: &dyn Fn() -> Result<()>, drops_input: bool| -> Result<Vec<f64>> {
        let (mut zero, unit) = start(1)?;
        let one_step = |_| {
            between()?;
            step(&mut zero, &forward(&unit, &dropout(&x, if drops_input { 0.5 } else { 0.0 })?)?)
        };
        (0..3).map(one_step).collect()
    };
    let alone = losses(&|| Ok(()), true)?;
    assert!(alone[0] != alone[1] && alone[1] != alone[2], "{alone:?}");
    let evaluates = || start(2).and_then(|(other, unit)| other.no_grad(|| forward(&unit, &x)).map(drop));
    assert_eq!(losses(&evaluates, true)?, alone);
    let trains = || start(2).and_then(|(mut other, unit)| step(&mut other, &forward(&unit, &x)?).map(drop));
    assert_eq!(losses(&trains, true)?, alone);
    Ok(())
}

#[test]
fn the_plan_asks_whether_the_head_is_trained() -> Result<()> {
    let head_bytes = |name: &str, freeze: &[&str]| {
        let spec = ModelSpec::new(&read_json(case(name).join("config.json")), &Default::default())?;
        let zero = &with(|config| config.freeze = freeze.iter().map(|&name| name.to_owned()).collect());
        let workload = Workload { rows: 1, input_tokens: 8, target_tokens: 8, zero, on_gpu: false };
        spec.outline(zero, &Weights::random()).map(|outline| outline.activations(workload).unwrap().head)
    };
    let trains_head = |name, freeze| Result::Ok(head_bytes(name, &[freeze])? == head_bytes(name, &[])?);
    for (name, freeze, expected) in [
        ("llama", "lm_head", false),
        ("llama", "embed_tokens", true),
        ("llama_tied", "embed_tokens", false),
        ("llama_tied", "norm", true),
        ("t5_gated", "lm_head", false),
        ("t5_gated", "shared", true),
        ("bert_classify", "classifier", false),
    ] {
        assert_eq!(trains_head(name, freeze)?, expected, "{name} with {freeze} frozen");
    }
    let config = read_json(case("llama").join("config.json"));
    let (frozen, trained) = (head_bytes("llama", &["lm_head"])?, head_bytes("llama", &[])?);
    let [vocabulary, width] = ["vocab_size", "hidden_size"].map(|key| config[key].as_u64().unwrap());
    assert_eq!(trained - frozen, 4 * vocabulary * width);
    Ok(())
}

#[cfg(feature = "cuda")]
#[test]
fn a_second_engine_keeps_the_gpus_limit_and_peak() {
    const MIB: usize = 1 << 20;
    crate::heap::alone(|| {
        let group = Group::from_env().unwrap();
        let engine = |mebibytes: usize| {
            Engine::new(with(|config| config.memory_limit = Some((mebibytes * MIB) as u64)), group.clone()).unwrap()
        };
        let fits = |mebibytes: usize| candle_zero_kernels::empty(mebibytes * MIB, DType::U8, group.device()).is_ok();
        let _first = engine(1024);
        assert!(fits(512));
        drop(engine(4096));
        let _second = engine(128);
        assert!(candle_zero_kernels::cuda::peak_bytes(group.device()).unwrap() >= (512 * MIB) as u64);
        // Frees that are still queued, as on a busy GPU, may leave the pool in pieces.
        group.device().synchronize().unwrap();
        assert!(fits(512), "the second engine has lowered the limit");
        assert!(!fits(2048), "an engine has lifted the limit");
    });
}
