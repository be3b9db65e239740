//! What the commands print.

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
        ("--stage 2 --ranks 2 --prefetch 3", "--prefetch has no effect"),
        ("--num-train-epochs 2", "--num-train-epochs has no effect"),
        ("--eval-steps 1", "nothing will be evaluated"),
        ("--warmup-steps 5", "never reaches its peak"),
        ("--max-length 9", "were cut to 9 tokens"),
    ] {
        let trained =
            Trained::new(&case("llama"), &case("llama").join("train.jsonl"), &format!("--max-steps 1 {flags}"));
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
