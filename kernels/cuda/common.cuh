// What the elementwise and row kernels share: wide loads and stores, loops over a tensor, and reductions.
#pragma once
#include <stddef.h>
#include <stdint.h>

#include "types.cuh"

#define KERNEL extern "C" __global__ void
#define FOR_LANES(lane, N) _Pragma("unroll") for (int lane = 0; lane < (N); ++lane)

#define FOR_EACH_TYPE(DEFINE) DEFINE(f32) DEFINE(bf16) DEFINE(f16)
#define WITH_EACH_TYPE(DEFINE, T) DEFINE(T, f32) DEFINE(T, bf16) DEFINE(T, f16)
#define FOR_EACH_TYPE_PAIR(DEFINE) WITH_EACH_TYPE(DEFINE, f32) WITH_EACH_TYPE(DEFINE, bf16) WITH_EACH_TYPE(DEFINE, f16)

// The elements that a thread takes at once where alignment allows. `src/cuda/launch.rs` sizes grids by it.
constexpr int PACK = 8;

// N neighbouring elements, widened to f32.
template <int N>
struct Pack {
    float lanes[N];
    INLINE float& operator[](int lane) { return lanes[lane]; }
    INLINE float operator[](int lane) const { return lanes[lane]; }
};

// Loads 1, 4 or 8 elements. More than one must be aligned to their size, or to 16 bytes if that is less.
template <int N>
INLINE Pack<N> load(const f32* at) {
    Pack<N> pack;
    if constexpr (N == 1) {
        pack[0] = *at;
    } else {
        FOR_LANES(i, N / 4) {
            const float4 four = reinterpret_cast<const float4*>(at)[i];
            pack[4 * i] = four.x, pack[4 * i + 1] = four.y, pack[4 * i + 2] = four.z, pack[4 * i + 3] = four.w;
        }
    }
    return pack;
}

template <int N, typename Half>
INLINE Pack<N> load(const Half* at) {
    Pack<N> pack;
    const auto widen = [&](int i, uint32_t pair) {
        const float2 two = Half::widen(pair);
        pack[2 * i] = two.x, pack[2 * i + 1] = two.y;
    };
    if constexpr (N == 1) {
        pack[0] = Half::widen(at->bits).x;
    } else if constexpr (N == 4) {
        const uint2 pairs = *reinterpret_cast<const uint2*>(at);
        widen(0, pairs.x), widen(1, pairs.y);
    } else {
        const uint4 pairs = *reinterpret_cast<const uint4*>(at);
        widen(0, pairs.x), widen(1, pairs.y), widen(2, pairs.z), widen(3, pairs.w);
    }
    return pack;
}

template <int N>
INLINE void store(f32* at, const Pack<N>& pack) {
    if constexpr (N == 1) {
        *at = pack[0];
    } else {
        FOR_LANES(i, N / 4) {
            reinterpret_cast<float4*>(at)[i] = make_float4(pack[4 * i], pack[4 * i + 1], pack[4 * i + 2], pack[4 * i + 3]);
        }
    }
}

template <int N, typename Half>
INLINE void store(Half* at, const Pack<N>& pack) {
    const auto round = [&](int i) { return Half::round(pack[2 * i], pack[2 * i + 1]); };
    if constexpr (N == 1) {
        at->bits = static_cast<uint16_t>(Half::round(pack[0], 0.f));
    } else if constexpr (N == 4) {
        *reinterpret_cast<uint2*>(at) = make_uint2(round(0), round(1));
    } else {
        *reinterpret_cast<uint4*>(at) = make_uint4(round(0), round(1), round(2), round(3));
    }
}

// Stores `pack`, plus what is there if `accumulate`.
template <int N, typename T>
INLINE void store_or_add(T* at, Pack<N> pack, bool accumulate) {
    if (accumulate) {
        const Pack<N> before = load<N>(at);
        FOR_LANES(i, N) pack[i] += before[i];
    }
    store(at, pack);
}

// Whether all are multiples of 16 bytes, as null is.
template <typename... T>
INLINE bool aligned(const T*... pointers) {
    return (reinterpret_cast<size_t>(pointers) | ...) % 16 == 0;
}

// Tells a loop's body how many elements it has, as `decltype(lanes)::N`.
template <int COUNT>
struct Lanes {
    static constexpr int N = COUNT;
};

INLINE size_t grid_thread() { return size_t(blockIdx.x) * blockDim.x + threadIdx.x; }
INLINE size_t grid_threads() { return size_t(gridDim.x) * blockDim.x; }

// Calls `body(lanes, index)` over `count` elements: N at a time if `packed`, and singly for those that are left.
template <int N = PACK, typename Body>
INLINE void for_elements(size_t count, bool packed, Body body) {
    const size_t in_packs = packed ? count / N * N : 0;
#pragma unroll 1
    for (size_t index = grid_thread() * N; index < in_packs; index += grid_threads() * N) body(Lanes<N>{}, index);
#pragma unroll 1
    for (size_t index = in_packs + grid_thread(); index < count; index += grid_threads()) body(Lanes<1>{}, index);
}

// Calls `body(lanes, row, column)` over a matrix: a pack at a time if `packed` and the width allows.
template <typename Body>
INLINE void for_matrix(size_t rows, size_t width, bool packed, Body body) {
    for_elements(rows * width, packed && width % PACK == 0, [&](auto lanes, size_t index) {
        const size_t row = index / width;
        body(lanes, row, index - row * width);
    });
}

// Combines the values of a block of whole warps in a fixed order, and gives every thread the result. `scratch` holds 32
// values in shared memory, and may be used again only after another barrier.
template <typename T, typename Combine>
INLINE T block_reduce(T value, T identity, T* scratch, Combine combine) {
    const auto over_warp = [&](T value) {
        FOR_LANES(step, 5) value = combine(value, __shfl_xor_sync(0xffffffffu, value, 16 >> step));
        return value;
    };
    const unsigned lane = threadIdx.x % 32;
    value = over_warp(value);
    if (lane == 0) scratch[threadIdx.x / 32] = value;
    __syncthreads();
    return over_warp(lane < blockDim.x / 32 ? scratch[lane] : identity);
}

template <typename T>
INLINE T block_sum(T value, T* scratch) {
    return block_reduce(value, T(0), scratch, [](T a, T b) { return a + b; });
}

// The sum of `count` values in f64, by one block.
template <typename T>
INLINE double sum_in_block(const T* values, size_t count) {
    __shared__ double scratch[32];
    double sum = 0;
    for (size_t index = threadIdx.x; index < count; index += blockDim.x) sum += values[index];
    return block_sum(sum, scratch);
}
