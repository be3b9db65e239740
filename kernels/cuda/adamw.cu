// The AdamW update.
#include "common.cuh"

// As in `src/adamw.rs`.
struct Factors {
    float grad_scale, decay, first_share, beta2, second_share, root_correction, eps, step_size;
};

// Every rounding is spelt out, so that an element's update does not depend on its shard's alignment.
template <typename G, typename W>
INLINE void adamw(float* master, float* first, float* second, const G* grad, W* weights, Factors f, size_t count) {
    for_elements<4>(count, aligned(master, first, second, grad, weights), [&](auto lanes, size_t index) {
        constexpr int N = decltype(lanes)::N;
        const Pack<N> grads = load<N>(grad + index);
        Pack<N> p = load<N>(master + index), m = load<N>(first + index), v = load<N>(second + index);
        FOR_LANES(i, N) {
            const float g = __fmul_rn(grads[i], f.grad_scale);
            m[i] = fmaf(f.first_share, g - m[i], m[i]);
            v[i] = fmaf(f.second_share * g, g, f.beta2 * v[i]);
            p[i] = fmaf(-f.step_size, m[i] / fmaf(sqrtf(v[i]), f.root_correction, f.eps), p[i] * f.decay);
        }
        store(master + index, p), store(first + index, m), store(second + index, v);
        if (weights) store(weights + index, p);
    });
}

#define ADAMW(G, W)                                                                                                \
    KERNEL adamw_##G##_##W(float* master, float* first, float* second, const G* grad, W* weights, Factors factors, \
                           size_t count) {                                                                         \
        adamw(master, first, second, grad, weights, factors, count);                                               \
    }
FOR_EACH_TYPE_PAIR(ADAMW)
