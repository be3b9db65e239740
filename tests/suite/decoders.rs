//! The decoders beyond LLaMA's line: Gemma, Phi, Qwen3.5 and the mixtures of experts. `experts.rs` has what is theirs alone.

use serde_json::{Value, json};

use crate::families::{config_with, one_step};
use crate::heap::alone;
use crate::offload;
use crate::reference::{RECIPE, assert_follows, check, check_model, layout};
use crate::support::*;
use crate::training::{Data, assert_row_by_row, rows_of};

pub const DENSE: [&str; 6] = ["gemma2", "gemma3_text", "gemma4_text", "phi3", "phi3_longrope", "qwen3_5_text"];
pub const MIXTURES: [&str; 7] =
    ["qwen3_moe", "qwen3_moe_balanced", "mixtral", "deepseek_v3", "gpt_oss", "gemma4_moe", "qwen3_5_moe_text"];

pub fn all() -> impl Iterator<Item = &'static str> {
    DENSE.into_iter().chain(MIXTURES)
}

/// Without those that differ from another by a flag or by the lengths of their rows.
pub fn families() -> impl Iterator<Item = &'static str> {
    all().filter(|name| !["qwen3_moe_balanced", "phi3_longrope"].contains(name))
}

#[test]
fn each_follows_pytorch_unsharded_and_at_stage_3_on_3_ranks_with_recompute() {
    for name in all() {
        check(name, &layout(0, 1, false, false));
        check(name, &layout(3, 3, true, true));
    }
}

#[test]
fn each_follows_pytorch_at_stages_1_and_2_as_transformers_5_configures_it() {
    for (index, name) in all().enumerate() {
        let model = case_with_config(name, &read_json(case(name).join("config.v5.json")));
        check_model(name, model.path(), &layout(1 + index as u8 % 2, 2, index % 3 == 0, false));
    }
}

#[test]
fn each_follows_pytorch_on_disk_and_in_tiles() {
    let disk = offload::disk();
    let saving = format!("{} --offload-activations nvme", offload::flags("nvme", "nvme", &disk));
    for name in all() {
        check(name, &format!("{} {saving} --tile-tokens 29 --keep-attention", layout(3, 1, false, false)));
    }
}

#[test]
fn ranks_share_their_tokens_unless_a_layer_carries_a_state() {
    let flags = format!("{} --partition-activations", layout(3, 2, true, false));
    for name in all() {
        if !name.starts_with("qwen3_5") {
            check(name, &flags);
            continue;
        }
        crate::bad_input::assert_refused(&case(name), &case(name).join("train.jsonl"), &flags, &["needs the state"]);
    }
}

#[test]
fn a_run_goes_on_under_another_layout() {
    for name in all() {
        let (model, data, recipe) =
            (case(name), case(name).join("train.jsonl"), format!("{RECIPE} {}", flags_of(name)));
        let begun = format!("{recipe} {} --max-steps 3 --save-steps 3", layout(3, 2, false, false));
        let Trained { folder, .. } = Trained::new(&model, &data, &begun);
        let resumed = format!("{recipe} {} --resume", layout(1, 1, false, false));
        let exit = run(&mut train_command(&model, &data, folder.path(), &resumed)).success();
        assert_follows(name, &Trained::of(folder, exit), name);
    }
}

/// No sample sees its neighbour through the convolution, the state or the keys that layers share.
#[test]
fn packed_samples_count_as_they_do_alone() {
    for name in ["qwen3_5_text", "gemma4_text", "gpt_oss"] {
        let rows: Vec<Value> = [2, 70, 5]
            .map(|len: u32| (0..len).map(|at| 4 + (at * at + len) % 90).collect::<Vec<_>>())
            .map(|ids| json!({ "input_ids": ids, "labels": ids }))
            .into();
        assert_row_by_row(name, &rows, &["--per-device-train-batch-size 1 --packing --max-length 80"]);
    }
}

