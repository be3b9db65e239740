//! Preferences, distillation and GRPO follow TRL's runs (`tests/reference/objectives`) on any layout.

mod refusals;
mod sampled;

use std::fs;
use std::path::{Path, PathBuf};

use serde_json::{Value, json};
use tempfile::TempDir;

use crate::offload;
use crate::reference::{RECIPE, layout};
use crate::resume::output::{Output, assert_same_run, cut_back};
use crate::support::*;
use crate::training::Data;

const CASES: [&str; 9] = ["dpo", "dpo_chat", "dpo_lora", "kto", "orpo", "reward", "distill", "grpo", "grpo_kl"];

fn folder(name: &str) -> PathBuf {
    Path::new("tests/reference/objectives").join(name)
}

/// With the case's recipe and objective.
fn output(name: &str, flags: &str) -> Output {
    let (model, expected) = (folder(name), read_json(folder(name).join("expected.json")));
    let adapter = if model.join("adapter").exists() { "--adapter CASE/adapter" } else { "" };
    let own = format!("{} {adapter}", expected["flags"].as_str().unwrap()).replace("CASE", model.to_str().unwrap());
    let flags = format!("{RECIPE} --num-train-epochs {} {own} {flags}", expected["epochs"]);
    Output { folder: TempDir::new().unwrap(), data: model.join("train.jsonl"), model, flags }
}

#[track_caller]
fn assert_follows(name: &str, trained: &Trained, what: &str) {
    let (expected, what) = (read_json(folder(name).join("expected.json")), format!("{name} {what}"));
    let number = |key: &str| expected[key].as_f64().unwrap_or(0.0);
    let compare = |field: &str, wanted: &Value, allowed: &dyn Fn(f64) -> f64| {
        let (actual, wanted) = (trained.series(field), serde_json::from_value::<Vec<f64>>(wanted.clone()).unwrap());
        assert_eq!(actual.len(), wanted.len(), "{what}: steps");
        // Before DPO's first update all pairs are ties.
        let ties = usize::from(name.starts_with("dpo") && field == "rewards/accuracies");
        let is_near = actual
            .iter()
            .zip(&wanted)
            .skip(ties)
            .all(|(actual, wanted)| (actual - wanted).abs() <= allowed(wanted.abs()));
        assert!(is_near, "{what}: {field} is {actual:?}, expected {wanted:?}");
    };
    compare("loss", &expected["losses"], &|size| number("loss_rtol") * size + number("loss_atol"));
    compare("grad_norm", &expected["grad_norms"], &|size| number("grad_norm_rtol") * size);
    for (field, wanted) in expected["metrics"].as_object().unwrap() {
        compare(field, wanted, &|size| 1e-4 * size.max(1.0));
    }
    let start = if name == "dpo_lora" { "adapter/adapter_model.safetensors" } else { "model.safetensors" };
    let [start, last] = [start, "final.safetensors"].map(|file| read_tensors(folder(name).join(file)));
    assert_weights(&trained.weights(), &last, &start, &what);
}

fn check(name: &str, flags: &str) {
    assert_follows(name, &output(name, flags).finish(""), flags);
}

#[test]
fn each_follows_trl_unsharded() {
    CASES.into_iter().for_each(|name| check(name, &layout(0, 1, false, false)));
}

#[test]
fn each_follows_trl_at_stage_3_on_3_ranks_with_accumulation_and_recompute() {
    CASES.into_iter().for_each(|name| check(name, &layout(3, 3, true, true)));
}

#[test]
#[cfg_attr(not(target_os = "linux"), ignore = "needs Linux")]
fn each_follows_trl_at_stages_1_and_2_and_on_disk_in_tiles() {
    let disk = offload::disk();
    for (index, name) in CASES.into_iter().enumerate() {
        check(name, &layout(1 + index as u8 % 2, 2 + 2 * (index / 5), index % 3 == 0, false));
        check(
            name,
            &format!("{} {} --tile-tokens 29", layout(3, 1, true, true), offload::flags("nvme", "nvme", &disk)),
        );
    }
}

#[test]
fn a_precomputed_reference_and_a_planned_layout_change_nothing() {
    for name in ["dpo", "dpo_chat", "kto", "grpo_kl"] {
        check(name, &format!("{} --precompute-ref-log-probs", layout(3, 2, true, false)));
    }
    CASES
        .into_iter()
        .for_each(|name| check(name, "--ranks 2 --per-device-train-batch-size 6 --auto --memory-limit 1GiB"));
}

#[cfg(feature = "stock")]
#[test]
fn a_stock_model_follows_trl_without_sharing_prompts() {
    for name in ["dpo", "kto", "grpo_kl"] {
        check(name, &format!("{} --implementation stock", layout(3, 2, false, false)));
    }
}

