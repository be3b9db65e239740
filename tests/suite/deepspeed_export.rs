//! `export` on checkpoints that DeepSpeed has written (`tests/fixtures/make_deepspeed.py`), against its own converter.

use std::fs;
use std::path::Path;
use std::process::Command;

use candle_zero::Weights;
use candle_zero_kernels::mix;
use tempfile::TempDir;

use crate::bad_input::assert_refusal;
use crate::resume::output::{edit, export};
use crate::support::*;

const FIXTURES: &str = "tests/fixtures/deepspeed_checkpoints";

fn copy_of(stage: &str) -> TempDir {
    let folder = TempDir::new().unwrap();
    run(Command::new("cp").arg("-R").arg(Path::new(FIXTURES).join(stage).join(".")).arg(folder.path())).success();
    folder
}

#[test]
fn each_stage_gives_the_weights_of_deepspeeds_converter() {
    for (stage, tag) in [("stage1", ""), ("stage2", "global_step1"), ("stage3", "")] {
        let (exit, folder) =
            export(&Path::new(FIXTURES).join(stage).join(tag), &["--dtype", "f32", "--model", FIXTURES]);
        exit.success();
        let mut expected = read_tensors(Path::new(FIXTURES).join(format!("{stage}.safetensors")));
        expected.remove("lm_head.weight").unwrap();
        expected.values_mut().for_each(|own| *own = own.to_dtype(candle_core::DType::F32).unwrap());
        let (mut actual, frozen) =
            (read_tensors(folder.path().join("model.safetensors")), "model.layers.0.mlp.up_proj.weight");
        // At stage 1 that converter loses frozen tensors.
        assert_eq!(actual[frozen].dims(), [7, 10]);
        actual.retain(|name, _| name != frozen || stage != "stage1");
        assert_identical(&actual, &expected, stage);
        assert_eq!(read_json(folder.path().join("config.json"))["tie_word_embeddings"], true);
    }
}

#[test]
fn what_is_missing_or_does_not_fit_is_named() {
    let refused = |folder: &TempDir, flags: &[&str], words: &[&str]| {
        let (exit, output) = export(folder.path(), flags);
        assert_refusal(&exit, words);
        assert!(names_in(output.path()).is_empty());
    };
    let (folder, model) = (copy_of("stage3"), ["--model", FIXTURES]);
    refused(&folder, &[], &["config.json", "--model"]);
    refused(&folder, &["--model", "tests/reference/cases/llama"], &["another model"]);
    let last = folder.path().join("global_step1/bf16_zero_pp_rank_2_mp_rank_00_optim_states.pt");
    edit(&last, |bytes| bytes.truncate(900));
    refused(&folder, &model, &["rank_2", "truncated"]);
    fs::remove_file(&last).unwrap();
    refused(&folder, &model, &["3 ranks", "all hosts"]);
    fs::write(folder.path().join("global_step1/mp_rank_01_model_states.pt"), "").unwrap();
    refused(&folder, &model, &["tensor or expert parallelism"]);
}

/// The archive's checksum is made to fit, so that the damage reaches the reader of the pickle.
#[test]
fn a_damaged_pickle_never_panics() {
    let folder = copy_of("stage2");
    let file = folder.path().join("global_step1/mp_rank_00_model_states.pt");
    let (whole, mut refusals) = (fs::read(&file).unwrap(), 0);
    for seed in 0..300 {
        let mut archive = zip::ZipArchive::new(std::io::Cursor::new(&whole)).unwrap();
        let mut damaged = zip::ZipWriter::new(fs::File::create(&file).unwrap());
        for index in 0..archive.len() {
            let (mut entry, mut bytes) = (archive.by_index(index).unwrap(), Vec::new());
            std::io::copy(&mut entry, &mut bytes).unwrap();
            let (name, at) =
                (String::from_utf8_lossy(entry.name_raw()).into_owned(), mix(seed, 0) as usize % bytes.len().max(1));
            bytes
                .iter_mut()
                .skip(at)
                .take(usize::from(name.ends_with(".pkl")))
                .for_each(|byte| *byte = mix(seed, 1) as u8);
            damaged.start_file(name, zip::write::SimpleFileOptions::default()).unwrap();
            std::io::Write::write_all(&mut damaged, &bytes).unwrap();
        }
        damaged.finish().unwrap();
        refusals += usize::from(Weights::of_deepspeed(folder.path()).is_err());
    }
    assert!((50..300).contains(&refusals), "{refusals}");
}
