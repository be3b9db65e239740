// The hash of counter-based dropout. `src/dropout.rs` has the same one.
#pragma once
#include <stdint.h>

constexpr uint32_t DROPOUT_GOLDEN = 0x9e3779b9u;

// MurmurHash3's finaliser.
__device__ __forceinline__ uint32_t dropout_scramble(uint32_t x) {
    x = (x ^ (x >> 16)) * 0x85ebca6bu;
    x = (x ^ (x >> 13)) * 0xc2b2ae35u;
    return x ^ (x >> 16);
}

// The seed of one token's row of the mask.
__device__ __forceinline__ uint32_t dropout_row_seed(uint32_t token_key, uint32_t place) {
    return dropout_scramble(dropout_scramble(token_key) ^ ((place + 1) * DROPOUT_GOLDEN));
}

// The random bits of columns 2 * pair (the low half) and 2 * pair + 1 (the high half).
__device__ __forceinline__ uint32_t dropout_pair_bits(uint32_t row_seed, uint32_t pair) {
    return dropout_scramble(row_seed + pair * DROPOUT_GOLDEN);
}

__device__ __forceinline__ uint32_t dropout_column_bits(uint32_t row_seed, uint32_t column) {
    const uint32_t bits = dropout_pair_bits(row_seed, column >> 1);
    return column & 1 ? bits >> 16 : bits & 0xffffu;
}

__device__ __forceinline__ bool dropout_keeps(uint32_t row_seed, uint32_t column, uint32_t threshold) {
    return dropout_column_bits(row_seed, column) >= threshold;
}
