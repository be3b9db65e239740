//! The best checkpoint, the best model, and early stopping.

use serde_json::Value;

use super::*;
use crate::reference::layout;
use crate::training::{Data, rows_of};

/// A run that learns 12 rows by heart, so that its loss on the others soon rises.
fn overfitting(name: &str, flags: &str) -> (Output, [Data; 2]) {
    let rows = rows_of(name);
    let data = [Data::new(&rows[..12]), Data::new(&rows[12..24])];
    let flags = format!(
        "{STEADY} {} --learning-rate 1e-2 --eval-steps 1 --resume --eval-data {} {flags}",
        layout(3, 1, false, false),
        data[1].path().display()
    );
    (Output { data: data[0].path(), ..Output::new(name, &flags) }, data)
}

/// The first step with the lowest cost, which must not be one of the last three.
fn best_step(metrics: &[Value], cost: impl Fn(&Value) -> f64) -> usize {
    let best = (0..metrics.len()).min_by(|&a, &b| cost(&metrics[a]).total_cmp(&cost(&metrics[b]))).unwrap() + 1;
    assert!(best + 2 < metrics.len(), "step {best} is the best");
    best
}

fn loss(line: &Value) -> f64 {
    line["eval_loss"].as_f64().unwrap()
}

#[test]
fn the_limit_spares_the_best_checkpoint_across_a_resume() {
    let (output, _data) = overfitting("llama", "--save-steps 1");
    output.train("--max-steps 10 --save-total-limit 3").success();
    let best = best_step(&read_lines(output.join("metrics.jsonl")), loss);
    let assert_kept = |steps: &[usize]| {
        let mut names: Vec<_> = steps.iter().map(|step| format!("checkpoint-{step}")).collect();
        names.sort();
        assert_eq!(output.checkpoints(), names);
    };
    assert_kept(&[best, 9, 10]);
    fs::remove_file(output.join("metrics.jsonl")).unwrap();
    output.train("--max-steps 12 --save-total-limit 1").success();
    assert_kept(&[best, 12]);
    // Scores on other rows cannot be compared with these.
    let exit = output.train(&format!("--max-steps 13 --save-total-limit 1 --eval-data {}", output.data.display()));
    assert_says(&exit, 0, &["the evaluation data has changed"]);
    assert_kept(&[13]);
}

#[test]
fn the_best_model_is_written_on_several_ranks_though_its_step_was_due_no_checkpoint() {
    for flags in ["--freeze embed_tokens", "--lora-r 8 --lora-target-modules all-linear"] {
        let (output, _data) = overfitting("llama", &format!("{flags} {}", layout(3, 2, false, false)));
        let plain = output.copy();
        let trained =
            output.finish("--max-steps 12 --load-best-model-at-end True --save-steps 100 --save-total-limit 1");
        let best = best_step(&trained.metrics, loss);
        assert_says(&trained.exit, 0, &[&format!("of step {best}, the best")]);
        let expected = plain.finish(&format!("--max-steps {best}"));
        assert_identical(&trained.weights(), &expected.weights(), flags);
    }
}

#[test]
fn early_stopping_counts_on_across_a_resume_and_stays_stopped() {
    let (output, _data) = overfitting("llama", "--load-best-model-at-end --early-stopping-patience 3");
    let (on_two, length) = (layout(3, 2, false, false), "--max-steps 50");
    let unbroken = output.copy().finish(&format!("{length} {on_two}"));
    let best = best_step(&unbroken.metrics, loss);
    assert_eq!(unbroken.metrics.len(), best + 3);
    assert_says(&unbroken.exit, 0, &[&format!("stopped early, after step {} of 50", best + 3)]);

    output.train(&format!("--max-steps {} {on_two}", best + 2)).success();
    output.train(&format!("{length} {on_two}")).success();
    assert_same_run(&output.copy().finish(length), &unbroken, "resumed twice");
    let longer = output.finish(&format!("{length} --early-stopping-patience 4"));
    assert_eq!(longer.metrics.len(), best + 4);
}

#[test]
fn accuracy_is_better_when_it_is_higher_and_a_tie_is_no_gain() {
    let flags = "--max-steps 50 --metric_for_best_model eval_accuracy --early-stopping-patience 4 --save-steps 1";
    let (output, _data) = overfitting("bert_classify", flags);
    let trained = output.finish("--save-total-limit 1");
    let best = best_step(&trained.metrics, |line| -line["eval_accuracy"].as_f64().unwrap());
    assert_eq!(trained.metrics.len(), best + 4);
    assert!(trained.folder.path().join(format!("checkpoint-{best}")).exists());
    let last = exported(&trained.folder.path().join(format!("checkpoint-{}", best + 4)), &[]);
    assert_identical(&trained.weights(), &last, "the last model, since the best was not asked for");
}

#[test]
fn settings_that_could_not_act_are_refused() {
    let output = Output::new("llama", "");
    for (flags, words) in [
        ("--load-best-model-at-end --save-steps 1", "--eval-data"),
        ("--load-best-model-at-end --eval-share 0.5", "--eval-steps"),
        ("--early-stopping-patience 1 --eval-share 0.5", "--eval-steps"),
        ("--metric-for-best-model accuracy --eval-share 0.5", "no score of this run, which has only loss, mean_token"),
        ("--metric-for-best-model bleu", "loss, accuracy"),
    ] {
        assert_refusal(&output.train(flags), &[words]);
    }
}

