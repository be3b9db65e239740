//! NCCL ranks under PyTorch's `torchrun`, on one GPU or more.

use std::process::Command;
use std::time::{Duration, Instant};

use super::job::{Job, check};
use crate::reference::layout;
use crate::support::*;

const ON_GPU: &str = "--device cuda --dtype f32";
const ENDLESS: &str = "--max-steps 1000000 --lr-scheduler-type constant --no-shuffle";

fn torchrun(ranks: usize) -> Command {
    let mut command = Command::new("torchrun");
    command.args(format!("--standalone --local-addr 127.0.0.1 --nproc-per-node {ranks} --no-python").split(' '));
    command
}

#[test]
fn torchruns_ranks_follow_the_reference() {
    check(torchrun(2), "llama", &format!("{ON_GPU} {}", layout(3, 2, true, false)));
}

#[test]
fn sub_groups_follow_the_reference() {
    let flags = format!("{ON_GPU} {} --shard-group-size 2", layout(3, 4, true, false));
    crate::reference::check("t5", &flags);
    crate::reference::check("llama", &format!("{flags} --partition-activations"));
}

#[test]
fn a_killed_rank_ends_the_other_and_the_run_resumes_on_one() {
    let flags = |ranks| format!("{ON_GPU} {ENDLESS} {}", layout(3, ranks, false, false));
    let mut job = Job::start(torchrun(2), 2, &format!("{} --save-steps 2", flags(2))).after("checkpoint-2");
    job.signal(1, "KILL");
    let killed = Instant::now();
    job.assert_fails();
    // Any later, and it was torchrun that killed the rank.
    assert!(killed.elapsed() < Duration::from_secs(30), "{}", job.errors(0));

    let steps = format!("--max-steps {}", read_lines(job.output.path().join("metrics.jsonl")).len() + 2);
    let exit = run(&mut super::llama(&job.output, &format!("{} {steps} --resume", flags(1)))).success();
    assert!(exit.stderr.contains("checkpoint-"), "{}", exit.stderr);
    let resumed = Trained::of(std::mem::replace(&mut job.output, tempfile::TempDir::new().unwrap()), exit);
    let unbroken = Trained::new(&case("llama"), &case("llama").join("train.jsonl"), &format!("{} {steps}", flags(1)));
    resumed.assert_series(&unbroken.series("loss"), &unbroken.series("grad_norm"), "resumed");
}

#[test]
fn a_stalled_rank_is_named_and_a_killed_launcher_leaves_no_orphans() {
    let start = || Job::start(torchrun(2), 2, &format!("{ON_GPU} {ENDLESS} --ddp-timeout 40")).after("metrics.jsonl");
    let mut job = start();
    job.launcher.kill().unwrap();
    job.assert_fails();
    job.assert_says(0, &["the launcher has ended"]);

    let mut job = start();
    job.signal(1, "STOP");
    job.assert_fails();
    job.assert_says(0, &["rank 1 did not come"]);
}
