// Operands and results of the tensor cores, which `mma` and `wgmma` lay out alike.
//
// A warp has 16 rows of the held tile. Of a 16 x N f32 result, the thread of quad g (lane / 4) and place t (lane % 4)
// has N / 2 elements: element 4j + 2h + e is in row g + 8h and column 8j + 2t + e. Neighbours rounded to `Half` and
// packed in pairs are, in that order, the left operand of the next product.
#pragma once
#include "attention.cuh"

#define UNROLL _Pragma("unroll")

// The operands' type, its name in instructions, and the power of two up to which it takes a softmax's weights. Each type
// has modules of its own, so that they compile side by side and a run loads only what it uses.
#ifdef IN_F16
using Half = f16;
#define HALF "f16"
constexpr float LARGE_WEIGHT = 32768.f;
#else
using Half = bf16;
#define HALF "bf16"
constexpr float LARGE_WEIGHT = 65536.f;
#endif

// What a kernel has code for: neither the bias nor dropout, the bias, or both. Even unused, such code takes registers.
enum Extras { NONE, BIAS, ALL };

INLINE int quad() { return threadIdx.x % 32 / 4; }
INLINE int place() { return threadIdx.x % 4; }

// Element i's column minus its row, less that of element 0.
INLINE constexpr int diagonal_of(int i) { return i / 4 * 8 + i % 2 - i / 2 % 2 * 8; }

INLINE float quad_sum(float x) {
    x += __shfl_xor_sync(WARP, x, 1);
    return x + __shfl_xor_sync(WARP, x, 2);
}

INLINE float quad_max(float x) {
    x = fmaxf(x, __shfl_xor_sync(WARP, x, 1));
    return fmaxf(x, __shfl_xor_sync(WARP, x, 2));
}

INLINE float fast_exp2(float x) {
    asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
}

template <int PAIRS>
INLINE void pack(uint32_t (&pairs)[PAIRS], const float (&values)[2 * PAIRS]) {
    UNROLL for (int i = 0; i < PAIRS; ++i) pairs[i] = Half::round(values[2 * i], values[2 * i + 1]);
}

// A tile of `Half` in shared memory: panels of 64 columns, in which a row's eight 16-byte chunks are permuted by the
// row's low bits. That spares `ldmatrix` bank conflicts, and is what Hopper calls the 128-byte swizzle.
template <int ROWS>
struct Swizzled {
    static constexpr int PANEL_BYTES = ROWS * 128;
    uint32_t address;

    INLINE uint32_t chunk(int row, int index) const {
        return address + index / 8 * PANEL_BYTES + row * 128 + ((index ^ row) & 7) * 16;
    }

    // Columns 16k to 16k + 15 of the 16 rows from `row`, as a left operand.
    INLINE void load(uint32_t* a, int row, int k) const {
        asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                     : "=r"(a[0]), "=r"(a[1]), "=r"(a[2]), "=r"(a[3])
                     : "r"(chunk(row + threadIdx.x % 16, 2 * k + threadIdx.x % 32 / 16))
                     : "memory");
    }

    template <int PAIRS>
    INLINE void load(uint32_t (&a)[PAIRS], int row) const {
        UNROLL for (int k = 0; k < PAIRS / 4; ++k) load(a + 4 * k, row, k);
    }
};

// Writes the warp's rows of a result, each times its factor. `rows` of them are within the sample.
template <int COUNT>
INLINE void write_rows(const Problem& p, const View& view, int head, int token, int rows, const float (&sums)[COUNT],
                       const float (&factors)[2]) {
    // Neighbours trade pairs, so that each quad writes whole 32-byte sectors.
    const bool odd = place() & 1;
    const int column = odd * 8 + place() / 2 * 4;
    UNROLL for (int h = 0; h < 2; ++h) {
        Half* to = view.at<Half>(token + quad() + 8 * h, head * p.head_dim + column);
        UNROLL for (int i = 2 * h; i < COUNT; i += 8) {
            const uint32_t left = Half::round(sums[i] * factors[h], sums[i + 1] * factors[h]);
            const uint32_t right = Half::round(sums[i + 4] * factors[h], sums[i + 5] * factors[h]);
            const uint32_t traded = __shfl_xor_sync(WARP, odd ? left : right, 1);
            if (quad() + 8 * h < rows && i / 8 * 16 + column < p.head_dim)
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
          corner_bias(EXTRAS != NONE && p.bias ? __ldg(p.bias + p.bias_entry(head, corner)) : 0.f) {}

    INLINE bool is_hidden() const { return first_diagonal >= N || last_diagonal < -15; }
    INLINE bool is_before_radius() const { return corner + (BY_KEYS ? 15 : N - 1) <= -p.radius; }
    INLINE bool is_after_radius() const { return corner - (BY_KEYS ? N - 1 : 15) >= p.radius; }

    // Biases and masks unscaled scores. A bias that is the same all over the patch is returned, in base 2, not added.
    INLINE float adjust(float (&s)[N / 2]) const {
        const int diagonal = 2 * place() - quad();
        float shift = 0.f;
        if (EXTRAS != NONE && p.bias) {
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

    struct Kept {
        bool low, high;
    };

    // With queries for rows: whether dropout keeps elements 2i and 2i + 1.
    INLINE Kept keeps(const uint32_t (&seeds)[2], int i) const {
        const uint32_t bits = dropout_pair_bits(seeds[i % 2], mask_column(head, column) / 2 + place() + i / 2 * 4);
        return {(bits & 0xffffu) >= p.threshold, bits >> 16 >= p.threshold};
    }
};
