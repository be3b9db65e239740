// Activation functions, plain and gated. `width` is that of the output; a gated input's rows are [gate | up].
#include "common.cuh"

// In the order of `Activation` in `src/activation.rs`.
enum Activation : int { SILU, RELU, GELU, GELU_TANH, RELU_SQUARED, SIGMOID, TANH };

// x · sigmoid(inner(x)).
INLINE void times_sigmoid(float x, float inner, float inner_slope, float& value, float& slope) {
    const float sigmoid = __fdividef(1.f, 1.f + __expf(-inner));
    value = x * sigmoid;
    slope = fmaf(value * (1.f - sigmoid), inner_slope, sigmoid);
}

template <int N>
INLINE void evaluate(Activation activation, const Pack<N>& x, Pack<N>& value, Pack<N>& slope) {
    constexpr float SQRT_HALF = 0.70710678f, NORMAL_PEAK = 0.39894228f;
    // (1 + tanh(u)) / 2 is sigmoid(2u).
    constexpr float LINEAR = 4.f * NORMAL_PEAK, CUBIC = LINEAR * 0.044715f;
    if (activation == SILU) {
        FOR_LANES(i, N) times_sigmoid(x[i], x[i], 1.f, value[i], slope[i]);
    } else if (activation == RELU) {
        FOR_LANES(i, N) value[i] = x[i] <= 0.f ? 0.f : x[i], slope[i] = x[i] <= 0.f ? 0.f : 1.f;
    } else if (activation == GELU) {
        FOR_LANES(i, N) {
            const float below = 0.5f + 0.5f * erff(x[i] * SQRT_HALF);
            value[i] = x[i] * below;
            slope[i] = below + x[i] * NORMAL_PEAK * __expf(-0.5f * x[i] * x[i]);
        }
    } else if (activation == GELU_TANH) {
        FOR_LANES(i, N) {
            const float square = x[i] * x[i];
            times_sigmoid(x[i], x[i] * (LINEAR + CUBIC * square), LINEAR + 3.f * CUBIC * square, value[i], slope[i]);
        }
    } else if (activation == RELU_SQUARED) {
        FOR_LANES(i, N) value[i] = x[i] <= 0.f ? 0.f : x[i] * x[i], slope[i] = x[i] <= 0.f ? 0.f : 2.f * x[i];
    } else if (activation == SIGMOID) {
        FOR_LANES(i, N) value[i] = __fdividef(1.f, 1.f + __expf(-x[i])), slope[i] = value[i] * (1.f - value[i]);
    } else {
        FOR_LANES(i, N) value[i] = tanhf(x[i]), slope[i] = 1.f - value[i] * value[i];
    }
}

template <int N, typename T>
INLINE Pack<N> load_up(const T* at, bool gated) {
    if (gated) return load<N>(at);
    Pack<N> ones;
    FOR_LANES(i, N) ones[i] = 1.f;
    return ones;
}

template <typename T>
INLINE void forward(const T* x, T* y, Activation activation, bool gated, size_t tokens, size_t width) {
    for_matrix(tokens, width, aligned(x, y), [&](auto lanes, size_t token, size_t column) {
        constexpr int N = decltype(lanes)::N;
        const size_t out = token * width + column, in = gated ? out + token * width : out;
        const Pack<N> gate = load<N>(x + in), up = load_up<N>(x + in + width, gated);
        Pack<N> value, slope;
        evaluate(activation, gate, value, slope);
        FOR_LANES(i, N) value[i] *= up[i];
        store(y + out, value);
    });
}

template <typename T>
INLINE void backward(const T* x, T* dy, T* dx, Activation activation, bool gated, size_t tokens, size_t width) {
    for_matrix(tokens, width, aligned(x, dy, dx), [&](auto lanes, size_t token, size_t column) {
        constexpr int N = decltype(lanes)::N;
        const size_t out = token * width + column, in = gated ? out + token * width : out;
        const Pack<N> gate = load<N>(x + in), grad = load<N>(dy + out), up = load_up<N>(x + in + width, gated);
        Pack<N> value, slope, d_gate, d_up;
        evaluate(activation, gate, value, slope);
        FOR_LANES(i, N) {
            d_gate[i] = grad[i] * up[i] * slope[i];
            d_up[i] = grad[i] * value[i];
            value[i] *= up[i];
        }
        store(dx + in, d_gate), store(dy + out, value);
        if (gated) store(dx + in + width, d_up);
    });
}

#define ACTIVATE(T)                                                                                          \
    KERNEL activate_##T(const T* x, T* y, Activation activation, bool gated, size_t tokens, size_t width) {  \
        forward(x, y, activation, gated, tokens, width);                                                     \
    }                                                                                                        \
    KERNEL activate_backward_##T(const T* x, T* dy, T* dx, Activation activation, bool gated, size_t tokens, \
                                 size_t width) {                                                             \
        backward(x, dy, dx, activation, gated, tokens, width);                                               \
    }
FOR_EACH_TYPE(ACTIVATE)
