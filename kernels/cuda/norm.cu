// Root-mean-square normalisation, and where CENTRED layer normalisation, which also has a mean and a bias.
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

template <int N>
INLINE Pack<N> minus(Pack<N> a, float b) {
    FOR_LANES(i, N) a[i] -= b;
    return a;
}

template <int N>
INLINE float total(const Pack<N>& a) {
    float sum = 0.f;
    FOR_LANES(i, N) sum += a[i];
    return sum;
}

// A block takes two rows, so that enough loads are in flight. Unless CENTRED, `bias` is null or a whole matrix to add.
template <int N, bool CENTRED, typename T>
INLINE void forward(const T* x, const T* weight, const T* bias, T* y, float* moments, float eps, float shift,
                    size_t tokens, size_t width) {
    constexpr int ROWS = 2;
    __shared__ float scratch[ROWS][1 + CENTRED][32];
    const size_t first = size_t(blockIdx.x) * ROWS, column = own_column<N>();
    const bool inside = column < width;
    Pack<N> weights{}, biases[ROWS]{}, values[ROWS]{};
    if (inside) {
        FOR_LANES(r, ROWS) values[r] = load<N>(x + min(first + r, tokens - 1) * width + column);
        weights = minus(load<N>(weight + column), -shift);
        if (bias) FOR_LANES(r, ROWS) biases[r] = load<N>(bias + (CENTRED ? 0 : min(first + r, tokens - 1) * width) + column);
    }
    FOR_LANES(r, ROWS) {
        const size_t row = first + r;
        if (row >= tokens) return;
        const auto at = [&](size_t column) { return load<N>(x + row * width + column); };
        float mean = 0.f;
        if constexpr (CENTRED) {
            const float sum = sum_over_tiles<N>(total(values[r]), width, [&](size_t column) { return total(at(column)); });
            mean = block_sum(sum, scratch[r][1]) / float(width);
            if (inside) values[r] = minus(values[r], mean);
            if (column == 0) moments[2 * row + 1] = mean;
        }
        const float squares = sum_over_tiles<N>(dot(values[r], values[r]), width, [&](size_t column) {
            const Pack<N> other = minus(at(column), mean);
            return dot(other, other);
        });
        const float factor = rsqrtf(block_sum(squares, scratch[r][0]) / float(width) + eps);
        if (column == 0) moments[(1 + CENTRED) * row] = factor;
        FOR_LANES(i, N) values[r][i] = values[r][i] * factor * weights[i];
        FOR_LANES(i, N) values[r][i] += biases[r][i];
        if (inside) store(y + row * width + column, values[r]);
    }
}

// A block takes every gridDim.x-th row, and writes its share of each vector's gradient to its row of `partials`.
template <int N, bool CENTRED, typename T>
INLINE void backward(const T* dy, const T* x, const T* weight, const float* moments, const T* residual, T* dx,
                     float* partials, float shift, size_t tokens, size_t width) {
    __shared__ float scratch[2][1 + CENTRED][32];
    const size_t column = own_column<N>();
    const bool inside = column < width;
    const float per_column = 1.f / float(width);
    Pack<N> weights{}, sums{}, bias_sums{};
    const auto weights_at = [&](size_t column) { return minus(load<N>(weight + column), -shift); };
    if (inside) weights = weights_at(column);
    int parity = 0;
    for (size_t row = blockIdx.x; row < tokens; row += gridDim.x, parity ^= 1) {
        const size_t start = row * width;
        const float factor = moments[(1 + CENTRED) * row], mean = CENTRED ? moments[2 * row + 1] : 0.f;
        const auto scaled_at = [&](size_t column) { return times(load<N>(dy + start + column), weights_at(column)); };
        Pack<N> grads{}, values{}, result{};
        if (inside) {
            grads = load<N>(dy + start + column), values = minus(load<N>(x + start + column), mean);
            if (residual) result = load<N>(residual + start + column);
        }
        FOR_LANES(i, N) sums[i] = fmaf(grads[i], values[i] * factor, sums[i]), bias_sums[i] += grads[i];
        grads = times(grads, weights);
        const float product = sum_over_tiles<N>(dot(grads, values), width, [&](size_t column) {
            return dot(scaled_at(column), minus(load<N>(x + start + column), mean));
        });
        const float projection = block_sum(product, scratch[parity][0]) * factor * per_column;
        if constexpr (CENTRED) {
            const float sum = sum_over_tiles<N>(total(grads), width, [&](size_t column) { return total(scaled_at(column)); });
            grads = minus(grads, block_sum(sum, scratch[parity][1]) * per_column);
        }
        FOR_LANES(i, N) result[i] += factor * (grads[i] - values[i] * factor * projection);
        if (inside) store(dx + start + column, result);
    }
    if (!partials || !inside) return;
    store(partials + blockIdx.x * width + column, sums);
    if (CENTRED) store(partials + (gridDim.x + blockIdx.x) * width + column, bias_sums);
}

#define NORM(NAME, CENTRED, T)                                                                                         \
    KERNEL __launch_bounds__(1024) NAME##_##T(const T* x, const T* weight, const T* bias, T* y, float* moments,        \
                                              float eps, float shift, size_t tokens, size_t width, bool packed) {      \
        if (packed) return forward<PACK, CENTRED>(x, weight, bias, y, moments, eps, shift, tokens, width);             \
        forward<1, CENTRED>(x, weight, bias, y, moments, eps, shift, tokens, width);                                   \
    }                                                                                                                  \
    KERNEL __launch_bounds__(1024) NAME##_backward_##T(const T* dy, const T* x, const T* weight, const float* moments, \
                                                       const T* residual, T* dx, float* sums, float shift,             \
                                                       size_t tokens, size_t width, bool packed) {                     \
        if (packed) return backward<PACK, CENTRED>(dy, x, weight, moments, residual, dx, sums, shift, tokens, width);  \
        backward<1, CENTRED>(dy, x, weight, moments, residual, dx, sums, shift, tokens, width);                        \
    }
#define NORMS(T) NORM(rms_norm, false, T) NORM(layer_norm, true, T)
FOR_EACH_TYPE(NORMS)
