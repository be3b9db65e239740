//! Training with products in FP8. The kernels' own tests hold each product to its definition.

use std::fs;

use serde_json::json;

use crate::bad_input::assert_refused;
use crate::families::config_with;
use crate::offload;
use crate::reference::{RECIPE, layout};
use crate::support::*;

/// Between them: joined and odd-sized matrices, biases, transposed weights, centred norms and every kind of experts.
const CASES: [&str; 9] =
    ["llama", "qwen2", "gpt2", "t5_gated", "bert_classify", "qwen3_5_moe_text", "mixtral", "gpt_oss", "deepseek_v3"];

fn first_step(name: &str, flags: &str) -> (f64, Tensors) {
    first_gradients(&case(name), &case(name).join("train.jsonl"), &format!("{flags} {}", flags_of(name)))
}

/// The distance of all gradients together, as a share of the expected ones.
fn error(actual: &Tensors, expected: &Tensors) -> f64 {
    let squares = |size: &dyn Fn(&String) -> f64| expected.keys().map(|name| size(name).powi(2)).sum::<f64>();
    (squares(&|name| distance(&actual[name], &expected[name])) / squares(&|name| norm(&expected[name]))).sqrt()
}

/// These tiny models magnify any rounding, T5 the most. `tests/check_fp8.py` compares with a PyTorch that rounds alike.
#[test]
fn gradients_are_near_pytorchs_and_do_not_depend_on_the_layout() {
    let disk = offload::disk();
    for (index, name) in CASES.into_iter().enumerate() {
        let (loss, alone) = first_step(name, &format!("--fp8 {}", layout(0, 1, false, false)));
        let off = error(&alone, &read_tensors(case(name).join("grads.safetensors")));
        assert!((0.01..0.5).contains(&off), "{name}: {off}");
        let own = match index {
            0 => "--tile-tokens 29 --partition-activations".to_owned(),
            1 | 2 => offload::flags("nvme", "nvme", &disk),
            5.. => "--expert-parallel-size 2".to_owned(),
            _ => String::new(),
        };
        let (shared_loss, shared) = first_step(name, &format!("--fp8 {} {own}", layout(3, 2, true, true)));
        assert_close(shared_loss, loss, 1e-6, name);
        assert!(error(&shared, &alone) < 1e-4, "{name}: {}", error(&shared, &alone));
    }
}

fn train(name: &str, flags: &str) -> Trained {
    Trained::new(&case(name), &case(name).join("train.jsonl"), &format!("{RECIPE} {flags}"))
}

#[track_caller]
fn assert_losses_near(actual: &Trained, expected: &Trained, tolerance: f64, what: &str) {
    assert_eq!(actual.metrics.len(), expected.metrics.len());
    for (actual, expected) in actual.series("loss").into_iter().zip(expected.series("loss")) {
        assert_close(actual, expected, tolerance, what);
    }
}

/// With a high rate, so that weights which an update had left stale would show.
#[test]
fn every_update_reaches_the_weights_wherever_they_lie() {
    let disk = offload::disk();
    for own in ["", "--optim adafactor", "--optim adamw_8bit", "--freeze q_proj,down_proj", "--lora-r 2 --quantize nf4"]
    {
        let flags = format!("{own} --learning-rate 0.02 --max-steps 3");
        let alone = train("llama", &format!("{flags} --fp8 {}", layout(0, 1, false, false)));
        assert_losses_near(&alone, &train("llama", &format!("{flags} {}", layout(0, 1, false, false))), 0.02, own);
        for (stage, optimizer, weights) in
            [(1, "nvme", "none"), (3, "none", "nvme"), (3, "nvme", "nvme"), (2, "none", "none")]
        {
            let placed = format!("{} {}", layout(stage, 2, false, false), offload::flags(optimizer, weights, &disk));
            assert_losses_near(
                &train("llama", &format!("{flags} --fp8 {placed}")),
                &alone,
                1e-3,
                &format!("{own} {placed}"),
            );
        }
    }
}

#[cfg(feature = "stock")]
#[test]
fn a_stock_model_multiplies_as_the_tuned_one_does() {
    let flags =
        |implementation: &str| format!("--fp8 {} --implementation {implementation}", layout(3, 2, false, false));
    let [stock, tuned] = ["stock", "tuned"].map(|implementation| first_step("llama", &flags(implementation)).1);
    assert!(error(&stock, &tuned) < 1e-4);
}

#[test]
fn checkpoints_move_between_runs_with_and_without_it() {
    let (flags, data) = (layout(3, 2, false, false), case("llama").join("train.jsonl"));
    let [plain, narrow] = ["", "--fp8"].map(|own| train("llama", &format!("{flags} {own}")));
    for (first, second, whole, tolerance) in
        [("--fp8", "--fp8", &narrow, 0.0), ("", "--fp8", &plain, 0.02), ("--fp8", "", &plain, 0.02)]
    {
        let Trained { folder, .. } = train("llama", &format!("{flags} {first} --max-steps 3 --save-steps 3"));
        let flags = format!("{RECIPE} {flags} {second} --resume");
        let exit = run(&mut train_command(&case("llama"), &data, folder.path(), &flags)).success();
        assert_eq!(exit.stderr.contains("--fp8"), first != second, "{}", exit.stderr);
        assert_losses_near(&Trained::of(folder, exit), whole, tolerance, second);
    }
}

