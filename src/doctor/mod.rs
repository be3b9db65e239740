//! `candle-zero doctor`: what this build has, what it finds on the machine, and what is missing.

mod ranks;

use std::path::PathBuf;

use candle_core::Result;
use candle_zero::{Launcher, ZeroConfig};
use candle_zero_train::Limits;
use clap::Args;
use indicatif::HumanBytes;

use crate::console::print_result;
use crate::failure::Failure;
use crate::flags::DeviceKind;
use crate::flags::values::count;
use crate::launch::Launch;

#[derive(Args)]
pub struct Flags {
    /// On several, measure the collectives and compare a tiny run with one rank's [default: the launcher's, else every GPU]
    #[arg(long, value_parser = count)]
    ranks: Option<usize>,
    /// What those ranks compute on [default: cuda, if there is a GPU]
    #[arg(long, ignore_case = true)]
    device: Option<DeviceKind>,
}

pub fn run(flags: &Flags) -> std::result::Result<(), Failure> {
    let launch = Launch::new(flags.device, flags.ranks);
    if !launch.as_ref().is_ok_and(|launch| launch.is_rank) {
        describe().map_err(Failure::WhileRunning)?;
    }
    let launch = match launch {
        // What keeps the GPUs from starting is among the findings.
        Err(_) if flags.ranks.is_none() && flags.device.is_none() => return Ok(()),
        launch => launch.map_err(Failure::BadInput)?,
    };
    if launch.ranks == 1 {
        return Ok(());
    }
    launch.meet().map_err(Failure::WhileRunning)?;
    let per_host =
        Launcher::from_env().map_err(Failure::BadInput)?.map_or(launch.ranks, |launcher| launcher.local_size);
    launch.run(|group| ranks::check(&group, per_host))
}

fn print(name: &str, finding: &str) -> Result<()> {
    print_result(format_args!("{name:15}{finding}"))
}

fn describe() -> Result<()> {
    let cores = std::thread::available_parallelism().map_or(1, usize::from);
    let memory = Limits::of_machine(&ZeroConfig::stage3(), false, 1, None)?.host;
    let mut lines = vec![
        (
            "candle-zero",
            format!("{} on {} {}", env!("CARGO_PKG_VERSION"), std::env::consts::OS, std::env::consts::ARCH),
        ),
        ("CPU", format!("{cores} cores{}", vector_instructions())),
        (
            "memory",
            memory.map_or("unknown".to_owned(), |bytes| {
                format!("{}, with swap and within the control group's limit", HumanBytes(bytes))
            }),
        ),
        ("disk offload", (if cfg!(target_os = "linux") { "yes" } else { "no: it needs Linux" }).to_owned()),
        ("stock models", feature(cfg!(feature = "stock"), "stock", None)),
        ("CUDA", feature(cfg!(feature = "cuda"), "cuda", Some(("nvcc", "the CUDA toolkit and NCCL")))),
        ("NVIDIA driver", driver().unwrap_or("none found".to_owned())),
    ];
    #[cfg(feature = "cuda")]
    lines.extend(gpus());
    lines.push(("MPI", feature(cfg!(feature = "mpi"), "mpi", Some(("mpicc", "MPI's development files and libclang")))));
    let launchers: Vec<_> = ["torchrun", "mpirun", "srun"].into_iter().filter(|name| on_path(name).is_some()).collect();
    lines.push(("launchers", if launchers.is_empty() { "none on PATH".to_owned() } else { launchers.join(", ") }));
    // Names only: a token is a secret, and an endpoint may hold one.
    let variables = ["HF_HOME", "HF_HUB_CACHE", "HF_ENDPOINT", "HF_TOKEN", "HF_HUB_OFFLINE"];
    let set: Vec<_> = variables.into_iter().filter(|name| std::env::var_os(name).is_some()).collect();
    lines.push(("Hub variables", if set.is_empty() { "none set".to_owned() } else { set.join(", ") }));
    lines.iter().try_for_each(|(name, finding)| print(name, finding))
}

/// `needs` is a program that the feature's build calls, and what to install to get it.
fn feature(is_built: bool, name: &str, needs: Option<(&str, &str)>) -> String {
    if is_built {
        return "in this build".to_owned();
    }
    let tools = needs.map(|(program, package)| match on_path(program) {
        Some(path) => format!(" (found {})", path.display()),
        None => format!(" (first install {package}: there is no {program} on PATH)"),
    });
    format!("not in this build: `cargo build --release --features {name}`{}", tools.unwrap_or_default())
}

fn on_path(program: &str) -> Option<PathBuf> {
    std::env::split_paths(&std::env::var_os("PATH")?).map(|folder| folder.join(program)).find(|path| path.is_file())
}

fn vector_instructions() -> &'static str {
    #[cfg(target_arch = "x86_64")]
    match (is_x86_feature_detected!("avx512f"), is_x86_feature_detected!("avx2")) {
        (true, _) => ", AVX-512",
        (false, true) => ", AVX2",
        (false, false) => ", without AVX2: CPU ranks will be slow",
    }
    #[cfg(not(target_arch = "x86_64"))]
    ""
}

fn driver() -> Option<String> {
    let text = std::fs::read_to_string("/proc/driver/nvidia/version").ok()?;
    let is_version = |word: &&str| word.contains('.') && word.starts_with(|first: char| first.is_ascii_digit());
    text.split_whitespace().find(is_version).map(str::to_owned)
}

#[cfg(feature = "cuda")]
fn gpus() -> Vec<(&'static str, String)> {
    use candle_core::cuda::WrapErr;
    use candle_core::cuda::cudarc::nccl::result::get_nccl_version;
    use candle_zero_kernels::cuda;

    use crate::failure::message;

    let describe = |ordinal| -> Result<String> {
        let gpu = cuda::open(ordinal)?.as_cuda_device()?.cuda_stream().context().clone();
        let ((major, minor), memory) = (gpu.compute_capability().w()?, HumanBytes(gpu.total_mem().w()? as u64));
        Ok(format!("{ordinal}: {}, {memory}, compute capability {major}.{minor}", gpu.name().w()?))
    };
    let findings = match cuda::device_count() {
        Ok(0) => vec!["none is visible: check nvidia-smi and CUDA_VISIBLE_DEVICES".to_owned()],
        Ok(count) => (0..count).map(|ordinal| describe(ordinal).unwrap_or_else(|error| message(&error))).collect(),
        Err(error) => vec![message(&error)],
    };
    let mut lines: Vec<_> = findings.into_iter().map(|finding| ("GPU", finding)).collect();
    let version = get_nccl_version().map(|code| format!("{}.{}.{}", code / 10_000, code / 100 % 100, code % 100));
    lines.push(("NCCL", version.unwrap_or_else(|error| format!("does not answer: {error:?}"))));
    lines
}
