// The gated delta rule in 16 bits on tensor cores, in chunks of 64 tokens, for heads of up to 128 elements.
//
// Within a chunk that starts from the state S, let c be the running sum of the decays' logarithms, b the strengths, and
// D[i][j] = exp(c[i] - c[j]) for i >= j. Vectors scale rows, and ' transposes:
//
//   T = inverse(I + b (K K' * D, below the diagonal))      P = Q K' * D
//   X = b (V - exp(c) K S)      U = T X      O = exp(c) Q S + P U      next S = exp(c[63]) S + K' (exp(c[63] - c) U)
//
// `prepare` finds T and P for all chunks at once. `forward` and `state_grad` then walk through each sample's chunks, and
// `input_grad` takes all chunks at once again. Each column of the values has a recurrence of its own, so the walks work
// on transposes: a warp keeps 16 rows of S' in its registers, and needs nothing from any other warp.
#include "delta.cuh"
#include "mma.cuh"

constexpr int CHUNK = 64, D = 128, THREADS = 128;

// For each token of a chunk: exp(c), exp(c[63] - c), b, and c in base 2. Padding neither decays nor writes.
struct __align__(16) Gates {
    float grown[CHUNK], left[CHUNK], strength[CHUNK], sum[CHUNK];
};

// What the kernels hand on, for each chunk and head. `src/delta/cuda.rs` has the sizes and fields.
struct Prepared {
    Half inverse[CHUNK * CHUNK], mix[CHUNK * CHUNK];
    Gates gates;
};
struct Walked {
    Half state[D * D];       // S' at the start, or the gradient of that at the end
    Half update[CHUNK * D];  // U, or the gradient of X
};
struct Chunks {
    const uint2* spans;            // each one's first token and length
    const uint32_t* first_chunks;  // of each sample, then the total
    Prepared* prepared;
    Walked *walked, *walked_back;
};

namespace {

using Tile = Swizzled<CHUNK>;
constexpr int SQUARE_BYTES = CHUNK * CHUNK * 2, WIDE_BYTES = CHUNK * D * 2;

INLINE Tile tile_at(int offset) { return {shared_address(offset)}; }

template <int WIDTH = D>
INLINE void fetch(Tile to, const View& view, int head, uint2 span, int first = 0) {
    copy_rows<THREADS, WIDTH>(to, view.at<Half>(span.x, head) + first, view.stride, span.y, view.width - first);
}

INLINE void fetch(int offset, const Gates& gates) {
    if (threadIdx.x < sizeof(Gates) / 16) copy_chunk(shared_address(offset + 16 * threadIdx.x), gates.grown + 4 * threadIdx.x, true);
}

// Where element i of a warp's result lies among its rows and columns.
INLINE int row_of(int i) { return quad() + i / 2 % 2 * 8; }
INLINE int column_of(int i) { return i / 4 * 8 + 2 * place() + i % 2; }

template <int COUNT>
INLINE void scale_columns(float (&values)[COUNT], const float* factors) {
    UNROLL for (int i = 0; i < COUNT; ++i) values[i] *= factors[column_of(i)];
}

template <int COUNT>
INLINE void scale_rows(float (&values)[COUNT], const float* factors) {
    UNROLL for (int i = 0; i < COUNT; ++i) values[i] *= factors[warp_row() + row_of(i)];
}

template <int PAIRS>
INLINE void unpack(float (&values)[2 * PAIRS], const uint32_t (&pairs)[PAIRS]) {
    UNROLL for (int i = 0; i < PAIRS; ++i) {
        const float2 two = Half::widen(pairs[i]);
        values[2 * i] = two.x, values[2 * i + 1] = two.y;
    }
}

// Writes those of a warp's pairs that lie within `rows` and `columns`.
template <int PAIRS>
INLINE void write(Half* to, size_t stride, const uint32_t (&pairs)[PAIRS], int rows = 16, int columns = 4 * PAIRS) {
    UNROLL for (int i = 0; i < PAIRS; ++i) {
        const int row = row_of(2 * i), column = column_of(2 * i);
        if (row < rows && column < columns) *reinterpret_cast<uint32_t*>(to + row * stride + column) = pairs[i];
    }
}

// The same for the transpose of 16 x 64 elements.
INLINE void write_transposed(Half* to, size_t stride, const uint32_t (&pairs)[16], int rows = CHUNK, int columns = 16) {
    UNROLL for (int i = 0; i < 16; ++i) {
        uint32_t pair;
        asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %1;" : "=r"(pair) : "r"(pairs[i]));
        const int row = i / 2 * 8 + quad(), column = i % 2 * 8 + 2 * place();
        if (row < rows && column < columns) *reinterpret_cast<uint32_t*>(to + row * stride + column) = pair;
    }
}

// A block's walk over one head of one sample, for 64 columns of the values.
//
// The tiles that a step needs first are fetched during the step before it; the others while it works on those.
struct Walk {
    static constexpr int EARLY_BYTES = WIDE_BYTES + 2 * SQUARE_BYTES + sizeof(Gates);
    const Delta& p;
    const Chunks& all;
    int sample, head, column, first, count;

