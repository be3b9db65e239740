//! Stored runs go on. The fixtures are never written again.
//!
//! Release 0.1 wrote `lora_v1/run` with [`LORA`] and `--max-steps 2`, on `lora_v1/base`. `checkpoint_v2` was written with
//! [`FROZEN`] and `--max-steps 2 --ranks 2 --per-device-train-batch-size 1`, on the same base. Release 0.1 also wrote
//! `text_v1`, with [`PACKED`] and `--max-steps 8`, on that base with the tokenizer of the checkpoint.

use super::*;

const BASE: &str = "tests/fixtures/lora_v1/base";
const DATA: &str = "tests/fixtures/checkpoint_v1/train.jsonl";
const LORA: &str = "--lora-r 2 --learning-rate 1e-2 --weight-decay 0.1 --optim lamb --param-group q_proj:lr=0.003";
const FROZEN: &str = "--freeze mlp --learning-rate 1e-2";
const PACKED: &str = "--data tests/fixtures/text_v1/prose.txt --packing --max-length 8 --learning-rate 1e-2 \
                      --per-device-train-batch-size 2 --lr-scheduler-type constant --save-steps 2";

fn run_of(fixture: Option<&str>, flags: &str) -> Output {
    let flags = format!(
        "{flags} --per-device-train-batch-size 2 --lr-scheduler-type constant --save-steps 1 --eval-steps 1 \
         --eval-data {DATA} --resume"
    );
    let output = Output { folder: TempDir::new().unwrap(), model: BASE.into(), data: DATA.into(), flags };
    fixture.into_iter().for_each(|name| copy_into(&Path::new("tests/fixtures").join(name), output.folder.path()));
    output
}

#[track_caller]
fn assert_goes_on(stored: Output, unbroken: Output) -> Trained {
    let [resumed, unbroken] = [stored, unbroken].map(|output| output.finish("--max-steps 4"));
    assert_says(&resumed.exit, 0, &["resuming from", "the number of steps changed from 2 to 4"]);
    assert_eq!(resumed.exit.stderr.matches("changed").count(), 1, "{}", resumed.exit.stderr);
    resumed.assert_series(&unbroken.series("loss"), &unbroken.series("grad_norm"), "resumed");
    resumed
}

#[test]
fn a_finished_lora_run_of_release_0_1_goes_on_with_its_alpha_and_keeps_its_adapter() {
    let stored = run_of(Some("lora_v1/run"), LORA);
    let adapter = fs::read(stored.join(crate::lora::ADAPTER)).unwrap();
    let resumed = assert_goes_on(stored, run_of(None, &format!("{LORA} --lora-alpha 8")));
    assert!(fs::read(resumed.folder.path().join("earlier-model").join(crate::lora::ADAPTER)).unwrap() == adapter);
    assert_eq!(run_of(None, LORA).train("--dry-run --json").json()["lora_alpha"], 32.0);
}

#[test]
fn the_settings_of_a_version_1_checkpoint_are_still_compared() {
    let stored = run_of(Some("lora_v1/run"), &format!("{LORA} --max-steps 3"));
    for (flags, words) in [
        ("--lora-alpha 32", "--lora-alpha changed from 8.0 to 32.0"),
        ("--lora-target-modules q_proj", "--lora-target-modules changed"),
        ("--seed 1", "--seed changed from 42 to 1"),
        ("--max-length 3", "the dataset (--data) changed"),
    ] {
        assert_refusal(&stored.train(flags), &[words]);
    }
    let exit = stored.train("--adam-beta1 0.5 --lr-scheduler-type cosine --dry-run");
    assert_says(&exit, 0, &["the optimizer's settings changed", "--lr-scheduler-type changed from Constant to Cosine"]);
}

