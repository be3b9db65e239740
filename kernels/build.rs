//! With the `cuda` feature, compiles each `cuda/NAME.cu` to `$OUT_DIR/NAME.fatbin`, and lists those.

use std::collections::BTreeSet;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs, thread};

type Result<T> = std::result::Result<T, Box<dyn std::error::Error + Send + Sync>>;

/// Machine code for Ampere (which Ada runs too) and Hopper, and PTX that the driver compiles for later GPUs.
const PORTABLE: &[&str] = &["-gencode=arch=compute_80,code=[sm_80,compute_80]", "-gencode=arch=compute_90,code=sm_90"];
/// For files named `*_sm90.cu`, which may use instructions that only Hopper has.
const HOPPER: &[&str] = &["-gencode=arch=compute_90a,code=sm_90a"];

fn main() -> Result<()> {
    println!("cargo::rerun-if-changed=build.rs");
    if env::var_os("CARGO_FEATURE_CUDA").is_none() {
        return Ok(());
    }
    println!("cargo::rerun-if-changed=cuda");
    println!("cargo::rerun-if-env-changed=NVCC");
    let nvcc = env::var("NVCC").unwrap_or_else(|_| "nvcc".into());
    let out_dir = PathBuf::from(env::var("OUT_DIR")?);
    let mut sources = Vec::new();
    for entry in fs::read_dir("cuda")? {
        let path = entry?.path();
        if path.extension().is_some_and(|extension| extension == "cu") {
            sources.push(path);
        }
    }
    sources.sort();
    let names = sources.iter().map(|source| source.file_stem().unwrap_or_default().to_string_lossy());
    let entry = |name| format!(r#"("{name}", include_bytes!(concat!(env!("OUT_DIR"), "/{name}.fatbin"))),"#);
    fs::write(out_dir.join("fatbins.rs"), format!("&[{}]", names.map(entry).collect::<String>()))?;

    let jobs: usize = env::var("NUM_JOBS")?.parse()?;
    let queue = std::sync::Mutex::new(sources.iter());
    let next = || queue.lock().ok()?.next();
    thread::scope(|scope| {
        let work = || std::iter::from_fn(next).try_for_each(|source| compile(&nvcc, source, &out_dir));
        let workers: Vec<_> = (0..jobs).map(|_| scope.spawn(work)).collect();
        workers.into_iter().try_for_each(|worker| worker.join().map_err(|_| "a compiling thread panicked")?)
    })
}

/// Compiles `source`, unless it, its headers and the command are as they were last time.
fn compile(nvcc: &str, source: &Path, out_dir: &Path) -> Result<()> {
    let name = source.file_stem().unwrap_or_default().to_string_lossy();
    let fatbin = out_dir.join(format!("{name}.fatbin"));
    let mut command = Command::new(nvcc);
    command.args(["--fatbin", "-O3", "-std=c++17"]);
    command.args(if name.ends_with("_sm90") { HOPPER } else { PORTABLE });
    command.arg(source).arg("-o").arg(&fatbin);

    let mut hasher = DefaultHasher::new();
    format!("{command:?}").hash(&mut hasher);
    hash_with_headers(source, &mut BTreeSet::new(), &mut hasher)?;
    let stamp = fatbin.with_extension("stamp");
    let fingerprint = hasher.finish().to_string();
    if fatbin.exists() && fs::read_to_string(&stamp).is_ok_and(|last| last == fingerprint) {
        return Ok(());
    }

    fs::write(&stamp, "")?;
    let status = command
        .status()
        .map_err(|error| format!("cannot run {nvcc} ({error}): put nvcc on the PATH, or set NVCC to its path"))?;
    if !status.success() {
        return Err(format!("{nvcc} failed on {}", source.display()).into());
    }
    Ok(fs::write(stamp, fingerprint)?)
}

fn hash_with_headers(file: &Path, seen: &mut BTreeSet<PathBuf>, hasher: &mut DefaultHasher) -> Result<()> {
    let text = fs::read_to_string(file).map_err(|error| format!("{}: {error}", file.display()))?;
    if !seen.insert(file.canonicalize()?) {
        return Ok(());
    }
    text.hash(hasher);
    for header in text.lines().filter_map(|line| line.trim().strip_prefix("#include \"")?.split('"').next()) {
        hash_with_headers(&file.with_file_name(header), seen, hasher)?;
    }
    Ok(())
}
