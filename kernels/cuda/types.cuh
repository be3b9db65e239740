// The types that tensors are stored in.
#pragma once
#include <stdint.h>

#define INLINE __device__ __forceinline__

// The element types have candle's names, which end the kernels' names. A 16-bit type needs only `widen` and `round`.
using f32 = float;
struct bf16 {
    uint16_t bits;

    static INLINE float2 widen(uint32_t pair) { return {__uint_as_float(pair << 16), __uint_as_float(pair & 0xffff0000u)}; }

    static INLINE uint32_t round(float low, float high) {
        uint32_t pair;
        asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
        return pair;
    }
};

struct f16 {
    uint16_t bits;

    static INLINE float2 widen(uint32_t pair) {
        float2 two;
        asm("{ .reg .b16 low, high; mov.b32 {low, high}, %2; cvt.f32.f16 %0, low; cvt.f32.f16 %1, high; }"
            : "=f"(two.x), "=f"(two.y)
            : "r"(pair));
        return two;
    }

    // What is too large becomes infinite, which is how loss scaling learns of it.
    static INLINE uint32_t round(float low, float high) {
        uint32_t pair;
        asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
        return pair;
    }
};
