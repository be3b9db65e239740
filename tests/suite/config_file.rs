//! `--config`, and the commands that describe the program.

use std::collections::BTreeSet;
use std::fs;

use serde_json::{Value, json};
use tempfile::TempDir;

use crate::support::*;

const RUN: &str = r#"model = "tests/reference/cases/llama"
data = "tests/reference/cases/llama/train.jsonl"
output-dir = "never-written"
device = "cpu"
"#;

pub const RUN_FLAGS: &str = "train --dry-run --json --model tests/reference/cases/llama --device cpu \
                         --data tests/reference/cases/llama/train.jsonl";

/// Those of a dry run, without the estimates, which count the process's own memory.
pub fn settings_of(exit: &Exit) -> Value {
    let mut all = exit.json();
    all.as_object_mut().unwrap().retain(|key, _| !key.ends_with("_bytes"));
    all
}

fn with_config(text: impl AsRef<[u8]>, words: &str) -> Exit {
    with_file("run.toml", text, words)
}

pub fn with_file(name: &str, text: impl AsRef<[u8]>, words: &str) -> Exit {
    let folder = TempDir::new().unwrap();
    let file = folder.path().join(name);
    fs::write(&file, text).unwrap();
    run(command().args(words.split_whitespace()).arg("--config").arg(file))
}

#[test]
fn a_file_gives_what_its_flags_give_and_flags_win() {
    let keys = "ranks = 2 # threads\nlearning_rate = 3e-4\nmax_steps = 1_000\nfreeze = ['layers.0', 'norm']\n\
                no_shuffle = true\npacking = false\ngradient_checkpointing = true\n";
    let flags =
        "--ranks 2 --learning-rate 3e-4 --max-steps 1000 --freeze layers.0,norm --no-shuffle --gradient-checkpointing";
    let settings = |text: String, flags: &str| {
        settings_of(&with_config(text, &format!("train --dry-run --json {flags}")).success())
    };
    let expected = settings(RUN.to_owned(), flags);
    assert_eq!((&expected["max_steps"], &expected["freeze"]), (&json!(1000), &json!(["layers.0", "norm"])));
    assert_eq!(settings(format!("{RUN}{keys}"), ""), expected);
    assert_eq!(settings(format!("\u{feff}{RUN}{keys}").replace('\n', "\r\n"), ""), expected);

    let changed = settings(format!("{RUN}{keys}"), "--freeze lm_head --learning_rate 1 --gradient-checkpointing false");
    let values = ["freeze", "learning_rate", "gradient_checkpointing", "ranks"].map(|key| changed[key].clone());
    assert_eq!(values, [json!(["lm_head"]), json!(1.0), json!(false), json!(2)]);
}

#[test]
fn yaml_json_and_utf16_give_what_the_flags_give() {
    let settings = |name: &str, text: &[u8], flags: &str| {
        settings_of(&with_file(name, text, &format!("{RUN_FLAGS} {flags}")).success())
    };
    let flags = r#"--output-dir 007 --learning-rate 2e-4 --max-steps 1000 --freeze lm_head,norm --no-shuffle
        --gradient-checkpointing --lr-scheduler-type cosine_with_min_lr --lr-scheduler-kwargs {"min_lr":1e-6}
        --optim sgd --optim-args momentum=0.9"#;
    let expected = settings("empty.yaml", b"# Nothing yet\n", flags);
    assert_eq!((&expected["output_dir"], &expected["max_steps"]), (&json!("007"), &json!(1000)));
    let yaml = "---\noutput_dir: 007\nlearning_rate: 2e-4 # peak\nmax_steps: 1_000\nfreeze:\n  - lm_head\n  - 'norm'\n\
                no_shuffle: &on yes\ngradient_checkpointing: *on\npacking: False\neval_steps:\noptim: sgd\n\
                optim_args: {momentum: 0.9}\nlr_scheduler_type: cosine_with_min_lr\nlr_scheduler_kwargs:\n  min_lr: 1e-6\n";
    let json = r#"{"output_dir": "007", "learning_rate": 2e-4, "max_steps": 1e3, "freeze": ["lm_head", "norm"],
        "no_shuffle": true, "gradient_checkpointing": true, "eval_steps": null, "optim": "sgd", "optim_args": "momentum=0.9",
        "lr_scheduler_type": "cosine_with_min_lr", "lr_scheduler_kwargs": {"min_lr": 1e-6}}"#;
    let toml = "output_dir = '007'\nlearning_rate = 2e-4\nmax_steps = 1000\nfreeze = ['lm_head', 'norm']\nno_shuffle = true\n\
                gradient_checkpointing = true\noptim = 'sgd'\noptim_args = { momentum = 0.9 }\n\
                lr_scheduler_type = 'cosine_with_min_lr'\n[lr_scheduler_kwargs]\nmin_lr = 1e-6\n";
    for (name, text) in [("run.YML", yaml), ("run.json", json), ("run.toml", toml)] {
        let windows = format!("\u{feff}{text}").replace('\n', "\r\n");
        let utf16 = |bytes: fn(u16) -> [u8; 2]| windows.encode_utf16().flat_map(bytes).collect::<Vec<u8>>();
        let pasted =
            format!("```\n{text}\n```").replacen(": ", ":\u{a0}", 1).replacen("= ", "=\u{a0}", 1).replace('\n', "\r");
        for bytes in [text.into(), pasted.into(), utf16(u16::to_le_bytes), utf16(u16::to_be_bytes)] {
            assert_eq!(settings(name, &bytes, ""), expected, "{name}");
        }
    }
    let typed = format!("// A run\n{}", json.replace("1e-6}}", "1e-6},\n// The end\n}").replace("\"sgd", "\" sgd"));
    assert_eq!(settings("run.json", typed.as_bytes(), ""), expected);
}

