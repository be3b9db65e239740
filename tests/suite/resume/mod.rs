//! The command's checkpoints: killed, stopped and damaged runs go on, and `export`.

pub mod output;

use std::fs;
use std::path::Path;
use std::process::Command;
use std::time::Duration;

use candle_core::DType;
use candle_zero_kernels::mix;
use output::*;
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::bad_input::assert_refusal;
use crate::reference::{RECIPE, layout};
use crate::support::*;

#[test]
fn a_run_that_is_killed_at_any_moment_resumes() {
    let flags = format!("{RECIPE} {} --resume --save-steps 1 --save-total-limit 2", layout(3, 4, false, false));
    let unbroken = Output::new("llama", &flags).finish("");
    let mut inside_a_save = 0;
    for seed in 0..50 {
        let output = Output::new("llama", &flags);
        // A moment after a step, so that the moments cover the run on a machine of any speed.
        let (step, delay) = (mix(seed, 0) as usize % 10, mix(seed, 1) % 8000);
        let mut running = output.start("");
        match step {
            9 => running.wait_until(|| output.join(".candle-zero/scratch/model").exists()),
            _ => running.wait_until(|| output.steps() >= step),
        }
        std::thread::sleep(Duration::from_micros(if step == 9 { delay / 8 } else { delay }));
        drop(running);
        let scratch = fs::read_dir(output.join(".candle-zero/scratch")).into_iter().flatten().flatten();
        inside_a_save +=
            scratch.filter(|entry| entry.path().extension().is_some_and(|end| end == "unfinished")).count();

        let what = format!("killed {delay} µs after step {step}, at {:?}", names_in(output.folder.path()));
        assert_follows_reference(
            &output.copy().finish(&format!("{} --save-steps 8", layout(1, 3, false, false))),
            &what,
        );
        let resumed = output.finish("--save-steps 8");
        assert!(!resumed.exit.stderr.contains("passed over"), "{what}: {}", resumed.exit.stderr);
        assert_same_run(&resumed, &unbroken, &what);
    }
    assert!(inside_a_save > 0);
}

/// Four steps an epoch, so the checkpoint is in the middle of the second.
#[test]
fn a_resume_is_exact_with_shuffling_dropout_warm_up_and_loss_scaling() {
    let data = case("t5").join("train.jsonl");
    let flags = format!(
        "{} --num-train-epochs 3 --dropout 0.1 --warmup-steps 8 --learning-rate 1e-3 --save-steps 6 --eval-steps 5 \
         --eval-data {} --loss-scale dynamic --loss-scale-window 4",
        layout(3, 2, true, true),
        data.display()
    );
    let output = Output::new("t5", &flags);
    output.train("").success();
    let unbroken = output.copy().finish("--resume");
    cut_back(&output, 6);
    let resumed = output.finish("--resume");
    assert!(resumed.exit.stderr.contains("checkpoint-6"), "{}", resumed.exit.stderr);
    assert_same_run(&resumed, &unbroken, "resumed");
    assert_eq!(resumed.series("loss_scale")[7..9], [131_072.0, 262_144.0]);
}

#[test]
fn the_newest_checkpoints_are_kept_and_open_on_one_rank() {
    let output = Output::new("llama", &format!("{RECIPE} {} --save-steps 3", layout(3, 4, false, false)));
    let exit = output.train("--save-total-limit 2").success();
    assert!(exit.stderr.contains("written while training goes on"), "{}", exit.stderr);
    assert_eq!(output.checkpoints(), ["checkpoint-6", "checkpoint-8"]);
    cut_back(&output, 6);
    assert_refusal(&output.train(""), &["checkpoint-6", "--resume"]);
    assert_follows_reference(&output.finish(&format!("--resume {}", layout(0, 1, true, false))), "on one rank");
}

