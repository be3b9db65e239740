//! State on disk. Host memory is a CPU rank's device, so that placement's tests are in `gpu`.

use std::fs;
use std::process::Command;

use serde_json::json;
use tempfile::TempDir;

use crate::memory::{baseline, llama, rows, with_weights};
use crate::reference::{MAIN_CASES, check, layout};
use crate::support::*;

/// Beside the build, since the system's folder for temporary files may be in memory.
pub fn disk() -> TempDir {
    TempDir::new_in(std::env::current_exe().unwrap().parent().unwrap()).unwrap()
}

pub fn flags(optimizer: &str, param: &str, disk: &TempDir) -> String {
    let folder = if [optimizer, param].contains(&"nvme") {
        format!("--nvme-path {}", disk.path().display())
    } else {
        String::new()
    };
    format!("--offload-optimizer {optimizer} --offload-param {param} {folder}")
}

/// The runs share a folder, in which they must neither meet nor leave anything.
#[test]
#[cfg_attr(not(target_os = "linux"), ignore = "needs Linux")]
fn every_placement_follows_the_reference() {
    let disk = disk();
    std::thread::scope(|scope| {
        for name in MAIN_CASES {
            let disk = &disk;
            scope.spawn(move || {
                for ranks in 1..=3 {
                    for (optimizer, param) in [("nvme", "none"), ("none", "nvme"), ("nvme", "nvme")] {
                        check(
                            name,
                            &format!("{} {}", layout(3, ranks, true, ranks == 2), flags(optimizer, param, disk)),
                        );
                    }
                }
            });
        }
    });
    assert_eq!(fs::read_dir(disk.path()).unwrap().count(), 0);
}

#[test]
#[cfg_attr(not(target_os = "linux"), ignore = "needs Linux")]
fn at_every_stage_with_any_share_window_and_implementation() {
    let disk = disk();
    for stage in 0..=2 {
        for accumulate in [false, true] {
            check("t5_gated", &format!("{} {}", layout(stage, 3, accumulate, false), flags("nvme", "none", &disk)));
        }
    }
    let stock = cfg!(feature = "stock").then_some("--implementation stock");
    let half = ["--offload-share 0.5", "--offload-share 0.5 --offload-first-layers"];
    for more in ["--prefetch 0", "--prefetch 2"].into_iter().chain(half).chain(stock) {
        check("llama", &format!("{} {} {more}", layout(3, 2, true, true), flags("nvme", "nvme", &disk)));
    }
    check("t5", &format!("{} {} {}", layout(2, 3, true, false), flags("nvme", "none", &disk), half[1]));
    check("qwen3_moe", &format!("{} {}", layout(3, 3, false, false), flags("nvme", "nvme", &disk)));
}

/// Units of several chunks, with frozen tensors between the trained ones.
pub fn assert_large_units_match(resident: &str, offloaded: &str) {
    let (model, data) = (with_weights(&llama(2, 512, 256)), rows(8, 8));
    let common = "--max-steps 3 --per-device-train-batch-size 2 --gradient-accumulation-steps 2 --freeze k_proj --learning-rate 1e-3";
    let [resident, offloaded] =
        [resident, offloaded].map(|flags| Trained::new(model.path(), &data.path(), &format!("{common} {flags}")));
    offloaded.assert_series(&resident.series("loss"), &resident.series("grad_norm"), "offloaded");
    assert_weights(
        &offloaded.weights(),
        &resident.weights(),
        &read_tensors(model.path().join("model.safetensors")),
        "offloaded",
    );
}

#[test]
#[cfg_attr(not(target_os = "linux"), ignore = "needs Linux")]
fn large_units_go_through_in_chunks() {
    assert_large_units_match("", &flags("nvme", "nvme", &disk()));
}

#[test]
#[ignore = "takes 7 GB of memory and of disk"]
fn on_disk_400m_parameters_take_under_a_quarter() {
    let (model, data, disk) = (llama(27, 1024, 32_000), rows(2, 8), disk());
    let peak = |more: &str| {
        let trained =
            Trained::new(model.path(), &data.path(), &format!("--from-scratch --max-steps 2 --save-dtype bf16 {more}"));
        trained.series("peak_bytes")[1]
    };
    let (resident, offloaded) = (peak(""), peak(&flags("nvme", "nvme", &disk)));
    println!("{:.2} GB resident, {:.2} GB on disk", resident / 1e9, offloaded / 1e9);
    assert!(resident > 16.0 * 400e6 && offloaded < resident / 4.0, "{resident} and {offloaded}");
}

