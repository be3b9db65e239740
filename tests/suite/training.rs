//! Failures that users of other trainers have met, each with its right result, through the command.

use std::fs;
use std::path::{Path, PathBuf};

use candle_core::{DType, Tensor};
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::reference::{MAIN_CASES, RECIPE, check_model, layout};
use crate::support::*;

pub struct Data(TempDir);

impl Data {
    pub fn new(rows: &[Value]) -> Self {
        let data = Self(TempDir::new().unwrap());
        fs::write(data.path(), rows.iter().map(|row| format!("{row}\n")).collect::<String>()).unwrap();
        data
    }

    pub fn path(&self) -> PathBuf {
        self.0.path().join("rows.jsonl")
    }
}

pub fn rows_of(name: &str) -> Vec<Value> {
    read_lines(case(name).join("train.jsonl"))
}

/// The number of tokens that a row of a reference case predicts.
fn targets(name: &str, row: &Value) -> f64 {
    let labels = row["labels"].as_array().unwrap().iter().skip(usize::from(!name.starts_with("t5")));
    labels.filter(|label| **label != -100).count() as f64
}

fn without_targets(row: &Value) -> Value {
    json!({ "input_ids": row["input_ids"], "labels": vec![-100; row["labels"].as_array().unwrap().len()] })
}

#[track_caller]
fn assert_same_run(actual: &Trained, expected: &Trained, start: &Tensors, what: &str) {
    actual.assert_series(&expected.series("loss"), &expected.series("grad_norm"), what);
    // As in the reference, a key's bias is left out: its true gradient is 0.
    let mut weights = [actual.weights(), expected.weights()];
    weights
        .iter_mut()
        .for_each(|all| all.retain(|name, _| !name.ends_with("key.bias") && !name.ends_with("c_attn.bias")));
    assert_weights(&weights[0], &weights[1], start, what);
}

pub fn start(name: &str) -> Tensors {
    read_tensors(case(name).join("model.safetensors"))
}

/// The loss and gradients of `rows`, put together from a run of each row alone.
fn row_by_row(name: &str, rows: &[Value]) -> (f64, Tensors) {
    let total: f64 = rows.iter().map(|row| targets(name, row)).sum();
    let (mut loss, mut sums) = (0.0, Tensors::new());
    for row in rows.iter().filter(|row| targets(name, row) > 0.0) {
        let share = targets(name, row) / total;
        let (own_loss, gradients) = first_gradients(&case(name), &Data::new(std::slice::from_ref(row)).path(), "");
        loss += own_loss * share;
        for (name, gradient) in gradients {
            let part = (gradient * share).unwrap();
            let sum = sums.remove(&name).map_or(Ok(part.clone()), |sum| sum + part).unwrap();
            sums.insert(name, sum);
        }
    }
    (loss, sums)
}

#[track_caller]
pub fn assert_row_by_row(name: &str, rows: &[Value], layouts: &[&str]) {
    let (loss, gradients) = row_by_row(name, rows);
    for flags in layouts {
        let actual = first_gradients(&case(name), &Data::new(rows).path(), flags);
        assert_close(actual.0, loss, 1e-5, &format!("{name} {flags}"));
        assert_gradients(&actual.1, &gradients, &format!("{name} {flags}"));
    }
}

/// So neither a longer neighbour, nor packing, nor the split over micro-batches and ranks changes a sample's part.
#[test]
fn rows_with_1_and_99_targets_weigh_by_their_tokens() {
    let tokens = |count: u32| (0..count).map(|at| 4 + at * at % 127).collect::<Vec<_>>();
    let layouts = [
        "--per-device-train-batch-size 2",
        "--per-device-train-batch-size 1 --gradient-accumulation-steps 2",
        "--per-device-train-batch-size 1 --ranks 2",
        "--per-device-train-batch-size 1 --packing --max-length 128",
    ];
    assert_row_by_row(
        "llama",
        &[2, 100].map(|len| json!({ "input_ids": tokens(len), "labels": tokens(len) })),
        &layouts,
    );
    let t5_rows =
        [(40, 1), (3, 99)].map(|(source, target)| json!({ "input_ids": tokens(source), "labels": tokens(target) }));
    assert_row_by_row("t5", &t5_rows, &layouts);
}

