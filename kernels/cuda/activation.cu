// Activations of whole matrices.
#include "activation.cuh"

template <typename T>
INLINE void forward(const T* x, T* y, Activation activation, bool gated, size_t tokens, size_t width) {
    for_matrix(tokens, width, aligned(x, y), [&](auto lanes, size_t token, size_t column) {
        constexpr int N = decltype(lanes)::N;
        const size_t out = token * width + column, in = gated ? out + token * width : out;
        store(y + out, activated<N>(x + in, width, activation, gated));
    });
}

template <typename T>
INLINE void backward(const T* x, T* dy, T* dx, Activation activation, bool gated, size_t tokens, size_t width) {
    for_matrix(tokens, width, aligned(x, dy, dx), [&](auto lanes, size_t token, size_t column) {
        constexpr int N = decltype(lanes)::N;
        const size_t out = token * width + column, in = gated ? out + token * width : out;
        const ActivationGradients<N> own(x + in, dy + out, width, activation, gated);
        store(dx + in, own.d_gate), store(dy + out, own.value);
        if (gated) store(dx + in + width, own.d_up);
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
