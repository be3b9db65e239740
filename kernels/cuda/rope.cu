// Rotary position embedding. A row of the table holds a token's cosines, then its sines.
#include "common.cuh"

KERNEL rope_table(const uint32_t* positions, const float* inv_freq, float* table, size_t tokens, size_t pairs) {
    for (size_t index = grid_thread(); index < tokens * pairs; index += grid_threads()) {
        const size_t token = index / pairs, pair = index - token * pairs;
        float* cosine = table + 2 * token * pairs + pair;
        sincosf(float(positions[token]) * inv_freq[pair], cosine + pairs, cosine);
    }
}

template <bool INTERLEAVED, typename T>
INLINE void turn(T* x, const float* table, float cosine_scale, float sine_scale, size_t tokens, size_t heads,
                 size_t head_dim, size_t stride, size_t pairs) {
    const bool packed = aligned(x, table) && pairs % PACK == 0 && head_dim % PACK == 0 && stride % PACK == 0;
    for_matrix(tokens, heads * pairs, packed, [&](auto lanes, size_t token, size_t column) {
        constexpr int N = decltype(lanes)::N;
        const size_t head = column / pairs, pair = column - head * pairs;
        T* low = x + token * stride + head * head_dim + (INTERLEAVED ? 2 * pair : pair);
        T* high = low + (INTERLEAVED ? N : pairs);
        const float* angles = table + 2 * token * pairs + pair;
        const Pack<N> cosines = load<N>(angles), sines = load<N>(angles + pairs);
        Pack<N> packs[2] = {load<N>(low), load<N>(high)};
        FOR_LANES(i, N) {
            const int first = INTERLEAVED ? 2 * i : i, second = first + (INTERLEAVED ? 1 : N);
            float &a = packs[first / N][first % N], &b = packs[second / N][second % N];
            const float cos = cosine_scale * cosines[i], sin = sine_scale * sines[i], turned = a * cos - b * sin;
            b = b * cos + a * sin, a = turned;
        }
        store(low, packs[0]), store(high, packs[1]);
    });
}

#define ROPE_OF(name, INTERLEAVED, T)                                                                              \
    KERNEL name(T* x, const float* table, float cosine_scale, float sine_scale, size_t tokens, size_t heads,       \
                size_t head_dim, size_t stride, size_t pairs) {                                                    \
        turn<INTERLEAVED>(x, table, cosine_scale, sine_scale, tokens, heads, head_dim, stride, pairs);             \
    }
#define ROPE(T) ROPE_OF(rope_halves_##T, false, T) ROPE_OF(rope_neighbours_##T, true, T)
FOR_EACH_TYPE(ROPE)