#[test]
fn rows_that_do_not_divide_over_the_ranks_count_once() {
    for name in ["llama_tied", "t5_gated"] {
        assert_row_by_row(
            name,
            &rows_of(name)[..7],
            &["--ranks 3 --per-device-train-batch-size 1 --gradient-accumulation-steps 3"],
        );
        assert_row_by_row(name, &rows_of(name)[..1], &["--ranks 4", "--ranks 4 --stage 1"]);
    }
}

#[test]
fn an_epochs_short_last_step_stands_alone() {
    let rows = &rows_of("llama")[..10];
    let flags = "--no-shuffle --num-train-epochs 2 --learning-rate 0 --per-device-train-batch-size 1 --gradient-accumulation-steps 4";
    let trained = Trained::new(&case("llama"), &Data::new(rows).path(), flags);
    let (losses, norms): (Vec<f64>, Vec<f64>) = (rows.chunks(4).chain(rows.chunks(4)))
        .map(|rows| row_by_row("llama", rows))
        .map(|(loss, gradients)| (loss, gradients.values().map(|g| norm(g).powi(2)).sum::<f64>().sqrt()))
        .unzip();
    trained.assert_series(&losses, &norms, "3 steps an epoch");
}

#[test]
fn a_rank_or_a_step_may_have_no_targets() {
    for name in ["llama", "t5"] {
        let rows = rows_of(name);
        assert_row_by_row(
            name,
            &[without_targets(&rows[0]), rows[1].clone()],
            &["--ranks 2 --per-device-train-batch-size 1"],
        );

        let data = Data::new(&[without_targets(&rows[0]), without_targets(&rows[1]), rows[2].clone()]);
        let flags = "--ranks 2 --per-device-train-batch-size 1 --no-shuffle --max-steps 2 --weight-decay 0.1";
        let trained = Trained::new(&case(name), &data.path(), &format!("{flags} --save-steps 1"));
        assert!(trained.metrics[0]["loss"].is_null() && trained.exit.stderr.contains("step 1 made no update"));
        let (exit, first) = crate::resume::output::export(&trained.folder.path().join("checkpoint-1"), &[]);
        exit.success();
        assert_identical(&read_tensors(first.path().join("model.safetensors")), &start(name), name);
    }
}

#[test]
fn shuffling_clipping_and_schedules_do_not_depend_on_the_layout() {
    let flags = "--max-steps 20 --learning-rate 1e-3 --max-grad-norm 0.01 --lr-scheduler-type cosine --warmup-steps 4";
    for name in ["llama_tied", "t5"] {
        let train =
            |layout: String| Trained::new(&case(name), &case(name).join("train.jsonl"), &format!("{flags} {layout}"));
        let expected = train(layout(0, 1, false, false));
        for (stage, ranks) in [(0, 3), (1, 2), (2, 3), (3, 3)] {
            assert_same_run(&train(layout(stage, ranks, true, false)), &expected, &start(name), name);
        }
        let rates = expected.series("learning_rate");
        assert_eq!([rates[0], rates[2], rates[4]], [0.0, 5e-4, 1e-3]);
        assert_close(rates[12], 5e-4, 1e-12, "half way down the cosine");
    }
}

#[test]
fn dropout_is_the_same_under_recompute_and_on_any_layout() {
    for name in ["llama", "t5_gated", "gpt2", "bert_classify"] {
        let train =
            |flags: String| Trained::new(&case(name), &case(name).join("train.jsonl"), &format!("{RECIPE} {flags}"));
        let expected = train(format!("--dropout 0.5 {}", layout(0, 1, false, false)));
        assert_same_run(&train(format!("--dropout 0.5 {}", layout(3, 3, true, true))), &expected, &start(name), name);
        let recomputed = train(format!("--dropout 0.5 {}", layout(0, 1, false, true)));
        assert_eq!(recomputed.series("grad_norm"), expected.series("grad_norm"));
    }
}

