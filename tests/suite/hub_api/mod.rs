//! Datasets from the Hub, and uploads to it.

mod mock;

use std::fs;
use std::path::Path;

use serde_json::{Value, json};
use tempfile::TempDir;

use self::mock::{Hub, Repository, State, TOKEN};
use crate::bad_input::assert_refusal;
use crate::config_file::settings_of;
use crate::hub::etag;
use crate::support::*;
use crate::training::{Data, rows_of};

const CARD: &str = "---\nconfigs:\n- config_name: main\n  default: true\n  data_files:\n  - split: train\n    path: main/train-*\n  \
                    - split: test\n    path: main/test-*\n- config_name: small\n  data_files: small/*\n---\n";

fn rows(range: std::ops::Range<usize>) -> String {
    rows_of("llama")[range].iter().map(|row| format!("{row}\n")).collect()
}

/// Its second commit has more rows to train on.
fn hub() -> Hub {
    let first = [("main/train-1.jsonl", 0..8), ("main/test-1.jsonl", 8..13), ("small/rows.jsonl", 13..19)];
    let first = first.map(|(name, range)| (name, rows(range))).into_iter().chain([("README.md", CARD.to_owned())]);
    let commits = vec![first.clone().collect(), first.chain([("main/train-2.jsonl", rows(20..24))]).collect()];
    Hub::new(State { commits, ..State::default() })
}

fn train(hub: &Hub, data: &str, output: &Path, flags: &str) -> Exit {
    let exit =
        run(&mut hub.client(train_command(&case("llama"), Path::new(data), output, &format!("--max-steps 2 {flags}"))));
    assert!(!(exit.stderr.contains(TOKEN) || exit.stdout.contains(TOKEN)), "{}", exit.stderr);
    exit
}

fn dry_run(hub: &Hub, data: &str, flags: &str) -> Exit {
    train(hub, data, Path::new("never-written"), &format!("--dry-run --json {flags}"))
}

#[test]
fn a_dataset_trains_as_its_files_do_and_only_those_are_fetched() {
    let (hub, output, all) = (hub(), TempDir::new().unwrap(), rows_of("llama"));
    let exit = train(&hub, "owner/set", output.path(), "--eval-data owner/set").success();
    let (local, held_out) = (Data::new(&[&all[..8], &all[20..24]].concat()), Data::new(&all[8..13]));
    let expected = Trained::new(
        &case("llama"),
        &local.path(),
        &format!("--max-steps 2 --eval-data {}", held_out.path().display()),
    );
    let trained = Trained::of(output, exit);
    assert_identical(&trained.weights(), &expected.weights(), "the weights");
    assert_eq!(trained.series("eval_loss")[1], expected.series("eval_loss")[1]);
    assert!(hub.state().requests.iter().all(|request| !request.contains("small")));
    assert!(
        fs::read_to_string(trained.folder.path().join("README.md")).unwrap().contains("\ndatasets: [\"owner/set\"]\n")
    );
}

#[test]
fn subsets_splits_revisions_and_weights_choose_the_rows() {
    let hub = hub();
    for (data, flags, expected) in [
        ("owner/set:revision=v1", "", 8),
        ("owner/set:split=test", "", 5),
        ("owner/set:subset=small,weight=2", "--data owner/set:weight=0.5", 18),
        // Half of the six are held out before the others are repeated.
        ("owner/set:subset=small,weight=3", "--eval-share 0.5", 9),
    ] {
        assert_eq!(dry_run(&hub, data, flags).success().json()["rows"], expected, "{data}");
    }
    for (data, flags, words) in [
        ("owner/set:revision=v9", "", "its `v9`"),
        ("owner/other", "", "no file or folder `owner/other`"),
        ("owner/set:subset=large", "", "`main`, `small`"),
        ("owner/set:subset=small,weight=2", "--eval-data owner/set:subset=small", "no other rows"),
    ] {
        assert_refusal(&dry_run(&hub, data, flags), &[words]);
    }
}

