// Counter-based random values. `src/random.rs` has the same generator.
#include "common.cuh"

constexpr uint64_t GOLDEN = 0x9e3779b97f4a7c15ull;

INLINE uint64_t scramble(uint64_t x) {
    x = (x ^ (x >> 30)) * 0xbf58476d1ce4e5b9ull;
    x = (x ^ (x >> 27)) * 0x94d049bb133111ebull;
    return x ^ (x >> 31);
}

KERNEL fill_random(float* out, bool normal, float shift, float scale, uint64_t key, size_t first, size_t count) {
    const uint64_t seed = scramble(key + GOLDEN);
    for (size_t index = grid_thread(); index < count; index += grid_threads()) {
        const uint64_t bits = scramble(seed + (first + index + 1) * GOLDEN);
        float value = float(uint32_t(bits) & 0xffffffu) * 0x1p-24f;
        if (normal) {
            const float positive = (float(uint32_t(bits >> 33)) + 0.5f) * 0x1p-31f;
            value = sqrtf(-2.f * logf(positive)) * sinpif(value - 0.5f);
        }
        out[index] = shift + __fmul_rn(scale, value);
    }
}
