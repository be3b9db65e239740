//! Trained weights outlive a failure at the end.

use candle_core::Tensor;
use candle_zero::Group;
use candle_zero_train::{TrainConfig, Trainer};
use serde_json::json;

use super::*;
use crate::training::{Data, rows_of};

#[test]
fn a_disk_without_room_is_found_before_the_first_step() {
    let output = Output::new("llama", "--max-steps 4000000000 --save-steps 1");
    assert_refusal(&output.train("--save-total-limit 4000000000"), &["free", "checkpoint(s) take", "make room"]);
    assert_says(&output.train("--dry-run"), 0, &["give --save-total-limit"]);
    #[cfg(unix)]
    assert_says(&run(&mut with_files_up_to(100, &output.command(""))), 1, &["cannot take", "Nothing was trained"]);
    assert!(names_in(output.folder.path()).is_empty());
}

/// The metrics can also be read while the run has them open, which a lock on them would not allow on Windows.
#[test]
fn a_last_save_that_fails_leaves_a_checkpoint_on_any_number_of_ranks() {
    for ranks in [1, 3] {
        let output = Output::new("llama", &format!("--ranks {ranks} --max-steps 2"));
        let mut config = TrainConfig::new(output.model.to_str().unwrap(), &output.data, output.folder.path());
        (config.ranks, config.max_steps) = (ranks, Some(2));
        let trainer = Trainer::new(config).unwrap();
        let spoil = |metrics: &candle_zero_train::Metrics| {
            assert_eq!(output.steps() as u64, metrics.step);
            fs::File::open(output.join("metrics.jsonl")).unwrap().try_lock_shared().unwrap();
            write(&output.join(".candle-zero/scratch/model"), "in the way");
        };
        let errors = Group::threads(ranks, |group| Ok(trainer.run(group, spoil).unwrap_err().to_string())).unwrap();
        let words = ["the model was not saved", "checkpoint-2", "--resume", "candle-zero export"];
        assert!(errors.iter().all(|error| words.iter().all(|word| error.contains(word))), "{errors:?}");
        let unbroken = Output::new("llama", &output.flags).finish("");
        assert_same_run(&output.finish("--resume"), &unbroken, "resumed");
    }
}

#[test]
fn weights_past_f16_are_left_in_a_checkpoint_or_else_as_a_model_in_f32() {
    let (model, mut output) = (own_copy("llama"), Output::new("llama", "--ranks 2 --max-steps 2 --save-dtype f16"));
    change_tensors(model.path(), |tensors| {
        let table = tensors.get_mut("model.embed_tokens.weight").unwrap();
        *table = (&*table * 1e7).unwrap();
    });
    output.model = model.path().to_owned();
    let expected = output.copy().finish("--save-dtype f32").weights();
    #[cfg(unix)]
    {
        let no_room = output.copy();
        let (exit, rescued) = (run(&mut with_files_up_to(150, &no_room.command(""))), no_room.join("model-at-step-2"));
        assert_says(&exit, 1, &["the checkpoint was not saved", rescued.to_str().unwrap()]);
        assert_identical(&read_tensors(rescued.join(WEIGHTS)), &expected, "without room");
        assert_eq!(names_in(&rescued), ["config.json", WEIGHTS]);
    }
    let words = ["not finite in f16", "--resume --save-dtype f32", "checkpoint-2 --dtype f32 --output-dir"];
    assert_says(&output.train(""), 1, &words);
    assert!(!output.join(WEIGHTS).exists());
    assert_identical(&exported(&output.join("checkpoint-2"), &["--dtype", "f32"]), &expected, "exported");
    assert_identical(&output.finish("--resume --save-dtype f32").weights(), &expected, "resumed");
}

#[cfg(unix)]
#[test]
fn weights_that_the_output_folder_cannot_take_go_to_the_folder_for_temporary_files() {
    let (output, temporary) = (Output::new("llama", &format!("{STEADY} --ranks 2")), TempDir::new().unwrap());
    let mut command = output.command("--max-steps 1000000");
    let mut running =
        Running(command.env("TMPDIR", temporary.path()).stderr(std::process::Stdio::null()).spawn().unwrap());
    running.wait_until(|| output.join("report.html").exists());
    running.signal("STOP");
    fs::remove_dir_all(output.join(".candle-zero/scratch")).unwrap();
    write(&output.join(".candle-zero/scratch"), "in the way");
    running.signal("TERM");
    running.signal("CONT");
    assert_eq!(running.code(), Some(1));
    let expected = Output::new("llama", &output.flags).finish(&format!("--max-steps {}", output.steps()));
    let rescued = temporary.path().join(&names_in(temporary.path())[0]);
    assert_identical(&read_tensors(rescued.join(WEIGHTS)), &expected.weights(), "rescued");
}

