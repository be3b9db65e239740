// What the threads of a warp do together.
#pragma once
#include "types.cuh"

#define UNROLL _Pragma("unroll")

constexpr unsigned WARP = 0xffffffffu;
constexpr float LOG2_E = 1.4426950408889634f;

INLINE float warp_sum(float x) {
    for (int step = 16; step; step /= 2) x += __shfl_xor_sync(WARP, x, step);
    return x;
}

INLINE float warp_max(float x) {
    for (int step = 16; step; step /= 2) x = fmaxf(x, __shfl_xor_sync(WARP, x, step));
    return x;
}
