// What both forms of attention in generation share. Each sequence has one new token, whose key and value join the cache.
#pragma once
#include <math_constants.h>

#include "view.cuh"
#include "warp.cuh"

// `src/attention/decode.rs` has the same fields in these two.
struct __align__(16) Span {
    int prompt_start, prompt_length, own_start, own_length;
};

struct Decode {
    View q, k, v, out, keys, values;
    const Span* spans;
    const float* sinks;  // null without them
    int heads, kv_heads, sequences, window;
    float scale, cap;  // the cap is 0 where there is none

    // A sequence's own rows lie among those of all others, in the order of time.
    INLINE size_t row(const Span& own, int key) const {
        return key < own.prompt_length ? own.prompt_start + key : own.own_start + size_t(key - own.prompt_length) * sequences;
    }

    // In base 2.
    INLINE float score(float product) const { return LOG2_E * (cap == 0.f ? product * scale : cap * tanhf(product * scale / cap)); }

    // What makes weights that are relative to `maximum`, and add up to `total`, into probabilities.
    INLINE float normaliser(int head, float maximum, float total) const {
        return 1.f / (total + (sinks ? exp2f(sinks[head] * LOG2_E - maximum) : 0.f));
    }

    // By the whole block. Blocks that share a head write the same values.
    template <typename T>
    INLINE void append(int sequence, int kv_head, size_t row) const {
        for (int i = threadIdx.x; i < k.width; i += blockDim.x) *keys.at<T>(row, kv_head, i) = *k.at<T>(sequence, kv_head, i);
        for (int i = threadIdx.x; i < v.width; i += blockDim.x) *values.at<T>(row, kv_head, i) = *v.at<T>(sequence, kv_head, i);
        __syncthreads();
    }
};
