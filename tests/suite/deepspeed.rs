//! DeepSpeed configuration files.

use std::fs;
use std::path::{Path, PathBuf};

use candle_core::DType;
use candle_zero::Placement;
use candle_zero_train::TrainConfig;
use proptest::prelude::*;
use serde_json::{Map, Value, json};
use tempfile::TempDir;

use crate::support::*;

/// A file called `ds.json`.
struct Config(TempDir);

impl Config {
    fn new(text: impl ToString) -> Self {
        Self::of_bytes(text.to_string().as_bytes())
    }

    fn of_bytes(bytes: &[u8]) -> Self {
        let config = Self(TempDir::new().unwrap());
        fs::write(config.path(), bytes).unwrap();
        config
    }

    fn path(&self) -> PathBuf {
        self.0.path().join("ds.json")
    }

    fn flags(&self, flags: &str) -> String {
        format!("--deepspeed {} {flags}", self.path().display())
    }

    fn dry_run(&self, flags: &str) -> Exit {
        let (model, flags) = (case("llama"), self.flags(&format!("--dry-run {flags}")));
        run(&mut train_command(&model, &model.join("train.jsonl"), &self.0.path().join("out"), &flags))
    }

    /// Returns the notices.
    #[track_caller]
    fn assert_resolves(&self, flags: &str, expected: Value) -> String {
        let exit = self.dry_run(&format!("--json {flags}")).success();
        for (key, value) in expected.as_object().unwrap() {
            assert_eq!(&exit.json()[key], value, "{key} with {flags}");
        }
        exit.stderr
    }

    /// Through the library, for two GPUs.
    fn apply(&self) -> Result<TrainConfig, String> {
        let mut config = TrainConfig::new("", "", "");
        (config.ranks, config.on_gpu, config.zero.dtype) = (2, true, DType::BF16);
        config.apply_deepspeed(self.path(), &Map::new()).map(|_| config).map_err(|error| error.to_string())
    }
}

fn train(flags: &str) -> Trained {
    Trained::new(&case("llama"), &case("llama").join("train.jsonl"), flags)
}

#[test]
fn a_file_trains_as_its_flags_do_on_one_rank() {
    let config = Config::new(json!({
        "train_batch_size": 12, "train_micro_batch_size_per_gpu": 3, "gradient_accumulation_steps": "auto",
        "gradient_clipping": 0.5, "fp16": { "enabled": true, "initial_scale_power": 8 },
        "optimizer": { "type": "Adam", "params": { "lr": 1e-3, "betas": [0.8, 0.9], "eps": "auto", "weight_decay": 0.1 } },
        "zero_optimization": { "stage": 3, "offload_optimizer": { "device": "nvme", "nvme_path": "/nowhere" } },
        "activation_checkpointing": { "partition_activations": true },
    }));
    let common = "--max-steps 3 --adam-epsilon 1e-6";
    let by_file = train(&config.flags(&format!("{common} --ranks 2 --nvme-path {}", config.0.path().display())));
    let plain = "--per-device-train-batch-size 12 --max-grad-norm 0.5 --learning-rate 1e-3 --weight-decay 0.1";
    let expected = train(&format!("{common} {plain} --adam-beta1 0.8 --adam-beta2 0.9"));
    by_file.assert_series(&expected.series("loss"), &expected.series("grad_norm"), "the file");
    let start = read_tensors(case("llama").join("model.safetensors"));
    assert_weights(&by_file.weights(), &expected.weights(), &start, "the file");
    let notices = by_file.exit.stderr;
    assert!(notices.contains("fp16.enabled: no effect, since the CPU computes in f32"), "{notices}");
    assert!(
        notices.contains("nvme_path: overridden by --nvme-path") && !notices.contains("--nvme-path has no"),
        "{notices}"
    );
}

