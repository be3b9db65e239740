// Dropout, with the residual added in the same pass.
#include "common.cuh"
#include "dropout.cuh"

template <typename T>
INLINE void dropout(const T* x, const T* residual, T* y, const uint32_t* token_keys, uint32_t place, uint32_t threshold,
                    float scale, size_t tokens, size_t width) {
    for_matrix(tokens, width, aligned(x, residual, y), [&](auto lanes, size_t token, size_t column) {
        constexpr int N = decltype(lanes)::N;
        const size_t index = token * width + column;
        const Pack<N> values = load<N>(x + index);
        Pack<N> result{};
        if (residual) result = load<N>(residual + index);
        // A pack's first column is a multiple of N. Saying so lets the compiler hash each pair of columns once.
        const uint32_t seed = dropout_row_seed(token_keys[token], place), first = uint32_t(column) / N * N;
        FOR_LANES(i, N) result[i] += values[i] * (dropout_keeps(seed, first | i, threshold) ? scale : 0.f);
        store(y + index, result);
    });
}

#define DROPOUT(T)                                                                                      \
    KERNEL dropout_##T(const T* x, const T* residual, T* y, const uint32_t* token_keys, uint32_t place, \
                       uint32_t threshold, float scale, size_t tokens, size_t width) {                  \
        dropout(x, residual, y, token_keys, place, threshold, scale, tokens, width);                    \
    }
FOR_EACH_TYPE(DROPOUT)
