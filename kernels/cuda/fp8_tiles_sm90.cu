// Makes the right operand of a product in FP8: tiles of 128 x 128 that have one scale each, and lie as the tensor cores
// read them. A block takes a tile. A code's neighbours move its scale only by a power of two, so they matter
// only if it becomes subnormal.
#include "common.cuh"
#include "fp8.cuh"
#include "pairs.cuh"

// 16 neighbouring codes. Those from `split` on have the second scale.
struct Chunk {
    uint32_t words[4] = {};
    float scales[2] = {};
    int split = 16;

    INLINE void read(const uint8_t* from) {
        const uint4 all = __ldg(reinterpret_cast<const uint4*>(from));
        words[0] = all.x, words[1] = all.y, words[2] = all.z, words[3] = all.w;
    }

    INLINE uint4 all() const { return {words[0], words[1], words[2], words[3]}; }
};

// Four codes times `ratio`.
INLINE uint32_t rescaled(uint32_t codes, float ratio) {
    const auto two = [&](uint16_t pair) {
        asm("{ .reg .b32 product; mul.rn.f16x2 product, %1, %2; cvt.rn.satfinite.e4m3x2.f16x2 %0, product; }"
            : "=h"(pair) : "r"(decode(pair)), "r"(f16::round(ratio, ratio)));
        return uint32_t(pair);
    };
    return two(codes) | two(codes >> 16) << 16;
}

// For a matrix of so many tiles `across`, which `read(row, column)` gives a chunk at a time. Neighbouring blocks take
// neighbouring columns, so that a row is read whole at about one time. blockIdx.y counts matrices. Unless the chunks'
// scales all have one significand, the tile's is a power of two.
template <bool ONE_SIGNIFICAND, typename Read>
INLINE void make_tile(uint8_t* tiles, float* scales, int across, bool transposes, Read read) {
    const int down = blockIdx.x / across, along = blockIdx.x % across;
    const size_t index = size_t(blockIdx.y) * gridDim.x + (transposes ? along * (gridDim.x / across) + down : blockIdx.x);
    __shared__ float scratch[32];
    __shared__ uint4 turned[128][8];
    const int first = threadIdx.x / 8 * 4, place = threadIdx.x % 8;
    Chunk chunks[4];
    FOR_LANES(r, 4) chunks[r] = read(down * 128 + first + r, along * 128 + 16 * place);
    float scale = power_of_two(1);
    FOR_LANES(r, 4) scale = fmaxf(scale, fmaxf(chunks[r].scales[0], chunks[r].scales[1]));
    scale = block_reduce(scale, 0.f, scratch, [](float a, float b) { return fmaxf(a, b); });
    if (!ONE_SIGNIFICAND) scale = __uint_as_float((__float_as_uint(scale) + 0x7fffff) & 0x7f800000);
    if (threadIdx.x == 0) scales[index] = scale;
    const float inverse = 1.f / scale;
    FOR_LANES(r, 4) FOR_LANES(w, 4) {
        Chunk& own = chunks[r];
        uint32_t word = rescaled(own.words[w], own.scales[0] * inverse);
        if (own.split < 4 * w + 4) {
            const uint32_t later = ~0u << 8 * max(own.split - 4 * w, 0);
            word = word & ~later | rescaled(own.words[w], own.scales[1] * inverse) & later;
        }
        own.words[w] = word;
    }
    uint4* tile = reinterpret_cast<uint4*>(tiles + index * FP8_TILE_BYTES);
    if (!transposes) {
        FOR_LANES(r, 4) tile[(first + r) * 8 + (place ^ (first + r) % 8)] = chunks[r].all();
        return;
    }
    FOR_LANES(w, 4) FOR_LANES(half, 2) {
        const uint32_t pick = half ? 0x7362 : 0x5140;
        const uint32_t low = __byte_perm(chunks[0].words[w], chunks[1].words[w], pick);
        const uint32_t high = __byte_perm(chunks[2].words[w], chunks[3].words[w], pick);
        FOR_LANES(i, 2) {
            // Permuted by the row's high bits, so that the warp writes to all banks.
            uint4& to = turned[16 * place + 4 * w + 2 * half + i][first / 16 ^ place];
            reinterpret_cast<uint32_t*>(&to)[first / 4 % 4] = __byte_perm(low, high, i ? 0x7632 : 0x5410);
        }
    }
    __syncthreads();
    FOR_LANES(i, 4) {
        const int row = 32 * i + threadIdx.x / 8;
        tile[row * 8 + place] = turned[row][place ^ row % 8 ^ row / 16];
    }
}

// Of matrices that follow each other in the records.
KERNEL __launch_bounds__(256) of_records(const uint8_t* __restrict__ records, size_t offset, int rows, int columns,
                                         bool transposes, uint8_t* tiles, float* scales) {
    const bool is_aligned = (offset | columns) % 16 == 0;
    make_tile<true>(tiles, scales, (columns + 127) / 128, transposes, [&](int row, int column) {
        Chunk chunk;
        if (row >= rows || column >= columns) return chunk;
        const size_t element = offset + (size_t(blockIdx.y) * rows + row) * columns + column;
        chunk.scales[0] = block_scale(records, element);
        if (is_aligned) return chunk.read(records + code_place(element)), chunk;
        const int count = min(16, columns - column);
        FOR_LANES(i, 16) if (i < count) chunk.words[i / 4] |= uint32_t(records[code_place(element + i)]) << 8 * (i % 4);
        chunk.scales[1] = block_scale(records, element + count - 1);
        chunk.split = FP8_BLOCK - element % FP8_BLOCK;
        return chunk;
    });
}

// The transpose of `b`, each of whose rows takes on the scale of that row of `a`. With `pair_of_row`, `b` has a row for
// each token.
KERNEL __launch_bounds__(256) of_rows(Fp8Rows a, Fp8Rows b, int rows, const uint32_t* pair_of_row, uint32_t each,
                                      uint8_t* tiles, float* scales) {
    make_tile<false>(tiles, scales, b.padded_width() / 128, true, [&](int row, int column) {
        Chunk chunk;
        const uint32_t source = row >= rows ? NO_PAIR : pair_of_row ? pair_of_row[row] : row;
        if (source == NO_PAIR) return chunk;
        chunk.read(b.codes(source / each) + column);
        chunk.scales[0] = *a.scale(row) * *b.scale(source / each);
        return chunk;
    });
}
