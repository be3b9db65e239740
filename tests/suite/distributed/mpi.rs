//! CPU processes under Open MPI's `mpirun`.

use std::process::Command;

use super::job::{Job, check, trained};
use crate::memory;
use crate::reference::layout;
use crate::support::*;

pub const ENDLESS: &str = "--max-steps 1000000 --per-device-train-batch-size 1";
/// For any user, on fewer cores than ranks, and with no search for fast networks.
pub const ANYWHERE: &str = "--allow-run-as-root --oversubscribe --bind-to none --mca pml ob1";

fn mpirun(ranks: usize) -> Command {
    let mut command = Command::new("mpirun");
    // A container may not let one process read another's memory.
    let flags = format!("{ANYWHERE} --mca btl self,vader --mca btl_vader_single_copy_mechanism none -n {ranks}");
    // The ranks of a failed job get a few seconds to say why, before they are killed.
    command.args(flags.split(' ')).args(["--mca", "odls_base_sigkill_timeout", "3"]);
    command
}

#[test]
fn processes_follow_the_reference() {
    check(mpirun(3), "llama", "--per-device-train-batch-size 4");
    check(mpirun(3), "t5_gated", &layout(1, 3, true, true));
    check(mpirun(2), "llama_tied", &layout(0, 2, false, false));
}

#[test]
fn sub_groups_follow_the_reference() {
    check(mpirun(4), "t5", &format!("{} --shard-group-size 2 --partition-activations", layout(3, 4, false, false)));
}

#[test]
fn large_units_go_through_in_chunks() {
    let (model, data) = (memory::llama(1, 320, 256), memory::rows(4, 4));
    let flags = "--from-scratch --max-steps 2 --ranks 2 --per-device-train-batch-size 1";
    // A sum of two is the same in any order.
    let expected = Trained::new(model.path(), &data.path(), flags).weights();
    assert_identical(&trained(mpirun(2), model.path(), &data.path(), flags).weights(), &expected, flags);
}

#[test]
fn a_process_plans_for_itself_and_its_host() {
    let (model, data, output) = (memory::llama(8, 1024, 256), memory::rows(8, 4), tempfile::TempDir::new().unwrap());
    let mut command =
        train_command(model.path(), &data.path(), output.path(), "--from-scratch --ranks 8 --dry-run --json");
    let threads = run(&mut command).success().json();
    let place = [("RANK", "0"), ("SIZE", "8"), ("LOCAL_RANK", "0"), ("LOCAL_SIZE", "2")];
    let process =
        run(command.envs(place.map(|(name, value)| (format!("OMPI_COMM_WORLD_{name}"), value)))).success().json();
    let bytes = |plan: &serde_json::Value, field: &str| plan[field].as_f64().unwrap();
    assert_eq!(bytes(&process, "host_bytes"), 2.0 * bytes(&process, "peak_bytes"));
    assert_close(bytes(&process, "peak_bytes"), bytes(&threads, "peak_bytes") / 8.0, 0.2, "one rank of eight");
}

#[test]
fn a_hosts_ranks_divide_its_cores_unless_the_user_has() {
    let threads_of_a_rank = |given: Option<usize>| {
        let mut launcher = mpirun(2);
        launcher.env_remove("RAYON_NUM_THREADS").envs(given.map(|threads| ("RAYON_NUM_THREADS", threads.to_string())));
        Job::start(launcher, 2, ENDLESS).after("metrics.jsonl").threads(1)
    };
    let half = (std::thread::available_parallelism().unwrap().get() / 2).max(1);
    assert_eq!(threads_of_a_rank(None), threads_of_a_rank(Some(half)));
    assert!(threads_of_a_rank(Some(half + 3)) > threads_of_a_rank(None));
}

#[test]
fn every_rank_gives_the_first_cause() {
    // Rank 0 alone opens the output's lock, in whose place a folder stands.
    let output = tempfile::tempdir().unwrap();
    std::fs::create_dir_all(output.path().join(".candle-zero/lock")).unwrap();
    let mut job = Job::start(mpirun(3), 3, &format!("{ENDLESS} --output-dir {}", output.path().display()));
    job.assert_fails();
    (0..3).for_each(|rank| job.assert_says(rank, &["rank 0: ", "lock"]));
}

#[test]
fn ranks_that_part_ways_are_named() {
    let mut launcher = mpirun(2);
    launcher.env("FLAGS_OF_1", "--gradient-accumulation-steps 2");
    let mut job = Job::start(launcher, 2, ENDLESS);
    job.assert_fails();
    job.assert_says(0, &["rank 0 is at", "rank 1 is at", "same order"]);
}

#[test]
fn a_stalled_rank_is_named() {
    let mut job = Job::start(mpirun(3), 3, &format!("{ENDLESS} --ddp-timeout 8")).after("metrics.jsonl");
    job.signal(2, "STOP");
    job.assert_fails();
    job.assert_says(0, &["waited 8s", "rank 2 did not come"]);
}

#[test]
fn a_killed_rank_or_launcher_leaves_no_orphans() {
    let mut job = Job::start(mpirun(2), 2, ENDLESS).after("metrics.jsonl");
    job.signal(1, "KILL");
    job.assert_fails();

    let mut job = Job::start(mpirun(2), 2, ENDLESS).after("metrics.jsonl");
    job.launcher.kill().unwrap();
    job.assert_fails();
}

/// Open MPI's processes notice that by themselves. torchrun's would train on, so a shell stands in for it.
#[test]
fn a_rank_does_not_outlive_its_launcher() {
    let mut shell = Command::new("sh");
    shell.args(["-c", "\"$@\"; exit", "sh"]).envs([
        ("RANK", "0"),
        ("WORLD_SIZE", "1"),
        ("TORCHELASTIC_RUN_ID", "none"),
    ]);
    let mut job = Job::start(shell, 1, ENDLESS).after("metrics.jsonl");
    job.launcher.kill().unwrap();
    job.assert_fails();
    job.assert_says(0, &["the launcher has ended"]);
}

#[test]
fn a_signal_to_one_process_stops_all_with_a_checkpoint() {
    let mut job = Job::start(mpirun(2), 2, ENDLESS).after("metrics.jsonl");
    job.signal(1, "TERM");
    job.assert_fails();
    let steps = read_lines(job.output.path().join("metrics.jsonl")).len();
    let flags = format!("--resume --per-device-train-batch-size 2 --max-steps {}", steps + 1);
    let resumed = run(&mut super::llama(&job.output, &flags)).success();
    assert!(resumed.stderr.contains(&format!("checkpoint-{steps}")), "{}", resumed.stderr);
}
