//! What the commands print.

use candle_zero_kernels::profile::{self, Kind};
use candle_zero_train::Profile;
use serde_json::json;
use tempfile::TempDir;

use crate::support::*;

#[test]
fn a_dry_run_resolves_the_settings_and_writes_nothing() {
    let (case, parent) = (case("llama"), TempDir::new().unwrap());
    let flags = "--dry-run --json --ranks 2 --per_device_train_batch_size 3 --gradient-accumulation-steps 2 --learning_rate=3e-4";
    let settings =
        run(&mut train_command(&case, &case.join("train.jsonl"), &parent.path().join("out"), flags)).success().json();
    let expected = json!({
        "global_batch": 12, "ranks": 2, "stage": 3, "dtype": "f32", "device": "cpu", "implementation": "tuned",
        "learning_rate": 3e-4, "lr_scheduler_type": "linear", "max_steps": 12, "gradient_checkpointing": false,
        "parameters": read_tensors(case.join("model.safetensors")).values().map(|t| t.elem_count()).sum::<usize>(),
    });
    for (key, value) in expected.as_object().unwrap() {
        assert_eq!(&settings[key], value, "{key}");
    }
    assert_eq!(std::fs::read_dir(parent.path()).unwrap().count(), 0);
}

#[test]
fn a_setting_that_cannot_act_says_so() {
    for (flags, notice) in [
        ("--stage 2", "--stage has no effect"),
        ("--offload-first-layers", "--offload-first-layers has no effect"),
        ("--stage 2 --ranks 2 --prefetch 3", "--prefetch has no effect"),
        ("--num-train-epochs 2", "--num-train-epochs has no effect"),
        ("--eval-steps 1", "nothing will be evaluated"),
        ("--warmup-steps 5", "never reaches its peak"),
        ("--max-length 9", "were cut to 9 tokens"),
    ] {
        let trained =
            Trained::new(&case("llama"), &case("llama").join("train.jsonl"), &format!("--max-steps 2 {flags}"));
        assert_eq!(trained.exit.stderr.matches(notice).count(), 1, "{flags}: {}", trained.exit.stderr);
    }
}

#[test]
fn metrics_have_a_line_a_step() {
    let trained = Trained::new(&case("t5"), &case("t5").join("train.jsonl"), "--max-steps 3 --ranks 2");
    assert_eq!(trained.series("step"), [1.0, 2.0, 3.0]);
    for field in ["loss", "grad_norm", "learning_rate", "tokens_per_s", "peak_bytes"] {
        assert!(trained.series(field).iter().all(|value| *value > 0.0), "{field}");
    }
    assert!(trained.metrics.iter().all(|line| line["implementation"] == "tuned"));
}

#[test]
fn bench_trains_the_same_on_any_layout() {
    for (workload, name) in [("llama-135m-cpu", "llama"), ("t5-3b", "t5")] {
        let bench = |rows: usize, flags: &str| {
            let mut set =
                json!({ "config": read_json(case(name).join("config.json")), "rows": rows, "seq": 9, "device": "cpu" });
            set["target"] = json!((name == "t5").then_some(5));
            let mut command = command();
            command.args(["bench", "benches/peers/workloads.json", workload, "--set", &set.to_string()]);
            run(command.args(flags.split_whitespace())).success().json()
        };
        let (alone, shared) = (bench(4, "--steps 2"), bench(1, "--steps 2 --ranks 2 --gradient-accumulation-steps 2"));
        let field = |result: &serde_json::Value, key: &str| result[key].as_f64().unwrap();
        assert_close(field(&shared, "loss"), field(&alone, "loss"), 1e-5, workload);
        let tokens = if name == "t5" { 4.0 * 14.0 } else { 4.0 * 9.0 };
        assert!((field(&alone, "tokens_per_s") - tokens / field(&alone, "step_s")).abs() <= 0.5);
        assert!(field(&alone, "host_peak_gib") > 0.0 && field(&alone, "gpu_peak_gib") == 0.0);
    }
}

fn bench_llama(changes: serde_json::Value, flags: &str) -> Exit {
    let mut config = read_json(case("llama_tied").join("config.json"));
    config.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
    let set = json!({ "config": config, "rows": 1, "seq": 4 }).to_string();
    let mut command = command();
    command.args(["bench", "benches/peers/workloads.json", "llama-135m-cpu", "--steps", "1", "--set", &set]);
    run(command.args(flags.split_whitespace())).success()
}

#[test]
fn a_flag_turns_a_workloads_recompute_off() {
    let matmuls = |recompute: bool, flags: &str| {
        let (folder, config) = (TempDir::new().unwrap(), read_json(case("llama").join("config.json")));
        let set = json!({ "config": config, "rows": 1, "seq": 4, "recompute": recompute }).to_string();
        let (mut command, trace) = (command(), folder.path().join("trace.json"));
        command.args(["bench", "benches/peers/workloads.json", "llama-135m-cpu", "--steps", "1", "--set", &set]);
        run(command.args(flags.split_whitespace()).arg("--profile").arg(&trace)).success();
        read_json(trace)["traceEvents"].as_array().unwrap().iter().filter(|event| event["name"] == "matmul").count()
    };
    assert!(matmuls(true, "") > matmuls(false, ""));
    assert_eq!(matmuls(true, "--gradient-checkpointing false"), matmuls(false, ""));
}

#[test]
fn a_profile_does_not_change_a_benchmarks_loss() {
    let folder = TempDir::new().unwrap();
    let [plain, profiled] = [String::new(), format!("--profile {}/trace.json", folder.path().display())]
        .map(|flags| bench_llama(json!({}), &format!("--learning-rate 1e-2 {flags}")).json()["loss"].as_f64().unwrap());
    assert_eq!(plain, profiled);
}

