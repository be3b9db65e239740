// Sorts the pairs of a token and an expert by expert, and moves rows between the tokens' order and that one.
#include "common.cuh"
#include "pairs.cuh"
#include "warp.cuh"

// A block of 32 warps takes an expert, and each warp a run of the pairs. It calls `body(pair, before)` for those that
// chose the expert, and returns their number.
template <typename Body>
INLINE uint32_t for_own_pairs(const uint32_t* __restrict__ chosen, uint32_t pairs, Body body) {
    const uint32_t lane = threadIdx.x % 32, run = (pairs + 1023) / 1024 * 32, first = threadIdx.x / 32 * run;
    uint32_t count = 0;
#pragma unroll 8
    for (uint32_t offset = 0; offset < run; offset += 32) {
        const uint32_t pair = first + offset + lane;
        const bool is_own = pair < pairs && __ldg(chosen + pair) == blockIdx.x;
        const uint32_t owners = __ballot_sync(WARP, is_own);
        if (is_own) body(pair, count + __popc(owners & ((1u << lane) - 1)));
        count += __popc(owners);
    }
    return count;
}

KERNEL __launch_bounds__(1024) count_pairs(const uint32_t* chosen, uint32_t* of_warps, uint32_t* counts, uint32_t pairs) {
    __shared__ uint32_t scratch[32];
    const uint32_t own = for_own_pairs(chosen, pairs, [](uint32_t, uint32_t) {});
    if (threadIdx.x % 32 == 0) of_warps[grid_thread() / 32] = own;
    const uint32_t all = block_sum(threadIdx.x % 32 == 0 ? own : 0, scratch);
    if (threadIdx.x == 0) counts[blockIdx.x] = all;
}

// Each expert's rows are padded to a multiple of `tile`. The last expert's block also marks the rows that none needs.
KERNEL __launch_bounds__(1024) place_pairs(const uint32_t* chosen, const uint32_t* of_warps, const uint32_t* counts,
                                           uint32_t* starts, uint32_t* tile_experts, uint32_t* row_of_pair,
                                           uint32_t* pair_of_row, uint32_t pairs, uint32_t rows, uint32_t tile) {
    __shared__ uint32_t scratch[32];
    const uint32_t expert = blockIdx.x, lane = threadIdx.x % 32;
    const auto padded = [&](uint32_t expert) { return (counts[expert] + tile - 1) / tile * tile; };
    const uint32_t start = block_sum(threadIdx.x < expert ? padded(threadIdx.x) : 0, scratch);
    const uint32_t end = start + padded(expert);
    const uint32_t first = start + __reduce_add_sync(WARP, lane < threadIdx.x / 32 ? of_warps[32 * expert + lane] : 0);
    for_own_pairs(chosen, pairs, [&](uint32_t pair, uint32_t before) {
        row_of_pair[pair] = first + before, pair_of_row[first + before] = pair;
    });
    const uint32_t last = expert + 1 == gridDim.x ? rows : end;
    for (uint32_t row = start + counts[expert] + threadIdx.x; row < last; row += blockDim.x) pair_of_row[row] = NO_PAIR;
    for (uint32_t at = start / tile + threadIdx.x; at < end / tile; at += blockDim.x) tile_experts[at] = expert;
    if (threadIdx.x == 0) starts[expert + 1] = end;
    if (grid_thread() == 0) starts[0] = 0;
}

// Warp n zeroes row n if that is padding, and gives pair n its token's row of `x`. With `weights` it scales that row,
// and leaves its product with the pair's row of `others` in `dots`.
template <int N, typename T>
INLINE void spread(const T* __restrict__ x, const uint32_t* row_of_pair, const uint32_t* pair_of_row, const float* weights,
                   const T* __restrict__ others, float* dots, T* __restrict__ out, size_t pairs, size_t each, size_t rows,
                   size_t width) {
    const size_t index = grid_thread() / 32, first = threadIdx.x % 32 * N;
    if (index < rows && pair_of_row[index] == NO_PAIR)
        for (size_t column = first; column < width; column += 32 * N) store(out + index * width + column, Pack<N>{});
    if (index >= pairs) return;
    const size_t from = index / each * width, to = row_of_pair[index] * width;
    const float weight = weights ? weights[index] : 1.f;
    float dot = 0.f;
#pragma unroll 4
    for (size_t column = first; column < width; column += 32 * N) {
        Pack<N> values = load<N>(x + from + column);
        if (weights) {
            const Pack<N> other = load<N>(others + to + column);
            FOR_LANES(i, N) dot = fmaf(values[i], other[i], dot), values[i] *= weight;
        }
        store(out + to + column, values);
    }
    dot = warp_sum(dot);
    if (weights && first == 0) dots[index] = dot;
}

template <typename T>
INLINE void combine(const T* rows, const uint32_t* row_of_pair, const float* weights, const T* residual, T* out,
                    size_t tokens, size_t each, size_t width) {
    for_matrix(tokens, width, aligned(rows, residual, out), [&](auto lanes, size_t token, size_t column) {
        constexpr int N = decltype(lanes)::N;
        Pack<N> sum = residual ? load<N>(residual + token * width + column) : Pack<N>{};
#pragma unroll 4
        for (size_t pair = token * each; pair < (token + 1) * each; ++pair) {
            const Pack<N> values = load<N>(rows + row_of_pair[pair] * width + column);
            const float weight = weights ? weights[pair] : 1.f;
            FOR_LANES(i, N) sum[i] = fmaf(values[i], weight, sum[i]);
        }
        store(out + token * width + column, sum);
    });
}

#define DISPATCH(T)                                                                                                  \
    KERNEL spread_##T(const T* x, const uint32_t* row_of_pair, const uint32_t* pair_of_row, const float* weights,    \
                      const T* others, float* dots, T* out, size_t pairs, size_t each, size_t rows, size_t width) {  \
        if (aligned(x, others, out) && width % PACK == 0)                                                            \
            return spread<PACK>(x, row_of_pair, pair_of_row, weights, others, dots, out, pairs, each, rows, width);  \
        spread<1>(x, row_of_pair, pair_of_row, weights, others, dots, out, pairs, each, rows, width);                \
    }                                                                                                                \
    KERNEL combine_##T(const T* rows, const uint32_t* row_of_pair, const float* weights, const T* residual, T* out,  \
                       size_t tokens, size_t each, size_t width) {                                                   \
        combine(rows, row_of_pair, weights, residual, out, tokens, each, width);                                     \
    }
FOR_EACH_TYPE(DISPATCH)
