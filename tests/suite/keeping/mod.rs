//! No file of the user's, no finished model and no training is lost.

mod best;
mod ending;
#[cfg(unix)]
mod folder;
mod older;
mod secrets;
#[cfg(unix)]
mod sequences;
mod source;

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use tempfile::TempDir;

use crate::bad_input::assert_refusal;
use crate::resume::output::*;
use crate::support::*;

const WEIGHTS: &str = "model.safetensors";
/// With a constant rate, a short run is the start of a longer one.
const STEADY: &str = "--no-shuffle --per-device-train-batch-size 2 --learning-rate 1e-3 --lr-scheduler-type constant";

/// Every plain file below `folder`, by its path from there. Links are not followed.
fn files_in(folder: &Path) -> BTreeMap<PathBuf, Vec<u8>> {
    let mut files = BTreeMap::new();
    for entry in fs::read_dir(folder).unwrap().map(Result::unwrap) {
        let (kind, name) = (entry.file_type().unwrap(), PathBuf::from(entry.file_name()));
        if kind.is_dir() {
            files.extend(files_in(&entry.path()).into_iter().map(|(inner, bytes)| (name.join(inner), bytes)));
        } else if kind.is_file() {
            files.insert(name, fs::read(entry.path()).unwrap());
        }
    }
    files
}

fn write(path: &Path, contents: impl AsRef<[u8]>) {
    fs::create_dir_all(path.parent().unwrap()).unwrap();
    fs::write(path, contents).unwrap();
}

fn copy_into(from: &Path, to: &Path) {
    files_in(from).into_iter().for_each(|(name, bytes)| write(&to.join(name), bytes));
}

/// A reference model that a test may change.
fn own_copy(name: &str) -> TempDir {
    case_with_config(name, &read_json(case(name).join("config.json")))
}

fn change_tensors(model: &Path, change: impl FnOnce(&mut Tensors)) {
    let mut tensors = read_tensors(model.join(WEIGHTS));
    change(&mut tensors);
    candle_core::safetensors::save(&tensors, model.join(WEIGHTS)).unwrap();
}

#[cfg(unix)]
fn export_to(checkpoint: &Path, folder: &Path) -> std::process::Command {
    let mut export = command();
    export.arg("export").arg(checkpoint).arg("--output-dir").arg(folder);
    export
}

#[track_caller]
fn exported(checkpoint: &Path, flags: &[&str]) -> Tensors {
    let (exit, folder) = export(checkpoint, flags);
    exit.success();
    let adapter = folder.path().join(crate::lora::ADAPTER);
    read_tensors(if adapter.exists() { adapter } else { folder.path().join(WEIGHTS) })
}

#[track_caller]
fn assert_says(exit: &Exit, code: i32, words: &[&str]) {
    let has_words = words.iter().all(|word| exit.stderr.contains(word) || exit.stdout.contains(word));
    assert!(exit.code == Some(code) && has_words, "{:?}: {}{}", exit.code, exit.stderr, exit.stdout);
}
