//! Micro-batches that go through each layer together, and the options that send or keep fewer bytes.

use std::sync::Mutex;

use candle_core::{Device, Result, bail};
use candle_zero::{Engine, Group, Weights, ZeroConfig};
use candle_zero_models::{Batch, ModelFolder, ModelOptions};
use candle_zero_train::Dataset;
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::offload;
use crate::reference::{RECIPE, check, layout};
use crate::resume::output::{Output, assert_same_run, cut_back};
use crate::support::*;

/// `bench` on the CPU, with the model of a reference case.
pub fn bench(name: &str, work: Value, flags: &str) -> Exit {
    let mut own =
        json!({ "rows": 1, "seq": 16, "accumulate": 1, "recompute": false, "offload": "none", "device": "cpu" });
    own["config"] = read_json(case(name).join("config.json"));
    own.as_object_mut().unwrap().extend(work.as_object().unwrap().clone());
    let folder = TempDir::new().unwrap();
    std::fs::write(folder.path().join("work.json"), json!({ "own": own }).to_string()).unwrap();
    run(command()
        .arg("bench")
        .arg(folder.path().join("work.json"))
        .args(["own", "--warmup", "1", "--steps", "1"])
        .args(flags.split_whitespace()))
}

fn sent(name: &str, accumulate: usize, flags: &str) -> f64 {
    let mut work = json!({ "accumulate": accumulate });
    if name.starts_with("t5") {
        work["target"] = json!(5);
    }
    bench(name, work, &format!("--ranks 3 {flags}")).success().json()["bytes_sent"].as_f64().unwrap()
}

#[test]
fn eight_micro_batches_send_no_more_than_one() {
    let stock = ("llama", "--implementation stock");
    let cases = [
        ("llama", ""),
        ("llama_tied", "--gradient-checkpointing"),
        ("t5", ""),
        ("qwen3_moe", "--stage 2"),
        ("llama", "--lora-r 2"),
    ];
    for (name, flags) in cases.into_iter().chain(cfg!(feature = "stock").then_some(stock)) {
        let (one, eight) = (sent(name, 1, flags), sent(name, 8, flags));
        assert!(eight <= one, "{name} {flags}: {eight} bytes against {one}");
    }
    let [apart, in_threes] =
        [1, 3].map(|count| sent("llama", 8, &format!("--accumulate-by-layer {count}")) / sent("llama", 1, ""));
    assert!(apart > 7.0 && (2.5..=3.0).contains(&in_threes), "{apart}, {in_threes}");
}

/// The other tests take all micro-batches together, which is the default where they fit.
#[test]
#[cfg_attr(not(target_os = "linux"), ignore = "needs Linux")]
fn groups_of_any_size_follow_the_reference() {
    let disk = offload::disk();
    let on_disk = format!("{} --offload-activations nvme", offload::flags("nvme", "nvme", &disk));
    let rows = "--ranks 2 --per-device-train-batch-size 1 --gradient-accumulation-steps 6";
    for (name, flags) in [
        ("llama", "--recompute-layers 1"),
        ("llama_tied", "--stage 1"),
        ("t5", &on_disk),
        ("rwkv", "--tile-tokens 5"),
        ("qwen3_moe_balanced", "--expert-parallel-size 2"),
        ("llama", "--tile-rows 40 --stage 2"),
    ] {
        for count in [1, 4] {
            check(name, &format!("{rows} {flags} --accumulate-by-layer {count}"));
        }
    }
}

#[test]
fn the_default_takes_only_as_many_together_as_fit() {
    let flags = |limit: &str| {
        let work = json!({ "accumulate": 8, "seq": 60, "rows": 64 });
        let result = bench("llama", work, &format!("--ranks 2 {limit}")).success().json();
        (result["flags"].as_str().unwrap().to_owned(), result["planned_peak_gib"].as_f64().unwrap() * 1024.0)
    };
    let ((all, most), (_, least)) = (flags(""), flags("--accumulate-by-layer 1"));
    let limit = (least + 0.6 * (most - least)) * 1.05;
    let (some, peak) = flags(&format!("--memory-limit {limit:.0}MiB"));
    assert!(
        all.contains("--accumulate-by-layer 8") && some.contains("--accumulate-by-layer 4") && peak < limit,
        "{all}; {some}"
    );
}