#[test]
fn bad_yaml_and_json_are_refused_at_their_line() {
    let laughs: String = (1..40).map(|at| format!("k{at}: &a{at} [*a{0}, *a{0}]\n", at - 1)).collect();
    for (name, text, words) in [
        ("a.yaml", "seed: 1\n\nlerning_rate: 1\n", "line 3: `lerning_rate` is not a setting: did you mean"),
        ("a.yaml", "seed: 1\nseed: 2\n", "line 2: `seed` is there twice"),
        ("a.yaml", "seed: 1\ntraining:\n  max_steps: 2\n", "line 2: `training` cannot hold other keys"),
        ("a.yaml", "seed: 1\n---\nseed: 2\n", "line 3: a second document"),
        ("a.yaml", "seed: 1\noutput_dir: !env OUT\n", "line 2: this value has a tag"),
        ("a.yaml", "seed: 1\nmax_steps: 2.5\n", "line 2: `max_steps` is refused: invalid value '2.5'"),
        ("a.yaml", "seed: [1\n", "not valid YAML"),
        ("a.yaml", "seed = 1\n", "must map the names of settings"),
        ("a.yaml", &format!("seed: {}", "[".repeat(100_000)), "line 1: "),
        ("a.yaml", &format!("k0: &a0 x\n{laughs}"), "4 MiB"),
        ("a.json", "{\n\"seed\": 1,\n\"stage\": 7\n}", "line 3: `stage` is refused"),
        ("a.json", "{\n\"seed\": 1,\n\"seed\": 1}", "line 3: `seed` is there twice"),
        ("a.json", "{\n\"seed\": 1 2}", "line 2: this is not valid JSON"),
        ("a.json", &"[".repeat(100_000), "not valid JSON"),
        ("a.json", "{\0}\0", "byte-order mark"),
    ] {
        let exit = with_file(name, text, RUN_FLAGS);
        assert!(exit.code == Some(2) && exit.stderr.contains(name) && exit.stderr.contains(words), "{}", exit.stderr);
    }
}

#[cfg(unix)]
#[test]
fn a_tilde_in_a_path_is_the_home() {
    let home = TempDir::new().unwrap();
    std::os::unix::fs::symlink(fs::canonicalize(case("llama")).unwrap(), home.path().join("llama")).unwrap();
    let offload = json!({ "zero_optimization": { "offload_optimizer": { "device": "nvme", "nvme_path": "~/fast" } } });
    let dry_run = |keys: &str| {
        let text = format!("model: ~/llama\ndata: [~/llama/train.jsonl]\ndevice: cpu\n{keys}");
        fs::write(home.path().join("run.yaml"), text).unwrap();
        run(command().args(["train", "--dry-run", "--json", "--config=~/run.yaml"]).env("HOME", home.path()))
    };
    assert_eq!(dry_run("output_dir: ~/run").success().json()["output_dir"], json!(home.path().join("run")));
    if cfg!(target_os = "linux") {
        fs::create_dir(home.path().join("fast")).unwrap();
        fs::write(home.path().join("ds.json"), offload.to_string()).unwrap();
        let settings = dry_run("output_dir: ~/run\ndeepspeed: ~/ds.json").success().json();
        assert_eq!(settings["nvme_path"], json!(home.path().join("fast")));
    }
    let exit = dry_run("output_dir: ~alice/run");
    assert!(exit.code == Some(2) && exit.stderr.contains("line 4: `output_dir` starts with a `~`"), "{}", exit.stderr);
}

#[test]
fn no_error_repeats_a_secret_of_the_file() {
    for (name, text) in [
        ("a.toml", "wandb_key = 'SECRET'"),
        ("a.toml", "hub_token = SECRET"),
        ("a.toml", "stage = 'SECRET'"),
        ("a.toml", "optim_args = 'token=SECRET'"),
        ("a.yaml", "dtype: SECRET"),
        ("a.yaml", "SECRET"),
        ("a.yaml", "token=SECRET: 1"),
        ("a.yaml", "hub_token: \"SECRET\nseed: 1"),
        ("a.yaml", "lr_scheduler_kwargs: {token: SECRET}"),
        ("a.yaml", "eval_data: https://me:SECRET@host.invalid/rows.jsonl?signature=SECRET"),
        ("a.json", "\"SECRET\""),
        ("a.json", "{\"hub_token\" \"SECRET\"}"),
    ] {
        let exit = with_file(name, text, &format!("{RUN_FLAGS} --output-dir never-written"));
        assert!(exit.code == Some(2) && !exit.stderr.contains("SECRET"), "{text}: {}", exit.stderr);
    }
}

