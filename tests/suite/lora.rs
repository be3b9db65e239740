//! LoRA follows PEFT and PyTorch on every layout, in every family.

use std::fs;
use std::path::{Path, PathBuf};

use candle_core::{Device, Result, Tensor};
use candle_zero::Lora;
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::reference::{RECIPE, layout};
use crate::support::*;

pub const ADAPTER: &str = "adapter_model.safetensors";
pub const PREFIX: &str = "base_model.model.";

fn reference_adapter() -> PathBuf {
    case("llama_lora").join("adapter")
}

fn train_reference(flags: &str) -> Trained {
    Trained::new(&case("llama_lora"), &case("llama_lora").join("train.jsonl"), flags)
}

/// Checks PEFT's gradients, losses, norms and final adapter of case `name` under `flags`.
pub fn check_adapter_case(name: &str, flags: &str) {
    let (case, data) = (case(name), case(name).join("train.jsonl"));
    let flags = format!("--adapter {} {flags} {}", case.join("adapter").display(), flags_of(name));
    let (start, expected) = (read_tensors(case.join("adapter").join(ADAPTER)), read_json(case.join("expected.json")));
    let gradients = first_gradients_from(&start, &case, &data, &flags).1;
    assert_gradients(&gradients, &read_tensors(case.join("grads.safetensors")), &flags);

    let trained = Trained::new(&case, &data, &format!("{RECIPE} {flags}"));
    let series = |key: &str| serde_json::from_value::<Vec<f64>>(expected[key].clone()).unwrap();
    trained.assert_series(&series("losses"), &series("grad_norms"), &flags);
    assert_weights(&trained.weights(), &read_tensors(case.join("final.safetensors")), &start, &flags);
}

fn check_reference(flags: &str) {
    check_adapter_case("llama_lora", flags);
}

/// The base with this adapter merged in.
#[track_caller]
pub fn merged(adapter: &Path) -> TempDir {
    let folder = TempDir::new().unwrap();
    run(command().args(["export", "--merge-adapter"]).arg(adapter).arg("--output-dir").arg(folder.path())).success();
    folder
}

#[test]
fn the_reference_on_every_stage() {
    check_reference(&layout(0, 1, false, false));
    check_reference(&layout(0, 2, true, false));
    check_reference(&layout(1, 3, false, true));
    check_reference(&layout(2, 4, true, false));
    check_reference(&layout(3, 3, true, true));
}

#[test]
fn the_reference_with_the_base_on_disk() {
    let disk = crate::offload::disk();
    check_reference(&format!("{} {}", layout(3, 2, false, true), crate::offload::flags("none", "nvme", &disk)));
    check_reference(&format!("{} {}", layout(3, 1, true, false), crate::offload::flags("nvme", "nvme", &disk)));
}

/// A base and an adapter on all linear layers that add up to a reference case, whose gradients so give the adapter's.
pub struct Split {
    pub base: TempDir,
    pub adapter: TempDir,
    gradients: Tensors,
}