#[test]
fn dropout_differs_between_samples_steps_and_seeds() {
    for name in ["llama", "t5_gated", "gpt2", "bert_classify"] {
        let row = rows_of(name).remove(0);
        let losses = |copies: usize, flags: &str| {
            let flags = format!("--learning-rate 0 --max-steps 2 {flags}");
            Trained::new(&case(name), &Data::new(&vec![row.clone(); copies]).path(), &flags).series("loss")
        };
        let (plain, dropped) = (losses(1, ""), losses(1, "--dropout 0.5"));
        assert_eq!(plain[0], plain[1], "no state carries over");
        for other in [plain[0], dropped[1], losses(2, "--dropout 0.5")[0], losses(1, "--dropout 0.5 --seed 1")[0]] {
            assert!((other - dropped[0]).abs() > 1e-4, "{name}: {other} and {}", dropped[0]);
        }
    }
}

/// PyTorch's masks cannot be reproduced, so this gradient is held to the loss's own slope.
#[test]
fn the_gradient_with_dropout_is_the_slope_of_the_loss() {
    for name in ["llama", "t5_gated", "gpt2", "bert_classify"] {
        let (data, flags) = (case(name).join("train.jsonl"), "--dropout 0.3");
        let (_, gradients) = first_gradients(&case(name), &data, flags);
        let length = gradients.values().map(|gradient| norm(gradient).powi(2)).sum::<f64>().sqrt();
        let loss_at = |offset: f64| {
            let model = case_with_config(name, &read_json(case(name).join("config.json")));
            let shift = |(name, start): (String, Tensor)| {
                let moved = (start + (&gradients[&name] * (offset / length)).unwrap()).unwrap();
                (name, moved)
            };
            let moved: Tensors = start(name).into_iter().map(shift).collect();
            candle_core::safetensors::save(&moved, model.path().join("model.safetensors")).unwrap();
            first_gradients(model.path(), &data, flags).0
        };
        assert_close((loss_at(4e-4) - loss_at(-4e-4)) / 8e-4, length, 1e-3, name);
    }
}

#[test]
fn only_matrices_decay() {
    // So large an epsilon leaves the gradient no effect.
    let flags = "--ranks 3 --max-steps 1 --learning-rate 1 --weight-decay 0.1 --adam-epsilon 1e30";
    for name in MAIN_CASES.into_iter().chain(["qwen2", "qwen3"]).chain(crate::families::CASES) {
        let exempt = read_json(case(name).join("expected.json"))["no_decay"].clone();
        let (trained, start) = (Trained::new(&case(name), &case(name).join("train.jsonl"), flags), start(name));
        for (tensor, after) in trained.weights() {
            let factor = if exempt.as_array().unwrap().contains(&json!(tensor)) { 1.0 } else { 0.9 };
            assert!(distance(&after, &(&start[&tensor] * factor).unwrap()) < 1e-6 * norm(&after), "{name}: {tensor}");
        }
    }
}

#[test]
fn frozen_tensors_keep_their_bits_and_change_no_other_gradient() {
    for (name, frozen) in
        [("llama", ["embed_tokens", "k_proj", "layers.1"]), ("t5_gated", ["shared", "wi_1", "encoder"])]
    {
        let flags = format!("{} --freeze {}", layout(3, 3, false, true), frozen.join(","));
        let mut expected = read_tensors(case(name).join("grads.safetensors"));
        for (_, gradient) in expected.iter_mut().filter(|(tensor, _)| frozen.iter().any(|part| tensor.contains(part))) {
            *gradient = gradient.zeros_like().unwrap();
        }
        assert_gradients(&first_gradients(&case(name), &case(name).join("train.jsonl"), &flags).1, &expected, name);
    }
}

