//! Every layout follows PyTorch's unsharded run (`tests/reference`).

use std::path::Path;

use crate::support::*;

pub const MAIN_CASES: [&str; 4] = ["llama", "llama_tied", "t5", "t5_gated"];
/// Families and settings that change a part of LLaMA's layer.
pub const LLAMA_LINE: [&str; 5] = ["smollm3", "olmo3", "granite", "glm4", "qwen2_yarn"];

/// The reference's recipe, but for the layout.
pub const RECIPE: &str =
    "--no-shuffle --num-train-epochs 2 --learning-rate 1e-3 --weight-decay 0.01 --lr-scheduler-type constant";

/// Flags that spread the reference's 12 rows a step over `ranks` ranks.
pub fn layout(stage: u8, ranks: usize, accumulate: bool, recompute: bool) -> String {
    let accumulation = match (accumulate, ranks) {
        (false, _) => 1,
        (true, 3) => 2,
        (true, _) => 3,
    };
    let (rows, recompute) = (12 / ranks / accumulation, if recompute { "--gradient-checkpointing" } else { "" });
    format!(
        "--stage {stage} --ranks {ranks} --per-device-train-batch-size {rows} --gradient-accumulation-steps {accumulation} {recompute}"
    )
}

/// Checks the gradients, losses, norms and final weights of case `name` under `flags`.
pub fn check(name: &str, flags: &str) {
    check_model(name, &case(name), flags);
}

/// The same, with the model read from another folder.
pub fn check_model(name: &str, model: &Path, flags: &str) {
    let (case, what, flags) = (case(name), format!("{name} {flags}"), &format!("{flags} {}", flags_of(name)));
    let data = case.join("train.jsonl");
    let tensors = |file: &str| read_tensors(case.join(format!("{file}.safetensors")));
    let (mut gradients, expected) = (first_gradients_from(&tensors("model"), model, &data, flags).1, tensors("grads"));
    // Buffers and a vision tower are carried over as they were.
    gradients.retain(|name, moved| expected.contains_key(name) || norm(moved) > 0.0);
    assert_gradients(&gradients, &expected, &what);
    assert_follows(name, &Trained::new(model, &data, &format!("{RECIPE} {flags}")), &what);
}

/// Checks the losses, norms and final weights of a run of case `name` with the reference's recipe.
#[track_caller]
pub fn assert_follows(name: &str, trained: &Trained, what: &str) {
    let expected = read_json(case(name).join("expected.json"));
    let tensors = |file: &str| read_tensors(case(name).join(format!("{file}.safetensors")));
    let series = |key: &str| serde_json::from_value::<Vec<f64>>(expected[key].clone()).unwrap();
    trained.assert_series(&series("losses"), &series("grad_norms"), what);
    // A key's bias has a true gradient of 0, and Adam magnifies the rounding that is left.
    let (mut actual, mut last) = (trained.weights(), tensors("final"));
    for name in expected["noise_floor"]["skip_in_final"].as_array().unwrap() {
        actual.remove(name.as_str().unwrap()).and(last.remove(name.as_str().unwrap())).unwrap();
    }
    let start = tensors("model");
    for (name, carried) in start.iter().filter(|(name, _)| name.contains("vis")) {
        assert_eq!(distance(&actual.remove(name).unwrap(), carried), 0.0, "{what}: {name}");
    }
    assert_weights(&actual, &last, &start, what);
}

/// The two forms of a family take turns, so that each meets every stage and number of ranks, with and without
/// accumulation and recompute.
fn check_every_layout(forms: [&str; 2]) {
    for (stage, ranks) in (0..=3).flat_map(|stage| (1..=4).map(move |ranks| (stage, ranks))) {
        for (accumulate, recompute) in [(false, false), (false, true), (true, false), (true, true)] {
            let turn = usize::from(stage) + ranks + usize::from(accumulate != recompute);
            check(forms[turn % 2], &layout(stage, ranks, accumulate, recompute));
        }
    }
}

#[test]
fn llama_on_every_layout() {
    check_every_layout(["llama", "llama_tied"]);
}

#[test]
fn t5_on_every_layout() {
    check_every_layout(["t5", "t5_gated"]);
}

#[test]
fn the_tuned_decoder_is_also_mistral_and_qwen() {
    for name in ["mistral", "qwen2", "qwen3"] {
        check(name, &layout(0, 1, false, false));
        check(name, &format!("{} --implementation tuned", layout(3, 3, true, true)));
    }
}

#[test]
fn the_families_in_llamas_line_follow_pytorch() {
    for name in LLAMA_LINE {
        check(name, &layout(0, 1, false, false));
        check(name, &layout(3, 3, true, true));
        check(name, &format!("{} --partition-activations --tile-tokens 5 --keep-attention", layout(2, 2, true, false)));
    }
}

#[test]
fn configs_as_transformers_5_writes_them() {
    for name in MAIN_CASES.into_iter().chain(["mistral", "qwen2", "qwen3"]).chain(LLAMA_LINE) {
        let model = case_with_config(name, &read_json(case(name).join("config.v5.json")));
        check_model(name, model.path(), &layout(3, 2, false, false));
    }
}

#[test]
fn any_prefetch_window_gives_the_same_result() {
    for prefetch in [0, 2, 100] {
        check("t5_gated", &format!("{} --prefetch {prefetch}", layout(3, 3, true, true)));
    }
}