#[test]
#[cfg_attr(not(target_os = "linux"), ignore = "needs Linux")]
fn a_disk_that_cannot_take_the_state_is_named() {
    let (case, disk, output) = (case("llama"), disk(), TempDir::new().unwrap());
    let train =
        |model: &std::path::Path, flags: &str| train_command(model, &case.join("train.jsonl"), output.path(), flags);
    let all = flags("nvme", "nvme", &disk);
    for (exit, code, words) in [
        (run(&mut train(&case, "--offload-optimizer nvme")), 2, "--nvme-path"),
        (run(&mut train(&case, &format!("{all}/absent"))), 2, "cannot offload to"),
        (run(&mut train(&case, &format!("{all} --ranks 2 --stage 2"))), 2, "only at stage 3"),
        (
            run(&mut train(
                llama(100, 131_072, 256).path(),
                &format!("{all} --from-scratch --host-memory-limit 100TiB"),
            )),
            2,
            "of disk",
        ),
    ] {
        assert!(exit.code == Some(code) && exit.stderr.contains(words), "{}", exit.stderr);
    }
    // A disk that fills after the check: files may not grow past 100 kB.
    let (train, mut limited) = (train(&case, &format!("{all} --ranks 2")), Command::new("bash"));
    limited
        .args(["-c", "trap '' XFSZ; ulimit -f 100; exec \"$@\"", "bash"])
        .arg(train.get_program())
        .args(train.get_args());
    let exit = run(&mut limited);
    assert!(exit.code == Some(1) && exit.stderr.contains("cannot offload to"), "{}", exit.stderr);
    assert_eq!([disk.path(), output.path()].map(|folder| fs::read_dir(folder).unwrap().count()), [0, 0]);
}

pub fn plan(model: &TempDir, flags: &str) -> serde_json::Value {
    run(command().args(["plan", "--json", "--model"]).arg(model.path()).args(flags.split_whitespace())).success().json()
}

/// With the allocator as users have it.
#[test]
#[cfg_attr(not(target_os = "linux"), ignore = "needs Linux")]
fn the_plan_is_within_a_tenth_of_the_peak() {
    let (model, disk) = (llama(24, 256, 4096), disk());
    for (tokens, more) in [
        (4, "--ranks 3 --stage 1".to_owned()),
        (4, "--ranks 4".to_owned()),
        (256, "--gradient-accumulation-steps 2".to_owned()),
        (256, "--ranks 2 --gradient-checkpointing".to_owned()),
        (256, flags("nvme", "none", &disk)),
    ] {
        let flags = format!("--device cpu --per-device-train-batch-size 2 --max-length {tokens} {more}");
        let planned = plan(&model, &flags)["peak_bytes"].as_f64().unwrap();
        let measured =
            Trained::new(model.path(), &rows(16, tokens).path(), &format!("--from-scratch --max-steps 2 {flags}"))
                .series("peak_bytes")[1];
        println!("{flags}: planned {planned}, measured {measured}");
        assert_close(planned, measured, 0.1, &flags);
    }
}

#[test]
#[cfg_attr(not(target_os = "linux"), ignore = "needs Linux")]
fn a_run_that_cannot_fit_is_told_what_would_and_auto_takes_that() {
    let (model, data, disk) = (llama(24, 256, 256), rows(8, 64), disk());
    // The model's state alone takes 304 MB.
    let limit = baseline() + 200e6;
    let common =
        format!("--from-scratch --max-steps 2 --memory-limit {}MB --nvme-path {}", limit / 1e6, disk.path().display());
    let refused = run(&mut train_command(model.path(), &data.path(), &disk.path().join("out"), &common));
    assert!(refused.code == Some(2) && refused.stderr.contains("cannot fit"), "{}", refused.stderr);
    let advice = refused.stderr.split("It would fit with: ").nth(1).unwrap().trim();

    let chosen = Trained::new(model.path(), &data.path(), &format!("{common} --auto"));
    assert!(
        [advice, &chosen.exit.stderr].iter().all(|text| text.contains("--offload-optimizer nvme")),
        "{}",
        chosen.exit.stderr
    );
    assert!(chosen.series("peak_bytes")[1] <= limit);
    let unlimited = Trained::new(model.path(), &data.path(), "--from-scratch --max-steps 2 --auto");
    assert!(!unlimited.exit.stderr.contains("--offload"), "{}", unlimited.exit.stderr);
    chosen.assert_series(&unlimited.series("loss"), &unlimited.series("grad_norm"), "the same global batch");
}