#[test]
fn bench_saves_a_checkpoint_and_says_how() {
    let folder = tempfile::TempDir::new().unwrap();
    let saved = folder.path().join("saved");
    let save = &bench_llama(json!({}), &format!("--ranks 2 --save-to {}", saved.display())).json()["save"];
    assert!(save["snapshot"] == true && save["pause_s"].as_f64().unwrap() <= save["total_s"].as_f64().unwrap());
    run(command().arg("export").arg(saved).arg("--output-dir").arg(folder.path())).success();
    assert_eq!(names_in(folder.path()), ["model.safetensors", "saved"]);
}

/// In the ZeRO paper's terms, with the model's size as the unit: a reduce-scatter or an all-gather of it sends 1.
#[test]
fn each_stage_sends_what_its_formula_says() {
    let (layers, width, vocabulary) = (8.0, 128.0, 512.0);
    let sizes = json!({
        "num_hidden_layers": 8, "hidden_size": 128, "intermediate_size": 128, "vocab_size": 512,
        "num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 64,
    });
    let (layer, root) = (7.0 * width * width + 2.0 * width, vocabulary * width + width);
    let model = layers * layer + root;
    for (ranks, micro_batches) in [(2, 1), (4, 1), (4, 3)] {
        let k = f64::from(micro_batches);
        // At stage 3 the root unit is gathered once a step, and the layer at which a pass turns stays. So does the
        // one before it at the end of a forward.
        let saved = (2.0 * k - 1.0) * (root + layer) + k * layer;
        for (stage, elements) in
            [2.0 * model, 2.0 * model, (k + 1.0) * model, 3.0 * k * model - saved].into_iter().enumerate()
        {
            let flags = format!(
                "--stage {stage} --ranks {ranks} --gradient-accumulation-steps {micro_batches} --accumulate-by-layer 1"
            );
            let sent = bench_llama(sizes.clone(), &flags).json()["bytes_sent"].as_f64().unwrap();
            // The rest is padding and the step's totals.
            assert_close(sent, 4.0 * elements * f64::from(ranks - 1) / f64::from(ranks), 1e-3, &flags);
        }
    }
}

#[test]
fn waiting_does_not_count_as_computing() {
    let step = || {
        let _phase = profile::span(Kind::Phase, "forward");
        drop(profile::span(Kind::Op, "matmul"));
        let _wait = profile::span(Kind::Wait, "waiting for an upload");
        std::thread::sleep(std::time::Duration::from_millis(1));
        Ok(())
    };
    let ((), spans) = Profile::record(&candle_core::Device::Cpu, step).unwrap();
    let table = spans.to_string();
    let percent = |row: &str| -> f64 {
        let line = table.lines().find(|line| line.contains(row)).unwrap();
        line.split_whitespace().find_map(|word| word.strip_suffix('%')).unwrap().parse().unwrap()
    };
    assert!((100.0 * spans.computing_share() - percent("matmul")).abs() < 0.06, "{table}");
    assert!(percent("waiting for an upload") > 0.0, "{table}");
}

#[test]
fn a_profile_has_lanes_whose_slices_nest() {
    let folder = TempDir::new().unwrap();
    let [benched, trained] = ["bench.json", "train.json"].map(|name| folder.path().join(name));
    let table = bench_llama(json!({}), &format!("--ranks 2 --profile {}", benched.display())).stdout;
    let flags = format!("--ranks 2 --max-steps 2 --profile {}", trained.display());
    let notice = Trained::new(&case("llama_tied"), &case("llama_tied").join("train.jsonl"), &flags).exit.stderr;
    for (file, summary) in [(benched, table), (trained, notice)] {
        assert!(["backward", "matmul", "waiting for collectives"].iter().all(|row| summary.contains(row)), "{summary}");
        let events = read_json(file)["traceEvents"].as_array().unwrap().clone();
        let lanes: Vec<_> =
            events.iter().filter(|event| event["ph"] == "M").map(|event| &event["args"]["name"]).collect();
        assert_eq!(lanes, ["compute", "collectives", "copies"]);
        for (lane, name) in [(1, "model.layers.1"), (2, "ReduceScatter of the gradients of model.layers.0")] {
            let slices: Vec<_> = events.iter().filter(|event| event["ph"] == "X" && event["tid"] == lane).collect();
            assert!(slices.iter().any(|slice| slice["name"] == name), "{name}");
            let mut open_ends = Vec::new();
            for slice in slices {
                let (start, len) = (slice["ts"].as_u64().unwrap(), slice["dur"].as_u64().unwrap());
                open_ends.retain(|&end| end > start);
                assert!(open_ends.iter().all(|&end| start + len <= end), "{slice}");
                open_ends.push(start + len);
            }
        }
    }
}

#[test]
fn a_reader_that_leaves_early_is_no_error() {
    let (model, data) = (case("bert_classify"), case("bert_classify").join("train.jsonl"));
    let predict = |ranks| format!("predict --device cpu --ranks {ranks} --data {}", data.display());
    for words in ["plan".to_owned(), predict(1), predict(3)] {
        let (_, to_nobody) = std::io::pipe().unwrap();
        let exit = command().args(words.split(' ')).arg("--model").arg(&model).stdout(to_nobody).output().unwrap();
        let said = String::from_utf8_lossy(&exit.stderr);
        assert!(exit.status.code() == Some(141) && !said.contains("error"), "{words}: {said}");
    }
}
