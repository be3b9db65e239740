// What each pass does between its matrix products, for a warp's 16 rows. Both tensor-core forms use it.
#pragma once
#include "attention_fragments.cuh"

template <Extras EXTRAS>
INLINE uint32_t row_seed(const Problem& p, const Work& w, int query) {
    if (!(EXTRAS & DROPOUT) || !p.token_keys || query >= w.query_length) return 0;
    return mask_seed(p, w.query_start + query);
}

// The forward pass of the 16 queries from `row`: a softmax that takes the keys a block at a time.
//
// Any number near a row's largest score will do to subtract from the scores. So a row keeps the largest of its first
// block, and looks for a new one, and rescales its sums, only when the weights grow large. That is rare.
template <int N, Extras EXTRAS>
struct ForwardRows {
    const Problem& p;
    const Work& w;
    int row;
    // A finite start keeps a row that has seen no key yet from subtracting infinities.
    float maxima[2] = {-1e30f, -1e30f}, totals[2] = {};
    uint32_t seeds[2];

    INLINE ForwardRows(const Problem& p, const Work& w, int row) : p(p), w(w), row(row) {
        UNROLL for (int h = 0; h < 2; ++h) seeds[h] = row_seed<EXTRAS>(p, w, row + quad() + 8 * h);
    }

    using Where = Patch<N, false, EXTRAS>;
    INLINE Where patch(int key) const { return {p, w, w.head, row, key}; }

    // Turns scores into weights, to go with `sums`, the weighted sum of the values so far.
    template <int COUNT>
    INLINE void weigh(uint32_t (&weights)[N / 4], float (&s)[N / 2], float (&sums)[COUNT], const Where& where,
                      bool first) {
        const float shift = where.adjust(s);
        float added[2];
        if (!first) exponentiate(weights, added, s, shift);
        if (first || __any_sync(WARP, added[0] + added[1] > LARGE_WEIGHT)) {
            raise_maxima(s, shift, sums);
            exponentiate(weights, added, s, shift);
        }
        UNROLL for (int h = 0; h < 2; ++h) totals[h] += added[h];
        if (EXTRAS & DROPOUT && p.token_keys) {
            UNROLL for (int i = 0; i < N / 4; ++i) {
                const auto kept = where.keeps(seeds, i);
                if (!kept.low) weights[i] &= 0xffff0000u;
                if (!kept.high) weights[i] &= 0xffffu;
            }
        }
    }

    INLINE void exponentiate(uint32_t (&weights)[N / 4], float (&added)[2], const float (&s)[N / 2],
                             float shift) const {
        const float scale = p.scale * LOG2_E;
        UNROLL for (int i = 0; i < N / 4; ++i) {
            const float low = fast_exp2(fmaf(s[2 * i], scale, -(maxima[i % 2] - shift)));
            const float high = fast_exp2(fmaf(s[2 * i + 1], scale, -(maxima[i % 2] - shift)));
            added[i % 2] = i < 2 ? low + high : added[i % 2] + (low + high);
            weights[i] = Half::round(low, high);
        }
    }

    template <int COUNT>
    INLINE void raise_maxima(const float (&s)[N / 2], float shift, float (&sums)[COUNT]) {
        float partial[4], corrections[2];
        UNROLL for (int i = 0; i < N / 2; ++i) partial[i % 4] = i < 4 ? s[i] : fmaxf(partial[i % 4], s[i]);
        UNROLL for (int h = 0; h < 2; ++h) {
            const float largest = quad_max(fmaxf(partial[2 * h], partial[2 * h + 1]));
            const float maximum = fmaxf(maxima[h], fmaf(largest, p.scale * LOG2_E, shift));
            corrections[h] = fast_exp2(maxima[h] - maximum);
            maxima[h] = maximum;
            totals[h] *= corrections[h];
        }
        UNROLL for (int i = 0; i < COUNT; ++i) sums[i] *= corrections[i / 2 % 2];
    }

