// bitsandbytes' 4-bit normal floats. `src/nf4.rs` describes a record, and has the same levels and fields.
#include "common.cuh"

constexpr int BLOCK = 64, GROUP = 256, ROUNDS = 4;

struct Record {
    float levels[16];
    size_t elements, bytes, scales_at, of_groups_at, offset_at, table_at;
    bool double_quant;
};

// A thread takes 8 values, and the 8 threads of a block share their largest. Values past the end count as zeros.
KERNEL quantize(const __grid_constant__ Record r, const float* values, uint32_t* codes, float* scales) {
    const size_t first = grid_thread() * PACK;
    float own[PACK];
    // Compared as bits, so that a NaN is the largest.
    uint32_t bits = 0;
    FOR_LANES(i, PACK) own[i] = first + i < r.elements ? values[first + i] : 0.f;
    FOR_LANES(i, PACK) bits = max(bits, __float_as_uint(own[i]) & 0x7fffffffu);
    FOR_LANES(step, 3) bits = max(bits, __shfl_xor_sync(0xffffffffu, bits, 1 << step));
    const float largest = __uint_as_float(bits);
    const size_t start = first / BLOCK * BLOCK;
    if (start >= r.elements) return;
    const float divisor = fmaxf(largest, 1e-38f), inverse = 1.f / divisor;
    uint32_t packed = 0;
    FOR_LANES(i, PACK) {
        const float scaled = start + BLOCK <= r.elements ? own[i] * inverse : own[i] / divisor;
        uint32_t code = 0;
        FOR_LANES(level, 15) code += scaled > (r.levels[level] + r.levels[level + 1]) / 2;
        packed |= code << (i / 2 * 8 + (i % 2 ? 0 : 4));
    }
    codes[first / PACK] = packed;
    if (first == start) scales[first / BLOCK] = largest;
}

// The grid's second axis is the record.
template <typename T>
INLINE void dequantize(const Record& r, const uint8_t* __restrict__ records, T* __restrict__ out) {
    __shared__ float levels[16];
    if (threadIdx.x < 16) levels[threadIdx.x] = r.levels[threadIdx.x];
    __syncthreads();
    records += blockIdx.y * r.bytes, out += blockIdx.y * r.elements;
    const auto single = [&](size_t at, size_t index) { return reinterpret_cast<const float*>(records + at)[index]; };
    const auto first_of = [&](int round) { return ((size_t(blockIdx.x) * ROUNDS + round) * blockDim.x + threadIdx.x) * PACK; };
    uint32_t codes[ROUNDS];
    float scales[ROUNDS];
    FOR_LANES(round, ROUNDS) {
        const size_t first = min(first_of(round), r.elements - 1), block = first / BLOCK;
        codes[round] = reinterpret_cast<const uint32_t*>(records)[first / PACK];
        // Rounded twice, as bitsandbytes does.
        scales[round] = r.double_quant ? __fmul_rn(single(r.table_at, records[r.scales_at + block]),
                                                   single(r.of_groups_at, block / GROUP)) + single(r.offset_at, 0)
                                       : single(r.scales_at, block);
    }
    FOR_LANES(round, ROUNDS) {
        const size_t first = first_of(round);
        Pack<PACK> values;
        FOR_LANES(i, PACK) values[i] = levels[codes[round] >> (i / 2 * 8 + (i % 2 ? 0 : 4)) & 15] * scales[round];
        if (first + PACK <= r.elements && aligned(out)) {
            store(out + first, values);
        } else {
            FOR_LANES(i, PACK) if (first + i < r.elements) store(out + first + i, Pack<1>{values[i]});
        }
    }
}

#define DEQUANTIZE(T) \
    KERNEL dequantize_##T(const __grid_constant__ Record r, const uint8_t* records, T* out) { dequantize(r, records, out); }
FOR_EACH_TYPE(DEQUANTIZE)
