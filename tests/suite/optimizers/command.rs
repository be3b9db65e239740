//! Each optimizer follows its counterpart's recorded run (`tests/reference/optimizers.json`), on any layout.

use std::path::Path;

use candle_core::DType;
use serde_json::Value;
use tempfile::TempDir;

use crate::bad_input::assert_refusal;
use crate::reference::layout;
use crate::support::*;

const MAIN: [&str; 8] = ["adamw", "adam", "adamw_8bit", "sgd", "lion", "adafactor", "lamb", "muon"];

struct Recorded(Value);

impl Recorded {
    fn new(name: &str) -> Self {
        Self(read_json("tests/reference/optimizers.json")[name].take())
    }

    fn text(&self, key: &str) -> &str {
        self.0[key].as_str().unwrap()
    }

    fn series(&self, key: &str) -> Vec<f64> {
        serde_json::from_value(self.0[key].clone()).unwrap()
    }

    fn run(&self, output: &Path, flags: &str) -> Exit {
        let (case, flags) =
            (case(self.text("case")), format!("--no-shuffle --max-steps 8 {} {flags}", self.text("flags")));
        run(&mut train_command(&case, &case.join("train.jsonl"), output, &flags))
    }

    fn train_in(&self, folder: TempDir, flags: &str) -> Trained {
        let exit = self.run(folder.path(), flags).success();
        Trained { metrics: read_lines(folder.path().join("metrics.jsonl")), folder, exit }
    }

    fn train(&self, flags: &str) -> Trained {
        self.train_in(TempDir::new().unwrap(), flags)
    }

    fn start(&self) -> Tensors {
        read_tensors(case(self.text("case")).join("model.safetensors"))
    }

    /// The record has the norm of each tensor's movement, and its product with values of variance 1. The error of
    /// that product is about the norm of the movement's error.
    #[track_caller]
    fn assert_movement(&self, trained: &Trained, tolerance: f64, what: &str) {
        let weights = trained.weights();
        for (name, start) in self.start() {
            let moved = (&weights[&name] - start).unwrap().flatten_all().unwrap().to_dtype(DType::F64).unwrap();
            let probe = |(index, value): (usize, f64)| value * ((index * index) as f64).sin() * 2f64.sqrt();
            let product: f64 = moved.to_vec1().unwrap().into_iter().enumerate().map(probe).sum();
            let expected: [f64; 2] = serde_json::from_value(self.0["moved"][&name].clone()).unwrap();
            let error = (norm(&moved) - expected[0]).abs().max((product - expected[1]).abs());
            assert!(error <= tolerance * expected[0], "{what}: {name} is off by {error} after moving {}", expected[0]);
        }
    }
}

/// With the reference's tolerances.
#[track_caller]
fn check(name: &str, flags: &str) {
    let (recorded, what) = (Recorded::new(name), format!("{name} {flags}"));
    let trained = recorded.train(flags);
    trained.assert_series(&recorded.series("losses"), &recorded.series("grad_norms"), &what);
    recorded.assert_movement(&trained, 3e-3, &what);
}

#[test]
fn each_follows_its_counterpart_on_one_and_three_ranks_at_stages_0_and_3() {
    for name in MAIN {
        for (stage, ranks) in [(0, 1), (3, 1), (0, 3), (3, 3)] {
            check(name, &layout(stage, ranks, false, false));
        }
    }
}

#[test]
#[cfg(target_os = "linux")]
fn each_follows_it_on_disk() {
    let disk = crate::offload::disk();
    for name in MAIN {
        check(name, &format!("{} {}", layout(3, 3, true, false), crate::offload::flags("nvme", "nvme", &disk)));
    }
}

#[test]
fn each_follows_it_with_hybrid_sharding() {
    for name in MAIN {
        check(name, &format!("{} --shard-group-size 2", layout(3, 4, false, false)));
    }
}

#[test]
fn so_do_their_settings_at_stages_1_and_2() {
    let variants = ["sgd_plain", "sgd_nesterov", "adafactor_scaled", "lamb_bounded", "muon_matched"];
    for (name, stage) in variants.into_iter().zip([1, 2].into_iter().cycle()) {
        check(name, &layout(stage, 4, false, false));
    }
}

/// PyTorch's Muon iterates in bf16, and bitsandbytes rounds roughly on the CPU. The records above are without that.
#[test]
fn the_counterparts_own_rounding_changes_little() {
    for name in ["muon_published", "adamw_8bit_published"] {
        let recorded = Recorded::new(name);
        recorded.assert_movement(&recorded.train(&layout(3, 1, false, false)), 3e-2, name);
    }
}