#[test]
fn a_file_for_trl_names_the_dataset() {
    let (hub, folder) = (hub(), TempDir::new().unwrap());
    let file = json!({ "model": case("llama"), "dataset_name": "owner/set", "dataset_config": "main", "eval_strategy": "epoch" });
    fs::write(folder.path().join("a.json"), file.to_string()).unwrap();
    let mut own = hub.client(command());
    own.args("train --dry-run --json --device cpu --output-dir never-written --config".split(' '))
        .arg(folder.path().join("a.json"));
    let settings = settings_of(&run(&mut own).success());
    assert_eq!([&settings["rows"], &settings["eval_data"]], [&json!(12), &json!("owner/set:subset=main,split=test")]);
}

#[test]
fn a_changed_dataset_is_fetched_again_and_the_cache_serves_if_the_hub_fails() {
    let hub = hub();
    let newest = hub.state().commits.pop().unwrap();
    assert_eq!(dry_run(&hub, "owner/set", "").success().json()["rows"], 8);
    hub.state().commits.push(newest);
    assert_eq!(dry_run(&hub, "owner/set", "").success().json()["rows"], 12);
    hub.state().failing = Some(("", 503));
    let exit = dry_run(&hub, "owner/set", "").success();
    assert!(exit.json()["rows"] == 12 && exit.stderr.contains("as it was at commit"), "{}", exit.stderr);
}

#[test]
fn a_mistyped_path_is_not_sent_to_the_hub() {
    let hub = hub();
    for data in ["data/pirates", "absent/rows.jsonl", "rows", "./owner/set"] {
        assert_refusal(&dry_run(&hub, data, ""), &["cannot read"]);
    }
    assert_eq!(hub.state().requests, [""; 0]);
}

fn push(hub: &Hub, output: &Path, flags: &str) -> Exit {
    train(hub, case("llama").join("train.jsonl").to_str().unwrap(), output, &format!("--push-to-hub {flags}"))
}

#[test]
fn an_upload_is_private_and_has_the_model_and_its_card_alone() {
    let (hub, parent) = (hub(), TempDir::new().unwrap());
    let output = parent.path().join("tuned");
    fs::create_dir(&output).and_then(|()| fs::write(output.join("notes.txt"), "mine")).unwrap();
    push(&hub, &output, "--dry-run").success();
    assert!(hub.state().models.is_empty());
    let exit = push(&hub, &output, "--save-steps 1 --ranks 2 --eval-share 0.25 --learning-rate 0.003").success();
    assert!(exit.stdout.contains("uploaded to me/tuned, which is private"), "{}", exit.stdout);
    let (state, weights) = (hub.state(), fs::read(output.join("model.safetensors")).unwrap());
    let Repository { is_private: true, files } = &state.models["me/tuned"] else { panic!("it is public") };
    assert_eq!(Vec::from_iter(files.keys()), ["README.md", "config.json", "model.safetensors"]);
    assert_eq!(
        (&files["model.safetensors"]["oid"], state.stored_bytes),
        (&json!(etag("model.safetensors", &weights)), weights.len())
    );

    let card = fs::read_to_string(output.join("README.md")).unwrap();
    let blocks = Vec::from_iter(
        card.split("```json")
            .skip(1)
            .map(|rest| serde_json::from_str::<Value>(rest.split("```").next().unwrap()).unwrap()),
    );
    assert_eq!(blocks[0], json!({ "base": "llama", "data": ["train.jsonl"], "eval_share": 0.25 }));
    assert_eq!(blocks[1]["learning_rate"], 0.003);
    assert_close(
        blocks[2]["loss"].as_f64().unwrap(),
        read_lines(output.join("metrics.jsonl"))[1]["eval_loss"].as_f64().unwrap(),
        1e-6,
        "the card",
    );
    assert!(!card.contains('/'), "{card}");
}