impl Split {
    /// `saved` names a module that is trained whole.
    pub fn new(name: &str, rank: usize, saved: &str) -> Self {
        let (config, scale) = (read_json(case(name).join("config.json")), 3.0 / (rank as f64).sqrt());
        let is_transposed = config["model_type"] == "gpt2";
        let as_linear = |matrix: &Tensor| if is_transposed { matrix.t()?.contiguous() } else { Ok(matrix.clone()) };
        let whole_gradients = read_tensors(case(name).join("grads.safetensors"));
        let mut base = read_tensors(case(name).join("model.safetensors"));
        let (mut adapter, mut gradients) = (Tensors::new(), Tensors::new());
        let mut split = |tensor: &str, weight: &mut Tensor| -> Result<()> {
            let mut add = |name: String, value, gradient| {
                adapter.insert(format!("{PREFIX}{name}"), value);
                gradients.insert(format!("{PREFIX}{name}"), gradient);
            };
            let tables = ["embed", "head", "shared", "relative_attention", "wte", "wpe"];
            if tensor.split('.').any(|part| part == saved) {
                add(tensor.to_owned(), weight.clone(), whole_gradients[tensor].clone());
                *weight = weight.zeros_like()?;
            } else if weight.rank() == 2 && !tables.iter().any(|table| tensor.contains(table)) {
                let (layer, gradient) = (tensor.trim_end_matches(".weight"), as_linear(&whole_gradients[tensor])?);
                let (outputs, inputs) = gradient.dims2()?;
                let matrix = |rows: usize, columns: usize| {
                    let key = tensor.bytes().map(usize::from).sum::<usize>() + rows;
                    let values = (0..rows * columns).map(|at| 0.1 * ((at * at + key) as f32).sin());
                    Tensor::from_iter(values, &Device::Cpu)?.reshape((rows, columns))
                };
                let (a, b) = (matrix(rank, inputs)?, matrix(outputs, rank)?);
                *weight = (&*weight - as_linear(&(b.matmul(&a)? * scale)?)?)?;
                add(format!("{layer}.lora_A.weight"), a.clone(), (b.t()?.matmul(&gradient)? * scale)?);
                add(format!("{layer}.lora_B.weight"), b, (gradient.matmul(&a.t()?)? * scale)?);
            }
            Ok(())
        };
        base.iter_mut().try_for_each(|(tensor, weight)| split(tensor, weight)).unwrap();

        let split = Self { base: case_with_config(name, &config), adapter: TempDir::new().unwrap(), gradients };
        candle_core::safetensors::save(&base, split.base.path().join("model.safetensors")).unwrap();
        candle_core::safetensors::save(&adapter, split.adapter.path().join(ADAPTER)).unwrap();
        let settings = json!({
            "peft_type": "LORA", "r": rank, "lora_alpha": 3, "use_rslora": true, "target_modules": "all-linear",
            "modules_to_save": [saved], "base_model_name_or_path": split.base.path(),
        });
        fs::write(split.adapter.path().join(Lora::CONFIG), settings.to_string()).unwrap();
        split
    }

    fn start(&self) -> Tensors {
        read_tensors(self.adapter.path().join(ADAPTER))
    }
}

fn check_split(name: &str, rank: usize, saved: &str, flags: &str) {
    let (split, what) = (Split::new(name, rank, saved), format!("{name} {flags}"));
    let (loss, gradients) =
        first_gradients_from(&split.start(), split.adapter.path(), &case(name).join("train.jsonl"), flags);
    assert_close(loss, read_json(case(name).join("expected.json"))["losses"][0].as_f64().unwrap(), 1e-5, &what);
    assert_gradients(&gradients, &split.gradients, &what);
}

#[test]
fn all_linear_layers_of_each_family_get_pytorchs_gradients() {
    for (name, rank, saved) in
        [("llama", 8, "lm_head"), ("qwen2", 1, "norm"), ("t5", 3, "final_layer_norm"), ("t5_gated", 8, "wo")]
    {
        check_split(name, rank, saved, &layout(0, 1, false, false));
        check_split(name, rank, saved, &format!("{} --tile-tokens 7", layout(3, 3, true, true)));
    }
    for (name, saved) in [("gpt2", "ln_f"), ("bert_classify", "classifier"), ("rwkv", "head")] {
        check_split(name, 4, saved, &layout(3, 2, false, true));
    }
}

