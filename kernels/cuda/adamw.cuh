// The AdamW update of a few neighbouring elements.
#pragma once
#include "common.cuh"

// As in `src/adamw.rs`.
struct Factors {
    float grad_scale, decay, first_share, beta2, second_share, root_correction, eps, step_size;
};

// Every rounding is spelt out, so that an element's update does not depend on its shard's alignment.
template <int N>
INLINE void update(Pack<N>& p, Pack<N>& m, Pack<N>& v, const Pack<N>& grads, Factors f) {
    FOR_LANES(i, N) {
        const float g = __fmul_rn(grads[i], f.grad_scale);
        m[i] = fmaf(f.first_share, g - m[i], m[i]);
        v[i] = fmaf(f.second_share * g, g, f.beta2 * v[i]);
        p[i] = fmaf(-f.step_size, m[i] / fmaf(sqrtf(v[i]), f.root_correction, f.eps), p[i] * f.decay);
    }
}

// Returns the new master weights.
template <int N, typename G>
INLINE Pack<N> update(float* master, float* first, float* second, const G* grad, Factors f, size_t index) {
    const Pack<N> grads = load<N>(grad + index);
    Pack<N> p = load<N>(master + index), m = load<N>(first + index), v = load<N>(second + index);
    update(p, m, v, grads, f);
    store(master + index, p), store(first + index, m), store(second + index, v);
    return p;
}
