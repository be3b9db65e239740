//! candle-transformers' own models follow PyTorch, through `--implementation stock`.

use serde_json::{Value, json};

use crate::reference::{RECIPE, assert_follows, check, check_model, layout};
use crate::support::*;

/// Each reference case, with the module of candle-transformers that runs it.
pub const CASES: [(&str, &str); 11] = [
    ("llama", "llama"),
    ("llama_tied", "llama"),
    ("mistral", "mistral"),
    ("qwen2", "qwen2"),
    ("qwen3", "qwen3"),
    ("qwen3_moe", "qwen3_moe"),
    ("phi3", "phi3"),
    ("gemma2", "gemma2"),
    ("gemma3_text", "gemma3"),
    ("t5", "t5"),
    ("t5_gated", "t5"),
];

fn stock(layout: String) -> String {
    format!("{layout} --implementation stock")
}

#[test]
fn every_family_at_stage_3_on_3_ranks_with_recompute() {
    for (name, _) in CASES {
        check(name, &stock(layout(3, 3, true, true)));
    }
}

#[test]
fn every_family_unsharded_as_transformers_5_configures_it() {
    for (name, _) in CASES {
        let model = case_with_config(name, &read_json(case(name).join("config.v5.json")));
        check_model(name, model.path(), &stock(layout(0, 1, false, false)));
    }
}

#[cfg(feature = "cuda")]
#[test]
fn every_family_on_the_gpu() {
    for (name, _) in CASES {
        check(name, &format!("--device cuda --dtype f32 {}", stock(layout(3, 1, true, true))));
    }
}

#[test]
fn llama_and_t5_at_every_stage() {
    for (name, stage, ranks) in [("llama", 1, 2), ("llama_tied", 2, 4), ("t5", 2, 2), ("t5_gated", 3, 4)] {
        check(name, &stock(layout(stage, ranks, true, false)));
    }
}

/// The last release ran these families as stock models unless it was told otherwise.
#[test]
fn a_stock_run_goes_on_as_a_tuned_one() {
    for name in ["gemma2", "gemma3_text", "phi3", "qwen3_moe"] {
        let (model, data, flags) =
            (case(name), case(name).join("train.jsonl"), format!("{RECIPE} {}", layout(3, 2, false, false)));
        let Trained { folder, .. } =
            Trained::new(&model, &data, &stock(format!("{flags} --max-steps 3 --save-steps 3")));
        let exit = run(&mut train_command(&model, &data, folder.path(), &format!("{flags} --resume"))).success();
        assert_follows(name, &Trained::of(folder, exit), name);
    }
}

#[test]
fn the_text_model_of_a_multimodal_checkpoint_trains_under_its_own_names() {
    for (name, whole, body, head) in [
        ("gemma3_text", "gemma3", "model.language_model.", "lm_head."),
        ("mistral", "mistral3", "language_model.model.", "language_model.lm_head."),
    ] {
        let nested = |file: &str| -> Tensors {
            let rename = |own: String| {
                own.strip_prefix("model.").map_or(own.replace("lm_head.", head), |rest| format!("{body}{rest}"))
            };
            read_tensors(case(name).join(file)).into_iter().map(|(own, tensor)| (rename(own), tensor)).collect()
        };
        let text = read_json(case(name).join("config.json"));
        let model = case_with_config(name, &json!({ "model_type": whole, "text_config": text }));
        crate::families::save(&nested("model.safetensors"), &model);
        for flags in [layout(3, 2, false, true), stock(layout(3, 2, false, true))] {
            let gradients = first_gradients(model.path(), &case(name).join("train.jsonl"), &flags).1;
            assert_gradients(&gradients, &nested("grads.safetensors"), name);
        }
    }
}

#[test]
fn a_key_that_upstream_cannot_honour_is_refused_by_name() {
    let refused: [(&str, &str, Value); 11] = [
        ("llama", "attention_bias", json!(true)),
        ("llama", "mlp_bias", json!(true)),
        ("llama", "hidden_act", json!("gelu")),
        ("llama", "head_dim", json!(8)),
        ("llama", "rope_scaling", json!({"rope_type": "yarn", "factor": 2.0})),
        ("mistral", "tie_word_embeddings", json!(true)),
        ("qwen3", "use_sliding_window", json!(true)),
        ("qwen3_moe", "output_router_logits", json!(true)),
        ("phi3", "rope_scaling", json!({"type": "longrope"})),
        ("gemma2", "tie_word_embeddings", json!(false)),
        ("gemma3_text", "use_bidirectional_attention", json!(true)),
    ];
    let mut options = candle_zero_models::ModelOptions::default();
    options.implementation = Some(candle_zero_models::Implementation::Stock);
    for (name, key, value) in refused {
        let mut config = read_json(case(name).join("config.json"));
        config[key] = value;
        let error = candle_zero_models::ModelSpec::new(&config, &options).err().expect(key).to_string();
        assert!(error.contains(&format!("key {key} ")), "{name}: {error}");
    }
}

/// The tuned families follow PyTorch with these keys, and draw the same masks.
#[test]
fn dropout_and_any_order_of_windows_act_as_in_the_tuned_model() {
    let windows = json!({"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 3, "use_sliding_window": true});
    for (name, keys) in [
        ("llama", json!({"attention_dropout": 0.3, "resid_pdrop": 0.2})),
        ("t5", json!({"dropout_rate": 0.3})),
        ("mistral", windows.clone()),
        ("qwen2", windows),
    ] {
        let mut config = read_json(case(name).join("config.json"));
        config.as_object_mut().unwrap().extend(keys.as_object().unwrap().clone());
        let (model, data) = (case_with_config(name, &config), case(name).join("train.jsonl"));
        let gradients = |flags: &str| first_gradients(model.path(), &data, flags).1;
        let (tuned, usual) =
            (gradients(&layout(0, 1, false, false)), read_tensors(case(name).join("grads.safetensors")));
        assert!(tuned.iter().any(|(name, own)| distance(own, &usual[name]) > 0.01 * norm(own)), "{name}");
        assert_gradients(&gradients(&stock(layout(3, 2, true, true))), &tuned, name);
    }
}

#[test]
fn plan_counts_the_activations_of_fused_blocks() {
    let estimate = |name: &str, flags: &str| {
        let mut plan = command();
        plan.args(["plan", "--device", "cuda", "--json", "--max-length", "32", "--model"]).arg(case(name));
        run(plan.args(flags.split_whitespace())).success().json()["activation_bytes"].as_u64()
    };
    for name in ["llama", "t5_gated"] {
        assert_eq!(estimate(name, "--implementation stock").unwrap(), estimate(name, "").unwrap(), "{name}");
    }
    assert!(estimate("gemma2", "--implementation stock").is_some());
    assert!(estimate("qwen3_moe", "--implementation stock").is_none());
}

#[test]
fn a_missing_tensor_is_an_error_that_names_it() {
    let model = case_with_config("llama", &read_json(case("llama").join("config.json")));
    let (file, missing) = (model.path().join("model.safetensors"), "model.layers.1.mlp.up_proj.weight");
    let mut tensors = read_tensors(&file);
    tensors.remove(missing);
    candle_core::safetensors::save(&tensors, &file).unwrap();
    let (data, output) = (case("llama").join("train.jsonl"), tempfile::tempdir().unwrap());
    let exit = run(&mut train_command(model.path(), &data, output.path(), "--implementation stock"));
    assert!(exit.stderr.contains(missing) && !exit.stderr.contains("panicked"), "{}", exit.stderr);
    assert_ne!(exit.code, Some(0));
}
