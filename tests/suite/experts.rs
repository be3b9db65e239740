//! Mixtures of experts: where the experts live, their load, their adapters and the forms that checkpoints have them in.

use std::fs;

use candle_core::{D, DType, Device, Result, Tensor};
use candle_zero::Lora;
use serde_json::json;
use tempfile::TempDir;

use crate::bad_input::assert_refused;
use crate::decoders::MIXTURES;
use crate::families::{config_with, save};
use crate::lora::{ADAPTER, PREFIX, merged};
use crate::offload;
use crate::reference::{RECIPE, assert_follows, check, layout};
use crate::support::*;
use crate::training::{Data, eval_loss, rows_of, start};

fn spread(stage: u8, ranks: usize, over: usize) -> String {
    format!("{} --expert-parallel-size {over}", layout(stage, ranks, stage % 2 == 1, stage == 3))
}

#[test]
fn experts_on_2_and_4_ranks_follow_pytorch() {
    for (index, name) in (0..).zip(MIXTURES) {
        check(name, &spread(index % 4, 2, 2));
        check(name, &spread((index + 1) % 4, 4, 4));
    }
}

#[test]
fn each_expert_may_be_sharded_over_the_ranks_that_have_it() {
    let disk = offload::disk();
    for (stage, name) in (0..).zip(["mixtral", "gpt_oss", "qwen3_moe_balanced", "gemma4_moe"]) {
        check(name, &spread(stage, 4, 2));
    }
    check("deepseek_v3", &format!("{} {}", spread(3, 4, 2), offload::flags("nvme", "nvme", &disk)));
    check("gpt_oss", &format!("{} --partition-activations", spread(2, 2, 2)));
}

#[test]
fn a_run_goes_on_with_its_experts_spread_otherwise() {
    for (name, before, after) in [("mixtral", 2, 1), ("gpt_oss", 1, 4), ("gemma4_moe", 4, 2)] {
        let (model, data) = (case(name), case(name).join("train.jsonl"));
        let begun = format!("{RECIPE} {} --max-steps 3 --save-steps 3", spread(3, 4, before));
        let Trained { folder, .. } = Trained::new(&model, &data, &begun);
        let resumed = format!("{RECIPE} {} --resume", spread(2, 4, after));
        let exit = run(&mut train_command(&model, &data, folder.path(), &resumed)).success();
        assert_follows(name, &Trained::of(folder, exit), name);
    }
}

/// Three ranks then run on a filler, and must still serve the fourth's tokens.
#[test]
fn ranks_without_a_row_serve_their_experts_and_add_no_load() {
    let (name, data) = ("qwen3_moe_balanced", Data::new(&rows_of("qwen3_moe_balanced")[..1]));
    let train = |layout: &str| Trained::new(&case(name), &data.path(), &format!("--router-aux-loss {layout}"));
    let (alone, shared) = (train("--ranks 1"), train("--ranks 4 --expert-parallel-size 4"));
    shared.assert_series(&alone.series("loss"), &alone.series("grad_norm"), name);
    assert_eq!(shared.series("expert_load_max"), alone.series("expert_load_max"));
    let loss = |layout| eval_loss(&case(name), &data.path(), layout);
    assert_close(loss("--ranks 4 --expert-parallel-size 2"), loss("--ranks 1"), 1e-6, "evaluation");
}

#[test]
fn the_metrics_show_the_load_and_transformers_balancing_loss() {
    let name = "qwen3_moe_balanced";
    let train =
        |flags: String| Trained::new(&case(name), &case(name).join("train.jsonl"), &format!("{RECIPE} {flags}"));
    let (balanced, plain) =
        (train(format!("--router-aux-loss {}", spread(3, 2, 2))), train(layout(0, 1, false, false)));
    let expected = read_json(case(name).join("expected.json"));
    for (step, loss) in balanced.series("router_aux_loss").into_iter().enumerate() {
        assert_close(loss, expected["aux_losses"][step].as_f64().unwrap(), 1e-5, "the balancing loss");
    }
    assert!(plain.metrics.iter().all(|line| line.get("router_aux_loss").is_none()));
    let extremes = |run: &Trained| ["expert_load_min", "expert_load_max"].map(|field| run.series(field)[0]);
    assert_eq!(extremes(&balanced), extremes(&plain));

    // With equal scores, every token takes the first experts.
    let (config, mut weights) = (config_with(name, json!({})), start(name));
    for (_, router) in weights.iter_mut().filter(|(name, _)| name.ends_with("mlp.gate.weight")) {
        *router = router.zeros_like().unwrap();
    }
    let model = case_with_config(name, &config);
    save(&weights, &model);
    let lopsided = Trained::new(model.path(), &case(name).join("train.jsonl"), "--max-steps 1 --ranks 2");
    let [experts, chosen] = ["num_experts", "num_experts_per_tok"].map(|key| config[key].as_f64().unwrap());
    assert_eq!(extremes(&lopsided), [0.0, experts / chosen]);
}

