//! The settings for activations: each lowers the peak, and none changes the result.
#![cfg(target_os = "linux")]

use serde_json::json;
use tempfile::TempDir;

use crate::memory::{baseline, llama, reported_peak, rows};
use crate::offload::{disk, plan};
use crate::reference::{RECIPE, check, layout};
use crate::support::*;
use crate::training::Data;

/// Each setting on its own, and then all together. `place` is where activations are offloaded to.
fn settings(place: &str) -> [String; 7] {
    let each = [
        "--recompute-layers 1",
        "--keep-attention",
        &format!("--offload-activations {place}"),
        "--tile-tokens 7",
        "--tile-rows 40",
        "--partition-activations",
    ];
    std::array::from_fn(|index| each.get(index).map_or(each[1..].join(" "), |&one| one.to_owned()))
}

fn on_disk(disk: &TempDir) -> String {
    format!("nvme --nvme-path {}", disk.path().display())
}

#[test]
fn each_setting_follows_the_reference_on_1_to_4_ranks() {
    let disk = disk();
    for name in ["llama", "t5_gated"] {
        for (index, setting) in settings(&on_disk(&disk)).iter().enumerate() {
            for ranks in 1..=4 {
                check(name, &format!("{} {setting}", layout(((index + ranks) % 4) as u8, ranks, false, false)));
            }
        }
    }
    assert_eq!(std::fs::read_dir(disk.path()).unwrap().count(), 0);
}

#[test]
fn groups_of_ranks_share_beside_each_other() {
    let in_pairs =
        "--ranks 4 --sequence-parallel-size 2 --per-device-train-batch-size 3 --gradient-accumulation-steps 2";
    for (name, stage) in [("llama_tied", 1), ("t5", 3), ("qwen3", 3), ("mistral", 2)] {
        check(name, &format!("{in_pairs} --stage {stage}"));
    }
    // More ranks than heads.
    for name in ["llama", "t5_gated"] {
        check(name, &format!("{} --partition-activations --keep-attention", layout(3, 6, false, false)));
    }
}

#[test]
fn a_matrix_in_tiles_may_be_tied_offloaded_frozen_and_resumed_whole() {
    let (disk, tiles) = (disk(), "--tile-rows 33 --tile-tokens 16");
    for (name, stage) in [("llama_tied", 3), ("llama_tied", 1), ("t5", 2), ("gpt2", 0)] {
        check(name, &format!("{} {tiles}", layout(stage, 3, stage != 1, false)));
    }
    check(
        "llama_tied",
        &format!("{} {tiles} {}", layout(3, 1, false, false), crate::offload::flags("nvme", "nvme", &disk)),
    );
    let (model, in_tiles) = (case("llama_tied"), format!("{} {tiles}", layout(3, 2, false, false)));
    let data = model.join("train.jsonl");
    assert_same_run(&model, &data, "--freeze embed_tokens", &[&in_tiles]);

    let output = Trained::new(&model, &data, &format!("{RECIPE} {in_tiles} --max-steps 3 --save-steps 3"));
    let whole = format!("{RECIPE} {} --resume", layout(1, 3, false, false));
    run(&mut train_command(&model, &data, output.folder.path(), &whole)).success();
    let [start, end] = ["model", "final"].map(|name| read_tensors(model.join(format!("{name}.safetensors"))));
    assert_weights(&output.weights(), &end, &start, "resumed whole");
}

#[test]
fn the_padding_row_gets_no_gradient_in_whichever_tile_it_lies() {
    let mut config = read_json(case("llama").join("config.json"));
    config["pad_token_id"] = json!(50);
    let (model, data) = (case_with_config("llama", &config), Data::new(&[json!({ "input_ids": [10, 50, 90, 7] })]));
    let gradients = first_gradients(model.path(), &data.path(), "--tile-rows 40").1;
    let learns = |row| norm(&gradients["model.embed_tokens.weight"].get(row).unwrap()) > 0.0;
    assert_eq!([10, 50, 90].map(learns), [true, false, true]);
}

#[test]
fn tiles_of_rows_spare_a_rank_the_whole_vocabulary() {
    let (model, data) = (llama(1, 64, 65_536), rows(4, 4));
    let [whole, tiled] = ["", "--tile-rows 4096"].map(|tiles| {
        let flags = format!("--device cpu --ranks 4 --per-device-train-batch-size 1 --max-length 4 {tiles}");
        (reported_peak(&model, &data, &format!("--from-scratch --max-steps 2 {flags}")), flags)
    });
    // The shards of the embedding and the head are the same either way.
    let shards = baseline() + 16.0 * 2.0 * 64.0 * 65_536.0;
    assert!(tiled.0 - shards < 0.25 * (whole.0 - shards), "{tiled:?} against {whole:?}");
    assert_close(plan(&model, &tiled.1)["peak_bytes"].as_f64().unwrap(), tiled.0, 0.1, &tiled.1);
}