#[test]
fn each_optimizer_is_the_one_that_deepspeed_would_run() {
    for (kind, params, flags) in [
        ("Adam", json!({ "weight_decay": 0.1 }), "--optim adamw --weight-decay 0.1"),
        ("adam", json!({ "weight_decay": 0.1, "adam_w_mode": false }), "--optim adam --weight-decay 0.1"),
        ("AdamW", json!({ "adam_w_mode": false, "torch_adam": true }), "--optim adamw --weight-decay 0.01"),
        ("Lion", json!({}), "--optim lion --adam-beta2 0.999"),
        ("Lamb", json!({ "max_coeff": 0.3 }), "--optim lamb --optim-args min_coeff=0.01,max_coeff=0.3"),
        ("SGD", json!({ "momentum": 0.9, "nesterov": true }), "--optim sgd --optim-args momentum=0.9,nesterov=true"),
        (
            "Muon",
            json!({ "muon_lr": 0.02 }),
            "--optim muon --learning-rate 0.02 --optim-args adamw_lr=1e-3,adjust_lr_fn=original",
        ),
    ] {
        let (config, common) = (
            Config::new(json!({ "optimizer": { "type": kind, "params": params } })),
            "--max-steps 3 --per-device-train-batch-size 1",
        );
        let by_flags = train(&format!("{common} --learning-rate 1e-3 {flags}"));
        assert_identical(&train(&config.flags(common)).weights(), &by_flags.weights(), flags);
    }
}

#[test]
fn flags_beside_a_file_win_or_are_said_not_to() {
    let sgd = Config::new(json!({ "optimizer": { "type": "SGD", "params": { "momentum": 0.5, "nesterov": true } } }));
    let beside = train(&sgd.flags("--max-steps 2 --optim-args momentum=0.9,ns_steps=3"));
    let alone = train("--max-steps 2 --learning-rate 1e-3 --optim sgd --optim-args momentum=0.9,nesterov=true");
    assert_identical(&beside.weights(), &alone.weights(), "--optim-args");
    let notices = beside.exit.stderr;
    let said =
        ["momentum: overridden by --optim-args", "ns_steps has no effect: the DeepSpeed file's optimizer is sgd"];
    assert!(said.iter().all(|words| notices.contains(words)) && !notices.contains("adamw"), "{notices}");

    let cycle = json!({ "type": "OneCycle", "params": { "cycle_min_lr": 1e-4, "cycle_max_lr": 1e-3 } });
    let notices = Config::new(json!({ "scheduler": cycle, "sequence_parallel_size": 2 }))
        .assert_resolves("--ranks 2 --auto --adam-beta1 0.5", json!({ "global_batch": 8 }));
    let said = ["OneCycle replaces --adam-beta1", "sequence_parallel_size: overridden by --auto"];
    assert!(said.iter().all(|words| notices.contains(words)), "{notices}");
}

