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
        ("--metric-for-best-model accuracy --eval-share 0.5", "needs a model with classes"),
        ("--metric-for-best-model f1", "loss, accuracy"),
    ] {
        assert_refusal(&output.train(flags), &[words]);
    }
}
