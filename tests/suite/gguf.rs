//! `export --format gguf`. `tests/check_gguf.py` runs a real model's file in llama.cpp.

use std::fs;
use std::path::Path;

use candle_core::quantized::gguf_file::Content;
use candle_core::{Device, Result, Tensor};
use serde_json::json;
use tempfile::TempDir;

use crate::bad_input::assert_refusal;
use crate::resume::output::Output;
use crate::support::*;

/// The LLaMA case with a byte-level tokenizer.
fn model() -> Result<TempDir> {
    let folder = TempDir::new()?;
    for name in ["config.json", "model.safetensors"] {
        fs::copy(case("llama").join(name), folder.path().join(name))?;
    }
    let tokenizer = json!({
        "pre_tokenizer": { "type": "ByteLevel", "add_prefix_space": false, "trim_offsets": true, "use_regex": true },
        "model": { "type": "BPE", "vocab": { "a": 0, "b": 1, "ab": 2 }, "merges": [["a", "b"]] },
    });
    fs::write(folder.path().join("tokenizer.json"), tokenizer.to_string())?;
    Ok(folder)
}

fn export(source: &Path, folder: &Path, flags: &str) -> Exit {
    run(command()
        .args(["export", "--format", "gguf", "--output-dir"])
        .args([folder, source])
        .args(flags.split_whitespace()))
}

#[test]
fn a_model_and_its_checkpoint_give_one_file_with_the_heads_halves_interleaved() -> Result<()> {
    let (model, folders) = (model()?, [TempDir::new()?, TempDir::new()?]);
    let output =
        Output { model: model.path().to_owned(), ..Output::new("llama", "--max-steps 2 --save-steps 2 --ranks 2") };
    output.train("").success();
    export(output.folder.path(), folders[0].path(), "--dtype f32").success();
    export(&output.join("checkpoint-2"), folders[1].path(), "--dtype f32").success();
    let [path, other] = folders.each_ref().map(|folder| folder.path().join("model-f32.gguf"));
    assert!(fs::read(&path)? == fs::read(other)?);

    let (mut file, expected) = (fs::File::open(&path)?, read_tensors(output.join("model.safetensors")));
    let content = Content::read(&mut file)?;
    assert_eq!(content.tensor_infos.len(), expected.len());
    assert_eq!(content.metadata["tokenizer.ggml.merges"].to_vec()?[0].to_string()?, "a b");
    let half = content.metadata["llama.attention.key_length"].to_u32()? as usize / 2;
    let keys = content.tensor(&mut file, "blk.1.attn_k.weight", &Device::Cpu)?.dequantize(&Device::Cpu)?;
    let stored = candle_core::safetensors::load(output.join("model.safetensors"), &Device::Cpu)?;
    let row = |all: &Tensor, at| all.get(at)?.to_vec1::<f32>();
    for (here, there) in [(0, 0), (1, half), (2, 1), (2 * half + 1, 3 * half)] {
        assert_eq!(row(&keys, here)?, row(&stored["model.layers.1.self_attn.k_proj.weight"], there)?);
    }
    assert_refusal(&export(output.folder.path(), folders[0].path(), "--dtype f32"), &["exists already"]);
    Ok(())
}

#[test]
fn what_the_file_cannot_hold_is_named() -> Result<()> {
    let folder = TempDir::new()?;
    assert_refusal(&export(&case("gpt2"), folder.path(), ""), &["this is gpt2", "convert_hf_to_gguf.py"]);
    assert_refusal(&export(&case("llama"), folder.path(), ""), &["tokenizer"]);
    assert!(names_in(folder.path()).is_empty());
    Ok(())
}