    template <int COUNT>
    INLINE void write(const float (&sums)[COUNT], int first = 0) const {
        float factors[2];
        UNROLL for (int h = 0; h < 2; ++h) {
            const float2 normal = normalise(p, w.head, maxima[h], quad_sum(totals[h]));
            const int query = row + quad() + 8 * h;
            factors[h] = p.keep_scale * normal.y;
            if (place() == 0 && query < w.query_length && first == 0) p.lse[w.lse_index(p, query)] = normal.x;
        }
        write_rows(p.out, w.head, w.query_start + row, w.query_length - row, first, sums, factors);
    }
};

// The part of the bias's gradient that comes from a warp's 16 queries. See "The ends of the bias" in `attention.cuh`.
template <int N>
struct BiasGrad {
    // The gradients of the two ends.
    float before = 0.f, after = 0.f;
    // For the thread's part of its two rows: the sum of all gradients, and the probability at each end.
    float residues[2] = {}, weight_before[2] = {}, weight_after[2] = {};

    template <typename Where>
    INLINE void add(const Where& where, const float (&grad)[N / 2], const float (&weights)[N / 2]) {
        const float2 grads = row_sums(grad);
        residues[0] += grads.x, residues[1] += grads.y;
        if (where.is_before_radius() || where.is_after_radius()) {
            const float2 weight = row_sums(weights);
            if (where.is_before_radius()) {
                before += grads.x + grads.y;
                weight_before[0] += weight.x, weight_before[1] += weight.y;
            } else {
                after += grads.x + grads.y;
                weight_after[0] += weight.x, weight_after[1] += weight.y;
            }
            return;
        }
        const int distance = where.corner + 2 * place() - quad(), radius = where.p.radius;
        UNROLL for (int i = 0; i < N / 2; ++i) {
            if (diagonal_of(i) <= -radius - distance) weight_before[i / 2 % 2] += weights[i];
            if (diagonal_of(i) >= max(radius, 1) - distance) weight_after[i / 2 % 2] += weights[i];
        }
        sum_diagonals(where.p, where.head, grad, where.corner);
    }

    static INLINE float2 row_sums(const float (&values)[N / 2]) {
        float partial[4];
        UNROLL for (int i = 0; i < N / 2; ++i) partial[i % 4] = i < 4 ? values[i] : partial[i % 4] + values[i];
        return {partial[0] + partial[1], partial[2] + partial[3]};
    }

    // Adds each diagonal's sum to its entry of the bias's gradient.
    //
    // Diagonals 8j to 8j + 7 are gathered in an 8 x 8 block whose diagonals wrap around, so that three shuffles sum
    // them all. Each of a quad's threads then keeps one such block in four.
    INLINE void sum_diagonals(const Problem& p, int head, const float (&grad)[N / 2], int corner) {
        const int lane = threadIdx.x % 32, diagonal = 2 * place() - quad();
        // The thread's part of diagonal 8j + e + `diagonal`.
        const auto part = [&](int j, int e) {
            return (j >= 0 && j < N / 8 ? grad[4 * j + e] : 0.f) +
                   (j >= -1 && j + 1 < N / 8 ? grad[4 * j + 6 + e] : 0.f);
        };
        UNROLL for (int first = -2; first < N / 8; first += 4) {
            float kept = 0.f;
            UNROLL for (int j = first; j < first + 4 && j < N / 8; ++j) {
                float sum = diagonal >= 0 ? part(j, 0) : part(j + 1, 0);
                sum += __shfl_sync(WARP, diagonal + 1 >= 0 ? part(j, 1) : part(j + 1, 1), lane + 4);
                sum += __shfl_xor_sync(WARP, sum, 18);
                sum += __shfl_sync(WARP, sum, 4 * (quad() + 2) + (place() + 1) % 4);
                if (place() == j - first) kept = sum;
            }
            const int distance = corner + 8 * (first + place()) + (diagonal & 7);
            if (distance <= -p.radius) before += kept;
            else if (distance >= p.radius) after += kept;
            else if (kept != 0.f) atomicAdd(p.bias_grad + p.bias_entry(head, distance), double(kept));
        }
    }

    INLINE void write(const Problem& p, int head) {
        UNROLL for (int h = 0; h < 2; ++h) {
            const float residue = quad_sum(residues[h]);
            before -= residue * weight_before[h];
            after -= residue * weight_after[h];
        }
        const float ends[2] = {warp_sum(before), warp_sum(after)};
        if (threadIdx.x % 32 == 0) {
            atomicAdd(p.bias_grad + p.bias_entry(head, -p.radius), double(ends[0]));
            atomicAdd(p.bias_grad + p.bias_entry(head, p.radius), double(ends[1]));
        }
    }
};

