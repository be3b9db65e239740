// E4M3 codes with their scales, and the three ways in which they lie in memory. `src/fp8/mod.rs`
// describes them, and has the same numbers.
#pragma once
#include "types.cuh"

constexpr int FP8_BLOCK = 128, FP8_TILE_BYTES = FP8_BLOCK * FP8_BLOCK;
constexpr int RECORD_CODES = 4096, RECORD_BYTES = RECORD_CODES + 2 * RECORD_CODES / FP8_BLOCK;

// A weight's block: the biased exponent of the least power of two under which no code passes 448, from the bits of the largest magnitude.
INLINE uint32_t scale_exponent(uint32_t largest) { return max((largest + 0x1fffff) >> 23, 9u) - 8; }
INLINE float power_of_two(uint32_t exponent) { return __uint_as_float(exponent << 23); }

// What the values are multiplied by. Beside an infinity all become NaN, where saturating would hide it.
INLINE float inverse_scale(uint32_t largest) {
    return largest < 0x7f800000 ? power_of_two(254 - scale_exponent(largest)) : __uint_as_float(0x7fc00000);
}

// A row: the scale under which its largest magnitude is just 448, and what its values are multiplied by.
INLINE float row_scale(uint32_t largest) { return fmaxf(__fdiv_rn(__uint_as_float(largest), 448.f), power_of_two(1)); }
INLINE float inverse_row_scale(uint32_t largest) {
    return largest < 0x7f800000 ? __fdiv_rn(1.f, row_scale(largest)) : __uint_as_float(0x7fc00000);
}

INLINE uint32_t encode(float a, float b, float c, float d) {
    uint32_t codes;
    asm("{ .reg .b16 low, high; cvt.rn.satfinite.e4m3x2.f32 low, %2, %1; cvt.rn.satfinite.e4m3x2.f32 high, %4, %3;"
        " mov.b32 %0, {low, high}; }" : "=r"(codes) : "f"(a), "f"(b), "f"(c), "f"(d));
    return codes;
}

// From two codes to two f16.
INLINE uint32_t decode(uint16_t codes) {
    uint32_t pair;
    asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(pair) : "h"(codes));
    return pair;
}

// Rows of codes, each followed by its scale.
struct Fp8Rows {
    uint8_t* data;
    size_t stride;

    INLINE int padded_width() const { return int(stride) - FP8_BLOCK; }
    INLINE uint8_t* codes(size_t row) const { return data + row * stride; }
    INLINE float* scale(size_t row) const { return reinterpret_cast<float*>(codes(row) + padded_width()); }
};

// Where a weight's code and its block's scale, which is a bf16, lie among the records.
INLINE size_t code_place(size_t element) { return element + element / RECORD_CODES * (RECORD_BYTES - RECORD_CODES); }
INLINE size_t scale_place(size_t element) {
    return element / RECORD_CODES * RECORD_BYTES + RECORD_CODES + element % RECORD_CODES / FP8_BLOCK * 2;
}
INLINE float block_scale(const uint8_t* records, size_t element) {
    return __uint_as_float(uint32_t(*reinterpret_cast<const uint16_t*>(records + scale_place(element))) << 16);
}
