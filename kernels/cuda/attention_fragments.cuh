// A warp's scores as the tensor cores leave them: where they lie, and how they are capped, biased and masked.
#pragma once
#include "attention.cuh"
#include "fragments.cuh"

// What a kernel has code for. Even unused, such code takes registers.
using Extras = int;
constexpr Extras NONE = 0, BIAS = 1, DROPOUT = 2, CAP = 4;

// Element i's column minus its row, less that of element 0.
INLINE constexpr int diagonal_of(int i) { return i / 4 * 8 + i % 2 - i / 2 % 2 * 8; }

// Writes the warp's rows of a result, each times its factor. `rows` of them are within the sample, and they begin at
// the head's column `first`.
template <int COUNT>
INLINE void write_rows(const View& view, int head, int token, int rows, int first, const float (&sums)[COUNT],
                       const float (&factors)[2]) {
    // Neighbours trade pairs, so that each quad writes whole 32-byte sectors.
    const bool odd = place() & 1;
    const int column = first + odd * 8 + place() / 2 * 4;
    UNROLL for (int h = 0; h < 2; ++h) {
        Half* to = view.at<Half>(token + quad() + 8 * h, head, column);
        UNROLL for (int i = 2 * h; i < COUNT; i += 8) {
            const uint32_t left = Half::round(sums[i] * factors[h], sums[i + 1] * factors[h]);
            const uint32_t right = Half::round(sums[i + 4] * factors[h], sums[i + 5] * factors[h]);
            const uint32_t traded = __shfl_xor_sync(WARP, odd ? left : right, 1);
            if (quad() + 8 * h < rows && i / 8 * 16 + column < view.width)
                *reinterpret_cast<uint2*>(to + i / 8 * 16) = odd ? make_uint2(traded, right) : make_uint2(left, traded);
        }
    }
}

// Where a warp's 16 x N scores lie. Its rows are keys if BY_KEYS, and queries otherwise.
template <int N, bool BY_KEYS, Extras EXTRAS>
struct Patch {
    static constexpr int SIGN = BY_KEYS ? -1 : 1;
    const Problem& p;
    int head, row, column;
    // Along a diagonal (column minus row, within the patch) the distance is constant: corner + SIGN * diagonal.
    int corner, first_diagonal, last_diagonal, last_column;
    // Read early, so that the products hide the wait.
    float corner_bias;

    INLINE Patch(const Problem& p, const Work& w, int head, int row, int column)
        : p(p), head(head), row(row), column(column), corner(SIGN * (column - row) - w.offset()),
          first_diagonal(BY_KEYS ? corner - p.max_distance : p.min_distance - corner),
          last_diagonal(BY_KEYS ? corner - p.min_distance : p.max_distance - corner),
          // Queries past the end need no mask: their log-sum-exp is infinite.
          last_column(BY_KEYS ? N : w.key_length - 1 - column),
          corner_bias(EXTRAS & BIAS && p.bias ? __ldg(p.bias + p.bias_entry(head, corner)) : 0.f) {}

    INLINE bool is_hidden() const { return first_diagonal >= N || last_diagonal < -15; }
    INLINE bool is_before_radius() const { return corner + (BY_KEYS ? 15 : N - 1) <= -p.radius; }
    INLINE bool is_after_radius() const { return corner - (BY_KEYS ? N - 1 : 15) >= p.radius; }

    // Caps, biases and masks unscaled scores. A bias that is the same all over the patch is returned, in base 2, not added.
    INLINE float adjust(float (&s)[N / 2]) const {
        const int diagonal = 2 * place() - quad();
        float shift = 0.f;
        if (EXTRAS & CAP && p.cap != 0.f) {
            // `tanh.approx` is off by 2^-11 of the cap, which is too much for a score.
            const float inner = 2.f * LOG2_E * p.scale * p.inverse_cap, outer = __fdividef(p.cap, p.scale);
            UNROLL for (int i = 0; i < N / 2; ++i)
                s[i] = outer - __fdividef(2.f * outer, 1.f + fast_exp2(s[i] * inner));
        }
        if (EXTRAS & BIAS && p.bias) {
            if (is_before_radius() || is_after_radius()) {
                shift = corner_bias * LOG2_E;
            } else {
                const float unscale = __fdividef(1.f, p.scale);
                UNROLL for (int j = -1; j < N / 8; ++j) UNROLL for (int e = 0; e < 2; ++e) {
                    const float bias = __ldg(p.bias + p.bias_entry(head, corner + SIGN * (diagonal + 8 * j + e)));
                    if (j >= 0) s[4 * j + e] += bias * unscale;
                    if (j + 1 < N / 8) s[4 * j + 6 + e] += bias * unscale;
                }
            }
        }
        if (first_diagonal > -15) {
            UNROLL for (int i = 0; i < N / 2; ++i)
                if (diagonal_of(i) < first_diagonal - diagonal) s[i] = -CUDART_INF_F;
        }
        if (min(last_diagonal, last_column) < N - 1) {
            UNROLL for (int h = 0; h < 2; ++h) {
                const int last = min(last_diagonal + quad() + 8 * h, last_column) - 2 * place();
                UNROLL for (int j = 0; j < N / 8; ++j) UNROLL for (int e = 0; e < 2; ++e)
                    if (8 * j + e > last) s[4 * j + 2 * h + e] = -CUDART_INF_F;
            }
        }
        return shift;
    }

    // A probability times the cap's slope at its score. Finding the score again spares the registers that would keep it.
    INLINE float sloped(float weight, float lse) const {
        if (!(EXTRAS & CAP)) return weight;
        const float tanh = (__log2f(weight) + lse) * (p.inverse_cap / LOG2_E);
        return weight * fmaxf(0.f, 1.f - tanh * tanh);
    }

    struct Kept {
        bool low, high;
    };

    // With queries for rows: whether dropout keeps elements 2i and 2i + 1.
    INLINE Kept keeps(const uint32_t (&seeds)[2], int i) const {
        const uint32_t bits = dropout_pair_bits(seeds[i % 2], mask_column(head, column) / 2 + place() + i / 2 * 4);
        return {(bits & 0xffffu) >= p.threshold, bits >> 16 >= p.threshold};
    }
};
