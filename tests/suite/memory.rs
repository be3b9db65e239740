//! Memory by the operating system's figure, which the command reports as `peak_bytes` and `host_peak_gib`.

use std::fs;
use std::process::{Command, Stdio};

use serde_json::{Value, json};
use tempfile::TempDir;

use crate::support::*;
use crate::training::Data;

pub fn llama(layers: usize, width: usize, vocabulary: usize) -> TempDir {
    let folder = TempDir::new().unwrap();
    let config = json!({
        "model_type": "llama", "num_hidden_layers": layers, "hidden_size": width, "intermediate_size": width * 8 / 3,
        "num_attention_heads": width / 32, "vocab_size": vocabulary, "max_position_embeddings": 4096,
    });
    fs::write(folder.path().join("config.json"), config.to_string()).unwrap();
    folder
}

pub fn rows(count: usize, len: usize) -> Data {
    Data::new(
        &(0..count)
            .map(|row| json!({ "input_ids": (0..len).map(|at| (row + at * at) % 256).collect::<Vec<_>>() }))
            .collect::<Vec<Value>>(),
    )
}

/// The peak of the whole process, loading and saving included.
fn peak(model: &TempDir, data: &Data, flags: &str) -> f64 {
    let output = TempDir::new().unwrap();
    let train = train_command(model.path(), &data.path(), output.path(), flags);
    // GNU time, since the peak that the command reports itself ends with its last step.
    let mut timed = Command::new("/usr/bin/time");
    timed.args(["--format", "%M"]).arg(train.get_program()).args(train.get_args()).stdin(Stdio::null());
    run(&mut timed).success().stderr.lines().last().unwrap().parse::<f64>().unwrap() * 1024.0
}

/// Gives a folder of `llama` its weights.
pub fn with_weights(model: &TempDir) -> TempDir {
    Trained::new(model.path(), &rows(1, 4).path(), "--from-scratch --max-steps 1").folder
}

#[test]
#[ignore = "takes 9 GB of memory and GNU time"]
fn memory_falls_with_the_stage_for_130m_parameters() {
    // Few, wide layers are the hard case: the window and the gradients under way are then at their largest.
    let (layers, width) = (10, 1024);
    let (model, data) = (with_weights(&llama(layers, width, 1024)), rows(8, 16));
    let flags = |stage| format!("--ranks 4 --stage {stage} --per-device-train-batch-size 1 --max-steps 3");
    let peaks = [0, 1, 2, 3].map(|stage| peak(&model, &data, &flags(stage)));
    println!(
        "{layers} layers of width {width}: {:.0?} MB, {:.3?} of stage 0",
        peaks.map(|p| p / 1e6),
        peaks.map(|p| p / peaks[0])
    );
    for (stage, limit) in [(1, 0.74), (2, 0.56), (3, 0.35)] {
        assert!(peaks[stage] <= limit * peaks[0], "stage {stage}: {peaks:?}");
    }
}

/// glibc is told to give freed buffers back, so that these small models' figures are what is held, without its slack.
pub fn reported_peak(model: &TempDir, data: &Data, flags: &str) -> f64 {
    let output = TempDir::new().unwrap();
    let mut train = train_command(model.path(), &data.path(), output.path(), flags);
    run(train.env("MALLOC_MMAP_THRESHOLD_", "131072")).success();
    read_lines(output.path().join("metrics.jsonl")).pop().unwrap()["peak_bytes"].as_f64().unwrap()
}

/// What the command takes with next to no model.
pub fn baseline() -> f64 {
    reported_peak(&llama(1, 32, 256), &rows(4, 4), "--from-scratch --max-steps 1 --ranks 4")
}

