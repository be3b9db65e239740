//! Ordinary candle code under the engine: experts, generation, dropout, and the mistakes that must be errors.

use candle_core::{DType, Device, IndexOp, Module, Result, Tensor, Var};
use candle_zero::{Engine, Stage, Unit, ZeroConfig, with_sample_keys};
use candle_zero_models::{Batch, Implementation, Model, ModelOptions, ModelSpec, Sample};
use candle_zero_nn::{self as nn, Linear, VarBuilder};
use candle_zero_transformers::models::{gemma2, llama};
use candle_zero_transformers::training::CausalLm;

use crate::stock::CASES;
use crate::stock_support::*;
use crate::support::*;

fn experts(vb: VarBuilder) -> Result<Vec<Linear>> {
    (0..3).map(|expert| nn::linear(4, 4, vb.pp("experts").pp(expert))).collect()
}

/// Rank 0 skips the expert that rank 1 calls twice, and neither calls the last.
fn routed(experts: &[Linear], xs: &Tensor, rank: usize) -> Result<Tensor> {
    [&[0][..], &[0, 1, 1]][rank].iter().try_fold(xs.clone(), |xs, &expert| experts[expert].forward(&xs)?.tanh())
}

fn rows(rank: usize) -> Tensor {
    noise((2, 4), &format!("rank {rank}"))
}