#[test]
fn what_cannot_act_is_refused() {
    for (name, flags, words) in [
        ("llama", "--ranks 2 --expert-parallel-size 2", "no experts"),
        ("llama", "--router-aux-loss", "balancing"),
        ("mixtral", "--ranks 3 --expert-parallel-size 2", "must divide the number of ranks"),
        ("deepseek_v3", "--router-aux-loss", "balancing"),
    ] {
        assert_refused(&case(name), &case(name).join("train.jsonl"), flags, &[words]);
    }
}

/// An adapter whose B is not zero, and its merge with the base.
fn adapted(name: &str, targets: &str) -> (Trained, TempDir) {
    let flags = format!("--lora-r 2 --lora-alpha 6 --lora-target-modules {targets} --max-steps 2 --learning-rate 0.03");
    let trained = Trained::new(&case(name), &case(name).join("train.jsonl"), &flags);
    let whole = merged(trained.folder.path());
    (trained, whole)
}

/// The merged model's gradients are held to PyTorch's by the reference. An adapter's matrix that moves along its own
/// gradient changes the merged weights, and so the loss, by what that gradient's square says.
#[test]
fn adapters_on_experts_get_the_gradients_of_the_merged_model() {
    for (name, targets) in [
        ("qwen3_moe", "gate_proj,up_proj,down_proj"),
        ("mixtral", "w1,w2,gate"),
        ("gpt_oss", "gate_up_proj,down_proj,q_proj"),
        ("gemma4_moe", "gate_up_proj,down_proj"),
    ] {
        let ((trained, merged), data) = (adapted(name, targets), case(name).join("train.jsonl"));
        let (adapter, matrices, one) = (trained.folder.path(), trained.weights(), layout(0, 1, false, false));
        assert!(matrices.keys().any(|name| name.contains("experts")), "{name}");
        let (loss, gradients) = first_gradients_from(&matrices, adapter, &data, &one);
        for layout in [layout(3, 3, true, true), spread(3, 4, 2)] {
            assert_gradients(&first_gradients_from(&matrices, adapter, &data, &layout).1, &gradients, name);
        }
        let (merged_loss, whole) = first_gradients(merged.path(), &data, &one);
        assert_close(loss, merged_loss, 1e-5, name);

        let before = read_tensors(merged.path().join("model.safetensors"));
        for side in ["lora_A", "lora_B"] {
            let moves = |name: &String| name.contains(side) && name.contains("experts");
            let moved = |(name, at): (&String, &Tensor)| {
                (
                    name.clone(),
                    if moves(name) { (at + (&gradients[name] * 100.0).unwrap()).unwrap() } else { at.clone() },
                )
            };
            candle_core::safetensors::save(&matrices.iter().map(moved).collect(), adapter.join(ADAPTER)).unwrap();
            let after = crate::lora::merged(adapter);
            let change = |(name, after): (String, Tensor)| {
                ((after - &before[&name])? * &whole[&name])?.to_dtype(DType::F64)?.sum_all()?.to_scalar::<f64>()
            };
            let slope: Result<f64> = read_tensors(after.path().join("model.safetensors")).into_iter().map(change).sum();
            let squares = gradients.iter().filter(|(name, _)| moves(name)).map(|(_, own)| norm(own).powi(2));
            assert_close(slope.unwrap(), 100.0 * squares.sum::<f64>(), 1e-4, &format!("{name} {side}"));
        }
    }
}

#[test]
fn a_stack_of_experts_is_one_of_pefts_target_parameters_and_all_linear_leaves_it_out() {
    let (stacked, _) = adapted("gpt_oss", "gate_up_proj,down_proj");
    let config = read_json(stacked.folder.path().join(Lora::CONFIG));
    assert_eq!(config["target_parameters"].as_array().map(Vec::len), Some(4), "{config}");
    let experts = format!("{PREFIX}model.layers.0.mlp.experts");
    for matrix in ["base_layer.lora_A", "base_layer.lora_B", "lora_A", "lora_B"] {
        assert!(stacked.weights().contains_key(&format!("{experts}.{matrix}.weight")), "{matrix}");
    }
    for name in crate::decoders::families() {
        let (all, merged) = adapted(name, "all-linear");
        assert!(all.weights().keys().all(|name| !name.contains(".experts.") && !name.contains(".gate.")), "{name}");
        let loss = |model: &TempDir| eval_loss(model.path(), &case(name).join("train.jsonl"), "");
        assert_close(loss(&all.folder), loss(&merged), 1e-5, name);
    }
}

/// A model with random weights, of sizes that the format's blocks divide or, for FP8, do not.
fn random(name: &str, sizes: serde_json::Value) -> (TempDir, Tensors) {
    let model = case_with_config(name, &config_with(name, sizes));
    let flags = "--from-scratch --max-steps 1 --learning-rate 0";
    let trained = Trained::new(model.path(), &case(name).join("train.jsonl"), flags);
    let weights = trained.weights();
    (trained.folder, weights)
}