/// The embedding of a token that only the bad rows have is NaN.
#[test]
fn rows_whose_loss_is_not_finite_cost_none_of_the_steps_before_them() {
    let model = own_copy("llama");
    change_tensors(model.path(), |tensors| {
        let table = tensors.get_mut("model.embed_tokens.weight").unwrap();
        let row = Tensor::full(f32::NAN, (1, 40), table.device()).unwrap();
        *table = Tensor::cat(&[table.narrow(0, 0, 130).unwrap(), row], 0).unwrap();
    });
    let rows = |first: u32, count| vec![json!({ "input_ids": [first, 7, 8, 9] }); count];
    let data = Data::new(&[rows(5, 4), rows(130, 60)].concat());
    let new = || {
        let output = Output::new("llama", &format!("{STEADY} --per-device-train-batch-size 1 --ranks 2"));
        Output { model: model.path().to_owned(), data: data.path(), ..output }
    };
    // No model can be written with that row, so the checkpoints are compared.
    let shard =
        |output: &Output, step| fs::read(output.join(&format!("checkpoint-{step}/shard-00001-000.safetensors")));
    let good = new();
    good.train("--max-steps 2 --save-steps 2");
    // The second run gives up after twenty such steps.
    for (steps, last) in [(3, 3), (30, 22)] {
        let output = new();
        let exit = output.train(&format!("--max-steps {steps}"));
        assert_says(&exit, 1, &["not finite", &format!("checkpoint-{last}"), "--resume"]);
        assert!(shard(&output, last).unwrap() == shard(&good, 2).unwrap());
    }
}

#[test]
fn broken_weights_push_out_no_checkpoint_and_no_model() {
    let output = Output::new("llama", &format!("{STEADY} --resume --save-total-limit 1"));
    output.train("--max-steps 2 --save-steps 2").success();
    let model = fs::read(output.join(WEIGHTS)).unwrap();
    // Step 3's own loss is finite, and its update breaks the weights.
    let stops_early = format!("--eval-data {} --eval-steps 1 --early-stopping-patience 1", output.data.display());
    for flags in [
        "--max-steps 3",
        "--max-steps 6",
        &format!("--max-steps 6 --ranks 2 --per-device-train-batch-size 1 {stops_early}"),
    ] {
        let exit = output.train(&format!("{flags} --save-steps 1 --learning-rate 1e30"));
        assert_says(&exit, 1, &["are not kept", "checkpoint-2"]);
        assert_eq!(output.checkpoints(), ["checkpoint-2"]);
        assert!(fs::read(output.join(WEIGHTS)).unwrap() == model);
    }
}

#[test]
fn a_run_without_an_update_fails_also_when_it_is_resumed() {
    let blank = json!({ "input_ids": [5, 6], "labels": [-100, -100] });
    let data = Data::new(&[vec![blank; 4], rows_of("llama")].concat());
    let output = Output { data: data.path(), ..Output::new("llama", &format!("{STEADY} --resume --save-steps 1")) };
    for steps in [2, 1] {
        assert_says(&output.train(&format!("--max-steps {steps}")), 1, &["no step updated a weight"]);
        assert!(!output.join(WEIGHTS).exists());
    }
    output.train("--max-steps 3").success();
    for flags in [
        "--warmup-steps 1",
        "--param-group *:lr=0",
        "--freeze lm_head --param-group model:lr=0",
        "--learning-rate 0 --param-group mlp:lr=0.1 --warmup-steps 1",
    ] {
        assert_says(&Output::new("llama", "--max-steps 1").train(flags), 1, &["no step updated a weight"]);
    }
    Output::new("llama", "--max-steps 1 --learning-rate 0 --param-group mlp:lr=0.1").finish("");
}

#[cfg(unix)]
#[test]
fn a_run_outlives_the_deletion_of_our_own_folder_and_still_keeps_others_out() {
    let output = Output::new("llama", "--resume");
    let mut config = TrainConfig::new(output.model.to_str().unwrap(), &output.data, output.folder.path());
    config.max_steps = Some(2);
    let tidy = |metrics: &candle_zero_train::Metrics| {
        if metrics.step == 1 {
            fs::remove_dir_all(output.join(".candle-zero")).unwrap();
            assert_says(&output.train(""), 1, &["another run is writing"]);
        }
    };
    Trainer::new(config).unwrap().run(Group::single(&candle_core::Device::Cpu), tidy).unwrap();
    assert!(output.join(WEIGHTS).exists());
}

#[cfg(unix)]
#[test]
fn a_run_outlives_its_terminal() {
    use std::process::Stdio;
    let output = Output::new("llama", STEADY);
    let start = |flags: &str| {
        let mut child = output.command(flags).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
        drop((child.stdout.take(), child.stderr.take()));
        Running(child)
    };
    let mut running = start("--max-steps 1000000");
    for _ in 0..2 {
        let before = output.steps();
        running.wait_until(|| output.steps() > before + 1);
        running.signal("HUP");
    }
    let before = output.steps();
    running.wait_until(|| output.steps() > before + 1);
    running.signal("TERM");
    assert_eq!(running.code(), Some(143));
    assert_eq!(start(&format!("--resume --max-steps {}", output.steps() + 1)).code(), Some(0));
    assert!(output.join(WEIGHTS).exists());
}