fn model_of(workload: &str) -> TempDir {
    let (model, workloads) = (TempDir::new().unwrap(), read_json("benches/peers/workloads.json"));
    fs::write(model.path().join("config.json"), workloads[workload]["config"].to_string()).unwrap();
    model
}

#[test]
#[cfg_attr(not(target_os = "linux"), ignore = "needs Linux")]
fn a_share_is_counted_from_either_end() {
    let model = model_of("t5-11b");
    // An encoder's layer has 12 times 2^24 parameters, and a decoder's 16 times. The tables have 2 times.
    for (end, parameters) in [("", 3 * 16), ("--offload-first-layers", 2 + 4 * 12)] {
        let plan = plan(&model, &format!("--device cuda --ranks 1 --offload-optimizer cpu --offload-share 0.06 {end}"));
        let on_host = plan["state_bytes"]["optimizer"]["host"].as_f64().unwrap();
        assert_close(on_host / 12.0, f64::from(parameters << 24), 1e-3, end);
    }
}

/// They are summed in f32, but only the root's and one layer's are at a time.
#[test]
#[cfg_attr(not(target_os = "linux"), ignore = "needs Linux")]
fn tiles_of_tokens_keep_one_micro_batchs_gradients_in_bf16() {
    let model = model_of("t5-3b");
    let flags = "plan --json --device cuda --ranks 1 --tile-tokens 512 --model";
    let plan = run(command().args(flags.split(' ')).arg(model.path())).success().json();
    let bytes = plan["state_bytes"]["gradients"]["device"].as_f64().unwrap() / plan["parameters"].as_f64().unwrap();
    assert!((2.0..2.2).contains(&bytes), "{bytes}");
}

#[test]
#[cfg_attr(not(target_os = "linux"), ignore = "needs Linux")]
fn a_plan_for_gpus_needs_none() {
    let model = model_of("llama-1b");
    let flags = ["plan", "--json", "--device", "cuda", "--ranks", "8", "--stage", "1", "--model"];
    let plan = run(command().args(flags).arg(model.path())).success().json();
    let blind = run(command().args(flags).arg(model.path()).arg("--auto").env("CUDA_VISIBLE_DEVICES", ""));
    assert!(blind.code == Some(2) && blind.stderr.contains("--memory-limit"), "{}", blind.stderr);
    let limited = run(command().args(flags).arg(model.path()).args(["--memory-limit", "16GiB"])).success();
    assert!(limited.stderr.contains("cannot fit") && limited.json() == plan, "{}", limited.stderr);
    let per_parameter =
        |kind: &str| plan["state_bytes"][kind]["device"].as_f64().unwrap() / plan["parameters"].as_f64().unwrap();
    for (kind, bytes) in [("weights", 2.0), ("gradients", 4.0), ("optimizer", 12.0 / 8.0)] {
        assert_close(per_parameter(kind), bytes, 1e-4, kind);
    }
}

/// The last layers have large gradients and free few activations, so the peak lies within the backward.
#[test]
#[cfg_attr(not(target_os = "linux"), ignore = "needs Linux")]
fn the_plan_finds_a_peak_within_the_backward() {
    let (model, data, disk) = (TempDir::new().unwrap(), TempDir::new().unwrap(), disk());
    let config = json!({
        "model_type": "t5", "d_model": 256, "d_kv": 16, "num_heads": 1, "d_ff": 1024, "num_layers": 12,
        "num_decoder_layers": 36, "vocab_size": 256, "dropout_rate": 0.0, "decoder_start_token_id": 0,
    });
    fs::write(model.path().join("config.json"), config.to_string()).unwrap();
    let (data, row) = (data.path().join("rows.jsonl"), json!({ "input_ids": vec![5; 512], "labels": [6, 7] }));
    fs::write(&data, format!("{row}\n").repeat(4)).unwrap();
    for more in [String::new(), format!("{} --offload-share 0.4 --offload-first-layers", flags("nvme", "nvme", &disk))]
    {
        let flags = format!("--device cpu --per-device-train-batch-size 2 {more}");
        let planned = plan(&model, &format!("{flags} --data {}", data.display()))["peak_bytes"].as_f64().unwrap();
        let trained = Trained::new(model.path(), &data, &format!("--from-scratch --max-steps 2 {flags}"));
        println!("{flags}: planned {planned}, measured {}", trained.series("peak_bytes")[1]);
        assert_close(planned, trained.series("peak_bytes")[1], 0.05, &flags);
    }
}