/// Loading is part of the peak, so this also shows that no rank reads more than it keeps.
#[test]
#[cfg_attr(not(target_os = "linux"), ignore = "needs Linux")]
fn the_peak_follows_each_stages_formula() {
    let (model, data, baseline) = (with_weights(&llama(32, 192, 256)), rows(8, 4), baseline());
    let parameters =
        read_tensors(model.path().join("model.safetensors")).values().map(|t| t.elem_count()).sum::<usize>();
    for ranks in [1, 2, 4] {
        let whole = ranks as f64;
        // Over all ranks: 4 bytes of weights, 4 of gradients and 8 of moments for each trained parameter.
        let formulas = [16.0 * whole, 8.0 * whole + 8.0, 4.0 * whole + 12.0, 16.0];
        let frozen = [(2, "--freeze layers", 4.0 * whole), (3, "--freeze layers", 4.0)];
        for (stage, freeze, bytes) in (0..).zip(formulas).map(|(stage, bytes)| (stage, "", bytes)).chain(frozen) {
            let flags =
                format!("--ranks {ranks} --stage {stage} --per-device-train-batch-size 1 --max-steps 2 {freeze}");
            let measured = (reported_peak(&model, &data, &flags) - baseline) / parameters as f64;
            // Each rank also holds up to five whole units of 32: the window, and the gradients under way.
            let passing = whole * 5.0 * 4.0 / 32.0;
            assert!(
                (0.95 * bytes..1.05 * bytes + passing).contains(&measured),
                "{flags}: {measured} bytes a parameter, not {bytes}"
            );
        }
    }
}

#[test]
#[cfg_attr(not(target_os = "linux"), ignore = "needs Linux")]
fn memory_is_flat_over_500_steps() {
    let data = case("t5").join("train.jsonl");
    let flags = format!(
        "--ranks 2 --per-device-train-batch-size 1 --max-steps 500 --eval-steps 50 --eval-data {}",
        data.display()
    );
    let peaks = Trained::new(&case("t5"), &data, &flags).series("peak_bytes");
    // A step's graph takes over 100 kB, so keeping it would add 40 MB.
    assert!(peaks[499] - peaks[99] < 2e6, "{} bytes after 100 steps, {} after 500", peaks[99], peaks[499]);
}

#[test]
#[cfg_attr(not(target_os = "linux"), ignore = "needs Linux")]
fn with_recompute_a_layer_adds_only_its_input() {
    let (tokens, width) = (2048, 64);
    let data = Data::new(&vec![json!({ "input_ids": vec![5; 128], "labels": vec![6; 128] }); tokens / 128]);
    let peak = |layers: usize, flags: &str| {
        let mut config = read_json(case("t5").join("config.json"));
        for (key, value) in [("num_layers", layers), ("num_decoder_layers", layers), ("d_model", width), ("d_ff", 256)]
        {
            config[key] = json!(value);
        }
        let flags = format!("--from-scratch --max-steps 1 --per-device-train-batch-size 16 {flags}");
        reported_peak(&case_with_config("t5", &config), &data, &flags)
    };
    // In inputs, for each of the 24 layers that the deeper model has more. Their state is about one and a half.
    let growth = |flags| (peak(16, flags) - peak(4, flags)) / (24 * tokens * width * 4) as f64;
    let (recomputed, kept) = (growth("--gradient-checkpointing"), growth(""));
    assert!(recomputed < 3.5 && kept > 8.0, "a layer adds {recomputed} inputs with recompute, {kept} without");
}

#[test]
#[cfg_attr(not(target_os = "linux"), ignore = "needs Linux")]
fn logits_exist_a_chunk_at_a_time() {
    let (vocabulary, tokens) = (128_000, 4096);
    let peak = reported_peak(&llama(1, 32, vocabulary), &rows(8, tokens / 8), "--from-scratch --max-steps 1");
    let all_logits = (vocabulary * tokens * 4) as f64;
    assert!(peak < all_logits / 5.0, "{peak} bytes, where all logits take {all_logits}");
}

#[test]
#[cfg_attr(not(target_os = "linux"), ignore = "needs Linux")]
fn four_ranks_load_one_copy_of_a_model_in_parts() {
    for tied in [false, true] {
        let model = with_weights(&llama(32, 192, 1024));
        let file = |name: &str| model.path().join(name);
        let mut config = read_json(file("config.json"));
        config["tie_word_embeddings"] = json!(tied);
        fs::write(file("config.json"), config.to_string()).unwrap();
        let mut weights = read_tensors(file("model.safetensors"));
        weights.retain(|name, _| !(tied && name == "lm_head.weight"));
        let bytes = 4.0 * weights.values().map(|tensor| tensor.elem_count()).sum::<usize>() as f64;
        save_in_parts(weights, model.path());

        // With next to nothing trainable, the peak is that of the weights.
        let flags = "--ranks 4 --max-steps 1 --freeze layers,embed_tokens --prefetch 0";
        let copies = (reported_peak(&model, &rows(4, 4), flags) - baseline()) / bytes;
        assert!((0.95..1.6).contains(&copies), "tied {tied}: {copies} copies");
    }
}
