// Kernels that write rows in FP8. A block takes a row. Its values are rounded to bf16 first, so each kernel gives what
// its plain form gives once that is quantized.
#include "activation.cuh"
#include "fp8.cuh"
#include "pairs.cuh"
#include "warp.cuh"

#define FOR_PACKS(column, width) \
    _Pragma("unroll 4") for (int column = threadIdx.x * PACK; column < (width); column += blockDim.x * PACK)

// Holds a row's values while its largest is found.
extern __shared__ uint4 held[];

INLINE uint4 rounded(const Pack<PACK>& values) {
    const auto pair = [&](int i) { return bf16::round(values[2 * i], values[2 * i + 1]); };
    return {pair(0), pair(1), pair(2), pair(3)};
}

// The largest magnitude so far. As integers, the bits of a NaN count as larger than any number's.
struct Largest {
    uint32_t two = 0;

    INLINE uint4 note(uint4 pairs) {
        const auto size = [](uint32_t pair) { return pair & 0x7fff7fff; };
        two = __vmaxu2(__vmaxu2(two, __vmaxu2(size(pairs.x), size(pairs.y))), __vmaxu2(size(pairs.z), size(pairs.w)));
        return pairs;
    }

    // Of the whole block, as an f32's bits.
    INLINE uint32_t bits(uint32_t* scratch) const {
        const uint32_t of_warp = __reduce_max_sync(WARP, max(two << 16, two & 0xffff0000u)), lane = threadIdx.x % 32;
        if (lane == 0) scratch[threadIdx.x / 32] = of_warp;
        __syncthreads();
        return __reduce_max_sync(WARP, lane < blockDim.x / 32 ? scratch[lane] : 0);
    }
};

template <typename Read>
INLINE void write_row(Fp8Rows out, size_t row, int width, uint32_t largest, Read read) {
    const float inverse = inverse_row_scale(largest);
    if (threadIdx.x == 0) *out.scale(row) = row_scale(largest);
    FOR_PACKS(column, out.padded_width()) {
        const auto codes = [&](uint32_t first, uint32_t second) {
            const float2 a = bf16::widen(first), b = bf16::widen(second);
            return encode(a.x * inverse, a.y * inverse, b.x * inverse, b.y * inverse);
        };
        const uint4 pairs = column < width ? read(column) : uint4{};
        *reinterpret_cast<uint2*>(out.codes(row) + column) = {codes(pairs.x, pairs.y), codes(pairs.z, pairs.w)};
    }
}

// For values that are cheap to read twice.
template <typename Read>
INLINE void quantize_row(Fp8Rows out, size_t row, int width, Read read) {
    __shared__ uint32_t scratch[32];
    Largest largest;
    FOR_PACKS(column, width) largest.note(read(column));
    write_row(out, row, width, largest.bits(scratch), read);
}

template <typename Make>
INLINE void hold_and_quantize(Fp8Rows out, int width, Make make) {
    __shared__ uint32_t scratch[32];
    Largest largest;
    FOR_PACKS(column, width) held[column / PACK] = largest.note(rounded(make(column)));
    write_row(out, blockIdx.x, width, largest.bits(scratch), [](int column) { return held[column / PACK]; });
}

KERNEL quantize(const bf16* x, size_t stride, Fp8Rows out, int width) {
    const bf16* row = x + blockIdx.x * stride;
    if (aligned(row) && width % PACK == 0)
        return quantize_row(out, blockIdx.x, width, [&](int column) { return *reinterpret_cast<const uint4*>(row + column); });
    quantize_row(out, blockIdx.x, width, [&](int column) {
        Pack<PACK> values;
        FOR_LANES(i, PACK) values[i] = column + i < width ? load<1>(row + column + i)[0] : 0.f;
        return rounded(values);
    });
}

// The rest take aligned rows of whole packs.

KERNEL rms_norm(const bf16* x, const bf16* weight, Fp8Rows out, float* moments, float eps, float shift, int width) {
    __shared__ float scratch[32];
    const bf16* row = x + size_t(blockIdx.x) * width;
    float squares = 0.f;
    FOR_PACKS(column, width) {
        const Pack<PACK> values = load<PACK>(row + column);
        FOR_LANES(i, PACK) squares = fmaf(values[i], values[i], squares);
    }
    const float factor = rsqrtf(block_sum(squares, scratch) / float(width) + eps);
    if (threadIdx.x == 0) moments[blockIdx.x] = factor;
    hold_and_quantize(out, width, [&](int column) {
        Pack<PACK> values = load<PACK>(row + column), weights = load<PACK>(weight + column);
        FOR_LANES(i, PACK) values[i] = values[i] * factor * (weights[i] + shift);
        return values;
    });
}

KERNEL activate(const bf16* __restrict__ x, Fp8Rows out, Activation activation, bool gated, int width) {
    const bf16* row = x + size_t(blockIdx.x) * (width << gated);
    hold_and_quantize(out, width, [&](int column) { return activated<PACK>(row + column, width, activation, gated); });
}

KERNEL activate_backward(const bf16* __restrict__ x, const bf16* __restrict__ dy, Fp8Rows dx, Fp8Rows y,
                         Activation activation, bool gated, int width) {
    __shared__ uint32_t scratch[2][32];
    const size_t row = blockIdx.x, start = row * width;
    uint4* const gradients = held + width / PACK;
    Largest of_y, of_dx;
    FOR_PACKS(column, width) {
        const ActivationGradients<PACK> own(x + (start << gated) + column, dy + start + column, width, activation, gated);
        held[column / PACK] = of_y.note(rounded(own.value));
        gradients[column / PACK] = of_dx.note(rounded(own.d_gate));
        if (gated) gradients[(width + column) / PACK] = of_dx.note(rounded(own.d_up));
    }
    write_row(y, row, width, of_y.bits(scratch[0]), [](int column) { return held[column / PACK]; });
    write_row(dx, row, width << gated, of_dx.bits(scratch[1]), [&](int column) { return gradients[column / PACK]; });
}

// As `spread` of `dispatch.cu`, with a block in the place of its warp.
KERNEL spread(const bf16* __restrict__ x, const uint32_t* row_of_pair, const uint32_t* pair_of_row, const float* weights,
              const bf16* __restrict__ others, float* dots, Fp8Rows out, size_t pairs, size_t each, int width) {
    __shared__ float scratch[32];
    const size_t index = blockIdx.x;
    if (pair_of_row[index] == NO_PAIR) write_row(out, index, 0, 0, [](int) { return uint4{}; });
    if (index >= pairs) return;
    const size_t row = row_of_pair[index];
    const bf16* from = x + index / each * width;
    if (!weights)
        return quantize_row(out, row, width, [&](int column) { return *reinterpret_cast<const uint4*>(from + column); });
    float dot = 0.f;
    FOR_PACKS(column, width) {
        const Pack<PACK> values = load<PACK>(from + column), other = load<PACK>(others + row * width + column);
        FOR_LANES(i, PACK) dot = fmaf(values[i], other[i], dot);
    }
    dot = block_sum(dot, scratch);
    if (threadIdx.x == 0) dots[index] = dot;
    const float weight = weights[index];
    quantize_row(out, row, width, [&](int column) {
        Pack<PACK> values = load<PACK>(from + column);
        FOR_LANES(i, PACK) values[i] *= weight;
        return rounded(values);
    });
}
