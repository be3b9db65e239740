//! The cores of a host that has several ranks: how many threads each runs, and where.

/// The threads for each of a host's `ranks` processes. Cores that a launcher has divided already are not divided again.
pub fn threads_for_each(ranks: usize) -> usize {
    let usable = || std::thread::available_parallelism().map_or(1, usize::from);
    // The kernel cuts a request for all cores down to those of the job. Only the asking thread is affected.
    let of_job = std::thread::Builder::new().spawn(move || {
        affinity::set(&(0..affinity::MAX_CORES).collect::<Vec<_>>());
        usable()
    });
    divided(usable(), of_job.ok().and_then(|thread| thread.join().ok()).unwrap_or_else(usable), ranks)
}

fn divided(own_cores: usize, job_cores: usize, ranks: usize) -> usize {
    own_cores.min(job_cores / ranks.max(1)).max(1)
}

/// Sets the number of threads of the CPU kernels, which is possible only before their first use.
pub fn set_threads(threads: usize) -> candle_core::Result<()> {
    rayon::ThreadPoolBuilder::new().num_threads(threads).build_global().map_err(candle_core::Error::wrap)
}

/// Keeps this thread, and those that it starts from now on, on the cores of `list`, such as `0-15,32-47`. The memory
/// that they touch first then lies on those cores' NUMA node. It does nothing unless `threads` of them can be used: an
/// update on the host loses more by fewer cores than copies gain by being near.
pub fn stay_on(list: &str, threads: usize) {
    if let Some(cores) = usable_among(list, &affinity::get(), threads) {
        affinity::set(&cores);
    }
}

fn usable_among(list: &str, allowed: &[usize], threads: usize) -> Option<Vec<usize>> {
    let range = |item: &str| {
        let (first, last) = item.split_once('-').unwrap_or((item, item));
        Some(first.parse::<usize>().ok()?..=last.parse().ok()?)
    };
    let ranges = list.trim().split(',').map(range).collect::<Option<Vec<_>>>()?;
    let cores: Vec<_> =
        allowed.iter().copied().filter(|core| ranges.iter().any(|range| range.contains(core))).collect();
    (cores.len() >= threads.max(1)).then_some(cores)
}

/// The cores that the calling thread may run on. It only tunes speed, so a refusal leaves things as they are.
#[cfg(target_os = "linux")]
#[allow(unsafe_code)]
mod affinity {
    use libc::c_ulong;

    pub const MAX_CORES: usize = 8192;
    const BITS: usize = c_ulong::BITS as usize;

    pub fn get() -> Vec<usize> {
        let mut mask = [c_ulong::MIN; MAX_CORES / BITS];
        // SAFETY: the call writes at most the size that it is given, and a set of cores is an array of such words.
        unsafe { libc::sched_getaffinity(0, size_of_val(&mask), mask.as_mut_ptr().cast()) };
        (0..MAX_CORES).filter(|core| (mask[core / BITS] >> (core % BITS)) & 1 == 1).collect()
    }

    pub fn set(cores: &[usize]) {
        let mut mask = [c_ulong::MIN; MAX_CORES / BITS];
        cores.iter().for_each(|core| mask[core / BITS] |= 1 << (core % BITS));
        // SAFETY: the call reads at most the size that it is given, and a set of cores is an array of such words.
        unsafe { libc::sched_setaffinity(0, size_of_val(&mask), mask.as_ptr().cast()) };
    }
}

#[cfg(not(target_os = "linux"))]
mod affinity {
    pub const MAX_CORES: usize = 0;

    pub fn get() -> Vec<usize> {
        Vec::new()
    }

    pub fn set(_: &[usize]) {}
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn cores_are_divided_once() {
        // Unbound; bound to a core each; to four each; to one of two sockets; and more ranks than cores.
        for (own, of_job, ranks, threads) in
            [(64, 64, 8, 8), (1, 64, 8, 1), (4, 64, 8, 4), (32, 64, 4, 16), (2, 2, 3, 1)]
        {
            assert_eq!(divided(own, of_job, ranks), threads);
        }
    }

    #[test]
    fn ranks_stay_near_their_gpu_only_if_that_costs_no_core() {
        let (near, all): (_, Vec<_>) = ("4-7,12-15\n", (0..16).collect());
        assert_eq!(usable_among(near, &all, 8), Some(vec![4, 5, 6, 7, 12, 13, 14, 15]));
        assert_eq!(usable_among(near, &all, 16), None);
        assert_eq!(usable_among(near, &all[2..6], 2), Some(vec![4, 5]));
        assert_eq!(usable_among(near, &all[..4], 1), None);
        assert_eq!(usable_among("", &all, 1), None);
    }

    #[cfg(target_os = "linux")]
    #[test]
    fn later_threads_stay_where_their_parent_does() {
        let last = affinity::get().pop().unwrap();
        let of_a_later_thread = move || {
            stay_on(&last.to_string(), 1);
            (threads_for_each(1), std::thread::spawn(affinity::get).join().unwrap())
        };
        assert_eq!(std::thread::spawn(of_a_later_thread).join().unwrap(), (1, vec![last]));
    }
}
