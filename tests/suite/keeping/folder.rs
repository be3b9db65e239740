//! What is in the output folder already.

use std::os::unix::fs::symlink;

use super::*;

/// A finished run of two steps, with its checkpoint.
fn finished(flags: &str) -> Output {
    let output = Output::new("llama", &format!("{STEADY} --resume {flags}"));
    output.train("--max-steps 2 --save-steps 2").success();
    output
}

#[test]
fn a_model_is_replaced_only_by_a_run_that_goes_on_from_it() {
    let output = finished("");
    output.train("--max-steps 6").success();
    assert!(!output.join("earlier-model").exists());
    let [weights, metrics] = [WEIGHTS, "metrics.jsonl"].map(|name| fs::read(output.join(name)).unwrap());

    // Its checkpoints pass the model's step, but they are of another run than the model's.
    let mut running = output.start("--max-steps 100000 --save-steps 6 --learning-rate 1e-4");
    running.wait_until(|| output.join("checkpoint-6").exists());
    running.signal("TERM");
    assert_eq!(running.code(), Some(143));
    assert_says(&output.train(&format!("--max-steps {}", output.steps() + 1)), 0, &["is kept in", "earlier-model"]);
    assert!(fs::read(output.join("earlier-model").join(WEIGHTS)).unwrap() == weights);
    assert!(fs::read(output.join("earlier-metrics.jsonl")).unwrap() == metrics);
    assert_eq!(names_in(&output.join("earlier-model")), ["config.json", WEIGHTS]);
}

#[test]
fn a_model_that_was_edited_or_exported_into_the_folder_is_kept_whole() {
    let output = finished("--lora-r 2");
    replace(&output.join("adapter_config.json"), "\"none\"", "\"none\" ");
    let edited = fs::read(output.join("adapter_config.json")).unwrap();
    output.train("--max-steps 3").success();
    assert_eq!(fs::read(output.join("earlier-model/adapter_config.json")).unwrap(), edited);
    assert!(output.join("earlier-model/adapter_model.safetensors").exists());

    cut_back(&output, 2);
    run(export_to(&output.join("checkpoint-2"), output.folder.path()).arg("--merge-adapter")).success();
    let merged = fs::read(output.join(WEIGHTS)).unwrap();
    output.train("--max-steps 3").success();
    assert!(fs::read(output.join("earlier-model").join(WEIGHTS)).unwrap() == merged && !output.join(WEIGHTS).exists());
}

#[test]
fn clean_up_spares_all_but_this_runs_own_untouched_checkpoints() {
    let (output, other) = (Output::new("llama", &format!("{STEADY} --resume --save-steps 1")), finished(""));
    output.train("--max-steps 6").success();
    let elsewhere = TempDir::new().unwrap();
    write(&output.join("checkpoint-1/notes.txt"), "a good one");
    fs::remove_dir_all(output.join("checkpoint-2")).unwrap();
    copy_into(&other.join("checkpoint-2"), &output.join("checkpoint-2"));
    replace(&output.join("checkpoint-3/config.json"), "llama", "qwen2");
    fs::rename(output.join("checkpoint-4"), elsewhere.path().join("moved")).unwrap();
    symlink(elsewhere.path().join("moved"), output.join("checkpoint-4")).unwrap();
    for folder in ["checkpoint-0", "checkpoint-500", ".checkpoint-9.removed", ".checkpoint-7.unfinished"] {
        write(&output.join(folder).join("optimizer.pt"), folder);
    }
    write(&output.join("checkpoint-500/manifest.json"), "{\"version\": 1}");
    write(&output.join("checkpoint-7/optimizer.pt"), "in the way");
    write(&output.join("earlier-checkpoint-7/optimizer.pt"), "in the way before");
    let mut expected = files_in(output.folder.path());
    let goes = |name: &Path| ["checkpoint-5", "checkpoint-6", "checkpoint-7"].iter().any(|gone| name.starts_with(gone));
    expected.retain(|name, _| name.to_str().unwrap().contains("checkpoint") && !goes(name));
    expected.insert("earlier-2-checkpoint-7/optimizer.pt".into(), b"in the way".into());

    assert_says(&output.train("--max-steps 8 --save-total-limit 1"), 0, &["checkpoint-1 is not removed"]);
    let mut left = files_in(output.folder.path());
    left.retain(|name, _| name.to_str().unwrap().contains("checkpoint") && !name.starts_with("checkpoint-8"));
    assert_eq!(Vec::from_iter(left.keys()), Vec::from_iter(expected.keys()));
    assert!(left == expected && output.join("checkpoint-4/manifest.json").exists());
}