#[test]
fn a_best_model_is_replaced_only_by_one_that_is_no_worse_on_the_same_data() {
    let (output, _data) = overfitting("llama", "--save-steps 1 --learning-rate 1e-3");
    let is_kept = |output: &Output, flags: &str| {
        let (copy, before) = (output.copy(), fs::read(output.join(WEIGHTS)).unwrap());
        copy.train(flags).success();
        assert!(fs::read(copy.join(WEIGHTS)).unwrap() != before, "{flags}");
        fs::read(copy.join("earlier-model").join(WEIGHTS)).is_ok_and(|kept| kept == before)
    };
    let on_own_rows = format!("--load-best-model-at-end --eval-data {}", output.data.display());
    output.train(&format!("--max-steps 2 {on_own_rows}")).success();
    assert!(!is_kept(&output, &format!("--max-steps 6 {on_own_rows}")));
    // The same weights, written again without the flag, are still the best.
    output.train("--max-steps 2").success();
    assert!(is_kept(&output, "--max-steps 3"));
    assert!(is_kept(&output, "--max-steps 3 --load-best-model-at-end"));
    fs::remove_dir_all(output.join("checkpoint-1")).unwrap();
    let worse = format!("{on_own_rows} --learning-rate 1");
    output.train(&format!("--max-steps 3 {worse}")).success();
    fs::remove_dir_all(output.join("checkpoint-2")).unwrap();
    assert!(is_kept(&output, &format!("--max-steps 4 {worse}")));
}

#[test]
fn a_damaged_best_checkpoint_gives_way_to_the_next_best() {
    let (output, _data) = overfitting("llama", &format!("--load-best-model-at-end {}", layout(3, 2, false, false)));
    output.train("--max-steps 10").success();
    let (mut metrics, before) = (read_lines(output.join("metrics.jsonl")), fs::read(output.join(WEIGHTS)).unwrap());
    let best = best_step(&metrics, loss);
    edit(&output.join(&format!("checkpoint-{best}/shard-00001-000.safetensors")), |bytes| bytes[4000] ^= 1);
    metrics[best - 1]["eval_loss"] = 99.into();
    let next = best_step(&metrics, loss);
    assert_says(&output.train("--max-steps 10"), 0, &["unusable-checkpoint", &format!("of step {next}, the best")]);
    assert!(fs::read(output.join("earlier-model").join(WEIGHTS)).unwrap() == before);
}

#[test]
fn the_last_evaluation_of_a_shorter_run_uses_no_patience() {
    let (output, _data) = overfitting("llama", "--eval-steps 4 --save-steps 4 --early-stopping-patience 2");
    let unbroken = output.copy().finish("--max-steps 50").metrics.len();
    for steps in (unbroken - 7..unbroken).step_by(2) {
        output.train(&format!("--max-steps {steps}")).success();
    }
    assert_eq!(output.finish("--max-steps 50").metrics.len(), unbroken);
}

#[test]
fn untrained_weights_are_never_the_best() {
    let (output, _data) = overfitting("llama", "--load-best-model-at-end --warmup-steps 1 --learning-rate 1");
    let trained = output.finish("--max-steps 2");
    assert!(loss(&trained.metrics[0]) < loss(&trained.metrics[1]));
    assert_says(&trained.exit, 0, &["of step 2, the best"]);
}

#[test]
fn the_best_model_has_the_frozen_tensors_that_were_trained_with() {
    use candle_zero_train::{TrainConfig, Trainer};
    let (output, data) = overfitting("llama", "--freeze embed_tokens --load-best-model-at-end");
    let expected = output.copy().finish("--max-steps 10");
    best_step(&expected.metrics, loss);
    let harms: [fn(&Path); 2] =
        [|file| _ = fs::remove_file(file), |file| _ = fs::copy(case("llama").join("final.safetensors"), file).unwrap()];
    for harm in harms {
        let (model, folder) = (own_copy("llama"), TempDir::new().unwrap());
        let mut config = TrainConfig::new(model.path().to_str().unwrap(), data[0].path(), folder.path());
        (config.eval_data, config.eval_steps, config.max_steps) = (vec![data[1].path()], Some(1), Some(3));
        (config.load_best_model_at_end, config.zero.optimizer.learning_rate) = (true, 1.0);
        config.zero.freeze = vec!["embed_tokens".into()];
        let (trainer, group) = (Trainer::new(config).unwrap(), candle_zero::Group::single(&candle_core::Device::Cpu));
        let best = trainer.run(group, |_| harm(&model.path().join(WEIGHTS))).unwrap().best.unwrap().step;
        let checkpoint = folder.path().join(format!("checkpoint-{best}"));
        let expected = exported(&checkpoint, &["--model", case("llama").to_str().unwrap()]);
        assert!(best < 3);
        assert_identical(&read_tensors(folder.path().join(WEIGHTS)), &expected, "with another source");
    }
    // The engine no longer holds the values of a tensor that has been trained since.
    output.train("--max-steps 10").success();
    let thawed = Output { flags: output.flags.replace("--freeze embed_tokens", ""), ..output };
    assert_identical(&thawed.finish("--max-steps 12").weights(), &expected.weights(), "thawed");
}
