// Activation functions, plain and gated. `width` is that of the output; a gated input's rows are [gate | up].
#pragma once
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

// `x` points at the gates.
template <int N, typename T>
INLINE Pack<N> activated(const T* x, size_t width, Activation activation, bool gated) {
    const Pack<N> gate = load<N>(x), up = load_up<N>(x + width, gated);
    Pack<N> value, slope;
    evaluate(activation, gate, value, slope);
    FOR_LANES(i, N) value[i] *= up[i];
    return value;
}

template <int N>
struct ActivationGradients {
    Pack<N> value, d_gate, d_up;

    template <typename T>
    INLINE ActivationGradients(const T* x, const T* dy, size_t width, Activation activation, bool gated) {
        const Pack<N> gate = load<N>(x), grad = load<N>(dy), up = load_up<N>(x + width, gated);
        Pack<N> slope;
        evaluate(activation, gate, value, slope);
        FOR_LANES(i, N) {
            d_gate[i] = grad[i] * up[i] * slope[i];
            d_up[i] = grad[i] * value[i];
            value[i] *= up[i];
        }
    }
};