#[test]
fn an_input_in_the_output_folder_stays_where_it_is() {
    let refused = |output: &Output, flags: &str| {
        let before = files_in(output.folder.path());
        assert_refusal(&output.train(&format!("--max-steps 4 {flags}")), &["this command reads"]);
        assert!(files_in(output.folder.path()) == before, "{flags}");
    };
    let (mut output, links) = (finished(""), TempDir::new().unwrap());
    refused(&output, &format!("--eval-data {}", output.join("metrics.jsonl").display()));
    refused(&output, &format!("--model {}", output.folder.path().display()));
    // Through a link to a link to the run's model.
    fs::copy(case("llama").join("config.json"), links.path().join("config.json")).unwrap();
    symlink(output.folder.path(), links.path().join("run")).unwrap();
    symlink("run/model.safetensors", links.path().join(WEIGHTS)).unwrap();
    refused(&output, &format!("--model {}", links.path().display()));

    output.model = output.join("checkpoint-3");
    copy_into(own_copy("llama").path(), &output.model);
    refused(&output, "");
    fs::rename(&output.model, output.join("checkpoint-500")).unwrap();
    output.model = output.join("checkpoint-500");
    output.train("--max-steps 4").success();
    assert!(files_in(&output.model) == files_in(own_copy("llama").path()));
}

#[test]
fn a_checkpoint_that_the_run_reads_is_not_removed() {
    let output = finished("--lora-r 2");
    let flags = format!("--adapter {} --save-steps 1 --save-total-limit 1", output.join("checkpoint-2").display());
    output.train(&format!("{flags} --max-steps 4")).success();
    assert_eq!(output.checkpoints(), ["checkpoint-2", "checkpoint-4"]);
}

#[test]
fn an_output_folder_may_lie_in_the_models() {
    let (model, data) = (own_copy("llama"), case("llama").join("train.jsonl"));
    for steps in [1, 2] {
        let flags = format!("--resume --save-steps 1 --save-total-limit 1 --max-steps {steps}");
        run(&mut train_command(model.path(), &data, &model.path().join("tuned"), &flags)).success();
    }
    let names =
        [".candle-zero", "README.md", "checkpoint-2", "config.json", "metrics.jsonl", WEIGHTS, "report.html", "runs"];
    assert_eq!(names_in(&model.path().join("tuned")), names);
}

#[test]
fn the_datas_folder_may_be_the_output_folder() {
    let mut output = Output::new("llama", "--resume --save-steps 1");
    fs::copy(&output.data, output.join("train.jsonl")).unwrap();
    output.data = output.folder.path().to_owned();
    for steps in [1, 2] {
        output.train(&format!("--max-steps {steps}")).success();
    }
    assert!(fs::read(output.join("train.jsonl")).unwrap() == fs::read(case("llama").join("train.jsonl")).unwrap());
}

#[test]
fn events_are_not_written_through_a_link() {
    let (output, elsewhere) = (Output::new("llama", "--max-steps 1"), TempDir::new().unwrap());
    symlink(elsewhere.path(), output.join("runs")).unwrap();
    assert_says(&output.train(""), 0, &["runs-2"]);
    assert_eq!([elsewhere.path(), &output.join("runs-2")].map(|folder| names_in(folder).len()), [0, 1]);
}

#[test]
fn nothing_is_written_through_a_link() {
    let (output, backup) = (finished(""), TempDir::new().unwrap());
    for name in files_in(output.folder.path()).keys() {
        fs::create_dir_all(backup.path().join(name).parent().unwrap()).unwrap();
        fs::hard_link(output.folder.path().join(name), backup.path().join(name)).unwrap();
    }
    let before = files_in(backup.path());
    output.train("--max-steps 3").success();
    for name in ["metrics.jsonl", "config.json"] {
        let linked = output.copy();
        fs::remove_file(linked.join(name)).unwrap();
        symlink(backup.path().join(name), linked.join(name)).unwrap();
        assert_refusal(&linked.train("--max-steps 4"), &[name]);
    }
    assert!(files_in(backup.path()) == before);
}