/// The rates are worked out from DeepSpeed's formulas, for a peak of 1.
#[test]
fn schedulers_give_deepspeeds_values() {
    let cycle = json!({
        "cycle_min_lr": 2e-4, "cycle_max_lr": 1e-3, "cycle_first_step_size": 2, "cycle_second_step_size": 4,
        "cycle_second_stair_count": 2, "decay_step_size": 2, "decay_lr_rate": 2,
    });
    let range = |staircase| json!({ "lr_range_test_min_lr": 1e-3, "lr_range_test_step_size": 2, "lr_range_test_step_rate": 3, "lr_range_test_staircase": staircase });
    for (kind, params, expected) in [
        ("WarmupLR", json!({ "warmup_num_steps": 4 }), [0.0, 0.0, 0.5, 0.792_481, 1.0, 1.0, 1.0, 1.0, 1.0]),
        (
            "WarmupLR",
            json!({ "warmup_num_steps": 4, "warmup_type": "linear" }),
            [0.0, 0.0, 0.25, 0.5, 0.75, 1.0, 1.0, 1.0, 1.0],
        ),
        (
            "WarmupDecayLR",
            json!({ "warmup_num_steps": 1, "warmup_min_lr": 2e-4, "total_num_steps": 6 }),
            [0.2, 0.2, 1.0, 1.0, 0.8, 0.6, 0.4, 0.2, 0.2],
        ),
        (
            "WarmupDecayLR",
            json!({ "warmup_num_steps": "auto", "warmup_max_lr": "auto", "total_num_steps": "auto" }),
            [0.0, 0.0, 0.5, 0.792_481, 1.0, 1.0, 0.8, 0.6, 0.4],
        ),
        (
            "WarmupCosineLR",
            json!({ "warmup_num_steps": 2, "warmup_min_ratio": 0.5, "cos_min_ratio": 0.2, "total_num_steps": 5 }),
            [0.0, 0.5, 1.0, 0.8, 0.4, 0.2, 0.2, 0.2, 0.2],
        ),
        ("OneCycle", cycle, [0.2, 0.6, 1.0, 0.6, 0.6, 0.2, 0.2, 0.1, 0.066_667]),
        ("LRRangeTest", range(false), [1.0, 2.5, 4.0, 5.5, 7.0, 8.5, 10.0, 11.5, 13.0]),
        ("LRRangeTest", range(true), [1.0, 1.0, 4.0, 4.0, 7.0, 7.0, 10.0, 10.0, 13.0]),
    ] {
        let warmup = if params["warmup_num_steps"] == "auto" { "--warmup-ratio 0.4" } else { "" };
        let config = Config::new(json!({
            "train_batch_size": 1, "optimizer": { "type": "AdamW", "params": { "lr": 1e-3 } },
            "scheduler": { "type": kind, "params": params },
        }));
        let rates = train(&config.flags(&format!("--max-steps 9 {warmup}"))).series("learning_rate");
        let is_close = |step: usize| (rates[step] * 1e3 - expected[step]).abs() < 1e-6;
        assert!((0..9).all(is_close), "{kind} {params}: {rates:?}");
    }
}