    INLINE Walk(const Delta& p, const Chunks& all)
        : p(p), all(all), sample(blockIdx.x / p.heads), head(blockIdx.x % p.heads), column(blockIdx.y * 64 + warp_row()),
          first(all.first_chunks[sample]), count(all.first_chunks[sample + 1] - first) {}

    struct Step {
        int early;
        size_t index;
        uint2 span;

        INLINE Tile k() const { return tile_at(early); }
        INLINE Tile values() const { return tile_at(early + WIDE_BYTES); }
        INLINE Tile early_square() const { return tile_at(early + WIDE_BYTES + SQUARE_BYTES); }
        INLINE int gates_at() const { return early + WIDE_BYTES + 2 * SQUARE_BYTES; }
        INLINE const Gates& gates() const { return *reinterpret_cast<const Gates*>(shared_memory() + gates_at()); }
        INLINE Tile q() const { return tile_at(2 * EARLY_BYTES); }
        INLINE Tile late_square() const { return tile_at(2 * EARLY_BYTES + WIDE_BYTES); }

        // The warp's columns of the values, or of the output's gradient, as rows.
        INLINE void load_values(uint32_t (&pairs)[16]) const {
            UNROLL for (int k = 0; k < 4; ++k) values().load_transposed(pairs + 4 * k, 16 * k, threadIdx.x / 32);
        }
    };

    // `body` calls `await_earlier_copies` before it reads the late tiles.
    template <bool BACKWARD, typename Body>
    INLINE void run(Body body) const {
        const auto step_at = [&](int number) {
            const int chunk = first + (BACKWARD ? count - 1 - number : number);
            return Step{number % 2 * EARLY_BYTES, size_t(chunk) * p.heads + head, all.spans[chunk]};
        };
        const auto fetch_early = [&](const Step& step) {
            const Prepared& prepared = all.prepared[step.index];
            fetch(step.k(), p.k, head / p.group, step.span);
            fetch<64>(step.values(), BACKWARD ? p.out : p.v, head, step.span, blockIdx.y * 64);
            copy_rows<THREADS, CHUNK>(step.early_square(), BACKWARD ? prepared.mix : prepared.inverse, CHUNK);
            fetch(step.gates_at(), prepared.gates);
        };
        if (count == 0) return;
        Step next = step_at(0);
        fetch_early(next);
#pragma unroll 1
        for (int number = 0; number < count; ++number) {
            const Step step = next;
            if (number + 1 < count) next = step_at(number + 1);
            const Prepared& prepared = all.prepared[step.index];
            await_copies();
            fetch(step.q(), p.q, head / p.group, step.span);
            copy_rows<THREADS, CHUNK>(step.late_square(), BACKWARD ? prepared.inverse : prepared.mix, CHUNK);
            commit_copies();
            if (number + 1 < count) fetch_early(next);
            commit_copies();
            body(step);
        }
    }
};

// For each of the thread's two rows, its product with the same row of a tile.
INLINE float2 row_dots(const float (&values)[D / 2], Tile tile) {
    float sums[2] = {};
    UNROLL for (int k = 0; k < D / 16; ++k) {
        uint32_t pairs[4];
        tile.load(pairs, warp_row(), k);
        UNROLL for (int i = 0; i < 4; ++i) {
            const float2 two = Half::widen(pairs[i]);
            sums[i % 2] += two.x * values[8 * k + 2 * i] + two.y * values[8 * k + 2 * i + 1];
        }
    }
    return {quad_sum(sums[0]), quad_sum(sums[1])};
}

// sums += the warp's rows of M, or of M' if TRANSPOSED, times `summed`. M is the gradient of Q K' if `grads` is that of
// the output, and with OF_KEYS that of K K', from the gradient of X. Both ways round, M is rounded alike, so the decays'
// gradient, which is a difference of the two, loses no digits.
template <bool TRANSPOSED, bool OF_KEYS>
INLINE void add_mixed(float (&sums)[D / 2], Tile grads, Tile updates, Tile summed, const Gates& gates) {
    float m[CHUNK / 2] = {};
    score<D>(m, TRANSPOSED ? updates : grads, TRANSPOSED ? grads : updates);
    UNROLL for (int i = 0; i < CHUNK / 2; ++i) {
        const int row = warp_row() + row_of(i), later = TRANSPOSED ? column_of(i) : row;
        const int earlier = TRANSPOSED ? row : column_of(i);
        const float factor = fast_exp2(gates.sum[later] - gates.sum[earlier]) * (OF_KEYS ? -gates.strength[later] : 1.f);
        m[i] = later >= earlier + OF_KEYS ? m[i] * factor : 0.f;
    }
    accumulate(sums, m, summed);
}

}  // namespace