#[test]
#[cfg_attr(not(target_os = "linux"), allow(unused_mut, unused_variables))]
fn each_resumes_on_another_layout() {
    #[cfg(target_os = "linux")]
    let disk = crate::offload::disk();
    for (index, name) in MAIN.into_iter().enumerate() {
        let mut layouts = [layout(3, 4, false, false), layout(1, 3, false, false)];
        #[cfg(target_os = "linux")]
        layouts[index % 2].push_str(&crate::offload::flags("nvme", "none", &disk));
        let recorded = Recorded::new(name);
        let unbroken = recorded.train(&format!("{} --max-steps 5 --save-steps 3", layouts[0]));
        let (losses, grad_norms, weights) = (unbroken.series("loss"), unbroken.series("grad_norm"), unbroken.weights());
        keep_only_checkpoint(unbroken.folder.path(), 3);
        let resumed = recorded.train_in(unbroken.folder, &format!("{} --max-steps 5 --resume", layouts[1]));
        assert!(resumed.exit.stderr.contains("checkpoint-3"), "{}", resumed.exit.stderr);
        resumed.assert_series(&losses, &grad_norms, name);
        assert_weights(&resumed.weights(), &weights, &recorded.start(), name);
    }
}

/// Leaves a finished run's folder as if it had been killed soon after that checkpoint.
pub fn keep_only_checkpoint(folder: &Path, step: u64) {
    for path in std::fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path()) {
        if !path.ends_with(format!("checkpoint-{step}")) && !path.ends_with("metrics.jsonl") {
            std::fs::remove_file(&path).or_else(|_| std::fs::remove_dir_all(&path)).unwrap();
        }
    }
}

#[test]
fn another_optimizers_checkpoint_is_refused() {
    let folder = Recorded::new("lion").train("--max-steps 1 --save-steps 1").folder;
    let exit = Recorded::new("lion").run(folder.path(), "--resume --optim lamb");
    assert_refusal(&exit, &["--optim changed from lion to lamb"]);
}

#[test]
fn the_plan_knows_each_ones_bytes_for_a_parameter() {
    let config = &read_json("benches/peers/workloads.json")["llama-1b"]["config"];
    let model = TempDir::new().unwrap();
    std::fs::write(model.path().join("config.json"), config.to_string()).unwrap();
    let planned = |optim: &str| {
        let flags = ["plan", "--json", "--device", "cpu", "--ranks", "2", "--optim", optim, "--model"];
        let plan = run(command().args(flags).arg(model.path())).success().json();
        let parameters = plan["parameters"].as_f64().unwrap();
        (2.0 * plan["state_bytes"]["optimizer"]["device"].as_f64().unwrap() / parameters, parameters)
    };
    let tables = if config["tie_word_embeddings"] == true { 1.0 } else { 2.0 };
    let in_tables = tables * config["vocab_size"].as_f64().unwrap() * config["hidden_size"].as_f64().unwrap();
    let muon = 4.0 + 4.0 * in_tables / planned("sgd").1;
    for (optim, bytes) in
        [("adamw", 8.0), ("adamw_8bit", 2.03), ("sgd", 0.0), ("lion", 4.0), ("adafactor", 0.0), ("muon", muon)]
    {
        let planned = planned(optim).0;
        assert!((planned - bytes).abs() < 0.01, "{optim}: {planned}");
    }
}

/// A checkpoint holds each array of the state once, as it is in memory.
#[test]
fn eight_bit_moments_take_a_quarter() {
    let moment_bytes = |name: &str| {
        let trained = Recorded::new(name).train("--ranks 3 --max-steps 1 --save-steps 1");
        let files =
            std::fs::read_dir(trained.folder.path().join("checkpoint-1")).unwrap().map(|file| file.unwrap().path());
        let arrays =
            files.filter(|file| file.extension().is_some_and(|end| end == "safetensors")).flat_map(read_tensors);
        let moments = arrays.filter(|(name, _)| name.contains("exp_avg"));
        moments.map(|(_, array)| array.elem_count() * array.dtype().size_in_bytes()).sum::<usize>() as f64
    };
    let share = moment_bytes("adamw_8bit") / moment_bytes("adamw");
    assert!((0.25..0.255).contains(&share), "{share}");
}

fn dry_run(flags: &str) -> Exit {
    let (case, parent) = (case("llama"), TempDir::new().unwrap());
    run(&mut train_command(
        &case,
        &case.join("train.jsonl"),
        &parent.path().join("out"),
        &format!("--dry-run --json {flags}"),
    ))
}

