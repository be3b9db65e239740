//! The number of threads of a rank that is a process. Our kernels and candle's both read it from rayon's variable.
#![allow(unsafe_code)]

pub const VARIABLE: &str = "RAYON_NUM_THREADS";

/// Like rayon, it takes anything but a positive number for none.
pub fn given() -> Option<usize> {
    std::env::var(VARIABLE).ok()?.parse().ok().filter(|&threads| threads > 0)
}

/// Divides the cores among the host's ranks, unless the user has. It must be called before any thread is started.
pub(super) fn divide(ranks_on_host: usize) {
    if ranks_on_host > 1 && given().is_none() {
        let threads = candle_zero_kernels::cores::threads_for_each(ranks_on_host);
        // SAFETY: no other thread is there to read the environment. A command makes its `Launch` before it starts one,
        // and a second `Launch` finds the variable set.
        unsafe { std::env::set_var(VARIABLE, threads.to_string()) };
    }
}