/// One long row of a step gives all its rows the long factors, whichever rank or micro-batch has them.
#[test]
fn longrope_goes_by_a_steps_longest_row() {
    let (name, rows) = ("phi3_longrope", rows_of("phi3_longrope"));
    let data = Data::new(&[&rows[..11], &rows[12..13]].concat());
    let gradients = |layout: String| first_gradients(&case(name), &data.path(), &layout).1;
    assert_gradients(&gradients(layout(3, 3, true, false)), &gradients(layout(0, 1, false, false)), name);
}

#[test]
fn random_weights_have_the_checkpoints_names_and_are_the_same_on_any_layout() {
    for name in families() {
        let train = |layout: String| {
            let flags = format!("--from-scratch --max-steps 1 --learning-rate 0 {layout}");
            Trained::new(&case(name), &case(name).join("train.jsonl"), &flags)
        };
        let (alone, sharded) = (train(layout(0, 1, false, false)), train(layout(3, 3, false, false)));
        sharded.assert_series(&alone.series("loss"), &alone.series("grad_norm"), name);
        assert_same_names(&alone.weights(), &read_tensors(case(name).join("final.safetensors")), name);
    }
}

#[test]
fn the_plan_knows_each_familys_activations() {
    alone(|| {
        for name in families() {
            let [_, taken, planned] = one_step(config_with(name, json!({})), 100, 40, None).unwrap();
            assert_close(planned, taken, 0.15, name);
        }
    });
}

#[test]
fn published_configurations_are_planned_with_transformers_count_of_parameters() {
    let folder = std::path::Path::new("tests/fixtures/hub_configs");
    let (table, model) =
        (std::fs::read_to_string(folder.join("README.md")).unwrap(), tempfile::TempDir::new().unwrap());
    for name in names_in(folder).into_iter().filter(|name| name.ends_with(".json")) {
        let row = table.lines().find(|row| row.starts_with(&format!("| `{name}`"))).unwrap();
        std::fs::copy(folder.join(&name), model.path().join("config.json")).unwrap();
        let mut plan = command();
        plan.args(["plan", "--json", "--device", "cuda", "--ranks", "8", "--model"]).arg(model.path());
        assert!(row.ends_with(&format!("| {} |", run(&mut plan).success().json()["trainable_parameters"])), "{name}");
    }
}

#[test]
fn a_ropes_numbers_must_be_above_zero() {
    let yarn = |key: &str| json!({ "rope_type": "yarn", "factor": 2.0, key: -1 });
    for (key, value) in [
        ("rope_scaling", yarn("original_max_position_embeddings")),
        ("rope_scaling", yarn("beta_slow")),
        ("rope_theta", json!(0)),
        ("partial_rotary_factor", json!(-1)),
        ("max_position_embeddings", json!("8")),
    ] {
        let config = config_with("gpt_oss", json!({ key: value }));
        let error = candle_zero_models::ModelSpec::new(&config, &Default::default()).err().unwrap().to_string();
        assert!(error.contains(&format!("key {key}")), "{error}");
    }
}

#[cfg(feature = "cuda")]
mod gpu {
    use super::*;

    #[test]
    fn the_dense_ones_follow_pytorch_in_f32() {
        DENSE.iter().for_each(|name| check(name, &format!("--device cuda --dtype f32 {}", layout(3, 1, true, true))));
    }

    #[test]
    fn the_mixtures_follow_pytorch_in_f32() {
        for (index, name) in MIXTURES.iter().enumerate() {
            check(name, &format!("--device cuda --dtype f32 {}", layout(3, 1, index % 2 == 1, index % 3 == 1)));
        }
    }

    #[test]
    fn bf16_and_f16_stay_near_the_first_loss_and_norm() {
        for (name, dtype) in families().zip(["bf16", "f16"].into_iter().cycle()) {
            crate::families::gpu::check_first_step(name, dtype);
        }
    }
}