#define KERNEL(name)                                        \
    extern "C" __global__ void __launch_bounds__(THREADS)   \
        name(const __grid_constant__ Delta p, const __grid_constant__ Chunks all)

KERNEL(prepare) {
    __shared__ Gates gates;
    const int head = blockIdx.x % p.heads, token = threadIdx.x;
    const uint2 span = all.spans[blockIdx.x / p.heads];
    Prepared& prepared = all.prepared[blockIdx.x];
    const Tile q = tile_at(0), k = tile_at(WIDE_BYTES);
    fetch(q, p.q, head / p.group, span), fetch(k, p.k, head / p.group, span);
    if (token < CHUNK) {
        const size_t at = size_t(span.x + token) * p.heads + head;
        gates.left[token] = token < span.y ? p.log_decays[at] * LOG2_E : 0.f;
        gates.strength[token] = token < span.y ? p.strengths[at] : 0.f;
    }
    __syncthreads();
    if (token < CHUNK) {
        float sum = 0.f, rest = 0.f;
        UNROLL for (int other = 0; other < CHUNK; ++other) (other <= token ? sum : rest) += gates.left[other];
        Gates& out = prepared.gates;
        out.sum[token] = gates.sum[token] = sum, out.strength[token] = gates.strength[token];
        out.grown[token] = exp2f(sum), out.left[token] = exp2f(rest);
    }
    await_copies();
    float of_keys[CHUNK / 2] = {}, mix[CHUNK / 2] = {};
    score<D>(of_keys, k, k), score<D>(mix, q, k);
    __syncthreads();
    auto& lower = *reinterpret_cast<float (*)[CHUNK][CHUNK + 4]>(shared_memory());
    UNROLL for (int i = 0; i < CHUNK / 2; ++i) {
        const int row = warp_row() + row_of(i), column = column_of(i);
        const float decay = row >= column ? fast_exp2(gates.sum[row] - gates.sum[column]) : 0.f;
        lower[row][column] = of_keys[i] * decay * gates.strength[row], mix[i] *= decay;
    }
    uint32_t pairs[CHUNK / 4];
    pack(pairs, mix), write(prepared.mix + warp_row() * CHUNK, CHUNK, pairs);
    __syncthreads();
    if (token >= CHUNK) return;
    // Forward substitution in f32, with a column of the inverse for each thread.
    float inverse[CHUNK];
    UNROLL for (int row = 0; row < CHUNK; ++row) {
        inverse[row] = row == token;
        UNROLL for (int other = 0; other < row; ++other) inverse[row] -= lower[row][other] * inverse[other];
        prepared.inverse[row * CHUNK + token].bits = uint16_t(Half::round(inverse[row], 0.f));
    }
}