/// With dropout there is no reference, but the masks must not depend on the layout, and the backward must use them.
fn check_dropout(name: &str, flags: &str, layouts: &[String]) {
    let (split, data) = (Split::new(name, 4, "none"), case(name).join("train.jsonl"));
    let (start, adapter) = (split.start(), split.adapter.path());
    let first_step = |start: &Tensors, layout: &str| {
        candle_core::safetensors::save(start, adapter.join(ADAPTER)).unwrap();
        first_gradients_from(start, adapter, &data, &format!("--lora-dropout 0.3 {flags} {layout}"))
    };
    let plain = layout(0, 1, false, false);
    let (loss, gradients) = first_step(&start, &plain);
    let without = read_json(case(name).join("expected.json"))["losses"][0].as_f64().unwrap();
    assert!((loss - without).abs() > 1e-3, "{name}: nothing was dropped");
    for layout in layouts {
        assert_gradients(&first_step(&start, layout).1, &gradients, &format!("{name} {layout}"));
    }

    let squares: f64 = gradients.values().map(|gradient| norm(gradient).powi(2)).sum();
    let [ahead, behind] = [1.0, -1.0].map(|sign| {
        let shift = |name: &str| (&gradients[name] * (sign * 3e-3 / squares)).unwrap();
        first_step(&start.iter().map(|(name, at)| (name.clone(), (at + shift(name)).unwrap())).collect(), &plain).0
    });
    assert_close(ahead - behind, 6e-3, 2e-3, &format!("{name}: the loss's slope along the gradient"));

    candle_core::safetensors::save(&start, adapter.join(ADAPTER)).unwrap();
    let evaluate = format!("--eval-data {} --max-steps 1 --learning-rate 0 {flags}", data.display());
    let [with, without] =
        [0.3, 0.0].map(|rate| Trained::new(adapter, &data, &format!("{evaluate} --lora-dropout {rate}")));
    assert_eq!(with.series("eval_loss"), without.series("eval_loss"), "{name}: evaluation has no dropout");
}

#[test]
fn dropout_is_the_same_on_any_layout() {
    let shared = "--ranks 2 --partition-activations --per-device-train-batch-size 6 --tile-tokens 5".to_owned();
    for name in ["llama", "t5_gated"] {
        check_dropout(name, "", &[layout(3, 3, true, true), shared.clone()]);
    }
}

#[cfg(feature = "stock")]
mod stock {
    use super::*;

    const STOCK: &str = "--implementation stock";

    #[test]
    fn the_reference() {
        check_reference(&format!("{STOCK} {}", layout(0, 1, false, false)));
        check_reference(&format!("{STOCK} {}", layout(3, 3, true, true)));
    }

    #[test]
    fn all_linear_layers_get_pytorchs_gradients() {
        for (name, saved) in [("t5", "final_layer_norm"), ("phi3", "lm_head"), ("gemma2", "norm")] {
            check_split(name, 3, saved, &format!("{STOCK} {}", layout(3, 2, false, true)));
        }
    }

    #[test]
    fn dropout_is_the_same_on_any_layout() {
        check_dropout("llama", STOCK, &[layout(3, 3, true, true)]);
    }
}

#[cfg(feature = "cuda")]
mod gpu {
    use super::*;

    #[test]
    fn the_reference_and_all_linear_layers() {
        let on_gpu = |layout: String| format!("--device cuda --dtype f32 {layout}");
        check_reference(&on_gpu(layout(0, 1, false, false)));
        check_reference(&on_gpu(layout(3, 2, true, true) + " --offload-param cpu"));
        check_split("t5_gated", 3, "wo", &on_gpu(layout(3, 1, false, true)));
        check_dropout("llama", "--device cuda --dtype f32", &[layout(3, 1, true, true)]);
    }

    #[test]
    fn bf16_and_f16_stay_near_the_reference() {
        let expected = read_json(case("llama_lora").join("expected.json"));
        for dtype in ["bf16", "f16"] {
            let flags = format!("{RECIPE} --adapter {} --device cuda --dtype {dtype}", reference_adapter().display());
            let losses = train_reference(&format!("{flags} {}", layout(3, 1, false, false))).series("loss");
            for (loss, expected) in losses.into_iter().zip(expected["losses"].as_array().unwrap()) {
                assert_close(loss, expected.as_f64().unwrap(), 1e-2, dtype);
            }
        }
    }
}