#[test]
fn under_new_adapters_the_base_gives_what_a_second_model_gives() {
    for name in ["dpo", "kto", "grpo_kl"] {
        let flags =
            format!("{} --lora-r 4 --lora-target-modules all-linear --learning-rate 1e-2", layout(3, 2, true, true));
        let [base, second] = ["", "--precompute-ref-log-probs"].map(|how| output(name, &flags).finish(how));
        base.assert_series(&second.series("loss"), &second.series("grad_norm"), name);
        let gain = base.series(if name == "grpo_kl" { "kl" } else { "rewards/chosen" });
        assert!(gain[0].abs() < 1e-6 && gain[7].abs() > 1e-3, "{name}: {gain:?}");
    }
}

/// The reference is the model before step 1, also after a resume.
#[test]
fn each_resumes_exactly_and_on_another_layout() {
    for name in CASES {
        let evaluation = format!("--eval-data {} --eval-steps 3", folder(name).join("train.jsonl").display());
        let output = output(name, &format!("{} --save-steps 5 --resume {evaluation}", layout(3, 2, true, false)));
        output.train("").success();
        let unbroken = output.copy().finish("");
        cut_back(&output, 5);
        let elsewhere = output.copy().finish(&layout(1, 3, false, false));
        assert_follows(name, &elsewhere, "resumed");
        assert_close(
            elsewhere.series("eval_loss")[7],
            unbroken.series("eval_loss")[7],
            if name.contains("grpo") { 1e-3 } else { 1e-4 },
            name,
        );
        assert_same_run(&output.finish(""), &unbroken, name);
    }
}

#[test]
fn an_evaluation_of_a_steps_rows_is_that_steps_loss() {
    for name in CASES {
        let rows = read_lines(folder(name).join("train.jsonl"));
        let each = if name.contains("grpo") { 3 } else { 12 };
        let second = Data::new(&rows[each..2 * each]);
        let flags = format!(
            "{} --max-steps 2 --eval-steps 1 --eval-data {}",
            layout(3, 3, true, false),
            second.path().display()
        );
        let trained = output(name, &flags).finish("");
        let named = trained.metrics[0]
            .as_object()
            .unwrap()
            .iter()
            .filter_map(|(key, own)| Some((key.strip_prefix("eval_")?, own)));
        let both = Vec::from_iter(
            named.filter_map(|(key, own)| Some((key, own.as_f64()?, trained.metrics[1][key].as_f64()?))),
        );
        assert!(both.len() >= if name == "distill" { 1 } else { 4 }, "{name}: {both:?}");
        assert!(both.iter().all(|(_, own, next)| (own - next).abs() < 1e-5 * next.abs().max(1.0)), "{name}: {both:?}");
        let report = fs::read_to_string(trained.folder.path().join("report.html")).unwrap();
        assert_eq!(
            report.contains("Margin of the") || report.contains("Tokens of a completion"),
            name != "distill",
            "{name}"
        );
    }
}

#[test]
fn in_fp8_what_is_shared_does_not_depend_on_the_layout() {
    for name in ["dpo", "kto", "grpo"] {
        let norm = |layout: String| output(name, &layout).finish("--fp8 --max-steps 1").series("grad_norm")[0];
        assert_close(norm(layout(3, 3, true, false)), norm(layout(0, 1, false, false)), 2e-5, name);
    }
}

#[test]
fn the_turns_that_a_pair_shares_are_only_read_in_any_form() {
    let turn = |role: &str, content: &str| json!({ "role": role, "content": content });
    let shared = [turn("user", "w8"), turn("assistant", "w9"), turn("user", "w12")];
    let [chosen, rejected] = ["w10", "w11"].map(|own| turn("assistant", own));
    let whole = |last: &Value| [&shared[..], std::slice::from_ref(last)].concat();
    let learned = |rows: &[Value]| {
        let (data, flags) = (Data::new(rows), "--objective kto --dry-run --output-dir unused".split(' '));
        let shown = run(command()
            .arg("train")
            .args(flags)
            .arg("--model")
            .arg(folder("dpo_chat"))
            .arg("--data")
            .arg(data.path()));
        let shown = shown.success().stdout;
        Vec::from_iter(shown.lines().filter(|line| line.contains("w8")).map(str::to_owned))
    };
    let expected = learned(&[json!({ "prompt": shared, "chosen": [chosen], "rejected": [rejected] })]);
    assert!(expected.len() == 1 && expected[0].matches('⟦').count() == 1, "{expected:?}");
    for rows in [
        vec![json!({ "prompt": "w8", "chosen": whole(&chosen), "rejected": whole(&rejected) })],
        vec![json!({ "conversations": shared, "chosen": chosen, "rejected": rejected })],
        vec![
            json!({ "messages": whole(&chosen), "label": true }),
            json!({ "messages": whole(&rejected), "label": false }),
        ],
    ] {
        assert_eq!(learned(&rows), expected, "{rows:?}");
    }
}