/// The rates are transformers', for a peak of 1.
#[test]
fn schedule_flags_take_transformers_arguments() {
    for (flags, expected) in [
        (r#"cosine_with_min_lr --lr-scheduler-kwargs {"min_lr":1e-4}"#, [1.0, 0.868_198, 0.55, 0.231_802]),
        (r#"cosine_with_restarts --lr-scheduler-kwargs {"num_cycles":2}"#, [1.0, 0.5, 1.0, 0.5]),
        (r#"polynomial --lr-scheduler-kwargs {"power":2,"lr_end":1e-4}"#, [1.0, 0.606_25, 0.325, 0.156_25]),
        ("inverse_sqrt", [1.0, 0.816_497, 0.5f64.sqrt(), 0.632_456]),
    ] {
        // The file's rate is the peak that `min_lr` is a share of.
        let config =
            Config::new(json!({ "train_batch_size": 1, "optimizer": { "type": "Adam", "params": { "lr": 1e-3 } } }));
        let rates = train(&config.flags(&format!("--max-steps 6 --warmup-ratio 0.3 --lr-scheduler-type {flags}")))
            .series("learning_rate");
        assert!((0..4).all(|step| (rates[step + 2] * 1e3 - expected[step]).abs() < 1e-6), "{flags}: {rates:?}");
    }
    let exit = Config::new(json!({ "train_batch_size": 1 })).dry_run(r#"--lr-scheduler-kwargs {"power":2}"#);
    assert!(exit.code == Some(2) && exit.stderr.contains("does not take `power`"), "{}", exit.stderr);
}

#[test]
fn one_cycle_moves_the_momentum() {
    // At the top of a cycle of two steps, beta1 is the least, as it is in the first step.
    let params =
        json!({ "cycle_min_lr": 1e-3, "cycle_max_lr": 1e-3, "cycle_first_step_size": 1, "cycle_min_mom": 0.5 });
    let config =
        Config::new(json!({ "optimizer": { "type": "Adam" }, "scheduler": { "type": "OneCycle", "params": params } }));
    let fixed = "--learning-rate 1e-3 --lr-scheduler-type constant --adam-beta1 0.5 --adam-beta2 0.99";
    let [by_file, by_flags] = [config.flags(""), fixed.to_owned()]
        .map(|flags| train(&format!("{flags} --max-steps 4 --per-device-train-batch-size 1")).series("loss"));
    assert_eq!(by_file[..3], by_flags[..3]);
    assert_ne!(by_file[3], by_flags[3]);

    for (optimizer, is_idle) in [("adafactor", true), ("sgd", true), ("sgd --optim-args momentum=0.5", false)] {
        let notices = train(&config.flags(&format!("--max-steps 1 --optim {optimizer}"))).exit.stderr;
        assert_eq!(notices.contains("the schedule's momentum has no effect"), is_idle, "{optimizer}: {notices}");
    }
}

#[test]
fn a_scheduler_without_a_peak_takes_the_given_rate() {
    let scheduler = json!({ "type": "WarmupDecayLR", "params": { "warmup_num_steps": 2, "total_num_steps": 9 } });
    let config =
        Config::new(json!({ "optimizer": { "type": "Adam", "params": { "lr": 1e-5 } }, "scheduler": scheduler }));
    assert_eq!(train(&config.flags("--max-steps 3")).series("learning_rate"), [0.0, 0.0, 1e-5]);
    config
        .assert_resolves("", json!({ "learning_rate": 1e-5, "lr_scheduler_type": "WarmupDecayLR", "optim": "adamw" }));
}

#[test]
fn batch_sizes_follow_from_each_other() {
    let config = |total: Value, micro: Value, accumulation: Value| {
        Config::new(
            json!({ "train_batch_size": total, "train_micro_batch_size_per_gpu": micro, "gradient_accumulation_steps": accumulation }),
        )
    };
    for (given, expected) in [
        (json!([24, 4, 3]), Some((4, 3))),
        (json!([24, 4, null]), Some((4, 3))),
        (json!([24, "auto", 3]), Some((4, 3))),
        (json!([null, 4, 3]), Some((4, 3))),
        (json!([24, null, null]), Some((12, 1))),
        (json!([null, 4.0, null]), Some((4, 1))),
        (json!(["auto", "auto", "3"]), Some((8, 3))),
        (json!([24, 4, 2]), None),
        (json!([24, 5, null]), None),
        (json!([1, null, null]), None),
    ] {
        let applied = config(given[0].clone(), given[1].clone(), given[2].clone()).apply();
        assert!(applied.as_ref().err().is_none_or(|error| error.contains("`train_batch_size`")), "{applied:?}");
        assert_eq!(applied.ok().map(|config| (config.batch_size, config.accumulation)), expected, "{given}");
    }
    let config = config(json!(24), json!(4), json!("auto"));
    for (flags, micro, accumulation, total) in [
        ("--per-device-train-batch-size 2", 2, 6, 24),
        ("--gradient-accumulation-steps 5", 4, 5, 40),
        ("--partition-activations", 4, 6, 24),
        ("--sequence-parallel-size 2", 4, 6, 24),
    ] {
        let expected = json!({ "per_device_train_batch_size": micro, "gradient_accumulation_steps": accumulation, "global_batch": total });
        let notices = config.assert_resolves(&format!("--ranks 2 {flags}"), expected);
        assert_eq!(notices.contains("train_batch_size: overridden"), total != 24, "{notices}");
    }
}

#[test]
fn flags_win_and_the_dry_run_accounts_for_every_key() {
    let config = Config::new(json!({
        "zero_optimization": { "stage": 2, "reduce_bucket_size": 5e8, "cpu_offload": true }, "gradient_clipping": "auto",
        "optimizer": { "type": "AdamW", "params": { "lr": 1e-5, "betas": [0.8, 0.9] } }, "activation_checkpointing": {},
        "scheduler": { "type": "WarmupLR", "params": { "warmup_max_lr": 2e-5, "warmup_num_steps": 7 } },
    }));
    let own = json!({
        "stage": 2, "learning_rate": 2e-5, "adam_beta1": 0.8, "warmup_steps": 7.0, "gradient_checkpointing": true,
        "lr_scheduler_type": "WarmupLR", "max_grad_norm": 1.0,
    });
    config.assert_resolves("--ranks 2", own);
    let flags = "--ranks 2 --stage 1 --learning-rate 0.5 --optim adamw_8bit --lr-scheduler-type cosine --max-grad-norm 3 \
                 --gradient-checkpointing false";
    let won = json!({
        "stage": 1, "learning_rate": 0.5, "adam_beta1": 0.8, "warmup_steps": 0.0, "gradient_checkpointing": false,
        "lr_scheduler_type": "cosine", "max_grad_norm": 3.0, "optim": "adamw_8bit",
    });
    assert!(config.assert_resolves(flags, won).contains("ds.json: zero_optimization.stage: overridden by --stage"));
    let listing = config.dry_run("--ranks 2").success().stdout;
    assert_eq!(listing.matches(" = ").count(), 11, "{listing}");
    for line in [
        "zero_optimization.stage = 2: applied\n",
        "cpu_offload = true: no effect, since a CPU rank",
        "gradient_clipping = \"auto\": left to the flags",
        "optimizer.params.lr = 0.00001: no effect, since the scheduler",
    ] {
        assert!(listing.contains(line), "{line}: {listing}");
    }
    let hybrid =
        Config::new(json!({ "zero_optimization": { "stage": 3, "mics_shard_size": 2 }, "sequence_parallel_size": 2 }));
    hybrid.assert_resolves(
        "--ranks 4",
        json!({ "shard_group_size": 2, "sequence_parallel_size": 2, "global_batch": 16 }),
    );
    assert_eq!(hybrid.apply().unwrap().zero.shard_group_size, Some(2));
    let mut plan = command();
    plan.args(["plan", "--json", "--device", "cuda", "--model"])
        .arg(case("llama"))
        .args(config.flags("").split_whitespace());
    assert_eq!(run(&mut plan).success().json()["offload_optimizer"], "cpu");
}

#[test]
fn old_names_and_hjson_give_the_clean_files_settings() {
    let clean = json!({
        "bf16": { "enabled": true }, "activation_checkpointing": { "cpu_checkpointing": true },
        "zero_optimization": { "stage": 3, "offload_optimizer": { "device": "cpu" }, "offload_param": { "device": "nvme", "nvme_path": "盘" } },
    });
    let zero = Config::new(clean).apply().unwrap().zero;
    let places = [zero.offload_optimizer, zero.offload_weights, zero.offload_activations];
    assert_eq!(
        (zero.dtype, zero.recompute, places),
        (DType::BF16, true, [Placement::Host, Placement::Disk, Placement::Host])
    );
    let typed = "\u{feff}// For the big run\r\n{ bfloat16: { 'enabled': 'True' }, /* all */ '_note': '中文',\r\n\
                 \"zero_optimization\": { stage: 3e0, cpu_offload: true, max_live_parameters: 1e9, # elements\r\n\
                 offload_param: { device: 'NVMe', nvme_path: '盘', }, }, activation_checkpointing: { cpu_checkpointing: true },\r\n\
                 elasticity: { enabled: false, min_gpus: 2 }, }";
    let utf16: Vec<u8> = typed.encode_utf16().flat_map(u16::to_le_bytes).collect();
    for config in [Config::new(typed), Config::of_bytes(&utf16)] {
        assert_eq!(config.apply().unwrap().zero, zero);
    }
    assert_eq!(zero.disk_folder.as_deref(), Some(Path::new("盘")));
    assert_eq!(
        Config::new(r#"{"zero_optimization": true, "_notes": {"by": "me"}}"#).apply().unwrap().zero.stage as u8,
        1
    );
}

#[test]
fn a_gpu_computes_in_the_files_type_or_else_the_flags() {
    for (file, expected) in [
        (json!({ "bf16": { "enabled": "auto" }, "fp16": { "enabled": false } }), DType::BF16),
        (json!({ "fp16": { "enabled": "auto" } }), DType::BF16),
        (json!({ "bf16": { "enabled": false }, "fp16": { "enabled": "auto" } }), DType::F32),
        (json!({ "gradient_clipping": 1 }), DType::F32),
    ] {
        assert_eq!(Config::new(&file).apply().unwrap().zero.dtype, expected, "{file}");
    }
    let zero = Config::new(json!({ "fp16": { "enabled": true, "loss_scale": 0 } })).apply().unwrap().zero;
    assert_eq!((zero.dtype, zero.loss_scaling), (DType::F16, Some(Default::default())));
}

#[test]
fn a_refusal_names_the_key() {
    for (text, words) in [
        (r#"{"zero_optimization": {"stag": 2}}"#, "did you mean `zero_optimization.stage`?"),
        (r#"{"gradient_cliping": 1, "fp16": {"enable": true}}"#, "did you mean `fp16.enabled`?"),
        (r#"{"offload_param": {"device": "cpu"}}"#, "did you mean `zero_optimization.offload_param.device`?"),
        (r#"{"zero_optimization": {"stage": 1.5}}"#, "`zero_optimization.stage` must be a whole number"),
        (r#"{"zero_optimization": {"cpu_offload": true, "offload_optimizer": {"device": "cpu"}}}"#, "one setting"),
        (r#"{"optimizer": {"type": "OneBitAdam"}}"#, "`optimizer.type` must be one of Adam,"),
        (r#"{"optimizer": {"params": {"lr": 1}}}"#, "`optimizer` needs a `type`"),
        (r#"{"optimizer": {"type": "Adam", "params": {"max_grad_norm": 1.0}}}"#, "use `gradient_clipping`"),
        (r#"{"fp16": {"enabled": true}, "bf16": {"enabled": true}}"#, "cannot both"),
        (r#"{"fp16": true}"#, "`fp16` must be a block"),
        (r#"{"tensor_parallel": {"autotp_size": 2}}"#, "`tensor_parallel` asks for"),
        ("{\n\"bf16\": {},\n\"bf16\": {}}", "line 3: `bf16` is there twice"),
        (r#"{"bf16": {"enabled": true}"#, "not closed"),
        (&format!("{{\"a\": {}", "[".repeat(50_000)), "16 levels"),
        (&" ".repeat(70_000), "64 KiB"),
    ] {
        let error = Config::new(text).apply().map(drop).unwrap_err();
        assert!(error.contains("ds.json: ") && error.contains(words), "{error}");
    }
    let exit = Config::new(json!({ "train_batch_size": 3 })).dry_run("--ranks 2");
    assert!(exit.code == Some(2) && exit.stderr.contains("`train_batch_size` (3)"), "{}", exit.stderr);
}

fn bytes_under(folder: &Path) -> Vec<u8> {
    let paths = fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path());
    paths.flat_map(|path| if path.is_dir() { bytes_under(&path) } else { fs::read(path).unwrap() }).collect()
}

#[test]
fn no_secret_of_the_file_reaches_the_output_or_a_message() {
    let config = Config::new(json!({
        "comet": { "enabled": true, "api_key": "SECRET" }, "wandb": { "keys": ["SECRET"], "pin": 7_355_608_123_u64 },
        "_note": "SECRET", "# token=SECRET": "", "checkpoint": { "url": "SECRET" }, "steps_per_print": "SECRET",
        "nebula": { "enabled": false, "persistent_storage_path": "SECRET" }, "gradient_clipping": 0.25,
        "zero_optimization": { "offload_param": { "device": "none", "nvme_path": "SECRET" } },
    }));
    let (trained, dry_run) = (train(&config.flags("--max-steps 1 --save-steps 1")), config.dry_run("").success());
    let files = String::from_utf8_lossy(&bytes_under(trained.folder.path())).into_owned();
    for text in [&files, &dry_run.stdout] {
        assert!(text.contains("comet.api_key") && text.contains("0.25: applied"));
    }
    for text in [files, trained.exit.stdout, trained.exit.stderr, dry_run.stdout, dry_run.stderr] {
        assert!(!text.contains("SECRET") && !text.contains("7355608123"));
    }
    for text in [
        r#"{"comet": {"api_key" "SECRET"}}"#,
        r#"{"fp16": "SECRET"}"#,
        r#"{"fp16": {"enabled": "SECRET"}}"#,
        r#"{"zero_optimization": {"cpu_offload": ["SECRET"]}}"#,
        r#"{"gradient_allreduce_op": "SECRET"}"#,
        r#"{"token=SECRET": 1}"#,
        "SECRET",
    ] {
        let error = Config::new(text).apply().map(drop).unwrap_err();
        assert!(!error.contains("SECRET"), "{error}");
    }
}

#[test]
fn a_key_that_only_concerns_logging_never_stops_a_run() {
    let config = Config::new(
        r#"{"monitor_config": {"enabled": true, "tensorboard": {"job_name": "a", "job_name": "b"}}, "wandb": true,
            "steps_per_print": "inf", "steps_per_print": 10, "wall_clock_breakdwn": false, "swanlab": {"enabled": true},
            "zero_optimization": {"stage": 2, "memory_breakdown": true}, "tensorboard_output_path": "logs"}"#,
    );
    let notices = config.assert_resolves("", json!({ "stage": 2 }));
    for key in ["monitor_config", "wall_clock_breakdwn", "swanlab", "zero_optimization.memory_breakdown"] {
        assert!(notices.contains(key), "{notices}");
    }
}

#[test]
fn no_text_makes_the_reader_panic() {
    let pieces = [
        "{", "}", "[", "]", ":", ",", "'", "'''", "\"", "\\u", "é", "中", "\n", "/", "*", "#", "-1e", "9", "bf16",
        "\u{1}",
    ];
    let seeded = proptest::test_runner::Config {
        rng_seed: prop::test_runner::RngSeed::Fixed(1),
        failure_persistence: None,
        cases: 1000,
        ..Default::default()
    };
    let config = Config::new("");
    proptest!(seeded, |(text in prop::collection::vec(prop::sample::select(pieces.to_vec()), 0..12))| {
        fs::write(config.path(), format!("{{\"a\": {}", text.concat())).unwrap();
        prop_assert!(config.apply().is_err_and(|error| error.contains("ds.json: ")));
    });
}

#[test]
#[ignore = "reads other people's files in ../shared"]
fn shared_files_train_or_are_refused_by_their_key() {
    let refused = [
        ("ds_zero_stage_infinity", "did you mean `zero_optimization.stage3_param_persistence_threshold`?"),
        ("lamb_config", "`sparse_attention`"),
        ("zf_config", "`zero_optimization.zenflow`"),
        ("autotp", "`tensor_parallel`"),
    ];
    let files = fs::read_dir("../shared/deepspeed/configs").unwrap().map(|entry| entry.unwrap().path());
    let files: Vec<_> = files.filter(|path| path.extension().is_some_and(|end| end == "json")).collect();
    assert!(files.len() > refused.len());
    for file in files {
        let (model, folder, name) = (case("llama"), TempDir::new().unwrap(), file.display().to_string());
        let flags = format!("--deepspeed {name} --max-steps 2 --nvme-path {}", folder.path().display());
        let exit = run(&mut train_command(&model, &model.join("train.jsonl"), &folder.path().join("out"), &flags));
        if let Some((_, key)) = refused.iter().find(|(part, _)| name.contains(part)) {
            assert!(exit.code == Some(2) && exit.stderr.contains(key), "{name}: {}", exit.stderr);
            continue;
        }
        assert_eq!(exit.code, Some(0), "{name}: {}", exit.stderr);
        assert_eq!(read_lines(folder.path().join("out/metrics.jsonl")).len(), 2, "{name}");
        let asks_for_16_bits = ["fp16", "bf16"].iter().any(|block| read_json(&file)[block]["enabled"] == true);
        assert_eq!(exit.stderr.contains("the CPU computes in f32"), asks_for_16_bits, "{name}: {}", exit.stderr);
    }
}