// The gradient of the 16 queries from `row`.
template <int N, Extras EXTRAS>
struct QueryGradRows {
    const Problem& p;
    const Work& w;
    int row;
    float lse[2], deltas[2] = {};
    uint32_t seeds[2];
    BiasGrad<N> bias_grad;

    INLINE QueryGradRows(const Problem& p, const Work& w, int row) : p(p), w(w), row(row) {
        UNROLL for (int h = 0; h < 2; ++h) {
            const int query = row + quad() + 8 * h;
            lse[h] = query < w.query_length ? p.lse[w.lse_index(p, query)] : CUDART_INF_F;
            seeds[h] = row_seed<EXTRAS>(p, w, query);
        }
    }

    using Where = Patch<N, false, EXTRAS>;
    INLINE Where patch(int key) const { return {p, w, w.head, row, key}; }

    // Takes the output and its gradient as left operands.
    template <int PAIRS>
    INLINE void find_deltas(const uint32_t (&out)[PAIRS], const uint32_t (&d_out)[PAIRS]) {
        UNROLL for (int i = 0; i < PAIRS; ++i) {
            const float2 values = Half::widen(out[i]), grads = Half::widen(d_out[i]);
            deltas[i % 2] += values.x * grads.x;
            deltas[i % 2] += values.y * grads.y;
        }
        UNROLL for (int h = 0; h < 2; ++h) deltas[h] = quad_sum(deltas[h]);
    }

    // Reads them from global memory instead.
    INLINE void find_deltas() {
        UNROLL for (int h = 0; h < 2; ++h) {
            const int query = row + quad() + 8 * h, width = query < w.query_length ? p.out.width : 0;
#pragma unroll 8
            for (int column = 8 * place(); column < width; column += 32) {
                const auto read = [&](const View& view) {
                    return *reinterpret_cast<const uint4*>(view.at<Half>(w.query_start + query, w.head, column));
                };
                const uint4 a = read(p.out), b = read(p.d_out);
                deltas[h] += dot(a.x, b.x) + dot(a.y, b.y) + dot(a.z, b.z) + dot(a.w, b.w);
            }
        }
        UNROLL for (int h = 0; h < 2; ++h) deltas[h] = quad_sum(deltas[h]);
    }

    // Turns scores into probabilities.
    INLINE void weigh(float (&s)[N / 2], const Where& where) const {
        const float shift = where.adjust(s), scale = p.scale * LOG2_E;
        UNROLL for (int i = 0; i < N / 2; ++i) s[i] = fast_exp2(fmaf(s[i], scale, -(lse[i / 2 % 2] - shift)));
    }

    // Turns the gradient of the probabilities into that of the scores.
    INLINE void differentiate(float (&grad)[N / 2], const float (&weights)[N / 2], const Where& where) {
        if (EXTRAS & DROPOUT && p.token_keys) {
            UNROLL for (int i = 0; i < N / 4; ++i) {
                const auto kept = where.keeps(seeds, i);
                grad[2 * i] = kept.low ? grad[2 * i] * p.keep_scale : 0.f;
                grad[2 * i + 1] = kept.high ? grad[2 * i + 1] * p.keep_scale : 0.f;
            }
        }
        UNROLL for (int i = 0; i < N / 2; ++i)
            grad[i] = where.sloped(weights[i], lse[i / 2 % 2]) * (grad[i] - deltas[i / 2 % 2]);
        if (EXTRAS & BIAS && p.bias) bias_grad.add(where, grad, weights);
    }

    template <int COUNT>
    INLINE void write(const float (&sums)[COUNT], int first = 0) {
        write_rows(p.dq, w.head, w.query_start + row, w.query_length - row, first, sums, {p.scale, p.scale});
        // The first two threads of a quad write one row each.
        const bool second = place() % 2;
        float* statistics = w.statistics(p, w.head, row + quad() + 8 * second);
        if (place() < 2 && first == 0) {
            statistics[LSE] = second ? lse[1] : lse[0];
            statistics[DELTA] = second ? deltas[1] : deltas[0];
            statistics[SEED] = __uint_as_float(second ? seeds[1] : seeds[0]);
        }
        if (EXTRAS & BIAS && p.bias) bias_grad.write(p, w.head);
    }
};