/// The state takes 25 MB.
#[test]
fn a_host_without_room_for_a_copy_saves_all_the_same() {
    let mut config = read_json(case("llama").join("config.json"));
    config["vocab_size"] = json!((1 << 20) / config["hidden_size"].as_u64().unwrap());
    let model = case_with_config("llama", &config);
    let mut output =
        Output::new("llama", "--from-scratch --per-device-train-batch-size 1 --max-steps 1 --save-steps 1");
    output.model = model.path().to_owned();
    let planned = output.train("--dry-run --json").json()["host_bytes"].as_u64().unwrap();
    let trained = output.finish(&format!("--host-memory-limit {}MiB", (planned >> 20) + 8));
    assert!(trained.exit.stderr.contains("host memory has no room for a copy"), "{}", trained.exit.stderr);
    let (exit, exported) = export(&trained.folder.path().join("checkpoint-1"), &[]);
    exit.success();
    assert_identical(&read_tensors(exported.path().join("model.safetensors")), &trained.weights(), "exported");
}

#[test]
fn a_finished_run_gets_its_output_again_or_goes_on_for_longer() {
    let output = Output::new("llama", &format!("{RECIPE} {} --resume --save-steps 4", layout(2, 2, false, false)));
    let first = output.copy().finish("--max-steps 4");
    output.train("--max-steps 4").success();
    let metrics = fs::read(output.join("metrics.jsonl")).unwrap();
    fs::write(output.join("model.safetensors"), "half").unwrap();
    assert_same_run(&output.copy().finish("--max-steps 4"), &first, "written again");
    output.train("--max-steps 4").success();
    assert_eq!(fs::read(output.join("metrics.jsonl")).unwrap(), metrics, "a step was run again");
    assert_refusal(&output.train("--max-steps 3"), &["checkpoint-4 is past the end"]);
    let longer = output.finish("");
    assert!(longer.exit.stderr.contains("the number of steps changed from 4 to 8"), "{}", longer.exit.stderr);
    assert_follows_reference(&longer, "made longer");
}

#[test]
fn the_profile_of_the_first_start_is_kept() {
    let output = Output::new("llama", "--resume --save-steps 1");
    let path = output.join("trace.json");
    output.train(&format!("--max-steps 1 --profile {}", path.display())).success();
    let first = fs::read(&path).unwrap();
    let exit = output.train(&format!("--max-steps 2 --profile {}", path.display())).success();
    assert!(exit.stderr.contains("--profile has no effect"), "{}", exit.stderr);
    assert_eq!((output.steps(), fs::read(path).unwrap()), (2, first));
}

#[test]
fn without_a_checkpoint_a_run_starts_afresh_only_beside_a_model_that_is_marked_unfinished() {
    let output = Output::new("llama", &format!("{RECIPE} {} --resume", layout(3, 1, false, false)));
    output.train("").success();
    assert_refusal(&output.train(""), &["already holds a model"]);
    fs::write(output.join(".model.unfinished"), "").unwrap();
    fs::write(output.join("config.json"), "{").unwrap();
    let again = output.finish("");
    assert_follows_reference(&again, "afresh");
    assert!(read_json(again.folder.path().join("config.json")).is_object());
    assert_eq!(fs::read(again.folder.path().join("earlier-model/config.json")).unwrap(), b"{");
}

#[test]
fn damage_is_named_and_the_last_good_checkpoint_is_used() {
    const SHARD: &str = "shard-00001-000.safetensors";
    let whole = Output::new("llama", &format!("{RECIPE} {} --resume --save-steps 3", layout(3, 2, false, false)));
    whole.train("").success();
    let unbroken = whole.copy().finish("");
    cut_back(&whole, 6);
    let damages: [(_, _, fn(&Path)); 6] = [
        (SHARD, "is truncated", |path| edit(path, |bytes| bytes.truncate(bytes.len() / 2))),
        (SHARD, "checksum", |path| edit(path, |bytes| *bytes.last_mut().unwrap() ^= 1)),
        (SHARD, "cannot read", |path| fs::remove_file(path).unwrap()),
        ("config.json", "checksum", |path| replace(path, "llama", "qwen2")),
        ("manifest.json", "checksum", |path| replace(path, "\"updates\": ", "\"updates\": 1")),
        ("manifest.json", "format version 3", |path| replace(path, "\"version\": 2", "\"version\": 3")),
    ];
    for (file, words, damage) in damages {
        let (output, named) = (whole.copy(), format!("checkpoint-6/{file}"));
        damage(&output.join(&named));
        assert_refusal(&export(&output.join("checkpoint-6"), &[]).0, &[&named, words]);

        let none_good = output.copy();
        damage(&none_good.join(&format!("checkpoint-3/{file}")));
        let exit = none_good.train("");
        assert!(exit.code != Some(0) && exit.stderr.contains(&named), "{}", exit.stderr);
        assert_eq!((none_good.checkpoints(), none_good.steps()), (whole.checkpoints(), whole.steps()));

        let resumed = output.finish("");
        assert!(
            [&named, words, "checkpoint-3"].iter().all(|word| resumed.exit.stderr.contains(word)),
            "{}",
            resumed.exit.stderr
        );
        assert_same_run(&resumed, &unbroken, words);
        export(&resumed.folder.path().join("checkpoint-6"), &[]).0.success();
        assert!(resumed.folder.path().join("unusable-checkpoint-6").exists());
    }
}