#[test]
fn the_library_writes_through_no_link_and_deletes_no_strangers_folder() -> candle_core::Result<()> {
    use candle_zero::{Engine, Group, Lora, Weights, ZeroConfig};
    let (folder, own) = (TempDir::new()?, TempDir::new()?);
    write(&own.path().join("notes"), "mine");
    for name in ["adapter_config.json", "adapter_model.safetensors", "adapter_model.safetensors.0.unfinished"] {
        symlink(own.path().join("notes"), folder.path().join(name))?;
    }
    write(&folder.path().join(".saved.0.unfinished/notes"), "mine too");
    let mut config = ZeroConfig::stage3();
    config.lora = Some(Lora::new(1, &["up"]));
    let mut zero = Engine::new(config, Group::single(&candle_core::Device::Cpu))?;
    zero.load(&Weights::random(), |vb| candle_zero_nn::linear(2, 2, vb.pp("up")))?;
    zero.save(folder.path(), zero.dtype())?;
    zero.save_checkpoint(&folder.path().join("saved"), "", 0)?.finish()?;
    assert_eq!(Lora::open(folder.path())?.rank, 1);
    assert_eq!(fs::read(own.path().join("notes"))?, b"mine");
    assert_eq!(fs::read(folder.path().join(".saved.0.unfinished/notes"))?, b"mine too");
    Ok(())
}

#[test]
fn the_users_report_and_metrics_are_kept() {
    let (output, scores) = (Output::new("llama", "--resume --save-steps 1"), "{\"step\":1,\"accuracy\":0.4}");
    write(&output.join("report.html"), "<p>Notes</p>");
    write(&output.join("metrics.jsonl"), scores);
    assert_refusal(&output.train(""), &["metrics.jsonl"]);
    fs::remove_file(output.join("metrics.jsonl")).unwrap();
    output.train("--max-steps 1").success();

    edit(&output.join("metrics.jsonl"), |lines| lines.extend(scores.bytes().chain([b'\n'])));
    edit(&output.join("report-2.html"), |page| page.extend(b"<p>A remark</p>"));
    let before = files_in(output.folder.path());
    output.train("--max-steps 2").success();
    let kept = ["metrics.jsonl", "report-2.html"].map(|name| (name, format!("earlier-{name}")));
    for (name, now) in kept.into_iter().chain([("report.html", "report.html".to_owned())]) {
        assert!(fs::read(output.join(&now)).unwrap() == before[Path::new(name)], "{name}");
    }
    assert_eq!(output.steps(), 2);
}

#[test]
fn a_failed_or_killed_export_can_be_repeated() {
    let (model, mut output) = (own_copy("llama"), Output::new("llama", "--max-steps 1 --save-steps 1"));
    write(&model.path().join("merges.txt"), "x y\n".repeat(100_000));
    output.model = model.path().to_owned();
    output.train("").success();
    let (checkpoint, target) = (output.join("checkpoint-1"), TempDir::new().unwrap());
    assert_ne!(run(&mut with_files_up_to(200, &export_to(&checkpoint, target.path()))).code, Some(0));
    assert!(!target.path().join(WEIGHTS).exists());
    run(&mut export_to(&checkpoint, target.path())).success();
    assert_eq!(names_in(target.path()), ["config.json", "merges.txt", WEIGHTS]);

    // As if it had been killed before the last of its renames.
    let whole = files_in(target.path());
    write(&target.path().join(".candle-zero/model.json"), fs::read(output.join(".candle-zero/model.json")).unwrap());
    write(&target.path().join(".candle-zero/arriving").join(WEIGHTS), &whole[Path::new(WEIGHTS)]);
    fs::remove_file(target.path().join(WEIGHTS)).unwrap();
    run(&mut export_to(&checkpoint, target.path())).success();
    assert!(files_in(target.path()) == whole);
}