KERNEL(forward) {
    const Walk walk(p, all);
    const auto for_state = [&](auto body) {
        UNROLL for (int i = 0; i < D / 2; ++i) {
            const int row = walk.column + row_of(i);
            if (row < p.v.width && column_of(i) < p.k.width) body(i, p.state_row(walk.sample, walk.head, row) + column_of(i));
        }
    };
    float state[D / 2] = {};
    if (p.first_state) for_state([&](int i, size_t at) { state[i] = p.first_state[at]; });
    walk.run<false>([&](const Walk::Step& step) {
        const Gates& gates = step.gates();
        Walked& walked = all.walked[step.index];
        uint32_t before[D / 4], pairs[CHUNK / 4];
        pack(before, state), write(walked.state + walk.column * D, D, before);
        float x[CHUNK / 2] = {}, values[CHUNK / 2], update[CHUNK / 2] = {}, out[CHUNK / 2] = {};
        score(x, before, step.k());
        step.load_values(pairs), unpack(values, pairs);
        UNROLL for (int i = 0; i < CHUNK / 2; ++i)
            x[i] = gates.strength[column_of(i)] * (values[i] - gates.grown[column_of(i)] * x[i]);
        pack(pairs, x), score(update, pairs, step.early_square());
        pack(pairs, update), write_transposed(walked.update + walk.column, D, pairs);
        for (float& element : state) element *= gates.grown[CHUNK - 1];
        scale_columns(update, gates.left), accumulate(state, update, step.k());
        await_earlier_copies();
        score(out, before, step.q()), scale_columns(out, gates.grown), score(out, pairs, step.late_square());
        pack(pairs, out);
        write_transposed(p.out.at<Half>(step.span.x, walk.head) + walk.column, p.out.stride, pairs, step.span.y,
                         p.v.width - walk.column);
    });
    if (p.last_state) for_state([&](int i, size_t at) { p.last_state[at] = state[i]; });
}

KERNEL(state_grad) {
    const Walk walk(p, all);
    float grad[D / 2] = {};
    walk.run<true>([&](const Walk::Step& step) {
        const Gates& gates = step.gates();
        Walked& walked = all.walked_back[step.index];
        uint32_t after[D / 4], pairs[CHUNK / 4];
        pack(after, grad), write(walked.state + walk.column * D, D, after);
        float d_update[CHUNK / 2] = {}, d_out[CHUNK / 2], dx[CHUNK / 2] = {};
        score(d_update, after, step.k()), scale_columns(d_update, gates.left);
        step.load_values(pairs), accumulate(d_update, pairs, step.early_square());
        for (float& element : grad) element *= gates.grown[CHUNK - 1];
        unpack(d_out, pairs), scale_columns(d_out, gates.grown);
        await_earlier_copies();
        accumulate(dx, d_update, step.late_square()), accumulate(grad, d_out, step.q());
        pack(pairs, dx), write_transposed(walked.update + walk.column, D, pairs);
        scale_columns(dx, gates.strength), pack(pairs, dx);
        write_transposed(p.dv.at<Half>(step.span.x, walk.head) + walk.column, p.dv.stride, pairs, step.span.y,
                         p.v.width - walk.column);
        UNROLL for (int i = 0; i < CHUNK / 2; ++i) dx[i] *= -gates.grown[column_of(i)];
        accumulate(grad, dx, step.k());
    });
}

