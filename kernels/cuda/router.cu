// Chooses each token's experts, and their weights. A warp takes a token.
#include <float.h>
#include <math.h>

#include "common.cuh"
#include "warp.cuh"

// `src/experts/router.rs` has the same limit and fields.
constexpr int MAX_EXPERTS = 1024, WARPS = 4;

struct Router {
    const float *bias, *scales;  // null, or one for each expert
    int tokens, experts, chosen, groups, kept_groups;
    float logit_scale, factor;
    bool is_sigmoid, renormalises;
};

// The first of the largest of `count` keys, which then becomes minus infinity.
INLINE int take_largest(float* keys, int count) {
    float best = -INFINITY;
    int at = 0;
    for (int index = threadIdx.x % 32; index < count; index += 32)
        if (keys[index] > best) best = keys[index], at = index;
    const float largest = warp_max(best);
    at = __reduce_min_sync(WARP, best == largest ? at : count);
    __syncwarp();
    if (threadIdx.x % 32 == 0) keys[at] = -INFINITY;
    __syncwarp();
    return at;
}

// Rules out the experts of all but the best groups. A group scores the sum of its best two.
INLINE void keep_best_groups(const Router& p, float* keys, float* of_groups) {
    const int lane = threadIdx.x % 32, size = p.experts / p.groups;
    for (int group = lane; group < p.groups; group += 32) {
        float first = -FLT_MAX, second = -FLT_MAX;
        for (int i = group * size; i < (group + 1) * size; ++i)
            second = fmaxf(second, fminf(first, keys[i])), first = fmaxf(first, keys[i]);
        of_groups[group] = fmaxf(first + second, -FLT_MAX);
    }
    __syncwarp();
    for (int i = 0; i < p.kept_groups; ++i) take_largest(of_groups, p.groups);
    for (int expert = lane; expert < p.experts; expert += 32)
        if (of_groups[expert / size] != -INFINITY) keys[expert] = -INFINITY;
    __syncwarp();
}

// What a token's chosen scores are divided by.
INLINE float divisor(const Router& p, const float* scores, const uint32_t* chosen) {
    float sum = 0.f;
    for (int i = threadIdx.x % 32; i < p.chosen; i += 32) sum += scores[chosen[i]];
    return p.renormalises ? warp_sum(sum) + 1e-20f : 1.f;
}

KERNEL route(const __grid_constant__ Router p, const float* logits, float* scores, uint32_t* chosen, float* weights) {
    __shared__ float all_keys[WARPS][MAX_EXPERTS], all_groups[WARPS][MAX_EXPERTS / 2];
    const size_t token = grid_thread() / 32;
    const int lane = threadIdx.x % 32;
    if (token >= p.tokens) return;
    logits += token * p.experts, scores += token * p.experts, chosen += token * p.chosen, weights += token * p.chosen;
    float *keys = all_keys[threadIdx.x / 32], largest = -INFINITY, sum = 0.f;
    const auto logit = [&](int expert) { return __fmul_rn(logits[expert], p.logit_scale); };
    for (int expert = lane; expert < p.experts; expert += 32) largest = fmaxf(largest, logit(expert));
    largest = warp_max(largest);
    for (int expert = lane; expert < p.experts; expert += 32) sum += expf(logit(expert) - largest);
    sum = warp_sum(sum);
    for (int expert = lane; expert < p.experts; expert += 32) {
        const float score = p.is_sigmoid ? 1.f / (1.f + expf(-logit(expert))) : expf(logit(expert) - largest) / sum;
        scores[expert] = score;
        // A token whose scores are not numbers still gets experts, so that its NaNs reach the loss.
        keys[expert] = fmaxf(score + (p.bias ? p.bias[expert] : 0.f), -FLT_MAX);
    }
    __syncwarp();
    if (p.kept_groups < p.groups) keep_best_groups(p, keys, all_groups[threadIdx.x / 32]);
    for (int i = 0; i < p.chosen; ++i) {
        const int expert = take_largest(keys, p.experts);
        if (lane == 0) chosen[i] = expert;
    }
    __syncwarp();
    const float factor = p.factor / divisor(p, scores, chosen);
    for (int i = lane; i < p.chosen; i += 32) weights[i] = scores[chosen[i]] * factor * (p.scales ? p.scales[chosen[i]] : 1.f);
}

// `slopes` is null, or a gradient that every token's scores get. `scale_terms` is null, or zeros that take the token's
// part of the scales' gradient.
KERNEL route_backward(const __grid_constant__ Router p, const float* scores, const uint32_t* chosen,
                      const float* d_weights, const float* slopes, float* d_logits, float* scale_terms) {
    __shared__ float all_grads[WARPS][MAX_EXPERTS];
    const size_t token = grid_thread() / 32;
    const int lane = threadIdx.x % 32;
    if (token >= p.tokens) return;
    scores += token * p.experts, chosen += token * p.chosen, d_weights += token * p.chosen;
    float *grads = all_grads[threadIdx.x / 32], mean = 0.f, weighted = 0.f;
    for (int expert = lane; expert < p.experts; expert += 32) grads[expert] = slopes ? slopes[expert] : 0.f;
    __syncwarp();
    const float inverse = 1.f / divisor(p, scores, chosen);
    const auto d_share = [&](int i) { return d_weights[i] * p.factor * (p.scales ? p.scales[chosen[i]] : 1.f); };
    for (int i = lane; i < p.chosen; i += 32) mean += d_share(i) * scores[chosen[i]] * inverse;
    mean = p.renormalises ? warp_sum(mean) : 0.f;
    for (int i = lane; i < p.chosen; i += 32) {
        grads[chosen[i]] += (d_share(i) - mean) * inverse;
        if (scale_terms) scale_terms[token * p.experts + chosen[i]] = d_weights[i] * p.factor * scores[chosen[i]] * inverse;
    }
    __syncwarp();
    for (int expert = lane; expert < p.experts; expert += 32) weighted += grads[expert] * scores[expert];
    weighted = warp_sum(weighted);
    for (int expert = lane; expert < p.experts; expert += 32) {
        const float rest = p.is_sigmoid ? grads[expert] * (1.f - scores[expert]) : grads[expert] - weighted;
        d_logits[token * p.experts + expert] = scores[expert] * rest * p.logit_scale;
    }
}
