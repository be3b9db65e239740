// The four passes for wide heads, which all have one shape. A step scores the first held operand against the first
// streamed one, and perhaps the second against the second. It then adds one of the streamed operands to the sums.
//
//   pass        held    streamed  summed
//   forward     Q       K, V      V
//   query_grad  Q, dO   K, V      K
//   key_grad    K, V    Q, dO     Q
//   value_grad  K       Q, dO     dO
#pragma once
#include <type_traits>

#include "attention_rows.cuh"

enum Pass { FORWARD, QUERY_GRAD, KEY_GRAD, VALUE_GRAD };

// The columns of a result that the registers hold.
constexpr int SLICE = 256;

INLINE constexpr bool holds_keys(Pass pass) { return pass == KEY_GRAD || pass == VALUE_GRAD; }
INLINE constexpr bool holds_two(Pass pass) { return pass == QUERY_GRAD || pass == KEY_GRAD; }

// The steps that some held rows need: for each block of N streamed rows, each head that goes with theirs.
template <Pass PASS, int N>
struct Steps {
    static constexpr bool BY_KEYS = holds_keys(PASS);
    Blocks blocks;
    int heads, first_head;

    INLINE Steps(const Problem& p, const Work& w, int row, int rows)
        : blocks(BY_KEYS ? w.queries_seeing<N>(p, row, row + rows) : w.keys_seen<N>(p, row, row + rows)),
          heads(BY_KEYS ? p.group() : 1),
          first_head(BY_KEYS ? w.head * heads : w.head / p.group()) {}

    struct Step {
        int row, head;
    };

    INLINE Step first() const { return {blocks.first * N, first_head}; }
    INLINE bool has(Step step) const { return unsigned(step.row - blocks.first * N) < unsigned(blocks.count * N); }
    INLINE void advance(Step& step) const {
        if (++step.head == first_head + heads) step = {step.row + N, first_head};
    }
};

// What a pass does between its products, for a warp's 16 rows.
template <Pass PASS, int N, Extras EXTRAS>
struct WideRows {
    using OfQueries = std::conditional_t<PASS == FORWARD, ForwardRows<N, EXTRAS>, QueryGradRows<N, EXTRAS>>;
    std::conditional_t<holds_keys(PASS), KeyGradRows<N, EXTRAS>, OfQueries> rows;

    INLINE WideRows(const Problem& p, const Work& w, int row) : rows{p, w, row} {
        if constexpr (PASS == QUERY_GRAD) rows.find_deltas();
    }

    // From the scores of the two pairs, the weights of the summed operand.
    INLINE void weigh(uint32_t (&weights)[N / 4], float (&s)[N / 2], float (&grad)[N / 2], float (&sums)[SLICE / 2],
                      typename Steps<PASS, N>::Step step, const float* statistics) {
        const Patch<N, holds_keys(PASS), EXTRAS> where(rows.p, rows.w, holds_keys(PASS) ? step.head : rows.w.head,
                                                       rows.row, step.row);
        if constexpr (PASS == FORWARD) {
            rows.weigh(weights, s, sums, where, false);
        } else if constexpr (PASS == QUERY_GRAD) {
            rows.weigh(s, where), rows.differentiate(grad, s, where);
            pack(weights, grad);
        } else {
            rows.weigh(s, where, statistics), rows.differentiate(grad, s, where, statistics);
            pack(weights, PASS == KEY_GRAD ? grad : s);
        }
    }

    INLINE void write(const float (&sums)[SLICE / 2], int first) {
        if constexpr (PASS == KEY_GRAD) rows.write_keys(sums, first);
        else if constexpr (PASS == VALUE_GRAD) rows.write_values(sums, first);
        else rows.write(sums, first);
    }
};