/// Both give the same run, whose output is a plain checkpoint.
fn assert_read_as(name: &str, model: &TempDir, stored: &Tensors, meant: &Tensors, method: serde_json::Value) {
    let flags = format!("--max-steps 2 --save-dtype f32 {}", spread(3, 4, 2));
    let train = || Trained::new(model.path(), &case(name).join("train.jsonl"), &flags);
    save(meant, model);
    let (plain, mut config) = (train(), read_json(model.path().join("config.json")));
    config["quantization_config"] = method;
    fs::write(model.path().join("config.json"), config.to_string()).unwrap();
    save(stored, model);
    let quantized = train();
    assert_identical(&quantized.weights(), &plain.weights(), name);
    assert!(read_json(quantized.folder.path().join("config.json")).get("quantization_config").is_none());
}

#[test]
fn mxfp4_experts_are_read_as_the_numbers_that_they_stand_for() -> Result<()> {
    const LEVELS: [f32; 16] = [0., 0.5, 1., 1.5, 2., 3., 4., 6., -0., -0.5, -1., -1.5, -2., -3., -4., -6.];
    let (model, mut meant) = random("gpt_oss", json!({ "hidden_size": 64, "intermediate_size": 32 }));
    let mut stored = meant.clone();
    for (name, stack) in meant.iter_mut().filter(|(name, _)| name.ends_with("_proj")) {
        let ((experts, inputs, outputs), cpu) = (stack.dims3()?, &Device::Cpu);
        let shape = (experts, outputs, inputs / 32);
        let bytes = (0..stack.elem_count() as u64 / 2).map(|at| candle_zero_kernels::mix(at, 0) as u8);
        let scales = (0..stack.elem_count() / 32).map(|at| 120 + (at % 3) as u8);
        let levels = bytes.clone().flat_map(|byte| [byte & 15, byte >> 4]).map(|code| LEVELS[usize::from(code)]);
        let powers = Tensor::from_iter(scales.clone().map(|scale| 0.5f32.powi(127 - i32::from(scale))), cpu)?;
        let values = Tensor::from_iter(levels, cpu)?.reshape(((), 32))?.broadcast_mul(&powers.unsqueeze(D::Minus1)?)?;
        *stack = values.reshape((experts, outputs, inputs))?.transpose(1, 2)?.contiguous()?;
        stored.remove(name);
        stored.insert(format!("{name}_scales"), Tensor::from_iter(scales, cpu)?.reshape(shape)?);
        stored.insert(format!("{name}_blocks"), Tensor::from_iter(bytes, cpu)?.reshape((experts, outputs, (), 16))?);
    }
    assert_read_as("gpt_oss", &model, &stored, &meant, json!({ "quant_method": "mxfp4" }));
    Ok(())
}

#[test]
fn fp8_matrices_are_read_with_the_scales_of_their_blocks() -> Result<()> {
    let (model, mut meant) = random("deepseek_v3", json!({ "hidden_size": 136, "intermediate_size": 260 }));
    let mut stored = meant.clone();
    for (name, matrix) in meant.iter_mut().filter(|(name, _)| name.ends_with("_proj.weight")) {
        let ((rows, columns), codes) = (matrix.dims2()?, (&*matrix * 100.0)?.to_dtype(DType::F8E4M3)?);
        let scale = |row: usize, column: usize| 0.5f32.powi((6 + row + 2 * column) as i32);
        let table = |rows: usize, columns: usize, each: usize| {
            let scales = (0..rows * columns).map(|at| scale(at / columns / each, at % columns / each));
            Tensor::from_iter(scales, &Device::Cpu)?.reshape((rows, columns))
        };
        *matrix = (codes.to_dtype(DType::F32)? * table(rows, columns, 128)?)?;
        stored.insert(format!("{name}_scale_inv"), table(rows.div_ceil(128), columns.div_ceil(128), 1)?);
        stored.insert(name.clone(), codes);
    }
    let method = json!({ "quant_method": "fp8", "fmt": "e4m3", "weight_block_size": [128, 128] });
    assert_read_as("deepseek_v3", &model, &stored, &meant, method);
    Ok(())
}

#[cfg(feature = "cuda")]
mod gpu {
    use super::*;

    #[test]
    fn experts_on_2_nccl_ranks_follow_pytorch() {
        for (stage, name) in [(3, "qwen3_moe_balanced"), (0, "gpt_oss")] {
            check(name, &format!("--device cuda --dtype f32 {}", spread(stage, 2, 2)));
        }
    }

    #[test]
    fn adapters_on_experts_get_the_cpus_gradients() {
        for (name, targets) in [("mixtral", "w1,w2,w3"), ("gpt_oss", "gate_up_proj,down_proj")] {
            let ((trained, _), data) = (adapted(name, targets), case(name).join("train.jsonl"));
            let gradients = |flags| first_gradients_from(&trained.weights(), trained.folder.path(), &data, flags).1;
            assert_gradients(&gradients("--device cuda --dtype f32 --ranks 1"), &gradients(""), name);
        }
    }
}