#[test]
fn settings_that_cannot_act_get_a_notice() {
    for (flags, notices) in [
        (
            "--optim sgd --adam-beta1 0.9 --optim-args ns_steps=3",
            &["--adam-beta1 has no", "ns_steps has no effect"][..],
        ),
        ("--optim paged_lion_32bit --adam-epsilon 1e-6", &["--adam-epsilon has no effect", "pages nothing"]),
        ("--loss-scale 128 --hysteresis 1", &["--hysteresis has no effect"]),
        ("--optim LAMB --adam-beta1 0.8 --optim-args max_coeff=10 --loss-scale dynamic --hysteresis 1", &[]),
    ] {
        let stderr = dry_run(flags).success().stderr;
        assert!(notices.iter().all(|notice| stderr.contains(notice)), "{flags}: {stderr}");
        assert_eq!(stderr.contains("no effect"), !notices.is_empty(), "{flags}: {stderr}");
    }
    for (optim, beta2) in [("lion", 0.99), ("lion_32bit", 0.999)] {
        let settings = dry_run(&format!("--optim {optim}")).json();
        assert!(settings["optim"] == "lion" && settings["adam_beta2"] == beta2, "{settings}");
    }
}

#[test]
fn a_bound_may_be_infinite() {
    assert_eq!(dry_run("--optim lamb --optim-args max_coeff=inf").json()["optim_args"]["max_coeff"], "inf");
}

#[test]
fn bad_settings_are_refused() {
    for (flags, words) in [
        ("--optim galore_adamw", "adafactor"),
        ("--optim-args momentum", "KEY=VALUE"),
        ("--optim-args dampening=0.1", "no optimizer has the key dampening"),
        ("--optim-args nesterov=maybe", "true or false"),
        ("--optim sgd --optim-args momentum=nan", "SGD's momentum"),
        ("--optim sgd --optim-args nesterov=true", "needs a momentum"),
        ("--optim lamb --optim-args min_coeff=2,max_coeff=1", "max_coeff"),
        ("--optim muon --optim-args ns_steps=0", "ns_steps"),
        ("--optim muon --optim-args adamw_tensors=mlp+gate", "\"gate\" names no trainable tensor"),
        ("--optim muon --freeze layers", "Muon has nothing to do"),
        ("--param-group lm_head", "a colon"),
        ("--param-group lm_head:momentum=1", "no setting momentum"),
        ("--param-group lm_head:lr=-1", "\"lm_head\" must be a number of at least 0"),
        ("--param-group lm_head:lr=1 --freeze lm_head", "\"lm_head\" names no trainable tensor"),
        ("--loss-scale big", "dynamic, none or a number"),
        ("--loss-scale inf", "loss scale must be"),
        ("--loss-scale dynamic --loss-scale-window 0", "at least 1"),
        ("--loss-scale dynamic --initial-scale-power 1 --min-loss-scale 4", "above the first"),
    ] {
        assert_refusal(&dry_run(flags), &[words]);
    }
}

#[cfg(feature = "cuda")]
mod gpu {
    use super::*;

    #[test]
    fn each_follows_its_counterpart_in_f32() {
        for name in MAIN {
            check(name, &format!("--device cuda --dtype f32 {}", layout(3, 1, false, false)));
            check(name, &format!("--device cuda --dtype f32 {}", layout(3, 2, true, false)));
        }
    }

    #[test]
    fn each_follows_it_with_offload_to_the_host() {
        for name in MAIN {
            check(name, &format!("--device cuda --dtype f32 --offload-optimizer cpu {}", layout(3, 2, false, false)));
        }
    }

    #[test]
    fn each_stays_near_it_in_bf16() {
        for (name, offload) in MAIN.into_iter().flat_map(|name| [(name, "none"), (name, "cpu")]) {
            let recorded = Recorded::new(name);
            let trained =
                recorded.train(&format!("--device cuda --offload-optimizer {offload} {}", layout(3, 1, false, false)));
            for (loss, expected) in trained.series("loss").into_iter().zip(recorded.series("losses")) {
                assert_close(loss, expected, 1e-2, &format!("{name}, offloaded to {offload}"));
            }
        }
    }

    /// It orthogonalises in another type than the model's.
    #[test]
    fn muon_stays_near_it_in_f16() {
        let recorded = Recorded::new("muon");
        let trained = recorded.train(&format!("--device cuda --dtype f16 {}", layout(3, 1, false, false)));
        for (loss, expected) in trained.series("loss").into_iter().zip(recorded.series("losses")) {
            assert_close(loss, expected, 1e-2, "muon");
        }
    }
}
