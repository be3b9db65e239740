// Uniform noise, keyed as dropout is.
#include "common.cuh"
#include "dropout.cuh"

template <typename T>
INLINE void noise(T* y, const uint32_t* token_keys, const float* amplitudes, uint32_t place, size_t tokens, size_t width) {
    for_matrix(tokens, width, aligned(y), [&](auto lanes, size_t token, size_t column) {
        constexpr int N = decltype(lanes)::N;
        const uint32_t seed = dropout_row_seed(token_keys[token], place);
        Pack<N> result;
        FOR_LANES(i, N) result[i] = (dropout_column_bits(seed, column + i) - 32767.5f) / 32768.f * amplitudes[token];
        store(y + token * width + column, result);
    });
}

#define NOISE(T)                                                                                               \
    KERNEL noise_##T(T* y, const uint32_t* token_keys, const float* amplitudes, uint32_t place, size_t tokens, \
                     size_t width) {                                                                           \
        noise(y, token_keys, amplitudes, place, tokens, width);                                                \
    }
FOR_EACH_TYPE(NOISE)
