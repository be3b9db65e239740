// Draws a token from each row of logits. A block takes a row. `src/draw.rs` explains the method.
#include <math.h>

#include "common.cuh"
#include "dropout.cuh"

struct Draw {
    float temperature, top_p;
    uint32_t top_k;
};

constexpr uint32_t NO_TOKEN = 0xffffffffu;

// Unsigned integers in the order of the numbers.
INLINE uint32_t rank_of(float value) {
    const uint32_t bits = __float_as_uint(value + 0.f);
    return bits >> 31 ? ~bits : bits | 0x80000000u;
}

INLINE float gumbel(uint2 key, uint32_t token) {
    const uint32_t bits = dropout_scramble(dropout_scramble(key.x + token * DROPOUT_GOLDEN) ^ key.y);
    return -__logf(-log1pf(-fminf((float(bits) + 0.5f) * 0x1p-32f, 1.f - 0x1p-24f)));
}

template <typename T>
INLINE void draw(const T* row, uint32_t count, uint2 key, Draw p, uint32_t* chosen) {
    __shared__ float scratch[32];
    __shared__ unsigned long long wide[32];
    const auto for_logits = [&](auto visit) {
        const uint32_t packed = aligned(row) ? count / PACK * PACK : 0;
#pragma unroll 2
        for (uint32_t first = threadIdx.x * PACK; first < packed; first += blockDim.x * PACK) {
            const Pack<PACK> logits = load<PACK>(row + first);
            FOR_LANES(i, PACK) visit(first + i, logits[i]);
        }
        for (uint32_t i = packed + threadIdx.x; i < count; i += blockDim.x) visit(i, load<1>(row + i)[0]);
    };
    float max = -INFINITY;
    for_logits([&](uint32_t, float logit) { max = fmaxf(max, logit == logit ? logit : INFINITY); });
    max = block_reduce(max, -INFINITY, scratch, [](float a, float b) { return fmaxf(a, b); });
    if (!isfinite(max)) return void(*chosen = NO_TOKEN);

    const float inverse = 1.f / p.temperature;
    const auto total_from = [&](uint32_t least, auto weight) {
        float sum = 0.f;
        for_logits([&](uint32_t, float logit) { sum += rank_of(logit) >= least ? weight(logit) : 0.f; });
        __syncthreads();
        return block_sum(sum, scratch);
    };
    // The highest rank from which on the weights come to `wanted`. 16-bit types leave the lowest bits unused.
    const auto threshold = [&](float wanted, auto weight) {
        uint32_t least = 0;
        for (uint32_t bit = 1u << 31; bit >= (sizeof(T) == 2 ? 1u << 13 : 1u); bit /= 2)
            if (total_from(least | bit, weight) >= wanted) least |= bit;
        return least;
    };
    const auto likelihood = [&](float logit) { return __expf((logit - max) * inverse); };
    const bool is_greedy = p.temperature == 0.f;
    uint32_t least = is_greedy || p.top_k == 0 || p.top_k >= count ? 0 : threshold(p.top_k, [](float) { return 1.f; });
    if (!is_greedy && p.top_p < 1.f) least = ::max(least, threshold(p.top_p * total_from(least, likelihood), likelihood));

    unsigned long long best = 0;
    for_logits([&](uint32_t token, float logit) {
        const float score = is_greedy ? logit : (logit - max) * inverse + gumbel(key, token);
        // Among equals the first token wins.
        if (rank_of(logit) >= least) best = ::max(best, (unsigned long long)rank_of(score) << 32 | ~token);
    });
    best = block_reduce(best, 0ull, wide, [](unsigned long long a, unsigned long long b) { return ::max(a, b); });
    if (threadIdx.x == 0) *chosen = ~uint32_t(best);
}

#define DRAW(T)                                                                                                       \
    KERNEL __launch_bounds__(1024) draw_##T(const T* logits, uint32_t count, const uint32_t* keys, Draw p, uint32_t* chosen) { \
        draw(logits + size_t(blockIdx.x) * count, count, {keys[2 * blockIdx.x], keys[2 * blockIdx.x + 1]}, p, chosen + blockIdx.x); \
    }
FOR_EACH_TYPE(DRAW)
