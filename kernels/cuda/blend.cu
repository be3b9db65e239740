// A blend of two matrices, with a share for each column.
#include "strips.cuh"

template <typename T>
INLINE void forward(const T* x, const T* other, const T* share, T* y, size_t tokens, size_t width) {
    for_matrix(tokens, width, aligned(x, other, share, y), [&](auto lanes, size_t token, size_t column) {
        constexpr int N = decltype(lanes)::N;
        const size_t index = token * width + column;
        const Pack<N> others = load<N>(other + index), shares = load<N>(share + column);
        Pack<N> values = load<N>(x + index);
        FOR_LANES(i, N) values[i] = values[i] * shares[i] + others[i] * (1.f - shares[i]);
        store(y + index, values);
    });
}

template <typename T>
INLINE void backward(const T* __restrict__ dy, const T* __restrict__ x, const T* __restrict__ other, const T* share,
                     T* __restrict__ dx, T* __restrict__ d_other, float* partials, size_t tokens, size_t width) {
    if (grid_thread() >= width) return;
    const float own_share = load<1>(share + grid_thread())[0];
    float sum = 0.f;
    for_strip(tokens, width, [&](size_t, size_t index) {
        const float grad = load<1>(dy + index)[0];
        sum += grad * (load<1>(x + index)[0] - load<1>(other + index)[0]);
        store_or_add(dx + index, Pack<1>{grad * own_share}, true);
        store_or_add(d_other + index, Pack<1>{grad * (1.f - own_share)}, true);
    });
    partials[strip_sum(width)] = sum;
}

#define BLEND(T)                                                                                          \
    KERNEL blend_##T(const T* x, const T* other, const T* share, T* y, size_t tokens, size_t width) {     \
        forward(x, other, share, y, tokens, width);                                                       \
    }                                                                                                     \
    KERNEL blend_backward_##T(const T* dy, const T* x, const T* other, const T* share, T* dx, T* d_other, \
                              float* partials, size_t tokens, size_t width) {                             \
        backward(dy, x, other, share, dx, d_other, partials, tokens, width);                              \
    }
FOR_EACH_TYPE(BLEND)
