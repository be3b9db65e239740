//! Copies candle-transformers' source into `OUT_DIR`, with the edits that make its models train.

mod edit;
mod edits;
mod upstream;

use std::error::Error;
use std::fmt::Write;
use std::path::{Path, PathBuf};
use std::{env, fs};

type Result<T> = std::result::Result<T, Box<dyn Error>>;

/// An edit may find its place in other code too, and `src/training` relies on what it does not touch.
const PINNED: u32 = 0xe27a_d66a;

fn main() {
    if let Err(error) = mount() {
        println!("cargo::error={}", error.to_string().split_whitespace().collect::<Vec<_>>().join(" "));
    }
}

fn mount() -> Result<()> {
    println!("cargo::rerun-if-changed=build");
    // Upstream's `flash-attn` branches call `candle_flash_attn`, which is this crate's fused attention.
    println!("cargo::rustc-cfg=feature=\"flash-attn\"");
    let out = PathBuf::from(env::var_os("OUT_DIR").ok_or("OUT_DIR is not set")?);
    let (source, copy) = (upstream::find(&out)?.join("src"), out.join("src"));
    let checksum = copy_folder(&source, &copy).map_err(|error| format!("{}: {error}", source.display()))?;
    if checksum != PINNED {
        let source = source.display();
        return Err(
            format!("{source} is not the source of candle-transformers 0.11.1: its checksum is {checksum:#x}").into()
        );
    }
    let mut done = std::collections::HashSet::new();
    for (file, edits) in edits::all() {
        if !done.insert(file) {
            return Err(format!("{file} has two lists of edits").into());
        }
        let edited = edit::apply(&fs::read_to_string(source.join(file))?, &edits);
        fs::write(copy.join(file), edited.map_err(|error| format!("candle-transformers' {file}: {error}"))?)?;
    }
    Ok(fs::write(out.join("modules.rs"), module_list(&copy)?)?)
}

/// By contents, since a vendored file may be read-only and its copy has to be written to. Returns a checksum of the
/// files that depends neither on their order nor on their line ends.
fn copy_folder(from: &Path, to: &Path) -> std::io::Result<u32> {
    fs::create_dir_all(to)?;
    let mut checksum = 0u32;
    for entry in fs::read_dir(from)? {
        let entry = entry?;
        let (from, to) = (entry.path(), to.join(entry.file_name()));
        checksum = checksum.wrapping_add(if from.is_dir() {
            copy_folder(&from, &to)?
        } else {
            let bytes: Vec<u8> = fs::read(&from)?.into_iter().filter(|&byte| byte != b'\r').collect();
            fs::write(to, &bytes)?;
            if from.extension().is_some_and(|end| end == "rs") {
                crc32c::crc32c(&bytes)
            } else {
                0
            }
        });
    }
    Ok(checksum)
}

/// Declares each module of upstream's `lib.rs` by its path.
fn module_list(folder: &Path) -> Result<String> {
    let mut list = String::new();
    for item in syn::parse_file(&fs::read_to_string(folder.join("lib.rs"))?)?.items {
        let syn::Item::Mod(syn::ItemMod { ident, .. }) = item else {
            return Err("lib.rs has more than modules".into());
        };
        let file = folder.join(format!("{ident}.rs"));
        let file = if file.exists() { file } else { folder.join(ident.to_string()).join("mod.rs") };
        writeln!(
            list,
            "#[allow(warnings, missing_docs, unsafe_code, clippy::all, clippy::undocumented_unsafe_blocks)]"
        )?;
        writeln!(list, "#[path = {file:?}] pub mod {ident};")?;
    }
    let models = syn::parse_file(&fs::read_to_string(folder.join("models/mod.rs"))?)?.items;
    let name = |item| if let syn::Item::Mod(module) = item { Some(module.ident.to_string()) } else { None };
    let names: Vec<String> = models.into_iter().filter_map(name).collect();
    writeln!(list, "/// The names of the modules in [`models`].\npub const MODEL_MODULES: &[&str] = &{names:?};")?;
    Ok(list)
}