#[test]
fn a_run_of_release_0_1_keeps_its_cut_and_packed_rows_through_any_number_of_resumes() {
    let (fixture, model) = (Path::new("tests/fixtures/text_v1"), TempDir::new().unwrap());
    copy_into(BASE.as_ref(), model.path());
    for name in ["tokenizer.json", "tokenizer_config.json"] {
        fs::copy(fixture.join("checkpoint-2").join(name), model.path().join(name)).unwrap();
    }
    let (folder, flags) = (TempDir::new().unwrap(), format!("{PACKED} --resume"));
    let output = Output { folder, model: model.path().to_owned(), data: fixture.join("rows.jsonl"), flags };
    copy_into(fixture, output.folder.path());
    output.train("--max-steps 4").success();
    let then = read_lines(fixture.join("metrics.jsonl"));
    let series = |key| then.iter().map(|line| line[key].as_f64().unwrap()).collect::<Vec<_>>();
    output.finish("--max-steps 8").assert_series(&series("loss"), &series("grad_norm"), "resumed twice");
}

#[test]
fn the_evaluations_before_a_version_1_checkpoint_count() {
    let stored = run_of(Some("lora_v1/run"), &format!("{LORA} --max-steps 4 --save-total-limit 1"));
    let mut lines = read_lines(stored.join("metrics.jsonl"));
    lines[0]["eval_loss"] = 0.01.into();
    write(&stored.join("metrics.jsonl"), format!("{}\n{}\n", lines[0], lines[1]));
    assert_says(&stored.train("--load-best-model-at-end"), 0, &["of step 1, the best"]);
    assert_eq!(stored.checkpoints(), ["checkpoint-1", "checkpoint-4"]);
}

#[test]
fn an_adapter_of_release_0_1_merges_into_its_base_alone() {
    let (run, other) = (Path::new("tests/fixtures/lora_v1/run"), TempDir::new().unwrap());
    copy_into(BASE.as_ref(), other.path());
    let flags = ["--merge-adapter", "--model", other.path().to_str().unwrap()];
    assert_identical(&exported(run, &flags), &exported(&run.join("checkpoint-2"), &flags), "merged");
    edit(&other.path().join(WEIGHTS), |bytes| *bytes.last_mut().unwrap() ^= 1);
    for source in [run, &run.join("checkpoint-2")] {
        assert_refusal(&export(source, &flags).0, &["the model has changed"]);
    }
}

#[test]
fn a_checkpoint_of_format_version_2_resumes_and_its_recipe_is_data() {
    let resumed = assert_goes_on(run_of(Some("checkpoint_v2"), FROZEN), run_of(None, FROZEN));
    let manifest = read_json(resumed.folder.path().join("checkpoint-4/manifest.json"));
    let state: serde_json::Value = serde_json::from_str(manifest["state"].as_str().unwrap()).unwrap();
    let fields = ["/settings/optimizer_settings/beta1", "/settings/freeze/0", "/evaluations/scores/0/step"];
    assert_eq!(serde_json::json!(fields.map(|field| state.pointer(field))), serde_json::json!([0.9, "mlp", 1]));
    exported("tests/fixtures/checkpoint_v2/checkpoint-2".as_ref(), &["--model", BASE]);
}

#[test]
fn an_adapter_that_is_exported_from_release_0_1_knows_its_base() {
    let (checkpoint, other) = (Path::new("tests/fixtures/lora_v1/run/checkpoint-2"), TempDir::new().unwrap());
    copy_into(BASE.as_ref(), other.path());
    let flags = ["--merge-adapter", "--model", other.path().to_str().unwrap()];
    let (_, adapter) = export(checkpoint, &flags[1..]);
    assert_identical(&exported(adapter.path(), &flags), &exported(checkpoint, &flags), "merged");
    edit(&other.path().join(WEIGHTS), |bytes| *bytes.last_mut().unwrap() ^= 1);
    assert_refusal(&export(adapter.path(), &flags).0, &["is not the base"]);
    assert_says(&export(checkpoint, &flags[1..]).0, 0, &["gets no adapter_base.json"]);
}

#[test]
fn a_live_run_of_release_0_1_keeps_others_out() {
    let stored = run_of(Some("lora_v1/run"), LORA);
    let metrics = fs::File::open(stored.join("metrics.jsonl")).unwrap();
    metrics.lock().unwrap();
    assert_refusal(&stored.train(""), &["another run is writing"]);
}