// The steps of key_grad: the blocks of queries from the last, and within each the heads of the group. Tiles that start
// together then read the same queries at the same time.
template <int N>
struct QuerySteps {
    int group, first_head, head, query;

    INLINE QuerySteps(const Problem& p, const Work& w, Blocks blocks)
        : group(p.group()),
          first_head(w.head * group),
          head(first_head),
          query((blocks.first + blocks.count - 1) * N) {}

    INLINE void advance() {
        if (++head == first_head + group) head = first_head, query -= N;
    }
};

// The gradients of the 16 keys and values from `row`. `statistics` are those of the step's queries.
template <int N, Extras EXTRAS>
struct KeyGradRows {
    const Problem& p;
    const Work& w;
    int row;

    using Where = Patch<N, true, EXTRAS>;
    INLINE Where patch(const QuerySteps<N>& at) const { return {p, w, at.head, row, at.query}; }

    // Of the thread's two columns in the j-th eight.
    static INLINE float2 pair(const float* statistics, int j, int which) {
        return *reinterpret_cast<const float2*>(statistics + 8 * STATISTICS * j + which + 2 * place());
    }

    // Turns scores into probabilities.
    INLINE void weigh(float (&s)[N / 2], const Where& where, const float* statistics) const {
        const float shift = where.adjust(s), scale = p.scale * LOG2_E;
        UNROLL for (int j = 0; j < N / 8; ++j) {
            const float2 lse = pair(statistics, j, LSE);
            UNROLL for (int i = 4 * j; i < 4 * j + 4; ++i)
                s[i] = fast_exp2(fmaf(s[i], scale, -((i % 2 ? lse.y : lse.x) - shift)));
        }
    }

    // Turns the gradient of the probabilities into that of the scores, and zeroes the weights that are dropped.
    INLINE void differentiate(float (&grad)[N / 2], float (&weights)[N / 2], const Where& where,
                              const float* statistics) const {
        const auto sloped = [&](int i) {
            const float2 lse = pair(statistics, i / 4, LSE);
            return where.sloped(weights[i], i % 2 ? lse.y : lse.x);
        };
        if (EXTRAS & DROPOUT && p.token_keys) {
            const uint32_t key = mask_column(where.head, row + quad());
            UNROLL for (int j = 0; j < N / 8; ++j) {
                const float2 delta = pair(statistics, j, DELTA), seed = pair(statistics, j, SEED);
                UNROLL for (int i = 4 * j; i < 4 * j + 4; ++i) {
                    const uint32_t bits =
                        dropout_pair_bits(__float_as_uint(i % 2 ? seed.y : seed.x), key / 2 + i / 2 % 2 * 4);
                    const bool kept = (key % 2 ? bits >> 16 : bits & 0xffffu) >= p.threshold;
                    grad[i] = sloped(i) * fmaf(grad[i], kept ? p.keep_scale : 0.f, -(i % 2 ? delta.y : delta.x));
                    if (!kept) weights[i] = 0.f;
                }
            }
        } else {
            UNROLL for (int j = 0; j < N / 8; ++j) {
                const float2 delta = pair(statistics, j, DELTA);
                UNROLL for (int i = 4 * j; i < 4 * j + 4; ++i)
                    grad[i] = sloped(i) * (grad[i] - (i % 2 ? delta.y : delta.x));
            }
        }
    }

    template <int COUNT>
    INLINE void write_keys(const float (&dk)[COUNT], int first = 0) const {
        write_rows(p.dk, w.head, w.key_start + row, w.key_length - row, first, dk, {p.scale, p.scale});
    }

    template <int COUNT>
    INLINE void write_values(const float (&dv)[COUNT], int first = 0) const {
        write_rows(p.dv, w.head, w.key_start + row, w.key_length - row, first, dv, {p.keep_scale, p.keep_scale});
    }
};
