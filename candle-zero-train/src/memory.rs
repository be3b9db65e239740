//! Peak memory, as the operating system and the GPU's allocator count it.

use candle_core::{Device, Result};

/// This process's peak resident memory. `None` on systems other than Linux.
pub fn host_peak_bytes() -> Option<u64> {
    // Not `getrusage`, whose figure a process inherits from the one that started it.
    kibibyte_field("/proc/self/status", "VmHWM:")
}

/// In bytes.
pub(crate) fn kibibyte_field(file: impl AsRef<std::path::Path>, name: &str) -> Option<u64> {
    let text = std::fs::read_to_string(file).ok()?;
    let kibibytes = text.lines().find_map(|line| line.strip_prefix(name))?.trim().strip_suffix(" kB")?;
    Some(kibibytes.parse::<u64>().ok()? * 1024)
}

/// The peak of this process's allocations on a GPU. On the CPU, [`host_peak_bytes`], which covers all thread ranks.
pub fn peak_bytes(device: &Device) -> Result<Option<u64>> {
    match device {
        #[cfg(feature = "cuda")]
        Device::Cuda(_) => candle_zero_kernels::cuda::peak_bytes(device).map(Some),
        _ => Ok(host_peak_bytes()),
    }
}
