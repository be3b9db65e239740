//! Whether this build can use a machine's driver and GPUs. Nothing here calls CUDA, so it is tested without a GPU.

use candle_core::{Result, bail};

/// The driver's result codes.
const STUB_LIBRARY: u32 = 34;
const INSUFFICIENT_DRIVER: u32 = 35;
const NO_DEVICE: u32 = 100;
const INVALID_DEVICE: u32 = 101;
const SYSTEM_NOT_READY: u32 = 802;
const SYSTEM_DRIVER_MISMATCH: u32 = 803;
const COMPAT_NOT_SUPPORTED: u32 = 804;

/// Succeeds if a driver that failed to start with `code` only says that there is no GPU, and none was asked for.
/// `visible` is `CUDA_VISIBLE_DEVICES`.
pub(crate) fn check_has_no_gpu(code: u32, name: &str, visible: Option<&str>) -> Result<()> {
    let names_a_gpu = |list: &&str| {
        list.starts_with(|first: char| first.is_ascii_digit()) || list.starts_with("GPU-") || list.starts_with("MIG-")
    };
    let advice = match (code, visible.map(str::trim).filter(names_a_gpu)) {
        (NO_DEVICE, None) => return Ok(()),
        (NO_DEVICE | INVALID_DEVICE, Some(list)) => {
            &format!("CUDA_VISIBLE_DEVICES={list} must name GPUs that nvidia-smi lists, each once")
        }
        (STUB_LIBRARY, _) => "the toolkit's stub of libcuda was loaded, so take its folder out of LD_LIBRARY_PATH",
        (INSUFFICIENT_DRIVER, _) => "the driver is older than this build's CUDA",
        (SYSTEM_NOT_READY, _) => "a host with NVSwitch needs nvidia-fabricmanager to be running",
        (SYSTEM_DRIVER_MISMATCH, _) => {
            "libcuda and the kernel's module differ in version, as after an update until a reboot"
        }
        (COMPAT_NOT_SUPPORTED, _) => {
            "this GPU cannot use the cuda-compat libraries, so remove them or update the driver"
        }
        _ => "check nvidia-smi",
    };
    bail!("the CUDA driver cannot start ({name}, code {code}): {advice}")
}

/// Fails unless a GPU of this compute capability runs our kernels and candle's, of which `ptx` is one.
pub(crate) fn check_kernels_run(ordinal: usize, (major, minor): (i32, i32), ptx: &str) -> Result<()> {
    let gpu = format!("GPU {ordinal} has compute capability {major}.{minor}");
    if major < 8 {
        bail!("{gpu}, but candle-zero needs 8.0 (Ampere) or later")
    }
    let target = ptx.lines().find_map(|line| line.strip_prefix(".target sm_")?.split([',', ' ']).next());
    let Some(target) = target else { return Ok(()) };
    let Ok(number) = target.trim_end_matches(['a', 'f']).parse::<i32>() else { return Ok(()) };
    let built = (number / 10, number % 10);
    let runs = match target.chars().last() {
        Some('a') => (major, minor) == built,
        // For one family of GPUs.
        Some('f') => major == built.0 && minor >= built.1,
        _ => (major, minor) >= built,
    };
    if !runs {
        bail!(
            "{gpu}, but candle's kernels were built for sm_{target}: build again with CUDA_COMPUTE_CAP=80, which runs \
             on Ampere and all later GPUs"
        )
    }
    Ok(())
}

/// Fails unless a GPU of this compute capability runs our products in FP8.
pub(crate) fn check_has_fp8((major, minor): (i32, i32)) -> Result<()> {
    let reason = match (major, minor) {
        (9, 0) => return Ok(()),
        (8, ..9) => "has no FP8 arithmetic",
        _ => "has FP8 arithmetic, but not the instructions that candle-zero's FP8 kernels use",
    };
    bail!(
        "--fp8 needs a Hopper GPU such as the H100. This one, of compute capability {major}.{minor}, {reason}: leave the flag out"
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_hopper_multiplies_in_fp8() {
        check_has_fp8((9, 0)).unwrap();
        for (gpu, words) in
            [((8, 0), "8.0, has no FP8"), ((8, 6), "has no FP8"), ((8, 9), "kernels"), ((10, 0), "kernels")]
        {
            assert!(check_has_fp8(gpu).unwrap_err().to_string().contains(words), "{gpu:?}");
        }
    }

    #[test]
    fn only_the_lack_of_a_gpu_is_no_error() {
        for visible in [None, Some(""), Some("-1"), Some("NoDevFiles")] {
            check_has_no_gpu(NO_DEVICE, "NO_DEVICE", visible).unwrap();
        }
        for code in (1..1000).filter(|&code| code != NO_DEVICE) {
            let message = check_has_no_gpu(code, "ITS_NAME", None).unwrap_err().to_string();
            assert!(message.contains(&format!("ITS_NAME, code {code}")), "{message}");
        }
        for visible in ["7", "0,1", "GPU-8932f937", "MIG-1"] {
            let message = check_has_no_gpu(NO_DEVICE, "NO_DEVICE", Some(visible)).unwrap_err().to_string();
            assert!(message.contains(&format!("CUDA_VISIBLE_DEVICES={visible}")), "{message}");
        }
    }

    #[test]
    fn only_code_for_ampere_runs_on_every_gpu() {
        let gpus = [(7, 5), (8, 0), (8, 6), (8, 9), (9, 0), (10, 0), (10, 3), (12, 0), (12, 1)];
        let check = |gpu, target| check_kernels_run(0, gpu, &format!("// Made\n.version 9.0\n.target {target}\n"));
        for (target, expected) in [
            ("sm_80", &gpus[1..]),
            ("sm_89, debug", &gpus[3..]),
            ("sm_90a", &gpus[4..5]),
            ("sm_100f", &gpus[5..7]),
            ("sm_120a", &gpus[7..8]),
        ] {
            let running: Vec<_> = gpus.into_iter().filter(|&gpu| check(gpu, target).is_ok()).collect();
            assert_eq!(running, expected, "{target}");
        }
        assert!(check((10, 0), "sm_90a").unwrap_err().to_string().contains("CUDA_COMPUTE_CAP=80"));
    }
}