/// The limit is above the model's size, and below that of a checkpoint's shard.
#[cfg(unix)]
#[test]
fn a_full_disk_is_named_and_costs_no_checkpoint() {
    let flags = format!("{RECIPE} {} --resume --save-steps 2 --save-total-limit 1", layout(3, 2, false, false));
    let output = Output::new("llama", &flags);
    output.train("--max-steps 2").success();
    let exit = run(&mut with_files_up_to(150, &output.command("")));
    let words = ["the checkpoint was not saved", "cannot write", "checkpoint-4", "model-at-step-", "--resume"];
    assert!(exit.code == Some(1) && words.iter().all(|word| exit.stderr.contains(word)), "{}", exit.stderr);
    assert_eq!(output.checkpoints(), ["checkpoint-2"]);
    assert_follows_reference(&output.finish(""), "with room again");
}

#[test]
fn a_changed_dataset_model_or_setting_is_named() {
    let mut output = Output::new("llama", "--resume --save-steps 1 --max-steps 2");
    output.train("--max-steps 1").success();
    for (flags, words) in [
        ("--seed 1", "--seed changed from 42 to 1"),
        ("--ranks 2", "the global batch changed from 8 to 16"),
        ("--optim lion", "--optim changed from adamw to lion"),
        ("--no-shuffle", "--no-shuffle changed"),
        ("--max-length 4", "the dataset (--data) changed"),
    ] {
        assert_refusal(&output.train(flags), &[words]);
    }
    let mut config = read_json(case("llama").join("config.json"));
    let moved = case_with_config("llama", &config);
    output.model = moved.path().to_owned();
    output.data = moved.path().join("rows.jsonl");
    let rows = fs::read_to_string(case("llama").join("train.jsonl")).unwrap();
    fs::write(&output.data, rows.lines().rev().collect::<Vec<_>>().join("\n")).unwrap();
    assert_refusal(&output.train(""), &["the dataset (--data) changed"]);
    fs::write(&output.data, rows).unwrap();
    let exit = output.copy().train("--learning-rate 0.001").success();
    assert!(exit.stderr.contains("from step 2 on, --learning-rate changed from 5e-5 to 0.001"), "{}", exit.stderr);

    edit(&moved.path().join("model.safetensors"), |bytes| *bytes.last_mut().unwrap() ^= 1);
    config["rms_norm_eps"] = json!(0.5);
    fs::write(moved.path().join("config.json"), config.to_string()).unwrap();
    assert_refusal(&output.train(""), &["the model's weights (--model) changed", "`rms_norm_eps`", "to 0.5"]);
    assert_eq!(output.steps(), 1);
}

/// Llama 3's writes the day; this one spells out the nanosecond.
#[test]
fn a_chat_template_that_writes_the_date_is_no_change_of_the_data() {
    let model = case_with_config("llama", &read_json(case("llama").join("config.json")));
    let words = ["?", "</s>", "user", "assistant", "0", "1", "2", "3", "4", "5", "6", "7", "8", "9"];
    let vocab: Value = words.into_iter().zip(0..).collect();
    let tokenizer = json!({
        "pre_tokenizer": { "type": "WhitespaceSplit" },
        "model": { "type": "WordLevel", "unk_token": "?", "vocab": vocab },
    });
    let template = "{{ strftime_now('%S%f') | list | join(' ') }}{% for m in messages %} {{ m.role }} {{ m.content }} </s>\
                    {% endfor %}{% if add_generation_prompt %} assistant{% endif %}";
    fs::write(model.path().join("tokenizer.json"), tokenizer.to_string()).unwrap();
    fs::write(model.path().join("chat_template.jinja"), template).unwrap();
    let mut output = Output::new("llama", "--resume --save-steps 1");
    (output.model, output.data) = (model.path().to_owned(), model.path().join("rows.jsonl"));
    fs::write(&output.data, json!({ "prompt": "1 2", "completion": "3 4" }).to_string()).unwrap();
    for steps in 1..=3 {
        output.train(&format!("--max-steps {steps}")).success();
    }
    assert_eq!(output.checkpoints(), ["checkpoint-1", "checkpoint-2", "checkpoint-3"]);
}

