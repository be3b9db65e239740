// Root-mean-square normalisation.
//
// A thread keeps its N elements of a row in registers, so the row is read once. A row too wide for one block is cut into
// tiles (blockIdx.y), and each tile's block reads the others' elements too for the row's sum.
#include "common.cuh"

template <int N>
INLINE size_t own_column() {
    return (size_t(blockIdx.y) * blockDim.x + threadIdx.x) * N;
}

// This thread's share of a row's sum: `own` if there is one tile, and otherwise `other(column)` summed over its place in
// each tile. The order is the same in every tile's block, so they all get the same result.
template <int N, typename Other>
INLINE float sum_over_tiles(float own, size_t width, Other other) {
    if (gridDim.y == 1) return own;
    float sum = 0.f;
#pragma unroll 1
    for (size_t column = threadIdx.x * N; column < width; column += blockDim.x * N) sum += other(column);
    return sum;
}

template <int N>
INLINE float dot(const Pack<N>& a, const Pack<N>& b) {
    float sum = 0.f;
    FOR_LANES(i, N) sum = fmaf(a[i], b[i], sum);
    return sum;
}

template <int N>
INLINE Pack<N> times(Pack<N> a, const Pack<N>& b) {
    FOR_LANES(i, N) a[i] *= b[i];
    return a;
}

// A block takes two rows, so that enough loads are in flight.
template <int N, typename T>
INLINE void forward(const T* x, const T* weight, T* y, float* rstd, float eps, size_t tokens, size_t width) {
    constexpr int ROWS = 2;
    __shared__ float scratch[ROWS][32];
    const size_t first = size_t(blockIdx.x) * ROWS, column = own_column<N>();
    const bool inside = column < width;
    Pack<N> weights{}, values[ROWS]{};
    if (inside) {
        FOR_LANES(r, ROWS) values[r] = load<N>(x + min(first + r, tokens - 1) * width + column);
        weights = load<N>(weight + column);
    }
    FOR_LANES(r, ROWS) {
        const size_t row = first + r;
        if (row >= tokens) return;
        const float squares = sum_over_tiles<N>(dot(values[r], values[r]), width, [&](size_t column) {
            const Pack<N> other = load<N>(x + row * width + column);
            return dot(other, other);
        });
        const float factor = rsqrtf(block_sum(squares, scratch[r]) / float(width) + eps);
        if (column == 0) rstd[row] = factor;
        FOR_LANES(i, N) values[r][i] *= factor;
        if (inside) store(y + row * width + column, times(values[r], weights));
    }
}

// A block takes every gridDim.x-th row, and writes its share of the weight's gradient to its row of `partials`.
template <int N, typename T>
INLINE void backward(const T* dy, const T* x, const T* weight, const float* rstd, const T* residual, T* dx,
                     float* partials, size_t tokens, size_t width) {
    __shared__ float scratch[2][32];
    const size_t column = own_column<N>();
    const bool inside = column < width;
    const float per_column = 1.f / float(width);
    Pack<N> weights{}, sums{};
    if (inside) weights = load<N>(weight + column);
    int parity = 0;
    for (size_t row = blockIdx.x; row < tokens; row += gridDim.x, parity ^= 1) {
        const size_t start = row * width;
        const float factor = rstd[row];
        Pack<N> grads{}, values{}, result{};
        if (inside) {
            grads = load<N>(dy + start + column), values = load<N>(x + start + column);
            if (residual) result = load<N>(residual + start + column);
        }
        FOR_LANES(i, N) sums[i] = fmaf(grads[i], values[i] * factor, sums[i]);
        grads = times(grads, weights);
        const float product = sum_over_tiles<N>(dot(grads, values), width, [&](size_t column) {
            return dot(times(load<N>(dy + start + column), load<N>(weight + column)), load<N>(x + start + column));
        });
        const float projection = block_sum(product, scratch[parity]) * factor * per_column;
        FOR_LANES(i, N) result[i] += factor * (grads[i] - values[i] * factor * projection);
        if (inside) store(dx + start + column, result);
    }
    if (partials && inside) store(partials + blockIdx.x * width + column, sums);
}

#define RMS_NORM(T)                                                                                                   \
    KERNEL __launch_bounds__(1024) rms_norm_##T(const T* x, const T* weight, T* y, float* rstd, float eps,            \
                                                size_t tokens, size_t width, bool packed) {                           \
        if (packed) return forward<PACK>(x, weight, y, rstd, eps, tokens, width);                                     \
        forward<1>(x, weight, y, rstd, eps, tokens, width);                                                           \
    }                                                                                                                 \
    KERNEL __launch_bounds__(1024) rms_norm_backward_##T(const T* dy, const T* x, const T* weight, const float* rstd, \
                                                         const T* residual, T* dx, float* partials, size_t tokens,    \
                                                         size_t width, bool packed) {                                 \
        if (packed) return backward<PACK>(dy, x, weight, rstd, residual, dx, partials, tokens, width);                \
        backward<1>(dy, x, weight, rstd, residual, dx, partials, tokens, width);                                      \
    }
FOR_EACH_TYPE(RMS_NORM)
