// The AdamW update.
#include "adamw.cuh"
#include "dropout.cuh"

template <typename G, typename W>
INLINE void adamw(float* master, float* first, float* second, const G* grad, W* weights, Factors f, size_t count) {
    for_elements<4>(count, aligned(master, first, second, grad, weights), [&](auto lanes, size_t index) {
        const auto p = update<decltype(lanes)::N>(master, first, second, grad, f, index);
        if (weights) store(weights + index, p);
    });
}

#define ADAMW(G, W)                                                                                                \
    KERNEL adamw_##G##_##W(float* master, float* first, float* second, const G* grad, W* weights, Factors factors, \
                           size_t count) {                                                                         \
        adamw(master, first, second, grad, weights, factors, count);                                               \
    }
FOR_EACH_TYPE_PAIR(ADAMW)

// As in `src/adamw_bf16.rs`.
template <typename G>
INLINE void adamw_bf16(float* master, bf16* first, bf16* second, const G* grad, uint32_t seed, Factors f, size_t count) {
    for_elements(count, aligned(master, first, second, grad), [&](auto lanes, size_t index) {
        constexpr int N = decltype(lanes)::N;
        Pack<N> p = load<N>(master + index), m = load<N>(first + index), v = load<N>(second + index);
        update(p, m, v, load<N>(grad + index), f);
        FOR_LANES(i, N) {
            const uint32_t bits = dropout_scramble(seed + uint32_t(index + i) * DROPOUT_GOLDEN);
            m[i] = __uint_as_float((__float_as_uint(m[i]) + (bits & 0xffff)) & 0xffff0000);
            v[i] = __uint_as_float((__float_as_uint(v[i]) + (bits >> 16)) & 0xffff0000);
        }
        store(master + index, p), store(first + index, m), store(second + index, v);
    });
}

#define ADAMW_BF16(G)                                                                                              \
    KERNEL adamw_narrow_##G(float* master, bf16* first, bf16* second, const G* grad, uint32_t seed, Factors f,    \
                          size_t count) {                                                                          \
        adamw_bf16(master, first, second, grad, seed, f, count);                                                   \
    }
FOR_EACH_TYPE(ADAMW_BF16)

// As in `src/adamw_8bit.rs`.
constexpr int BLOCK = 256;
struct Levels {
    float values[256], starts[256];
};

// Stores the moment of each of a block's threads that has an element, and their scale.
INLINE void encode(float moment, bool inside, const Levels& levels, uint8_t* code, float* scale, float* scratch) {
    const float largest = block_reduce(fabsf(moment), 0.f, scratch, [](float a, float b) { return fmaxf(a, b); });
    const float share = moment / fmaxf(largest, 0x1p-126f);
    int found = 0;
    FOR_LANES(step, 8) found |= share >= levels.starts[found | 128 >> step] ? 128 >> step : 0;
    if (inside) *code = static_cast<uint8_t>(found);
    if (threadIdx.x == 0) *scale = largest;
}

// A block of BLOCK threads takes a block of elements at a time.
template <typename G>
INLINE void adamw_8bit(float* master, uint8_t* first, float* first_scales, uint8_t* second, float* second_scales,
                       const G* grad, const Levels* table, Factors f, size_t count) {
    __shared__ Levels levels[2];
    // The barrier of each reduction frees the other's scratch.
    __shared__ float scratch[2][32];
    FOR_LANES(i, 2) {
        levels[i].values[threadIdx.x] = table[i].values[threadIdx.x];
        levels[i].starts[threadIdx.x] = table[i].starts[threadIdx.x];
    }
    __syncthreads();
    for (size_t block = blockIdx.x; block * BLOCK < count; block += gridDim.x) {
        const size_t index = block * BLOCK + threadIdx.x;
        const bool inside = index < count;
        float m = 0, v = 0;
        if (inside) {
            const float g = load<1>(grad + index)[0] * f.grad_scale;
            m = levels[0].values[first[index]] * first_scales[block];
            v = levels[1].values[second[index]] * second_scales[block];
            m += f.first_share * (g - m);
            v = f.beta2 * v + f.second_share * g * g;
            master[index] = master[index] * f.decay - f.step_size * m / (sqrtf(v) * f.root_correction + f.eps);
        }
        encode(m, inside, levels[0], first + index, first_scales + block, scratch[0]);
        encode(v, inside, levels[1], second + index, second_scales + block, scratch[1]);
    }
}

#define ADAMW_8BIT(G)                                                                                                \
    KERNEL adamw_8bit_##G(float* master, uint8_t* first, float* first_scales, uint8_t* second, float* second_scales, \
                          const G* grad, const Levels* table, Factors factors, size_t count) {                       \
        adamw_8bit(master, first, first_scales, second, second_scales, grad, table, factors, count);                 \
    }
FOR_EACH_TYPE(ADAMW_8BIT)