#[test]
fn a_failure_in_any_micro_batch_is_the_steps_and_none_hangs() {
    let step = |failing: usize, panics: bool| {
        let (folder, mut config) = (ModelFolder::open(case("llama").to_str().unwrap(), true)?, ZeroConfig::stage3());
        config.accumulate_by_layer = Some(4);
        let (spec, data) = (
            folder.spec(&ModelOptions::default())?,
            Dataset::load(&case("llama").join("train.jsonl"), &folder, &Default::default())?,
        );
        let (mut engine, order) = (Engine::new(config, Group::single(&Device::Cpu))?, Mutex::new(Vec::new()));
        let model = engine.load(&Weights::open(&folder.weight_files()?)?, |vb| spec.build(vb))?;
        engine.accumulate_step(&engine.micro_batches(&[0, 1, 2, 3], 1), |_, own| {
            order.lock().unwrap().push(own.first());
            let loss = model.loss(&Batch::evaluation([data.sample(own.rows()[0])]))?;
            assert_eq!(*order.lock().unwrap(), [0, 1, 2, 3], "all have begun before any has its loss");
            if own.first() == failing {
                assert!(!panics);
                bail!("row {failing} is bad");
            }
            Ok((loss.sum, loss.targets))
        })?;
        Result::Ok(())
    };
    in_time(move || {
        step(9, false).unwrap();
        for failing in [0, 2, 3] {
            assert!(step(failing, false).unwrap_err().to_string().contains(&format!("row {failing} is bad")));
            assert!(std::panic::catch_unwind(|| step(failing, true)).is_err());
        }
    });
}

#[test]
fn gradients_that_travel_in_bf16_take_half_the_bytes_and_are_rounded_once() {
    let [wide, narrow] = ["f32", "bf16"].map(|dtype| sent("llama", 1, &format!("--stage 2 --reduce-dtype {dtype}")));
    // The other half of f32's bytes are the weights.
    assert_close(narrow / wide, 0.75, 0.01, "the bytes");
    let expected = read_tensors(case("llama").join("grads.safetensors"));
    for flags in [
        layout(3, 4, false, false),
        layout(1, 3, true, false),
        layout(2, 4, true, false) + " --shard-group-size 2 --accumulate-by-layer 1",
    ] {
        let actual = first_gradients(
            &case("llama"),
            &case("llama").join("train.jsonl"),
            &format!("{flags} --reduce-dtype bf16"),
        )
        .1;
        for (name, expected) in &expected {
            let error = distance(&actual[name], expected) / norm(expected);
            assert!((1e-4..3e-3).contains(&error), "{flags}: {name} is off by {error}");
        }
    }
    let alone =
        Trained::new(&case("llama"), &case("llama").join("train.jsonl"), "--ranks 1 --max-steps 1 --reduce-dtype bf16");
    assert!(alone.exit.stderr.contains("has no effect"), "{}", alone.exit.stderr);
}

#[test]
#[cfg_attr(not(target_os = "linux"), ignore = "needs Linux")]
fn moments_in_bf16_are_near_adamw_on_any_layout_and_resume_exactly() {
    let (disk, tensors) = (offload::disk(), |file: &str| read_tensors(case("llama").join(file)));
    let output =
        |flags: &str| Output::new("llama", &format!("{RECIPE} --optim adamw_bf16 --save-steps 5 --resume {flags}"));
    let (alone, start) = (output(&layout(0, 1, false, false)).finish(""), tensors("model.safetensors"));
    for (name, expected) in tensors("final.safetensors") {
        assert!(distance(&alone.weights()[&name], &expected) < 0.01 * distance(&expected, &start[&name]), "{name}");
    }
    let sharded = output(&format!("{} {}", layout(3, 3, true, false), offload::flags("nvme", "none", &disk)));
    sharded.train("").success();
    let unbroken = sharded.copy().finish("");
    unbroken.assert_series(&alone.series("loss"), &alone.series("grad_norm"), "sharded");
    for (name, expected) in alone.weights() {
        assert!(distance(&unbroken.weights()[&name], &expected) < 3e-4 * distance(&expected, &start[&name]), "{name}");
    }
    cut_back(&sharded, 5);
    assert_same_run(&sharded.finish(""), &unbroken, "resumed");
}

#[cfg(feature = "cuda")]
#[test]
fn gpu_ranks_add_what_travels_in_bf16() {
    let flags = format!("--device cuda --dtype f32 --reduce-dtype bf16 {}", layout(3, 2, true, false));
    let actual = first_gradients(&case("llama"), &case("llama").join("train.jsonl"), &flags).1;
    for (name, expected) in read_tensors(case("llama").join("grads.safetensors")) {
        assert!((1e-4..3e-3).contains(&(distance(&actual[&name], &expected) / norm(&expected))), "{name}");
    }
}

/// Its layer has four chunks. Without clipping, no sum over the gradients can differ in its order.
#[cfg(feature = "cuda")]
#[test]
fn a_gpu_and_its_host_share_an_update_to_the_bit() {
    let config = json!({
        "model_type": "llama", "num_hidden_layers": 1, "hidden_size": 2048, "intermediate_size": 5632, "num_attention_heads": 16,
        "vocab_size": 1000,
    });
    let work = json!({ "config": config, "device": "cuda", "accumulate": 2, "seq": 128 });
    for own in ["", "--optim adamw_bf16", "--fp8", "--dtype f32"] {
        let [resident, shared] = ["", "--offload-optimizer cpu --offload-param cpu"].map(|place| {
            let flags = format!("--ranks 1 --steps 3 --max-grad-norm 0 --learning-rate 1e-3 {own} {place}");
            bench("llama", work.clone(), &flags).success().json()["loss"].as_f64().unwrap()
        });
        assert_eq!(shared, resident, "{own}");
    }
}
