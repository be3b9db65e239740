// Operands and results of the tensor cores, which `mma` and `wgmma` lay out alike.
//
// A warp has 16 rows of a product. Of a 16 x N f32 result, the thread of quad g (lane / 4) and place t (lane % 4)
// has N / 2 elements: element 4j + 2h + e is in row g + 8h and column 8j + 2t + e. Neighbours rounded to `Half` and
// packed in pairs are, in that order, the left operand of the next product.
#pragma once
#include "warp.cuh"

// The operands' type, its name in instructions, and the power of two up to which it takes a softmax's weights. Each type
// has modules of its own, so that they compile side by side and a run loads only what it uses.
#ifdef IN_F16
using Half = f16;
#define HALF "f16"
constexpr float LARGE_WEIGHT = 32768.f;
#else
using Half = bf16;
#define HALF "bf16"
constexpr float LARGE_WEIGHT = 65536.f;
#endif

INLINE int quad() { return threadIdx.x % 32 / 4; }
INLINE int place() { return threadIdx.x % 4; }

INLINE float quad_sum(float x) {
    x += __shfl_xor_sync(WARP, x, 1);
    return x + __shfl_xor_sync(WARP, x, 2);
}

INLINE float quad_max(float x) {
    x = fmaxf(x, __shfl_xor_sync(WARP, x, 1));
    return fmaxf(x, __shfl_xor_sync(WARP, x, 2));
}

INLINE float fast_exp2(float x) {
    asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
}

template <int PAIRS>
INLINE void pack(uint32_t (&pairs)[PAIRS], const float (&values)[2 * PAIRS]) {
    UNROLL for (int i = 0; i < PAIRS; ++i) pairs[i] = Half::round(values[2 * i], values[2 * i + 1]);
}

INLINE float dot(uint32_t pair, uint32_t other) {
    const float2 a = Half::widen(pair), b = Half::widen(other);
    return fmaf(a.x, b.x, a.y * b.y);
}

// A tile of `Half` in shared memory: panels of 64 columns, in which a row's eight 16-byte chunks are permuted by the
// row's low bits. That spares `ldmatrix` bank conflicts, and is what Hopper calls the 128-byte swizzle.
template <int ROWS>
struct Swizzled {
    static constexpr int PANEL_BYTES = ROWS * 128;
    uint32_t address;

    INLINE uint32_t chunk(int row, int index) const {
        return address + index / 8 * PANEL_BYTES + row * 128 + ((index ^ row) & 7) * 16;
    }

    // Columns 16k to 16k + 15 of the 16 rows from `row`, as a left operand.
    INLINE void load(uint32_t* a, int row, int k) const {
        asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                     : "=r"(a[0]), "=r"(a[1]), "=r"(a[2]), "=r"(a[3])
                     : "r"(chunk(row + threadIdx.x % 16, 2 * k + threadIdx.x % 32 / 16))
                     : "memory");
    }

    // The transpose of that block.
    INLINE void load_transposed(uint32_t* a, int row, int k) const {
        asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %2, %1, %3}, [%4];"
                     : "=r"(a[0]), "=r"(a[1]), "=r"(a[2]), "=r"(a[3])
                     : "r"(chunk(threadIdx.x % 16, 2 * k + threadIdx.x % 32 / 16) + row * 128)
                     : "memory");
    }

    template <int PAIRS>
    INLINE void load(uint32_t (&a)[PAIRS], int row) const {
        UNROLL for (int k = 0; k < PAIRS / 4; ++k) load(a + 4 * k, row, k);
    }
};

// The block's dynamic shared memory, and an address in it as the instructions take it.
INLINE char* shared_memory() {
    extern __shared__ __align__(1024) char memory[];
    return memory;
}
INLINE uint32_t shared_address(int offset) { return uint32_t(__cvta_generic_to_shared(shared_memory())) + offset; }