/// candle's own gradients of `loss`, for the tensors that get one.
fn plain_gradients(tensors: &Tensors, loss: impl Fn(VarBuilder<'static>) -> Result<Tensor>) -> Tensors {
    let vars: Tensors =
        tensors.iter().map(|(name, t)| (name.clone(), Var::from_tensor(t).unwrap().into_inner())).collect();
    let grads = loss(plain(&vars)).unwrap().backward().unwrap();
    vars.iter().filter_map(|(name, var)| Some((name.clone(), grads.get(var)?.detach()))).collect()
}

#[test]
fn ranks_may_use_different_experts_of_one_unit_and_an_idle_one_stays_put() {
    let build = |vb: VarBuilder<'static>| Unit::new(vb.pp("layers.0"), experts);
    let tensors = invent_weights(build).unwrap();
    let expected = plain_gradients(&tensors, |vb| {
        let unit = build(vb)?;
        (score(&routed(&unit, &rows(0), 0)?)? + score(&routed(&unit, &rows(1), 1)?)?)? / 2.0
    });
    for as_unit in [true, false] {
        let mut config = stage3_with_recompute();
        config.optimizer.weight_decay = 0.1;
        let ranks = on_ranks(2, config, &tensors, build, move |zero, unit| {
            let rank = zero.group().rank();
            let output = match as_unit {
                true => {
                    unit.run(&[&rows(rank)], move |experts, xs| Ok(vec![routed(experts, &xs[0], rank)?]))?.remove(0)
                }
                false => routed(&unit, &rows(rank), rank)?,
            };
            zero.backward(&score(&output)?, 1)?;
            let gradients = zero.gradients()?;
            zero.step()?;
            Ok((gradients, zero.weights()?))
        });
        let (mut gradients, after) = ranks.unwrap().remove(0);
        gradients.retain(|name, _| !name.contains("experts.2"));
        assert_gradients(&gradients, &expected, "experts");
        for (name, before) in &tensors {
            assert_eq!(distance(&after[name], before) == 0.0, name.contains("experts.2"), "{name}");
        }
    }
}

#[test]
fn ranks_that_run_different_units_get_an_error_that_names_them() {
    let tensors = invent_weights(experts).unwrap();
    let outcome = on_ranks(2, ZeroConfig::stage3(), &tensors, experts, |zero, experts| {
        let rank = zero.group().rank();
        zero.backward_step(&score(&routed(&experts, &rows(rank), rank)?)?, 1)
    });
    let error = outcome.unwrap_err().to_string();
    assert!(error.contains("rank") && error.contains("same order"), "{error}");
}

fn two_layers(vb: VarBuilder) -> Result<[Linear; 2]> {
    Ok([nn::linear(4, 4, vb.pp("layers.0"))?, nn::linear(4, 4, vb.pp("layers.1"))?])
}

#[test]
fn the_audit_names_a_tensor_behind_a_cut_in_the_graph() {
    let tensors = invent_weights(two_layers).unwrap();
    let outcome = on_ranks(2, ZeroConfig::stage3(), &tensors, two_layers, |zero, [first, second]| {
        let cut = candle_nn::ops::softmax_last_dim(&first.forward(&rows(0))?)?;
        zero.backward_step(&score(&second.forward(&cut)?)?, 1)
    });
    let error = outcome.unwrap_err().to_string();
    assert!(error.contains("layers.0.weight") && !error.contains("layers.1"), "{error}");
}

#[test]
fn using_a_released_weight_is_an_error() {
    let build = |vb: VarBuilder<'static>| Unit::new(vb.pp("layers.0"), |vb| vb.get((4, 4), "weight"));
    on_ranks(2, ZeroConfig::stage3(), &invent_weights(build).unwrap(), build, |zero, unit| {
        let ids = Tensor::new(&[1u32], &Device::Cpu)?;
        type Use<'a> = &'a dyn Fn(&Tensor) -> Result<Tensor>;
        let uses: [Use; 9] = [
            &|weight| rows(0).matmul(weight),
            &|weight| weight.t()?.matmul(weight),
            &|weight| weight.broadcast_add(&rows(0).i(0)?),
            &|weight| weight.sum_all(),
            &|weight| weight.index_select(&ids, 0),
            &|weight| weight.force_contiguous(),
            &|weight| Linear::new(weight.clone(), None).forward(&rows(0)),
            &|weight| nn::ops::rms_norm(&rows(0), &weight.i(0)?, 1e-3),
            &|weight| {
                nn::attention::fused(
                    &weight.reshape((1, 2, 2, 4))?,
                    &rows(0).reshape((1, 1, 2, 4))?,
                    &rows(0).reshape((1, 1, 2, 4))?,
                    1.0,
                    false,
                    None,
                )
            },
        ];
        let all_fail = || uses.iter().all(|using| using(&unit).is_err()) && unit.to_vec2::<f32>().is_err();
        assert!(all_fail(), "before the first gather");
        let output = unit.run(&[&rows(0)], |weight, xs| Ok(vec![xs[0].matmul(weight)?]))?;
        zero.backward_step(&score(&output[0])?, 1)?;
        assert!(all_fail(), "after a step");
        Ok(())
    })
    .unwrap();
}

#[test]
fn a_unit_takes_any_number_of_inputs_and_outputs() {
    let build = |vb: VarBuilder<'static>| {
        Ok((two_layers(vb.clone())?, Unit::new(vb.pp("mixer"), |vb| vb.get((4, 4), "weight"))?))
    };
    let loss = |([first, second], mixer): ([Linear; 2], Unit<Tensor>)| {
        let (a, b) = (first.forward(&rows(0))?, second.forward(&rows(1))?);
        let outputs = mixer.run(&[&a, &b, &a.tanh()?, &rows(2), &b.sin()?], |weight, xs| {
            Ok(vec![(&xs[0] * &xs[1])?.matmul(weight)?, (&xs[2] + &xs[3])?, xs[4].matmul(&weight.t()?)?, xs[0].sqr()?])
        })?;
        score(&Tensor::cat(&outputs[..3], 1)?)
    };
    let tensors = invent_weights(build).unwrap();
    let expected = plain_gradients(&tensors, |vb| loss(build(vb)?));
    for config in [ZeroConfig::stage3(), stage3_with_recompute()] {
        let gradients = on_ranks(2, config, &tensors, build, move |zero, model| {
            zero.backward(&loss(model)?, 1)?;
            zero.gradients()
        });
        assert_gradients(&gradients.unwrap()[0], &expected, "five inputs and four outputs");
    }
}