#[test]
fn an_evaluation_is_of_the_model_that_is_saved() {
    let disk = offload::disk();
    for (name, own) in
        [("llama", offload::flags("nvme", "nvme", &disk)), ("gpt2", "--stage 0".into()), ("qwen3_moe", String::new())]
    {
        let (data, layout) = (case(name).join("train.jsonl"), layout(3, 2, false, false));
        let evaluated = format!("{layout} --eval-data {} --eval-steps 1", data.display());
        let trained = train(name, &format!("{evaluated} {own} --fp8 --max-steps 2"));
        let again = Trained::new(trained.folder.path(), &data, &format!("{evaluated} --max-steps 1 --learning-rate 0"));
        assert_close(trained.series("eval_loss")[1], again.series("eval_loss")[0], 1e-6, name);
        assert_losses_near(&trained, &train(name, &format!("{layout} {own} --fp8 --max-steps 2")), 0.0, name);
    }
}

/// What is saved comes from the master weights, and frozen ones are never kept in FP8.
#[test]
fn no_stored_weight_is_rounded() {
    let (start, trained) =
        (crate::training::start("llama"), train("llama", "--fp8 --freeze q_proj --max-steps 1 --learning-rate 1e-9"));
    for (name, saved) in trained.weights() {
        assert!(distance(&saved, &start[&name]) <= if name.contains("q_proj") { 0.0 } else { 1e-6 }, "{name}");
    }
}

#[test]
fn the_weights_are_planned_and_sent_in_a_byte_each() {
    let config = config_with(
        "llama",
        json!({ "hidden_size": 256, "head_dim": 64, "intermediate_size": 512, "num_hidden_layers": 4, "num_attention_heads": 4, "num_key_value_heads": 4 }),
    );
    let (model, each_layer) = (case_with_config("llama", &config), 256.0 * (4.0 * 256.0 + 3.0 * 512.0));
    let workload =
        json!({ "rows": 1, "seq": 4, "accumulate": 1, "recompute": false, "offload": "none", "config": config });
    fs::write(model.path().join("workloads.json"), json!({ "own": workload }).to_string()).unwrap();
    let sent = |flags: &str| {
        let mut bench = command();
        bench.arg("bench").arg(model.path().join("workloads.json"));
        bench.args(format!("own --device cpu --steps 1 --warmup 0 --ranks 2 --stage 3 {flags}").split_whitespace());
        run(&mut bench).success().json()["bytes_sent"].as_f64().unwrap()
    };
    // A rank sends its half of each layer for the forward, and of all but the last again for the backward.
    let spared = 4.0 - 130.0 / 128.0;
    assert_close(sent("") - sent("--fp8"), 7.0 * each_layer / 2.0 * spared, 1e-3, "the bytes sent");
    let planned = |own: &str| {
        let plan = offload::plan(&model, &format!("--ranks 2 --device cpu --stage 0 {own}"));
        plan["state_bytes"]["weights"]["device"].as_f64().unwrap()
    };
    // Beside room for the tiles of four equal matrices.
    assert_close(
        planned("") - planned("--fp8"),
        4.0 * each_layer * spared - 2.0 * 4.0 * 256.0 * 256.0,
        1e-3,
        "the plan",
    );
}

#[test]
fn dora_is_refused() {
    assert_refused(
        &case("llama"),
        &case("llama").join("train.jsonl"),
        "--fp8 --lora-r 2 --use-dora",
        &["--fp8", "--use-dora"],
    );
}

#[cfg(feature = "cuda")]
mod gpu {
    use super::*;

    const ON_GPU: &str = "--fp8 --device cuda --dtype bf16";

    /// bf16 between the products changes which way some values round, so this is as near as two FP8 runs come.
    #[test]
    fn gradients_are_near_pytorchs_and_the_same_on_two_ranks() {
        for name in CASES {
            let (loss, alone) = first_step(name, &format!("{ON_GPU} {}", layout(3, 1, true, false)));
            let off = error(&alone, &read_tensors(case(name).join("grads.safetensors")));
            assert!((0.01..0.5).contains(&off), "{name}: {off}");
            if ["llama", "mixtral"].contains(&name) {
                let (shared_loss, shared) = first_step(name, &format!("{ON_GPU} {}", layout(3, 2, true, true)));
                println!("{name}: {off} from PyTorch, {} from one rank", error(&shared, &alone));
                assert_close(shared_loss, loss, 1e-5, name);
                assert!(error(&shared, &alone) < 1e-3, "{name}: {}", error(&shared, &alone));
            }
        }
    }

    #[test]
    fn offload_follows_the_resident_run() {
        let flags = format!("{ON_GPU} --learning-rate 0.02 --max-steps 3 {}", layout(3, 1, false, false));
        let resident = train("llama", &flags);
        for placed in ["--offload-optimizer cpu", "--offload-param cpu", "--offload-optimizer cpu --offload-param cpu"]
        {
            assert_losses_near(&train("llama", &format!("{flags} {placed}")), &resident, 1e-3, placed);
        }
    }

    #[test]
    fn another_compute_type_is_refused() {
        assert_refused(
            &case("llama"),
            &case("llama").join("train.jsonl"),
            &format!("{ON_GPU} --dtype f16"),
            &["--dtype bf16"],
        );
    }
}