#[test]
fn a_public_repository_must_be_asked_for_and_loses_its_former_model() {
    let files =
        ["adapter_config.json", "pytorch_model.bin", "LICENSE"].map(|name| (name.to_owned(), Value::Null)).into();
    let (hub, output) = (hub(), TempDir::new().unwrap());
    hub.state().models.insert("me/known".to_owned(), Repository { is_private: false, files });
    for (flags, words) in
        [("known", "--hub-private-repo false"), ("theirs/model", "may write"), ("a/b/c", "OWNER/NAME")]
    {
        assert_refusal(&push(&hub, output.path(), &format!("--hub-model-id {flags}")), &[words]);
    }
    assert_eq!(names_in(output.path()), [""; 0]);
    push(&hub, output.path(), "--hub-model-id known --hub-private-repo false").success();
    assert_eq!(
        Vec::from_iter(hub.state().models["me/known"].files.keys()),
        ["LICENSE", "README.md", "config.json", "model.safetensors"]
    );
}

#[test]
fn an_upload_that_fails_can_be_repeated_and_a_users_readme_stays() {
    let (hub, output) = (hub(), TempDir::new().unwrap());
    fs::write(output.path().join("README.md"), "mine").unwrap();
    hub.state().failing = Some(("/commit/", 400));
    let exit = push(&hub, output.path(), "--hub-model-id a");
    assert!(exit.code == Some(1) && exit.stderr.contains("`candle-zero push`"), "{}", exit.stderr);
    hub.state().failing = None;
    run(hub.client(command()).args(["push", "--hub-model-id", "a"]).arg(output.path())).success();
    // In base 64.
    assert_eq!(hub.state().models["me/a"].files["README.md"]["content"], "bWluZQ==");
}

#[test]
fn an_upload_has_no_path_of_this_machine_and_no_checkpoint() {
    let (hub, output) = (hub(), TempDir::new().unwrap());
    fs::create_dir(output.path().join("pytorch_model")).unwrap();
    let config = r#"{"_name_or_path": "/home/a/base", "text_config": {"_name_or_path": "./base"}}"#;
    let adapter = r#"{"base_model_name_or_path": "src"}"#;
    for (name, text) in [
        ("config.json", config),
        ("adapter_config.json", adapter),
        ("model.safetensors", "weights"),
        ("pytorch_model/optim_states.bin", "moments"),
        ("pytorch_model_notes.txt", "mine"),
    ] {
        fs::write(output.path().join(name), text).unwrap();
    }
    let exit = run(hub.client(command()).args(["push", "--hub-model-id", "a"]).arg(output.path())).success();
    assert!(exit.stderr.contains("whose path is not uploaded"), "{}", exit.stderr);
    let files = &hub.state().models["me/a"].files;
    assert_eq!(Vec::from_iter(files.keys()), ["adapter_config.json", "config.json", "model.safetensors"]);
    // `{}` and `{"text_config": {}}`, in base 64.
    let sent = [&files["adapter_config.json"]["content"], &files["config.json"]["content"]];
    assert_eq!(sent, ["e30K", "ewogICJ0ZXh0X2NvbmZpZyI6IHt9Cn0K"]);
    assert_eq!(fs::read_to_string(output.path().join("config.json")).unwrap(), config);
}

#[test]
fn rows_that_are_trained_on_do_not_pass_for_held_out_ones() {
    let (hub, parent) = (hub(), TempDir::new().unwrap());
    let folder = parent.path().join("lang=en");
    fs::create_dir(&folder).and_then(|()| fs::write(folder.join("train.jsonl"), rows(0..8))).unwrap();
    let (own, respelled) = (folder.to_str().unwrap(), format!("{}/../lang=en", folder.display()));
    assert_refusal(&dry_run(&hub, own, &format!("--eval-data {respelled}")), &["no other rows"]);
    assert_refusal(&dry_run(&hub, own, &format!("--data {respelled}:weight=2 --eval-share 0.2")), &["given twice"]);
    assert_refusal(&dry_run(&hub, &format!("{own}:weight=2,weight=3"), ""), &["`weight` is given twice"]);
    let exit = dry_run(&hub, "owner/set:split=test", "--eval-data owner/set:split=test").success();
    assert!(exit.stderr.contains("both trained and evaluated on"), "{}", exit.stderr);
}