pub fn eval_loss(model: &Path, data: &Path, flags: &str) -> f64 {
    let flags = format!("--max-steps 1 --learning-rate 0 --eval-data {} {flags}", data.display());
    Trained::new(model, data, &flags).series("eval_loss")[0]
}

#[test]
fn evaluation_counts_each_sample_once_with_dropout_off() {
    for name in ["llama", "t5", "gpt2", "bert_pretraining"] {
        let data = Data::new(&rows_of(name)[..21]);
        let (expected, _) = first_gradients(&case(name), &data.path(), "--per-device-train-batch-size 21");
        for ranks in [1, 2, 4] {
            let flags = format!("--ranks {ranks} --per-device-train-batch-size 5 --dropout 0.5");
            assert_close(eval_loss(&case(name), &data.path(), &flags), expected, 1e-6, &flags);
        }
    }
}

#[test]
fn evaluating_does_not_disturb_training() {
    let data = case("t5").join("train.jsonl");
    let flags = format!("{} --eval-data {} --eval-steps 3 --eval-on-start", layout(3, 2, true, false), data.display());
    check_model("t5", &case("t5"), &flags);
    let losses = Trained::new(&case("t5"), &data, &format!("{RECIPE} {flags}")).series("eval_loss");
    assert_eq!((1..=8).filter(|step| losses[step - 1].is_finite()).collect::<Vec<_>>(), [3, 6, 8]);
}

#[test]
fn the_output_is_the_trained_model_and_stays_tied() {
    for name in MAIN_CASES {
        let data = case(name).join("train.jsonl");
        let flags = format!("{RECIPE} {} --eval-data {}", layout(3, 4, false, true), data.display());
        let trained = Trained::new(&case(name), &data, &flags);
        assert_close(eval_loss(trained.folder.path(), &data, ""), trained.series("eval_loss")[7], 1e-6, name);
        assert_eq!(trained.weights().contains_key("lm_head.weight"), matches!(name, "llama" | "t5_gated"));
    }
}

#[test]
fn bf16_weights_train_in_f32_on_the_cpu() {
    let rounded = |dtype| {
        let model = case_with_config("llama", &read_json(case("llama").join("config.json")));
        let round =
            |(name, tensor): (String, Tensor)| (name, tensor.to_dtype(DType::BF16).unwrap().to_dtype(dtype).unwrap());
        let weights: Tensors = start("llama").into_iter().map(round).collect();
        candle_core::safetensors::save(&weights, model.path().join("model.safetensors")).unwrap();
        Trained::new(model.path(), &case("llama").join("train.jsonl"), "--ranks 3 --max-steps 3 --dtype bf16")
    };
    let (narrow, wide) = (rounded(DType::BF16), rounded(DType::F32));
    assert_eq!(narrow.series("loss"), wide.series("loss"));
    assert!(narrow.exit.stderr.contains("computes in f32"), "{}", narrow.exit.stderr);
}

#[test]
fn random_weights_depend_on_the_seed_alone() {
    for name in ["llama", "t5_gated"] {
        let model = TempDir::new().unwrap();
        fs::write(model.path().join("config.json"), fs::read(case(name).join("config.json")).unwrap()).unwrap();
        let saved = |flags: &str| {
            let trained = Trained::new(
                model.path(),
                &case(name).join("train.jsonl"),
                &format!("--from-scratch --max-steps 2 {flags}"),
            );
            assert_same_names(&trained.weights(), &start(name), name);
            fs::read(trained.folder.path().join("model.safetensors")).unwrap()
        };
        assert!(saved("--learning-rate 0 --stage 0") == saved("--learning-rate 0 --ranks 3"));
        assert!(saved("--learning-rate 0") != saved("--learning-rate 0 --seed 1"));
        assert!(saved("--dropout 0.1 --ranks 2") == saved("--dropout 0.1 --ranks 2"));
    }
}