#[track_caller]
fn assert_same_run(model: &std::path::Path, data: &std::path::Path, common: &str, layouts: &[&str]) {
    let common = format!("{RECIPE} {common} --eval-data {}", data.display());
    let expected = Trained::new(model, data, &format!("{common} --per-device-train-batch-size 12"));
    for layout in layouts {
        let trained = Trained::new(model, data, &format!("{common} {layout}"));
        trained.assert_series(&expected.series("loss"), &expected.series("grad_norm"), layout);
        let eval_loss = |run: &Trained| *run.series("eval_loss").last().unwrap();
        assert_close(eval_loss(&trained), eval_loss(&expected), 1e-5, layout);
    }
}

#[test]
fn dropout_and_packing_do_not_depend_on_the_partition() {
    let layouts =
        [3, 4].map(|ranks| format!("{} --partition-activations --tile-tokens 5", layout(3, ranks, false, ranks == 3)));
    for name in ["llama", "t5_gated"] {
        for common in ["--dropout 0.3", "--dropout 0.1 --packing --max-length 64"] {
            assert_same_run(&case(name), &case(name).join("train.jsonl"), common, &[&layouts[0], &layouts[1]]);
        }
    }
}

/// The last step's two rows also leave one pair of ranks with a filler.
#[test]
fn ranks_may_outnumber_the_tokens() {
    for (name, row) in
        [("llama", json!({ "input_ids": [5, 6] })), ("t5_gated", json!({ "input_ids": [5, 6], "labels": [7] }))]
    {
        let layouts = [
            "--ranks 4 --per-device-train-batch-size 1 --gradient-accumulation-steps 3 --partition-activations",
            "--ranks 6 --per-device-train-batch-size 1 --gradient-accumulation-steps 6 --sequence-parallel-size 3",
        ];
        assert_same_run(&case(name), &Data::new(&vec![row; 13]).path(), "--dropout 0.2", &layouts);
    }
}

#[test]
fn a_setting_that_cannot_act_says_why() {
    let (model, output) = (case("llama"), TempDir::new().unwrap());
    let dry_run = |flags: &str| {
        run(&mut train_command(&model, &model.join("train.jsonl"), output.path(), &format!("{flags} --dry-run --json")))
    };
    for (flags, code, words) in [
        ("--partition-activations", 0, "one rank has none to share"),
        ("--sequence-parallel-size 2", 0, "one rank has none to share"),
        ("--offload-activations", 0, "no effect on the CPU"),
        ("--tile-rows 1000", 2, "cuts nothing"),
        ("--tile-rows 40 --optim lamb", 2, "updates it as a whole"),
        ("--tile-rows 33 --optim adamw_8bit", 2, "a multiple of 256 rows"),
        ("--ranks 3 --sequence-parallel-size 2", 2, "must divide the number of ranks"),
    ] {
        let exit = dry_run(flags);
        assert!(exit.code == Some(code) && exit.stderr.contains(words), "{flags}: {}", exit.stderr);
    }
    for (flags, global_batch) in [
        ("--partition-activations", 8),
        ("--ranks 4 --partition-activations", 32),
        ("--ranks 4 --sequence-parallel-size 2", 16),
    ] {
        assert_eq!(dry_run(flags).success().json()["global_batch"], global_batch, "{flags}");
    }
}

#[cfg(feature = "stock")]
#[test]
fn stock_models_offload_and_recompute_some_layers() {
    let disk = disk();
    for name in ["llama", "t5_gated", "gemma2"] {
        let stock = format!("{} --implementation stock", layout(3, 2, false, false));
        check(name, &format!("{stock} --offload-activations {}", on_disk(&disk)));
        check(name, &format!("{stock} --recompute-layers 1"));
    }
    let flags = "--implementation stock --keep-attention --max-steps 1";
    // Its experts keep it from running as fused layers.
    let (model, data) = (case("qwen3_moe"), case("qwen3_moe").join("train.jsonl"));
    let kept = Trained::new(&model, &data, flags);
    assert!(kept.exit.stderr.contains("keeping attention has no effect"), "{}", kept.exit.stderr);
    for (flags, words) in [
        ("--ranks 2 --partition-activations", "--offload-activations work for any model"),
        ("--tile-tokens 4", "cannot run in tiles"),
        ("--dropout 0.1", "has no dropout"),
    ] {
        let exit =
            run(&mut train_command(&model, &data, disk.path(), &format!("{flags} --implementation stock --dry-run")));
        assert!(exit.code == Some(2) && exit.stderr.contains(words), "{flags}: {}", exit.stderr);
    }
}