// A key's gradient has a part for what it writes into the state, and one for what it reads there. Raising c[i] scales
// what token i reads, with its query and its key, and inversely what it writes; c[63] also scales the next state.
KERNEL(input_grad) {
    __shared__ float d_sums[CHUNK], of_warps[THREADS / 32];
    const int head = blockIdx.x % p.heads;
    const uint2 span = all.spans[blockIdx.x / p.heads];
    const Walked &walked = all.walked[blockIdx.x], &back = all.walked_back[blockIdx.x];
    const Tile q = tile_at(0), k = tile_at(WIDE_BYTES), d_out = tile_at(2 * WIDE_BYTES), updates = tile_at(3 * WIDE_BYTES);
    const Tile dx = tile_at(4 * WIDE_BYTES), half = tile_at(5 * WIDE_BYTES);
    const Gates& gates = *reinterpret_cast<const Gates*>(shared_memory() + 6 * WIDE_BYTES);
    // A state comes in two halves of 64 rows, through one tile.
    const auto fetch_half = [&](const Walked& from, int which) {
        __syncthreads();
        copy_rows<THREADS, D>(half, from.state + which * 64 * D, D);
    };
    const auto load_half = [&](uint32_t (&pairs)[16], Tile from, int which) {
        UNROLL for (int i = 0; i < 4; ++i) from.load(pairs + 4 * i, warp_row(), 4 * which + i);
    };
    fetch(q, p.q, head / p.group, span), fetch(k, p.k, head / p.group, span), fetch(d_out, p.out, head, span);
    copy_rows<THREADS, D>(updates, walked.update, D), copy_rows<THREADS, D>(dx, back.update, D);
    fetch(6 * WIDE_BYTES, all.prepared[blockIdx.x].gates), fetch_half(back, 0);
    float of_last = 0.f;
#pragma unroll 8
    for (int at = threadIdx.x; at < D * D / 8; at += THREADS) {
        const uint4 a = reinterpret_cast<const uint4*>(walked.state)[at], b = reinterpret_cast<const uint4*>(back.state)[at];
        of_last += dot(a.x, b.x) + dot(a.y, b.y) + dot(a.z, b.z) + dot(a.w, b.w);
    }

    // The registers hold one of the two gradients at a time.
    const size_t first = span.x + warp_row();
    const int rows = int(span.y) - warp_row();
    float sums[D / 2] = {}, d_strengths[2] = {};
    uint32_t pairs[16], wide[D / 4];
#pragma unroll 1
    for (int which = 0; which < 2; ++which) {
        await_copies();
        load_half(pairs, updates, which), accumulate(sums, pairs, half);
        fetch_half(which ? walked : back, 1 - which);
    }
    scale_rows(sums, gates.left);
    const float2 handed_on = row_dots(sums, k);
    of_last = warp_sum(of_last * gates.grown[CHUNK - 1] + (place() == 0 ? handed_on.x + handed_on.y : 0.f));
    add_mixed<true, false>(sums, d_out, updates, q, gates), add_mixed<true, true>(sums, dx, updates, k, gates);
    const float2 written = row_dots(sums, k);
#pragma unroll 1
    for (int which = 0; which < 2; ++which) {
        uint32_t others[16];
        float read[32];
        load_half(pairs, dx, which), load_half(others, updates, which), unpack(read, pairs);
        UNROLL for (int i = 0; i < 16; ++i) d_strengths[i % 2] += dot(pairs[i], others[i]);
        UNROLL for (int i = 0; i < 32; ++i)
            read[i] *= -gates.grown[warp_row() + row_of(i)] * gates.strength[warp_row() + row_of(i)];
        await_copies();
        accumulate(sums, read, half);
        if (which == 0) fetch_half(walked, 1), add_mixed<false, true>(sums, dx, updates, k, gates);
    }
    const float2 of_keys = row_dots(sums, k);
    pack(wide, sums), write(p.dk.at<Half>(first, head), p.dk.stride, wide, rows, p.k.width);

    for (float& sum : sums) sum = 0.f;
#pragma unroll 1
    for (int which = 1; which >= 0; --which) {
        await_copies();
        load_half(pairs, d_out, which), accumulate(sums, pairs, half);
        if (which == 1) fetch_half(walked, 0);
    }
    scale_rows(sums, gates.grown), add_mixed<false, false>(sums, d_out, updates, k, gates);
    const float2 of_queries = row_dots(sums, q);
    pack(wide, sums), write(p.dq.at<Half>(first, head), p.dq.stride, wide, rows, p.k.width);

    UNROLL for (int h = 0; h < 2; ++h) {
        const int row = quad() + 8 * h;
        const float d_strength = quad_sum(d_strengths[h]);
        if (place() != 0) continue;
        d_sums[warp_row() + row] = h ? of_queries.y + of_keys.y - 2.f * written.y : of_queries.x + of_keys.x - 2.f * written.x;
        if (row < rows) p.d_log_strengths[(first + row) * p.heads + head] = d_strength;
    }
    if (threadIdx.x % 32 == 0) of_warps[threadIdx.x / 32] = of_last;
    __syncthreads();
    if (threadIdx.x >= span.y) return;
    float sum = of_warps[0] + of_warps[1] + of_warps[2] + of_warps[3];
    for (int later = CHUNK - 1; later >= int(threadIdx.x); --later) sum += d_sums[later];
    p.d_log_decays[size_t(span.x + threadIdx.x) * p.heads + head] = sum;
}