#[test]
fn a_new_adapter_changes_nothing_at_first_and_is_the_same_on_any_layout() {
    let flags = format!("{RECIPE} --max-steps 2 --lora-r 4 --lora-alpha 6 --lora-dropout 0.05");
    let [one, three] =
        [layout(0, 1, false, false), layout(3, 3, true, true)].map(|at| train_reference(&format!("{flags} {at}")));
    let base = train_reference(&format!("{RECIPE} --max-steps 1 {}", layout(0, 1, false, false)));
    assert_eq!(one.series("loss")[0], base.series("loss")[0]);
    three.assert_series(&one.series("loss"), &one.series("grad_norm"), "three ranks");
    assert_same_names(&one.weights(), &read_tensors(reference_adapter().join(ADAPTER)), "PEFT's default targets");
    // Two layers, with 4 × (40 + 40) for the queries and 4 × (40 + 20) for the values.
    assert!(one.exit.stderr.contains("training 1,120 of 32,680 parameters"), "{}", one.exit.stderr);

    let (ours, pefts) =
        (read_json(one.folder.path().join(Lora::CONFIG)), read_json(reference_adapter().join(Lora::CONFIG)));
    assert!(ours.as_object().unwrap().keys().all(|key| pefts.get(key).is_some()), "{ours}");
    assert_eq!([&ours["r"], &ours["lora_alpha"], &ours["lora_dropout"]], [&json!(4), &json!(6), &json!(0.05)]);
    assert_eq!(ours["base_model_name_or_path"], json!(case("llama_lora").canonicalize().unwrap()));
    assert!(["model.safetensors", "config.json"].iter().all(|name| !one.folder.path().join(name).exists()));
}

#[test]
fn a_checkpoint_has_a_module_to_save_that_is_frozen() {
    let trained =
        train_reference("--lora-r 2 --lora-modules-to-save down_proj --freeze layers.0 --max-steps 1 --save-steps 1");
    let [of_checkpoint, of_adapter] = ["checkpoint-1", ""].map(|within| merged(&trained.folder.path().join(within)));
    let weights = |folder: TempDir| read_tensors(folder.path().join("model.safetensors"));
    assert_identical(&weights(of_checkpoint), &weights(of_adapter), "merged");
}

#[test]
fn the_base_has_no_gradients_or_optimizer_state() {
    let plan = |flags: &str| {
        let mut command = command();
        command.args(["plan", "--json", "--device", "cuda", "--ranks", "1", "--model"]).arg(case("llama_lora"));
        run(command.args(flags.split_whitespace())).success().json()["state_bytes"].clone()
    };
    for flags in ["--lora-r 4".to_owned(), format!("--adapter {}", reference_adapter().display())] {
        // Each layer's 560 values are padded to 576.
        let [gradients, optimizer] = ["gradients", "optimizer"].map(|kind| plan(&flags)[kind]["device"].clone());
        assert_eq!([gradients, optimizer], [2 * 576 * 2, 2 * 576 * 12]);
    }
}

#[test]
fn saving_one_use_of_a_tied_table_unties_it() {
    let (model, flags) = (case("llama_tied"), layout(3, 2, false, false));
    let table = read_tensors(model.join("model.safetensors"))["model.embed_tokens.weight"].clone();
    let gradient_of = |module: &str, tensor: &str| {
        let flags = format!("{flags} --lora-r 2 --lora-modules-to-save {module}");
        let mut start =
            Trained::new(&model, &model.join("train.jsonl"), &format!("{flags} --max-steps 1 --learning-rate 0"))
                .weights();
        assert_eq!(distance(&start[&format!("{PREFIX}{tensor}")], &table), 0.0);
        start = first_gradients_from(&start, &model, &model.join("train.jsonl"), &flags).1;
        start.remove(&format!("{PREFIX}{tensor}")).unwrap()
    };
    let parts = [gradient_of("lm_head", "lm_head.weight"), gradient_of("embed_tokens", "model.embed_tokens.weight")];
    let tied = &read_tensors(model.join("grads.safetensors"))["model.embed_tokens.weight"];
    assert!(parts.iter().all(|part| distance(part, tied) > 0.1 * norm(tied)));
    assert!(distance(&(&parts[0] + &parts[1]).unwrap(), tied) < 1e-4 * norm(tied));
}

/// The reference's adapter with other settings.
fn adapter_with(changes: Value) -> TempDir {
    let (folder, mut config) = (TempDir::new().unwrap(), read_json(reference_adapter().join(Lora::CONFIG)));
    config.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
    fs::write(folder.path().join(Lora::CONFIG), config.to_string()).unwrap();
    fs::write(folder.path().join(ADAPTER), fs::read(reference_adapter().join(ADAPTER)).unwrap()).unwrap();
    folder
}

#[track_caller]
fn assert_refused(model: &Path, flags: &str, words: &[&str]) {
    crate::bad_input::assert_refused(model, &case("llama").join("train.jsonl"), flags, words);
}

