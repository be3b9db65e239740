//! BERT's relatives, the heads for tokens and for numbers, and mT5.

use serde_json::json;

use crate::families::config_with;
use crate::offload;
use crate::reference::{check, check_model, layout};
use crate::support::*;
use crate::training::{Data, eval_loss, rows_of};

pub const CASES: [&str; 5] = ["roberta_classify", "modernbert_classify", "bert_tokens", "bert_regression", "mt5"];

#[test]
fn each_follows_pytorch_at_every_stage_and_with_offload_and_recompute() {
    let disk = offload::disk();
    for (index, name) in (0..).zip(CASES) {
        check(name, &layout(0, 1, false, false));
        check(name, &format!("{} {}", layout(3, 3, true, true), offload::flags("nvme", "nvme", &disk)));
        let model = case_with_config(name, &read_json(case(name).join("config.v5.json")));
        check_model(name, model.path(), &format!("{} --tile-tokens 29", layout(1 + index % 2, 2, false, false)));
    }
}

#[test]
fn ranks_share_their_tokens_unless_a_head_takes_their_mean() {
    let flags = format!("{} --partition-activations", layout(3, 2, false, false));
    for name in CASES {
        match name {
            "modernbert_classify" => {
                crate::bad_input::assert_refused(&case(name), &case(name).join("train.jsonl"), &flags, &["mean"])
            }
            _ => check(name, &flags),
        }
    }
}

/// XLM-R is RoBERTa under another name.
#[test]
fn xlm_r_follows_robertas_run() {
    let keys = json!({ "model_type": "xlm-roberta", "architectures": ["XLMRobertaForSequenceClassification"] });
    let model = case_with_config("roberta_classify", &config_with("roberta_classify", keys));
    check_model("roberta_classify", model.path(), &layout(3, 2, false, false));
}

#[test]
fn a_pretrained_encoder_gets_a_head_for_tokens_or_numbers_also_with_an_adapter() {
    for (name, task, class) in [
        ("bert_tokens", "token-classification", "BertForTokenClassification"),
        ("bert_regression", "regression", "BertForSequenceClassification"),
    ] {
        let data = Data::new(&rows_of(name));
        let labels = if task == "regression" { "" } else { "--labels O,B-A,I-A,B-B" };
        for lora in ["", "--lora-r 2"] {
            let flags =
                format!("--task {task} {labels} {lora} --max-steps 2 --ranks 2 --eval-data {}", data.path().display());
            let trained = Trained::new(&case("bert_pretraining"), &data.path(), &flags);
            assert_close(
                eval_loss(trained.folder.path(), &data.path(), ""),
                trained.series("eval_loss")[1],
                1e-6,
                &flags,
            );
            if lora.is_empty() {
                assert_eq!(read_json(trained.folder.path().join("config.json"))["architectures"], json!([class]));
            }
        }
    }
}

#[cfg(feature = "cuda")]
mod gpu {
    use super::*;

    #[test]
    fn each_follows_pytorch_in_f32() {
        CASES.iter().for_each(|name| check(name, &format!("--device cuda --dtype f32 {}", layout(3, 1, true, true))));
    }
}

#[test]
fn other_classes_or_another_task_give_a_classifier_a_new_head() {
    for (rows, flags, outputs) in
        [("bert_tokens", "--labels a,b,c,d,e", 5), ("bert_regression", "--task regression", 1)]
    {
        let trained =
            Trained::new(&case("bert_tokens"), &case(rows).join("train.jsonl"), &format!("{flags} --max-steps 1"));
        assert_eq!(trained.weights()["classifier.bias"].dims(), [outputs]);
        assert!(trained.exit.stderr.contains("start anew"), "{}", trained.exit.stderr);
    }
}