#[test]
fn one_file_serves_plan_and_bench() {
    let text = format!("{RUN}ranks = 2\nstage = 1\ngradient_checkpointing = true\n");
    assert_eq!(with_config(&text, "plan --json").success().json()["stage"], 1);
    with_config(format!("model_name_or_path = '{}'", case("llama").display()), "plan").success();
    let set = json!({ "config": read_json(case("llama").join("config.json")), "rows": 1, "seq": 4 });
    let bench = with_config(&text, &format!("bench benches/peers/workloads.json llama-135m-cpu --set {set}")).success();
    assert_eq!(bench.json()["ranks"], 2);
    assert!(bench.stderr.contains("line 2: `data` has no effect"), "{}", bench.stderr);
}

#[test]
fn a_bad_key_is_named_with_its_line() {
    for (line, words) in [
        ("lerning_rate = 1", "did you mean `learning_rate`?"),
        ("Learning_Rate = 1", "did you mean `learning_rate`?"),
        ("zzz = 1", "`zzz` is not a setting"),
        ("config = 'other.toml'", "`config` is not a setting"),
        ("stage = 7", "`stage` is refused: invalid value '7'"),
        ("dtype = 'int8'", "possible values: f32"),
        ("stage = [1]", "cannot be a list"),
        ("packing = 'yes'", "true or false"),
        ("output_dir = 'twice'", "set twice"),
        ("[optimizer]", "top level"),
        ("stage: 3", "not valid TOML"),
        (&format!("freeze = {}", "[".repeat(100_000)), "not valid TOML"),
    ] {
        let exit = with_config(format!("{RUN}{line}\n"), "train --dry-run");
        assert_eq!(exit.code, Some(2), "{}", exit.stderr);
        assert!(exit.stderr.contains("run.toml, line 5: ") && exit.stderr.contains(words), "{}", exit.stderr);
    }
    assert!(with_config("#".repeat((1 << 20) + 1), "train").stderr.contains("up to 1 MiB"));
}

#[test]
fn bash_completes_flags_and_their_values() {
    let script = run(command().args(["completions", "bash"])).success().stdout;
    for (typed, completed) in [("--conf", "--config"), ("--offload-param nv", "nvme")] {
        let ask = format!(
            "COMP_WORDS=(candle-zero train {typed}); COMP_CWORD=$((${{#COMP_WORDS[@]}} - 1))
             $(complete -p candle-zero | grep -o '_candle[^ ]*') candle-zero ${{COMP_WORDS[-1]}} ${{COMP_WORDS[-2]}}
             echo ${{COMPREPLY[@]}}"
        );
        let file = tempfile::NamedTempFile::new().unwrap();
        fs::write(&file, format!("{script}\n{ask}")).unwrap();
        assert_eq!(run(std::process::Command::new("bash").arg(file.path())).success().stdout.trim(), completed);
    }
}

#[test]
fn doctor_names_the_command_that_builds_a_missing_feature() {
    let report = run(command().arg("doctor").env("HF_TOKEN", "a-secret")).success().stdout;
    for (feature, is_built) in
        [("cuda", cfg!(feature = "cuda")), ("mpi", cfg!(feature = "mpi")), ("stock", cfg!(feature = "stock"))]
    {
        assert_eq!(report.contains(&format!("--features {feature}`")), !is_built, "{report}");
    }
    assert!(report.contains("HF_TOKEN") && !report.contains("a-secret"), "{report}");
}

#[test]
fn the_reference_has_every_command_and_flag() {
    let reference = fs::read_to_string("docs/reference.md").unwrap();
    let flags_in = |text: &str| -> BTreeSet<String> {
        let words = text.split(|letter: char| !letter.is_ascii_alphanumeric() && letter != '-');
        words.filter(|word| word.starts_with("--") && word.len() > 3).map(str::to_owned).collect()
    };
    let overview = run(command().arg("--help")).success().stdout;
    let listed = overview
        .lines()
        .skip_while(|line| *line != "Commands:")
        .skip(1)
        .map_while(|line| line.split_whitespace().next());
    let mut flags = BTreeSet::new();
    for name in listed.filter(|name| *name != "help") {
        assert!(reference.contains(&format!("## `{name}`")), "{name}");
        flags.extend(flags_in(&run(command().args([name, "--help"])).success().stdout));
    }
    assert!(flags.remove("--help") && flags.contains("--stage"));
    assert_eq!(Vec::from_iter(flags.difference(&flags_in(&reference))), [""; 0]);
}
