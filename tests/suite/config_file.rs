//! `--config`, and the commands that describe the program.

use std::collections::BTreeSet;
use std::fs;

use serde_json::json;
use tempfile::TempDir;

use crate::support::*;

const RUN: &str = r#"model = "tests/reference/cases/llama"
data = "tests/reference/cases/llama/train.jsonl"
output-dir = "never-written"
device = "cpu"
"#;

fn with_config(text: impl AsRef<[u8]>, words: &str) -> Exit {
    let folder = TempDir::new().unwrap();
    let file = folder.path().join("run.toml");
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
        let mut settings = with_config(text, &format!("train --dry-run --json {flags}")).success().json();
        // These count the process's own memory.
        settings.as_object_mut().unwrap().retain(|key, _| !key.ends_with("_bytes"));
        settings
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
        ("stage = [1]", "cannot be a TOML array"),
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
