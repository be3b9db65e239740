//! Hybrid sharding, launchers, and ranks that fail.
#![cfg(target_os = "linux")]

#[cfg(feature = "cuda")]
mod gpu;
#[cfg(feature = "mpi")]
mod hosts;
#[cfg(any(feature = "mpi", feature = "cuda"))]
mod job;
#[cfg(feature = "mpi")]
mod mpi;

use std::io::{BufRead, BufReader, Write};

use tempfile::TempDir;

use crate::bad_input::assert_refusal;
use crate::reference::{RECIPE, check, layout};
use crate::support::*;
use crate::{memory, offload};

fn llama(output: &TempDir, flags: &str) -> std::process::Command {
    train_command(&case("llama"), &case("llama").join("train.jsonl"), output.path(), flags)
}

#[test]
fn hybrid_sharding_follows_the_reference() {
    let disk = offload::disk();
    for (name, layout, more) in [
        ("llama", layout(3, 4, false, false), "2".to_owned()),
        ("llama_tied", layout(3, 4, true, true), "2".to_owned()),
        ("t5", layout(2, 4, true, false), "2 --tile-tokens 16".to_owned()),
        ("t5_gated", layout(1, 4, true, false), "2".to_owned()),
        ("llama", layout(3, 3, true, false), "1".to_owned()),
        (
            "llama",
            "--ranks 6 --per-device-train-batch-size 1 --gradient-accumulation-steps 2".to_owned(),
            "3".to_owned(),
        ),
        ("llama", layout(3, 4, false, false), "2 --partition-activations".to_owned()),
        ("t5", layout(3, 4, true, false), format!("2 --offload-share 0.5 {}", offload::flags("nvme", "nvme", &disk))),
    ] {
        check(name, &format!("{layout} --shard-group-size {more}"));
    }
}

#[test]
fn a_hybrid_checkpoint_resumes_on_another_layout() {
    let output = TempDir::new().unwrap();
    let train = |flags: String| run(&mut llama(&output, &format!("{RECIPE} {flags}"))).success();
    train(format!("{} --shard-group-size 2 --max-steps 4 --save-steps 4", layout(3, 4, true, false)));
    let exit = train(format!("{} --shard-group-size 1 --resume", layout(2, 2, false, false)));
    assert!(exit.stderr.contains("checkpoint-4"), "{}", exit.stderr);
    crate::reference::assert_follows("llama", &Trained::of(output, exit), "resumed");
}

#[test]
fn a_shard_group_holds_what_as_many_ranks_would_alone() {
    let model = memory::llama(4, 256, 256);
    let state = |flags: &str| {
        let plan = run(command().args(["plan", "--json", "--model"]).arg(model.path()).args(flags.split(' ')));
        plan.success().json()["state_bytes"].clone()
    };
    assert_eq!(state("--ranks 8 --shard-group-size 2"), state("--ranks 2"));
    assert_ne!(state("--ranks 8"), state("--ranks 2"));
}

#[test]
fn replicas_exchange_gradients_once_a_step() {
    let sent = |flags: &str| {
        let set = r#"{"device": "cpu", "rows": 1, "seq": 4, "config": {"model_type": "llama", "num_hidden_layers": 1,
            "hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 2, "vocab_size": 64}}"#;
        let mut bench = command();
        bench.args([
            "bench",
            "benches/peers/workloads.json",
            "llama-1b",
            "--steps",
            "1",
            "--warmup",
            "0",
            "--set",
            set,
        ]);
        run(bench.args(flags.split(' '))).success().json()["bytes_sent"].as_f64().unwrap()
    };
    let between_groups = |passes: usize| {
        let accumulation = format!("--gradient-accumulation-steps {passes}");
        sent(&format!("--ranks 4 --shard-group-size 2 {accumulation}")) - sent(&format!("--ranks 2 {accumulation}"))
    };
    // Half of the model's 37,056 gradients, all-reduced between two ranks.
    assert_close(between_groups(1), 4.0 * 37_056.0 / 2.0, 0.01, "one micro-batch");
    assert_eq!(between_groups(3), between_groups(1));
}

#[test]
fn a_shard_group_size_that_cannot_act_is_named() {
    let output = TempDir::new().unwrap();
    let dry_run = |flags: &str| run(&mut llama(&output, &format!("--dry-run --shard-group-size 2 {flags}")));
    assert_refusal(&dry_run("--ranks 3"), &["--shard-group-size", "divide"]);
    for flags in ["--ranks 1", "--ranks 4 --stage 0"] {
        assert!(dry_run(flags).success().stderr.contains("shard group size has no effect"), "{flags}");
    }
}

#[test]
fn processes_that_cannot_be_connected_are_refused() {
    let output = TempDir::new().unwrap();
    let under = |variables: &str, flags| {
        run(llama(&output, flags).envs(variables.split(' ').filter_map(|pair| pair.split_once('='))))
    };
    let build = if cfg!(feature = "mpi") { "not for MPI" } else { "cargo build --release --features mpi" };
    assert_refusal(&under("RANK=1 WORLD_SIZE=2", ""), &["torchrun started 2", build, "mpirun"]);
    assert_refusal(&under("SLURM_PROCID=0 SLURM_STEP_NUM_TASKS=2", ""), &["srun started 2", build, "--mpi=pmix"]);
    let mpirun = "OMPI_COMM_WORLD_RANK=0 OMPI_COMM_WORLD_SIZE=3";
    assert_refusal(&under(mpirun, "--ranks 2"), &["mpirun started 3", "--ranks"]);
    if cfg!(not(feature = "mpi")) {
        assert_refusal(&under(mpirun, ""), &["mpirun started 3", build]);
    }
    // A batch script is one process, whatever it was granted.
    under("SLURM_PROCID=0 SLURM_NTASKS=4", "--ranks 2 --dry-run").success();
}

/// Rank 0 blocks on a standard error that nobody reads, and never comes back.
#[test]
fn a_stuck_thread_rank_ends_the_command() {
    let (output, (reader, mut writer)) = (TempDir::new().unwrap(), std::io::pipe().unwrap());
    let evaluation = format!("--eval-steps 1 --eval-data {}", case("llama").join("train.jsonl").display());
    let mut command = llama(&output, &format!("--ranks 2 --max-steps 100000 --ddp-timeout 3 {evaluation}"));
    let mut child = command.stderr(writer.try_clone().unwrap()).spawn().unwrap();
    drop(command);
    let mut lines = BufReader::new(reader).lines();
    assert!(lines.any(|line| line.unwrap().contains("step 1/")));
    std::thread::spawn(move || writer.write_all(&vec![b'\n'; 4 << 20]));
    assert_eq!(in_time(move || child.wait().unwrap()).code(), Some(1));
}
