// Layer normalisation. A block takes a row, and reads it again from the cache for each of its sums.
#include "strips.cuh"

// Calls `body(lanes, column)` for this thread's share of a row.
template <typename Body>
INLINE void for_row(size_t width, bool packed, Body body) {
    if (packed && width % PACK == 0) {
        for (size_t column = threadIdx.x * PACK; column < width; column += blockDim.x * PACK) body(Lanes<PACK>{}, column);
    } else {
        for (size_t column = threadIdx.x; column < width; column += blockDim.x) body(Lanes<1>{}, column);
    }
}

template <typename T>
INLINE void forward(const T* x, const T* weight, const T* bias, T* y, float* moments, float eps, size_t width) {
    __shared__ float scratch[2][32];
    const size_t row = blockIdx.x;
    const bool packed = aligned(x, weight, bias, y);
    x += row * width, y += row * width;
    float sum = 0.f, squares = 0.f;
    for_row(width, packed, [&](auto lanes, size_t column) {
        constexpr int N = decltype(lanes)::N;
        const Pack<N> values = load<N>(x + column);
        FOR_LANES(i, N) sum += values[i];
    });
    const float mean = block_sum(sum, scratch[0]) / float(width);
    for_row(width, packed, [&](auto lanes, size_t column) {
        constexpr int N = decltype(lanes)::N;
        const Pack<N> values = load<N>(x + column);
        FOR_LANES(i, N) squares += (values[i] - mean) * (values[i] - mean);
    });
    const float rstd = rsqrtf(block_sum(squares, scratch[1]) / float(width) + eps);
    if (threadIdx.x == 0) moments[2 * row] = mean, moments[2 * row + 1] = rstd;
    for_row(width, packed, [&](auto lanes, size_t column) {
        constexpr int N = decltype(lanes)::N;
        const Pack<N> weights = load<N>(weight + column), biases = load<N>(bias + column);
        Pack<N> values = load<N>(x + column);
        FOR_LANES(i, N) values[i] = (values[i] - mean) * rstd * weights[i] + biases[i];
        store(y + column, values);
    });
}

template <typename T>
INLINE void input_gradient(const T* dy, const T* x, const T* weight, const float* moments, const T* residual, T* dx,
                           size_t width) {
    __shared__ float scratch[2][32];
    const size_t row = blockIdx.x, start = row * width;
    const bool packed = aligned(dy, x, weight, residual, dx);
    const float mean = moments[2 * row], rstd = moments[2 * row + 1];
    float sum = 0.f, product = 0.f;
    for_row(width, packed, [&](auto lanes, size_t column) {
        constexpr int N = decltype(lanes)::N;
        const Pack<N> grads = load<N>(dy + start + column), values = load<N>(x + start + column);
        const Pack<N> weights = load<N>(weight + column);
        FOR_LANES(i, N) sum += grads[i] * weights[i], product += grads[i] * weights[i] * (values[i] - mean) * rstd;
    });
    const float offset = block_sum(sum, scratch[0]) / float(width);
    const float projection = block_sum(product, scratch[1]) / float(width);
    for_row(width, packed, [&](auto lanes, size_t column) {
        constexpr int N = decltype(lanes)::N;
        const Pack<N> grads = load<N>(dy + start + column), values = load<N>(x + start + column);
        const Pack<N> weights = load<N>(weight + column);
        Pack<N> result{};
        if (residual) result = load<N>(residual + start + column);
        FOR_LANES(i, N) result[i] += rstd * (grads[i] * weights[i] - offset - (values[i] - mean) * rstd * projection);
        store(dx + start + column, result);
    });
}

template <typename T>
INLINE void partial_sums(const T* dy, const T* x, const float* moments, float* of_weight, float* of_bias, size_t tokens,
                         size_t width) {
    if (grid_thread() >= width) return;
    float weight_sum = 0.f, bias_sum = 0.f;
    for_strip(tokens, width, [&](size_t row, size_t index) {
        const float grad = load<1>(dy + index)[0];
        weight_sum += grad * (load<1>(x + index)[0] - moments[2 * row]) * moments[2 * row + 1];
        bias_sum += grad;
    });
    of_weight[strip_sum(width)] = weight_sum, of_bias[strip_sum(width)] = bias_sum;
}

#define LAYER_NORM(T)                                                                                                 \
    KERNEL layer_norm_##T(const T* x, const T* weight, const T* bias, T* y, float* moments, float eps, size_t width) { \
        forward(x, weight, bias, y, moments, eps, width);                                                             \
    }                                                                                                                 \
    KERNEL layer_norm_backward_##T(const T* dy, const T* x, const T* weight, const float* moments, const T* residual, \
                                   T* dx, size_t width) {                                                             \
        input_gradient(dy, x, weight, moments, residual, dx, width);                                                  \
    }                                                                                                                 \
    KERNEL layer_norm_sums_##T(const T* dy, const T* x, const float* moments, float* of_weight, float* of_bias,       \
                               size_t tokens, size_t width) {                                                         \
        partial_sums(dy, x, moments, of_weight, of_bias, tokens, width);                                              \
    }
FOR_EACH_TYPE(LAYER_NORM)