#[test]
fn dropout_without_keys_survives_recompute_and_changes_from_call_to_call() {
    let build = |vb: VarBuilder<'static>| Unit::new(vb.pp("layers.0"), |vb| nn::linear(4, 16, vb));
    let tensors = invent_weights(build).unwrap();
    let [kept, recomputed] = [ZeroConfig::stage3(), stage3_with_recompute()].map(|config| {
        let mut ranks = on_ranks(1, config, &tensors, build, |zero, unit| {
            let run = || unit.run(&[&rows(0)], |layer, xs| Ok(vec![nn::ops::dropout(&layer.forward(&xs[0])?, 0.5)?]));
            let (first, second) = (run()?.remove(0), run()?.remove(0));
            assert!(distance(&first, &second) > 0.1);
            assert!(with_sample_keys(&[1, 2, 3], run).is_err(), "three keys for two samples");
            zero.backward(&score(&(first + second.sqr()?)?)?, 1)?;
            zero.gradients()
        });
        ranks.as_mut().unwrap().remove(0)
    });
    assert_gradients(&recomputed, &kept, "dropout");
}

fn load(
    name: &str,
    implementation: Implementation,
    dropout: Option<f32>,
) -> (Tensors, impl Fn(VarBuilder<'static>) -> Result<Model> + Clone + use<>) {
    let mut options = ModelOptions::default();
    (options.implementation, options.dropout) = (Some(implementation), dropout);
    let spec = ModelSpec::new(&read_json(case(name).join("config.json")), &options).unwrap();
    (read_tensors(case(name).join("model.safetensors")), move |vb| spec.build(vb))
}

fn samples(name: &str, count: usize) -> Vec<Sample> {
    let sample = |row: &serde_json::Value| {
        let labels = row["labels"].as_array().unwrap().iter().map(|label| Some(label.as_u64()? as u32));
        Sample::new(serde_json::from_value(row["input_ids"].clone()).unwrap(), labels.collect())
    };
    read_lines(case(name).join("train.jsonl")).iter().take(count).map(sample).collect()
}

/// Adds this rank's share of the samples to the gradient, `rows_each` at a time.
fn backward(zero: &mut Engine, model: &Model, samples: &[Sample], rows_each: usize) -> Result<()> {
    let keyed: Vec<(Sample, u64)> = samples.iter().cloned().zip(0..).collect();
    for batch in zero.micro_batches(&keyed, rows_each) {
        let loss = model.loss(&Batch::training(batch.rows().to_vec()))?;
        zero.backward(&loss.sum, batch.count(loss.targets))?;
    }
    Ok(())
}

#[test]
fn t5_dropout_acts_and_is_the_same_on_any_layout() {
    let gradients = |rate, ranks, rows_each, config| {
        let (tensors, build) = load("t5_gated", Implementation::Stock, Some(rate));
        let ranks = on_ranks(ranks, config, &tensors, build, move |zero, model| {
            backward(zero, &model, &samples("t5_gated", 5), rows_each)?;
            zero.gradients()
        });
        ranks.unwrap().remove(0)
    };
    let whole = gradients(0.3, 1, 5, ZeroConfig::new(Stage::Replicated));
    assert_gradients(&gradients(0.3, 3, 1, stage3_with_recompute()), &whole, "dropout");
    let (without, name) = (gradients(0.0, 1, 5, ZeroConfig::new(Stage::Replicated)), "shared.weight");
    assert!(distance(&without[name], &whole[name]) > 0.1 * norm(&whole[name]));
}

#[test]
fn a_rank_without_labels_changes_nothing() {
    for name in ["llama", "gemma2"] {
        let (tensors, build) = load(name, Implementation::Stock, None);
        let mut rows = samples(name, 2);
        rows[1].labels.fill(None);
        let [alone, beside] = [1, 2].map(|ranks| {
            let rows = rows[..ranks].to_vec();
            let ranks = on_ranks(ranks, stage3_with_recompute(), &tensors, build.clone(), move |zero, model| {
                backward(zero, &model, &rows, 1)?;
                zero.gradients()
            });
            ranks.unwrap().remove(0)
        });
        assert_gradients(&beside, &alone, name);
    }
}

/// Outside an engine, since an engine on the CPU computes in f32.
#[test]
fn every_family_runs_forward_and_backward_in_bf16_and_f16() {
    for (name, _) in CASES {
        let (tensors, build) = load(name, Implementation::Stock, None);
        let [bf16, f16, wide] = [DType::BF16, DType::F16, DType::F32].map(|dtype| {
            let var = |tensor: &Tensor| Var::from_tensor(&tensor.to_dtype(dtype).unwrap()).unwrap().into_inner();
            let vars: Tensors = tensors.iter().map(|(name, tensor)| (name.clone(), var(tensor))).collect();
            let model = build(VarBuilder::from_tensors(vars.clone(), dtype, &Device::Cpu)).expect(name);
            let loss = model.loss(&Batch::evaluation(samples(name, 3))).expect(name).sum;
            let grads = loss.backward().expect(name);
            let squares: f64 = vars.values().filter_map(|var| grads.get(var)).map(|grad| norm(grad).powi(2)).sum();
            (f64::from(loss.to_scalar::<f32>().unwrap()), squares.sqrt())
        });
        for narrow in [bf16, f16] {
            assert_close(narrow.0, wide.0, 0.02, name);
            assert_close(narrow.1, wide.1, 0.1, name);
        }
    }
}

fn llama_config() -> llama::Config {
    serde_json::from_value::<llama::LlamaConfig>(read_json(case("llama").join("config.json")))
        .unwrap()
        .into_config(false)
}

/// The reference's first gradient through the public traits alone, with unfused attention, ignored labels and two
/// micro-batches a rank.
#[test]
fn ignored_labels_and_accumulation_through_the_library() {
    let (tensors, build) =
        (read_tensors(case("llama").join("model.safetensors")), |vb| llama::Llama::load(vb, &llama_config()));
    let gradients = on_ranks(2, stage3_with_recompute(), &tensors, build, |zero, model| {
        for batch in zero.micro_batches(&samples("llama", 12), 1) {
            let Sample { input_ids, labels, .. } = &batch.rows()[0];
            let ids = Tensor::new(&input_ids[..input_ids.len() - 1], &Device::Cpu)?.unsqueeze(0)?;
            let loss = nn::linear::cross_entropy_sum(&model.logits(&ids)?, &labels[1..])?;
            zero.backward(&loss, labels[1..].iter().flatten().count())?;
        }
        zero.gradients()
    });
    assert_gradients(&gradients.unwrap()[0], &read_tensors(case("llama").join("grads.safetensors")), "llama");
}

/// Upstream's cached forward, token by token past the window, against the path that matches PyTorch.
#[test]
fn plain_inference_has_the_corrections_too() {
    let config: gemma2::Config = serde_json::from_value(read_json(case("gemma2").join("config.json"))).unwrap();
    let vb = plain(&read_tensors(case("gemma2").join("model.safetensors")));
    let (mut model, ids) =
        (gemma2::Model::new(false, &config, vb).unwrap(), Tensor::arange(3u32, 15, &Device::Cpu).unwrap());
    let ids = ids.unsqueeze(0).unwrap();
    let expected = model.logits(&ids).unwrap();
    for (start, end) in [(0, 7), (7, 8), (8, 11), (11, 12)] {
        let (actual, expected) =
            (model.forward(&ids.i((.., start..end)).unwrap(), start).unwrap(), expected.i((.., end - 1..end)).unwrap());
        assert!(distance(&actual, &expected) < 1e-5 * norm(&expected), "token {end}");
    }
}

#[test]
fn rope_tables_in_bf16_tell_late_positions_apart() {
    use candle_zero_transformers::models::phi3;
    let mut config = read_json(case("phi3").join("config.json"));
    config["max_position_embeddings"] = 300.into();
    let rope = phi3::RotaryEmbedding::new(DType::BF16, &serde_json::from_value(config).unwrap(), &Device::Cpu).unwrap();
    let ones = Tensor::ones((1, 1, 1, 10), DType::BF16, &Device::Cpu).unwrap();
    let [a, b] = [256, 257].map(|position| rope.apply_rotary_emb_qkv(&ones, &ones, position).unwrap().0);
    assert!(distance(&a, &b) > 0.5);
}

/// A token is the greedy choice if no other has a lower loss there, by the forward that matches PyTorch.
fn assert_greedy(zero: &Engine, model: &Model, prompt: &[u32], answer: &[u32], is_seq2seq: bool) -> Result<()> {
    let (last, before) = answer.split_last().unwrap();
    let loss_up_to = |token: u32| {
        let target = before.iter().chain([&token]).copied();
        let input_ids: Vec<u32> = prompt.iter().copied().chain(target.clone().filter(|_| !is_seq2seq)).collect();
        let labels = prompt.iter().filter(|_| !is_seq2seq).map(|_| None).chain(target.map(Some)).collect();
        zero.no_grad(|| model.loss(&Batch::evaluation([Sample::new(input_ids, labels)])))?.sum.to_scalar::<f32>()
    };
    let chosen = loss_up_to(*last)?;
    for other in 0..131 {
        assert!(loss_up_to(other)? >= chosen - 1e-4, "{other} is likelier than {last}");
    }
    Ok(())
}

#[test]
fn generation_between_steps_at_stage_3_with_ranks_that_stop_apart() {
    const PROMPTS: [&[u32]; 2] = [&[5, 9, 33], &[7, 100, 8, 21, 64, 3, 12]];
    for (name, _) in CASES.into_iter().filter(|(name, _)| *name != "llama_tied") {
        let (tensors, build) = load(name, Implementation::Stock, None);
        let step = move |zero: &mut Engine, model: &Model| {
            backward(zero, model, &samples(name, 2), 1)?;
            Result::Ok(zero.step()?.loss.unwrap())
        };
        let unsharded = on_ranks(1, ZeroConfig::new(Stage::Replicated), &tensors, build.clone(), move |zero, model| {
            step(zero, &model)?;
            let answers = [model.generate(zero, PROMPTS[0], 3, &[])?, model.generate(zero, PROMPTS[1], 30, &[])?];
            assert_greedy(zero, &model, PROMPTS[1], &answers[1][..9], name.starts_with("t5"))?;
            Ok(answers)
        });
        let undisturbed =
            on_ranks(1, ZeroConfig::new(Stage::Replicated), &tensors, build.clone(), move |zero, model| {
                step(zero, &model).and_then(|_| step(zero, &model))
            });
        let ([mut short, long], second_loss) = (unsharded.unwrap().remove(0), undisturbed.unwrap()[0]);
        let stop = short[2];
        short.truncate(short.iter().position(|&token| token == stop).unwrap());

        let sharded = on_ranks(2, stage3_with_recompute(), &tensors, build, move |zero, model| {
            step(zero, &model)?;
            let rank = zero.group().rank();
            let answer = model.generate(zero, PROMPTS[rank], 30, [&[stop][..], &[]][rank])?;
            Ok((answer, step(zero, &model)?))
        });
        for ((answer, loss), expected) in sharded.unwrap().into_iter().zip([short, long]) {
            assert_eq!(answer, expected, "{name}");
            assert_close(loss, second_loss, 1e-5, name);
        }
    }
}
