//! Settings and rows that an objective cannot take.

use serde_json::json;

use super::folder;
use crate::bad_input::assert_refused;
use crate::support::*;
use crate::training::Data;

#[test]
fn a_setting_that_would_do_nothing_is_refused() {
    for (name, flags, words) in [
        ("distill", "--beta 0.2", &["--beta", "sft"][..]),
        ("dpo", "--objective dpo --num-generations 4", &["--num-generations", "grpo"]),
        ("dpo", "--objective dpo --loss-type dapo", &["sigmoid, hinge or ipo"]),
        ("dpo", "--objective dpo --beta 0", &["--beta", "above 0"]),
        ("dpo", "--objective orpo --precompute-ref-log-probs", &["--precompute-ref-log-probs"]),
        ("dpo", "--objective dpo --packing --max-length 32", &["--packing", "dpo"]),
        ("distill", "--objective distill", &["--teacher-model"]),
        (
            "distill",
            "--objective distill --teacher-model tests/reference/cases/t5",
            &["--teacher-model", "decoder-only"],
        ),
        ("grpo", "--objective grpo --reward-funcs exact", &["--reward-funcs", "their own"]),
        ("grpo", "--objective grpo --per-device-train-batch-size 5", &["15", "multiple of the 4"]),
        ("reward", "", &["--objective reward"]),
    ] {
        assert_refused(&folder(name), &folder(name).join("train.jsonl"), flags, words);
    }
    assert_refused(&case("t5"), &folder("dpo").join("train.jsonl"), "--objective dpo", &["decoder-only"]);
}

#[test]
fn rows_that_do_not_suit_the_objective_are_named() {
    let (pair, prompt) = (json!({ "prompt": "w8", "chosen": " w9", "rejected": " w10" }), json!({ "prompt": "w8" }));
    let stored = |rewards| json!({ "prompt": "w8", "completions": [" w9", " w10"], "rewards": rewards });
    for (rows, flags, words) in [
        (vec![pair.clone()], "", &["--objective"][..]),
        (vec![json!({ "prompt": "w8", "completion": " w9" })], "--objective dpo", &["`chosen` and `rejected`"]),
        (vec![pair, json!({ "prompt": "w8", "chosen": " w9" })], "--objective dpo", &["line 2", "rejected"]),
        (
            vec![json!({ "prompt": "w8", "completion": " w9", "label": "maybe" })],
            "--objective kto",
            &["line 1", "`label`"],
        ),
        (vec![stored(json!([1, 0])), stored(json!([1]))], "--objective grpo", &["line 2", "1 `rewards`"]),
        (vec![stored(json!([1, "high"]))], "--objective grpo", &["line 1", "numbers"]),
        (vec![prompt.clone()], "--objective grpo", &["--reward-funcs"]),
        (
            vec![json!({ "prompt": "w8", "chosen": " w9", "rejected": " w10", "margin": 1 })],
            "--objective dpo",
            &["`margin`"],
        ),
        (
            vec![json!({ "question": "w8", "choices": ["w9"] })],
            "--objective grpo --reward-funcs length:3",
            &["`choices`"],
        ),
        (
            vec![json!({ "prompt": "w8", "input": "w9" })],
            "--objective grpo --reward-funcs exact:input",
            &["its answer away"],
        ),
        (
            vec![json!({ "prompt": [{ "role": "user", "content": "w8" }, { "role": "assistant", "content": "w9" }] })],
            "--objective grpo --reward-funcs length:3",
            &["cannot be continued"],
        ),
        (vec![prompt.clone()], "--objective grpo --reward-funcs exact", &["`answer`", "exact:COLUMN"]),
        (vec![prompt.clone()], "--objective grpo --reward-funcs program:./missing", &["./missing", "not a file"]),
        (vec![prompt], "--objective grpo --reward-funcs model:tests/reference/objectives/dpo", &["no reward model"]),
    ] {
        assert_refused(&folder("dpo"), &Data::new(&rows).path(), flags, words);
    }
}
