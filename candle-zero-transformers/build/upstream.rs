//! Finds candle-transformers' source on this machine.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use crate::Result;

const VERSION: &str = "0.11.1";
const VARIABLE: &str = "CANDLE_TRANSFORMERS_SOURCE";

/// The folder that has its `Cargo.toml`.
///
/// Cargo is asked about a scratch package: this crate's own manifest does not resolve alone in a git, vendored or
/// packaged build.
pub fn find(out: &Path) -> Result<PathBuf> {
    println!("cargo::rerun-if-env-changed={VARIABLE}");
    if let Some(folder) = env::var_os(VARIABLE) {
        return Ok(folder.into());
    }
    let (scratch, target) = (out.join("scratch"), env::var("TARGET")?);
    fs::create_dir_all(&scratch)?;
    let manifest = format!(
        "[workspace]\n[package]\nname = \"scratch\"\nedition = \"2021\"\n[lib]\npath = \"lib.rs\"\n\
         [dependencies]\ncandle-transformers = \"={VERSION}\"\n"
    );
    fs::write(scratch.join("Cargo.toml"), manifest)?;
    let ask = |flags: &[&str]| -> Result<PathBuf> {
        let mut cargo = Command::new(env::var_os("CARGO").ok_or("CARGO is not set")?);
        cargo.args(["metadata", "--format-version=1", "--filter-platform", &target]).args(flags);
        let output = cargo.arg("--manifest-path").arg(scratch.join("Cargo.toml")).output()?;
        if !output.status.success() {
            return Err(String::from_utf8_lossy(&output.stderr).into());
        }
        let metadata: serde_json::Value = serde_json::from_slice(&output.stdout)?;
        let mut packages = metadata["packages"].as_array().into_iter().flatten();
        let manifest = packages.find(|package| package["name"] == "candle-transformers");
        let folder = manifest.and_then(|package| Path::new(package["manifest_path"].as_str()?).parent());
        Ok(folder.ok_or("cargo metadata does not list it")?.to_owned())
    };
    // A plain `cargo build` does not download a dependency that it never compiles.
    ask(&["--offline"]).or_else(|_| ask(&[])).map_err(|error| {
        let remedy = format!("run `cargo fetch`, or set {VARIABLE} to its folder");
        format!("the source of candle-transformers {VERSION} was not found: {remedy}. Cargo said: {error}").into()
    })
}