#[test]
fn an_option_that_is_not_supported_is_refused_by_name() {
    let options = json!({
        "use_dora": "yes", "rank_pattern": {"q_proj": 8}, "alpha_pattern": {"q_proj": 8}, "bias": "all",
        "lora_bias": true, "init_lora_weights": "pissa", "trainable_token_indices": [3], "layer_replication": [[0, 2]],
        "target_parameters": "mlp.experts", "alora_invocation_tokens": [1], "ensure_weight_tying": true,
        "loftq_config": {"loftq_bits": 4}, "peft_type": "IA3", "an_option_of_next_year": 1, "lora_dropout": 1,
        "lora_alpha": "high", "r": 0,
    });
    for (key, value) in options.as_object().unwrap() {
        let flags = |adapter: &TempDir| format!("--adapter {}", adapter.path().display());
        let adapter = adapter_with(json!({ key: value }));
        assert_refused(&case("llama_lora"), &flags(&adapter), &[Lora::CONFIG, &format!(" {key}")]);
    }
}

#[test]
fn other_ways_to_name_the_same_layers_give_the_same_loss() {
    let expected = read_json(case("llama_lora").join("expected.json"))["losses"][0].as_f64().unwrap();
    for changes in [
        json!({"target_modules": ".*\\.(q|v)_proj"}),
        json!({"target_modules": ["q_proj", "k_proj", "v_proj"], "exclude_modules": ["k_proj"]}),
        json!({"target_modules": ["self_attn.q_proj", "v_proj", "query_key_value"], "init_lora_weights": "gaussian"}),
    ] {
        let adapter = adapter_with(changes);
        let flags = format!("--no-shuffle --max-steps 1 --adapter {}", adapter.path().display());
        let trained = train_reference(&format!("{flags} {}", layout(0, 1, false, false)));
        assert_close(trained.series("loss")[0], expected, 1e-5, &flags);
        // What was written names them too.
        Trained::new(trained.folder.path(), &case("llama_lora").join("train.jsonl"), "--max-steps 1");
    }
}

#[test]
fn settings_that_fit_nothing_are_refused() {
    let (llama, reference) = (case("llama_lora"), format!("--adapter {}", reference_adapter().display()));
    assert_refused(&llama, "--lora-r 4 --lora-target-modules query", &["\"query\"", "q_proj, up_proj"]);
    assert_refused(&llama, "--lora-r 4 --lora-target-modules q_proj,proj", &["\"proj\""]);
    assert_refused(&case("llama_tied"), "--lora-r 4 --lora-target-modules q_proj,embed_tokens", &["\"embed_tokens\""]);
    assert_refused(&llama, "--lora-r 4 --lora-modules-to-save head", &["\"head\" is not in the model"]);
    assert_refused(&case("t5"), "--lora-r 4 --lora-modules-to-save shared", &["modules_to_save", "shared"]);
    assert_refused(&llama, "--lora-r 4 --freeze layers", &["nothing is left to train"]);
    assert_refused(&llama, "--lora-alpha 4", &["--lora-r"]);
    assert_refused(&llama, &format!("{reference} --lora-r 8"), &["r = 4"]);
    assert_refused(&llama, &format!("--adapter {}", llama.display()), &[Lora::CONFIG]);
    assert_refused(&reference_adapter(), "", &["names no base model"]);
    assert_refused(&case("t5"), &reference, &["no place for", "q_proj.lora_A"]);
    for (changes, words) in [
        (json!({"use_dora": true}), "lora_magnitude_vector is not in"),
        (json!({"target_parameters": ["mlp.experts"]}), "target_parameters names mlp.experts"),
        (json!({"r": 8}), "has shape [4, 40]"),
        (json!({"target_modules": ["q_proj"]}), "v_proj.lora_A"),
        (json!({"target_modules": ["q_proj", "v_proj", "o_proj"]}), "o_proj.lora_A.weight is not in"),
        (json!({"modules_to_save": ["norm"]}), "model.norm.weight is not in"),
    ] {
        let adapter = adapter_with(changes);
        assert_refused(&llama, &format!("--adapter {}", adapter.path().display()), &[words]);
    }
}
