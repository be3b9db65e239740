// Takes the place of a collective: see `src/cuda/stand_in.rs`.
#include "common.cuh"

INLINE uint64_t nanoseconds() {
    uint64_t now;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
    return now;
}

// `from` may be the start of `to`, and the other way round.
KERNEL stand_in(const uint4* from, size_t from_len, uint4* to, size_t to_len, uint64_t duration) {
    const uint64_t start = nanoseconds();
    const size_t part = min(from_len, to_len), step = grid_threads();
    for (size_t first = grid_thread(); first < part; first += 4 * step) {
        uint4 own[4];
        FOR_LANES(i, 4) if (first + i * step < part) own[i] = from[first + i * step];
        for (size_t copy = 0; copy + part <= to_len; copy += part) {
            FOR_LANES(i, 4) if (first + i * step < part) to[copy + first + i * step] = own[i];
        }
    }
    while (nanoseconds() - start < duration) __nanosleep(500);
}
