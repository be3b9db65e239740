// What every form of attention shares: its arguments, and how the work is divided.
//
// There are three passes. Each holds a tile of rows and streams the other side past it:
//
//   pass        holds           streams         writes
//   forward     Q               K, V            the output and the log-sum-exp
//   query_grad  Q, dO           K, V            dQ, the bias's gradient and the statistics
//   key_grad    K, V            Q, dO           dK and dV, summed over the heads of a group
//
// Both backward passes rebuild the scores. One pass could do for both, but it would have to sum dQ with atomics in an
// f32 buffer. This way each element has one writer, and the same inputs give the same bits.
//
// With heads wider than 128, the registers hold only one of dK and dV, so a fourth pass, value_grad, writes dV.
//
// Scores are exponentiated in base 2, and the log-sum-exp is kept in that base.
//
// The ends of the bias. The gradients of a query's scores sum to zero. As computed they leave a residue, because they
// use the rounded output, and it is spread over the keys in proportion to their probabilities. That is nothing to an
// entry of the bias that has one key, but the two ends have most of the keys: their shares of it are taken out again.
#pragma once
#include <math_constants.h>
#include <stdint.h>

#include "dropout.cuh"
#include "view.cuh"
#include "warp.cuh"

constexpr int TILE = 128;

// `src/attention/tiles.rs` makes these two, and explains the order of the tiles.
struct __align__(16) Sample {
    int start, length, first_tile, tiles;
};
struct __align__(16) Tile {
    int sample, rank, band_start, band_length;
};

struct Side {
    const Sample* samples;
    const Tile* tiles;
    int tile_count, tokens;
};

// `src/attention/cuda.rs` has the same fields.
struct Problem {
    View q, k, v, out, d_out, dq, dk, dv;
    Side queries, keys;
    float* lse;
    float* statistics;
    const float* bias;           // null without a bias
    double* bias_grad;           // in f64, the order of the atomic additions is lost in the rounding to f32
    const uint32_t* token_keys;  // null without dropout
    const float* sinks;          // null without them
    int heads, kv_heads, radius;
    // A query sees a key if the key's position minus its own lies between these, both included.
    int min_distance, max_distance;
    uint32_t place, threshold;
    float scale, keep_scale;
    float cap, inverse_cap;  // both 0 without a cap
    int first_head;

    INLINE int group() const { return heads / kv_heads; }
    INLINE int bias_entry(int head, int distance) const {
        return head * (2 * radius + 1) + radius + min(max(distance, -radius), radius);
    }
};

// The column of the dropout mask. `src/attention/mod.rs` has the same rule.
INLINE uint32_t mask_column(int head, int key) { return (uint32_t(head) << 22) + key; }

// A token's seed, moved along its row of the mask to the first head, so that the loops count heads from 0.
INLINE uint32_t mask_seed(const Problem& p, int token) {
    return dropout_row_seed(p.token_keys[token], p.place) + mask_column(p.first_head, 0) / 2 * DROPOUT_GOLDEN;
}

// The statistics are what key_grad needs to know of each query and head. Each sample is padded to whole tiles, and each
// 8 queries have 8 log-sum-exps, 8 deltas (the output times its gradient) and 8 dropout seeds: one aligned copy fetches
// those of a block. Padding has an infinite log-sum-exp, and so no probability.
constexpr int STATISTICS = 3, LSE = 0, DELTA = 8, SEED = 16;

// Steps over the streamed side, in blocks of equal size.
struct Blocks {
    int first, count;
};

// One tile of one head. Rows, queries and keys count from the start of their sample.
struct Work {
    int head;  // for key_grad, a key and value head
    int row;
    int query_start, query_length, key_start, key_length, first_query_tile;

    // The position of query 0.
    INLINE int offset() const { return key_length - query_length; }

    INLINE size_t lse_index(const Problem& p, int query) const {
        return size_t(head) * p.queries.tokens + query_start + query;
    }

    INLINE float* statistics(const Problem& p, int query_head, int query) const {
        const size_t tile = size_t(query_head) * p.queries.tile_count + first_query_tile;
        return p.statistics + (tile * TILE + (query & ~7)) * STATISTICS + (query & 7);
    }

    // The blocks of keys that the queries from `first` to before `last` see.
    template <int N>
    INLINE Blocks keys_seen(const Problem& p, int first, int last) const {
        last = min(last, query_length);
        return cover<N>(first + offset() + p.min_distance, first < last ? last + offset() + p.max_distance : 0,
                        key_length);
    }

    // The blocks of queries that see the keys from `first` to before `last`.
    template <int N>
    INLINE Blocks queries_seeing(const Problem& p, int first, int last) const {
        last = min(last, key_length);
        return cover<N>(first - offset() - p.max_distance, first < last ? last - offset() - p.min_distance : 0,
                        query_length);
    }

    template <int N>
    static INLINE Blocks cover(int begin, int end, int length) {
        begin = max(begin, 0);
        end = min(end, length);
        return {begin / N, begin < end ? (end + N - 1) / N - begin / N : 0};
    }
};

// The log-sum-exp of a query whose weights, relative to `maximum`, add up to `total`, and the factor that makes them
// probabilities.
INLINE float2 normalise(const Problem& p, int head, float maximum, float total) {
    if (total == 0.f) return {CUDART_INF_F, 0.f};
    const float lse = maximum + log2f(total);
    if (!p.sinks) return {lse, 1.f / total};
    const float sink = p.sinks[head] * LOG2_E, larger = fmaxf(lse, sink);
    const float both = exp2f(lse - larger) + exp2f(sink - larger);
    return {larger + log2f(both), exp2f(lse - larger) / (both * total)};
}

// Work item `item` of `tile_count * heads`. A band's tiles are taken for a few heads at a time, so that what they
// stream stays in the L2 cache.
template <bool BY_KEYS>
INLINE Work locate(const Problem& p, int item) {
    constexpr int SECTION = 8;
    const Tile* tiles = BY_KEYS ? p.keys.tiles : p.queries.tiles;
    const int heads = BY_KEYS ? p.kv_heads : p.heads;
    const Tile band = tiles[item / heads];
    const int in_band = item - band.band_start * heads;
    const int first_head = in_band / (band.band_length * SECTION) * SECTION;
    const int in_section = in_band - first_head * band.band_length, section_heads = min(SECTION, heads - first_head);
    const Tile tile = tiles[band.band_start + in_section / section_heads];
    const Sample queries = p.queries.samples[tile.sample], keys = p.keys.samples[tile.sample];
    // Under a causal mask, the first keys and the last queries have the most to do.
    const int row = (BY_KEYS ? tile.rank : queries.tiles - 1 - tile.rank) * TILE;
    return {first_head + in_section % section_heads, row, queries.start, queries.length, keys.start, keys.length,
            queries.first_tile};
}
