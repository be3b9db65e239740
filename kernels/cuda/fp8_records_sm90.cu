// Writes and reads weights in FP8. A warp takes a block of them, and `offset` is where the first lies in the records.
#include "adamw.cuh"
#include "fp8.cuh"
#include "warp.cuh"

// `fraction` is the 7 bits that follow the leading one of the scale.
INLINE void write_block(uint8_t* records, size_t element, uint32_t fraction, Pack<4> values) {
    const float factor = __frcp_rn(__uint_as_float(0x3f800000 | fraction << 16));
    FOR_LANES(i, 4) values[i] = __fmul_rn(values[i], factor);
    uint32_t largest = 0;
    FOR_LANES(i, 4) largest = max(largest, __float_as_uint(values[i]) & 0x7fffffff);
    largest = __reduce_max_sync(WARP, largest);
    const float inverse = inverse_scale(largest);
    *reinterpret_cast<uint32_t*>(records + code_place(element)) =
        encode(values[0] * inverse, values[1] * inverse, values[2] * inverse, values[3] * inverse);
    if (threadIdx.x % 32 == 0)
        *reinterpret_cast<uint16_t*>(records + scale_place(element)) = scale_exponent(largest) << 7 | fraction;
}

template <typename T>
INLINE void write_records(const T* values, uint8_t* records, size_t offset, uint32_t fraction, size_t count) {
    const size_t index = 4 * grid_thread();
    if (index / FP8_BLOCK * FP8_BLOCK >= count) return;
    Pack<4> own;
    if (aligned(values) && index + 4 <= count) own = load<4>(values + index);
    else FOR_LANES(i, 4) own[i] = index + i < count ? load<1>(values + index + i)[0] : 0.f;
    write_block(records, offset + index, fraction, own);
}

// The arrays are aligned, and hold whole blocks.
template <typename G>
INLINE void adamw(float* master, float* first, float* second, const G* grad, uint8_t* records, size_t offset,
                  uint32_t fraction, Factors f, size_t count) {
    const size_t index = 4 * grid_thread();
    if (index < count) write_block(records, offset + index, fraction, update<4>(master, first, second, grad, f, index));
}

#define RECORDS(T)                                                                                                     \
    KERNEL write_records_##T(const T* values, uint8_t* records, size_t offset, uint32_t fraction, size_t count) {      \
        write_records(values, records, offset, fraction, count);                                                       \
    }                                                                                                                  \
    KERNEL adamw_##T(float* master, float* first, float* second, const T* grad, uint8_t* records, size_t offset,       \
                     uint32_t fraction, Factors factors, size_t count) {                                               \
        adamw(master, first, second, grad, records, offset, fraction, factors, count);                                 \
    }
RECORDS(f32)
RECORDS(bf16)

KERNEL read_records(const uint8_t* records, size_t offset, bf16* values, size_t count) {
    for_elements(count, false, [&](auto, size_t index) {
        const float code = f16::widen(decode(records[code_place(offset + index)])).x;
        store(values + index, Pack<1>{code * block_scale(records, offset + index)});
    });
}
