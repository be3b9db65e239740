// Rotary position embedding. A row of the table holds a token's cosines, then its sines.
#include "common.cuh"

KERNEL rope_table(const uint32_t* positions, const float* inv_freq, float* table, size_t tokens, size_t pairs) {
    for (size_t index = grid_thread(); index < tokens * pairs; index += grid_threads()) {
        const size_t token = index / pairs, pair = index - token * pairs;
        float* cosine = table + 2 * token * pairs + pair;
        sincosf(float(positions[token]) * inv_freq[pair], cosine + pairs, cosine);
    }
}

template <typename T>
INLINE void turn(T* x, const float* table, float sign, size_t tokens, size_t width, size_t stride, size_t pairs) {
    const bool packed = aligned(x, table) && pairs % PACK == 0 && stride % PACK == 0;
    for_matrix(tokens, width / 2, packed, [&](auto lanes, size_t token, size_t column) {
        constexpr int N = decltype(lanes)::N;
        const size_t pair = column % pairs;
        T* at = x + token * stride + 2 * column - pair;
        const float* angles = table + 2 * token * pairs + pair;
        const Pack<N> a = load<N>(at), b = load<N>(at + pairs), cos = load<N>(angles), sin = load<N>(angles + pairs);
        Pack<N> first, second;
        FOR_LANES(i, N) {
            first[i] = a[i] * cos[i] - b[i] * (sign * sin[i]);
            second[i] = b[i] * cos[i] + a[i] * (sign * sin[i]);
        }
        store(at, first), store(at + pairs, second);
    });
}

#define ROPE(T)                                                                                                       \
    KERNEL rope_##T(T* x, const float* table, float sign, size_t tokens, size_t width, size_t stride, size_t pairs) { \
        turn(x, table, sign, tokens, width, stride, pairs);                                                           \
    }
FOR_EACH_TYPE(ROPE)
