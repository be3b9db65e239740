// How far rows of a student's logits are from a teacher's. They become their gradient in place. A block takes a row.
#include <float.h>

#include "common.cuh"

// `src/divergence.rs` has the same fields, and the formulas.
struct Divergence {
    float beta, scale, cap, grad_scale;
    uint32_t vocabulary, differentiate;
};

template <typename Logit>
INLINE float log_sum_exp(uint32_t count, float (&scratch)[2][32], Logit logit) {
    float own_max = -FLT_MAX, sum = 0.f;
#pragma unroll 4
    for (uint32_t i = threadIdx.x; i < count; i += blockDim.x) own_max = fmaxf(own_max, logit(i));
    const float max = block_reduce(own_max, -FLT_MAX, scratch[0], [](float a, float b) { return fmaxf(a, b); });
#pragma unroll 4
    for (uint32_t i = threadIdx.x; i < count; i += blockDim.x) sum += expf(logit(i) - max);
    return max + logf(block_sum(sum, scratch[1]));
}

// One word's share of the loss, its probability, and that times the loss's slope in it.
INLINE float3 terms(float beta, float log_student, float log_teacher) {
    const float student = expf(log_student), teacher = expf(log_teacher), gap = log_student - log_teacher;
    if (beta == 0.f) return {-teacher * gap, student, -teacher};
    if (beta == 1.f) return {student * gap, student, student * gap};
    // The logarithm of the mixture over the likelier of the two.
    const float rest = log1pf((gap > 0.f ? beta : 1.f - beta) * expm1f(-fabsf(gap)));
    const float own = (1.f - beta) * student * (fminf(gap, 0.f) - rest);
    return {own + beta * teacher * (fminf(-gap, 0.f) - rest), student, own};
}

template <typename T>
INLINE void divergence(T* row, const T* teacher, float* loss, Divergence p) {
    __shared__ float scratch[3][2][32];
    const auto own = [&](uint32_t i) {
        const float logit = load<1>(row + i)[0] * p.scale;
        return p.cap == 0.f ? logit : p.cap * tanhf(logit / p.cap);
    };
    const auto other = [&](uint32_t i) { return load<1>(teacher + i)[0]; };
    const float own_sum = log_sum_exp(p.vocabulary, scratch[0], own), other_sum = log_sum_exp(p.vocabulary, scratch[1], other);
    float sum = 0.f, mean = 0.f;
#pragma unroll 4
    for (uint32_t i = threadIdx.x; i < p.vocabulary; i += blockDim.x) {
        const float3 term = terms(p.beta, own(i) - own_sum, other(i) - other_sum);
        sum += term.x, mean += term.z;
    }
    sum = block_sum(sum, scratch[2][0]), mean = block_sum(mean, scratch[2][1]);
    if (threadIdx.x == 0) *loss = sum;
    if (!p.differentiate) return;
#pragma unroll 4
    for (uint32_t i = threadIdx.x; i < p.vocabulary; i += blockDim.x) {
        const float logit = own(i), squeezed = p.cap == 0.f ? 0.f : logit / p.cap;
        const float3 term = terms(p.beta, logit - own_sum, other(i) - other_sum);
        store(row + i, Pack<1>{(term.z - term.y * mean) * (1.f - squeezed * squeezed) * p.grad_scale});
    }
}

#define DIVERGENCE(T)                                                                                                 \
    KERNEL __launch_bounds__(1024) divergence_##T(T* logits, size_t stride, const T* teacher, float* losses, Divergence p) { \
        divergence(logits + blockIdx.x * stride, teacher + size_t(blockIdx.x) * p.vocabulary, losses + blockIdx.x, p); \
    }
FOR_EACH_TYPE(DIVERGENCE)
