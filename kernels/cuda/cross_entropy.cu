// The cross-entropy of rows of logits, which become their gradient in place.
//
// A block takes a row. Its first pass finds the maximum and the sum of exponentials together. Its second runs backwards,
// to start with what the caches took last. Rows are aligned, and padded to whole packs with arbitrary values.
#include <float.h>
#include <math.h>

#include "common.cuh"

// The packs that a thread loads before it uses any.
constexpr int DEPTH = 4;

// eˣ, with subnormal results flushed to zero, which saves `__expf`'s instructions for them.
INLINE float exp_flushed(float x) {
    float result;
    asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(x * 1.44269504f));
    return result;
}

// From a product to a logit. The cap is 0 where there is none.
struct Shaping {
    float scale, cap;

    template <bool CAPPED>
    INLINE float logit(float product) const {
        if (!CAPPED) return __fmul_rn(product, scale);
        return __fsub_rn(cap, __fdividef(2.f * cap, 1.f + exp_flushed(product * (2.f * scale / cap))));
    }
};

// Logits from `first` on, a block's width of packs apart, and minus infinity past the vocabulary. A pack that lies past
// the end is loaded from `first` instead, so that no branch comes between the loads.
template <bool CAPPED, typename T>
INLINE void load_logits(const T* row, uint32_t first, uint32_t vocabulary, Shaping shaping,
                        Pack<PACK> (&logits)[DEPTH]) {
    const uint32_t step = blockDim.x * PACK;
    FOR_LANES(d, DEPTH) logits[d] = load<PACK>(row + (first + d * step < vocabulary ? first + d * step : first));
    FOR_LANES(d, DEPTH) {
        const uint32_t column = first + d * step;
        FOR_LANES(i, PACK) logits[d][i] = shaping.logit<CAPPED>(logits[d][i]);
        if (column + PACK > vocabulary) {
            FOR_LANES(i, PACK) if (column + i >= vocabulary) logits[d][i] = -INFINITY;
        }
    }
}

template <bool CAPPED, typename T>
INLINE void cross_entropy(T* all_logits, const uint32_t* labels, float* losses, Shaping shaping, float smoothing,
                          float grad_scale, bool differentiate, uint32_t vocabulary, size_t stride) {
    __shared__ float scratch[3][32];
    T* row = all_logits + blockIdx.x * stride;
    const uint32_t label = labels[blockIdx.x], step = blockDim.x * PACK;
    const float at_label = threadIdx.x == 0 ? shaping.logit<CAPPED>(load<1>(row + label)[0]) : 0.f;

    Pack<PACK> logits[DEPTH];
    float own_max = -FLT_MAX, own_sum = 0.f, own_logits = 0.f;
    int64_t first = threadIdx.x * PACK;
    for (; first < vocabulary; first += DEPTH * step) {
        load_logits<CAPPED>(row, first, vocabulary, shaping, logits);
        const float before = own_max;
        FOR_LANES(d, DEPTH) FOR_LANES(i, PACK) own_max = fmaxf(own_max, logits[d][i]);
        float sum = 0.f;
        FOR_LANES(d, DEPTH) FOR_LANES(i, PACK) sum += exp_flushed(logits[d][i] - own_max);
        own_sum = own_sum * exp_flushed(before - own_max) + sum;
        if (smoothing > 0.f) {
            FOR_LANES(d, DEPTH) FOR_LANES(i, PACK) own_logits += logits[d][i] == -INFINITY ? 0.f : logits[d][i];
        }
    }
    const float max = block_reduce(own_max, -FLT_MAX, scratch[0], [](float a, float b) { return fmaxf(a, b); });
    const float sum = block_sum(own_sum * exp_flushed(own_max - max), scratch[1]);
    const float spread = smoothing > 0.f ? smoothing * (at_label - block_sum(own_logits, scratch[2]) / vocabulary) : 0.f;
    if (threadIdx.x == 0) losses[blockIdx.x] = logf(sum) + (max - at_label) + spread;
    if (!differentiate) return;

    const float factor = grad_scale / sum, of_each = grad_scale * smoothing / vocabulary;
    const float of_label = grad_scale * (1.f - smoothing);
    while ((first -= DEPTH * step) >= 0) {
        load_logits<CAPPED>(row, first, vocabulary, shaping, logits);
        FOR_LANES(d, DEPTH) {
            const uint32_t column = first + d * step;
            const Pack<PACK> capped = logits[d];
            FOR_LANES(i, PACK) logits[d][i] = exp_flushed(logits[d][i] - max) * factor - of_each;
            if (label - column < PACK) {
                FOR_LANES(i, PACK) if (column + i == label) logits[d][i] -= of_label;
            }
            if (CAPPED) {
                const float inverse = 1.f / (shaping.cap * shaping.cap);
                FOR_LANES(i, PACK) logits[d][i] *= fmaxf(0.f, 1.f - capped[i] * capped[i] * inverse);
            }
            if (column < vocabulary) store(row + column, logits[d]);
        }
    }
}

#define CROSS_ENTROPY(NAME, CAPPED, T)                                                                          \
    KERNEL __launch_bounds__(1024) NAME##_##T(T* logits, const uint32_t* labels, const float* weights,          \
                                              float* losses, float scale, float cap, float smoothing,           \
                                              float grad_scale, bool differentiate, size_t vocabulary,          \
                                              size_t stride) {                                                  \
        if (weights) grad_scale *= weights[blockIdx.x];                                                         \
        cross_entropy<CAPPED>(logits, labels, losses, {scale, cap}, smoothing, grad_scale, differentiate,       \
                              vocabulary, stride);                                                              \
    }
#define BOTH(T) CROSS_ENTROPY(cross_entropy, false, T) CROSS_ENTROPY(capped_cross_entropy, true, T)
FOR_EACH_TYPE(BOTH)

KERNEL sum_losses(const float* losses, float* total, size_t count) {
    const double sum = sum_in_block(losses, count);
    if (threadIdx.x == 0) *total = float(sum);
}