#[test]
fn weights_load_from_indexed_parts_and_from_pytorch_files() {
    let model = case_with_config("llama_tied", &read_json(case("llama_tied").join("config.json")));
    save_in_parts(start("llama_tied"), model.path());
    check_model("llama_tied", model.path(), &layout(3, 4, false, false));

    check_model("llama_tied", Path::new("tests/fixtures/pytorch_single"), &layout(3, 3, false, false));
    check_model("t5", Path::new("tests/fixtures/pytorch_indexed"), &layout(2, 2, false, false));
}

#[test]
fn broken_weights_are_not_saved() {
    let (case, output) = (case("llama"), TempDir::new().unwrap());
    let flags = "--ranks 2 --max-steps 6 --learning-rate 1e30";
    let exit = run(&mut train_command(&case, &case.join("train.jsonl"), output.path(), flags));
    assert!(exit.code == Some(1) && exit.stderr.contains("gradient was not finite"), "{}", exit.stderr);
    assert_eq!(names_in(output.path()), [".candle-zero", "metrics.jsonl", "report.html", "runs"]);
}

#[test]
fn layer_types_say_which_layers_have_a_window() {
    let loss = |key: &str, value: Value| {
        let mut config = read_json(case("mistral").join("config.json"));
        config[key] = value;
        eval_loss(case_with_config("mistral", &config).path(), &case("mistral").join("train.jsonl"), "")
    };
    let (full, sliding) = ("full_attention", "sliding_attention");
    assert_eq!(loss("layer_types", json!([full, full])), loss("sliding_window", Value::Null));
    assert_eq!(loss("layer_types", json!([sliding, sliding])), loss("sliding_window", json!(5)));
}

/// Its padding token is its end token, and its template writes the start token that the tokenizer would add.
#[test]
fn four_chats_are_learnt_by_heart_and_generation_stops() {
    let words =
        ["<unk>", "</s>", "<s>", "user", "assistant", "red", "green", "blue", "cold", "apple", "grass", "sky", "ice"];
    let mut config = read_json(case("llama").join("config.json"));
    config["pad_token_id"] = json!(1);
    let model = case_with_config("llama", &config);
    let special = |id: usize| json!({ "id": id, "content": words[id], "special": true, "single_word": false, "lstrip": false, "rstrip": false, "normalized": false });
    let (start, text) =
        (json!({ "SpecialToken": { "id": "<s>", "type_id": 0 } }), json!({ "Sequence": { "id": "A", "type_id": 0 } }));
    let tokenizer = json!({
        "added_tokens": [special(1), special(2)],
        "pre_tokenizer": { "type": "WhitespaceSplit" },
        "post_processor": {
            "type": "TemplateProcessing", "single": [start, text], "pair": [start, text],
            "special_tokens": { "<s>": { "id": "<s>", "ids": [2], "tokens": ["<s>"] } },
        },
        "model": { "type": "WordLevel", "unk_token": "<unk>", "vocab": words.into_iter().zip(0..).collect::<Value>() },
    });
    let template = "<s>{% for m in messages %} {{ m.role }} {{ m.content }}</s>{% endfor %}{% if add_generation_prompt %} assistant{% endif %}";
    let settings = json!({ "bos_token": "<s>", "eos_token": "</s>", "pad_token": "</s>", "chat_template": template });
    fs::write(model.path().join("tokenizer.json"), tokenizer.to_string()).unwrap();
    fs::write(model.path().join("tokenizer_config.json"), settings.to_string()).unwrap();

    let chats = [("apple", "red"), ("grass", "green green"), ("sky", "blue sky"), ("ice", "cold blue ice")];
    let rows = chats.map(|(question, answer)| {
        json!({ "messages": [{ "role": "user", "content": question }, { "role": "assistant", "content": answer }] })
    });
    let flags = "--ranks 2 --max-steps 80 --learning-rate 1e-2 --gradient_checkpointing True";
    let trained = Trained::new(model.path(), &Data::new(&rows).path(), flags);
    for (question, answer) in chats {
        let exit = run(command()
            .args(["generate", "--device", "cpu", "--prompt", question, "--model"])
            .arg(trained.folder.path()));
        assert_eq!(exit.success().stdout.trim(), answer);
    }
}