/// `tests/fixtures/checkpoint_v1` was written with these flags and `--ranks 2 --per-device-train-batch-size 1
/// --max-steps 2`. It is never written again: a later format must still read it.
#[test]
fn a_checkpoint_of_format_version_1_resumes() {
    let fixture = Path::new("tests/fixtures/checkpoint_v1");
    let new = || Output {
        folder: TempDir::new().unwrap(),
        model: fixture.join("checkpoint-2"),
        data: fixture.join("train.jsonl"),
        flags: "--from-scratch --learning-rate 1e-2 --lr-scheduler-type constant --save-steps 2".to_owned(),
    };
    let (output, flags) = (new(), "--per-device-train-batch-size 2 --max-steps 4 --resume");
    run(Command::new("cp").arg("-R").arg(fixture.join(".")).arg(output.folder.path())).success();
    let (resumed, unbroken) = (output.finish(flags), new().finish(flags));
    assert!(resumed.exit.stderr.contains("resuming from"), "{}", resumed.exit.stderr);
    resumed.assert_series(&unbroken.series("loss"), &unbroken.series("grad_norm"), "resumed");
    let (exit, start) = export(&fixture.join("checkpoint-2"), &[]);
    exit.success();
    assert_weights(
        &resumed.weights(),
        &unbroken.weights(),
        &read_tensors(start.path().join("model.safetensors")),
        "resumed",
    );
}

#[cfg(unix)]
#[test]
fn a_signal_saves_and_stops_and_a_second_run_is_kept_out() {
    let flags = "--ranks 2 --per-device-train-batch-size 1 --lr-scheduler-type constant --resume";
    let output = Output::new("llama", flags);
    for (signal, code) in [("TERM", 143), ("INT", 130)] {
        let (before, mut running) = (output.steps(), output.start("--max-steps 1000000"));
        running.wait_until(|| output.steps() > before);
        // Paused, so that the run stays short however long the other command takes.
        running.signal("STOP");
        assert_refusal(&output.train(""), &["another run is writing"]);
        running.signal(signal);
        running.signal("CONT");
        assert_eq!(running.code(), Some(code));
        assert!(
            output.join(&format!("checkpoint-{}", output.steps())).exists() && !output.join("config.json").exists()
        );
    }
    let length = format!("--max-steps {}", output.steps() + 2);
    assert_same_run(&output.finish(&length), &Output::new("llama", flags).finish(&length), "stopped twice");
}

/// The signals come during an evaluation that would take many seconds.
#[cfg(unix)]
#[test]
fn a_second_signal_exits_at_once() {
    let (output, scratch) =
        (Output::new("llama", "--per-device-train-batch-size 1 --eval-on-start"), TempDir::new().unwrap());
    let [rows, log] = ["rows.jsonl", "log"].map(|name| scratch.path().join(name));
    fs::write(&rows, "{\"input_ids\": [3, 4]}\n".repeat(50_000)).unwrap();
    let mut command = output.command(&format!("--eval-data {}", rows.display()));
    let mut running = Running(command.stderr(fs::File::create(&log).unwrap()).spawn().unwrap());
    running.wait_until(|| output.join("metrics.jsonl").exists());
    running.signal("INT");
    running.wait_until(|| fs::read_to_string(&log).unwrap().contains("a second signal"));
    running.signal("TERM");
    assert_eq!((running.code(), output.steps(), output.checkpoints()), (Some(143), 0, vec![]));
}

