// Gradient descent with at most one moment.
#include "common.cuh"

// As in `src/descent.rs`.
struct Descent {
    float grad_scale, l2, direction[2], momentum[2], shrink, rate;
    bool is_signed;
};

// Every rounding is spelt out, so that an element's update does not depend on its shard's alignment.
template <typename G>
INLINE void descend(float* weights, float* moment, const G* grad, Descent f, size_t count) {
    for_elements<4>(count, aligned(weights, moment, grad), [&](auto lanes, size_t index) {
        constexpr int N = decltype(lanes)::N;
        const Pack<N> grads = load<N>(grad + index);
        Pack<N> w = load<N>(weights + index), m = moment ? load<N>(moment + index) : Pack<N>{};
        FOR_LANES(i, N) {
            const float g = fmaf(f.grad_scale, grads[i], f.l2 * w[i]);
            const float d = fmaf(f.direction[0], m[i], f.direction[1] * g);
            m[i] = fmaf(f.momentum[0], m[i], f.momentum[1] * g);
            w[i] = fmaf(-f.rate, f.is_signed ? float((d > 0) - (d < 0)) : d, f.shrink * w[i]);
        }
        store(weights + index, w);
        if (moment) store(moment + index, m);
    });
}

#define DESCEND(G)                                                                                    \
    KERNEL descend_##G(float* weights, float* moment, const G* grad, Descent factors, size_t count) { \
        descend(weights, moment, grad, factors, count);                                               \
    }
FOR_EACH_TYPE(DESCEND)
