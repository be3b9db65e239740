//! The C library's allocator, under a memory limit.
#![allow(unsafe_code)]

/// glibc keeps freed buffers of up to 32 MiB for reuse, which is faster, but how many is beyond a plan. From now on it
/// gives all but small ones back.
pub fn return_freed_memory() {
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    // SAFETY: the call only sets a number that later allocations read, under the allocator's own lock.
    unsafe {
        libc::mallopt(libc::M_MMAP_THRESHOLD, 128 << 10);
    }
}