#[test]
fn pairs_give_one_result_in_each_of_their_forms() {
    let rows = read_lines(folder("dpo").join("train.jsonl"));
    let with_data = |name: &str, data: &Path| {
        Output { data: data.to_owned(), ..output(name, &layout(0, 1, false, false)) }.finish("")
    };
    let (folder, text) = (TempDir::new().unwrap(), |row: &Value, key: &str| row[key].as_str().unwrap().to_owned());
    let lines = rows
        .iter()
        .map(|row| format!("\"{}\";{};\"{}\"\r\n", text(row, "rejected"), text(row, "prompt"), text(row, "chosen")));
    fs::write(
        folder.path().join("pairs.csv"),
        format!("\u{feff}Rejected;Question;CHOSEN\r\n\r\n{}", lines.collect::<String>()),
    )
    .unwrap();
    assert_follows("dpo", &with_data("dpo", &folder.path().join("pairs.csv")), "from a spreadsheet");

    let unpaired = |row: &Value| {
        [("chosen", "yes"), ("rejected", "0")]
            .map(|(side, label)| json!({ "prompt": row["prompt"], "completion": row[side], "label": label }))
    };
    let [pairs, singles] =
        [rows.clone(), rows.iter().flat_map(unpaired).collect()].map(|rows| with_data("kto", &Data::new(&rows).path()));
    assert_same_run(&pairs, &singles, "KTO on pairs");
}

/// What a prompt's answers share is computed once, which no family may notice.
#[test]
fn every_family_gives_one_result_with_and_without_shared_prompts() {
    for name in crate::reference::LLAMA_LINE.into_iter().chain(crate::decoders::families()).chain(["gpt2", "rwkv"]) {
        let model = sampled::with_tokenizer(name);
        let flags = format!("{RECIPE} --max-steps 2 --objective grpo --beta 0.1 --temperature 0.8");
        let words = |count: usize, seed: usize| {
            String::from_iter((0..count).map(|at| format!(" w{}", 8 + (seed * 7 + at * at) % 40)))
        };
        let row = |row| json!({ "prompt": words(9 + row * 4, row).trim(), "completions": [words(3, 1), words(12, row), words(7, 3)], "rewards": [1, 0, row] });
        let data = Data::new(&Vec::from_iter((0..4).map(row)));
        let [shared, apart] = [
            "--ranks 1 --per-device-train-batch-size 6 --gradient-checkpointing",
            "--ranks 2 --per-device-train-batch-size 1 --gradient-accumulation-steps 3",
        ]
        .map(|layout| Trained::new(model.path(), &data.path(), &format!("{flags} {layout}")));
        for (field, tolerance) in [("grad_norm", 5e-5), ("loss", 1e-4)] {
            shared
                .series(field)
                .into_iter()
                .zip(apart.series(field))
                .for_each(|(one, other)| assert_close(one, other, tolerance, name));
        }
    }
}

#[test]
fn plan_counts_the_reference_unless_it_takes_no_memory() {
    let weights = |flags: &str| {
        let mut plan = command();
        plan.args(["plan", "--device", "cpu", "--json", "--objective", "dpo", "--model"]).arg(folder("dpo"));
        plan.arg("--data").arg(folder("dpo").join("train.jsonl")).args(flags.split_whitespace());
        run(&mut plan).success().json()["state_bytes"]["weights"]["device"].as_u64().unwrap()
    };
    assert_eq!(weights(""), 2 * weights("--precompute-ref-log-probs"));
    assert_eq!(weights("--lora-r 2"), weights("--lora-r 2 --precompute-ref-log-probs"));
}

#[cfg(feature = "cuda")]
mod gpu {
    use super::*;

    #[test]
    fn each_follows_trl_in_f32() {
        CASES
            .into_iter()
            .for_each(|name| check(name, &format!("--device cuda --dtype f32 {}", layout(3, 1, true, true))));
    }

    #[test]
    fn two_ranks_follow_trl_in_f32() {
        for name in ["dpo", "distill", "grpo_kl"] {
            check(name, &format!("--device cuda --dtype f32 {}", layout(3, 2, false, false)));
        }
    }

    #[test]
    fn sixteen_bits_stay_near_trl() {
        for (name, dtype) in CASES.into_iter().zip(["bf16", "f16"].into_iter().cycle()) {
            let flags =
                format!("--device cuda --dtype {dtype} --loss-scale 64 --max-steps 1 {}", layout(3, 1, false, false));
            let expected = read_json(folder(name).join("expected.json"))["grad_norms"][0].as_f64().unwrap();
            assert_close(output(name, &flags).finish("").series("grad_norm")[0], expected, 0.03, name);
        }
    }
}