#[cfg(feature = "stock")]
#[test]
fn fused_stock_models_run_in_tiles_and_share_their_tokens() {
    for name in ["llama_tied", "qwen3", "phi3", "gemma3_text", "t5_gated"] {
        let saving = "--implementation stock --partition-activations --tile-tokens 5 --keep-attention";
        check(name, &format!("{} {saving}", layout(3, 2, true, false)));
    }
}

/// The rows are short, since attention's time grows with their square and the memory does not. There is one rank, since
/// the peaks of several need not fall together.
#[test]
fn each_setting_lowers_the_peak_as_planned() {
    const STATE_BYTES: f64 = 16.0 * 430e3;
    let (model, data, disk, baseline) = (llama(8, 64, 256), rows(128, 128), disk(), baseline());
    let activations = |flags: &str| {
        reported_peak(&model, &data, &format!("--from-scratch --max-steps 1 {flags}")) - baseline - STATE_BYTES
    };
    let mut peaks = vec![f64::INFINITY];
    for setting in [
        "",
        "--recompute-layers 4",
        "--keep-attention",
        "--gradient-checkpointing",
        "--gradient-checkpointing --tile-tokens 256",
        &format!("--tile-tokens 256 --offload-activations {}", on_disk(&disk)),
    ] {
        let flags = format!("--device cpu --per-device-train-batch-size 128 --max-length 128 {setting}");
        let (measured, planned) = (activations(&flags), plan(&model, &flags)["activation_bytes"].as_f64().unwrap());
        println!("{setting}: {measured} bytes, planned {planned}");
        assert!(peaks.iter().all(|before| measured < 0.9 * before), "{setting}: {measured} bytes after {peaks:?}");
        assert_close(baseline + STATE_BYTES + planned, baseline + STATE_BYTES + measured, 0.1, setting);
        peaks.push(measured);
    }
    let halved = activations("--ranks 2 --per-device-train-batch-size 64 --partition-activations");
    assert!(halved < 0.52 * peaks[1], "{halved} bytes on two ranks that share, {} on one", peaks[1]);
}

#[test]
#[ignore = "takes two minutes"]
fn partitioning_over_4_ranks_saves_its_share_at_2048_tokens() {
    let (model, data) = (llama(16, 256, 256), rows(8, 2048));
    for (recompute, limit) in [("", 0.45), ("--gradient-checkpointing", 0.85)] {
        let flags = format!("--from-scratch --ranks 4 --per-device-train-batch-size 1 --max-steps 2 {recompute}");
        let [whole, partitioned] = ["", "--partition-activations"]
            .map(|setting| Trained::new(model.path(), &data.path(), &format!("{flags} {setting}")));
        partitioned.assert_series(&whole.series("loss"), &whole.series("grad_norm"), recompute);
        let [whole, partitioned] = [whole, partitioned].map(|run| run.series("peak_bytes")[1]);
        println!("{recompute}: {:.0} MB, partitioned {:.0} MB", whole / 1e6, partitioned / 1e6);
        assert!(partitioned <= limit * whole);
    }
}

#[cfg(feature = "cuda")]
mod gpu {
    use super::*;

    const IN_F32: &str = "--device cuda --dtype f32";

    #[test]
    fn each_setting_follows_the_reference() {
        let settings = settings("cpu");
        for name in ["llama", "t5_gated"] {
            check(name, &format!("{IN_F32} {} {}", layout(3, 1, false, false), settings[6]));
            for setting in &settings {
                check(name, &format!("{IN_F32} {} {setting}", layout(3, 2, false, false)));
            }
        }
    }

    #[test]
    fn dropout_does_not_depend_on_the_partition() {
        let partitioned = format!("{} --partition-activations", layout(3, 2, false, false));
        let common = format!("{IN_F32} --ranks 1 --dropout 0.3");
        assert_same_run(&case("t5_gated"), &case("t5_gated").join("train.jsonl"), &common, &[&partitioned]);
    }
}
