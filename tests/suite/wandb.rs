//! `--report-to wandb`, with a stand-in for its Python package that writes down each call.

use std::fs;
use std::time::Duration;

use serde_json::{Value, json};
use tempfile::TempDir;

use crate::bad_input::assert_refusal;
use crate::resume::output::{Output, cut_back};
use crate::support::*;

const STAND_IN: &str = "
import json
from unittest.mock import Mock

def init(**given):
    run = Mock(url='its page')
    calls = lambda: [[name, *(list(words) or [named])] for name, words, named in run.method_calls]
    run.finish.side_effect = lambda **_: print(json.dumps([given, *calls()]), file=open(__file__ + '.log', 'a'), flush=True)
    return run
";

fn train(output: &Output, package: &TempDir) -> Exit {
    run(output.command("--report-to wandb,tensorboard --run-name first").env("PYTHONPATH", package.path()))
}

fn package(source: &str) -> TempDir {
    let folder = TempDir::new().unwrap();
    fs::write(folder.path().join("wandb.py"), source).unwrap();
    folder
}

#[test]
#[ignore = "needs python3"]
fn a_resumed_run_goes_on_in_its_record() {
    let (output, package) = (Output::new("llama", "--max-steps 3 --save-steps 2 --resume"), package(STAND_IN));
    let ended = |count: usize| {
        let log = package.path().join("wandb.py.log");
        let has_ended = || fs::read_to_string(&log).is_ok_and(|text| text.matches('\n').count() == count);
        assert!((0..600).inspect(|_| std::thread::sleep(Duration::from_millis(100))).any(|_| has_ended()));
        read_lines(&log).pop().unwrap().as_array().unwrap().clone()
    };
    train(&output, &package).success();
    let first = ended(1);
    cut_back(&output, 2);
    let exit = train(&output, &package).success();
    let (second, losses) = (ended(2), Trained::of(output.folder, exit).series("loss"));
    assert_eq!((&first[0], &first[0]["name"], &first[1][1]["max_steps"]), (&second[0], &json!("first"), &json!(3)));
    let logged =
        Vec::from_iter(first.iter().chain(&second).filter(|call| call[0] == "log").map(|call: &Value| &call[1]));
    assert_eq!(Vec::from_iter(logged.iter().map(|own| &own["train/global_step"])), [1, 2, 3, 3]);
    assert_close(logged[3]["train/loss"].as_f64().unwrap(), losses[2], 1e-12, "the loss");
    assert_eq!(second.last().unwrap(), &json!(["finish", { "exit_code": 0 }]));
}

#[test]
#[ignore = "needs python3"]
fn a_tracker_that_fails_or_hangs_leaves_the_run_alone() {
    for source in ["raise OSError('SECRET')", "import os, time\ntime.sleep(20)\nos._exit(0)"] {
        let exit =
            train(&Output::new("llama", "--max-steps 150 --per-device-train-batch-size 1"), &package(source)).success();
        assert!(exit.stdout.contains("saved the model") && !exit.stderr.contains("SECRET"), "{}", exit.stderr);
    }
}

#[test]
fn without_python_it_is_refused() {
    assert_refusal(
        &run(Output::new("llama", "").command("--report-to wandb").env("PATH", "/absent")),
        &["pip install wandb"],
    );
}
