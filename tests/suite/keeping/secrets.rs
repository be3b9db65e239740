//! No secret among the settings reaches a message, a report or a folder's name.

use super::*;

const ADDRESS: &str = "https://me:SECRET@host.invalid/run";

#[test]
fn an_address_is_refused_as_any_path() {
    let (here, model) = (TempDir::new().unwrap(), case("llama").canonicalize().unwrap());
    write(&here.path().join("run.yaml"), format!("cache_dir: {ADDRESS}"));
    let offload = serde_json::json!({ "stage": 3, "offload_param": { "device": "nvme", "nvme_path": ADDRESS } });
    write(&here.path().join("zero.json"), serde_json::json!({ "zero_optimization": offload }).to_string());
    let flags = ["--output-dir", "--cache-dir", "--nvme-path", "--profile"].map(|flag| format!("{flag} {ADDRESS}"));
    let flags = flags.iter().map(String::as_str).chain(["--config run.yaml", "--deepspeed zero.json"]);
    let commands = flags.map(|flags| train_command(&model, &model.join("train.jsonl"), "out".as_ref(), flags));
    let mut export = command();
    export.args(["export", ".", "--output-dir", ADDRESS]);
    for mut command in commands.chain([export]) {
        let exit = run(command.current_dir(here.path()));
        assert_says(&exit, 2, &["of this machine"]);
        assert!(!exit.stderr.contains("SECRET"), "{}", exit.stderr);
    }
    assert_eq!(names_in(here.path()), ["run.yaml", "zero.json"]);
}

#[test]
fn of_a_chat_templates_variables_only_switches_are_shown() {
    let variables = r#"{"think":false,"key":"SECRET","more":{"keys":["SECRET"]}}"#;
    let output = Output::new("llama", &format!("--max-steps 1 --save-steps 1 --chat-template-kwargs {variables}"));
    for flags in ["--dry-run", "--dry-run --json", ""] {
        let exit = output.train(flags).success();
        assert!(!(exit.stderr + &exit.stdout).contains("SECRET"), "{flags}");
        assert_eq!(exit.stdout.contains(r#""think":false"#), !flags.is_empty(), "{}", exit.stdout);
    }
    assert!(files_in(output.folder.path()).values().all(|bytes| !String::from_utf8_lossy(bytes).contains("SECRET")));
}