#[test]
fn export_gives_the_runs_own_output_and_finds_frozen_tensors_in_the_source() {
    let source = case_with_config("llama_tied", &read_json(case("llama_tied").join("config.json")));
    fs::write(source.path().join("generation_config.json"), "{}").unwrap();
    let mut output = Output::new("llama_tied", "--ranks 3 --max-steps 2 --save-steps 2 --freeze embed_tokens,mlp");
    output.model = source.path().to_owned();
    let trained = output.finish("");
    let checkpoint = trained.folder.path().join("checkpoint-2");
    let pieces = read_tensors(checkpoint.join("shard-00000-000.safetensors"));
    assert!(pieces.keys().any(|key| key.contains("q_proj")) && !pieces.keys().any(|key| key.contains("mlp")));

    let (exit, exported) = export(&checkpoint, &[]);
    exit.success();
    assert_eq!(names_in(exported.path()), ["config.json", "generation_config.json", "model.safetensors"]);
    assert_identical(&read_tensors(exported.path().join("model.safetensors")), &trained.weights(), "exported");
    assert_eq!(read_json(exported.path().join("config.json")), read_json(trained.folder.path().join("config.json")));
    let again = run(command().arg("export").arg(&checkpoint).arg("--output-dir").arg(exported.path()));
    assert_refusal(&again, &["already holds a model"]);
    assert_refusal(&export(trained.folder.path(), &[]).0, &["such as", "checkpoint-2"]);

    edit(&source.path().join("model.safetensors"), |bytes| *bytes.last_mut().unwrap() ^= 1);
    assert_refusal(&export(&checkpoint, &[]).0, &["the model has changed", "model.embed_tokens.weight"]);
    source.close().unwrap();
    assert_refusal(&export(&checkpoint, &[]).0, &["model.safetensors", "is missing", "--model"]);
    let (exit, narrow) = export(&checkpoint, &["--dtype", "bf16", "--model", case("llama_tied").to_str().unwrap()]);
    exit.success();
    let rounded = trained.weights().into_iter().map(|(name, tensor)| (name, tensor.to_dtype(DType::BF16).unwrap()));
    assert_identical(&read_tensors(narrow.path().join("model.safetensors")), &rounded.collect(), "in bf16");
    assert_eq!(read_json(narrow.path().join("config.json"))["dtype"], Value::from("bfloat16"));
}

#[cfg(feature = "cuda")]
mod gpu {
    use super::*;

    #[test]
    fn a_checkpoint_of_two_gpu_ranks_goes_on_under_other_layouts() {
        let flags = format!("{RECIPE} --device cuda --dtype f32 --resume --save-steps 3");
        let output = Output::new("llama", &flags);
        output.train(&layout(3, 2, false, false)).success();
        cut_back(&output, 3);
        let offloaded = format!("{} --offload-optimizer cpu --offload-param cpu", layout(3, 1, false, false));
        for other in [layout(1, 1, false, false), offloaded, format!("{} --device cpu", layout(2, 3, false, false))] {
            let resumed = output.copy();
            resumed.train(&other).success();
            cut_back(&resumed, 6);
            assert_follows_reference(&resumed.finish(&layout(0, 1, false, false)), &other);
        }
    }

    /// The signal comes during the evaluation before the only step.
    #[test]
    fn a_signal_in_the_last_step_lets_gpu_ranks_finish() {
        let (output, scratch) =
            (Output::new("llama", "--device cuda --ranks 2 --max-steps 1 --eval-on-start"), TempDir::new().unwrap());
        let rows = scratch.path().join("rows.jsonl");
        fs::write(&rows, "{\"input_ids\": [3, 4]}\n".repeat(2000)).unwrap();
        let mut running = output.start(&format!("--eval-data {}", rows.display()));
        running.wait_until(|| output.join("metrics.jsonl").exists());
        running.signal("TERM");
        assert_eq!(running.code(), Some(0));
        assert!(output.join("config.json").exists());
    }

    #[test]
    fn a_signal_stops_gpu_ranks_together() {
        let output = Output::new("llama", "--device cuda --ranks 2 --lr-scheduler-type constant --resume");
        let mut running = output.start("--max-steps 1000000");
        running.wait_until(|| output.steps() > 0);
        running.signal("TERM");
        assert_eq!(running.code(), Some(143));
        assert_eq!(output.checkpoints(), [format!("checkpoint-{}", output.steps())]);
        let length = format!("--max-steps {}", output.steps() + 2);
        assert!(output.finish(&length).exit.stderr.contains("resuming from"));
    }
}
